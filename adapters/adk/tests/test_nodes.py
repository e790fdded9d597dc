"""What a workflow's nodes left, and chose, is the same when the run goes on."""

import asyncio
from decimal import Decimal

import pytest
from google.adk.agents import Context, RunConfig
from google.adk.agents.invocation_context import LlmCallsLimitExceededError
from google.adk.events import Event, RequestInput
from google.adk.workflow import JoinNode, RetryConfig, Workflow, node
from pydantic import BaseModel

from outlive import ReplayDiverged
from outlive.kernel import trail
from outlive_adk import durable

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning"),
]

AT_ONCE = RetryConfig(max_attempts=2, initial_delay=0, jitter=0)


def flow(ledger, *nodes, **settings):
    return durable(Workflow(name="shop", edges=[("START", *nodes)]), ledger, **settings)


def parent(function, **settings):
    return node(function, rerun_on_resume=True, **settings)


def finish(ledger, agent):
    run = agent.run_sync("go", thread="t", run_id="r")
    while run.waits:
        for wait in run.waits:
            if wait.kind == "question":
                ledger.waits.answer(wait, "yes", by="ann")
            else:
                ledger.waits.approve(wait, by="ann")
        run = agent.resume_sync("r")
    return run.raise_for_status()


def is_first(world, what):
    world.note(what, None)
    return len(world.noted(what)) == 1


@pytest.fixture
def pay(world, sqlite_ledger):
    return world.pay(sqlite_ledger)


@pytest.fixture
def gated(world, sqlite_ledger):
    return world.pay(sqlite_ledger, name="gated", approval=True)


def test_a_finished_nodes_state_and_output_keep_their_types(world, sqlite_ledger, gated):
    def price(ctx: Context):
        ctx.state["price"], ctx.state["temp:pair"] = Decimal(25), (1, 2)
        return Decimal(4)

    async def charge(ctx: Context, node_input):
        return await gated(f"{ctx.state['price'] * 2} {node_input * 2} {ctx.state['temp:pair']}")

    finish(sqlite_ledger, flow(sqlite_ledger, price, charge))
    assert world.noted("paid") == ["50 8 (1, 2)"]
    assert world.session(sqlite_ledger, "shop").state == {"price": "25"}


def test_a_parent_does_not_see_its_childs_state_before_it_has_run_the_child(
    world, sqlite_ledger, pay, gated
):
    async def child(ctx: Context):
        ctx.state["paid"] = True
        return await pay("a")

    async def once(ctx: Context):
        if not ctx.state.get("paid"):
            await ctx.run_node(child)
            await gated(f"paid: {ctx.state['paid']}")

    finish(sqlite_ledger, flow(sqlite_ledger, parent(once)))
    assert world.noted("paid") == ["a", "paid: True"]


def test_children_that_start_in_another_order_get_their_own_records(
    world, sqlite_ledger, pay, gated
):
    async def settle(node_input: str):
        while node_input == "ann" and not world.noted("paid"):
            await asyncio.sleep(0)
        return await (pay if node_input == "bob" else gated)(node_input)

    async def both(ctx: Context):
        order = ["bob", "ann"] if is_first(world, "start") else ["ann", "bob"]
        await asyncio.gather(*(ctx.run_node(settle, who) for who in order))

    finish(sqlite_ledger, flow(sqlite_ledger, parent(both)))
    assert world.noted("paid") == ["bob", "ann"]


@pytest.mark.parametrize("failure", ["raises", "times out"])
def test_a_child_is_not_tried_again_once_its_parent_has_paid_otherwise(
    world, sqlite_ledger, pay, gated, failure
):
    async def card():
        if is_first(world, "card"):
            if failure == "raises":
                raise ConnectionError
            await asyncio.Future()
        return await pay("by card")

    async def checkout(ctx: Context):
        try:
            await asyncio.wait_for(ctx.run_node(card), 0.5)
        except Exception:
            await pay("by bank")
        await gated("notice")

    finish(sqlite_ledger, flow(sqlite_ledger, parent(checkout)))
    assert world.noted("paid") == ["by bank", "notice"]


