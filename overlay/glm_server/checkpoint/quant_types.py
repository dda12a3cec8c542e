"""The types of weights that can be served.

`gguf` has the same sizes for ggml's, and a test holds them against it. Importing it takes seconds.
"""

from __future__ import annotations

from dataclasses import dataclass

FIRST_IK_LLAMA_ID = 97
# llama.cpp writes these, and `gguf` cannot dequantize them.
UNSERVED_MAINLINE_TYPES = {41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3"}


@dataclass(frozen=True)
class QuantType:
    name: str
    id: int | None  # ggml's
    block_weights: int
    block_bytes: int
    packed_bytes: int  # the bytes of 256 weights in the kernels' layout

    @property
    def is_float(self) -> bool:
        return self.block_weights == 1

    def row_bytes(self, weights: int) -> int:
        return weights // self.block_weights * self.block_bytes


GGUF_TYPES = {
    quant.name: quant
    for quant in (
        QuantType("F32", 0, 1, 4, 1024),
        QuantType("F16", 1, 1, 2, 512),
        QuantType("BF16", 30, 1, 2, 512),
        QuantType("Q4_0", 2, 32, 18, 144),
        QuantType("Q4_1", 3, 32, 20, 160),
        QuantType("Q5_0", 6, 32, 22, 176),
        QuantType("Q5_1", 7, 32, 24, 192),
        QuantType("Q8_0", 8, 32, 34, 272),
        QuantType("Q2_K", 10, 256, 84, 84),
        QuantType("Q3_K", 11, 256, 110, 114),
        QuantType("Q4_K", 12, 256, 144, 148),
        QuantType("Q5_K", 13, 256, 176, 180),
        QuantType("Q6_K", 14, 256, 210, 210),
        QuantType("IQ1_S", 19, 256, 50, 50),
        QuantType("IQ1_M", 29, 256, 56, 58),
        QuantType("IQ2_XXS", 16, 256, 66, 66),
        QuantType("IQ2_XS", 17, 256, 74, 74),
        QuantType("IQ2_S", 22, 256, 82, 82),
        QuantType("IQ3_XXS", 18, 256, 98, 98),
        QuantType("IQ3_S", 21, 256, 110, 114),
        QuantType("IQ4_NL", 20, 32, 18, 144),
        QuantType("IQ4_XS", 23, 256, 136, 138),
        QuantType("TQ1_0", 34, 256, 54, 66),
        QuantType("TQ2_0", 35, 256, 66, 66),
        QuantType("MXFP4", 39, 32, 17, 136),
        QuantType("NVFP4", 40, 64, 36, 144),
    )
}
QUANT_TYPES_BY_ID = {quant.id: quant for quant in GGUF_TYPES.values()}
FP8_BLOCK = 128
# Only safetensors have these. `rows.py` puts their blocks together: a scale, then e4m3 codes.
QUANT_TYPES = GGUF_TYPES | {
    "FP8": QuantType("FP8", None, FP8_BLOCK, 4 + FP8_BLOCK, 264),  # the scale is an fp32
    "MXFP8": QuantType("MXFP8", None, 32, 33, 264),  # the scale is 2 ** (byte - 127)
}


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
