"""A tool whose calls have a place, are guarded where a policy says so, and are recorded."""

import asyncio
import copy
import json
from typing import Any

from agents import FunctionTool, ModelBehaviorError
from agents.tool import invoke_function_tool
from agents.tool_context import ToolContext

from outlive import background, values
from outlive.adapter import (
    StepKind,
    Truth,
    aguard,
    call_outcomes,
    current_attempt,
    current_place,
    storable,
)
from outlive.effects.errors import EffectError, Refused
from outlive.effects.policy import EffectPolicy
from outlive_openai_agents import approvals, guardrails, private
from outlive_openai_agents.private import Invoke
from outlive_openai_agents.replay import (
    CallPlace,
    Scope,
    calling,
    inside,
    require_scope,
)


def is_recorded(tool: FunctionTool) -> bool:
    return any(isinstance(each, approvals.Gate) for each in tool.tool_input_guardrails or ())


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
        approvals.gate(tool),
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


def guarded(tool: FunctionTool, body: Invoke, policy: EffectPolicy) -> Invoke:
    """`body` as an effect. The tool's timeout ends an attempt, whose outcome is then unknown."""
    name, required = policy.name or tool.qualified_name, tool.params_json_schema.get("required", ())
    defaults = {
        parameter: schema["default"]
        for parameter, schema in tool.params_json_schema.get("properties", {}).items()
        if isinstance(schema, dict) and "default" in schema
    }

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        invalid = f"Invalid JSON input for tool {context.tool_name}"
        given = approvals.parsed(arguments)
        if given is None or any(each not in given and each not in defaults for each in required):
            raise ModelBehaviorError(invalid)

        async def send(args: dict[str, Any]) -> Any:
            # A default counts for the intent, but is the tool's own to fill in.
            sent = {k: v for k, v in args.items() if k in given or v != defaults.get(k, ...)}
            ignored = {k: v for k, v in given.items() if k in policy.ignore}
            same = values.canonical(sent | ignored) == values.canonical(given)
            text = arguments if same else json.dumps(values.plain(sent | ignored))
            try:
                async with asyncio.timeout(tool.timeout_seconds):
                    return storable(await body(context, text))
            except ModelBehaviorError as error:
                if str(error).startswith(invalid):  # raised before the function was called
                    raise Refused("Its arguments are invalid.") from error
                raise

        attempt = current_attempt()
        assert attempt is not None
        return await aguard(attempt.store, policy, name, defaults | given, send)

    return invoke
