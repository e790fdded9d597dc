"""What may have been sent in place of a failed run, which its caller's retry then leaves failed.

Code can learn of a failure in ways that leave no record, such as a table of its own. So this does
not ask what code has learnt, but whether it has had the chance. Two things are let through, since
hardly a parent could recover otherwise:

- A fan-out: children of one agent, which do not look runs up, ask or wait for an event, and one
  effect that their parent sends for each result.
- Beside a child that is called, and not started: such runs of any agent that are called or
  enqueued for now. Its error is judged as that of a step among concurrent ones.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from outlive.db import Row, Tx
from outlive.effects.model import EffectState
from outlive.effects.tables import calls, effects
from outlive.kernel.marks import A_START, Mark, Tag, Trace, label_of, told_of
from outlive.runs import family, journal
from outlive.runs.model import ENDED, RunStatus, StepKind
from outlive.runs.tables import runs, steps
from outlive.waits.model import WaitKind

LEFT_FAILED = (
    "Run {!r} was not continued, because its work may have been done another way: {}. If that is "
    "not so, use `runs.retry` on it, and then on any run that waits for it."
)
_MESSAGES = {label_of(StepKind.WAIT, kind) for kind in (WaitKind.EVENT, WaitKind.QUESTION)}
_EVENTS = (WaitKind.EVENT,)
_A_SCHEDULE = label_of(StepKind.NOTE, "schedule")
_A_MODEL = f"{StepKind.MODEL} "


class _Started(NamedTuple):
    row: Row | None
    """None if it is in another ledger, or a schedule has yet to make it."""
    trace: Trace | None

    @property
    def is_called(self) -> bool:
        return self.trace is None or Tag.CALLED in self.trace.tags

    @property
    def is_delayed(self) -> bool:
        return self.trace is not None and Tag.DELAYED in self.trace.tags


class StandIns:
    """For one attempt of a run, which may ask about a thousand children."""

    def __init__(
        self, run: bytes = b"", marks: dict[str, Mark] | None = None, *, is_unasked: bool = False
    ) -> None:
        """With `is_unasked`, nobody has chosen this retry: it is automatic, or one of many."""
        self._run, self._is_unasked = run, is_unasked
        self._marks = {} if marks is None else marks
        self._started: dict[bytes, _Started] = {}
        """As they were before this attempt had continued any."""
        self._starts_read: int | None = None
        self._last_acts: dict[bytes, float] = {}
        self._own_effects: list[tuple[str | None, float]] | None = None
        self._quiet: dict[bytes, bool] = {}
        self._last_sends: dict[tuple[float, str], float] = {}

    def is_untold(self, tx: Tx, child: Row) -> bool:
        """Whether the run has started this child, and has yet to hear how it ended."""
        own, told = _started_by(tx, self._run, child.key).get(child.key), told_of(child.key)
        was_told = any(mark.trace.anywhere == told for mark in tuple(self._marks.values()))
        return not (own is None or own.is_called or was_told)

    def on_its_failure(self, tx: Tx, failed: Row) -> str | None:
        """Whoever has heard of it or watches over it. In words for whoever retries the run."""
        notices = (x for x in tx.find(runs, about=failed.key) if x.created_at >= failed.updated_at)
        for notice in notices:
            if notice.key != self._run and self._last_act(tx, notice) > 0:
                return f"the handler {notice.agent!r} has sent something, or may yet"
        for run in filter(None, _with_all_started(tx, failed)):
            told = _notes(tx, run.key, journal.SIGNALLED) if run.status == RunStatus.FAILED else []
            if any(x.attempt == run.attempt and (x.detail or self._is_unasked) for x in told):
                return "a signal or an answer was sent while the error was handled"
            delayed = (one.row for one in _started_by(tx, run.key).values() if one.is_delayed)
            # One that has yet to begin will see for itself whether the work has been done.
            if any((row is None or row.attempt) and self._last_act(tx, row) > 0 for row in delayed):
                return "a run that it had enqueued with a delay has sent something, or may have"
        return None

    def for_no_run(self, tx: Tx, failed: Row, *, is_resumed: bool = False) -> str | None:
        """Likewise, if no run asks for it. Then those that have seen it fail count too.

        One of them may be waiting for a person to mend it. So a `resume` heeds only what is sent.
        """
        keys = {bytes.fromhex(note.detail) for note in _notes(tx, failed.key, journal.KNOWN)}
        for key in keys | ({failed.parent} if failed.parent else set()):
            if self._has_gone_on(tx, tx.get(runs, key=key), failed, is_resumed):
                return "a run that has seen it fail has sent something, or may yet"
        return self.on_its_failure(tx, failed)

    def _has_gone_on(self, tx: Tx, witness: Row | None, failed: Row, is_resumed: bool) -> bool:
        """It, a run of its family, which it may have told, or a handler of theirs."""
        if witness is None:
            return True
        *_, root = witness, *family.ancestors(tx, witness)
        for key in family.led_to(tx, root.key, {failed.key}):
            run = tx.get(runs, key=key)
            if run is None or not (run.status in ENDED or is_resumed):
                return True
            acts = [run.updated_at] if run.request is None else _sends(tx, key)
            acts += [self._last_act(tx, notice) for notice in tx.find(runs, about=key)]
            if max(acts, default=0) >= failed.updated_at:
                return True
        return False

    def after_an_error(self, tx: Tx, child: Row, asking: str) -> str | None:
        """Likewise. `asking` is the key under which the run is now asking for its child's end."""
        started = self._siblings(tx)
        own = started.get(child.key) or _Started(child, None)
        since = journal.first_ran(tx, child.key) or child.created_at
        peers = set()
        for key, other in started.items():
            row = other.row
            if key == child.key:
                continue
            is_started = row and row.parent == self._run and not other.is_called
            is_started = is_started or other.is_delayed
            if own.is_called and not is_started and (row is None or self._is_quiet(tx, row)):
                continue
            if row is None:
                return "a run elsewhere may send something"
            if row.agent == child.agent and self._is_quiet(tx, row):
                peers.add(told_of(key))
            elif self._last_act(tx, row) >= since:
                return f"a run of {row.agent!r} has sent something, or may yet"
        if not own.is_called and any(m.label == _A_SCHEDULE for m in tuple(self._marks.values())):
            return "its parent has made a schedule, whose runs may send something"
        if self._own_effects is None:
            self._own_effects = list(_effects(tx, self._run))
        early = {key for key, at in self._own_effects if key and at < since}
        if (mark := self._sent_on_news(own, child, asking, peers, early)) is not None:
            return f"its parent has since come to {mark.label}"
        return self.on_its_failure(tx, child)

    def after_a_bound(self, tx: Tx, child: Row, until: float) -> bool:
        """Nobody can foretell a bound, and at `until` the run's own has stopped its tree."""
        asked = until, child.agent  # its agent says which runs are its fan-out
        if asked not in self._last_sends:
            tree = {row.key for row in family.attached(tx, self._run)}
            times = [at for key in tree for at in _sends(tx, key, starts=True) if at <= until]
            for run in tree:
                for key, (row, _) in _started_by(tx, run).items():
                    is_peer = row and row.agent == child.agent and not _listens(tx, row, _EVENTS)
                    if not (key in tree or is_peer):
                        times.append(self._last_act(tx, row))
            self._last_sends[asked] = max(times, default=0)
        return self._last_sends[asked] >= child.updated_at or bool(self.on_its_failure(tx, child))

    def _siblings(self, tx: Tx) -> dict[bytes, _Started]:
        count = sum(mark.label == A_START for mark in tuple(self._marks.values()))
        if count != self._starts_read:
            self._started, self._starts_read = _started_by(tx, self._run) | self._started, count
        return self._started

    def _sent_on_news(
        self, own: _Started, child: Row, asking: str, peers: set[str], early: set[str]
    ) -> Mark | None:
        """`early` has the keys of what the run had sent before its child began."""
        since, told = own.trace.order if own.trace else (0, 0), told_of(child.key)
        marks = (mark for mark in tuple(self._marks.values()) if mark.trace.order > since)
        starts = {one.trace.key for one in self._started.values() if one.trace}
        has_news, has_a_result, for_each = False, False, None
        for mark in sorted(marks, key=lambda mark: mark.trace.order):
            trace = mark.trace
            only_collects = mark.label == A_START and trace.key not in starts
            if trace.key == asking or trace.key in early or only_collects:
                continue
            has_news |= (
                trace.anywhere == told or Tag.LOOKED in trace.tags or mark.label in _MESSAGES
            )
            if mark.sent or mark.once:
                if has_a_result and mark.label != A_START:
                    for_each = for_each or mark.label
                if has_news or not (own.is_called or mark.label in (A_START, for_each)):
                    return mark
            elif trace.anywhere in peers:
                has_a_result = True
            elif (mark.result or mark.error) and not (mark.soft or own.is_called):
                has_news |= not mark.label.startswith(_A_MODEL)
        return None

    def _last_act(self, tx: Tx, run: Row | None) -> float:
        """When it or a run that it led to last sent. Infinite if one may yet, or is elsewhere."""
        if run is None:
            return math.inf
        if run.key not in self._last_acts:
            times = [0.0]
            for one in _with_all_started(tx, run):
                if one is None or one.status not in ENDED or _has_scheduled(tx, one):
                    times.append(math.inf)
                    break
                # One that has failed may be continued too, and one that was removed has no record.
                is_unsure = one.status == RunStatus.FAILED or one.request is None
                times += [one.updated_at] if is_unsure else _sends(tx, one.key)
            self._last_acts[run.key] = max(times)
        return self._last_acts[run.key]

    def _is_quiet(self, tx: Tx, run: Row) -> bool:
        if run.key not in self._quiet:
            self._quiet[run.key] = not _listens(tx, run, (*_EVENTS, WaitKind.QUESTION))
        return self._quiet[run.key]


