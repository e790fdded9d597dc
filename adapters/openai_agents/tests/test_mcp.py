"""Tools on a real MCP server."""

import asyncio
import sys
from pathlib import Path

import pytest
from agents import Agent
from agents.mcp import MCPServerStdio

from outlive import EffectPolicy, McpToolError
from outlive.errors import UsageError
from outlive_openai_agents import durable
from outlive_openai_agents.needs import SEAMS

pytestmark = pytest.mark.slow


def mail(world):
    args = [str(Path(__file__).with_name("mail_server.py")), str(world.path)]
    params = {"command": sys.executable, "args": args}
    return MCPServerStdio(params, client_session_timeout_seconds=120)


def clerk(world, server, *calls, **more):
    model = world.model("clerk", list(calls), "Done.")
    return Agent(name="clerk", model=model, mcp_servers=[server], **more)


def test_a_killed_run_calls_no_mcp_tool_again_and_guards_those_without_a_hint(world):
    async def work(ledger):
        async with mail(world) as server:
            agent = clerk(world, server, ("send", {"to": "ann"}), ("inbox", {}))
            return await durable(agent, ledger).run("Hi", run_id="r")

    world.killed("clerk 1", work)
    with world.ledger() as ledger:
        assert asyncio.run(work(ledger)).text == "Done."
        assert [(each.name, each.state) for each in ledger.effects.list()] == [
            ("send", "completed")
        ]
    assert sorted(world.events) == ["clerk 0", "clerk 1", "clerk 1", "inbox", "send ann"]
    assert [output[0]["text"] for output in world.heard()] == ["Sent.", "Empty."]


async def test_policies_errors_approvals_and_resends_on_one_server(world, book):
    async with mail(world) as server:

        def support(to, policy=None, name="send", **more):
            agent = clerk(world, server, ("send", {"to": to}), **more)
            return durable(agent, book, effects={name: policy or EffectPolicy()})

        with pytest.raises(UsageError, match="names sned"):
            await support("ann", name="sned").run("Hi")
        assert world.events == []

        once = support("ann", EffectPolicy("mail:{to}:{subject}"))
        assert [(await once.run("Hi")).text for _ in range(2)] == ["Done."] * 2
        assert world.events.count("send ann") == 1

        assert (await support("nobody").run("Hi")).status == "waiting"
        assert len(list(book.effects.list(state="unknown"))) == 1
        await support("nobody", EffectPolicy(fail_on=McpToolError)).run("Hi")
        assert "was not done" in world.heard()[0]

        # Before 0.28 only the server could ask.
        server._needs_approval_policy = not SEAMS.at_least("openai-agents", "0.28")
        asking = support("bob", mcp_config={"tool_needs_approval": True})
        run = await asking.run("Hi")
        book.waits.approve(run.waits[0].id, by="ann", args={"to": "cy"})
        assert (await asking.resume(run.id)).text == "Done."
        assert "send cy" in world.events and "send bob" not in world.events
        server._needs_approval_policy = False

        if SEAMS.at_least("openai-agents", "0.29"):  # where a strict schema's null means "left out"
            call, strict = (
                ("send", {"to": "eve", "subject": None, "cc": None}),
                {"convert_schemas_to_strict": True},
            )
            await durable(clerk(world, server, call, mcp_config=strict), book).run("Hi")
            assert "send eve" in world.events

        unknown = len(list(book.effects.list(state="unknown")))
        assert (await support(7).run("Hi")).text == "Done."
        assert "was not sent" in world.heard()[0] and "is not of type 'string'" in world.heard()[0]
        assert len(list(book.effects.list(state="unknown"))) == unknown

        server.max_retry_attempts = 2
        with pytest.raises(UsageError, match="would resend send"):
            await support("dee").run("Hi")
        assert "send dee" not in world.events
