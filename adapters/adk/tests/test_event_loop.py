"""Async code that uses the adapter never waits for the database on the event loop's thread."""

import pytest
from google.adk.apps import App
from google.adk.runners import Runner
from google.adk.tools import FunctionTool
from google.genai import types
from loop_watch import blocking_calls

from outlive import EffectPolicy
from outlive_adk import (
    OutliveArtifactService,
    OutliveMemoryService,
    OutlivePlugin,
    OutliveSessionService,
    durable,
    memory_tools,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CALLS = [("pay", {"order": "a"}), ("mail", {}), ("store_memory", {"text": "Likes tea"})]
MAIL = {"mail": EffectPolicy("mail")}


def mail() -> str:
    """Send a mail."""
    return "sent"


async def test_a_durable_turn_with_effects_and_an_approval(world, sqlite_ledger):
    tools = [FunctionTool(world.pay(sqlite_ledger), require_confirmation=True), mail, *memory_tools]
    agent = durable(world.agent("shop", CALLS, "Done", tools=tools), sqlite_ledger, effects=MAIL)

    with blocking_calls() as seen:
        run = await agent.run("go", user="ann", run_id="r")
        await sqlite_ledger.waits.approve.aio(run.waits[0], by="ann")
        texts = [(await agent.resume("r")).text for _ in range(2)]

    assert (seen, texts) == (set(), ["Done"] * 2)
    assert len(await sqlite_ledger.effects.list.aio(state="completed")) == 2


@pytest.mark.parametrize("runs", [False, True])
async def test_the_services_and_the_plugin(world, sqlite_ledger, runs):
    sessions, memory = OutliveSessionService(sqlite_ledger), OutliveMemoryService(sqlite_ledger)
    artifacts = OutliveArtifactService(sqlite_ledger)
    tools = [world.pay(sqlite_ledger, intent="pay:{order}"), mail, *memory_tools(sqlite_ledger)]
    root = world.agent("shop", CALLS, "Done", tools=tools)
    app = App(
        name="shop",
        root_agent=root,
        plugins=[OutlivePlugin(sqlite_ledger, effects=MAIL, runs=runs)],
    )
    user = {"app_name": "shop", "user_id": "ann"}
    file = {**user, "session_id": "t", "filename": "note"}

    with blocking_calls() as seen:
        runner = Runner(app=app, session_service=sessions)
        await runner.run_debug("go", user_id="ann", session_id="t", quiet=True)
        await memory.add_session_to_memory(await sessions.get_session(**user, session_id="t"))
        assert (await memory.search_memory(**user, query="done")).memories
        await artifacts.save_artifact(**file, artifact=types.Part(text="Milk"))
        assert await artifacts.load_artifact(**file)
        assert await artifacts.list_artifact_versions(**file)
        await artifacts.delete_artifact(**file)
        assert (await sessions.list_sessions(**user)).sessions
        assert await sessions.get_user_state(**user) == {}
        assert len(await sqlite_ledger.effects.list.aio(state="completed")) == 2
        await sessions.delete_session(**user, session_id="t")

    assert seen == set()
