"""A continued run of an agent starts from the top, over its recorded replies and tool results.

- Middleware runs again, from the state that the run began with, so what it counts is rebuilt. Put
  what it sends in an effect, and what varies in a step. `current_run().replaying` tells it not to
  log twice.
- A context provider's `before_run` runs again, for its tools and middleware. The model gets the
  instructions and messages that it got at first.
- Tools and `after_run` that had finished do not run again. Their changes to `session.state` and to
  a call's `metadata` are made again, but none to any other object, such as one in
  `function_invocation_kwargs`.
- A tool that adds or removes tools does run again. If it is an effect, it can add only tools that
  its code names directly.

A call that middleware first answered itself keeps that answer, and a cache may answer a call or a
request with what is recorded for it. Otherwise the run stops as diverged if middleware now skips a
call or makes another. It also stops if a tool that a recorded reply calls is gone, or has gained or
lost its approval.

Make an inner agent's session inside the tool that runs it. One that is kept outside the run is not
put back when an unfinished tool starts again, and so hears the same turn twice.
"""

# This module records what a tool itself did, beneath all other middleware. The model's replies are
# in `replies`, the way through middleware in `calls`, and context providers in `providers`.

import asyncio
import contextlib
import dataclasses
import functools
import inspect
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, TypeAlias

from agent_framework import Content, FunctionInvocationContext, FunctionTool, MiddlewareTermination
from agent_framework.exceptions import UserInputRequiredException

from outlive import StepKind, UnstorableValue
from outlive.adapter import Entry, Place, Results, ToolCall, flow, values
from outlive_agent_framework import changes, encoding, guarding, items, pauses, private
from outlive_agent_framework.changes import Changes
from outlive_agent_framework.executor_state import ToolsOwner
from outlive_agent_framework.places import Recording

Next: TypeAlias = Callable[[], Awaitable[None]]
Outcome: TypeAlias = dict[str, Any]
"""A tool's `result`, or else the input that it `asks` for."""


class _Outcomes(encoding.Values[Outcome], Results[Outcome]):
    def __init__(self, *, tells: bool = False) -> None:
        self._tells = tells

    def text(self, result: Outcome) -> str | None:
        return items.text_of(result["result"]) if self._tells and "result" in result else None

    def refusal(self, text: str) -> Outcome:
        return {"result": [Content.from_text(text)]}

    def amended(self, result: Outcome, text: str, about: str) -> Outcome:
        said = FunctionTool.parse_result(result["result"]) if "result" in result else []
        return result | {"result": [*said, Content.from_text(text)]}

    def stands(self, value: Outcome) -> bool:
        """A call that has changed the list of tools must do so on a replay too."""
        return not value.get("changed tools")


