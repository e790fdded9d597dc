import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from outlive import (
    Applied,
    Ledger,
    NotApplied,
    OutcomeUnknown,
    SchemaMismatch,
    UsageError,
    current_run,
)
from outlive.base import flow
from outlive.db.schema import BUILD, meta
from outlive.operating.overview import concerns
from outlive.worker import finding

FORK = multiprocessing.get_context("fork")


def in_child(work):
    child = FORK.Process(target=lambda: asyncio.run(work()))
    child.start()
    child.join()
    return child.exitcode


def die():
    os.kill(os.getpid(), signal.SIGKILL)


async def ended(ledger, run_id):
    while (run := await ledger.runs.get.aio(run_id)).status in ("queued", "running", "waiting"):
        await asyncio.sleep(0.01)
    return run


async def test_a_worker_serves_all_tenants_within_its_concurrency(ledger):
    active, full, peak = set(), asyncio.Event(), []

    @ledger.job
    async def work():
        active.add(current_run().id)
        peak.append(len(active))
        if len(active) == 3:
            full.set()
        await full.wait()
        await asyncio.sleep(0)
        active.remove(current_run().id)

    for number in range(8):
        await work.enqueue(tenant=f"t{number % 2}")
    await ledger.worker(work, concurrency=3).run(until_idle=True)
    assert (len(peak), max(peak)) == (8, 3)


def test_an_ingestion_that_dies_at_file_700_goes_on_at_700(ledger, tmp_path, age):
    log = tmp_path / "log"

    def ingest_one(number):
        if number == 700 and current_run().attempt == 1:
            die()
        with log.open("a") as file:
            print(number, file=file)

    @ledger.job
    def ingest():
        for number in range(1000):
            current_run().step("ingest", ingest_one, number)

    assert in_child(lambda: ingest.run(run_id="r")) == -signal.SIGKILL
    age(15)
    asyncio.run(ledger.worker(ingest).run(until_idle=True))
    assert log.read_text().split() == [str(number) for number in range(1000)]
    assert ledger.runs.get("r").status == "completed"


def test_on_sqlite_a_dead_owner_is_replaced_without_waiting_for_its_lease(sqlite_url):
    with Ledger(sqlite_url, lease=3600) as ledger:
        job = ledger.job(lambda: current_run().attempt > 1 or die(), name="job")
        assert in_child(lambda: job.run(run_id="r")) == -signal.SIGKILL
        asyncio.run(ledger.worker(job).run(until_idle=True))
        assert ledger.runs.get("r").output is True


def test_a_run_that_kills_its_workers_fails_and_its_neighbours_finish(ledger, age):
    @ledger.job
    async def poison():
        die()

    @ledger.job
    async def neighbour():
        if current_run().attempt <= 2:
            await asyncio.Event().wait()

    ids = [job.enqueue_sync().id for job in (neighbour, poison, neighbour)]
    deaths = 0
    while in_child(lambda: ledger.worker(poison, neighbour, poll=0.01).run(until_idle=True)):
        deaths += 1
        assert deaths <= 5
        age(15)
    runs = [ledger.runs.get(run_id) for run_id in ids]
    assert [run.status for run in runs] == ["completed", "failed", "completed"]
    assert (runs[1].reason, deaths) == ("crash_loop", 5)


async def test_draining_finishes_the_effect_in_hand_and_hands_the_run_back(ledger):
    entered, release, sent = asyncio.Event(), asyncio.Event(), []

    @ledger.effect
    async def pay(number):
        entered.set()
        await release.wait()
        sent.append(number)

    @ledger.job
    async def work():
        await pay(1)
        await pay(2)

    await work.enqueue(run_id="r")
    async with ledger.worker(work) as worker:
        await entered.wait()
        worker.stop()
        release.set()
    assert (ledger.runs.get("r").status, sent) == ("queued", [1])
    assert [effect.state for effect in ledger.effects.list()] == ["completed"]
    assert ((await work.resume("r")).status, sent) == ("completed", [1, 2])


async def test_after_the_grace_period_a_stuck_run_is_handed_back(ledger):
    entered = asyncio.Event()

    @ledger.job
    async def stuck():
        entered.set()
        await asyncio.Event().wait()

    await stuck.enqueue(run_id="r")
    async with ledger.worker(stuck, grace=0):
        await entered.wait()
    assert ledger.runs.steps("r")[-1].detail == "handed_back"


async def test_a_worker_reconciles_continues_the_freed_run_and_never_sends(ledger, age):
    sent, known = [], []

    @ledger.effect(intent="pay:{order}", reconcile=lambda effect: known[0] if known else None)
    def pay(order):
        sent.append(order)
        raise TimeoutError

    job = ledger.job(pay, name="job")
    assert (await job.run("in a run", run_id="r")).reason == "unknown"
    with pytest.raises(OutcomeUnknown):
        pay("outside")
    await ledger.worker(job).run(until_idle=True)
    assert len(ledger.effects.list(state="unknown")) == 2
    known.append(Applied("found"))
    age(100)
    async with ledger.worker(job, poll=0.01):
        assert (await ended(ledger, "r")).output == "found"
    assert (ledger.effects.list(state="unknown"), len(sent)) == ([], 2)


async def test_old_and_new_code_each_take_only_their_own_runs(ledger):
    old = ledger.job(lambda: "old", name="job", version="1")
    new = ledger.job(lambda: "new", name="job", version="2")
    await old.enqueue(run_id="old")
    await new.enqueue(run_id="new")
    await ledger.worker(new).run(until_idle=True)
    assert [(run.reason, run.output) for run in ledger.runs.list()] == [
        ("unserved", None),
        (None, "new"),
    ]


