"""The private parts of LangGraph that Outlive relies on are where it expects them."""

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ModelRetryMiddleware
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.config import get_config
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt

from outlive_langgraph import private


def test_the_types_of_delta_and_transcript_channels_have_the_fields_that_the_saver_stores():
    assert private.DeltaSnapshot._fields == ("value",)
    assert private.TranscriptRef._fields == ("transcript_id", "head")
    assert private.TranscriptEntry._fields[:3] == ("seq", "message_id", "value")
    assert private.Transcript._fields == ("transcript_id", "entries", "has_later_entries")
    assert private.TranscriptWrite._fields == (
        *("transcript_id", "base", "head", "entries", "parent_transcript_id", "fork_seq"),
    )


def test_a_serializer_with_its_users_hook_is_told_from_the_stock_one():
    stock, hooked = JsonPlusSerializer(), JsonPlusSerializer(__unpack_ext_hook__=max)

    assert (private.reads_as_stock(stock), private.reads_as_stock(hooked)) == (True, False)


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


async def call(runnable, form, *args):
    result = getattr(runnable, form)(*args)
    return await result if form == "ainvoke" else result


@pytest.mark.parametrize("form", ["invoke", "ainvoke"])
async def test_a_tasks_interrupts_can_be_taken_over(form):
    @entrypoint(checkpointer=InMemorySaver())
    def asking(_):
        private.take_over_task(get_config(), lambda value, schema: [value, schema], lambda _: 0)
        return interrupt("first"), interrupt("second", response_schema={})

    answers = await call(asking, form, 1, {"configurable": {"thread_id": "t"}})

    assert answers == (["first", None], ["second", {}])


def test_a_tools_body_can_be_replaced_in_a_copy():
    twin = private.with_body(echo, lambda body, text, **kwargs: body(text, **kwargs).upper(), None)

    assert (twin.invoke("hi"), echo.invoke("hi")) == ("HI", "hi")


def test_the_model_node_of_an_agent_is_told_from_one_with_middleware_around_the_call():
    model = GenericFakeChatModel(messages=iter([]))
    agents = create_agent(model), create_agent(model, middleware=[ModelRetryMiddleware()])

    assert [private.only_asks_a_model(one.nodes["model"].bound) for one in agents] == [True, False]


def test_a_tool_that_as_tool_made_shows_its_graph():
    graph = create_agent(GenericFakeChatModel(messages=iter([])))

    assert private.runnable_of(graph.as_tool(name="inner", description="Ask.")) is graph
    assert private.runnable_of(echo) is None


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
