"""Which ends of the service reset systemd's count of failed starts."""

import subprocess

import pytest

from tests.playbook.checkout import ROLES

MINUTE = 60_000_000
SYSTEMCTL = """systemctl() {
    case $* in
    *ActiveEnter*) echo $READY;; *ExecMainStart*) echo $START;; *ExecMainExit*) echo $EXIT;;
    *) echo "$1";;
    esac
}"""


@pytest.mark.parametrize(
    ("result", "minutes", "resets"),
    [
        ("success", (10, 11, 12), True),
        ("exit-code", (10, 18, 39), True),
        ("exit-code", (10, 18, 37), False),
        ("timeout", (100, 5, 400), False),  # it was last ready in an earlier run
    ],
)
def test_only_a_stop_or_a_long_run_is_forgiven(result, minutes, resets):
    script = (ROLES / "server_service/templates/forgive.j2").read_text()
    times = {
        name: str(n * MINUTE) for name, n in zip(("START", "READY", "EXIT"), minutes, strict=True)
    }
    output = subprocess.check_output(
        ["/bin/sh", "-c", f"{SYSTEMCTL}\n{script}"], env=times | {"SERVICE_RESULT": result}
    )
    assert output == b"reset-failed\n" * resets
