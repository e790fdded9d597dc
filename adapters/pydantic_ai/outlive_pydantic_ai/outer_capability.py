"""What lies around the user's capabilities, whose hooks run again on replay."""

import inspect
from collections.abc import Callable
from typing import Any

from pydantic_ai import (
    AbstractToolset,
    ApprovalRequired,
    CallDeferred,
    CallToolsNode,
    DeferredToolRequests,
    ModelRequestNode,
    RunContext,
    SkipToolExecution,
    ToolCallPart,
    ToolFailed,
    UnexpectedModelBehavior,
)
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.output import OutputContext

from outlive.adapter import Tool
from outlive_pydantic_ai.calls import Acting
from outlive_pydantic_ai.guarding import Guarded, asked_with, calling, setting
from outlive_pydantic_ai.pauses import decided
from outlive_pydantic_ai.recording import FAILURES, OUTCOMES, Outcome


class Outermost(AbstractCapability[Any]):
    def __init__(self, acting: Acting, output_type: Any) -> None:
        self.acting, self.turns = acting, acting.turns
        self.functions = output_functions(output_type)

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return Guarded(toolset, self.acting, outer=True)

    async def wrap_node_run(self, ctx: RunContext[Any], *, node: Any, handler: Any) -> Any:
        try:
            if isinstance(node, ModelRequestNode):
                return await self._ask(ctx, node, handler)
            if isinstance(node, CallToolsNode):
                await self.acting.speaker.settle(node.model_response, ctx.run_step)
            return await handler(node)
        finally:  # the answered calls have run, and the framework would end on the others
            self.turns.park()

    async def _ask(self, ctx: RunContext[Any], node: Any, handler: Any) -> Any:
        speaker = self.acting.speaker
        speaker.begin()
        try:
            following = await handler(node)
        except Exception as error:
            if not isinstance(error, UnexpectedModelBehavior):  # for that, it is discarded
                await speaker.retract()
            raise
        await speaker.answered(ctx.messages)
        return following

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        try:
            return await handler()
        finally:  # `run_stream` handles a reply's calls outside a node's hooks
            self.turns.park()

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, args: Any, handler: Any, **_: Any
    ) -> Any:
        async def hooks_and_call() -> Outcome:
            try:
                with setting(asked_with, dict(args)):
                    return Outcome(value=await handler(args))
            except (*FAILURES, ApprovalRequired, CallDeferred, SkipToolExecution) as error:
                return Outcome(error=error)

        id = call.tool_call_id
        if calling.get() is self.acting or not self.turns.has_call(id):
            return await handler(args)
        outcome = await self.turns.around(id, hooks_and_call, OUTCOMES)
        if isinstance(outcome.error, CallDeferred) and ctx.tool_call_approved:
            # The framework hands a reply's pauses over once, and this one has come after that.
            later = DeferredToolRequests(calls=[call], metadata={id: outcome.error.metadata or {}})
            for answer in (await decided(self.turns, ctx, later)).calls.values():
                outcome.value = answer
                outcome.error = answer if isinstance(answer, ToolFailed) else None
        return outcome.given()

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any, handler: Any
    ) -> Any:
        """Validators and output functions may consult the world, so their verdict is recorded."""
        if ctx.partial_output:
            return await handler(output)
        name = output_context.function_name or ""
        function = self.functions.get(name)
        tool, one = Tool([name], [function], delegates=not name), _only_parameter(function, output)

        async def judge(args: dict[str, Any]) -> Any:
            return await handler(args[one] if one else args)

        given = {one: output} if one else output
        return await self.acting.verdict(
            ctx, name or "output", lambda: tool.run(self.acting.policies, given, judge)
        )


def _only_parameter(function: Callable[..., Any] | None, output: Any) -> str | None:
    """Its name. None if the output is a dict of the function's arguments."""
    if function is None:
        return "output"
    parameters = inspect.signature(function).parameters.values()
    names = [one.name for one in parameters if "RunContext" not in str(one.annotation)]
    return names[0] if len(names) == 1 else None if isinstance(output, dict) else "output"


def output_functions(spec: Any) -> dict[str, Callable[..., Any]]:
    """By name, those in an `output_type`."""
    if isinstance(spec, list | tuple):
        return {name: found for one in spec for name, found in output_functions(one).items()}
    if inspect.isroutine(spec):
        return {spec.__name__: spec}
    inner = [getattr(spec, key, None) for key in ("output", "outputs", "output_function")]
    return {} if isinstance(spec, type) else output_functions([one for one in inner if one])
