"""Sends the warm-up requests, and then polls /health."""

from __future__ import annotations

import threading
import time
from http import HTTPStatus
from typing import Any

from glm_server.api.access import PROBE_NAME
from glm_server.serving.client import Client, RequestFailed
from glm_server.serving.settings import Settings
from glm_server.serving.warm_up import WarmUp


class HealthMonitor(threading.Thread):
    """/health passes while steps finish or advance, so a busy engine passes it too."""

    def __init__(self, client: Client | None, settings: Settings, warm_up: WarmUp) -> None:
        super().__init__(daemon=True)
        self._client, self._settings, self._warm_up = client, settings, warm_up
        self.warming: str | None = None
        self.failure: str | None = None  # why the warm-up failed, if retrying cannot help
        self.last_healthy: float | None = None
        self.done = threading.Event()

    def run(self) -> None:
        if self._client is None:
            return
        try:
            self._warm(self._client)
        except RequestFailed as error:
            self.failure = f"the warm-up was answered with {error}"
        if self.failure:
            return
        self.last_healthy, stall = time.monotonic(), self._settings.stall_timeout
        while not self.done.wait(min(15, stall / 4)):
            if self._client.answers("/health", timeout=stall):
                self.last_healthy = time.monotonic()

    def _warm(self, client: Client) -> None:
        status = self._ask(client, "/status")
        if status["caller"] != PROBE_NAME:  # another server with no key would answer too
            self.failure = f"another server has taken {client.url}; stop it, or give --port"
            return
        requests = self._warm_up.requests(status)
        for number, request in enumerate(requests, 1):
            try:
                self._ask(client, "/generate", request.body)
            except RequestFailed as error:
                if not (request.is_optional and error.status == HTTPStatus.BAD_REQUEST):
                    raise
            self.warming = f"Warming up: {100 * number // len(requests)}%"

    def _ask(self, client: Client, path: str, body: object = None) -> Any:
        """Tries again while the server does not listen yet, or is busy with clients."""
        while True:
            try:
                return client.request(path, body, timeout=self._settings.start_timeout)
            except RequestFailed as error:
                is_transient = error.status in (None, HTTPStatus.SERVICE_UNAVAILABLE)
                if not is_transient or self.done.wait(0.2):
                    raise
