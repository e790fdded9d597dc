"""How far an attempt has come along its run's record.

A mark is *owed* from the moment that its place is entered until the replay asks for it again, or
skips something around it. `send_gate.py` says who has to wait for what is owed.
"""

import heapq
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator

from outlive.base import scopes
from outlive.base.bells import Bells
from outlive.kernel.marks import Mark, Order, Record
from outlive.kernel.places import Place, place_id, strand


class OwedMarks:
    """Its methods never block, and may be called from any thread."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.marks = record.marks
        self.bells = Bells()
        """Rung for a key when its turn has come, and for a place's id when nothing is owed."""
        self.moves = 0
        """Grows whenever the replay gets further."""
        self.checks_path = False
        """Set by whoever says what it skips. A `Durable` that uses no `Replay` does not."""
        self.planned_until: Order = (0, 0)
        """Code that has read its plan may skip the signals and schedules up to here."""
        self.last_met: Mark | None = None
        """What the code has last asked for, unless that was new."""
        self.has_expected = False
        """Whether anything has been owed at all. In most first attempts nothing is."""
        self.served: dict[str, object] = {}
        """By scope, the task or thread that was last handed an outcome from the record."""
        self.lines: dict[str, deque[object]] = {}
        """By scope, a ticket for each new outcome that is on its way to the code."""
        self.handed: dict[str, object] = {}
        """Like `served`, for those."""
        self.doubts = self.verdicts = 0
        """How many errors have waited to learn whether the run acted on them, and how many know."""
        self.skipped: set[str] = set()
        """After an allowed divergence, the keys of the marks in finished work that it has met."""
        self._lock = threading.RLock()
        self._has_met = False
        self._entered: set[str] = set()
        self._owed: Counter[str] = Counter()
        self._under: dict[str, list[Mark]] = defaultdict(list)
        self._queues: dict[str, list[tuple[Order, str]]] = defaultdict(list)
        self._idle: dict[str, set[str]] = defaultdict(set)
        self._excuses: list[str] = []
        self._sequence: deque[Mark] = deque()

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
                self._enqueue(mark)
            place.entered = True

    def has_entered(self, id: str) -> bool:
        return id in self._entered or not self.checks_path

    @property
    def is_untouched(self) -> bool:
        """Whether the attempt has yet to come to any place or any mark."""
        return not (self._entered or self._has_met)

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
        self._has_met = True
        self.last_met = mark = self.marks.get(key)
        if mark is not None:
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

    def skip(self, name: str) -> None:
        """`cover`, for a body that had finished."""
        if self.record.allowed:
            self.skipped.update(mark.trace.key for mark in tuple(self.under(place_id(name))))
        self.cover(name)

    def pass_over(self, place: Place) -> None:
        """Like `skip`. Places inside this one still expect their marks, if they are entered."""
        if place.outer is not None:
            self.enter(place.outer)
        place.entered = True
        self.skip(place.name)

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
            if not queued:
                self._dequeue(mark)

    # Order

    def _enqueue(self, mark: Mark) -> None:
        if (mark.owed or (mark.soft and not mark.excused)) and not mark.queued:
            mark.queued = self.has_expected = True
            heapq.heappush(self._queues[mark.trace.scope], (mark.trace.order, mark.trace.key))

    def _dequeue(self, mark: Mark) -> None:
        if mark.queued:
            mark.queued = False
            self.moves += 1
            following = self.next_up(mark.trace.scope)
            self.bells.ring(following.trace.key if following else mark.trace.scope)

    @scopes.scope
    def doubting(self, body: str) -> Iterator[None]:
        """While an error waits for its siblings, they must not wait for the marks of its body."""
        with self._lock:
            self.doubts += 1
            held = [mark for mark in self.under(body) if mark.queued]
            for mark in held:
                self._dequeue(mark)
        try:
            yield
        finally:
            with self._lock:
                self.verdicts += 1
                for mark in held:
                    self._enqueue(mark)

    def next_up(self, scope: str) -> Mark | None:
        """The mark of this scope whose outcome code saw first, of those that it has yet to see."""
        with self._lock:
            queue = self._queues.get(scope)
            while queue and not self.marks[queue[0][1]].queued:
                heapq.heappop(queue)
            return self.marks[queue[0][1]] if queue else None

    def leave(self, line: deque[object], ticket: object) -> None:
        with self._lock:
            line.remove(ticket)
            if line:
                self.bells.ring(line[0])

    def give_up_order(self, scope: str) -> None:
        """What the others wait for is not coming."""
        with self._lock:
            for _, key in self._queues.pop(scope, ()):
                self.marks[key].queued = False
                self.bells.ring(key)
            self.bells.ring(scope)

    def skipped_by(self, key: str, inside: str | None = None) -> Mark | None:
        """What a job's own task did before this point, and has not done this time."""
        with self._lock:
            while self._sequence and not self._sequence[0].owed:
                self._sequence.popleft()
            first = self._sequence[0] if self._sequence else None
        if first is None or (inside is not None and place_id(inside) in first.trace.path):
            return None
        own = self.marks.get(key)
        if own is not None and own.result:
            return None  # to be answered in another order sends nothing
        return first if own is None or first.first < own.first else None
