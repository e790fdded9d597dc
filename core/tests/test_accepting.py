"""What is decided before a run starts."""

import asyncio
import functools

import pytest

from outlive import RunConflict, ThreadOwnedByAnother, UsageError
from outlive.adapter import current_attempt
from outlive.base import flow
from outlive.history import threads


async def test_a_stream_is_accepted_or_refused_before_its_first_event(ledger):
    go = asyncio.Event()

    @ledger.job
    async def work(text):
        await go.wait()
        current_attempt().emit(text)

    stream = await work.stream("a", run_id="r").start()
    assert (await ledger.runs.get.aio("r")).status == "running"
    with pytest.raises(RunConflict):
        await work.stream("b", run_id="r").start()
    go.set()
    assert ([event async for event in stream], stream.run.status) == (["a"], "completed")


@pytest.mark.parametrize("stranger", ["bob", None])
def test_a_run_cannot_take_a_thread_whose_history_is_another_users(ledger, stranger):
    agent = ledger.job(lambda: None, name="agent")
    agent.framework = "some-framework"
    anns = threads.ThreadRef("default", agent.framework, "t", "ann")
    flow.run(ledger._store.write(lambda tx: threads.create(tx, anns)))
    with pytest.raises(ThreadOwnedByAnother):
        agent.run_sync(thread="t", user=stranger)
    assert agent.run_sync(thread="t", user="ann").status == "completed"


def test_a_job_that_no_input_could_call_is_refused_when_it_is_declared(sqlite_ledger):
    def pay(month, name, *, bank, dry=False): ...

    with pytest.raises(UsageError, match=r"one input.*name, bank"):
        sqlite_ledger.job(pay)
    job = sqlite_ledger.job(pay, options=lambda run: {"name": "ann", "bank": "b"})
    supplied = functools.wraps(pay)(lambda month: pay(month, "ann", bank="b"))
    for each in (job, sqlite_ledger.job(supplied)):
        assert each.run_sync("May").status == "completed"
