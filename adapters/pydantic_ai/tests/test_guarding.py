"""No way in which the framework comes to a tool gets around the guard, or sends twice."""

import asyncio
import contextlib
import time
import uuid
from dataclasses import dataclass
from typing import Annotated

import pytest
from fastmcp import FastMCP
from pydantic import Field
from pydantic_ai import (
    Agent,
    FunctionToolset,
    MCPServerTool,
    ModelRetry,
    RunContext,
    Tool,
    UnexpectedModelBehavior,
    WrapperToolset,
)
from pydantic_ai.capabilities import AbstractCapability, Capability, Hooks, NativeTool
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.toolsets import CombinedToolset

from outlive import EffectPolicy, McpToolError, OutliveError, UsageError, current_run
from outlive_pydantic_ai import durable

pytestmark = pytest.mark.slow

PAY = ("pay", {"to": "ann"})
GUARDED = {"effects": {"pay": EffectPolicy()}}


@pytest.fixture
def ledger(sqlite_ledger):
    return sqlite_ledger


async def confirm() -> str:
    return await current_run().ask.aio("Go on?")


async def agree(agent, run):
    [wait] = run.waits
    if wait.kind == "approval":
        agent.ledger.waits.approve(wait, by="bob")
    else:
        agent.ledger.waits.answer(wait, "yes", by="bob")
    return await agent.resume(run.id)


@pytest.mark.parametrize("way", ["run", "dynamic", "capability", "opted out", "output"])
async def test_strict_guards_a_tool_however_it_got_there(ledger, world, pay, way):
    class Adds(AbstractCapability):
        def get_wrapper_toolset(self, toolset):
            return CombinedToolset([toolset, FunctionToolset([pay])])

    fields = {
        "dynamic": {"toolsets": [lambda ctx: FunctionToolset([pay])]},
        "capability": {"capabilities": [Adds()]},
        "opted out": {"tools": [Tool(pay, durable=False)]},
        "output": {"output_type": pay},
    }
    first = ("final_result" if way == "output" else "pay", {"to": "ann"})
    hooks = Hooks(after_run=lambda ctx, *, result: current_run().ask("Send it?") and result)
    options = {"capabilities": [hooks], "toolsets": [FunctionToolset([pay] * (way == "run"))]}
    desk = Agent(world.model(first, "Done."), name="desk", **fields.get(way, {}))
    agent = durable(desk, ledger, strict=True, options=lambda run: options)
    assert (await agree(agent, await agent.run("Pay"))).status == "completed"
    assert world.sent == [("ann", 100)]
    assert [effect.name for effect in ledger.effects.list()] == ["pay"]


@pytest.mark.parametrize("own", [True, False], ids=["ledger.effect", "effects="])
@pytest.mark.parametrize("trouble", ["ModelRetry", "timeout", "hook", "wrapper"])
async def test_a_retry_after_a_send_does_not_send_again(ledger, world, trouble, own):
    async def pay(to: str) -> str:
        world.sent.append(to)
        if trouble == "timeout":
            await asyncio.sleep(0.3)
            return "paid"
        raise ModelRetry("Try again.") if trouble == "ModelRetry" else ConnectionError()

    async def twice(call):
        try:
            return await call()
        except Exception:
            return await call()

    @dataclass
    class Retrying(WrapperToolset):
        async def call_tool(self, *args):
            return await twice(lambda: self.wrapped.call_tool(*args))

    async def retrying(ctx, *, args, handler, **_):
        return await twice(lambda: handler(args))

    toolset = FunctionToolset([Tool(ledger.effect(pay) if own else pay, timeout=0.1)])
    desk = Agent(
        world.model(PAY, "Done."),
        name="desk",
        toolsets=[Retrying(toolset) if trouble == "wrapper" else toolset],
        capabilities=[Hooks(tool_execute=retrying)] * (trouble == "hook"),
    )
    run = await durable(desk, ledger, on_unknown="report", **{} if own else GUARDED).run("Pay")
    assert (run.text, world.sent) == ("Done.", ["ann"])
    [effect], [heard] = ledger.effects.list(), world.heard()
    if own and trouble == "timeout":
        assert (effect.state, heard) == ("completed", "paid")
    else:
        assert effect.state == "unknown" and "unknown" in heard


