"""What may have been sent in place of a failed child, whose parent's retry then leaves it failed.

Code can learn of a failure in ways that leave no record, such as a table of its own. So this does
not ask what code has learnt, but whether it has had the chance.
"""

from collections.abc import Iterator
from typing import NamedTuple

from outlive.db import Row, Tx
from outlive.effects.model import EffectState
from outlive.effects.tables import calls, effects
from outlive.kernel.marks import LOOKED, Mark, label_of, told_of
from outlive.runs import journal
from outlive.runs.model import ENDED, StepKind
from outlive.runs.tables import runs, steps
from outlive.waits.model import WaitKind

_MESSAGES = {label_of(StepKind.WAIT, kind) for kind in (WaitKind.EVENT, WaitKind.QUESTION)}
_MODEL = label_of(StepKind.MODEL, "")[:-2]


class Failed(NamedTuple):
    row: Row
    start: Mark | None
    """Its parent's mark of starting it."""
    asking: str
    """The key under which its parent is now asking for its end."""
    is_awaited: bool
    """Its parent has no handle on it, and gets its error as it would a step's."""


class StandIns:
    """For one attempt of a parent, which may ask about a thousand children."""

    def __init__(self, parent: bytes, marks: dict[str, Mark]) -> None:
        self._parent, self._marks = parent, marks
        self._started: list[Row] | None = None
        """As they were before this attempt had continued any."""
        self._acts: dict[bytes, bool] = {}
        self._sent_at: dict[float, float] = {}

    def after_an_error(self, tx: Tx, child: Failed) -> str | None:
        """What it has found, in words for whoever retries the parent."""
        if self._started is None:
            self._started = list(_started_by(tx, self._parent))
        row = child.row
        # Runs of one agent are a fan-out, in which each has work of its own.
        peers = {told_of(one.key) for one in self._started if one.agent == row.agent}
        if (mark := self._sent_on_news(child, peers)) is not None:
            return f"its parent has since come to {mark.label}"
        others = () if child.is_awaited else (x for x in self._started if x.agent != row.agent)
        for other in (*others, *_told_of_the_end(tx, row)):
            is_earlier = other.status in ENDED and other.updated_at < row.created_at
            if not is_earlier and self._may_act(tx, other):
                return f"a run of {other.agent!r} has sent something, or may yet"
        return None

    def after_a_bound(self, tx: Tx, child: Row, until: float) -> bool:
        """Nobody can tell of a bound ahead of time, and the parent's has stopped all at `until`."""
        if any(self._may_act(tx, notice) for notice in _told_of_the_end(tx, child)):
            return True
        if until not in self._sent_at:
            family = _with_all_started(tx, tx.get(runs, key=self._parent))
            times = (at for run in family for at in _sends(tx, run.key, starts=True))
            self._sent_at[until] = max((at for at in times if at <= until), default=0)
        return bool(self._sent_at[until] >= child.updated_at)

    def _sent_on_news(self, child: Failed, peers: set[str]) -> Mark | None:
        marks, own = tuple(self._marks.values()), told_of(child.row.key)

        def is_news(mark: Mark) -> bool:
            trace = mark.trace
            if trace.key == child.asking or (child.start and trace.order <= child.start.first):
                return False
            if trace.anywhere == own or LOOKED in trace.follows or mark.label in _MESSAGES:
                return True
            is_read = (mark.result or mark.error) and not (mark.sent or mark.soft)
            is_about_others = trace.anywhere in peers or mark.label.startswith(_MODEL)
            return is_read and not (is_about_others or child.is_awaited)

        seen = min((mark.trace.order for mark in marks if is_news(mark)), default=None)
        later = (mark for mark in marks if seen is not None and mark.trace.order >= seen)
        return next((mark for mark in later if mark.sent or mark.once), None)

    def _may_act(self, tx: Tx, run: Row) -> bool:
        """One that was removed may have done anything."""
        if run.key not in self._acts:
            self._acts[run.key] = any(
                one.status not in ENDED or one.request is None or any(_sends(tx, one.key))
                for one in _with_all_started(tx, run)
            )
        return self._acts[run.key]


def _told_of_the_end(tx: Tx, run: Row) -> list[Row]:
    return [
        notice for notice in tx.find(runs, about=run.key) if notice.created_at >= run.updated_at
    ]


def _started_by(tx: Tx, run: bytes) -> Iterator[Row]:
    """Its children, and the runs that it has enqueued or waited for."""
    notes = tx.find(steps, run=run, kind=StepKind.NOTE, name=journal.CHILD)
    yield from tx.among(runs, {bytes.fromhex(note.detail) for note in notes})


def _with_all_started(tx: Tx, run: Row) -> Iterator[Row]:
    left, met = [run], {run.key}
    while left:
        yield (one := left.pop())
        new = [row for row in _started_by(tx, one.key) if row.key not in met]
        met.update(row.key for row in new)
        left += new


def _sends(tx: Tx, run: bytes, *, starts: bool = False) -> Iterator[float]:
    """When the run has sent anything. With `starts`, a run that it has started counts too."""
    met = tx.among(effects, {call.effect for call in tx.find(calls, run=run)})
    yield from (effect.began_at for effect in met if effect.state != EffectState.FAILED)
    for note in tx.find(steps, run=run, kind=StepKind.NOTE):
        if note.name in journal.WRITES or (starts and note.name == journal.CHILD):
            yield note.at
