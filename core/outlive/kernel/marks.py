"""What a run has recorded, as marks along its path: where each was made, and in which order."""

import itertools
import json
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Self, TypeAlias

from outlive.db import Row
from outlive.effects.model import EffectState
from outlive.kernel.places import Claims
from outlive.runs import journal
from outlive.runs.claims import Claim
from outlive.runs.model import PROGRESS, StepKind
from outlive.waits.model import WaitKind, WaitStatus

Order: TypeAlias = tuple[int, int]
"""The attempt, and a count within it."""

ERRORS = (StepKind.ERROR, StepKind.REFUSAL)
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

IDLE = (WaitKind.TIMER, WaitKind.EVENT)
_MAY_HAVE_HAPPENED = (EffectState.STARTED, EffectState.UNKNOWN, EffectState.COMPLETED)


class Tag(StrEnum):
    """How a mark came about."""

    LOOKED = "looked"
    """Code has read other runs or effects, and may know of any failure."""
    CALLED = "called"
    """Of a child's start: its caller has no handle on it, and waits for it."""
    DELAYED = "delayed"
    """Of a run that is to start later, as a watchdog is."""
    MAY_POLL = "may poll"
    """Of a signal outside a step."""
    OF_AN_ERROR = "of an error"
    """Of a signal that was sent while an exception was being handled."""
    IN_A_BODY = "in a body"
    """Of a signal that an effect's body has sent."""


class Trace(NamedTuple):
    """Stored beside a journal entry or a call of an effect. It holds digests, and no content."""

    key: str
    order: Order
    path: tuple[str, ...]
    """The ids of the places that it was made in, outermost first."""
    scope: str
    sequential: bool
    after: float
    """How many seconds its place had been running."""
    request: str | None = None
    """What was asked for, if that and not the position says whose record it is."""
    hint: str | None = None
    """Tells apart equal requests of concurrent tasks."""
    claims: Claims = ()
    excuses: tuple[str, ...] = ()
    """The keys of earlier marks that the path has rightly left behind."""
    follows: tuple[str, ...] = ()
    """The keys of the latest errors that its own task or thread had seen."""
    anywhere: str | None = None
    """What a send asked for, in whichever place. See `earlier_sends.py`."""
    tags: tuple[str, ...] = ()
    """Of `Tag`."""

    def pack(self) -> str:
        return _encode(self)

    @classmethod
    def unpack(cls, text: str) -> Self:
        key, order, path, *rest = json.loads(text)[: len(cls._fields)]
        return cls(key, tuple(order), tuple(path), *rest)


@dataclass(eq=False, slots=True)
class Mark:
    """All that is recorded under one key: an effect can have an approval, a call and an error."""

    trace: Trace
    """The latest, whose order says when code saw the outcome."""
    first: Order
    label: str
    result: bool = False
    """A replay is answered without waiting for anyone."""
    soft: bool = False
    """It is a note, such as a hook's, which has its turn but may be left out."""
    error: bool = False
    doubtful: bool = False
    """Its error failed the run or its node, so it is tried again unless something rests on it."""
    sent: bool = False
    once: bool = False
    """It is one of `once_writes.py`. If its trace has a request, a replay must come to it."""
    wait: str | None = None
    """The id of its approval or question, unless that was withdrawn."""
    approved: bool = False
    idle: bool = False
    """Code need not come to it again: a change to the plan, or a wait for a time or an event."""
    refused: bool = False
    excused: bool = False
    excuses: tuple[str, ...] = ()
    """The keys that its traces say are left behind."""
    owed: bool = False
    """This attempt has yet to come to it."""
    queued: bool = False
    """This attempt has yet to hand its outcome to the code."""

    @property
    def pins(self) -> bool:
        """Whether the world or a person has acted on the path that led here."""
        has_set_going = self.once and self.trace.request is not None
        return self.sent or has_set_going or (self.wait is not None and not self.refused)

    @property
    def binds(self) -> bool:
        has_outcome = (self.result and not self.soft) or (self.error and not self.doubtful)
        return not self.excused and (self.pins or has_outcome)

    def update(self, trace: Trace) -> None:
        self.first = min(self.first, trace.order)
        if trace.order > self.trace.order:
            self.trace = trace


TOLD_OF = "told of "


def told_of(child: bytes) -> str:
    """As a trace's `anywhere`: code has been told that this child has ended."""
    return TOLD_OF + child.hex()[:16]


def label_of(kind: StepKind, name: str) -> str:
    if kind is StepKind.PLAN:
        return "a change to the plan"
    if kind is StepKind.WAIT:
        return f"the wait for an {name}" if name[0] in "ae" else f"the wait for a {name}"
    return repr(name) if kind in (*ERRORS, StepKind.NOTE) else f"{kind} {name!r}"


A_START = label_of(StepKind.NOTE, journal.CHILD)
_A_TIMER = label_of(StepKind.WAIT, WaitKind.TIMER)


