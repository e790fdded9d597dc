"""Guardrails whose verdicts are recorded.

Asked again after an effect, a guardrail could say otherwise, and the run would deny what it did.
A verdict that stops the run is not recorded, so that resuming asks again.
"""

import copy
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from agents import (
    GuardrailFunctionOutput,
    InputGuardrail,
    InputGuardrailResult,
    InputGuardrailTripwireTriggered,
    OutputGuardrail,
    OutputGuardrailResult,
    OutputGuardrailTripwireTriggered,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
    ToolInputGuardrailResult,
    ToolInputGuardrailTripwireTriggered,
    ToolOutputGuardrail,
    ToolOutputGuardrailTripwireTriggered,
)

from outlive.adapter import values
from outlive_openai_agents import encoding
from outlive_openai_agents.noting import Noting, noted
from outlive_openai_agents.places import Call, Scope, current_scope, require_scope

G = TypeVar("G")

_NOT_ASKED = ToolGuardrailFunctionOutput.allow()


class Gate(ToolInputGuardrail[Any]):
    """Outlive's own, which every call passes."""


def is_ours(result: ToolInputGuardrailResult) -> bool:
    return isinstance(result.guardrail, Gate) or result.output is _NOT_ASKED


class _Verdict(Noting[GuardrailFunctionOutput]):
    def encode(self, value: GuardrailFunctionOutput) -> Any:
        return {"info": encoding.dump_value(value.output_info)}

    def decode(self, stored: Any) -> GuardrailFunctionOutput:
        return GuardrailFunctionOutput(values.restore(stored["info"]), False)

    def stands(self, value: GuardrailFunctionOutput) -> bool:
        return not value.tripwire_triggered


class _ToolVerdict(Noting[ToolGuardrailFunctionOutput]):
    def encode(self, value: ToolGuardrailFunctionOutput) -> Any:
        return {"info": encoding.dump_value(value.output_info), "behavior": value.behavior}

    def decode(self, stored: Any) -> ToolGuardrailFunctionOutput:
        return ToolGuardrailFunctionOutput(values.restore(stored["info"]), stored["behavior"])

    def stands(self, value: ToolGuardrailFunctionOutput) -> bool:
        return value.behavior["type"] != "raise_exception"


def _running(guardrail: G, run: Callable[..., Awaitable[Any]]) -> G:
    """A copy, of the same class and name, since the SDK's errors and results show those."""
    wired = copy.copy(guardrail)
    vars(wired).update(run=run, recorded_by_outlive=True)
    return wired


def for_input(guardrail: InputGuardrail[Any]) -> InputGuardrail[Any]:
    if hasattr(guardrail, "recorded_by_outlive"):
        return guardrail
    name = guardrail.get_name()

    async def run(agent: Any, input: Any, context: Any) -> InputGuardrailResult:
        if (scope := current_scope.get()) is None:
            return await guardrail.run(agent, input, context)

        async def ask() -> GuardrailFunctionOutput:
            return (await guardrail.run(agent, input, context)).output

        key = scope.place.key("guardrail", agent.name, name)
        verdict = await noted(scope, key, name, ask, _Verdict(scope, key))
        return InputGuardrailResult(guardrail, verdict)

    wired = _running(guardrail, run)
    wired.run_in_parallel = False  # or it could trip after an effect was sent
    return wired


def for_output(guardrail: OutputGuardrail[Any]) -> OutputGuardrail[Any]:
    if hasattr(guardrail, "recorded_by_outlive"):
        return guardrail
    name = guardrail.get_name()

    async def run(context: Any, agent: Any, agent_output: Any) -> OutputGuardrailResult:
        if (scope := current_scope.get()) is None or not scope.shared.records_hooks:
            return await guardrail.run(context, agent, agent_output)

        async def ask() -> GuardrailFunctionOutput:
            return (await guardrail.run(context, agent, agent_output)).output

        key = scope.turn.key("output guardrail", name)
        verdict = await noted(scope, key, name, ask, _Verdict(scope, key))
        return OutputGuardrailResult(guardrail, agent_output, agent, verdict)

    return _running(guardrail, run)


def for_tool(
    guardrail: ToolInputGuardrail[Any] | ToolOutputGuardrail[Any],
    part: str,
    applies: Callable[[Scope, Call, str], bool] = lambda *_: True,
) -> Any:
    async def run(data: Any) -> ToolGuardrailFunctionOutput:
        scope = require_scope()
        call = scope.calls[data.context.tool_call_id]
        if not applies(scope, call, key := f"{call.key} {part}"):
            return _NOT_ASKED
        name, verdict = guardrail.get_name(), _ToolVerdict(scope, key)
        return await noted(scope, key, name, lambda: guardrail.run(data), verdict, call=call)

    return _running(guardrail, run)


def name_in(error: Exception) -> None:
    """The SDK's message has only the guardrail's class, and the message is all that a run keeps."""
    if isinstance(error, InputGuardrailTripwireTriggered | OutputGuardrailTripwireTriggered):
        error.args = (f"{error}: {error.guardrail_result.guardrail.get_name()}",)
    if isinstance(
        error, ToolInputGuardrailTripwireTriggered | ToolOutputGuardrailTripwireTriggered
    ):
        error.args = (f"{error}: {error.guardrail.get_name()}",)
