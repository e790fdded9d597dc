"""What a run has sent on a path that it has left, and is now asked for in another place.

That happens after a person has allowed a new path, and when a hook tries a failed tool again with
other arguments. A key belongs to its place, so the two are matched by what they ask.
"""

import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn, Self

from outlive.kernel.marks import Mark
from outlive.kernel.trail import Spot, Trail

_TAKEN = "taken"


class Likeness(NamedTuple):
    """Digests of what a send asks for, in whichever place."""

    requests: tuple[str, ...]
    """First with all its arguments, and then without those that may vary."""
    wording: str = ""
    """Of its intent's template or function."""
    intent: str = ""

    @classmethod
    def of(cls, *requests: bytes, wording: bytes = b"", intent: bytes = b"") -> Self:
        short = dict.fromkeys(request.hex()[:12] for request in requests)
        return cls(tuple(short), wording.hex()[:4], intent.hex()[:8])

    def pack(self) -> str:
        return f"{'+'.join(self.requests)} {self.wording} {self.intent}".rstrip()

    @classmethod
    def unpack(cls, text: str) -> Self:
        requests, *rest = text.split()
        return cls(tuple(requests.split("+")), *rest)

    def fits(self, other: Self) -> bool:
        """One wording that spells two intents has read more than the arguments, and is right."""
        is_told_apart = self.wording == other.wording and self.intent != other.intent
        return not (is_told_apart or set(self.requests).isdisjoint(other.requests))

    def equals(self, other: Self) -> bool:
        return self.requests[0] == other.requests[0]


class _Taker(NamedTuple):
    name: str
    is_exact: bool


class EarlierSends:
    """Each goes to one new call, so that code which asks twice still sends a second time."""

    def __init__(self, trail: Trail, diverged: Callable[[str], NoReturn]) -> None:
        self._trail, self._diverged = trail, diverged
        self._takers: dict[tuple[tuple[str, ...], str], _Taker] = {}
        """By the failed tries that they follow, and the earlier send's key."""
        self._left: dict[str, list[Mark]] = {}
        """By request, what an allowed divergence has left behind."""
        self._lock = threading.Lock()
        for mark in sorted(trail.marks.values(), key=lambda mark: mark.first):
            if trail.record.allowed and mark.excused and (likeness := _likeness(mark)):
                for request in likeness.requests:
                    self._left.setdefault(request, []).append(mark)

    def take(self, spot: Spot, asked: Likeness) -> str | None:
        """The key of the earlier send that the call at `spot` stands for, unless that is its own.

        A replay has to ask too, or a later call would be given what this one has had.
        """
        retries = spot.place.retries
        if not (self._left or retries):
            return None
        own = self._trail.marks.get(spot.key)
        with self._lock:
            if own is not None and own.sent and not has_taken(own):
                self._takers.setdefault((retries, spot.key), _Taker(spot.key, True))
                return None
            alike = list(self._alike(retries, asked))
            for key, theirs in sorted(alike, key=lambda one: not asked.equals(one[1])):
                # Calls with one intent are one action, and a reworded intent cannot find it.
                is_reworded, is_exact = asked.wording != theirs.wording, asked.equals(theirs)
                name = (is_reworded and asked.intent) or spot.key
                taker = self._takers.setdefault((retries, key), _Taker(name, is_exact))
                if taker.name == name:
                    return key
                if is_exact and not taker.is_exact:  # so what looked like a fresh default was none
                    self._diverged(f"another call of {spot.label} was taken for this one")
        return None

    def _alike(self, retries: tuple[str, ...], asked: Likeness) -> Iterator[tuple[str, Likeness]]:
        left = [mark for request in asked.requests for mark in self._left.get(request, ())]
        for mark in (*left, *(mark for id in retries for mark in tuple(self._trail.under(id)))):
            if (theirs := _likeness(mark)) and asked.fits(theirs):
                yield mark.trace.key, theirs


def stored(asked: Likeness, *, has_taken: bool) -> str:
    """For `Trace.anywhere`. A call that has taken a send has made none that another could take."""
    return _TAKEN if has_taken else asked.pack()


def has_taken(mark: Mark | None) -> bool:
    return mark is not None and mark.trace.anywhere == _TAKEN


def _likeness(mark: Mark) -> Likeness | None:
    text = mark.trace.anywhere
    return Likeness.unpack(text) if mark.sent and text and text != _TAKEN else None
