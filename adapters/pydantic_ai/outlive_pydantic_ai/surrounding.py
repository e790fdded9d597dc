"""What lies around the user's capabilities, whose hooks run again on replay."""

import inspect
from collections.abc import Callable
from copy import copy
from typing import Any

from pydantic_ai import (
    AbstractToolset,
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    ModelRetry,
    RunContext,
    SkipToolExecution,
    ToolCallPart,
    ToolFailed,
)
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.output import OutputContext

from outlive.adapter import Tool
from outlive_pydantic_ai.calls import Acting
from outlive_pydantic_ai.guarding import Guarded, asked_with, calling, setting
from outlive_pydantic_ai.pauses import decided
from outlive_pydantic_ai.recording import FAILURES, OUTCOMES, VERDICTS, Outcome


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
            return await handler(node)
        finally:  # the answered calls have run, and the framework would end on the others
            self.turns.park()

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
            for answer in (await decided(self.turns, later)).calls.values():
                outcome.value = answer
                outcome.error = answer if isinstance(answer, ToolFailed) else None
        return outcome.given()

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any, handler: Any
    ) -> Any:
        """Validators and output functions may consult the world, so their verdict is recorded."""
        if ctx.partial_output:
            return await handler(output)
        name, before, ran = output_context.function_name or "", copy(ctx.usage), False

        async def work() -> Outcome:
            nonlocal ran
            ran, outcome = True, Outcome()
            tool = Tool([name], [self.functions.get(name)], delegates=not name)
            try:
                given = {"output": output}
                outcome.value = await tool.run(
                    self.acting.policies, given, lambda args: handler(args["output"])
                )
            except ModelRetry as error:
                outcome.unit = {"kind": "model_retry", "message": error.message}
            outcome.usage = ctx.usage - before
            return outcome

        # A reply that is discarded takes its verdicts along: the next one has another time.
        reply = f"{ctx.messages[-1].timestamp} {ctx.tool_call_id}"
        key = self.turns.place.key("output", reply)
        outcome = await self.turns.replay.once(key, name or "output", work, VERDICTS)
        if not ran:
            ctx.usage.incr(outcome.usage)
        if outcome.unit:
            raise ModelRetry(outcome.unit["message"])
        return outcome.value


def output_functions(spec: Any) -> dict[str, Callable[..., Any]]:
    """By name, those in an `output_type`."""
    if isinstance(spec, list | tuple):
        return {name: found for one in spec for name, found in output_functions(one).items()}
    if inspect.isroutine(spec):
        return {spec.__name__: spec}
    inner = [getattr(spec, key, None) for key in ("output", "outputs", "output_function")]
    return {} if isinstance(spec, type) else output_functions([one for one in inner if one])
