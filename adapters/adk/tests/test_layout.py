"""A run that meets other code than it began with."""

import asyncio

import pytest
from google.adk.agents import LoopAgent, ParallelAgent, SequentialAgent
from google.adk.apps import App
from google.adk.runners import Runner
from google.adk.tools import AgentTool
from google.adk.workflow import Workflow, node
from google.genai import types

from outlive import Ledger, ReplayDiverged
from outlive_adk import OutlivePlugin, OutliveSessionService, durable

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def payer(world, pay, name):
    return world.agent(name, ("pay", {"order": "a"}), "done", tools=[pay])


def sequence(world, pay, *names):
    return SequentialAgent(name="shop", sub_agents=[payer(world, pay, name) for name in names])


def parallel(world, pay, name):
    return ParallelAgent(name="shop", sub_agents=[payer(world, pay, name)])


def loop(world, pay, name):
    return LoopAgent(name="shop", sub_agents=[payer(world, pay, name)], max_iterations=1)


def inside_a_tool(world, pay, name):
    tool = AgentTool(sequence(world, pay, name))
    return world.agent("desk", ("shop", {"request": "pay"}), "done", tools=[tool])


def node_in_flight(world, pay, name):
    async def direct():
        return await pay("a")

    return Workflow(name="shop", edges=[("START", node(direct, name=name))])


@pytest.mark.parametrize("shape", [sequence, parallel, loop, inside_a_tool, node_in_flight])
def test_a_renamed_part_stops_the_run_and_the_old_name_finishes_it(
    world, sqlite_ledger, sqlite_url, shape
):
    def build(ledger, name):
        return durable(shape(world, world.pay(ledger), name), ledger)

    world.kill("paid", lambda: build(Ledger(sqlite_url), "clerk").run("go", run_id="r"))
    with pytest.raises(ReplayDiverged, match="clerk"):
        build(sqlite_ledger, "teller").resume_sync("r")
    build(sqlite_ledger, "clerk").resume_sync("r").raise_for_status()
    assert world.noted("paid") == ["a"]


def test_so_does_one_in_a_run_that_a_host_began(world, sqlite_ledger, sqlite_url):
    async def serve():
        ledger = Ledger(sqlite_url)
        root = inside_a_tool(world, world.pay(ledger), "clerk")
        app = App(name="desk", root_agent=root, plugins=[OutlivePlugin(ledger, runs=True)])
        sessions = OutliveSessionService(ledger)
        runner = Runner(app=app, session_service=sessions, auto_create_session=True)
        message = types.UserContent("go")
        async for _ in runner.run_async(user_id="ann", session_id="t", new_message=message):
            pass

    world.kill("paid", serve)
    renamed = durable(inside_a_tool(world, world.pay(sqlite_ledger), "teller"), sqlite_ledger)
    asyncio.run(sqlite_ledger.worker(renamed).run(until_idle=True))
    assert [run.reason for run in sqlite_ledger.runs.list()] == ["diverged"]
    assert world.noted("paid") == ["a"]


@pytest.mark.parametrize(("before", "after"), [("a", "ab"), ("ab", "a")])
def test_a_part_may_be_added_or_dropped(world, sqlite_ledger, sqlite_url, before, after):
    def build(ledger, names):
        return durable(sequence(world, world.pay(ledger), *names), ledger)

    world.kill("paid", lambda: build(Ledger(sqlite_url), before).run("go", run_id="r"))
    build(sqlite_ledger, after).resume_sync("r").raise_for_status()
    assert len(world.noted("paid")) == len(after)
