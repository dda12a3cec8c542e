"""Sizes as people type and read them."""

from __future__ import annotations

import re
import unicodedata

from glm_server.base.errors import Refusal
from glm_server.base.units import SIZE, bytes_of
from glm_server.planning.geometry import PAGE

GIB = 1 << 30
_MAX_CARDS = 256
_COUNT_FIRST = re.compile(rf"(?:(?P<count>\d{{1,9}})\s*[x*]\s*)?{SIZE}")
_COUNT_LAST = re.compile(rf"{SIZE}\s*[x*]\s*(?P<count>\d{{1,9}})")
_EXAMPLES = "write 8x96GiB, or list the cards: 96GiB,96GiB,48GiB"


def parse_cards(text: str) -> tuple[int, ...]:
    """The bytes of each card in `8x96GiB`, `96,96,48` or `2 x 96 gb + 48 gb`."""

    def refusal(cause: str) -> Refusal:
        return Refusal(f"--gpus {text}", cause, _EXAMPLES)

    cleaned = _normalized(text).replace("\N{MULTIPLICATION SIGN}", "x").strip(",")
    if re.search(r"\d,\d(?![\d.]|\s*[x*])|\d,\d{3}\s*m", cleaned) and not re.search(
        r"[bg],", cleaned
    ):
        raise refusal("a comma separates cards, and this one may be part of a number")
    cards: list[int] = []
    groups = re.split(r"\s*[,+;]\s*", cleaned)
    for group in groups:
        match = _COUNT_FIRST.fullmatch(group) or _COUNT_LAST.fullmatch(group)
        if match is None:
            raise refusal(f"{group!r} is not a card size")
        count, size = int(match["count"] or 1), float(match["size"])
        if not match["unit"]:
            if size > 1024:
                raise refusal(f"{match['size']} needs a unit")
            if count > size or (len(groups) == 1 and not match["count"] and size <= 16):
                raise refusal("it is unclear what is the number of cards and what their size")
        if size == 0 or not 1 <= count <= _MAX_CARDS - len(cards):
            raise refusal(f"it must be 1 to {_MAX_CARDS} cards, none of them empty")
        cards += [bytes_of(match)] * count
    return tuple(cards)


def parse_bytes(text: str, flag: str) -> int:
    """`128GiB`, `128 GB` or `1.5t`."""
    match = re.fullmatch(SIZE, _normalized(text))
    if match is None or not match["unit"]:
        raise Refusal(f"{flag} {text}", "not a size with a unit", "write it as 128GiB")
    return bytes_of(match)


def parse_tokens(text: str) -> int:
    """`131072`, `131,072` or `128k`. As in model cards, k is 1,024."""
    cleaned = _normalized(text).removesuffix("tokens").strip()
    if re.fullmatch(r"\d{1,12}|\d{1,3}([,_ ']\d{3}){1,3}", cleaned):
        tokens = int(re.sub(r"\D", "", cleaned))
    elif match := re.fullmatch(r"(\d{1,9}(?:\.\d{1,2})?)\s*([km])i?", cleaned):
        tokens = int(float(match[1]) * {"k": 1 << 10, "m": 1 << 20}[match[2]])
    else:
        unclear = re.search(r"\d[.,]\d", cleaned)
        cause = "its separator could mean thousands or a fraction" if unclear else "not a count"
        raise Refusal(f"--context {text}", cause, "write 131072 or 128k")
    if tokens < PAGE:
        raise Refusal(
            f"--context {text}", f"less than one page of {PAGE} tokens", "write 131072 or 128k"
        )
    return tokens


def _normalized(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().lower()


def format_bytes(count: float) -> str:
    for unit, size in (("GiB", GIB), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if abs(count) >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} B"
