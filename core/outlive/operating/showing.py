"""Stored values as a person or a script reads them. Whatever a user or a model wrote stays text."""

import base64
import dataclasses
import json
import math
import re
from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timedelta
from enum import Enum
from typing import Any

from pydantic import BaseModel

from outlive.db.records import stamp as stamp
from outlive.errors import UsageError
from outlive.schedules.model import Schedule
from outlive.usage.model import UsageTotal
from outlive.waits.model import Wait

# What steers a terminal, reorders or hides text, or cannot be encoded. Newline and tab are let by.
_UNSEEN = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069"
    "\ud800-\udfff\ufeff\U000e0000-\U000e007f]"
)
_UNITS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}

_TONES = {
    "good": ("completed", "approved", "answered", "done", "ok", "undone"),
    "busy": ("running", "started", "queued", "retryable", "pending", "being undone"),
    "held": (
        "waiting",
        "open",
        "approval",
        "question",
        "warning",
        "paused",
        "retrying",
        "left standing",
    ),
    "bad": (
        "failed",
        "unknown",
        "crashed",
        "dead",
        "unserved",
        "flagged",
        "error",
        "missing",
        "damaged",
        "not undone",
    ),
}


def tone(state: str | None) -> str:
    """How a state is coloured: good, busy, held, bad or plain."""
    return next((name for name, states in _TONES.items() if state in states), "plain")


def visible(text: str) -> str:
    """`text` with every character that would act instead of being seen spelled out."""
    return _UNSEEN.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def jsonable(value: Any) -> Any:
    """`value` in JSON's types alone. Unlike `values.plain`, it takes anything."""
    if isinstance(value, Enum):
        return jsonable(value.value)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, int) and value.bit_length() > 10_000:
        return hex(value)  # Python refuses to write so many decimal digits
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, BaseModel):
        return jsonable(dict(value))
    if dataclasses.is_dataclass(value):
        return {f.name: jsonable(getattr(value, f.name, None)) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        pairs = [(jsonable(key), jsonable(item)) for key, item in value.items()]
        named = {k if isinstance(k, str) else json.dumps(k): item for k, item in pairs}
        return named if len(named) == len(pairs) else [list(pair) for pair in pairs]
    if isinstance(value, list | tuple | set | frozenset):
        return [jsonable(item) for item in value]
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    return str(value)


def as_json(value: Any, indent: int | None = None) -> str:
    return visible(json.dumps(jsonable(value), indent=indent, ensure_ascii=False))


def in_full(value: Any) -> str:
    """A string as it is, and anything else as JSON."""
    if isinstance(value, str):
        return visible(value)
    line = as_json(value)
    return line if len(line) <= 72 else as_json(value, indent=2)


def brief(value: Any, limit: int = 100) -> str:
    """One line of at most `limit` characters."""
    line = " ".join(in_full(value).split()) if isinstance(value, str) else as_json(value)
    return line if len(line) <= limit else f"{line[: limit - 1]}…"


def span(length: timedelta) -> str:
    """A length of time in its two largest units."""
    left = abs(length.total_seconds())
    if left < 1:
        return f"{int(left * 1000)}ms"
    parts: list[str] = []
    for unit in "dhms":
        count, left = divmod(left, _UNITS[unit])
        if count or parts:
            parts.append(f"{count:.0f}{unit}" if count else "")
    return " ".join(parts[:2]).strip()


def ago(moment: datetime | None) -> str:
    if moment is None:
        return ""
    passed = datetime.now(UTC) - moment
    if abs(passed) < timedelta(seconds=1):
        return "now"
    return f"{span(passed)} ago" if passed > timedelta(0) else f"in {span(passed)}"


def timing(schedule: Schedule) -> str:
    if schedule.every is not None:
        return f"every {span(schedule.every)}"
    if schedule.at is not None:
        return f"once, at {stamp(schedule.at)}"
    return f"{schedule.cron} ({schedule.timezone or 'UTC'})"


def about(wait: Wait) -> str:
    shown = wait.payload if wait.args is None else wait.args
    return f"{wait.tool or wait.event or ''} {'' if shown is None else brief(shown)}".strip()


def used(total: UsageTotal) -> str | None:
    """None if nothing was used."""
    parts = []
    if calls := total.model_calls:
        parts.append(f"{calls:,} model call{'s' * (calls > 1)}")
    if total.input_tokens or total.output_tokens:
        cached = f" ({total.cached_tokens:,} cached)" * bool(total.cached_tokens)
        reasoning = f" ({total.reasoning_tokens:,} reasoning)" * bool(total.reasoning_tokens)
        parts.append(f"{total.input_tokens:,} tokens in{cached}")
        parts.append(f"{total.output_tokens:,} out{reasoning}")
    if total.amount:
        parts.append(f"{total.amount:,f} in charges")
    return ", ".join(parts) or None


def parse_span(text: str, what: str) -> timedelta:
    """A span such as `30d`. A bare number is refused: a wrong guess at its unit could delete."""
    found = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([wdhms])", text.strip())
    if found is None:
        raise UsageError(f"{what} takes a number and a unit (s, m, h, d or w), such as 30d.")
    length = timedelta(seconds=float(found[1]) * _UNITS[found[2]])
    if length.days > 36_500:
        raise UsageError(f"{what} must be less than a hundred years.")
    return length


def parse_json(text: str | None, what: str) -> Any:
    """The value that a person typed as JSON; None if they gave none."""
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f'{what} is not JSON ({error}). Text goes in "double quotes".') from None
