"""A write on PostgreSQL that acts on guesses, and has the server check them. See `guessing`."""

import functools
import time
from collections.abc import Callable, Collection, Hashable
from typing import Any

from sqlalchemy import Connection, Table

from outlive.db.guessing import CLOCK_CHECK, MOST_LATE, Guesses, Misjudged, checking
from outlive.db.postgres_tx import PostgresTx
from outlive.db.query import OnConflict, Query
from outlive.db.tx import Row

_MOST_IN_ONE = 64


@functools.lru_cache(maxsize=1024)
def _comparison(
    query: Query, names: tuple[str, ...], types: tuple[type, ...], ignoring: frozenset[str]
) -> tuple[tuple[tuple[str, bool | None], ...], list[tuple[str, int]]]:
    """For a row of these types: the columns as `checking` takes them, and where its values are."""
    tests = {
        at: (name, None if types[at] is type(None) else at not in query.positions)
        for at, name in enumerate(names)
        if name not in ignoring
    }
    return tuple(tests.values()), [(f"is_{name}", at) for at, (name, how) in tests.items() if how]


def _compared(row: Row | None, query: Query, ignoring: Collection[str]) -> tuple[Any, Any]:
    if row is None:
        return None, {}
    columns, places = _comparison(query, row._fields, tuple(map(type, row)), frozenset(ignoring))
    return columns, {name: row[at] for name, at in places}


class GuessingTx(PostgresTx):
    guesses: Guesses
    _is_clock_off = False

    def _started(self, now: float) -> None:
        self.guesses.experience.clock.note(self._cursor.sent_at, now)
        self._is_clock_off = self._now is not None and not 0 <= now - self._now <= MOST_LATE
        super()._started(now)

    def may_guess(self, about: Hashable) -> bool:
        return self._borrowed is None and self.guesses.allow(about)

    def _check(self, about: Hashable, sql: str, params: dict[str, Any]) -> None:
        self.guesses.made_after = self._cursor.sent_at
        params["guess"] = self.guesses.number(about)
        self._cursor.queue(sql, params)

    def guess_now(self) -> None:
        if self._now is None and self.may_guess(CLOCK_CHECK):
            self._now = self.guesses.experience.clock.guess()
            self.guesses.made_after = self._cursor.sent_at

    def guess_first(
        self, guess: Row | None, query: Query, ignoring: Collection[str] = (), /, **params: Any
    ) -> Callable[[], Row]:
        about = query, guess is None
        if self.may_guess(about):
            sql, params = self._bound(query, params)
            columns, values = _compared(guess, query, ignoring)
            self._check(about, checking(sql, columns), params | values)
            return lambda: guess
        read = self.first_soon(query, **params)

        def result() -> Row:
            """Where guesses would go on being wrong, none is made again."""
            if _compared(read(), query, ignoring) != _compared(guess, query, ignoring):
                self.guesses.experience.distrust(about)
            return read()

        return result

    def guess_unchanged(self, query: Query, /, **params: Any) -> Callable[[], Row]:
        experience, key = self.guesses.experience, (query, *params.values())
        last = experience.results.get(key, ...)
        if last is not ... and self.may_guess((query, last is None)):
            return self.guess_first(last, query, **params)
        read = self.first_soon(query, **params)

        def result() -> Row:
            row = read()
            if last is not ... and last != row:
                experience.distrust((query, last is None))
            # A payload is not compared, and may be a secret.
            experience.remember(key, ... if row and query.positions else row)
            return row

        return result

    def guess_free(self, table: Table, /, *, lock: bool = False, **unique: Any) -> Row:
        if self.may_guess(table):
            self.guesses.take_as_free(table, unique)
            return None
        if row := self.get(table, lock=lock, **unique):
            self.guesses.experience.distrust(table)
        return row

    def guess_any(self, query: Query, /, **params: Any) -> bool:
        if not self.may_guess(query):
            return False
        sql, params = self._bound(query, params)
        self._cursor.queue(checking(sql, ()), {**params, "guess": self.guesses.number(query)})
        return True

    def insert(self, table: Table, /, on_conflict: OnConflict = "fail", **values: Any) -> bool:
        """The table's unique index is the check of `guess_free`."""
        if self.guesses.to_insert and self.guesses.is_insert_of_one(table, values):
            on_conflict, self.guesses.made_after = "fail", self._cursor.sent_at
        return super().insert(table, on_conflict, **values)

    def check_before_commit(self) -> None:
        """If nothing was sent yet, the whole transaction may go with its commit."""
        cursor = self._cursor
        is_whole = self._is_start_unsent and not (cursor.has_checks or cursor.failure)
        if is_whole and not self.guesses.to_insert and self._is_worth_one_trip():
            # Last, so that a write that passes holds all of its locks.
            self._check(CLOCK_CHECK, CLOCK_CHECK, {"now": self._now})
            self.guesses.too_late_at = time.monotonic() + MOST_LATE
            return
        self._have_checked()
        super().check_before_commit()

    def _is_worth_one_trip(self) -> bool:
        """A long write would be late, and one on a lost connection needlessly in doubt."""
        self.guess_now()
        cursor = self._cursor
        return self._now is not None and cursor.unsent <= _MOST_IN_ONE and not cursor.has_news

    def _have_checked(self) -> None:
        if self._is_start_unsent and not self.guesses.to_insert:
            self.settle()
        if self.guesses.to_insert or self._is_clock_off:
            raise Misjudged

    def sqlalchemy(self) -> Connection:
        """No user's function runs on a guess that has not been checked."""
        self.insert_drafts()
        self._have_checked()
        lent = super().sqlalchemy()
        self.guesses.begin()
        return lent
