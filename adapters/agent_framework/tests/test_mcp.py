"""MCP tools, on a real server."""

import sys

import anyio
import pytest
from agent_framework import Agent, MCPStdioTool

from outlive import EffectPolicy, McpToolError, UsageError, current_run
from outlive_agent_framework import durable

mcp = pytest.importorskip("mcp")
pytestmark = pytest.mark.slow

SERVER = """
import sys
from mcp.server import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("mail")

def note(event):
    with open(sys.argv[1], "a") as file:
        print(event, file=file)

@server.tool()
def send(to: str) -> str:
    note(f"send {to}")
    if to == "nobody":
        raise OSError("No such mailbox.")
    return "Sent."

@server.tool(annotations=ToolAnnotations(readOnlyHint=True))
def inbox() -> str:
    note("inbox")
    return "Empty."

server.run()
"""


async def confirm() -> str:
    return await current_run().ask.aio("Go on?")


async def test_a_tool_without_a_read_only_hint_is_sent_once(world, book, monkeypatch):
    call_tool, lost = mcp.Client.call_tool, {"inbox", "lost"}

    async def losing_replies(self, name, arguments=None, **rest):
        result = await call_tool(self, name, arguments, **rest)
        if (what := (arguments or {}).get("to", name)) in lost:
            lost.remove(what)
            raise anyio.ClosedResourceError
        return result

    monkeypatch.setattr(mcp.Client, "call_tool", losing_replies)
    calls = [("inbox", {}), *(("send", {"to": to}) for to in ("ann", 17, "nobody", "lost"))]
    model = world.model("desk", *([call] for call in calls), [("confirm", {})], "Done.")
    server = MCPStdioTool("mail", sys.executable, args=["-c", SERVER, str(world.path)])
    async with Agent(model, tools=[server, confirm]) as agent:
        with pytest.raises(UsageError, match="the tools are: confirm, inbox, send"):
            await durable(agent, book, name="misspelt", read_only=["sned"]).run("Go")
        policy = EffectPolicy(fail_on=McpToolError)
        desk = durable(agent, book, on_unknown="report", effects={"send": policy})
        run = await desk.run("Go")
        book.waits.answer(run.waits[0], "yes", by="ann")
        assert (await desk.resume(run.id)).text == "Done."
        plain = Agent(world.model("plain", [calls[1]], "Done."), name="plain", tools=[server])
        first, replayed = world.asked[-2:]
        await durable(plain, book).run("Go")
    served = [event for event in world.events if event.startswith(("send", "inbox"))]
    assert served == ["inbox", "inbox", "send ann", "send nobody", "send lost", "send ann"]
    results = [m.contents[0] for m in replayed if m.role == "tool"][:5]
    before = [m.contents[0] for m in first if m.role == "tool"]
    assert [(r.items, r.additional_properties) for r in results] == [
        (r.items, r.additional_properties) for r in before
    ]
    _, sent, invalid, failed, unknown = (result.result for result in results)
    assert "Sent." in sent and "do not fit its schema" in invalid
    assert "was not done" in failed and "is unknown" in unknown
    assert sorted(effect.state for effect in book.effects.list()) == [
        "completed",
        "completed",
        "failed",
        "unknown",
    ]
