"""A tool's calls have a place, and are answered from the record or recorded.

Two pieces of middleware do that. The outermost gives a call its place. The innermost records what
the tool itself did, so the application's middleware between them runs again on a replay, and
rebuilds whatever it counts or keeps.
"""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from agent_framework import (
    Content,
    FunctionInvocationContext,
    FunctionTool,
    MiddlewareFailure,
    MiddlewareTermination,
    function_middleware,
)
from agent_framework.exceptions import UserInputRequiredException

from outlive import StepKind, UnstorableValue
from outlive.adapter import Place, Results, ToolCall, at, flow, values
from outlive_agent_framework import changes, encoding, guarding, pauses, private
from outlive_agent_framework.changes import Changes
from outlive_agent_framework.places import Scope
from outlive_agent_framework.running import AgentRun

Next: TypeAlias = Callable[[], Awaitable[None]]
Outcome: TypeAlias = dict[str, Any]
"""A tool's `result` and what is `carried` beside it, or else the input that it `asks` for."""


@dataclass(eq=False)
class Call:
    """One call by the model, for which middleware may run the tool any number of times."""

    key: str
    place: Place
    request: str
    state: dict[str, Any] | None
    """Its session's, if the tool may change that. Such a call runs alone, in its turn."""
    is_past: bool
    """The model has answered its result, in an earlier attempt."""
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    successes: dict[str | None, int] = field(default_factory=dict)
    """For each set of arguments that middleware has tried, in order."""
    changes: dict[str, Changes] = field(default_factory=dict)
    failed: ToolCall | None = None
    """The latest try, if it raised."""


current_call: ContextVar[Call | None] = ContextVar("outlive_af_call", default=None)


class _Overruled(BaseException):
    """Middleware lets a call through that it first answered itself. No handler is to see this."""

    def __init__(self, verdict: dict[str, Any]) -> None:
        self.verdict = verdict


class _Outcomes(encoding.Values[Outcome], Results[Outcome]):
    def refusal(self, text: str) -> Outcome:
        return {"result": [Content.from_text(text)]}

    def amended(self, result: Outcome, text: str, about: str) -> Outcome:
        said = FunctionTool.parse_result(result["result"]) if "result" in result else []
        return result | {"result": [*said, Content.from_text(text)]}

    def stands(self, value: Outcome) -> bool:
        """A call that has changed the list of tools must do so on a replay too."""
        return not value.get("changed tools")


