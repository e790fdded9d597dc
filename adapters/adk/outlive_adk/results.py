"""A finished run's events and text, and how they are found in its session again."""

import json
from collections.abc import Collection
from typing import Any

from google.adk.events import Event
from google.adk.sessions import Session
from pydantic_core import to_jsonable_python

from outlive import OutliveError
from outlive.adapter import Finished
from outlive_adk.events import own_events
from outlive_adk.history import OutliveSessionService


class ModelError(OutliveError):
    """The invocation ended on an error that ADK reported in an event, such as a blocked reply.

    The run fails with this, and `resume` asks the model again.
    """


def finished(session: Session, start: int, agents: Collection[str] = ()) -> Finished:
    message, *events = own_events(session, start, agents)
    stored: list[Any] = [session.app_name, session.user_id, session.id, message.id, len(events)]
    if unnamed := sorted({event.author for event in events if not event.invocation_id}):
        stored.append(unnamed)
    last = _last_said([event for event in events if not event.error_code or _says(event)])
    return Finished(events, None if last is None else _says(last), stored)


async def load(service: OutliveSessionService, stored: Any) -> list[Event]:
    app_name, user_id, session_id, first, count, *unnamed = stored
    session = await service.get_session(app_name=app_name, user_id=user_id, session_id=session_id)
    if session is None:
        return []
    events = session.events
    start = next((i for i, event in enumerate(events) if event.id == first), len(events))
    return own_events(session, start, *unnamed)[1 : 1 + count]


def raise_if_failed(events: list[Event]) -> None:
    if (last := _last_said(events)) and not _says(last):
        raise ModelError(f"{last.author} ended with {last.error_code}: {last.error_message}")


def _says(event: Event) -> str | None:
    parts = event.content.parts if event.content else None
    if text := "".join(part.text for part in parts or () if part.text and not part.thought):
        return text
    if event.output is None or isinstance(event.output, str):
        return event.output
    return json.dumps(to_jsonable_python(event.output, serialize_unknown=True), ensure_ascii=False)


def _last_said(events: list[Event]) -> Event | None:
    said = (e for e in reversed(events) if e.author != "user" and (e.error_code or _says(e)))
    return next(said, None)
