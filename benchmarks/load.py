"""Holds the demo under concurrent streams, disconnects, bad requests and cache pressure."""

from __future__ import annotations

import argparse
import asyncio
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.neighbours import Harm, measure_harms
from glm_server.checkpoint.local import open_model
from glm_server.demo.lines import DEMO_MODEL
from glm_server.diagnostics.selftest.temporary_server import temporary_server

STREAMS, PROMPTS, NEW_TOKENS = 64, 8, 200
# A quarter of what the streams need at their longest, admitted with no margin.
_CRAMPED = ["--max-total-tokens=4096", "--schedule-conservativeness=0.01", "--context=1k"]
_NEVER_STOP = dict.fromkeys(open_model(DEMO_MODEL).vocabulary.stop_ids(), -100)
_TEAM, _OTHERS = ("ann", "bob", "cat"), "others"
_COUNTERS = {
    "prompt_tokens": "prompt_tokens",
    "cached_tokens": "cached_tokens",
    "generated_tokens": "completion_tokens",
}
Usage = Counter[tuple[str, str]]
_BAD_FIELDS: list[dict[str, Any]] = [
    {"input_ids": [999_999]},
    {"sampling_params": {"top_k": 10**12}},
    {"text": 5},
]


@dataclass
class Result:
    outcomes: Counter[str]
    tokens_per_second: float
    retractions: int
    megabytes: list[float]  # after each round
    harms: list[Harm]
    is_usage_exact: bool
    idle_core_share: float | None = None

    @property
    def is_sound(self) -> bool:
        is_flat = self.megabytes[-1] < 1.05 * self.megabytes[0]
        return (
            is_flat
            and self.is_usage_exact
            and self.retractions > 0
            and set(self.outcomes) == {"equal", "left", "refused"}
        )


async def _stream(
    client: httpx.AsyncClient,
    name: str,
    ids: list[int],
    used: Usage,
    leave_after: int | None = None,
) -> Any:
    # With ignore_eos, sglang would reserve each reply's whole length, and never need to retract.
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "logit_bias": _NEVER_STOP}
    body = {"input_ids": ids, "sampling_params": sampling, "stream": True}
    async with client.stream("POST", "/generate", json=body, headers=_key_of(name)) as reply:
        async for line in reply.aiter_lines():
            if line.startswith("data: {"):
                last = json.loads(line[6:])
                if leave_after and len(last["output_ids"]) >= leave_after:
                    return None
    used[name, "requests"] += 1
    for counter, field in _COUNTERS.items():
        used[name, counter] += last["meta_info"][field]
    return last["output_ids"]


def _key_of(name: str) -> dict[str, str]:
    return {"x-api-key": f"{name}-key"}


def _counted(metrics: str) -> Usage:
    """The server's counts, for the keys whose streams all finish."""
    lines = re.findall(r'(?m)^glm_server_(\w+)_total{key="(\w+)".*} (\S+)$', metrics)
    return Counter({(name, what): int(float(n)) for what, name, n in lines if name in _TEAM})


async def _run(url: str, server: psutil.Process, rounds: int, timed: bool) -> Result:
    rng = random.Random(0)
    shared = rng.choices(range(500), k=70)
    prompts = [
        shared[: rng.choice([0, 70])] + rng.choices(range(500), k=rng.randint(10, 50))
        for _ in range(PROMPTS)
    ]
    used: Usage = Counter()
    processes = [server, *server.children(recursive=True)]

    async def one_stream(number: int) -> str:
        leave_after = rng.randint(1, NEW_TOKENS - 1) if number % 5 == 0 else None
        name = _OTHERS if leave_after else _TEAM[number % len(_TEAM)]
        tokens = await _stream(client, name, prompts[number % PROMPTS], used, leave_after)
        return (
            "left" if leave_after else "equal" if tokens == alone[number % PROMPTS] else "DIFFERENT"
        )

    async def one_bad_request() -> str:
        await asyncio.sleep(rng.random() * 5)
        reply = await client.post("/generate", json={"input_ids": [1]} | rng.choice(_BAD_FIELDS))
        return "refused" if reply.status_code == 400 else f"HTTP {reply.status_code}"

    def cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(
        base_url=url, timeout=600, limits=limits, trust_env=False, headers=_key_of(_OTHERS)
    ) as client:
        alone = [await _stream(client, _TEAM[0], prompt, used) for prompt in prompts]
        outcomes: Counter[str] = Counter()
        megabytes, start = [], time.monotonic()
        for _ in range(rounds):
            bad = (one_bad_request() for _ in range(STREAMS // 4))
            outcomes.update(await asyncio.gather(*map(one_stream, range(STREAMS)), *bad))
            megabytes.append(sum(process.memory_full_info().pss for process in processes) / 1e6)
        rate = outcomes["equal"] * NEW_TOKENS / (time.monotonic() - start)
        metrics = (await client.get("/metrics", headers=_key_of("monitor"))).text
        harms = await measure_harms(client, processes) if timed else []
    counts = re.findall(r"(?m)^sglang:num_retracted_requests_total\S* (\S+)$", metrics)
    result = Result(
        outcomes, rate, int(sum(map(float, counts))), megabytes, harms, _counted(metrics) == used
    )
    if timed:
        await asyncio.sleep(3)
        busy = cpu_seconds()
        await asyncio.sleep(30)
        result.idle_core_share = (cpu_seconds() - busy) / 30
    return result


def measure(rounds: int, timed: bool, shards: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--device=cpu", "--dtype=float32", f"--cache-shards={shards}", *_CRAMPED]
        keys = Path(folder, "keys")
        users = "".join(f"{name} {name}-key\n" for name in (*_TEAM, _OTHERS))
        keys.write_text(users + "monitor monitor-key metrics\n")
        with temporary_server([*flags, f"--api-key-file={keys}"], Path(folder) / "log") as (
            client,
            server,
        ):
            return asyncio.run(_run(client.url, server, rounds, timed))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.load", description=__doc__)
    parser.add_argument("rounds", type=int, nargs="?", default=3)
    parser.add_argument("--only-correctness", action="store_true", help="leave out what is timed")
    parser.add_argument("--cache-shards", type=int, default=1, help="on as many ranks")
    options = parser.parse_args()
    result = measure(
        options.rounds, timed=not options.only_correctness, shards=options.cache_shards
    )
    print(f"outcomes       {dict(result.outcomes)}")
    print(
        f"usage          {'equals' if result.is_usage_exact else 'DIFFERS FROM'} the replies' sums"
    )
    print(f"retractions    {result.retractions}")
    print(f"throughput     {result.tokens_per_second:.0f} tokens/s in finished streams")
    print(f"memory, MB     {', '.join(f'{size:.0f}' for size in result.megabytes)}")
    for harm in result.harms:
        print(
            f"{harm.cause}: others wait {harm.seconds:.2f} s, and it adds {harm.megabytes:.0f} MB"
        )
    if result.idle_core_share is not None:
        print(f"idle           {result.idle_core_share:.1%} of a core (target 5%)")
    is_harmless = all(harm.is_within_targets for harm in result.harms)
    sys.exit(not (result.is_sound and is_harmless) or (result.idle_core_share or 0) > 0.05)


if __name__ == "__main__":
    main()