class Calls:
    """Those of one loop, which is that of `run` unless code has called a client itself."""

    def __init__(self, loop: Scope, run: AgentRun | None) -> None:
        self._loop, self._replay, self._attempt = loop, loop.replay, loop.attempt
        self.remarks = run.pauses.remarks if run else {}
        self._edits = run.pauses.edits if run else {}
        self._provided = run.provided if run else set()
        self._unended: list[Call] = []
        self.outermost = function_middleware(functools.partial(self._around))
        self.innermost = function_middleware(functools.partial(self._beneath))

    async def _around(self, context: FunctionInvocationContext, call_next: Next) -> None:
        call, earlier = self._begin(context), list(self._unended)
        self._unended.append(call)
        token = current_call.set(call)
        try:
            for other in earlier:
                if call.state is not None or other.state is not None:
                    await other.ended.wait()
                    if other.place.halted:
                        self._attempt.proceed()
            async with self._replay.busy(call.place):
                with at(call.place):
                    await self._through_middleware(call, context, call_next)
        finally:
            current_call.reset(token)
            call.ended.set()
            if not call.place.halted:
                self._unended.remove(call)

    def _begin(self, context: FunctionInvocationContext) -> Call:
        """Calls come here in the order of their reply, before anything has been awaited."""
        tool, around, session = context.function, self._loop.place, context.session
        self._loop.note_call()
        key, request = around.key("call", tool.name), _described(context) or tool.name
        # The thread's history knows only the outermost call.
        known_as = around.call_id or context.metadata["call_id"]
        is_past = self._attempt.has_record(self._loop.turn)
        place = Place(f"{key} call", call_id=known_as, outer=around, anchored=not is_past)
        edit = self._edits.get(context.metadata.get("function_call_occurrence_id"))
        if edit is not None:
            private.edit_arguments(context, edit)
        has_session = tool.name in self._provided or private.shares_session(tool)
        state = session.state if session and has_session else None
        return Call(key, place, request, state, is_past)

    async def _through_middleware(
        self, call: Call, context: FunctionInvocationContext, call_next: Next
    ) -> None:
        if self._attempt.has_record(_retried(call)):
            # Only the last try is in the record, so middleware will not see the failures again.
            self._replay.pass_over(call.place)
        try:
            await call_next()
        except _Overruled as overruled:
            context.result = encoding.load(overruled.verdict["result"])
            await self._end(call, context, None)
            if overruled.verdict["ends"]:
                raise MiddlewareTermination(result=context.result) from None
        except Exception as error:
            if call.place.halted:
                raise self._attempt.halts.halt(call.place) from error
            if not isinstance(error, MiddlewareFailure):
                await self._end(call, context, error)
            raise
        else:
            await self._end(call, context, None)

    async def _end(
        self, call: Call, context: FunctionInvocationContext, error: Exception | None
    ) -> None:
        """Whoever words a failure, the model also hears what the tool had done by then."""
        if call.failed is not None and not call.place.halted:
            told = await self._replay.answered(call.failed, {}, _Outcomes(), place=call.place)
            call_id = context.metadata["call_id"]
            texts = [self.remarks.get(call_id), *(one.text for one in told.get("result", ()))]
            if remark := " ".join(filter(None, texts)):
                self.remarks[call_id] = remark
        await self._replay.finish.aio(call.place, f"the call of {context.function.name}")
        if not call.successes:
            verdict = _verdict(context.result, error)
            await self._attempt.record.aio(_held(call), verdict, kind=StepKind.NOTE, name="held")

    async def _beneath(self, context: FunctionInvocationContext, call_next: Next) -> None:
        call = current_call.get()
        assert call is not None and call.place.call_id is not None
        if (held := self._attempt.recorded(_held(call))) is not None:
            if held.value is not None:
                raise _Overruled(held.value)
            self._replay.left_path(f"middleware no longer holds {context.function.name} back")
        # Tries with the same arguments share a place, so a retry sends no effect again.
        arguments, name = _described(context), context.function.name
        successes = call.successes.setdefault(arguments, 0)
        inside = f"{call.key}/{list(call.successes).index(arguments)}"
        key = f"{inside}/{successes}"
        if call.failed is not None and call.failed.key == key:
            await self._attempt.record.aio(_retried(call), None, kind=StepKind.NOTE, name="retry")
        asked = ToolCall(key, name, call.place.call_id, request=call.request, inside=inside)
        call.failed = asked
        outcome = await self._outcome(call, asked, context, call_next)
        call.failed, call.successes[arguments] = None, successes + 1
        if "asks" in outcome:
            wait = await pauses.question(self._replay, outcome["asks"], call.place)
            outcome = {"result": [Content.from_text(pauses.answer_of(wait))]}
        context.result = outcome["result"]
        if outcome.get("carried"):
            private.carry(context, outcome["carried"])

    async def _outcome(
        self, call: Call, asked: ToolCall, context: FunctionInvocationContext, invoke: Next
    ) -> Outcome:
        began, raised = time.monotonic(), False
        work = functools.partial(self._run, call, asked.key, context, invoke)
        try:
            return await self._replay.call(asked, work, _Outcomes(), place=call.place)
        except asyncio.CancelledError as error:
            if asked.place is not None:  # middleware may have timed it out, and will go on
                about: dict[str, Any] = {"inside": asked.inside, "place": call.place}
                entry = self._replay.entry(asked.key, StepKind.TOOL, asked.name, **about)
                entry.replaces = True
                await flow.arun(entry.keep_cancellation(error, began))
            raise
        except Exception:
            raised = True
            raise
        finally:
            if asked.place is None and not self._attempt.halts.is_over:
                self._as_if_run(call, asked.key, context.function, raised=raised)

    def _as_if_run(self, call: Call, key: str, tool: FunctionTool, *, raised: bool) -> None:
        if call.state is not None and (found := self._attempt.recorded(_changed(key))):
            changes.apply(call.state, found.value)
        if id(tool) in self._loop.recording.limited:
            tool.invocation_count += 1
            tool.invocation_exception_count += raised

    async def _run(
        self, call: Call, key: str, context: FunctionInvocationContext, invoke: Next
    ) -> Outcome:
        attempt, name = self._attempt, context.function.name
        if call.is_past and not (attempt.has_record(key) or attempt.has_record(_again(key))):
            self._replay.left_path(f"middleware runs {name} in a way that it did not before")
        offered = list(map(id, context.tools or ()))
        if call.state is not None and key not in call.changes:
            call.changes[key] = Changes(call.state)
        try:
            result = await guarding.result_of(self._loop.recording.policies, context, invoke)
        except UserInputRequiredException as error:
            return {"asks": [one for one in error.contents if isinstance(one, Content)]}
        finally:
            if key in call.changes and not call.place.halted:
                await self._keep_changes(key, call.changes[key])
        if call.state is not None and offered != list(map(id, context.tools or ())):
            await attempt.record.aio(_again(key), None, kind=StepKind.NOTE, name="changed tools")
            return {"result": result, "changed tools": True}
        carried = private.carried(context)
        return {"result": result, "carried": carried} if carried else {"result": result}

    async def _keep_changes(self, key: str, made: Changes) -> None:
        """Before the outcome and apart from it, since they stand even if that is an error."""
        try:
            stored = made.stored()
        except UnstorableValue as error:
            self._attempt.stop(error)
        if (again := self._attempt.has_record(_changed(key))) or stored:
            await self._attempt.record.aio(
                _changed(key), stored, kind=StepKind.NOTE, name="state", replaces=again
            )


def _described(context: FunctionInvocationContext) -> str | None:
    with contextlib.suppress(UnstorableValue):
        return values.canonical([context.function.name, context.arguments])
    return None


def _changed(key: str) -> str:
    return f"{key} changed state"


def _retried(call: Call) -> str:
    return f"{call.key} retried"


def _held(call: Call) -> str:
    return f"{call.key} held back"


def _again(key: str) -> str:
    return f"{key} runs again"


def _verdict(result: Any, error: Exception | None) -> dict[str, Any] | None:
    """What middleware gave in a tool's place, if a replay can give the same without it."""
    ends = isinstance(error, MiddlewareTermination)
    if isinstance(error, MiddlewareTermination) and result is None:
        result = error.result
    if (error is None or ends) and not (isinstance(result, Content) and result.user_input_request):
        with contextlib.suppress(UnstorableValue):
            return {"result": encoding.dump(result), "ends": ends}
    return None
