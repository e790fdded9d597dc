"""Cancellations, timeouts and limits that meet a tree of runs."""

import asyncio
import threading

import pytest
from working import work_off_sync

from outlive import Ledger, Limit, RunTimeout, current_run

pytestmark = pytest.mark.slow


def test_a_cancelled_run_keeps_its_slot_while_its_effect_is_in_flight(ledger):
    inside, most, go = [], [], threading.Event()

    @ledger.effect(intent="t:{x}")
    def transfer(x):
        inside.append(x)
        most.append(len(inside))
        if x == 1:
            go.wait(8)
        inside.remove(x)

    job = ledger.job(lambda x: transfer(x), name="j", limits=[Limit(running=1)])

    async def main():
        async with ledger.worker(job, poll=0.01):
            await job.enqueue(1, run_id="a")
            while not inside:
                await asyncio.sleep(0.01)
            await job.enqueue(2, run_id="b")
            await ledger.runs.cancel.aio("a")
            await asyncio.sleep(3)
            go.set()

    asyncio.run(main())
    assert max(most) == 1


def test_cancelling_a_failed_parent_stops_its_children(ledger):
    sent = []
    pay = ledger.effect(name="pay", approval=True)(lambda: sent.append("pay"))
    child = ledger.job(lambda: pay(), name="child")

    @ledger.job
    def parent():
        current_run().start(child)
        raise ValueError

    parent.enqueue_sync(run_id="p")
    work_off_sync(ledger, parent, child)
    ledger.runs.cancel("p")
    assert [run.status for run in ledger.runs.list(parent="p")] == ["cancelled"]


def test_a_child_awaited_inside_an_effect_gets_past_its_parents_limit(ledger):
    inner = ledger.effect(name="inner")(lambda n: job.run_sync(n - 1).output)
    job = ledger.job(lambda n: inner(n) if n else 0, name="j", limits=[Limit(running=1)])
    job.enqueue_sync(1, run_id="a")
    work_off_sync(ledger, job)
    assert ledger.runs.get("a").status == "completed"


def test_a_replayed_wait_gives_the_child_as_it_was(ledger):
    seen, down = [], [True]
    child = ledger.job(lambda: 1 / 0 if down else "done", name="child")

    @ledger.job
    def parent():
        ended = current_run().start(child, run_id="c").wait()
        seen.append((str(ended.status), ended.output, ended.text))
        current_run().ask("?")

    run = parent.run_sync(run_id="p")
    down.clear()
    child.resume_sync("c")
    ledger.waits.answer(run.waits[0], 1, by="ann")
    parent.resume_sync("p")
    assert seen[0] == seen[-1]


def test_a_cancel_reaches_grandchildren_that_start_while_it_works(postgres_url):
    with Ledger(postgres_url) as ledger, Ledger(postgres_url) as operator:
        leaf = ledger.job(lambda: current_run().ask("?"), name="leaf")
        mid = ledger.job(lambda: current_run().start(leaf).wait() and 1, name="mid")

        @ledger.job
        def top():
            for _ in range(1000):
                current_run().start(mid)

        async def main():
            async with ledger.worker(top, mid, leaf, poll=0.02):
                for n in range(4):
                    await top.enqueue(run_id=f"p{n}")
                    while len(await operator.runs.list.aio(parent=f"p{n}")) < 40:
                        await asyncio.sleep(0.05)
                    await operator.runs.cancel.aio(f"p{n}")
                await asyncio.sleep(1)

        asyncio.run(main())
        left = [
            r.agent for s in ("queued", "running", "waiting") for r in ledger.runs.list(status=s)
        ]
        assert left == []


def test_a_parents_deadline_ends_a_caller_who_waits_for_a_held_child(ledger):
    child = ledger.job(lambda: 1, name="child", limits=[Limit(starts=1, every=3600)])
    parent = ledger.job(lambda: [child.run_sync().output for _ in "ab"], name="parent", deadline=1)

    async def main():
        async with asyncio.timeout(60):
            return await parent.run(run_id="p")

    assert asyncio.run(main()).reason == "deadline"


def test_a_callers_timeout_bounds_a_parent_whose_child_is_held(ledger):
    child = ledger.job(lambda: 1, name="child", limits=[Limit(starts=1, every=3600)])
    parent = ledger.job(lambda: [child.run_sync().output for _ in "ab"], name="parent")

    async def main():
        async with asyncio.timeout(60):
            with pytest.raises(RunTimeout):
                await parent.run(run_id="p", timeout=1)

    asyncio.run(main())


def test_a_timeout_on_a_childs_result_holds_while_the_parent_is_parked(ledger):
    child = ledger.job(lambda: current_run().ask("?"), name="child")

    @ledger.job
    def parent():
        with pytest.raises(RunTimeout):
            current_run().start(child).result(timeout=1)
        return current_run().ask("end")

    assert parent.run_sync(run_id="p").reason == "child"
    work_off_sync(ledger, parent, child)
    assert ledger.runs.get("p").reason == "question"
    for wait in ledger.waits.list(status="open"):
        ledger.waits.answer(wait, "yes", by="ann")
    work_off_sync(ledger, child)
    assert parent.resume_sync("p").output == "yes"


def test_a_supervisor_answers_a_run_that_it_has_enqueued(ledger):
    clerk = ledger.job(lambda: current_run().ask("?"), name="clerk")

    @ledger.job
    def supervisor():
        run = clerk.resume_sync(clerk.enqueue_sync().id)
        ledger.waits.answer(run.waits[0], "yes", by="supervisor")
        return clerk.resume_sync(run.id).output

    assert supervisor.run_sync().output == "yes"
