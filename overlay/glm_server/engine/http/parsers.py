"""`api/reply/` in the shapes of sglang's two parsers, which pass a reply from one to the other."""

from __future__ import annotations

import json
import re
from collections.abc import AsyncIterator, Callable
from typing import Any

from sglang.srt.function_call import core_types
from sglang.srt.function_call.base_format_detector import BaseFormatDetector
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser import reasoning_parser

from glm_server.api.reply.calls import OPEN, CallParser, CallPart, Event, joined
from glm_server.api.reply.thinking import ThinkingParser
from glm_server.api.schemas.enforcing import is_enforceable
from glm_server.serving.launch import REPLY_PARSER


def register() -> None:
    reasoning_parser.ReasoningParser.DetectorMap[REPLY_PARSER] = ThinkingDetector
    FunctionCallParser.ToolCallParserEnum[REPLY_PARSER] = CallDetector


class ThinkingDetector(reasoning_parser.Glm45Detector):
    def __init__(self, tool_call_parser_active: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self._parser = ThinkingParser(
            is_thinking=self._in_reasoning, has_tools=tool_call_parser_active
        )
        self._held = ""

    def detect_and_parse(self, text: str) -> Any:
        (reasoning, rest), (more_reasoning, more) = self._parser.feed(text), self._parser.finish()
        reasoning, rest = reasoning + more_reasoning, rest + more
        if self._force_nonempty_content and not rest:
            reasoning, rest = "", reasoning
        return reasoning_parser.StreamingParseResult(rest, reasoning)

    def parse_streaming_increment(self, new_text: str) -> Any:
        return self._result(*self._parser.feed(new_text), is_last=False)

    def finish(self) -> Any:
        return self._result(*self._parser.finish(), is_last=True)

    def _result(self, reasoning: str, rest: str, *, is_last: bool) -> Any:
        self._held, reasoning = self._held + reasoning, ""
        if self.stream_reasoning or rest or is_last:
            self._held, reasoning = "", self._held
        return reasoning_parser.StreamingParseResult(rest, reasoning)


class CallDetector(BaseFormatDetector):
    """A reply is held to a grammar only where the request asks for a guarantee."""

    _parser: CallParser | None = None

    @property
    def incomplete_tool_call_indices(self) -> set[int]:
        index = self._parser.open_call if self._parser else None
        return set() if index is None else {index}

    def has_tool_call(self, text: str) -> bool:
        return OPEN in text

    def detect_and_parse(self, text: str, tools: list[Any]) -> Any:
        parser = self._parser_for(tools)
        return _result(parser.feed(text) + parser.finish())

    def parse_streaming_increment(self, new_text: str, tools: list[Any]) -> Any:
        return _result(self._parser_for(tools).feed(new_text))

    def finish(self, tools: list[Any]) -> Any:
        return _result(self._parser_for(tools).finish())

    def _parser_for(self, tools: list[Any]) -> CallParser:
        self._parser = self._parser or CallParser(
            {it.function.name: it.function.parameters for it in tools}
        )
        return self._parser

    def get_structural_tag_name(self) -> str:
        return "glm_4_7"

    def get_structural_tag(self, tools: list[Any], tool_choice: Any = "auto", **rest: Any) -> Any:
        """xgrammar would take a tool that does not say for a strict one."""
        tools = [it.model_copy(deep=True) for it in tools]
        for function in (it.function for it in tools if it.function.strict is None):
            function.strict = tool_choice != "auto" and is_enforceable(function.parameters)
        return super().get_structural_tag(tools, tool_choice, **rest)

    def get_auto_tool_call_structural_tag(self, **request: Any) -> Any:
        return None if request["parallel_tool_calls"] else self.get_structural_tag(**request)

    def structure_info(self) -> Any:
        raise NotImplementedError("only for formats that xgrammar does not know")


def _result(events: list[Event]) -> Any:
    calls = [
        core_types.ToolCallItem(tool_index=it.index, name=it.name, parameters=it.arguments)
        for it in joined(events)
        if isinstance(it, CallPart)
    ]
    text = "".join(it for it in events if isinstance(it, str))
    return core_types.StreamingParseResult(normal_text=text, calls=calls)


def whole_calls(
    original: Callable[..., Any],
    serving: Any,
    text: str,
    tools: Any,
    finish: dict[str, Any],
    *args: Any,
    **options: Any,
) -> Any:
    """sglang says that the model has called a tool even if it stopped halfway through the call."""
    before, result = dict(finish), original(serving, text, tools, finish, *args, **options)
    try:
        for call in result.tool_calls or ():
            json.loads(call.function.arguments)
    except ValueError:
        result.finish_reason.update(before)
    return result


async def stream_in_order(
    original: Callable[..., AsyncIterator[str]],
    serving: Any,
    index: int,
    delta: str,
    *args: Any,
    **options: Any,
) -> AsyncIterator[str]:
    """sglang sends a chunk's text before its calls, which would cut into a call that ends there."""
    *pieces, last = re.split("(?<=>)(?=.)", delta, flags=re.DOTALL)
    for piece in pieces:
        async for chunk in original(serving, index, piece, *args, **options | {"flush": False}):
            yield chunk
    async for chunk in original(serving, index, last, *args, **options):
        yield chunk
