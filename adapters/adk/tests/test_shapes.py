"""Each shape of agent, killed on the way, ends as it does under ADK's own runner.

With OUTLIVE_TEST_THOROUGH=1 it is killed at every model call, effect and event, not every fifth.
"""

import asyncio
import os

import pytest
from google.adk.agents import BaseAgent, Context, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.apps import App, ResumabilityConfig
from google.adk.plugins import BasePlugin
from google.adk.runners import InMemoryRunner
from google.adk.tools import AgentTool, ToolContext
from google.adk.workflow import Workflow, node
from google.genai import types
from pydantic import BaseModel

from outlive import Ledger
from outlive_adk import durable

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning"),
]


def paying(order):
    return "pay", {"order": order}


def count(tool_context: ToolContext) -> int:
    tool_context.state["count"] = tool_context.state.get("count", 0) + 1
    tool_context.state["user:seen"] = [*tool_context.state.get("user:seen", []), "x"]
    return tool_context.state["count"]


def payer(world, pay, name, **fields):
    return world.agent(name, paying(name), f"{name} done", tools=[pay], **fields)


def parallel_calls_and_state(world, pay):
    def tally(callback_context):
        callback_context.state["turns"] += 1

    steps = [paying("a"), ("count", {}), paying("a")], ("count", {}), "done"
    return world.agent("root", *steps, tools=[pay, count], before_agent_callback=tally)


def reused_call_ids(world, pay):
    world.call_id = "call_0"
    return world.agent("root", paying("a"), paying("a"), "done", tools=[pay])


def structured_output(world, pay):
    class Receipt(BaseModel):
        order: str

    steps = paying("a"), '{"order": "a"}'
    return world.agent("root", *steps, tools=[pay], output_schema=Receipt, output_key="receipt")


def sequence(world, pay):
    steps = [payer(world, pay, "a", output_key="a"), payer(world, pay, "b")]
    return SequentialAgent(name="root", sub_agents=steps)


def parallel(world, pay):
    return ParallelAgent(name="root", sub_agents=[payer(world, pay, "a"), payer(world, pay, "b")])


def loop(world, pay):
    def stop_at_two(tool_context: ToolContext):
        tool_context.actions.escalate = count(tool_context) == 12

    check = world.agent("check", ("stop_at_two", {}), "checked", tools=[stop_at_two])
    return LoopAgent(name="root", sub_agents=[payer(world, pay, "a"), check])


def transfer(world, pay):
    step = "transfer_to_agent", {"agent_name": "a"}
    return world.agent("root", step, sub_agents=[payer(world, pay, "a")])


def agent_as_tool(world, pay):
    inner = world.agent("a", [paying("a"), ("count", {})], "a done", tools=[pay, count])
    tool = AgentTool(inner, include_plugins=False)
    return world.agent("root", ("a", {"request": "pay"}), "done", tools=[tool])


def single_turn_sub_agent(world, pay):
    inner = payer(world, pay, "a", mode="single_turn", output_key="a")
    step = "a", {"request": "pay"}
    return world.agent("root", step, step, "done", sub_agents=[inner], instruction="{a?}")


def task_sub_agent(world, pay):
    steps = paying("a"), ("finish_task", {"result": "paid"}), "a done"
    inner = world.agent("a", *steps, tools=[pay], mode="task")
    return world.agent("root", ("a", {"request": "pay"}), "done", sub_agents=[inner])


def custom_agent(world, pay):
    class Twice(BaseAgent):
        async def _run_async_impl(self, ctx):
            await pay("own")
            async for event in self.sub_agents[0].run_async(ctx):
                yield event

    return Twice(name="root", sub_agents=[payer(world, pay, "a")])


def workflow(world, pay):
    def prepare(ctx: Context):
        ctx.state["count"] += 1

    async def direct():
        return (await pay("direct"))["paid"]

    def last(ctx: Context, node_input: str):
        ctx.state["count"] += 1
        return f"{node_input}!"

    return Workflow(name="root", edges=[("START", prepare, direct, payer(world, pay, "a"), last)])


def workflow_with_loop_and_dynamic_nodes(world, pay):
    async def one(node_input: str):
        return await pay(node_input)

    @node(rerun_on_resume=True)
    async def fan(ctx: Context):
        await asyncio.gather(*(ctx.run_node(one, order) for order in "ab"))
        return "fanned"

    def again(ctx: Context):
        ctx.state["count"] += 1
        ctx.route = "more" if ctx.state["count"] < 12 else "enough"

    def end():
        return "done"

    edges = [("START", fan, again), (again, {"more": fan, "enough": end})]
    return Workflow(name="root", edges=edges)


