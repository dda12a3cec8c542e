"""Changes to sglang's scheduler and detokenizer."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.constrained.reasoner_grammar_backend import ReasonerGrammarObject
from sglang.srt.constrained.xgrammar_backend import XGrammarGrammar, XGrammarGrammarBackend
from sglang.srt.managers.io_struct import BatchTokenIDOutput
from sglang.srt.managers.utils import is_health_check_generate_req

from glm_server.api.reply.calls import OPEN
from glm_server.api.reply.thinking import END_THINK
from glm_server.base import heartbeat


def report_prefill(
    original: Callable[..., None], reporter: Any, batch: Any, *args: Any, **options: Any
) -> None:
    """An idle server is probed all day, and that belongs in neither the log nor the metrics."""
    if batch is None or not all(map(is_health_check_generate_req, batch.reqs)):
        original(reporter, batch, *args, **options)


def note_output(
    original: Callable[..., None], sender: Any, output: Any, *args: Any, **options: Any
) -> None:
    if sender.socket is not None and isinstance(output, BatchTokenIDOutput):
        heartbeat.mark(heartbeat.SENT)
    original(sender, output, *args, **options)


def _answer_tokens(request: Any) -> int:
    if not request.require_reasoning:
        return len(request.output_ids)
    return len(request.output_ids) - request.reasoning_tokens if request._is_reasoning_over else 0


def stop_only_in_answer(original: Callable[..., bool], request: Any, *args: Any) -> bool:
    """For the two places that look for a stop string in a request's last tokens."""
    return _answer_tokens(request) > 0 and original(request, *args)


def tail_of_answer(original: Callable[..., int], request: Any, new_tokens: int) -> int:
    return min(original(request, new_tokens), max(_answer_tokens(request), 1))


def trim_only_answer(
    original: Callable[..., Any],
    detokenizer: Any,
    output: Any,
    finish: Any,
    *args: Any,
    **options: Any,
) -> Any:
    """Stock cuts at the first match, which may be in the reasoning."""
    if isinstance(output, str) and finish and isinstance(stop := finish.get("matched"), str):
        reasoning, end, answer = output.partition(END_THINK)
        if stop in answer:
            return reasoning + end + original(detokenizer, answer, finish, *args, **options)
    return original(detokenizer, output, finish, *args, **options)


def add_grammar(original: Callable[..., bool], grammars: Any, request: Any) -> bool:
    """A thinking budget is a grammar of sorts. Stock has one for all requests or for none."""
    if grammars._get_request_thinking_budget(request) is None:
        return original(grammars, request)
    backend = grammars.grammar_backend
    if not isinstance(getattr(backend, "grammar_backend", None), XGrammarGrammarBackend):
        request.set_finish_with_abort("A thinking budget needs --grammar-backend xgrammar.")
        return False
    is_compiling = original(grammars, request)
    if request.grammar is None:
        request.grammar = backend._make_grammar_object(None, request.require_reasoning)
        # The backend's own has no form for a CPU.
        request.grammar.apply_vocab_mask_fn = partial(XGrammarGrammar.apply_vocab_mask, None)
        grammars._apply_request_reasoning_config(request)
    return is_compiling


def restrain_reasoning(original: Callable[..., None], grammars: Any, request: Any) -> None:
    """Enforces its budget. A call within it would escape the calls' grammar, so none may start."""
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
