"""The queue's order, and limits."""

import asyncio
import os
import signal
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import text
from working import work_off

from outlive import Ledger, Limit, RunTimeout, UsageError, current_run
from outlive.base import flow
from outlive.runs import gates, queue
from outlive.runs.tables import runs
from outlive.worker import finding

pytestmark = pytest.mark.slow


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.fixture
def note(ledger, sent):
    return ledger.job(lambda what: sent.append(what), name="note")


async def test_a_higher_priority_goes_first_and_equals_go_in_order(ledger, note, sent):
    for what, priority in [("a", 0), ("b", -1), ("c", 5), ("d", 0), ("e", 5)]:
        await note.enqueue(what, priority=priority)
    await work_off(ledger, note, concurrency=1)
    assert sent == list("ceadb")


@pytest.mark.parametrize("limits", [[], [Limit(running=1)], [Limit(running=1, per=lambda run: 1)]])
async def test_tenants_take_turns(ledger, sent, limits):
    job = ledger.job(lambda: sent.append(current_run().tenant), name="job", limits=limits)
    for tenant in ["big"] * 12 + ["Small", "small", "small"]:
        await job.enqueue(tenant=tenant)
    await work_off(ledger, job, concurrency=4 if limits else 1)
    assert (len(sent), set(sent[7:])) == (15, {"big"})


async def test_agents_of_one_worker_take_turns_below_a_higher_priority(ledger, note, sent):
    other = ledger.job(lambda what: sent.append(what), name="other")
    for _ in range(5):
        await note.enqueue("many")
    await other.enqueue("one")
    await other.enqueue("urgent", priority=1)
    await work_off(ledger, note, other, concurrency=1)
    assert sent[:3] == ["urgent", "many", "one"]


@pytest.mark.parametrize("how", ["delay", "at"])
async def test_a_delayed_run_starts_when_it_is_due_and_holds_up_no_message(
    ledger, note, sent, age, how
):
    when = timedelta(hours=1) if how == "delay" else datetime.now(UTC) + timedelta(hours=1)
    run = await note.enqueue("later", thread="t", run_id="r", **{how: when})
    assert (run.status, run.reason) == ("queued", "delayed")
    assert (await note.resume("r")).status == "queued"
    await note.run("now", thread="t")
    await work_off(ledger, note)
    assert sent == ["now"]
    age(3600)
    await work_off(ledger, note)
    assert sent == ["now", "later"]


async def test_a_delayed_run_waits_for_its_threads_turn(ledger, sent, age):
    job = ledger.job(lambda ask: sent.append(ask and current_run().ask("?")), name="job")
    await job.enqueue(False, thread="t", delay=60)
    (wait,) = (await job.run(True, thread="t")).waits
    age(60)
    await work_off(ledger, job)
    assert sent == []
    ledger.waits.answer(wait, "yes", by="ann")
    await work_off(ledger, job)
    assert sent == ["yes", False]


@pytest.mark.parametrize(
    ("per", "group"),
    [
        (None, lambda run: "all"),
        ("tenant", lambda run: run.tenant),
        ("user", lambda run: (run.tenant, run.user)),
        (lambda run: run.data["shop"], lambda run: run.data["shop"]),
    ],
    ids=["agent", "tenant", "user", "function"],
)
async def test_no_more_run_at_once_than_the_limit_however_many_workers_look(url, per, group):
    running, most, may_end = Counter(), Counter(), asyncio.Event()

    async def job():
        running[key := group(current_run())] += 1
        most[key] = max(most[key], running[key])
        await may_end.wait()
        await asyncio.sleep(0.005)
        running[key] -= 1

    jobs = [Ledger(url).job(job, limits=[Limit(running=2, per=per)]) for _ in range(3)]
    queued = [
        await jobs[0].enqueue(tenant=f"t{n % 2}", user=f"u{n % 4 // 2}", data={"shop": n % 3})
        for n in range(24)
    ]
    groups = set(map(group, queued))
    workers = asyncio.gather(*(work_off(job.ledger, job) for job in jobs))
    await until(lambda: running.total() >= 2 * len(groups))
    may_end.set()
    await workers
    assert most == dict.fromkeys(groups, 2)
    assert {jobs[0].ledger.scoped(r.tenant).runs.get(r.id).status for r in queued} == {"completed"}
    for job in jobs:
        job.ledger.close()


