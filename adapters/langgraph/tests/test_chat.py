"""Events, threads and revocation, in the shapes that only LangGraph has."""

import asyncio
import gc
import json
import operator
import threading
from typing import Annotated, TypedDict

import httpx
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import PIIMiddleware, SummarizationMiddleware
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.channels import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import RetryPolicy, interrupt

from outlive import UnreadableValue, current_run
from outlive.adapter import flow, store_of
from outlive.history.checkpoints import reading
from outlive.history.checkpoints.tables import pieces
from outlive_langgraph import OutliveSaver, OutliveStore, durable

pytestmark = pytest.mark.slow


class Talker(BaseChatModel):
    """Says its `replies` in turn, and the last one from then on."""

    replies: list
    requests: list = []  # noqa: RUF012
    halfway: object = None

    @property
    def _llm_type(self):
        return "talker"

    def bind_tools(self, tools, **kwargs):
        return self

    def _next(self, messages):
        self.requests.append(messages)
        reply = self.replies[min(len(self.requests), len(self.replies)) - 1]
        return AIMessage(reply) if isinstance(reply, str) else reply.model_copy()

    def _generate(self, messages, *args, **kwargs):
        return ChatResult(generations=[ChatGeneration(message=self._next(messages))])

    def _stream(self, messages, *args, **kwargs):
        reply = self._next(messages)
        yield ChatGenerationChunk(message=AIMessageChunk(reply.text[:3]))
        if self.halfway:
            self.halfway()
        yield ChatGenerationChunk(
            message=AIMessageChunk(reply.text[3:], tool_calls=reply.tool_calls)
        )


def calling(name, text="", **fields):
    return AIMessage(text, tool_calls=[{"id": "c1", "name": name, "args": {}}], **fields)


def chain(*nodes, state=MessagesState, retry=None, **options):
    builder, last = StateGraph(state), START
    for number, node in enumerate(nodes):
        builder.add_node(f"n{number}", node, retry_policy=retry).add_edge(last, f"n{number}")
        last = f"n{number}"
    return builder.compile(**options)


def send(agent, text="Hi", run_id="r", thread="t"):
    return agent.run_sync(text, thread=thread, user="ann", run_id=run_id)


def heard(ledger, run_id="r"):
    """The replies that stand, the calls and the results."""
    page = {}
    for event in ledger.runs.events(run_id, until="now"):
        if event.kind == "text":
            page[event.message] = page.get(event.message, "") + event.text
        elif event.kind == "discard":
            del page[event.message]
        elif event.call:
            page[event.cursor] = event.result or f"{event.call.name}()"
    return list(page.values())


def texts(ledger, thread):
    return [message.text for message in ledger.threads.messages(thread)]


def on(thread):
    return {"configurable": {"thread_id": thread}}


# Events


@pytest.mark.parametrize("form", ["invoke", "ainvoke", "stream", "astream"])
async def test_each_form_of_a_call_is_heard_as_it_is_produced_and_once(world, form):
    gate = threading.Event()
    model = Talker(replies=["Hello"], halfway=lambda: gate.wait(20))

    def blocking(state):
        made = getattr(model, form)(state["messages"])
        text = made.text if form == "invoke" else "".join(chunk.text for chunk in made)
        return {"messages": AIMessage(text), "answer": interrupt("Go on?")}

    async def awaited(state):
        made = getattr(model, form)(state["messages"])
        text = (await made).text if form == "ainvoke" else "".join([c.text async for c in made])
        return {"messages": AIMessage(text), "answer": interrupt("Go on?")}

    node = awaited if form.startswith("a") else blocking
    agent = durable(chain(node), world.ledger, name="chat", live=True)
    await agent.enqueue("Hi", thread="t", run_id="r")
    running = asyncio.create_task(agent.resume("r"))
    async with asyncio.timeout(20):
        first = await anext(e async for e in world.ledger.runs.events("r") if e.kind == "text")
    gate.set()
    await world.ledger.waits.answer.aio((await running).waits[0], "yes", by="ann")
    assert (first.text, (await agent.resume("r")).text) == ("Hel", "Hello")
    assert (await asyncio.to_thread(heard, world.ledger), len(model.requests)) == (["Hello"], 1)


