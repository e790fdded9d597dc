"""Accepting or finding a run, in the transaction of its first claim."""

import contextlib
from dataclasses import dataclass

from outlive.base.flow import Flow
from outlive.db import Row, Store, Tx
from outlive.errors import UsageError
from outlive.kernel.children import Parent
from outlive.kernel.program import Program
from outlive.runs import turns
from outlive.runs.model import ENDED, NotRetryable, Run, RunStatus
from outlive.runs.tables import run_key
from outlive.runs.turns import OnWaiting, Request
from outlive.runs.views import find, is_stopped, view


@dataclass(frozen=True)
class Admission:
    program: Program
    store: Store
    """The run's tenant's."""
    run_id: str
    parent: Parent | None
    request: Request | None = None
    """None to resume a run that exists."""
    on_waiting: OnWaiting = OnWaiting.QUEUE

    @property
    def _key(self) -> bytes:
        return run_key(self.store.tenant, self.run_id)

    def hold(self) -> Flow[None]:
        if self.parent is not None:
            yield from self.parent.hold(self._key)

    def admit(self, tx: Tx) -> Row:
        if self.request is None:
            self._note(tx)
            return self._revive(tx, find(tx, self.store.tenant, self.run_id))
        parent = self.parent.attempt if self.parent else None
        if parent is not None:
            parent.check(tx)
        run = self._accept(tx)
        if parent is not None and run.turn == parent.row.turn and run.status not in ENDED:
            raise UsageError(
                f"The calling run has the turn on thread {run.thread!r}, so it would wait "
                "for ever. Use another thread, or enqueue."
            )
        # A message that is delivered twice must not get a second try at a guardrail.
        if not is_stopped(run):
            with contextlib.suppress(NotRetryable):
                return self._revive(tx, run)
        return run

    def enqueue(self) -> Flow[Run]:
        yield from self.hold()
        return (yield from self.store.write(lambda tx: view(tx, self.store, self._accept(tx))))

    def _accept(self, tx: Tx) -> Row:
        assert self.request is not None
        self._note(tx)
        return turns.accept(tx, self.store, self.request, self.on_waiting)

    def _note(self, tx: Tx) -> None:
        if self.parent is not None:
            self.parent.note(tx, self._key)

    def _revive(self, tx: Tx, run: Row) -> Row:
        failed = run.status == RunStatus.FAILED and self.program.serves(run)
        return turns.retry(tx, self.store, run) if failed else run
