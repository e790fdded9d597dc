"""Taking ownership of a run. Each claim raises its attempt number, which fences earlier owners."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from sqlalchemy import bindparam, select

from outlive.base import telemetry
from outlive.db import Query, Row, Store, Tx, leases
from outlive.effects import states as effects
from outlive.effects.tables import calls
from outlive.effects.tables import effects as effect_rows
from outlive.runs import journal, turns
from outlive.runs.model import RunReason, RunStatus, StepKind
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
    .where(calls.c.run == bindparam("run"))
)
_WAITS = Query(select(*waits.c["id", "status", "tool"]).where(waits.c.run == bindparam("run")))


@dataclass(frozen=True)
class Claim:
    run: Row
    content: Row
    settings: Row
    journal: Sequence[Row] = ()
    links: Sequence[Row] = ()
    """The run's calls of effects, each with the state of its effect."""
    waits: dict[str, Row] = field(default_factory=dict)


def is_due(tx: Tx, store: Store, run: Row) -> bool:
    if run.status == RunStatus.RUNNING:
        return leases.owner_gone(tx, store.database, run)
    return run.due_at is not None and run.due_at <= tx.now


def needs_isolation(run: Row) -> bool:
    """Whether a due run may be what kills its processes, and so should have one to itself."""
    return bool(run.deaths + (run.status == RunStatus.RUNNING) >= DEATHS_BEFORE_ALONE)


def claim(tx: Tx, store: Store, run: Row, terms: Terms) -> Claim | None:
    """Own a due run whose row is locked. None if it has died so often that it is failed instead."""
    alone = needs_isolation(run) and not leases.heartbeat(store.database).holds_any(runs)
    recovered = run.status == RunStatus.RUNNING
    waited = tx.now - (run.due_at or tx.now)
    tx.once_committed.append(partial(telemetry.run_claimed, run.agent, run.id, waited, recovered))
    if recovered:
        effects.owner_died(tx, store, run)
        deaths = {"deaths": run.deaths + 1, "deaths_alone": run.deaths_alone + bool(run.alone)}
        if deaths["deaths_alone"] >= DEATHS_ALONE_BEFORE_FAILING:
            error = (
                f"Its process died {deaths['deaths']} times without progress, "
                f"{deaths['deaths_alone']} of them while it ran alone. Mend the cause, then retry."
            )
            outcome = pack_outcome(store, error=error)
            turn, run = turns.lock(tx, run)
            turns.end(tx, turn, run, RunStatus.FAILED, RunReason.CRASH_LOOP, outcome, **deaths)
            return None
        run = move(tx, run, RunStatus.QUEUED, RunReason.CRASHED, due_at=tx.now, **deaths)
    elif run.status == RunStatus.WAITING:
        run = move(tx, run, RunStatus.QUEUED, due_at=tx.now)
    content = tx.get_soon(contents, run=run.key)
    pinned = settings.find(tx, settings.settings_key(run.tenant, run.agent), run.settings_version)
    run = move(
        tx,
        run,
        RunStatus.RUNNING,
        due_at=tx.now + store.database.lease,
        owner=store.database.backend.owner,
        attempt=run.attempt + 1,
        alone=alone,
        settings_version=pinned.version if pinned else 0,
        **terms.columns(tx, run),
    )
    if run.attempt == 1:
        return Claim(run, content(), pinned)
    entries, links = journal.for_replay(tx, run.key), tx.all(_LINKS, run=run.key)
    has_waits = any(entry.kind == StepKind.WAIT for entry in entries)
    asked = {row.id: row for row in tx.all(_WAITS, run=run.key)} if has_waits else {}
    return Claim(run, content(), pinned, entries, links, asked)
