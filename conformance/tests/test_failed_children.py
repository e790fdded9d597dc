"""A parent's retry continues its failed child, unless something may have been sent in its place."""

import asyncio
import contextlib
import contextvars
import signal
import subprocess
import sys

import pytest
from desk import Desk, completed, failed
from paying import confirm, first_attempt, work_off

from outlive import Ledger, ReplayDiverged, current_run
from outlive_conformance.stage import let_pass

pytestmark = pytest.mark.slow


def declined_once(desk, *, only="card"):
    """A job that pays as it is told, and the list of its failures, which is the program's own."""
    pay, declined = desk.effect("pay"), []

    async def cashier(how):
        if how == only and not declined:
            declined.append(how)
            raise ConnectionError
        await pay(how)

    return desk.ledger.job(cashier), declined


async def until(declined):
    while not declined:
        await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    "how",
    ["wait", "result", "timed", "in a step", "as completed", "looked up", "followed", "cancelled"],
)
def test_a_child_is_not_continued_once_its_failure_has_been_paid_for_otherwise(anywhere, how):
    pay, outages = anywhere.effect("pay"), [ConnectionError()]

    def outlast(id):
        while anywhere.ledger.runs.get(id).status != "failed":
            work_off(anywhere.ledger, by_card)

    @anywhere.ledger.job
    async def by_card():
        if outages:
            raise outages.pop()
        await pay("card")

    async def work() -> str:
        child = await current_run().start.aio(by_card)

        async def look():
            await child.wait.aio()

        async def poll():
            await asyncio.to_thread(contextvars.Context().run, work_off, anywhere.ledger, by_card)
            if how == "followed":
                assert [step async for step in anywhere.ledger.runs.follow(child.id)]
            while (
                how != "followed"
                and (await anywhere.ledger.runs.get.aio(child.id)).status != "failed"
            ):
                await asyncio.sleep(0.01)

        with contextlib.suppress(ConnectionError):
            if how in ("looked up", "followed"):
                await current_run().step.aio("poll", poll)
            elif how == "cancelled":
                await asyncio.to_thread(contextvars.Context().run, outlast, child.id)
                await child.cancel.aio()
            elif how == "as completed":
                await anext(aiter(current_run().as_completed([child])))
            elif how == "in a step":
                await current_run().step.aio("look", look)
            else:
                await (child.wait if how == "wait" else child.result).aio(
                    timeout=60 if how == "timed" else None
                )
        await pay("invoice")
        return await child.result.aio()

    agent = anywhere.running(work)
    failed(anywhere.start(agent))
    failed(anywhere.resume(agent))
    assert anywhere.sent == ["pay invoice"]


@pytest.mark.parametrize("how", ["told by a signal", "paid by an answer"])
def test_a_child_is_not_continued_past_a_fallback_that_goes_by_way_of_waits(ledger, how):
    pay, outages = (desk := Desk("job", ledger)).effect("pay", sync=True), [ConnectionError()]

    @ledger.job
    def by_card():
        if outages:
            ledger.signal("declined")
            raise outages.pop()
        pay("card")

    standby = ledger.job(lambda: [current_run().ask("Pay?"), pay("bank")], name="standby")
    (question,) = standby.run_sync().waits

    @ledger.job(retries=1, backoff=0)
    def shop():
        child = current_run().start(by_card)
        if how == "told by a signal":
            current_run().wait_for("declined")
            pay("bank")
        else:
            child.wait()
            ledger.waits.answer(question, "yes", by="shop")
        child.result()

    shop.enqueue_sync(run_id="r")
    while ledger.runs.get("r").status not in ("failed", "completed"):
        work_off(ledger, shop, by_card, standby)
    work_off(ledger, by_card, standby)
    assert desk.sent == ["pay bank"]