def test_subgraphs_and_nodes_are_heard_once_across_a_pause_and_nostream_is_not(world):
    router = Talker(replies=["billing"]).with_config(tags=["nostream"])
    judge = create_agent(Talker(replies=["fine"]))

    def route(state):
        router.invoke(state["messages"])
        list(router.stream(state["messages"]))
        judge.invoke(state, {"tags": ["nostream"]})
        return {"messages": [*state["messages"], ("ai", "One moment.")]}

    inner = chain(
        create_agent(Talker(replies=["Found it."])),
        lambda _: {"messages": [AIMessage(interrupt("And?"))]},
    )
    agent = durable(chain(route, inner), world.ledger, name="chat", live=True)
    waiting = send(agent, {"messages": [("ai", "From the client"), ("user", "Hi")]})
    world.ledger.waits.answer(waiting.waits[0], "Bye.", by="ann")
    assert agent.resume_sync("r").status == "completed"
    assert heard(world.ledger) == ["One moment.", "Found it.", "Bye."]


def test_readers_get_only_what_pii_middleware_lets_through(world):
    def look() -> str:
        """Look."""
        return "bo@example.com"

    model = Talker(replies=[calling("look", "Is it al@example.com?"), "It is bo@example.com"])
    pii = PIIMiddleware("email", apply_to_output=True, apply_to_tool_results=True)
    send(durable(create_agent(model, [look], middleware=[pii]), world.ledger, name="a", live=True))
    gone = "[REDACTED_EMAIL]"
    assert heard(world.ledger) == [f"Is it {gone}?", "look()", gone, f"It is {gone}"]


def test_a_reply_that_a_retry_sets_aside_is_discarded(world):
    model = Talker(replies=["seven", "7"])

    def count(state):
        return {"messages": [AIMessage(str(int(model.invoke(state["messages"]).text)))]}

    retry = RetryPolicy(retry_on=ValueError, initial_interval=0, jitter=False)
    send(durable(chain(count, retry=retry), world.ledger, name="chat"))
    assert heard(world.ledger) == ["7"]


def test_a_reply_to_a_prompt_that_has_changed_is_discarded(world):
    model = Talker(replies=["Morning", "Evening"])

    def greet(state):
        reply = model.invoke(f"It is {len(model.requests)} o'clock")
        interrupt("Go on?")
        return {"messages": [reply]}

    agent = durable(chain(greet), world.ledger, name="chat")
    world.ledger.waits.answer(send(agent).waits[0], "yes", by="ann")
    assert [agent.resume_sync("r").text] == heard(world.ledger) == ["Evening"]


@pytest.mark.parametrize("streams", [True, False])
def test_a_provider_is_billed_alike_and_may_refuse_to_stream(world, streams):
    asked, tokens = [], []

    def serve(request):
        asked.append((body := json.loads(request.content)).get("stream", False))
        usage = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
        said = {"role": "assistant", "content": "Hello"}
        choice = {"index": 0, "message": said, "delta": said, "finish_reason": "stop"}
        reply = {"id": "x", "model": "m", "choices": [choice]}
        if not asked[-1]:
            return httpx.Response(200, json={**reply, "usage": usage})
        if not streams:
            return httpx.Response(400, json={"error": {"message": "Not verified to stream"}})
        counted = [{**reply, "choices": [], "usage": usage}] if "stream_options" in body else []
        events = "".join(f"data: {json.dumps(one)}\n\n" for one in (reply, *counted))
        return httpx.Response(200, text=events, headers={"content-type": "text/event-stream"})

    class Hook(BaseCallbackHandler):
        def on_llm_new_token(self, token, **kwargs):
            tokens.append(token)

    client = httpx.AsyncClient(transport=httpx.MockTransport(serve))
    model = ChatOpenAI(
        model="m",
        api_key="none",
        base_url="http://127.0.0.1/v1",
        http_async_client=client,
        callbacks=[Hook()],
    )
    run = send(durable(create_agent(model), world.ledger, name="chat", live=True))
    assert (asked, tokens) == ([True] if streams else [True, False], [])
    assert type(run.output["messages"][-1]) is AIMessage and heard(world.ledger) == ["Hello"]
    assert world.ledger.usage.total(run_id="r").input_tokens == 7