async def test_a_caller_waits_for_room_and_a_waiting_run_takes_none(ledger):
    began, may_end = asyncio.Event(), asyncio.Event()

    @ledger.job(limits=[Limit(running=1)])
    async def job(how):
        if how == "asks":
            await current_run().ask.aio("?")
        elif how == "works":
            began.set()
            await may_end.wait()

    await job.run("asks")
    working = asyncio.create_task(job.run("works"))
    await began.wait()
    with pytest.raises(RunTimeout) as late:
        await job.run("quick", run_id="r", timeout=0.05)
    assert (late.value.run.status, late.value.run.reason) == ("queued", "limited")
    may_end.set()
    assert (await job.resume("r")).status == (await working).status == "completed"


@pytest.mark.parametrize("who", ["worker", "caller"])
def test_a_slot_is_free_once_its_owner_has_died(url, spawn, who):
    with Ledger(url, lease=0.5) as ledger:

        @ledger.job(limits=[Limit(running=1)])
        def job(dies):
            if dies and current_run().attempt == 1:
                os.kill(os.getpid(), signal.SIGKILL)

        spawn(lambda: job.run_sync(True)).join()
        job.enqueue_sync(False, run_id="r")
        job.resume_sync("r") if who == "caller" else asyncio.run(work_off(ledger, job))
        first = "queued" if who == "caller" else "completed"
        assert [run.status for run in ledger.runs.list()] == [first, "completed"]


async def test_no_more_start_in_a_period_than_the_limit_and_continuing_is_free(ledger, sent, age):
    @ledger.job(limits=[Limit(starts=2, every=timedelta(hours=1), per="user")])
    def job():
        current_run().sleep(0.01)
        sent.append(current_run().user)

    async def after(seconds):
        age(seconds)
        await work_off(ledger, job)
        return Counter(sent)

    await job.enqueue(user="ann")
    assert await after(0) == {"ann": 1}
    for user in ["ann"] * 4 + ["bob"]:
        await job.enqueue(user=user)
    assert await after(1800) == {"ann": 2, "bob": 1}
    assert await after(1700) == {"ann": 2, "bob": 1}
    assert await after(101) == {"ann": 3, "bob": 1}
    assert await after(3600) == {"ann": 5, "bob": 1}


async def test_a_worker_with_a_long_lease_is_idle_while_a_period_has_no_start_left(url, sent):
    with Ledger(url, lease=600) as ledger:
        job = ledger.job(sent.append, name="job", limits=[Limit(starts=1, every=86400)])
        for n in range(2):
            await job.enqueue(n)
        await asyncio.wait_for(work_off(ledger, job, concurrency=1), 30)
    assert sent == [0]