class Call:
    """One call by the model, for which middleware may try the tool any number of times.

    Args:
        recording: The attempt's.
        key: Its own, from which those of its tries are made.
        place: Around all of it, middleware too.
        context: As the framework made it.
        state: Its session's, if the tool may change that.
        is_past: The model has answered its result, in an earlier attempt.
    """

    def __init__(
        self,
        recording: Recording,
        key: str,
        place: Place,
        context: FunctionInvocationContext,
        state: dict[str, Any] | None,
        is_past: bool,
    ) -> None:
        self.key, self.place, self.state, self.is_past = key, place, state, is_past
        self.context = context
        self._recording, self._replay = recording, recording.replay
        self._attempt, self._name = recording.replay.attempt, context.function.name
        self._request = _described(context) or self._name
        self._owner = ToolsOwner.of(context.function)
        self.runs_again = False
        """It has done something to a workflow that its record cannot hold."""
        self.tells = True
        """Readers get its result as the tool gives it."""
        self.runs_alone = state is not None or self._owner is not None
        is_limited = id(context.function) in recording.limited
        self._limited = context.function if is_limited else None
        self.ended = asyncio.Event()
        self.is_aborted = False
        """A sibling has failed the loop, which is why this one is cancelled."""
        self.tries: dict[str | None, int] = {}
        """How many there have been, for each set of arguments in the order of its first."""
        self.failed: ToolCall | None = None
        """The latest try, if it raised."""

    def follows(self, earlier: "Call") -> bool:
        """Whether it must wait for that one, since each record must hold just its own changes."""
        shares_limit = self._limited is not None and self._limited is earlier._limited
        return shares_limit or self.runs_alone or earlier.runs_alone

    async def pass_if_cached(self, context: FunctionInvocationContext) -> None:
        """Middleware has skipped the tool. That is the same path if it gives the same result."""

        async def is_recorded() -> None:
            raise AssertionError

        found = self._attempt.recorded(f"{self.key}/0/0")
        if found is not None and found.kind is StepKind.TOOL:
            first = encoding.load(found.value).get("result", ...)
            if first in (context.result, FunctionTool.parse_result(context.result)):
                await self.run(context, is_recorded)

    async def run(self, context: FunctionInvocationContext, invoke: Next) -> None:
        """One try. Those with the same arguments share a place, so a retry sends nothing again."""
        assert self.place.call_id is not None
        number = self.tries.setdefault(arguments := _described(context), 0)
        self.tries[arguments] += 1
        inside = f"{self.key}/{list(self.tries).index(arguments)}"
        if self.failed is not None and self.failed.inside == inside:
            await self._note(_retried(self.failed.key), "retry")
        about: dict[str, Any] = {"request": self._request, "inside": inside, "places": [inside]}
        about.update(own_id=context.metadata["call_id"], is_a_try=True)
        self.failed = asked = ToolCall(
            f"{inside}/{number}", self._name, self.place.call_id, **about
        )
        outcome = await self._outcome(asked, context, invoke)
        self.failed = None
        if "asks" in outcome:
            wait = await pauses.question(self._replay, outcome["asks"], self.place)
            outcome = {"result": [Content.from_text(pauses.answer_of(wait))]}
        context.result = outcome["result"]

    async def effects_of_failure(self) -> str:
        """If the latest try raised: what the tool has done in any of them, in words for a model."""
        if self.failed is None:
            return ""
        places = [f"{self.key}/{number}" for number in range(len(self.tries))]
        whole = dataclasses.replace(self.failed, places=places, place=None)
        told = await self._replay.answered(whole, {}, _Outcomes(), place=self.place)
        return " ".join(one.text for one in told.get("result", ()))

    async def _outcome(
        self, asked: ToolCall, context: FunctionInvocationContext, invoke: Next
    ) -> Outcome:
        began = time.monotonic()
        work = functools.partial(self._work, asked.key, context, invoke)
        try:
            if self._attempt.has_record(_retried(asked.key)):
                # The kernel would run it, seeing that its place goes on. That is the next try's.
                await self._entry(asked.key, None).recall.aio()
            return await self._replay.call(
                asked, work, _Outcomes(tells=self.tells), place=self.place
            )
        except asyncio.CancelledError as error:
            if asked.place is not None and not self.is_aborted:  # code may go on after a timeout
                entry = self._entry(asked.key, asked.inside)
                entry.replaces = True
                await flow.arun(entry.keep_cancellation(error, began))
            raise
        finally:
            if asked.place is None and not self._attempt.halts.is_over:
                await self._as_if_run(asked.key, context)

    def _entry(self, key: str, inside: str | None) -> Entry:
        about: dict[str, Any] = {"request": self._request, "inside": inside, "place": self.place}
        return self._replay.entry(key, StepKind.TOOL, self._name, **about)

    async def _work(self, key: str, context: FunctionInvocationContext, invoke: Next) -> Outcome:
        if self.is_past and not any(map(self._attempt.has_record, (key, _again(key)))):
            self._replay.left_path(f"middleware runs {self._name} as it did not before")
        offered = list(map(id, context.tools or ()))
        made = None if self.state is None else Changes(self.state)
        if self._owner is not None:
            self._owner.watch()
        told = None if self.state is None else Changes(_told(context), "context.metadata")
        try:
            result = await guarding.result_of(self._recording.policies, context, invoke)
        except UserInputRequiredException as error:
            return {"asks": [one for one in error.contents if isinstance(one, Content)]}
        except MiddlewareTermination as error:  # its result must be in the error's record
            # Until a call returns, the framework leaves its coroutine there.
            if context.result is not None and not inspect.isawaitable(context.result):
                error.result = context.result
            context.result = None
            raise
        finally:
            if not self.place.halted:
                await self._keep_beside(key, context, made, told)
        has_same_tools = made is None or offered == list(map(id, context.tools or ()))
        if has_same_tools and not self.runs_again:
            return {"result": result}
        await self._note(_again(key), "changed tools")
        return {"result": result, "changed tools": True}

    # What a try leaves beside its outcome. That stands even if the outcome is an error.

    async def _keep_beside(
        self,
        key: str,
        context: FunctionInvocationContext,
        made: Changes | None,
        told: Changes | None,
    ) -> None:
        tool = self._limited
        if told is not None:
            told.state = _told(context)
        try:
            beside = {
                "state": made and made.stored(),
                "metadata": told and told.stored(),
                "carried": private.carried(context),
                "counts": tool and [tool.invocation_count, tool.invocation_exception_count],
            }
        except UnstorableValue as error:
            self._attempt.stop(error)
        try:
            beside["executor"] = self._owner and await self._owner.stored()
        except UnstorableValue:
            self.runs_again = True
        if (again := self._attempt.has_record(_beside(key))) or any(beside.values()):
            await self._note(_beside(key), f"beside {self._name}", beside, replaces=again)

    async def _as_if_run(self, key: str, context: FunctionInvocationContext) -> None:
        if (found := self._attempt.recorded(_beside(key))) is None:
            return
        beside, tool = found.value, self._limited
        for name, holder in (("state", self.state), ("metadata", context.metadata)):
            if holder is not None and beside[name]:
                changes.apply(holder, beside[name])
        if self._owner is not None and beside.get("executor"):
            await self._owner.restore(beside["executor"])
        if beside["carried"]:
            private.carry(context, beside["carried"])
        if tool is not None and beside["counts"]:
            calls, failures = beside["counts"]
            tool.invocation_count = max(tool.invocation_count, calls)
            tool.invocation_exception_count = max(tool.invocation_exception_count, failures)

    async def _note(
        self, key: str, name: str, value: Any = None, *, replaces: bool = False
    ) -> None:
        await self._attempt.record.aio(key, value, kind=StepKind.NOTE, name=name, replaces=replaces)


current_call: ContextVar[Call | None] = ContextVar("outlive_af_call", default=None)


def _described(context: FunctionInvocationContext) -> str | None:
    with contextlib.suppress(UnstorableValue):
        return values.canonical([context.function.name, context.arguments])
    return None


def _told(context: FunctionInvocationContext) -> dict[Any, Any]:
    """What a tool may tell middleware. The framework's own entries are rebuilt by the replay."""
    return {k: v for k, v in context.metadata.items() if not str(k).startswith("_")}


def _beside(key: str) -> str:
    return f"{key} beside"


def _retried(key: str) -> str:
    return f"{key} retried"


def _again(key: str) -> str:
    return f"{key} runs again"
