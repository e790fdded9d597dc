"""One process's attempt at a run: what adapters record against, and the fence on its writes."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn

from sqlalchemy import bindparam, select

from outlive import values
from outlive.base.flow import Flow, call, operation
from outlive.base.names import digest
from outlive.db import Query, Row, Store, Tx
from outlive.db.keys import WrongKey
from outlive.db.records import seconds
from outlive.db.store import current_fence
from outlive.errors import LeaseLost, OutliveError, UnreadableValue, UsageError
from outlive.kernel.places import Place, at, current_place
from outlive.runs import journal
from outlive.runs.claims import Claim
from outlive.runs.model import Caller, Halt, ReplayDiverged, RunReason, StepKind
from outlive.runs.tables import runs
from outlive.settings import tables as settings
from outlive.settings.model import AgentSettings
from outlive.usage.model import ModelUsage
from outlive.usage.tables import count_model_call
from outlive.waits import asking
from outlive.waits.model import Wait, WaitKind

# Under a lock: with a plain read, a stale write could still commit after a takeover.
_FENCE = Query(
    select(runs.c.attempt, runs.c.due_at)
    .where(runs.c.key == bindparam("run"), runs.c.owner.is_not(None))
    .with_for_update()
)

inside_effect: ContextVar[bool] = ContextVar("outlive_inside_effect", default=False)


class Recorded(NamedTuple):
    value: Any
    kind: StepKind


class Pause(NamedTuple):
    reason: RunReason
    until: float | None


class _Entry(NamedTuple):
    request: bytes | None
    kind: StepKind
    name: str
    value: bytes


class Attempt:
    """Adapters get one in `Durable._execute`. Its methods may be called from any thread.

    Once it is halted (parked, drained, diverged or lost), the run's fate is decided, whatever the
    framework then does with the `Halt` and whatever `_execute` returns or raises.
    """

    def __init__(
        self,
        store: Store,
        claim: Claim,
        *,
        report_unknown: bool = False,
        emit: Callable[[Any], None] | None = None,
    ) -> None:
        self.row = row = claim.run
        self.store = Store(store.database, row.tenant)
        self.key: bytes = row.key
        self.number: int = row.attempt
        self.run_id: str = row.id
        self.thread: str = row.thread
        self.user: str | None = row.user_id
        self.tenant: str = row.tenant
        self.report_unknown = report_unknown
        self.emit = emit
        """If someone streams this attempt, takes the framework's own events, on the run's loop."""
        self.locate: Callable[[], Place | None] = current_place.get
        """Finds the current place. An adapter that cannot use `at(...)` everywhere replaces it."""
        self.on_drain: Callable[[], None] = lambda: None
        """Called when the run should be handed back after the step in hand."""
        self.lost: OutliveError | None = None
        self.fault: OutliveError | None = None
        self.pauses: list[Pause] = []
        self.draining = False
        self.drained = False
        self.effects_in_flight = 0
        self.effect_keys = claim.effect_keys
        """The places at which earlier attempts called effects."""
        self.unmet = claim.unmet
        """By request, the places of earlier effects without an intent that are yet to replay."""
        self.refusals: set[str] = set()
        """The keys of effects that have raised since one was last called, in whichever place."""
        self._content = claim.content
        self._settings = claim.settings
        self._recorded: dict[bytes, Any] = claim.recorded
        self._lock = threading.Lock()

    @property
    def caller(self) -> Caller:
        return Caller(tenant=self.tenant, thread=self.thread, user=self.user, id=self.run_id)

    @property
    def input(self) -> Any:
        """A fresh copy of what `Durable._prepare_input` returned."""
        return self.store.unpack(self._content.input)

    @property
    def data(self) -> Any:
        return self.store.unpack(self._content.data)

    @property
    def settings(self) -> AgentSettings:
        try:
            return settings.view(self.store, self.row.agent, self._settings)
        except WrongKey as error:
            self.lose(error)  # the run is left to a process that has the key
            raise

    @contextlib.contextmanager
    def bind(self) -> Iterator[None]:
        """Make this the current run: writes are fenced by it, and effects belong to it."""
        fence, inside = current_fence.set(self), inside_effect.set(False)
        try:
            with at(None):
                yield
        finally:
            inside_effect.reset(inside)
            current_fence.reset(fence)

    def require_place(self, what: str) -> Place:
        place = self.locate()
        if place is None:
            raise UsageError(f"{what} must happen inside a tool, a graph node or a job.")
        return place

    # Halting

    @property
    def halted(self) -> bool:
        return bool(self.lost or self.fault or self.pauses or self.drained)

    def proceed(self) -> None:
        """Call before starting new work. Raises `Halt` if none should start."""
        if self.draining and not inside_effect.get():
            self.drained = True
        # An effect's body is left to finish, or the pause of a sibling would make it unknown.
        if self.lost or self.fault or (self.halted and not inside_effect.get()):
            raise Halt

    def park(self, waits: Iterable[Wait]) -> NoReturn:
        """Halt until one of these open waits is answered or expires."""
        for wait in waits:
            until = wait.deadline.timestamp() if wait.deadline else None
            self.pauses.append(Pause(RunReason(wait.kind), until))
        raise Halt

    def pause(self, reason: RunReason, until: float | None) -> NoReturn:
        self.pauses.append(Pause(reason, until))
        raise Halt

    def stop(self, error: OutliveError) -> NoReturn:
        """Fail the run with `error`, past any handler that would show it to the model."""
        self.fault = self.fault or error
        raise Halt from error

    def diverged(self, what: str) -> NoReturn:
        self.stop(
            ReplayDiverged(
                f"Run {self.run_id!r} no longer matches its record: {what}. Continue it with the "
                "code that started it, and record whatever varies with current_run().step(...)."
            )
        )

    def drain(self) -> None:
        self.draining = True
        self.on_drain()

    def check(self, tx: Tx) -> None:
        if self.lost is not None:
            raise type(self.lost)(*self.lost.args)
        tx.expect(lambda locked: self._keep_lease(tx, locked), _FENCE, run=self.key)

    def _keep_lease(self, tx: Tx, locked: Row | None) -> None:
        if locked is None or locked.attempt != self.number:
            raise self.lease_lost()
        # The heartbeat skips a locked row, and a busy run's row is hardly ever free.
        lease = self.store.database.lease
        if locked.due_at < tx.now + lease / 2:
            tx.update(runs, {"key": self.key, "owner": self.row.owner}, due_at=tx.now + lease)

    def lease_lost(self) -> LeaseLost:
        return LeaseLost(
            f"Attempt {self.number} of run {self.run_id!r} is over: the run has ended, paused or "
            "been taken over. Nothing was written."
        )

    def lose(self, error: OutliveError) -> None:
        self.lost = self.lost or error

    @contextlib.contextmanager
    def effect_in_flight(self) -> Iterator[None]:
        with self._lock:
            self.effects_in_flight += 1
        try:
            yield
        finally:
            with self._lock:
                self.effects_in_flight -= 1

    # The record

    def has_record(self, key: str) -> bool:
        return digest(key) in self._recorded

    def note_child(self, tx: Tx, run: bytes) -> None:
        """A replay will ask for that run's outcome again, so pruning must keep it."""
        if not self.has_record(run.hex()):
            about: dict[str, Any] = {"detail": run.hex(), "key": digest(run.hex())}
            journal.note(tx, self.key, StepKind.NOTE, journal.CHILD, claim=self.number, **about)

    def recorded(self, key: str, *, request: Any = None) -> Recorded | None:
        """A fresh copy of what was recorded under `key`.

        If both have a `request`, it must be the recorded one, or the run stops as diverged.
        """
        entry = self._recorded.get(digest(key))
        if entry is None:
            return None
        if request is not None and entry.request not in (None, _digest_of(request)):
            self.diverged(f"{entry.kind} {entry.name!r} was recorded for another request")
        try:
            return Recorded(self.store.unpack(entry.value), StepKind(entry.kind))
        except UnreadableValue as error:
            self.stop(error)

    @operation
    def record(
        self,
        key: str,
        value: Any,
        *,
        kind: StepKind = StepKind.STEP,
        name: str = "",
        request: Any = None,
        usage: ModelUsage | None = None,
        also: Callable[[Tx], Any] | None = None,
    ) -> Flow[Any]:
        """Commit `value` under `key`, unless something is recorded there already.

        `also` runs in the same transaction, and its result is returned.
        """
        place = digest(key)
        if place in self._recorded:
            return None
        packed = self.store.pack(value, f"The result of {kind} {name!r}")
        entry = _Entry(None if request is None else _digest_of(request), kind, name, packed)

        def write(tx: Tx) -> Any:
            if self.lost is not None:
                self.check(tx)
            journal.note(
                tx,
                self.key,
                kind,
                name,
                claim=self.number,
                key=place,
                request=entry.request,
                value=packed,
                check=lambda locked: self._keep_lease(tx, locked),
            )
            if usage is not None:
                count_model_call(tx, self.row, digest("usage", self.key.hex(), key), usage)
            return also(tx) if also else None

        # Numbering the entry checks the claim under the row's lock, as the fence would.
        result = yield from self.store.write_for(self, write)
        self._recorded[place] = entry
        return result

    @operation
    def step(
        self,
        key: str,
        fn: Callable[[], Any],
        *,
        kind: StepKind = StepKind.STEP,
        name: str = "",
        request: Any = None,
        usage: Callable[[Any], ModelUsage | None] | None = None,
    ) -> Flow[Any]:
        """What is recorded under `key`, or else what `fn` returns, once that is committed."""
        if (found := self.recorded(key, request=request)) is not None:
            return found.value
        self.proceed()
        value = yield from call(fn)
        used = usage(value) if usage else None
        yield from self.record.flow(key, value, kind=kind, name=name, request=request, usage=used)
        return value

    # Waits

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
    ) -> Flow[Wait]:
        """The wait at `key` that shows exactly this, opened if it is new. If it is open, `park`."""
        question = asking.Question(key, kind, payload, tool, args, None, event, after_signal)
        if timeout is not None:
            question = dataclasses.replace(question, seconds=seconds(timeout, "timeout"))

        def ask(tx: Tx) -> Wait:
            self.check(tx)
            return asking.ask(tx, self.store, self.key, question)

        return (yield from self.store.write_for(self, ask))


def _digest_of(request: Any) -> bytes:
    return digest(values.canonical(request))


def current_attempt() -> Attempt | None:
    fence = current_fence.get()
    return fence if isinstance(fence, Attempt) else None
