"""`glm-server bench model`: time whole steps of the model on this GPU."""

from __future__ import annotations

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from glm_server.base.errors import Refusal
from glm_server.bench.model.llama_cpp import PROGRAM
from glm_server.bench.model.settings import BATCHES, CONTEXTS, PROMPT, BenchSettings
from glm_server.bench.model.synthetic_gguf import MIXES
from glm_server.planning.partition import MOST_UNEVEN_RANKS
from glm_server.planning.sizes import parse_bytes, parse_tokens

_LONGEST_CONTEXT = 1 << 20


def bench_model(
    tp: Annotated[
        int | None,
        typer.Option(
            help="Time one rank of this many. By default 8, or 1 with --llama-cpp or --expert-ram."
        ),
    ] = None,
    cache_shards: Annotated[int, typer.Option(min=1, help="As for `serve`.")] = 1,
    expert_ram: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Also time it with experts in this much RAM.")
    ] = None,
    expert_slots: Annotated[
        int | None, typer.Option(min=1, max=256, help="By default 60% of the experts.")
    ] = None,
    mix: Annotated[
        str, typer.Option(help=f"The experts' types: {' or '.join(MIXES)}.")
    ] = "IQ2_XXS",
    layers: Annotated[
        int | None, typer.Option(min=2, max=78, help="By default, as many as the card holds.")
    ] = None,
    batch: Annotated[
        list[int] | None, typer.Option(min=1, max=1024, help="By default 1, 4, 32 and 128.")
    ] = None,
    context: Annotated[list[str] | None, typer.Option(help="By default 8k and 128k.")] = None,
    prompt: Annotated[
        int | None, typer.Option(min=64, max=32768, help="Tokens to prefill; by default 8192.")
    ] = None,
    llama_cpp: Annotated[
        Path | None, typer.Option(help=f"The folder of {PROGRAM}, to run it on the same file.")
    ] = None,
    scratch: Annotated[
        Path | None,
        typer.Option(
            exists=True, file_okay=False, writable=True, help="Where that file is written."
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(file_okay=False, help="A folder for model.json and model.svg.")
    ] = None,
    toy: Annotated[
        bool, typer.Option("--toy", help="Use a tiny model, which a CPU can run.")
    ] = False,
) -> None:
    """Time decode and prefill at GLM-5.2's shapes, on random weights."""
    tp = (1 if llama_cpp or expert_ram else 8) if tp is None else tp
    if not 1 <= tp <= MOST_UNEVEN_RANKS:
        raise Refusal(f"--tp {tp}", "not a split of GLM-5", f"use 1 to {MOST_UNEVEN_RANKS}")
    if tp % cache_shards:
        raise Refusal(f"--cache-shards {cache_shards}", f"does not divide --tp {tp}", f"give {tp}")
    if expert_slots and not expert_ram:
        raise Refusal("--expert-slots", "is for experts in RAM", "give --expert-ram too")
    if mix.upper() not in MIXES:
        raise Refusal(f"--mix {mix}", "not a known mix", f"use {' or '.join(MIXES)}")
    if llama_cpp and tp > 1:
        raise Refusal(f"--tp {tp}", "llama.cpp cannot run one rank alone", "leave --tp out")
    if llama_cpp and not shutil.which(llama_cpp.absolute() / PROGRAM):
        raise Refusal(
            llama_cpp,
            f"holds no {PROGRAM} that can be run",
            "give the bin folder of a llama.cpp build",
        )
    contexts = [parse_tokens(text) for text in context or []] or ((128,) if toy else CONTEXTS)
    if max(contexts) > _LONGEST_CONTEXT:
        raise Refusal(f"--context {max(contexts)}", "longer than the model's", "give at most 1m")
    batches, prompt = batch or ((1, 4) if toy else BATCHES), prompt or (128 if toy else PROMPT)

    from glm_server.bench.model.run import run_benchmark
    from glm_server.bench.plot import save_bar_chart

    work = BenchSettings(mix.upper(), tp, layers, batches, contexts, prompt, shards=cache_shards)
    if expert_ram:
        size = parse_bytes(expert_ram, "--expert-ram")
        work = replace(work, layers=layers or 8, expert_ram=size, expert_slots=expert_slots)
    report = run_benchmark(replace(work, llama_cpp=llama_cpp, scratch=scratch, out=out, toy=toy))
    if out and report.results:
        save_bar_chart(out / "model.svg", *report.chart())
