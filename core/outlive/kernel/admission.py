"""Accepting or finding a run, in the transaction of its first claim."""

import contextlib
from dataclasses import dataclass

from outlive.base.flow import Flow
from outlive.db import Row, Store, Tx
from outlive.errors import UsageError
from outlive.kernel.children import Parent, Placed
from outlive.kernel.program import Program
from outlive.kernel.stand_ins import LEFT_FAILED, StandIns
from outlive.runs import acceptance, failures, family, turns
from outlive.runs.acceptance import OnWaiting
from outlive.runs.model import ENDED, NotRetryable, Run, RunStatus, Watched
from outlive.runs.new_rows import Request
from outlive.runs.tables import contents, run_key, runs
from outlive.runs.views import find, is_stopped, view


@dataclass(frozen=True)
class Admission:
    program: Program
    store: Store
    """The run's tenant's."""
    placed: Placed
    request: Request | None = None
    """None to resume a run that exists."""
    on_waiting: OnWaiting = OnWaiting.QUEUE
    watched: Watched | None = None

    @property
    def run_id(self) -> str:
        return self.placed.run_id

    @property
    def parent(self) -> Parent | None:
        return self.placed.parent

    @property
    def caller(self) -> Parent | None:
        return self.parent or self.placed.apart

    @property
    def _key(self) -> bytes:
        return run_key(self.store.tenant, self.run_id)

    @property
    def _stand_ins(self) -> StandIns:
        return self.caller.attempt.stand_ins if self.caller else StandIns()

    def hold(self) -> Flow[None]:
        """Call before `admit`."""
        yield from self.placed.hold(self._key)
        if self.caller is not None and self.caller.is_repeat:
            yield from self.caller.attempt._read_when_retried()
        if (caller := self.placed.apart) is not None and caller.is_repeat and self.request:
            yield from self._look_for_a_stand_in(caller)

    def _look_for_a_stand_in(self, caller: Parent) -> Flow[None]:
        """As for a child, though the two runs cannot be read in one transaction."""
        run = yield from self.store.reread(lambda tx: tx.get(runs, key=self._key))
        if run is not None and run.status == RunStatus.FAILED and (spot := caller.spot):
            caller.stand_in = yield from caller.attempt.store.read(
                lambda tx: self._stand_ins.after_an_error(tx, run, spot.key)
            )

    def admit(self, tx: Tx) -> Row:
        """Like `accept`, and a failed run is queued again."""
        run = self.accept(tx)
        if self.request is None:
            return self._revive(tx, run)
        # A message that is delivered twice must not get a second try at a guardrail.
        if not is_stopped(run):
            with contextlib.suppress(NotRetryable):
                return self._revive(tx, run)
        return run

    def enqueue(self) -> Flow[Run]:
        yield from self.placed.hold(self._key)

        def enqueue(tx: Tx) -> Run:
            return view(tx, self.store, self.accept(tx, will_wait=False))

        if self.parent is not None:
            return (yield from self.store.write_for(self.parent.attempt, enqueue))
        try:
            return (yield from self.store.write(enqueue))
        except Exception as error:
            if self.caller is not None:
                self.caller.met_outage(error)
                yield from self.caller.raised(error)
            raise

    def accept(self, tx: Tx, *, will_wait: bool = True) -> Row:
        request, parent = self.request, self.parent
        if request is None:
            run = find(tx, self.store.tenant, self.run_id)
        else:
            run = acceptance.accept(
                tx, self.store, request, self.on_waiting, is_known=self.placed.is_known
            )
        if self.watched and self.watched > (run.watched or 0) and run.request is not None:
            run = tx.change(runs, run, watched=int(self.watched))
        if parent is None:
            return run
        if request and parent.made_the_id and run.parent != request.inherited.get("parent"):
            run = tx.change(runs, run, **request.inherited)  # an earlier release started it
        if request and will_wait and run.status not in ENDED and run.thread != run.id:
            callers = parent.attempt.row, *family.ancestors(tx, parent.attempt.row)
            if any(one.turn == run.turn and one.status not in ENDED for one in callers):
                raise UsageError(
                    f"The calling run has the turn on thread {run.thread!r}, so it would wait "
                    "for ever. Use another thread, or enqueue."
                )
        parent.note(tx, self._key)  # last, since a child is locked before its parent
        return run

    def error_of(self, tx: Tx, run: Row) -> Exception | None:
        """Of a run that `admit` has left failed, though its caller has yet to be given that."""
        if self.is_own_child(run) or not self._may_revive(run):
            return None
        if not self._only_finds_it_failed(tx, run):
            return None
        content = tx.get(contents, run=run.key)
        outcome = self.store.unpack(content.outcome) if content and content.outcome else {}
        error = failures.raised_in(outcome)
        if error and (found := self._stand_in(tx, run)):
            failures.advise(error, LEFT_FAILED.format(run.id, found))
        return error

    def _stand_in(self, tx: Tx, run: Row) -> str | None:
        if self.caller is None:
            return self._stand_ins.for_no_run(tx, run, is_resumed=self.request is None)
        return self.caller.stand_in or self._stand_ins.on_its_failure(tx, run)

    def is_own_child(self, run: Row) -> bool:
        """Then `child_records.py` records how it has ended, and decides about another try."""
        return bool(self.parent and self.parent.spot and run.parent == self.parent.attempt.key)

    def _may_revive(self, run: Row) -> bool:
        failed = run.status == RunStatus.FAILED and self.program.serves(run)
        # A bound, or a failure in another process, raises no error that a replay could be given.
        caller = self.caller
        is_apart = caller is not None and caller.is_repeat and run.parent != caller.attempt.key
        was_seen = caller is not None and is_apart and (run.stopped_by or caller.has_gone_on)
        return failed and not (was_seen or self.placed.stays_failed or run.undo is not None)

    def _revive(self, tx: Tx, run: Row) -> Row:
        if not self._may_revive(run) or self._only_finds_it_failed(tx, run):
            return run
        is_tied = self.parent and run.parent == self.parent.attempt.key and not run.detached
        deadline_at = self.parent.attempt.row.deadline_at if self.parent and is_tied else None
        return turns.retry(tx, self.store, run, deadline_at=deadline_at)

    def _only_finds_it_failed(self, tx: Tx, run: Row) -> bool:
        """A run that asks for another's outcome, or is replayed, does not mean to try it again."""
        if (caller := self.caller) is None:  # a message or an answer may be delivered twice
            return self._stand_in(tx, run) is not None
        if run.parent == caller.attempt.key:
            return caller.is_repeat or self._stand_ins.is_untold(tx, run)
        is_its_own = caller.is_repeat or caller.attempt.has_record(run.key.hex())
        was_heard = (is_its_own or self.request is not None) and self._stand_in(tx, run)
        return bool(was_heard) or not caller.asks_again_for(run)
