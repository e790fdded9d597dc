"""`OutlivePlugin` under a runner of the application's, or of a host's."""

import asyncio
import contextlib

import pytest
from google.adk.apps import App, ResumabilityConfig
from google.adk.plugins import BasePlugin
from google.adk.runners import Runner
from google.adk.tools import AgentTool, FunctionTool, ToolContext
from google.adk.workflow import Workflow
from google.genai import types

from outlive import EffectPolicy, Ledger
from outlive_adk import OutlivePlugin, OutliveSessionService, RunHalted, durable

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PAY = "pay", {"order": "a"}
BY_ORDER = {"pay": EffectPolicy("pay:{run.user}:{order}")}


def plain(world):
    async def pay(order: str, tool_context: ToolContext) -> dict:
        world.note("paid", order)
        tool_context.state["paid"] = order
        world.point("paid")
        return {"paid": order}

    return pay


def app_of(root, ledger, resumable=False, **settings):
    return App(
        name="shop",
        root_agent=root,
        plugins=[OutlivePlugin(ledger, **settings)],
        resumability_config=ResumabilityConfig(is_resumable=resumable),
    )


def events_of(app, message="go", *, thread="t", user="user", **more):
    service = OutliveSessionService(app.plugins[0].ledger)
    runner = Runner(app=app, session_service=service, auto_create_session=True)
    content = message and types.UserContent(message)
    return runner.run_async(user_id=user, session_id=thread, new_message=content, **more)


async def send(app, message="go", **to):
    return [event async for event in events_of(app, message, **to)]


def text(app, message="go", **to):
    events = asyncio.run(send(app, message, **to))
    return [event for event in events if event.content][-1].content.parts[0].text


def approval(events):
    (call,) = [c for e in events for c in e.get_function_calls() if c.name.startswith("adk_")]
    response = types.FunctionResponse(id=call.id, name=call.name, response={"confirmed": True})
    return [types.Part(function_response=response)]


def test_one_intent_is_one_effect_and_its_state_reaches_each_session(world, ledger):
    root = world.agent("shop", PAY, repr, tools=[plain(world)])
    app = app_of(root, ledger, effects=BY_ORDER)
    assert text(app, thread="one") == text(app, thread="two") == "[[{'paid': 'a'}]]"
    assert world.session(ledger, "shop", "two").state == {"paid": "a"}
    assert world.noted("paid") == ["a"] and not ledger.runs.list()
    text(app, user="bob")
    assert world.noted("paid") == ["a", "a"]


@pytest.mark.parametrize("nested", [False, True])
def test_a_new_message_tells_the_model_of_a_killed_call(world, sqlite_ledger, sqlite_url, nested):
    def build(ledger):
        root = world.agent("clerk", PAY, repr, tools=[plain(world)])
        if nested:
            root = world.agent("shop", ("clerk", {"request": "go"}), repr, tools=[AgentTool(root)])
        return app_of(root, ledger, effects=BY_ORDER)

    world.kill("paid", lambda: send(build(Ledger(sqlite_url))))
    assert "is unknown" in text(build(sqlite_ledger), "well?")
    told = world.requests[0].contents[2].parts[0].function_response.response
    assert 'The outcome of pay({"order": "a"}) is unknown' in told["error"]
    assert world.noted("paid") == ["a"]


def test_adks_own_resume_does_not_repeat_an_approved_effect(world, sqlite_ledger, sqlite_url):
    def build(ledger):
        tools = [FunctionTool(plain(world), require_confirmation=True)]
        root = world.agent("shop", PAY, repr, repr, tools=tools)
        return app_of(root, ledger, resumable=True, effects=BY_ORDER)

    asked = asyncio.run(send(build(sqlite_ledger)))
    assert not sqlite_ledger.effects.list()
    world.kill("paid", lambda: send(build(Ledger(sqlite_url)), approval(asked)))
    assert "is unknown" in text(build(sqlite_ledger), None, invocation_id=asked[0].invocation_id)
    assert world.noted("paid") == ["a"]


def test_an_agents_callback_can_still_forbid_a_resumed_call(world, sqlite_ledger):
    def forbid(tool, args, tool_context):
        return {"error": "forbidden"} if tool_context.tool_confirmation else None

    tools = [FunctionTool(plain(world), require_confirmation=True)]
    root = world.agent("shop", PAY, repr, repr, tools=tools, before_tool_callback=forbid)
    app = app_of(root, sqlite_ledger, effects=BY_ORDER)
    assert "forbidden" in text(app, approval(asyncio.run(send(app))))
    assert not world.noted("paid")


