"""Settings that point a coding agent at a server. They name the key's variable, never the key."""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass

from glm_server.api.keys import KEY_VARIABLE

_PATIENCE_MS = 3_600_000  # a long prompt's prefill, behind others in the queue


@dataclass(frozen=True)
class Server:
    url: str
    model: str
    context: int
    needs_key: bool

    @property
    def output(self) -> int:
        """Any length that fits is served, but agents keep this much of the context free."""
        return min(32_000, self.context // 4)


def claude(server: Server) -> str:
    names = (
        "ANTHROPIC_MODEL",
        *(f"ANTHROPIC_DEFAULT_{it}_MODEL" for it in ("OPUS", "SONNET", "HAIKU")),
    )
    variables = {
        "ANTHROPIC_BASE_URL": server.url,
        **dict.fromkeys(names, server.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": server.context,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": server.output,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": 1,
        "API_TIMEOUT_MS": _PATIENCE_MS,
    }
    lines = [f"export {name}={shlex.quote(str(value))}" for name, value in variables.items()]
    key = f'"${KEY_VARIABLE}"' if server.needs_key else "none"  # without one, it asks for a login
    return "\n".join([*lines, f"export ANTHROPIC_AUTH_TOKEN={key}"])


def codex(server: Server) -> str:
    def table(**values: object) -> list[str]:
        return [
            f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in values.items()
        ]

    top = table(
        model=server.model,
        model_provider="glm",
        model_context_window=server.context,
        model_auto_compact_token_limit=server.context - server.output,
        web_search="disabled",
    )
    provider = table(
        name="glm-server",
        base_url=f"{server.url}/v1",
        wire_api="responses",
        stream_idle_timeout_ms=_PATIENCE_MS,
        **{"env_key": KEY_VARIABLE} if server.needs_key else {},
    )
    return "\n".join([*top, "", "[model_providers.glm]", *provider])


def opencode(server: Server) -> str:
    key = {"apiKey": f"{{env:{KEY_VARIABLE}}}"} if server.needs_key else {}
    model = {
        "reasoning": True,
        "tool_call": True,
        "interleaved": {"field": "reasoning_content"},
        "limit": {"context": server.context, "output": server.output},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "glm-server",
        "options": {"baseURL": f"{server.url}/v1", "timeout": _PATIENCE_MS, **key},
        "models": {server.model: model},
    }
    return json.dumps({"model": f"glm/{server.model}", "provider": {"glm": provider}}, indent=2)


# What writes each agent's settings, and where they go.
AGENTS: dict[str, tuple[Callable[[Server], str], str]] = {
    "claude": (claude, "Run these in your shell, or add them to its profile."),
    "codex": (codex, "Put this at the top of ~/.codex/config.toml."),
    "opencode": (opencode, "Put this into ~/.config/opencode/opencode.json."),
}
