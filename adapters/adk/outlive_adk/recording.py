"""The tool calls of one attempt: answered from the record, paused, or made and recorded."""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from google.adk.agents import Context, RunConfig
from google.adk.events import Event
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.tool_confirmation import ToolConfirmation

from outlive import EffectError, StepKind, WaitKind, WaitStatus
from outlive.adapter import Attempt, Halt, Place, Truth, at, call_outcomes, current_attempt
from outlive_adk import pauses
from outlive_adk.guarding import ToolGuard
from outlive_adk.hooks import ActionsWatch, storable
from outlive_adk.places import Call, Lanes, current_call
from outlive_adk.replies import Replies, Reply

_recorder: contextvars.ContextVar["Recorder | None"] = contextvars.ContextVar(
    "outlive_adk_recorder", default=None
)


def current_recorder() -> "Recorder | None":
    recorder = _recorder.get()
    return recorder if recorder and recorder.attempt is current_attempt() else None


class Recorder:
    """Answers from the record what is in it, and records the rest.

    Args:
        own_pauses: Confirmations and long-running tools become waits. Otherwise they stay ADK's,
            for the client of a host to answer.
        in_host: For `Lanes`.
        expects_calls: For `Replies`.
    """

    def __init__(
        self,
        attempt: Attempt,
        guard: ToolGuard,
        *,
        own_pauses: bool,
        in_host: bool = False,
        expects_calls: Callable[[str, str | None], bool] = lambda path, branch: False,
    ) -> None:
        self.attempt, self.own_pauses = attempt, own_pauses
        self.lanes = Lanes(attempt, in_host=in_host)
        self.replies = Replies(self.lanes, expects_calls)
        self._guard = guard
        self._untold: dict[tuple[str | None, str | None], str] = {}
        """By branch and call id: effects that a callback's answer says nothing of."""

    @contextlib.contextmanager
    def bind(self, run_config: RunConfig | None) -> Iterator[None]:
        pooled = run_config is not None and run_config.tool_thread_pool_config is not None
        token = _recorder.set(self)
        try:
            with self.lanes.bind(one_thread=not pooled):
                yield
        finally:
            _recorder.reset(token)

    async def saw(self, event: Event) -> None:
        """Called before the event is stored, and before any tool that it asks for starts."""
        await self.replies.saw(event)
        for response in event.get_function_responses():
            if text := self._untold.pop((event.branch, response.id), None):
                response.response = _beside(response.response or {}, text)
        branch = event.branch or ""
        for call in self.lanes.busy:
            if isinstance(call, Call) and f"@{call.context.function_call_id}" in branch:
                call.inner_state.update(event.actions.state_delta)
                call.inner_calls.extend(one.id or "" for one in event.get_function_calls())
                if event.error_code or event.content or event.output is not None:
                    call.inner_failed = bool(event.error_code)

    async def call(
        self, reply: Reply, tool: BaseTool, args: dict[str, Any], context: Context
    ) -> Any:
        name = reply.place_of_call(tool.name, context.function_call_id, args)
        call = reply.started[context] = Call(name, context, current_call.get())
        result = await self._answer(call, tool, args)
        reply.returned.add(context)
        return result

    async def after_call(
        self, reply: Reply, tool: BaseTool, args: dict[str, Any], context: Context, result: Any
    ) -> None:
        """Record an answer that a callback gave, for an error or in the tool's place.

        The model goes on from it, so a replay must not run the tool after all. If the call has
        effects from before the error, or from an earlier attempt, the model hears of them too.
        """
        attempt, call_id = self.attempt, context.function_call_id or ""
        if context in reply.returned or attempt.halted:
            return
        if (watch := ActionsWatch.from_the_start(context)).paused():
            return
        call = reply.started.get(context)
        may_have_effects = call is not None or attempt.number > 1
        call = call or Call(reply.place_of_call(tool.name, call_id, args), context, None)
        if may_have_effects and (text := await self._effects_of(call)):
            self._untold[context.branch, call_id] = text
            result = _beside(result, text)
        await attempt.record.aio(
            call.name,
            {"result": storable(result), "changes": watch.changes()},
            kind=StepKind.TOOL,
            name=tool.name,
        )

    async def _effects_of(self, call: Call) -> str:
        attempt, ids = self.attempt, [call.context.function_call_id or "", *call.inner_calls]
        found = await call_outcomes(attempt.store, attempt.caller, ids, [attempt.run_id])
        return " ".join(one.text for one in found.values() if one.truth is not Truth.NOT_RUN)

    async def _answer(self, call: Call, tool: BaseTool, args: dict[str, Any]) -> Any:
        attempt, context, watch = self.attempt, call.context, ActionsWatch(call.context)
        async with self.lanes.step(call):
            if (found := attempt.recorded(call.name)) is not None:
                watch.reapply(found.value.get("changes"))
                context.session.state.update(found.value.get("inner_state", {}))
                return found.value["result"]
            token = current_call.set(call)
            try:
                result = await self._carry_out(call, tool, args)
                result = dict(result) if isinstance(result, _Told) else result
            finally:
                current_call.reset(token)
            if call not in self.lanes.busy:
                raise Halt  # something inside it halted, and the tool swallowed that
            if not watch.paused():
                if call.inner_failed and (text := await self._effects_of(call)):
                    result = _beside(result, text)
                extras = {"changes": watch.changes(), "inner_state": storable(call.inner_state)}
                await attempt.record.aio(
                    call.name,
                    {"result": storable(result), **{k: v for k, v in extras.items() if v}},
                    kind=StepKind.TOOL,
                    name=tool.name,
                )
            return result

    async def _carry_out(self, call: Call, tool: BaseTool, args: dict[str, Any]) -> Any:
        attempt, context = self.attempt, call.context
        if not self.own_pauses:
            return await self._send(call, tool, args)
        started = attempt.recorded(f"{call.name} started")
        if started is not None:
            result, args, changes = started.value
            ActionsWatch(context).reapply(changes)
        else:
            watch = ActionsWatch(context)
            result, args, ran = await self._confirmed(call, tool, args)
            if not (tool.is_long_running and ran):
                return result
            result = storable(result)
            await attempt.record.aio(
                f"{call.name} started",
                [result, args, watch.changes()],
                kind=StepKind.NOTE,
                name=tool.name,
            )
        wait = await pauses.decided(
            attempt,
            f"{call.name} result",
            WaitKind.QUESTION,
            payload=result,
            tool=tool.name,
            args=args,
        )
        context.actions.skip_summarization = None
        return pauses.as_response(wait)

    async def _confirmed(
        self, call: Call, tool: BaseTool, args: dict[str, Any]
    ) -> tuple[Any, dict[str, Any], bool]:
        """The result after every confirmation, the arguments approved, and whether it ran."""
        attempt, context = self.attempt, call.context
        skips = context.actions.skip_summarization
        rounds = itertools.count()
        while True:
            round = next(rounds)
            key = f"{call.name} confirmation {round}"
            if (found := attempt.recorded(key)) is not None:
                shown = found.value
            else:
                if round == 0 and await tool.check_require_confirmation(args, context):
                    shown = None
                else:
                    result = await self._send(call, tool, args)
                    requests = context.actions.requested_tool_confirmations
                    asked = requests.pop(context.function_call_id or "", None)
                    if asked is None:
                        return result, args, not isinstance(result, _Told)
                    shown = {"hint": asked.hint, "payload": storable(asked.payload)}
                    context.actions.skip_summarization = skips
                await attempt.record.aio(key, shown, kind=StepKind.NOTE, name=tool.name)
            wait = await pauses.decided(
                attempt, key, WaitKind.APPROVAL, payload=shown, tool=tool.name, args=args
            )
            if wait.status is not WaitStatus.APPROVED:
                return {"error": wait.refusal}, args, False
            args = wait.answer
            context.tool_confirmation = ToolConfirmation(confirmed=True, **(shown or {}))

    async def _send(self, call: Call, tool: BaseTool, args: dict[str, Any]) -> Any:
        attempt, context, outer = self.attempt, call.context, call.outer
        # An effect that asks for approval may do so beside a sibling that already has.
        if not attempt.halts.pauses:
            attempt.proceed()
        # An AgentTool's inner session is thrown away, so its effects count as the outer call's.
        hidden = outer and outer.place and outer.context.session is not context.session
        call_id = outer.place.call_id if hidden and outer and outer.place else None
        call.place = Place(call.name, call_id=call_id or context.function_call_id)
        try:
            with at(call.place):
                return await self._guard.call(tool, args, context)
        except EffectError as error:
            return _Told(error=str(error))


def _beside(failure: Any, effects: str) -> dict[str, Any]:
    """Told only of a failure, a model would do it all again."""
    return {**(failure if isinstance(failure, dict) else {"result": failure}), "effects": effects}


class _Told(dict[str, Any]):
    """What a guard says in place of a tool's result."""
