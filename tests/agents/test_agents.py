"""A day's work in brief, by the real agents with `connect`'s settings. The model is scripted."""

import json
import os
import re
import socket
import subprocess

import pytest
from PIL import Image

from tests.support.script import scripted_server
from tests.support.servers import ROOT, run_cli

pytestmark = pytest.mark.agents
CONTEXT, PAGE = 131_072, 64
INSTALLED = ROOT / ".tools/agents/node_modules"
TASK, SUMMARY, DONE = "Mend notes.txt", "The notes are mended", "All is finished"
OLD, NEW = "old line", r'"say \"hi\"" C:\new\t <b></tool_call> </think> <|user|> a <'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
    with scripted_server(tmp_path_factory.mktemp("server"), CONTEXT) as server:
        yield server


@pytest.fixture
def work(tmp_path):
    (folder := tmp_path / "work").mkdir()
    (folder / "notes.txt").write_text(f"first line\n{OLD}\n")
    Image.new("RGB", (8, 8)).save(folder / "shot.png")
    (folder / "big.txt").write_text(("1234567890" * 7 + "\n") * 250)
    return folder


def call(name, **arguments):
    values = {key: it if isinstance(it, str) else json.dumps(it) for key, it in arguments.items()}
    pairs = (f"<arg_key>{key}</arg_key><arg_value>{it}</arg_value>" for key, it in values.items())
    return f"<tool_call>{name}{''.join(pairs)}</tool_call>"


class Model:
    """Takes the steps, and then reads on until the agent has had the conversation summed up."""

    def __init__(self, script, steps, read_more):
        self.script, self.steps, self.read_more = script, iter(steps), read_more
        self.turns, self.has_summed_up = [], False
        script.reply = self.reply

    def reply(self, prompt):
        thought = "Hm.</think>" if prompt.endswith("<think>") else ""
        question = prompt.rpartition("<|user|>")[2]
        if (
            self.turns
            and "<|observation|>" not in question
            and re.search("summar", question, re.I)
            and not self.has_summed_up
        ):
            self.has_summed_up = True
            return f"{thought}<summary>{SUMMARY}</summary>"
        if self.has_summed_up:
            return f"{thought}{DONE if SUMMARY in prompt else '?'}"
        if "<tools>" not in prompt:
            return f"{thought}A title"
        self.turns.append((self.script.prompts[-1], self.script.cached[-1]))
        return f"{thought}On.{next(self.steps, None) or self.read_more(len(self.turns))}"


def connect(server, agent):
    result = run_cli("connect", agent, server.url, GLM_SERVER_API_KEY=server.key)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_and_check(server, work, model, *command, **variables):
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(work.parent),
        "GLM_SERVER_API_KEY": server.key,
    }
    result = subprocess.run(
        command,
        cwd=work,
        env=environment | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert DONE in result.stdout, result.stdout[-2000:] + result.stderr[-2000:]
    assert (work / "notes.txt").read_bytes() == f"first line\n{NEW}\n".encode()
    last = server.script.text_of(model.turns[-1][0])
    assert "first line" in last
    assert len(model.turns[-1][0]) > CONTEXT // 2
    for (earlier, _), (_, cached) in zip(model.turns, model.turns[1:], strict=False):
        assert cached >= len(earlier) // PAGE * PAGE
    return last


def test_claude_code(server, work):
    notes = str(work / "notes.txt")
    steps = [
        call("Read", file_path=notes),
        call("Edit", file_path=notes, old_string=OLD, new_string=NEW),
        call("Read", file_path=str(work / "shot.png")),
    ]
    model = Model(server.script, steps, lambda n: call("Bash", command=f"cat big.txt; echo {n}"))
    program = next(INSTALLED.glob("@anthropic-ai/claude-code-linux-*/claude"))
    shell = f'{connect(server, "claude")} exec "$@"'
    command = program, "-p", TASK, "--allowedTools", "Read,Edit,Bash"
    assert "reads only text" in run_and_check(server, work, model, "sh", "-c", shell, "-", *command)


def test_codex(server, work):
    (work.parent / ".codex").mkdir()
    (work.parent / ".codex/config.toml").write_text(connect(server, "codex"))
    patch = f"*** Begin Patch\n*** Update File: notes.txt\n@@\n-{OLD}\n+{NEW}\n*** End Patch"
    steps = [
        call("exec_command", cmd="cat notes.txt"),
        call("exec_command", cmd=f"apply_patch <<'END'\n{patch}\nEND"),
        call("view_image", path=str(work / "shot.png")),
        call("multi_agent_v1.close_agent", target="nobody"),
    ]
    model = Model(
        server.script, steps, lambda n: call("exec_command", cmd=f"cat big.txt; echo {n}") * 2
    )
    program = next(INSTALLED.glob("@openai/codex-linux-*/vendor/*/bin/codex"))
    flags = "--skip-git-repo-check", "--sandbox", "danger-full-access"
    last = run_and_check(server, work, model, program, "exec", *flags, TASK)
    assert "reads only text" in last
    assert "invalid agent id nobody" in last  # only that tool itself says so


def test_opencode(server, work):
    (config := work.parent / ".config/opencode").mkdir(parents=True)
    (config / "opencode.json").write_text(connect(server, "opencode"))
    notes = str(work / "notes.txt")
    steps = [
        call("read", filePath=notes),
        call("edit", filePath=notes, oldString=OLD, newString=NEW),
        call("read", filePath=str(work / "shot.png")),
    ]
    model = Model(
        server.script,
        steps,
        lambda n: call("bash", command=f"cat big.txt; echo {n}", description="Reads"),
    )
    program = min(INSTALLED.glob("opencode-linux-*/bin/opencode"))
    last = run_and_check(
        server, work, model, program, "run", TASK, OPENCODE_DISABLE_MODELS_FETCH="1"
    )
    assert "Image read successfully" in last
