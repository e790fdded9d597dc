"""In a durable run, each of ADK's ways to pause becomes a wait, also inside an `AgentTool`.

`require_confirmation` and `request_confirmation()` become an approval, whose `payload` has the hint
and the payload that the tool gave. The tool then runs with the approved arguments, or the model is
told of the refusal.

- `approve` gives the tool the payload that it showed. To fill that in, answer instead:
  `ledger.waits.answer(wait, {"days": 5}, by="ann")` confirms the call, with that value as
  `tool_confirmation.payload`.
- After an approver's edit the transcript keeps the call as the model made it, and the result says
  under `edits` what was changed.
- A workflow node's confirmation cannot be edited. Use `@ledger.effect(approval=True)` there.

A long-running tool, such as ADK's `request_input`, becomes a question. Its `args` are the call's,
its `payload` is what the tool returned, and the answer is the tool's result.

A node's `RequestInput` becomes a question whose `payload` has the message and the schema, which an
answer must fit. The node gets the answer, or `{"error": ...}` if the question was rejected or has
expired. If its schema rules that out, the run fails with `NoAnswer`.

A request for credentials becomes a question whose `tool` is `adk_request_credential`. Answer it as
a client would answer ADK. The answer is stored in the ledger like any other.
"""

from collections.abc import Iterable
from typing import Any

from google.adk.events import Event
from google.adk.tools.tool_confirmation import ToolConfirmation
from google.genai import types

from outlive import NoAnswer, Wait, WaitKind, WaitStatus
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
        # A tool's own pause became a wait in `calls.py`, and never reaches ADK.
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
            if wait.status in (WaitStatus.REJECTED, WaitStatus.EXPIRED) and _bars_errors(accepts):
                raise NoAnswer(wait)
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


def _bars_errors(schema: dict[str, Any] | None) -> bool:
    """Whether ADK would fail on being given {"error": ...} as the answer."""
    kind, required = (schema or {}).get("type"), set((schema or {}).get("required", ()))
    is_other = kind in ("integer", "number", "string", "boolean", "array")
    return is_other or (kind == "object" and bool(required - {"error"}))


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
