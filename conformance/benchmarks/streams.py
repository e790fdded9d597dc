"""Live events: how soon text reaches another process, what idle readers cost, and what stays.

Idle readers each wait on a queued run of their own. One alone polls ten times a second, for 1% of a
core, and a thousand together poll under six times a second.

After 30 streamed turns of 2 KB in the Agents SDK, the rows hold 1.005 times the bytes that they
would without readers. A message that no model has made, such as one that a graph's node writes, is
stored once more for readers, deflated.
"""

import asyncio
import multiprocessing
import statistics
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from harness import Bench, check, text

from outlive import Durable, Ledger
from outlive.adapter import flow, store_of
from outlive.db.declared import metadata
from outlive_conformance import harnesses
from outlive_conformance.protocol import Blueprint, Message

PIECES, PER_SECOND, READERS, IDLE_SECONDS, TURNS = 200, 50, 1000, 5, 30


def agent_of(ledger: Ledger, pieces: Any, reply: Any = text, **settings: Any) -> Durable:
    async def model(shown: Sequence[Message]) -> Message:
        return Message("model", reply())

    blueprint = Blueprint("chat", model, (), pieces=pieces)
    return harnesses.load("openai-agents").durable(blueprint, ledger, **settings)


def work(url: str, beside: int) -> None:
    async def stamps(_: str) -> AsyncIterator[str]:
        for _count in range(PIECES):
            await asyncio.sleep(1 / PER_SECOND)
            yield f"{time.monotonic()} "  # one clock for all of a machine's processes

    with Ledger(url) as ledger:
        worker = ledger.worker(agent_of(ledger, stamps, live=True), concurrency=beside + 1)
        asyncio.run(worker.run(until_idle=True))


async def latency(bench: Bench, row: str) -> None:
    for beside in (0, 31):
        ledger = bench.ledger(url := bench.empty())
        runs = [await agent_of(ledger, None).enqueue("Go") for _ in range(beside + 1)]
        worker = multiprocessing.get_context("spawn").Process(target=work, args=(url, beside))
        worker.start()
        delays: list[float] = []

        async def read(id: str, ledger: Ledger = ledger, delays: list[float] = delays) -> None:
            async for event in ledger.runs.events(id):
                if event.kind == "discard":  # the stamps are not the reply that is recorded
                    return
                delays += (time.monotonic() - float(stamp) for stamp in event.text.split())

        await asyncio.gather(*(read(run.id) for run in runs))
        await asyncio.to_thread(worker.join)
        check(len(delays) > 0.9 * PIECES * len(runs), "the pieces to arrive")
        median, worst = statistics.median(delays), statistics.quantiles(delays, n=100)[-1]
        about = f"median {median * 1e3:.0f} ms, 99th percentile {worst * 1e3:.0f} ms"
        bench.say(row, f"{len(runs)} at once, each with a reader: {about}")


async def idle(bench: Bench, row: str) -> None:
    found = {}
    for count in (1, READERS):
        ledger = bench.ledger()
        job = ledger.job(name="job")(lambda: None)
        runs = [await job.enqueue() for _ in range(count)]
        readers = [asyncio.ensure_future(anext(aiter(ledger.runs.events(run.id)))) for run in runs]
        await asyncio.sleep(IDLE_SECONDS)  # each has had its own first look by then
        backend: Any = store_of(ledger).database.backend
        reads, read = [], backend.read
        backend.read = lambda *args, read=read, reads=reads: reads.append(1) or read(*args)
        began = time.process_time()
        await asyncio.sleep(IDLE_SECONDS)
        found[count], busy = len(reads) / IDLE_SECONDS, (time.process_time() - began) / IDLE_SECONDS
        await ledger.worker(job).run(until_idle=True)
        check(len(await asyncio.gather(*readers)) == count, "every reader to wake")
        bench.say(
            row,
            f"{count:,} of as many runs: {found[count]:.1f} polls a second, {busy:.1%} of a core",
        )
    bench.say(row, f"{READERS:,} poll {found[READERS] / found[1]:.2f} times as often as one")


def stored(ledger: Ledger) -> tuple[int, int]:
    """The bytes in all rows, and those of them that are there only for readers of events."""
    total = for_readers = 0
    for table in metadata.tables.values():
        for found in flow.run(store_of(ledger).read(lambda tx, t=table: tx.all(t.select()))):  # type: ignore[misc]
            for name, value in found._asdict().items():
                size = len(value) if isinstance(value, str | bytes) else 8 * (value is not None)
                total += size
                is_ours = table.name == "outlive_drafts" or name in ("said", "watched", "drafted")
                for_readers += size * is_ours
    return total, for_readers


async def bytes_left(bench: Bench, row: str) -> None:
    async def pieces(reply: str) -> AsyncIterator[str]:
        for start in range(0, len(reply), 100):
            await asyncio.sleep(1 / PER_SECOND)
            yield reply[start : start + 100]

    ledger = bench.ledger()
    agent, drafted = agent_of(ledger, pieces, live=True), 0
    async with ledger.worker(agent):
        for _ in range(TURNS):
            run = await agent.enqueue(text(), thread="chat")
            drafted += sum([event.kind == "text" async for event in ledger.runs.events(run.id)])
    check(drafted > 3 * TURNS, "the replies to come in pieces")
    total, for_readers = stored(ledger)
    ratio, each = total / (total - for_readers), for_readers // TURNS
    bench.say(row, f"{ratio:.3f} times the bytes without events: {each} more for each turn")


async def measure(bench: Bench) -> None:
    for row, part in {"latency": latency, "idle readers": idle, "bytes": bytes_left}.items():
        if bench.wants(row):
            await part(bench, row)
