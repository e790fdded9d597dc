"""Making a ledger's schemas and bringing them up, in a transaction for each.

The first shard records how many there are before any other is made, and lists them once all are.
It is also the last to be migrated. So an interrupted setup is finished by whoever comes next, and
a first shard that is listed and current speaks for all.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from sqlalchemy import Column, TextClause, func, select, text

from outlive.db import migrations
from outlive.db.backend import Backend
from outlive.db.layout import Layout, schemas_in
from outlive.db.schema import meta, shards
from outlive.db.tx import Tx
from outlive.errors import ConfigurationError, SchemaMismatch


def layout_of(tx: Tx, wanted: int | None) -> Layout:
    """That of the ledger which exists here. `wanted` is the number of shards that was asked for."""
    count = number = None
    if migrations.revision(tx) >= 2:
        [(count, number)] = tx.tuples(select(meta.c.shards, meta.c.shard))
    if number:
        raise ConfigurationError(
            f"This schema is shard {number} of a ledger. Name the ledger's own, without `_shard_`."
        )
    if wanted not in (None, count or 1):
        has = f"has {count} shards" if count else "has no shards"
        raise ConfigurationError(
            f"This ledger {has}, and was opened with shards={wanted}. Its tenants would be looked "
            "for in the wrong place. To change their number, move it with `outlive migrate --from`."
        )
    return _layout(tx, count or 1)


def _layout(tx: Tx, count: int) -> Layout:
    named_after = tx.schema or (tx.scalar(select(func.current_schema())) if count > 1 else None)
    return Layout(named_after, count)


def _is_whole(tx: Tx, layout: Layout) -> bool:
    return layout.count == 1 or bool(tx.scalar(select(func.count()).select_from(shards)))


def marking_as_shard(layout: Layout, number: int) -> TextClause:
    """For a schema that a migration has just made."""
    return text(f"UPDATE {meta.name} SET shards = {layout.count}, shard = {number or 'NULL'}")


def generated_columns() -> list[Column[Any]]:
    from outlive.db.declared import metadata

    found = (table.autoincrement_column for table in metadata.sorted_tables)
    return [column for column in found if column is not None]


def space_ids(tx: Tx, taken: Mapping[Column[Any], int]) -> None:
    """Give a shard a range of ids that no other has, above those that are `taken`.

    A move can bring two shards' rows together. It cannot renumber them, since a payload is
    encrypted for its row's primary key.
    """
    for column in generated_columns():
        sequence = func.pg_get_serial_sequence(column.table.name, column.name)
        tx.scalar(select(func.setval(sequence, taken.get(column, 0) + (tx.shard << 40) + 1, False)))


def _refuse_to_hide_a_ledger(tx: Tx) -> None:
    """Whoever opens a ledger without `schema=` gets the first schema on the path that exists."""
    query = text("SELECT reset_val, current_user FROM pg_settings WHERE name = 'search_path'")
    [(path, user)] = tx.tuples(query)
    names = [user if name == "$user" else name for name in schemas_in(path)]
    if tx.schema in names and tx.scalar(select(func.current_schema())) is None:
        query = text("SELECT schemaname::text FROM pg_tables WHERE tablename = :name")
        ledgers = {name for (name,) in tx.tuples(query, name=migrations.VERSION_TABLE)}
        if hidden := ledgers.intersection(names[names.index(tx.schema) :]):
            raise ConfigurationError(
                f"A schema called {tx.schema} would come before the ledger in {min(hidden)} on the "
                "search path, whose processes would then find none of their records. "
                "Choose another name."
            )


def if_ready(tx: Tx, wanted: int | None) -> Layout | None:
    if not migrations.is_current(tx):
        return None
    layout = layout_of(tx, wanted)
    return layout if _is_whole(tx, layout) else None


def bring_up(
    backend: Backend, wanted: int | None, before_breaking: Callable[[Tx], None] | None = None
) -> None:
    """See `migrations.upgrade`. It sets the backend's layout."""

    def begin(tx: Tx) -> tuple[Layout, bool]:
        if not migrations.revision(tx):
            if tx.schema is not None:
                _refuse_to_hide_a_ledger(tx)
            migrations.upgrade(tx)
            if (count := wanted or 1) > 1:
                tx.execute(marking_as_shard(_layout(tx, count), 0))
        layout = layout_of(tx, wanted)
        if layout.count == 1:
            migrations.upgrade(tx, before_breaking)
        return layout, _is_whole(tx, layout)

    layout, is_whole = backend.migrate(begin)
    backend.layout = layout

    def other(number: int, tx: Tx) -> None:
        if migrations.revision(tx):
            migrations.upgrade(tx, before_breaking)
            if tx.first(select(meta.c.shards, meta.c.shard)) != (layout.count, number):
                raise ConfigurationError(f"The schema {tx.schema} holds another ledger.")
        elif is_whole:
            # An empty one would know of no effect, and send each again.
            raise SchemaMismatch(f"The shard {tx.schema} is missing. Restore it from a backup.")
        else:
            migrations.upgrade(tx)
            tx.execute(marking_as_shard(layout, number))
            space_ids(tx, {})

    def finish(tx: Tx) -> None:
        migrations.upgrade(tx, before_breaking)
        listed = [{"number": number, "stirred_until": 0} for number in range(layout.count)]
        tx.insert_many(shards, listed, "ignore")

    if layout.count > 1:
        for number in range(1, layout.count):
            backend.migrate(functools.partial(other, number), number)
        backend.migrate(finish)
