"""What a run has sent is not sent again when it is asked for from another place, try or child."""

import asyncio
import contextlib
import contextvars
import functools
import signal
import subprocess
import sys
import uuid
from datetime import UTC, datetime

import agent_framework as af
import pytest
from desk import Desk, completed, failed, named, use
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_tool_call
from langgraph.graph import START, MessagesState, StateGraph
from parents import stock_agent
from pydantic import BaseModel, Field
from pydantic_ai import Agent
from pydantic_ai.capabilities import Hooks

import outlive_agent_framework
import outlive_langgraph
import outlive_pydantic_ai
from outlive import (
    EffectFailed,
    Ledger,
    NotApplied,
    OutcomeUnknown,
    Refused,
    RunTimeout,
    current_run,
)
from outlive.operating import timeline
from outlive_conformance.harnesses import langgraph

pytestmark = pytest.mark.slow


def first_attempt():
    return current_run().attempt == 1


async def confirm() -> str:
    """Ask a person."""
    return await current_run().ask.aio("Go on?")


def paying_job(desk, ledger=None, **effect):
    pay = (ledger or desk.ledger).effect(name="pay")(desk.sender("pay", **effect))

    async def cashier(what):
        return await pay(what)

    return (ledger or desk.ledger).job(cashier)


def work_off(ledger, *agents):
    asyncio.run(ledger.worker(*agents, poll=0.01, concurrency=1).run(until_idle=True))


# On a new path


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


class Payment(BaseModel):
    to: str
    id: uuid.UUID = Field(default_factory=uuid.uuid4)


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


def by_data(desk):
    pay = desk.effect("pay")

    async def cashier(_):
        return await pay(current_run().data)

    return desk.ledger.job(cashier)


def test_a_child_with_other_data_is_another_child(anywhere, impatient):
    cashier = by_data(anywhere)

    async def pay(*people):
        for who in people:
            await (await current_run().start.aio(cashier, "pay", name=who, data=who)).wait.aio()

    go_another_way(anywhere, lambda: pay("ann"), lambda: pay("bob", "ann"))
    assert anywhere.sent == ["pay ann", "pay bob"]


# On the same path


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


def test_a_replay_that_gives_a_schedule_another_name_has_diverged(anywhere):
    cashier = paying_job(anywhere)

    async def work() -> str:
        await cashier.schedule("ann", name=str(uuid.uuid4()), at=datetime.now(UTC))
        raise ConnectionError

    agent = anywhere.running(work)
    failed(anywhere.start(agent))
    failed(anywhere.resume(agent), "diverged")
    assert len(anywhere.ledger.schedules.list()) == 1


@pytest.mark.parametrize("in_a_run", [(False, False), (False, True), (True, False)])
def test_an_effect_that_is_resent_outside_a_run_repeats_nothing_inside_it(ledger, in_a_run):
    desk, outages, signals = Desk("job", ledger), [TimeoutError()], []
    cashier = paying_job(desk)

    @ledger.effect(intent="refund")
    def refund():
        for _ in range(2):
            cashier.enqueue_sync("the fee")
        signals.append(ledger.signal("refunding"))
        if outages:
            raise outages.pop()

    first, then = (
        ledger.job(lambda: refund(), name="j").run_sync if x else refund for x in in_a_run
    )
    with contextlib.suppress(OutcomeUnknown):
        first()
    ledger.effects.resolve(ledger.effects.list(state="unknown")[0], NotApplied(), by="ann")
    then()
    work_off(ledger, cashier)
    assert (desk.sent, signals) == (["pay the fee"] * 2, [1, 1])


@pytest.mark.parametrize("meanwhile", ["cancel", "prune"])
def test_an_effect_that_was_not_applied_still_knows_what_its_body_sent(ledger, meanwhile):
    desk, outages, signals = Desk("job", ledger), [TimeoutError()], []
    cashier = paying_job(desk)

    @ledger.effect(intent="refund")
    def refund():
        cashier.enqueue_sync("the fee")
        signals.append(ledger.signal("refunding"))
        if outages:
            raise outages.pop()

    clerk = ledger.job(lambda: refund(), name="clerk")
    with contextlib.suppress(OutcomeUnknown):
        clerk.run_sync(run_id="r") if meanwhile == "cancel" else refund()
    work_off(ledger, cashier)
    ledger.signal("other")
    ledger.effects.resolve(ledger.effects.list(state="unknown")[0], NotApplied(), by="ann")
    ledger.runs.cancel("r") if meanwhile == "cancel" else ledger.prune(older_than=0)
    completed(clerk.run_sync())
    work_off(ledger, cashier)
    assert (desk.sent, signals) == (["pay the fee"], [1, 1])