def test_a_cancelled_call_is_not_stored_as_aborted_when_its_effect_goes_on(world, sqlite_ledger):
    async def cancel():
        @sqlite_ledger.effect(intent="pay:{order}")
        async def pay(order: str):
            sending.cancel()
            await asyncio.wait([sending])

        app = app_of(world.agent("shop", PAY, tools=[pay]), sqlite_ledger)
        sending = asyncio.create_task(send(app))
        await asyncio.wait([sending])

    asyncio.run(cancel())
    assert (
        "may or may not" in world.said(world.session(sqlite_ledger, "shop").events)[-1][1]["error"]
    )


@pytest.mark.parametrize("in_workflow", [False, True])
def test_a_misspelt_name_is_an_error_before_anything_is_sent(world, sqlite_ledger, in_workflow):
    root = world.agent("shop", PAY, repr, tools=[plain(world)])
    root = Workflow(name="flow", edges=[("START", root)]) if in_workflow else root
    with pytest.raises(RuntimeError, match="names pya, but the tools are: pay"):
        text(app_of(root, sqlite_ledger, effects={"pya": BY_ORDER["pay"]}))
    assert not world.requests


def hosted(world, ledger, *, in_workflow=False, **policy):
    root = world.agent("shop", PAY, repr, tools=[world.pay(ledger, **policy)])

    def first():
        world.note("node", "first")
        return "go"

    root = Workflow(name="flow", edges=[("START", first, root)]) if in_workflow else root
    return app_of(root, ledger, runs=True)


@pytest.mark.parametrize("in_workflow", [False, True])
def test_a_worker_finishes_a_hosts_invocation(world, sqlite_ledger, sqlite_url, in_workflow):
    world.kill("paid", lambda: send(hosted(world, Ledger(sqlite_url), in_workflow=in_workflow)))
    agent = durable(hosted(world, sqlite_ledger, in_workflow=in_workflow), sqlite_ledger)
    asyncio.run(sqlite_ledger.worker(agent).run(until_idle=True))
    (run,) = sqlite_ledger.runs.list()
    assert (run.status, run.text) == ("completed", "[[{'paid': 'a'}]]")
    assert len(world.said(world.session(sqlite_ledger, "shop").events)) == 4
    assert (world.noted("paid"), len(world.noted("reply"))) == (["a"], 2)
    assert len(world.noted("node")) == in_workflow


@pytest.mark.parametrize("in_workflow", [False, True])
def test_a_worker_repeats_no_callback_of_a_hosts_invocation(
    world, sqlite_ledger, sqlite_url, in_workflow
):
    def build(ledger):
        @ledger.effect
        def audit(what: str):
            world.note("audited", what)

        class Audit(BasePlugin):
            async def on_user_message_callback(self, **_):
                audit("message")

            async def before_agent_callback(self, **_):
                audit("agent")

            async def before_tool_callback(self, **_):
                audit("tool")

        app = hosted(world, ledger, in_workflow=in_workflow)
        app.plugins.append(Audit("audit"))
        return app

    world.kill("paid", lambda: send(build(Ledger(sqlite_url))))
    asyncio.run(
        sqlite_ledger.worker(durable(build(sqlite_ledger), sqlite_ledger)).run(until_idle=True)
    )
    assert [run.status for run in sqlite_ledger.runs.list()] == ["completed"]
    assert world.noted("audited") == ["message", "agent", "tool"]


def test_without_a_worker_the_next_message_finishes_the_dead_run_first(
    world, sqlite_ledger, sqlite_url
):
    world.kill("paid", lambda: send(hosted(world, Ledger(sqlite_url), reconciles=False)))
    assert "was not sent" in text(hosted(world, sqlite_ledger, reconciles=False), "well?")
    said = [what for _, what in world.said(world.session(sqlite_ledger, "shop").events)]
    assert "is unknown" in said[2]["error"] and said[4] == "well?"
    assert [run.status for run in sqlite_ledger.runs.list()] == ["completed"] * 2


