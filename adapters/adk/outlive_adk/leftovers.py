"""Answering the tool calls that an interrupted invocation left open, with what is true of them."""

from collections.abc import Collection

from google.adk.events import Event
from google.adk.sessions import BaseSessionService, Session
from google.genai import types

from outlive import flow
from outlive.adapter import Caller, Truth, call_outcomes
from outlive.db import Store
from outlive_adk.pauses import is_pause, open_calls


async def close_open_calls(
    store: Store,
    caller: Caller,
    service: BaseSessionService,
    session: Session,
    *,
    run_ids: Collection[str] = (),
    pauses_too: bool = False,
) -> None:
    """Close the last invocation's calls. One that is merely paused is left alone, unless told."""
    if not session.events:
        return
    last = next((e.invocation_id for e in reversed(session.events) if e.content), None)
    if any(event.actions.rewind_before_invocation_id for event in session.events[-1:]):
        return
    events = [event for event in session.events if event.invocation_id == last]
    found = open_calls(events)
    if not pauses_too:
        # A delegated task stays open while its agent talks to the user.
        tasks = {event.isolation_scope for event in events}
        pauses = [event.branch or "" for event, call in found if is_pause(event, call)]
        found = [
            (event, call)
            for event, call in found
            if call.id not in tasks
            and not is_pause(event, call)
            and not any(f"@{call.id}" in branch for branch in pauses)
        ]
    ids = [call.id or "" for _, call in found]
    inner = {
        outer: [
            call.id or ""
            for event in events
            if f"@{outer}" in (event.branch or "")
            for call in event.get_function_calls()
        ]
        for outer in ids
    }
    asked = {*ids, *(one for some in inner.values() for one in some)}
    outcomes = await flow.arun(call_outcomes(store, caller, asked, run_ids))
    closing: dict[str, Event] = {}
    for event, call in reversed(found):
        own = outcomes[call.id or ""]
        within = [outcomes[one] for one in inner[call.id or ""]]
        told = [one.text for one in (own, *within) if one.truth is not Truth.NOT_RUN] or [own.text]
        key = "result" if own.truth is Truth.DONE else "error"
        response = types.FunctionResponse(
            id=call.id, name=call.name, response={key: " ".join(told)}
        )
        answer = closing.setdefault(
            event.id,
            Event(
                invocation_id=event.invocation_id,
                author=event.author,
                branch=event.branch,
                isolation_scope=event.isolation_scope,
                content=types.Content(role="user", parts=[]),
            ),
        )
        assert answer.content is not None and answer.content.parts is not None
        answer.content.parts.insert(0, types.Part(function_response=response))
    if closing:
        await service.append_events(session, list(closing.values()))
