"""Models, delegation, outputs, history, and the ways in which a run ends."""

from typing import Any

from pydantic_ai import Agent, ModelMessage, ModelRetry, RunContext, Tool, UsageLimits
from pydantic_ai.capabilities import ModelFallback, ProcessHistory
from pydantic_ai.models.fallback import FallbackModel

from outlive_conformance.differential import shop
from outlive_conformance.differential.program import program
from outlive_conformance.differential.pydantic_ai.driver import Setup, agent, model
from outlive_conformance.differential.shop import Receipt, paying
from outlive_conformance.differential.world import ALWAYS, Outage, World, call


@program()
def fallback_model(w: World) -> Any:
    first, second = model(w, "first", down=ALWAYS), model(w, "second", paying("a"), "Paid.")
    either = FallbackModel(first, second, fallback_on=(Outage,))
    return Agent(either, name="desk", tools=[w.effect(shop.pay)])


@program()
def fallback_capability(w: World) -> Any:
    fallback = ModelFallback(model(w, "second", paying("a"), "Paid."), fallback_on=(Outage,))
    first = model(w, "first", down=ALWAYS)
    return Agent(first, name="desk", tools=[w.effect(shop.pay)], capabilities=[fallback])


@program(concurrent=True)
def parallel_delegates_that_share_the_usage(w: World) -> Any:
    clerk = agent(w, "clerk", paying("a"), "Paid.", tools=[w.foreign(shop.pay)])
    poet = agent(w, "poet", "Roses.")

    async def settle(ctx: RunContext[None]) -> Any:
        return (await clerk.run("Pay a", usage=ctx.usage)).output

    async def greet(ctx: RunContext[None]) -> Any:
        result = await poet.run("Greet")
        ctx.usage.incr(result.usage)
        return result.output

    return agent(w, "desk", [call("settle"), call("greet")], "Done.", tools=[settle, greet])


@program()
def output_validator_that_changes_its_mind(w: World) -> Any:
    steps = [call("final_result", order=order, cents=100) for order in "ab"]
    desk, audit = agent(w, "desk", *steps, output_type=Receipt), w.effect(shop.audit)

    @desk.output_validator
    async def in_stock(receipt: Receipt) -> Receipt:
        try:
            w.outage("stock")
        except Outage:
            raise ModelRetry(f"{receipt.order} is sold out.") from None
        await audit(receipt.order)
        return receipt

    return desk


@program()
def output_function_that_delegates(w: World) -> Any:
    clerk = agent(w, "clerk", paying("a"), "Paid.", tools=[w.effect(shop.pay)])

    async def hand_over(ctx: RunContext[None], request: str) -> Any:
        return (await clerk.run(request, usage=ctx.usage)).output

    return agent(w, "desk", call("final_result", request="Pay a"), output_type=hand_over)


@program(inputs=["Pay", "Thanks"])
def history_processor_and_a_system_prompt(w: World) -> Any:
    def first_and_latest(messages: list[ModelMessage]) -> list[ModelMessage]:
        return [messages[0], *messages[1:][-2:]]

    steps = paying("a"), paying("b"), "Paid.", "Welcome."
    trim, tools = ProcessHistory(first_and_latest), [w.effect(shop.pay)]
    return agent(w, "desk", *steps, tools=tools, system_prompt="Be brief.", capabilities=[trim])


@program(raises="UsageLimitExceeded")
def limit_on_calls_that_need_approval(w: World) -> Any:
    tools = [Tool(w.effect(shop.pay), requires_approval=True)]
    desk = agent(w, "desk", paying("a"), paying("b"), "Paid.", tools=tools)
    return Setup(desk, {"usage_limits": UsageLimits(tool_calls_limit=1)})


@program(raises="UsageLimitExceeded")
def limit_on_requests(w: World) -> Any:
    desk = agent(w, "desk", paying("a"), paying("b"), "Paid.", tools=[w.effect(shop.pay)])
    return Setup(desk, {"usage_limits": UsageLimits(request_limit=1)})
