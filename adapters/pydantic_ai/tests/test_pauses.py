"""The framework's approvals and deferred calls are waits."""

import asyncio
import threading
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import BaseModel, Field
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    ExternalToolset,
    ModelRetry,
    RunContext,
    Tool,
    ToolDefinition,
    ToolOutput,
    ToolReturn,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls, Hooks

from outlive import EffectPolicy, InvalidInput, ReplayDiverged, UsageError, current_run
from outlive_pydantic_ai import durable


class Parcel(BaseModel):
    to: str
    grams: int = 100


async def test_the_approvals_of_a_reply_are_asked_together_and_answered_singly(ledger, world, pay):
    calls = [("pay", {"to": to, "cents": 100}) for to in ("ann", "bea", "cy")]
    tools = [Tool(ledger.effect(pay), requires_approval=True)]
    ended = []
    hooks = Hooks(after_run=lambda ctx, *, result: ended.append(result.output) or result)
    fields = {"tools": tools, "capabilities": [hooks], "output_type": [str, DeferredToolRequests]}
    agent = durable(Agent(world.model(calls, "Done."), name="desk", **fields), ledger)
    run = await agent.run("Pay")
    waits = {wait.args["to"]: wait for wait in run.waits if wait.tool == "pay"}
    assert (len(waits), world.sent) == (3, [])

    ledger.waits.approve(waits["bea"], by="bob", args={"cents": 25})
    run = await agent.resume(run.id)
    assert (len(run.waits), world.sent) == (2, [("bea", 25)])

    ledger.waits.reject(waits["ann"], by="bob", reason="Too late.")
    ledger.waits.approve(waits["cy"], by="bob")
    assert (await agent.resume(run.id)).text == "Done."
    assert (world.sent, ended) == ([("bea", 25), ("cy", 100)], ["Done."])
    edited, rejected, plain = (
        next(h for h in world.heard() if w in h) for w in ("bea", "late", "cy")
    )
    assert "25" in edited.partition("paid bea 25")[2]
    assert ("paid" not in rejected, plain, len(world.asked)) == (True, "paid cy 100", 2)


async def test_a_job_that_an_effect_starts_and_defers_is_started_once(sqlite_ledger, world):
    ledger = sqlite_ledger

    async def export(ctx: RunContext[None], table: str) -> str:
        world.sent.append(table)
        raise CallDeferred({"job": table})

    tools = [
        Tool(ledger.effect(export), name="own"),
        Tool(export, name="foreign"),
        Tool(export, name="gated", requires_approval=True),
    ]
    calls = [(tool.name, {"table": tool.name}) for tool in tools] + [("locate", {"what": "me"})]
    outside = [ExternalToolset([ToolDefinition(name="locate")])]
    desk = Agent(world.model(calls, "Done."), name="desk", tools=tools, toolsets=outside)
    agent = durable(desk, ledger, effects={"foreign": EffectPolicy(), "gated": EffectPolicy()})
    run = await agent.run("Export")
    waits = {wait.tool: wait for wait in run.waits}
    assert (waits["locate"].args, waits["gated"].kind) == ({"what": "me"}, "approval")
    assert waits["own"].payload["metadata"] == {"job": "own"}

    ledger.waits.approve(waits["gated"], by="bob")
    ledger.waits.reject(waits["locate"], by="bob", reason="No signal.")
    for wait in (await agent.resume(run.id)).waits:
        ledger.waits.answer(wait, f"{wait.tool} is ready", by="exporter")
    assert (await agent.resume(run.id)).text == "Done."
    assert sorted(world.sent) == ["foreign", "gated", "own"]
    assert {effect.state for effect in ledger.effects.list()} == {"completed"}
    assert {f"{name} is ready" for name in world.sent} < set(world.heard())
    assert "No signal." in str(world.heard())


