"""What a tool's failed try has sent is not sent again by the next try that a hook makes."""

import asyncio
import contextlib
from datetime import UTC, datetime

import agent_framework as af
import pytest
from desk import Desk, completed, failed, named, use
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_tool_call
from parents import stock_agent
from paying import confirm, paying_job, work_off
from pydantic_ai import Agent
from pydantic_ai.capabilities import Hooks

import outlive_agent_framework
import outlive_langgraph
import outlive_pydantic_ai
from outlive import (
    current_run,
)
from outlive_conformance.harnesses import langgraph

pytestmark = pytest.mark.slow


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


@pytest.mark.parametrize("first, then", [("child", "child"), ("child", "own"), ("own", "child")])
@pytest.mark.parametrize("build", [pydantic_ai_hook, agent_framework_hook, langgraph_hook])
def test_the_next_try_does_not_repeat_what_was_sent_by_another_run(ledger, build, first, then):
    desk = Desk(build.__name__.removesuffix("_hook").replace("_", "-"), ledger)
    cashier, pay, signals = paying_job(desk), desk.effect("pay"), set()

    async def settle(token):
        await pay("ann")
        await cashier.run("the fee")
        signals.add(await ledger.signal.aio("paid"))
        if token == "old token":
            raise PermissionError
        await pay("ann")

    ways = {"own": settle, "child": ledger.job(settle).run}

    async def check_out(what: str) -> str:
        await ways[first if what == "old token" else then](what)
        return await confirm()

    agent = build(desk, named("check_out", check_out))
    completed(desk.agree(agent, desk.start(agent, use("check_out", what="old token"))))
    assert (desk.sent, signals) == (["pay ann", "pay the fee", "pay ann"], {1})


def test_a_child_that_the_next_try_asks_for_again_does_not_stand_for_its_own_send(ledger):
    desk = Desk("pydantic-ai", ledger)
    cashier, pay = paying_job(desk), desk.effect("pay")

    async def check_out(what: str) -> str:
        await cashier.run("ann")
        if what == "old token":
            raise PermissionError
        return await pay("ann")

    agent = pydantic_ai_hook(desk, named("check_out", check_out))
    completed(desk.start(agent, use("check_out", what="old token")))
    assert desk.sent == ["pay ann"] * 2


@pytest.mark.parametrize("build", [pydantic_ai_hook, agent_framework_hook, langgraph_hook])
def test_a_child_that_a_failed_try_has_cancelled_is_started_by_the_next(ledger, build):
    desk = Desk(build.__name__.removesuffix("_hook").replace("_", "-"), ledger)
    cashier = paying_job(desk)

    async def check_out(what: str) -> str:
        child = await current_run().start.aio(cashier, "ann", delay=60 * (what == "old token"))
        if what == "old token":
            await child.cancel.aio()
            raise PermissionError
        await child.result.aio()
        return await confirm()

    agent = build(desk, named("check_out", check_out))
    completed(desk.agree(agent, desk.start(agent, use("check_out", what="old token"))))
    assert desk.sent == ["pay ann"]


@pytest.mark.parametrize("tidy", ["cancel", "undo"])
def test_tidying_up_that_takes_nothing_back_does_not_start_a_run_again(ledger, tidy):
    cashier = paying_job(desk := Desk("pydantic-ai", ledger))

    async def check_out(what: str) -> str:
        if tidy == "cancel":
            await (child := await current_run().start.aio(cashier, "ann")).result.aio()
        else:
            await cashier.enqueue("ann")
        if what == "old token":
            await (child.cancel if tidy == "cancel" else current_run().undo).aio()
            raise PermissionError
        return "Done."

    agent = pydantic_ai_hook(desk, named("check_out", check_out))
    completed(desk.start(agent, use("check_out", what="old token")))
    assert len(ledger.runs.list(agent="cashier")) == 1


def test_a_schedule_that_a_failed_try_has_deleted_is_not_taken_for_made(ledger):
    cashier = paying_job(desk := Desk("pydantic-ai", ledger))

    async def check_out(what: str) -> str:
        await cashier.schedule("ann", name="bill", cron="@yearly")
        if what == "old token":
            await ledger.schedules.delete.aio("bill")
            raise PermissionError
        return "Done."

    agent = pydantic_ai_hook(desk, named("check_out", check_out))
    assert "Make it last" in failed(desk.start(agent, use("check_out", what="old token"))).error
