"""An attempt's way through its run's record: whose record a key is, and the marks that it adds."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from outlive.kernel.marks import IDLE, Mark, Order, Record, Tag, Trace
from outlive.kernel.owed_marks import OwedMarks
from outlive.kernel.places import Place, place_id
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
    tags: tuple[Tag, ...] = ()

    def raised(self) -> None:
        """Call it in the task or thread that its error is raised to."""
        _errors_seen.set((*_errors_seen.get()[-3:], self.key))

    def inside(self, name: str | None = None, *, anchored: bool = False) -> Place:
        """The place of its body. Marks made there keep this key for this request."""
        inner = self.place.within(name or self.key, anchored=anchored)
        if self.request is not None:
            inner.claims += ((self.key, self.request, self.hint),)
        return inner


class Trail(OwedMarks):
    def __init__(self, claim: Claim) -> None:
        super().__init__(record := Record(claim))
        self._orders = zip(itertools.repeat(claim.run.attempt), itertools.count(1))
        self.has_looked = False
        self._stalls: list[tuple[float, float]] = []
        """From when to when the attempt has waited in vain. They do not overlap."""
        self._alike: dict[tuple[str, str | None], list[str]] = defaultdict(list)
        """Keys by request and hint. The hint "" has those without one, and None has all."""
        self._holders: dict[str, str] = {}
        self._hinted: dict[tuple[tuple[str, ...], str], list[Mark]] = defaultdict(list)
        """By their own place's id, and a hint that they have had."""
        self._untraced: dict[bytes, list[str]] = defaultdict(list)
        marks = sorted(self.marks.values(), key=lambda mark: mark.first)
        self._sequence.extend(mark for mark in marks if mark.trace.sequential)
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
        self._hint(mark)

    def _hint(self, mark: Mark) -> None:
        if mark.trace.hint is not None:
            self._hinted[mark.trace.path[-1:], mark.trace.hint].append(mark)

    def hinted(self, place: Place, hint: str) -> tuple[Mark, ...]:
        return tuple(self._hinted.get(((place.id,), hint), ()))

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

    # New marks

    def trace(self, spot: Spot, *, excuses: bool = True) -> Trace:
        """Leave out the `excuses` if it may not be stored."""
        place, pending = spot.place, self._take_excuses() if excuses else ()
        return Trace(
            spot.key,
            self.now(),
            place.path,
            place.scope,
            spot.sequential,
            round(self._time_since(place.began), 2),
            spot.request,
            spot.hint,
            place.claims,
            pending,
            spot.follows,
            spot.anywhere,
            (*spot.tags, Tag.LOOKED) if self.has_looked else spot.tags,
        )

    def excuses_alone(self) -> Trace | None:
        """A trace for those that are not stored yet. It is in no place, so no replay expects it."""
        if not (pending := self._take_excuses()):
            return None
        order = self.now()
        return Trace(f"left behind {order}", order, (), "", False, 0, excuses=pending)

    def _take_excuses(self) -> tuple[str, ...]:
        with self._lock:
            pending, self._excuses = tuple(self._excuses), []
            return pending

    def stalled(self, seconds: float) -> None:
        """Those were not the code's time. Counted, each such wait would triple the next."""
        with self._lock:
            now, last = time.monotonic(), self._stalls[-1][1] if self._stalls else 0
            self._stalls.append((max(now - seconds, last), now))

    def _time_since(self, began: float) -> float:
        lost = sum(end - max(start, began) for start, end in tuple(self._stalls) if end > began)
        return time.monotonic() - began - lost

    def take_back(self, unstored: Trace) -> None:
        with self._lock:
            self._excuses += unstored.excuses

    def carry_excuses(self, key: str) -> None:
        """Its row is about to go, so the next trace has to say what that one did."""
        with self._lock:
            if (mark := self.marks.get(key)) is not None:
                keys, mark.excuses = mark.excuses, ()
                self._excuses += [k for k in keys if k in self.marks and self.marks[k].excused]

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
                self._hint(mark)
            mark.excused, mark.excuses = False, (*mark.excuses, *trace.excuses)
            return mark

    def asks_anew(self, spot: Spot, wait: Wait) -> bool:
        """Whether a wait that is not added yet takes the place of one that showed other values."""
        if wait.status is not WaitStatus.OPEN:
            return False
        if (own := self.marks.get(spot.key)) is not None:
            return own.wait not in (None, wait.id)
        near = tuple(self.under(spot.place.id))
        return any(m.approved and m.excused and not m.sent and m.label == spot.label for m in near)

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
