"""P8 in a job: the same path, or nothing new is sent. `test_rules.py` has the adapters' share."""

import asyncio
import contextlib
import functools
import itertools
import time
from types import SimpleNamespace

import pytest
from outages import Outage, fail_at_first, is_first, twice
from races import race

from outlive import (
    Ledger,
    NotRetryable,
    Refused,
    ReplayDiverged,
    UnstorableValue,
    UsageError,
    current_run,
)
from outlive.adapter import Durable, Finished, Place, at, current_attempt
from outlive.base.bells import Bells
from outlive.kernel import trail


async def directly(work):
    return await work


async def in_a_task(work):
    return await asyncio.create_task(work)


@pytest.mark.parametrize("where", [directly, in_a_task])
@pytest.mark.parametrize("then", ["air", None])
async def test_a_replay_that_leaves_its_path_stops_until_a_person_lets_it_go_on(
    ledger, send, sent, impatient, where, then
):
    @ledger.job
    async def ship():
        await send("label")
        if carrier := "road" if is_first() else then:
            await where(send(carrier))
        fail_at_first()

    with pytest.raises(ReplayDiverged, match="effect 'send'"):
        await twice(ship)
    assert (sent, ledger.runs.get("r").reason) == (["label", "road"], "diverged")
    with pytest.raises(UsageError, match="by="):
        ledger.runs.retry("r", allow_divergence=True)
    ledger.runs.retry("r", allow_divergence=True, by="ann")
    assert (await ship.resume("r")).status == "completed"
    assert sent == ["label", "road", *filter(None, [then])]
    assert "ann" in [step.detail for step in ledger.runs.steps("r")]


def test_only_a_divergence_can_be_allowed(ledger):
    with pytest.raises(Outage):
        ledger.job(fail_at_first).run_sync(run_id="r")
    with pytest.raises(NotRetryable, match="has not diverged"):
        ledger.runs.retry("r", allow_divergence=True, by="ann")


async def test_a_child_run_is_not_started_from_another_path(ledger, send, sent, impatient):
    child = ledger.job(lambda: sent.append("child"), name="child")

    @ledger.job
    async def parent():
        await (send("own") if is_first() else child.run())
        fail_at_first()

    with pytest.raises(ReplayDiverged):
        await twice(parent)
    assert sent == ["own"]


@pytest.mark.parametrize("obstacle", ["lock", "loop"])
async def test_a_new_send_that_blocks_its_siblings_steps_aside_for_them(
    ledger, sent, impatient, obstacle
):
    pay = ledger.effect(name="pay")(lambda who: sent.append(who))

    @ledger.job
    async def payroll():
        lock = asyncio.Lock()

        async def one(who):
            if obstacle == "loop":
                return pay(who)
            async with lock:
                return await asyncio.to_thread(pay, who)

        await asyncio.gather(*map(one, ["bob"] if is_first() else ["ann", "bob"]))
        fail_at_first()

    assert ((await twice(payroll)).status, sent) == ("completed", ["bob", "ann"])


@pytest.mark.parametrize("order", [["ann", "bob"], ["bob", "ann"]])
@pytest.mark.parametrize("finished", ["ann", "bob"])
async def test_a_step_that_takes_its_input_from_a_closure_gets_its_own_record(
    ledger, order, finished
):
    @ledger.job
    async def look_up():
        async def one(who):
            async def account():
                if is_first() and who != finished:
                    await current_run().wait_for.aio("go")
                return f"{who}'s"

            return await current_run().step.aio("account", account)

        people = ["ann", "bob"] if is_first() else order
        found = await asyncio.gather(*map(one, people), return_exceptions=True)
        return dict(zip(people, found, strict=True))

    assert (await look_up.run(run_id="r")).status == "waiting"
    ledger.signal("go")
    assert (await look_up.resume("r")).output == {"ann": "ann's", "bob": "bob's"}


async def test_a_step_whose_closure_varies_is_still_answered_from_the_record(ledger, impatient):
    calls = itertools.count()

    @ledger.job
    async def work():
        stamp = time.time_ns()
        found = await in_a_task(current_run().step.aio("count", lambda: stamp and next(calls)))
        fail_at_first()
        return found

    assert (await twice(work)).output == 0


