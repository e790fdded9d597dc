"""A run's call of another holds, also if that one is out of reach: elsewhere, down or removed.

Another tenant of a sharded ledger is reached as another ledger is.
"""

import contextlib
import os
import sqlite3

import pytest
from desk import Desk, completed, failed
from paying import confirm, first_attempt, paying_job, work_off

from outlive import DatabaseError, EffectError, Ledger, NotFound, current_run

pytestmark = pytest.mark.slow


@pytest.fixture
def other(tmp_path):
    with Ledger(tmp_path / "other.db") as ledger:
        yield ledger


def test_an_outage_of_a_called_run_is_not_taken_for_its_failure(anywhere, tmp_path):
    blobs, invoice, outages = tmp_path / "blobs", anywhere.effect("invoice"), [1]
    with Ledger(tmp_path / "other.db", blobs=str(blobs), timeout=0.2, lease=1) as other:
        card = Desk("job", other).effect("card", sync=True)

        def render():
            if outages and outages.pop():
                blobs.rename(tmp_path / "away")
            return os.urandom(200_000)

        charge = other.job(lambda: [current_run().step("pdf", render), card()][1], name="charge")

        async def work() -> str:
            try:
                return (await charge.run()).output
            except DatabaseError:
                return await invoice()

        with pytest.raises(DatabaseError):
            anywhere.start(anywhere.running(work))
        (tmp_path / "away").rename(blobs)
        (called,) = other.runs.list()
        completed(charge.resume_sync(called.id))
    assert anywhere.sent == []
    assert anywhere.ledger.runs.get("r1").status == "queued"


@pytest.mark.parametrize("how", ["run", "enqueue"])
def test_a_replay_does_not_take_an_outage_for_the_refusal_of_what_it_has_had(
    anywhere, tmp_path, how
):
    with Ledger(tmp_path / "other.db", timeout=0.2) as other:
        cashier, invoice = paying_job(anywhere, other), anywhere.effect("invoice")

        async def work() -> str:
            try:
                await getattr(cashier, how)("17")
            except DatabaseError:
                await invoice()
            return await current_run().wait_for.aio("shipped")

        anywhere.start(agent := anywhere.running(work))
        anywhere.ledger.signal("shipped", "yes")
        with contextlib.closing(sqlite3.connect(tmp_path / "other.db")) as blocker:
            blocker.execute("BEGIN IMMEDIATE")
            with pytest.raises(DatabaseError):
                anywhere.resume(agent)
        work_off(other, cashier)
    assert anywhere.sent == ["pay 17"]


def test_a_called_run_that_fails_by_a_database_error_of_its_own_has_failed(anywhere, other):
    @other.job
    def charge():
        raise DatabaseError("The application's other ledger is down.")

    async def work() -> str:
        with contextlib.suppress(DatabaseError):
            await charge.run()
        return "went on"

    completed(anywhere.start(anywhere.running(work)))


@pytest.mark.parametrize("how", ["called", "started", "elsewhere", "dumped"])
def test_a_replay_does_not_take_a_removed_result_for_none(anywhere, other, how):
    ledger = other if how == "elsewhere" else anywhere.ledger
    cashier, invoice = paying_job(anywhere, ledger), anywhere.effect("invoice")

    async def work() -> str:
        with contextlib.suppress(Exception):
            if how == "started":
                child = await current_run().start.aio(cashier, "17", thread="pay")
                receipt = await child.result.aio()
            else:
                paid = await cashier.run("17", thread="pay")
                receipt = paid.model_dump()["output"] if how == "dumped" else paid.output
            await confirm()
            if receipt:
                return receipt
        return await invoice()

    run = anywhere.start(agent := anywhere.running(work))
    ledger.threads.delete("pay")
    assert "has been removed" in failed(anywhere.agree(agent, run), "diverged").error
    assert anywhere.sent == ["pay 17"]


def test_a_replay_is_not_given_an_error_for_an_effect_whose_result_it_has_had(anywhere):
    pay, invoice = anywhere.effect("pay", intent=True), anywhere.effect("invoice")
    anywhere.ledger.job(pay, name="chat").run_sync("17", user="bob")

    async def work() -> str:
        try:
            await pay("17")
        except EffectError:
            await invoice()
        return await current_run().wait_for.aio("shipped")

    anywhere.start(agent := anywhere.running(work), user=None)
    anywhere.ledger.erase(user="bob")
    anywhere.ledger.signal("shipped", "yes")
    assert "has been removed" in failed(anywhere.resume(agent), "diverged").error
    assert anywhere.sent == ["pay 17"]
    anywhere.ledger.runs.retry("r1", allow_divergence=True, by="ann")
    completed(anywhere.resume(agent))


