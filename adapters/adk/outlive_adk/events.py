"""Which of a session's events are a run's, what tells them apart, and which nodes they finish."""

import copy
import json
import re
from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

from google.adk.events import Event
from google.adk.sessions import Session
from google.genai import types

from outlive.adapter import values
from outlive_adk import private

REQUEST_INPUT = "adk_request_input"
_REQUESTS = ("adk_request_confirmation", "adk_request_credential")


def own_events(session: Session, start: int, agents: Collection[str] = ()) -> list[Event]:
    """The run's message and events. Others may have written to the session in between.

    An earlier release stored the events of custom `agents` as they came, with no invocation id.
    """
    since = session.events[start:]
    message = next((e for e in since if e.author == "user" and e.content), None)
    if message is None:
        return []
    return [
        event
        for event in since
        if event.invocation_id == message.invocation_id
        or event.actions.compaction
        or (not event.invocation_id and event.author in agents)
    ]


class Answer(NamedTuple):
    asked_in: str | None
    """The id of the event with the call, if there is one in its branch."""
    branch: str | None
    call_id: str | None


class Repeats:
    """Finds a reply that a retried agent was given again, because a call of it had raised."""

    def __init__(self) -> None:
        self._open: dict[Hashable, tuple[list[types.FunctionCall], set[str | None]]] = {}

    def has(self, event: Event) -> bool:
        """Call it with each event in turn."""
        lane, calls = (event.node_info.path, event.branch), event.get_function_calls()
        earlier, unanswered = self._open.get(lane, ([], set()))
        unanswered -= {response.id for response in event.get_function_responses()}
        if not calls_tools(event):
            return False
        self._open[lane] = calls, {call.id for call in calls}
        return bool(unanswered) and calls == earlier


class Answers:
    """Which calls an event answers. A model may use an id again, so each goes with its event's."""

    def __init__(self) -> None:
        self._asked_in: dict[Hashable, str] = {}

    def add(self, event: Event) -> None:
        """Call it with each event in turn."""
        for call in event.get_function_calls():
            self._asked_in[event.branch, call.id] = event.id

    def of(self, event: Event) -> list[Answer]:
        return [
            Answer(self._asked_in.get((event.branch, response.id)), event.branch, response.id)
            for response in event.get_function_responses()
        ]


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


def shape(event: Event, callers: set[str]) -> tuple[Hashable, ...]:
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


def calls_tools(event: Event) -> bool:
    """Whether a model asks for a tool in it, so that a replay comes to that call again."""
    return not all(map(_is_made_by_adk, event.get_function_calls()))


def _is_made_by_adk(call: types.FunctionCall) -> bool:
    """The `request_input` tool has the name of a node's question, but only that has its own id."""
    if call.name == REQUEST_INPUT:
        return "interruptId" in (call.args or {})
    return call.name in _REQUESTS or (call.name or "").startswith("adk_framework")


def make_equal(event: Event, stored: Event) -> None:
    """In place, because ADK goes on to call the tools that this very object names."""
    event.id, event.timestamp = stored.id, stored.timestamp
    event.long_running_tool_ids = stored.long_running_tool_ids
    # Here too an equal value keeps its type.
    if event.content and stored.content and _as_json(event.content) != _as_json(stored.content):
        event.content = stored.content.model_copy(deep=True)
    delta = event.actions.state_delta
    for key, value in stored.actions.state_delta.items():
        # An equal value keeps its type, which storage may have turned into JSON's.
        mine = private.json_safe({key: delta[key]}) if key in delta else {}
        if values.canonical(mine) != values.canonical({key: value}):
            delta[key] = copy.deepcopy(value)


def _as_json(content: types.Content) -> str:
    return values.canonical(private.json_safe({"it": content.model_dump(exclude_none=True)}))


def ancestors(path: str) -> list[str]:
    return [path[:index] for index, character in enumerate(path) if character == "/"]


def in_view(
    events: list[Event], earlier: list[Event], went_on: Callable[[str], bool]
) -> tuple[set[str], list[Event]]:
    """The paths of the workflow nodes that have finished, and the events that stay in view.

    `earlier` are the invocation's events from before the run: a task that waits for the user goes
    on in the next run. `went_on` says whether the node at a path halted after giving its output.
    """
    finished: set[str] = set()
    asking: set[str] = set()
    agents = {event.node_info.path for event in earlier if calls_tools(event)}
    latest: dict[str, str] = {}
    for event in events:
        path = event.node_info.path
        for node in (*ancestors(path), path):
            latest[node.rpartition("@")[0]] = node
        if calls_tools(event):
            agents.add(path)
        elif any(call.name == REQUEST_INPUT for call in event.get_function_calls()):
            asking.add(path)
        result = event.output is not None or event.node_info.message_as_output
        if "/" in path and (result or event.actions.route is not None) and not went_on(path):
            finished.add(path)
        for name, node in ((event.actions.agent_state or {}).get("nodes") or {}).items():
            if node.get("status") == private.node_completed() and f"{path}/{name}" in latest:
                finished.add(latest[f"{path}/{name}"])
    # An agent that starts over calls its tools again, with whatever runs inside them.
    starting_over = agents - finished
    finished = {path for path in finished if starting_over.isdisjoint(ancestors(path))}
    asking = {path for path in asking if starting_over.isdisjoint([*ancestors(path), path])}
    kept: list[Event] = []
    asked: set[str | None] = set()
    for event in events:
        path = event.node_info.path
        answers = event.author == "user" and any(
            response.id in asked for response in event.get_function_responses()
        )
        if answers or path in asking or not finished.isdisjoint([*ancestors(path), path]):
            kept.append(event)
            asked.update(call.id for call in event.get_function_calls())
    return finished, kept
