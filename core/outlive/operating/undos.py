"""From an effect to the effect that takes it back."""

from collections.abc import Iterable

from sqlalchemy import exists, select

from outlive.base import flow
from outlive.db import Tx
from outlive.db.records import Record
from outlive.effects.model import Effect, EffectState
from outlive.effects.tables import effects, trail
from outlive.ledger import Ledger

UNDONE, BEING_UNDONE, NOT_UNDONE = "undone", "being undone", "not undone"
"""What the trail of an effect says as its undo goes on."""

_BATCH = 500


class UndoLink(Record):
    id: str
    """Of the effect that takes the other back."""
    state: EffectState

    @property
    def mark(self) -> str:
        """What that makes of the other."""
        marks = {EffectState.COMPLETED: UNDONE, EffectState.FAILED: NOT_UNDONE}
        return marks.get(self.state, BEING_UNDONE)


def undos_of(ledger: Ledger, originals: Iterable[Effect]) -> dict[str, UndoLink]:
    """By id, for those whose undo has been tried: the latest."""
    tenant = ledger.tenant
    keys = [bytes.fromhex(one.id) for one in originals if one.state is EffectState.COMPLETED]
    was_refused = exists().where(trail.c.effect == effects.c.key, trail.c.why == NOT_UNDONE)
    tried = select(effects.c.key, effects.c.created_at).where(
        effects.c.undoing.is_not(None) | was_refused
    )

    def read(tx: Tx) -> dict[str, UndoLink]:
        found = {}
        for at in range(0, len(keys), _BATCH):
            if not (rows := tx.all(tried.where(effects.c.key.in_(keys[at : at + _BATCH])))):
                continue
            # No index has `undoes`, so this names the columns of one that narrows the search.
            undos = select(effects.c.key, effects.c.undoes, effects.c.state).where(
                effects.c.tenant == tenant,
                effects.c.state.in_(list(EffectState)),
                effects.c.created_at >= min(row.created_at for row in rows),
                effects.c.undoes.in_([row.key for row in rows]),
            )
            for undo in tx.all(undos.order_by(effects.c.updated_at)):
                found[undo.undoes.hex()] = UndoLink(id=undo.key.hex(), state=undo.state)
        return found

    return flow.run(ledger._store.read(read)) if keys else {}
