"""Recording a decision in the transaction that carries it out, and refusing one that is stale."""

import contextlib
import functools
import os
import socket
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from outlive.base.names import check_optional_name, new_id, printable
from outlive.db import Row, Store, Tx
from outlive.db.store import current_fence
from outlive.decisions import queries
from outlive.decisions.model import Action, AlreadyDecided, Decision
from outlive.decisions.queries import key_of, view
from outlive.decisions.tables import HEAD, decisions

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
    return _process(os.getpid())


@functools.cache
def _process(pid: int) -> str:
    return printable(f"{socket.gethostname()}:{pid}")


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
        self._store, self._tenant = store, store.tenant
        # An undo may run within a person's request, but its code has not looked at their page.
        self._seen = _seen.get() if current_fence.get() is None else None
        self.name = check_optional_name(by, "by") or this_process()
        self._is_named = by is not None

    @property
    def is_person(self) -> bool:
        return self._seen is not None

    def latest(self, tx: Tx, kind: str, subject: str) -> Decision | None:
        """For a run, that may be one about its parent."""
        row = queries.latest(tx, self._tenant, kind, subject)
        return row and view(self._store, row)

    def check(
        self, tx: Tx, kind: str, subject: str, *, repeats: bool | Collection[Action] = False
    ) -> None:
        """Call it under the subject's lock.

        Say if the decision `repeats` what is already so, or which actions have made it so.
        """
        # Dated from before its wait for the lock, it would pass for one that a page has shown.
        tx.catch_up()
        if self._seen is None:
            return
        row = queries.latest(tx, self._tenant, kind, subject)
        if row is not None and repeats and repeats is not True:
            row = queries.latest(tx, self._tenant, kind, subject, repeats) or row
            repeats = row.action in repeats
        if row is not None and (repeats or row.at > self._seen):
            raise AlreadyDecided(view(self._store, row))

    def note_if_named(self, tx: Tx, action: Action, subject: Subject, detail: Any = None) -> None:
        """For what programs do all day, and people now and then."""
        if self._is_named:
            self.note(tx, action, subject, detail)

    def note(self, tx: Tx, action: Action, subject: Subject, detail: Any = None) -> None:
        """`check`, and record the decision."""
        self.check(tx, action.kind, subject.id)
        tx.insert(
            decisions,
            id=new_id(),
            tenant=self._tenant,
            at=tx.now,
            actor=self.name,
            actor_head=self.name[:HEAD],
            action=action,
            about=key_of(self._tenant, action.kind, subject.id),
            subject=subject.id,
            name=subject.name,
            run=subject.run,
            run_id=subject.run_id,
            user_key=subject.user_key,
            detail=None if detail is None else self._store.pack(detail, "The decision"),
        )
