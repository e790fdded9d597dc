"""What a worker keeps: nothing for runs that wait, and nothing of runs that it has done.

Threads, tasks and open files are counted beside 0, 1,000 and 10,000 waiting runs. Each time they
are 10, 2 and 18 on SQLite, and 9, 2 and 14 on PostgreSQL.
"""

import asyncio
import gc
import os
import resource
import sys
import threading

from harness import Bench, Clock, check, each, text

from outlive import Job, current_run

WAITING, RUNS = 10_000, 20_000


async def task(waits: bool) -> None:
    if waits:
        await current_run().wait_for.aio("an event that never comes")
    await current_run().step.aio("step", text)


async def enqueue(job: Job, count: int, *, waits: bool = False) -> str:
    for left in range(count, 0, -100):
        runs = await asyncio.gather(*(job.enqueue(waits) for _ in range(min(left, 100))))
    return runs[-1].id


async def drain(job: Job, clock: Clock) -> None:
    last = await enqueue(job, 200)
    with clock(200):
        await job.ledger.worker(job).run(until_idle=True)
    check(job.ledger.runs.get(last).status == "completed", "the runs to be done")


async def reach(job: Job, run_id: str, status: str) -> None:
    while (await job.ledger.runs.get.aio(run_id)).status != status:
        await asyncio.sleep(0.1)


async def waiting(bench: Bench, row: str) -> None:
    jobs = {}
    for count in (0, WAITING // 10, WAITING):
        job = jobs[f"{count:,} waiting"] = bench.ledger().job(task)
        if count:
            last = await enqueue(job, count, waits=True)
            await job.ledger.worker(job).run(until_idle=True)
            check(job.ledger.runs.get(last).status == "waiting", "the runs to wait")
        job.ledger.close()
    for name, job in jobs.items():
        with job.ledger:
            async with job.ledger.worker(job):
                await asyncio.sleep(3)  # the last worker's heartbeat has ended by then
                threads, tasks = threading.active_count(), len(asyncio.all_tasks())
                files = len(os.listdir("/dev/fd"))
        bench.say(row, f"{name}: {threads} threads, {tasks} tasks, {files} files and sockets")
    found = await bench.race(each(drain, jobs))
    none, *_, most = found.values()
    bench.say(row, f"a run costs {most / none:.2f} times as much beside {WAITING:,}", found)


async def memory(bench: Bench, row: str) -> None:
    job = bench.ledger().job(task)
    async with job.ledger.worker(job):
        for done in range(RUNS // 10, RUNS + 1, RUNS // 10):
            await reach(job, await enqueue(job, RUNS // 10), "completed")
            if done in (RUNS // 10, RUNS):
                gc.collect()
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
                megabytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
                blocks = f"{sys.getallocatedblocks():,} live blocks"
                bench.say(row, f"after {done:,} runs, a peak of {megabytes:.1f} MB and {blocks}")
    job.ledger.close()


async def measure(bench: Bench) -> None:
    # Memory first, while the process has freed nothing that could hide a leak.
    for row, work in {"memory": memory, "waiting runs": waiting}.items():
        if bench.wants(row):
            await work(bench, row)
