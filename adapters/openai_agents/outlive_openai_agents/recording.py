"""A run continues by replay from the top, over the history as it was when the run began.

Answered from the record:

- Model replies and their usage. They are matched by position, so instructions may read the clock.
- Tool results, with their types, failures, timeouts and custom data. A result that cannot be stored
  comes back as its text.
- The verdicts of guardrails and of `needs_approval`.
- The answers of `tool_use_behavior` and of error handlers.
- Whether a tool or handoff that the model called was enabled.

[Hooks][outlive_openai_agents.callbacks] and `on_handoff` are skipped once they have finished.
Instructions, input filters, `is_enabled` and `session_input_callback` run again, so make any action
in them an effect or a `current_run().step`.

The run stops as diverged if a recorded reply meets another agent, or if the thread was cleared or
compacted. It also stops if a recorded reply calls a tool that is gone. Put that tool back, even
with `allow_divergence`: a model that is told it is missing would repeat its work by other means.

A reply that fails the run with `ModelBehaviorError`, before any of its calls can start, is asked
for again on `resume`.

A tripped guardrail and `MaxTurnsExceeded` are final. `retries=` does not apply, the run's reason is
`stopped`, and its error names the guardrail. The thread is left as the SDK's runner leaves it: with
the user's message, even a blocked one, and without blocked output.

A `Runner.run` inside your own tool, hook or guardrail is recorded only as a whole, so if it is
interrupted it asks its model again. One inside instructions or an input filter is not recorded.
Give such a runner your original agents and models: a copy's replies could count as the run's own.

`ledger.usage` and `budget=` count each request of any runner inside the run, also one that fails
but is billed. For that, Outlive wraps the SDK's choice of a model for the whole process. They do
not count a `Model` or a client that your code calls itself, or the compaction of an inner runner's
session.
"""

# This module gives each call of a function tool its place, and records its result.

import asyncio
import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from agents import FunctionTool, Usage
from agents.tool import invoke_function_tool
from agents.tool_context import ToolContext
from agents.usage import deserialize_usage, serialize_usage

from outlive.adapter import (
    Results,
    ToolCall,
    background,
    current_attempt,
    current_place,
    tool_raised,
    values,
)
from outlive_openai_agents import (
    callbacks,
    encoding,
    guardrails,
    held_output,
    pauses,
    private,
    replies,
)
from outlive_openai_agents.noting import Noting
from outlive_openai_agents.places import Scope, inside, require_scope
from outlive_openai_agents.private import Invoke


def is_recorded(tool: FunctionTool) -> bool:
    return any(isinstance(each, guardrails.Gate) for each in tool.tool_input_guardrails or ())


def plain_body(tool: FunctionTool) -> Invoke:
    """The tool without the SDK's handling of failures and timeouts."""
    if (body := private.body_of(tool)) is not None:
        return body
    bare = copy.copy(tool)
    bare.timeout_seconds = None
    return lambda context, arguments: invoke_function_tool(
        function_tool=bare, context=context, arguments=arguments
    )


class Outputs(Noting[dict[str, Any]], Results[dict[str, Any]]):
    """What `private.invoke` gives: the output, and what goes with it."""

    is_told_at_once = False
    """Otherwise readers get it as the model does."""

    def text(self, result: dict[str, Any]) -> str | None:
        return str(result["output"]) if self.is_told_at_once else None

    def encode(self, value: dict[str, Any]) -> Any:
        return value | {"output": encoding.dump_value(value["output"])}

    def decode(self, stored: Any) -> dict[str, Any]:
        return {**stored, "output": values.restore(stored["output"])}

    def refusal(self, text: str) -> dict[str, Any]:
        return {"output": text, "failed": True}

    def amended(self, result: dict[str, Any], text: str, about: str) -> dict[str, Any]:
        if about == "edits":
            return result | {"edit": text}
        return result | {"output": f"{result['output']} {text}", "failed": True}


def recorded(tool: FunctionTool, body: Invoke, *, runs_agent: bool = False) -> FunctionTool:
    """A copy of `tool` around `body`. What is recorded is what the model sees, failures too."""
    handled, outer = copy.copy(tool), copy.copy(tool)
    if tool.timeout_seconds is not None:
        body = _patient(body, runs_agent=runs_agent)
    private.set_body(handled, _beneath_the_handler(body))

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        scope = require_scope()
        call, name = scope.calls[context.tool_call_id], tool.qualified_name
        asked = ToolCall(
            call.key, name, call.place.call_id or call.id, request=name, own_id=call.id
        )

        async def run() -> dict[str, Any]:
            assert asked.place is not None
            await scope.after_recorded_calls(call)
            nested = Scope(scope.shared, asked.place, scope) if runs_agent else None
            with results.working(), inside(nested, asked.place), _metered(context) as used:
                result = await private.invoke(handled, context, call.arguments or arguments)
            return result | ({"usage": serialize_usage(used[0])} if used else {})

        with Outputs(scope, call.key) as results:
            is_held = scope.outer is None and held_output.current.get().holds_result_of(tool)
            results.is_told_at_once = not is_held
            result = await scope.replay.call(asked, run, results, place=call.place)
        call.has_result.set()
        if results.is_replayed and "usage" in result:
            context.usage.add(deserialize_usage(result["usage"]))
        if "edit" in result:
            scope.edits[call.id] = result["edit"]
        return private.deliver(context, result)

    outer.on_invoke_tool = invoke
    outer.needs_approval, outer.timeout_seconds = False, None
    outer.is_enabled = replies.as_offered(tool.name, tool.is_enabled)
    if tool.custom_data_extractor is not None:
        outer.custom_data_extractor = callbacks.extractor(tool.custom_data_extractor)
    outer.tool_input_guardrails = pauses.gates(tool)
    outer.tool_output_guardrails = [
        guardrails.for_tool(each, f"output {position}")
        for position, each in enumerate(tool.tool_output_guardrails or ())
    ]
    return outer


@contextlib.contextmanager
def _metered(context: ToolContext[Any]) -> Iterator[list[Usage]]:
    """What a call adds to the run's usage. It counts on a copy, apart from the calls beside it."""
    shared = context.usage
    added: list[Usage] = []
    before, context.usage = copy.copy(shared), copy.copy(shared)
    before.request_usage_entries = list(shared.request_usage_entries)
    context.usage.request_usage_entries = list(shared.request_usage_entries)
    try:
        yield added
    finally:
        if context.usage != before:
            added.append(encoding.usage_between(before, context.usage))
            shared.add(added[0])
        context.usage = shared


def _beneath_the_handler(body: Invoke) -> Invoke:
    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        try:
            return await body(context, arguments)
        except (Exception, asyncio.CancelledError) as error:  # the second is the tool's timeout
            if (text := tool_raised(error)) is None:
                raise
            return private.deliver(context, {"output": text, "failed": True})

    return invoke


def _patient(body: Invoke, *, runs_agent: bool) -> Invoke:
    """Outlast the tool's timeout once an effect is under way: a model told of it would resend."""

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        async def run() -> Any:
            return await body(context, arguments)

        place, attempt, task = current_place.get(), current_attempt(), background.spawn(run())
        try:
            return await background.outcome(task)
        except asyncio.CancelledError:
            if place is None or attempt is None or attempt.halted:
                task.cancel()
                raise
            if place.met_effect and not runs_agent:
                return await task
            # An agent could go on for long. Its effects are looked up once it has stopped.
            task.cancel()
            await asyncio.wait([task])
            raise

    return invoke
