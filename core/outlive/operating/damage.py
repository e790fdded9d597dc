"""The check that every stored value can be read."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from sqlalchemy import Column, func, select, tuple_

from outlive.base import flow
from outlive.db import Query, Row, Store, Tx, envelope, payloads
from outlive.db.keys import WrongKey
from outlive.db.large.frames import Frame
from outlive.effects.tables import effects
from outlive.errors import UnreadableValue
from outlive.history.tables import threads
from outlive.ledger import Ledger
from outlive.memory.tables import memories
from outlive.operating.findings import Findings, Level
from outlive.runs.tables import runs

_BATCH_ROWS, _BATCH_BYTES = 256, 4 * 2**20
_MOST_NAMED = 50
_NOT_JSON = {
    "outlive_a2a_tasks.task",
    "outlive_artifacts.content",
    "outlive_checkpoints.contents",
    "outlive_checkpoints.metadata",
    "outlive_checkpoint_pieces.payload",
    "outlive_steps.said",
}


def damage(ledger: Ledger) -> Findings:
    from outlive.db.declared import metadata

    columns = [column for table in metadata.sorted_tables for column in payloads.columns(table)]
    count = 0
    for store, column in itertools.product(flow.run(ledger._store.shards()), columns):
        for key, error in _unreadable(store, column):
            if (count := count + 1) <= _MOST_NAMED:
                yield Level.FAILED, f"{_name(store, column, key)} is damaged, in {column}. {error}"
    if count > _MOST_NAMED:
        yield Level.FAILED, f"{count - _MOST_NAMED:,} more stored values are damaged."
    elif not count:
        yield Level.OK, "Every stored value can be read."


def _unreadable(store: Store, column: Column[bytes]) -> Iterator[tuple[tuple[Any, ...], Exception]]:
    key, is_json = list(column.table.primary_key), str(column) not in _NOT_JSON
    stored = select(*key).where(column.is_not(None)).order_by(*key)
    sizes = rest = stored.add_columns(func.length(column)).limit(_BATCH_ROWS)

    def fetch(query: Any) -> list[tuple[Any, ...]]:
        return flow.run(store.read(lambda tx: tx.framed(Query(query)), single=True))

    def values(rows: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
        span = tuple_(*key) >= rows[0][:-1], tuple_(*key) <= rows[-1][:-1]
        try:
            return fetch(stored.add_columns(column).where(*span).limit(_BATCH_ROWS))
        except WrongKey:  # the check of keys reports that
            return [found for row in rows for found in values([row])] if len(rows) > 1 else []

    while page := fetch(rest):
        totals = itertools.accumulate(row[-1] for row in page)
        batch = page[: max(1, sum(total <= _BATCH_BYTES for total in totals))]
        for row in values(batch):
            if row[-1][:1] == envelope.FRAME:  # its parts have a check of their own
                if Frame.unpack(row[-1]) is None:
                    yield row[:-1], UnreadableValue("The list of its parts cannot be read.")
                continue
            try:
                content = store.unseal(row[-1])
                if is_json and envelope.is_bare(row[-1]):  # it has only its syntax to show
                    json.loads(content.decode("utf-8", "surrogatepass"))
            except (UnreadableValue, ValueError) as error:
                yield row[:-1], error
            except WrongKey:
                pass
        rest = sizes.where(tuple_(*key) > batch[-1][:-1])


def _name(store: Store, column: Column[bytes], key: tuple[Any, ...]) -> str:
    """The record that the value is a part of, as commands and calls name it."""
    table = column.table
    own = [part for part in table.c if part not in payloads.columns(table)]
    query = select(*own).where(tuple_(*table.primary_key) == key)

    def name(tx: Tx) -> str:
        if (row := tx.first(query)) is None:
            return "A row that has since been removed"
        what, owner = _owner(tx, table.name.removeprefix("outlive_"), row)
        tenant = getattr(owner, "tenant", None)
        return what if tenant is None else f"{what} of tenant {tenant!r}"

    return flow.run(store.read(name))


def _owner(tx: Tx, table: str, row: Row) -> tuple[str, Row]:
    has = row._asdict()
    if table == "effects" or "effect" in has:
        key = has.get("effect", has.get("key"))
        return f"Effect {key.hex()}", tx.get(effects, key=key)
    if table == "decisions":
        return f"Decision {row.id}, by {row.actor!r},", row
    if table == "waits":
        return f"Wait {row.id} of run {row.run_id!r}", row
    if "slot" in has and "shelf" in has:
        memory = tx.get(memories, shelf=row.shelf, slot=row.slot)
        return f"Memory {memory and memory.key.hex()}", None
    if has.get("run") and (run := tx.get(runs, key=row.run)):
        return f"Step {row.seq} of run {run.id!r}" if table == "steps" else f"Run {run.id!r}", run
    if isinstance(has.get("thread"), bytes) and (thread := tx.get(threads, key=row.thread)):
        return f"Thread {thread.name!r}", thread
    if table == "settings":
        return f"Version {row.version} of an agent's settings, by {row.actor!r},", row
    label = next((has[name] for name in ("name", "id", "event", "run_id") if has.get(name)), None)
    place = (
        label if isinstance(label, str) else next((v.hex() for v in row if type(v) is bytes), "")
    )
    return f"Entry {place!r} in {table}", row
