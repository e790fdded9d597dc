"""Handoffs, agents as tools, guardrails, and the ways in which a run ends."""

from typing import Any

from agents import (
    GuardrailFunctionOutput,
    ModelRetrySettings,
    ModelSettings,
    RunConfig,
    Runner,
    ToolsToFinalOutputResult,
    function_tool,
    handoff,
    input_guardrail,
    output_guardrail,
)
from agents.extensions.handoff_filters import remove_all_tools

from outlive_conformance.differential import shop
from outlive_conformance.differential.openai_agents.driver import Setup, agent
from outlive_conformance.differential.program import program
from outlive_conformance.differential.shop import Receipt, paying
from outlive_conformance.differential.world import Outage, World, call

_OWN_RUNNER = "The program hands this agent to `Runner.run` itself, so `durable` never wires it."


def payer(w: World, name: str = "desk", last: str = "Paid.", **fields: Any) -> Any:
    return agent(w, name, paying("a"), last, tools=[function_tool(w.effect(shop.pay))], **fields)


@program()
def handoff_with_input_and_a_filter(w: World) -> Any:
    seen: dict[str, Any] = {"orders": []}

    def note(ctx: Any, receipt: Receipt) -> None:
        w.count("on-handoff")
        ctx.context["orders"].append(receipt.order)

    over = handoff(
        payer(w, "billing"), on_handoff=note, input_type=Receipt, input_filter=remove_all_tools
    )
    desk = agent(w, "desk", call("transfer_to_billing", order="a", cents=100), handoffs=[over])
    return Setup(desk, {"context": seen})


@program(inputs=["Pay", "Thanks"])
def handoff_and_back_with_nested_history(w: World) -> Any:
    desk = agent(w, "desk", call("transfer_to_billing"), "Done.", "Welcome.")
    tools = [function_tool(w.foreign(shop.pay))]
    billing = agent(w, "billing", paying("a"), call("transfer_to_desk"), tools=tools)
    desk.handoffs, billing.handoffs = [billing], [desk]
    return Setup(desk, {"run_config": RunConfig(nest_handoff_history=True)})


@program()
def agent_as_tool_with_an_extractor(w: World) -> Any:
    async def receipts(result: Any) -> str:
        return str([item.output for item in result.new_items if hasattr(item, "output")])

    clerk = payer(w, "clerk").as_tool("clerk", "Pays.", custom_output_extractor=receipts)
    return agent(w, "desk", call("clerk", input="Pay a"), "Done.", tools=[clerk])


@program(concurrent=True)
def agents_as_parallel_tools(w: World) -> Any:
    tools = [payer(w, "clerk").as_tool("clerk", ""), agent(w, "poet", "Hi.").as_tool("poet", "")]
    steps = [call("clerk", input="Pay a"), call("poet", input="Greet")], "Done."
    return agent(w, "desk", *steps, tools=tools)


@program()
def approval_inside_an_agent_tool(w: World) -> Any:
    tools = [function_tool(w.effect(shop.pay), needs_approval=True)]
    clerk = agent(w, "clerk", paying("a"), "Paid.", tools=tools).as_tool("clerk", "Pays.")
    return agent(w, "desk", call("clerk", input="Pay a"), "Done.", tools=[clerk])


@program(unseen={"clerk": _OWN_RUNNER})
def runner_inside_a_tool(w: World) -> Any:
    clerk = payer(w, "clerk")

    @function_tool
    async def delegate(request: str) -> str:
        return str((await Runner.run(clerk, request)).final_output)

    return agent(w, "desk", call("delegate", request="Pay a"), "Done.", tools=[delegate])


@program(unseen={"gate": _OWN_RUNNER, "censor": _OWN_RUNNER})
def guardrails_that_ask_a_model(w: World) -> Any:
    gate, censor = agent(w, "gate", "fine"), agent(w, "censor", "clean")

    @input_guardrail(run_in_parallel=False)
    async def on_topic(ctx: Any, agent: Any, input: Any) -> GuardrailFunctionOutput:
        verdict = (await Runner.run(gate, "Is it on topic?")).final_output
        return GuardrailFunctionOutput(Receipt(order=verdict, cents=0), verdict != "fine")

    @output_guardrail
    async def polite(ctx: Any, agent: Any, output: Any) -> GuardrailFunctionOutput:
        verdict = (await Runner.run(censor, output)).final_output
        return GuardrailFunctionOutput(verdict, verdict != "clean")

    return payer(w, input_guardrails=[on_topic], output_guardrails=[polite])


@program(raises="OutputGuardrailTripwireTriggered")
def output_guardrail_that_trips(w: World) -> Any:
    @output_guardrail
    def no_cards(ctx: Any, agent: Any, output: str) -> GuardrailFunctionOutput:
        return GuardrailFunctionOutput(None, "4111" in output)

    return payer(w, last="Paid with 4111.", output_guardrails=[no_cards])


@program()
def structured_output_with_forced_tool_use(w: World) -> Any:
    settings = ModelSettings(tool_choice="required")
    last = '{"order": "a", "cents": 100}'
    return payer(w, last=last, output_type=Receipt, model_settings=settings)


@program()
def tool_use_behavior_that_reads_an_object(w: World) -> Any:
    @function_tool
    @w.watched
    def bill(order: str) -> Receipt:
        return Receipt(order=order, cents=100)

    def stop_when_paid(ctx: Any, results: list[Any]) -> ToolsToFinalOutputResult:
        output = results[0].output
        if results[0].tool.name == "bill":
            return ToolsToFinalOutputResult(output.cents == 0, "Nothing is due.")
        return ToolsToFinalOutputResult(True, f"Paid {output['cents']}.")

    tools = [bill, function_tool(w.effect(shop.pay))]
    steps = call("bill", order="a"), paying("a")
    return agent(w, "desk", *steps, tools=tools, tool_use_behavior=stop_when_paid)


@program(raises="MaxTurnsExceeded")
def turn_limit(w: World) -> Any:
    desk = agent(w, "desk", paying("a"), tools=[function_tool(w.foreign(shop.pay))])
    return Setup(desk, {"max_turns": 2})


@program()
def turn_limit_with_a_handler(w: World) -> Any:
    def give_up(data: Any) -> str:
        w.count("max-turns")
        return f"Gave up after {len(data.run_data.new_items)} items."

    return Setup(payer(w), {"max_turns": 1, "error_handlers": {"max_turns": give_up}})


@program()
def model_retries(w: World) -> Any:
    retry = ModelRetrySettings(
        max_retries=2,
        backoff={"initial_delay": 0, "jitter": False},
        policy=lambda context: isinstance(context.error, Outage),
    )
    return payer(w, down=1, model_settings=ModelSettings(retry=retry))


@program(inputs=["Pay", "Thanks"])
def filters_that_trim_the_history(w: World) -> Any:
    def recent(history: list[Any], new: list[Any]) -> list[Any]:
        return history[-1:] + new

    def stamp(data: Any) -> Any:
        w.count("filter")
        data.model_data.instructions = f"{len(data.model_data.input)} items"
        return data.model_data

    config = RunConfig(session_input_callback=recent, call_model_input_filter=stamp)
    return Setup(payer(w), {"run_config": config})