def test_a_child_past_its_deadline_is_not_continued_with_a_parent_that_fell_back(ledger):
    pay = (desk := Desk("job", ledger)).effect("pay", sync=True)

    @ledger.job(deadline=60)
    def by_air():
        current_run().step("look", lambda: first_attempt() and current_run().sleep(120))
        pay("air")

    @ledger.job(deadline=600)
    def ship(_):
        child = current_run().start(by_air)
        if child.wait().status == "failed":
            pay("road")
        current_run().sleep(900)
        return str(child.wait().status)

    assert desk.start(ship).status == "waiting"
    for seconds in (100, 1000):
        let_pass(ledger._store, seconds)
        work_off(ledger, by_air, ship)
    failed(ledger.runs.get("r1"), "deadline")
    desk.resume(ship)
    assert desk.sent == ["pay road"]


@pytest.mark.parametrize("who", ["parent", "parent for a sibling", "sibling", "nephew", "enqueued"])
def test_a_child_is_not_continued_past_a_fallback_that_rests_on_no_record(anywhere, who):
    (cashier, declined), pay, ledger = (
        declined_once(anywhere),
        anywhere.effect("pay"),
        anywhere.ledger,
    )

    @ledger.job
    async def watch():
        await until(declined)

    @ledger.job
    async def rescue(is_delegated=False):
        await until(declined)
        await (rescue.run(False) if is_delegated else pay("invoice"))

    async def work() -> str:
        run = current_run()
        child = await run.start.aio(cashier, "card")
        if who == "enqueued":
            await rescue.enqueue(False)
        elif who in ("sibling", "nephew"):
            await (await run.start.aio(rescue, who == "nephew")).result.aio()
        elif who == "parent":
            elsewhere = contextvars.Context().run, work_off, ledger, cashier
            await run.step.aio("look", asyncio.to_thread, *elsewhere)
            await pay("invoice")
        else:
            await (await run.start.aio(watch)).result.aio()
            await pay("invoice")
        return await child.result.aio()

    agent = anywhere.running(work)
    failed(anywhere.start(agent))
    assert "was not continued" in failed(anywhere.resume(agent)).error
    work_off(ledger, cashier, rescue)
    assert anywhere.sent == ["pay invoice"]


@pytest.mark.parametrize("how", ["run", "start"])
@pytest.mark.parametrize("has_run", [False, True])
def test_a_child_is_not_continued_past_a_handlers_fallback(anywhere, how, has_run):
    (cashier, _), pay, ledger = declined_once(anywhere), anywhere.effect("pay"), anywhere.ledger

    @ledger.on("run.ended")
    async def rescue(notice):
        if notice.status == "failed" and notice.run.agent == "cashier":
            await pay("invoice")

    async def work() -> str:
        if how == "run":
            return str(await cashier.run("card"))
        return await (await current_run().start.aio(cashier, "card")).result.aio()

    agent = anywhere.running(work)
    failed(anywhere.start(agent))
    if has_run:
        work_off(ledger, cashier)
    failed(anywhere.resume(agent))
    work_off(ledger, cashier)
    assert anywhere.sent == ["pay invoice"]


def test_a_fan_out_recovers_beside_runs_that_have_sent_nothing(anywhere):
    (cashier, _), mail, ledger = declined_once(anywhere), anywhere.effect("mail"), anywhere.ledger
    look_up = ledger.job(lambda: current_run().step("look", str), name="look_up")
    ledger.on("run.ended", name="log")(lambda notice: None)

    async def work() -> str:
        run = current_run()
        await (await run.start.aio(look_up)).result.aio()
        hows = ["cash", "card", "cheque"]
        children = [await run.start.aio(cashier, how) for how in hows]
        other = await run.start.aio(look_up, name="other")
        for how, child in zip(hows, children, strict=True):
            await child.result.aio()
            await mail(how)
        return await other.result.aio()

    agent = anywhere.running(work)
    failed(anywhere.start(agent))
    work_off(ledger, cashier, look_up)
    completed(anywhere.resume(agent))
    hows = ["card", "cash", "cheque"]
    assert sorted(anywhere.sent) == [f"{what} {how}" for what in ("mail", "pay") for how in hows]


