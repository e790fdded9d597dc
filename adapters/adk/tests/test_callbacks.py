"""A callback that has finished is answered from the record."""

import asyncio
import contextlib

import pytest
from google.adk.apps import App
from google.adk.plugins import BasePlugin, ReflectAndRetryToolPlugin
from google.genai import types

from outlive import Ledger, ReplayDiverged, current_run
from outlive.kernel import trail
from outlive_adk import durable

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PAY = ("pay", {"order": "a"})
KINDS = [f"{when}_{what}" for what in ("agent", "model", "tool") for when in ("before", "after")]


def approve_all(ledger, build):
    run = build().run_sync("go", thread="t", run_id="r")
    while run.waits:
        ledger.waits.approve(run.waits[0], by="ann")
        run = build().resume_sync("r")
    return run.raise_for_status()


@pytest.mark.parametrize("owner", ["agent", "plugin"])
def test_each_callback_runs_once_however_often_the_run_pauses(world, sqlite_ledger, owner):
    pay = world.pay(sqlite_ledger, approval=True)

    def noting(kind):
        async def callback(*_, **given):
            world.note("ran", kind)
            state = (given.get("callback_context") or given["tool_context"]).state
            state["count"] = state.get("count", 0) + 1

        return callback

    callbacks = {f"{kind}_callback": noting(kind) for kind in KINDS}

    def build():
        own, plugins = callbacks, []
        if owner == "plugin":
            own, plugins = {}, [type("Counter", (BasePlugin,), callbacks)("counter")]
        root = world.agent("shop", PAY, PAY, "done", tools=[pay], **own)
        return durable(App(name="shop", root_agent=root, plugins=plugins), sqlite_ledger)

    approve_all(sqlite_ledger, build)
    assert [world.noted("ran").count(kind) for kind in KINDS] == [1, 1, 3, 3, 2, 2]
    assert world.session(sqlite_ledger, "shop").state == {"count": 12}


def test_arguments_that_a_callback_changed_are_the_ones_sent_after_a_pause(world, sqlite_ledger):
    def rename(tool, args, tool_context):
        world.note("renamed", None)
        args["order"] = f"order {len(world.noted('renamed'))}"

    tools = [world.pay(sqlite_ledger, approval=True)]
    root = world.agent("shop", PAY, "done", tools=tools, before_tool_callback=rename)
    approve_all(sqlite_ledger, lambda: durable(root, sqlite_ledger))
    assert world.noted("paid") == ["order 1"]


def test_a_callback_that_changes_a_request_in_flight_does_so_again(
    world, sqlite_ledger, sqlite_url
):
    def instruct(callback_context, llm_request):
        world.note("replaying", current_run().replaying)
        llm_request.append_instructions(["Be brief."])

    def build(ledger):
        fields = {"tools": [world.pay(ledger)], "before_model_callback": instruct}
        return durable(world.agent("shop", PAY, "done", **fields), ledger)

    world.kill("model shop 1", lambda: build(Ledger(sqlite_url)).run("go", run_id="r"))
    build(sqlite_ledger).resume_sync("r")
    assert "Be brief." in world.requests[0].config.system_instruction
    assert world.noted("replaying") == [False, False, True]


def test_a_live_object_that_a_callback_put_in_temporary_state_is_made_again(world, sqlite_ledger):
    pay = world.pay(sqlite_ledger, approval=True)

    def connect(callback_context):
        callback_context.state["temp:client"] = lambda: "connected"

    async def settle(tool_context):
        await pay("a")
        return tool_context.state["temp:client"]()

    root = world.agent("shop", ("settle", {}), repr, tools=[settle], before_agent_callback=connect)
    assert "connected" in approve_all(sqlite_ledger, lambda: durable(root, sqlite_ledger)).text


def test_a_half_done_agent_is_not_skipped_as_already_handled(world, sqlite_ledger):
    def skip(callback_context):
        return types.ModelContent("Already handled.") if world.noted("paid") else None

    tools = [world.pay(sqlite_ledger, approval=True)]
    root = world.agent("shop", PAY, PAY, "done", tools=tools, before_agent_callback=skip)
    assert approve_all(sqlite_ledger, lambda: durable(root, sqlite_ledger)).text == "done"


