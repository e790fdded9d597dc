"""Work of one size against ten times as much: pruning, first pages, plans and polling.

The large tables hold copies of one run and one effect, and as many tombstones again. Each figure
includes the call's fixed cost. The manual's are from five rounds on a busy machine, with the tests'
PostgreSQL server, and so are these:

| | SQLite | PostgreSQL |
|---|--:|--:|
| `prune` of 200 runs and effects, divided by that of 20 | 3.6 | 5.1 |
| A plan of 300 steps with 1 KB results, divided by one of 30 | 9.9 | 4.6 |
| A replay of 200 finished sleeps, divided by one of 200 steps | 1.01 | 0.75 |

`core/tests/test_growth.py` counts the rows that lists, `prune`, `erase` and deleting a thread read.
These grow with what is stored:

- A list by `agent=`, `name=`, `kind=`, `category=` or `status="expired"` goes through the records
  that it leaves out, until its page is full.
- A list by `thread=` or `run_id=` reads that thread's or run's records.
- `threads.list` reads the open runs that are newer than the page's last thread, and with `user=`
  that user's threads.
- ADK's list of sessions reads the user's threads, or without a user the tenant's.
- `outlive find` and the console's search go through every tenant, unless one is named.
- `schedules.list` reads the tenant's schedules.
- `prune` reads old records that have to stay, and the tenant's open runs if it has old signals.
- A run that waits again and again reads its whole record at each wait.
"""

import itertools
import time
from collections.abc import Callable
from typing import Any

from harness import Bench, Clock, check, each, new_name, text
from million import spread

from outlive import current_run
from outlive.base import flow
from outlive.db.declared import metadata

STAYING = (4_000, 40_000)
DAY = 86400


class Crowded:
    """A ledger with `size` recent runs and effects, and as many tombstones of each."""

    def __init__(self, bench: Bench, size: int) -> None:
        database = bench.empty()
        self.ledger, self._numbers = bench.ledger(database), itertools.count()
        self._connection = None if bench.on_sqlite else bench.connect(database)
        self._size = size

    async def fill(self) -> "Crowded":
        send = self.ledger.effect(intent="send", name="send")(lambda: None)
        await self.ledger.job(lambda: send(), name="job").run()
        tables = (metadata.tables[f"outlive_{name}"] for name in ("runs", "effects"))
        self._models = {t: self._write(lambda tx, t=t: tx.first(t.select())) for t in tables}
        self.add(self._size, 90 * DAY, request=None, call=None)
        self.add(self._size, 0)
        if self._connection is not None:
            self._connection.execute("VACUUM ANALYZE")
        return self

    def _write(self, op: Callable[..., Any]) -> Any:
        return flow.run(self.ledger._store.write(op))

    def add(self, count: int, age: float, **columns: Any) -> None:
        made = time.time() - age

        def own(n: int) -> dict[str, Any]:
            keys = dict.fromkeys(("key", "turn", "intent_key", "run"), spread(n, 2**20))
            return keys | dict.fromkeys(("created_at", "updated_at"), made + n / 1e6) | columns

        for table, model in self._models.items():
            varied = map(own, itertools.islice(self._numbers, count))
            rows = [{c: one.get(c, old) for c, old in model._asdict().items()} for one in varied]
            self._write(lambda tx, table=table, rows=rows: tx.insert_many(table, rows))


async def prune(subject: tuple[Crowded, int], clock: Clock) -> None:
    crowded, count = subject
    crowded.add(count, 2 * DAY)
    with clock():
        removed = await crowded.ledger.prune.aio(older_than=DAY)
    check(removed.runs == removed.effects == count, "the old records to go")


async def first_page(crowded: Crowded, clock: Clock) -> None:
    with clock(5):
        for _ in range(5):
            page = await crowded.ledger.effects.list.aio()
    check(len(page) == 100, "a full page")


async def planning(count: int) -> None:
    plan = current_run().plan
    await plan.set.aio("Work", map(str, range(count)))
    for step in range(count):
        await plan.do.aio(str(step), write_up)


async def write_up() -> str:
    return text()


async def polling(input: list[Any]) -> None:
    (what, count), run = input, current_run()
    for _ in range(count):
        await (run.sleep.aio(0) if what == "waits" else run.step.aio("step", str))
    while True:
        await run.wait_for.aio(run.id)


async def measure(bench: Bench) -> None:
    async def ratio(row: str, work: Any, subjects: dict[str, Any]) -> None:
        if bench.wants(row):
            found = await bench.race(each(work, subjects))
            first, second = found.values()
            bench.say(row, f"{second / first:.2f} times the cost", found)

    ledger = bench.ledger()
    planner, poller = ledger.job(planning), ledger.job(polling)

    async def plan(count: int, clock: Clock) -> None:
        with clock():
            run = await planner.run(count)
        check(not run.plan.remaining, "the plan to be done")

    async def replay(run_id: str, clock: Clock) -> None:
        await ledger.signal.aio(run_id)
        with clock():
            run = await poller.resume(run_id)
        check(run.reason == "event", "the run to wait again")

    await ratio("a plan", plan, {f"{count} steps": count for count in (30, 300)})
    runs = {f"200 {w}": await poller.run([w, 200], run_id=new_name()) for w in ("steps", "waits")}
    await ratio("a replay", replay, {name: run.id for name, run in runs.items()})
    if bench.wants("prune ten times as many", "prune beside others", "the first page of effects"):
        few, many = [await Crowded(bench, size).fill() for size in STAYING]
        await ratio("the first page of effects", first_page, {"4,000": few, "40,000": many})
        await ratio("prune beside others", prune, {"4,000": (few, 20), "40,000": (many, 20)})
        await ratio("prune ten times as many", prune, {"20": (few, 20), "200": (few, 200)})