# Threads


def _messages(state, writes):
    for write in writes:
        state = add_messages(state, write)
    return state


def _sums(state, writes):
    return [*state, *(one for write in writes for one in write)]


CHANNELS = {
    "add_messages": add_messages,
    "add": operator.add,
    "delta": DeltaChannel(_messages, snapshot_frequency=3),
    "transcript": TranscriptChannel,
}


def counting(ledger, channel="add_messages", key="messages", serde=None):
    """Each turn has two replies in one step, and counts itself in three kinds of state."""

    class Own(TypedDict):
        visits: Annotated[int, operator.add]

    own = chain(lambda _: {"visits": 1}, state=Own, checkpointer=True)
    fields = {"turns": Annotated[int, operator.add], "log": Annotated[list, DeltaChannel(_sums)]}
    state = TypedDict("State", {key: Annotated[list, CHANNELS[channel]], **fields})

    def reply(state):
        number = own.invoke({"visits": 0})["visits"]
        return {
            key: [AIMessage(f"a{number}"), AIMessage(f"b{number}")],
            "turns": 1,
            "log": [number],
        }

    graph = chain(reply, state=state, checkpointer=OutliveSaver(ledger, serde=serde))
    return graph, lambda thread, text: graph.invoke({key: [HumanMessage(text)]}, on(thread))


def fork(ledger, thread, at, to):
    id = at and next(m.id for m in ledger.threads.messages(thread) if m.text == at)
    ledger.threads.fork(thread, at=id, to=to)


@pytest.mark.parametrize(
    ("channel", "key"), [*((name, "messages") for name in CHANNELS), ("delta", "chat")]
)
def test_a_fork_has_the_whole_state_as_it_stood_at_the_cut(ledger, channel, key):
    graph, say = counting(ledger, channel, key)
    for number in (1, 2, 3):
        say("t", f"q{number}")
    everything = [f"{who}{number}" for number in (1, 2, 3) for who in "qab"]
    assert texts(ledger, "t") == everything
    cuts = [("t", None, 3), ("t", "q1", 0), ("t", "q3", 2), ("t", "b2", 1), ("t-q3", "q2", 1)]
    for source, at, turns in cuts:
        fork(ledger, source, at, to := f"{source}-{at}")
        kept = everything[: at and everything.index(at)]
        assert texts(ledger, to) == kept and graph.get_state(on(to)).tasks == ()
        state, n = say(to, "new"), turns + 1
        assert [m.text for m in state[key]] == texts(ledger, to) == [*kept, "new", f"a{n}", f"b{n}"]
        assert (state["turns"], state["log"]) == (n, list(range(1, n + 1)))
    assert texts(ledger, "t") == everything


def test_a_fork_keeps_state_from_before_the_first_message_and_nothing_from_after(world):
    ledger, store = world.ledger, store_of(world.ledger)
    graph, say = counting(ledger)
    graph.update_state(on("t"), {"turns": 40}, as_node="n0")
    say("t", "Zanzibar")
    fork(ledger, "t", "Zanzibar", "f")
    graph.checkpointer.delete_thread("t")
    assert graph.get_state(on("f")).values["turns"] == 40
    left = flow.run(store.read(lambda tx: tx.all(pieces.select())))
    assert not any(b"Zanzibar" in store.unseal(row.payload) for row in left)


def test_a_fork_has_nothing_of_a_subgraph_that_overtook_the_checkpoint_it_started_from(world):
    graph, say = counting(world.ledger)
    put, overtaken = graph.checkpointer.put, threading.Event()

    def lagging(config, checkpoint, metadata, versions):
        is_inner = config["configurable"]["checkpoint_ns"]
        assert is_inner or overtaken.wait(20)
        stored = put(config, checkpoint, metadata, versions)
        if is_inner and metadata["step"] == 1:
            overtaken.set()
        return stored

    graph.checkpointer.put = lagging
    say("t", "q1")
    fork(world.ledger, "t", "a1", "f")
    assert [m.text for m in say("f", "q2")["messages"]] == ["q1", "q2", "a1", "b1"]


