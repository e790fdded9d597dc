"""What an undo would do, and the way from an effect to the effect that takes it back."""

from collections.abc import Callable, Iterable

from sqlalchemy import exists, select

from outlive.base import flow
from outlive.base.names import digest
from outlive.db import Row, Tx
from outlive.db.records import Record
from outlive.effects import states
from outlive.effects.api import find_effect
from outlive.effects.model import Effect, EffectState, Undoing
from outlive.effects.tables import effects, trail
from outlive.errors import UsageError
from outlive.kernel import undo, undo_run
from outlive.ledger import Ledger
from outlive.operating.survey import workers_alive
from outlive.runs import family, views
from outlive.runs.model import ENDED
from outlive.runs.tables import serves_tenant
from outlive.runs.undo_requests import AGENT

UNDONE, BEING_UNDONE, NOT_UNDONE = "undone", "being undone", "not undone"
"""What the trail of an effect says as its undo goes on."""

_BATCH = 500


class Preview(Record):
    """What an undo would do now. An effect that is waiting to be sent is given up, and left out."""

    taken_back: tuple[Effect, ...]
    """In the order of undoing."""
    in_doubt: tuple[Effect, ...]
    """Unknown or in flight. The undo would wait for each, and take it back if it has happened."""
    standing: tuple[Effect, ...]
    """They have no `undo`."""
    already_undone: tuple[Effect, ...]
    cancels: tuple[str, ...]
    """The ids of the open runs that it would cancel."""
    served: bool
    """A live worker can do it, or this process."""
    refusal: str | None
    """Why it cannot be undone at all."""
    token: str
    """It stays the same as long as `taken_back` and `in_doubt` together do."""


def preview(ledger: Ledger, *, run_id: str | None = None, effect_id: str | None = None) -> Preview:
    return flow.run(ledger._store.read(previewer(ledger, run_id, effect_id)))


def previewer(ledger: Ledger, run_id: str | None, effect_id: str | None) -> Callable[[Tx], Preview]:
    if (run_id is None) == (effect_id is None):
        raise UsageError("Name a run or an effect to undo: one of them.")
    store, tenant, declared = ledger._store, ledger.tenant, ledger._declared
    workers = (row for row in workers_alive(store) if serves_tenant(row, tenant))
    # Among these are the names of the effects whose undo a worker has, perhaps since a deploy.
    served = {row.version for row in workers if row.agent == AGENT}

    def fate(row: Row) -> str | None:
        if row.undoing == Undoing.DONE:
            return "already_undone"
        if row.state in (EffectState.RETRYABLE, EffectState.WAITING):
            return None
        if not has_undo(row):
            return "standing"
        return "taken_back" if row.state == EffectState.COMPLETED else "in_doubt"

    def has_undo(row: Row) -> bool:
        return undo.may_be_undone(declared, row) or (row.call is not None and row.name in served)

    def refusal_of(row: Row) -> str | None:
        reasons = {
            "was removed": row.call is None,
            "did not happen": row.state == EffectState.FAILED,
            "has been taken back already": row.undoing == Undoing.DONE,
            "has no undo=": not has_undo(row),
        }
        why = next((why for why, holds in reasons.items() if holds), None)
        return why and f"Effect {row.key.hex()} of {row.name} {why}, so it cannot be undone."

    def read(tx: Tx) -> Preview:
        if run_id is None:
            effect = find_effect(tx, tenant, str(effect_id))
            tree, rows, version = [], undo_run.happened([effect]), undo.version_for(tx, effect)
            refusal = undo.refusal_of_effect(effect) or refusal_of(effect)
        else:
            run = views.find(tx, tenant, run_id)
            refusal, version = undo.refusal_of_run(run), run.agent
            rows = undo_run.sent_by(tx, tree := [] if refusal else family.attached(tx, run.key))
        lists: dict[str, list[Effect]] = {
            name: [states.view(store, row) for row in rows if fate(row) == name]
            for name in ("taken_back", "in_doubt", "standing", "already_undone")
        }
        at_stake = sorted(one.id for one in lists["taken_back"] + lists["in_doubt"])
        return Preview.model_validate(
            {
                **lists,
                "cancels": [row.id for row in tree if row.status not in ENDED],
                "served": version in served or undo.can_do_here(declared, version, rows, False),
                "refusal": refusal,
                "token": digest("undo", *at_stake).hex(),
            }
        )

    return read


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
            for row in tx.all(undos.order_by(effects.c.updated_at)):
                found[row.undoes.hex()] = UndoLink(id=row.key.hex(), state=row.state)
        return found

    return flow.run(ledger._store.read(read)) if keys else {}
