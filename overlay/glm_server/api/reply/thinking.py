"""Parts a reply into its reasoning and the rest, however it is cut into chunks."""

from __future__ import annotations

from glm_server.api.reply.calls import OPEN, CallParser, CallPart, undecided_from

THINK, END_THINK = "<think>", "</think>"


class ThinkingParser:
    """The model sometimes calls a tool without closing its reasoning, and sometimes only drafts a
    call there. Such a call counts if the reply ends with it; until that is known, it is held back.
    """

    def __init__(self, *, is_thinking: bool, has_tools: bool) -> None:
        self._is_thinking, self._has_tools = is_thinking, has_tools
        self._unread, self._at_start = "", True
        self._trial: _Trial | None = None

    def feed(self, text: str) -> tuple[str, str]:
        """Returns more of the reasoning, and more of the rest."""
        self._unread += text
        if self._at_start:
            if THINK.startswith(self._unread) and self._unread != THINK:
                return "", ""
            self._at_start = False
            if self._unread.startswith(THINK):
                self._unread, self._is_thinking = self._unread.removeprefix(THINK), True
        return self._read(is_last=False)

    def finish(self) -> tuple[str, str]:
        return self._read(is_last=True)

    def _take(self, count: int | None = None) -> str:
        taken = self._unread[:count]
        self._unread = self._unread[len(taken) :]
        return taken

    def _read(self, *, is_last: bool) -> tuple[str, str]:
        reasoning = ""
        while self._is_thinking:
            tags = (END_THINK, OPEN) if self._has_tools else (END_THINK,)
            reasoning += self._take(min(undecided_from(self._unread, tag) for tag in tags))
            if self._unread.startswith(END_THINK):
                self._take(len(END_THINK))
                self._is_thinking = False
            elif self._has_tools and self._unread.startswith(OPEN):
                self._trial = self._trial or _Trial()
                is_only_calls = self._trial.is_only_calls(self._unread, is_last=is_last)
                if is_only_calls and not is_last:
                    return reasoning, ""
                if is_only_calls:
                    return reasoning, self._take().rstrip().removesuffix(END_THINK)
                reasoning, self._trial = reasoning + self._take(len(OPEN)), None
            else:
                return reasoning + (self._take() if is_last else ""), ""
        return reasoning, self._take()


class _Trial:
    """Reads on from a <tool_call> in the reasoning, as if it began the answer."""

    def __init__(self) -> None:
        self._parser, self._read, self._text = CallParser({}), 0, ""

    def is_only_calls(self, held: str, *, is_last: bool) -> bool:
        events = self._parser.feed(held[self._read :]) + (self._parser.finish() if is_last else [])
        self._read = len(held)
        for event in events:
            if not isinstance(event, CallPart):
                self._text += event
            elif self._text:
                return False
        if is_last:
            return self._parser.open_call is None and self._text.strip() in ("", END_THINK)
        return END_THINK.startswith(self._text.strip())
