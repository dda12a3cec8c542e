"""Options that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from glm_server.errors import Refusal
from glm_server.planning.budget import PAGE_TOKENS, Workload
from glm_server.planning.sizes import parse_tokens

MODEL_HELP = "A GGUF file, any of its shards, a folder, or owner/repo:QUANT on Hugging Face."
Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP, show_default=False)]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Device = Annotated[
    Literal["auto", "cuda", "cpu"], Option(help="auto: the CPU if no GPU is visible.")
]
Tp = Annotated[
    int | None,
    Option(
        "--tp", "--tp-size", "--tensor-parallel-size", min=1, help="Cards that share each layer."
    ),
]
Pp = Annotated[
    int | None,
    Option("--pp", "--pp-size", "--pipeline-parallel-size", min=1, help="Pipeline stages."),
]
Context = Annotated[
    str | None,
    Option(
        "--context",
        "--context-length",
        metavar="TOKENS",
        help="Such as 128k. Default: the longest that fits.",
    ),
]
Dtype = Annotated[str, Option(help="bfloat16; on a CPU, float32 for exact comparison.")]
CacheDtype = Annotated[str, Option(help="auto (as --dtype) or fp8_e4m3.")]
Kernels = Annotated[
    Literal["auto", "triton", "torch"], Option(help="auto: Triton on a GPU, torch on a CPU.")
]
IndexSharing = Annotated[
    str, Option(help="Layers that run an indexer: auto, none, or F (runs) or S (shares) for each.")
]
PrefillChunk = Annotated[int, Option(min=PAGE_TOKENS, help="Prompt tokens in one step.")]
Mtp = Annotated[bool, Option("--mtp", help="Draft tokens with the model's NextN block.")]
ApiKeyFile = Annotated[
    Path | None,
    Option(readable=False, help="A file that holds the API key. Default: $GLM_SERVER_API_KEY."),
]
Requests = Annotated[int, Option(min=1, max=4096, help="Requests that run at once.")]

_BF16, _FP32, _FP8 = ("auto", "bfloat16", "bf16"), ("float32", "fp32", "float"), ("fp8_e4m3", "fp8")


def workload(
    *,
    on_cpu: bool,
    tp: int | None,
    pp: int | None,
    context: str | None,
    dtype: str,
    kv_cache_dtype: str,
    kernels: str,
    prefill_chunk: int,
    requests: int,
    mtp: bool,
    hosts: int = 1,
) -> Workload:
    float32, cache = dtype.lower() in _FP32, kv_cache_dtype.lower()
    if dtype.lower() not in _BF16 and not (float32 and on_cpu):
        cause = "this model needs bfloat16's range; float32 is for exact comparison on a CPU"
        raise Refusal(f"--dtype {dtype}", cause, "use bfloat16")
    if cache not in ("auto", *_FP8, *(_FP32 if float32 else _BF16)):
        cause = "not a cache type that the kernels read at this --dtype"
        raise Refusal(f"--kv-cache-dtype {kv_cache_dtype}", cause, "use auto or fp8_e4m3")
    if prefill_chunk % PAGE_TOKENS:
        remedy = f"give a multiple of {PAGE_TOKENS}"
        raise Refusal(f"--chunked-prefill-size {prefill_chunk}", "not whole pages", remedy)
    return Workload(
        tp=tp,
        pp=pp,
        hosts=hosts,
        context=None if context is None else parse_tokens(context),
        fp8_cache=cache in _FP8,
        float32=float32,
        on_cpu=on_cpu,
        repacked=kernels == "triton" or (kernels == "auto" and not on_cpu),
        prefill_chunk=prefill_chunk,
        requests=requests,
        mtp=mtp,
    )
