"""`needs_approval` as a wait in the ledger.

It is asked among a tool's input guardrails. That is where the SDK would pause, before the
application's guardrails and hooks, and the only place that can also take edited arguments.
"""

import asyncio
import json
import logging
from typing import Any

from agents import (
    FunctionTool,
    ToolErrorFormatterArgs,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
)
from agents.tool_context import ToolContext

from outlive import Wait, WaitKind, WaitStatus
from outlive.adapter import Signature, values
from outlive_openai_agents import guardrails, private
from outlive_openai_agents.guardrails import Gate
from outlive_openai_agents.local_tools import result_of
from outlive_openai_agents.noting import noted
from outlive_openai_agents.places import Call, Scope, require_scope

_log = logging.getLogger("outlive")


def gates(tool: FunctionTool) -> list[ToolInputGuardrail[Any]]:
    """All that a call passes on its way to the tool."""

    async def enter(data: Any) -> ToolGuardrailFunctionOutput:
        scope, task = require_scope(), asyncio.current_task()
        call = scope.calls[data.context.tool_call_id]
        assert task is not None
        call.begin(task, scope.replay)
        call.needs_approval = await _is_needed(tool, data.context, scope, call)
        return ToolGuardrailFunctionOutput.allow()

    async def wait(data: Any) -> ToolGuardrailFunctionOutput:
        scope = require_scope()
        if (call := scope.calls[data.context.tool_call_id]).needs_approval:
            return await _ask(tool, data.context, scope, call)
        return ToolGuardrailFunctionOutput.allow()

    own = list(enumerate(tool.tool_input_guardrails or ()))
    return [
        Gate(enter, "outlive"),
        *(guardrails.for_tool(each, f"early {at}", _is_checked_early) for at, each in own),
        Gate(wait, "outlive"),
        *(guardrails.for_tool(each, f"input {at}") for at, each in own),
    ]


def _is_checked_early(scope: Scope, call: Call, key: str) -> bool:
    """A call that has got further without this check is not held to it now."""
    execution = scope.config and scope.config.tool_execution
    is_wanted = call.needs_approval and execution and execution.pre_approval_tool_input_guardrails
    has_passed = scope.attempt.has_record(f"{call.key} input 0")
    return scope.attempt.has_record(key) or bool(is_wanted and not has_passed)


async def _is_needed(
    tool: FunctionTool, context: ToolContext[Any], scope: Scope, call: Call
) -> bool:
    """Decided once: a replay must neither skip a rejection nor ask about what is done."""
    key, attempt = f"{call.key} needs approval", scope.attempt
    moot = tool.needs_approval is False or attempt.has_record(call.key)
    if moot and not attempt.has_record(key):
        return False

    async def decide() -> bool:
        return await private.needs_approval(tool, context)

    return await noted(scope, key, f"approval of {tool.name}", decide, call=call)


async def _ask(
    tool: FunctionTool, context: ToolContext[Any], scope: Scope, call: Call
) -> ToolGuardrailFunctionOutput:
    args, name = parsed(context.tool_arguments), tool.qualified_name
    shown = {"tool": name, "args": context.tool_arguments if args is None else args}
    about: dict[str, Any] = {"payload": shown | {"agent": scope.agent}, "tool": name, "args": args}
    about["accepts"] = None if args is None else signature_of(tool)
    wait = await scope.replay.decided.aio(
        call.key, WaitKind.APPROVAL, place=call.place, after_siblings=True, **about
    )
    if wait.status is not WaitStatus.APPROVED:
        told = await _refusal(wait, name, context, scope, call)
        return ToolGuardrailFunctionOutput.reject_content(told)
    if wait.answer is not None and values.canonical(wait.answer) != values.canonical(args):
        call.arguments = context.tool_arguments = json.dumps(values.plain(wait.answer))
    return ToolGuardrailFunctionOutput.allow()


async def _refusal(
    wait: Wait, name: str, context: ToolContext[Any], scope: Scope, call: Call
) -> str:
    """As in the SDK, `tool_error_formatter` words a rejection that gives no reason."""
    key, attempt = f"{call.key} rejection", scope.attempt
    formatter = scope.config.tool_error_formatter if scope.config else None
    is_bare = wait.status is WaitStatus.REJECTED and not wait.answer
    # A formatter that is new does not reword what the model has already replied to.
    is_wanted = formatter is not None and is_bare and not attempt.has_record(scope.next_reply)
    if not is_wanted and not attempt.has_record(key):
        return wait.refusal

    async def word() -> str:
        assert formatter is not None
        about = ToolErrorFormatterArgs(
            "approval_rejected", "function", name, call.id, wait.refusal, context
        )
        try:
            text = await result_of(formatter, about)
        except Exception:  # the SDK's runner goes on too
            _log.exception("tool_error_formatter failed on the rejection of %s", name)
            return wait.refusal
        return text if isinstance(text, str) else wait.refusal

    return await noted(scope, key, f"rejection of {name}", word, call=call)


def signature_of(tool: FunctionTool) -> Signature:
    """An MCP server's own schema, since the SDK may have made it stricter for the model."""
    if (source := private.mcp_source(tool)) is not None:
        return Signature(schema=source[1].model_dump(by_alias=True)["inputSchema"])
    return Signature(getattr(tool, "__wrapped__", None), tool.params_json_schema)


def parsed(arguments: str) -> dict[str, Any] | None:
    try:
        found = json.loads(arguments or "{}")
    except ValueError:
        return None
    return found if isinstance(found, dict) else None
