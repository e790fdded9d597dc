"""Gives the demo a week of history. Only here are rows changed behind the ledger's back."""

import functools
import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Double, Table, case, select

from outlive import EffectState, Ledger, Run
from outlive.adapter import ThreadRef, digest, flow, run_key, store_of
from outlive.console.demo.agent import ScriptedAgent
from outlive.db import Tx, metadata
from outlive.decisions.tables import decisions
from outlive.effects import states
from outlive.effects.tables import effects
from outlive.history.tables import items, threads
from outlive.runs.tables import contents, runs, steps, turn_key, turns
from outlive.usage.tables import budgets, usage

_DAY = 86_400


@functools.cache
def _times(table: Table) -> list[str]:
    spans = ("every", "slides_by")
    return [c.name for c in table.c if isinstance(c.type, Double) and c.name not in spans]


def stretch(ledger: Ledger) -> None:
    """Spread what has happened over three days, by a pause before each run and each decision.

    All keeps its order, and what lies ahead stays where it is.
    """

    def write(tx: Tx) -> None:
        starts = select(runs.c.created_at).where(runs.c.parent.is_(None))
        pauses = sorted(at for (at,) in tx.tuples(starts.union(select(decisions.c.at))))
        ends = [*pauses[1:], tx.now]
        ages = [300 + 3 * _DAY * (1 - n / len(ends)) ** 4 for n in range(len(ends))]
        for table in metadata.tables.values():
            if any(tx.tuples(select(table).limit(1))):
                for time in (table.c[name] for name in _times(table)):
                    age = case(*zip((time < end for end in ends), ages, strict=True), else_=0)
                    tx.execute(table.update().values({time: time - age}))

    flow.run(store_of(ledger).write(write))


def repeat(ledger: Ledger, models: Sequence[Run], count: int) -> None:
    """Strew the week with copies of these ended runs, each alone on its thread and without effects.

    Running them all would take many seconds.
    """

    def write(tx: Tx) -> None:
        dice, copies = random.Random(0), defaultdict(list)
        rows = {run.id: _rows_of(tx, run) for run in models}
        for number, run in enumerate(dice.choices(models, k=count), 5000):
            id, age = f"{run.agent}-{number}", dice.uniform(600, dice.choice([1, 7, 7]) * _DAY)
            shift = tx.now - age - rows[run.id][0][1]["created_at"]
            renamed = dict(zip(_names(run.tenant, run.id), _names(run.tenant, id), strict=True))
            for table, row in rows[run.id]:
                copy = {name: renamed.get(value, value) for name, value in row.items()}
                copy |= {name: row[name] + shift for name in _times(table) if row[name]}
                if table is usage:
                    copy["key"] = digest(id, row["key"].hex())
                copies[table].append(copy)
        for table, new in copies.items():
            tx.insert_many(table, new)

    flow.run(store_of(ledger).write(write))


def _names(tenant: str, id: str) -> tuple[str, bytes, bytes, bytes]:
    thread = ThreadRef(tenant, ScriptedAgent.framework, id)
    return id, run_key(tenant, id), turn_key(tenant, id), thread.key


def _rows_of(tx: Tx, run: Run) -> list[tuple[Table, dict[str, Any]]]:
    _, key, turn, thread = _names(run.tenant, run.id)
    wanted = {
        runs: {"key": key},
        **{table: {"run": key} for table in (contents, steps, usage, budgets)},
        turns: {"key": turn},
        threads: {"key": thread},
        items: {"thread": thread},
    }
    found = {table: tx.all(select(table).filter_by(**by)) for table, by in wanted.items()}
    return [(table, row._asdict()) for table, rows in found.items() for row in rows]


def disown(ledger: Ledger, name: str) -> bool:
    """As if this effect's sender had stalled. False if it is not in flight."""

    def write(tx: Tx) -> bool:
        if row := tx.get(effects, name=name, state=EffectState.STARTED, lock=True):
            states.doubt(tx, row, "its owner is gone")
        return row is not None

    return flow.run(store_of(ledger).write(write))
