"""What a model is shown of a session after `ledger.revoke`.

ADK builds each request from a copy of the session in which notices stand for what is withheld. So
the notices are also in other agents' context, and in the request that a `before_model_callback`
gets.

- The thoughts of a withheld reply are left out, and its calls get Gemini's placeholder for a
  signature.
- A summary that covers a withheld event becomes a notice. Later summaries are written from the
  notices.
- The result of a delegated task, of `finish_task` or of `set_model_response` is withheld as a reply
  is.
- In a run that has read what is revoked, the input of an agent node or an inner agent becomes a
  notice, unless it repeats a message or a call that is still shown.
- State of 20 characters or more that a withheld event has set, as by `output_key`, is taken out of
  an instruction that quotes it.
- An artifact that a withheld call has saved is a notice in `load_artifacts`.
- `previous_interaction_id` is dropped, and the history is sent in full.
- `OutliveMemoryService` takes in the notices, in `add_session_to_memory` and in
  `add_events_to_memory` with a `session_id`. A run that is shown a memory, also by
  `preload_memory`, cites what that memory drew on.

A revocation does not reach:

- Invocations that are not runs, such as those of a plain `Runner`.
- What your code reads for itself: `session.events`, state, artifacts, a function node's input.
  ADK's `ModelConsultTool` and remote agents read the session in that way, and so does any other
  memory service.
- State that code has reworded, or that was set by an event which is not withheld.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from google.adk.events import Event
from google.adk.sessions import Session
from google.genai import types

from outlive.adapter import (
    WITHHELD,
    Place,
    Replay,
    Speech,
    Store,
    as_args,
    digest,
    flow,
    notice_for,
    withheld,
)
from outlive_adk.items import ITEMS, Around, calls_around, is_users, text_of, with_content
from outlive_adk.places import current_call

HEEDS = "outlive_withheld"
"""In a summary's metadata: `withheld_in`, as it was for the summary's writer."""


@dataclass
class Sight:
    """What one request may be shown."""

    speech: Speech[Event]
    events: list[Event]
    """Of the agent's session, one for one."""
    changed: list[tuple[Event, Event]] = field(default_factory=list)
    """As each is stored and as it is shown. Also those of the sessions around the agent's."""
    kept: list[Event] = field(default_factory=list)


def is_same(one: Session, other: Session) -> bool:
    return (one.app_name, one.user_id, one.id) == (other.app_name, other.user_id, other.id)


async def look(
    replay: Replay, session: Session, main: Session, place: Place, agent: str, *, shown: bool
) -> Sight:
    """`main` is the run's own session, which that of an `AgentTool` is not."""
    views: list[_View] = []
    speeches: list[Speech[Event]] = []
    call = current_call.get()
    while True:
        if not views or not is_same(views[-1].session, session):
            views.append(_View(session, is_inner=not is_same(session, main)))
        view = views[-1]
        is_inside = call is not None and is_same(call.context.session, session)
        own = view.enter(call.own_id if call and is_inside else None)
        events = [view.stored[position] for position in own]
        speeches.append(
            await replay.speech.aio(events, ITEMS, agent=agent, shown=shown, place=place)
        )
        view.take(own, speeches[-1].request)
        if call is None or not speeches[0].seen:
            break
        place, session, call, shown = call.around, call.context.session, call.outer, False
    sight = Sight(speeches[0], views[0].shown)
    if sight.speech.seen:
        for view in reversed(views):
            view.complete(sight)
    return sight


