"""The keyword arguments with which a run is asked for."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, TypedDict

from outlive.db.records import instant, quoted, seconds
from outlive.errors import UsageError

MOST_PRIORITY = 1_000_000


class Addressing(TypedDict, total=False):
    """The keyword arguments that say whose run it is."""

    thread: str | None
    """By default the run has a thread of its own."""
    user: str | None
    tenant: str | None
    run_id: str | None
    data: Any


class Queueing(Addressing, total=False):
    """And those that say when it is to start."""

    priority: int | None
    """Higher goes first. By default 0."""
    delay: timedelta | float | None
    at: datetime | None


def timing(to: Mapping[str, Any], priority: int) -> dict[str, Any]:
    """As a `Request` has it."""
    given, delay, at = to.get("priority"), to.get("delay"), to.get("at")
    if given is not None and (
        type(given) is bool or not isinstance(given, int) or abs(given) > MOST_PRIORITY
    ):
        raise UsageError(
            f"priority must be a whole number within ±{MOST_PRIORITY:,}: {quoted(given)}."
        )
    if delay is not None and at is not None:
        raise UsageError("Give delay= or at=, not both.")
    return {
        "rank": -int(priority if given is None else given),
        "delay": 0 if delay is None else seconds(delay, "delay"),
        "at": None if at is None else instant(at, "at="),
    }