async def test_equal_steps_keep_their_positions_when_the_first_never_finished(ledger):
    @ledger.job
    async def work():
        async def one(box):
            async def read():
                if is_first() and box == ["slow"]:
                    await current_run().wait_for.aio("go")
                return box[0]

            return await current_run().step.aio("read", read)

        return await asyncio.gather(one(["slow"]), one(["fast"]), return_exceptions=True)

    await work.run(run_id="r")
    ledger.signal("go")
    assert (await work.resume("r")).output == ["slow", "fast"]


async def test_a_step_that_lost_to_a_timer_and_finished_later_loses_again(ledger, send, sent):
    @ledger.job
    async def ship():
        gone = asyncio.Event()
        quote = asyncio.create_task(current_run().step.aio("quote", gone.wait))
        done, _ = await asyncio.wait([quote], timeout=0.1)
        await send("air" if done else "road")
        gone.set()
        await quote
        fail_at_first()

    assert ((await twice(ship)).status, sent) == ("completed", ["road"])


async def test_a_timeout_that_failed_the_run_is_tried_again(ledger):
    async def quote():
        await asyncio.sleep(60 if is_first() else 0)
        return 7

    @ledger.job(retries=1, backoff=0)
    async def work():
        return await asyncio.wait_for(current_run().step.aio("quote", quote), 0.5)

    assert (await work.run()).output == 7


async def test_siblings_that_failed_together_cost_one_retry(ledger):
    @ledger.job(retries=1, backoff=0)
    async def work():
        steps = [current_run().step.aio(f"fetch {n}", fail_at_first) for n in range(5)]
        for error in filter(None, await asyncio.gather(*steps, return_exceptions=True)):
            raise error

    assert (await work.run()).status == "completed"


def test_a_retry_forgets_only_the_error_that_failed_the_run(ledger):
    tried = []

    def look(what):
        tried.append(what)
        fail_at_first()

    @ledger.job(retries=1, backoff=0)
    def work():
        with contextlib.suppress(Outage):
            current_run().step("optional", look, "optional")
        current_run().step("needed", look, "needed")

    assert (work.run_sync().status, tried) == ("completed", ["optional", "needed", "needed"])


@pytest.mark.parametrize("failing", ["unstorable", "transactional"])
async def test_any_error_that_was_caught_is_raised_again(ledger, sent, failing):
    pay = ledger.effect(intent="pay", name="pay")(lambda: sent.append("fallback"))
    credit = ledger.effect(fail_at_first, intent="credit", transactional=True)

    @ledger.job
    def work():
        try:
            current_run().step("open", object) if failing == "unstorable" else credit()
        except (Outage, UnstorableValue):
            pay()
        fail_at_first()

    assert ((await twice(work)).status, sent) == ("completed", ["fallback"])


@pytest.mark.parametrize("does", ["do", "mark"])
def test_a_job_may_go_on_from_its_stored_plan(sqlite_url, sent, does):
    with Ledger(sqlite_url) as ledger:
        send = ledger.effect(name="send")(lambda what: sent.append(what))

        @ledger.job(retries=1, backoff=0)
        def work():
            plan = current_run().plan
            plan.set("Move", ["export", "import"])
            for step in plan.get().steps:
                if step.finished:
                    continue
                if does == "do":
                    plan.do(step.id, send, step.id)
                else:
                    plan.mark(step.id, "done", send(step.id))
                fail_at_first()

        assert (work.run_sync().status, sent) == ("completed", ["export", "import"])


@pytest.mark.parametrize("where", [directly, in_a_task])
async def test_a_job_that_polls_need_not_come_to_its_wait_again(ledger, send, sent, where):
    paid, replaying = [], []

    async def ship():
        if not paid:
            await current_run().wait_for.aio("paid")
        await send("parcel")
        replaying.append(current_run().replaying)

    job = ledger.job(lambda: where(ship()), name="ship")
    assert (await job.run(run_id="r")).status == "waiting"
    paid.append(True)
    ledger.signal("paid")
    assert ((await job.resume("r")).status, sent, replaying) == ("completed", ["parcel"], [False])


async def test_a_step_that_pauses_on_its_second_try_is_not_given_its_first_error(ledger):
    def ask():
        fail_at_first()
        return current_run().ask("Go on?")

    job = ledger.job(lambda: current_run().step("ask", ask), name="job")
    (wait,) = (await twice(job)).waits
    ledger.waits.answer(wait, "yes", by="ann")
    assert (await job.resume("r")).output == "yes"


