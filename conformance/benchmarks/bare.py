"""The floor: the driver alone, called inline, on one table of 1 KB rows.

It makes as many synced inserts as the work has commits, 32 to a commit where 32 write at once, or
fetches as many rows, with no decoding. This is Outlive's time divided by that:

| Work | SQLite | PostgreSQL |
|---|--:|--:|
| ADK: append, 32 at once, load 300, load 20 | 2.8, 20, 57, 44 | 3.8, 22, 15, 7.8 |
| Agents SDK: the same | 1.6, 9.4, 6.7, 10 | 2.6, 17, 2.7, 3.1 |
| LangGraph: a turn, load warm, cold, 32 chats | 8.2, 12, 23, 49 | 7.3, 3.2, 7.0, 41 |
| A step, a job, an effect | 3.1, 7.9, 8.3 | 4.9, 6.4, 7.5 |
"""

import itertools

from harness import Bench, Clock, Contender, check, text


class Bare:
    def __init__(self, bench: Bench) -> None:
        self._connection = bench.connect(bench.empty())
        self._numbers = itertools.count()
        self._payload = text().encode()
        if bench.on_sqlite:
            self._connection.execute("PRAGMA journal_mode=WAL")
            self._connection.execute("PRAGMA synchronous=FULL")
            self._cursor, self._values = self._connection.cursor(), "(?, ?)"
        else:
            self._cursor, self._values = self._connection.cursor(binary=True), "(%s, %s)"
        self._cursor.execute("CREATE TABLE items (seq integer PRIMARY KEY, payload bytea)")
        self._insert(300)

    def _insert(self, rows: int) -> None:
        values = [v for _ in range(rows) for v in (next(self._numbers), self._payload)]
        self._cursor.execute(f"INSERT INTO items VALUES {','.join([self._values] * rows)}", values)

    def commits(self, count: int = 1) -> Contender:
        """An operation is `count` synced inserts."""

        async def work(clock: Clock) -> None:
            with clock(50):
                for _ in range(50 * count):
                    self._insert(1)

        return work

    def grouped(self, rows: int, count: int = 1) -> Contender:
        """Likewise, when `rows` writers share each commit."""

        async def work(clock: Clock) -> None:
            with clock(10 * rows):
                for _ in range(10 * count):
                    self._insert(rows)

        return work

    def load(self, rows: int) -> Contender:
        async def work(clock: Clock) -> None:
            query = f"SELECT payload FROM items ORDER BY seq DESC LIMIT {rows}"
            with clock(20):
                for _ in range(20):
                    found = self._cursor.execute(query).fetchall()
            check(len(found) == rows, f"{rows} rows")

        return work
