"""A tool whose calls have a place, and are answered from the record or recorded."""

import asyncio
import copy
from typing import Any

from agents import FunctionTool
from agents.tool import invoke_function_tool
from agents.tool_context import ToolContext

from outlive import EffectError, StepKind
from outlive.adapter import (
    Truth,
    background,
    call_outcomes,
    current_attempt,
    current_place,
    storable,
)
from outlive_openai_agents import guardrails, pauses, private
from outlive_openai_agents.places import (
    CallPlace,
    Scope,
    calling,
    inside,
    require_scope,
)
from outlive_openai_agents.private import Invoke


def is_recorded(tool: FunctionTool) -> bool:
    return any(isinstance(each, pauses.Gate) for each in tool.tool_input_guardrails or ())


def plain_body(tool: FunctionTool) -> Invoke:
    """The tool without the SDK's handling of failures and timeouts."""
    if (body := private.body_of(tool)) is not None:
        return body
    bare = copy.copy(tool)
    bare.timeout_seconds = None
    return lambda context, arguments: invoke_function_tool(
        function_tool=bare, context=context, arguments=arguments
    )


def recorded(tool: FunctionTool, body: Invoke, *, runs_agent: bool = False) -> FunctionTool:
    """A copy of `tool` around `body`. What is recorded is what the model sees, failures too."""
    handled, outer = copy.copy(tool), copy.copy(tool)
    private.set_body(handled, _truthful(body if tool.timeout_seconds is None else _patient(body)))

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        scope = require_scope()
        call, replay = scope.calls[context.tool_call_id], scope.replay
        place, given = scope.place_of(call), []
        nested = Scope(replay, call.key, place.call_id) if runs_agent else None

        async def run() -> dict[str, Any]:
            with calling(replay, call), inside(nested, place):
                given.append(await private.invoke(handled, context, call.arguments or arguments))
            result = given[0]
            if place.raised and (runs_agent or place.met_effect):
                result["output"] = await _with_its_effects(result["output"], scope, place)
            return result | {"output": storable(result["output"])}

        async with call.halting():
            found = await replay.once(call.key, StepKind.TOOL, tool.qualified_name, run)
        return private.deliver(context, given[0] if given else found)

    outer.on_invoke_tool = invoke
    outer.needs_approval, outer.timeout_seconds = False, None
    before, after = tool.tool_input_guardrails or (), tool.tool_output_guardrails or ()
    outer.tool_input_guardrails = [
        pauses.gate(tool),
        *(guardrails.for_tool(each, position) for position, each in enumerate(before)),
    ]
    outer.tool_output_guardrails = [
        guardrails.for_tool(each, position) for position, each in enumerate(after)
    ]
    return outer


def _truthful(body: Invoke) -> Invoke:
    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        try:
            return await body(context, arguments)
        except EffectError as error:
            return private.deliver(context, {"output": str(error), "failed": True})
        except Exception:
            if isinstance(place := current_place.get(), CallPlace):
                place.raised = True
            raise

    return invoke


async def _with_its_effects(failure: Any, scope: Scope, place: CallPlace) -> Any:
    """A call can fail after an effect. Told only of the failure, a model would do it all again."""
    attempt, call_ids = scope.replay.attempt, [place.call_id or ""]
    found = await call_outcomes(attempt.store, attempt.caller, call_ids, [attempt.run_id])
    [outcome] = found.values()
    return failure if outcome.truth is Truth.NOT_RUN else f"{failure} {outcome.text}"


def _patient(body: Invoke) -> Invoke:
    """Outlast the tool's timeout once an effect is under way: a model told of it would resend."""

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        async def run() -> Any:
            return await body(context, arguments)

        place, attempt, task = current_place.get(), current_attempt(), background.spawn(run())
        try:
            return await background.outcome(task)
        except asyncio.CancelledError:
            if not isinstance(place, CallPlace) or attempt is None or attempt.halted:
                task.cancel()
                raise
            if place.met_effect:
                return await task
            # An agent's effects have places of their own. They are looked up once it has stopped.
            place.raised = True
            task.cancel()
            await asyncio.wait([task])
            raise

    return invoke