@pytest.mark.parametrize("then", ["goes on", "raises"])
async def test_a_siblings_fallback_does_not_keep_an_error_from_being_tried_again(
    ledger, send, sent, then
):
    tried = []

    def look(what):
        tried.append(what)
        fail_at_first()

    async def falling_back():
        try:
            await current_run().step.aio("look", look, "stock")
        except Outage:
            await send("refund")
            if then == "raises" and is_first():
                raise

    @ledger.job
    async def work():
        both = current_run().step.aio("look", look, "price"), falling_back()
        if errors := list(filter(None, await asyncio.gather(*both, return_exceptions=True))):
            raise errors[0] from errors[-1] if len(errors) > 1 else None

    assert (await twice(work)).status == "completed"
    assert (sorted(tried), sent) == (["price", "price", "stock"], ["refund"])


@pytest.mark.parametrize("obstacle", ["lock", "loop"])
async def test_a_step_that_cannot_wait_does_not_take_its_siblings_record(
    ledger, sent, impatient, obstacle
):
    pay = ledger.effect(name="pay")(lambda who: sent.append(who) or who)

    @ledger.job
    async def payroll():
        lock = asyncio.Lock()

        async def one(who):
            if obstacle == "loop":
                return current_run().step("pay", lambda: pay(who))
            async with lock:
                return await current_run().step.aio("pay", lambda: pay(who))

        paid = await asyncio.gather(*map(one, ["ann"] if is_first() else ["bob", "ann"]))
        fail_at_first()
        return paid

    assert ((await twice(payroll)).output, sent) == (["bob", "ann"], ["ann", "bob"])


@pytest.mark.parametrize("first", ["step", "plan.do", "child"])
@pytest.mark.parametrize("reads_plan", [False, True])
async def test_a_fallback_is_never_followed_by_the_first_choice(ledger, sent, first, reads_plan):
    pay, errors = ledger.effect(name="pay")(lambda how: sent.append(how)), [ConnectionError()]

    def by_card():
        if errors:
            raise errors.pop()
        pay("card")

    child = ledger.job(by_card)

    @ledger.job
    def work():
        run = current_run()
        run.plan.set("Get paid", ["card", "paid"])
        if reads_plan:
            run.plan.get()
        try:
            if first == "child":
                child.run_sync()
            else:
                (run.step if first == "step" else run.plan.do)("card", by_card)
        except ConnectionError:
            pay("invoice")
        run.plan.mark("paid", "done")
        fail_at_first()

    assert ((await twice(work)).status, sent) == ("completed", ["invoice"])


async def test_a_child_whose_failure_failed_its_parent_is_continued_with_it(ledger):
    child = ledger.job(lambda: fail_at_first() or "done", name="child")
    parent = ledger.job(lambda: child.run_sync().output, name="parent")
    assert (await twice(parent)).output == "done"


async def test_a_job_may_come_to_what_it_has_done_in_another_order(ledger, send, sent):
    @ledger.job
    async def work():
        for order in ["a", "b", "c"] if is_first() else ["c", "a", "b"]:
            await send(order)
        fail_at_first()
        await send("d")

    assert ((await twice(work)).status, sent) == ("completed", ["a", "b", "c", "d"])


async def test_an_effect_that_timed_out_times_out_again_though_it_has_finished(ledger, send, sent):
    late = asyncio.Event()

    @ledger.effect
    async def book():
        await late.wait()

    @ledger.job
    async def work():
        try:
            await asyncio.wait_for(book(), 0.2)
        except TimeoutError:
            late.set()
            while not await ledger.effects.list.aio(state="completed"):
                await asyncio.sleep(0.01)
            await send("apology")
        fail_at_first()

    assert ((await twice(work)).status, sent) == ("completed", ["apology"])


async def test_waiting_for_a_slow_sibling_lets_no_timeout_expire(ledger, send, sent):
    @ledger.effect(approval=True)
    async def pay():
        sent.append("pay")

    @ledger.job
    async def work():
        run, looked, asked = current_run(), asyncio.Event(), asyncio.Event()

        async def hurried():
            await (looked.wait() if is_first() else asyncio.sleep(0))
            await asyncio.wait_for(run.step.aio("quote", int), 0.5)
            try:
                await asyncio.wait_for(pay(), 0.5)
            finally:
                asked.set()

        async def slow():
            await asyncio.sleep(0 if is_first() else 0.7)
            await run.step.aio("look", int)
            looked.set()
            await asked.wait()
            await run.ask.aio("Anything else?")

        await asyncio.gather(hurried(), slow(), return_exceptions=is_first())

    approval, question = (await work.run(run_id="r")).waits
    ledger.waits.approve(approval, by="ann")
    ledger.waits.answer(question, "No", by="ann")
    assert ((await work.resume("r")).status, sent) == ("completed", ["pay"])