def test_the_callbacks_of_parallel_calls_each_send_their_own_effect_once(world, sqlite_ledger):
    audit, first_is_slow = world.pay(sqlite_ledger, name="audit"), True

    async def look_up(who: str) -> str:
        while first_is_slow and who == "ann" and not world.noted("paid"):
            await asyncio.sleep(0)
        return who

    async def after(tool, args, **_):
        await audit(args.get("who", "the payment"))

    calls = [("look_up", {"who": "ann"}), ("look_up", {"who": "bob"})]
    tools = [look_up, world.pay(sqlite_ledger, approval=True)]
    root = world.agent("shop", calls, PAY, "done", tools=tools, after_tool_callback=after)
    approve_all(sqlite_ledger, lambda: durable(root, sqlite_ledger))
    assert world.noted("paid") == ["bob", "ann", "a", "the payment"]


def test_a_tool_is_not_tried_again_once_its_error_callback_has_paid(world, sqlite_ledger):
    pay, notify = world.pay(sqlite_ledger), world.pay(sqlite_ledger, name="notify", approval=True)

    async def card():
        if not world.noted("paid"):
            raise ConnectionError
        return await pay("by card")

    async def by_bank(**_):
        return {"receipt": await pay("by bank"), "told": await notify("notice")}

    root = world.agent("shop", ("card", {}), "done", tools=[card], on_tool_error_callback=by_bank)
    approve_all(sqlite_ledger, lambda: durable(root, sqlite_ledger))
    assert world.noted("paid") == ["by bank", "notice"]


@pytest.mark.parametrize("process", ["the same", "another"])
def test_a_plugin_counts_each_failure_once(world, sqlite_ledger, process):
    def flaky():
        raise ValueError("no")

    plugin, tools = ReflectAndRetryToolPlugin(), [flaky, world.pay(sqlite_ledger, approval=True)]

    def build():
        steps = ("flaky", {}), PAY, ("flaky", {}), lambda heard: str(heard[2][0]["retry_count"])
        plugins = [plugin if process == "the same" else ReflectAndRetryToolPlugin()]
        root = world.agent("shop", *steps, tools=tools)
        return durable(App(name="shop", root_agent=root, plugins=plugins), sqlite_ledger)

    assert approve_all(sqlite_ledger, build).text == "2"


def test_an_alert_about_an_error_does_not_keep_it_from_being_tried_again(world, sqlite_ledger):
    alert = world.pay(sqlite_ledger, name="alert")

    class Alerts(BasePlugin):
        async def on_agent_error_callback(self, **_):
            await alert("alert")

    def answer(heard):
        if not world.noted("paid"):
            raise ConnectionError
        return "done"

    app = App(name="shop", root_agent=world.agent("shop", answer), plugins=[Alerts("alerts")])
    with pytest.raises(ConnectionError):
        durable(app, sqlite_ledger).run_sync("go", run_id="r")
    assert (durable(app, sqlite_ledger).resume_sync("r").text, world.noted("paid")) == (
        "done",
        ["alert"],
    )


@pytest.mark.parametrize("about", ["author", "id"])
def test_an_effect_about_an_event_is_not_sent_again(world, sqlite_ledger, monkeypatch, about):
    monkeypatch.setattr(trail, "PATIENCE", 0.2)
    audit = world.pay(sqlite_ledger, name="audit")

    class Audit(BasePlugin):
        async def on_event_callback(self, *, event, **_):
            if event.get_function_calls():
                await audit(getattr(event, about))

    root = world.agent("shop", PAY, "done", tools=[world.pay(sqlite_ledger, approval=True)])
    app = App(name="shop", root_agent=root, plugins=[Audit("audit")])
    with pytest.raises(ReplayDiverged) if about == "id" else contextlib.nullcontext():
        approve_all(sqlite_ledger, lambda: durable(app, sqlite_ledger))
    assert len([what for what in world.noted("paid") if what != "a"]) == 1


def test_an_event_callback_knows_which_events_it_has_seen_before(world, sqlite_ledger):
    class Log(BasePlugin):
        async def on_event_callback(self, **_):
            world.note("replaying", current_run().replaying)

    root = world.agent("shop", PAY, "done", tools=[world.pay(sqlite_ledger, approval=True)])
    approve_all(
        sqlite_ledger,
        lambda: durable(App(name="a", root_agent=root, plugins=[Log("log")]), sqlite_ledger),
    )
    assert world.noted("replaying") == [False, True, False, False]
