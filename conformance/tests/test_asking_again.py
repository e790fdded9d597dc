"""A replay does not repeat the runs, signals and schedules that its run has set going."""

import asyncio
import contextlib
import contextvars
import functools
import secrets
import signal
import subprocess
import sys
import threading
import time
import uuid
from datetime import UTC, datetime

import pytest
from desk import Desk, completed, failed, use
from paying import Payment, by_data, confirm, first_attempt, paying_job, work_off

from outlive import (
    EffectFailed,
    Ledger,
    NotApplied,
    NotFound,
    OutcomeUnknown,
    Refused,
    StaleVerdict,
    current_run,
)
from outlive.adapter import Halt
from outlive.operating import timeline
from outlive_conformance.stage import let_pass

pytestmark = pytest.mark.slow


def refused_once(desk):
    refusals = [Refused("Declined.")]

    @desk.ledger.effect
    async def pay():
        if refusals:
            raise refusals.pop()
        desk.sent.append("card")

    return pay


def test_children_that_differ_only_in_their_data_are_not_taken_for_each_other(anywhere):
    cashier = by_data(anywhere)

    async def work() -> str:
        for who in ["ann"] if first_attempt() else ["bob", "ann"]:
            await cashier.enqueue("pay", data=who)
        raise ConnectionError

    agent = anywhere.running(work)
    failed(anywhere.start(agent))
    failed(anywhere.resume(agent), "diverged")
    work_off(anywhere.ledger, cashier)
    assert anywhere.sent == ["pay ann"]


@pytest.mark.parametrize("how", ["run", "enqueue"])
def test_a_childs_fresh_defaults_and_data_may_differ_on_replay(anywhere, how):
    pay = anywhere.effect("pay")

    @anywhere.ledger.job
    async def cashier(payment):
        await pay(payment.to)

    async def work() -> str:
        for _ in range(2):
            await getattr(cashier, how)(Payment(to="ann"), data=str(uuid.uuid4()))
        return await confirm()

    agent = anywhere.running(work)
    completed(anywhere.agree(agent, anywhere.start(agent)))
    work_off(anywhere.ledger, cashier)
    assert anywhere.sent == ["pay ann"] * 2


@pytest.mark.parametrize("is_apart", [False, True])
def test_a_signal_or_a_scheduled_run_is_not_repeated_by_a_replay(anywhere, tmp_path, is_apart):
    with Ledger(tmp_path / "other.db") as other:
        ledger, got = other if is_apart else anywhere.ledger, []
        cashier = paying_job(anywhere, ledger)
        cashier.schedule_sync("all", name="payroll", cron="@yearly")

        async def work() -> str:
            once = await cashier.schedule("ann", name="once", at=datetime.now(UTC))
            queued = await ledger.schedules.run_now.aio("payroll")
            got.append((await ledger.signal.aio("paid"), queued.id, once.at))
            return await confirm()

        agent = anywhere.running(work)
        run = anywhere.start(agent)
        work_off(ledger, cashier)
        completed(anywhere.agree(agent, run))
        work_off(ledger, cashier)
    assert (sorted(anywhere.sent), got[1:]) == (["pay all", "pay ann"], got[:1])


def test_a_replay_does_not_steer_a_schedule_again(anywhere):
    cashier, schedules = paying_job(anywhere), anywhere.ledger.schedules

    async def work() -> str:
        await cashier.schedule("bob", name="other", cron="@yearly")
        for steer in (schedules.pause, schedules.resume, schedules.delete):
            await steer.aio("other")
        await schedules.delete.aio("once")
        await cashier.schedule("ann", name="once", at=datetime.now(UTC))
        return await confirm()

    agent = anywhere.running(work)
    completed(anywhere.agree(agent, anywhere.start(agent)))
    work_off(anywhere.ledger, cashier)
    assert anywhere.sent == ["pay ann"]


def test_a_replay_that_gives_a_schedule_another_name_has_diverged(anywhere, impatient):
    cashier = paying_job(anywhere)

    async def work() -> str:
        await cashier.schedule(id := str(uuid.uuid4()), name=id, at=datetime.now(UTC))
        raise ConnectionError

    agent = anywhere.running(work)
    failed(anywhere.start(agent))
    failed(anywhere.resume(agent), "diverged")
    assert len(anywhere.ledger.schedules.list()) == 1


