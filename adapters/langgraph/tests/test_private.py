"""The private parts of LangGraph that Outlive relies on are where it expects them."""

import pytest
from langchain.agents.middleware import AgentMiddleware
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import SystemMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt

from outlive_langgraph import private


def test_the_types_of_delta_and_transcript_channels_have_the_fields_that_the_saver_stores():
    assert private.DeltaSnapshot._fields == ("value",)
    assert private.TranscriptRef._fields == ("transcript_id", "head")
    assert private.TranscriptEntry._fields == ("seq", "message_id", "value", "search_text")
    assert private.Transcript._fields == ("transcript_id", "entries", "has_later_entries")
    assert private.TranscriptWrite._fields == (
        *("transcript_id", "base", "head", "entries", "parent_transcript_id", "fork_seq"),
    )


def test_every_channel_but_the_states_own_is_known_as_plumbing():
    builder = StateGraph(MessagesState)
    for name in "abc":
        builder.add_node(name, lambda _: None)
    builder.add_edge(START, "a").add_edge(START, "b").add_edge(["a", "b"], "c")
    channels = builder.compile(checkpointer=InMemorySaver()).channels

    assert [name for name in channels if not private.is_plumbing(name)] == ["messages"]


@tool
def echo(text: str) -> str:
    """Echo."""
    return text


class Hook(BaseCallbackHandler):
    run_inline = raise_error = True

    def __init__(self, **hooks):
        for name, hook in hooks.items():
            setattr(self, name, lambda *args, hook=hook, **kwargs: hook())


@pytest.fixture
def hooked(monkeypatch):
    """A config with these callbacks, which count as Outlive's own."""
    monkeypatch.setattr(private, "_GO_BETWEENS", (*private._GO_BETWEENS, __name__))
    return lambda **hooks: {"callbacks": [Hook(**hooks)], "configurable": {"thread_id": "t"}}


async def call(runnable, form, *args):
    result = getattr(runnable, form)(*args)
    if form == "astream":
        return [chunk async for chunk in result]
    return await result if form == "ainvoke" else list(result) if form == "stream" else result


@pytest.mark.parametrize("form", ["invoke", "ainvoke"])
async def test_a_callback_can_take_over_the_interrupts_of_the_task_that_starts(hooked, form):
    started = []

    def take_over():
        if config := private.starting_task():
            started.append(private.is_functional(config))
            private.take_over_task(config, lambda value, schema: [value, schema], lambda _: 0)

    @task
    def inner():
        return interrupt("inner")

    @entrypoint(checkpointer=InMemorySaver())
    def outer(_):
        return interrupt("first"), interrupt("second", response_schema={}), inner().result()

    answers = await call(outer, form, 1, hooked(on_chain_start=take_over))

    assert answers == (["first", None], ["second", {}], ["inner", None])
    assert started == [False, True]


@pytest.mark.parametrize("form", ["invoke", "ainvoke"])
async def test_a_callback_can_see_the_tool_that_starts_with_its_replaced_body(hooked, form):
    seen = []
    twin = private.with_body(echo, lambda body, text, **kwargs: body(text, **kwargs).upper(), None)
    config = hooked(on_tool_start=lambda: seen.append(private.starting_tool()))

    assert await call(twin, form, "hi", config) == "HI"
    assert seen[0][0] is twin and seen[0][1]["configurable"] == config["configurable"]
    assert echo.invoke("hi") == "hi"


@pytest.mark.parametrize("form", ["invoke", "ainvoke", "stream", "astream"])
async def test_a_callback_can_add_to_what_a_model_is_sent(hooked, form):
    sent = []

    class Model(GenericFakeChatModel):
        def _generate(self, messages, *args, **kwargs):
            sent.extend(message.content for message in messages)
            return super()._generate(messages, *args, **kwargs)

    def add():
        private.starting_prompts()[0].insert(0, SystemMessage("plan"))

    await call(Model(messages=iter(["ok"])), form, "go", hooked(on_chat_model_start=add))

    assert sent == ["plan", "go"]


def test_a_tool_node_keeps_its_wrappers_and_its_messages_key_where_they_are_read():
    node = ToolNode([echo], messages_key="chat", wrap_tool_call=min, awrap_tool_call=max)

    assert (private.wrappers_of(node), private.messages_key(node)) == ((min, max), "chat")


async def test_sync_nodes_and_middleware_are_told_from_async_ones():
    async def awaited(_):
        pass

    builder = StateGraph(MessagesState).add_node("sync", lambda _: None).add_node(awaited)
    nodes = builder.add_edge(START, "sync").compile().nodes
    with pytest.raises(NotImplementedError) as raised:
        await AgentMiddleware().awrap_tool_call(None, None)

    assert [private.is_sync(nodes[name].bound) for name in ("sync", "awaited")] == [True, False]
    assert private.lacks_async_form(raised.value)