def _listens(tx: Tx, run: Row, waits: tuple[WaitKind, ...]) -> bool:
    """Whether it, or a run that it led to, has had one of these waits or has looked runs up."""
    for one in _with_all_started(tx, run):
        if one is None:
            continue
        entries = tx.find(steps, run=one.key)
        if any(row.kind == StepKind.WAIT and row.name in waits for row in entries):
            return True
        traces = (row.trace for row in (*entries, *tx.find(calls, run=one.key)) if row.trace)
        if any(Tag.LOOKED in Trace.unpack(trace).tags for trace in traces):
            return True
    return False


def _has_scheduled(tx: Tx, run: Row) -> bool:
    return bool(_notes(tx, run.key, "schedule"))


def _notes(tx: Tx, run: bytes, name: str) -> list[Row]:
    return tx.find(steps, run=run, kind=StepKind.NOTE, name=name)


def _started_by(tx: Tx, run: bytes, only: bytes | None = None) -> dict[bytes, _Started]:
    """By key, its children and the runs that it has enqueued, scheduled or waited for."""
    where: dict[str, Any] = {"detail": only.hex()} if only else {}
    notes = tx.find(steps, run=run, kind=StepKind.NOTE, name=journal.CHILD, **where)
    latest_first = sorted(notes, key=lambda note: -note.seq)
    traces = {bytes.fromhex(note.detail): note.trace for note in latest_first}
    rows = {row.key: row for row in tx.among(runs, traces)}
    return {
        key: _Started(rows.get(key), Trace.unpack(trace) if trace else None)
        for key, trace in traces.items()
    }


def _with_all_started(tx: Tx, run: Row) -> Iterator[Row | None]:
    return (tx.get(runs, key=key) for key in family.led_to(tx, run.key))


def _effects(tx: Tx, run: bytes) -> Iterator[tuple[str | None, float]]:
    """The key of each call whose effect may have happened, and when that last began."""
    links = tx.find(calls, run=run)
    met = {row.key: row for row in tx.among(effects, {link.effect for link in links})}
    for link in links:
        if (effect := met.get(link.effect)) and effect.state != EffectState.FAILED:
            yield link.trace and Trace.unpack(link.trace).key, effect.began_at


def _sends(tx: Tx, run: bytes, *, starts: bool = False) -> list[float]:
    """When the run has sent anything. With `starts`, a run that it has started counts too."""
    names = (*journal.WRITES, *([journal.CHILD] if starts else []))
    notes = (note for note in tx.find(steps, run=run, kind=StepKind.NOTE) if note.name in names)
    return [*(at for _, at in _effects(tx, run)), *(note.at for note in notes)]
