"""`ledger.prune`: removing what has been at rest for long, beside live traffic."""

import json
from collections import Counter
from typing import Any

from sqlalchemy import Table, bindparam, func, select

from outlive.a2a.tables import tasks
from outlive.base.flow import Flow
from outlive.db import Query, Row, Store, Tx
from outlive.db.large import upkeep
from outlive.decisions.deciding import Decider, Subject
from outlive.decisions.model import Action
from outlive.decisions.tables import decisions
from outlive.effects.model import EffectState, Undoing
from outlive.effects.tables import IS_KEPT_AND_SETTLED, SETTLED, calls, effects
from outlive.history.tables import threads
from outlive.retention import tombstones
from outlive.retention.model import Removed
from outlive.retention.tombstones import in_batches
from outlive.runs import family, turns
from outlive.runs.model import ENDED, RunStatus, StepKind
from outlive.runs.tables import (
    HAS_MOVED,
    IS_ABOUT_A_CHILD,
    IS_KEPT,
    IS_KEPT_AND_ENDED,
    runs,
    steps,
    turn_key,
)
from outlive.runs.tables import turns as turn_rows
from outlive.schedules.tables import schedules
from outlive.waits import signals
from outlive.waits.tables import signals as signal_rows

_MOST_ASKERS_UP = 8
"""Or a loop of runs that each enqueue the next would be kept for as long as its starter."""
_MAY_GO_ON = [status for status in RunStatus if status not in ENDED] + [RunStatus.FAILED]
_asker = select(runs.c.status).where(runs.c.key == steps.c.run, IS_KEPT).scalar_subquery()
_ASKERS = Query(
    select(_asker, steps.c.run).where(
        IS_ABOUT_A_CHILD, steps.c.kind == StepKind.NOTE, steps.c.detail == bindparam("child")
    )
)


def prune(store: Store, age: float, by: str | None) -> Flow[Removed]:
    from outlive.memory import erasing as memory

    tenant, decider = store.tenant, Decider(store, by)
    cutoff = (yield from store.read(lambda tx: tx.now, single=True)) - age
    if by is not None:
        yield from store.write(
            lambda tx: decider.note(tx, Action.PRUNE, Subject(""), {"older_than": age}),
            fenced=False,
        )
    searched = yield from store.read(lambda tx: _still_searched(tx, tenant, cutoff))
    # Each record is looked at again under its lock, since it may have come back to life.

    def prune_run(tx: Tx, found: Row) -> bool:
        _, run = turns.lock(tx, found)
        if run.status not in ENDED or run.updated_at >= cutoff or _has_unsettled_effect(tx, run):
            return False
        if _may_be_undone(tx, run, cutoff) or _is_needed(tx, run, searched):
            return False
        tombstones.bury_run(tx, run)
        if not _has_history(tx, run):
            tombstones.drop_turn_if_unused(tx, run.turn)
            tombstones.drop_citations_if_unused(tx, tenant, run.thread)
        return True

    def prune_effect(tx: Tx, found: Row) -> bool:
        effect = tx.get(effects, key=found.key, lock=True)
        if effect.state not in SETTLED or effect.updated_at >= cutoff or effect.flagged:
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

    def old(table: Table) -> list[Any]:
        """What has rested since the cutoff was made before it, and indexes know only that."""
        return [table.c.tenant == tenant, table.c.created_at < cutoff, table.c.updated_at < cutoff]

    old_runs = select(runs.c.key, runs.c.turn).where(IS_KEPT_AND_ENDED, *old(runs))
    met = select(calls.c.key).where(calls.c.effect == effects.c.key, calls.c.run.is_not(None))
    old_effects = select(effects.c.key).where(IS_KEPT_AND_SETTLED, *old(effects), ~met.exists())
    old_threads = select(threads.c.key, threads.c.name).where(*old(threads))
    old_tasks = select(tasks.c.key).where(tasks.c.tenant == tenant, tasks.c.ended_at < cutoff)

    def prune_task(tx: Tx, found: Row) -> bool:
        still_old = tasks.delete().where(tasks.c.key == found.key, tasks.c.ended_at < cutoff)
        return tx.execute(still_old) > 0

    counts: Counter[str] = Counter()
    # A failed run holds on to its children, so it goes first.
    for status in (RunStatus.FAILED, RunStatus.CANCELLED, RunStatus.COMPLETED):
        ended = old_runs.where(runs.c.status == status)
        counts["runs"] += yield from in_batches(store, ended, prune_run, by=runs.c.created_at)
    for state in SETTLED:
        settled = old_effects.where(effects.c.state == state)
        counts["effects"] += yield from in_batches(
            store, settled, prune_effect, by=effects.c.created_at
        )
    idle = yield from in_batches(store, old_threads, prune_thread, by=threads.c.updated_at)
    spent = yield from _prune_signals(store, tenant, cutoff)
    expired = yield from memory.sweep(store)
    ended_tasks = yield from in_batches(store, old_tasks, prune_task, by=tasks.c.ended_at)
    other = {
        "a2a_tasks": ended_tasks,
        "decisions": (yield from _prune_decisions(store, tenant, cutoff)),
        "objects": (yield from upkeep.collect(store, age)),
    }
    return Removed(
        runs=counts["runs"],
        effects=counts["effects"],
        threads=idle,
        signals=spent,
        memories=expired,
        other={name: count for name, count in other.items() if count},
    )


