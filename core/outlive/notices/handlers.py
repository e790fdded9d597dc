"""Who is told of what. It is stored, since a process without the code may make the change."""

import functools
import json
from collections.abc import Iterable
from enum import StrEnum

from outlive.db import Tx
from outlive.db.records import Record
from outlive.db.schema import meta


class NoticeKind(StrEnum):
    """What a handler can be told of."""

    WAIT_OPENED = "wait.opened"
    """A run asks for an approval, an answer or an event. Timers are left out."""
    WAIT_CLOSED = "wait.closed"
    """Such a wait has ended. An expiry is noticed when its run is next continued."""
    EFFECT_UNKNOWN = "effect.unknown"
    """An effect's outcome has come into doubt, in a run or outside one."""
    RUN_ENDED = "run.ended"
    """A run has completed, failed or been cancelled. One that is retried ends again."""


class Handler(Record):
    """A function declared with `@ledger.on`, as the database knows it."""

    name: str
    version: str
    kinds: tuple[str, ...]
    tenant: str | None
    """That of the scoped ledger on which it was declared, or None if it is told of every tenant."""


@functools.lru_cache(maxsize=16)
def parse(stored: str | None) -> tuple[Handler, ...]:
    return tuple(map(Handler.model_validate, json.loads(stored or "[]")))


def store(tx: Tx, handler: Handler) -> None:
    if handler not in parse(tx.handlers):
        _replace(tx, handler.name, handler.tenant, [handler])


def remove(tx: Tx, name: str, tenant: str | None) -> bool:
    return _replace(tx, name, tenant, [])


def _replace(tx: Tx, name: str, tenant: str | None, new: Iterable[Handler]) -> bool:
    before = parse(tx.get(meta, id=1, lock=True).handlers)
    kept = [one for one in before if (one.name, one.tenant) != (name, tenant)]
    after = [one.model_dump() for one in (*kept, *new)]
    tx.handlers = json.dumps(after) if after else None
    tx.update(meta, {"id": 1}, handlers=tx.handlers)
    return len(kept) < len(before)
