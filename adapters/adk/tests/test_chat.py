"""What is particular to ADK in a run's events and in `ledger.threads`."""

import asyncio

import pytest
from google.adk import Workflow
from google.adk.agents import BaseAgent, LlmAgent, ParallelAgent, SequentialAgent
from google.adk.apps import App
from google.adk.events import Event, EventActions, RequestInput
from google.adk.models import BaseLlm, LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.runners import Runner
from google.adk.tools import FunctionTool
from google.genai import types
from reading import page

from outlive import current_run
from outlive_adk import OutliveArtifactService, OutlivePlugin, OutliveSessionService, durable

pytestmark = pytest.mark.slow

ANN = {"app_name": "shop", "user_id": "ann"}


def said(text, **fields):
    return LlmResponse(content=types.ModelContent(text), **fields)


async def told(ledger, run_id="r"):
    return [event async for event in ledger.runs.events(run_id, until="now")]


async def texts(ledger, thread="t", **about):
    messages = await ledger.threads.messages.aio(thread, **about)
    return [m.calls[0].name if m.calls else m.text for m in messages]


async def send(runner, message, user="ann", session="t"):
    events = runner.run_async(
        user_id=user, session_id=session, new_message=types.UserContent(message)
    )
    return [event async for event in events]


def streaming(name, stream_of, **fields):
    class Model(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            if not stream:
                yield said("Unstreamed")
                return
            async for response in stream_of():
                yield response

    return LlmAgent(name=name, model=Model(model=name), **fields)


async def test_parallel_agents_stream_at_once_and_leave_one_event_each(ledger):
    gate = asyncio.Event()

    def agent(name):
        async def stream():
            yield said(f"{name} ", partial=True)
            await gate.wait()
            yield said("agrees", partial=True)
            yield said(f"{name} agrees")

        return streaming(name, stream)

    both = durable(
        ParallelAgent(name="both", sub_agents=[agent("a"), agent("b")]), ledger, live=True
    )
    await both.enqueue("Go", thread="t", run_id="r")
    seen = []
    async with ledger.worker(both, poll=0.01), asyncio.timeout(20):
        async for event in ledger.runs.events("r"):
            seen.append(event)
            if sorted(page(seen)) == ["a ", "b "]:
                gate.set()
    assert sorted(page(seen)) == sorted((await texts(ledger))[1:]) == ["a agrees", "b agrees"]
    assert {event.agent for event in seen if event.text} == {"a", "b"}


@pytest.mark.parametrize("ending", ["in two", "none", "refused"])
async def test_any_stream_beneath_the_runner_leaves_one_whole_reply(sqlite_ledger, ending):
    async def stream():
        if ending == "refused":
            raise NotImplementedError
        yield said("Unstr", partial=True)
        yield said("eamed", partial=True)
        if ending == "in two":
            yield said("Unstr")
            yield said("eamed", finish_reason="STOP")

    run = await durable(streaming("a", stream), sqlite_ledger, live=True).run("Go", run_id="r")
    assert [event.content.parts for event in run.output] == [[types.Part(text="Unstreamed")]]
    assert page(await told(sqlite_ledger)) == ["Unstreamed"]


@pytest.mark.parametrize("how", ["run", "stream"])
@pytest.mark.parametrize("by", ["callbacks", "plugin"])
async def test_readers_get_what_callbacks_have_left_of_replies_and_results(
    sqlite_ledger, world, how, by
):
    def redact(content):
        for part in content.parts:
            part.text = part.text and part.text.replace("4", "*")
            if part.function_response:
                part.function_response.response = {"result": "*"}
        return content

    class Redacts(BasePlugin):
        async def on_event_callback(self, *, invocation_context, event):
            return Event(author=event.author, content=redact(event.content.model_copy(deep=True)))

    def after_model(callback_context, llm_response):
        redact(llm_response.content)

    def card() -> str:
        return "4111"

    own = {"after_model_callback": after_model, "after_tool_callback": lambda **_: {"result": "*"}}
    agent = world.agent(
        "a", ("card", {}), "44 it is", tools=[card], **own if by == "callbacks" else {}
    )
    app = App(name="shop", root_agent=agent, plugins=[Redacts("redacts")] * (by == "plugin"))
    made = durable(app, sqlite_ledger, live=True)
    if how == "run":
        await made.run("Go", run_id="r")
    else:
        assert [event async for event in made.stream("Go", run_id="r")]
    events = await told(sqlite_ledger)
    assert page(events) == ["** it is"]
    assert [(e.kind, e.result) for e in events if e.call] == [
        ("tool_call", None),
        ("tool_result", "*"),
    ]


async def test_what_no_model_has_said_is_told_once_though_the_run_is_replayed(sqlite_ledger, world):
    class Greeter(BaseAgent):
        async def _run_async_impl(self, ctx):
            for _ in range(2):
                yield Event(author=self.name, content=types.ModelContent("Hello"))

    canned = world.agent("canned", before_model_callback=lambda **_: said("Canned"))
    payer = world.agent(
        "payer",
        ("pay", {"order": "1"}),
        "Paid",
        tools=[world.pay(sqlite_ledger, approval=True)],
        after_model_callback=lambda **_: None,
    )
    made = durable(
        SequentialAgent(name="all", sub_agents=[Greeter(name="hi"), canned, payer]), sqlite_ledger
    )
    run = await made.run("Go", run_id="r")
    await sqlite_ledger.waits.approve.aio(run.waits[0], by="ann")
    await made.resume("r")
    events = await told(sqlite_ledger)
    assert page(events) == ["Hello", "Hello", "Canned", "Paid"]
    assert [event.kind for event in events if event.call] == ["tool_call", "tool_result"]


async def test_a_sub_agent_inside_a_call_is_neither_heard_nor_listed(sqlite_ledger, world):
    expert = world.agent("expert", "Inner", mode="single_turn")
    boss = world.agent("boss", ("expert", {"request": "Check"}), "Outer", sub_agents=[expert])
    await durable(boss, sqlite_ledger).run("Go", thread="t", run_id="r")
    assert page(await told(sqlite_ledger)) == ["Outer"]
    assert await texts(sqlite_ledger) == ["Go", "expert", "Inner", "Outer"]


async def test_a_stock_runners_confirmations_and_rewound_events_are_no_messages(
    sqlite_ledger, world
):
    def pay() -> str:
        return "paid"

    agent = world.agent(
        "a", ("pay", {}), "Done", tools=[FunctionTool(pay, require_confirmation=True)]
    )
    sessions = OutliveSessionService(sqlite_ledger)
    runner = Runner(
        app_name="shop", agent=agent, session_service=sessions, auto_create_session=True
    )
    calls = [call for event in await send(runner, "One") for call in event.get_function_calls()]
    await sqlite_ledger.threads.fork.aio("t", to="fork")
    assert len((await sessions.get_session(**ANN, session_id="fork")).events) == 1
    yes = types.FunctionResponse(id=calls[-1].id, name=calls[-1].name, response={"confirmed": True})
    await send(runner, types.Part(function_response=yes))
    before = await sqlite_ledger.threads.messages.aio("t")
    second = (await send(runner, "Two"))[0].invocation_id
    await runner.rewind_async(user_id="ann", session_id="t", rewind_before_invocation_id=second)
    assert await texts(sqlite_ledger) == ["One", "pay", "paid", "Done"]
    assert await sqlite_ledger.threads.messages.aio("t") == before


async def test_a_fork_of_a_waiting_workflow_asks_for_itself(sqlite_ledger):
    def ask():
        yield RequestInput(message="Sure?")

    made = durable(Workflow(name="flow", edges=[("START", ask)]), sqlite_ledger)
    await made.run("One", thread="t", user="ann")
    await sqlite_ledger.threads.fork.aio("t", to="fork")
    key = {"app_name": "flow", "user_id": "ann", "session_id": "fork"}
    fork = await OutliveSessionService(sqlite_ledger).get_session(**key)
    assert not any(event.get_function_calls() for event in fork.events)
    assert len((await made.run("Two", thread="fork", user="ann")).waits) == 1


async def test_forks_and_rewinds_have_state_and_artifacts_as_they_stood(ledger):
    sessions, files = OutliveSessionService(ledger), OutliveArtifactService(ledger)
    initial = {"plan": "free", "tone": "dry", "user:turn": 0}
    session = await sessions.create_session(**ANN, session_id="t", state=initial)
    for turn, delta in enumerate([{"seen": 1}, {"plan": "pro", "late": 1}], 1):
        saved = {
            name: await files.save_artifact(
                **ANN, session_id="t", filename=name, artifact=types.Part(text=f"v{turn}")
            )
            for name in ("notes", f"only {turn}")
        }
        actions = EventActions(state_delta=delta | {"user:turn": turn}, artifact_delta=saved)
        message = types.UserContent(f"Turn {turn}")
        event = Event(author="user", invocation_id=f"i{turn}", content=message, actions=actions)
        await sessions.append_event(session, event)

    async def state(name):
        return (await sessions.get_session(**ANN, session_id=name)).state

    await ledger.threads.fork.aio(
        "t", at=(await ledger.threads.messages.aio("t"))[1].id, to="early"
    )
    await ledger.threads.fork.aio("t", to="whole")
    then = {"plan": "free", "tone": "dry", "seen": 1, "user:turn": 2}
    assert await state("early") == then
    assert await files.list_artifact_keys(**ANN, session_id="early") == ["notes", "only 1"]
    assert (await files.load_artifact(**ANN, session_id="early", filename="notes")).text == "v1"
    assert await state("whole") == await state("t") == then | {"plan": "pro", "late": 1}
    runner = Runner(app_name="shop", agent=BaseAgent(name="a"), session_service=sessions)
    for name in ("t", "whole"):
        await runner.rewind_async(user_id="ann", session_id=name, rewind_before_invocation_id="i2")
        assert await state(name) == then | {"late": None}
    await sessions.delete_session(**ANN, session_id="t")
    await sessions.create_session(**ANN, session_id="t")
    await sessions.append_event(await sessions.get_session(**ANN, session_id="t"), event)
    await runner.rewind_async(user_id="ann", session_id="t", rewind_before_invocation_id="i2")
    assert (await state("t"))["plan"] is None


def hosted(ledger, agent, name="shop"):
    app = App(name=name, root_agent=agent, plugins=[OutlivePlugin(ledger, runs=True)])
    return Runner(app=app, session_service=OutliveSessionService(ledger), auto_create_session=True)


async def test_deleting_a_session_removes_its_runs_and_not_its_namesakes(ledger, world):
    sessions, left = OutliveSessionService(ledger), set()
    owners = [("shop", "ann"), ("shop", "bob"), ("blog", "ann"), ("blog", "bob")]
    for app, user in owners:
        await send(hosted(ledger, world.agent("a", "Hi"), app), "Go", user)
        left.add((app, user))
    await durable(App(name="wiki", root_agent=world.agent("a", "Hi")), ledger, name="w").run(
        "Go", thread="t", user="ann"
    )
    left.add(("w", "ann"))
    for app, user in [owners[2], ("wiki", "bob"), ("wiki", "ann"), owners[0], owners[1]]:
        await sessions.delete_session(app_name=app, user_id=user, session_id="t")
        left.discard(("w" if app == "wiki" else app, user))
        assert {(run.agent, run.user) for run in await ledger.runs.list.aio()} == left
    assert (await ledger.threads.delete.aio("t", user="bob")).runs == 1


async def test_a_hosted_session_whose_id_is_taken_is_read_revoked_and_forked(sqlite_ledger, world):
    async def read() -> str:
        await current_run().cite.aio("doc")
        return "Zanzibar"

    runner = hosted(sqlite_ledger, world.agent("a", ("read", {}), "It is Zanzibar", tools=[read]))
    await send(runner, "Go", "ann")
    run_id = (await send(runner, "Go", "bob"))[0].invocation_id
    assert page(await told(sqlite_ledger, run_id)) == ["It is Zanzibar"]
    await sqlite_ledger.threads.fork.aio("t", user="bob", to="fork")
    await sqlite_ledger.revoke.aio("doc", user="bob")
    assert "Zanzibar" in await texts(sqlite_ledger, user="ann")
    for thread in ("t", "fork"):
        assert "Zanzibar" not in repr(await texts(sqlite_ledger, thread, user="bob"))
        world.reset()
        await send(runner, "Again", "bob", thread)
        assert "Zanzibar" not in repr(world.requests[0].contents)


async def test_calls_that_are_streamed_apart_are_still_one_reply(ledger):
    shapes = []

    class Apart(BaseLlm):
        async def generate_content_async(self, request, stream=False):
            shapes.append([len(content.parts) for content in request.contents])
            calls = [types.Part.from_function_call(name="look", args={"what": w}) for w in "ab"]
            parts = [types.Part(text="Done")] if len(request.contents) > 1 else calls
            for some in [[part] for part in parts] if stream else [parts]:
                yield LlmResponse(content=types.Content(role="model", parts=some))

    def look(what: str) -> str:
        return what

    agent = LlmAgent(name="clerk", model=Apart(model="apart"), tools=[look])
    await durable(agent, ledger, live=True).run("Go")
    assert shapes == [[1], [1, 2, 2]]