async def test_the_error_that_failed_the_run_is_tried_again_under_a_lock(
    ledger, send, sent, impatient
):
    @ledger.job
    async def work():
        lock = asyncio.Lock()

        async def one(who):
            async with lock:
                await current_run().step.aio(who, fail_at_first if who == "ann" else int)
                await send(who)

        for error in filter(
            None, await asyncio.gather(one("ann"), one("bob"), return_exceptions=True)
        ):
            raise error

    assert ((await twice(work)).status, sent) == ("completed", ["bob", "ann"])


async def test_an_allowance_covers_one_change_of_path_and_resends_nothing(ledger, sent, impatient):
    pay = ledger.effect(name="pay")(lambda what: sent.append(what))

    @ledger.job
    def work():
        run = current_run()
        if run.attempt < 4:
            run.step("checkout", lambda note: pay("order"), min(run.attempt, 2))
        else:
            pay("voucher")
        raise Outage

    with pytest.raises(ReplayDiverged):
        await twice(work)
    ledger.runs.retry("r", allow_divergence=True, by="ann")
    for error in (Outage, ReplayDiverged):
        with pytest.raises(error):
            await work.resume("r")
    assert sent == ["order"]


async def test_a_task_that_is_cancelled_while_it_waits_for_its_turn_still_ends(ledger):
    @ledger.job
    async def work():
        async def beat():
            while not is_first():
                await current_run().step.aio("beat", int)

        beating = asyncio.create_task(beat())
        await asyncio.sleep(0.2)
        beating.cancel()
        await asyncio.wait([beating])
        await current_run().step.aio("work", int)
        fail_at_first()
        return beating.cancelled()

    assert (await twice(work)).output is True


@pytest.mark.parametrize("error", [Refused, TimeoutError])
def test_an_effect_with_a_step_in_its_body_can_be_sent_again(ledger, sent, error):
    @ledger.effect(idempotent_for=60, attempts=1)
    def pay():
        token = current_run().step("token", str, "abc")
        if is_first():
            raise error
        sent.append(token)

    job = ledger.job(lambda: pay(), name="job")
    with contextlib.suppress(Refused):
        job.run_sync(run_id="r")
    assert (job.resume_sync("r").status, sent) == ("completed", ["abc"])


async def test_a_new_question_does_not_take_an_answer_from_its_sibling(ledger, sent):
    pay = ledger.effect(name="pay", approval=True)(lambda who: sent.append(who))

    @ledger.job
    async def payroll():
        people = ["ann"] if is_first() else ["bob", "ann"]

        async def one(who):
            pay(who)

        await asyncio.gather(*map(one, people), return_exceptions=True)

    run, asked = await payroll.run(run_id="r"), []
    while run.waits:
        asked += [ledger.waits.approve(wait, by="eve").args["who"] for wait in run.waits]
        run = await payroll.resume("r")
    assert (run.status, asked, sorted(sent)) == ("completed", ["ann", "bob"], ["ann", "bob"])


async def test_a_subclass_that_skips_work_by_itself_is_not_taken_to_diverge(ledger, send, sent):
    class Loop(Durable):
        framework = "loop"

        async def _execute(self, attempt, options):
            with at(Place("run")):
                for what in "ab":
                    await attempt.step.aio(what, functools.partial(send, what))
                    fail_at_first()
            return Finished(attempt.lost, None, None)

    assert ((await twice(Loop(ledger, "loop"))).status, sent) == ("completed", ["a", "b"])


async def test_only_the_codes_own_time_makes_a_later_replay_more_patient(ledger, monkeypatch):
    clock, wait = SimpleNamespace(now=0.0), Bells.wait
    clock.monotonic = lambda: clock.now

    def at_once(bells, topic, ready, seconds):
        clock.now += seconds
        return wait(bells, topic, ready, 0)

    monkeypatch.setattr(Bells, "wait", at_once)
    for module in ("trail", "places", "send_gate"):
        monkeypatch.setattr(f"outlive.kernel.{module}.time", clock)

    async def steps():
        await current_run().step.aio("first" if is_first() else "waits in vain for its turn", str)
        if not is_first():
            clock.now += 1
            await current_run().step.aio("later", str)
            seen.extend(map(trail.patience_for, current_attempt().trail.marks.values()))
        raise Outage

    seen = []

    @ledger.job
    async def job(_):
        await asyncio.create_task(steps())

    for _ in range(2):
        with pytest.raises(Outage):
            await job.run(run_id="r")
    assert clock.now >= trail.PATIENCE + 1
    assert seen == [trail.PATIENCE, trail.PATIENCE, trail.PATIENCE + 2]


