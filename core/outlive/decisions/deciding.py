"""Recording a decision in the transaction that carries it out, and refusing one that is stale."""

import contextlib
import os
import socket
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from sqlalchemy import bindparam, select

from outlive.base.names import check_optional_name, digest, new_id, printable
from outlive.db import Query, Row, Store, Tx
from outlive.db.damage import Damage
from outlive.db.records import moment
from outlive.decisions.model import Action, AlreadyDecided, Decision
from outlive.decisions.tables import decisions

_LATEST = Query(
    select(decisions)
    .where(decisions.c.about == bindparam("about"))
    .order_by(decisions.c.at.desc())
    .limit(1)
)

_seen: ContextVar[float | None] = ContextVar("outlive_seen", default=None)


@contextlib.contextmanager
def as_of(seen: float) -> Iterator[None]:
    """For a person who looked at that time, by the database's clock.

    Their decision is refused if its subject has had another since. So is one that only repeats
    another, which for a program is harmless, and which they would take for their own.
    """
    token = _seen.set(seen)
    try:
        yield
    finally:
        _seen.reset(token)


def this_process() -> str:
    return printable(f"{socket.gethostname()}:{os.getpid()}")


def key_of(tenant: str, kind: str, subject: str) -> bytes:
    return digest("decision", tenant, kind, subject)


class Subject(NamedTuple):
    id: str
    name: str | None = None
    run: bytes | None = None
    run_id: str | None = None
    user_key: bytes | None = None

    @classmethod
    def of_run(cls, run: Row) -> "Subject":
        return cls(run.id, run.agent, run.key, run.id, run.user_key)

    @classmethod
    def of_effect(cls, effect: Row) -> "Subject":
        return cls(effect.key.hex(), effect.name, effect.run, effect.run_id, effect.user_key)


class Decider:
    """Make it before the transaction, which runs on another thread."""

    def __init__(self, store: Store, by: str | None) -> None:
        self._store, self._tenant, self._seen = store, store.tenant, _seen.get()
        self.name = check_optional_name(by, "by") or this_process()

    @property
    def is_person(self) -> bool:
        return self._seen is not None

    def latest(self, tx: Tx, kind: str, subject: str) -> Decision | None:
        row = tx.first(_LATEST, about=key_of(self._tenant, kind, subject))
        return row and view(self._store, row)

    def check(self, tx: Tx, kind: str, subject: str, *, repeats: bool = False) -> None:
        """Call it under the subject's lock. Say if the decision `repeats` what is already so."""
        if self._seen is None:
            return
        row = tx.first(_LATEST, about=key_of(self._tenant, kind, subject))
        if row is not None and (repeats or row.at > self._seen):
            raise AlreadyDecided(view(self._store, row))

    def note(self, tx: Tx, action: Action, subject: Subject, detail: Any = None) -> None:
        """`check`, and record the decision."""
        self.check(tx, action.kind, subject.id)
        tx.insert(
            decisions,
            id=new_id(),
            tenant=self._tenant,
            at=tx.now,
            actor=self.name,
            action=action,
            about=key_of(self._tenant, action.kind, subject.id),
            subject=subject.id,
            name=subject.name,
            run=subject.run,
            run_id=subject.run_id,
            user_key=subject.user_key,
            detail=None if detail is None else self._store.pack(detail, "The decision"),
        )


def view(store: Store, row: Row) -> Decision:
    damage = Damage(store)
    return damage.record(
        Decision,
        id=row.id,
        tenant=row.tenant,
        at=moment(row.at),
        by=row.actor,
        action=row.action,
        subject=row.subject,
        name=row.name,
        run_id=row.run_id,
        detail=damage.unpack("detail", row.detail),
    )
