"""Who is told of what. It is stored, since a process without the code may make the change."""

import functools
import json
from collections.abc import Iterable
from enum import StrEnum

from outlive.db import Tx
from outlive.db.records import Record
from outlive.db.schema import meta


class NoticeKind(StrEnum):
    WAIT_OPENED = "wait.opened"
    WAIT_CLOSED = "wait.closed"
    EFFECT_UNKNOWN = "effect.unknown"
    RUN_ENDED = "run.ended"


class Handler(Record):
    name: str
    version: str
    kinds: tuple[str, ...]
    tenant: str | None
    """None if it is told of every tenant."""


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
