"""A run's events in its session, across attempts.

An attempt starts the invocation over, on the session as it was when the run began. What it emits
is matched with what earlier attempts stored, and only the rest is appended. The exception is a
workflow node that has finished or is asking for input: its events stay in view, and ADK's own
resume passes over it.
"""

import copy
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Hashable
from typing import Any

from google.adk.events import Event
from google.adk.sessions import BaseSessionService, Session, State
from google.adk.sessions.base_session_service import GetSessionConfig, ListSessionsResponse

from outlive import StepKind
from outlive.adapter import Attempt, Place
from outlive_adk import typed
from outlive_adk.changes import restored, storable
from outlive_adk.events import (
    Answer,
    Answers,
    Repeats,
    ancestors,
    calls_tools,
    in_view,
    make_equal,
    own_events,
    shape,
    static_path,
)
from outlive_adk.history import OutliveSessionService
from outlive_adk.notes import Notes

UNFINISHED = "unfinished "
"""Before a node's path, the key of the note that it halted after it had given its output."""


class Undo:
    """Records what a key of state held before the run first changed it, if it held anything."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._unchanged: dict[str, Any] = {}
        self.before: dict[str, Any] = {}
        for self._count in itertools.count():
            if (found := attempt.recorded(f"state {self._count}")) is None:
                break
            self.before.update(restored(found.value))

    def begin(self, state: dict[str, Any]) -> None:
        self._unchanged = {
            key: copy.deepcopy(value)
            for key, value in state.items()
            if key not in self.before and not key.startswith(State.TEMP_PREFIX)
        }

    async def cover(self, event: Event) -> None:
        """Call before the event is stored."""
        keys = event.actions.state_delta.keys() & self._unchanged.keys()
        if old := {key: storable(self._unchanged.pop(key)) for key in keys}:
            key, self._count = f"state {self._count}", self._count + 1
            await self._attempt.record.aio(key, old, kind=StepKind.NOTE, name="state")


class RunSessionService(BaseSessionService):
    """The session service of one attempt. `start` is where the run's message is, or will be."""

    def __init__(
        self,
        notes: Notes,
        service: OutliveSessionService,
        stored: Session,
        start: int,
        message_id: str,
        agents: Collection[str],
    ) -> None:
        self._notes, self._attempt = notes, notes.replay.attempt
        self._service, self._message_id = service, message_id
        self._undo = Undo(self._attempt)
        self._begun = False
        self.at_work: dict[str, Place] = {}
        """By path, the function nodes that are running. A sibling's pause lets them finish."""
        events = own_events(stored, start, agents)
        start = start if events else len(stored.events)
        self.stored, self.start = stored, start
        self.message = events[0] if events else None
        self.own = own = events[1:]
        before = stored.events[:start] if own else []
        earlier = [event for event in before if event.invocation_id == events[0].invocation_id]
        self._finished, self._kept = in_view(own, earlier, lambda path: UNFINISHED + path in notes)
        self._unapplied: dict[str, list[dict[str, Any]]] = defaultdict(list)
        """By path, the changes to state of the nodes that the replay has yet to skip."""
        kept = {id(event) for event in self._kept}
        self._callers = {static_path(e.node_info.path) for e in own if calls_tools(e)}
        self._unmatched: dict[Hashable, deque[Event]] = defaultdict(deque)
        self._answered: Counter[Answer] = Counter()
        self._answers_by_event: dict[str, list[Answer]] = {}
        state = copy.deepcopy(stored.state)
        self._repeats, stored_twice = Repeats(), Repeats()
        self._answers, stored_answers = Answers(), Answers()
        for event in own:
            # The replay begins on the state before the run, which `Undo` gives back below.
            for key in event.actions.state_delta:
                state.pop(key, None)
            if not stored_twice.has(event) and id(event) not in kept:
                self._unmatched[shape(event, self._callers)].append(event)
                stored_answers.add(event)
                self._answers_by_event[event.id] = answers = stored_answers.of(event)
                self._answered.update(answers)
        state.update(self._undo.before)
        ours = {id(event) for event in events}
        self._theirs = [event for event in stored.events[start:] if id(event) not in ours]
        self.live = stored.model_copy(update={"state": state, "events": stored.events[:start]})

    def expects_calls(self, path: str, branch: str | None) -> bool:
        """Whether a stored reply in this lane has tool calls that the replay has not reached."""
        return any(
            (event.node_info.path, event.branch) == (path, branch) and calls_tools(event)
            for events in self._unmatched.values()
            for event in events
        )

    def emitted(self) -> list[Event]:
        """The run's events, less the errors that its finished nodes got past."""
        kept = {event.id for event in self._kept if event.error_code}
        return [event for event in self.live.events[self.start + 1 :] if event.id not in kept]

    def has_stored(self, event: Event) -> bool:
        """Whether an earlier attempt has stored this event, which has yet to be appended."""
        is_skipped = event.node_info.path in self._finished
        return is_skipped or self._stored_as(event) is not None

    def _stored_as(self, event: Event) -> Event | None:
        """The first that is alike and answers the same calls.

        Results that were stored apart are left over. Given for a later call, they would make ADK
        hide that call from the model, which would then make it again.
        """
        alike = self._unmatched.get(shape(event, self._callers), ())
        answers = self._answers.of(event)
        if not any(answer.asked_in for answer in answers):
            return next(iter(alike), None)
        return next((one for one in alike if {*self._answers_by_event[one.id]} == {*answers}), None)

    def catch_up(self, path: str) -> None:
        """Apply to state what a node did, now that ADK has skipped it."""
        for delta in self._unapplied.pop(path, ()):
            self.live.state.update(delta)
            delta.clear()

    async def append_event(self, session: Session, event: Event) -> Event:
        if event.partial:
            return event
        if not self._begun:
            return await self._begin(session, event)
        if self._repeats.has(event):
            return await super().append_event(session, event)
        if (earlier := self._stored_as(event)) is not None:
            self._unmatched[shape(event, self._callers)].remove(earlier)
            self._answered.subtract(self._answers_by_event[earlier.id])
            make_equal(event, earlier)
        elif self._is_new(event):
            await self._undo.cover(event)
            await typed.keep(self._notes, event)
            await self._store(self._without_answered(event))
            if event.output is not None and event.content is None:
                key, name = f"output {event.id}", event.node_info.name
                await self._notes.entry(key, name, StepKind.STEP).keep.aio(None)
        self._answers.add(event)
        return await super().append_event(session, event)

    async def _begin(self, session: Session, event: Event) -> Event:
        self._begun = True
        if self.message is None:
            event.id = self._message_id
            await self._store(event)
        else:
            make_equal(event, self.message)
        await super().append_event(session, event)
        for theirs in self._theirs:
            session.state.update(copy.deepcopy(theirs.actions.state_delta))
        self._undo.begin(session.state)
        answered = max((i for i, e in enumerate(self._kept) if e.author == "user"), default=-1)
        for index, kept in enumerate(self._kept):
            kept = typed.as_it_was(self._notes, kept)
            # Code that runs again before the node must not see yet what the node did.
            if index > answered and (delta := kept.actions.state_delta):
                kept.actions.state_delta, path = {}, kept.node_info.path
                for node in *ancestors(path), path:
                    self._unapplied[node].append(delta)
            await super().append_event(session, kept)
        return event

    def _is_new(self, event: Event) -> bool:
        # What ADK emits while it unwinds is not true, and a replay emits again whatever is.
        path, halts = event.node_info.path, self._attempt.halts
        goes_on = path in self.at_work and not (self.at_work[path].halted or halts.is_over)
        if (halts.any and not goes_on) or path in self._finished:
            return False
        # A checkpoint from the middle of a replay would be taken for news of later nodes.
        return event.actions.agent_state is None or not any(
            earlier.actions.agent_state is None and not earlier.error_code
            for events in self._unmatched.values()
            for earlier in events
        )

    def _without_answered(self, event: Event) -> Event:
        """When one of several calls raises, ADK stores the others' results on their own."""
        again = {answer for answer in self._answers.of(event) if self._answered[answer] > 0}
        if not again or event.content is None:
            return event
        self._answered.subtract(again)
        ids = {answer.call_id for answer in again}
        parts = [
            part
            for part in event.content.parts or ()
            if not part.function_response or part.function_response.id not in ids
        ]
        content = event.content.model_copy(update={"parts": parts}) if parts else None
        return event.model_copy(update={"content": content})

    async def _store(self, event: Event) -> None:
        # The service trims temporary state from the event, and the live session needs it.
        actions = event.actions.model_copy()
        await self._service.append_event(self.stored, event.model_copy(update={"actions": actions}))

    async def get_session(
        self,
        *,
        app_name: str,
        user_id: str,
        session_id: str,
        config: GetSessionConfig | None = None,
    ) -> Session | None:
        if (app_name, user_id, session_id) == (self.live.app_name, self.live.user_id, self.live.id):
            return self.live
        return await self._service.get_session(
            app_name=app_name, user_id=user_id, session_id=session_id, config=config
        )

    async def create_session(self, **arguments: Any) -> Session:
        return await self._service.create_session(**arguments)

    async def list_sessions(self, **arguments: Any) -> ListSessionsResponse:
        return await self._service.list_sessions(**arguments)

    async def delete_session(self, **arguments: Any) -> None:
        await self._service.delete_session(**arguments)

    async def get_user_state(self, **arguments: Any) -> dict[str, Any]:
        return await self._service.get_user_state(**arguments)
