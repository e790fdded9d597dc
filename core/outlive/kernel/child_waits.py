"""Waiting for children: executing those that are due, and knowing when to park instead.

Each parking costs a replay of the parent. So before it parks on children that a worker would
execute, or is executing, it stays for longer than that replay would take, and lends them its slot.
One task does this for all who wait on an event loop, and it looks at all open children only a
tenth of the time.
"""

import asyncio
import contextlib
import contextvars
import math
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from outlive.base import background, flow
from outlive.db import Row, Store, Tx
from outlive.errors import DatabaseError, OutliveError
from outlive.kernel import driving
from outlive.kernel.attempt import Attempt
from outlive.kernel.execution import Execution, outside_any_run
from outlive.kernel.halts import inside_effect
from outlive.kernel.known_children import Guest, enclosing
from outlive.kernel.program import Program
from outlive.runs import claims
from outlive.runs.able_workers import AbleWorkers
from outlive.runs.claims import Claim
from outlive.runs.model import ENDED, RunStatus
from outlive.runs.outlook import is_due
from outlive.runs.tables import runs

WIDTH = 16
"""How many children that no worker serves are executed at once."""
LINGER, LINGER_PER_MARK = 0.5, 0.002
_LONGEST_WORK = 60  # it may itself be waiting for the child
_OWN_SLOT = 1
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25


@dataclass(eq=False)
class Kin:
    key: bytes
    program: Program
    store: Store
    is_awaited: bool
    """It was called, and not started, so it executes where it was called."""
    is_detached: bool
    is_inside_effect: bool = field(default_factory=inside_effect.get)
    context: contextvars.Context = field(default_factory=outside_any_run)


class Waiter:
    """Wants to hear of the end of each of these."""

    def __init__(
        self, kin: Iterable[Kin], *, may_stay: bool, must_stay: bool, timeout: float | None
    ) -> None:
        self.pending = {one.key: one for one in kin}
        self.ready: deque[bytes] = deque()
        self.may_stay, self.must_stay = may_stay, must_stay
        self.deadline = None if timeout is None else time.monotonic() + timeout
        self.served_by: ChildWaits | None = None
        self.since = 0.0
        self.within: tuple[object, ...] = ()


class _Is(Enum):
    ENDED = auto()
    DUE = auto()
    BLOCKED = auto()
    """By a limit or by its thread, and so perhaps by a sibling."""
    BUSY = auto()
    RESTING = auto()


async def begin(attempt: Attempt, kin: Kin, admit: Callable[[Tx], Row]) -> Row:
    """Accept a child that is called, and claim it in the same transaction."""
    return await _on_this_loop(attempt).begin(kin, admit)


async def next_of(attempt: Attempt, waiter: Waiter) -> bytes | None:
    """The key of a child that has ended. None if the attempt has to park or halt."""
    return await _on_this_loop(attempt).next_of(waiter)


def _on_this_loop(attempt: Attempt) -> "ChildWaits":
    by_loop, loop = attempt.children.waits_by_loop, asyncio.get_running_loop()
    found: ChildWaits = by_loop.get(loop) or by_loop.setdefault(loop, ChildWaits(attempt))
    return found


def _order(run: Row) -> tuple[int, float]:
    """In which children have ended, or are to be executed."""
    return (0, run.updated_at) if run.status in ENDED else (run.rank or 0, run.created_at)


