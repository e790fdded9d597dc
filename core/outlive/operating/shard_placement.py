"""Which shard each row of a ledger goes to, when the ledger moves.

A row that names no tenant follows the run, thread, shelf, effect or user that it does name. One
that names none that is known goes to every shard, so that its tenant finds it.
"""

import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import Table

from outlive.citations.tables import citations
from outlive.db import schema
from outlive.db.declared import metadata
from outlive.db.large.tables import holds, parts
from outlive.db.layout import Layout
from outlive.effects.tables import calls, effects, inner_sends, trail
from outlive.history.checkpoints.tables import tombstones
from outlive.history.tables import threads
from outlive.history.threads import alias_of
from outlive.memory.tables import embedders, receipts, shelves
from outlive.runs.tables import gates, runs, starts, turn_key, turns, workers
from outlive.settings.tables import settings
from outlive.tokens.tables import spent

_NOT_RECORDS = (schema.meta, schema.commits, schema.shards, workers)

_FOLLOWS: dict[Table, tuple[str, ...]] = {
    holds: ("part",),
    trail: ("effect",),
    inner_sends: ("effect",),
    calls: ("effect", "run"),
    turns: ("key", "user_key"),
    tombstones: ("thread",),
    receipts: ("user_key", "run"),  # a run may write to another tenant's memory
    **dict.fromkeys((settings, spent, starts, gates), ()),
}
"""The columns to go by, the first that is known, where the table's `info` does not say."""

_KEYS: dict[Table, Callable[[Mapping[str, Any]], list[Any]]] = {
    runs: lambda run: [run["key"], run["turn"]],
    effects: lambda effect: [effect["key"]],
    parts: lambda part: [part["key"]],
    shelves: lambda shelf: [shelf["id"]],
    citations: lambda citation: [citation["turn"]],
    threads: lambda thread: [
        thread["key"],
        turn_key(thread["tenant"], thread["name"]),
        turn_key(thread["tenant"], alias_of(thread["app"], thread["user_id"], thread["name"])),
    ],
}
"""What other rows know a tenant's row by. Each kind of digest differs from all others."""


def columns_to_follow(table: Table) -> tuple[str, ...]:
    if table in _FOLLOWS:
        return _FOLLOWS[table]
    if named := tuple(table.info[of] for of in ("run", "thread", "shelf") if of in table.info):
        return named
    raise LookupError(f"No rule says which shard the rows of {table.name} go to.")


def record_tables() -> list[Table]:
    """Those with a tenant come first, since the others follow them."""
    tables = [table for table in metadata.sorted_tables if table not in _NOT_RECORDS]
    return sorted(tables, key=lambda table: "tenant" not in table.c)


class Places:
    """Give it the rows in the order of `record_tables`. What it learns of them is kept on disk."""

    def __init__(self, source: Layout, target: Layout) -> None:
        self._target, self._all = target, range(target.count)
        self._is_trivial = source.count == target.count == 1
        self._homes = sqlite3.connect("")  # a temporary file, which not even a kill leaves behind
        self._homes.execute(
            "CREATE TABLE homes (key, source, target, PRIMARY KEY (key, source)) WITHOUT ROWID"
        )

    def close(self) -> None:
        self._homes.close()

    def of(self, table: Table, row: Mapping[str, Any], source: int) -> Sequence[int]:
        """The shards that get this row, which is in the shard `source` now."""
        if self._is_trivial or table is embedders:
            return (0,)
        if "tenant" in row:
            target = self._target.shard_of(row["tenant"])
            keys = [row.get("user_key"), *(_KEYS[table](row) if table in _KEYS else ())]
            homes = [(key, source, target) for key in keys if key]
            self._homes.executemany("INSERT OR IGNORE INTO homes VALUES (?, ?, ?)", homes)
            return (target,)
        for homes_by_source in self._known(table, row):
            if source in homes_by_source:
                return (homes_by_source[source],)
            if table in (turns, tombstones):
                return ()  # a copy that an earlier move left, which nobody has kept up to date
        return self._all

    def _known(self, table: Table, row: Mapping[str, Any]) -> Iterator[dict[int, int]]:
        for column in columns_to_follow(table):
            found = self._homes.execute(
                "SELECT source, target FROM homes WHERE key = ?", [row[column]]
            )
            if homes := dict(found):
                yield homes
