"""Exports the hits and misses of the experts' slots, among sglang's Prometheus metrics."""

from __future__ import annotations

import threading
import time

from glm_server.model.expert_ram import ExpertRam, Traffic

_COUNTERS = {
    "hits": "Experts that a step found in their slots",
    "misses": "Experts that a step had to fetch",
    "fetched_bytes": "Bytes of experts copied from RAM to the card",
}


def export_traffic(ram: ExpertRam, rank: int) -> None:
    # Imported late: sglang must first set up the folder for multiprocess metrics.
    from prometheus_client import Counter, Gauge

    counters = {
        name: Counter(f"glm_server_expert_{name}", meaning, ["tp_rank"]).labels(rank)
        for name, meaning in _COUNTERS.items()
    }
    meaning = "Hits among the look-ups of the last busy second"
    rate = Gauge("glm_server_expert_hit_rate", meaning, ["tp_rank"], multiprocess_mode="mostrecent")

    def follow() -> None:
        before = Traffic()
        while True:
            time.sleep(1)
            now = ram.traffic()
            added, before = now - before, now
            for name, counter in counters.items():
                counter.inc(getattr(added, name))
            if added.hit_rate is not None:
                rate.labels(rank).set(added.hit_rate)

    threading.Thread(target=follow, daemon=True).start()
