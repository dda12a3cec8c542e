"""Parts an answer into text and tool calls, however it is cut into chunks.

<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>...</tool_call>

Nothing in a value is escaped, so it ends only at an </arg_value> that <arg_key> or </tool_call>
follows. Every other tag in it is text.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from glm_server.api.reply.values import argument_types, as_json, quoted

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_KEY, _VALUE_END = "<arg_key>", "</arg_value>"
_NAME = re.compile(r"\s*([^\s<]{0,256})\s*")
_KEY_END = re.compile(r"</arg_key>\s*<arg_value>")


@dataclass(frozen=True)
class CallPart:
    """A call's first part has its name. The `arguments` of all its parts make one JSON object."""

    index: int
    name: str | None
    arguments: str


Event = str | CallPart
_Step = Iterator[Event]


def undecided_from(text: str, tag: str) -> int:
    """Where `tag` starts in `text`, or might once more has come."""
    if (start := text.find(tag)) >= 0:
        return start
    start = text.rfind("<", max(len(text) - len(tag), 0))
    return start if start >= 0 and tag.startswith(text[start:]) else len(text)


class CallParser:
    def __init__(self, tools: Mapping[str, Any]) -> None:
        """`tools` has the schema of each one's parameters."""
        self._tools, self._unread = tools, ""
        self._state: Callable[[], _Step] = self._in_text
        self._index, self._after_call = -1, False

    @property
    def open_call(self) -> int | None:
        """The index of a call that has begun and not ended."""
        return self._index if self._state in (self._in_key, self._in_value) else None

    def feed(self, text: str) -> list[Event]:
        self._unread += text
        events: list[Event] = []
        while True:
            before = self._state, len(self._unread)
            events += filter(None, self._state())
            if (self._state, len(self._unread)) == before:
                return events

    def finish(self) -> list[Event]:
        """A call that was cut short stays invalid JSON, so that no client acts on half of it."""
        rest, self._unread = self._unread, ""
        if self.open_call is not None or (self._after_call and not rest.strip()):
            return []
        return [rest] if rest else []

    def _take(self, count: int) -> str:
        taken, self._unread = self._unread[:count], self._unread[count:]
        return taken

    def _in_text(self) -> _Step:
        # Blanks wait, because those before a call are not part of the answer.
        start = undecided_from(self._unread, OPEN)
        blanks = len(self._unread[:start].rstrip())
        if blanks:
            self._after_call = False
            yield self._take(blanks)
            return
        if not self._unread.startswith(OPEN, start):
            return
        head = _NAME.match(self._unread, start + len(OPEN))
        assert head
        rest = self._unread[head.end() : head.end() + len(CLOSE)]
        if head[1] and rest.startswith((_KEY, CLOSE)):
            self._index, self._parameters, self._comma = (
                self._index + 1,
                self._tools.get(head[1]),
                "",
            )
            self._take(head.end())
            yield CallPart(self._index, head[1], "{")
            yield from self._next_argument()
        elif not _KEY.startswith(rest) and not CLOSE.startswith(rest):
            self._after_call = False
            yield self._take(start + len(OPEN))

    def _next_argument(self) -> _Step:
        if self._unread.startswith(_KEY):
            self._take(len(_KEY))
            self._state = self._in_key
        else:
            self._take(len(CLOSE))
            self._state, self._after_call = self._in_text, True
            yield CallPart(self._index, None, "}")

    def _in_key(self) -> _Step:
        if end := _KEY_END.search(self._unread):
            key = self._take(end.end())[: end.start()]
            self._types, self._value = argument_types(self._parameters, key), ""
            self._state, self._is_string = self._in_value, self._types == {"string"}
            yield CallPart(
                self._index, None, f"{self._comma}{quoted(key)}: " + '"' * self._is_string
            )
            self._comma = ", "

    def _in_value(self) -> _Step:
        if start := undecided_from(self._unread, _VALUE_END):
            yield from self._add_to_value(self._take(start))
        if not self._unread.startswith(_VALUE_END):
            return
        rest = self._unread[len(_VALUE_END) :].lstrip()
        if rest.startswith((_KEY, CLOSE)):
            self._unread = rest
            end = '"' if self._is_string else as_json(self._value, self._types)
            yield CallPart(self._index, None, end)
            yield from self._next_argument()
        elif not _KEY.startswith(rest) and not CLOSE.startswith(rest):
            yield from self._add_to_value(self._take(len(_VALUE_END)))

    def _add_to_value(self, text: str) -> _Step:
        if self._is_string:
            yield CallPart(self._index, None, quoted(text)[1:-1])
        else:
            self._value += text


def joined(events: list[Event]) -> list[Event]:
    """With neighbouring pieces of one text, or of one call, made one."""
    result: list[Event] = []
    for event in events:
        last = result[-1] if result else None
        if isinstance(event, str) and isinstance(last, str):
            result[-1] = last + event
        elif isinstance(event, CallPart) and isinstance(last, CallPart) and event.name is None:
            result[-1] = CallPart(last.index, last.name, last.arguments + event.arguments)
        else:
            result.append(event)
    return result