def test_a_fork_of_a_pruned_thread_has_its_messages_and_the_oldest_state_that_is_left(world):
    graph, say = counting(world.ledger, "delta")
    say("t", "q1"), say("t", "q2")
    graph.checkpointer.prune(["t"])
    for at, kept, turns in (("q1", [], 1), ("q2", ["q1", "a1", "b1"], 3)):
        fork(world.ledger, "t", at, at)
        assert (texts(world.ledger, at), say(at, "new")["turns"]) == (kept, turns)


def test_a_fork_reads_few_of_a_long_threads_checkpoints(world, monkeypatch):
    _, say = counting(world.ledger)
    for number in range(40):
        say("t", f"q{number}")
    reads, get = [], reading.get
    monkeypatch.setattr(reading, "get", lambda *args: reads.append(args) or get(*args))
    fork(world.ledger, "t", "q3", "f")
    assert len(reads) < 15 and len(texts(world.ledger, "f")) == 9


def test_a_thread_is_read_and_forked_with_the_serializer_of_a_saver_in_the_process(world):
    class Reversing:
        def encrypt(self, plain):
            return "reversed", plain[::-1]

        def decrypt(self, name, secret):
            return secret[::-1]

    graph, say = counting(world.ledger, serde=EncryptedSerializer(Reversing()))
    say("t", "q1")
    fork(world.ledger, "t", "b1", "f")
    assert [m.text for m in say("f", "q2")["messages"]] == ["q1", "a1", "q2", "a1", "b1"]
    del graph, say
    gc.collect()
    with pytest.raises(UnreadableValue, match="No serializer in this process"):
        world.ledger.threads.messages("f")
    assert [thread.preview for thread in world.ledger.threads.list()] == ["", ""]


def test_the_savers_delete_also_ends_and_erases_the_threads_runs(ledger):
    agent = durable(chain(lambda _: interrupt("Sure?")), ledger, name="chat")
    send(agent)
    agent.graph.checkpointer.delete_thread("t")
    run = ledger.runs.get("r")
    assert (run.status, run.removed, ledger.threads.list()) == ("cancelled", True, [])


# Revocation


@tool(response_format="content_and_artifact")
def read():
    """Read."""
    current_run().cite("doc:42")
    return [{"type": "text", "text": "<Zanzibar> & co"}], {"raw": "Zanzibar"}


def test_no_artifact_reasoning_or_raw_form_of_what_is_withheld_is_sent(world):
    raw = {"reasoning_content": "Zanzibar", "tool_calls": [{"arguments": "Zanzibar"}]}
    thought = AIMessage(
        [{"type": "thinking", "thinking": "Zanzibar"}, {"type": "text", "text": "Done"}],
        id="Zanzibar",
        additional_kwargs=raw,
        response_metadata={"id": "resp_Zanzibar"},
    )
    model = Talker(replies=[calling("read"), thought, "Bye"])
    agent = durable(create_agent(model, [read]), world.ledger, name="chat")
    send(agent)
    world.ledger.revoke("doc:42", user="ann")
    stored = send(agent, run_id="r2").output["messages"]
    assert [m.type for m in model.requests[-1]] == ["human", "ai", "tool", "ai", "human"]
    assert "Zanzibar" not in repr(model.requests[-1])
    assert (stored[2].artifact, stored[3].additional_kwargs) == ({"raw": "Zanzibar"}, raw)


