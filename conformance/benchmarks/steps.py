"""Steps, jobs and effects, against DBOS. Each step and effect returns 1 KB.

A job and an effect are bound by Python, and no one function stands out. On PostgreSQL they take
these, which `core/tests/test_guessing.py` pins:

| | Commits | Round trips | Statements |
|---|--:|--:|--:|
| A step | 1 | 1 | 8 |
| An effect with an intent | 2 | 2 | 24 |
| A one-step job | 3 | 3 | 35 |

A run on a named thread takes one more round trip, to read whose turn it is. So does every write
while the ledger has a notice handler or is encrypted, and then an encrypted entry in the journal
takes another. After a [wrong guess][outlive.db.guessing], that kind of write reads first for ten
minutes. For LangGraph's checkpoints that is usual in a graph with subgraphs.
"""

import asyncio
from collections.abc import Awaitable, Callable

import dbos_peer
from bare import Bare
from dbos import DBOS
from harness import BARE, OUTLIVE, Bench, Clock, Contender, check, new_name, text

from outlive import current_run

STEPS, JOBS = 200, 50
RESULT = text()


async def produce() -> str:
    return RESULT


def produce_sync() -> str:
    return RESULT


dbos_step = DBOS.step()(produce)
dbos_step_sync = DBOS.step()(produce_sync)


@DBOS.workflow()
async def workflow(steps: int) -> str:
    for _ in range(steps):
        result = await dbos_step()
    return result


@DBOS.workflow()
def workflow_sync(steps: int) -> str:
    for _ in range(steps):
        result = dbos_step_sync()
    return result


async def recorded(steps: int) -> str:
    for _ in range(steps):
        result = await current_run().step.aio("produce", produce)
    return result


def recorded_sync(steps: int) -> str:
    for _ in range(steps):
        result = current_run().step("produce", produce_sync)
    return result


def timed(start: Callable[[int], Awaitable[str]], runs: int, steps: int) -> Contender:
    async def work(clock: Clock) -> None:
        with clock(runs * steps):
            for _ in range(runs):
                result = await start(steps)
        check(result == RESULT, "the step's result")

    return work


async def measure(bench: Bench) -> None:
    ledger = bench.ledger()
    await dbos_peer.launch(bench)

    @ledger.effect(intent="send:{name}")
    async def send(name: str) -> str:
        return RESULT

    async def guarded(steps: int) -> str:
        for _ in range(steps):
            result = await send(new_name())
        return result

    def job(fn: Callable[[int], object]) -> Callable[[int], Awaitable[str]]:
        durable = ledger.job(fn)

        async def start(steps: int) -> str:
            return (await durable.run(steps)).output

        return start

    async def workflow_in_thread(steps: int) -> str:
        return await asyncio.to_thread(workflow_sync, steps)

    bare = Bare(bench)
    for row, ours, theirs, shape, commits in [
        ("a recorded step", recorded, workflow, (1, STEPS), 1),
        ("a one-step job", recorded, workflow, (JOBS, 1), 3),
        ("a guarded effect", guarded, workflow, (1, STEPS), 2),
        ("a step in a sync function", recorded_sync, workflow_in_thread, (1, STEPS), 1),
    ]:
        contenders = {OUTLIVE: timed(job(ours), *shape), "DBOS": timed(theirs, *shape)}
        await bench.compare(row, contenders | {BARE: bare.commits(commits)})
