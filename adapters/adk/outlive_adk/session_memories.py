"""A session's events as memories, the same through the memory service and `remember_thread`."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

from google.adk.events import Event, get_active_events
from google.genai import types

from outlive.adapter import digest
from outlive.adapter.memory import Conversation, Draft, Turn


def conversation_of(
    app: str,
    session: str | None,
    line: str | None,
    events: Sequence[Event],
    metadata: Mapping[str, Any] | None = None,
    is_spoken: Callable[[Event], bool] = lambda _: True,
) -> Conversation:
    """A fork has its source's events, so they are named after the `line` of forks."""

    def name(event: Event, of: str | None) -> str:
        return digest("adk", app, of, event.id).hex()[:24]

    def turn(event: Event) -> Turn:
        when, ref = datetime.fromtimestamp(event.timestamp).astimezone(), name(event, line)
        about = {"id": event.id, "author": event.author}
        content = event.content if is_spoken(event) else None
        draft = draft_of(content, ref, event.id, when, about, metadata)
        return Turn(ref, event.invocation_id, draft, event.author == "user", name(event, session))

    def names(some: Sequence[Event]) -> set[str]:
        return {name(event, of) for event in some for of in {line, session}}

    active = [event for event in get_active_events(list(events)) if not event.partial]
    rewinds = (event.actions.rewind_before_invocation_id for event in events if event.actions)
    return Conversation(
        name=digest(app, session).hex(),
        thread=session,
        turns=[turn(event) for event in active],
        retracted=list(names(events) - names(active)),
        rewound_to=[invocation for invocation in rewinds if invocation],
    )


def draft_of(
    content: types.Content | None,
    ref: str | None,
    alias: str | None,
    when: datetime | None,
    about: dict[str, Any],
    metadata: Mapping[str, Any] | None,
) -> Draft | None:
    parts = [part for part in (content and content.parts) or () if not part.thought]
    text = " ".join(part.text for part in parts if part.text)
    if content is None or not text.strip():
        return None
    dumped = [part.model_dump(exclude_none=True) for part in parts]
    native = {**about, "role": content.role}
    if dumped != [{"text": text}]:
        native["parts"] = dumped
    return Draft(
        text,
        ref=ref,
        alias=alias,
        happened_at=when,
        metadata=metadata,
        ttl=metadata.get("ttl") if metadata else None,
        native={"adk": native},
    )