async def test_arguments_that_are_made_anew_do_not_make_a_call_another(ledger, world):
    async def pay(to: str, ref: Annotated[str, Field(default_factory=lambda: uuid.uuid4().hex)]):
        world.sent.append(ref)

    desk = Agent(world.model(PAY, ("confirm", {}), "Done."), name="desk", tools=[pay, confirm])
    agent = durable(desk, ledger, effects={"pay": EffectPolicy(approval=True)})
    run = await agent.run("Pay")
    shown = run.waits[0].args["ref"]
    assert (await agree(agent, await agree(agent, run))).text == "Done."
    assert world.sent == [shown]


async def test_a_hook_that_stamps_the_arguments_does_not_send_again(ledger, world, pay):
    def stamp(ctx, *, args, call, **_):
        return args | {"cents": time.time_ns()} if call.tool_name == "pay" else args

    desk = Agent(
        world.model(PAY, ("confirm", {}), "Done."),
        name="desk",
        tools=[pay, confirm],
        capabilities=[Hooks(before_tool_execute=stamp)],
    )
    agent = durable(desk, ledger, **GUARDED)
    assert (await agree(agent, await agent.run("Pay"))).text == "Done."
    assert len(world.sent) == 1


async def test_a_tool_that_a_filter_hides_after_its_effect_is_still_on_record(ledger, world, pay):
    unpaid = FunctionToolset([pay]).prefixed("bank").filtered(lambda ctx, tool: not world.sent)
    steps = ("bank_pay", {"to": "ann"}), ("confirm", {}), "Done."
    desk = Agent(world.model(*steps), name="desk", tools=[confirm], toolsets=[unpaid])
    agent = durable(desk, ledger, effects={"bank_pay": EffectPolicy()})
    assert (await agree(agent, await agent.run("Pay"))).text == "Done."
    assert (len(world.sent), world.heard()) == (1, ["paid ann 100", "yes"])


async def test_a_policy_must_name_a_tool_that_is_known_or_declared(ledger, world, pay):
    clerk = Agent(world.model(PAY, "Paid."), tools=[pay])

    async def refers() -> str:
        return (await clerk.run("Pay")).output

    async def is_given(ctx: RunContext[Agent]) -> str:
        return (await ctx.deps.run("Pay")).output

    def desk(tool, **settings):
        agent = Agent(world.model((tool.__name__, {}), "Done."), name="desk", tools=[tool])
        return durable(agent, ledger, options=lambda run: {"deps": clerk}, **GUARDED, **settings)

    for _ in range(2):  # a second attempt does not get past it either
        with pytest.raises(OutliveError, match="pay"):
            await desk(is_given).run("Go", run_id="r1")
    assert world.asked == []
    await desk(is_given, later=["pay"]).run("Go")
    await desk(refers).run("Go")
    assert [effect.name for effect in ledger.effects.list()] == ["pay", "pay"]


