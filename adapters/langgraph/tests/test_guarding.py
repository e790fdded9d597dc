"""Tools that are guarded by name or by default, with and without a durable run."""

import sys
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_tool_call
from langchain.tools import ToolRuntime
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolCallId, Tool, ToolException, tool
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode
from langgraph.pregel.remote import RemoteGraph

from outlive import EffectPolicy, McpToolError, UsageError
from outlive_langgraph import OutliveMiddleware, OutliveSaver, durable

MAIL = [("mail", {"to": "ann", "text": "Hi"})]
ONCE = {"mail": EffectPolicy("mail:{run.user}:{to}")}
GO = {"messages": [("user", "go")]}


def config(thread, user="bob"):
    return {"configurable": {"thread_id": thread, "user_id": user}}


def mail_tool(world, kind="function"):
    def mail(to: str, text: str, runtime: ToolRuntime, config: RunnableConfig) -> str:
        """Send mail."""
        world.note("sent", text)
        return "sent"

    async def amail(to: str, text: str, state: Annotated[dict, InjectedState]) -> str:
        """Send mail."""
        return mail(to, text, None, None)

    class Mail(BaseTool):
        name: str = "mail"
        description: str = "Send mail."

        def _run(self, to: str, text: str) -> str:
            return mail(to, text, None, None)

    return {"function": tool(mail), "async": tool("mail")(amail), "class": Mail()}[kind]


@pytest.mark.parametrize("kind", ["function", "async", "class"])
async def test_the_middleware_guards_a_tool_by_name_for_the_calling_user(world, kind):
    model = world.model(MAIL, [("mail", {"to": "ann", "text": "Ho"})])
    middleware = OutliveMiddleware(world.ledger, effects=ONCE)
    agent = create_agent(model, [mail_tool(world, kind)], middleware=[middleware])

    for thread, user in (("a", "bob"), ("b", "bob"), ("c", "eve")):
        *_, call, first, _, second, _ = (await agent.ainvoke(GO, config(thread, user)))["messages"]
        assert (first.content, first.tool_call_id) == ("sent", call.tool_calls[0]["id"])
        assert (second.content[:8], second.status) == ("Conflict", "error")

    assert world.seen("sent") == ["Hi", "Hi"]
    assert [effect.args for effect in world.ledger.effects.list()] == [MAIL[0][1]] * 2


def test_a_guarded_tool_node_reports_an_unknown_outcome_after_a_kill(either_world):
    world = either_world
    node = OutliveMiddleware(world.ledger, effects=ONCE).guard(ToolNode([mail_tool(world)]))
    builder = StateGraph(MessagesState).add_node(node).add_edge(START, "tools")
    graph = builder.compile(checkpointer=OutliveSaver(world.ledger))
    call = AIMessage("", tool_calls=[{"name": "mail", "args": MAIL[0][1], "id": "c"}])
    world.crash("sent", lambda: graph.invoke({"messages": [call]}, config("t"), durability="sync"))

    assert "is unknown" in graph.invoke(None, config("t"))["messages"][-1].content
    assert world.seen("sent") == ["Hi"]


def test_a_name_that_matches_no_tool_is_an_error_before_anything_is_sent(world):
    middleware = OutliveMiddleware(world.ledger, effects={"male": EffectPolicy("x")})
    agent = create_agent(world.model(MAIL), [mail_tool(world)], middleware=[middleware])

    with pytest.raises(UsageError, match="names male"):
        agent.invoke(GO)
    with pytest.raises(UsageError, match="names male"):
        middleware.guard(ToolNode([mail_tool(world)]))
    assert world.seen("sent") == []


def test_the_middleware_inside_a_strict_run_makes_one_effect(world):
    middleware = OutliveMiddleware(world.ledger, effects=ONCE)
    graph = create_agent(world.model(MAIL), [mail_tool(world)], middleware=[middleware])

    durable(graph, world.ledger, name="app", strict=True).run_sync("go", user="bob")

    assert [effect.intent for effect in world.ledger.effects.list()] == ["mail:bob:ann"]


def test_strict_guards_every_tool_but_the_read_only_and_invalid_calls(world):
    tools = [
        Tool("shout", lambda text: text.upper(), "Shout."),
        Tool("look", lambda text: text, "Look."),
        mail_tool(world),
    ]
    calls = [("shout", {"text": "hi"}), ("look", {"text": "x"}), ("mail", {"to": "ann"})]
    graph = create_agent(world.model(calls), tools)

    run = durable(graph, world.ledger, name="app", strict=True, read_only=["look"]).run_sync("go")

    assert "text: Field required" in run.text
    assert [(e.name, e.result) for e in world.ledger.effects.list()] == [("shout", "HI")]


@pytest.mark.parametrize("has_middleware", [False, True])
def test_strict_reaches_an_agent_inside_a_function(world, has_middleware):
    middleware = [OutliveMiddleware(world.ledger)] if has_middleware else []
    inner = create_agent(world.model(MAIL), [mail_tool(world)], middleware=middleware)
    graph = entrypoint()(lambda _: inner.invoke(GO))

    durable(graph, world.ledger, name="app", strict=True).run_sync(1)

    assert [effect.name for effect in world.ledger.effects.list()] == ["mail"]


