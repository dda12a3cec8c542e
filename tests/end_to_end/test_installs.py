"""The package works away from its checkout."""

import subprocess
import sysconfig
from pathlib import Path

import openai
import pytest

from tests.support.servers import ROOT, serving

pytestmark = pytest.mark.slow


def run(*command):
    subprocess.run(list(map(str, command)), check=True)


def from_wheel(folder):
    run("uv", "build", "-q", "--out-dir", folder, ROOT)  # by way of the sdist
    return next(folder.glob("*.whl"))


def from_git(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_an_install_serves_the_demo(source, tmp_path):
    venv = tmp_path / "venv"
    run("uv", "venv", "-q", "--python", Path(sysconfig.get_path("scripts")) / "python", venv)
    run("uv", "pip", "install", "-q", "--python", venv, "--no-deps", source(tmp_path))
    # The 10 GB of dependencies are borrowed; a path listed like this brings no editable install.
    site = next(venv.glob("lib/python*/site-packages"))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert len(list(site.glob("glm_server/_patches/*.patch"))) == len(
        list(ROOT.glob("patches/*.patch"))
    )

    commit = subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], cwd=ROOT).strip()
    assert commit in subprocess.check_output([venv / "bin/glm-server", "--version"])
    with serving(tmp_path, program=(venv / "bin/glm-server", "serve"), probes=None) as server:
        assert str(site / "glm_server/demo/demo.gguf") in " ".join(server.processes()[0].cmdline())
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        stream = client.chat.completions.create(
            model="any", messages=[{"role": "user", "content": "Hello!"}], stream=True
        )
        assert "I am the demo" in "".join(
            c.choices[0].delta.content or "" for c in stream if c.choices
        )
