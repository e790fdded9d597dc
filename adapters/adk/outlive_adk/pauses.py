"""ADK's ways to pause, as waits."""

from collections.abc import Iterable
from typing import Any

from google.adk.events import Event
from google.adk.tools.tool_confirmation import ToolConfirmation
from google.genai import types

from outlive import Wait, WaitKind, WaitStatus
from outlive.adapter import Signature
from outlive_adk import private
from outlive_adk.events import REQUEST_INPUT
from outlive_adk.notes import Notes


def open_calls(events: Iterable[Event]) -> list[tuple[Event, types.FunctionCall]]:
    """The calls that have no response, each with its event. Models reuse ids."""
    found: list[tuple[Event, types.FunctionCall]] = []
    for event in events:
        for response in event.get_function_responses():
            calls = [pair for pair in found if pair[1].id == response.id]
            calls.sort(key=lambda pair: pair[0].branch == event.branch)
            found = [pair for pair in found if not calls or pair is not calls[-1]]
        found.extend((event, call) for call in event.get_function_calls())
    return found


def is_pause(event: Event, call: types.FunctionCall) -> bool:
    return call.id in (event.long_running_tool_ids or ())


async def answers(notes: Notes, events: list[Event]) -> types.Content | None:
    """The message that continues an invocation which ADK has paused, or None if it has ended."""
    attempt, parts, unanswered = notes.replay.attempt, [], []
    for event, call in open_calls(events):
        if not is_pause(event, call) or not (call.name or "").startswith("adk_"):
            continue
        key, shown = f"pause {event.id} {call.id}", call.args or {}
        spot = notes.entry(key, "pause").spot
        if (about := _confirmation(event, call)) is not None:
            about |= {"spot": spot, "accepts": Signature(editable=False)}
            wait = await attempt.ask.aio(key, WaitKind.APPROVAL, **about)
            if wait.status is WaitStatus.APPROVED and wait.entered is not None:
                # Its wait was stored without a schema, so the edit was not refused.
                about |= {"after": wait, "problem": "a node takes its arguments from the graph"}
                wait = await attempt.ask.aio(key, WaitKind.APPROVAL, **about)
            approved = wait.status is WaitStatus.APPROVED
            filled_in = wait.status is WaitStatus.ANSWERED
            payload = wait.answer if filled_in else about["payload"]["payload"]
            confirmation = ToolConfirmation(confirmed=approved or filled_in, payload=payload)
            response = confirmation.model_dump(mode="json")
        else:
            tool = None if call.name == REQUEST_INPUT else call.name
            schema = None if tool else shown.get("response_schema")
            # ADK takes an answer out of {"result": ...} before it checks it.
            accepts = schema | {"x-envelope": "result"} if isinstance(schema, dict) else None
            wait = await attempt.ask.aio(
                key, WaitKind.QUESTION, payload=shown, tool=tool, spot=spot, accepts=accepts
            )
            response = as_response(wait)
        if wait.status is WaitStatus.OPEN:
            unanswered.append(wait)
        answer = types.FunctionResponse(id=call.id, name=call.name, response=response)
        parts.append(types.Part(function_response=answer))
    if unanswered:
        attempt.park(unanswered)
    if not parts:
        return None
    await notes.leave_behind(f"{key} answered", [notes.replay.root])
    return types.Content(role="user", parts=parts)


def _confirmation(event: Event, call: types.FunctionCall) -> dict[str, Any] | None:
    """What to show an approver, if the call asks for a confirmation."""
    shown = call.args or {}
    if call.name == "adk_request_confirmation":
        original, asked = shown["originalFunctionCall"], shown["toolConfirmation"]
        tool, args = original["name"], original.get("args") or {}
        hint, payload = asked.get("hint"), asked.get("payload")
    elif private.is_confirmation_of_node(call.id, event.node_info.path):
        tool, args = shown["payload"]["tool_name"], shown["payload"]["args"]
        hint, payload = shown["message"], shown["payload"].get("confirmation_payload")
    else:
        return None
    return {"tool": tool, "args": args, "payload": {"hint": hint, "payload": payload}}


def as_response(question: Wait) -> dict[str, Any]:
    if question.status is not WaitStatus.ANSWERED:
        return {"error": question.refusal}
    answer = question.answer
    return answer if isinstance(answer, dict) and answer else {"result": answer}
