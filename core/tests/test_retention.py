import asyncio
import contextlib
import threading
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from sqlalchemy import select

from outlive import (
    NotApplied,
    NotRetryable,
    OutcomeUnknown,
    ResultUnavailable,
    ThreadOwnedByAnother,
    current_run,
)
from outlive.base import flow
from outlive.db import Payload
from outlive.db.declared import metadata
from outlive.history import items, threads

DAY = 86400


def everything(ledger):
    """Every stored value as text."""

    def dump(tx):
        return repr(
            [
                ledger._store.unseal(value) if value and isinstance(column.type, Payload) else value
                for table in metadata.tables.values()
                for row in tx.tuples(select(table))
                for column, value in zip(table.c, row, strict=True)
            ]
        )

    return flow.run(ledger._store.read(dump))


def say(ledger, thread, user):
    store, ref = ledger._store, threads.ThreadRef(ledger.tenant, "test", thread, user)
    item = items.Item(store.pack(f"{user} said", "item"))
    flow.run(store.write(lambda tx: items.append(tx, threads.lock_or_create(tx, ref), [item])))


class Shop:
    def __init__(self, ledger):
        self.sent = []

        @ledger.effect(intent="refund:{order}")
        def refund(order):
            self.sent.append(order)
            if order.endswith("lost"):
                raise TimeoutError(f"no reply about {order}")
            return f"receipt for {order}"

        @ledger.job
        def work(order):
            run = current_run()
            say(ledger, run.thread, run.user)
            run.plan.set(f"help {run.user}", ["refund"])
            ledger.usage.charge("support", 2)
            result = refund(order)
            return run.ask(f"anything else, {run.user}?") if order.endswith("asks") else result

        self.refund, self.work = refund, work

    def serve(self, user, kind, **to):
        name = f"{user}-{kind}"
        return self.work.run_sync(name, user=user, thread=name, run_id=name, data=user, **to)


def test_erasure_removes_one_user_of_one_tenant_and_reports_it(ledger):
    shop = Shop(ledger)
    for user in ("zelda", "yorick"):
        for kind in ("done", "lost", "asks"):
            shop.serve(user, kind)
        ledger.memory.remember(f"{user} likes tea", user=user, ref="drink")
        ledger.memory.remember(f"{user} likes coffee", user=user, ref="drink")
        shop.work.schedule_sync(user, name=f"{user}-daily", every=DAY, user=user)
    assert "zelda" in everything(ledger)
    total = ledger.usage.total()
    assert ledger.scoped("acme").erase(user="zelda").runs == 0

    removed = ledger.erase(user="zelda")

    assert (removed.runs, removed.effects, removed.threads, removed.memories) == (3, 3, 3, 1)
    assert removed.other == {"schedules": 1}
    assert "zelda" not in everything(ledger)
    assert [run.user for run in ledger.runs.list()] == ["yorick"] * 3
    assert (len(ledger.memory.recall("coffee", user="yorick")), ledger.usage.total()) == (1, total)
    assert ledger.erase(user="zelda") == type(removed)()


def test_erasure_cannot_cause_a_repeat(ledger):
    shop = Shop(ledger)
    shop.serve("zelda", "done")
    shop.serve("zelda", "lost")
    ledger.erase(user="zelda")
    again = shop.serve("zelda", "done")
    assert (again.id, again.status, again.removed) == ("zelda-done", "completed", True)
    assert shop.serve("zelda", "lost").status == "cancelled"
    with pytest.raises(ResultUnavailable, match="was done"):
        shop.refund("zelda-done")
    with pytest.raises(OutcomeUnknown):
        shop.refund("zelda-lost")
    assert shop.sent == ["zelda-done", "zelda-lost"]

    (unknown,) = ledger.effects.list()
    ledger.effects.resolve(unknown, NotApplied(), by="ann")
    with pytest.raises(OutcomeUnknown):
        shop.refund("zelda-lost")
    assert len(shop.sent) == 3


async def test_a_run_in_flight_writes_nothing_behind_its_erasure(ledger):
    entered, release = asyncio.Event(), asyncio.Event()

    @ledger.effect
    async def pay(name):
        entered.set()
        await release.wait()
        return name

    @ledger.job
    async def work(name):
        try:
            await pay(name)
        finally:
            await ledger.memory.remember.aio(name, user=name)

    caller = asyncio.create_task(work.run("zelda", user="zelda"))
    await entered.wait()
    await ledger.erase.aio(user="zelda")
    release.set()
    assert (await caller).status == "cancelled"
    while "'started'" in everything(ledger):
        await asyncio.sleep(0.01)
    assert "zelda" not in everything(ledger)


def test_pruning_keeps_what_is_open_unsettled_recent_or_learned(ledger, age):
    shop = Shop(ledger)
    for kind in ("done", "lost", "asks"):
        shop.serve("old", kind)
    ledger.memory.remember("likes tea", user="old")
    age(40 * DAY)
    shop.serve("new", "done")

    removed = ledger.prune(older_than=timedelta(days=30))

    assert (removed.runs, removed.effects, removed.threads) == (1, 1, 1)
    assert everything(ledger).count("old-done") == 1  # its usage still names the run
    assert [run.id for run in ledger.runs.list()] == ["old-lost", "old-asks", "new-done"]
    assert [effect.args["order"] for effect in ledger.effects.list()] == [
        "old-lost",
        "old-asks",
        "new-done",
    ]
    assert (len(ledger.memory.recall("tea", user="old")), ledger.usage.total().amount) == (1, 8)
    assert shop.serve("old", "done").removed
    with pytest.raises(ResultUnavailable):
        shop.refund("old-done")
    assert len(shop.sent) == 4


