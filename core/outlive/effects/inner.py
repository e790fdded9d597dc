"""What an effect's body has sent of its own: other effects, runs, signals and schedules.

That an effect has failed, or was not applied, says nothing of those. So each is noted before it is
sent, and whoever runs the body again comes to the same one (`kernel/effects/inner_sends.py`).
"""

from enum import Enum, StrEnum, auto
from typing import TypeAlias

from outlive.db import Row, Tx
from outlive.effects.model import EffectState, Undoing
from outlive.effects.tables import effects, inner_sends
from outlive.runs import family
from outlive.runs.model import RunStatus
from outlive.runs.tables import runs


class Kind(StrEnum):
    """Says what a note's `target` is."""

    EFFECT = auto()
    """Its `intent_key`."""
    RUN = auto()
    WRITE = auto()
    """The token of one of `kernel/once_writes.py`."""


class Fate(Enum):
    STANDS = auto()
    FAILED = auto()
    """Its row is used again, since its own body may have sent something."""
    GONE = auto()
    """It was never sent, or has been taken back."""
    BROKEN_OFF = auto()
    """A run that was cancelled or undone, but not in full. It can neither go on nor start over."""

    @property
    def has_happened(self) -> bool:
        return self in (Fate.STANDS, Fate.BROKEN_OFF)


Noted: TypeAlias = tuple[Row, Fate]


def sent_by(tx: Tx, effect: Row) -> list[Noted]:
    notes = sorted(tx.find(inner_sends, effect=effect.key), key=lambda note: note.at)
    return [(note, _fate_of(tx, note)) for note in notes]


def _fate_of(tx: Tx, note: Row) -> Fate:
    if note.kind == Kind.EFFECT:
        row = tx.get(effects, intent_key=note.target)
        if row is None or row.undoing == Undoing.DONE:
            return Fate.GONE
        return Fate.FAILED if row.state == EffectState.FAILED else Fate.STANDS
    run = tx.get(runs, key=note.target) if note.kind == Kind.RUN else None
    if run is None or not (run.undo or run.status == RunStatus.CANCELLED):
        return Fate.STANDS  # also if it is in another ledger
    sent = (row for one in family.attached(tx, run.key) for row in tx.find(effects, run=one.key))
    undone = [row.undoing == Undoing.DONE for row in sent if row.state != EffectState.FAILED]
    if run.attempt == 0 or (undone and all(undone)):
        return Fate.GONE
    is_whole = run.status == RunStatus.COMPLETED and not any(undone)
    return Fate.STANDS if is_whole else Fate.BROKEN_OFF


def is_partly_done(tx: Tx, effect: Row) -> bool:
    if effect.state == EffectState.COMPLETED:
        return False
    return any(fate.has_happened for _, fate in sent_by(tx, effect))


def forget(tx: Tx, effect: Row) -> None:
    tx.delete(inner_sends, effect=effect.key)
