"""`ledger.prune`: removing what has been at rest for long, beside live traffic."""

from sqlalchemy import func, select

from outlive.a2a.tables import tasks
from outlive.base.flow import Flow
from outlive.db import Row, Store, Tx
from outlive.db.large import upkeep
from outlive.effects.model import EffectState, Undoing
from outlive.effects.tables import calls, effects
from outlive.history.tables import threads
from outlive.retention import tombstones
from outlive.retention.model import Removed
from outlive.runs import family, journal, turns
from outlive.runs.model import ENDED, RunStatus, StepKind
from outlive.runs.tables import runs, steps, turn_key
from outlive.runs.tables import turns as turn_rows
from outlive.waits import signals
from outlive.waits.tables import signals as signal_rows

_SETTLED = (EffectState.COMPLETED, EffectState.FAILED)
_MAY_GO_ON = [status for status in RunStatus if status not in ENDED] + [RunStatus.FAILED]


def prune(store: Store, age: float) -> Flow[Removed]:
    from outlive.memory import erasing as memory

    tenant = store.tenant
    cutoff = (yield from store.read(lambda tx: tx.now, single=True)) - age
    # A child that a run starts from here on ends after the cutoff.
    needed = yield from store.read(_needed_children, single=True)
    # Each record is looked at again under its lock, since it may have come back to life.

    def prune_run(tx: Tx, found: Row) -> bool:
        if found.key.hex() in needed:
            return False
        _, run = turns.lock(tx, found)
        if run.status not in ENDED or run.updated_at >= cutoff or _has_unsettled_effect(tx, run):
            return False
        if _may_be_undone(tx, run, cutoff):
            return False
        tombstones.bury_run(tx, run)
        if not _has_history(tx, run):
            tombstones.drop_turn_if_unused(tx, run.turn)
            tombstones.drop_citations_if_unused(tx, tenant, run.thread)
        return True

    def prune_effect(tx: Tx, found: Row) -> bool:
        effect = tx.get(effects, key=found.key, lock=True)
        if effect.state not in _SETTLED or effect.updated_at >= cutoff or effect.flagged:
            return False
        if effect.undoing == Undoing.BEGUN:
            return False
        if any(call.run for call in tx.find(calls, effect=effect.key)):
            return False  # a run that was kept may replay it
        tombstones.bury_effect(tx, effect)
        return True

    def prune_thread(tx: Tx, found: Row) -> bool:
        turn = turn_key(tenant, found.name)
        if tx.get(turn_rows, key=turn, lock=True) is not None and turns.has_runs(tx, turn):
            return False
        thread = tx.get(threads, key=found.key, lock=True)
        if thread is None or thread.updated_at >= cutoff:
            return False
        tombstones.drop_turn_if_unused(tx, turn)
        tombstones.delete_thread(tx, thread.key)
        tombstones.drop_citations_if_unused(tx, tenant, thread.name)
        return True

    old_runs = select(runs.c.key, runs.c.turn).where(
        runs.c.tenant == tenant, runs.c.updated_at < cutoff, runs.c.request.is_not(None)
    )
    old_effects = select(effects.c.key).where(
        effects.c.tenant == tenant, effects.c.updated_at < cutoff, effects.c.call.is_not(None)
    )
    old_threads = select(threads.c.key, threads.c.name).where(
        threads.c.tenant == tenant, threads.c.updated_at < cutoff
    )
    old_tasks = select(tasks.c.key).where(tasks.c.tenant == tenant, tasks.c.ended_at < cutoff)

    def prune_task(tx: Tx, found: Row) -> bool:
        still_old = tasks.delete().where(tasks.c.key == found.key, tasks.c.ended_at < cutoff)
        return tx.execute(still_old) > 0

    counts = {
        "runs": (yield from tombstones.in_batches(store, old_runs, prune_run)),
        "effects": (yield from tombstones.in_batches(store, old_effects, prune_effect)),
        "threads": (yield from tombstones.in_batches(store, old_threads, prune_thread)),
        "signals": (yield from _prune_signals(store, tenant, cutoff)),
    }
    expired = 0
    while purged := (yield from store.write(lambda tx: memory.purge_expired(tx, tombstones.BATCH))):
        expired += purged
    ended_tasks = yield from tombstones.in_batches(store, old_tasks, prune_task)
    other = {"a2a_tasks": ended_tasks, "objects": (yield from upkeep.collect(store, age))}
    return Removed(**counts, memories=expired, other={name: n for name, n in other.items() if n})


def _needed_children(tx: Tx) -> set[str]:
    """The runs whose outcome a replay of another run, of any tenant, may ask for."""
    parents = select(runs.c.key).where(runs.c.status.in_(_MAY_GO_ON))
    notes = select(steps.c.detail).where(
        steps.c.run.in_(parents), steps.c.kind == StepKind.NOTE, steps.c.name == journal.CHILD
    )
    return {child for (child,) in tx.tuples(notes)}


def _has_unsettled_effect(tx: Tx, run: Row) -> bool:
    """Whoever settles it will want to see what the run was doing."""
    return any(effect.state not in _SETTLED for effect in tx.find(effects, run=run.key))


def _may_be_undone(tx: Tx, run: Row, cutoff: float) -> bool:
    """Its undo is not through, or that of an ancestor which stays would have to reach it."""
    others = [tx.get(runs, key=run.undo)] if run.undo else []
    if run.parent and any(effect.undoer for effect in tx.find(effects, run=run.key)):
        others += family.ancestors(tx, run)
    kept = (row for row in others if row.request is not None)
    return any(row.status not in ENDED or row.updated_at >= cutoff for row in kept)


def _has_history(tx: Tx, run: Row) -> bool:
    """While a transcript may exist, the thread stays its first user's."""
    turn = tx.get(turn_rows, key=run.turn)
    return turn is not None and turn.framework != "job"


def _prune_signals(store: Store, tenant: str, cutoff: float) -> Flow[int]:
    def needed_after(tx: Tx) -> int:
        floors = (
            select(func.min(runs.c.signal_floor)).where(
                runs.c.tenant == tenant, runs.c.status.in_(_MAY_GO_ON), runs.c.request.is_not(None)
            ),
            select(func.min(effects.c.signal_floor)).where(
                effects.c.tenant == tenant,
                effects.c.state.in_([EffectState.STARTED, EffectState.WAITING]),
            ),
        )
        # The newest always stays, because the next takes its number from it.
        found = [tx.scalar(floor) for floor in floors] + [signals.latest(tx, tenant) - 1]
        return int(min(floor for floor in found if floor is not None))

    spent = select(signal_rows.c.number).where(
        signal_rows.c.tenant == tenant,
        signal_rows.c.number <= (yield from store.read(needed_after)),
        signal_rows.c.created_at < cutoff,
    )
    return (
        yield from tombstones.in_batches(
            store,
            spent,
            lambda tx, row: tx.delete(signal_rows, tenant=tenant, number=row.number) > 0,
        )
    )
