"""After `allow_divergence`, what the old path has sent is not sent again by the new one."""

import asyncio
import contextlib
import contextvars
import functools
import threading
import uuid
from datetime import UTC, datetime

import pytest
from desk import Desk, completed, failed
from langgraph.graph import START, MessagesState, StateGraph
from paying import Payment, by_data, confirm, first_attempt, paying_job, work_off

import outlive_langgraph
from outlive import (
    EffectFailed,
    ReplayDiverged,
    TryAgain,
    current_run,
)
from outlive_conformance.stage import let_pass

pytestmark = pytest.mark.slow


def go_another_way(desk, before, after):
    """A run that did `before` is let do `after`, and is then replayed once more."""

    async def work() -> str:
        await (before() if first_attempt() else after())
        return await (confirm() if first_attempt() else current_run().ask.aio("Sure?"))

    agent = desk.running(work)
    run = failed(desk.agree(agent, desk.start(agent)), "diverged")
    desk.ledger.runs.retry(run.id, allow_divergence=True, by="ann")
    run = desk.resume(agent)
    while run.status == "waiting":
        run = desk.agree(agent, run)
    completed(run)


def within(name, work):
    """In a step that has not finished when the run pauses."""

    async def body():
        await work()
        await current_run().ask.aio(f"Leave {name}?")

    return lambda: current_run().step.aio(name, body)


@pytest.mark.parametrize("how", ["run", "start", "enqueue"])
def test_a_child_that_has_moved_is_not_started_again(anywhere, impatient, how):
    cashier = paying_job(anywhere)

    async def pay(what):
        if how == "start":
            return await (await current_run().start.aio(cashier, what)).result.aio()
        return await getattr(cashier, how)(what)

    async def both():
        await pay("ann")
        await pay("bob")

    go_another_way(anywhere, within("checkout", lambda: pay("ann")), within("moved", both))
    work_off(anywhere.ledger, cashier)
    assert anywhere.sent == ["pay ann", "pay bob"]


@pytest.mark.parametrize("intent", [None, "pay:{payment.id}"])
def test_an_effect_with_a_fresh_default_that_has_moved_is_not_sent_again(
    anywhere, impatient, intent
):
    @anywhere.ledger.effect(intent=intent)
    async def pay(payment: Payment):
        anywhere.sent.append(payment.to)

    async def both():
        await pay(Payment(to="ann"))
        await pay(Payment(to="bob"))

    before = within("checkout", lambda: pay(Payment(to="ann")))
    go_another_way(anywhere, before, within("moved", both))
    assert anywhere.sent == ["ann", "bob"]


@pytest.mark.parametrize(
    "old, new", [(None, "pay:{what}"), ("pay:{what}", "payment:{what}"), ("pay:{what}", None)]
)
def test_an_effect_whose_intent_has_been_rewritten_is_not_sent_again(anywhere, impatient, old, new):
    before, after = (anywhere.effect("pay", intent=intent) for intent in (old, new))

    async def all_three():
        assert await after("ann") == "receipt for pay"
        await after("bob")
        await after("ann")

    go_another_way(anywhere, lambda: before("ann"), all_three)
    assert anywhere.sent == ["pay ann", "pay bob", *([] if new else ["pay ann"])]


def test_another_intent_of_the_same_wording_is_another_action(anywhere, impatient):
    @anywhere.ledger.effect(intent="pay:{order}", ignore=["order"])
    async def pay(order):
        anywhere.sent.append(order)

    go_another_way(anywhere, lambda: pay("17"), lambda: pay("18"))
    assert anywhere.sent == ["17", "18"]


def test_an_intent_function_that_has_been_rewritten_is_not_sent_again(anywhere, impatient):
    before = anywhere.effect("pay", intent=lambda what: f"pay:{what}")
    after = anywhere.effect("pay", intent=lambda what: f"{what}pay:")
    go_another_way(anywhere, lambda: before("ann"), lambda: after("ann"))
    assert anywhere.sent == ["pay ann"]


