"""A tool is an effect if it has `@ledger.effect`, or if `effects=` or `strict=` makes it one.

`@function_tool` goes above `@ledger.effect`. A `RunContextWrapper` parameter is left out of the
effect's record.

A conflict, a refusal or a reported unknown reaches the model in Outlive's words, whatever the
tool's `failure_error_function`. Any other exception goes to that function. If the call had already
sent an effect, the model is told that too.

A tool's `timeout`:

- Does not interrupt a `@ledger.effect`. Give the client inside it a timeout of its own.
- Makes the outcome unknown if the tool is guarded by `effects=` or `strict=`.
- Stops an agent used as a tool. The model is told what became of its effects.

An MCP tool is an effect unless it is marked read-only. Its server must have `max_retry_attempts=0`,
the default, and be connected while runs or workers are going. A call that does not fit the tool's
`inputSchema` is not sent, and the model hears why. Before SDK 0.28, such a tool is refused if you
have replaced its `on_invoke_tool`.

**Approvals.** `needs_approval`, and an MCP server's `require_approval`, open a wait in `run.waits`,
also inside an agent used as a tool. Its `payload` has the `tool`, its `args` and the `agent`.

- Parallel calls ask together, and those that need no approval go ahead.
- With `pre_approval_tool_input_guardrails`, a call that its guardrails reject opens no wait.
- If the approver edits the arguments, the tool and its guardrails get the edit. The history keeps
  the model's arguments, and tells it of the edit after the result.
- After a rejection the model hears "This was rejected and was not done.", and then the reason. If
  there is no reason, your `tool_error_formatter` may word it instead, and that is recorded.
"""

import asyncio
import json
from typing import Any

from agents import FunctionTool, ModelBehaviorError
from agents.mcp import MCPUtil
from agents.sandbox.capabilities.tools import ExecCommandTool, WriteStdinTool
from agents.tool_context import ToolContext
from pydantic import ValidationError

from outlive import EffectPolicy, Refused, UsageError
from outlive.adapter import Arguments, Tool, ToolPolicies, aguard, current_attempt, mcp, values
from outlive_openai_agents import encoding, pauses, private
from outlive_openai_agents.private import Invoke

EVERY_TOOL = ToolPolicies(strict=True)
"""For a tool that is known to act, so that it is an effect unless `read_only=` names it."""


def under_policy(
    tool: FunctionTool, body: Invoke, policies: ToolPolicies, *, runs_agent: bool
) -> Invoke:
    """`body`, behind a guard if the tool is an effect."""
    described = _describe(tool, runs_agent=runs_agent)
    if not isinstance(tool, ExecCommandTool | WriteStdinTool):
        policy = described.policy(policies)
        return body if policy is None else _guarded(tool, body, policy)
    if (policy := described.policy(policies, EVERY_TOOL)) is None:
        return body
    command = _guarded(tool, body, policy)

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        try:
            tool.args_model.model_validate_json(arguments)
        except ValidationError:  # the tool runs nothing, and tells the model what is wrong
            return await body(context, arguments)
        return await command(context, arguments)

    return invoke


def _describe(tool: FunctionTool, *, runs_agent: bool) -> Tool:
    fn = getattr(tool, "__wrapped__", None)
    return Tool(
        (tool.qualified_name, tool.name),
        () if fn is None else (fn,),
        delegates=runs_agent,
        is_mcp=private.is_mcp(tool),
        hints=tool.mcp_annotations,
    )


def _guarded(tool: FunctionTool, body: Invoke, policy: EffectPolicy) -> Invoke:
    """`body` as an effect. The tool's timeout ends an attempt, whose outcome is then unknown."""
    body, source = _mcp_body(tool) or body, private.mcp_source(tool)
    mcp_schema = source and source[1].model_dump(by_alias=True)["inputSchema"]
    # A strict schema requires every argument, but the runner drops the nulls among them.
    required = (mcp_schema or tool.params_json_schema).get("required", ())
    name = policy.name or tool.qualified_name
    defaults = {
        parameter: schema["default"]
        for parameter, schema in tool.params_json_schema.get("properties", {}).items()
        if isinstance(schema, dict) and "default" in schema
    }

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        invalid = f"Invalid JSON input for tool {context.tool_name}"
        given = pauses.parsed(arguments)
        if mcp_schema and given is not None:
            mcp.check_arguments(tool.name, mcp_schema, given)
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
                    return encoding.dump_value(await body(context, text))
            except ModelBehaviorError as error:
                if str(error).startswith(invalid):  # raised before the function was called
                    raise Refused("Its arguments are invalid.") from error
                raise

        attempt = current_attempt()
        assert attempt is not None
        asked = Arguments(
            defaults | given,
            schema=tool.params_json_schema,
            signature=lambda: pauses.signature_of(tool),
        )
        asked.returns = _describe(tool, runs_agent=False).returns
        return values.restore(await aguard(attempt.store, policy, name, asked, send))

    return invoke


def _mcp_body(tool: FunctionTool) -> Invoke | None:
    """Sends once, and takes an error result for the error that it is."""
    if not private.is_mcp(tool):
        return None
    if (source := private.mcp_source(tool)) is None:
        raise UsageError(
            f"{tool.name} is an effect on an MCP server that its wrapper hides. Give the tool as "
            "the SDK made it, or use openai-agents 0.28 or later."
        )
    server, definition = source
    if getattr(server, "max_retry_attempts", 0):
        raise UsageError(
            f"The MCP client would resend {tool.name}, which is an effect. Give its server "
            "max_retry_attempts=0, or list the tool in read_only= if it changes nothing."
        )

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        watched: Any = _Watched(server)
        same = MCPUtil.to_function_tool(
            definition, watched, False, context.agent, tool_name_override=tool.name
        )
        body = private.body_of(same)
        assert body is not None
        output = await body(context, arguments)
        mcp.raise_if_error(watched.result.model_dump(by_alias=True))
        return output

    return invoke


class _Watched:
    """A server, and its last result: the SDK drops the flag that marks one as an error."""

    def __init__(self, server: Any) -> None:
        self._server = server

    def __getattr__(self, name: str) -> Any:
        return getattr(self._server, name)

    async def call_tool(self, *args: Any, **kwargs: Any) -> Any:
        with private.mcp_call_to(self._server):
            self.result = await self._server.call_tool(*args, **kwargs)
        return self.result