def test_a_replay_goes_on_without_a_removed_result_that_it_does_not_read(anywhere):
    cashier = paying_job(anywhere)

    async def work() -> str:
        (await cashier.run("17", thread="pay")).raise_for_status()
        return await confirm()

    run = anywhere.start(agent := anywhere.running(work))
    anywhere.ledger.threads.delete("pay")
    completed(anywhere.agree(agent, run))


def test_a_run_that_was_gone_from_the_first_is_gone_on_replay_too(anywhere):
    cashier = paying_job(anywhere)
    cashier.run_sync("17", run_id="old")
    anywhere.ledger.prune(older_than=0)

    async def work() -> str:
        assert (await cashier.run("17", run_id="old")).output is None
        return await confirm()

    run = anywhere.start(agent := anywhere.running(work))
    completed(anywhere.agree(agent, run))


def test_a_person_can_let_a_run_go_on_without_a_removed_result(ledger):
    cashier = paying_job(desk := Desk("job", ledger))

    async def work() -> str:
        return str([(await cashier.run("17", thread="pay")).output, await confirm()])

    run = desk.start(agent := desk.running(work))
    ledger.threads.delete("pay")
    failed(desk.agree(agent, run), "diverged")
    ledger.runs.retry(run.id, allow_divergence=True, by="ann")
    assert (completed(desk.resume(agent)).output, desk.sent) == ("[None, 'yes']", ["pay 17"])


def test_a_write_that_another_ledger_has_refused_is_not_made_by_a_replay(anywhere, other):
    cashier = paying_job(anywhere, other)

    async def work() -> str:
        try:
            await other.schedules.run_now.aio("rent")
        except NotFound:
            await cashier.schedule("rent", name="rent", cron="@yearly")
            await other.schedules.run_now.aio("rent")
        return await confirm()

    run = anywhere.start(agent := anywhere.running(work))
    completed(anywhere.agree(agent, run))
    assert len(other.runs.list()) == 1


@pytest.mark.parametrize("has_a_standby", [False, True])
def test_a_retry_leaves_a_run_elsewhere_failed_beside_a_standby(anywhere, other, has_a_standby):
    ledger, pay = anywhere.ledger, anywhere.effect("pay", sync=True)
    charge = other.job(
        lambda: 1 // (not first_attempt()) and anywhere.sent.append("card"), name="charge"
    )
    standby = ledger.job(lambda: [current_run().wait_for("late"), pay("invoice")], name="standby")

    async def work() -> str:
        if has_a_standby:
            await current_run().start.aio(standby)
        return (await charge.run()).id

    failed(anywhere.start(agent := anywhere.running(work)))
    ledger.signal("late")
    work_off(ledger, standby)
    (failed if has_a_standby else completed)(anywhere.resume(agent))
    assert anywhere.sent == ["pay invoice" if has_a_standby else "card"]


@pytest.mark.parametrize("moves", ["away", "home"])
def test_a_new_path_does_not_send_what_it_cannot_compare(anywhere, other, impatient, moves):
    here, there = anywhere.effect("pay"), paying_job(anywhere, other).run

    async def work() -> str:
        await (here if first_attempt() == (moves == "away") else there)("17")
        return await confirm()

    run = anywhere.start(agent := anywhere.running(work))
    failed(anywhere.agree(agent, run), "diverged")
    anywhere.ledger.runs.retry(run.id, allow_divergence=True, by="ann")
    assert "in another shard or ledger" in failed(anywhere.resume(agent)).error
    assert anywhere.sent == ["pay 17"]


def test_a_run_keeps_no_copy_of_the_input_of_a_schedule_that_it_steers(ledger):
    paying_job(desk := Desk("job", ledger)).schedule_sync(
        "bob's rent", name="rent", cron="@yearly", user="bob"
    )

    async def work() -> str:
        paused = await ledger.schedules.pause.aio("rent")
        await confirm()
        return paused.input

    run = desk.start(agent := desk.running(work))
    assert "bob's rent" not in repr(ledger.runs.steps(run.id))
    assert completed(desk.agree(agent, run)).output == "bob's rent"
