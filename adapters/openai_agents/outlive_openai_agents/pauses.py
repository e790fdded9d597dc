"""`needs_approval` as a wait in the ledger.

It is asked by the first of a tool's input guardrails. That is where the SDK would pause, before
the application's guardrails and hooks, and the only place that can also take edited arguments.
"""

import asyncio
import json
from typing import Any

from agents import FunctionTool, ToolGuardrailFunctionOutput, ToolInputGuardrail
from agents.tool_context import ToolContext

from outlive import StepKind, WaitKind, WaitStatus
from outlive.adapter import Halt, values
from outlive_openai_agents import private
from outlive_openai_agents.places import Call, Scope, inside, require_scope


class Gate(ToolInputGuardrail[Any]):
    """Every call passes it first."""


def gate(tool: FunctionTool) -> Gate:
    async def enter(data: Any) -> ToolGuardrailFunctionOutput:
        scope, task = require_scope(), asyncio.current_task()
        call = scope.calls[data.context.tool_call_id]
        assert task is not None
        call.started = True
        task.add_done_callback(lambda _: call.settled.set())
        async with call.halting():
            if await _is_needed(tool, data.context, scope, call):
                return await _ask(tool, data.context, scope, call)
        return ToolGuardrailFunctionOutput.allow()

    return Gate(enter, "outlive")


async def _is_needed(
    tool: FunctionTool, context: ToolContext[Any], scope: Scope, call: Call
) -> bool:
    """Decided once: a replay must neither skip a rejection nor ask about what is done."""
    key, attempt = f"{call.key} needs approval", scope.replay.attempt
    moot = tool.needs_approval is False or attempt.has_record(call.key)
    if moot and not attempt.has_record(key):
        return False

    async def decide() -> bool:
        with inside(None, scope.place_of(call, " needs approval")):
            return await private.needs_approval(tool, context)

    return bool(await scope.replay.once(key, StepKind.NOTE, f"approval of {tool.name}", decide))


async def _ask(
    tool: FunctionTool, context: ToolContext[Any], scope: Scope, call: Call
) -> ToolGuardrailFunctionOutput:
    args, name = parsed(context.tool_arguments), tool.qualified_name
    shown = {"tool": name, "args": context.tool_arguments if args is None else args}
    wait = await scope.replay.attempt.ask.aio(
        call.key, WaitKind.APPROVAL, payload=shown | {"agent": scope.agent}, tool=name, args=args
    )
    if wait.status is WaitStatus.OPEN:
        scope.replay.open_waits.append(wait)
        raise Halt
    if wait.status is not WaitStatus.APPROVED:
        return ToolGuardrailFunctionOutput.reject_content(wait.refusal)
    if wait.answer is not None and values.canonical(wait.answer) != values.canonical(args):
        call.arguments = context.tool_arguments = json.dumps(values.plain(wait.answer))
    return ToolGuardrailFunctionOutput.allow()


def parsed(arguments: str) -> dict[str, Any] | None:
    try:
        found = json.loads(arguments or "{}")
    except ValueError:
        return None
    return found if isinstance(found, dict) else None