@pytest.mark.parametrize(
    "old, new", [("own", "run"), ("run", "own"), ("own", "enqueue"), ("enqueue", "own")]
)
def test_an_effect_that_has_moved_to_another_run_is_not_sent_again(anywhere, impatient, old, new):
    cashier = paying_job(anywhere)
    pay = {"own": anywhere.effect("pay"), "run": cashier.run, "enqueue": cashier.enqueue}

    async def before():
        await pay[old]("ann")
        await asyncio.to_thread(contextvars.Context().run, work_off, anywhere.ledger, cashier)

    async def after():
        for who in ("bob", "ann", "ann"):
            await pay[new](who)

    go_another_way(anywhere, before, after)
    work_off(anywhere.ledger, cashier)
    assert anywhere.sent == ["pay ann", "pay bob", "pay ann"]


@pytest.mark.parametrize("by_a_child", [False, True])
def test_a_send_that_is_still_on_the_path_does_not_stand_for_a_later_one(
    anywhere, impatient, by_a_child
):
    pay = paying_job(anywhere).run if by_a_child else anywhere.effect("pay")

    async def rent():
        await pay("ann")

    async def months(renamed, *names):
        for name in (renamed, *names):
            await current_run().step.aio(name, int if name is renamed else rent)

    go_another_way(anywhere, lambda: months("old", "May"), lambda: months("new", "May", "June"))
    assert anywhere.sent == ["pay ann"] * 2


@pytest.mark.parametrize("in_a_step", [False, True])
@pytest.mark.parametrize("first, then", [("own", "child"), ("child", "own")])
def test_a_send_on_the_path_does_not_stand_for_another_agents(
    anywhere, impatient, first, then, in_a_step
):
    pay = {"own": anywhere.effect("pay"), "child": paying_job(anywhere).run}

    async def rent():
        await pay[first]("ann")

    async def may(renamed):
        await (current_run().step.aio("May", rent) if in_a_step else rent())
        await current_run().step.aio(renamed, int)

    async def and_june():
        await may("new")
        await pay[then]("ann")

    go_another_way(anywhere, lambda: may("old"), and_june)
    assert anywhere.sent == ["pay ann"] * 2


@pytest.mark.parametrize("old, new", [("parent", "child"), ("child", "parent")])
def test_an_effect_that_has_moved_beside_a_waiting_child_is_not_sent_again(
    ledger, impatient, old, new
):
    desk, payer = Desk("job", ledger), [old]
    pay = desk.effect("pay", sync=True)

    def work(name, middle):
        if payer == [name] == [old]:
            pay("ann")
        middle()
        if payer == [name] == [new]:
            pay("ann")

    child = ledger.job(lambda: work("child", lambda: current_run().ask("Fine?")), name="child")
    parent = ledger.job(lambda: work("parent", lambda: child.run_sync(run_id="child")), name="boss")
    run = desk._outcome(parent.run_sync, run_id="parent")
    payer[0] = new
    failed_run = desk.agree(parent, run)
    assert (failed_run.status, ledger.runs.get(old).reason) == ("failed", "diverged")
    ledger.runs.retry(old, allow_divergence=True, by="ann")
    completed(desk.resume(parent, "parent"))
    assert desk.sent == ["pay ann"]


@pytest.mark.parametrize("change", ["wrapped", "given an intent", "unwrapped and pruned"])
def test_an_effect_that_has_moved_in_the_tree_is_not_sent_again(anywhere, impatient, change):
    ledger, cashier, pay = anywhere.ledger, paying_job(anywhere), anywhere.effect("pay")
    inner = anywhere.effect("pay", intent=True) if change == "given an intent" else cashier.run

    @ledger.job
    async def billing(who):
        await inner(who)

    async def pruned():
        await billing.run("ann")
        await asyncio.to_thread(contextvars.Context().run, ledger.prune, older_than=0)

    before = {"wrapped": lambda: cashier.run("ann"), "given an intent": lambda: pay("ann")}
    after = billing.run if change in before else pay
    go_another_way(anywhere, before.get(change, pruned), lambda: after("ann"))
    assert anywhere.sent == ["pay ann"]


