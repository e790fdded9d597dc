"""Waiting for an effect that the run has not sent, and whose result it does not take."""

from outlive.base import flow
from outlive.base.flow import Flow
from outlive.base.names import digest
from outlive.db import Tx
from outlive.effects.model import Undoing
from outlive.effects.tables import ONLY_WAITS, calls, effects
from outlive.kernel.attempt import Attempt
from outlive.runs import undo_requests
from outlive.runs.model import RunReason

_LOOK_AGAIN = 120
"""An undo that ends without coming to the effect wakes nobody."""


def block_on(tx: Tx, attempt: Attempt, effect: bytes) -> None:
    """Have the run woken when the effect, whose row is locked, is settled or undone."""
    link = digest("call", attempt.key.hex(), effect.hex())
    tx.insert(
        calls, "update", key=link, effect=effect, run=attempt.key, place=ONLY_WAITS, blocked=True
    )


def outwait_undo(attempt: Attempt, effect: bytes) -> Flow[None]:
    """Return once no other run is to take the effect back. If that takes long, park instead."""

    def look(tx: Tx) -> float | None:
        row = tx.get(effects, key=effect, lock=True)
        undo = undo_requests.open_undo_of(tx, row)
        if undo is None:  # its undo may be unknown still, which another undo goes on to settle
            is_held = row.undoing == Undoing.BEGUN and attempt.row.agent != undo_requests.AGENT
        else:
            is_held = row.undoing != Undoing.DONE and undo.key != attempt.key
        if is_held:
            block_on(tx, attempt, effect)
        return tx.now if is_held else None

    for pause in (0.05, 0.1, 0.2, 0):
        if (now := (yield from attempt.store.write(look))) is None:
            return
        yield from flow.sleep(pause)
    attempt.pause(RunReason.TIMER, now and now + _LOOK_AGAIN)
