"""What each key has used: as totals for the page, as Prometheus counters, and a log line each."""

from __future__ import annotations

import functools
import logging
import time
from collections import Counter, defaultdict
from contextvars import ContextVar
from typing import Any

_MEANINGS = {
    "prompt_tokens": "Tokens in prompts, cached or not",
    "cached_tokens": "Tokens in prompts that the prefix cache had",
    "generated_tokens": "Tokens generated, reasoning included",
}
_REPORTED_AS = dict(
    zip(_MEANINGS, ("prompt_tokens", "cached_tokens", "completion_tokens"), strict=True)
)
_log = logging.getLogger(__name__)


class Ledger:
    def __init__(self) -> None:
        self.totals: dict[str, Counter[str]] = defaultdict(Counter)

    @functools.cached_property
    def _counters(self) -> dict[str, Any]:
        from prometheus_client import Counter  # only once sglang has set up their folder

        requests = Counter("glm_server_requests", "Requests to generate", ["key", "status"])
        tokens = {
            name: Counter(f"glm_server_{name}", it, ["key"]) for name, it in _MEANINGS.items()
        }
        return tokens | {"requests": requests}

    def add(self, key: str, what: str, amount: int, *labels: object) -> None:
        self.totals[key][what] += amount
        self._counters[what].labels(key, *labels).inc(amount)


class Tally:
    """Of one request. Its tokens count as they come, so one that is cut short counts too."""

    def __init__(self, ledger: Ledger, key: str) -> None:
        self._ledger, self._key = ledger, key
        self._counted: Counter[tuple[int, str]] = Counter()
        self._start = time.perf_counter()
        self.clocks: list[Any] = []  # sglang's, one for each sequence

    def note(self, output: Any, choices: int) -> None:
        """One of sglang's: a reply so far, or a list of them. `choices` share each prompt."""
        for index, reply in (
            enumerate(output) if isinstance(output, list) else [(output.get("index", 0), output)]
        ):
            for what, field in _REPORTED_AS.items():
                more = (reply["meta_info"].get(field) or 0) - self._counted[index, what]
                if more >= 0 and (index % choices == 0 or what == "generated_tokens"):
                    self._counted[index, what] += more
                    self._ledger.add(self._key, what, more)

    def finish(self, route: str, status: int) -> None:
        self._ledger.add(self._key, "requests", 1, status)
        prompt, cached, generated = (
            sum(count for (_, kind), count in self._counted.items() if kind == what)
            for what in _MEANINGS
        )
        line = f"key={self._key} route={route} status={status}"
        line += f" prompt={prompt} cached={cached} generated={generated}"
        if at := min((it.first_token_time for it in self.clocks if it.first_token_time), default=0):
            line += f" first_token={at - self._start:.2f}s"
            line += f" speed={max(generated - 1, 0) / (time.perf_counter() - at):.1f}/s"
        _log.info("Request: %s", line)


current_tally: ContextVar[Tally | None] = ContextVar("tally", default=None)
