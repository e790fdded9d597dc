"""`ledger.runs.events` and `stream`, on every adapter."""

import asyncio
import contextlib
import itertools
import multiprocessing
import os
import signal

import pytest
from desk import Desk, completed, use, words
from reading import outline, page, rows

from outlive import Ledger, RunConflict, current_run
from outlive.adapter import current_attempt

pytestmark = pytest.mark.slow

ANSWER = "Finished. receipt for mail"


async def until(events, test):
    """The events up to the one after which `test` holds of them."""
    seen = []
    async with asyncio.timeout(20):
        async for event in events:
            seen.append(event)
            if test(seen):
                return seen
    raise AssertionError(seen)


def has_ended(seen):
    return seen[-1].kind == "end"


def stalling(gate):
    async def pieces(text):
        async for word in words(text):
            yield word
            await gate.wait()

    return pieces


async def enqueue(desk, agent, *rounds):
    desk.script("Go", *rounds)
    await agent.enqueue("Go", thread="t1", user="ann", run_id="r1")


def test_a_run_that_has_ended_gives_its_events_from_any_cursor(desk):
    agent = desk.agent(desk.effect("mail"), desk.sender("look"))
    completed(desk.start(agent, use("look", what="up"), use("mail")))
    events = list(desk.ledger.runs.events("r1"))
    assert outline(events) == [
        *[("tool_call", "look"), ("tool_result", "look")],
        *[("tool_call", "mail"), ("tool_result", "mail")],
        *[("text_end", None), ("end", "completed")],
    ]
    calls = [event for event in events if event.call]
    assert calls[0].call.args == {"what": "up"}
    assert (calls[1].call.id, calls[1].result) == (calls[0].call.id, "receipt for look")
    assert page(events) == [events[-1].run.text] == ["Finished. receipt for look receipt for mail"]
    for position, event in enumerate(events):
        assert list(desk.ledger.runs.events("r1", after=event.cursor)) == events[position + 1 :]


async def test_text_comes_while_a_worker_has_half_of_it_and_a_cursor_outlives_the_run(desk):
    desk.pieces = stalling(gate := asyncio.Event())
    agent, runs = desk.agent(desk.effect("mail")), desk.ledger.runs
    await enqueue(desk, agent, use("mail"))
    assert [event async for event in runs.events("r1", until="now")] == []
    async with desk.ledger.worker(agent, poll=0.01):
        first = await until(runs.events("r1"), page)
        assert page(first) == ["Finished. "]
        assert [e async for e in runs.events("r1", after=first[-1].cursor, until="now")] == []
        gate.set()
        live = await until(runs.events("r1", after=first[-1].cursor), has_ended)
    late = [event async for event in runs.events("r1", after=first[-1].cursor)]
    assert page(first + live) == page(first + late) == [ANSWER]
    assert outline(live) == outline(late) == [("text_end", None), ("end", "completed")]
    assert rows(desk.ledger, "outlive_drafts") == []
    assert (await desk.ledger.usage.total.aio(run_id="r1")).model_calls == 2


def test_the_model_of_a_run_that_nobody_reads_is_not_asked_to_stream(desk):
    desk.pieces = None
    completed(desk.start(desk.agent()))


def test_a_run_ends_alike_and_is_billed_alike_if_its_model_streams(desk):
    streamed = []
    desk.pieces = lambda text: streamed.append(text) or words(text)
    endings = []
    for name, live in (("plain", None), ("live", True)):
        agent = desk.agent(desk.effect("mail"), live=live)
        run = completed(desk.start(agent, use("mail"), run_id=name, thread=name))
        said = [(m.role, m.text) for m in desk.ledger.threads.messages(name)]
        endings.append((run.text, type(run.output), said, desk.ledger.usage.total(run_id=name)))
    assert endings[0] == endings[1]
    assert [text for text in streamed if text] == [ANSWER]


@pytest.mark.parametrize("approved", [True, False])
@pytest.mark.parametrize("gated", [True, False])
async def test_a_reader_stays_through_a_wait(desk, approved, gated):
    tool = desk.sender("mail") if gated else desk.effect("mail", approval=True)
    agent, waits = desk.agent(tool, gated=["mail"] * gated), desk.ledger.waits
    await enqueue(desk, agent, use("mail"))
    events = desk.ledger.runs.events("r1")
    async with desk.ledger.worker(agent, poll=0.01):
        first = await until(events, lambda seen: seen[-1].status == "waiting")
        [wait] = first[-1].run.waits
        await (waits.approve if approved else waits.reject).aio(wait, by="ann")
        seen = first + await until(events, has_ended)
    assert outline(seen) == [
        *[("tool_call", "mail"), ("wait", "mail"), ("tool_result", "mail")],
        *[("text_end", None), ("end", "completed")],
    ]
    assert [event.result for event in seen if event.result] == desk.heard()
    assert page(seen) == [seen[-1].run.text]


async def test_half_a_reply_that_an_error_cuts_off_is_discarded(desk):
    tries, gate = itertools.count(), asyncio.Event()

    async def pieces(text):
        if next(tries) == 0:
            yield "Fin"
            await gate.wait()
            raise ConnectionError("reset")
        yield text

    desk.pieces = pieces
    agent = desk.agent(live=True, retries=1, backoff=0)
    await enqueue(desk, agent)
    events = desk.ledger.runs.events("r1")
    async with desk.ledger.worker(agent, poll=0.01):
        first = await until(events, page)
        gate.set()
        rest = await until(events, has_ended)
    assert [kind for kind, _ in outline(rest)] == ["discard", "text_end", "end"]
    assert (page(first), page(first + rest)) == (["Fin"], ["Finished."])