@pytest.mark.parametrize("limits", [[], [Limit(starts=9, every=3600)]], ids=["gone", "raised"])
async def test_held_runs_go_on_after_a_deploy_has_eased_the_limit(ledger, sent, age, limits):
    old = ledger.job(sent.append, name="job", limits=[Limit(starts=1, every=3600)])
    for n in range(6):
        await old.enqueue(n, priority=n // 5)
    await work_off(ledger, old, concurrency=1)
    age(60)
    await work_off(ledger, ledger.job(sent.append, name="job", limits=limits), concurrency=1)
    assert sent == [5, 0, 1, 2, 3, 4]


async def test_cancelling_the_run_whose_turn_it_was_strands_no_other(ledger, sent, monkeypatch):
    monkeypatch.setattr(gates, "RECHECK", 0.05)
    may_end = asyncio.Event()

    @ledger.job(limits=[Limit(running=1)])
    async def job(n):
        sent.append(n)
        await may_end.wait()

    working = asyncio.create_task(job.run(0))
    await until(lambda: sent)
    for n in (1, 2):
        await job.enqueue(n, run_id=str(n))
    async with ledger.worker(job, poll=0.01):
        await until(lambda: ledger.runs.get("2").reason == "limited")
    may_end.set()
    await working
    ledger.runs.cancel("1")
    await work_off(ledger, job)
    assert sent == [0, 2]


async def test_a_function_that_fails_fails_its_run_alone_and_none_exempts(ledger, sent):
    limit = Limit(starts=1, every=3600, per=lambda run: run.input["shop"])
    job = ledger.job(sent.append, name="job", limits=[limit])
    bad = await job.enqueue({})
    for _ in range(2):
        await job.enqueue({"shop": None})
    await work_off(ledger, job)
    assert (len(sent), ledger.runs.get(bad.id).status) == (2, "failed")
    assert "per= failed: KeyError" in ledger.runs.get(bad.id).error


async def test_runs_that_an_older_build_queued_or_took_are_seen_as_they_are(ledger, note, sent):
    for what in "ab":
        await note.enqueue(what, run_id=what)
    changes = {"a": {"ready": None, "rank": None}, "b": {"status": "cancelled", "due_at": None}}
    for id, values in changes.items():
        flow.run(ledger._store.write(lambda tx: tx.update(runs, {"id": id}, **values)))  # noqa: B023
    await work_off(ledger, note)
    assert sent == ["a"]


def test_no_query_of_a_claim_reads_or_sorts_the_backlog(sqlite_ledger):
    queues = queue.READY, queue.READY_OF_TENANT, queue.HELD
    queries = [query for one in queues for query in vars(one).values()]

    def plans(tx):
        for query in [*queries, finding._PROMOTE, finding._ANYTHING]:
            sql, defaults = query.compiled(tx.dialect)
            names = ("agent_key", "bucket", "only", "tenant", "rank", "limit", "now")
            rows = tx.tuples(
                text(f"EXPLAIN QUERY PLAN {sql}"), **defaults, **dict.fromkeys(names, 1)
            )
            yield from (row[3] for row in rows)

    found = flow.run(sqlite_ledger._store.read(lambda tx: list(plans(tx))))
    assert [line for line in found if "TEMP" in line or "SCAN outlive" in line] == []
    searches = [line for line in found if line.startswith("SEARCH")]
    assert searches
    assert all("_rank_" in line or "_ready_" in line or "(key=?)" in line for line in searches), (
        searches
    )


@pytest.mark.parametrize(
    "declare",
    [
        lambda job: Limit(),
        lambda job: Limit(running=0),
        lambda job: Limit(running=True),
        lambda job: Limit(running=1.5),
        lambda job: Limit(starts=5),
        lambda job: Limit(running=5, every=60),
        lambda job: Limit(starts=5, every=0),
        lambda job: Limit(running=5, per="thread"),
        lambda job: Limit(running=5, per=lambda: 1),
        lambda job: Limit(running=5, per=asyncio.sleep),
        lambda job: job.ledger.job(print, limits=4),
        lambda job: job.ledger.job(print, limits=[{"running": 4}]),
        lambda job: job.ledger.job(print, limits=[Limit(running=1), Limit(running=2)]),
        lambda job: job.enqueue_sync(priority=1.5),
        lambda job: job.enqueue_sync(priority=2**40),
        lambda job: job.enqueue_sync(delay=-1),
        lambda job: job.enqueue_sync(at=datetime(2030, 1, 1)),
        lambda job: job.enqueue_sync(at=datetime.now(UTC), delay=1),
    ],
)
def test_a_bad_setting_is_refused_at_once(declare):
    with pytest.raises(UsageError):
        declare(Ledger(":memory:").job(lambda: None, name="job"))
