"""A session's own state as it stood earlier. No event says what it began as."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from google.adk.events import Event
from google.adk.sessions import Session, State

_SHARED = (State.APP_PREFIX, State.USER_PREFIX, State.TEMP_PREFIX)


def state_after(events: Iterable[Event], initial: Mapping[str, Any]) -> dict[str, Any]:
    state = dict(initial)
    for event in events:
        state.update(event.actions.state_delta)
    return {key: value for key, value in state.items() if not key.startswith(_SHARED)}


def began_with(session: Session, recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Of a session that was imported or is older than that record, what no event has changed."""
    changed = state_after(session.events, {})
    untouched = {key: value for key, value in session.state.items() if key not in changed}
    return state_after((), {**recorded, **untouched})


def keep_initial(rewind: Event, events: Sequence[Event], initial: Mapping[str, Any]) -> None:
    """ADK clears each key that no event had set before the point that it rewinds to."""
    target, delta = rewind.actions.rewind_before_invocation_id, rewind.actions.state_delta
    point = next((n for n, event in enumerate(events) if event.invocation_id == target), None)
    if point is not None:
        then = state_after(events[:point], initial)
        delta.update({key: then[key] for key in initial if key in delta and delta[key] is None})
