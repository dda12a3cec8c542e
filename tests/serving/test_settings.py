from dataclasses import replace
from pathlib import Path

import pytest

from glm_server.serving.settings import Settings, engine_settings
from tests.support.servers import assert_refused, run_cli

CHOSEN = Settings(tp=2, mtp=True, kernels="torch", cors_origin=["https://a.example", "b c"])


@pytest.fixture(autouse=True)
def fresh():
    engine_settings.cache_clear()
    yield
    engine_settings.cache_clear()


def test_a_worker_gets_the_settings_but_no_key_file(monkeypatch):
    for name, value in replace(CHOSEN, api_key_file=Path("key")).as_environment().items():
        monkeypatch.setenv(name, value)
    assert engine_settings() == CHOSEN


def test_flags_give_the_same_settings_back():
    (value,) = CHOSEN.as_environment().values()
    assert value in run_cli("serve", *CHOSEN.as_flags(), "--dry-run").stdout


def test_the_triton_kernels_are_refused_on_a_cpu():
    assert_refused(run_cli("serve", "--device=cpu", "--kernels=triton"), "run only on a GPU")


def test_plain_sglang_has_variables(monkeypatch):
    monkeypatch.setenv("GLM_SERVER_KERNELS", "triton")
    monkeypatch.setenv("GLM_SERVER_INDEX_SHARING", "none")
    assert engine_settings() == Settings(kernels="triton", index_sharing="none")
