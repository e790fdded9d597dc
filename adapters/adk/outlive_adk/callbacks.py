"""The callbacks of agents and plugins. One that has finished is answered from the record.

The record has its verdict, and its changes to state and to its arguments. It runs again only to
rebuild what no record can hold. `current_run().replaying` is then true, its effects are not
repeated, and its recorded verdict and state win.

- If it changed a model request, it runs again while that request has no reply.
- If it changed its plugin's attributes, as `ReflectAndRetryToolPlugin` does to count failures, it
  runs once for each new plugin object, such as that of another process.
- If it put a live object in `temp:` state or changed a request's `tools_dict`, it runs in each
  attempt.

Anything else that a callback keeps in memory, such as a global, is not rebuilt. Keep it in state.

An `on_tool_error_callback` or `on_model_error_callback` that does the job by other means must
return its result. The error then stands, and the call is not made again. If every callback returns
`None`, their effects count as alerts: a retry or a resume tries the call again, and does not repeat
an equal alert.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from google.adk.agents import Context, InvocationContext
from google.adk.events import Event
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.plugins import BasePlugin
from pydantic import BaseModel

from outlive import StepKind
from outlive.adapter import Codec, Entry, Place, at, current_place, digest, values
from outlive_adk import plugin_memory, private
from outlive_adk.alerts import Report
from outlive_adk.changes import TEMP, ActionsWatch, can_keep, storable
from outlive_adk.events import shape
from outlive_adk.notes import Unkept
from outlive_adk.places import Lanes
from outlive_adk.replies import Replies, Reply, is_error, name_calls

_EDITABLE = ("args", "tool_args", "tool_response", "result", "llm_response", "user_message")
"""The arguments that a callback may change in place."""
_OF_THE_RUN = ("on_user_message", "before_run", "after_run")
_UNRECORDED = ("on_event", "on_agent_error", "on_run_error")


class _Outcome(Codec[Any]):
    """What one callback returned, and what it did to its arguments."""

    def __init__(self, kind: str, given: Mapping[str, Any], plugin: BasePlugin | None) -> None:
        self._given, self._plugin = given, plugin
        self.context: Context | None = given.get("callback_context") or given.get("tool_context")
        self.invocation: InvocationContext = (
            private.invocation_of(self.context) if self.context else given["invocation_context"]
        )
        # A recorded error does not bring back what its tool had changed.
        watch = ActionsWatch.from_the_start if kind == "on_tool_error" else ActionsWatch
        self._watch = self.context and watch(self.context)
        self._record: dict[str, Any] = {}

    def _forms(self) -> dict[str, Any]:
        editable = {name: self._given[name] for name in _EDITABLE if name in self._given}
        return {name: values.dumps(storable(value)) for name, value in editable.items()}

    def _hidden(self) -> dict[str, Any]:
        """Whatever else it may change, by what would need that change again."""
        request: LlmRequest | None = self._given.get("llm_request")
        state = {} if self.context else self.invocation.session.state
        return {
            "request": request and request.model_dump(exclude_none=True, warnings=False),
            "plugin": self._plugin and plugin_memory.picture(self._plugin),
            "attempt": (request and dict(request.tools_dict), {k: id(v) for k, v in state.items()}),
        }

    async def observe(self, work: Callable[[], Awaitable[Any]]) -> Any:
        forms, hidden, ended = self._forms(), self._hidden(), self.invocation.end_invocation
        verdict = await work()
        if isinstance(verdict, LlmResponse):
            name_calls(verdict)
        edited = {k: self._given[k] for k, form in self._forms().items() if form != forms[k]}
        needs = {name for name, now in self._hidden().items() if now != hidden[name]}
        state = self._watch.state() if self._watch else {}
        live = [verdict, *edited.values(), *(v for k, v in state.items() if k.startswith(TEMP))]
        if not all(map(can_keep, live)):
            needs.add("attempt")
        self._record = {
            "edited": {name: storable(value) for name, value in edited.items()},
            "needs": sorted(needs),
            "ends": self.invocation.end_invocation and not ended,
        }
        return verdict

    async def collect(self) -> None:
        self._record["changes"] = self._watch and await self._watch.achanges()

    def stands(self, value: Any) -> bool:
        return not (self._watch and self._watch.paused())

    def dump(self, value: Any) -> Any:
        return {"verdict": storable(value), **{k: v for k, v in self._record.items() if v}}

    def load(self, stored: Any) -> Any:
        if self._watch:
            self._watch.reapply(stored.get("changes"))
        for name, form in stored.get("edited", {}).items():
            _overwrite(self._given[name], values.restore(form))
        if stored.get("ends"):
            self.invocation.end_invocation = True
        return values.restore(stored["verdict"])


def _overwrite(target: Any, source: Any) -> None:
    if isinstance(target, list):
        target[:] = source
    elif isinstance(target, dict):
        target.clear()
        target.update(source)
    elif isinstance(target, BaseModel) and isinstance(source, BaseModel):
        vars(target).update(vars(source))


class Callbacks:
    def __init__(self, lanes: Lanes, replies: Replies, is_stored: Callable[[Event], bool]) -> None:
        self._lanes, self._replies, self._is_stored = lanes, replies, is_stored
        self._replay, self._attempt, self._notes = lanes.replay, lanes.attempt, lanes.notes
        self._alerts = lanes.alerts
        self._unrecorded = Place("unrecorded callbacks")
        self._replay.pass_over(self._unrecorded)

    async def run(
        self,
        kind: str,
        plugin: BasePlugin | None,
        given: Mapping[str, Any],
        work: Callable[[], Awaitable[Any]],
    ) -> Any:
        """`kind` is as in "before_tool", and `plugin` is None for an agent's own callback."""
        if kind == "after_run" and self._attempt.halted:
            return None  # the run has not ended
        is_partial = getattr(given.get("llm_response"), "partial", False)
        is_cleanup = isinstance(given.get("error"), asyncio.CancelledError) or _is_cancelled()
        if kind in _UNRECORDED or is_partial or is_cleanup:
            with at(self._place_apart(plugin, given.get("event"))):
                return await work()
        # An agent's go by their order, so that a function can be renamed while a run waits.
        name = plugin.name if plugin else ""
        outcome = _Outcome(kind, given, plugin)
        around, what, reply = self._position(kind, given, outcome)
        place = around.within(around.key("callback", kind, name, *what))
        about = self._key_of_subject(kind, given, reply)
        # An error that is tried again may be followed by another, which has its own verdict.
        has_raised = not kind.startswith("before") and about in self._attempt.raised
        key = digest(place.name, self._alerts.occasion(about) if about and has_raised else "").hex()
        answer = functools.partial(self._answer, key, place, kind, plugin, outcome, reply, work)
        error, response = given.get("error"), given.get("llm_response")
        if about and has_raised and response is not None:
            error = self._attempt.raised[about][0]  # which the model gave in place of a reply
        if not isinstance(error, Exception):
            return await answer()
        subject = reply.model if reply else given["tool"].name
        report = self._alerts.told(around, place, Report(error, about, subject))
        try:
            verdict = await answer()
        except Exception as raised:
            report.declined += raised is error
            raise
        report.declined += verdict is None and (response is None or is_error(response))
        return verdict

    async def _answer(
        self,
        key: str,
        place: Place,
        kind: str,
        plugin: BasePlugin | None,
        outcome: _Outcome,
        reply: Reply | None,
        work: Callable[[], Awaitable[Any]],
    ) -> Any:
        entry, found = self._notes.entry(key, f"{kind}_callback"), self._attempt.recorded(key)
        is_news = plugin is not None and plugin_memory.is_news(plugin, self._attempt.key, key)
        async with self._lanes.halting(place):
            if found is None:
                verdict = await self._perform(place, kind, outcome, work)
                return await self._keep(entry, kind, outcome, verdict)
            is_asked = reply is not None and not self._replies.is_recorded(reply)
            needed = {"attempt": True, "plugin": is_news, "request": is_asked}
            if self._lanes.by_position or any(map(needed.get, found.value.get("needs", ()))):
                place.repeats = True
                if not can_keep(verdict := await self._perform(place, kind, outcome, work)):
                    return verdict
            self._replay.pass_over(place)
            return entry.load(outcome, found)

    def _place_apart(self, plugin: BasePlugin | None, event: Event | None) -> Place | None:
        """For a callback that a replay may not come to. If it does, it must send the same."""
        if self._lanes.by_position:
            return current_place.get()
        if plugin is None or event is None or event.partial:
            return self._unrecorded
        lane = self._lanes.lane(event.node_info.path, event.branch)
        author, _, _, *rest = shape(event, set())
        place = Place(self._lanes.next_key("event", plugin.name, *lane, repr([author, rest])))
        place.repeats = self._is_stored(event)
        return place

    async def _keep(self, entry: Entry, kind: str, outcome: _Outcome, verdict: Any) -> Any:
        starts = outcome.context if kind == "before_agent" else None
        if verdict and starts and self._replies.has_begun(starts):
            verdict = None  # it has no record, and what it finds handled is the run's own work
        if outcome.stands(verdict):
            async with self._replay.busy(Place(entry.key)):
                await outcome.collect()
                await entry.keep.aio(outcome.dump(verdict))
        return verdict

    async def _perform(
        self, place: Place, kind: str, outcome: _Outcome, work: Callable[[], Awaitable[Any]]
    ) -> Any:
        if self._lanes.by_position:
            verdict = await outcome.observe(work)
            self._attempt.proceed(beside_pauses=True)
            return verdict
        key, name = f"{place.name} body", f"{kind}_callback"
        entry = self._replay.entry(key, StepKind.NOTE, name, inside=place.name, place=place.outer)

        async def observed() -> Any:
            return await outcome.observe(work)

        return await entry.perform.aio(
            observed, Unkept(), place=place, errors=False, beside_pauses=True
        )

    def _position(
        self, kind: str, given: Mapping[str, Any], outcome: _Outcome
    ) -> tuple[Place, list[str], Reply | None]:
        """The place in which such callbacks are counted, and what else tells this one apart."""
        context = outcome.context
        if context is None or kind in _OF_THE_RUN:
            # A replay has the answers to ADK's own pauses in view from the start.
            events, message = outcome.invocation.session.events, given.get("user_message")
            answers = (part.function_response for part in (message and message.parts) or ())
            said = sum(bool(e.author == "user" and e.get_function_responses()) for e in events)
            return self._lanes.around(), [str(said), *(a.id or "" for a in answers if a)], None
        if "model" in kind:
            reply = self._replies.reply_of(context)
            return reply.around, [], reply
        if "agent" in kind:
            return self._replies.place_of_agent(context), [], None
        call = self._replies.call_of(given["tool"].name, _args(given), context)
        return call.around if call else self._lanes.place_of(context), [], None

    def _key_of_subject(
        self, kind: str, given: Mapping[str, Any], reply: Reply | None
    ) -> str | None:
        """Of the reply or call that the callback is about."""
        if "tool" not in kind:
            return reply.key if reply else None
        call = self._replies.call_of(given["tool"].name, _args(given), given["tool_context"])
        return call.key if call else None


def _args(given: Mapping[str, Any]) -> dict[str, Any]:
    return dict(given.get("args") or given.get("tool_args") or {})


def _is_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
