"""What a durable run adds to a turn, and the bytes of a turn, beside the released code.

Two versions of Outlive cannot share a process, so each has a child of its own that runs `chats`.

These are the figures of release 0.1, on SQLite / PostgreSQL:

| A turn | Durable adds, ms | Durable, KB |
|---|--:|--:|
| ADK | 6.3 / 7.9 | 10.6 / 10.6 |
| Agents SDK | 4.7 / 7.1 | 10.5 / 10.7 |
| LangGraph | 6.6 / 6.3 | 14.1 / 14.7 |

Beyond a one-step job's cost, a durable turn pays for the adapter's wiring, the record of the reply,
and a read before each model call for revocations and for readers who want its text.

A run keeps the message twice (its input, and history) and the reply three times (its step, its
outcome, and history), each compressed unless the ledger has keys. LangGraph adds three checkpoints
of about 1 KB. Sizes are also printed for the first 30 turns. On SQLite they are much the same. On
PostgreSQL a durable turn then takes 17 to 23 KB, since each table's first pages weigh on a short
chat, and no vacuum has yet freed old versions of rows.
"""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from harness import Bench, Clock, check, new_name

RELEASE = "d4c6b5f508c6841d3949bb0811d8a2bf0a206b89"
TODAY, RELEASED = "today", "released"
FRAMEWORKS = {
    "ADK": "adk",
    "OpenAI": "openai_agents",
    "LangGraph": "langgraph",
    "Agent Framework": "agent_framework",
    "Pydantic AI": "pydantic_ai",
}
WAYS = ("store", "durable")
TURNS = 10
USUAL, LONG = 30, 300
HERE = Path(__file__).resolve().parent

Talk = Callable[[str, str, Sequence[str]], Awaitable[None]]
"""On a database and in a way, takes a turn on each of the threads."""


def trees(bench: Bench) -> dict[str, Path]:
    """The source of each version."""
    today = HERE.parents[1]
    folder = bench.enter_context(tempfile.TemporaryDirectory())
    try:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=today)
    except (OSError, subprocess.CalledProcessError):
        print(f"  Today's code only: the released code needs a clone with commit {RELEASE[:7]}.")
        return {TODAY: today}
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return {TODAY: today, RELEASED: Path(folder)}


@contextlib.asynccontextmanager
async def child(tree: Path, framework: str) -> AsyncIterator[Talk]:
    path = [HERE, tree / "core", tree / "adapters" / framework, tree / "conformance"]
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "chats", framework),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    requests, answers = process.stdin, process.stdout
    assert requests and answers

    async def talk(database: str, way: str, threads: Sequence[str]) -> None:
        requests.write(json.dumps([database, way, threads]).encode() + b"\n")
        check(await answers.readline(), "the child to take its turns")

    try:
        imported = Path((await answers.readline()).decode())
        check(imported.is_relative_to(tree / "core"), f"the child to import Outlive from {tree}")
        yield talk
    finally:
        requests.close()
        await process.wait()


async def chat(talk: Talk, database: str, way: str, clock: Clock) -> None:
    threads = [new_name() for _ in range(3)] * TURNS
    with clock(len(threads)):
        await talk(database, way, threads)


async def time_added(bench: Bench, row: str, talks: Mapping[str, Talk]) -> None:
    contenders = {}
    for version, talk in talks.items():
        database = bench.empty()
        contenders |= {f"{version}, {way}": partial(chat, talk, database, way) for way in WAYS}
    found = await bench.race(contenders)
    adds = {one: found[f"{one}, durable"] - found[f"{one}, store"] for one in talks}
    line = f"adds {adds[TODAY] * 1e3:.1f} ms"
    if RELEASED in adds:
        ratio = adds[RELEASED] / adds[TODAY]
        line += f"; released {adds[RELEASED] * 1e3:.1f} ms, {ratio:.2f}x"
    bench.say(row, line, found)


async def bytes_a_turn(bench: Bench, talk: Talk, way: str) -> tuple[float, float]:
    """Over the usual chat, and over the long one."""
    database = bench.empty()
    await talk(database, way, [])
    grown = bench.meter(database)
    await talk(database, way, ["long"] * USUAL)
    usual = grown() / USUAL
    await talk(database, way, ["long"] * (LONG - USUAL))
    return usual, grown() / LONG


async def bytes_stored(bench: Bench, row: str, talks: Mapping[str, Talk], way: str) -> None:
    # Nothing is timed here, so the versions need not take turns.
    sizes = await asyncio.gather(*(bytes_a_turn(bench, talk, way) for talk in talks.values()))
    (usual, long), *released = sizes
    line = f"{usual:,.0f} over {USUAL} turns, {long:,.0f} over {LONG}"
    for usual_then, long_then in released:
        ratio = long_then / long
        line += f"; released {usual_then:,.0f} and {long_then:,.0f}, {ratio:.2f}x over {LONG}"
    bench.say(row, line)


async def measure(bench: Bench) -> None:
    versions = trees(bench)
    for name, framework in FRAMEWORKS.items():
        rows = {f"{name}: a durable run": time_added}
        rows |= {f"{name}: bytes a turn, {way}": partial(bytes_stored, way=way) for way in WAYS}
        if not bench.wants(*rows):
            continue
        async with contextlib.AsyncExitStack() as children:
            talks = {
                version: await children.enter_async_context(child(tree, framework))
                for version, tree in versions.items()
                if (tree / "adapters" / framework).exists()
            }
            for row in filter(bench.wants, rows):
                await rows[row](bench, row, talks)