class Record:
    """The marks that earlier attempts left.

    Rows from before revision 0002 have no trace. A replay finds them by position, as it did then,
    but cannot tell whether it has left one behind.
    """

    def __init__(self, claim: Claim) -> None:
        self.marks: dict[str, Mark] = {}
        self.allowed = max((r.attempt for r in claim.journal if _allows(r)), default=0)
        """A person has let the run leave the path of the attempts up to this one."""
        self.untraced_calls = {link.place: link for link in claim.links if link.trace is None}
        self.has_untraced = bool(self.untraced_calls) or any(
            row.trace is None and row.kind in (StepKind.STEP, StepKind.WAIT, *ERRORS)
            for row in claim.journal
        )
        """Some effect, step or wait can be found only by its position."""
        self.distrusted: set[str] = set()
        """The keys of untraced calls that may rest on a result which has been corrected since."""
        self._excused: dict[str, Order] = {}
        for row in claim.journal:
            if row.trace is not None:
                self._read_entry(row, claim.waits)
        for link in claim.links:
            if link.trace is not None:
                mark = self._mark(link.trace, label_of(StepKind.EFFECT, link.name))
                mark.refused = link.state == EffectState.FAILED
                mark.sent, mark.result = not mark.refused, link.state == EffectState.COMPLETED
        for key, mark in self.marks.items():
            last = mark.trace.order
            mark.excused = last < self._excused.get(key, last) or last[0] <= self.allowed
        if any(mark.once for mark in self.marks.values()):
            notes = (row for row in claim.journal if row.kind == StepKind.NOTE)
            failed = {row.attempt for row in notes if row.name == journal.SIGNALLED}
            _judge_signals(self.marks.values(), failed)
        self.settled_errors = _untraced_errors_that_stand(claim)

    def distrust_untraced(self, since: float) -> None:
        """Nothing else would notice that the replay, given another result, leaves these behind."""
        if not self.allowed:
            self.distrusted |= {
                key
                for key, link in self.untraced_calls.items()
                if link.first_at >= since and link.state in _MAY_HAVE_HAPPENED
            }

    def left_behind_by(self, key: str) -> str | None:
        """The name of a distrusted call that has not been met, if the call at `key` is new."""
        if not self.distrusted or key in self.untraced_calls or key in self.marks:
            return None
        left = (self.untraced_calls[one].name for one in self.distrusted if one not in self.marks)
        return next(left, None)

    def _mark(self, packed: str, label: str) -> Mark:
        trace = Trace.unpack(packed)
        mark = self.marks.setdefault(trace.key, Mark(trace, trace.order, label))
        mark.update(trace)
        mark.label, mark.excuses = label, (*mark.excuses, *trace.excuses)
        for key in trace.excuses:
            self._excused[key] = max(trace.order, self._excused.get(key, trace.order))
        return mark

    def _read_entry(self, row: Row, waits: dict[str, Row]) -> None:
        kind, wait = StepKind(row.kind), waits.get(row.detail)
        mark = self._mark(row.trace, label_of(kind, row.name))
        if kind in ERRORS:
            mark.error = True
            mark.doubtful = row.detail in (journal.FATAL, journal.DOUBTFUL, journal.CANCELLED)
        elif kind is StepKind.PLAN or (kind is StepKind.WAIT and row.name in IDLE):
            mark.idle = True
        elif kind is StepKind.WAIT:
            mark.wait = wait.id if wait and wait.status != WaitStatus.WITHDRAWN else None
            mark.approved = wait is not None and wait.status == WaitStatus.APPROVED
            mark.label = label_of(StepKind.EFFECT, wait.tool) if wait and wait.tool else mark.label
        elif kind is StepKind.NOTE and row.name == journal.CHILD:
            mark.sent = True
        elif kind is StepKind.NOTE and mark.trace.anywhere:
            mark.once = True
        else:
            mark.result, mark.soft = True, kind is StepKind.NOTE


def _judge_signals(marks: Iterable[Mark], failed: set[int]) -> None:
    """Whether a replay has to come to a signal shows in what its code did next.

    `failed` has the attempts that an error has failed which a signal had told of.
    """
    in_order = sorted(marks, key=lambda mark: (mark.trace.path, mark.first))
    for mark, after in itertools.zip_longest(in_order, in_order[1:]):
        trace, attempt = mark.trace, mark.first[0]
        following = after if after and after.trace.path == trace.path else None
        # A loop that signals and sleeps until something is ready may find it ready at once.
        if following and following.label == _A_TIMER and Tag.MAY_POLL in trace.tags:
            mark.trace = trace._replace(request=None)
        elif Tag.OF_AN_ERROR in trace.tags:
            # Code that goes on has fallen back, and not merely told of what fails it.
            is_next = following and following.first[0] == attempt
            goes_on = following and is_next and Tag.OF_AN_ERROR not in following.trace.tags
            if goes_on or not (attempt in failed or Tag.IN_A_BODY in trace.tags):
                mark.trace = trace._replace(request=trace.anywhere)


def _allows(row: Row) -> bool:
    return bool(row.kind == StepKind.NOTE and row.name == journal.ALLOWED)


def _untraced_errors_that_stand(claim: Claim) -> set[bytes]:
    """Those after which the run got further, or started an effect that may have happened."""
    rows = [row for row in claim.journal if row.trace is None]
    progress = max((row.seq for row in rows if row.kind in PROGRESS), default=0)
    sends = (link for link in claim.links if link.trace is None)
    sent_at = max((link.first_at for link in sends if link.state in _MAY_HAVE_HAPPENED), default=0)
    errors = (row for row in rows if row.kind == StepKind.ERROR)
    return {row.key for row in errors if row.seq < progress or row.at <= sent_at}