@pytest.mark.parametrize("declared", [True, False])
def test_it_finishes_a_dead_workflow_only_if_durable_has_named_it(
    world, sqlite_ledger, sqlite_url, declared
):
    world.kill("paid", lambda: send(hosted(world, Ledger(sqlite_url), in_workflow=True)))
    (dead,) = sqlite_ledger.runs.list()
    app = hosted(world, sqlite_ledger, in_workflow=True)
    kept = durable(app, sqlite_ledger, name="shop" if declared else "another")
    answer, dead = text(app, "again"), kept.ledger.runs.get(dead.id)
    if declared:
        assert dead.text == answer == "[[{'paid': 'a'}]]" and world.noted("paid") == ["a", "a"]
    else:
        assert dead.status == "failed" and "call durable(" in dead.error
        assert "is unknown" in answer and world.noted("paid") == ["a"]


def test_adks_resume_of_a_hosts_run_continues_that_run(world, sqlite_ledger, sqlite_url):
    world.kill("paid", lambda: send(hosted(world, Ledger(sqlite_url))))
    (run,) = sqlite_ledger.runs.list()
    assert text(hosted(world, sqlite_ledger), None, invocation_id=run.id) == "[[{'paid': 'a'}]]"
    assert len(world.session(sqlite_ledger, "shop").events) == 4 and world.noted("paid") == ["a"]


def test_a_client_that_leaves_hands_the_run_back(world, sqlite_ledger):
    async def leave():
        async with contextlib.aclosing(events_of(app)) as events:
            await anext(events)
        (run,) = await sqlite_ledger.runs.list.aio()
        assert run.reason in ("handed_back", "unserved")
        return await durable(app, sqlite_ledger).resume(run.id)

    app = hosted(world, sqlite_ledger)
    assert asyncio.run(leave()).text == "[[{'paid': 'a'}]]"
    assert world.noted("paid") == ["a"]


def test_a_hosts_client_answers_adks_confirmation_itself(world, sqlite_ledger, sqlite_url):
    def build(ledger):
        tools = [FunctionTool(world.pay(ledger), require_confirmation=True)]
        return app_of(world.agent("shop", PAY, repr, repr, tools=tools), ledger, runs=True)

    asked = asyncio.run(send(build(sqlite_ledger)))
    world.kill("paid", lambda: send(build(Ledger(sqlite_url)), approval(asked)))
    asyncio.run(
        sqlite_ledger.worker(durable(build(sqlite_ledger), sqlite_ledger)).run(until_idle=True)
    )
    assert [run.status for run in sqlite_ledger.runs.list()] == ["completed"] * 2
    assert "'paid': 'a'" in world.said(world.session(sqlite_ledger, "shop").events)[-1][1]
    assert world.noted("paid") == ["a"] and not sqlite_ledger.waits.list()


def test_an_effects_approval_ends_the_hosts_invocation_and_a_worker_goes_on(world, sqlite_ledger):
    app = hosted(world, sqlite_ledger, approval=True)
    with pytest.raises(RunHalted):
        text(app)
    (wait,) = sqlite_ledger.waits.list(status="open")
    sqlite_ledger.waits.approve(wait.id, by="ann")
    assert durable(app, sqlite_ledger).resume_sync(wait.run_id).text == "[[{'paid': 'a'}]]"
    assert len(world.session(sqlite_ledger, "shop").events) == 4


def test_two_users_of_a_host_may_give_their_sessions_one_name(world, sqlite_ledger):
    app = hosted(world, sqlite_ledger)
    assert text(app, user="ann") == text(app, user="bob")
    assert [run.status for run in sqlite_ledger.runs.list()] == ["completed"] * 2


def test_two_apps_of_a_host_may_give_one_users_sessions_one_name(world, ledger):
    shop = hosted(world, ledger, approval=True)
    desk = app_of(world.agent("desk", "Hello"), ledger, runs=True).model_copy(
        update={"name": "desk"}
    )
    with pytest.raises(RunHalted):
        text(shop)

    assert text(desk) == text(desk, "again") == "Hello"

    waiting, first, second = ledger.runs.list()
    assert (waiting.status, waiting.thread) == ("waiting", "t")
    assert first.thread == second.thread != "t"


def test_a_session_keeps_its_thread_when_its_namesake_is_erased(world, sqlite_ledger):
    app = hosted(world, sqlite_ledger, approval=True)
    for user in ("ann", "bob"):
        with pytest.raises(RunHalted):
            text(app, user=user)
    sqlite_ledger.erase(user="ann")

    with pytest.raises(RunHalted):
        text(app, "again", user="bob")

    assert [run.reason for run in sqlite_ledger.runs.list(user="bob")] == ["superseded", "approval"]
