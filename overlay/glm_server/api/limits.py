"""What a generation request may hold. One bad value that reaches the scheduler ends the server.

Every route's request becomes a GenerateReqInput, which is checked here. Fields are allowed by
name, so that one which a later sglang adds is refused until it has a rule.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import re
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo

from glm_server.api.schemas.enforcing import enforceable, enforceable_within

MAX_CHOICES = 64  # n
MAX_SEQUENCES = 256  # prompts times n
MAX_TOP_LOGPROBS = 128
MAX_LOGPROBS = 4 << 20  # in one reply
MAX_LOGPROBS_AT_ONCE = 1 << 17  # with their texts; every other stream waits while those are written
MAX_NESTING = 200
MAX_RULES = 4000
_DEFAULT_NEW_TOKENS = 128  # of /generate
_MAX_INT = 2**31 - 1
_GRAMMARS = ("json_schema", "structural_tag", "regex", "ebnf")


def _in_vocabulary(token: int | str, info: ValidationInfo) -> int | str:
    if not 0 <= int(token) < (size := (info.context or {})["vocabulary"]):
        raise ValueError(f"token ids run from 0 to {size - 1}")
    return token


def _compilable(grammar: str) -> str:
    """The compiler is C++ inside the scheduler: it takes C strings, and it recurses."""
    steps = (1 if bracket in "([{" else -1 for bracket in re.findall(r"[][(){}]", grammar))
    depths = itertools.accumulate(steps, lambda depth, step: max(depth + step, 0))
    if "\0" in grammar or max(depths, default=0) > MAX_NESTING:
        raise ValueError(f"a grammar may hold no NUL, and nest {MAX_NESTING} brackets deep")
    return grammar


def _has_few_rules(grammar: str) -> str:
    """A long chain of them holds the scheduler up for seconds at each token."""
    if grammar.count("::=") > MAX_RULES:
        raise ValueError(f"a grammar may have {MAX_RULES:,} rules")
    return grammar


_Token = Annotated[int, AfterValidator(_in_vocabulary)]
_Tokens = Annotated[list[_Token], Field(max_length=256)]
_Count = Annotated[int, Field(ge=0, le=_MAX_INT)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Label = Annotated[str, Field(max_length=1024)]
_Grammar = Annotated[str, Field(max_length=1 << 20), AfterValidator(_compilable)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _Sampling(_Strict):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_new_tokens: _Count | None = None
    min_new_tokens: _Count | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=1e-9, le=1)
    top_k: int | None = Field(None, ge=-1, le=1 << 30)
    min_p: float | None = Field(None, ge=0, le=1)
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=2)
    logit_bias: (
        dict[
            Annotated[str, AfterValidator(_in_vocabulary)], Annotated[float, Field(ge=-100, le=100)]
        ]
        | None
    ) = None
    sampling_seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: _Label | list[_Label] | None = None
    stop_token_ids: _Tokens | None = None
    json_schema: _Grammar | None = None
    structural_tag: _Grammar | None = None
    regex: _Grammar | None = None
    ebnf: Annotated[_Grammar, AfterValidator(_has_few_rules)] | None = None
    stream_interval: int | None = Field(None, ge=1, le=_MAX_INT)
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    ebnf_full_assistant: bool | None = None
    # sglang's chat route marks requests with these, and checks them itself.
    custom_params: dict[Annotated[str, Field(pattern="^__sglang_")], bool | _Tokens] | None = None


class _Request(_Strict):
    sampling_params: _Sampling
    logprob_start_len: int | None = Field(None, ge=-1, le=_MAX_INT)
    top_logprobs_num: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    token_ids_logprob: _Tokens | None = None
    priority: int | None = Field(None, ge=-_MAX_INT, le=_MAX_INT)
    cache_salt: _Label | None = None
    extra_key: _Label | None = None
    routing_key: _Label | None = None
    conversation_id: _Label | None = None
    return_logprob: bool | None = None


_ALLOWED = {
    *_Request.model_fields,
    *("text", "input_ids"),  # checked once tokenized
    "rid",
    # The scheduler sees none of the rest, or only as a typed flag.
    *("stream", "background", "require_reasoning", "return_text_in_logprobs"),
    *("return_prompt_token_ids", "log_metrics", "no_logs", "custom_labels", "received_time"),
    "external_trace_header",
}


def check_before_expansion(request: Any) -> int:
    """sglang copies a request n times before it looks at anything. Returns its sequences."""
    for field in dataclasses.fields(request):
        value = getattr(request, field.name)
        is_unset = value is field.default or value is False or value in ([], {})
        if field.name not in _ALLOWED and not is_unset:
            raise ValueError(f"{field.name}: not supported by this server")
    if request.rid is not None:
        ids = request.rid if isinstance(request.rid, list) else [request.rid]
        if not ids or not all(isinstance(it, str) and 16 <= len(it) <= 256 for it in ids):
            raise ValueError("rid: must have 16 to 256 characters")
    samplings = request.sampling_params
    samplings = samplings if isinstance(samplings, list) else [samplings or {}]
    choices = [sampling.get("n", 1) for sampling in samplings]
    if not all(type(n) is int and 1 <= n <= MAX_CHOICES for n in choices):
        raise ValueError(f"n: must be a whole number from 1 to {MAX_CHOICES}")
    prompts = request.text or request.input_ids or []
    count = (
        len(prompts)
        if isinstance(prompts, list) and prompts and not isinstance(prompts[0], int)
        else 1
    )
    if (sequences := count * max(choices, default=1)) > MAX_SEQUENCES:
        raise ValueError(f"a request may ask for {MAX_SEQUENCES} sequences, its prompts times n")
    return sequences


def check_sequence(request: Any, ids: Sequence[int], vocabulary: int) -> None:
    if not len(ids):
        raise ValueError("the prompt is empty")
    check_ids(ids, vocabulary)
    fields = {name: getattr(request, name) for name in _Request.model_fields}
    fields["sampling_params"] = {k: v for k, v in request.sampling_params.items() if v is not None}
    try:
        checked = _Request.model_validate(fields, context={"vocabulary": vocabulary})
    except ValidationError as error:
        first = error.errors()[0]
        cause = (
            "not supported by this server" if first["type"] == "extra_forbidden" else first["msg"]
        )
        raise ValueError(f"{'.'.join(map(str, first['loc'][:2]))}: {cause}") from None

    sampling = checked.sampling_params
    if any(getattr(sampling, name) for name in _GRAMMARS) and (
        sampling.min_new_tokens or sampling.ignore_eos
    ):
        raise ValueError("min_tokens and ignore_eos leave a finished grammar no token to choose")
    start = checked.logprob_start_len
    if start is not None and start > len(ids):
        raise ValueError(f"logprob_start_len: past the prompt's {len(ids)} tokens")


def hold_logprobs(request: Any, prompt_tokens: int, sequences: int, is_unbounded: bool) -> None:
    """Refuses too many alternatives. A reply with no limit of its own ends before it has them."""
    width = sequences * ((request.top_logprobs_num or 0) + len(request.token_ids_logprob or ()))
    if not (request.return_logprob and width):
        return
    start, sampling = request.logprob_start_len, request.sampling_params
    scored = prompt_tokens - start if start is not None and start >= 0 else 0
    at_once = MAX_LOGPROBS_AT_ONCE if request.return_text_in_logprobs else MAX_LOGPROBS
    room = (MAX_LOGPROBS if request.stream else at_once) // width - scored
    wanted = sampling.get("max_new_tokens", _DEFAULT_NEW_TOKENS)
    if (wanted is None or is_unbounded) and room > 0:
        wanted = sampling["max_new_tokens"] = room if wanted is None else min(wanted, room)
    if wanted is None or wanted > room or scored * width > at_once:
        raise ValueError(
            f"a reply may hold {at_once:,} top logprobs at once, and a stream "
            f"{MAX_LOGPROBS:,} in all: lower n, top_logprobs or max_tokens, or stream the reply"
        )


def check_ids(ids: Sequence[Any], vocabulary: int) -> None:
    if set(map(type, ids)) - {int} or min(ids, default=0) < 0 or max(ids, default=0) >= vocabulary:
        raise ValueError(f"token ids run from 0 to {vocabulary - 1}")


def make_schemas_enforceable(sampling: dict[str, Any]) -> None:
    for name, rewrite in ("json_schema", enforceable), ("structural_tag", enforceable_within):
        try:
            parsed = json.loads(sampling.get(name) or "")
        except ValueError:
            continue  # there is none, or the compiler will refuse it
        sampling[name] = json.dumps(rewrite(parsed), ensure_ascii=False)