def test_a_person_can_retry_the_child_and_then_its_parent(anywhere):
    (cashier, declined), mail = declined_once(anywhere), anywhere.effect("mail")

    @anywhere.ledger.job
    async def postman():
        await until(declined)  # what is sent before a child has begun is no fallback
        await mail()

    async def work() -> str:
        child = await current_run().start.aio(cashier, "card")
        await (await current_run().start.aio(postman)).result.aio()
        return str(await child.result.aio())

    agent = anywhere.running(work)
    failed(anywhere.start(agent))
    (child,) = anywhere.ledger.runs.list(agent="cashier")
    assert child.id in failed(anywhere.resume(agent)).error
    anywhere.ledger.runs.retry(child.id, by="ann")
    completed(anywhere.resume(agent))
    assert anywhere.sent == ["mail", "pay card"]


@pytest.mark.parametrize(
    "how",
    ["beside a call", "enqueued beside a call", "left by an earlier sibling", "of the same agent"],
)
def test_a_child_is_not_continued_while_a_standby_may_act(anywhere, how):
    pay, ledger, outages = anywhere.effect("pay"), anywhere.ledger, [ConnectionError()]

    async def pay_by(means):
        if means == "invoice":
            await current_run().wait_for.aio("declined")
        elif outages:
            raise outages.pop()
        await pay(means)

    cashier = ledger.job(pay_by, name="cashier")
    standby = cashier if how == "of the same agent" else ledger.job(pay_by, name="standby")
    arm = ledger.job(lambda: standby.enqueue_sync("invoice").id, name="arm")

    async def work() -> str:
        run = current_run()
        if how == "left by an earlier sibling":
            await (await run.start.aio(arm)).result.aio()
        elif how == "enqueued beside a call":
            await standby.enqueue("invoice")
        else:
            await run.start.aio(standby, "invoice")
        if how.endswith("beside a call"):
            return str(await cashier.run("card"))
        return await (await run.start.aio(cashier, "card")).result.aio()

    failed(anywhere.start(agent := anywhere.running(work)))
    work_off(ledger, *{cashier, standby})
    failed(anywhere.resume(agent))
    ledger.signal("declined")
    work_off(ledger, *{cashier, standby})
    assert anywhere.sent == ["pay invoice"]


def test_a_child_is_not_continued_beside_a_standby_that_has_failed_too(anywhere):
    (cashier, declined), pay = declined_once(anywhere), anywhere.effect("pay")
    outages = [ConnectionError()]

    @anywhere.ledger.job
    async def standby():
        await until(declined)
        if outages:
            raise outages.pop()
        await pay("invoice")

    async def work() -> str:
        children = [await current_run().start.aio(*one) for one in [(cashier, "card"), (standby,)]]
        ends = await asyncio.gather(*(one.result.aio() for one in children), return_exceptions=True)
        for error in filter(None, ends):
            raise error
        return "done"

    failed(anywhere.start(agent := anywhere.running(work)))
    failed(anywhere.resume(agent))
    assert "pay card" not in anywhere.sent


@pytest.mark.parametrize("is_early", [False, True])
def test_a_parents_effect_may_be_a_fallback_once_its_child_has_begun(anywhere, is_early):
    (cashier, _), settle = declined_once(anywhere), anywhere.effect("settle")

    async def work() -> str:
        child = await current_run().start.aio(cashier, "card")
        if not is_early:
            await asyncio.to_thread(contextvars.Context().run, work_off, anywhere.ledger, cashier)
        await settle()
        return str(await child.result.aio())

    failed(anywhere.start(agent := anywhere.running(work)))
    (completed if is_early else failed)(anywhere.resume(agent))
    assert anywhere.sent == ["settle", *["pay card"] * is_early]


