"""What an effect's body has sent of its own: other effects, runs, signals and schedules.

That an effect has failed, or was not applied, says nothing of those. So each is noted before it is
sent, and whoever runs the body again comes to the same one (`kernel/effects/inner_sends.py`).
"""

from collections.abc import Container
from enum import StrEnum, auto
from typing import NamedTuple

from outlive.db import Row, Tx
from outlive.effects.model import EffectState, Undoing
from outlive.effects.tables import effects, inner_sends
from outlive.runs import family, journal
from outlive.runs.model import RunReason, RunStatus, StepKind
from outlive.runs.tables import runs, steps


class Kind(StrEnum):
    """Says what a note's `target` is."""

    EFFECT = auto()
    """Its `intent_key`. Once the call has come to a row, the note's `met` is that row's key."""
    RUN = auto()
    WRITE = auto()
    """The token of one of `kernel/once_writes.py`."""


class Noted(NamedTuple):
    """A note, and what has become of its send."""

    note: Row
    happened_at: float | None = None
    """If it has in whole or in part, or may have."""
    is_undone: bool = False
    is_broken_off: bool = False
    """A run that was cancelled or undone, but not in full. It can neither go on nor start over."""
    failed_at: float | None = None
    has_no_error: bool = False
    """An effect that did not go through, but has left no error to raise again."""

    @property
    def has_happened(self) -> bool:
        return self.happened_at is not None


def sent_by(tx: Tx, effect: Row, around: tuple[bytes, ...] = ()) -> list[Noted]:
    """The oldest first. `around` has the effects that led here, since two may call each other."""
    notes = sorted(tx.find(inner_sends, effect=effect.key), key=lambda note: note.at)
    around += (effect.key,)
    return [
        _of_an_effect(tx, note, around) if note.kind == Kind.EFFECT else _of_a_run(tx, note)
        for note in notes
    ]


def _of_an_effect(tx: Tx, note: Row, around: tuple[bytes, ...]) -> Noted:
    row = tx.get(effects, **({"key": note.met} if note.met else {"intent_key": note.target}))
    if row is None:
        return Noted(note, failed_at=note.at, has_no_error=True)
    if row.key in around or row.undoing == Undoing.DONE:
        return Noted(note, is_undone=row.undoing == Undoing.DONE)
    if row.state == EffectState.RETRYABLE:  # it may have been unknown to the body
        return Noted(note, row.began_at, failed_at=row.began_at, has_no_error=True)
    if row.state != EffectState.FAILED:
        return Noted(note, row.began_at)
    has_happened = any(one.has_happened for one in sent_by(tx, row, around))
    return Noted(note, row.began_at if has_happened else None, failed_at=row.updated_at)


def _of_a_run(tx: Tx, note: Row) -> Noted:
    """Also of a write, or of a run in another ledger, which always stand."""
    run = tx.get(runs, key=note.target) if note.kind == Kind.RUN else None
    if run is None:
        return Noted(note, note.at)
    failed_at = run.updated_at if run.status == RunStatus.FAILED else None
    began_at = journal.last_moved(tx, run.key, [RunReason.RETRY]) or run.created_at
    if not (run.undo or run.status == RunStatus.CANCELLED):
        return Noted(note, began_at, failed_at=failed_at)
    tree = {one.key for one in family.attached(tx, run.key)}
    sent = (row for key in tree for row in tx.find(effects, run=key))
    undone = [row.undoing == Undoing.DONE for row in sent if row.state != EffectState.FAILED]
    if run.attempt == 0 or (undone and all(undone) and not _reaches_beyond(tx, tree)):
        return Noted(note, is_undone=True, failed_at=failed_at)
    is_whole = run.status == RunStatus.COMPLETED and not any(undone)
    return Noted(note, began_at, is_broken_off=not is_whole, failed_at=failed_at)


def _reaches_beyond(tx: Tx, tree: set[bytes]) -> bool:
    """Whether these runs have set work going that no undo of theirs takes back."""
    notes = (note for key in tree for note in tx.find(steps, run=key, kind=StepKind.NOTE))
    return any(
        bytes.fromhex(note.detail) not in tree
        if note.name == journal.CHILD
        else note.name in journal.WRITES
        for note in notes
    )


def is_partly_done(tx: Tx, effect: Row) -> bool:
    return effect.state != EffectState.COMPLETED and any(
        x.has_happened for x in sent_by(tx, effect)
    )


def forget(tx: Tx, effect: Row, targets: Container[bytes] | None = None) -> None:
    """Without `targets`, all that its body has sent."""
    if targets is None:
        tx.delete(inner_sends, effect=effect.key)
    for note in tx.find(inner_sends, effect=effect.key) if targets else ():
        if targets and note.target in targets:
            tx.delete(inner_sends, effect=effect.key, key=note.key)