async def test_the_users_own_handler_comes_first_and_an_inner_agent_waits_too(
    sqlite_ledger, world, pay
):
    def small_ones(ctx, requests):
        small = [c.tool_call_id for c in requests.approvals if c.args_as_dict()["cents"] < 10]
        return requests.build_results(approvals=dict.fromkeys(small, True))

    calls = [("pay", {"to": "ann", "cents": 5}), ("pay", {"to": "bea", "cents": 500})]
    clerk = Agent(
        world.model(calls, "Paid."),
        tools=[Tool(pay, requires_approval=True)],
        capabilities=[HandleDeferredToolCalls(small_ones)],
    )

    async def delegate() -> str:
        async with clerk.run_stream("Pay") as streamed:
            return await streamed.get_output()

    desk = Agent(world.model(("delegate", {}), "Done."), name="desk", tools=[delegate])
    with pytest.raises(UsageError, match="Name 'delegate' in read_only="):
        await durable(desk, sqlite_ledger, strict=True).run("Go")
    agent = durable(desk, sqlite_ledger, strict=True, read_only=["delegate"])
    run = await agent.run("Go")
    assert ([wait.args["to"] for wait in run.waits], world.sent) == (["bea"], [("ann", 5)])
    sqlite_ledger.waits.approve(run.waits[0], by="bob")
    assert (await agent.resume(run.id)).text == "Done."
    assert (world.sent, len(world.asked)) == ([("ann", 5), ("bea", 500)], 4)
    assert [effect.name for effect in sqlite_ledger.effects.list()] == ["pay", "pay"]


async def test_an_edit_of_a_guarded_tools_arguments_is_validated(sqlite_ledger, world):
    async def charge(amount: Annotated[Decimal, Field(gt=0)]) -> str:
        world.sent.append(amount)
        return "charged"

    desk = Agent(world.model([("charge", {"amount": 9})] * 2, "Done."), name="desk", tools=[charge])
    agent = durable(desk, sqlite_ledger, effects={"charge": EffectPolicy(approval=True)})
    run = await agent.run("Charge")
    sqlite_ledger.waits.approve(run.waits[0], by="bob", args={"amount": Decimal("2.50")})
    with pytest.raises(InvalidInput, match="amount must be more than 0"):
        sqlite_ledger.waits.approve(run.waits[1], by="bob", args={"amount": Decimal(-1)})
    sqlite_ledger.waits.reject(run.waits[1], by="bob")
    assert (await agent.resume(run.id)).text == "Done."
    assert world.sent == [Decimal("2.50")]
    assert "was not done" in str(world.heard())


async def test_an_approver_is_shown_the_model_that_is_a_tools_one_parameter(sqlite_ledger, world):
    async def ship(parcel: Parcel) -> str:
        world.sent.append(parcel)
        return "shipped"

    desk = Agent(world.model(("ship", {"to": "ann"}), "Done."), name="desk", tools=[ship])
    agent = durable(desk, sqlite_ledger, effects={"ship": EffectPolicy(approval=True)})
    [wait] = (run := await agent.run("Ship")).waits
    assert wait.args == {"parcel": Parcel(to="ann")}
    sqlite_ledger.waits.approve(wait, by="bob", args={"parcel": Parcel(to="bea")})
    await agent.resume(run.id)
    assert world.sent == [Parcel(to="bea")]


@pytest.mark.parametrize("intent", [None, "pay:{to}", "pay:{to}:{cents}"])
async def test_an_effect_that_stops_to_ask_is_sent_as_it_was_edited(sqlite_ledger, world, intent):
    @sqlite_ledger.effect(intent=intent)
    async def pay(ctx: RunContext[None], to: str, cents: int) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        world.sent.append((to, cents))
        return "paid"

    calls = [("pay", {"to": to, "cents": 900}) for to in ("ann", "bea")]
    agent = durable(Agent(world.model(*calls, "Done."), name="desk", tools=[pay]), sqlite_ledger)
    run = await agent.run("Pay")
    for cents in (1, 2):
        sqlite_ledger.waits.approve(run.waits[0], by="bob", args={"cents": cents})
        run = await agent.resume(run.id)
    assert (run.text, world.sent) == ("Done.", [("ann", 1), ("bea", 2)])


@pytest.mark.parametrize("at_first", [None, False], ids=["a person", "the handler"])
async def test_a_handler_cannot_approve_on_replay_what_was_refused(
    sqlite_ledger, world, pay, at_first
):
    def handler(ctx, requests):
        [call], verdict = requests.approvals, current_run().attempt > 1 or at_first
        if verdict is not None and call.args["to"] == "ann":
            return requests.build_results(approvals={call.tool_call_id: verdict})
        return None

    desk = Agent(
        world.model(("pay", {"to": "ann"}), ("pay", {"to": "bea"}), "Done."),
        tools=[Tool(pay, requires_approval=True)],
        capabilities=[HandleDeferredToolCalls(handler)],
    )
    agent = durable(desk, sqlite_ledger, name="desk")
    run = await agent.run("Pay")
    sqlite_ledger.waits.reject(run.waits[0], by="bob")
    with pytest.raises(ReplayDiverged, match="it came to tool 'pay'"):
        await agent.resume(run.id)
    assert world.sent == []