def test_collecting_a_child_that_has_failed_meanwhile_does_not_try_it_again(anywhere):
    cashier, _ = declined_once(anywhere)

    async def work() -> str:
        child = await current_run().start.aio(cashier, "card")
        await current_run().ask.aio("Go on?")
        return str(await cashier.resume(child.id))

    run = anywhere.start(agent := anywhere.running(work))
    work_off(anywhere.ledger, cashier)
    failed(anywhere.agree(agent, run))
    assert anywhere.sent == []
    completed(anywhere.resume(agent))
    assert anywhere.sent == ["pay card"]


@pytest.mark.parametrize("has_a_handler", [False, True])
def test_a_retry_continues_a_run_in_another_ledger_unless_its_handler_has_paid(
    anywhere, tmp_path, has_a_handler
):
    with Ledger(tmp_path / "other.db") as other:
        desk = Desk("job", other)
        (cashier, _), pay = declined_once(desk), desk.effect("pay", sync=True)
        if has_a_handler:
            other.on("run.ended", name="rescue")(
                lambda it: it.status == "failed" and pay("invoice")
            )

        async def work() -> str:
            return str((await cashier.run("card")).status)

        failed(anywhere.start(agent := anywhere.running(work)))
        work_off(other, cashier)
        (failed if has_a_handler else completed)(anywhere.resume(agent))
        assert desk.sent == ["pay invoice" if has_a_handler else "pay card"]


def test_a_child_is_not_continued_past_a_watchdog_that_outlasts_their_deadline(ledger):
    pay = (desk := Desk("job", ledger)).effect("pay", sync=True)
    by_card = ledger.job(lambda: [current_run().wait_for("shipped"), pay("card")], name="by_card")
    watchdog = ledger.job(lambda: pay("invoice"), name="watchdog")

    @ledger.job(deadline=60)
    def order(_):
        child = current_run().start(by_card)
        watchdog.enqueue_sync(delay=200)
        child.result()

    assert desk.start(order).status == "waiting"
    for seconds in (100, 200):
        let_pass(ledger._store, seconds)
        work_off(ledger, order, by_card, watchdog)
    ledger.signal("shipped")
    ledger.runs.retry("r1")
    failed(desk.resume(order))
    assert desk.sent == ["pay invoice"]


@pytest.mark.parametrize("how", ["asks", "has a child that waits"])
def test_a_sibling_that_listens_is_no_part_of_a_plain_fan_out(anywhere, how):
    pay, ledger, outages = anywhere.effect("pay"), anywhere.ledger, [ConnectionError()]
    listen = ledger.job(lambda: current_run().wait_for("declined"), name="listen")

    @ledger.job
    async def cashier(means):
        if means == "invoice":
            await (current_run().ask.aio("Instead?") if how == "asks" else listen.run())
        elif outages:
            raise outages.pop()
        await pay(means)

    async def work() -> str:
        await current_run().start.aio(cashier, "invoice")
        return await (await current_run().start.aio(cashier, "card")).result.aio()

    failed(anywhere.start(agent := anywhere.running(work)))
    work_off(ledger, cashier, listen)
    failed(anywhere.resume(agent))
    assert anywhere.sent == []


@pytest.mark.parametrize("pauses", [False, True])
@pytest.mark.parametrize("falls_back", [False, True])
def test_a_streamed_child_is_continued_as_a_called_one_is(anywhere, pauses, falls_back):
    pay, outages = anywhere.effect("pay"), [ConnectionError()]

    @anywhere.ledger.job
    async def by_card():
        if pauses:
            await current_run().sleep.aio(0.002)
        if outages:
            raise outages.pop()
        await pay("card")

    async def work() -> str:
        try:
            assert [event async for event in by_card.stream()] == []
        except ConnectionError:
            if not falls_back:
                raise
            await pay("invoice")
            await current_run().ask.aio("Close?")
        return "done"

    run = anywhere.start(agent := anywhere.running(work))
    completed(anywhere.agree(agent, run) if falls_back else anywhere.resume(agent, failed(run).id))
    assert anywhere.sent == ["pay invoice" if falls_back else "pay card"]