def _still_searched(tx: Tx, tenant: str, cutoff: float) -> set[bytes]:
    """The runs from which one that may go on looks for a send that has moved: `moved_sends.py`."""

    def may_go_on(run: Row) -> bool:
        if run.status not in ENDED or (run.status == RunStatus.FAILED and run.updated_at >= cutoff):
            return True
        # A schedule's run has its `new_path` from the run that declared it.
        return any(one.due_at or one.paused for one in tx.find(schedules, declared_by=run.key))

    columns = runs.c["key", "status", "updated_at", "new_path", "tried"]
    rows = list(
        filter(may_go_on, tx.all(select(*columns).where(runs.c.tenant == tenant, HAS_MOVED)))
    )
    tops = {bytes.fromhex(top) for row in rows for top, _ in json.loads(row.tried or "[]")}
    return tops | {row.new_path for row in rows if row.new_path}


def _is_needed(tx: Tx, run: Row, searched: set[bytes]) -> bool:
    """Whether a replay of another run, of any tenant, may ask for its outcome.

    Or for that of a run that led to it: on an allowed new path, it has to find what this one sent.
    """
    asked = {run.key}
    for _ in range(_MOST_ASKERS_UP):
        askers = [row for key in asked for row in tx.tuples(_ASKERS, child=key.hex())]
        if asked & searched or any(status in _MAY_GO_ON for status, _ in askers):
            return True
        asked = {key for _, key in askers}
    return False


def _has_unsettled_effect(tx: Tx, run: Row) -> bool:
    """Whoever settles it will want to see what the run was doing."""
    return any(effect.state not in SETTLED for effect in tx.find(effects, run=run.key))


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


def _prune_decisions(store: Store, tenant: str, cutoff: float) -> Flow[int]:
    """Those about a run go with it."""
    old = select(decisions.c.id).where(
        decisions.c.tenant == tenant, decisions.c.at < cutoff, decisions.c.run.is_(None)
    )
    return in_batches(
        store, old, lambda tx, row: tx.delete(decisions, id=row.id) > 0, by=decisions.c.at
    )


def _prune_signals(store: Store, tenant: str, cutoff: float) -> Flow[int]:
    number = signal_rows.c.number
    numbers = select(number).where(signal_rows.c.tenant == tenant)

    def needed_after(tx: Tx) -> int:
        young = numbers.where(signal_rows.c.created_at >= cutoff).order_by(number).limit(1)
        # The newest always stays, because the next takes its number from it.
        last = (tx.scalar(young) or signals.latest(tx, tenant)) - 1
        if tx.first(numbers.where(number <= last).limit(1)) is None:
            return 0
        lowest, ours = select(func.min(runs.c.signal_floor)), runs.c.tenant == tenant
        floors = (
            lowest.where(ours, runs.c.status.in_(sorted({*RunStatus} - {*ENDED}))),
            lowest.where(ours, runs.c.status == RunStatus.FAILED, IS_KEPT_AND_ENDED),
            select(func.min(effects.c.signal_floor)).where(
                effects.c.tenant == tenant,
                effects.c.state.in_([EffectState.STARTED, EffectState.WAITING]),
            ),
        )
        found = [tx.scalar(floor) for floor in floors] + [last]
        return int(min(floor for floor in found if floor is not None))

    spent = numbers.where(number <= (yield from store.read(needed_after)))
    return (
        yield from in_batches(
            store,
            spent,
            lambda tx, row: tx.delete(signal_rows, tenant=tenant, number=row.number) > 0,
        )
    )
