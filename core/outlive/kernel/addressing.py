"""The keyword arguments with which a run is asked for."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, TypedDict

from outlive.db.records import instant, quoted, seconds
from outlive.errors import UsageError

MOST_PRIORITY = 1_000_000


class Addressing(TypedDict, total=False):
    """The keyword arguments of `run` and `stream`, which say whose run it is. All are optional."""

    thread: str | None
    """The conversation that the run continues. By default it has a thread of its own."""
    user: str | None
    """Whom the run acts for. A thread belongs to its first user."""
    tenant: str | None
    """By default the ledger's."""
    run_id: str | None
    """Your idempotency key for the run, such as a message's id. By default a new one is made."""
    data: Any
    """Any storable value that the run will need. It is there as `current_run().data`.

    It may differ when the run is asked for again, as by a parent's replay. The first one counts.
    """


class Queueing(Addressing, total=False):
    """The keyword arguments of `enqueue` and `start`: those of `Addressing`, and when to start."""

    priority: int | None
    """Workers take the highest first. It is a whole number within a million of 0, the default.

    Among equals, agents take turns, each agent's tenants take turns, and a tenant's runs go in the
    order in which they became due. So one tenant's backlog delays another's run by one claim.
    Priority does not change the order on a thread.
    """
    delay: timedelta | float | None
    """Put the start off by this long. The run joins its thread only when it is due."""
    at: datetime | None
    """Put the start off until this time, which needs a zone."""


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
