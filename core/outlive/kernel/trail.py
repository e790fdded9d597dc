"""How far an attempt has come along its run's record.

A mark is *owed* from the moment that its place is entered until the replay asks for it again, or
skips something around it. `holding.py` says who has to wait for what is owed.
"""

import dataclasses
import heapq
import itertools
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from outlive.base.bells import Bells
from outlive.kernel.marks import IDLE, Mark, Order, Record, Trace
from outlive.kernel.places import Place, place_id, strand
from outlive.runs.claims import Claim
from outlive.waits.model import Wait, WaitStatus

PATIENCE = 3.0
"""How many seconds a replay may stand still before a mark counts as out of its reach.

Twice the time that it first took to get there is added, up to `MOST_PATIENCE`.
"""
MOST_PATIENCE = 60.0

_errors_seen: ContextVar[tuple[str, ...]] = ContextVar("outlive_errors_seen", default=())


@dataclass(frozen=True)
class Spot:
    """One thing that code asks for, and where its record is or will be."""

    place: Place
    key: str
    label: str
    sequential: bool
    asked: Order
    request: str | None = None
    hint: str | None = None
    anywhere: str | None = None
    follows: tuple[str, ...] = field(default_factory=_errors_seen.get)

    def raised(self) -> None:
        """Call it in the task or thread that its error is raised to."""
        _errors_seen.set((*_errors_seen.get()[-3:], self.key))

    def inside(self, name: str | None = None, *, anchored: bool = False) -> Place:
        """The place of its body. Marks made there keep this key for this request."""
        inner = self.place.within(name or self.key, anchored=anchored)
        if self.request is not None:
            inner.claims += ((self.key, self.request, self.hint),)
        return inner