class _View:
    """Core judges one agent's messages at a time.

    A session also holds the events of agents inside tool calls, summaries, and what code has
    handed to an agent.
    """

    def __init__(self, session: Session, *, is_inner: bool = False) -> None:
        self.session, self._is_inner = session, is_inner
        self.stored, self.shown = list(session.events), list(session.events)
        self._around = calls_around(self.stored)
        self._entered: set[Around] = set()

    def enter(self, call_id: str | None) -> list[int]:
        """The positions of the events that are directly in the latest such call, or in none."""
        calls = [call for some in self._around for call in some if call.id == call_id]
        call = max(calls, default=None)
        if call_id is not None and call is None:
            return []
        self._entered.update(calls[-1:])
        return [
            position
            for position, some in enumerate(self._around)
            if (call in some and call.position == some[-1].position if call else not some)
            and not _is_node_input(self.stored[position])
        ]

    def take(self, positions: Sequence[int], events: Sequence[Event]) -> None:
        for position, event in zip(positions, events, strict=True):
            self.shown[position] = event

    def complete(self, sight: Sight | None = None) -> None:
        """Withhold what follows from core's verdicts."""
        stored, shown = self.stored, self.shown
        calls = self._withheld_calls() - self._entered
        spoilt = {
            old.invocation_id for old, new in zip(stored, shown, strict=True) if old is not new
        }
        handed = []
        for n, event in enumerate(stored):
            if event.actions.compaction is not None:
                shown[n] = self._summary(n)
            elif event.content is None:
                continue
            elif calls.intersection(self._around[n]):
                shown[n] = _notice(event)
            elif _is_node_input(event) or (is_users(event) and self._is_inner):
                handed.append(n)
            elif event.invocation_id in spoilt and _is_unread(event):
                shown[n] = with_content(event, None)
        if sight is None:
            return
        sight.kept += [e for n, e in enumerate(stored) if e is shown[n] and n not in handed]
        if sight.speech.follows_revoked:
            known = {text for event in sight.kept for text in texts_of(event)}
            for n in handed:
                text = text_of(stored[n].content)
                if (
                    text.strip() not in known
                    and not set(strings_in(as_args(text)) or [text]) <= known
                ):
                    shown[n] = _notice(stored[n])
        sight.changed += [
            pair for pair in zip(stored, shown, strict=True) if pair[0] is not pair[1]
        ]

    def _withheld_calls(self) -> set[Around]:
        """Those whose arguments or result have given way."""
        asked: dict[str | None, Around] = {}
        found: set[Around] = set()
        for position, (old, new) in enumerate(zip(self.stored, self.shown, strict=True)):
            calls = {c.id: Around(position, c.id or "") for c in old.get_function_calls()}
            asked.update(calls)
            if old is not new:
                results = new.get_function_responses()
                found.update(calls.values())
                gone = (r.id for r in old.get_function_responses() if r not in results)
                found.update(asked[id] for id in gone if id in asked)
        return found

    def _summary(self, position: int) -> Event:
        event = self.stored[position]
        heeded = (event.custom_metadata or {}).get(HEEDS)
        if withheld_in(event, self.stored[:position], self.shown[:position]) in (None, heeded):
            return event
        assert event.actions.compaction is not None
        notice = {
            "compacted_content": types.Content(role="model", parts=[types.Part(text=WITHHELD)])
        }
        compaction = event.actions.compaction.model_copy(update=notice)
        actions = event.actions.model_copy(update={"compaction": compaction})
        return event.model_copy(update={"actions": actions, "content": None})


def withheld_in(summary: Event, stored: Sequence[Event], shown: Sequence[Event]) -> str | None:
    """A digest of the withheld events among those that it covers."""
    covers = summary.actions.compaction
    ids = [
        old.id
        for old, new in zip(stored, shown, strict=True)
        if covers
        and old is not new
        and old.actions.compaction is None
        and covers.start_timestamp <= old.timestamp <= covers.end_timestamp
    ]
    return digest(*ids).hex() if ids else None


def _is_node_input(event: Event) -> bool:
    """ADK shows it to a node's agent as a user's message, and does not store it."""
    return is_users(event) and bool(event.node_info.path)


def _is_unread(event: Event) -> bool:
    """Reasoning alone, or a request for confirmation, which has a copy of the call."""
    return event.author != "user" and not (event.get_function_responses() or ITEMS.read(event))


def _notice(event: Event) -> Event:
    messages = [notice_for(message) for message in ITEMS.read(event)]
    return ITEMS.rewrite(event, messages) if messages else with_content(event, None)


def strings_in(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [text for one in value for text in strings_in(one)]
    return [value.strip()] if isinstance(value, str) and value.strip() else []


def texts_of(event: Event) -> Iterator[str]:
    """Each form in which ADK may quote a part of it."""
    compaction = event.actions.compaction
    content = compaction.compacted_content if compaction else event.content
    yield from strings_in([text_of(content), event.output if content else None])
    for part in (content and content.parts) or ():
        call, result = part.function_call, part.function_response
        value = dict(sorted((call.args or {}).items())) if call else result and result.response
        yield from strings_in([part.text, value, str(value) if value else None])


async def shown_of(store: Store, thread: str, session: Session) -> list[Event]:
    """The session's events, one for one, for what reads them beside an agent's request."""
    view = _View(session)
    own = view.enter(None)
    events = [view.stored[position] for position in own]
    view.take(own, await flow.arun(withheld(store, thread, events, ITEMS)))
    view.complete()
    return view.shown
