"""Taking ownership of a run. Each claim raises its attempt number, which fences earlier owners."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sqlalchemy import bindparam, select

from outlive.base import telemetry
from outlive.db import Query, Row, Store, Tx, leases
from outlive.db.tx import row_of
from outlive.effects import states as effects
from outlive.effects.tables import ONLY_WAITS, calls
from outlive.effects.tables import effects as effect_rows
from outlive.errors import UsageError
from outlive.runs import family, gates, journal, turns
from outlive.runs.able_workers import AbleWorkers
from outlive.runs.acceptance import OnWaiting, make_way
from outlive.runs.model import RunReason, RunStatus, StepKind
from outlive.runs.new_rows import NO_PLACE, Request, add_to_thread
from outlive.runs.status import move
from outlive.runs.tables import contents, runs
from outlive.runs.terms import Terms
from outlive.runs.views import pack_outcome
from outlive.settings import tables as settings
from outlive.waits.tables import waits

DEATHS_BEFORE_ALONE = 2
DEATHS_ALONE_BEFORE_FAILING = 3

_LINKS = Query(
    select(*calls.c["place", "request", "trace"], *effect_rows.c["name", "state", "first_at"])
    .join(effect_rows, effect_rows.c.key == calls.c.effect)
    .where(calls.c.run == bindparam("run"), calls.c.place != ONLY_WAITS)
)
_COMPLETED_AT = Query(
    select(runs.c.key).where(
        runs.c.turn == bindparam("turn"),
        runs.c.position == bindparam("position"),
        runs.c.status == RunStatus.COMPLETED,
    )
)
# A parent that executes a child makes no progress of its own meanwhile.
_GUEST_GOT_ON = Query(
    select(runs.c.key)
    .where(runs.c.parent == bindparam("run"), runs.c.owner == bindparam("owner"))
    .where(runs.c.deaths == 0, runs.c.attempt > 1)
    .limit(1)
)


@dataclass(frozen=True)
class Claim:
    run: Row
    content: Row
    settings: Row
    journal: Sequence[Row] = ()
    links: Sequence[Row] = ()
    """The run's calls of effects, each with the state of its effect."""
    waits: dict[str, Row] = field(default_factory=dict)
    completed_before: Sequence[Row] = ()
    """Once it is committed: the run before it on its thread, if that was seen to be completed."""


def needs_isolation(run: Row) -> bool:
    """Whether a due run may be what kills its processes, and so should have one to itself."""
    return bool(run.deaths + (run.status == RunStatus.RUNNING) >= DEATHS_BEFORE_ALONE)


def claim(
    tx: Tx,
    store: Store,
    run: Row,
    terms: Terms,
    *,
    by_parent: bool = False,
    must_lend: bool = False,
    request: Request | None = None,
) -> Claim | None:
    """Own a due run whose row is locked. None if it has to wait for others, or fails instead.

    The `request` is one from which this transaction has made it.
    """
    alone = needs_isolation(run) and not leases.heartbeat(store.database).holds_any(runs)
    recovered, waited = run.status == RunStatus.RUNNING, tx.now - (run.due_at or tx.now)
    if recovered:
        run = _recover(tx, store, run)
    elif run.status == RunStatus.WAITING:
        run = move(tx, run, RunStatus.QUEUED, due_at=tx.now)
    elif run.position == NO_PLACE:
        run = _join_thread(tx, store, run)
    if run.due_at is None and run.held is None:
        return None
    try:
        buckets = gates.buckets_of(tx, store, run, terms.rules)
    except UsageError as error:
        owner = store.database.backend.owner
        run = move(tx, run, RunStatus.RUNNING, due_at=tx.now, owner=owner)
        _fail(tx, store, run, RunReason.ERROR, str(error))
        return None
    # With no worker, only its parent can execute it, and parking that would get nowhere.
    # And inside an effect a parent cannot park.
    is_guest = (
        buckets and by_parent and (must_lend or not AbleWorkers(tx, store.database).serving(run))
    )
    lenders = [row.key for row in family.ancestors(tx, run)] if is_guest else []
    if not gates.admit(tx, store, run, buckets, partial(_recover, tx, store), lenders):
        return None
    tx.once_committed.append(partial(telemetry.run_claimed, run.agent, run.id, waited, recovered))
    made = request and partial(row_of, contents, request.content)
    content = made or tx.get_soon(contents, run=run.key)
    key, version = settings.settings_key(run.tenant, run.agent), run.settings_version
    pinned = settings.latest_soon(tx, key)() if version is None else settings.find(tx, key, version)
    run = move(
        tx,
        run,
        RunStatus.RUNNING,
        due_at=tx.now + store.database.lease,
        owner=store.database.backend.owner,
        attempt=run.attempt + 1,
        alone=alone,
        has_slots=any(bucket.rule.every is None for bucket in buckets) or None,
        settings_version=pinned.version if pinned else 0,
        **terms.columns(tx, run),
    )
    if run.attempt == 1:
        before: list[Row] = []
        if run.position > 1:
            at = {"turn": run.turn, "position": run.position - 1}
            tx.overhear(before.append, _COMPLETED_AT, **at)
        return Claim(run, content(), pinned, completed_before=before)
    entries, links = journal.for_replay(tx, run.key), tx.all(_LINKS, run=run.key)
    has_waits = any(entry.kind == StepKind.WAIT for entry in entries)
    asked = {row.id: row for row in tx.find(waits, run=run.key)} if has_waits else {}
    return Claim(run, content(), pinned, entries, links, asked)


def _recover(tx: Tx, store: Store, run: Row) -> Row:
    """Queue a run whose owner is gone, or fail it if that has happened too often."""
    effects.owner_died(tx, store, run)
    deaths = {"deaths": run.deaths + 1, "deaths_alone": run.deaths_alone + bool(run.alone)}
    if run.deaths and tx.first(_GUEST_GOT_ON, run=run.key, owner=run.owner):
        deaths = {"deaths": 1, "deaths_alone": 0}
    if deaths["deaths_alone"] < DEATHS_ALONE_BEFORE_FAILING:
        return move(tx, run, RunStatus.QUEUED, RunReason.CRASHED, due_at=tx.now, **deaths)
    error = (
        f"Its process died {deaths['deaths']} times without progress, "
        f"{deaths['deaths_alone']} of them while it ran alone. Mend the cause, then retry."
    )
    return _fail(tx, store, run, RunReason.CRASH_LOOP, error, **deaths)


def _fail(tx: Tx, store: Store, run: Row, reason: RunReason, error: str, **columns: Any) -> Row:
    turn, run = turns.lock(tx, run)
    outcome = pack_outcome(store, error=error)
    return turns.end(tx, turn, run, RunStatus.FAILED, reason, outcome, **columns)


def _join_thread(tx: Tx, store: Store, run: Row) -> Row:
    turn = make_way(tx, store, turns.lock(tx, run)[0], OnWaiting.QUEUE)
    turn = add_to_thread(tx, turn, run.key)
    behind = {} if turn.holder == run.key else {"due_at": None, "ready": None}
    return tx.change(runs, run, position=turn.last_position, **behind)
