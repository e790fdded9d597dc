"""A run or an effect that is pruned or erased leaves a tombstone, so that it cannot be repeated.

That holds a digest of its id or intent, its agent or tool, its state and its times, and nothing
about anyone. The same `run_id` then returns a run with `removed=True`, and the same intent raises
[`ResultUnavailable`][outlive.ResultUnavailable].

Another run that has had the result stops as diverged if its replay needs it again. Retrying that
one with `allow_divergence` gives it None as the run's output, or the effect's error.
"""

from collections.abc import Callable, Container
from typing import Any

from sqlalchemy import Column, Select, Table, tuple_

from outlive.base.flow import Flow
from outlive.citations import log as citations
from outlive.db import Row, Store, Tx
from outlive.decisions.tables import decisions
from outlive.effects import inner, states
from outlive.effects.model import EffectState
from outlive.effects.tables import calls, effects, trail
from outlive.history import threads as history
from outlive.history.checkpoints import removing as checkpoints
from outlive.history.tables import threads
from outlive.runs import turns
from outlive.runs.tables import runs, turn_key
from outlive.runs.tables import turns as turn_rows

BATCH = 100
"""Records to a transaction, so that live writers never wait long."""
_PAGE = 10_000
"""Records to a search, which may have to sort all that are left."""


def in_batches(
    store: Store,
    query: Select[*tuple[Any, ...]],
    remove: Callable[[Tx, Row], bool],
    *,
    by: Column[Any] | None = None,
) -> Flow[int]:
    """Call `remove` on every row of `query`, whose first column is a unique key. Counts True.

    They are taken in the order of the key, or first `by` a column that an index has in order.
    """
    order = [*([] if by is None else [by]), query.selected_columns[0]]
    rest = query = query.add_columns(*order[:-1]).order_by(*order).limit(_PAGE)
    removed = 0
    while True:
        page = yield from store.read(lambda tx, rest=rest: tx.all(rest), single=True)  # type: ignore[misc]
        for start in range(0, len(page), BATCH):
            rows = page[start : start + BATCH]
            removed += yield from store.write(
                lambda tx, rows=rows: sum(remove(tx, row) for row in rows),  # type: ignore[misc]
                fenced=False,
            )
        if len(page) < _PAGE:
            return removed
        rest = query.where(tuple_(*order) > tuple(getattr(page[-1], c.name) for c in order))


def bury_run(tx: Tx, run: Row) -> None:
    """Remove the content of a run that has ended. The caller holds `turns.lock`."""
    from outlive.db.declared import metadata

    for table in metadata.tables.values():
        if column := table.info.get("run"):
            tx.delete(table, **{column: run.key})
    blank = {"id": "", "thread": "", "turn": b"", "user_id": None, "user_key": None}
    tx.change(runs, run, request=None, origin=None, folded=None, new_path=None, tried=None, **blank)


def drop_turn_if_unused(tx: Tx, key: bytes) -> None:
    if tx.get(turn_rows, key=key, lock=True) is not None and not turns.has_runs(tx, key):
        tx.delete(turn_rows, key=key)


def delete_thread(tx: Tx, key: bytes, *, keep: Container[Table] = ()) -> bool:
    """Delete a thread so that a checkpoint that is still on its way cannot bring it back."""
    tx.get(threads, key=key, lock=True)
    checkpoints.bury(tx, key)
    return history.delete(tx, key, keep=keep)


def drop_citations_if_unused(tx: Tx, tenant: str, thread: str) -> None:
    """Once its user has no history with that name: in ADK, several apps may."""
    key = turn_key(tenant, thread)
    if tx.get(turn_rows, key=key) is None and (entry := citations.newest(tx, key)) is not None:
        owners = {row.user_key for row in tx.find(threads, tenant=tenant, name=thread)}
        if not (owners if entry.user_key is None else owners & {entry.user_key, None}):
            citations.retire(tx, key)


def erase_effect(tx: Tx, key: bytes, why: str) -> bool:
    effect = tx.get(effects, key=key, lock=True)
    if effect is None:
        return False
    if effect.state in (EffectState.RETRYABLE, EffectState.WAITING):
        effect = states.move(tx, effect, EffectState.FAILED, why)
    bury_effect(tx, effect)
    return True


def bury_effect(tx: Tx, effect: Row) -> None:
    """An unknown effect stays unknown, and one that was done, even in part, refuses its intent."""
    gone = ("call", "result", "error", "run", "run_id", "thread", "turn", "user_id", "user_key")
    declared = ("event", "reconciler", "undoer", "expected")
    blank = dict.fromkeys((*gone, "folded", "folded_user", *declared))
    tx.change(effects, effect, **blank)
    if not inner.is_partly_done(tx, effect):
        inner.forget(tx, effect)
    tx.delete(trail, effect=effect.key)
    tx.delete(decisions, about=effect.key)
    tx.execute(calls.delete().where(calls.c.effect == effect.key, calls.c.run.is_(None)))
