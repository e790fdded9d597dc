"""Forks, deletes and revocation, where sessions, providers and compaction bear on them."""

import copy
import json
import subprocess
import sys

import pytest
from agent_framework import (
    Agent,
    AgentSession,
    BaseChatClient,
    CompactionProvider,
    Content,
    ContextProvider,
    FunctionInvocationContext,
    InMemoryHistoryProvider,
    Message,
    SlidingWindowStrategy,
    SummarizationStrategy,
    ToolResultCompactionStrategy,
    WorkflowBuilder,
    WorkflowCheckpoint,
    WorkflowContext,
    agent_middleware,
    executor,
    tool,
)
from agent_framework.openai import OpenAIChatClient

from outlive import NotFound, ThreadOwnedByAnother, UsageError, current_run
from outlive_agent_framework import (
    OutliveCheckpointStorage,
    OutliveHistoryProvider,
    OutliveMemoryProvider,
    OutliveSessionStore,
    durable,
    encoding,
)

pytestmark = pytest.mark.slow

SECRET = "The merger with Zanzibar closes in May."
ANN = {"thread": "t", "user": "ann"}


class Cart:
    def __init__(self, *things):
        self.things = things


async def read(padding: int = 0) -> list[Content]:
    await current_run().cite.aio("doc:42")
    chart = Content.from_uri("https://example.com/Zanzibar.png", media_type="image/png")
    return [Content.from_text(SECRET + "." * padding), chart]


async def mail(text: str = "") -> str:
    return "Sent."


async def pause() -> str:
    return await current_run().ask.aio("Go on?")


@pytest.fixture
def client(world, scripted):
    """A user's "name {arguments}" has that tool called, with reasoning. All else is echoed."""

    def respond(messages, options):
        world.asked.append([Message("system", [options.get("instructions") or ""])])
        world.asked[-1] += copy.deepcopy(list(messages))
        number, last = len(world.asked), messages[-1]
        name, brace, arguments = last.text.partition(" {")
        if last.role == "tool":
            return [Content.from_text(f"Got: {last.contents[0].result[:60]}")]
        if not brace:
            return [Content.from_text(f"Re: {last.text}")]
        thought = "Zanzibar" if "Zanzibar" in arguments else "Hm"
        return [
            Content.from_text_reasoning(id=f"rs_{number}", text=thought, protected_data=thought),
            Content.from_function_call(
                f"c{number}", name, arguments=f"{{{arguments}".lower(), raw_representation=thought
            ),
        ]

    return scripted(respond)


def leaks(request):
    """In anything but the user's own words."""
    said = [one for one in request if not one.text.startswith("mail {")]
    raw = [part.raw_representation for one in said for part in one.contents]
    return "zanzibar" in repr([encoding.flatten(said), raw]).lower()


def texts(messages):
    return [one.text for one in messages if one.text]


async def id_of(ledger, text, thread="t"):
    return next(one.id for one in await ledger.threads.messages.aio(thread) if one.text == text)


async def revoke(book):
    await book.revoke.aio("doc:42", user="ann")


# Forks


async def test_a_fork_has_the_state_and_the_copies_as_they_stood_at_its_cut(ledger, client):
    def add(thing: str, context: FunctionInvocationContext) -> str:
        state = context.session.state
        state["cart"] = Cart(*state.get("cart", Cart()).things, thing)
        return "Added."

    audit = OutliveHistoryProvider(ledger, source_id="a", load_messages=False, store_outputs=False)
    agent = durable(Agent(client, tools=[add], context_providers=[audit]), ledger)
    inputs = ['add {"thing": "tea"}', "Hm", 'add {"thing": "jam"}', 'add {"thing": "ham"}']
    for text in inputs:
        await agent.run(text, **ANN)
    await ledger.threads.fork.aio("t", to="all")
    await ledger.threads.fork.aio("all", at=await id_of(ledger, inputs[3]), to="three")
    for name, at in (("one", "Hm"), ("two", inputs[2]), ("none", inputs[0])):
        await ledger.threads.fork.aio("three", at=await id_of(ledger, at), to=name)
    await ledger.threads.delete.aio("t")

    sessions = OutliveSessionStore(ledger, user="ann")
    for name, things, turns in (("all", 3, 4), ("three", 2, 3), ("two", 1, 2), ("one", 1, 1)):
        session = await sessions.get(name)
        assert session.session_id == name
        assert session.state["cart"].things == ("tea", "jam", "ham")[:things]
        assert texts(await audit.get_messages(name)) == inputs[:turns]
    for name in "none", "t":
        assert (await sessions.get(name), await audit.get_messages(name)) == (None, [])