class ChildWaits:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._children = attempt, attempt.children
        self._store = Store(attempt.store.database, pinned=attempt.tenant)
        self._known = 0
        self._open: dict[bytes, Kin] = {}
        self._fresh: set[bytes] = set()
        self._wanted: dict[bytes, list[Waiter]] = defaultdict(list)
        self._active: dict[Waiter, asyncio.Future[bool]] = {}
        self._due: dict[float, OrderedDict[bytes, None]] = defaultdict(OrderedDict)
        """By how many guests there may be, for one of these to be added."""
        self._blocked: OrderedDict[bytes, float] = OrderedDict()
        self._busy: set[bytes] = set()
        self._tried: set[bytes] = set()
        self._hosted: set[bytes] = set()
        self._stirred = asyncio.Event()
        self._pump: asyncio.Task[None] | None = None
        self._since = self._scan_at = self._earliest_scan = time.monotonic()
        self._pause = _FIRST_PAUSE

    async def begin(self, kin: Kin, admit: Callable[[Tx], Row]) -> Row:
        def write(tx: Tx) -> tuple[Row, Claim | None]:
            row = admit(tx)
            return row, self._claim(tx, kin, row) if row.parent == self._attempt.key else None

        async def begin() -> Row:
            row, claim = await flow.arun(self._store.write(write))
            if claim is not None:
                self._host(kin, claim)
            return row

        return await background.outcome(background.spawn(begin(), outside_any_run()))

    async def next_of(self, waiter: Waiter) -> bytes | None:
        if waiter.served_by is not self:
            self._enrol(waiter)
        waiter.since, waiter.within = time.monotonic(), enclosing.get()
        while not waiter.ready:
            self._active[waiter] = goes_on = asyncio.get_running_loop().create_future()
            self._stir()
            if self._pump is None:
                self._pump = background.spawn(self._keep(), outside_any_run())
            try:
                if not await goes_on:
                    return None
            finally:
                self._active.pop(waiter, None)
        return waiter.ready.popleft()

    def _enrol(self, waiter: Waiter) -> None:
        waiter.served_by, ended = self, self._children.ended
        siblings, self._known = self._children.kin[self._known :], len(self._children.kin)
        for kin in (*siblings, *waiter.pending.values()):
            is_needed = kin.key in waiter.pending or not (kin.is_awaited or kin.is_detached)
            if is_needed and kin.key not in ended:
                self._open[kin.key] = kin
                self._fresh.add(kin.key)
        for key in tuple(ended if len(waiter.pending) > 1 else waiter.pending):  # as they ended
            if key in ended and waiter.pending.pop(key, None) is not None:
                waiter.ready.append(key)
        for key in waiter.pending:
            self._wanted[key].append(waiter)

    def _stir(self) -> None:
        self._pause = _FIRST_PAUSE
        self._scan_at = min(self._scan_at, max(self._earliest_scan, time.monotonic() + self._pause))
        self._stirred.set()

    def _release(self, waiter: Waiter, outcome: bool | Exception) -> None:
        if (future := self._active.pop(waiter, None)) is not None and not future.done():
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)

    async def _keep(self) -> None:
        outcome: bool | Exception = False
        try:
            while self._active and await self._turn():
                pass
        except DatabaseError as error:
            self._attempt.lose(error)
        except Exception as error:
            outcome = error
        finally:
            self._pump = None
            for waiter in tuple(self._active):
                self._release(waiter, outcome)

    async def _turn(self) -> bool:
        """False once waiting is in vain."""
        halts = self._attempt.halts
        self._stirred.clear()
        if halts.lost:
            return False
        # An effect's body is left to finish.
        for waiter in tuple(self._active) if halts.draining or halts.fault else ():
            if not any(kin.is_inside_effect for kin in waiter.pending.values()):
                self._release(waiter, False)
        if not self._active:
            return False
        if self._fresh:
            keys, self._fresh = self._fresh, set()
            await self._look(keys)
        elif (kin := self._next_due()) is not None:
            await self._take(kin)
        elif (began := time.monotonic()) >= self._scan_at:
            await self._look(self._open)
            now, self._pause = time.monotonic(), min(2 * self._pause, _LONGEST_PAUSE)
            self._earliest_scan = now + 9 * (now - began) * (len(self._open) > WIDTH)
            self._scan_at = max(self._earliest_scan, now + self._pause)
            return self._has_hope(now)
        else:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._scan_at - began):
                    await self._stirred.wait()
        return True

    @property
    def _replay_time(self) -> float:
        """Generously."""
        return LINGER_PER_MARK * len(self._attempt.trail.marks)

    @property
    def _is_early(self) -> bool:
        return time.monotonic() < self._since + max(LINGER, self._replay_time)

    @property
    def _stays(self) -> bool:
        return self._is_early or any(one.may_stay or one.must_stay for one in self._active)

    def _has_hope(self, now: float) -> bool:
        stays, has_hope = self._stays, False
        # A limit may hold a child for hours, and only a parked run is ended by its deadline.
        at_work = set() if self._attempt.bounds.overdue() else self._busy - self._blocked.keys()
        for waiter in tuple(self._active):
            is_busy = not self._busy.isdisjoint(waiter.pending)
            if now >= (waiter.deadline or math.inf) and (is_busy or not waiter.must_stay):
                self._release(waiter, TimeoutError())
            has_hope |= is_busy and (self._is_early or waiter.must_stay)
            has_hope |= waiter.may_stay and not at_work.isdisjoint(waiter.pending)
        has_due = any(queue for width, queue in self._due.items() if stays or width != _OWN_SLOT)
        has_work = self._hosted or self._fresh or has_due or self._stirred.is_set()
        return bool(
            has_hope or has_work or self._children.under_way["start"] or self._parent_works(now)
        )

    def _parent_works(self, now: float) -> bool:
        """Whether its other tasks get on, perhaps with the result of a child that has ended."""
        children = self._children
        if self._attempt.halted:
            return False
        waiters = [
            waiter
            for one in tuple(children.waits_by_loop.values())
            for waiter in tuple(one._active)
        ]
        since = min((waiter.since for waiter in waiters), default=now)
        if children.work.copy().difference(*(waiter.within for waiter in waiters)):
            return now < max(since, children.worked_at) + _LONGEST_WORK
        return since < children.worked_at and now < children.worked_at + LINGER

    # Looking

    async def _look(self, keys: Collection[bytes]) -> None:
        kin = {
            key: self._open[key] for key in keys if key in self._open and key not in self._hosted
        }

        def read(tx: Tx) -> list[tuple[bytes, _Is | Exception, float]]:
            staff, asked = AbleWorkers(tx, self._store.database), set[bytes]()
            rows = sorted(tx.among(runs, kin), key=_order)
            return [(row.key, *self._judge(tx, staff, asked, kin[row.key], row)) for row in rows]

        for key, state, width in await flow.arun(self._store.read(read)) if kin else ():
            if key in self._open and key not in self._hosted:
                self._file(key, state, width)

    def _judge(
        self, tx: Tx, staff: AbleWorkers, asked: set[bytes], kin: Kin, row: Row
    ) -> tuple[_Is | Exception, float]:
        """Its state, and below how many guests this process takes it: none, if it is another's."""
        if row.status in ENDED:
            return _Is.ENDED, 0
        database, workers, width = self._store.database, staff.serving(row), 0.0
        if not kin.program.serves(row):
            if not workers and row.key in self._wanted:
                return driving.mismatch(tx, kin.store, kin.program, row), 0
        elif kin.is_awaited or not workers:
            width = math.inf if kin.is_awaited else WIDTH
        elif database.backend.owner in workers and row.key in self._wanted:
            width = _OWN_SLOT
        if row.status == RunStatus.QUEUED and row.held is not None and row.due_at is None:
            may_ask = width and row.held not in asked and is_due(tx, database, row)
            asked.add(row.held)
            return _Is.DUE if may_ask else _Is.BLOCKED, width
        settles = bool(width) and row.key in self._wanted and row.key not in self._tried
        step = driving.next_step(tx, database, kin.program, row, settles=settles, staff=staff)
        if step is driving.Idle.RESTING:
            is_soon = row.due_at is not None and row.due_at < tx.now + self._replay_time
            return _Is.BUSY if is_soon else _Is.RESTING, width
        if step is driving.Idle.BUSY:
            is_behind = row.status == RunStatus.QUEUED and row.due_at is None
            return _Is.BLOCKED if is_behind else _Is.BUSY, width
        return _Is.DUE if width else _Is.BUSY, width

    def _file(self, key: bytes, state: _Is | Exception, width: float) -> None:
        self._busy.discard(key)
        self._blocked.pop(key, None)
        for queue in self._due.values():
            queue.pop(key, None)
        if isinstance(state, Exception):
            for waiter in self._wanted.pop(key, ()):
                self._release(waiter, state)
        elif state is _Is.ENDED:
            self._children.ended.setdefault(key, None)
            self._open.pop(key, None)
            for waiter in self._wanted.pop(key, ()):
                if waiter.pending.pop(key, None):
                    waiter.ready.append(key)
                    self._release(waiter, True)
        elif state is _Is.DUE:
            self._due[width][key] = None
            if any(len(waiter.pending) == 1 for waiter in self._wanted.get(key, ())):
                self._due[width].move_to_end(key, last=False)
        elif state is not _Is.RESTING:
            self._busy.add(key)
            if state is _Is.BLOCKED:
                self._blocked[key] = width

    # Executing

    def _next_due(self) -> Kin | None:
        for width, queue in self._due.items():
            if queue and len(self._hosted) < width and (width != _OWN_SLOT or self._stays):
                return self._open[queue.popitem(last=False)[0]]
        return None

    async def _take(self, kin: Kin) -> None:
        def write(tx: Tx) -> Claim | None:
            return self._claim(tx, kin, tx.get(runs, key=kin.key))

        if (claim := await flow.arun(self._store.write(write))) is not None:
            self._host(kin, claim)
        else:
            self._tried.add(kin.key)
            self._fresh.add(kin.key)

    def _claim(self, tx: Tx, kin: Kin, row: Row) -> Claim | None:
        if row.status in ENDED or not kin.program.serves(row):
            return None
        step, settles = row, kin.key not in self._tried
        if row.held is None or row.status != RunStatus.QUEUED:
            step = driving.next_step(tx, self._store.database, kin.program, row, settles=settles)
        if isinstance(step, driving.Idle) or tx.get(runs, key=step.key, lock=True) != step:
            return None
        return claims.claim(
            tx, kin.store, step, kin.program.terms, by_parent=True, must_lend=kin.is_inside_effect
        )

    def _host(self, kin: Kin, claim: Claim) -> None:
        """`claim` may also be on the run that is ahead of it on its thread."""
        children, key = self._children, kin.key
        execution = Execution(kin.program, kin.store, claim, is_patient=children.is_patient)

        async def host() -> None:
            state = _Is.BUSY
            try:
                run, error = ending = await execution.perform()
                if isinstance(error, OutliveError) and (run is None or run.status not in ENDED):
                    self._attempt.lose(error)
                elif run is not None and run.status in ENDED and claim.run.key == key:
                    children.ended[key], state = ending, _Is.ENDED
            finally:
                self._hosted.discard(key)
                children.guests.pop(key, None)
                self._file(key, state, 0)
                self._fresh.add(key)
                if self._blocked:  # it may have made room
                    following, width = self._blocked.popitem(last=False)
                    self._file(following, _Is.DUE if width else _Is.BLOCKED, width)
                self._stir()

        self._file(key, _Is.RESTING, 0)
        self._tried.add(key)
        self._hosted.add(key)
        children.guests[key] = Guest(execution, kin.is_awaited, kin.is_inside_effect)
        execution.task = background.spawn(host(), kin.context.copy())
        if self._attempt.halts.draining:
            children.drain()
