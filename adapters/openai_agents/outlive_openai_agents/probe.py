"""The trial run that an untested release of the SDK has to pass."""

from collections.abc import Callable
from typing import Any

from agents import (
    Agent,
    RunConfig,
    RunContextWrapper,
    ShellTool,
    Tool,
    function_tool,
    input_guardrail,
)
from agents import GuardrailFunctionOutput as Verdict
from openai.types.responses import ResponseFunctionShellToolCall

from outlive import Durable, EffectPolicy
from outlive.adapter import Probe


def program(probe: Probe, durable: Callable[..., Durable]) -> Durable:
    from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

    probe.streamed = True

    def model(seam: str, *replies: list[Any]) -> ScriptedModel:
        asked = probe.mark(seam)

        def first(call: object) -> ModelStep:
            asked()
            return ModelStep(output=replies[0])

        return ScriptedModel([ModelStep.respond(first), *replies[1:]])

    def calls(*names: str) -> list[Any]:
        return [function_call(name, {"input": "Go."}, call_id=name) for name in names]

    def tool(name: str, seam: str) -> Tool:
        ran = probe.mark(seam, guarded=True)

        async def body(input: str) -> None:
            ran()

        return function_tool(body, name_override=name)

    late, checked = tool("late", "Agent.get_all_tools"), probe.mark("InputGuardrail.run")

    class Listing(Agent[Any]):
        """Its last tool appears as those of an MCP server do."""

        async def get_all_tools(self, run_context: RunContextWrapper[Any]) -> list[Tool]:
            return [*await super().get_all_tools(run_context), late]

    @input_guardrail
    async def check(context: Any, agent: Any, input: Any) -> Verdict:
        checked()
        return Verdict(None, False)

    @function_tool
    async def pause(input: str) -> str:
        return await probe.pause()

    ran = probe.mark("ShellTool.executor", guarded=True)

    def shell(request: object) -> str:
        ran()
        return "Done."

    command = ResponseFunctionShellToolCall.construct(
        type="shell_call", id="sh", call_id="sh", status="completed", action={"commands": ["go"]}
    )
    done = [assistant_message("Done.")]
    inner = Agent(
        name="inner",
        model=model("Agent.as_tool", calls("nested"), done),
        tools=[tool("nested", "the tools of Agent.as_tool")],
    )
    outer = Listing(
        name="outer",
        model=model("Agent.model", [*calls("pay", "late", "ask"), command], calls("pause"), done),
        tools=[
            tool("pay", "FunctionTool.on_invoke_tool"),
            inner.as_tool("ask", "Ask."),
            pause,
            ShellTool(shell),
        ],
        input_guardrails=[check],
    )
    return durable(
        outer,
        probe.ledger,
        effects=dict.fromkeys(["pay", "late", "nested"], EffectPolicy()),
        options=lambda run: {"run_config": RunConfig(tracing_disabled=True)},
    )
