"""An agent that runs twice under one path has a record for each time."""

import pytest
from google.adk.agents import Context
from google.adk.runners import InMemoryRunner
from google.adk.tools import AgentTool
from google.adk.workflow import RetryConfig, Workflow, node
from google.genai import types

from outlive_adk import durable

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning"),
]


def approve_and_finish(ledger, root):
    agent = durable(root, ledger)
    ledger.waits.approve(agent.run_sync("go", run_id="r").waits[0], by="ann")
    assert agent.resume_sync("r").status == "completed"


async def as_a_tool(root, context):
    await AgentTool(root).run_async(args={"request": "go"}, tool_context=context)


async def with_a_runner(root, context):
    runner = InMemoryRunner(node=root)
    session = await runner.session_service.create_session(app_name=runner.app_name, user_id="u")
    message = types.UserContent("go")
    async for _ in runner.run_async(user_id="u", session_id=session.id, new_message=message):
        pass


@pytest.mark.parametrize("caller", ["tool", "node"])
@pytest.mark.parametrize(
    ("ask", "inner"), [(as_a_tool, "agent"), (with_a_runner, "agent"), (with_a_runner, "workflow")]
)
def test_code_may_start_one_agent_twice(world, sqlite_ledger, caller, ask, inner):
    pay, gated = world.pay(sqlite_ledger), world.pay(sqlite_ledger, name="gated", approval=True)

    async def fee(callback_context=None):
        await pay("fee")

    if inner == "agent":
        clerk = world.agent("clerk", "done", before_agent_callback=fee)
    else:
        clerk = Workflow(name="clerk", edges=[("START", fee)])

    async def twice(ctx: Context):
        await ask(clerk, ctx)
        await ask(clerk, ctx)
        return await gated("notice")

    if caller == "tool":
        approve_and_finish(sqlite_ledger, world.agent("shop", ("twice", {}), "done", tools=[twice]))
    else:
        approve_and_finish(sqlite_ledger, Workflow(name="shop", edges=[("START", twice)]))
    assert world.noted("paid") == ["fee", "fee", "notice"]


def test_two_nodes_may_each_start_the_same_agent(world, sqlite_ledger):
    gated = world.pay(sqlite_ledger, name="gated", approval=True)
    clerk = world.agent("clerk", ("pay", {"order": "a"}), "done", tools=[world.pay(sqlite_ledger)])

    async def first(ctx: Context):
        await as_a_tool(clerk, ctx)
        return "paid"

    async def second(ctx: Context):
        await gated("notice")
        await as_a_tool(clerk, ctx)

    approve_and_finish(sqlite_ledger, Workflow(name="shop", edges=[("START", first, second)]))
    assert world.noted("paid") == ["a", "notice", "a"]


@pytest.mark.parametrize("caller", ["tool", "node"])
@pytest.mark.parametrize("idle_tries", [0, 1])
def test_retried_code_starts_an_agent_anew_only_if_it_has_sent_nothing(
    world, sqlite_ledger, caller, idle_tries
):
    gated, retry = (
        world.pay(sqlite_ledger, name="gated", approval=True),
        RetryConfig(initial_delay=0),
    )

    def decide(heard):
        return "not yet" if len(world.noted("tried")) < idle_tries else ("pay", {"order": "a"})

    clerk = world.agent("clerk", decide, "done", tools=[world.pay(sqlite_ledger)])

    async def settle(ctx: Context):
        await as_a_tool(clerk, ctx)
        world.note("tried", None)
        if len(world.noted("tried")) <= idle_tries + 1:
            raise ConnectionError
        return await gated("notice")

    if caller == "tool":
        root = world.agent("boss", ("settle", {}), "done", tools=[settle], retry_config=retry)
    else:
        root = node(settle, retry_config=retry)
    approve_and_finish(sqlite_ledger, Workflow(name="shop", edges=[("START", root)]))
    assert world.noted("paid") == ["a", "notice"]


def test_an_agent_may_be_transferred_to_twice(world, sqlite_ledger):
    pay, gated = world.pay(sqlite_ledger), world.pay(sqlite_ledger, name="gated", approval=True)

    async def fee(callback_context):
        await pay(callback_context.agent_name)

    def to(name):
        return "transfer_to_agent", {"agent_name": name}

    def step(heard):
        return next(script)

    script = iter([to("desk"), to("shop"), to("desk"), ("pay", {"order": "notice"}), "done"])
    desk = world.agent("desk", *[step] * 5, tools=[gated], before_agent_callback=fee)
    shop = world.agent("shop", *[step] * 5, sub_agents=[desk], before_agent_callback=fee)
    approve_and_finish(sqlite_ledger, shop)
    assert world.noted("paid") == ["shop", "desk", "shop", "desk", "notice"]
