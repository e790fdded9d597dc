"""Which PostgreSQL schema holds a tenant's records.

**One schema.** With `schema=`, each of the ledger's statements names that schema, which is made if
it is missing. The search path stays as it is for your own statements. Without `schema=`, the tables
are in the first schema of the `search_path`, so keep that fixed. If a new schema comes before the
ledger's, as one named after the role does, the ledger refuses to open until `schema=` says which
you mean. Either way of naming a schema opens the same ledger.

**Shards.** `schema="agents", shards=16` spreads tenants over `agents`, `agents_shard_1` and so on
to `agents_shard_15`, by a hash of the tenant's name that never changes. No transaction touches two
shards. Migration, key rotation and status cover them all.

The database remembers how many there are, up to 1,024. A process that is given no number takes that
one, and one that is given another gets `ConfigurationError`. A release without shards gets
`SchemaMismatch`.

Make them with `outlive migrate` before the first deploy, since each takes a moment. If that is
interrupted, whoever comes next finishes it. A shard that has gone missing is never made anew,
because it would know of no effect. Its tenants get errors until you restore it, and workers go on
with the others. Every process needs the first shard, and one that declares a new handler or a
user's namespace needs them all before its first write.

These differ in a sharded ledger:

- No [`Limit`][outlive.Limit] counts across tenants. `per="tenant"` and `per="user"` work, a
  function must return a tuple that starts with `run.tenant`, and a limit without `per=` is refused.
- A run reaches another tenant as it would another ledger, whichever shard that is in. A run that it
  calls or enqueues there starts once, but is not its child, and `run.start(..., tenant=)` is
  refused. That it still owns its run is checked just before a write there, and not in the same
  transaction. Pruning the other tenant does not wait for the caller, and after an allowed new path
  only an effect with an intent can be told from what the other side has sent.
- Among runs of equal priority, shards take turns, and then the tenants within each.

**Citus** 12 and later places each new schema on a node. Give a `schema=`, or the first shard is
`public`, which stays on the coordinator. After you add a node, `SELECT citus_rebalance_start()`
moves whole schemas to it, and the URL stays the same. A transactional effect that writes your own
tables spans two nodes, unless they are in its shard.

While the coordinator reports a node as lost, calls for its tenants wait for up to `timeout`.
Running workers go on with the other shards, and what reads all shards, such as `outlive status`,
fails at once.

Citus itself is not in Outlive's CI. `outlive conformance --backend sharded` runs on plain
PostgreSQL, and a test holds the statements to what Citus 14 was seen to need: a transaction touches
one schema, the `INSERT` that opens a write has no subquery, and the clock is
`statement_timestamp()`.
"""

import re
from dataclasses import dataclass
from typing import TypeAlias

from outlive.base.names import check_name, digest
from outlive.errors import ConfigurationError, UsageError

MOST_SHARDS = 1024
_LONGEST_NAME = 63  # bytes. PostgreSQL would cut a longer one short, and two shards could be one

Where: TypeAlias = str | int
"""A tenant, or a shard's number."""


@dataclass(frozen=True)
class Layout:
    """The first shard is the ledger's own schema, so whoever opens that learns of the others."""

    schema: str | None = None
    """None for the one that the search path gives."""
    count: int = 1

    def __post_init__(self) -> None:
        if len((last := self.schema_of(self.count - 1) or "").encode()) > _LONGEST_NAME:
            raise ConfigurationError(
                f"The schema's name {last!r} is too long: the limit is {_LONGEST_NAME} bytes."
            )

    def shard_of(self, where: Where) -> int:
        """Stored rows are found by it, so it must never change."""
        if isinstance(where, int):
            return where
        return 0 if self.count == 1 else int.from_bytes(digest("shard", where)) % self.count

    def schema_of(self, shard: int) -> str | None:
        return f"{self.schema}_shard_{shard}" if shard else self.schema


def check_schema(name: object) -> str:
    try:
        name = check_name(name, "schema")
    except UsageError as error:
        raise ConfigurationError(str(error)) from None
    if name.startswith("pg_") or name == "$user":
        raise ConfigurationError(f"PostgreSQL keeps the name {name!r} for itself. Choose another.")
    Layout(name)
    return name


def check_shards(count: object) -> int:
    if isinstance(count, bool) or not isinstance(count, int) or not 1 <= count <= MOST_SHARDS:
        raise ConfigurationError(
            f"shards must be a whole number from 1 to {MOST_SHARDS}, not {count!r}."
        )
    return count


def schemas_in(search_path: str) -> list[str]:
    names = re.findall(r'"((?:[^"]|"")*)"|([^\s,"]+)', search_path)
    return [exact.replace('""', '"') or bare.lower() for exact, bare in names if exact or bare]


def quoted(schema: str) -> str:
    return '"{}"'.format(schema.replace('"', '""'))
