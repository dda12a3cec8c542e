"""Limits each request's reasoning, through the grammar object that sglang masks its logits by."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.constrained.reasoner_grammar_backend import ReasonerGrammarObject
from sglang.srt.constrained.xgrammar_backend import XGrammarGrammar, XGrammarGrammarBackend

from glm_server.api.reply.calls import OPEN


def add_grammar(original: Callable[..., bool], grammars: Any, request: Any) -> bool:
    """Gives a request with a thinking budget a grammar object, which is what enforces it.

    sglang does this only with --enable-strict-thinking, and then for every request.
    """
    if grammars._get_request_thinking_budget(request) is None:
        return original(grammars, request)
    backend = grammars.grammar_backend
    if not isinstance(getattr(backend, "grammar_backend", None), XGrammarGrammarBackend):
        request.set_finish_with_abort("A thinking budget needs --grammar-backend xgrammar.")
        return False
    is_compiling = original(grammars, request)
    if request.grammar is None:
        request.grammar = backend._make_grammar_object(None, request.require_reasoning)
        # The backend's apply_vocab_mask does not support a CPU, but the grammar's does.
        request.grammar.apply_vocab_mask_fn = partial(XGrammarGrammar.apply_vocab_mask, None)
        grammars._apply_request_reasoning_config(request)
    return is_compiling


def restrain_reasoning(original: Callable[..., None], grammars: Any, request: Any) -> None:
    """Turns on the token filter that enforces the budget, and bans tool calls in the reasoning.

    The grammar for calls applies only after the reasoning, so an earlier call would escape it.
    """
    original(grammars, request)
    backend = getattr(grammars.grammar_backend, "grammar_backend", None)
    if not isinstance(grammar := request.grammar, ReasonerGrammarObject):
        return
    if not isinstance(backend, XGrammarGrammarBackend):
        return
    if OPEN in (request.sampling_params.structural_tag or ""):
        opening = grammars.scheduler.tokenizer.encode(OPEN, add_special_tokens=False)
        grammar.think_excluded_token_ids = opening if len(opening) == 1 else None
    if grammar.max_think_tokens >= 0 or grammar.think_excluded_token_ids:
        grammar.enable_token_filter, grammar.token_filter_fn = True, backend.set_token_filter
