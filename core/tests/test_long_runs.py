"""A run with a long plan, or many waits behind it, pays for each once."""

import asyncio
import contextlib
import inspect
import re
import secrets

import pytest
from metering import metered, write

from outlive import Job, NoAnswer, NotApproved, current_run
from outlive.db import Store
from outlive.plans import plan_storage
from outlive.plans.tables import plans

pytestmark = pytest.mark.slow


def stored_plan(ledger):
    """What a build that knows only the plan's row reads."""
    [row] = write(ledger, lambda tx: tx.all(plans.select()))
    return ledger._store.unpack(row.plan)


def test_the_bytes_that_a_plan_writes_and_reads_go_by_its_steps(sqlite_ledger, monkeypatch):
    moved, seal, unseal = [], Store.seal, Store.unseal
    monkeypatch.setattr(Store, "seal", lambda s, b, *a, **k: moved.append(b) or seal(s, b, *a, **k))
    monkeypatch.setattr(Store, "unseal", lambda s, b: moved.append(unseal(s, b)) or moved[-1])

    @sqlite_ledger.job
    def job(count):
        plan = current_run().plan
        plan.set("Count", map(str, range(count)))
        for step in range(count):
            plan.do(str(step), secrets.token_hex, 512)
            assert plan.get().steps[step].finished
        current_run().wait_for(f"end {count}")

    costs = []
    for count in (30, 300):
        moved.clear()
        run = job.run_sync(count)
        sqlite_ledger.signal(f"end {count}")
        assert job.resume_sync(run.id).plan == run.plan
        assert [len(step.result) for step in run.plan.steps] == [1024] * count
        costs.append(sum(map(len, moved)))
    assert costs[1] < 10 * costs[0]


async def test_a_large_plan_is_whole_at_any_moment_and_after_a_crash(ledger, monkeypatch):
    monkeypatch.setattr(plan_storage, "SMALL", 0)
    done, names = [], [f"step {n}" for n in range(8)]

    async def work(name):
        done.append(name)
        return {"made": (name,)}

    @ledger.job
    async def job():
        run = current_run()
        await run.plan.set.aio("Work", [*names, {"id": "last", "requires": ["day"]}])
        for result in await asyncio.gather(*(run.plan.do.aio(n, work, n) for n in names)):
            result.clear()
        (await run.plan.provide.aio(day=(1, 2))).steps[0].result.clear()
        assert await run.plan.get.aio() == (await ledger.runs.get.aio(run.id)).plan
        await run.wait_for.aio("go")
        await run.plan.do.aio("last", work, "last")

    with monkeypatch.context() as crash:  # which leaves the row as it is during the attempt
        crash.setattr(plan_storage.Keeper, "fold", lambda *_: None)
        run = await job.run()
    assert [step.result for step in run.plan.steps] == [*({"made": (n,)} for n in names), None]
    assert run.plan.inputs == {"day": (1, 2)}
    assert isinstance(stored_plan(ledger)["behind"], plan_storage.PlanThatNeedsANewerOutlive)
    assert "last" not in done

    ledger.signal("go")
    run = await job.resume(run.id)
    assert (run.status, sorted(done)) == ("completed", ["last", *names])
    assert run.plan.model_validate(stored_plan(ledger)) == run.plan
    assert "behind" not in stored_plan(ledger)
    changes = [step.value for step in ledger.runs.steps(run.id) if step.kind == "plan"]
    assert changes[-3:] == [{"day": [1, 2]}, "last", "last"]


@pytest.mark.parametrize("kind", ["sleep", "ask", "wait_for", "approval"])
def test_a_replayed_wait_costs_no_write(ledger, kind):
    @ledger.effect(intent="send:{n}", approval=True)
    def send(n):
        raise AssertionError("It was rejected.")

    @ledger.job
    def job():
        run = current_run()
        ways = {"sleep": lambda _: run.sleep(0), "ask": run.ask, "approval": send}
        for n in range(6):
            with contextlib.suppress(NoAnswer, NotApproved):
                ways.get(kind, run.wait_for)(f"number {n}")
            run.wait_for("next")

    run, writes = job.run_sync(), []
    while run.waits:
        if (wait := run.waits[0]).kind == "event":
            ledger.signal(wait.event)
        else:
            ledger.waits.reject(wait, by="ann")
        with metered(ledger) as counts:
            run = job.resume_sync(run.id)
        writes += [counts["writes"]] if wait.event == "next" and run.waits else []
    assert run.status == "completed"
    assert writes == writes[:1] * 5


async def test_a_replayed_wait_does_not_overtake_the_step_that_won_against_it(ledger):
    winners = []

    @ledger.job
    async def job():
        run = current_run()
        quoted = asyncio.Event()

        async def wait():
            await (asyncio.sleep(0) if run.replaying else quoted.wait())
            await run.sleep.aio(0)

        tasks = [asyncio.create_task(wait()), asyncio.create_task(run.step.aio("quote", str))]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        quoted.set()
        winners.append([task in done for task in tasks])
        await asyncio.wait(tasks)
        await run.wait_for.aio("go")

    run = await job.run()
    ledger.signal("go")
    assert (await job.resume(run.id)).status == "completed"
    assert winners == [[False, True]] * 2


def test_the_manuals_endless_loop_goes_on_in_short_runs(ledger, age):
    program = re.search(r"```python\n(.*?)```", inspect.getdoc(Job), re.DOTALL)[1]
    polls = []
    scope = {"ledger": ledger, "current_run": current_run}
    scope["poll_inbox"] = lambda seen: polls.append(seen) or seen + 1
    exec(program, scope)
    watch = scope["watch"]
    watch.enqueue_sync({"seen": 0, "part": 0}, run_id="watch-0")
    while watch.resume_sync("watch-0").status == "waiting":
        age(60)
    assert watch.resume_sync("watch-1").reason == "timer"
    assert polls == list(range(21))
    assert ledger.prune(older_than=0).runs == 1