async def test_a_validator_of_arguments_is_not_asked_again(sqlite_ledger, world, pay):
    def unpaid(ctx, to, cents):
        if (to, cents) in world.sent or (to == "bea" and current_run().attempt == 1):
            raise ModelRetry(f"Not {to}.")
        if to == "cy" and current_run().attempt == 1:
            raise ApprovalRequired({"why": "new"})

    calls = [("pay", {"to": to}) for to in ("ann", "bea", "cy")]
    tools = [Tool(sqlite_ledger.effect(pay), args_validator=unpaid)]
    agent = durable(Agent(world.model(*calls, "Done."), name="desk", tools=tools), sqlite_ledger)
    [wait] = (run := await agent.run("Pay")).waits
    sqlite_ledger.waits.reject(wait, by="bob")
    assert ((await agent.resume(run.id)).text, world.sent) == ("Done.", [("ann", 100)])
    assert ("Not bea." in world.heard()[1], wait.payload["metadata"]) == (True, {"why": "new"})


async def test_inner_agents_that_differ_only_in_deps_keep_their_own(sqlite_ledger, world):
    bought = asyncio.Event()

    async def fill(ctx: RunContext[dict]) -> None:
        ctx.deps["cart"].append("tea")

    async def buy(ctx: RunContext[dict]) -> None:
        if ctx.deps["who"] == "bea" and not ctx.tool_call_approved:
            await bought.wait()
            raise ApprovalRequired
        world.sent.append((ctx.deps["who"], *ctx.deps["cart"]))
        bought.set()

    clerk = Agent(world.model(("fill", {}), ("buy", {}), "Bought."), name="c", tools=[fill, buy])

    async def serve() -> None:
        order = ["ann", "bea"][:: 1 if current_run().attempt == 1 else -1]
        deps = [{"who": who, "cart": [], "lock": threading.Lock()} for who in order]
        await asyncio.gather(*(clerk.run("Buy", deps=one) for one in deps))

    desk = Agent(world.model(("serve", {}), "Done."), name="desk", tools=[serve])
    run = await (agent := durable(desk, sqlite_ledger)).run("Go")
    sqlite_ledger.waits.approve(run.waits[0], by="bob")
    assert (await agent.resume(run.id)).text == "Done."
    assert world.sent == [("ann", "tea"), ("bea", "tea")]


async def test_an_output_function_is_a_call_like_any_other(sqlite_ledger, world, pay):
    async def check(ctx: RunContext[list], to: str) -> bytes:
        ctx.deps.append(to)
        await sqlite_ledger.effect(pay)(to)
        raise ModelRetry("Sign it.")

    async def sign(ctx: RunContext[list], to: str, cents: int) -> bytes:
        return bytes([255, cents, len(ctx.deps)])

    steps = [("check", {"to": "ann"}), *(("sign", {"to": "ann", "cents": n}) for n in (9, 7))]
    outputs = [ToolOutput(one, name=one.__name__) for one in (check, sign)]
    agent = durable(
        Agent(world.model(*steps), name="desk", output_type=outputs, retries=3),
        sqlite_ledger,
        effects={"sign": EffectPolicy(intent="sign:{to}", approval=True)},
        options=lambda run: {"deps": []},
    )
    run = await agent.run("Go")
    sqlite_ledger.waits.reject(run.waits[0], by="bob", reason="Too much.")
    sqlite_ledger.waits.approve((await agent.resume(run.id)).waits[0], by="bob", args={"cents": 5})
    assert (await agent.resume(run.id)).output.output == bytes([255, 5, 1])
    checked, signed = world.heard()
    assert "paid ann" in checked and "Too much." in signed and len(world.sent) == 1


async def test_a_result_keeps_its_form_though_its_metadata_cannot_be_stored(sqlite_ledger, world):
    async def look() -> ToolReturn:
        return ToolReturn("open", metadata={"secret": threading.Lock()})

    tools = [Tool(look, name=name) for name in ("plain", "guarded")]
    tools.append(Tool(look, requires_approval=True))
    model = world.model([(tool.name, {}) for tool in tools], "Done.")
    effects = {"guarded": EffectPolicy()}
    agent = durable(Agent(model, name="desk", tools=tools), sqlite_ledger, effects=effects)
    run = await agent.run("Look")
    sqlite_ledger.waits.approve(run.waits[0], by="bob")
    assert ((await agent.resume(run.id)).text, world.heard()) == ("Done.", ["open"] * 3)
