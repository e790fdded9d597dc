"""The rights that a PostgreSQL role needs to use a ledger which another role has made."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sqlalchemy import text

from outlive.db.layout import quoted
from outlive.db.query import Query
from outlive.db.schema import VERSION_TABLE
from outlive.db.tx import Tx

_MOST_SHOWN = 6


class Need(NamedTuple):
    kind: str
    name: str
    """Empty for the schema itself."""
    rights: tuple[str, ...]


def needs() -> list[Need]:
    """In each shard. This is the one list: whatever table is declared is on it."""
    from outlive.db.declared import metadata

    tables = sorted(metadata.tables.values(), key=lambda table: table.name)
    numbered = [c for table in tables if (c := table.autoincrement_column) is not None]
    return [
        Need("SCHEMA", "", ("USAGE",)),
        Need("TABLE", VERSION_TABLE, ("SELECT",)),
        *(Need("TABLE", table.name, ("SELECT", "INSERT", "UPDATE", "DELETE")) for table in tables),
        *(Need("SEQUENCE", f"{c.table.name}_{c.name}_seq", ("USAGE",)) for c in numbered),
    ]


def statements(role: str, schema: str, wanted: Iterable[Need], *, gap: str = " ") -> Iterator[str]:
    """`gap` stands before each object's name."""
    alike = defaultdict[tuple[str, tuple[str, ...]], list[str]](list)
    for kind, name, rights in wanted:
        alike[kind, rights].append(f"{gap}{quoted(schema)}{name and '.'}{name}")
    for (kind, rights), names in alike.items():
        yield f"GRANT {', '.join(rights)} ON {kind}{','.join(names)} TO {quoted(role)};"


# From the catalog alone, which needs no right, so the shards are found by their names.
_LACKING = Query(
    text(
        """
        WITH shard AS (
            SELECT oid, nspname FROM pg_namespace WHERE nspname = :schema OR (
                starts_with(nspname, :schema || '_shard_')
                AND substr(nspname, length(:schema) + 8) ~ '^[0-9]+$')
        ), need AS (
            SELECT split_part(one, ' ', 1) AS name, split_part(one, ' ', 2) AS privilege, place
            FROM unnest(string_to_array(:needs, ',')) WITH ORDINALITY AS listed(one, place)
        )
        SELECT current_user, nspname, name, privilege FROM shard CROSS JOIN need
        LEFT JOIN pg_class c ON relnamespace = shard.oid AND relname = name
        WHERE NOT CASE
            WHEN name = '' THEN has_schema_privilege(shard.oid, privilege)
            WHEN relkind = 'S' THEN has_sequence_privilege(c.oid, privilege)
            ELSE has_table_privilege(c.oid, privilege) END
        ORDER BY length(nspname), nspname, place
        """
    )
)


def advice(tx: Tx, schema: str) -> str | None:
    """What to run so that this role can use the ledger in `schema`, in all its shards."""
    kinds, asked = dict[str, str](), list[str]()
    for need in needs():
        kinds[need.name] = need.kind
        asked += (f"{need.name} {right}" for right in need.rights)
    rows = tx.tuples(_LACKING, schema=schema, needs=",".join(asked))
    if not rows:
        return None
    role = rows[0][0]
    lacking: dict[str, dict[str, tuple[str, ...]]] = defaultdict(lambda: defaultdict(tuple))
    for _, shard, name, right in rows:
        lacking[shard][name] += (right,)
    grants = [
        statement
        for shard, names in lacking.items()
        for statement in statements(role, shard, (Need(kinds[n], n, r) for n, r in names.items()))
    ]
    more = f" And {len(grants) - _MOST_SHOWN} more." if len(grants) > _MOST_SHOWN else ""
    return (
        f"The role {quoted(role)} lacks rights. Have the ledger's owner run what "
        "`outlive migrate --sql --grant ROLE` prints, or: "
        f"{' '.join(grants[:_MOST_SHOWN])}{more}"
    )
