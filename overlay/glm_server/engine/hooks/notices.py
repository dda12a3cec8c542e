"""Filters sglang's log: which warnings a quiet start shows, and which lines are dropped.

The supervisor cannot pick out warnings itself, since sglang's log lines do not state a level.
"""

from __future__ import annotations

import logging
import re

from glm_server.api.exchange import current
from glm_server.base.status import report_notice

# These are about sglang's own GGUF code, other models, or choices that we made on purpose.
_IRRELEVANT = re.compile(
    "gguf quantization is not fully optimized"
    "|Cannot detect CUDA architecture"
    "|Ignore import error when loading"
    "|init_cpu_threads_env"
    "|Set(ting)? .* for DeepSeek"
    "|FlashInfer allreduce fusion is forcibly disabled"
    "|Fail to set RLIMIT_NOFILE"
    "|Using fallback token IDs"
    "|DSA with TP mode is active"
    "|to compile after serving started"  # the warm-up compiles them on purpose
    "|KV cache pool is full"  # the warm-up's largest batch can fill a small pool
)
_UNWANTED = re.compile("the budget is not enforced|emitted invalid JSON arguments")
_LONGEST = 500


class _ToSupervisor(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not _IRRELEVANT.search(text := record.getMessage().strip()):
            report_notice(f"warning: {' '.join(text.split())[:_LONGEST]}")


def report_warnings() -> None:
    # Not on the root logger, whose handlers sglang replaces.
    logging.getLogger("sglang").addHandler(_ToSupervisor(logging.WARNING))


def drop_false_alarms() -> None:
    """Drops three kinds of log line.

    One says that thinking budgets are not enforced, but we enforce them. One would put a reply's
    text in the log. The third is the traceback of a request that was merely refused.
    """
    messages = logging.getLogger("sglang.srt.entrypoints.anthropic.serving")
    messages.addFilter(lambda record: not _UNWANTED.search(str(record.msg)))
    responses = logging.getLogger("sglang.srt.entrypoints.openai.serving_responses")
    responses.addFilter(lambda record: not (record.exc_info and _is_refused()))


def _is_refused() -> bool:
    return bool((exchange := current.get()) and exchange.failure)