@pytest.mark.parametrize("change", ["moved to a child", "renamed"])
def test_a_schedule_that_the_new_path_declares_otherwise_is_due_once(anywhere, impatient, change):
    cashier = paying_job(anywhere)

    async def remind(name):
        await cashier.schedule("ann", name=name, at=datetime.now(UTC))

    child = anywhere.ledger.job(remind)

    async def before():
        await remind("once")
        await asyncio.to_thread(contextvars.Context().run, work_off, anywhere.ledger, cashier)

    after = (lambda: remind("other")) if change == "renamed" else lambda: child.run("once")
    go_another_way(anywhere, before, after)
    work_off(anywhere.ledger, cashier)
    assert anywhere.sent == ["pay ann"]


@pytest.mark.parametrize("people", [["ann"], ["ann", "bob"]])
def test_each_allowance_in_a_family_keeps_its_own_sends(ledger, impatient, people):
    desk, payer = Desk("job", ledger), ["child"]
    pay = desk.effect("pay", sync=True)

    @ledger.job
    def review(who):
        if payer == ["child"]:
            pay(who)
        current_run().ask("Fine?")

    @ledger.job
    def parent():
        for child in [current_run().start(review, who, run_id=who) for who in people]:
            child.result()
        for who in people if payer == ["parent"] else ():
            pay(who)

    parent.enqueue_sync(run_id="r")
    work_off(ledger, parent, review)
    payer[0] = "parent"
    for wait in ledger.waits.list():
        ledger.waits.answer(wait, "yes", by="ann")
    work_off(ledger, parent, review)
    for id in (*people, "r"):
        ledger.runs.retry(id, allow_divergence=ledger.runs.get(id).reason == "diverged", by="ann")
    work_off(ledger, parent, review)
    assert (ledger.runs.get("r").status, len(desk.sent)) == ("completed", len(people))


@pytest.mark.parametrize("how", ["start", "enqueue"])
@pytest.mark.parametrize("old_first", [False, True])
def test_a_run_that_was_left_behind_unfinished_does_not_send_beside_the_new_path(
    ledger, impatient, how, old_first
):
    desk = Desk("job", ledger)
    cashier, pay = paying_job(desk), desk.effect("pay")

    def before():
        start = functools.partial(current_run().start.aio, cashier)
        return (start if how == "start" else cashier.enqueue)("ann", delay=0.1)

    def old_pays():
        while ledger.runs.list(agent="cashier")[0].status != "completed":
            work_off(ledger, cashier)

    async def after():
        if old_first and current_run().attempt > 2:
            await asyncio.to_thread(contextvars.Context().run, old_pays)
        await pay("ann")
        await asyncio.to_thread(contextvars.Context().run, old_pays)

    go_another_way(desk, before, after)
    assert desk.sent == ["pay ann"]


def test_a_signal_that_has_moved_to_a_child_is_not_sent_again(ledger, impatient):
    numbers = []

    async def tell(_=None):
        numbers.append(await ledger.signal.aio("paid"))

    go_another_way(Desk("job", ledger), tell, ledger.job(tell).run)
    assert numbers == [1, 1]


