"""A write that goes through many rows, of which none may hold up the others."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from sqlalchemy import Table, literal_column, select

from outlive.base import telemetry
from outlive.base.flow import Flow
from outlive.base.telemetry import log
from outlive.db import Query, Row, Store, Tx
from outlive.db.keys import WrongKey
from outlive.db.large.objects import StoreUnavailable
from outlive.errors import DatabaseUnavailable, SchemaMismatch

T = TypeVar("T")

PUT_OFF = 60
"""The seconds until a row that could not be dealt with is tried again."""
_STORE_IS_ASKED_AFTER = 2
_NOTHING = Query(select(literal_column("1")))


class Sieve:
    def __init__(self) -> None:
        self._faulty: dict[tuple[Table, bytes], float] = {}  # for how long each is put off
        self._in_hand: tuple[Table, bytes] | None = None
        self._is_careful = False

    def each(
        self, tx: Tx, table: Table, rows: Iterable[Row], time: str = "due_at"
    ) -> Iterator[Row]:
        """These locked rows, less those that have failed the write. Their `time` is put off."""
        [name] = table.primary_key.columns.keys()
        for row in rows:
            key = getattr(row, name)
            if pause := self._faulty.get((table, key)):
                later: dict[str, Any] = {"ready": None} if "ready" in table.c else {}
                tx.update(table, {name: key}, **later, **{time: tx.now + pause})
                continue
            self._in_hand = table, key
            yield row
            if self._is_careful:  # or a statement that was held back would fail under the next row
                tx.insert_drafts()
                tx.scalar(_NOTHING)
            self._in_hand = None

    @property
    def has_put_off(self) -> bool:
        return bool(self._faulty)

    def blame(self, error: Exception) -> None:
        in_hand, self._in_hand = self._in_hand, None
        if isinstance(error, StoreUnavailable):  # which no statement can have held back
            if in_hand is None:
                raise error
            log.warning("Row %s of %s is put off. %s", in_hand[1].hex(), in_hand[0], error)
            self._faulty[in_hand] = _STORE_IS_ASKED_AFTER
        elif not self._is_careful:
            self._is_careful = True
        elif in_hand is None:
            raise error
        else:
            table, key = in_hand
            telemetry.failure(f"Row {key.hex()} of {table}, which is put off for a minute,", error)
            self._faulty[in_hand] = PUT_OFF


def sifted(store: Store, op: Callable[[Tx, Sieve], T]) -> Flow[T]:
    """Write `op`, which takes its rows from the sieve, until it has got past those that fail it."""
    sieve, deadline = Sieve(), time.monotonic() + store.database.timeout
    while True:
        try:
            return (yield from store.write_at_once(lambda tx: op(tx, sieve)))
        except StoreUnavailable as error:
            if time.monotonic() > deadline and sieve.has_put_off:  # a silent one is slow to fail
                raise
            sieve.blame(error)
        except (DatabaseUnavailable, SchemaMismatch, WrongKey):
            raise
        except Exception as error:
            sieve.blame(error)
