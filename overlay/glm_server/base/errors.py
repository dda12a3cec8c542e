"""The one error that users see without a traceback."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from glm_server.base.status import notify_systemd, report_refusal, say


class Refusal(Exception):
    """Input or a setup that cannot work: what it concerns, why, and what to do."""

    exit_status = 2

    def __init__(self, subject: object, cause: str, remedy: str) -> None:
        super().__init__(subject, cause, remedy)
        self.subject, self.cause, self.remedy = str(subject), cause, remedy

    def __str__(self) -> str:
        return f"{self.subject}: {self.cause}\n  fix: {self.remedy}"


class TransientRefusal(Refusal):
    """A refusal whose cause may go away by itself, so a service manager should try again."""

    exit_status = 75


class Refusals(Refusal):
    """Several reasons at once, so that a user need not find them one start at a time."""

    def __init__(self, reasons: Sequence[Refusal]) -> None:
        super().__init__(*reasons[0].args)
        self.reasons = tuple(reasons)

    def __str__(self) -> str:
        return "\n".join(map(str, self.reasons))


def refuse_if_any(reasons: Sequence[Refusal]) -> None:
    if reasons:
        raise Refusals(reasons)


@contextmanager
def exit_on_refusal() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        say(str(refusal))
        report_refusal(refusal)
        notify_systemd(STATUS=refusal)
        raise SystemExit(refusal.exit_status) from None
