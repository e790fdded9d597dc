"""The shapes in which ADK could show a model what has been revoked."""

import json

import pytest
from google.adk import Workflow
from google.adk.agents import Context, LlmAgent, SequentialAgent
from google.adk.apps import App
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.models import BaseLlm, Gemini, LlmResponse
from google.adk.runners import Runner
from google.adk.tools import ToolContext, load_artifacts, preload_memory
from google.adk.workflow import FunctionNode
from google.genai import types

from outlive import current_run
from outlive_adk import OutliveMemoryService, OutlivePlugin, OutliveSessionService, durable

pytestmark = pytest.mark.slow

SECRET = "The merger with Zanzibar closes in May."
READ = ("read", {})
TO = {"thread": "t", "user": "ann"}


async def read() -> str:
    await current_run().cite.aio("doc")
    return SECRET


def shown(request):
    contents = [content.model_dump(exclude_none=True) for content in request.contents]
    return json.dumps([request.config.system_instruction, contents], default=repr)


def assert_withheld(requests):
    seen = "".join(map(shown, requests))
    assert "Withheld" in seen and "Zanzibar" not in seen


def agent(name, *replies, requests, base=BaseLlm, model=None, **fields):
    """Its model gives these in turn, and then "Fine". Like Gemini, it gives calls no ids."""
    left = list(replies)

    def part(one):
        if isinstance(one, tuple):
            return types.Part.from_function_call(name=one[0], args=one[1])
        return types.Part(text=one) if isinstance(one, str) else one

    class Model(base):
        async def generate_content_async(self, llm_request, stream=False):
            requests.append(llm_request)
            reply = left.pop(0) if left else "Fine"
            parts = list(map(part, reply if isinstance(reply, list) else [reply]))
            yield LlmResponse(content=types.Content(role="model", parts=parts), interaction_id="i")

    return LlmAgent(name=name, model=Model(model=name, **model or {}), **fields)


@pytest.fixture
def requests():
    return []


@pytest.fixture
def revoke(sqlite_ledger, requests):
    async def revoke():
        await sqlite_ledger.revoke.aio("doc", user="ann")
        requests.clear()

    return revoke


@pytest.mark.parametrize("when", ["between runs", "in a callback"])
async def test_calls_without_ids_lose_their_reasoning_and_stay_valid(
    sqlite_ledger, requests, revoke, when
):
    async def check(callback_context, llm_request):
        if when == "in a callback" and llm_request.contents[-1].parts[0].text == "Again":
            await revoke()

    def look(what: str) -> str:
        return "looked"

    thought = types.Part(text="Zanzibar, hm", thought=True, thought_signature=b"Zanzibar")
    call = types.Part.from_function_call(name="look", args={"what": "Zanzibar"})
    call.thought_signature = b"Zanzibar"
    fields = {"tools": [read, look], "before_model_callback": check}
    made = durable(agent("a", READ, [thought, call], requests=requests, **fields), sqlite_ledger)
    await made.run("Go", **TO)
    if when == "between runs":
        await revoke()
    await made.run("Again", **TO)
    assert_withheld(requests)
    [asked], [answer] = (content.parts for content in requests[0].contents[3:5])
    assert (asked.function_call.name, answer.function_response.name) == ("look", "look")
    assert asked.thought_signature == b"skip_thought_signature_validator"
    stored = await OutliveSessionService(sqlite_ledger).get_session(
        app_name="a", user_id="ann", session_id="t"
    )
    assert "Withheld" not in stored.model_dump_json()


