"""Guardrails whose verdicts are recorded.

Asked again after an effect, a guardrail could say otherwise, and the run would deny what it did.
A verdict that stops the run is not recorded, so that resuming asks again.
"""

from typing import Any

from agents import (
    GuardrailFunctionOutput,
    InputGuardrail,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
    ToolOutputGuardrail,
)

from outlive import StepKind
from outlive.adapter import storable
from outlive_openai_agents.places import current_scope, inside, require_scope


class _Blocking(InputGuardrail[Any]):
    """Ends before the model is asked, since in parallel it could trip after an effect was sent."""


def for_input(guardrail: InputGuardrail[Any]) -> InputGuardrail[Any]:
    if isinstance(guardrail, _Blocking):
        return guardrail
    name = guardrail.get_name()

    async def check(context: Any, agent: Any, input: Any) -> GuardrailFunctionOutput:
        if (scope := current_scope.get()) is None:
            return (await guardrail.run(agent, input, context)).output
        key, given = scope.place.key("guardrail", agent.name, name), []

        async def ask() -> dict[str, Any]:
            with inside(None, scope.place.within(key)):
                given.append((await guardrail.run(agent, input, context)).output)
            return {"info": storable(given[0].output_info)}

        found = await scope.replay.once(
            key, StepKind.NOTE, name, ask, stands=lambda _: not given[0].tripwire_triggered
        )
        return given[0] if given else GuardrailFunctionOutput(found["info"], False)

    return _Blocking(check, name, run_in_parallel=False)


def for_tool(guardrail: ToolInputGuardrail[Any] | ToolOutputGuardrail[Any], position: int) -> Any:
    name = guardrail.get_name()
    part = f" {'input' if isinstance(guardrail, ToolInputGuardrail) else 'output'} {position}"

    async def check(data: Any) -> ToolGuardrailFunctionOutput:
        scope, given = require_scope(), []
        call = scope.calls[data.context.tool_call_id]

        async def ask() -> dict[str, Any]:
            with inside(None, scope.place_of(call, part)):
                given.append(await guardrail.run(data))
            return {"info": storable(given[0].output_info), "behavior": given[0].behavior}

        async with call.halting():
            found = await scope.replay.once(
                call.key + part,
                StepKind.NOTE,
                name,
                ask,
                stands=lambda verdict: verdict["behavior"]["type"] != "raise_exception",
            )
        return given[0] if given else ToolGuardrailFunctionOutput(found["info"], found["behavior"])

    kind = ToolInputGuardrail if isinstance(guardrail, ToolInputGuardrail) else ToolOutputGuardrail
    return kind(check, name)