def test_a_signal_with_a_fresh_default_is_not_repeated_by_a_replay(anywhere):
    numbers = []

    async def work() -> str:
        numbers.append(await anywhere.ledger.signal.aio("paid", Payment(to="ann")))
        return await confirm()

    agent = anywhere.running(work)
    completed(anywhere.agree(agent, anywhere.start(agent)))
    assert numbers == [1, 1]


@pytest.mark.parametrize("now", [time.time, datetime.now, lambda: f"at {datetime.now(UTC)}"])
def test_a_signal_that_tells_the_time_is_not_repeated_by_a_replay(anywhere, now):
    numbers = []

    async def work() -> str:
        for who in ("ann", "bob"):
            numbers.append(await anywhere.ledger.signal.aio("paid", {"to": who, "at": now()}))
        return await confirm()

    agent = anywhere.running(work)
    completed(anywhere.agree(agent, anywhere.start(agent)))
    assert numbers == [1, 2, 1, 2]


@pytest.mark.parametrize("fresh", [uuid.uuid4, secrets.token_urlsafe, time.monotonic])
def test_a_replay_that_gives_a_signal_another_id_has_diverged(anywhere, impatient, fresh):
    async def work() -> str:
        await anywhere.ledger.signal.aio("paid", {"id": fresh()})
        return await confirm()

    agent = anywhere.running(work)
    failed(anywhere.agree(agent, anywhere.start(agent)), "diverged")
    assert anywhere.ledger.signal("next") == 2


def test_concurrent_signals_that_differ_in_their_ids_are_sent_once_in_whichever_order(anywhere):
    ids, numbers = [uuid.uuid4(), uuid.uuid4()], {}

    async def tell(id, pause):
        await asyncio.sleep(pause)
        numbers[id] = await anywhere.ledger.signal.aio("paid", id)

    async def work() -> str:
        await asyncio.gather(tell(ids[0], 0.05), *([] if first_attempt() else [tell(ids[1], 0)]))
        if first_attempt():
            raise ConnectionError
        return "told"

    failed(anywhere.start(agent := anywhere.running(work)))
    completed(anywhere.resume(agent))
    assert [numbers[id] for id in ids] == [1, 2]


def test_code_that_reads_its_plan_may_skip_the_signals_of_finished_steps(ledger, impatient):
    numbers = []

    @ledger.job
    def move(_):
        plan = current_run().plan
        for step in (plan.get() or plan.set("Move", ["pack", "drive"])).steps:
            if not step.finished:
                numbers.append(ledger.signal("done", step.id))
                plan.mark(step.id, "done")
                if first_attempt():
                    raise ConnectionError

    failed((desk := Desk("job", ledger)).start(move))
    completed(desk.resume(move))
    assert numbers == [1, 2]


def test_code_that_reads_its_plan_does_not_repeat_a_signal_with_another_id(ledger, impatient):
    @ledger.job
    def move(_):
        plan = current_run().plan
        plan.get() or plan.set("Move", ["pack"])
        ledger.signal("moving", uuid.uuid4())
        plan.do("pack", int)
        raise ConnectionError

    failed((desk := Desk("job", ledger)).start(move))
    failed(desk.resume(move), "diverged")
    assert ledger.signal("next") == 2


@pytest.mark.parametrize("how", ["at", "run_now"])
def test_a_replay_that_leaves_a_scheduled_run_behind_has_diverged(anywhere, impatient, how):
    cashier = paying_job(anywhere)
    cashier.schedule_sync("ann", name="payroll", cron="@yearly")

    async def work() -> str:
        if not first_attempt():
            return await anywhere.effect("pay")("ann")
        if how == "at":
            await cashier.schedule("ann", name="later", at=datetime.now(UTC))
        else:
            await anywhere.ledger.schedules.run_now.aio("payroll")
        raise ConnectionError

    agent = anywhere.running(work)
    failed(anywhere.start(agent))
    failed(anywhere.resume(agent), "diverged")
    work_off(anywhere.ledger, cashier)
    assert anywhere.sent == ["pay ann"]


def test_an_error_stands_once_its_fallback_has_been_scheduled(anywhere, impatient):
    cashier, refusals = paying_job(anywhere), [Refused("Not now.")]

    @anywhere.ledger.effect
    async def pay():
        if refusals:
            raise refusals.pop()
        anywhere.sent.append("pay at once")

    async def work() -> str:
        try:
            await pay()
        except EffectFailed:
            await cashier.schedule("ann", name="later", at=datetime.now(UTC))
            raise

    agent = anywhere.running(work)
    anywhere.start(agent)
    anywhere.resume(agent)
    work_off(anywhere.ledger, cashier)
    assert anywhere.sent == ["pay ann"]


