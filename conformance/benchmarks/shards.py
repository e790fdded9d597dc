"""What shards cost: an idle worker's load, how soon it finds a run, and a write.

The idle worker serves one job, and is watched for ten seconds. The `enqueue` comes through another
ledger object, and the empty job is run for each of 200 tenants in turn.
"""

import asyncio
import statistics
import time

from harness import Bench, Clock, check, new_name

from outlive import Ledger
from outlive.db import shard_activity
from outlive.db.pipeline import Pipeline

SHARDS = 64
IDLE_SECONDS = 10


def server_seconds(bench: Bench, url: str) -> float:
    """The processor time of this database's backends, which run on this machine."""
    connection = bench.connect(url)
    listed = (
        "SELECT pid FROM pg_stat_activity "
        "WHERE datname = current_database() AND pid <> pg_backend_pid()"
    )
    total = 0
    for (pid,) in connection.execute(listed).fetchall():
        with open(f"/proc/{pid}/schedstat") as file:
            total += int(file.read().split()[0])
    connection.close()
    return total / 1e9


async def idle(bench: Bench, url: str) -> dict[str, float]:
    """For each second."""
    ledger = bench.ledger(url)
    job = ledger.job(name="job")(lambda _: None)
    sent, flush = [], Pipeline.flush

    def count(self: Pipeline) -> None:
        sent.extend([len(self._queued)] if self._queued else [])
        flush(self)

    async with ledger.worker(job):
        await asyncio.sleep(shard_activity.SPAN + 2)  # its start has written to the first shard
        server, own = server_seconds(bench, url), time.process_time()
        Pipeline.flush = count
        await asyncio.sleep(IDLE_SECONDS)
        Pipeline.flush = flush
        own, server = time.process_time() - own, server_seconds(bench, url) - server
    await ledger.close.aio()
    found = {"round trips": len(sent), "statements": sum(sent)}
    found |= {"ms of its processor": own * 1e3, "ms of the server's": server * 1e3}
    return {name: value / IDLE_SECONDS for name, value in found.items()}


async def pickup(bench: Bench, url: str) -> float:
    """From an `enqueue` through another ledger object, as from another process, to the start."""
    ledger, started = bench.ledger(url), asyncio.Queue()

    @ledger.job(name="job")
    async def job(_: object) -> None:
        started.put_nowait(time.perf_counter())

    theirs, waits = bench.ledger(url).job(name="job")(lambda _: None), []
    async with ledger.worker(job):
        await asyncio.sleep(shard_activity.SPAN + 1)
        for number in range(20):
            await asyncio.sleep(0.0125 * number)  # at every phase of the poll
            began = time.perf_counter()
            await theirs.enqueue(tenant=new_name())
            waits.append(await started.get() - began)
    return statistics.median(waits)


async def measure(bench: Bench) -> None:
    if bench.on_sqlite:
        return
    urls = {1: bench.empty(), SHARDS: bench.empty()}
    with Ledger(urls[SHARDS], shards=SHARDS) as ledger:
        began = time.perf_counter()
        ledger.runs.list()
        bench.say("setup", f"{SHARDS} shards in {time.perf_counter() - began:.0f} s")
    if bench.wants(row := "idle worker"):
        one, many = [await idle(bench, url) for url in urls.values()]
        for name, base in one.items():
            check(base, f"an idle worker to use some {name}")
            about = f"{many[name]:.1f} against {base:.1f}: {many[name] / base:.2f}x"
            bench.say(row, f"{name} a second, {about}")
    if bench.wants(row := "pickup"):
        one, many = [await pickup(bench, url) for url in urls.values()]
        bench.say(row, f"median {many * 1e3:.0f} ms against {one * 1e3:.0f} ms")
    if bench.wants(row := "a run"):

        def runs(url: str):
            job = bench.ledger(url).job(name="job")(lambda _: None)

            async def work(clock: Clock) -> None:
                with clock(200):
                    for number in range(200):
                        await job.run(tenant=f"t{number}")

            return work

        found = await bench.race({f"{count} shards": runs(url) for count, url in urls.items()})
        one, many = found.values()
        bench.say(row, f"for one of 200 tenants in turn, {many / one:.2f} times as long", found)
