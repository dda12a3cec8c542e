"""Shows and changes what transformers' model chooses: each token's keys, and its experts."""

import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

_HIDDEN = -1e30  # a masked candidate scores less than this


class _TopKs(TorchFunctionMode):
    """Hands the top-k calls of one module to `choose`, so that all other arithmetic is its own."""

    def __init__(self, choose, layer, kinds):
        super().__init__()
        self.choose, self.layer, self.kinds = choose, layer, list(kinds)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, torch.Tensor.topk) or not (kind := self.kinds.pop(0)):
            return result
        scores, best = (it.flatten(0, -2) for it in (args[0], result.indices))
        scores = scores.where(scores > _HIDDEN, -torch.inf)
        chosen = self.choose(self.layer, kind, scores, best).reshape(result.indices.shape)
        return torch.return_types.topk((args[0].gather(-1, chosen), chosen))


@contextlib.contextmanager
def choosing(oracle, choose):
    """`choose(layer, kind, scores, best)` returns the indices to use in place of `best`.

    The kinds are "keys", "groups" and "experts". Both tensors have a row for each token.
    """

    def patched(module, layer, *kinds):
        original = module.forward

        def forward(*arguments, **options):
            with _TopKs(choose, layer, kinds) as calls:
                result = original(*arguments, **options)
            assert not calls.kinds, "transformers no longer makes these top-k calls"
            return result

        return mock.patch.object(module, "forward", forward)

    with contextlib.ExitStack() as stack:
        for number, layer in enumerate(oracle.model.layers):
            if layer.self_attn.indexer is not None:
                stack.enter_context(patched(layer.self_attn.indexer, number, "keys"))
            if hasattr(layer.mlp, "gate"):  # its first top-k only scores the groups
                stack.enter_context(patched(layer.mlp.gate, number, None, "groups", "experts"))
        yield


def size_of(scores):
    """Each row's largest magnitude, to which its rounding errors are proportional."""
    return scores.nan_to_num(neginf=0).abs().amax(1)