def workflow_as_tool(world, pay):
    class Order(BaseModel):
        order: str

    async def settle(ctx: Context, node_input: Order):
        ctx.state["count"] += 1
        return await pay(node_input.order)

    flow = Workflow(name="flow", description="Pay.", input_schema=Order, edges=[("START", settle)])
    steps = [("flow", {"order": order}) for order in "ab"]
    return world.agent("root", *steps, ("count", {}), "done", tools=[flow, count])


def one_agent_tool_in_two_nodes(world, pay):
    tool = AgentTool(payer(world, pay, "a"))
    edges = [("START", node(tool, name="first"), node(tool, name="second"))]
    return Workflow(name="root", edges=edges)


SHAPES = [
    workflow_as_tool,
    one_agent_tool_in_two_nodes,
    parallel_calls_and_state,
    reused_call_ids,
    structured_output,
    sequence,
    parallel,
    loop,
    transfer,
    agent_as_tool,
    single_turn_sub_agent,
    task_sub_agent,
    custom_agent,
    workflow,
    workflow_with_loop_and_dynamic_nodes,
]
CONCURRENT = {parallel}
EVERY = 1 if os.environ.get("OUTLIVE_TEST_THOROUGH") else 5
STATE = {"count": 10, "turns": 0}


class Points(BasePlugin):
    def __init__(self, world):
        super().__init__("points")
        self.world = world

    async def on_event_callback(self, **_):
        self.world.point("event")


async def under_adk(world, shape):
    async def pay(order: str) -> dict:
        """Pay an order."""
        world.note("paid", order)
        return {"paid": order}

    runner = InMemoryRunner(app=App(name="shop", root_agent=shape(world, pay)))
    key = {"user_id": "ann", "session_id": "t"}
    await runner.session_service.create_session(app_name="shop", **key)
    message = types.UserContent("go")
    async for _ in runner.run_async(**key, new_message=message, state_delta=STATE):
        pass
    return await runner.session_service.get_session(app_name="shop", **key)


def check(world, url, shape, *, every, resumable=False):
    def outcome(session):
        said = world.said(session.events)
        return {
            "said": sorted(said, key=repr) if shape in CONCURRENT else said,
            "state": session.state,
            "paid": sorted(world.noted("paid")),
        }

    def build(ledger):
        app = App(
            name="shop",
            root_agent=shape(world, world.pay(ledger)),
            plugins=[Points(world)],
            resumability_config=ResumabilityConfig(is_resumable=resumable),
        )
        return durable(app, ledger, options=lambda run: {"state_delta": STATE})

    expected, replies = outcome(asyncio.run(under_adk(world, shape))), sorted(world.noted("reply"))
    assert expected["paid"]
    world.reset()
    with Ledger(url, lease=1) as ledger:
        agent = build(ledger)
        whole = agent.run_sync("go", thread="t", user="ann").raise_for_status()
        assert outcome(world.session(ledger, "shop", user="ann")) == expected
        points = list(enumerate(world.passed, 1))
        last_paid = [point for point in points if point[1] == "paid"][-1]
        for number, name in {last_paid, *points[::-every]}:
            world.reset()
            to = dict.fromkeys(["thread", "user", "run_id"], f"killed at {name} {number}")
            world.kill(number, lambda to=to: build(Ledger(url, lease=1)).run("go", **to))
            run = agent.resume_sync(to["run_id"]).raise_for_status()
            session = world.session(ledger, "shop", to["thread"], to["user"])
            assert outcome(session) == expected, to
            if shape not in CONCURRENT:  # where a kill may find another branch's reply uncommitted
                assert (run.text, sorted(world.noted("reply"))) == (whole.text, replies), to


@pytest.mark.parametrize("shape", SHAPES)
def test_a_killed_run_ends_as_it_would_have_under_adk(world, sqlite_url, shape):
    check(world, sqlite_url, shape, every=EVERY)


@pytest.mark.parametrize("shape", [loop, transfer])
def test_so_does_one_of_a_resumable_app(world, sqlite_url, shape):
    check(world, sqlite_url, shape, every=EVERY, resumable=True)


@pytest.mark.parametrize("shape", [agent_as_tool, workflow])
def test_so_does_one_on_postgres(world, postgres_url, shape):
    check(world, postgres_url, shape, every=100)
