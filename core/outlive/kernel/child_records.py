"""Starting a child once, and recording how it ended as a step's outcome is recorded."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

from outlive.base import background, flow
from outlive.base.flow import Flow
from outlive.db import Row, Tx
from outlive.errors import UnreadableValue, UsageError
from outlive.kernel import child_waits, citations, earlier_sends, removed_results, send_gate
from outlive.kernel.admission import Admission
from outlive.kernel.attempt import Attempt
from outlive.kernel.child import Child, recorded
from outlive.kernel.child_waits import Kin, Waiter
from outlive.kernel.driving import drive_undo
from outlive.kernel.entries import Codec, Entry
from outlive.kernel.halts import inside_effect
from outlive.kernel.stand_ins import LEFT_FAILED
from outlive.kernel.trail import Spot
from outlive.runs import failures, journal, turns
from outlive.runs.api import Runs
from outlive.runs.model import (
    ENDED,
    NotRetryable,
    Run,
    RunConflict,
    RunReason,
    RunStatus,
    RunTimeout,
    StepKind,
)
from outlive.runs.tables import contents, run_key, runs
from outlive.runs.views import is_stopped, view

_BOUNDS = (RunReason.DEADLINE, RunReason.BUDGET)


class _Verdict(Codec[Any]):
    """The rest stays with the child, where erasing its user finds it."""

    def dump(self, value: Run) -> Any:
        return [str(value.status), value.reason and str(value.reason), value.error]

    def load(self, stored: Any) -> Any:
        status, reason, error = stored
        then = {"status": RunStatus(status), "reason": reason and RunReason(reason), "error": error}
        # Someone may have retried it since.
        return then if status == RunStatus.COMPLETED else then | {"output": None, "text": None}


class Offspring(Child):
    def __init__(
        self, admission: Admission, *, name: str | None = None, is_awaited: bool = False
    ) -> None:
        assert admission.parent is not None
        key = run_key(admission.store.tenant, admission.run_id)
        super().__init__(
            admission.parent.attempt, admission.run_id, key, name, admission.program.name
        )
        self._admission = admission
        request, store = admission.request, admission.store
        is_detached = request is not None and bool(request.inherited.get("detached"))
        self._kin = Kin(key, admission.program, store, is_awaited, is_detached)

    def _result(self, timeout: float | None) -> Flow[Any]:
        run = yield from self._outcome(
            self._spot("result"), raises=True, insists=True, timeout=timeout
        )
        return run.output

    def _wait(self, timeout: float | None) -> Flow[Run]:
        return self._outcome(self._spot("end"), timeout=timeout)

    def _cancel(self) -> Flow[None]:
        attempt, label = self._attempt, f"cancelling {self.name or self.agent}"
        spot, parent = self._spot("cancel", label), self._admission.parent
        entry = Entry(attempt, spot, StepKind.STEP, label)

        def work() -> Flow[None]:
            yield from send_gate.hold(attempt, spot)
            run = yield from Runs(self._kin.store).cancel.flow(self.id)
            if run.status is RunStatus.CANCELLED and parent and parent.spot:
                said = earlier_sends.CANCELS + parent.spot.key
                entry.spot = dataclasses.replace(spot, anywhere=said)
            else:  # it had ended, and the parent goes on as if it will do no more
                entry._tells_of(self._kin.key)

        yield from recorded(entry, work(), Codec())

    def _watch(self, children: Iterable[Child]) -> Flow[Callable[[], Flow[str]]]:
        attempt, own = self._attempt, cast(Iterable[Offspring], children)
        waiter = yield from _waiter(attempt, [child._kin for child in own])

        def next_to_end() -> Flow[str]:
            return (yield from _next_of(attempt, waiter)).hex()

        return next_to_end

    def _spot(self, what: str, label: str | None = None) -> Spot:
        place = self._attempt.require_place("Waiting for a child")
        return self._attempt.trail.at(place, place.key(what, self.id), label or self._label)

    @property
    def _label(self) -> str:
        return f"the end of {self.name or self.agent}"

    def start(self, *, is_bounded: bool = True) -> Flow[bool]:
        """Once, however often it is replayed. False if the id is that of a run that is no child."""
        admission, attempt, kin = self._admission, self._attempt, self._kin
        parent, children = admission.parent, attempt.children
        assert parent is not None

        def start(tx: Tx) -> Row:
            if (row := admission.accept(tx)).parent != attempt.key:
                why = f"Run {self.id!r} exists, and is not this run's child. Use another run_id."
                raise RunConflict(why, view(tx, kin.store, row))
            return row

        yield from admission.placed.hold(kin.key, is_bounded=is_bounded)
        row = None
        try:
            with children.doing("start"):
                # Admitting it would continue it, though how it ended is on record.
                has_ended = parent.spot is not None and attempt.has_record(f"{parent.spot.key} end")
                if not parent.is_noted and kin.is_awaited and not has_ended:
                    row = yield from background.awaiting(
                        lambda: child_waits.begin(attempt, kin, admission.admit)
                    )
                elif not parent.is_noted:
                    yield from kin.store.write_for(attempt, start)
                elif kin.is_awaited and not parent.made_the_id:
                    row = yield from kin.store.read(
                        lambda tx: tx.get(runs, key=kin.key), single=True
                    )
        except Exception as error:
            yield from parent.raised(error)
            raise
        if row is not None and row.parent != attempt.key:
            return False
        if row is not None and row.status not in ENDED and kin.key not in children.guests:
            children.ended.pop(kin.key, None)
        children.kin.append(kin)
        return True

    def as_called(self, timeout: float | None) -> Flow[Run]:
        """What `run` and `resume` give."""
        assert self._admission.parent is not None and self._admission.parent.spot is not None
        start = self._admission.parent.spot
        spot = self._attempt.trail.at(start.place, f"{start.key} end", self._label)
        return self._outcome(spot, raises=True, timeout=timeout)

    def _outcome(
        self,
        spot: Spot,
        *,
        raises: bool = False,
        insists: bool = False,
        timeout: float | None = None,
    ) -> Flow[Run]:
        attempt = self._attempt
        entry = Entry(attempt, spot, StepKind.STEP, self._label)

        def work() -> Flow[Run]:
            stand_in = (yield from self._try_again(entry)) if entry.replaces else None
            until = None
            if timeout is not None and self._kin.is_awaited:
                until = time.time() + timeout
            elif timeout is not None:  # it holds across a pause, and starts anew after a failure
                failed_at = yield from attempt.store.read(
                    lambda tx: journal.last_moved(tx, attempt.key, [RunReason.RETRY])
                )
                key = f"{spot.key} since {failed_at}"
                until = timeout + (yield from attempt.first_seen(key, "timeout", _now()))
            run, error = yield from self._end(until)
            while run.reason in _BOUNDS:
                # If the bound was the parent's, it ends for the same reason.
                yield from attempt.afford.flow(model_call=run.reason is RunReason.BUDGET)
                if not (yield from self._revive(self._was_stopped_with_its_parent)):
                    break
                run, error = yield from self._end(until)
            # An agent may answer with what it was handed, as one inside a tool does.
            request = self._admission.request
            asker = attempt.run_id if request and request.framework != "job" else None
            yield from citations.inherit(attempt, [self.id, asker])
            entry._tells_of(self._kin.key)
            try:
                if raises and error is not None:
                    raise error
                return run.raise_for_status() if insists else run
            except Exception as failure:
                if stand_in:
                    failures.advise(failure, LEFT_FAILED.format(self.id, stand_in))
                raise

        # Read first: once the record has had its turn, nothing may let a later one overtake it.
        now, earlier = None, attempt.recorded(entry.key)
        if earlier is not None and earlier.kind is StepKind.STEP:
            attempt.children.ended.setdefault(self._kin.key, None)
            with attempt.children.working():
                now, _ = yield from self._read()
        found = yield from recorded(entry, work(), _Verdict())
        if not isinstance(found, Run):
            assert now is not None
            found = now.model_copy(update=found)
        # A tool may hand it to a model, and a replay would find another try's.
        found = found.model_copy(update={"traceback": None}) if found.traceback else found
        run = yield from removed_results.guarded(attempt, self._kin.key, found)
        if insists and run.removed and run.output is None:
            raise UsageError(f"Run {self.id!r} was erased, so it has no result.")
        return run

    def _try_again(self, entry: Entry) -> Flow[str | None]:
        """Its failure failed the parent, so it is continued with it. Or else this says why not."""
        attempt = self._attempt
        earlier = attempt.recorded(entry.key)
        if earlier is None or earlier.detail == journal.CANCELLED:
            return None

        def stand_in(tx: Tx) -> str | None:
            row = tx.get(runs, key=self._kin.key)
            if row.status != RunStatus.FAILED:
                return None
            return attempt.stand_ins.after_an_error(tx, row, entry.key)

        if found := (yield from self._kin.store.read(stand_in)):
            return found
        yield from send_gate.hold(attempt, entry.spot)
        # First, or a replay could be given the error of a child that has gone on.
        yield from entry.forget_error()
        # Not one that a guardrail has stopped.
        yield from self._revive(lambda tx, row: row.stopped_by or not is_stopped(row))
        return None

    def _was_stopped_with_its_parent(self, tx: Tx, child: Row) -> bool:
        """By a bound. The parent has been continued since, which the child has yet to be."""
        stopped_at = journal.last_moved(tx, child.parent, _BOUNDS)
        began_at = journal.last_moved(tx, child.key, [RunReason.RETRY]) or child.created_at
        if stopped_at is None or began_at >= stopped_at:
            return False
        return not self._attempt.stand_ins.after_a_bound(tx, child, stopped_at)

    def _revive(self, deserves: Callable[[Tx, Row], object]) -> Flow[bool]:
        attempt, kin = self._attempt, self._kin

        def retry(tx: Tx) -> bool:
            row = tx.get(runs, key=kin.key)
            if row.status == RunStatus.FAILED and deserves(tx, row):
                deadline_at = None if row.detached else attempt.row.deadline_at
                with contextlib.suppress(NotRetryable):
                    row = turns.retry(tx, kin.store, row, deadline_at=deadline_at)
            attempt.check(tx)
            return row.status not in ENDED

        if goes_on := (yield from kin.store.write_for(attempt, retry)):
            attempt.children.ended.pop(kin.key, None)
        return goes_on

    def _end(self, until: float | None) -> Flow[tuple[Run, BaseException | None]]:
        attempt, kin = self._attempt, self._kin
        while True:
            if kin.key not in attempt.children.ended:
                try:
                    yield from _next_of(attempt, (yield from _waiter(attempt, [kin], until)), until)
                except TimeoutError:
                    run, _ = yield from self._read()
                    why = f"Run {run.id!r} is still {run.status}. It goes on."
                    raise RunTimeout(why, run) from None
            ending, attempt.children.ended[kin.key] = attempt.children.ended.get(kin.key), None
            if ending and not kin.is_awaited and ending.run.status is RunStatus.COMPLETED:
                ending = None  # a framework's live result holds more than a replay would get
            run, error = ending or (yield from self._read())
            if run.status in ENDED:
                break
            del attempt.children.ended[kin.key]  # someone has retried it
        if run.undone:
            yield from background.awaiting(
                lambda: drive_undo(kin.program.declared, kin.store, of=kin.key)
            )
        return run, error

    def _read(self) -> Flow[tuple[Run, BaseException | None]]:
        kin, store = self._kin, self._kin.store

        def read(tx: Tx) -> tuple[Run, Row]:
            content = tx.get_soon(contents, run=kin.key)
            return view(tx, store, tx.get(runs, key=kin.key)._replace(id=self.id)), content()

        run, content = yield from store.read(read)
        if content is None or content.outcome is None:
            return run, None
        try:
            outcome = store.unpack(content.outcome)  # a view would show a lost class as a dict
        except UnreadableValue as error:
            self._attempt.stop(error)
        if run.status is not RunStatus.COMPLETED:
            return run, failures.raised_in(outcome)
        run = run.model_copy(
            update={"output": store.unpack(content.outcome, strict=False)["output"]}
        )
        with self._attempt.needing(f"The result of child {self.id!r}"):
            output = yield from background.awaiting(lambda: kin.program.load_output(run))
        return run.model_copy(update={"output": output}), None


def _now() -> Flow[float]:
    return flow.call(time.time, inline=True)


def _waiter(attempt: Attempt, kin: Sequence[Kin], until: float | None = None) -> Flow[Waiter]:
    # A child may be on the very loop that this call blocks.
    may_stay = attempt.children.is_patient and (yield from flow.can_wait())
    # The `timeout` of `run` bounds only the wait for another owner, and within one attempt.
    must_stay = inside_effect.get() or (until is not None and kin[0].is_awaited)
    timeout = None if until is None else until - time.time()
    return Waiter(kin, may_stay=may_stay, must_stay=must_stay, timeout=timeout)


def _next_of(attempt: Attempt, waiter: Waiter, until: float | None = None) -> Flow[bytes]:
    key = yield from background.awaiting(lambda: child_waits.next_of(attempt, waiter))
    if key is not None:
        return key
    attempt.proceed(beside_pauses=True)
    if inside_effect.get():
        raise UsageError(
            "A child waits, and its parent cannot be parked inside an effect. Wait for the child "
            "outside the effect, or list a tool that only runs children in read_only=."
        )
    attempt.children.awaited.update(waiter.pending)
    attempt.pause(RunReason.CHILD, None if waiter.must_stay else until)