@pytest.mark.parametrize("again", ["resent", "undone"])
def test_an_inner_intent_that_names_its_run_is_the_same_for_the_next_run(ledger, again):
    desk, errors = Desk("job", ledger), [TimeoutError() if again == "resent" else Refused("No.")]
    pay = desk.effect("pay", sync=True, intent="pay:{run.id}")

    def body(_=None):
        pay()
        if errors:
            raise errors.pop()

    if again == "resent":
        outer = ledger.effect(intent="refund", idempotent_for=60, attempts=1, backoff=60)(body)
    else:
        outer = ledger.effect(name="book", undo=body)(lambda: None)
    clerk = ledger.job(lambda: outer(), name="clerk")
    clerk.run_sync(run_id="r")
    for _ in range(2):
        clerk.run_sync() if again == "resent" else ledger.runs.undo("r", by="ann")
    assert (desk.sent, errors) == (["pay"], [])


def test_a_signal_with_a_fresh_default_is_not_repeated_by_a_replay(anywhere):
    numbers = []

    async def work() -> str:
        numbers.append(await anywhere.ledger.signal.aio("paid", Payment(to="ann")))
        return await confirm()

    agent = anywhere.running(work)
    completed(anywhere.agree(agent, anywhere.start(agent)))
    assert numbers == [1, 1]


def test_an_effect_that_another_run_resends_does_not_signal_or_schedule_again(ledger):
    desk, outages, numbers = Desk("job", ledger), [TimeoutError()], []
    cashier = paying_job(desk)
    cashier.schedule_sync("all", name="payroll", cron="@yearly")

    @ledger.effect(intent="close", idempotent_for=3600, attempts=1, backoff=3600)
    def close():
        ledger.schedules.run_now("payroll")
        cashier.schedule_sync("ann", name="once", at=datetime.now(UTC))
        numbers.append(ledger.signal("closed"))
        if outages:
            raise outages.pop()

    clerk = ledger.job(lambda: close(), name="clerk")
    for id in ("r1", "r2"):
        clerk.run_sync(run_id=id)
        work_off(ledger, cashier)
    assert (sorted(desk.sent), numbers) == (["pay all", "pay ann"], [1, 1])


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


@pytest.mark.parametrize("by_a_child", [False, True])
@pytest.mark.parametrize("in_the_same_run", [False, True])
def test_an_effect_that_another_call_resends_does_not_repeat_what_is_inside_it(
    anywhere, by_a_child, in_the_same_run
):
    inner = paying_job(anywhere).run if by_a_child else anywhere.effect("pay")
    outages = [TimeoutError()] * 2

    @anywhere.ledger.effect(intent="refund", idempotent_for=3600, attempts=1, backoff=3600)
    async def refund():
        await inner("the fee")
        if outages:
            raise outages.pop()

    async def work() -> str:
        for _ in range(3 if in_the_same_run else 1):
            with contextlib.suppress(OutcomeUnknown):
                await refund()
        return await confirm()

    agent = anywhere.running(work, on_unknown="report")
    for id in ["r1"] if in_the_same_run else ["r1", "r2", "r3"]:
        completed(anywhere.agree(agent, anywhere.start(agent, run_id=id, thread=id)))
    assert (anywhere.sent, outages) == (["pay the fee"], [])


# In a hook's next try


def pydantic_ai_hook(desk, tool):
    async def retry(ctx, *, args, handler, call, **_):
        with contextlib.suppress(PermissionError):
            return await handler(args)
        return await handler({"what": "new token"})

    model, hooks = stock_agent(desk).model, Hooks(tool_execute=retry)
    agent = Agent(model, name="clerk", tools=[tool, confirm], capabilities=[hooks])
    return outlive_pydantic_ai.durable(agent, desk.ledger)


