"""One process's attempt at a run: who it is, its record, and the fence on its writes."""

import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar, cast

from outlive import values
from outlive.base import scopes
from outlive.base.flow import Flow, call, operation
from outlive.base.names import digest
from outlive.db import Row, Store, Tx
from outlive.db.keys import WrongKey
from outlive.db.store import current_fence
from outlive.effects.model import Undo
from outlive.errors import LeaseLost, OutliveError, UnreadableValue, UsageError
from outlive.kernel import frameworks
from outlive.kernel.attempt_waits import AttemptWaits
from outlive.kernel.earlier_sends import EarlierSends
from outlive.kernel.halts import Halts, Pause, inside_effect
from outlive.kernel.known_children import KnownChildren
from outlive.kernel.marks import Order, Trace
from outlive.kernel.places import Place, at, current_place
from outlive.kernel.stand_ins import StandIns
from outlive.kernel.trail import Spot, Trail
from outlive.plans.plan_storage import Keeper
from outlive.runs import journal
from outlive.runs.bounds import Bounds
from outlive.runs.claims import Claim
from outlive.runs.model import Caller, ReplayDiverged, RunReason, RunStatus, StepKind
from outlive.runs.tables import runs
from outlive.runs.tenure import Tenure
from outlive.settings import tables as settings
from outlive.settings.model import AgentSettings
from outlive.streams.voice import Said, Voice
from outlive.usage import budgets
from outlive.usage.model import ModelUsage
from outlive.waits.model import Wait

T = TypeVar("T")


class Recorded(NamedTuple):
    value: Any
    kind: StepKind
    detail: str | None = None


class _Entry(NamedTuple):
    request: bytes | None
    kind: StepKind
    name: str
    value: bytes
    detail: str | None


