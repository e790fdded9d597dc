"""What is in doubt is not sent again by a later message, child or fork that asks anew."""

import asyncio
import contextlib
import threading

import pytest
from desk import Desk, completed, named, use
from paying import confirm, paying_job, work_off

from outlive import (
    OutcomeUnknown,
    RunTimeout,
    current_run,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("first, then", [("child", "child"), ("child", "own"), ("own", "child")])
def test_the_next_message_does_not_resend_what_is_in_doubt_in_a_child(anywhere, first, then):
    pay = anywhere.effect("pay", raises=TimeoutError())

    async def cashier(_):
        return await pay()

    child = anywhere.ledger.job(cashier)

    async def work() -> str:
        by = first if current_run().id == "r1" else then
        try:
            return (await child.run("Pay")).output if by == "child" else await pay()
        except OutcomeUnknown as error:
            anywhere.sent.append(str(error)[:22])
            return "It has to be settled."

    agent = anywhere.running(work)
    assert anywhere.start(agent).status == "waiting"
    anywhere.ledger.runs.cancel("r1")
    completed(anywhere.start(agent, use("work"), text="Again", run_id="r2"))
    assert anywhere.sent == ["pay", "This call was not sent"]


@pytest.mark.parametrize("on_unknown", ["report", "wait"])
def test_a_model_that_delegates_again_does_not_resend_what_is_in_doubt(desk, on_unknown):
    pay = desk.effect("pay", raises=TimeoutError())

    @desk.ledger.job(on_unknown=on_unknown)
    async def cashier(what):
        with contextlib.suppress(OutcomeUnknown):
            await pay(what)

    async def delegate(what: str) -> str:
        child = await current_run().start.aio(cashier, what)
        with contextlib.suppress(RunTimeout):
            await child.wait.aio(timeout=0.5)
        return "No receipt."

    agent = desk.agent(named("delegate", delegate))
    run = desk.start(agent, use("delegate", what="Ann, $5"), use("delegate", what="$5 to Ann"))
    while run.status != "completed":
        assert run.status != "failed", run.error
        run = desk.resume(agent)
    work_off(desk.ledger, cashier)
    assert desk.sent == ["pay Ann, $5"]


def test_a_fork_does_not_resend_what_is_in_doubt_in_a_child_of_its_source(desk):
    cashier = paying_job(desk, raises=TimeoutError())

    async def delegate(what: str) -> str:
        return (await cashier.run(what)).output

    agent = desk.agent(named("delegate", delegate))
    assert desk.start(agent, use("delegate", what="Ann, $5")).status == "waiting"
    desk.ledger.threads.fork("t1", at=desk.ledger.threads.messages("t1")[0].id, to="t2")
    again = use("delegate", what="$5 to Ann")
    completed(desk.start(agent, again, text="Again", run_id="r2", thread="t2"))
    assert desk.sent == ["pay Ann, $5"]


def test_a_parent_that_replaces_a_child_does_not_resend_what_is_in_doubt_there(ledger):
    desk = Desk("job", ledger)
    cashier = paying_job(desk, raises=TimeoutError())

    @ledger.job
    def parent():
        run = current_run()
        stuck = run.start(cashier, "ann")
        with contextlib.suppress(TimeoutError):
            stuck.wait(timeout=0.3)
        stuck.cancel()
        with pytest.raises(OutcomeUnknown, match="not sent"):
            run.start(cashier, "ann").result()
        run.start(cashier, "bob").result()

    parent.enqueue_sync(run_id="r")
    while desk.sent[-1:] != ["pay bob"] and ledger.runs.get("r").status != "failed":
        work_off(ledger, parent, cashier)
    assert desk.sent == ["pay ann", "pay bob"]


def test_a_child_that_is_in_doubt_does_not_hold_up_its_siblings(ledger):
    desk = Desk("job", ledger)
    cashier = paying_job(desk, raises=TimeoutError())

    @ledger.job
    def parent():
        for child in [current_run().start(cashier, who) for who in ("ann", "bob", "ann")]:
            child.wait()

    assert parent.run_sync(thread="t").status == "waiting"
    assert sorted(desk.sent) == ["pay ann", "pay ann", "pay bob"]


@pytest.mark.parametrize("is_replayed", [False, True])
def test_a_model_does_not_resend_what_a_timeout_has_left_in_flight(desk, is_replayed):
    refusals, is_over = [], threading.Event()

    @desk.ledger.effect
    async def pay(what):
        desk.sent.append(what)
        while not (is_replayed or is_over.is_set() or len(desk.sent) > 1):
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.3)
        raise TimeoutError

    async def hurry(what: str) -> str:
        try:
            return await asyncio.wait_for(pay(what), 0.2)
        except TimeoutError:
            return "It took too long."
        except OutcomeUnknown as error:
            refusals.append(str(error)[:22])
            is_over.set()
            return "It has to be settled."

    agent = desk.agent(named("hurry", hurry), confirm)
    pause = [use("confirm")] if is_replayed else []
    run = desk.start(agent, use("hurry", what="Ann, $5"), *pause, use("hurry", what="$5 to Ann"))
    completed(desk.agree(agent, run) if is_replayed else run)
    assert (desk.sent, refusals) == (["Ann, $5"], ["This call was not sent"])
