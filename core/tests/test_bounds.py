"""`deadline=` and `budget=` on plain jobs."""

import asyncio
import contextlib
from datetime import timedelta
from decimal import Decimal

import pytest
from deadlines import HOUR, pass_while_parked, pass_while_running

from outlive import Budget, StepKind, UsageError, current_run
from outlive.adapter import ModelUsage, current_attempt

pytestmark = pytest.mark.slow


def ended(run):
    return run.status, run.reason


@pytest.mark.parametrize(
    "most",
    [
        {},
        {"tokens": 0},
        {"tokens": 1.5},
        {"tokens": True},
        {"model_calls": -1},
        {"model_calls": "3"},
        {"amount": 0},
        {"amount": "-1"},
        {"amount": "much"},
        {"amount": "0.0000001"},
        {"amount": float("nan")},
        {"amount": float("inf")},
    ],
    ids=str,
)
def test_a_bad_budget_is_refused(most):
    with pytest.raises(UsageError, match="Budget"):
        Budget(**most)


@pytest.mark.parametrize(
    "settings",
    [
        {"deadline": 0},
        {"deadline": timedelta(seconds=-1)},
        {"deadline": "soon"},
        {"deadline": float("nan")},
        {"budget": 50_000},
        {"budget": {"tokens": 1}},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(sqlite_ledger, settings):
    with pytest.raises(UsageError, match=next(iter(settings))):
        sqlite_ledger.job(name="work", **settings)(lambda: None)


async def test_charges_use_up_an_amount_and_a_resume_has_what_is_then_declared(ledger, send, sent):
    async def work():
        for what in "abc":
            await send(what)
            await ledger.usage.charge.aio("sms", "0.50")

    job = ledger.job(budget=Budget(amount="1.00"), retries=3, backoff=0)(work)
    run = await job.run(run_id="r1")
    assert (*ended(run), run.attempt, sent) == ("failed", "budget", 1, ["a", "b"])
    assert (ended(await job.resume("r1")), sent) == (("failed", "budget"), ["a", "b"])

    run = await ledger.job(budget=Budget(amount=2))(work).resume("r1")
    assert (run.status, sent) == ("completed", ["a", "b", "c"])
    assert ledger.usage.total().amount == Decimal("1.5")


async def test_a_resume_without_a_budget_has_none(ledger, send, sent):
    async def work():
        await ledger.usage.charge.aio("sms", 1)
        await send("a")

    assert (await ledger.job(budget=Budget(amount=1))(work).run(run_id="r1")).reason == "budget"
    assert ((await ledger.job(work).resume("r1")).status, sent) == ("completed", ["a"])


@pytest.mark.parametrize(
    ("budget", "done"),
    [(Budget(tokens=240), ["ask", "step", "ask"]), (Budget(model_calls=2), ["ask", "step"] * 2)],
    ids=["tokens", "model calls"],
)
def test_tokens_stop_any_new_work_and_calls_only_the_next_call(ledger, sent, budget, done):
    @ledger.job(budget=budget)
    def work():
        about = {"kind": StepKind.MODEL, "usage": lambda _: ModelUsage("small", 100, 20, 60, 5)}
        for number in range(3):
            current_attempt().step(f"reply {number}", lambda: sent.append("ask"), **about)
            current_run().step("note", sent.append, "step")

    assert (ended(work.run_sync()), sent) == (("failed", "budget"), done)


async def test_no_handler_undoes_a_stop_and_a_resume_has_a_new_deadline(
    ledger, send, sent, monkeypatch
):
    @ledger.job(deadline=HOUR, retries=3, backoff=0)
    async def work():
        await send("a")
        if current_run().attempt == 1:
            pass_while_running(monkeypatch)
        with contextlib.suppress(BaseException):
            await send("b")
        return "done"

    run = await work.run(run_id="r1")
    assert (*ended(run), run.attempt, sent) == ("failed", "deadline", 1, ["a"])
    assert ((await work.resume("r1")).output, sent) == ("done", ["a", "b"])


@pytest.mark.parametrize("then", ["returns", "takes a step"])
async def test_an_effect_in_flight_finishes(ledger, send, sent, monkeypatch, then):
    has_begun = asyncio.Event()

    @ledger.effect
    async def pay():
        has_begun.set()
        while not current_attempt().halted:
            await asyncio.sleep(0.005)
        await asyncio.sleep(0.05)
        if then == "takes a step":
            await current_run().step.aio("receipt", str)
        sent.append("pay")

    async def overstay():
        await has_begun.wait()
        if current_run().attempt == 1:
            pass_while_running(monkeypatch)
        await send("mail")

    @ledger.job(deadline=HOUR)
    async def work():
        await asyncio.gather(pay(), overstay())

    assert (ended(await work.run(run_id="r1")), sent) == (("failed", "deadline"), ["pay"])
    assert [effect.state for effect in ledger.effects.list()] == ["completed"]
    assert ((await work.resume("r1")).status, sent) == ("completed", ["pay", "mail"])


async def test_a_run_that_needs_nothing_more_completes_after_its_deadline(ledger, monkeypatch):
    @ledger.job(deadline=HOUR)
    async def work():
        pass_while_running(monkeypatch)

    assert (await work.run()).status == "completed"


async def test_a_run_that_waits_ends_at_its_deadline(ledger):
    @ledger.job(deadline=timedelta(hours=1))
    async def work():
        await current_run().ask.aio("Go on?")

    [wait] = (await work.run(run_id="r1")).waits
    pass_while_parked(ledger)
    await ledger.worker(work).run(until_idle=True)
    assert ended(ledger.runs.get("r1")) == ("failed", "deadline")
    assert ledger.waits.get(wait.id).status == "withdrawn"