class Attempt(AttemptWaits):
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
        super().__init__(claim)
        self.row = claim.run
        self.store = Store(store.database, claim.run.tenant)
        self.tenure = Tenure(claim.run, store.database.lease)
        self.report_unknown = report_unknown
        self.emit = emit
        """If someone streams this attempt, takes the framework's own events, on the run's loop."""
        self.locate: Callable[[], Place | None] = current_place.get
        """Finds the current place. An adapter that cannot use `at(...)` everywhere replaces it."""
        self.surroundings: contextvars.Context | None = None
        """The context variables as they were when it was first bound."""
        self.is_rooted = False
        """Something ends with it, such as a sandbox's commands, so no stream may move it."""
        self.halts = Halts()
        self.children = KnownChildren()
        self.undo: Callable[[Attempt], Flow[Undo]] | None = None
        """Its program's."""
        self.follows_completed = bool(claim.completed_before)
        """Whether the run before it on its thread is known to have completed."""
        self.undone_before: list[bytes] = []
        """The keys of its thread's recent runs that have an undo."""
        self.bounds = Bounds(claim.run)
        self.trail = Trail(claim)
        self.earlier_sends = EarlierSends(self.trail, self.has_record, self.diverged)
        self.stand_ins = StandIns(
            claim.run.key, self.trail.marks, is_unasked=claim.run.failures > 0
        )
        self._unplaced = Place("unplaced")
        self.occasion: Place | None = None
        """Set while callbacks run that a later attempt calls again: see `occasions.py`."""
        self.signalled_errors: list[BaseException] = []
        """Those that code was handling when it set another run going, as by a signal."""
        self.way_up: list[Row] | None = None
        """Once `second_tries.py` has read them: its run's row, and those of its ancestors."""
        self.given_up = {k for k, mark in self.trail.marks.items() if mark.sent and mark.doubtful}
        """The keys of the effects whose callers were cancelled while those went on."""
        self.voice = Voice(self.store, claim.run, claim.journal)
        self.raised: dict[str, tuple[BaseException, Spot, Order]] = {}
        """By key, the recorded errors that code has seen in this attempt, and when."""
        self.plan = Keeper(self.store, claim.run.key)
        self.content = claim.content
        self._settings = claim.settings
        self._retried_at: float | None = None
        self._recorded: dict[bytes, Any] = journal.by_key(claim.journal)

    @property
    def key(self) -> bytes:
        return self.row.key  # type: ignore[no-any-return]

    @property
    def number(self) -> int:
        return self.row.attempt  # type: ignore[no-any-return]

    @property
    def run_id(self) -> str:
        return self.row.id  # type: ignore[no-any-return]

    @property
    def thread(self) -> str:
        return self.row.thread  # type: ignore[no-any-return]

    @property
    def user(self) -> str | None:
        return self.row.user_id  # type: ignore[no-any-return]

    @property
    def tenant(self) -> str:
        return self.row.tenant  # type: ignore[no-any-return]

    @property
    def caller(self) -> Caller:
        return Caller(tenant=self.tenant, thread=self.thread, user=self.user, id=self.run_id)

    @property
    def input(self) -> Any:
        """A fresh copy of what `Durable._prepare_input` returned."""
        with self.needing("The input"):
            return self.store.unpack(self.content.input)

    @property
    def data(self) -> Any:
        with self.needing("The data"):
            return self.store.unpack(self.content.data)

    @property
    def settings(self) -> AgentSettings:
        try:
            with self.needing("The settings"):
                return settings.view(self.store, self.row.agent, self._settings)
        except WrongKey as error:
            self.lose(error)  # the run is left to a process that has the key
            raise

    @scopes.scope
    def bind(self) -> Iterator[None]:
        """Make this the current run: writes are fenced by it, and effects belong to it."""
        if self.surroundings is None:
            self.surroundings = contextvars.copy_context()
        fence, inside = current_fence.set(self), inside_effect.set(False)
        try:
            with at(None):
                yield
        finally:
            inside_effect.reset(inside)
            current_fence.reset(fence)

    @property
    def unplaced(self) -> Place:
        """Counts the runs, signals and schedules that come from outside any place."""
        return self.occasion or self._unplaced

    def require_place(self, what: str) -> Place:
        place = self.locate()
        if place is None:
            raise UsageError(f"{what} must happen inside a tool, a graph node or a job.")
        return place

    # Halting

    @property
    def on_drain(self) -> Callable[[], None]:
        """Called when the run should be handed back after the step in hand."""
        return self.halts.on_drain

    @on_drain.setter
    def on_drain(self, call: Callable[[], None]) -> None:
        self.halts.on_drain = call

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            """Released subclasses of `Durable` read `lost`, `fault` and the like from here."""
            if name in ("lost", "fault", "pauses", "draining", "drained", "effects_in_flight"):
                return getattr(self.halts, name)
            return object.__getattribute__(self, name)

    @property
    def halted(self) -> bool:
        return self.halts.any

    def proceed(self, *, beside_pauses: bool = False) -> None:
        """Call before starting new work. Raises `Halt` if none should start.

        What may itself have a question starts `beside_pauses`, so that a person sees all at once.
        """
        if self.halts.bars(pauses_too=not beside_pauses):
            raise self.halts.halt(self.locate())

    @operation
    def afford(self, *, model_call: bool = True) -> Flow[None]:
        """Call before a new model call. Stops the run if its deadline or its budget forbids one."""
        if inside_effect.get():  # which has to finish, or it would be unknown
            return
        error = self.bounds.overdue()
        if error is None and self.row.budget is not None:
            error = yield from self.store.read(lambda tx: self.bounds.exceeded(tx, model_call))
        if error is not None:
            self.stop(error)

    def park(self, waits: Iterable[Wait]) -> NoReturn:
        """Halt until one of these open waits is answered or expires."""
        for wait in waits:
            until = wait.deadline.timestamp() if wait.deadline else None
            self.halts.pauses.append(Pause(RunReason(wait.kind), until))
        raise self.halts.halt(self.locate())

    def pause(self, reason: RunReason, until: float | None) -> NoReturn:
        self.halts.pauses.append(Pause(reason, until))
        raise self.halts.halt(self.locate())

    def stop(self, error: OutliveError) -> NoReturn:
        """Fail the run with `error`, past any handler that would show it to the model."""
        self.halts.fault = self.halts.fault or error
        raise self.halts.halt(self.locate()) from error

    def cannot_read(self, what: str, error: Exception) -> NoReturn:
        self.stop(UnreadableValue(f"{what} of run {self.run_id!r} cannot be read. {error}"))

    @scopes.scope
    def needing(self, what: str) -> Iterator[None]:
        """Around reading a part of the run's record. Code that caught its error would go astray."""
        try:
            yield
        except UnreadableValue as error:
            self.cannot_read(what, error)

    def diverged(self, what: str) -> NoReturn:
        self.stop(self.divergence(what))

    def divergence(self, what: str) -> ReplayDiverged:
        text = (
            f"Run {self.run_id!r} no longer matches its record: {what}. Continue it with the code "
            "that started it, and record whatever varies with current_run().step(...). To let it "
            "go the new way, retry it with allow_divergence."
        )
        return ReplayDiverged(frameworks.with_advice(text))

    def drain(self) -> None:
        """Hand the run back after the step in hand."""
        self.halts.draining = True
        self.halts.on_drain()
        self.children.drain()

    def lose(self, error: OutliveError) -> None:
        self.halts.lost = self.halts.lost or error

    # The fence

    def check(self, tx: Tx) -> None:
        if (lost := self.halts.lost) is not None:
            raise type(lost)(*lost.args)
        self.tenure.check(tx)

    @operation
    def status(self) -> Flow[RunStatus | None]:
        """The run's, for what an attempt has to clean up. None if another attempt has followed.

        A lost lease does not tell a cancellation from a takeover.
        """
        row = yield from self.store.read(lambda tx: tx.get(runs, key=self.key))
        if row is None or row.status == RunStatus.CANCELLED:
            return RunStatus.CANCELLED
        return RunStatus(row.status) if row.attempt == self.number else None

    def lease_lost(self) -> LeaseLost:
        return self.tenure.lost()

    # The record

    def has_record(self, key: str) -> bool:
        return digest(key) in self._recorded

    def _recorded_at(self, key: str) -> float | None:
        """If an earlier attempt has recorded it."""
        return getattr(self._recorded.get(digest(key)), "at", None)

    def _read_when_retried(self) -> Flow[None]:
        if self._retried_at is None:
            reasons = [RunReason.RETRY]
            at = yield from self.store.read(lambda tx: journal.last_moved(tx, self.key, reasons))
            self._retried_at = at or 0

    def is_free_for(self, key: str, request: Any) -> bool:
        """Whether nothing but this request is recorded under `key`."""
        entry = self._recorded.get(digest(key))
        fits = entry is None or _fits(entry, request)
        return fits and key not in self.trail.record.untraced_calls

    @property
    def has_temporary(self) -> bool:
        return any(entry.detail == journal.TEMPORARY for entry in tuple(self._recorded.values()))

    def recorded(self, key: str, *, request: Any = None) -> Recorded | None:
        """A fresh copy of what was recorded under `key`.

        If both have a `request`, it must be the recorded one, or the run stops as diverged.
        """
        entry = self._recorded.get(digest(key))
        if entry is None:
            return None
        if request is not None and not _fits(entry, request):
            self.diverged(f"{entry.kind} {entry.name!r} was recorded for another request")
        try:
            return Recorded(self.store.unpack(entry.value), StepKind(entry.kind), entry.detail)
        except UnreadableValue as error:
            self.cannot_read(f"The {entry.kind} {entry.name!r}", error)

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
        detail: str | None = None,
        trace: Trace | None = None,
        replaces: bool = False,
        said: Said | None = None,
    ) -> Flow[Any]:
        """Commit `value` under `key`, unless something is recorded there that it does not replace.

        `also` runs in the same transaction, and its result is returned. Without a `trace`, which
        an `Entry` gives, a replay need not come to it again.
        """
        place = digest(key)
        if place in self._recorded and not replaces:
            return None
        packed = self.store.pack(value, f"The result of {kind} {name!r}")
        entry = _Entry(
            None if request is None else bytes(digest_of(request)), kind, name, packed, detail
        )

        saying, say = self.voice.saying(said, packed) if said else (None, None)

        def write(tx: Tx) -> Any:
            if self.halts.lost is not None or replaces:
                self.check(tx)
            if replaces:
                journal.forget(tx, self.key, place)
            self.tenure.note(
                tx,
                kind,
                name,
                key=place,
                request=entry.request,
                value=packed,
                detail=detail,
                trace=trace and trace.pack(),
                said=saying,
            )
            if say is not None:
                say(tx)
            if usage:
                budgets.count_model_call(tx, self.row, digest("usage", self.key.hex(), key), usage)
            return also(tx) if also else None

        # Numbering the entry checks the claim under the row's lock, as the fence would.
        result = yield from self.store.write_for(self, write)
        self._recorded[place] = entry
        return result

    def first_seen(self, key: str, name: str, read: Flow[T]) -> Flow[T]:
        """Records as they were when the run first read them, since its path may rest on that."""
        if (found := self.recorded(key)) is not None:
            return cast(T, found.value)
        value = yield from read
        yield from self.record.flow(key, value, kind=StepKind.NOTE, name=name)
        return value

    def _note(
        self, tx: Tx, key: str, name: str, value: Any, trace: Trace, detail: str | None = None
    ) -> None:
        """`record`, within a transaction that has made `value`, and has checked the claim."""
        place, packed = digest(key), self.store.pack(value, name)
        about: dict[str, Any] = {"value": packed, "detail": detail, "trace": trace.pack()}
        # The write may have cancelled this very run.
        self.tenure.note_if_held(tx, StepKind.NOTE, name, key=place, **about)
        entry = _Entry(None, StepKind.NOTE, name, packed, detail)
        tx.once_committed.append(lambda: self._recorded.update({place: entry}))

    def forget(self, key: str) -> Flow[None]:
        place = digest(key)

        def write(tx: Tx) -> None:
            self.check(tx)
            journal.forget(tx, self.key, place)

        yield from self._keep_excuses()
        yield from self.store.write_for(self, write)
        self._recorded.pop(place, None)

    def _keep_excuses(self) -> Flow[None]:
        """Before a write that has no room for them, and after which no replay would make them."""
        if (trace := self.trail.excuses_alone()) is not None:
            about: dict[str, Any] = {"kind": StepKind.NOTE, "name": "left behind", "trace": trace}
            try:
                yield from self.record.flow(trace.key, None, **about)
            except BaseException:
                self.trail.take_back(trace)
                raise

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
        yield from self.afford.flow(model_call=kind is StepKind.MODEL)
        value = yield from call(fn)
        used = usage(value) if usage else None
        yield from self.record.flow(key, value, kind=kind, name=name, request=request, usage=used)
        return value


class _Digest(bytes):
    """Stands for its request, so that a large one is gone through only once."""


def digest_of(request: Any) -> bytes:
    return request if type(request) is _Digest else _Digest(digest(values.canonical(request)))


def _fits(entry: _Entry, request: Any) -> bool:
    return entry.request is None or entry.request == digest_of(request)


def current_attempt() -> Attempt | None:
    fence = current_fence.get()
    return fence if isinstance(fence, Attempt) else None
