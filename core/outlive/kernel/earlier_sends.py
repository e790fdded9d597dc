"""What a run has sent on a path that it has left, and is now asked for in another place.

That happens after a person has allowed a new path, and when a hook tries a failed tool again with
other arguments. A key belongs to its place, so the two are matched by what they ask.
"""

import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn, Self

from outlive.kernel.marks import Mark
from outlive.kernel.places import Place
from outlive.kernel.trail import Spot, Trail

UNDO = "undo"
"""As a trace's `anywhere`: the run has taken back what it had sent until then."""
CANCELS = "cancels "
"""Before a key, as a trace's `anywhere`: the run has cancelled the child that it started there."""
_TAKEN = "="


class Likeness(NamedTuple):
    """Digests of what a send asks for, in whichever place."""

    requests: tuple[str, ...]
    """First with all its arguments, and then without those that may vary."""
    wording: str = ""
    """The same for two intents that may be compared by their text."""
    intent: str = ""

    @classmethod
    def of(cls, *requests: bytes, wording: bytes = b"", intent: bytes = b"") -> Self:
        short = dict.fromkeys(request.hex()[:12] for request in requests)
        return cls(tuple(short), wording.hex()[:6], intent.hex()[:8])

    def pack(self, *, has_taken: bool = False) -> str:
        """For `Trace.anywhere`."""
        text = f"{'+'.join(self.requests)} {self.wording} {self.intent}".rstrip()
        return _TAKEN + text if has_taken else text

    @classmethod
    def unpack(cls, text: str) -> Self:
        requests, *rest = text.removeprefix(_TAKEN).split()
        return cls(tuple(requests.split("+")), *rest)

    def fits(self, other: Self) -> bool:
        is_told_apart = self.wording == other.wording and self.intent != other.intent
        return not (is_told_apart or set(self.requests).isdisjoint(other.requests))

    def equals(self, other: Self) -> bool:
        return self.requests[0] == other.requests[0]


class _Taker(NamedTuple):
    name: str
    is_exact: bool


class EarlierSends:
    """Each goes to one new call, so that code which asks twice still sends a second time."""

    def __init__(
        self, trail: Trail, has_record: Callable[[str], bool], diverged: Callable[[str], NoReturn]
    ) -> None:
        self._trail, self._has_record, self._diverged = trail, has_record, diverged
        self.has_lost_places = False
        """The code no longer has something that the record names, such as a node."""
        self._takers: dict[tuple[tuple[str, ...], str], _Taker] = {}
        """By the failed tries that they follow, and the earlier send's key."""
        self._allowed: dict[str, list[Mark]] = {}
        """By request, the sends from before a person allowed a new path."""
        self._lock = threading.Lock()
        marks = trail.marks.values() if trail.record.allowed else ()
        for mark in sorted(marks, key=lambda mark: mark.first):
            if mark.excused and (likeness := likeness_of(mark)):
                for request in likeness.requests:
                    self._allowed.setdefault(request, []).append(mark)

    def take(self, spot: Spot, asked: Likeness, *, is_undone: bool = False) -> str | None:
        """The key of the earlier send that the call at `spot` stands for, unless that is its own.

        `is_undone` is for a run that an undo of its parent would have taken back.
        A replay has to ask too, or a later call would be given what this one has had.
        """
        retries = spot.place.retries
        if not (self._allowed or retries):
            return None
        own = self._trail.marks.get(spot.key)
        with self._lock:
            if own is not None and (own.sent or own.once):
                self._takers.setdefault((retries, spot.key), _Taker(spot.key, True))
                if not has_taken(own):
                    return None
            marks = *self._tried(retries, asked, is_undone), *self._left(asked)
            alike = [
                (m.trace.key, its) for m in marks if (its := likeness_of(m)) and asked.fits(its)
            ]
            for key, theirs in sorted(alike, key=lambda one: not asked.equals(one[1])):
                # Calls with one intent are one action, and a reworded intent cannot find it.
                is_reworded, is_exact = asked.wording != theirs.wording, asked.equals(theirs)
                name = (is_reworded and asked.intent) or spot.key
                taker = self._takers.setdefault((retries, key), _Taker(name, is_exact))
                if taker.name == name and key != spot.key:
                    return key
                if is_exact and not taker.is_exact:  # so what looked like a fresh default was none
                    self._diverged(f"another call of {spot.label} was taken for this one")
        return None

    def _tried(self, retries: tuple[str, ...], asked: Likeness, is_undone: bool) -> list[Mark]:
        """Of the latest try that got furthest, whose calls stand for those of the others.

        An effect's own row says whether it has been undone.
        """
        tries = [tuple(self._trail.under(id)) for id in reversed(retries)]
        undos = (m.first for one in tries for m in one if is_undone and m.trace.anywhere == UNDO)
        since = max(undos, default=(0, 0))
        said = {mark.trace.anywhere for one in tries for mark in one}

        def fits(mark: Mark) -> bool:
            stands = mark.first > since and CANCELS + mark.trace.key not in said
            return stands and bool((its := likeness_of(mark)) and asked.fits(its))

        return max((list(filter(fits, one)) for one in tries), key=len, default=[])

    def left_by(self, retries: tuple[str, ...]) -> list[str]:
        """The keys of what these failed tries have sent, and the present one has not asked for."""
        keys = (
            m.trace.key for id in retries for m in tuple(self._trail.under(id)) if likeness_of(m)
        )
        return [key for key in keys if (retries, key) not in self._takers]

    def _left(self, asked: Likeness) -> Iterator[Mark]:
        for request in asked.requests:
            yield from filter(self._is_left, self._allowed.get(request, ()))

    def _is_left(self, mark: Mark) -> bool:
        """What lies in finished work is still on the path, though no replay comes to it."""
        trail, key = self._trail, mark.trace.key
        is_within_reach = self.has_lost_places or trail.has_entered(mark.trace.path[0])
        return (is_within_reach and key not in trail.skipped) or self._has_record(_note(key))

    def to_note(self, place: Place) -> set[str]:
        """The keys of notes to record as a place ends, since a replay may skip it from now on."""
        left = (mark for marks in self._allowed.values() for mark in marks if mark.excused)
        return {
            _note(mark.trace.key)
            for mark in left
            if self._is_left(mark)
            and (place.id in mark.trace.path or not self._trail.has_entered(mark.trace.path[0]))
        }

    def on_the_path(self) -> set[str]:
        """The keys of the earlier sends that a replay has passed without meeting them anew."""
        marks = (mark for marks in self._allowed.values() for mark in marks)
        return {mark.trace.key for mark in marks if mark.excused and not self._is_left(mark)}


def has_taken(mark: Mark | None) -> bool:
    return mark is not None and (mark.trace.anywhere or "").startswith(_TAKEN)


def likeness_of(mark: Mark) -> Likeness | None:
    text = mark.trace.anywhere
    return Likeness.unpack(text) if (mark.sent or mark.once) and text else None


def _note(key: str) -> str:
    return f"left {key}"
