"""An attempt's waits: asking, finding the answer on replay, and asking again."""

import dataclasses
from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn

from outlive.base.flow import Flow, operation
from outlive.base.telemetry import log
from outlive.db import Store, Tx
from outlive.db.records import seconds
from outlive.effects.edit_checks import Signature
from outlive.errors import OutliveError
from outlive.kernel import frameworks
from outlive.kernel.halts import Halts
from outlive.kernel.trail import Spot, Trail
from outlive.runs.claims import Claim
from outlive.runs.model import StepKind
from outlive.runs.tenure import Tenure
from outlive.waits import asking
from outlive.waits.model import Wait, WaitKind, WaitStatus

_MOST_ANEW = 3
_ASKS_ANEW = (
    "Run %s asks again, because its replay shows something else than a person was shown. If that "
    "differs on every replay, the run stops as diverged: record it with current_run().step(...)."
)


class AttemptWaits:
    """The part of an `Attempt` that is about waits."""

    if TYPE_CHECKING:  # what it needs of the rest
        store: Store
        halts: Halts
        trail: Trail
        tenure: Tenure
        record: Any
        needing: Any

        @property
        def key(self) -> bytes: ...
        @property
        def run_id(self) -> str: ...
        def proceed(self) -> None: ...
        def check(self, tx: Tx) -> None: ...
        def lose(self, error: OutliveError) -> None: ...
        def has_record(self, key: str) -> bool: ...
        def diverged(self, what: str) -> NoReturn: ...
        def _keep_excuses(self) -> Flow[None]: ...

    def __init__(self, claim: Claim) -> None:
        self._waits = claim.waits
        self._final_slots = {row.slot for row in claim.waits.values() if asking.is_final(row)}

    @operation
    def ask(
        self,
        key: str,
        kind: WaitKind,
        *,
        payload: Any = None,
        tool: str | None = None,
        args: dict[str, Any] | None = None,
        timeout: timedelta | float | None = asking.DEFAULT_DEADLINE,
        event: str | None = None,
        after_signal: int | None = None,
        spot: Spot | None = None,
        accepts: Mapping[str, Any] | Signature | None = None,
        problem: str | None = None,
        after: Wait | None = None,
    ) -> Flow[Wait]:
        """The wait at `key` that shows exactly this, opened if it is new. If it is open, `park`.

        With a `spot`, a replay has to come to it again. It `accepts` what fits a JSON schema or,
        as an approval, a tool's `Signature`, which also has it asked again after an edit that a
        validator refuses. To ask again yourself, give the `problem`, and `after` which approval.
        """
        signature = accepts if isinstance(accepts, Signature) else None
        schema = accepts.accepts(args or {}) if isinstance(accepts, Signature) else accepts
        question = asking.Question(key, kind, payload, tool, args, None, event, after_signal)
        limit = None if timeout is None else seconds(timeout, "timeout")
        question = dataclasses.replace(question, seconds=limit, accepts=schema, problem=problem)
        while True:
            if after is not None:
                problem = after.describe_problem(problem or "it was not taken")
                question = dataclasses.replace(question, after=after.id, problem=problem)
            wait = after = yield from self._wait_for(question, spot)
            if signature is None or not (problem := (yield from self._judge(wait, signature))):
                return wait

    def _judge(self, wait: Wait, signature: Signature) -> Flow[str | None]:
        """An edit passes once and for all: by the next replay its tool may have run."""
        key = f"edit {wait.id}"
        is_edit = wait.status is WaitStatus.APPROVED and wait.entered is not None
        if not is_edit or wait.accepts is None or self.has_record(key):
            return None
        if (problem := signature.problem(wait.args or {}, wait.entered)) is None:
            yield from self.record.flow(key, None, kind=StepKind.NOTE, name="edit checked")
        return problem

    def _wait_for(self, question: asking.Question, spot: Spot | None) -> Flow[Wait]:
        if self.halts.was_swallowed:  # only a handler that caught the pause would ask this
            self.proceed()
        yield from self._keep_excuses()
        trace = self.trail.trace(spot, excuses=False) if spot else None
        question = dataclasses.replace(question, trace=trace and trace.pack())

        def ask(tx: Tx) -> Wait:
            self.check(tx)
            self.tenure.lose_track()
            return asking.ask(tx, self.store, self.key, question)

        with self.needing("A wait"):
            wait = yield from self._final_wait(question, spot)
            wait = wait or (yield from self.store.write_for(self, ask))
        if spot is not None and trace is not None:
            if wait.problem is None and self.trail.asks_anew(spot, wait):
                yield from self._note_asking_anew(spot)
            self.trail.add_wait(spot, trace, wait)
        return wait

    def _final_wait(self, question: asking.Question, spot: Spot | None) -> Flow[Wait | None]:
        """A wait that had ended before this attempt is replayed without a write."""
        store, run = self.store, self.key
        if self.halts.lost or asking.slot_of(run, question.key) not in self._final_slots:
            return None
        # A wait has no turn among recorded outcomes. Answered on the spot, one in a task of its
        # own would overtake the step that had won a race against it.
        is_alone = spot is not None and spot.sequential
        if is_alone and (wait := asking.final_among(store, self._waits, run, question)):
            return wait
        return (yield from store.read(lambda tx: asking.final(tx, store, run, question)))

    def _note_asking_anew(self, spot: Spot) -> Flow[None]:
        """A value may change while a person decides. One that always does would never be sent."""
        sent = sum(mark.sent for mark in tuple(self.trail.under(spot.place.id)))
        about = spot.key if spot.key in self.trail.marks else f"{spot.place.id} {spot.label} {sent}"
        keys = (f"asked anew {self.trail.record.allowed} {about} {n}" for n in range(_MOST_ANEW))
        if (key := next((key for key in keys if not self.has_record(key)), None)) is None:
            self.diverged(f"{spot.label} shows a person something else on every replay")
        log.warning(frameworks.with_advice(_ASKS_ANEW), self.run_id)
        yield from self.record.flow(key, None, kind=StepKind.NOTE, name="asked anew")