def test_collecting_an_enqueued_run_does_not_try_it_again_past_its_handler(anywhere):
    (cashier, _), ledger = declined_once(anywhere), anywhere.ledger
    pay = anywhere.effect("pay", sync=True)
    ledger.on("run.ended", name="rescue")(lambda it: it.run.agent == "cashier" and pay("invoice"))

    async def work() -> str:
        queued = await cashier.enqueue("card")
        await current_run().ask.aio("Go on?")
        return str(await cashier.resume(queued.id))

    run = anywhere.start(agent := anywhere.running(work))
    work_off(ledger, cashier)
    assert "was not continued" in failed(anywhere.agree(agent, run)).error
    assert anywhere.sent == ["pay invoice"]


def test_a_called_child_is_not_continued_past_a_delayed_watchdog(anywhere):
    (cashier, _), ledger = declined_once(anywhere), anywhere.ledger
    pay = anywhere.effect("pay", sync=True)
    watchdog = ledger.job(lambda: pay("invoice"), name="watchdog")

    async def work() -> str:
        await watchdog.enqueue(delay=60)
        return str(await cashier.run("card"))

    failed(anywhere.start(agent := anywhere.running(work)))
    let_pass(ledger._store, 100)
    work_off(ledger, watchdog)
    ledger.runs.retry("r1")
    failed(anywhere.resume(agent))
    assert anywhere.sent == ["pay invoice"]


@pytest.mark.parametrize("falls_back", [False, True])
def test_a_repeated_message_does_not_continue_a_run_past_its_handler(anywhere, falls_back):
    pay, ledger = anywhere.effect("pay", sync=True), anywhere.ledger
    ledger.on("run.ended", name="rescue")(lambda _: falls_back and pay("invoice"))

    def work() -> str:
        if first_attempt():
            raise ConnectionError
        return pay("card")

    failed(anywhere.start(agent := anywhere.running(work)))
    work_off(ledger, agent)
    (failed if falls_back else completed)(anywhere.start(agent))
    (failed if falls_back else completed)(anywhere.resume(agent))
    assert anywhere.sent == ["pay invoice" if falls_back else "pay card"]


@pytest.mark.parametrize(
    "who",
    [
        "nobody",
        "a supervisor",
        "its parent",
        "a helper's parent",
        "a deleted run",
        "its parent's handler",
    ],
)
def test_a_repeated_message_does_not_continue_a_run_past_its_supervisor(anywhere, who):
    (cashier, _), pay = declined_once(anywhere), anywhere.effect("pay")
    falls_back = who != "nobody"

    async def look():
        with contextlib.suppress(ConnectionError):
            await cashier.run("card", run_id="message")

    async def work() -> str:
        await (anywhere.ledger.job(look).run() if who == "a helper's parent" else look())
        return "noted" if who in ("nobody", "its parent's handler") else await pay("invoice")

    @anywhere.ledger.on("run.ended")
    async def rescue(notice):
        if who == "its parent's handler" and notice.run.id == "r1":
            await pay("invoice")

    if not who.startswith("its parent"):
        cashier.enqueue_sync("card", run_id="message")
    completed(anywhere.start(anywhere.running(work)))
    work_off(anywhere.ledger, cashier)
    if who == "a deleted run":
        anywhere.ledger.threads.delete("t1")
    with contextlib.suppress(ConnectionError):
        cashier.run_sync("card", run_id="message")
    with contextlib.suppress(ConnectionError):
        cashier.resume_sync("message")
    assert anywhere.sent == ["pay invoice" if falls_back else "pay card"]


