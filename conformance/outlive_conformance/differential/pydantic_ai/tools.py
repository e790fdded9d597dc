"""Tools, toolsets, hooks, and what they do to the run besides returning."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from pydantic_ai import (
    ApprovalRequired,
    CallDeferred,
    ExternalToolset,
    FunctionToolset,
    ModelRetry,
    RunContext,
    Tool,
    ToolDefinition,
    ToolFailed,
    ToolReturn,
)
from pydantic_ai.capabilities import Hooks

from outlive_conformance.differential import shop
from outlive_conformance.differential.program import program
from outlive_conformance.differential.pydantic_ai.driver import Setup, agent
from outlive_conformance.differential.shop import QUOTE, Quote, paying
from outlive_conformance.differential.world import Outage, World, call


@dataclass
class Cart:
    price: Decimal = Decimal(100)
    paid: list[str] = field(default_factory=list)


@program()
def deps_and_dynamic_instructions(w: World) -> Any:
    pay = w.effect(shop.pay)

    async def settle(ctx: RunContext[Cart], order: str) -> Any:
        ctx.deps.paid.append(order)
        ctx.deps.price -= 1
        return await pay(order, int(ctx.deps.price))

    def instructions(ctx: RunContext[Cart]) -> str:
        return f"{ctx.deps!r}. {ctx.usage.total_tokens} tokens, {ctx.usage.tool_calls} calls."

    steps = call("settle", order="a"), call("settle", order="b"), "Paid."
    desk = agent(w, "desk", *steps, tools=[settle], instructions=instructions, deps_type=Cart)
    return Setup(desk, {"deps": Cart()})


@program()
def retries_and_failures_that_the_model_hears(w: World) -> Any:
    def by_card(ctx: RunContext[None], order: str) -> str:
        try:
            w.outage("cards", 2)
        except Outage:
            raise (ToolFailed if ctx.retry else ModelRetry)("Cards are down.") from None
        return "Paid by card."

    steps = (
        call("by_card", order="a"),
        call("by_card", order="a"),
        call("pay"),
        paying("a"),
        "Paid.",
    )
    return agent(w, "desk", *steps, tools=[by_card, w.foreign(shop.pay)])


@program()
def error_hook_that_pays_by_other_means(w: World) -> Any:
    pay, hooks = w.effect(shop.pay), Hooks[None]()

    async def by_card() -> Any:
        w.outage("cards")
        return await pay("by card", 100)

    @hooks.on.tool_execute_error
    async def by_invoice(ctx: RunContext[None], *, error: Exception, **_: Any) -> Any:
        return await pay(f"by invoice, after {type(error).__name__}", 100)

    return agent(w, "desk", call("by_card"), "Paid.", tools=[by_card], capabilities=[hooks])


@program(concurrent=True)
def typed_results_and_messages_that_tools_enqueue(w: World) -> Any:
    hooks = Hooks[None]()

    @w.watched
    def quote() -> Quote:
        return QUOTE

    async def terms(ctx: RunContext[None]) -> ToolReturn:
        ctx.enqueue("Mind the terms.")
        return ToolReturn(("net", 30), content="See the small print.", metadata={"by": QUOTE.until})

    @hooks.on.after_tool_execute
    async def double(ctx: RunContext[None], *, result: Any, **_: Any) -> Any:
        return result.price * 2 if isinstance(result, Quote) else result

    steps = [call("quote"), call("terms")], "Quoted."
    return agent(w, "desk", *steps, tools=[quote, terms], capabilities=[hooks])


@program(concurrent=True)
def audit_in_the_hooks_of_parallel_calls(w: World) -> Any:
    audit, hooks = w.effect(shop.audit), Hooks[None]()

    @hooks.on.before_tool_execute
    async def note(ctx: RunContext[None], *, args: Any, **_: Any) -> Any:
        await audit(str(args))
        return args

    steps = [call("look_up", order="a"), call("look_up", order="b")], "Done."
    return agent(w, "desk", *steps, tools=[w.watched(shop.look_up)], capabilities=[hooks])


@program()
def hook_that_calls_its_handler_twice(w: World) -> Any:
    hooks = Hooks[None]()

    @hooks.on.tool_execute
    async def split(ctx: RunContext[None], *, args: Any, handler: Any, **_: Any) -> Any:
        return [await handler(args | {"cents": cents}) for cents in (60, 40)]

    return agent(w, "desk", paying("a"), "Paid.", tools=[w.foreign(shop.pay)], capabilities=[hooks])


@program()
def tool_that_hides_itself(w: World) -> Any:
    pay = w.effect(shop.pay)

    async def once(order: str) -> Any:
        return await pay(order, 100)

    async def unpaid(ctx: RunContext[None], tool: ToolDefinition) -> ToolDefinition | None:
        return None if w.noted("sent") else tool

    return agent(w, "desk", call("once", order="a"), "Paid.", tools=[Tool(once, prepare=unpaid)])


@program()
def dynamic_toolset_under_a_prefix(w: World) -> Any:
    steps = call("shop_look_up", order="a"), call("shop_pay", order="a", cents=5), "Paid."
    desk = agent(w, "desk", *steps)
    tools: list[Any] = [w.watched(shop.look_up), w.effect(shop.pay)]

    @desk.toolset
    def so_far(ctx: RunContext[None]) -> Any:
        return FunctionToolset(tools[: ctx.run_step]).prefixed("shop")

    return desk


@program(concurrent=True)
def approvals_of_each_kind_in_one_reply(w: World) -> Any:
    pay = w.effect(shop.pay)

    async def large(ctx: RunContext[None], order: str, cents: int) -> Any:
        if cents > 50 and not ctx.tool_call_approved:
            raise ApprovalRequired({"cents": cents})
        return await pay(order, cents)

    calls = [
        call("large", order="a", cents=100),
        call("large", order="b", cents=5),
        call("mail", to="ann", body="Paid"),
        call("audit", line="Paid"),
    ]
    tools = [large, Tool(w.effect(shop.mail), requires_approval=True)]
    gated = FunctionToolset[None]([w.foreign(shop.audit)]).approval_required()
    return agent(w, "desk", calls, "Paid.", tools=tools, toolsets=[gated])


@program(answer={"state": "shipped"})
def deferred_and_external_calls(w: World) -> Any:
    pay = w.effect(shop.pay)

    async def ship(order: str) -> str:
        raise CallDeferred({"receipt": await pay(order, 100)})

    outside = ExternalToolset([ToolDefinition(name="locate")])
    steps = [call("ship", order="a"), call("locate")], "Shipped."
    return agent(w, "desk", *steps, tools=[ship], toolsets=[outside])


@program()
def plan(w: World) -> Any:
    @w.watched
    def prepare() -> str:
        w.plan()
        return "Planned."

    steps = call("prepare"), paying("a"), "Paid."
    return agent(w, "desk", *steps, tools=[prepare, w.foreign(shop.pay)], instructions="Be brief.")