@pytest.mark.parametrize("how", ["is running", "is under an enqueued run", "signals"])
def test_a_child_that_was_left_behind_does_not_send_after_the_new_path_has(
    anywhere, impatient, how
):
    ledger, pay = anywhere.ledger, anywhere.effect("pay", sync=True)
    is_in_its_step, may_go_on = threading.Event(), threading.Event()
    send = functools.partial(ledger.signal if how == "signals" else pay, "17")

    @ledger.job
    def cashier():
        if how == "is running":
            current_run().step("check", lambda: [is_in_its_step.set(), may_go_on.wait(30)])
        else:
            current_run().wait_for("checked")
        send()

    billing = ledger.job(lambda: current_run().start(cashier).result(), name="billing")

    def work() -> str:
        if not first_attempt():
            return str(send())
        billing.enqueue_sync() if "enqueued" in how else current_run().start(cashier)
        return current_run().wait_for("go")

    anywhere.start(agent := anywhere.running(work))
    (worker := threading.Thread(target=work_off, args=(ledger, cashier, billing))).start()
    is_in_its_step.wait(30) if how == "is running" else worker.join()
    ledger.signal("go", "")
    failed(anywhere.resume(agent), "diverged")
    ledger.runs.retry("r1", allow_divergence=True, by="ann")
    completed(anywhere.resume(agent))
    may_go_on.set()
    ledger.signal("checked")
    worker.join()
    work_off(ledger, cashier, billing)
    completed(*ledger.runs.list(agent="cashier"))
    signalled = ledger.signal("last") - 3
    assert (anywhere.sent, signalled) == (([], 1) if how == "signals" else (["pay 17"], 0))


def test_an_edited_effect_that_has_moved_to_a_child_is_not_asked_for_again(ledger, impatient):
    desk = Desk("job", ledger)
    pay = desk.effect("pay", sync=True, approval=True)
    ways = [pay, ledger.job(lambda what: pay(what), name="cashier").run_sync]
    work = ledger.job(lambda _: [ways[0]("900"), current_run().ask("Close?")][1], name="work")
    ledger.waits.approve(desk.start(work).waits[0], by="ann", args={"what": "500"})
    run = desk.resume(work)
    del ways[0]
    failed(desk.agree(work, run), "diverged")
    ledger.runs.retry(run.id, allow_divergence=True, by="ann")
    assert (desk.resume(work).status, desk.sent) == ("completed", ["pay 500"])


def test_a_run_that_a_child_has_enqueued_is_kept_for_a_new_path(ledger, impatient):
    desk = Desk("job", ledger)
    cashier = paying_job(desk)
    billing = ledger.job(lambda who: cashier.enqueue_sync(who).id, name="billing")

    def pay_and_prune():
        work_off(ledger, cashier)
        ledger.prune(older_than=0)

    async def before():
        await billing.run("ann")
        await asyncio.to_thread(contextvars.Context().run, pay_and_prune)

    go_another_way(desk, before, lambda: desk.effect("pay")("ann"))
    assert desk.sent == ["pay ann"]


@pytest.mark.parametrize("by_way_of", ["a step", "another child"])
def test_an_effect_that_has_moved_twice_is_not_sent_again(ledger, impatient, by_way_of):
    desk = Desk("job", ledger)
    pay, cashier = desk.effect("pay", sync=True), paying_job(desk)
    ways = [pay, lambda who: current_run().step("pay", pay, who), cashier.run_sync]
    if by_way_of == "another child":
        ways[1] = ledger.job(lambda who: pay(who), name="billing").run_sync

    @ledger.job
    def work(_):
        ways[0]("ann")
        for question in ("One?", "Two?"):
            current_run().ask(question)

    run = desk.start(work)
    for _ in range(2):
        del ways[0]
        failed(desk.agree(work, run), "diverged")
        ledger.runs.retry(run.id, allow_divergence=True, by="ann")
        run = desk.resume(work)
    assert (run.status, desk.sent) == ("completed", ["pay ann"])


def test_a_scheduled_run_that_has_moved_is_not_queued_again(anywhere, impatient):
    cashier = paying_job(anywhere)
    cashier.schedule_sync("ann", name="payroll", cron="@yearly")

    async def run_now():
        await anywhere.ledger.schedules.run_now.aio("payroll")

    go_another_way(anywhere, within("checkout", run_now), within("moved", run_now))
    work_off(anywhere.ledger, cashier)
    assert anywhere.sent == ["pay ann"]


