"""Two errors in PostgreSQL's log are harmless, and need nothing from you.

```text
invalid input syntax for type integer: "Harmless: Outlive will read first and write again, ..."
duplicate key value violates unique constraint "outlive_effects_intent_key_uq"
```

To save round trips, a write assumes the usual case, and has the server refuse it otherwise: say,
when a run was cancelled, or an intent or a `run_id` comes a second time. Outlive then makes the
write again the slow way, and that `Ledger` does not assume the same for ten minutes.
"""

# Writes on PostgreSQL that guess what they would read, and so need only one round trip.
#
# An operation that knows what a read will give goes on with that. The read still travels with its
# writes, locks what it would have locked, and fails unless it gives just that. The server then
# skips the commit, and the operation runs again without guessing. So a wrong guess costs time, and
# a line in the server's log, but never decides anything.

import functools
import math
import re
import threading
import time
from collections.abc import Hashable
from typing import Any, Self

from psycopg import errors
from sqlalchemy import Table

from outlive.db.pipeline import Pipeline
from outlive.db.query import POSTGRES_CLOCK

_WARY_FOR = 600.0
"""Seconds for which a guess that was wrong is not made again."""
_MOST_REMEMBERED = 4096
_DRIFT = 50e-6
_MOST_BEHIND = 0.01
"""Seconds by which a guess of the server's clock may be behind it. It is never ahead."""
MOST_LATE = 1
"""Seconds after which a write that went in one piece can no longer commit.

Held up on its way, it could otherwise land after its caller had given it up and written anew.
"""

# Plain SQL can fail on purpose only by a mistake, such as this text where a number belongs.
_WRONG = "Harmless: Outlive will read first and write again, after guess "
_WHICH = re.compile(re.escape(_WRONG) + r"(\d+)")
_FAILS = f"SELECT ('{_WRONG}' || %(guess)s::int || '/' || count(*))::int"
CLOCK_CHECK = f"{_FAILS} HAVING {POSTGRES_CLOCK} - %(now)s::float8 NOT BETWEEN 0 AND {MOST_LATE}"


@functools.lru_cache(maxsize=1024)
def checking(sql: str, columns: tuple[tuple[str, bool | None], ...] | None) -> str:
    """`sql`, made to fail unless it gives one row that fits, or no row if `columns` is None.

    A column must equal its parameter (True), hold anything (False), or be NULL (None).
    """
    tests = {True: '"{0}" = %(is_{0})s', False: '"{0}" IS NOT NULL', None: '"{0}" IS NULL'}
    fits = " AND ".join(tests[how].format(name) for name, how in columns or ()) or "true"
    # In a WHERE, these could lead the planner to another index than the statement's own.
    is_wrong = f"count(*) FILTER (WHERE {fits}) <> {int(columns is not None)}"
    return f"WITH found AS ({sql}) {_FAILS} FROM found HAVING {is_wrong}"


class ServerClock:
    """Bounds on how far the server's clock is from this process's monotonic one."""

    def __init__(self) -> None:
        self._known = -math.inf, math.inf, 0.0

    def _bounds(self, at: float) -> tuple[float, float]:
        least, most, since = self._known
        drift = abs(at - since) * _DRIFT
        return least - drift, most + drift

    def note(self, sent: float, reading: float) -> None:
        """It was read between `sent` and now."""
        at = time.monotonic()
        (least, most), (low, high) = self._bounds(at), (reading - at, reading - sent)
        if low <= most and least <= high:  # or else it was set, or is another server's
            low, high = max(low, least), min(high, most)
        self._known = low, high, at

    def guess(self) -> float | None:
        least, most = self._bounds(at := time.monotonic())
        return at + least if most - least <= _MOST_BEHIND else None


class Experience:
    """What one ledger has to go by."""

    def __init__(self) -> None:
        self.clock = ServerClock()
        self.results: dict[Hashable, Any] = {}
        self._wary_until: dict[Hashable, float] = {}
        self._lock = threading.Lock()

    def trusts(self, about: Hashable) -> bool:
        return about not in self._wary_until or self._wary_until[about] < time.monotonic()

    def distrust(self, about: Hashable) -> None:
        self._wary_until[about] = time.monotonic() + _WARY_FOR

    def remember(self, read: Hashable, row: Any) -> None:
        with self._lock:
            self.results[read] = row
            if len(self.results) > _MOST_REMEMBERED:
                del self.results[next(iter(self.results))]


class Misjudged(Exception):
    """A guess of the time was wrong, or a row that was taken to be missing was not inserted."""


class Guesses:
    """Those of one write, through all its tries."""

    def __init__(self, experience: Experience) -> None:
        self.experience = experience
        self.too_late_at = 0.0
        """By the monotonic clock, when the latest try that went in one piece cannot commit."""
        self._may_guess = True
        self.begin()

    def begin(self) -> Self:
        self._made: list[Hashable] = []
        self.taken_as_free: list[Table] = []
        self.to_insert: list[tuple[Table, dict[str, Any]]] = []
        self.made_after: float | None = None
        """The round trip after which the operation last acted on one."""
        return self

    def allow(self, about: Hashable) -> bool:
        return self._may_guess and self.experience.trusts(about)

    def number(self, about: Hashable) -> int:
        """By which the server's error names it."""
        self._made.append(about)
        return len(self._made) - 1

    def take_as_free(self, table: Table, unique: dict[str, Any]) -> None:
        self.taken_as_free.append(table)
        self.to_insert.append((table, unique))

    def is_insert_of_one(self, table: Table, values: dict[str, Any]) -> bool:
        for at, (into, unique) in enumerate(self.to_insert):
            if into is table and unique.items() <= values.items():
                del self.to_insert[at]
                return True
        return False

    def explain(self, error: Exception, cursor: Pipeline) -> bool:
        """Whether a guess may be why the write has failed. Then its next try makes none."""
        error = cursor.failure or error  # the operation may have caught it
        if not isinstance(error, errors.Error):
            is_unchecked = self.made_after == cursor.sent_at or bool(self.to_insert)
            is_suspect = is_unchecked or isinstance(error, Misjudged)
        elif isinstance(error, errors.UniqueViolation):
            is_suspect = bool(self.taken_as_free)
            for table in self.taken_as_free:
                self.experience.distrust(table)
        else:
            named = map(int, _WHICH.findall(error.diag.message_primary or ""))
            wrong = [self._made[number] for number in named if number < len(self._made)]
            if is_suspect := bool(wrong):
                self.experience.distrust(wrong[0])
        self._may_guess &= not is_suspect
        return is_suspect
