"""MCP tools on a real stdio server."""

import asyncio
import sys

import pytest
from google.adk.tools.mcp_tool import McpToolset, StdioConnectionParams
from mcp import StdioServerParameters

from outlive import EffectPolicy, McpToolError, UsageError
from outlive_adk import durable

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SERVER = """
import json, os, sys

def note(name):
    with open(sys.argv[1], "a") as log:
        log.write(json.dumps(["served", name]) + "\\n")

for line in sys.stdin:
    request = json.loads(line)
    method, params = request.get("method"), request.get("params") or {}
    reply = {"error": {"code": -32601, "message": "no such method"}}
    if method == "initialize":
        info = {"name": "mail", "version": "1"}
        version = params["protocolVersion"]
        result = {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": info}
        reply = {"result": result}
    elif method == "tools/list":
        tools = [
            {"name": name, "inputSchema": {"type": "object"},
             "annotations": {"readOnlyHint": name == "look"}}
            for name in ("look", "send", "fail", "refuse", "lose", "die")
        ]
        tools.append({"name": "post", "inputSchema": {"type": "object", "required": ["to"]}})
        reply = {"result": {"tools": tools}}
    elif method == "tools/call":
        note(name := params["name"])
        if name == "die":
            os._exit(1)
        content = [{"type": "text", "text": name}]
        reply = {"result": {"content": content, "isError": name in ("fail", "refuse")}}
        if name == "lose":
            reply = {"error": {"code": CODE, "message": "Session terminated"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
""".replace("CODE", "32600")


def run(world, ledger, *calls, **settings):
    server = StdioServerParameters(command=sys.executable, args=["-c", SERVER, str(world.path)])
    tools = McpToolset(connection_params=StdioConnectionParams(server_params=server, timeout=30))
    steps = [(name, {}) for name in calls]
    agent = durable(world.agent("shop", *steps, repr, tools=[tools]), ledger, **settings)

    async def twice():
        try:
            await agent.run("go", run_id="r")
            return await agent.resume("r")
        finally:
            await agent.close()

    return asyncio.run(twice())


def test_a_tool_without_a_read_only_hint_is_an_effect(world, sqlite_ledger):
    policy = EffectPolicy(fail_on=McpToolError)
    done = run(world, sqlite_ledger, "look", "send", "refuse", effects={"refuse": policy})
    assert {e.name: e.state for e in sqlite_ledger.effects.list()} == {
        "send": "completed",
        "refuse": "failed",
    }
    assert "was not done" in done.text and world.noted("served") == ["look", "send", "refuse"]


@pytest.mark.parametrize("tool", ["fail", "lose", "die"])
def test_an_error_after_the_request_is_unknown_and_nothing_is_resent(world, sqlite_ledger, tool):
    assert run(world, sqlite_ledger, tool).reason == "unknown"
    assert world.noted("served") == [tool]


def test_adk_itself_resends_on_a_terminated_session(world, sqlite_ledger):
    run(world, sqlite_ledger, "lose", read_only=["lose"])
    assert world.noted("served") == ["lose", "lose"]


def test_a_misspelt_name_stops_the_run_before_the_model_is_asked(world, sqlite_ledger):
    with pytest.raises(UsageError, match="names sned"):
        run(world, sqlite_ledger, "send", effects={"sned": EffectPolicy()})
    assert not world.requests


def test_arguments_that_break_the_schema_are_not_sent_and_the_model_hears_why(world, sqlite_ledger):
    assert "is a required property" in run(world, sqlite_ledger, "post").text
    assert not world.noted("served") and not sqlite_ledger.effects.list()
