"""Which schema holds a tenant's records."""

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
