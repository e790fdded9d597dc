"""One run of one agent in an attempt, and the way of its tools' calls through the record."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import (
    AbstractToolset,
    AgentStreamEvent,
    ApprovalRequired,
    CallDeferred,
    FunctionToolset,
    MCPServerTool,
    ModelMessage,
    ModelResponse,
    ModelRetry,
    RunContext,
    ToolDefinition,
    ToolFailed,
    ToolsetTool,
)

from outlive import StepKind, UsageError
from outlive.adapter import Attempt, Loop, Requested, Tool, ToolPolicies
from outlive_pydantic_ai.recording import FAILURES, OUTCOMES, SHOWN, VERDICTS, Outcome, Reply
from outlive_pydantic_ai.speaking import Speaker, may_change_results

Body = Callable[[RunContext[Any]], Awaitable[Any]]
_KINDS: dict[type[Exception], str] = {
    ModelRetry: "model_retry",
    ToolFailed: "tool_failed",
    ApprovalRequired: "approval_required",
    CallDeferred: "call_deferred",
}
_OFFER = TypeAdapter(dict[str, ToolDefinition | None])


@dataclass
class Acting:
    name: str
    run_id: str
    speaker: Speaker
    policies: ToolPolicies
    so_far: Callable[[], list[ModelMessage]] | None = None
    """The run's own messages. An agent that a tool runs has no thread for them."""
    other_names: Collection[str] = ()
    """Of tools that a policy may name, though the first request does not offer them."""
    listed: Collection[str] = ()
    unit: AbstractToolset[Any] = field(init=False)

    @property
    def turns(self) -> Loop[Reply]:
        return self.speaker.turns

    @property
    def attempt(self) -> Attempt:
        return self.turns.replay.attempt

    @property
    def streams(self) -> bool:
        return self.so_far is not None and self.attempt.emit is not None

    def emit(self, event: AgentStreamEvent) -> None:
        if self.attempt.emit is not None:
            self.attempt.emit(event)

    def check(self, ctx: RunContext[Any], native: Sequence[object]) -> None:
        """Before a new request: no tool that it offers may go unguarded."""
        hosted = [tool.unique_id for tool in native if isinstance(tool, MCPServerTool)]
        if self.so_far is not None and ctx.run_step == 1:
            self.policies.check_names({*self.listed, *ctx.tools, *hosted, *self.other_names})
        for name in hosted:
            if Tool([name], is_mcp=True).policy(self.policies):
                raise UsageError(
                    f"The provider calls the tools of {name!r} itself, so a repeated request would "
                    "repeat them. Use MCPToolset, or name it in read_only= if it changes nothing."
                )

    def offer(self, ctx: RunContext[Any]) -> dict[str, ToolDefinition | None]:
        """The tools that this step's recorded reply calls, as they were offered then, or None."""
        found = self.attempt.recorded(self._offer_key(ctx))
        return _OFFER.validate_python(found.value) if found else {}

    async def note_offer(self, ctx: RunContext[Any], response: ModelResponse) -> None:
        """A tool may hide itself once it has acted, and a replay must still come to its call."""
        tools = {call.tool_name: ctx.tools.get(call.tool_name) for call in response.tool_calls}
        own = {name: tool for name, tool in tools.items() if not tool or name in self.listed}
        if own and not self.attempt.has_record(key := self._offer_key(ctx)):
            stored = _OFFER.dump_python(own, mode="json", exclude_defaults=True, fallback=str)
            await self.attempt.record.aio(key, stored, kind=StepKind.NOTE)

    def _offer_key(self, ctx: RunContext[Any]) -> str:
        return f"{self.turns.place.name}/tools-{ctx.run_step}"

    async def call(self, ctx: RunContext[Any], changes: Any, body: Body) -> Any:
        """What the call gives, from the record or else from `body`.

        `changes` are those that hooks have made to its arguments, and tell their calls apart.
        """
        call = _Call(self.turns, ctx, changes, body)
        try:
            await self.unit.call_tool(call.tool_def.name, {}, ctx, call)
        except FAILURES as error:
            call.outcome.error = error
        finally:
            ctx.usage.incr(call.outcome.usage)
        return call.outcome.given()

    async def verdict(
        self, ctx: RunContext[Any], name: str, judge: Callable[[], Awaitable[Any]]
    ) -> Any:
        """What a validator or an output function gives or raises, from the record if it can be."""
        before, live = copy(ctx.usage), Outcome()

        async def work() -> Outcome:
            try:
                live.value = await judge()
            except (ModelRetry, ToolFailed, ApprovalRequired, CallDeferred) as error:
                kind = next(kind for kind in _KINDS if isinstance(error, kind))
                is_pause = isinstance(error, ApprovalRequired | CallDeferred)
                live.value = getattr(error, "metadata" if is_pause else "message")
                live.unit, live.error = {"kind": _KINDS[kind]}, error
            finally:
                live.usage = ctx.usage - before
            return live

        outcome = await self.turns.verdict(ctx.tool_call_id, name, work, VERDICTS)
        ctx.usage.incr(outcome.usage - live.usage)
        for kind, stored in _KINDS.items():
            if outcome.unit.get("kind") == stored:
                outcome.error = outcome.error or kind(outcome.value)
        return outcome.given()


class _Call(ToolsetTool[Any]):
    """It passes for a tool, and so reaches both the backend and the relay."""

    def __init__(self, turns: Loop[Reply], ctx: RunContext[Any], changes: Any, body: Body) -> None:
        self.tool_def = ToolDefinition(name=ctx.tool_name or "")
        self.turns, self.id, self.changes, self.body = turns, ctx.tool_call_id or "", changes, body
        self.outcome = Outcome()
        self.results = OUTCOMES if may_change_results(ctx) else SHOWN

    async def record(self, unit: Callable[[], Awaitable[Any]]) -> Any:
        async def work() -> Outcome:
            self.outcome.unit = await unit()
            return self.outcome

        if self.turns.has_call(self.id):
            self.outcome = await self.turns.call(self.id, work, self.results, args=self.changes)
        else:
            made = Requested(self.id, self.tool_def.name)
            self.outcome = await self.turns.other_call(made, self.changes, work, self.results)
        return self.outcome.unit

    async def run(self, ctx: RunContext[Any]) -> None:
        # On a copy, so that what this call adds can be told from what its siblings add.
        before, usage = copy(ctx.usage), copy(ctx.usage)
        try:
            self.outcome.value = await self.body(replace(ctx, usage=usage))
        finally:
            self.outcome.usage = usage - before


class Relay(FunctionToolset[Any]):
    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> None:
        assert isinstance(tool, _Call)
        await tool.run(ctx)
