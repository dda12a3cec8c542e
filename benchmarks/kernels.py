"""`glm-server bench kernels` for a machine with only torch, Triton and `gguf`.

PYTHONPATH=overlay python -m benchmarks.kernels --out results
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from glm_server.base.errors import Refusal
from glm_server.bench.kernels.run import run_benchmark
from glm_server.bench.kernels.tune import tune_tiles
from glm_server.checkpoint.quant_types import QUANT_TYPES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp", type=int, action="append", choices=(1, 2, 4, 8))
    parser.add_argument("--out", type=Path, help="a folder for kernels.json and kernels.svg")
    parser.add_argument("--tune", action="append", choices=QUANT_TYPES, metavar="TYPE")
    parser.add_argument("--gguf-library", type=Path, help="vllm-gguf-plugin's _C_gguf.abi3.so")
    parser.add_argument(
        "--sparse-mla-file", type=Path, help="sglang's triton_sparse_mla_prefill.py"
    )
    options = parser.parse_args()
    ranks = options.tp or [4, 8]
    try:
        if options.tune:
            tune_tiles(options.tune, ranks)
        run_benchmark(ranks, options.out, options.gguf_library, options.sparse_mla_file)
    except Refusal as refusal:
        print(refusal, file=sys.stderr)
        return refusal.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main())
