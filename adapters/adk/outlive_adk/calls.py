"""The tool calls of one attempt, as the kernel's calls, with ADK's pauses as waits."""

import contextlib
import itertools
from typing import Any

from google.adk.events import Event
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.tool_confirmation import ToolConfirmation
from pydantic_core import to_jsonable_python

from outlive import StepKind, Wait, WaitKind, WaitStatus
from outlive.adapter import Place, Results, at, values
from outlive_adk import pauses, private
from outlive_adk.changes import ActionsWatch, restored, split, storable
from outlive_adk.guarding import ToolGuard, signature_of
from outlive_adk.items import result_text
from outlive_adk.pending_changes import screens_results
from outlive_adk.places import Call, Lanes, current_call
from outlive_adk.replies import Reply


class _Results(Results[Any]):
    """Of one call. Its record also has what it did to its context."""

    def __init__(self, call: Call, lanes: Lanes) -> None:
        self._call, self._notes, self._watch = call, lanes.notes, ActionsWatch(call.context)
        self._extras: dict[str, Any] = {}

    async def collect(self) -> None:
        inner, temporary = split(self._call.inner_state)
        if temporary:
            await self._notes.keep(f"{self._call.key} inner", "state", temporary, temporary=True)
        self._extras = {"changes": await self._watch.achanges(), "inner_state": inner}

    def dump(self, value: Any) -> Any:
        return {"result": storable(value), **{k: v for k, v in self._extras.items() if v}}

    def load(self, stored: Any) -> Any:
        self._watch.reapply(stored.get("changes"))
        for inner in stored.get("inner_state"), self._notes.get(f"{self._call.key} inner"):
            self._call.context.session.state.update(restored(inner))
        return values.restore(stored["result"])

    def stands(self, value: Any) -> bool:
        return not self._watch.paused()

    def text(self, result: Any) -> str | None:
        is_screened = screens_results(private.invocation_of(self._call.context))
        return None if is_screened else result_text(result)

    def refusal(self, text: str) -> Any:
        return {"error": text}

    def amended(self, result: Any, text: str, about: str) -> Any:
        return {**(result if isinstance(result, dict) else {"result": result}), about: text}

    def is_failure(self, result: Any) -> bool:
        return self._call.inner_failed