@pytest.mark.parametrize("kind", ["function", "agent"])
def test_a_retried_parent_does_not_repeat_its_childs_effects(
    world, sqlite_ledger, pay, gated, kind
):
    async def child():
        return await pay("a")

    if kind == "agent":
        child = world.agent("clerk", ("pay", {"order": "a"}), "paid", tools=[pay])

    def check():
        return "bad" if is_first(world, "check") else "good"

    async def order(ctx: Context):
        await ctx.run_node(child, "go")
        if await ctx.run_node(check) == "bad":
            raise ConnectionError
        return await gated("notice")

    finish(sqlite_ledger, flow(sqlite_ledger, parent(order, retry_config=AT_ONCE)))
    assert (world.noted("paid"), len(world.noted("check"))) == (["a", "notice"], 2)


def test_a_retried_agent_whose_tool_raised_after_an_effect_sends_it_once(
    world, sqlite_ledger, pay, gated
):
    async def settle():
        receipt = await pay("a")
        if is_first(world, "settle"):
            raise ConnectionError
        return receipt

    steps = ("settle", {}), ("pay", {"order": "notice"}), "done"
    clerk = world.agent("clerk", *steps, tools=[settle, gated], retry_config=AT_ONCE)
    assert finish(sqlite_ledger, flow(sqlite_ledger, clerk)).text == "done"
    assert world.noted("paid") == ["a", "notice"]


def test_a_node_that_takes_another_way_stops_before_it_sends(
    world, sqlite_ledger, gated, monkeypatch
):
    pay = world.pay(sqlite_ledger, intent="ship:{order}")
    monkeypatch.setattr(trail, "PATIENCE", 0.2)

    async def ship():
        await pay("by road" if is_first(world, "way") else "by air")
        await gated("notice")

    with pytest.raises(ReplayDiverged):
        finish(sqlite_ledger, flow(sqlite_ledger, ship))
    assert world.noted("paid") == ["by road"]


def test_a_node_may_take_another_way_once_its_question_is_answered(
    world, sqlite_ledger, pay, gated
):
    async def ask(ctx: Context):
        if not ctx.resume_inputs:
            await pay("before")
            yield RequestInput(message="Go on?")
        else:
            yield await gated("after")

    finish(sqlite_ledger, flow(sqlite_ledger, parent(ask)))
    assert world.noted("paid") == ["before", "after"]


def test_an_answer_to_the_last_node_is_the_runs_text(sqlite_ledger):
    def ask():
        yield RequestInput(message="Go on?")

    assert finish(sqlite_ledger, flow(sqlite_ledger, ask)).text == "yes"


def test_an_approved_effect_after_a_nodes_output_is_sent(world, sqlite_ledger, gated):
    async def early():
        yield Event(output="done")
        await gated("a")

    finish(sqlite_ledger, flow(sqlite_ledger, early))
    assert world.noted("paid") == ["a"]


def test_the_limit_on_model_calls_counts_those_of_finished_nodes(world, sqlite_ledger, gated):
    async def pause():
        await gated("a")
        return "go"

    nodes = world.agent("one", "1"), pause, world.agent("two", "2")
    options = {"run_config": RunConfig(max_llm_calls=1)}
    with pytest.raises(LlmCallsLimitExceededError):
        finish(sqlite_ledger, flow(sqlite_ledger, *nodes, options=lambda run: options, retries=2))
    assert (world.noted("reply"), sqlite_ledger.runs.get("r").status) == (["one"], "failed")


def test_a_child_is_found_again_when_its_input_is_a_message_or_an_agents_output(
    world, sqlite_ledger, pay, gated
):
    class Bill(BaseModel):
        cents: int

    reader = world.agent("reader", '{"cents": 5}', output_schema=Bill)

    async def settle(node_input):
        return await pay(str(node_input["cents"]))

    async def order(ctx: Context, node_input):
        await ctx.run_node(settle, await ctx.run_node(reader, node_input))
        return await gated("notice")

    finish(sqlite_ledger, flow(sqlite_ledger, parent(order)))
    assert (world.noted("paid"), world.noted("reply")) == (["5", "notice"], ["reader"])


def test_a_node_that_ends_beside_a_pause_does_not_run_again(world, sqlite_ledger):
    pay, paused = world.pay(sqlite_ledger, approval=True), asyncio.Event()

    async def left():
        try:
            return await pay("a")
        finally:
            paused.set()

    async def right():
        world.note("began", "right")
        await paused.wait()
        await asyncio.sleep(0.05)
        return "looked"

    join = JoinNode(name="join")
    edges = [("START", left, join), ("START", right, join)]
    finish(sqlite_ledger, durable(Workflow(name="shop", edges=edges), sqlite_ledger))
    assert (world.noted("began"), world.noted("paid")) == (["right"], ["a"])
