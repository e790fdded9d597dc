"""What a tool leaves beside its result: temporary state, artifacts, a confirmation's payload."""

import contextlib
import datetime as dt
import sqlite3

import pytest
from google.genai import types

from outlive import Ledger
from outlive_adk import OutliveArtifactService, durable

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def is_stored(url, text):
    with contextlib.closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as database:
        tables = database.execute("select name from sqlite_master where type = 'table'").fetchall()
        return any(
            text in repr(database.execute(f"select * from {t}").fetchall()) for (t,) in tables
        )


@pytest.mark.parametrize("setter", ["tool", "effect"])
def test_temporary_state_lasts_for_the_run_and_no_longer(world, sqlite_ledger, sqlite_url, setter):
    pay = world.pay(sqlite_ledger, approval=True)

    def log_in(tool_context):
        world.note("logged in", None)
        tool_context.state["temp:token"] = "only-for-now"

    guarded = sqlite_ledger.effect(log_in)

    async def log_in_and_pay(tool_context):
        guarded(tool_context)
        await pay("a")

    def look(tool_context):
        world.note("token", tool_context.state.get("temp:token"))

    steps = [("log_in", {}), ("pay", {"order": "a"})]
    steps = steps if setter == "tool" else [("log_in_and_pay", {})]
    tools = [log_in, pay, log_in_and_pay, look]
    agent = durable(world.agent("shop", *steps, ("look", {}), "done", tools=tools), sqlite_ledger)
    (wait,) = agent.run_sync("go", run_id="r").waits
    assert is_stored(sqlite_url, "only-for-now")
    sqlite_ledger.waits.approve(wait, by="ann")
    assert agent.resume_sync("r").text == "done"
    assert (world.noted("token"), len(world.noted("logged in"))) == (["only-for-now"], 1)
    assert not is_stored(sqlite_url, "only-for-now")


def test_a_tools_date_reaches_the_model_in_one_form(world, sqlite_ledger, sqlite_url):
    def due():
        return {"day": dt.date(2026, 1, 2)}

    def build(ledger):
        return durable(world.agent("shop", ("due", {}), repr, tools=[due]), ledger)

    world.kill("model shop 1", lambda: build(Ledger(sqlite_url)).run("go", run_id="r"))
    assert build(sqlite_ledger).resume_sync("r").text == build(sqlite_ledger).run_sync("go").text


@pytest.mark.parametrize("point", ["in the service", "after the save"])
def test_a_tool_in_flight_saves_its_artifact_once(world, sqlite_ledger, sqlite_url, point):
    class Dying(OutliveArtifactService):
        async def save_artifact(self, **about):
            version = await super().save_artifact(**about)
            world.point("in the service")
            return version

    async def report(tool_context):
        version = await tool_context.save_artifact("a.txt", types.Part(text="All paid."))
        world.point("after the save")
        return version

    def build(ledger):
        root = world.agent("shop", ("report", {}), repr, tools=[report])
        return durable(root, ledger, options=lambda run: {"artifact_service": Dying(ledger)})

    world.kill(point, lambda: build(Ledger(sqlite_url)).run("go", thread="t", run_id="r"))
    assert build(sqlite_ledger).resume_sync("r").text == "[[{'result': 0}]]"
    assert build(sqlite_ledger).run_sync("again", thread="t").text == "[[{'result': 1}]]"


def test_the_answer_to_a_confirmation_is_the_payload_that_the_tool_gets(world, sqlite_ledger):
    pay = world.pay(sqlite_ledger)

    async def time_off(days: int, tool_context):
        if tool_context.tool_confirmation is None:
            await pay("the manager's notice")
            return tool_context.request_confirmation(hint="How many?", payload={"days": 0})
        return await pay(f"{tool_context.tool_confirmation.payload['days']} of {days} days")

    agent = durable(
        world.agent("shop", ("time_off", {"days": 9}), "done", tools=[time_off]), sqlite_ledger
    )
    (wait,) = agent.run_sync("go", run_id="r").waits
    sqlite_ledger.waits.answer(wait, {"days": 5}, by="ann")
    assert agent.resume_sync("r").text == "done"
    assert world.noted("paid") == ["the manager's notice", "5 of 9 days"]
