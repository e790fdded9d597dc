"""Every tool call goes on the record, and the effects among them go behind a guard.

`effects=`, `strict=` and the default for MCP tools reach every tool of the run, by the name that
the model sees. They reach output functions too, by the function's name. If an output function is
rejected, the model hears why, and that spends an output retry.

- Any exception from an effect makes its outcome unknown, even `ModelRetry` and `ToolFailed`. To
  tell the model that nothing was sent, raise `Refused`, or give the policy `fail_on=ModelRetry`.
- A tool's `timeout` does not apply to a `@ledger.effect`, so give the client inside it a timeout of
  its own. For a tool that `effects=` or `strict=` guards, a timeout makes the outcome unknown.
- If a call fails after it has sent something, the model is told what. A hook that retries the call
  does not send that again. A wrapping toolset's retry that would is refused with a `UsageError`.
- `effects=` and `read_only=` may name a tool that the first request offers, or a function of the
  agent or of an agent that one of its functions refers to. List any other in `later=`, or the run
  fails before it asks the model.

Under `strict=True`, name a tool that runs an agent in `read_only=`, because nothing can wait inside
an effect. Otherwise, if that agent has a tool that declares an approval, the run is refused before
it asks the model. Any other pause or error in there makes the outer tool's outcome unknown.
"""

import asyncio
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError
from pydantic_ai import (
    AbstractToolset,
    FunctionToolset,
    ModelRetry,
    RunContext,
    ToolFailed,
    ToolsetTool,
    WrapperToolset,
)
from pydantic_core import SchemaValidator, core_schema

from outlive import Refused, UsageError
from outlive.adapter import Signature, Tool, mcp, policy_of
from outlive_pydantic_ai.calls import Acting
from outlive_pydantic_ai.recording import capture, storable

_ANY = SchemaValidator(core_schema.any_schema())
_OWN_KINDS = ("tool-search", "capability-load")
"""The framework's own tools, which only change the run's state, and must do so on replay too."""