class Calls:
    """With `own_pauses`, confirmations and long-running tools become waits.

    Otherwise they stay ADK's, for the client of a host to answer.
    """

    def __init__(self, lanes: Lanes, guard: ToolGuard, *, own_pauses: bool) -> None:
        self.own_pauses = own_pauses
        self._lanes, self._replay, self._notes = lanes, lanes.replay, lanes.notes
        self._guard = guard
        self._running: set[Call] = set()
        self._untold: dict[tuple[str | None, str | None], dict[str, Any]] = {}
        """By branch and call id: what a callback's answer says nothing of."""

    def saw(self, event: Event) -> None:
        for response in event.get_function_responses():
            if untold := self._untold.pop((event.branch, response.id), None):
                response.response = {**(response.response or {}), **untold}
        for call in self._running:
            if f"@{call.context.function_call_id}" in (event.branch or ""):
                call.inner_state.update(event.actions.state_delta)
                call.inner_ids.extend(one.id or "" for one in event.get_function_calls())
                if event.error_code or event.content or event.output is not None:
                    call.inner_failed = bool(event.error_code)

    async def call(self, reply: Reply, tool: BaseTool, args: dict[str, Any], context: Any) -> Any:
        call = reply.call(tool.name, args, context)
        results = _Results(call, self._lanes)

        async def run() -> Any:
            token = current_call.set(call)
            self._running.add(call)
            try:
                return await self._carry_out(call, tool, args)
            finally:
                self._running.remove(call)
                current_call.reset(token)
                if not (call.place and call.place.halted):
                    await results.collect()

        async with self._lanes.halting(call.around):
            result = await self._replay.call(call, run, results, place=reply.place)
        call.returned = True
        return result

    async def answered(self, reply: Reply, call: Call) -> None:
        """If a callback gave the result, the model also hears of what the call has sent."""
        context, attempt = call.context, self._replay.attempt
        if call.returned or attempt.halted or ActionsWatch.from_the_start(context).paused():
            return
        results = _Results(call, self._lanes)
        self._untold[context.branch, context.function_call_id] = await self._replay.answered(
            call, {}, results, place=reply.place
        )
        call.returned = True

    async def _carry_out(self, call: Call, tool: BaseTool, args: dict[str, Any]) -> Any:
        context, key = call.context, f"{call.key} started"
        if not self.own_pauses:
            return await self._guard.call(tool, args, context)
        if (started := self._notes.get(key)) is not None:
            result, args, changes = started
            ActionsWatch(context).reapply(changes)
        else:
            watch = ActionsWatch(context)
            result, args, ran = await self._confirmed(call, tool, args)
            if not (tool.is_long_running and ran):
                return result
            result = storable(result)
            await self._paused(call, key, [result, args, await watch.achanges()])
        shown = {"payload": _shown(result), "tool": tool.name, "args": args}
        wait = await self._replay.decided.aio(f"{call.key} result", WaitKind.QUESTION, **shown)
        context.actions.skip_summarization = None  # the model is to reply to the answer
        return pauses.as_response(wait)

    async def _confirmed(
        self, call: Call, tool: BaseTool, args: dict[str, Any]
    ) -> tuple[Any, dict[str, Any], bool]:
        """The result after every confirmation, the arguments approved, and whether it ran."""
        context, rounds = call.context, itertools.count()
        skips = context.actions.skip_summarization
        typed: dict[str, Any] = {}
        while True:
            round = next(rounds)
            key = f"{call.key} confirmation {round}"
            if key in self._notes:
                shown = self._notes.get(key)
            else:
                if round == 0 and await tool.check_require_confirmation(args, context):
                    shown = None
                else:
                    with at(_start_over(call) if round else call.place):
                        result = await self._guard.call(
                            tool, args | typed if typed else args, context
                        )
                    requests = context.actions.requested_tool_confirmations
                    if (asked := requests.pop(context.function_call_id or "", None)) is None:
                        return result, args, True
                    shown = {"hint": asked.hint, "payload": _shown(storable(asked.payload))}
                    context.actions.skip_summarization = skips
                await self._paused(call, key, shown)
            signature = signature_of(tool)
            wait: Wait = await self._replay.decided.aio(
                key, WaitKind.APPROVAL, payload=shown, tool=tool.name, args=args, accepts=signature
            )
            if wait.status is WaitStatus.ANSWERED:
                shown = {**shown, "payload": wait.answer}
            elif wait.status is WaitStatus.APPROVED:
                edits = wait.entered or {}
                typed = {name: value for name, value in typed.items() if name not in edits}
                if edits and wait.accepts is not None:
                    with contextlib.suppress(ValueError):  # it has passed, and may have been sent
                        typed |= signature.typed(args, edits)
                args = wait.answer
            else:
                return {"error": wait.refusal}, args, False
            context.tool_confirmation = ToolConfirmation(confirmed=True, **(shown or {}))

    async def _paused(self, call: Call, key: str, shown: Any) -> None:
        """From here on a replay skips what the tool has done so far."""
        assert call.place is not None
        await self._replay.finish.aio(call.place, f"tool {call.name!r}")
        await self._notes.leave_behind(f"{key} reached", [call.place])
        await self._replay.attempt.record.aio(key, shown, kind=StepKind.NOTE, name=call.name)


def _start_over(call: Call) -> Place:
    """For the tool's next run, which counts its effects from the start, and so repeats none."""
    assert call.place is not None
    call.place = call.place.within(call.key)
    call.place.entered = True
    return call.place


def _shown(form: Any) -> Any:
    """What a person sees of a stored value."""
    value = values.restore(form)
    return value if value is form else to_jsonable_python(value, serialize_unknown=True)