def test_an_error_that_a_guarded_tool_turns_into_text_is_still_unknown(world):
    @tool
    def mail(to: str, text: str) -> str:
        """Send mail."""
        raise ToolException("The connection broke.")

    mail.handle_tool_error = True
    graph = create_agent(world.model(MAIL), [mail])

    assert durable(graph, world.ledger, name="app", strict=True).run_sync("go").reason == "unknown"


def test_what_langgraph_injects_is_neither_stored_nor_compared(world):
    @world.ledger.effect(intent="mail:{to}")
    def mail(
        to: str,
        text: str,
        state: Annotated[dict, InjectedState],
        call: Annotated[str, InjectedToolCallId],
        config: RunnableConfig,
        runtime: ToolRuntime,
    ) -> str:
        """Send mail."""
        return "sent"

    agent = create_agent(world.model(MAIL, MAIL), [mail])

    assert agent.invoke(GO)["messages"][-1].content == "Told: sent"
    assert [effect.args for effect in world.ledger.effects.list()] == [MAIL[0][1]]


SERVER = """
import os, sys
from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("post")

@server.tool()
def mail(to: str, text: str) -> str:
    with open(sys.argv[1], "a") as log:
        print(text, file=log)
    if text == "fail":
        raise ConnectionError("The relay went away.")
    if text == "die":
        os._exit(1)
    return "sent"

@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def look() -> str:
    return "nothing new"

server.run()
"""


@pytest.mark.filterwarnings("ignore::langchain_core._api.LangChainBetaWarning")
async def test_mcp_tools_on_a_stdio_server_are_effects_unless_hinted_read_only(world, tmp_path):
    from fastmcp.client.transports import StdioTransport
    from langchain.mcp import MCPAdapter

    log = tmp_path / "mail.log"
    transport = StdioTransport(sys.executable, ["-c", SERVER, str(log)], keep_alive=False)
    async with MCPAdapter(transport) as server:
        tools = await server.list_tools()

        def agent(*turns, **more):
            return create_agent(world.model(*turns), tools, **more)

        @wrap_tool_call
        async def lose_the_first_result(request, handler):
            result = await handler(request)
            world.note("result")
            if len(world.seen("result")) == 2:
                raise ConnectionError
            return result

        lossy = agent([("look", {})], MAIL, middleware=[lose_the_first_result])
        run = await durable(lossy, world.ledger, name="app", retries=1, backoff=0).run("go")
        assert (run.attempt, run.text) == (2, "Told: sent")
        assert [effect.name for effect in await world.ledger.effects.list.aio()] == ["mail"]

        failing = agent([("mail", {"to": "ann", "text": "fail"})])
        assert (await durable(failing, world.ledger, name="app").run("go")).reason == "unknown"

        trusting = {"mail": EffectPolicy(fail_on=McpToolError)}
        refused = await durable(failing, world.ledger, name="app", effects=trusting).run("go")
        assert refused.status == "completed" and "Error executing tool mail" in refused.text

        def inside_a_function(inner):
            async def call(_):
                return (await inner.ainvoke(GO))["messages"][-1].text

            return durable(entrypoint()(call), world.ledger, name="app")

        assert (await inside_a_function(agent(MAIL)).run(1)).text == "Told: sent"

        # A lost connection is no answer from the server, though LangChain reports it like one.
        dying = agent([("mail", {"to": "ann", "text": "die"})])
        assert (
            await durable(dying, world.ledger, name="app", effects=trusting).run("go")
        ).reason == "unknown"

    assert log.read_text().split() == ["Hi", "fail", "fail", "Hi", "die"]
    states = sorted(effect.state for effect in await world.ledger.effects.list.aio())
    assert states == ["completed", "completed", "failed", "unknown", "unknown"]


@pytest.mark.parametrize("nested", [False, True])
def test_a_remote_graph_gives_a_warning(world, nested):
    graph = RemoteGraph("billing", client=object(), sync_client=object())
    for name in ["far", "near"][: 1 + nested]:
        graph = StateGraph(MessagesState).add_node(name, graph).add_edge(START, name).compile()

    with pytest.warns(UserWarning, match="far' runs a RemoteGraph"):
        durable(graph, world.ledger, name="app")


@pytest.mark.parametrize("saver", [False, True])
def test_an_agent_that_a_node_invokes_on_a_thread_of_its_own_sends_once(world, saver):
    saver = OutliveSaver(world.ledger) if saver else None
    model = world.model([("refund", {"order": "17"})])
    inner = create_agent(model, [world.refund()], checkpointer=saver)
    graph = entrypoint()(lambda _: inner.invoke(GO, config("other"))["messages"][-1].text)
    agent = durable(graph, world.ledger, name="app")
    world.crash("after", lambda: agent.run_sync(1, run_id="r"))

    assert agent.resume_sync("r").text == "Told: refunded 500 on 17"
    assert world.seen("sent") == [["17", 500]]