@pytest.mark.parametrize("when", ["between runs", "in a callback"])
async def test_another_agents_turns_and_the_state_that_they_set(
    sqlite_ledger, requests, revoke, when
):
    async def check(callback_context, llm_request):
        if when == "in a callback":
            await revoke()

    first = agent("first", READ, "Zanzibar!", requests=requests, tools=[read], output_key="found")
    second = agent("second", requests=requests, before_model_callback=check)
    long = "It is about Zanzibar, I think."
    third = agent("third", long, requests=requests, output_key="view")
    last = agent("last", requests=requests, instruction="Consider {view?} and go on.")
    agents = [first, second] if when == "in a callback" else [first, third, last]
    made = durable(SequentialAgent(name="all", sub_agents=agents), sqlite_ledger)
    await made.run("Go", **TO)
    if when == "between runs":
        await revoke()
        made = durable(last.clone(), sqlite_ledger, name="all")
        await made.run("Again", **TO)
    assert_withheld(requests)
    assert "For context" in shown(requests[-1])


async def test_the_providers_own_copy_of_the_history_is_given_up(sqlite_ledger, requests, revoke):
    gemini = {"base": Gemini, "model": {"use_interactions_api": True}}
    made = durable(
        agent("a", READ, SECRET, requests=requests, tools=[read], **gemini), sqlite_ledger
    )
    await made.run("First words", **TO)
    assert requests[-1].previous_interaction_id == "i"
    await revoke()
    await made.run("Again", **TO)
    assert_withheld(requests)
    assert requests[0].previous_interaction_id is None and "First words" in shown(requests[0])


