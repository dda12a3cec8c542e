"""Tries the kernels, then the whole server, on this machine's GPUs."""

from __future__ import annotations

import math
import os
import platform
import random
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from glm_server.base.installation import module_command, version
from glm_server.demo import lines as demo
from glm_server.diagnostics.check import known_answer, tool_call
from glm_server.diagnostics.finding import Finding
from glm_server.diagnostics.selftest.demo_setup import SMALL_POOL, DemoSetup
from glm_server.diagnostics.selftest.temporary_server import StartFailed, temporary_server
from glm_server.machine.driver import kernel_version
from glm_server.planning.geometry import PAGE
from glm_server.serving.client import Client, RequestFailed
from glm_server.serving.memory_check import Machine

_REPORT = "run `glm-server doctor`; if that passes, report a bug with the report file"
_PACKAGES = ("sglang", "torch", "triton", "flashinfer-python", "transformers")


def describe(machine: Machine) -> list[str]:
    cards = [
        f"GPU {g.index}: {g.name}, SM{g.capability[0]}{g.capability[1]}, "
        f"{g.usable_bytes >> 20} MiB usable"
        for g in machine.gpus
    ]
    return [
        ", ".join(
            [f"glm-server {version()}", *(f"{it} {metadata.version(it)}" for it in _PACKAGES)]
        ),
        f"Python {platform.python_version()}, {platform.platform()}",
        f"Driver {kernel_version(Path('/')) or 'none'}",
        *(cards or ["No GPU: the demo runs on the CPU"]),
    ]


def check_kernels(machine: Machine) -> Iterator[Finding]:
    """Checks the kernels on each kind of card.

    Each kind gets its own process, since a fault leaves a CUDA context unusable.
    """
    if not machine.gpus:
        yield Finding("kernels", "skip", "the Triton kernels run only on a GPU")
    for uuid in {gpu.name: gpu.uuid for gpu in machine.gpus}.values():
        command = module_command("glm_server.diagnostics.selftest.kernels")
        with subprocess.Popen(
            command,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": uuid},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            others, failed = [], False
            for line in process.stdout or ():
                verdict, _, rest = line.partition(" ")
                name, _, detail = rest.strip().partition(": ")
                if verdict == "ok":
                    yield Finding(name, "ok", detail)
                elif verdict == "FAIL":
                    failed = True
                    yield Finding(name, "fail", detail, _REPORT)
                else:
                    others.append(line)
        if process.returncode and not failed:
            yield Finding("kernels", "fail", "".join(others[-30:]).strip(), _REPORT)


def check_demo(setup: DemoSetup) -> Iterator[Finding]:
    flags = setup.arguments
    if setup.left_out:
        detail = f"{', '.join(setup.left_out)}: not tried, since the model is the demo"
        yield Finding("flags", "skip", detail)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log"
        try:
            with temporary_server(flags, log) as (client, _):
                yield Finding("start", "ok", f"the demo, with {' '.join(flags)}")
                yield known_answer(client)
                yield tool_call(client)
                yield _batches(client)
                if setup.settings.ram_cache:
                    yield resumes_from_ram(client, SMALL_POOL)
        except StartFailed as failure:
            yield Finding("start", "fail", str(failure), _REPORT)


def _batches(client: Client) -> Finding:
    """Sends concurrent prompts, some longer than a page and than top-k.

    As they finish, the batch shrinks through the sizes that have CUDA graphs.
    """

    def is_right(number: int) -> bool:
        question, expected = [(demo.ARITHMETIC, demo.PRODUCT), (demo.GREETING, "demo")][number % 2]
        system = {"role": "system", "content": "You are a helpful assistant. " * (1 + 40 * number)}
        body = {
            "messages": [system, {"role": "user", "content": question}],
            "max_tokens": 200,
            "temperature": 0,
        }
        reply = client.request("/v1/chat/completions", body, timeout=900)
        return expected in (reply["choices"][0]["message"]["content"] or "")

    try:
        with ThreadPoolExecutor(count := 7) as pool:
            right = sum(pool.map(is_right, range(count)))
    except RequestFailed as error:
        return Finding("batches", "fail", str(error), _REPORT)
    detail = f"{right} of {count} concurrent answers are right"
    return (
        Finding("batches", "ok", detail)
        if right == count
        else Finding("batches", "fail", detail, _REPORT)
    )


def resumes_from_ram(client: Client, pool_tokens: int) -> Finding:
    """A prefix that was evicted to RAM must give the same logprobs once it is loaded back."""
    draw = random.Random(0)

    def prompt() -> list[int]:
        return draw.choices(range(256), k=5 * PAGE + 9)

    def score(ids: list[int], new_tokens: int = 8) -> tuple[int, list[float]]:
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        body = {"input_ids": ids, "sampling_params": sampling, "return_logprob": True}
        facts = client.request("/generate", body, timeout=900)["meta_info"]
        from_ram = (facts["cached_tokens_details"] or {}).get("host", 0)
        return from_ram, [logprob for logprob, _, _ in facts["output_token_logprobs"]]

    try:
        score(kept := prompt())
        _, before = score(kept)
        for _ in range(2 * pool_tokens // len(kept)):
            score(prompt(), 1)
        from_ram, after = score(kept)
    except RequestFailed as error:
        return Finding("RAM cache", "fail", str(error), _REPORT)
    moved = math.dist(before, after)  # unlike max(), it keeps a NaN
    detail = f"{from_ram} tokens came back from RAM, and logprobs moved by {moved:.1e}"
    if from_ram and moved < 1e-3:
        return Finding("RAM cache", "ok", detail)
    return Finding("RAM cache", "fail", detail, "serve without --ram-cache, and report a bug")
