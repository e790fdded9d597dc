"""That a backlog slows no claim and starves no tenant, and that children cost by their number.

A claim is timed with its run, in a worker with one slot, also under `Limit(running=4,
per="tenant")`. Behind one tenant's backlog, another tenant's run is the second to be claimed.

The manual's figures are from five rounds, and its children are each started and awaited in turn. On
SQLite the ratio is 0.94 if all are started first, and 0.91 if each then waits and they are taken as
they end. Those two were not measured on PostgreSQL.
"""

import asyncio
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from harness import Bench, Clock, check

from outlive import Job, Limit, current_run

BACKLOG, CLAIMS = 10_000, 100


class Shop:
    """One agent with one slot, so that each run is a claim of its own."""

    def __init__(self, bench: Bench, limits: list[Limit]) -> None:
        self.tenants: list[str] = []
        self.is_enough: Callable[[], bool] = lambda: True
        self.job = bench.ledger().job(self._serve, name="serve", limits=limits)
        self.worker = self.job.ledger.worker(self.job, concurrency=1)

    async def _serve(self) -> None:
        self.tenants.append(current_run().tenant)
        if self.is_enough():
            self.worker.stop()

    async def enqueue(self, count: int, tenant: str) -> None:
        for left in range(count, 0, -100):
            await asyncio.gather(*(self.job.enqueue(tenant=tenant) for _ in range(min(left, 100))))

    async def serve_until(self, is_enough: Callable[[], bool]) -> int:
        self.tenants, self.is_enough = [], is_enough
        await self.worker.run()
        return len(self.tenants)

    async def claims(self, clock: Clock) -> None:
        with clock(CLAIMS):
            served = await self.serve_until(lambda: len(self.tenants) == CLAIMS)
        check(served == CLAIMS, "each claim to be made")
        await self.enqueue(CLAIMS, "big")


async def claims(bench: Bench, row: str, limits: list[Limit]) -> None:
    short, long = Shop(bench, limits), Shop(bench, limits)
    await short.enqueue(CLAIMS, "big")
    await long.enqueue(BACKLOG, "big")
    await long.enqueue(1, "small")
    place = await long.serve_until(lambda: "small" in long.tenants)
    found = await bench.race({"emptying": short.claims, f"{BACKLOG:,} queued": long.claims})
    few, many = found.values()
    line = f"a run costs {many / few:.2f} times as much behind {BACKLOG:,}"
    bench.say(row, f"{line}; another tenant's is claim number {place}", found)


def fan_out(child: Job, how: str, count: int) -> int:
    run = current_run()
    children: Any = (run.start(child, n) for n in range(count))
    if how != "one by one":
        children = list(children) if how == "in order" else run.as_completed(children)
    return sum(one.result() for one in children)


async def children(bench: Bench, row: str, how: str, naps: bool) -> None:
    ledger, ids = bench.ledger(), map(str, itertools.count())

    @ledger.job
    async def child(n: int) -> int:
        if naps:  # each one waits, and is woken at a time of its own
            await current_run().sleep.aio(n / 1000)
        return 1

    parent = ledger.job(partial(fan_out, child, how), name="parent")

    async def tree(count: int, clock: Clock) -> None:
        run = await parent.enqueue(count, run_id=next(ids))
        with clock(count):
            await ledger.worker(parent, child).run(until_idle=True)
        check(ledger.runs.get(run.id).output == count, "every child's result")

    found = await bench.race({f"{n:,} children": partial(tree, n) for n in (100, 1000)})
    few, many = found.values()
    bench.say(row, f"a child costs {many / few:.2f} times as much among 1,000 as among 100", found)


async def measure(bench: Bench) -> None:
    rows = {
        "claims": partial(claims, limits=[]),
        "claims under a limit": partial(claims, limits=[Limit(running=4, per="tenant")]),
        "children one by one": partial(children, how="one by one", naps=False),
        "children in order": partial(children, how="in order", naps=False),
        "children that wait, as they end": partial(children, how="as they end", naps=True),
    }
    for row, work in rows.items():
        if bench.wants(row):
            await work(bench, row)