class Trail:
    """Its methods never block, and may be called from any thread."""

    def __init__(self, claim: Claim) -> None:
        self.record = record = Record(claim)
        self.marks = record.marks
        self.bells = Bells()
        """Rung for a key when its turn has come, and for a place's id when nothing is owed."""
        self.moves = 0
        """Grows whenever the replay gets further."""
        self.checks_path = False
        """Set by whoever says what it skips. A `Durable` that uses no `Replay` does not."""
        self.has_expected = False
        """Whether anything has been owed at all. In most first attempts nothing is."""
        self.served: dict[str, object] = {}
        """By scope, the task or thread that was last handed an outcome from the record."""
        self._orders = zip(itertools.repeat(claim.run.attempt), itertools.count(1))
        self._lock = threading.RLock()
        self._entered: set[str] = set()
        self._owed: Counter[str] = Counter()
        self._under: dict[str, list[Mark]] = defaultdict(list)
        self._queues: dict[str, list[tuple[Order, str]]] = defaultdict(list)
        self._idle: dict[str, set[str]] = defaultdict(set)
        self._adopted: set[str] = set()
        self._excuses: list[str] = []
        self._alike: dict[tuple[str, str | None], list[str]] = defaultdict(list)
        """Keys by request and hint. The hint "" has those without one, and None has all."""
        self._holders: dict[str, str] = {}
        self._untraced: dict[bytes, list[str]] = defaultdict(list)
        marks = sorted(self.marks.values(), key=lambda mark: mark.first)
        self._sequence = deque(mark for mark in marks if mark.trace.sequential)
        for mark in marks:
            self._index(mark)
        for key, link in record.untraced_calls.items():
            if link.request is not None:
                self._untraced[link.request].append(key)

    def _index(self, mark: Mark) -> None:
        trace = mark.trace
        for id in trace.path:
            self._under[id].append(mark)
        for claim in trace.claims:
            self._hold(*claim)
        self._hold(trace.key, trace.request, trace.hint)

    def _hold(self, key: str, request: str | None, hint: str | None) -> None:
        if request is not None and self._holders.get(key) != request:
            self._holders[key] = request
            for name in (hint or "", None):
                self._alike[request, name].append(key)

    def now(self) -> Order:
        with self._lock:
            return next(self._orders)

    # Whose record is it?

    def at(self, place: Place, key: str, label: str) -> Spot:
        """For what has a key of its own, such as a call of a recorded reply."""
        self.enter(place)
        return Spot(place, key, label, place.sequential, self.now())

    def find(
        self,
        place: Place,
        label: str,
        request: bytes,
        next_key: Callable[[], str],
        *,
        hint: str | None = None,
        borrows: bool = True,
        fits: Callable[[str], bool] = lambda _: True,
    ) -> Spot:
        """For what code asks for in any order: the key that this request had, or a free one.

        Args:
            place: Where it is asked for.
            label: What to call it in an error.
            request: A digest of its name and input.
            next_key: Gives the place's keys for such things, in turn.
            hint: Of several equal requests, only one with this hint is its own.
            borrows: If there is none, one with another hint is.
            fits: Whether this request may have a key whose record has no trace.
        """
        with self._lock:
            self.enter(place)
            asked = _identity(place, request, hint)
            place.asked[request, hint] = place.asked.get((request, hint), 0) + 1
            key = self._recorded_key(place, asked, hint)
            key = key or (self._recorded_key(place, asked, None) if borrows else None)
            key = key or self._free_key(place, label, request, next_key, fits)
            place.taken.add(key)
            return Spot(place, key, label, place.sequential, self.now(), asked, hint)

    def adopt(self, spot: Spot, anywhere: str) -> Spot:
        """A run that was allowed a new path does not send again what the old one sent elsewhere."""
        with self._lock:
            key = spot.key
            if self.record.allowed and key not in self.marks:
                left = (mark for mark in self.marks.values() if mark.sent and mark.excused)
                same = (mark.trace.key for mark in left if mark.trace.anywhere == anywhere)
                key = next((one for one in same if one not in self._adopted), key)
                spot.place.taken.add(key)
            self._adopted.add(key)
            return dataclasses.replace(spot, key=key, anywhere=anywhere)

    def rival(self, place: Place, request: bytes, hint: str) -> Mark | None:
        """What is owed of a record that differs in its hint alone, if this hint has none."""
        with self._lock:
            self.enter(place)
            asked = _identity(place, request, hint)
            if self._recorded_key(place, asked, hint) is not None:
                return None
            for key in self._free_keys(place, asked, None):
                own = self.marks.get(key)
                if found := own if own and own.owed else next(self.owed(place_id(key)), None):
                    return found
            return None

    def _recorded_key(self, place: Place, asked: str, hint: str | None) -> str | None:
        return next(self._free_keys(place, asked, hint), None)

    def _free_keys(self, place: Place, asked: str, hint: str | None) -> Iterator[str]:
        for keys in self._alike.get((asked, hint), ()), self._alike.get((asked, ""), ()):
            yield from (
                key for key in keys if key not in place.taken and self._holders[key] == asked
            )

    def _free_key(
        self,
        place: Place,
        label: str,
        request: bytes,
        next_key: Callable[[], str],
        fits: Callable[[str], bool],
    ) -> str:
        earlier = [key for key in self._untraced.get(request, ()) if key not in place.taken]
        while True:
            key = next_key()
            if key in place.taken:
                continue
            if earlier:
                return key if key in earlier else earlier[0]
            if not self.checks_path:
                return key
            if (mark := self.marks.get(key)) is not None:
                # An approval covers what was shown, so other arguments are a new question.
                if mark.label == label and not (mark.sent or mark.result or mark.error):
                    if not mark.approved:
                        return key  # where the old one is withdrawn, or known again
                    self.excuse([mark])  # the approval is kept, in case a sibling comes for it
            elif key not in self._holders and (not self.record.allowed or fits(key)):
                return key

    # What is owed

    def enter(self, place: Place) -> None:
        """Expect what earlier executions of the place, and of those around it, recorded."""
        if place.entered or not self.checks_path:
            return
        with self._lock:
            if place.entered:
                return
            if place.outer is not None:
                self.enter(place.outer)
            again = place.id in self._entered
            self._entered.add(place.id)
            if again:  # its framework retries it, and the new try may go another way
                self.doubt_errors(place.id)
                self.excuse(mark for mark in self.under(place.id) if not mark.pins)
            for mark in self.under(place.id):
                if mark.idle:
                    self._idle[mark.trace.scope].add(mark.trace.key)
                if mark.binds and not mark.owed:
                    mark.owed = True
                    self._owed.update(mark.trace.path)
                if (mark.owed or (mark.soft and not mark.excused)) and not mark.queued:
                    mark.queued = self.has_expected = True
                    heapq.heappush(
                        self._queues[mark.trace.scope], (mark.trace.order, mark.trace.key)
                    )
            place.entered = True

    def under(self, id: str) -> list[Mark]:
        return self._under.get(id, [])

    def owes(self, id: str) -> bool:
        return self._owed[id] > 0

    def is_replaying(self, place: Place | None) -> bool:
        """Whether the record goes on from here. Without a place, whether it does anywhere."""
        if place is not None:
            self.enter(place)
            return place.repeats or self.owes(place.scope) or bool(self._idle.get(place.scope))
        with self._lock:
            if not self._entered:
                return any(mark.binds or mark.idle for mark in self.marks.values())
            return any(self._idle.values()) or any(count > 0 for count in self._owed.values())

    def went_on(self, place: Place) -> None:
        """Something new begins here, so the waits that are still ahead have been skipped."""
        if not self.owes(place.scope):
            self._idle.pop(place.scope, None)

    def owed(self, id: str) -> Iterator[Mark]:
        return (mark for mark in self.under(id) if mark.owed)

    def meet(self, key: str, *, answered: bool = False) -> None:
        """The replay has come to `key`. If it is `answered` from the record, call `passed` too."""
        if (mark := self.marks.get(key)) is not None:
            self._release(mark, queued=answered)

    def passed(self, key: str) -> None:
        """Its outcome is about to be handed to the code."""
        if (mark := self.marks.get(key)) is not None and mark.queued:
            self.served[mark.trace.scope] = strand()
            self._release(mark)

    def cover(self, name: str) -> None:
        """The body of the place with this name is skipped, and all that was recorded in it."""
        for mark in tuple(self.under(place_id(name))) if self._under else ():
            self._release(mark)

    def pass_over(self, place: Place) -> None:
        """Like `cover`. Places inside this one still expect their marks, if they are entered."""
        if place.outer is not None:
            self.enter(place.outer)
        place.entered = True
        self.cover(place.name)

    def excuse(self, marks: Iterable[Mark]) -> None:
        """The path need not lead to these again, now or in a later attempt."""
        with self._lock:
            for mark in list(marks):
                if mark.binds:
                    self._excuses.append(mark.trace.key)
                mark.excused = True
                self._release(mark)

    def doubt_errors(self, id: str) -> None:
        for mark in self.under(id):
            if mark.error:
                mark.doubtful = True
                if not mark.binds:
                    self._release(mark)

    def _release(self, mark: Mark, *, queued: bool = False) -> None:
        with self._lock:
            if mark.idle:
                self._idle[mark.trace.scope].discard(mark.trace.key)
            if mark.owed:
                mark.owed = False
                self.moves += 1
                self._owed.subtract(mark.trace.path)
                for id in mark.trace.path:
                    if not self._owed[id]:
                        self.bells.ring(id)
            if mark.queued and not queued:
                mark.queued = False
                self.moves += 1
                following = self.next_up(mark.trace.scope)
                self.bells.ring(following.trace.key if following else mark.trace.scope)

    # Order

    def next_up(self, scope: str) -> Mark | None:
        """The mark of this scope whose outcome code saw first, of those that it has yet to see."""
        with self._lock:
            queue = self._queues.get(scope)
            while queue and not self.marks[queue[0][1]].queued:
                heapq.heappop(queue)
            return self.marks[queue[0][1]] if queue else None

    def give_up_order(self, scope: str) -> None:
        """What the others wait for is not coming."""
        with self._lock:
            for _, key in self._queues.pop(scope, ()):
                self.marks[key].queued = False
                self.bells.ring(key)
            self.bells.ring(scope)

    def skipped_by(self, spot: Spot, inside: str | None = None) -> Mark | None:
        """What a job's own task did before this point, and has not done this time."""
        if not spot.sequential:
            return None
        with self._lock:
            while self._sequence and not self._sequence[0].owed:
                self._sequence.popleft()
            first = self._sequence[0] if self._sequence else None
        if first is None or (inside is not None and place_id(inside) in first.trace.path):
            return None
        own = self.marks.get(spot.key)
        if own is not None and own.result:
            return None  # to be answered in another order sends nothing
        return first if own is None or first.first < own.first else None

    # New marks

    def trace(self, spot: Spot, *, excuses: bool = True) -> Trace:
        """Leave out the `excuses` if it may not be stored."""
        place, pending = spot.place, []
        if excuses and self._excuses:
            with self._lock:
                pending, self._excuses = self._excuses, []
        return Trace(
            spot.key,
            self.now(),
            place.path,
            place.scope,
            spot.sequential,
            round(time.monotonic() - place.began, 2),
            spot.request,
            spot.hint,
            place.claims,
            tuple(pending),
            spot.follows,
            spot.anywhere,
        )

    def take_back(self, unstored: Trace) -> None:
        with self._lock:
            self._excuses += unstored.excuses

    def add(self, spot: Spot, trace: Trace) -> Mark:
        """The mark for a trace that has been committed. The caller says what it stands for."""
        with self._lock:
            if (mark := self.marks.get(spot.key)) is None:
                mark = self.marks[spot.key] = Mark(trace, trace.order, spot.label)
                self._index(mark)
            else:
                self._release(mark)
                mark.update(trace._replace(path=mark.trace.path, scope=mark.trace.scope))
                self._hold(spot.key, trace.request, trace.hint)
            mark.excused = False
            return mark

    def add_wait(self, spot: Spot, trace: Trace, wait: Wait) -> None:
        mark = self.marks.get(spot.key)
        if wait.kind not in IDLE and (mark is None or mark.wait != wait.id):
            mark = self.add(spot, trace)
            mark.wait, mark.approved = wait.id, wait.status is WaitStatus.APPROVED


def _identity(place: Place, request: bytes, hint: str | None) -> str:
    """Equal requests are counted, so that one which never finished leaves the next its record."""
    return place_id(f"{place.id} {request.hex()} {place.asked.get((request, hint), 0)}")


def patience_for(mark: Mark) -> float:
    return PATIENCE + min(2 * mark.trace.after, MOST_PATIENCE)