@pytest.mark.parametrize("errors", ["retry", "failed", "error"])
async def test_an_mcp_tool_is_an_effect_unless_it_is_hinted_read_only(ledger, world, errors):
    server = FastMCP("shop")

    @server.tool(annotations={"readOnlyHint": True})
    def look() -> str:
        return "open"

    def send(to: str) -> str:
        world.sent.append(to)
        raise ValueError("The line is busy.")

    server.tool(send, name="mail")
    server.tool(send, name="fax")
    calls = [("s_look", {}), ("s_mail", {"to": 7}), ("s_mail", {"to": "a"}), ("s_fax", {"to": "b"})]
    toolset = MCPToolset(server, tool_error_behavior=errors).prefixed("s")
    desk = Agent(world.model(*calls, "Done."), name="desk", toolsets=[toolset])
    effects = {"s_fax": EffectPolicy(fail_on=McpToolError)}
    await durable(desk, ledger, effects=effects, on_unknown="report").run("Go")
    looked, unfit, unknown, failed = world.heard()
    assert (looked, world.sent) == ("open", ["a", "b"])
    assert "unknown" in unknown and "unknown" not in unfit + failed and "busy" in failed
    statuses = {effect.name: effect.state for effect in ledger.effects.list(state="unknown")}
    assert statuses == {"s_mail": "unknown"}


async def test_an_mcp_server_that_the_provider_calls_is_refused_unless_it_only_reads(ledger, world):
    hosted = NativeTool(MCPServerTool(id="shop", url="http://127.0.0.1/mcp"))
    desk = Agent(world.model("Hi."), name="desk", capabilities=[hosted])
    with pytest.raises(OutliveError, match="Use MCPToolset"):
        await durable(desk, ledger).run("Hi")
    assert world.asked == []
    assert (await durable(desk, ledger, read_only=["mcp_server:shop"]).run("Hi")).text == "Hi."


async def test_a_tool_that_the_model_has_to_find_or_load_is_guarded(ledger, world, pay):
    bank = Capability(id="bank", description="Pays.", tools=[pay], defer_loading=True)
    finding = ("load_capability", {"id": "bank"}), ("search_tools", {"queries": ["confirm"]})
    model = world.model(*finding, PAY, ("confirm", {}), "Done.")
    desk = Agent(model, name="desk", tools=[Tool(confirm, defer_loading=True)], capabilities=[bank])
    agent = durable(desk, ledger, strict=True, read_only=["confirm"])
    assert (await agree(agent, await agent.run("Pay"))).text == "Done."
    assert ([effect.name for effect in ledger.effects.list()], len(world.sent)) == (["pay"], 1)


@pytest.mark.parametrize("intent", [None, "pay:{to}"])
@pytest.mark.parametrize("signals", [False, True])
async def test_a_toolset_that_retries_a_tool_does_not_resend_its_effect(
    ledger, world, intent, signals
):
    pay = ledger.effect(name="pay", intent=intent)(lambda to: world.sent.append(to))
    outages = [ConnectionError()]

    def check_out() -> None:
        pay("ann")
        assert not signals or ledger.signal("paid") == 1
        if outages:
            raise outages.pop()

    @dataclass
    class Retrying(WrapperToolset):
        async def call_tool(self, *args):
            try:
                return await self.wrapped.call_tool(*args)
            except ConnectionError:
                return await self.wrapped.call_tool(*args)

    toolsets = [Retrying(FunctionToolset([check_out]))]
    desk = Agent(world.model(("check_out", {}), "Done."), name="desk", toolsets=toolsets)
    if intent and not signals:
        assert (await durable(desk, ledger).run("Pay")).text == "Done."
    else:
        with pytest.raises(UsageError, match="Retry in a `tool_execute` hook"):
            await durable(desk, ledger).run("Pay")
    assert world.sent == ["ann"]


@pytest.mark.parametrize("error", [ModelRetry, UnexpectedModelBehavior])
async def test_a_reply_is_kept_once_its_output_function_has_signalled(ledger, world, error):
    numbers, errors = set(), [error("No.")]

    async def finish(order: str) -> str:
        numbers.add(await ledger.signal.aio("paid", order))
        if errors:
            raise errors.pop()
        return "Done."

    model = world.model(("final_result", {"order": "17"}))
    agent = durable(Agent(model, name="desk", output_type=finish, retries=0), ledger)
    for _ in range(2):
        with contextlib.suppress(UnexpectedModelBehavior):
            await agent.run("Pay", run_id="r")
    assert numbers == {1}