def test_a_send_of_a_finished_node_does_not_stand_for_a_later_one(ledger, impatient):
    pay = (desk := Desk("langgraph", ledger)).effect("pay", sync=True)

    def month(*people):
        return lambda _: [pay(who) for who in people] and None

    def note(_):
        if first_attempt():
            pay("cid")
            current_run().ask("Go on?")

    def pause(_):
        current_run().ask("Sure?")

    nodes = [("may", month("ann")), note, pause, ("june", month("ann", "cid"))]
    graph = StateGraph(MessagesState).add_sequence(nodes).add_edge(START, "may").compile()
    agent = outlive_langgraph.durable(graph, ledger, name="rent")
    run = failed(desk.agree(agent, agent.run_sync({"messages": []}, run_id="r1")), "diverged")
    ledger.runs.retry(run.id, allow_divergence=True, by="ann")
    completed(desk.agree(agent, desk.resume(agent)))
    assert desk.sent == ["pay ann", "pay cid", "pay ann"]


def test_a_child_with_other_data_is_another_child(anywhere, impatient):
    cashier = by_data(anywhere)

    async def pay(*people):
        for who in people:
            await (await current_run().start.aio(cashier, "pay", name=who, data=who)).wait.aio()

    go_another_way(anywhere, lambda: pay("ann"), lambda: pay("bob", "ann"))
    assert anywhere.sent == ["pay ann", "pay bob"]


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize(
    "old, new",
    [("at", "own"), ("at", "enqueue"), ("own", "at"), ("now", "own"), ("enqueue", "now")],
)
def test_an_effect_that_has_moved_to_or_from_a_schedule_is_not_sent_again(
    anywhere, impatient, old, new, is_late
):
    ledger, cashier = anywhere.ledger, paying_job(anywhere)
    cashier.schedule_sync("ann", name="payroll", cron="@yearly")
    pay = {
        "own": anywhere.effect("pay"),
        "enqueue": cashier.enqueue,
        "at": lambda who: cashier.schedule(who, name="once", at=datetime.now(UTC)),
        "now": lambda _: ledger.schedules.run_now.aio("payroll"),
    }

    async def before():
        await pay[old]("ann")
        await current_run().step.aio("left behind", int)
        if not is_late:
            await asyncio.to_thread(contextvars.Context().run, work_off, ledger, cashier)
            await asyncio.to_thread(contextvars.Context().run, ledger.prune, older_than=0)

    go_another_way(anywhere, before, lambda: pay[new]("ann"))
    work_off(ledger, cashier)
    assert anywhere.sent == ["pay ann"]


def test_a_schedule_that_is_still_on_the_path_does_not_stand_for_a_later_send(anywhere, impatient):
    cashier = paying_job(anywhere)

    async def may(renamed):
        await cashier.schedule("ann", name="once", at=datetime.now(UTC))
        await current_run().step.aio(renamed, int)
        await asyncio.to_thread(contextvars.Context().run, work_off, anywhere.ledger, cashier)

    async def and_june():
        await may("new")
        await anywhere.effect("pay")("ann")

    go_another_way(anywhere, lambda: may("old"), and_june)
    assert anywhere.sent == ["pay ann"] * 2


def test_a_moved_run_whose_steps_give_other_arguments_has_diverged(ledger, impatient):
    pay = (desk := Desk("job", ledger)).effect("pay", sync=True)
    cashier = ledger.job(lambda _: pay(str(current_run().step("id", uuid.uuid4))), name="cashier")
    billing = ledger.job(lambda: cashier.run_sync("ann").id, name="billing")

    async def after():
        with contextlib.suppress(ReplayDiverged):
            await billing.run()

    go_another_way(desk, lambda: cashier.run("ann"), after)
    assert len(desk.sent) == 1
    assert [run.reason for run in ledger.runs.list(agent="cashier", status="failed")] == [
        "diverged"
    ]


