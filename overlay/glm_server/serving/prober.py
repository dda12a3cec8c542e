"""Asks the engine for its first generations, and from then on for its health."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence

from glm_server.serving.client import Client
from glm_server.serving.settings import Settings


class Prober(threading.Thread):
    """/health passes while steps finish or advance, so a busy engine passes it too."""

    def __init__(self, client: Client | None, settings: Settings, warm_up: Sequence[int]) -> None:
        super().__init__(daemon=True)
        self._client, self._settings, self._warm_up = client, settings, warm_up
        self.warming: str | None = None
        self.last_healthy: float | None = None
        self.done = threading.Event()

    def run(self) -> None:
        if self._client is None:
            return
        patience, stall = self._settings.start_timeout, self._settings.stall_timeout
        # Sampled, because flashinfer compiles its sampler on first use.
        sampling = {"max_new_tokens": 4, "ignore_eos": True, "top_p": 0.9, "top_k": 40}
        for number, length in enumerate(self._warm_up):
            body = {"input_ids": [number] * length, "sampling_params": sampling}
            while not self._client.answers("/generate", body, timeout=patience):
                if self.done.wait(0.2):
                    return
            self.warming = f"Warming up: {100 * (number + 1) // len(self._warm_up)}%"
        self.last_healthy = time.monotonic()
        while not self.done.wait(min(15, stall / 4)):
            if self._client.answers("/health", timeout=stall):
                self.last_healthy = time.monotonic()
