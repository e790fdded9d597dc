"""What Outlive does not do to its host: load a framework, or hold up the event loop."""

import asyncio
import subprocess
import sys

import pytest
from loop_watch import Watch

from outlive import Ledger, current_run
from outlive.history.transcripts import Transcript

UNWANTED = {
    *("google.adk", "agents", "openai", "langgraph", "langchain", "langchain_core"),
    *("outlive_adk", "outlive_openai_agents", "outlive_langgraph"),
    # These are slow to import, and not everyone needs them.
    *("alembic", "cryptography", "opentelemetry", "psycopg", "rich", "typer"),
    *("sqlalchemy.dialects.postgresql", "sqlalchemy.dialects.sqlite"),
}


def test_importing_outlive_loads_no_framework_and_nothing_else_that_is_slow():
    program = "import sys; from outlive import *; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "outlive.ledger" in loaded
    assert loaded & UNWANTED == set()


@pytest.fixture
def watch():
    previous, watch = sys.getprofile(), Watch()
    yield watch
    sys.setprofile(previous)


async def test_no_async_call_does_io_on_the_event_loop(url, watch):
    sys.setprofile(watch)
    async with Ledger(url) as ledger:  # connecting, migrating and closing are watched too

        @ledger.effect(intent="send:{name}", approval=True)
        async def send(name):
            return name

        @ledger.effect
        def send_sync():
            return "sent"

        @ledger.job
        async def job():
            await current_run().step.aio("think", str)
            return await send("mail"), await current_run().wait_for.aio("go")

        transcript = Transcript(ledger._store, "test", "t")
        await asyncio.gather(*(transcript.append.aio([n]) for n in range(10)))
        assert len(await transcript.read.aio()) == 10
        await ledger.memory.remember.aio("Likes tea", user="ann")
        assert await ledger.memory.recall.aio("tea", user="ann")
        assert (await ledger.job(lambda: send_sync(), name="sync").run()).output == "sent"
        run = await job.run(user="ann")
        await ledger.waits.approve.aio(run.waits[0].id, by="ann")
        await ledger.signal.aio("go", 1)
        await ledger.worker(job).run(until_idle=True)
        assert (await job.resume(run.id)).output == ("mail", 1)
        assert [step async for step in ledger.runs.follow(run.id)]
        assert len(await ledger.effects.list.aio()) == 2
        await ledger.erase.aio(user="ann")
        await ledger.prune.aio(older_than=0)
    assert watch.seen == set()


def test_the_watch_notices_a_blocking_read_and_a_blocking_write(ledger, watch):
    for call in (ledger.runs.list, lambda: ledger.signal("go")):
        call()
        sys.setprofile(watch)
        call()
        sys.setprofile(None)
        assert watch.seen
        watch.seen.clear()
