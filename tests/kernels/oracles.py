"""The same mathematics in float64, sharing no code with either implementation."""

import gguf
import numpy as np
import torch

from glm_server.checkpoint.quant_types import QUANT_TYPES
from glm_server.kernels import samples

# Of a matmul, relative to the norm of its result: a few roundings to the type.
TOLERANCE = {torch.float32: 2e-6, torch.bfloat16: 6e-3}


def assert_close(result, expected, tolerance):
    assert result.shape == expected.shape
    errors = (result.cpu().double() - expected).abs()
    assert errors.norm() <= tolerance * expected.norm()
    # A norm alone would miss one wrong value among many.
    assert not errors.numel() or errors.max() <= 2 * tolerance * expected.abs().max()


def _decoded_fp8(name, blocks):
    width, scale_bytes = (128, 4) if name == "FP8" else (32, 1)
    scales, codes = blocks.unflatten(-1, (-1, scale_bytes + width)).split([scale_bytes, width], -1)
    if name == "FP8":
        scales = scales.contiguous().view(torch.float32).double()
    else:
        scales = 2.0 ** (scales.double() - 127).where(scales < 255, torch.nan)
    return (e4m3_values(codes).where(codes & 127 != 127, torch.nan) * scales).flatten(-2).float()


def decoded(name, blocks):
    if name in ("FP8", "MXFP8"):
        return _decoded_fp8(name, blocks)
    return torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[name]).copy())


def matrix_and_weights(ops, name, stack, rows, columns, device):
    blocks = samples.random_blocks(QUANT_TYPES[name], stack, rows, columns, "cpu")
    return samples.loaded(ops, QUANT_TYPES[name], blocks.to(device)), decoded(name, blocks).double()


def mlp(x, gate, up, down):
    gates = x @ gate.T
    return (gates / (1 + torch.exp(-gates)) * (x @ up.T)) @ down.T


def experts(x, gate, up, down, ids, weights, scale):
    x, total = x.cpu().double(), torch.zeros(len(x), down.shape[1], dtype=torch.float64)
    for token, routes in enumerate(zip(ids.tolist(), weights.tolist(), strict=True)):
        for expert, weight in zip(*routes, strict=True):
            if expert >= 0:
                total[token] += (
                    scale * weight * mlp(x[token], gate[expert], up[expert], down[expert])
                )
    return total


def e4m3_values(codes):
    codes = codes.cpu().long()
    exponent, fraction = (codes >> 3) & 15, (codes & 7).double() / 8
    size = torch.where(exponent == 0, fraction * 2.0**-6, (1 + fraction) * 2.0 ** (exponent - 7))
    return torch.where(codes >= 128, -size, size)


def latent_rows(cache):
    cache = cache.cpu()
    if cache.dtype != torch.uint8:
        return cache.double()
    scales = cache[:, 512:528].contiguous().view(torch.float32).double()
    rope = cache[:, 528:].contiguous().view(torch.bfloat16).double()
    return torch.cat([e4m3_values(cache[:, :512]) * scales.repeat_interleave(128, 1), rope], 1)


def index_keys(cache):
    cache = cache.cpu()
    if cache.dtype != torch.uint8:
        return cache.double().view(-1, 128)
    scales = cache[:, 8192:].contiguous().view(torch.float32).double()
    return e4m3_values(cache[:, :8192]).view(-1, 128) * scales.view(-1, 1)


def attention(query, rows, slots, scale):
    query, out = query.cpu().double(), torch.zeros(*query.shape[:2], 512, dtype=torch.float64)
    for token, chosen in enumerate(slots.cpu().long()):
        keys = rows[chosen[chosen >= 0]]
        out[token] = torch.softmax(query[token] @ keys.T * scale, -1) @ keys[:, :512]
    return out


def rotated(values, angles):
    """Each of the first 32 pairs is a complex number, turned by its angle."""
    values, angles = values.cpu().double(), angles.cpu().double()
    pairs = torch.view_as_complex(values[..., :64].unflatten(-1, (32, 2)).contiguous())
    turned = torch.view_as_real(pairs * torch.complex(angles[..., :32], angles[..., 32:]))
    return torch.cat([turned.flatten(-2), values[..., 64:]], -1)


def best(scores, topk):
    """Positions, ascending and padded; of equal scores the lowest."""
    chosen = sorted(np.lexsort((np.arange(len(scores)), -scores.numpy()))[:topk].tolist())
    return chosen + [-1] * (topk - len(chosen))


def rms_norm(x, weight, eps):
    x = x.cpu().double()
    return x / (x.square().mean(1, keepdim=True) + eps).sqrt() * weight.cpu()


def route(logits, bias, rule):
    chances = 1 / (1 + torch.exp(-logits.cpu().double()))
    merits = (chances + bias.cpu()).tolist()
    groups = np.array_split(np.arange(len(merits)), rule.groups)
    groups.sort(key=lambda group: -sum(sorted(merits[expert] for expert in group)[-2:]))
    allowed = np.concatenate(groups[: rule.kept_groups]).tolist()
    ids = sorted(allowed, key=lambda expert: -merits[expert])[: rule.choices]
    return ids, chances[ids] / (chances[ids].sum() if rule.normalized else 1)
