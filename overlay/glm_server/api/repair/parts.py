"""What the three protocols' repairs share. Whatever is malformed is left for sglang to refuse."""

from __future__ import annotations

import base64
import functools
import json
import logging
from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]
_log = logging.getLogger(__name__)


def objects(value: Any) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def note(kind: object) -> str:
    what = str(kind).removeprefix("input_").removesuffix("_url").replace("_", " ")[:60]
    return f"[The {what} that stood here was left out, because this model reads only text.]"


def text_of_data(media_type: object, data: object) -> str | None:
    """Of base64, if it is text."""
    if not str(media_type).startswith(("text/", "application/json")):
        return None
    try:
        return base64.b64decode(str(data)).decode(errors="replace")
    except ValueError:
        return None


def text_of_file(file: Any) -> str:
    """OpenAI's form, whose `file_data` is a data URL."""
    url = file.get("file_data") if isinstance(file, dict) else None
    kind, _, data = str(url).removeprefix("data:").partition(",")
    if kind.startswith("text/") and not kind.endswith(";base64"):
        return unquote(data)
    return text_of_data(kind, data) or note("file")


def readable_arguments(arguments: Any) -> str:
    """The template needs an object. What was cut short is shown to the model as it stands."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
    try:
        if isinstance(parsed := json.loads(text or "{}"), dict):
            # Written anew, so that half a surrogate pair is no longer hidden in an escape.
            return json.dumps(parsed, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        pass
    return json.dumps({"invalid_json": text} if text.strip() else {})


def cannot_offer(tool: Json) -> None:
    _log_once(str(tool.get("type"))[:80])


@functools.lru_cache(maxsize=256)
def _log_once(kind: str) -> None:
    _log.warning(
        "Tools of the type %r are not offered to the model, which calls only functions", kind
    )