def _work_until_killed(framework, url):
    async def work():
        desk = Desk(framework, Ledger(url, lease=1))
        desk.script("Go", use("mail"))
        desk.pieces = stalling(asyncio.Event())
        agent = desk.agent(desk.effect("mail"))
        await desk.ledger.worker(agent, poll=0.01).run()

    asyncio.run(work())


def test_half_a_reply_that_a_kill_loses_is_discarded(desk, url):
    agent, runs = desk.agent(desk.effect("mail")), desk.ledger.runs
    asyncio.run(enqueue(desk, agent, use("mail")))
    assert list(runs.events("r1", until="now")) == []
    fork = multiprocessing.get_context("fork")
    worker = fork.Process(target=_work_until_killed, args=(desk.framework, url))
    worker.start()
    try:
        first = asyncio.run(until(runs.events("r1"), page))
    finally:
        os.kill(worker.pid, signal.SIGKILL)
        worker.join()
    completed(desk.resume(agent))
    rest = list(runs.events("r1", after=first[-1].cursor))
    assert [kind for kind, _ in outline(rest)] == ["discard", "text_end", "end"]
    assert (page(first), page(first + rest)) == (["Finished. "], [ANSWER])
    assert outline(first) == [("tool_call", "mail"), ("tool_result", "mail")]
    assert desk.sent == []  # the worker had sent it
    assert rows(desk.ledger, "outlive_drafts") == []


def test_an_agent_inside_a_tool_is_heard_only_through_that_tools_result(desk):
    inner = desk.blueprint(desk.sender("look"), name="expert")
    desk.script("Check", use("look"))
    agent = desk.agent(agents=[inner], live=True)
    run = completed(desk.start(agent, use("expert", request="Check")))
    events = list(desk.ledger.runs.events("r1"))
    assert outline(events)[:-2] == [("tool_call", "expert"), ("tool_result", "expert")]
    assert page(events) == [run.text]


def test_what_readers_are_told_adds_little_to_the_record(desk):
    long = " ".join(f"{n * 7919 % 10007}" for n in range(600))
    agent = desk.agent(desk.sender("look"), live=True)
    run = completed(desk.start(agent, use("look", what=long)))
    assert page(desk.ledger.runs.events("r1")) == [run.text]
    told = [len(row.said) for row in rows(desk.ledger, "outlive_steps") if row.said]
    assert len(told) == 3 and max(told) < 200 < len(long) / 10


async def test_a_resume_streams(desk):
    agent = desk.agent(desk.effect("mail", approval=True))
    run = await asyncio.to_thread(desk.start, agent, use("mail"))
    await desk.ledger.waits.approve.aio(run.waits[0], by="ann")
    stream = agent.resume_stream("r1")
    assert [event async for event in stream]
    assert (completed(stream.run).text, desk.sent) == (ANSWER, ["mail"])


@pytest.mark.parametrize("began", ["stream", "enqueue"])
async def test_a_stream_hears_the_worker_in_its_process_that_has_taken_the_run(desk, began):
    entered, gate = asyncio.Event(), asyncio.Event()

    async def hold() -> str:
        """Take a while."""
        entered.set()
        await gate.wait()
        return "held"

    agent = desk.agent(desk.effect("mail", approval=True), hold)
    desk.script("Go", use("mail"), use("hold"))
    async with desk.ledger.worker(agent, poll=0.01):
        if began == "stream":
            assert [e async for e in agent.stream("Go", thread="t1", user="ann", run_id="r1")]
        else:
            await agent.enqueue("Go", thread="t1", user="ann", run_id="r1")
        seen = await until(desk.ledger.runs.events("r1"), lambda s: s[-1].status == "waiting")
        await desk.ledger.waits.approve.aio(seen[-1].run.waits[0], by="ann")
        await entered.wait()
        stream = await agent.resume_stream("r1").start()
        gate.set()
        assert "Finished" in repr([(event, str(event)) async for event in stream])
    assert (completed(stream.run).text, desk.sent) == (f"{ANSWER} held", ["mail"])


async def test_a_worker_tries_without_a_stream_a_run_that_failed_in_one(desk):
    async def refused(text):
        raise ConnectionError("This account may not stream.")
        yield

    desk.pieces, agent = refused, desk.agent()
    desk.script("Go")
    with pytest.raises(Exception, match="may not stream"):
        await anext(event async for event in agent.stream("Go", run_id="r1") if event is None)
    await desk.ledger.runs.retry.aio("r1")
    await desk.ledger.worker(agent, poll=0.01).run(until_idle=True)
    completed(desk.ledger.runs.get("r1"))


@pytest.mark.parametrize("why", ["refused", "rooted"])
async def test_a_stream_leaves_with_its_worker_a_run_that_it_may_not_move(ledger, why):
    entered, gate = asyncio.Event(), asyncio.Event()

    @ledger.job
    async def hold(text):
        current_attempt().is_rooted = why == "rooted"
        entered.set()
        await gate.wait()
        await current_run().step.aio("next", str)

    await hold.enqueue("Go", run_id="r1")
    async with ledger.worker(hold, poll=0.01):
        await entered.wait()
        with pytest.raises(RunConflict) if why == "refused" else contextlib.nullcontext():
            await hold.stream("Other" if why == "refused" else "Go", run_id="r1").start()
        gate.set()
        *_, end = await until(ledger.runs.events("r1"), has_ended)
    assert completed(end.run).attempt == 1