def agent_framework_hook(desk, tool):
    @af.function_middleware
    async def retry(context, call_next):
        with contextlib.suppress(PermissionError):
            return await call_next()
        context.arguments = {"what": "new token"}
        return await call_next()

    client = stock_agent(desk).client
    agent = af.Agent(client, name="clerk", tools=[tool, confirm], middleware=[retry])
    return outlive_agent_framework.durable(agent, desk.ledger)


def langgraph_hook(desk, tool):
    @wrap_tool_call
    async def retry(request, handler):
        with contextlib.suppress(PermissionError):
            return await handler(request)
        other = {**request.tool_call, "args": {"what": "new token"}}
        return await handler(request.override(tool_call=other))

    model = langgraph._Model(ask=desk.reply)
    graph = create_agent(model, [tool, confirm], middleware=[retry], name="clerk")
    return outlive_langgraph.durable(graph, desk.ledger)


@pytest.mark.parametrize("by_a_child", [False, True])
@pytest.mark.parametrize("build", [pydantic_ai_hook, agent_framework_hook, langgraph_hook])
def test_a_tool_that_is_tried_again_with_other_arguments_sends_only_what_is_new(
    ledger, build, by_a_child
):
    desk = Desk(build.__name__.removesuffix("_hook").replace("_", "-"), ledger)
    pay = paying_job(desk).run if by_a_child else desk.effect("pay")
    ship = desk.effect("ship")

    async def check_out(what: str) -> str:
        await pay("ann")
        if what == "old token":
            raise PermissionError
        await confirm()
        return await ship(what)

    agent = build(desk, named("check_out", check_out))
    run = desk.start(agent, use("check_out", what="old token"))
    completed(desk.agree(agent, run))
    assert desk.sent == ["pay ann", "ship new token"]


@pytest.mark.parametrize("by_a_child", [False, True])
@pytest.mark.parametrize("build", [pydantic_ai_hook, agent_framework_hook, langgraph_hook])
def test_what_a_failed_try_has_undone_is_sent_by_the_next(ledger, build, by_a_child):
    desk = Desk(build.__name__.removesuffix("_hook").replace("_", "-"), ledger)
    book = desk.effect("book", undo=lambda _: desk.sent.append("cancel"))

    @ledger.job
    async def agency(what):
        return await book(what)

    async def check_out(what: str) -> str:
        await (agency.run if by_a_child else book)("seat")
        if what == "old token":
            await current_run().undo.aio()
            raise PermissionError
        return await confirm()

    agent = build(desk, named("check_out", check_out))
    completed(desk.agree(agent, desk.start(agent, use("check_out", what="old token"))))
    assert desk.sent == ["book seat", "cancel", "book seat"]


def test_each_of_a_failed_tries_sends_stands_for_one_call_of_the_next(ledger):
    desk = Desk("pydantic-ai", ledger)
    label, cashier = desk.effect("label"), paying_job(desk)

    async def pack(what: str) -> str:
        await cashier.schedule(what, name="postage", at=datetime.now(UTC))
        await label()
        if what != "third":
            raise PermissionError
        return await label()

    async def retry(ctx, *, args, handler, **_):
        for what in ("first", "second"):
            with contextlib.suppress(PermissionError):
                return await handler({"what": what})
        return await handler({"what": "third"})

    hooks = Hooks(tool_execute=retry)
    agent = Agent(stock_agent(desk).model, name="clerk", tools=[pack], capabilities=[hooks])
    completed(desk.start(outlive_pydantic_ai.durable(agent, ledger), use("pack", what="")))
    work_off(ledger, cashier)
    assert desk.sent == ["label", "label", "pay third"]


@pytest.mark.parametrize("framework", ["pydantic-ai", "agent-framework"])
@pytest.mark.parametrize("during", ["the send", "the next reply"])
def test_an_agent_that_is_tried_again_after_a_timeout_goes_on(ledger, framework, during):
    desk, stuck, freed = Desk(framework, ledger), asyncio.Event(), asyncio.Event()

    async def stall(when):
        if when == during and not stuck.is_set():
            stuck.set()
            await freed.wait()

    @ledger.effect
    async def pay() -> str:
        """Pay."""
        desk.sent.append("pay")
        await stall("the send")
        return "Paid."

    async def reply(shown):
        await stall("the next reply" if desk.sent else "the first")
        return await desk.reply(shown)

    desk.script("Pay", use("pay"))
    cashier = stock_agent(desk, pay, name="cashier", model=reply)

    async def delegate() -> str:
        first = asyncio.ensure_future(cashier.run("Pay"))
        await stuck.wait()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(first, 0.01)
        freed.set()
        await cashier.run("Pay")
        return "Done."

    agent = desk.agent(named("delegate", delegate), confirm)
    completed(desk.agree(agent, desk.start(agent, use("delegate"), use("confirm"))))
    assert desk.sent == ["pay"]