async def test_a_worker_stops_when_the_database_needs_a_newer_build(ledger):
    job = ledger.job(lambda: None, name="job")
    with pytest.raises(SchemaMismatch):
        async with ledger.worker(job, poll=0.01):
            await job.schedule(name="often", every=0.5)
            raise_floor = ledger._store.write(
                lambda tx: tx.update(meta, {}, oldest_build=BUILD + 1)
            )
            await flow.arun(raise_floor)
            while ledger._workers:
                await asyncio.sleep(0.01)


async def test_a_worker_rides_out_a_restart_of_postgresql(own_postgres_server):
    server, sent = own_postgres_server, []
    async with Ledger(server.url, timeout=0.2) as ledger:
        down, up = asyncio.Event(), asyncio.Event()
        pay = ledger.effect(name="pay")(lambda: sent.append(1))

        @ledger.job
        async def work():
            if current_run().attempt == 1:
                await asyncio.to_thread(server.stop)
                try:
                    await asyncio.to_thread(pay)
                finally:
                    down.set()
                    await up.wait()
            await asyncio.to_thread(pay)

        await work.enqueue(run_id="r")
        async with ledger.worker(work, poll=0.01):
            await down.wait()
            await asyncio.to_thread(server.start)
            up.set()
            assert ((await ended(ledger, "r")).status, sent) == ("completed", [1])


def test_a_worker_refuses_what_it_cannot_serve(sqlite_ledger, tmp_path):
    job = sqlite_ledger.job(lambda: None, name="job")
    elsewhere = Ledger(tmp_path / "other.db").job(lambda: None, name="other")
    for agents in ([object()], [elsewhere], [job, sqlite_ledger.job(lambda: None, name="job")]):
        with pytest.raises(UsageError):
            sqlite_ledger.worker(*agents)


APP = """
import sys
from datetime import UTC, datetime, timedelta
from outlive import Ledger, current_run
ledger = Ledger()

@ledger.effect
def pay(number):
    print("paying", number, flush=True)
    sys.stdin.readline()

@ledger.job
def work():
    pay(1)
    pay(2)
"""


def test_the_command_drains_on_sigterm(ledger, url, tmp_path):
    (tmp_path / "my_app.py").write_text(APP)
    ledger.job(lambda: None, name="work").enqueue_sync(run_id="r")
    command = [sys.executable, "-m", "outlive.cli", "worker", "my_app:work"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = {**os.environ, "OUTLIVE_URL": url}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, text=True, **pipes) as worker:
        assert worker.stdout.readline() == "paying 1\n"
        worker.terminate()
        assert any("Finishing" in line for line in worker.stderr)
        assert worker.communicate("\n")[0] == ""
    assert (worker.returncode, ledger.runs.get("r").status) == (0, "queued")
    assert [effect.state for effect in ledger.effects.list()] == ["completed"]


@pytest.mark.parametrize("intents", [("card:{order}", "wire:{order}"), (None, None)])
async def test_a_worker_does_not_ask_one_effects_reconcile_about_its_namesake(
    sqlite_ledger, intents, caplog
):
    ledger, sent = sqlite_ledger, []

    class Card:
        @ledger.effect(intent=intents[0])
        def refund(self, order):
            sent.append(order)
            raise TimeoutError

    class Wire:
        @ledger.effect(intent=intents[1], reconcile=lambda _: NotApplied(), settle_after=0)
        def refund(self, order): ...

    job = ledger.job(lambda: Card().refund("17"), name="job")
    await job.run()
    await ledger.worker(job, poll=0.01).run(until_idle=True)
    assert sent == ["17"]
    assert "name=" in caplog.text


async def test_a_worker_that_breaks_says_so_at_once(sqlite_ledger, monkeypatch, caplog):
    monkeypatch.setattr(finding, "with_work", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await sqlite_ledger.worker().run()
    assert "ZeroDivisionError" in caplog.text


async def test_an_agent_of_a_scoped_ledger_is_given_no_other_tenants_work(ledger, age):
    acme, asked = ledger.scoped("acme"), []

    @ledger.effect(intent="pay", reconcile=asked.append)
    def pay():
        raise TimeoutError

    anyones = ledger.job(pay, name="job")
    await anyones.run(tenant="beta")
    await anyones.enqueue(tenant="beta")
    await anyones.schedule(name="once", tenant="beta", at=datetime.now(UTC) - timedelta(days=1))
    acmes = acme.job(lambda: acme.tenant, name="job")
    await acmes.enqueue(run_id="own")
    asked.clear()
    age(100)
    await acme.worker(acmes, poll=0.01).run(until_idle=True)
    assert (acme.runs.get("own").output, asked) == ("acme", [])
    assert [run.status for run in ledger.scoped("beta").runs.list()] == ["waiting", "queued"]


async def test_work_is_unserved_while_the_only_worker_keeps_to_another_tenant(ledger):
    entered, release = asyncio.Event(), asyncio.Event()

    async def work():
        entered.set()
        await release.wait()

    anyones, acme = ledger.job(work), ledger.scoped("acme")
    await anyones.enqueue(tenant="acme")
    async with acme.worker(acme.job(work), concurrency=1):
        await entered.wait()
        runs = [await anyones.enqueue(tenant=tenant) for tenant in ("acme", "beta")]
        await anyones.schedule(name="once", tenant="beta", at=datetime(2020, 1, 1, tzinfo=UTC))
        found = [(one.kind, one.tenant, one.name) for one in concerns(ledger)]
        release.set()
    assert [run.reason for run in runs] == [None, "unserved"]
    assert found == [("unserved", "beta", "work"), ("unserved", "beta", "work (version 1)")]