@pytest.mark.parametrize("hosted", [False, True])
@pytest.mark.parametrize("trigger", ["turns", "tokens"])
async def test_a_summary_gives_way_and_the_next_is_written_without_it(
    sqlite_ledger, requests, revoke, trigger, hosted
):
    summaries = ["On Zanzibar"]

    class Writer(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            requests.append(llm_request)
            yield LlmResponse(content=types.Content(parts=[types.Part(text=summaries[-1])]))

    when = {
        "turns": {"compaction_interval": 1, "overlap_size": 1},
        "tokens": {"token_threshold": 1, "event_retention_size": 0},
    }
    summarizer = LlmEventSummarizer(llm=Writer(model="writer"))
    app = App(
        name="shop",
        root_agent=agent("a", READ, SECRET, requests=requests, tools=[read]),
        events_compaction_config=EventsCompactionConfig(summarizer=summarizer, **when[trigger]),
        plugins=[OutlivePlugin(sqlite_ledger, runs=True)] * hosted,
    )
    runner = Runner(
        app=app, session_service=OutliveSessionService(sqlite_ledger), auto_create_session=True
    )

    async def send(text):
        if not hosted:
            return await durable(app, sqlite_ledger).run(text, **TO)
        message = types.UserContent(text)
        return [
            e async for e in runner.run_async(user_id="ann", session_id="t", new_message=message)
        ]

    await send("Go")
    assert "writer" in [request.model for request in requests]
    await revoke()
    summaries.append("A clean summary")
    await send("Again, " + "and at length " * 20)
    await send("Last")
    assert_withheld(requests)
    assert "A clean summary" in shown([one for one in requests if one.model == "a"][-1])


@pytest.mark.parametrize("source", ["agent", "function"])
async def test_a_node_is_not_handed_what_was_revoked_while_it_waited(
    sqlite_ledger, requests, revoke, source
):
    async def fetch():
        return {"facts": (await read()).upper()}

    async def gate(node_input):
        await current_run().ask.aio("Go on?")
        return f"In short: {node_input}".title()

    reader = agent("reader", READ, SECRET, requests=requests, tools=[read])
    writer = agent("writer", "Nothing to say", requests=requests)
    nodes = reader if source == "agent" else fetch, gate, writer, agent("editor", requests=requests)
    made = durable(Workflow(name="flow", edges=[("START", *nodes)]), sqlite_ledger)
    run = await made.run("Go", **TO)
    await revoke()
    await sqlite_ledger.waits.answer.aio(run.waits[0], "yes", by="ann")
    (await made.resume(run.id)).raise_for_status()
    assert_withheld(requests)
    assert "Nothing to say" in shown(requests[-1])


@pytest.mark.parametrize("mode", ["single_turn", "task", "run_node"])
async def test_a_sub_agent_and_what_it_hands_back(sqlite_ledger, requests, revoke, mode):
    async def pause() -> str:
        await revoke()
        return "paused"

    answer = ("finish_task", {"result": "Zanzibar!"}) if mode == "task" else "Zanzibar!"
    replies = (
        READ,
        answer,
        READ,
        ("pause", {}),
        ("finish_task", {"result": "?"}) if mode == "task" else "?",
    )
    inner = agent("expert", *replies, requests=requests, tools=[read, pause])

    async def expert(request: str, tool_context: ToolContext) -> str:
        return await tool_context.run_node(inner, request)

    inner.mode = None if mode == "run_node" else mode
    how = {"tools": [expert]} if mode == "run_node" else {"sub_agents": [inner]}
    ask = ("expert", {"request": "Check"})
    made = durable(agent("boss", ask, "Noted", ask, requests=requests, **how), sqlite_ledger)
    (await made.run("Go", **TO)).raise_for_status()
    assert "Zanzibar" in shown(requests[-1])
    (await made.run("Again", **TO)).raise_for_status()
    assert_withheld(requests)
    assert [request.model for request in requests] == ["expert", "boss"]
    assert "paused" in shown(requests[0])
    assert "Zanzibar" not in repr(await sqlite_ledger.threads.messages.aio("t"))


async def test_a_message_of_a_node_that_has_cited(sqlite_ledger, requests, revoke):
    async def answer(ctx: Context):
        yield types.ModelContent(await read())

    await durable(
        Workflow(name="a", edges=[("START", FunctionNode(func=answer))]), sqlite_ledger
    ).run("Go", **TO)
    assert SECRET in repr(await sqlite_ledger.threads.messages.aio("t"))
    await revoke()
    assert "Zanzibar" not in repr(await sqlite_ledger.threads.messages.aio("t"))
    await durable(agent("a", requests=requests), sqlite_ledger).run("Again", **TO)
    assert_withheld(requests)


async def test_an_artifact_that_a_citing_tool_has_saved(sqlite_ledger, requests, revoke):
    async def fetch(tool_context: ToolContext) -> str:
        await tool_context.save_artifact("doc", types.Part(text=await read()))
        return "saved"

    load = ("load_artifacts", {"artifact_names": ["doc"]})
    replies = ("fetch", {}), load, "Read", load
    made = durable(
        agent("a", *replies, requests=requests, tools=[fetch, load_artifacts]), sqlite_ledger
    )
    await made.run("Go", **TO)
    assert SECRET in shown(requests[-1])
    await revoke()
    await made.run("Again", **TO)
    assert_withheld(requests)
    assert "Artifact doc is" in shown(requests[-1])


async def test_memory_that_is_taken_in_from_a_session_or_preloaded(sqlite_ledger, requests, revoke):
    memory, sessions = (
        OutliveMemoryService(sqlite_ledger, space="default"),
        OutliveSessionService(sqlite_ledger),
    )
    where = {"app_name": "a", "user_id": "ann"}
    replies = READ, SECRET, "As I recall, Zanzibar"
    made = durable(
        agent("a", *replies, requests=requests, tools=[read, preload_memory]), sqlite_ledger
    )
    await made.run("What of the merger?", **TO)
    session = await sessions.get_session(**where, session_id="t")
    await memory.add_session_to_memory(session)
    await made.run("The merger?", thread="t2", user="ann")
    assert SECRET in shown(requests[-1])
    await revoke()
    assert "Zanzibar" not in repr(await sqlite_ledger.memory.list.aio(user="ann"))
    await made.run("And the merger now?", **TO)
    await memory.add_session_to_memory(session)
    await memory.add_events_to_memory(**where, events=session.events[-1:], session_id="t")
    remembered = repr(await sqlite_ledger.memory.list.aio(user="ann"))
    assert "Zanzibar" not in remembered and "What of the merger?" in remembered
    await made.run("That merger again?", thread="t2", user="ann")
    assert_withheld(requests)
