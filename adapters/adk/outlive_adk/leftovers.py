"""What interrupted invocations left out: true answers to open calls, and unstored messages."""

from collections.abc import Collection, Iterable, Sequence

from google.adk.events import Event
from google.adk.plugins import BasePlugin
from google.adk.sessions import BaseSessionService, Session
from google.genai import types

from outlive import Run, flow
from outlive.adapter import Attempt, Caller, StepKind, Truth, call_outcomes
from outlive.db import Store
from outlive.runs.api import Runs
from outlive.runs.tables import run_key
from outlive_adk.intercepting import Interceptor
from outlive_adk.pauses import is_pause, open_calls

_STORED = "message"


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


def message_id_of(tenant: str, run_id: str) -> str:
    """The id of the event that holds a run's message, unless a host's runner stored it."""
    return f"run-{run_key(tenant, run_id).hex()[:32]}"


async def note_stored(attempt: Attempt, session: Session) -> None:
    """For a run that fails, perhaps before any step: its session may be deleted to be rid of it."""
    id = message_id_of(attempt.tenant, attempt.run_id)
    needed = not attempt.halted and not attempt.has_record(_STORED)
    if needed and any(event.id == id for event in session.events):
        await attempt.record.aio(_STORED, None, kind=StepKind.NOTE, name=_STORED)


async def add_unstored_messages(
    store: Store,
    service: BaseSessionService,
    session: Session,
    sent: Sequence[tuple[Run, types.Content]],
    plugins: Iterable[BasePlugin],
) -> None:
    """Add the messages of the runs that ended before ADK had stored them. `sent` is in order."""
    if not sent or any(map(_screens_messages, plugins)):
        return
    present = {event.id for event in session.events}
    missing: list[Event] = []
    for run, message in reversed(sent):
        id = message_id_of(run.tenant, run.id)
        if id in present or await _has_begun(store, run):
            break  # Those before it were added first.
        if parts := [part for part in message.parts or () if not part.function_response]:
            content = types.Content(role="user", parts=parts)
            missing.insert(0, Event(id=id, invocation_id=id, author="user", content=content))
    if missing:
        await service.append_events(session, missing)


async def _has_begun(store: Store, run: Run) -> bool:
    """Then a message that is not under its id was stored by a host, or has been deleted."""
    steps = await Runs(store).steps.aio(run.id)
    own = (step for step in steps if step.kind is not StepKind.STATUS)
    return any((step.kind, step.name) != (StepKind.NOTE, "layout") for step in own)


def _screens_messages(plugin: BasePlugin) -> bool:
    """Such a plugin may redact or refuse a message, so none may reach the session around it."""
    overrides = type(plugin).on_user_message_callback is not BasePlugin.on_user_message_callback
    return overrides and not isinstance(plugin, Interceptor)
