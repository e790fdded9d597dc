"""What an effect's body has sent of its own: other effects, runs, signals and schedules.

That an effect has failed, or was not applied, says nothing of those. So each is noted before it is
sent, and whoever runs the body again comes to the same one (`kernel/effects/inner_sends.py`).
"""

from enum import StrEnum, auto
from typing import NamedTuple

from outlive.db import Row, Tx
from outlive.effects.model import EffectState, Undoing
from outlive.effects.tables import effects, inner_sends
from outlive.runs import family, journal
from outlive.runs.model import RunStatus, StepKind
from outlive.runs.tables import runs, steps

_WRITES = ("signal", "schedule", "scheduled run")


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
    has_happened: bool = False
    """In whole or in part, or it may have."""
    is_undone: bool = False
    is_broken_off: bool = False
    """A run that was cancelled or undone, but not in full. It can neither go on nor start over."""
    failed_at: float | None = None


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
    if row is None or row.key in around or row.undoing == Undoing.DONE:
        return Noted(note, is_undone=row is not None and row.undoing == Undoing.DONE)
    if row.state != EffectState.FAILED:
        return Noted(note, has_happened=True)
    has_happened = any(one.has_happened for one in sent_by(tx, row, around))
    return Noted(note, has_happened, failed_at=row.updated_at)


def _of_a_run(tx: Tx, note: Row) -> Noted:
    """Also of a write, or of a run in another ledger, which always stand."""
    run = tx.get(runs, key=note.target) if note.kind == Kind.RUN else None
    if run is None or not (run.undo or run.status == RunStatus.CANCELLED):
        failed_at = run.updated_at if run and run.status == RunStatus.FAILED else None
        return Noted(note, has_happened=True, failed_at=failed_at)
    tree = {one.key for one in family.attached(tx, run.key)}
    sent = (row for key in tree for row in tx.find(effects, run=key))
    undone = [row.undoing == Undoing.DONE for row in sent if row.state != EffectState.FAILED]
    if run.attempt == 0 or (undone and all(undone) and not _reaches_beyond(tx, tree)):
        return Noted(note, is_undone=True)
    is_whole = run.status == RunStatus.COMPLETED and not any(undone)
    return Noted(note, has_happened=True, is_broken_off=not is_whole)


def _reaches_beyond(tx: Tx, tree: set[bytes]) -> bool:
    """Whether these runs have set work going that no undo of theirs takes back."""
    notes = (note for key in tree for note in tx.find(steps, run=key, kind=StepKind.NOTE))
    return any(
        bytes.fromhex(note.detail) not in tree
        if note.name == journal.CHILD
        else note.name in _WRITES
        for note in notes
    )


def is_partly_done(tx: Tx, effect: Row) -> bool:
    return effect.state != EffectState.COMPLETED and any(
        x.has_happened for x in sent_by(tx, effect)
    )


def forget(tx: Tx, effect: Row) -> None:
    tx.delete(inner_sends, effect=effect.key)
