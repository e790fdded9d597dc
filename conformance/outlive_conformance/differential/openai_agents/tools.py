"""Tools, hooks, and what they do to the context."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from agents import (
    AgentHooks,
    RunConfig,
    RunContextWrapper,
    RunHooks,
    ToolExecutionConfig,
    ToolGuardrailFunctionOutput,
    ToolOutputText,
    function_tool,
    tool_input_guardrail,
    tool_output_guardrail,
)

from outlive_conformance.differential import shop
from outlive_conformance.differential.openai_agents.agents import payer
from outlive_conformance.differential.openai_agents.driver import Setup, agent
from outlive_conformance.differential.program import program
from outlive_conformance.differential.shop import QUOTE, Quote, paying
from outlive_conformance.differential.world import World, call


@dataclass
class Cart:
    price: Decimal = Decimal(100)
    paid: list[str] = field(default_factory=list)


def _settle(w: World, **options: Any) -> Any:
    pay = w.effect(shop.pay)

    async def settle(ctx: RunContextWrapper[Cart], order: str) -> Any:
        ctx.context.paid.append(order)
        ctx.context.price -= 1
        return await pay(order, int(ctx.context.price))

    return function_tool(settle, **options)


def _with_cart(desk: Any, **options: Any) -> Setup:
    return Setup(desk, {"context": Cart(), **options}, keep=("price", "paid"))


@program()
def context_and_dynamic_instructions(w: World) -> Any:
    def instructions(ctx: RunContextWrapper[Cart], agent: Any) -> str:
        return f"Paid: {ctx.context.paid}. Price: {ctx.context.price!r}. {ctx.usage.total_tokens}"

    steps = call("settle", order="a"), call("settle", order="b"), "Paid."
    return _with_cart(agent(w, "desk", *steps, tools=[_settle(w)], instructions=instructions))


@program()
def hooks_that_change_the_context(w: World) -> Any:
    class Discounts(RunHooks[Cart]):
        async def on_agent_start(self, context: Any, agent: Any) -> None:
            w.count("agent-start")
            context.context.price -= 10

        async def on_llm_end(self, context: Any, agent: Any, response: Any) -> None:
            w.count("llm-end")

        async def on_tool_end(self, context: Any, agent: Any, tool: Any, result: Any) -> None:
            context.context.price -= result["cents"] // 10

        async def on_agent_end(self, context: Any, agent: Any, output: Any) -> None:
            w.count("agent-end")

    desk = agent(w, "desk", call("settle", order="a"), "Paid.", tools=[_settle(w)])
    return _with_cart(desk, hooks=Discounts())


@program(concurrent=True)
def audit_in_a_tool_hook(w: World) -> Any:
    audit = w.effect(shop.audit)

    class Audit(AgentHooks[Any]):
        async def on_tool_start(self, context: Any, agent: Any, tool: Any) -> None:
            await audit(context.tool_arguments)

    steps = [call("look_up", order="a"), call("look_up", order="b")], "Done."
    return agent(w, "desk", *steps, tools=[function_tool(w.watched(shop.look_up))], hooks=Audit())


@program()
def tool_that_disables_itself(w: World) -> Any:
    def unpaid(ctx: Any, agent: Any) -> bool:
        return not w.noted("sent")

    tools = [function_tool(w.effect(shop.pay), is_enabled=unpaid)]
    return agent(w, "desk", paying("a"), "Paid.", tools=tools)


@program(concurrent=True)
def parallel_calls_of_which_one_needs_approval(w: World) -> Any:
    async def large(ctx: Any, args: dict[str, Any], call_id: str) -> bool:
        return bool(args["cents"] > 50)

    tools = [function_tool(w.effect(shop.pay), needs_approval=large)]
    return agent(w, "desk", [paying("a"), paying("b", 5)], "Paid.", tools=tools)


@program()
def tool_guardrails_before_an_approval(w: World) -> Any:
    @tool_input_guardrail
    def no_b(data: Any) -> ToolGuardrailFunctionOutput:
        w.count("input-guardrail")
        if '"b"' in data.context.tool_arguments:
            return ToolGuardrailFunctionOutput.reject_content("Order b is blocked.")
        return ToolGuardrailFunctionOutput.allow()

    @tool_output_guardrail
    def hide(data: Any) -> ToolGuardrailFunctionOutput:
        return ToolGuardrailFunctionOutput.reject_content(f"Paid {data.output['cents']}.")

    pay = function_tool(
        w.effect(shop.pay),
        needs_approval=True,
        tool_input_guardrails=[no_b],
        tool_output_guardrails=[hide],
    )
    early = ToolExecutionConfig(pre_approval_tool_input_guardrails=True)
    desk = agent(w, "desk", paying("b"), paying("a"), "Paid.", tools=[pay])
    return Setup(desk, {"run_config": RunConfig(tool_execution=early)})


@program()
def tool_errors_that_the_model_hears(w: World) -> Any:
    def explain(ctx: RunContextWrapper[Cart], error: Exception) -> str:
        ctx.context.price -= 5
        return f"{type(error).__name__}: use an invoice."

    @function_tool(failure_error_function=explain)
    def by_card(order: str) -> str:
        w.outage("cards")
        return "Paid by card."

    steps = call("by_card", order="a"), call("settle"), call("settle", order="a"), "Paid."
    return _with_cart(agent(w, "desk", *steps, tools=[by_card, _settle(w)]))


@program()
def tool_with_a_fallback_inside(w: World) -> Any:
    pay = w.effect(shop.pay)

    async def by_card() -> Any:
        w.outage("cards")
        return await pay("by card", 100)

    @function_tool(failure_error_function=None)
    async def checkout() -> Any:
        try:
            return await w.step("card", by_card)
        except ConnectionError:
            return await pay("by invoice", 100)

    return agent(w, "desk", call("checkout"), "Paid.", tools=[checkout])


@program(concurrent=True)
def typed_results_and_custom_data(w: World) -> Any:
    @function_tool(custom_data_extractor=lambda data: {"twice": str(data.output.price * 2)})
    @w.watched
    def quote() -> Quote:
        return QUOTE

    @function_tool
    def terms() -> list[ToolOutputText]:
        return [ToolOutputText(text="Net 30.")]

    return agent(w, "desk", [call("quote"), call("terms")], "Quoted.", tools=[quote, terms])


@program()
def audit_when_the_agent_ends(w: World) -> Any:
    audit = w.effect(shop.audit)

    class Audit(RunHooks[Any]):
        async def on_agent_end(self, context: Any, agent: Any, output: Any) -> None:
            await audit(f"{output} {context.usage.total_tokens}")

    return Setup(payer(w), {"hooks": Audit()})


@program()
def plan(w: World) -> Any:
    @function_tool
    @w.watched
    def prepare() -> str:
        w.plan()
        return "Planned."

    tools = [prepare, function_tool(w.foreign(shop.pay))]
    steps = call("prepare"), paying("a"), "Paid."
    return agent(w, "desk", *steps, tools=tools, instructions="Be brief.")
