"""What went wrong with a request, in the words that each protocol's clients know."""

from __future__ import annotations

import json
import re
import sys
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

QUEUE_IS_FULL = "The request queue is full."  # sglang's scheduler says the same
RETRY_AFTER_SECONDS = 5
_TOO_LONG = re.compile(r"prompt is too long: \d+ tokens > \d+ maximum")
_OUR_FOLDERS = {sys.prefix, sys.base_prefix, str(Path(__file__).parents[1])} - {"/", "/usr"}
_PLACE_IN_SOURCE = re.compile(
    r'\s*File "[^"]*", line \d+(, in \S+)?'
    r"|(\[[\d:]+\] )?/\S+\.(cc|h|py):\d+:?"
    rf"|({'|'.join(map(re.escape, _OUR_FOLDERS))})/\S*"
)
_LONGEST_MESSAGE = 2000
# The names that Anthropic's clients expect; OpenAI's go by the status.
_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class PromptTooLong(ValueError):
    def __init__(self, tokens: int, most: int) -> None:
        # Claude Code reads both numbers out of exactly these words.
        super().__init__(f"prompt is too long: {tokens} tokens > {most} maximum")


class Protocol(Enum):
    CHAT = auto()  # and the other routes with OpenAI's errors
    MESSAGES = auto()
    RESPONSES = auto()

    @classmethod
    def of(cls, path: str) -> Protocol:
        if path.startswith("/v1/messages"):
            return cls.MESSAGES
        return cls.RESPONSES if path.startswith("/v1/responses") else cls.CHAT


@dataclass(frozen=True)
class Failure:
    status: int
    message: str

    @classmethod
    def saying(cls, status: int, message: object) -> Failure:
        """sglang passes errors on as text, and loses their status on the way."""
        text = str(message)[: 2 * _LONGEST_MESSAGE]
        if too_long := _TOO_LONG.match(text):
            return cls(400, too_long[0])
        if re.match(rf"(503: )?{QUEUE_IS_FULL}", text):
            return cls(503, QUEUE_IS_FULL)
        return cls(int(status), _PLACE_IN_SOURCE.sub("", text)[:_LONGEST_MESSAGE])

    @property
    def headers(self) -> dict[str, str]:
        return {
            401: {"WWW-Authenticate": "Bearer"},
            429: {"Retry-After": str(RETRY_AFTER_SECONDS)},
            503: {"Retry-After": str(RETRY_AFTER_SECONDS)},
        }.get(self.status, {})

    @property
    def error(self) -> dict[str, Any]:
        code = "context_length_exceeded" if _TOO_LONG.match(self.message) else self.status
        return {"type": _TYPES.get(self.status, "api_error"), "message": self.message, "code": code}

    def body(self, protocol: Protocol = Protocol.MESSAGES) -> dict[str, Any]:
        if protocol is Protocol.MESSAGES:
            return {"type": "error", "error": self.error}
        # Some of sglang's routes have these at the top, where clients may read them.
        flat = self.error | {"object": "error", "param": None, "code": self.status}
        return flat | {"error": self.error | {"param": None}}

    def event(self, protocol: Protocol, response: dict[str, Any], number: int) -> bytes:
        """The end of a stream. Responses wants its `response` so far, and the event's `number`."""
        if protocol is Protocol.MESSAGES:
            return sse(self.body())
        if protocol is Protocol.CHAT:
            return sse({"error": self.error | {"object": "error"}}) + b"data: [DONE]\n\n"
        code = self.error["code"]
        if isinstance(code, int):
            code = "invalid_prompt" if code < 500 else "server_error"
        failed = response | {"status": "failed", "error": {"code": code, "message": self.message}}
        return sse({"type": "response.failed", "sequence_number": number, "response": failed})


def sse(event: dict[str, Any]) -> bytes:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()
