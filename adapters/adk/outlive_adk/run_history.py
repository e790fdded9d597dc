"""A run's events in its session, across attempts.

An attempt starts the invocation over, on the session as it was when the run began. What it emits
is matched with what earlier attempts stored, and only the rest is appended. The exception is a
workflow node that has finished or is asking for input: its events stay in view, and ADK's own
resume passes over it.
"""

import copy
import itertools
import json
import re
from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from typing import Any

from google.adk.events import Event
from google.adk.sessions import BaseSessionService, Session, State
from google.adk.sessions.base_session_service import GetSessionConfig, ListSessionsResponse

from outlive import StepKind
from outlive.adapter import Attempt, values
from outlive_adk import private
from outlive_adk.history import OutliveSessionService
from outlive_adk.hooks import storable

REQUEST_INPUT = "adk_request_input"


class Undo:
    """Records what a key of state held before the run first changed it, if it held anything."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._unchanged: dict[str, Any] = {}
        self.before: dict[str, Any] = {}
        for self._count in itertools.count():
            if (found := attempt.recorded(f"state {self._count}")) is None:
                break
            self.before.update(found.value)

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
        attempt: Attempt,
        service: OutliveSessionService,
        stored: Session,
        start: int,
        message_id: str,
    ) -> None:
        self._attempt, self._service, self._message_id = attempt, service, message_id
        self._undo = Undo(attempt)
        self._begun = False
        events = own_events(stored, start)
        start = start if events else len(stored.events)
        self.stored, self.start = stored, start
        self.message = events[0] if events else None
        self.own = own = events[1:]
        self._finished, self._kept = _in_view(own)
        kept = {id(event) for event in self._kept}
        self._callers = {static_path(e.node_info.path) for e in own if _calls_tools(e)}
        self._unmatched: dict[Hashable, deque[Event]] = defaultdict(deque)
        self._answered: Counter[Hashable] = Counter()
        state = copy.deepcopy(stored.state)
        for event in own:
            for key in event.actions.state_delta:
                state.pop(key, None)
            if id(event) not in kept:
                self._unmatched[_shape(event, self._callers)].append(event)
                self._answered.update(_answers(event))
        state.update(self._undo.before)
        ours = {id(event) for event in events}
        self._theirs = [event for event in stored.events[start:] if id(event) not in ours]
        self.live = stored.model_copy(update={"state": state, "events": stored.events[:start]})

    def expects_calls(self, path: str, branch: str | None) -> bool:
        """Whether a stored reply in this lane has tool calls that the replay has not reached."""
        return any(
            (event.node_info.path, event.branch) == (path, branch) and _calls_tools(event)
            for events in self._unmatched.values()
            for event in events
        )

    async def append_event(self, session: Session, event: Event) -> Event:
        if event.partial:
            return event
        if not self._begun:
            return await self._begin(session, event)
        if alike := self._unmatched.get(_shape(event, self._callers)):
            _make_equal(event, earlier := alike.popleft())
            self._answered.subtract(_answers(earlier))
        elif self._is_new(event):
            await self._undo.cover(event)
            await self._store(self._without_answered(event))
            if event.output is not None and event.content is None:
                name = event.node_info.name
                await self._attempt.record.aio(f"output {event.id}", None, name=name)
        return await super().append_event(session, event)

    async def _begin(self, session: Session, event: Event) -> Event:
        self._begun = True
        if self.message is None:
            event.id = self._message_id
            await self._store(event)
        else:
            _make_equal(event, self.message)
        await super().append_event(session, event)
        for theirs in self._theirs:
            session.state.update(copy.deepcopy(theirs.actions.state_delta))
        self._undo.begin(session.state)
        for kept in self._kept:
            await super().append_event(session, kept.model_copy(deep=True))
        return event

    def _is_new(self, event: Event) -> bool:
        # What ADK emits while it unwinds is not true, and a replay emits again whatever is.
        if self._attempt.halted or event.node_info.path in self._finished:
            return False
        # A checkpoint from the middle of a replay would be taken for news of later nodes.
        return event.actions.agent_state is None or not any(
            earlier.actions.agent_state is None and not earlier.error_code
            for events in self._unmatched.values()
            for earlier in events
        )

    def _without_answered(self, event: Event) -> Event:
        """When one of several calls raises, ADK stores the others' results on their own."""
        again = {answer for answer in _answers(event) if self._answered[answer] > 0}
        if not again or event.content is None:
            return event
        self._answered.subtract(again)
        parts = [
            part
            for part in event.content.parts or ()
            if not part.function_response or (event.branch, part.function_response.id) not in again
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


def own_events(session: Session, start: int) -> list[Event]:
    """The run's message and events. Others may have written to the session in between."""
    since = session.events[start:]
    message = next((e for e in since if e.author == "user" and e.content), None)
    if message is None:
        return []
    return [e for e in since if e.invocation_id == message.invocation_id or e.actions.compaction]


def static_path(path: str) -> str:
    """A node's path without the numbers of its runs."""
    return re.sub(r"@[^/]*", "", path)


def _lasting_path(path: str, callers: set[str]) -> str:
    """Numbers tell apart runs of one node, but shift under an agent whose calls are replayed."""
    names = path.split("/")
    return "/".join(
        static_path(name) if static_path("/".join(names[:depth])) in callers else name
        for depth, name in enumerate(names)
    )


def _shape(event: Event, callers: set[str]) -> Hashable:
    """What an event keeps on replay, though ids, clocks and callbacks give other values."""
    actions = event.actions
    return (
        event.author,
        event.branch,
        _lasting_path(event.node_info.path, callers),
        tuple(call.name for call in event.get_function_calls()),
        tuple(response.name for response in event.get_function_responses()),
        event.content is None,
        event.output is None or event.content is not None,
        event.error_code,
        actions.end_of_agent,
        actions.compaction is None,
        json.dumps(actions.agent_state, sort_keys=True, default=str),
    )


def _answers(event: Event) -> list[Hashable]:
    return [(event.branch, response.id) for response in event.get_function_responses()]


def _calls_tools(event: Event) -> bool:
    return any(not (call.name or "").startswith("adk_") for call in event.get_function_calls())


def _make_equal(event: Event, stored: Event) -> None:
    """In place, because ADK goes on to call the tools that this very object names."""
    event.id, event.timestamp = stored.id, stored.timestamp
    event.long_running_tool_ids = stored.long_running_tool_ids
    if event.content is not None and stored.content is not None:
        event.content = stored.content.model_copy(deep=True)
    delta = event.actions.state_delta
    for key, value in stored.actions.state_delta.items():
        # An equal value keeps its type, which storage may have turned into JSON's.
        mine = private.json_safe({key: delta[key]}) if key in delta else {}
        if values.canonical(mine) != values.canonical({key: value}):
            delta[key] = copy.deepcopy(value)


def _ancestors(path: str) -> list[str]:
    return [path[:index] for index, character in enumerate(path) if character == "/"]


def _in_view(events: list[Event]) -> tuple[set[str], list[Event]]:
    """The paths of the workflow nodes that have finished, and the events that stay in view."""
    finished: set[str] = set()
    asking: set[str] = set()
    agents: set[str] = set()
    latest: dict[str, str] = {}
    for event in events:
        path = event.node_info.path
        for node in (*_ancestors(path), path):
            latest[node.rpartition("@")[0]] = node
        if _calls_tools(event):
            agents.add(path)
        elif any(call.name == REQUEST_INPUT for call in event.get_function_calls()):
            asking.add(path)
        result = event.output is not None or event.node_info.message_as_output
        if "/" in path and (result or event.actions.route is not None):
            finished.add(path)
        for name, node in ((event.actions.agent_state or {}).get("nodes") or {}).items():
            if node.get("status") == private.NODE_COMPLETED and f"{path}/{name}" in latest:
                finished.add(latest[f"{path}/{name}"])
    # An agent that starts over calls its tools again, with whatever runs inside them.
    starting_over = agents - finished
    finished = {path for path in finished if starting_over.isdisjoint(_ancestors(path))}
    asking = {path for path in asking if starting_over.isdisjoint([*_ancestors(path), path])}
    kept: list[Event] = []
    asked: set[str | None] = set()
    for event in events:
        path = event.node_info.path
        answers = event.author == "user" and any(
            response.id in asked for response in event.get_function_responses()
        )
        if answers or path in asking or not finished.isdisjoint([*_ancestors(path), path]):
            kept.append(event)
            asked.update(call.id for call in event.get_function_calls())
    return finished, kept