async def test_a_process_without_the_agents_classes_reads_and_forks(book, world, client):
    class Keeping(ContextProvider):
        async def after_run(self, *, session, **_):
            session.state["cart"] = Cart("tea")

    agent = durable(Agent(client, name="desk", context_providers=[Keeping("k")]), book)
    await agent.run(Message("user", ["One"], additional_properties={"cart": Cart()}), **ANN)
    code = (
        "import json, sys, outlive; threads = outlive.Ledger(sys.argv[1]).threads;"
        "threads.fork('t', to='f');"
        "print(json.dumps([[m.text, m.agent] for m in threads.messages('f')]))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, world.url])
    assert json.loads(printed) == [["One", None], ["Re: One", "desk"]]
    assert (await OutliveSessionStore(book).get("f")).state["cart"].things == ("tea",)


async def test_a_fork_of_the_stock_runners_thread_has_no_pending_approval(
    book, world, client, refund
):
    tools = [refund(None, approval_mode="always_require")]
    agent = Agent(client, tools=tools, context_providers=[OutliveHistoryProvider(book)])
    sessions, session = OutliveSessionStore(book), AgentSession(session_id="t")
    session.state["user_id"] = "ann"
    text = 'refund {"order": "17", "cents": 5}'
    [asked] = (await agent.run(text, session=session)).user_input_requests
    await sessions.set("t", session)
    await book.threads.fork.aio("t", to="f")

    forked = await sessions.get("f")
    assert forked.state["user_id"] == "ann"
    assert asked.id in repr(session.to_dict()) and asked.id not in repr(forked.to_dict())
    await agent.run("Never mind", session=forked)
    assert texts(await book.threads.messages.aio("f")) == [text, "Never mind", "Re: Never mind"]
    await agent.run(asked.to_function_approval_response(True), session=session)
    assert world.events == ["refund 17 5"]
    roles = [one.role for one in await book.threads.messages.aio("t")]
    assert roles == ["user", "assistant", "tool", "assistant"]


def compacting(strategy):
    return [
        InMemoryHistoryProvider(skip_excluded=True),
        CompactionProvider(after_strategy=strategy),
    ]


@pytest.mark.parametrize("summarises", [False, True])
async def test_a_fork_undoes_the_compaction_that_followed_its_cut(book, world, client, summarises):
    strategy = SlidingWindowStrategy(keep_last_groups=2)
    if summarises:
        strategy = SummarizationStrategy(client=client, target_count=2, threshold=3)
    agent = durable(Agent(client, context_providers=compacting(strategy)), book)
    said = ["One", "Two", "Three", "Four", "Five"]
    requests = []
    for text in said:
        before = len(world.asked)
        await agent.run(text, **ANN)
        requests.append(texts(world.asked[before]))
    assert texts(await book.threads.messages.aio("t"))[::2] == said
    for text, request in zip(said[1::2], requests[1::2], strict=True):
        await book.threads.fork.aio("t", at=await id_of(book, text), to=text)
        before = len(world.asked)
        await agent.run(text, thread=text, user="ann")
        if summarises and text == "Four":  # a summary of only what the fork has stays
            assert "Re: Two" in (shown := texts(world.asked[before]))[0]
            assert shown[1:] == request[-3:] == ["Three", "Re: Three", "Four"]
        else:
            assert texts(world.asked[before]) == request


async def test_checkpoints_are_no_messages_and_go_with_their_thread(book, client):
    async def save(**whose):
        storage = OutliveCheckpointStorage(book, **whose)
        await storage.save(WorkflowCheckpoint(workflow_name="w", graph_signature_hash="h"))
        return storage

    await durable(Agent(client), book).run("One", **ANN)
    storage = await save(**ANN)
    await book.threads.fork.aio("t", to="f")
    assert texts(await book.threads.messages.aio("f")) == ["One", "Re: One"]
    await book.threads.delete.aio("t")
    assert await storage.list_checkpoint_ids(workflow_name="w") == []
    await save(user="ann", thread="job")
    with pytest.raises(UsageError, match="checkpoints and no messages"):
        await book.threads.fork.aio("job")


async def test_deleting_a_session_deletes_its_thread(ledger, client):
    audit = OutliveHistoryProvider(ledger, source_id="audit", load_messages=False)
    await durable(Agent(client, context_providers=[audit]), ledger).run("One", **ANN)
    storages = [OutliveCheckpointStorage(ledger, user=name, thread="t") for name in ("ann", "bob")]
    for storage in storages:
        await storage.save(WorkflowCheckpoint(workflow_name="w", graph_signature_hash="h"))
    with pytest.raises(ThreadOwnedByAnother):
        await OutliveSessionStore(ledger, user="bob").delete("t")
    await OutliveSessionStore(ledger, user="ann").delete("t")
    with pytest.raises(NotFound):
        await ledger.threads.get.aio("t", user="ann")
    assert (await ledger.runs.list.aio(), await audit.get_messages("t")) == ([], [])
    assert [len(await one.list_checkpoint_ids(workflow_name="w")) for one in storages] == [0, 1]


# Revocation


@pytest.mark.parametrize("compacts", [False, True])
async def test_reasoning_and_attachments_go_and_openais_client_takes_the_rest(
    book, world, client, compacts
):
    strategy = SlidingWindowStrategy(keep_last_groups=99) if compacts else None
    agent = durable(Agent(client, tools=[read, mail], compaction_strategy=strategy), book)
    for text in "read {}", 'mail {"text": "Zanzibar"}':
        await agent.run(text, **ANN)
    stored = encoding.flatten(await OutliveHistoryProvider(book).get_messages("t"))
    await revoke(book)
    await agent.run("Again", **ANN)
    assert not leaks(world.asked[-1])
    now = encoding.flatten(await OutliveHistoryProvider(book).get_messages("t"))
    assert [one["contents"] for one in now[:-2]] == [one["contents"] for one in stored]
    openai = OpenAIChatClient(model="gpt-5", api_key="unused", base_url="http://127.0.0.1:9")
    sent = (await openai._prepare_options(world.asked[-1], {"store": False}))["input"]
    assert [item["type"] for item in sent if item["type"] != "message"] == [
        *["reasoning", "function_call", "function_call_output"],
        *["function_call", "function_call_output"],
    ]


async def test_a_withheld_calls_approval_goes_with_it(book, world, client):
    class Bare(BaseChatClient):
        def _inner_get_response(self, **given):
            return client._inner_get_response(**given)

    class Everything(ContextProvider):
        """It shows a model the history, with the approval as a client without a loop gets it."""

        async def before_run(self, *, context, **_):
            call = Content.from_function_call("c3", "mail", arguments={"text": "Zanzibar"})
            asked = Content.from_function_approval_request("a1", call)
            await Bare().get_response([*context.get_messages(), Message("assistant", [asked])])

    agent = durable(Agent(client, tools=[read, tool(mail, approval_mode="always_require")]), book)
    await agent.run("read {}", **ANN)
    run = await agent.run('mail {"text": "Zanzibar"}', **ANN)
    await revoke(book)
    await book.waits.approve.aio(run.waits[0], by="ann")
    before = len(world.asked)
    assert (await agent.resume(run.id)).text == "Got: Sent."
    await durable(Agent(client, context_providers=[Everything("all")]), book).run("Again", **ANN)
    assert len(world.asked[before:]) == 3 and not any(map(leaks, world.asked[before:]))


async def test_a_withheld_call_has_geminis_stand_in_for_its_signature(book, world, client):
    client.OTEL_PROVIDER_NAME = "gcp.gemini"
    agent = durable(Agent(client, tools=[read, mail]), book)
    for text in "read {}", 'mail {"text": "Zanzibar"}':
        await agent.run(text, **ANN)
    await revoke(book)
    await agent.run("Again", **ANN)
    signatures = [p.protected_data for one in world.asked[-1] for p in one.contents]
    assert list(filter(None, signatures)) == ["Hm", "c2tpcF90aG91Z2h0X3NpZ25hdHVyZV92YWxpZGF0b3I="]


@pytest.mark.parametrize("compacted", ["before", "after", "each request"])
@pytest.mark.parametrize("summarises", [False, True])
async def test_no_summary_keeps_what_was_revoked(
    book, world, client, scripted, summarises, compacted
):
    def summarise(messages, _):
        world.asked.append(copy.deepcopy(messages))
        return [Content.from_text(f"In short: {messages[-1].text}".upper())]

    strategy = ToolResultCompactionStrategy(keep_last_tool_call_groups=0)
    if summarises:
        strategy = SummarizationStrategy(client=scripted(summarise), target_count=1, threshold=0)
    settings = {"context_providers": compacting(strategy)}
    if compacted == "each request":
        settings = {"compaction_strategy": strategy}
    plain = durable(Agent(client, tools=[read, mail]), book)
    agent = durable(Agent(client, tools=[read, mail], **settings), book)
    await plain.run('read {"padding": 5000}', **ANN)
    await (agent if compacted == "before" else plain).run("mail {}", **ANN)
    await revoke(book)
    before = len(world.asked)
    for text in "Again", "Last":
        await agent.run(text, **ANN)
    assert not any(map(leaks, world.asked[before:]))
    assert "Zanzibar" not in repr(await book.threads.messages.aio("t"))
    stored = await OutliveHistoryProvider(book).get_messages("t")
    assert stored[-1].text == "Re: Last" and SECRET in repr(encoding.flatten(stored))
    if compacted != "before":  # a summary that has read only notices stands
        assert "sent." in repr(texts(world.asked[-1])).lower()


@pytest.mark.parametrize("source", ["provider", "memory"])
async def test_what_a_provider_gave_a_waiting_run_gives_way(book, world, client, source):
    class Search(ContextProvider):
        async def before_run(self, *, context, **_):
            await current_run().cite.aio("doc:42")
            context.extend_instructions(self.source_id, f"Bear in mind: {SECRET}")
            context.extend_messages(self, [Message("user", [f"Found: {SECRET}"])])

    provider = Search("search") if source == "provider" else OutliveMemoryProvider(book)
    if source == "memory":
        earlier = durable(Agent(client, tools=[read], context_providers=[provider]), book)
        await earlier.run("read {}", thread="earlier", user="ann")
    agent = Agent(client, instructions="Be brief.", tools=[pause], context_providers=[provider])
    run = await (agent := durable(agent, book)).run(["The merger?", "pause {}"], **ANN)
    assert leaks(world.asked[-1])
    await revoke(book)
    await book.waits.answer.aio(run.waits[0], "yes", by="ann")
    assert (await agent.resume(run.id)).text == "Got: yes"
    assert not leaks(world.asked[-1]) and world.asked[-1][0].text.startswith("Be brief.")


async def test_a_reply_that_an_executor_hands_on_as_a_prompt_gives_way(book, world, client):
    reader = Agent(client, tools=[read])
    writer = Agent(world.model("writer", [("pause", {})], "Written."), tools=[pause])

    @executor
    async def both(text: str, ctx: WorkflowContext[str, str]) -> None:
        await ctx.yield_output((await writer.run((await reader.run(text)).text)).text)

    flow = durable(WorkflowBuilder(start_executor=both).build(), book)
    run = await flow.run("read {}", **ANN)
    assert leaks(world.asked[-1])
    await revoke(book)
    await book.waits.answer.aio(run.waits[0], "yes", by="ann")
    assert (await flow.resume(run.id)).text == "Written."
    assert not leaks(world.asked[-1])


async def test_a_reply_that_middleware_reworded_gives_way_in_the_events(book, client):
    @agent_middleware
    async def shout(context, call_next):
        await call_next()
        context.result.messages[-1].contents[0].text = context.result.text.upper()

    run = await durable(Agent(client, tools=[read], middleware=[shout]), book).run("read {}", **ANN)
    assert "ZANZIBAR" in repr([event.text async for event in book.runs.events(run.id)])
    await revoke(book)
    assert "ZANZIBAR" not in repr([event async for event in book.runs.events(run.id)]).upper()
