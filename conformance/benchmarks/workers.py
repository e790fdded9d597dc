"""Workers in processes of their own: how soon a killed run goes on, and how they add up.

With half a second of waiting in each run, one worker can finish at most twice its `concurrency` a
second.
"""

import asyncio
import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from harness import Bench, Clock, check, text

from outlive import Job, Ledger, current_run

LEASE = 3
MODEL_SECONDS, MODEL_CALLS = 0.25, 2


@contextlib.contextmanager
def child(target: Callable[..., None], database: str) -> Iterator[Connection]:
    """A fresh interpreter, which is killed on leaving."""
    spawning = multiprocessing.get_context("spawn")
    ours, theirs = spawning.Pipe()
    process = spawning.Process(target=target, args=(database, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def hanging_job(ledger: Ledger, parent: Any = None) -> Job:
    @ledger.job
    async def hang() -> None:
        await current_run().step.aio("first", text)
        parent.send(time.time())
        await asyncio.Event().wait()

    return hang


def serve_hanging(database: str, parent: Connection) -> None:
    ledger = Ledger(database, lease=LEASE)
    worker = ledger.worker(hanging_job(ledger, parent))
    parent.send("ready")
    parent.recv()
    asyncio.run(worker.run())


def start_hanging(worker: Connection) -> float:
    """The seconds from starting a ready worker until the run is past its first step."""
    started = time.time()
    worker.send("go")
    return worker.recv() - started


async def recovery(bench: Bench, row: str) -> None:
    seconds = []
    for _ in range(bench.rounds):
        database = bench.empty()
        ledger = bench.ledger(database)
        run = await hanging_job(ledger).enqueue()
        # The successor is ready at the kill, so none of the lease passes while Python starts.
        with child(serve_hanging, database) as successor:
            with child(serve_hanging, database) as first:
                first.recv(), successor.recv()
                start_hanging(first)
            seconds.append(start_hanging(successor))
        check(ledger.runs.get(run.id).attempt == 2, "a second attempt")
    lease = "" if bench.on_sqlite else f", with a lease of {LEASE} s"
    took = f"{statistics.median(seconds):.2f} s, and {max(seconds):.2f} s at worst"
    bench.say(row, f"running again after {took}{lease}")


def agent_job(ledger: Ledger, ended: list[float]) -> Job:
    async def model() -> str:
        return await asyncio.sleep(MODEL_SECONDS, text())

    @ledger.job
    async def agent() -> None:
        for _ in range(MODEL_CALLS):
            await current_run().step.aio("model", model)
        ended.append(time.time())

    return agent


def serve_on_request(database: str, parent: Connection) -> None:
    ledger, ended = Ledger(database), []
    job = agent_job(ledger, ended)
    while True:
        asyncio.run(ledger.worker(job, concurrency=parent.recv()).run(until_idle=True))
        parent.send(ended)
        ended.clear()


async def throughput(bench: Bench, row: str) -> None:
    database = bench.empty()
    job = agent_job(bench.ledger(database), [])

    async def drain(workers: list[Connection], concurrency: int, each: int, clock: Clock) -> None:
        count = len(workers) * each
        await asyncio.gather(*(job.enqueue() for _ in range(count)))
        started = time.time()
        for worker in workers:
            worker.send(concurrency)
        ended = [at for worker in workers for at in worker.recv()]
        check(len(ended) == count, "each run to be done once")
        clock.seconds.append((max(ended) - started) / count)

    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(child(serve_on_request, database)) for _ in range(4)]
        for concurrency, each in ((16, 32), (64, 128)):
            found = await bench.race(
                {str(n): partial(drain, workers[:n], concurrency, each) for n in (1, 2, 4)}
            )
            rates = ", ".join(f"{1 / seconds:.0f} with {n}" for n, seconds in found.items())
            limit = concurrency / (MODEL_SECONDS * MODEL_CALLS)
            bench.say(row, f"concurrency {concurrency} (limit {limit:g} each): runs/s {rates}")


async def measure(bench: Bench) -> None:
    if bench.wants(row := "recovery"):
        await recovery(bench, row)
    if bench.wants(row := "throughput") and not bench.on_sqlite:
        await throughput(bench, row)