@pytest.mark.parametrize("form", ["invoke", "stream", "v3"])
def test_it_reaches_a_graph_that_runs_its_tools_by_hand(world, form):
    model = Talker(replies=[calling("read"), "Zanzibar", "Bye"])

    def ask(state):
        if form == "v3":
            return {"messages": [model.stream_events(state["messages"], version="v3").output]}
        made = getattr(model, form)(state["messages"])
        return {"messages": [made if form == "invoke" else sum(made, AIMessageChunk(""))]}

    def tools(state):
        calls = state["messages"][-1].tool_calls
        results = [ToolMessage(read.invoke(c["args"]), tool_call_id=c["id"]) for c in calls]
        return {"messages": results}

    agent = durable(chain(ask, tools, ask), world.ledger, name="chat")
    send(agent)
    assert heard(world.ledger) == ["read()", "<Zanzibar> & co", "Zanzibar"]
    world.ledger.revoke("doc:42", user="ann")
    send(agent, run_id="r2")
    assert "Zanzibar" not in repr(model.requests[2:]) + repr(heard(world.ledger))


@pytest.mark.parametrize("summarized", ["before", "after"])
def test_it_reaches_what_a_summary_is_made_from_and_a_summary_that_was_made(world, summarized):
    model = Talker(replies=[calling("read"), "Zanzibar", "Bye"])
    said = "They spoke at length of " + ("Zanzibar." if summarized == "before" else "something.")
    summarizer = Talker(replies=[said])
    summaries = SummarizationMiddleware(summarizer, trigger=("messages", 5), keep=("messages", 1))
    agent = durable(create_agent(model, [read], middleware=[summaries]), world.ledger, name="chat")
    send(agent)
    if summarized == "before":
        send(agent, run_id="r1")
        assert heard(world.ledger, "r1") == ["Bye"]
    world.ledger.revoke("doc:42", user="ann")
    send(agent, "Again", run_id="r2")
    assert ("Zanzibar" in repr(summarizer.requests)) == (summarized == "before")
    assert "Here is a summary" in model.requests[-1][0].text
    assert "Zanzibar" not in repr(model.requests[-1]) + repr(world.ledger.threads.messages("t"))


def test_a_store_item_gives_way_and_so_does_a_result_that_has_read_it(world):
    store = OutliveStore(world.ledger)

    def note() -> str:
        """Note."""
        current_run().cite("doc:42")
        store.put(("facts",), "deal", {"data": "Zanzibar"})
        return "noted"

    def recall() -> str:
        """Recall."""
        return store.search(("facts",))[0].value["data"]

    model = Talker(replies=[calling("note"), "Done", calling("recall"), "Zanzibar", "Bye"])
    agent = durable(create_agent(model, [note, recall]), world.ledger, name="a")
    send(agent)
    send(agent, run_id="r2", thread="other")
    world.ledger.revoke("doc:42", user="ann")
    send(agent, run_id="r3", thread="other")
    assert "Zanzibar" not in repr(model.requests[-1])
    assert "Withheld" in recall() and "Zanzibar" not in repr(store.get(("facts",), "deal"))


def test_it_reaches_the_events_of_a_reply_that_middleware_has_changed(world):
    model = Talker(replies=[calling("read"), "Zanzibar, says bo@example.com"])
    pii = PIIMiddleware("email", apply_to_output=True)
    send(durable(create_agent(model, [read], middleware=[pii]), world.ledger, name="chat"))
    assert heard(world.ledger)[-1] == "Zanzibar, says [REDACTED_EMAIL]"
    world.ledger.revoke("doc:42", user="ann")
    assert "Zanzibar" not in repr(heard(world.ledger)) + repr(texts(world.ledger, "t"))


async def test_a_reader_does_not_go_round_what_a_subclass_adds_to_the_plain_call(ledger):
    class Provider(BaseChatModel):
        _llm_type = property(lambda self: "provider")

        def _generate(self, *_, **__):
            return ChatResult(generations=[ChatGeneration(message=AIMessage("card 4242"))])

        def _stream(self, *_, **__):
            yield ChatGenerationChunk(message=AIMessageChunk("card 4242"))

    class Redacting(Provider):
        def _generate(self, *_, **__):
            return ChatResult(generations=[ChatGeneration(message=AIMessage("card ****"))])

    agent = durable(create_agent(Redacting()), ledger, name="clerk", live=True)
    assert (await agent.run("Go")).text == "card ****"