@pytest.mark.parametrize("what", ["effect", "signal"])
def test_a_run_that_a_send_has_moved_to_outlasts_its_pruned_starter(ledger, impatient, what):
    desk, numbers = Desk("job", ledger), set()
    pay = desk.effect("pay", sync=True)
    send = pay if what == "effect" else lambda: numbers.add(ledger.signal("paid"))

    @ledger.job
    def cashier():
        current_run().ask("Funds?")
        send()

    async def before():
        await asyncio.to_thread(send)
        await current_run().step.aio("left behind", int)

    go_another_way(desk, before, lambda: cashier.enqueue(run_id="c"))
    work_off(ledger, cashier)
    ledger.prune(older_than=0)
    completed(desk.agree(cashier, ledger.runs.get("c")))
    assert len(desk.sent) + len(numbers) == 1
    assert ledger.prune(older_than=0).runs == 2


def test_a_moved_signal_stands_for_one_signal(ledger, impatient):
    numbers = []

    async def tell(count):
        numbers[:] = [await ledger.signal.aio("free") for _ in range(count)]
        await current_run().step.aio(f"told {count}", int)

    go_another_way(Desk("job", ledger), lambda: tell(1), lambda: ledger.job(tell).run(3))
    assert numbers == [1, 2, 3]


def test_a_new_path_sends_nothing_that_a_deleted_child_may_have(ledger, impatient):
    cashier = paying_job(desk := Desk("job", ledger))

    async def before():
        await cashier.run("ann", thread="scratch")
        await asyncio.to_thread(contextvars.Context().run, ledger.threads.delete, "scratch")

    with pytest.raises(AssertionError, match="has been removed"):
        go_another_way(desk, before, lambda: desk.effect("pay")("ann"))
    assert desk.sent == ["pay ann"]


@pytest.mark.parametrize("to", ["a run that fails", "a schedule"])
def test_a_send_is_kept_for_work_that_may_still_come_to_it(ledger, impatient, to):
    desk, outages = Desk("job", ledger), [ConnectionError()] * (to == "a run that fails")
    pay = desk.effect("pay")

    @ledger.job
    async def cashier(who):
        if outages:
            raise outages.pop()
        await pay(who)

    def after():
        if outages:
            return cashier.enqueue("ann", run_id="c")
        return cashier.schedule("ann", name="later", at=datetime.now(UTC))

    go_another_way(desk, lambda: pay("ann"), after)
    let_pass(ledger._store, 3600)
    if outages:
        work_off(ledger, cashier)
    ledger.prune(older_than=60)
    work_off(ledger, cashier) if to == "a schedule" else completed(cashier.resume_sync("c"))
    assert desk.sent == ["pay ann"]


def test_a_send_that_has_moved_into_a_body_is_known_to_that_bodys_next_caller(ledger, impatient):
    desk, errors = Desk("job", ledger), [TryAgain()]
    pay = desk.effect("pay")

    @ledger.effect(intent="check out", attempts=1)
    async def check_out(_=None):
        await pay("ann")
        if errors:
            raise errors.pop()

    async def after():
        with contextlib.suppress(EffectFailed):
            await check_out()

    async def again():
        await check_out()

    go_another_way(desk, lambda: pay("ann"), after)
    completed(ledger.job(again).run_sync())
    assert desk.sent == ["pay ann"]


def test_a_new_path_does_not_continue_a_child_whose_failure_was_paid_for(anywhere, impatient):
    pay, outages = anywhere.effect("pay"), [ConnectionError()]

    @anywhere.ledger.job
    async def by_card():
        if outages:
            raise outages.pop()
        await pay("card")

    async def either(report):
        try:
            await by_card.run()
        except ConnectionError:
            await pay("invoice")
        await anywhere.effect(report)()

    go_another_way(anywhere, lambda: either("report"), lambda: either("renamed"))
    work_off(anywhere.ledger, by_card)
    assert anywhere.sent == ["pay invoice", "report", "renamed"]