@pytest.mark.parametrize(("is_due", "by_a_child"), [(False, False), (True, False), (True, True)])
def test_a_repeated_message_does_not_continue_a_run_past_its_watchdog(anywhere, is_due, by_a_child):
    pay, ledger = anywhere.effect("pay", sync=True), anywhere.ledger
    watchdog = ledger.job(lambda: anywhere.sent or pay("invoice"), name="watchdog")

    def watch():
        watchdog.enqueue_sync(delay=60)

    def work() -> str:
        ledger.job(watch).run_sync() if by_a_child else watch()
        if first_attempt():
            raise ConnectionError
        return pay("card")

    failed(anywhere.start(agent := anywhere.running(work)))
    let_pass(ledger._store, 100 * is_due)
    work_off(ledger, watchdog)
    (failed if is_due else completed)(anywhere.start(agent))
    assert anywhere.sent == ["pay invoice" if is_due else "pay card"]


@pytest.mark.parametrize("where", ["its code", "its options"])
def test_a_childs_replay_does_not_give_its_parent_an_error_from_before_what_it_has_sent(
    anywhere, impatient, where
):
    ledger, pay, outages = anywhere.ledger, anywhere.effect("pay"), []

    def connect(_=None):
        if outages:
            raise outages.pop()

    async def charge() -> str:
        connect()
        return await pay("card") + await confirm()

    cashier = anywhere.running(charge, options=connect if where == "its options" else None)

    @ledger.job
    def order():
        try:
            return cashier.run_sync("Go").status
        except ReplayDiverged:
            raise
        except Exception:  # the outage, in whatever its framework wraps it
            return anywhere.effect("invoice", sync=True)()

    (question,) = order.run_sync(run_id="r").waits
    ledger.waits.answer(question, "yes", by="ann")
    outages.append(ConnectionError("The gateway is down."))
    assert "The gateway is down" in failed(anywhere.resume(order, "r"), "diverged").error
    completed(anywhere.resume(order, "r"))
    assert anywhere.sent == ["pay card"]


def test_a_started_child_is_not_continued_beside_a_schedule_of_its_parents(anywhere):
    cashier, _ = declined_once(anywhere)

    async def work() -> str:
        await cashier.schedule("invoice", name="watchdog", every=3600)
        return await (await current_run().start.aio(cashier, "card")).result.aio()

    failed(anywhere.start(agent := anywhere.running(work)))
    assert "has made a schedule" in failed(anywhere.resume(agent)).error
    assert anywhere.sent == []


KILLED_BEFORE_IT_HEARS = """
import os, signal, sys
from outlive import Ledger, current_run
from outlive.kernel.children import Parent

ledger = Ledger(sys.argv[1], lease=1)

@ledger.job
def by_card():
    if current_run().attempt == 1:
        raise ConnectionError

@ledger.job
def order():
    if current_run().attempt == 1:
        Parent.raised = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    try:
        return by_card.resume_sync(by_card.enqueue_sync().id).status
    except ConnectionError:
        return "declined"

order.run_sync(run_id="r")
"""


def test_a_kill_gives_a_supervised_run_no_second_try(ledger, url):
    command = [sys.executable, "-c", KILLED_BEFORE_IT_HEARS, url]
    assert [subprocess.call(command) for _ in range(2)] == [-signal.SIGKILL, 0]
    assert ledger.runs.get("r").output == "declined"


def test_one_childs_fan_out_does_not_excuse_a_watchdog_for_another_child(ledger):
    pay = (desk := Desk("job", ledger)).effect("pay", sync=True)
    by_card = ledger.job(lambda: [current_run().wait_for("shipped"), pay("card")], name="by_card")

    @ledger.job
    def clerk(task):
        return pay("invoice") if task == "watch" else current_run().wait_for("shipped")

    @ledger.job(deadline=60)
    def order(_):
        children = current_run().start(clerk, "file"), current_run().start(by_card)
        clerk.enqueue_sync("watch", delay=200)
        for child in children:
            child.result()

    assert desk.start(order).status == "waiting"
    for seconds in (100, 200):
        let_pass(ledger._store, seconds)
        work_off(ledger, order, by_card, clerk)
    ledger.signal("shipped")
    ledger.runs.retry("r1")
    run = desk.resume(order)
    assert desk.sent == ["pay invoice"]
    failed(run)
