import httpx
import pytest

from tests.support.servers import serving

KEY, ADMIN_KEY = "sesame-4f9a1c", "admin-77d02e"


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    (folder / "admin").write_text(f"{ADMIN_KEY}\n")
    flags = ("--admin-key-file", "admin", "--cors-origin", "https://chat.example", "--verbose")
    # A short queue to fill, and a short context to end any request that a property test draws.
    limits = ("--max-running-requests", 8, "--max-queued-requests", 16, "--context", "8k")
    with serving(folder, *flags, *limits, key=KEY, GLM_SERVER_API_KEY=KEY) as server:
        server.admin_key = ADMIN_KEY
        yield server


@pytest.fixture(scope="module")
def http(demo):
    headers = {"Authorization": f"Bearer {demo.key}"}
    with httpx.Client(base_url=demo.url, headers=headers, timeout=120, trust_env=False) as client:
        yield client
