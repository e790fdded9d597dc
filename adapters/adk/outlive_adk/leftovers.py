"""What interrupted invocations left out: true answers to open calls, and unstored messages."""

from collections.abc import Iterable, Sequence

from google.adk.events import Event
from google.adk.plugins import BasePlugin
from google.adk.sessions import BaseSessionService, Session
from google.genai import types

from outlive import Caller, StepKind
from outlive.adapter import (
    Attempt,
    Store,
    Truth,
    Unfinished,
    call_outcomes,
    note_stored,
    split_unstored,
    unfinished_before,
)
from outlive_adk.messages import message_id_of, to_message
from outlive_adk.pauses import is_pause, open_calls
from outlive_adk.wiring import Interceptor


async def close_leftovers(
    attempt: Attempt,
    service: BaseSessionService,
    session: Session,
    plugins: Iterable[BasePlugin],
) -> None:
    """Mend the session before a run's message is added, unless that answers a pause."""
    if any(part.function_response for part in to_message(attempt.input).parts or ()):
        return
    unfinished = await unfinished_before(attempt)
    run_ids = [run.id for run in unfinished]
    await close_open_calls(
        attempt.store, attempt.caller, service, session, run_ids=run_ids, pauses_too=bool(run_ids)
    )
    # Another agent on this thread has a session of its own.
    ours = [run for run in unfinished if run.agent == attempt.row.agent]
    if ours and not any(map(_screens_messages, plugins)):
        await _add_unstored(attempt.tenant, ours, service, session)


async def close_open_calls(
    store: Store,
    caller: Caller,
    service: BaseSessionService,
    session: Session,
    *,
    run_ids: Sequence[str] = (),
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
    outcomes = await call_outcomes(store, caller, asked, run_ids)
    closing: dict[str, Event] = {}
    for event, call in reversed(found):
        own = outcomes[call.id or ""]
        within = [outcomes[one] for one in inner[call.id or ""]]
        told = [one.text for one in (own, *within) if one.truth is not Truth.NOT_RUN] or [own.text]
        response = types.FunctionResponse(
            id=call.id, name=call.name, response=_response(own.truth, " ".join(told))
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


async def correct_aborted(store: Store, caller: Caller, event: Event) -> None:
    """ADK answers a cancelled call with "aborted", though its effect goes on."""
    responses = {response.id or "": response for response in event.get_function_responses()}
    for call_id, outcome in (await call_outcomes(store, caller, responses)).items():
        if outcome.truth is not Truth.NOT_RUN:
            responses[call_id].response = _response(outcome.truth, outcome.text)


def _response(truth: Truth, text: str) -> dict[str, str]:
    return {"result" if truth is Truth.DONE else "error": text}


async def note_failure(attempt: Attempt, session: Session) -> None:
    id = message_id_of(attempt.tenant, attempt.run_id)
    if any(event.id == id for event in session.events):
        await note_stored(attempt)


async def _add_unstored(
    tenant: str, runs: Sequence[Unfinished], service: BaseSessionService, session: Session
) -> None:
    present = {event.id for event in session.events}
    _, unstored = await split_unstored(
        runs, lambda run: message_id_of(tenant, run.id) in present or _has_begun(run)
    )
    missing: list[Event] = []
    for run in unstored:
        if parts := [p for p in to_message(run.input).parts or () if not p.function_response]:
            id, content = message_id_of(tenant, run.id), types.Content(role="user", parts=parts)
            missing.append(Event(id=id, invocation_id=id, author="user", content=content))
    if missing:
        await service.append_events(session, missing)


def _has_begun(run: Unfinished) -> bool:
    """Then a message that is not under its id was stored by a host, or has been deleted."""
    return any(kind is not StepKind.STATUS for kind, _ in run.journal - {(StepKind.NOTE, "layout")})


def _screens_messages(plugin: BasePlugin) -> bool:
    """Such a plugin may redact or refuse a message, so none may reach the session around it."""
    overrides = type(plugin).on_user_message_callback is not BasePlugin.on_user_message_callback
    return overrides and not isinstance(plugin, Interceptor)