@pytest.mark.parametrize("start", ["run", "enqueue", "resume"])
def test_pruning_keeps_a_run_whose_outcome_an_open_or_failed_run_will_ask_for(ledger, age, start):
    quote = ledger.job(lambda: 500, name="quote")
    quote.enqueue_sync(run_id="earlier")

    @ledger.job
    def parent():
        child = {
            "run": quote.run_sync,
            "enqueue": quote.enqueue_sync,
            "resume": lambda: quote.resume_sync("earlier"),
        }[start]()
        if current_run().wait_for("go") and current_run().attempt == 2:
            raise RuntimeError
        return child.output

    parent.run_sync(run_id="r")
    asyncio.run(ledger.worker(quote).run(until_idle=True))
    age(2 * DAY)
    assert ledger.prune(older_than=DAY).runs == (start != "resume")
    ledger.signal("go", True)
    with pytest.raises(RuntimeError):
        parent.resume_sync("r")
    assert ledger.prune(older_than=DAY).runs == 0
    assert parent.resume_sync("r").output == 500
    assert ledger.prune(older_than=DAY).runs == 1


def test_a_thread_with_a_recent_run_keeps_its_history_and_its_user(ledger, age):
    job = ledger.job(lambda: None, name="job")
    job.run_sync(thread="t", user="ann")
    say(ledger, "t", "ann")
    age(40 * DAY)
    job.run_sync(thread="t", user="ann")
    removed = ledger.prune(older_than=30 * DAY)
    assert (removed.runs, removed.threads) == (1, 0)
    with pytest.raises(ThreadOwnedByAnother):
        job.run_sync(thread="t", user="bob")


def test_pruning_keeps_the_signals_that_an_open_run_may_consume(ledger, age):
    job = ledger.job(lambda: current_run().wait_for("go"), name="job")
    ledger.signal("go", "before")
    job.enqueue_sync(run_id="r")
    ledger.signal("go", "for the run")
    ledger.signal("other")
    age(40 * DAY)
    assert ledger.prune(older_than=30 * DAY).signals == 1
    assert job.resume_sync("r").output == "for the run"
    assert (ledger.prune(older_than=30 * DAY).signals, ledger.signal("go")) == (1, 4)


def test_pruning_in_batches_beside_live_traffic_repeats_and_loses_nothing(ledger, monkeypatch):
    monkeypatch.setattr("outlive.retention.tombstones.BATCH", 3)
    sent, stop = [], threading.Event()
    pay = ledger.effect(intent="pay:{n}", name="pay")(lambda n: sent.append(n))

    @ledger.job
    def work(n):
        with contextlib.suppress(ResultUnavailable):
            pay(n % 10)

    def keep_pruning():
        while not stop.wait(0.02):
            ledger.prune(older_than=0)

    pruner = threading.Thread(target=keep_pruning)
    pruner.start()
    try:
        statuses = {work.run_sync(n, thread="t", run_id=str(n)).status for n in range(25)}
    finally:
        stop.set()
        pruner.join()
    ledger.prune(older_than=0)
    assert (statuses, sent, ledger.runs.list()) == ({"completed"}, list(range(10)), [])


def test_erasure_frees_a_thread_whose_runs_were_pruned_before(ledger, age):
    job = ledger.job(lambda: None, name="job")
    job.framework = "one with a transcript"
    job.run_sync(thread="t", user="zelda")
    age(2 * DAY)
    assert ledger.prune(older_than=DAY).runs == 1
    ledger.erase(user="zelda")
    assert job.run_sync(thread="t", user="yorick").status == "completed"


def test_pruning_a_threads_later_runs_does_not_make_its_failed_run_retryable(ledger):
    shop = Shop(ledger)

    @ledger.job(on_unknown="report")
    def work(order):
        return shop.refund(order)

    with pytest.raises(OutcomeUnknown):
        work.run_sync("lost", thread="t", run_id="failed")
    work.run_sync("done", thread="t")
    assert ledger.prune(older_than=0).runs == 1
    with pytest.raises(NotRetryable, match="later runs"):
        ledger.runs.retry("failed")


def test_a_pruned_intent_that_tells_the_local_time_still_knows_its_instant(ledger, age):
    sent, berlin = [], datetime(2027, 3, 1, 10, tzinfo=ZoneInfo("Europe/Berlin"))

    @ledger.effect(intent="book:{when:%F %H:%M}")
    def book(when: datetime):
        sent.append(when)

    book(berlin)
    age(100)
    ledger.prune(older_than=10)
    with pytest.raises(ResultUnavailable):
        book(berlin.astimezone(UTC))
    book(later := berlin + timedelta(hours=1))
    assert sent == [berlin, later]
