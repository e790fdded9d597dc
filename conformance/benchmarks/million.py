"""The same operations on a ledger with 100,000 rows in each large table, and with 1,000,000.

Those are the tables of items, runs, steps and effects.
"""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

from harness import Bench, Clock, check, each, new_name, text

from outlive import current_run
from outlive.history.transcripts import Transcript

SIZES = (100_000, 1_000_000)
PER_THREAD = 100
USED = 100  # the threads and effects that a round visits


def spread(n: int, count: int) -> bytes:
    """Keys that cover the range of digests, in rising order so that they are quick to insert."""
    return (n * (2**32 // count)).to_bytes(4) + hashlib.blake2b(b"%d" % n, digest_size=16).digest()


class Filled:
    """A ledger in which a few real records have been copied, under other keys, to `size` rows."""

    def __init__(self, bench: Bench, size: int) -> None:
        self._bench, database = bench, bench.empty()
        self.ledger = ledger = bench.ledger(database)
        self._connection = bench.connect(database)

        @ledger.effect(intent="send:{name}")
        async def send(name: str) -> str:
            self.sent += 1
            return name

        @ledger.job
        async def job() -> None:
            await current_run().step.aio("step", text)

        self.send, self.job, self.sent, self.size = send, job, 0, size
        self.threads = [Transcript(ledger._store, "bench", f"t{n}") for n in range(USED)]

    async def fill(self) -> None:
        size = self.size
        await self.job.run()
        for n, thread in enumerate(self.threads):
            await thread.append.aio([{"content": text()} for _ in range(PER_THREAD)])
            await self.send(f"old {n}")

        def item(n: int) -> dict[str, Any]:
            return {"thread": spread(n // PER_THREAD, size // PER_THREAD), "seq": n % PER_THREAD}

        def keyed(*columns: str) -> Callable[[int], dict[str, Any]]:
            return lambda n: dict.fromkeys(columns, spread(n, size))

        self._copy("outlive_items", size, item)
        self._copy("outlive_runs", size, keyed("key", "turn"))
        self._copy("outlive_steps", size, keyed("run"))
        self._copy("outlive_effects", size, keyed("key", "intent_key"))
        if not self._bench.on_sqlite:
            # What a server would have done by itself while it collected this many rows.
            self._connection.execute("VACUUM ANALYZE")
            self._connection.execute("CHECKPOINT")

    def _copy(self, table: str, count: int, vary: Callable[[int], dict[str, Any]]) -> None:
        cursor = self._connection.execute(f"SELECT * FROM {table} LIMIT 1")
        columns = [column[0] for column in cursor.description]
        template = dict(zip(columns, cursor.fetchall()[0], strict=True))
        rows: Iterator[Any] = (tuple((template | vary(n)).values()) for n in range(count))
        if self._bench.on_sqlite:
            cursor.execute("BEGIN")
            cursor.executemany(f"INSERT INTO {table} VALUES ({','.join('?' * len(columns))})", rows)
            cursor.execute("COMMIT")
            cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        else:
            with cursor.copy(f"COPY {table} FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)


async def append(filled: Filled, clock: Clock) -> None:
    item = {"content": text()}
    with clock(USED):
        for thread in filled.threads:
            await thread.append.aio([item])


async def tail(filled: Filled, clock: Clock) -> None:
    with clock(USED):
        for thread in filled.threads:
            found = await thread.read.aio(20)
    check(len(found) == 20, "20 items")


async def claim(filled: Filled, clock: Clock) -> None:
    runs = [await filled.job.enqueue() for _ in range(40)]
    with clock(len(runs)):
        await filled.ledger.worker(filled.job, concurrency=1).run(until_idle=True)
    check(filled.ledger.runs.get(runs[-1].id).status == "completed", "the runs to be done")


async def look_up(filled: Filled, clock: Clock) -> None:
    before = filled.sent
    with clock(USED):
        for n in range(USED):
            await filled.send(f"old {n}")
    check(filled.sent == before, "answers from the record")


async def send(filled: Filled, clock: Clock) -> None:
    with clock(USED):
        for _ in range(USED):
            await filled.send(new_name())


ROWS = {
    "append an item": append,
    "load the last 20": tail,
    "claim and finish a run": claim,
    "look up a done effect": look_up,
    "send a new effect": send,
}


async def measure(bench: Bench) -> None:
    if not bench.wants(*ROWS):
        return
    ledgers = {f"{size:,} rows": Filled(bench, size) for size in SIZES}
    for filled in ledgers.values():
        await filled.fill()
    for row, work in ROWS.items():
        if bench.wants(row):
            found = await bench.race(each(work, ledgers))
            small, large = found.values()
            bench.say(row, f"{large / small:.2f} times the cost", found)