calling: ContextVar[Acting | None] = ContextVar("calling", default=None)
"""Whose tool this code is inside."""
asked_with: ContextVar[dict[str, Any] | None] = ContextVar("asked_with", default=None)
"""The arguments of the call in hand, before the user's hooks had them."""
_sends: ContextVar[list[str] | None] = ContextVar("sends", default=None)
"""The calls that have reached a toolset inside the guard around this code."""
_failed: ContextVar[list[str] | None] = ContextVar("failed", default=None)
"""Likewise, those that have raised after they had sent something without an intent."""


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@dataclass
class Guarded(WrapperToolset[Any]):
    """Around the agent's toolsets, and with `outer` also around what capabilities add to them."""

    acting: Acting
    outer: bool = False

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        if self.outer:
            return tools
        offer = self.acting.offer(ctx)
        tools = {name: self._checked(tool) for name, tool in tools.items() if offer.get(name, tool)}
        for name, was in offer.items():
            if was and name not in tools:
                tools[name] = _Gone(toolset=self, tool_def=was, max_retries=1, args_validator=_ANY)
        self.acting.listed = set(tools)
        return tools

    def _checked(self, tool: ToolsetTool[Any]) -> ToolsetTool[Any]:
        """Asked again, its validator might see what the call itself has done."""
        if (validator := tool.args_validator_func) is None:
            return tool

        async def recorded(ctx: RunContext[Any], /, **args: Any) -> None:
            async def judge() -> None:
                if inspect.isawaitable(result := validator(ctx, **args)):
                    await result

            await self.acting.verdict(ctx, "args_validator", judge)

        return replace(tool, args_validator_func=recorded)

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if self.outer and (name in self.acting.listed or tool.tool_def.tool_kind in _OWN_KINDS):
            return await super().call_tool(name, tool_args, ctx, tool)

        async def body(ctx: RunContext[Any]) -> Any:
            with setting(calling, self.acting), setting(asked_with, None):
                return await self._guard(name, tool_args, ctx, tool)

        # A tool that calls others, as code mode does, has them on its own record.
        if calling.get() is self.acting:
            return await body(ctx)
        # Not all the arguments: a default may be made anew in each attempt.
        asked = asked_with.get() or {}
        changes = {k: v for k, v in tool_args.items() if k not in asked or asked[k] != v}
        return await self.acting.call(ctx, capture(changes), body)

    async def _guard(
        self, name: str, given: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if isinstance(tool, _Gone):
            self.acting.turns.replay.left_path(f"the tool {name!r} is no longer offered")
            raise ToolFailed(f"The tool {name!r} is no longer available.")
        described = _describe(name, given, tool, ctx)
        is_effect = described.policy(self.acting.policies) is not None

        if any(map(policy_of, described.functions)):
            # Its effect would go on, while the model was invited to send it again.
            tool = replace(tool, tool_def=replace(tool.tool_def, timeout=math.inf))

        async def send(args: dict[str, Any]) -> Any:
            if edits := [key for key in args if key not in given or args[key] != given[key]]:
                try:
                    valid = validator_of(tool, ctx)(args)
                except ValidationError as error:
                    raise Refused(str(error)) from error
                # Validators have been at the other arguments already.
                args = args | {key: valid[key] for key in edits}
            try:
                with setting(_sends, [] if is_effect else None), setting(_failed, []):
                    result = await self.wrapped.call_tool(name, args, ctx, tool)
            except Exception as error:
                if is_effect and described.is_mcp and _is_error_result(error):
                    text = {"type": "text", "text": str(error)}
                    mcp.raise_if_error({"isError": True, "content": [text]})
                raise
            return storable(result) if is_effect else result

        return await described.run(self.acting.policies, given, send)


class _Gone(ToolsetTool[Any]):
    """Stands in for a tool that a recorded reply calls, so that its record is still served."""


@dataclass
class Leaf(WrapperToolset[Any]):
    """Beneath the user's own wrappers."""

    acting: Acting

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = dict(await super().get_tools(ctx))
        for name, offered in self.acting.offer(ctx).items():
            leaf = self.wrapped
            if offered and isinstance(leaf, FunctionToolset) and name in leaf.tools.keys() - tools:
                tools[name] = leaf.tool_for_tool_def(offered, ctx=ctx)
        return tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if (sends := _sends.get()) is not None:
            if name in sends:
                raise UsageError(
                    f"A toolset that wraps the effect {name!r} called it a second time, which was "
                    "not sent. Take the retry out of that toolset, and give the policy `attempts=`."
                )
            sends.append(name)
        failed, attempt = _failed.get(), self.acting.turns.replay.attempt
        if failed is not None and name in failed:
            raise UsageError(
                f"A toolset tried {name!r} again after it had sent something that has no intent, "
                "which would be sent twice. Retry in a `tool_execute` hook, or give it an intent."
            )
        try:
            return await super().call_tool(name, tool_args, ctx, tool)
        except (Exception, asyncio.CancelledError):
            marks = attempt.trail.under(place.id) if (place := attempt.locate()) else ()
            # What is known by its request is counted, so the next try's would be a second one.
            # One that has raised is unknown, and core refuses that itself.
            counted = (m for m in marks if m.once or (m.sent and m.trace.request and not m.error))
            if failed is not None and any(counted):
                failed.append(name)
            raise


def leaves(toolset: AbstractToolset[Any]) -> list[AbstractToolset[Any]]:
    found: list[AbstractToolset[Any]] = []
    toolset.apply(found.append)
    return found


def _describe(
    name: str, given: dict[str, Any], tool: ToolsetTool[Any], ctx: RunContext[Any]
) -> Tool:
    source = tool
    while inner := getattr(source, "source_tool", None):  # one for each combination of toolsets
        source = inner
    owners, original = leaves(source.toolset), getattr(source, "original_name", None)
    functions = [
        owner.tools[original].function
        for owner in owners
        if isinstance(owner, FunctionToolset) and original in owner.tools
    ]
    # Without the optional MCP client, no toolset can be of that kind.
    client = sys.modules.get("pydantic_ai.mcp")
    is_mcp = client is not None and any(isinstance(owner, client.MCPToolset) for owner in owners)
    hints = (tool.tool_def.metadata or {}).get("annotations")
    schema = tool.tool_def.parameters_json_schema
    # A function whose one parameter is a model has that model's schema, which does not fit it.
    fits = not functions or given.keys() <= schema.get("properties", {}).keys()
    known = schema if fits else None
    signature = Signature(next(iter(functions), None), known, validate=validator_of(tool, ctx))
    return Tool([name], functions, is_mcp=is_mcp, hints=hints, schema=known, signature=signature)


def validator_of(tool: ToolsetTool[Any], ctx: RunContext[Any]) -> Callable[[Any], Any]:
    return lambda args: tool.args_validator.validate_python(args, context=ctx.validation_context)


def _is_error_result(error: BaseException) -> bool:
    """The client raises the same for a lost connection as for an error that the server sent."""
    from fastmcp.exceptions import ToolError

    if isinstance(error, ModelRetry | ToolFailed):
        return error.__cause__ is None or isinstance(error.__cause__, ToolError)
    return isinstance(error, ToolError)