# After an unknown outcome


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

ours, theirs, note = Ledger(sys.argv[1], lease=1), Ledger(sys.argv[2]), Tenure.note

def dying(self, tx, kind, name, **entry):
    if name == "scheduled run" and self._run.attempt == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    note(self, tx, kind, name, **entry)

Tenure.note = dying
ours.job(lambda: theirs.schedules.run_now("payroll").id, name="clerk").run_sync(run_id="r")
"""


def test_a_kill_between_two_ledgers_commits_does_not_queue_a_second_run(ledger, url, tmp_path):
    paying_job(Desk("job", ledger)).schedule_sync("all", name="payroll", cron="@yearly")
    command = [sys.executable, "-c", KILLED_BETWEEN_TWO_LEDGERS, tmp_path / "ours.db", url]
    assert [subprocess.call(command) for _ in range(2)] == [-signal.SIGKILL, 0]
    assert len(ledger.runs.list()) == 1


def test_a_run_that_options_start_is_started_once(desk):
    cashier = paying_job(desk)

    async def options(run):
        await cashier.enqueue("ann")
        return {}

    agent = desk.agent(confirm, options=options)
    completed(desk.agree(agent, desk.start(agent, use("confirm"))))
    work_off(desk.ledger, cashier)
    assert desk.sent == ["pay ann"]


@pytest.mark.parametrize("how", ["effect", "run_sync", "enqueue_sync"])
@pytest.mark.parametrize("again", ["run", "effect"])
def test_an_undo_that_is_asked_for_again_does_not_repeat_what_its_body_sent(ledger, how, again):
    desk, refusals = Desk("job", ledger), [Refused("It is closed.")]
    cashier = paying_job(desk)
    repay = desk.effect("pay", sync=True) if how == "effect" else getattr(cashier, how)

    def cancel(effect):
        repay("back")
        if refusals:
            raise refusals.pop()

    book = desk.effect("book", sync=True, undo=cancel)
    ledger.job(lambda: book(), name="trip").run_sync(run_id="r")
    (booking,) = ledger.effects.list()
    ledger.runs.undo("r", by="ann")
    assert not (refusals or ledger.effects.get(booking.id).undone)
    ledger.runs.undo("r", by="ann") if again == "run" else ledger.effects.undo(booking, by="ann")
    work_off(ledger, cashier)
    assert (ledger.effects.get(booking.id).undone, desk.sent) == (True, ["book", "pay back"])


def test_the_children_of_an_undo_keep_their_own_children_apart(ledger):
    desk = Desk("job", ledger)
    cashier = paying_job(desk)
    branch = ledger.job(lambda: cashier.run_sync("back").output, name="branch")
    book = desk.effect("book", sync=True, undo=lambda _: [branch.run_sync(), branch.run_sync()])
    ledger.job(lambda: book(), name="trip").run_sync(run_id="r")
    ledger.runs.undo("r", by="ann")
    assert desk.sent == ["book", "pay back", "pay back"]


@pytest.mark.parametrize("in_steps", [False, True])
def test_an_undo_that_is_asked_for_again_knows_a_send_that_now_comes_earlier(ledger, in_steps):
    desk, cards, refusals = Desk("job", ledger), ["expired", "valid"], [Refused("It is closed.")]

    @ledger.effect
    def repay(card):
        if card == "expired":
            raise Refused(cards.pop(0))
        desk.sent.append(card)

    def cancel(effect):
        for card in list(cards):
            with contextlib.suppress(EffectFailed):
                current_run().step("repay", repay, card) if in_steps else repay(card)
        if refusals:
            raise refusals.pop()

    book = desk.effect("book", sync=True, undo=cancel)
    ledger.job(lambda: book(), name="trip").run_sync(run_id="r")
    for _ in range(2):
        ledger.runs.undo("r", by="ann")
    assert (ledger.effects.list()[0].undone, desk.sent) == (True, ["book", "valid"])
