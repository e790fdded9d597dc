"""The calls of one loop, each in its own place, on their way through the application's middleware.

That middleware runs again on a replay, between two pieces of Outlive's, and so rebuilds whatever it
counts or keeps.
"""

import contextlib
import functools
from typing import Any

from agent_framework import (
    Content,
    FunctionInvocationContext,
    MiddlewareFailure,
    MiddlewareTermination,
    function_middleware,
)

from outlive import StepKind, UnstorableValue
from outlive.adapter import Place, at
from outlive_agent_framework import encoding, private
from outlive_agent_framework.agent_runs import AgentRun
from outlive_agent_framework.places import Scope
from outlive_agent_framework.recording import Call, Next, current_call
from outlive_agent_framework.speaking import Speaker


class _Overruled(BaseException):
    """Middleware lets a call through that it first answered itself. No handler is to see this."""

    def __init__(self, verdict: dict[str, Any]) -> None:
        self.verdict = verdict


class Calls:
    """The loop is that of `run`, unless code has called a client itself."""

    def __init__(self, loop: Scope, run: AgentRun | None) -> None:
        self._loop, self._replay, self._attempt = loop, loop.replay, loop.attempt
        self.remarks = run.pauses.remarks if run else {}
        self._edits = run.pauses.edits if run else {}
        self._provided = run.provided if run else set()
        self._unended: list[Call] = []
        self.speaker: Speaker | None = None
        """If readers are to get each result only as the application's middleware leaves it."""
        # The decorator sets an attribute, which a bound method cannot have.
        self.outermost = function_middleware(functools.partial(self._around))
        self.innermost = function_middleware(functools.partial(self._beneath))

    async def _around(self, context: FunctionInvocationContext, call_next: Next) -> None:
        call, earlier = self._begin(context), list(self._unended)
        self._unended.append(call)
        token = current_call.set(call)
        try:
            for other in filter(call.follows, earlier):
                await other.ended.wait()
                if other.place.halted:
                    self._attempt.proceed()
            async with self._replay.busy(call.place):
                with at(call.place):
                    await self._through_middleware(call, context, call_next)
        except MiddlewareFailure:
            for other in self._unended:
                other.is_aborted = True
            raise
        finally:
            current_call.reset(token)
            call.ended.set()
            if not call.place.halted:
                self._unended.remove(call)

    def _begin(self, context: FunctionInvocationContext) -> Call:
        """Calls come here in the order of their reply, before anything has been awaited."""
        tool, loop, session = context.function, self._loop, context.session
        loop.note_call()
        key, is_past = loop.place.key("call", tool.name), self._attempt.has_record(loop.turn)
        # The thread's history knows only the outermost call.
        known_as = loop.place.call_id or context.metadata["call_id"]
        place = Place(f"{key} call", call_id=known_as, outer=loop.place, anchored=not is_past)
        has_session = tool.name in self._provided or private.shares_session(tool)
        state = session.state if session and has_session else None
        call = Call(loop.recording, key, place, context, state, is_past)
        call.tells = self.speaker is None
        edit = self._edits.get(context.metadata.get("function_call_occurrence_id"))
        if edit is not None:
            private.edit_arguments(context, edit)
        return call

    async def _through_middleware(
        self, call: Call, context: FunctionInvocationContext, call_next: Next
    ) -> None:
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
            if not call.tries:
                await call.pass_if_cached(context)
            await self._end(call, context, None)

    async def _beneath(self, context: FunctionInvocationContext, call_next: Next) -> None:
        call = current_call.get()
        assert call is not None
        if (held := self._attempt.recorded(_held(call))) is not None:
            if held.value is not None:
                raise _Overruled(held.value)
            self._replay.left_path(f"middleware no longer holds {context.function.name} back")
        await call.run(context, call_next)

    async def _end(
        self, call: Call, context: FunctionInvocationContext, error: Exception | None
    ) -> None:
        if not call.place.halted and (remark := await self._remark(call)):
            call_id = context.metadata["call_id"]
            self.remarks[call_id] = f"{self.remarks.get(call_id, '')} {remark}".strip()
        await self._replay.finish.aio(call.place, f"the call of {context.function.name}")
        if not call.tries:
            verdict = _verdict(context.result, error)
            await self._attempt.record.aio(_held(call), verdict, kind=StepKind.NOTE, name="held")
        if self.speaker is not None and (given := _given(context.result, error)):
            await self.speaker.has_result(call.key, context.metadata["call_id"], *given)

    async def _remark(self, call: Call) -> str | None:
        """Whoever words a failure, the model also hears what the tool had done by then."""
        if call.failed is None:
            return None
        attempt, key = self._attempt, f"{call.key} remark"
        remark, found = await call.effects_of_failure(), attempt.recorded(key)
        if call.is_past:  # what the model has heard stays as it was
            return found.value if found else None
        if remark or found:
            await attempt.record.aio(key, remark, kind=StepKind.NOTE, name="remark", replaces=True)
        return remark


def _held(call: Call) -> str:
    """The key of the note that says that middleware did not let the call reach its tool."""
    return f"{call.key} held back"


def _given(result: Any, error: Exception | None) -> tuple[Any, ...]:
    """The result that comes out of middleware. Empty after a failure, or a request for input."""
    if isinstance(error, MiddlewareTermination):
        result = error.result if result is None else result
    elif error is not None:
        return ()
    return () if isinstance(result, Content) and result.user_input_request else (result,)


def _verdict(result: Any, error: Exception | None) -> dict[str, Any] | None:
    """What middleware gave in a tool's place, if a replay can give the same without it."""
    ends = isinstance(error, MiddlewareTermination)
    with contextlib.suppress(UnstorableValue):
        if given := _given(result, error):
            return {"result": encoding.dump(*given), "ends": ends}
    return None