async def test_a_fallback_stays_left_behind_when_the_error_that_said_so_is_replaced(
    ledger, impatient
):
    def reserve():
        if current_run().attempt < 3:
            raise ConnectionError

    async def steps():
        run = current_run()
        try:
            await run.step.aio("reserve", reserve)
        except ConnectionError:
            if is_first():
                await run.step.aio("look elsewhere", str)
            raise
        if run.attempt == 3:
            raise ConnectionError

    @ledger.job(retries=3, backoff=0)
    async def job(_):
        await asyncio.create_task(steps())

    assert (await job.run()).attempt == 4


async def test_a_fallback_stays_left_behind_when_the_write_that_said_so_is_cancelled(
    ledger, impatient
):
    async def reserve():
        if is_first():
            raise ConnectionError
        if current_run().attempt == 2:
            asyncio.current_task().cancel()  # which strikes while the result is being written

    async def steps():
        try:
            await current_run().step.aio("reserve", reserve)
        except ConnectionError:
            await current_run().step.aio("look elsewhere", str)
            raise

    @ledger.job(retries=2, backoff=0)
    async def job(_):
        [outcome] = await asyncio.gather(steps(), return_exceptions=True)
        if outcome is not None:
            raise Outage from outcome

    assert (await job.run()).attempt == 3


@pytest.mark.parametrize("as_effect", [False, True], ids=["steps", "effects"])
@pytest.mark.parametrize("failing", [(), (0, 3, 4), range(6)], ids=["none", "some", "all"])
async def test_work_that_ends_at_once_is_seen_as_a_replay_sees_it(ledger, as_effect, failing):
    seen, all_begun = [], asyncio.Barrier(6)

    async def end(number):
        await all_begun.wait()
        if number in failing:
            raise Refused("No.")

    @ledger.job
    async def job(_):
        step = functools.partial(current_run().step.aio, "end", end)
        work = ledger.effect(end) if as_effect else step
        steps = [asyncio.create_task(work(n)) for n in range(6)]
        pending, rounds = steps, []
        while pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            rounds.append(sorted((steps.index(one), bool(one.exception())) for one in done))
        seen.append(rounds)
        await current_run().ask.aio("Go on?")

    ledger.waits.answer((await job.run(run_id="r")).waits[0], "yes", by="ann")
    assert (await job.resume("r")).status == "completed"
    assert seen[0] == seen[1]


@pytest.mark.parametrize("lag", [0, 0.5], ids=["at once", "late"])
async def test_a_race_has_its_winner_again_though_a_sibling_has_paused(ledger, lag):
    winners = []

    @ledger.job
    async def job(_):
        run, decided, asked = current_run(), asyncio.Event(), asyncio.Event()

        async def racing():
            await (asyncio.sleep(0) if is_first() else asked.wait())
            winners.append(await race(0 if is_first() else lag))
            decided.set()

        async def ask():
            await (decided.wait() if is_first() else asyncio.sleep(0))
            fail_at_first()
            try:
                await run.ask.aio("Go on?")
            finally:
                asked.set()

        for end in await asyncio.gather(ask(), racing(), return_exceptions=True):
            if end is not None:
                raise end

    ledger.waits.answer((await twice(job)).waits[0], "yes", by="ann")
    assert (await job.resume("r")).status == "completed"
    assert set(winners) == {"road"}


async def test_an_error_that_stands_for_a_send_which_is_gone_ends_as_diverged(
    ledger, send, sent, impatient
):
    async def reserve():
        await current_run().step.aio("reserve", fail_at_first)

    @ledger.job
    async def job(_):
        reserving = asyncio.create_task(reserve())
        if is_first():
            await asyncio.wait([reserving])
            await asyncio.create_task(send("mail"))
        await reserving

    with pytest.raises(ReplayDiverged, match="effect 'send'"):
        await twice(job)
    ledger.runs.retry("r", allow_divergence=True, by="ann")
    assert ((await job.resume("r")).status, sent) == ("completed", ["mail"])
