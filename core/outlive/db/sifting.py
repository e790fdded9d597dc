"""A write that goes through many rows, of which none may hold up the others."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from sqlalchemy import Table, literal_column, select

from outlive.base import telemetry
from outlive.base.flow import Flow
from outlive.db import Query, Row, Store, Tx
from outlive.db.keys import WrongKey
from outlive.errors import DatabaseUnavailable, SchemaMismatch

T = TypeVar("T")

PUT_OFF = 60
"""The seconds until a row that could not be dealt with is tried again."""
_NOTHING = Query(select(literal_column("1")))


class Sieve:
    def __init__(self) -> None:
        self._faulty: set[tuple[Table, bytes]] = set()
        self._in_hand: tuple[Table, bytes] | None = None
        self._is_careful = False

    def each(
        self, tx: Tx, table: Table, rows: Iterable[Row], time: str = "due_at"
    ) -> Iterator[Row]:
        """These locked rows, less those that have failed the write. Their `time` is put off."""
        [name] = table.primary_key.columns.keys()
        for row in rows:
            if (table, key := getattr(row, name)) in self._faulty:
                later: dict[str, Any] = {"ready": None} if "ready" in table.c else {}
                tx.update(table, {name: key}, **later, **{time: tx.now + PUT_OFF})
                continue
            self._in_hand = table, key
            yield row
            if self._is_careful:  # or a statement that was held back would fail under the next row
                tx.scalar(_NOTHING)
            self._in_hand = None

    def blame(self, error: Exception) -> None:
        in_hand, self._in_hand = self._in_hand, None
        if not self._is_careful:
            self._is_careful = True
        elif in_hand is None:
            raise error
        else:
            table, key = in_hand
            telemetry.failure(f"Row {key.hex()} of {table}, which is put off for a minute,", error)
            self._faulty.add(in_hand)


def sifted(store: Store, op: Callable[[Tx, Sieve], T]) -> Flow[T]:
    """Write `op`, which takes its rows from the sieve, until it has got past those that fail it."""
    sieve = Sieve()
    while True:
        try:
            return (yield from store.write(lambda tx: op(tx, sieve), fenced=False))
        except (DatabaseUnavailable, SchemaMismatch, WrongKey):
            raise
        except Exception as error:
            sieve.blame(error)