@pytest.mark.parametrize("in_a_handler", [False, True])
def test_a_step_that_has_signalled_is_not_tried_again_with_other_arguments(
    anywhere, impatient, in_a_handler
):
    async def kick(_):
        await anywhere.ledger.signal.aio("go")
        raise ConnectionError

    async def work() -> str:
        step = functools.partial(current_run().step.aio, "kick", kick, current_run().attempt)
        try:
            return str(1 // (not in_a_handler)) + await step()
        except ZeroDivisionError:
            return await step()

    agent = anywhere.running(work)
    failed(anywhere.start(agent))
    failed(anywhere.resume(agent), "diverged")
    assert anywhere.ledger.signal("next") == 2


def test_a_signal_that_tells_of_an_error_does_not_keep_it_from_being_retried(anywhere):
    async def look():
        try:
            return 1 // (not first_attempt())
        except ZeroDivisionError:
            await anywhere.ledger.signal.aio("trouble")
            raise

    async def work() -> str:
        return str(await current_run().step.aio("look", look))

    agent = anywhere.running(work)
    failed(anywhere.start(agent))
    completed(anywhere.resume(agent))


@pytest.mark.parametrize(
    "where",
    ["the run", "a gathered step", "a gathered child", "a started child", "an enqueued run"],
)
def test_an_error_that_was_signalled_is_not_retried_unasked(anywhere, where):
    pay, outages = anywhere.effect("pay"), [ConnectionError()]

    async def charge() -> str:
        try:
            if outages:
                raise outages.pop()
            return await pay("card")
        except ConnectionError:
            await anywhere.ledger.signal.aio("send an invoice")
            raise

    cashier = anywhere.ledger.job(charge)

    async def work() -> str:
        if where == "a started child":
            return await (await current_run().start.aio(cashier)).result.aio()
        if where == "an enqueued run":
            return str(await cashier.resume((await cashier.enqueue()).id))
        if where == "the run":
            return await charge()
        step = current_run().step.aio
        stock = step("stock", lambda: 1 // (not first_attempt()))
        paying = cashier.run() if where == "a gathered child" else step("charge", charge)
        for outcome in await asyncio.gather(stock, paying, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome
        return "paid"

    run = failed(anywhere.start(agent := anywhere.running(work, retries=2, backoff=0)))
    assert "was sent while the error was handled" in run.error
    if where == "the run":  # nor by a message that is delivered again
        failed(anywhere.start(agent))
    assert anywhere.sent == []


@pytest.mark.parametrize("how", ["an answer", "a schedule"])
def test_a_standby_that_was_woken_before_the_error_left_stops_its_retries(anywhere, how):
    ledger, pay = anywhere.ledger, anywhere.effect("pay")
    standby = ledger.job(lambda: current_run().ask("Take over?"), name="standby")
    (question,) = standby.run_sync().waits
    ledger.schedules.pause(standby.schedule_sync(name="later", cron="@yearly").name)

    async def work() -> str:
        try:
            return await pay(str(1 // (not first_attempt())))
        except ZeroDivisionError:
            if how == "an answer":
                await ledger.waits.answer.aio(question, "yes", by="clerk")
            else:
                await ledger.schedules.resume.aio("later")
            raise

    run = failed(anywhere.start(anywhere.running(work, retries=2, backoff=0)))
    assert (run.attempt, anywhere.sent) == (1, [])


def test_a_replay_has_its_fork_although_the_source_has_gone(desk):
    threads = desk.ledger.threads
    completed(desk.start(desk.agent(confirm), text="Hello", thread="source", run_id="r0"))

    @desk.ledger.job
    def move(_):
        fork = threads.fork("source")
        threads.delete("source")
        return [fork.id, current_run().ask("Done?")]

    run = completed(desk.agree(move, desk.start(move)))
    assert threads.messages(run.output[0])


def test_a_replay_that_fails_short_of_its_effect_signals_no_fallback(anywhere, impatient):
    pay, outages = anywhere.effect("pay"), []

    async def work() -> str:
        try:
            if outages:
                raise outages.pop()
            await pay("card")
        except ConnectionError:
            await anywhere.ledger.signal.aio("send an invoice")
        return await confirm()

    run = anywhere.start(agent := anywhere.running(work))
    outages.append(ConnectionError())
    failed(anywhere.agree(agent, run), "diverged")
    completed(anywhere.resume(agent))
    assert (anywhere.sent, anywhere.ledger.signal("first")) == (["pay card"], 1)


@pytest.mark.parametrize("how", ["enqueue", "signal"])
def test_a_pause_that_is_gathered_as_a_value_sets_no_fallback_going(anywhere, how):
    pay, cashier = anywhere.effect("card", approval=True), paying_job(anywhere)

    async def work() -> str:
        (end,) = await asyncio.gather(pay(), return_exceptions=True)
        if isinstance(end, BaseException):
            await (cashier.enqueue if how == "enqueue" else anywhere.ledger.signal.aio)("cheque")
        return "paid"

    completed(anywhere.agree(agent := anywhere.running(work), anywhere.start(agent)))
    work_off(anywhere.ledger, cashier)
    assert (anywhere.sent, anywhere.ledger.signal("first")) == (["card"], 1)


def test_a_task_beside_a_pause_can_ask_for_what_ends_it(anywhere):
    async def request(listening):
        await asyncio.wait([listening])
        await anywhere.ledger.signal.aio("request")

    async def work() -> str:
        listening = asyncio.ensure_future(current_run().wait_for.aio("reply"))
        return str(await asyncio.gather(listening, request(listening), return_exceptions=True))

    assert anywhere.start(anywhere.running(work)).status == "waiting"
    assert anywhere.ledger.signal("next") == 2


def test_retries_do_not_go_past_a_signal_that_has_followed_a_refusal(anywhere):
    pay = refused_once(anywhere)

    async def work() -> str:
        try:
            return str(await pay())
        except EffectFailed as error:
            refusal = error
        await anywhere.ledger.signal.aio("send an invoice")
        await current_run().sleep.aio(60)
        raise ConnectionError from refusal

    anywhere.start(agent := anywhere.running(work, retries=1, backoff=0))
    let_pass(anywhere.ledger._store, 100)
    failed(anywhere.resume(agent))
    assert anywhere.sent == []


def test_a_signal_in_place_of_what_has_failed_is_part_of_the_path(anywhere, impatient):
    pay, outages = anywhere.effect("pay"), [ConnectionError()]

    async def work() -> str:
        try:
            if outages:
                raise outages.pop()
            return await pay("card")
        except ConnectionError:
            await anywhere.ledger.signal.aio("send an invoice")
        raise TimeoutError

    failed(anywhere.start(anywhere.running(work, retries=1, backoff=0)), "diverged")
    assert anywhere.sent == []


@pytest.mark.parametrize("in_a_group", [False, True])
def test_a_pause_is_no_ending_for_code_that_sends_at_the_end(anywhere, in_a_group):
    cashier, ledger = paying_job(anywhere), anywhere.ledger

    async def work() -> str:
        try:
            if not in_a_group:
                return await confirm()
            async with asyncio.TaskGroup() as group:
                asking = group.create_task(confirm())
            return asking.result()
        finally:
            with contextlib.suppress(Halt):
                await ledger.signal.aio("over")
            await cashier.enqueue("ann")

    run = anywhere.start(agent := anywhere.running(work))
    assert (ledger.runs.list(agent="cashier"), ledger.signal("first")) == ([], 1)
    completed(anywhere.agree(agent, run))
    assert (len(ledger.runs.list(agent="cashier")), ledger.signal("last")) == (1, 3)


def test_an_error_is_retried_although_another_one_was_signalled(anywhere):
    async def work() -> str:
        try:
            raise ConnectionError
        except ConnectionError:
            await anywhere.ledger.signal.aio("trouble")
        return str(1 // (not first_attempt()))

    completed(anywhere.start(anywhere.running(work, retries=1, backoff=0)))


@pytest.mark.parametrize("fails_in_the_handler", [False, True])
def test_a_handled_error_stands_once_a_signal_has_followed_it(anywhere, fails_in_the_handler):
    pay = refused_once(anywhere)

    async def work() -> str:
        try:
            await pay()
        except EffectFailed:
            await anywhere.ledger.signal.aio("send an invoice")
            assert not (fails_in_the_handler and first_attempt())
        return str(1 // (not first_attempt()))

    agent = anywhere.running(work)
    failed(anywhere.start(agent))
    completed(anywhere.resume(agent))
    assert (anywhere.sent, anywhere.ledger.signal("next")) == ([], 2)


def test_a_step_with_other_arguments_does_not_leave_a_second_schedule(anywhere, impatient):
    cashier = paying_job(anywhere)

    async def subscribe(id):
        await cashier.schedule("ann", name=f"bill {id}", cron="@monthly")
        raise ConnectionError

    async def work() -> str:
        return await current_run().step.aio("subscribe", subscribe, current_run().attempt)

    agent = anywhere.running(work)
    failed(anywhere.start(agent))
    failed(anywhere.resume(agent), "diverged")
    assert len(anywhere.ledger.schedules.list()) == 1


@pytest.mark.parametrize("how", ["runs.undo", "effects.undo", "runs.retry"])
def test_a_replay_does_not_steer_another_run_again(anywhere, how):
    ledger, tries = anywhere.ledger, []

    def refuse(_=None):
        tries.append(how)
        raise Refused("The card is blocked.")

    pay = anywhere.effect("pay", sync=True, undo=refuse)
    order = ledger.job(lambda: [pay(), 1 / 0] if how != "runs.retry" else refuse(), name="order")
    failed(anywhere._outcome(order.run_sync, run_id="o"))
    tries.clear()

    async def work() -> str:
        if how == "effects.undo":
            await ledger.effects.undo.aio((await ledger.effects.list.aio(name="pay"))[0], by="ann")
        else:
            await getattr(ledger.runs, how.removeprefix("runs.")).aio("o", by="ann")
        return await confirm()

    agent = anywhere.running(work)
    run = anywhere.start(agent)
    work_off(ledger, order)
    completed(anywhere.agree(agent, run))
    work_off(ledger, order)
    assert tries == [how]


@pytest.mark.parametrize("retry_is_first", [False, True])
def test_retrying_another_run_is_part_of_the_path(anywhere, impatient, retry_is_first):
    ledger, pay, outages = anywhere.ledger, anywhere.effect("pay"), [ConnectionError()]

    @ledger.job
    async def by_air():
        if outages:
            raise outages.pop()
        await pay("air")

    async def work() -> str:
        await (ledger.runs.retry.aio("o") if first_attempt() == retry_is_first else pay("road"))
        raise ConnectionError

    failed(anywhere._outcome(by_air.run_sync, run_id="o"))
    agent = anywhere.running(work)
    failed(anywhere.start(agent))
    failed(anywhere.resume(agent), "diverged")
    work_off(ledger, by_air)
    assert len(anywhere.sent) == 1


def test_a_replay_is_refused_what_the_run_was_refused(anywhere):
    async def work() -> str:
        for steer in (anywhere.ledger.runs.retry, anywhere.ledger.schedules.run_now):
            with pytest.raises(NotFound):
                await steer.aio("nothing")
        return await confirm()

    agent = anywhere.running(work)
    completed(anywhere.agree(agent, anywhere.start(agent)))


@pytest.mark.parametrize("is_stale", [False, True])
def test_a_replay_does_not_give_its_verdict_on_a_later_attempt(anywhere, is_stale):
    ledger = anywhere.ledger
    pay = anywhere.effect("pay", sync=True, intent=True, raises=TimeoutError())

    def send():
        with pytest.raises(OutcomeUnknown):
            pay("ann")

    async def work() -> str:
        (unknown,) = await ledger.effects.list.aio()
        if is_stale and first_attempt():
            settle = functools.partial(ledger.effects.resolve, unknown, NotApplied(), by="ann")
            await asyncio.to_thread(contextvars.Context().run, settle)
        with pytest.raises(StaleVerdict) if is_stale else contextlib.nullcontext():
            await ledger.effects.resolve.aio(unknown, NotApplied(), by="the bank")
        return await confirm()

    send()
    run = anywhere.start(agent := anywhere.running(work))
    send()
    completed(anywhere.agree(agent, run))
    send()
    assert anywhere.sent == ["pay ann"] * 2


def test_a_replay_does_not_cancel_a_run_that_it_has_retried(anywhere):
    ledger, cashier = anywhere.ledger, anywhere.ledger.job(lambda: 1 / 0, name="cashier")

    async def work() -> str:
        await ledger.runs.cancel.aio("o")
        await ledger.runs.retry.aio("o")
        return await confirm()

    failed(anywhere._outcome(cashier.run_sync, run_id="o"))
    agent = anywhere.running(work)
    completed(anywhere.agree(agent, anywhere.start(agent)))
    assert ledger.runs.get("o").status == "queued"


def test_a_replay_does_not_delete_a_thread_that_its_run_has_begun_anew(anywhere):
    cashier = paying_job(anywhere)
    cashier.run_sync("bob", thread="till")

    async def work() -> str:
        await anywhere.ledger.threads.delete.aio("till")
        await cashier.enqueue("ann", thread="till")
        return await confirm()

    agent = anywhere.running(work)
    completed(anywhere.agree(agent, anywhere.start(agent)))
    work_off(anywhere.ledger, cashier)
    assert anywhere.sent == ["pay bob", "pay ann"]


def test_a_run_can_delete_its_own_thread(ledger):
    ledger.job(lambda: ledger.threads.delete("t").runs, name="job").run_sync(run_id="r", thread="t")
    assert ledger.runs.get("r").removed


def test_a_replay_does_not_answer_another_runs_next_question(anywhere, impatient):
    ledger, pay = anywhere.ledger, anywhere.effect("pay", sync=True)

    @ledger.job
    def dunning():
        while current_run().ask("Remind them?"):
            pay()

    async def work() -> str:
        (question,) = (await ledger.runs.get.aio("o")).waits
        await ledger.waits.answer.aio(question, "yes", by="ann")
        return await confirm()

    dunning.run_sync(run_id="o")
    run = anywhere.start(agent := anywhere.running(work))
    dunning.resume_sync("o")
    failed(anywhere.agree(agent, run), "diverged")
    dunning.resume_sync("o")
    assert anywhere.sent == ["pay"]


def test_a_run_can_cancel_itself(ledger):
    job = ledger.job(lambda: ledger.runs.cancel("r").id, name="job")
    assert job.run_sync(run_id="r").status == "cancelled"


def test_a_supervised_run_that_failed_elsewhere_is_not_retried_by_a_replay(anywhere):
    pay, outages, has_begun = anywhere.effect("pay"), [ConnectionError()], threading.Event()

    @anywhere.ledger.job
    async def cashier(who):
        if outages:
            has_begun.set()
            await asyncio.sleep(0.5)
            raise outages.pop()
        await pay(f"{who} by the cashier")

    worker = threading.Thread(target=work_off, args=(anywhere.ledger, cashier))

    async def work() -> str:
        queued = await cashier.enqueue("ann")
        if first_attempt():
            worker.start()
            await asyncio.to_thread(has_begun.wait)
        with contextlib.suppress(ConnectionError):
            await cashier.resume(queued.id)
        await pay("ann")
        return await confirm()

    agent = anywhere.running(work)
    run = anywhere.start(agent)
    worker.join()
    completed(anywhere.agree(agent, run))
    assert anywhere.sent == ["pay ann"]


def test_a_supervised_run_that_was_stopped_is_not_retried_by_a_replay(anywhere):
    pay = anywhere.effect("pay")

    @anywhere.ledger.job(deadline=0.3)
    async def cashier(who):
        await current_run().step.aio("look up", asyncio.sleep, 0.35)
        await pay(f"{who} by the cashier")

    async def work() -> str:
        failed(await cashier.resume((await cashier.enqueue("ann")).id), "deadline")
        await pay("ann")
        return await confirm()

    agent = anywhere.running(work)
    completed(anywhere.agree(agent, anywhere.start(agent)))
    assert anywhere.sent == ["pay ann"]


@pytest.mark.parametrize("how", ["pruned", "erased"])
def test_a_replay_finds_its_answer_taken_though_that_run_has_been_removed(anywhere, how):
    ledger, pay = anywhere.ledger, anywhere.effect("pay", sync=True)
    order = ledger.job(lambda: current_run().ask("Pay?") and pay("by order"), name="order")
    (question,) = order.run_sync(run_id="o", user="bob").waits

    async def work() -> str:
        try:
            assert (await ledger.waits.answer.aio(question, "yes", by="ann")).status == "answered"
        except NotFound:
            await asyncio.to_thread(pay, "instead")
        return await confirm()

    run = anywhere.start(agent := anywhere.running(work))
    completed(order.resume_sync("o"))
    let_pass(ledger._store, 100)
    ledger.prune(older_than=1) if how == "pruned" else ledger.erase(user="bob")
    assert ledger.runs.get("o").removed
    completed(anywhere.agree(agent, run))
    assert anywhere.sent == ["pay by order"]


@pytest.mark.parametrize("is_asked_at_once", [False, True])
def test_a_retry_goes_on_to_the_other_questions_but_not_to_the_next(
    anywhere, impatient, is_asked_at_once
):
    ledger, pay = anywhere.ledger, anywhere.effect("pay")

    async def remind(who):
        await current_run().ask.aio(f"Remind {who}?")
        await pay(who)

    @ledger.job
    async def dunning():
        if is_asked_at_once:
            return await asyncio.gather(remind("ann"), remind("bob"), return_exceptions=True)
        return [await remind(who) for who in ("ann", "bob")]

    async def work() -> str:
        question, *_ = (await ledger.runs.get.aio("o")).waits
        await ledger.waits.answer.aio(question, "yes", by="ann")
        if first_attempt():
            raise ConnectionError
        return "done"

    assert len(dunning.run_sync(run_id="o").waits) == 1 + is_asked_at_once
    failed(anywhere.start(agent := anywhere.running(work)))
    dunning.resume_sync("o")
    run = anywhere.resume(agent)
    completed(run) if is_asked_at_once else failed(run, "diverged")
    dunning.resume_sync("o")
    assert len(anywhere.sent) == 1 + is_asked_at_once


def test_a_signal_that_a_deploy_has_put_in_a_step_is_not_sent_again(anywhere, impatient):
    ledger, ship = anywhere.ledger, anywhere.effect("ship", sync=True)

    @ledger.job
    def warehouse():
        while True:
            ship(current_run().wait_for("ship"))

    async def work() -> str:
        send = functools.partial(ledger.signal.aio, "ship", "17")
        await (send() if first_attempt() else current_run().step.aio("dispatch", send))
        return await current_run().wait_for.aio("delivered")

    warehouse.run_sync()
    anywhere.start(agent := anywhere.running(work))
    ledger.signal("delivered", "done")
    failed(anywhere.resume(agent), "diverged")
    ledger.runs.retry("r1", allow_divergence=True, by="ann")
    completed(anywhere.resume(agent))
    work_off(ledger, warehouse)
    assert anywhere.sent == ["ship 17"]


@pytest.mark.parametrize("instead", ["another signal", "an effect"])
def test_a_signal_is_part_of_the_path(anywhere, impatient, instead):
    ledger, ship = anywhere.ledger, anywhere.effect("ship")

    async def work() -> str:
        if first_attempt():
            await ledger.signal.aio("by air")
            raise ConnectionError
        return str(await (ship() if instead == "an effect" else ledger.signal.aio("by road")))

    failed(anywhere.start(agent := anywhere.running(work)))
    failed(anywhere.resume(agent), "diverged")
    assert (anywhere.sent, ledger.signal("last")) == ([], 2)


@pytest.mark.parametrize("how", ["a recurring schedule", "a signal in a handler"])
def test_what_a_run_has_set_going_before_an_event_is_part_of_the_path(anywhere, impatient, how):
    cashier, pay = paying_job(anywhere), anywhere.effect("pay")

    async def work() -> str:
        try:
            if not first_attempt():
                await pay("in advance")
            elif how == "a recurring schedule":
                await cashier.schedule("monthly", name="ann", cron="@monthly")
            else:
                raise ConnectionError
        except ConnectionError:
            await anywhere.ledger.signal.aio("pay by hand")
        return await current_run().wait_for.aio("verified")

    anywhere.start(agent := anywhere.running(work))
    anywhere.ledger.signal("verified", "yes")
    failed(anywhere.resume(agent), "diverged")
    assert anywhere.sent == []


def test_a_loop_that_polls_may_skip_its_signal(anywhere, impatient):
    async def work() -> str:
        while first_attempt():
            await anywhere.ledger.signal.aio("hurry")
            await current_run().sleep.aio(60)
        return await anywhere.effect("ship")()

    agent = anywhere.running(work)
    assert anywhere.start(agent).status == "waiting"
    let_pass(anywhere.ledger._store, 100)
    completed(anywhere.resume(agent))


@pytest.mark.parametrize("by", ["effect", "signal", "child"])
@pytest.mark.parametrize("is_equal", [False, True])
def test_code_that_skips_by_its_plan_does_not_take_one_steps_send_for_the_next(
    anywhere, impatient, by, is_equal
):
    ledger, cashier = anywhere.ledger, paying_job(anywhere)
    signal = functools.partial(ledger.signal.aio, "pay")
    send = {"effect": anywhere.effect("pay"), "signal": signal, "child": cashier.run}[by]

    async def work() -> str:
        plan = current_run().plan
        for step in (await plan.get.aio() or await plan.set.aio("Pay", ["jan", "feb"])).steps:
            if not step.finished:
                await send("rent" if is_equal else step.id)
                await plan.mark.aio(step.id, "done")
                if first_attempt():
                    raise ConnectionError
        return "paid"

    failed(anywhere.start(agent := anywhere.running(work)))
    run = anywhere.resume(agent)
    failed(run, "diverged") if is_equal else completed(run)
    count = ledger.signal("last") - 1 if by == "signal" else len(anywhere.sent)
    assert count == (1 if is_equal else 2)


# From outside the run's own ledger, path or code


def test_runs_in_another_ledger_are_started_once_in_whichever_order(anywhere, tmp_path):
    with Ledger(tmp_path / "other.db") as other:
        cashier = paying_job(anywhere, other)

        async def work() -> str:
            people = ["ann", "bob"] if first_attempt() else ["bob", "ann"]
            await asyncio.gather(*map(cashier.enqueue, people))
            return await confirm()

        agent = anywhere.running(work)
        completed(anywhere.agree(agent, anywhere.start(agent)))
        work_off(other, cashier)
    assert sorted(anywhere.sent) == ["pay ann", "pay bob"]
    assert timeline.timeline(anywhere.ledger, "r1").damaged == ()


def test_a_run_in_another_ledger_is_not_started_from_another_path(anywhere, impatient, tmp_path):
    with Ledger(tmp_path / "other.db") as other:
        cashier = paying_job(anywhere, other)

        async def work() -> str:
            await cashier.enqueue("ann" if first_attempt() else "bob")
            return await confirm()

        agent = anywhere.running(work)
        failed(anywhere.agree(agent, anywhere.start(agent)), "diverged")
        work_off(other, cashier)
    assert anywhere.sent == ["pay ann"]


def test_a_run_in_another_ledger_that_failed_is_not_retried_once_that_was_acted_on(
    anywhere, tmp_path
):
    with Ledger(tmp_path / "other.db") as other:
        outages, pay = [ConnectionError()], anywhere.effect("pay")

        @other.job
        def cashier(who):
            if outages:
                raise outages.pop()
            anywhere.sent.append(f"also pay {who}")

        async def work() -> str:
            try:
                await cashier.run("ann")
            except ConnectionError:
                await pay("ann")
            return await confirm()

        agent = anywhere.running(work)
        completed(anywhere.agree(agent, anywhere.start(agent)))
    assert anywhere.sent == ["pay ann"]


KILLED_BETWEEN_TWO_LEDGERS = """
import os, signal, sys
from outlive import Ledger, current_run
from outlive.runs.tenure import Tenure

ours, theirs, note = Ledger(sys.argv[1], lease=1), Ledger(sys.argv[2]), Tenure.note_if_held

def dying(self, tx, kind, name, **entry):
    if name == "scheduled run" and self._run.attempt == 1 and theirs.runs.list():
        os.kill(os.getpid(), signal.SIGKILL)
    note(self, tx, kind, name, **entry)

Tenure.note_if_held = dying
ours.job(lambda: theirs.schedules.run_now("payroll").id, name="clerk").run_sync(run_id="r")
"""


def test_a_kill_between_two_ledgers_commits_does_not_queue_a_second_run(ledger, url, tmp_path):
    paying_job(Desk("job", ledger)).schedule_sync("all", name="payroll", cron="@yearly")
    command = [sys.executable, "-c", KILLED_BETWEEN_TWO_LEDGERS, tmp_path / "ours.db", url]
    assert [subprocess.call(command) for _ in range(2)] == [-signal.SIGKILL, 0]
    assert len(ledger.runs.list()) == 1


def test_a_handler_is_not_told_of_a_run_that_it_starts_by_another_ledger(ledger, monkeypatch):
    cashier = paying_job(desk := Desk("job", ledger))
    monkeypatch.setattr("outlive.db.store.Store.can_join", lambda *_: False)  # as between shards
    ledger.on("run.ended", name="tell")(
        lambda _: len(desk.sent) < 2 and cashier.enqueue_sync("ann").id
    )
    ledger.job(lambda: None, name="order").run_sync()
    work_off(ledger, cashier)
    assert desk.sent == ["pay ann"]


def test_a_run_that_options_start_is_started_once(desk):
    cashier = paying_job(desk)

    async def options(run):
        await cashier.enqueue("ann")
        assert await desk.ledger.signal.aio("begun") == 1
        return {}

    agent = desk.agent(confirm, options=options)
    completed(desk.agree(agent, desk.start(agent, use("confirm"))))
    work_off(desk.ledger, cashier)
    assert desk.sent == ["pay ann"]
