"""ADK's events as neutral messages, and with a notice in the place of one."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from google.adk.events import Event
from google.genai import types

from outlive.adapter import Items, Message, ToolUse, as_text

_NO_SIGNATURE = b"skip_thought_signature_validator"
"""Gemini wants the signature of a call's reasoning, or else these words."""

_ATTACHED = ("inline_data", "file_data", "executable_code", "code_execution_result")


def text_of(content: types.Content | None) -> str:
    return "".join(p.text for p in (content and content.parts) or () if p.text and not p.thought)


def result_text(result: Any) -> str:
    """Without the dict that ADK puts around a plain result, or Outlive around a refusal."""
    if isinstance(result, dict) and list(result) in (["result"], ["error"]):
        [result] = result.values()
    return as_text(result)


def is_adks(named: types.FunctionCall | types.FunctionResponse) -> bool:
    """As a request for a confirmation, for input or for credentials is, and its answer."""
    return (named.name or "").startswith(("adk_request_", "adk_framework"))


def is_users(event: Event) -> bool:
    """A message in the user's name, and no answer to a call."""
    return event.author == "user" and bool(event.content) and not event.get_function_responses()


def _results(event: Event) -> list[types.FunctionResponse]:
    """Not the placeholder that ADK stores while a call waits."""
    actions = event.actions
    waiting = {
        *(actions.requested_tool_confirmations or ()),
        *(actions.requested_auth_configs or ()),
    }
    return [r for r in event.get_function_responses() if not is_adks(r) and r.id not in waiting]


def _attachments(parts: Sequence[Any]) -> tuple[str, ...]:
    found = ((name, getattr(part, name, None)) for part in parts for name in _ATTACHED)
    return tuple(getattr(it, "mime_type", None) or name for name, it in found if it is not None)


def _is_attached(part: types.Part) -> bool:
    return bool(_attachments([part]))


def read_content(content: types.Content | None, agent: str | None) -> list[Message]:
    """What it says besides results. `agent` is None for the user."""
    parts = (content and content.parts) or []
    asked = (p.function_call for p in parts if p.function_call and not is_adks(p.function_call))
    calls = tuple(ToolUse(id=c.id or "", name=c.name or "", args=c.args or {}) for c in asked)
    text, attached = text_of(content), _attachments(parts)
    if not (text or calls or attached):
        return []
    role: Any = "user" if agent is None else "assistant"
    return [Message(role=role, text=text, calls=calls, attachments=attached, agent=agent)]


def without_args(part: types.Part) -> types.Part:
    assert part.function_call is not None
    call = types.FunctionCall(id=part.function_call.id, name=part.function_call.name, args={})
    return types.Part(
        function_call=call, thought_signature=part.thought_signature and _NO_SIGNATURE
    )


def saying(result: types.FunctionResponse, text: str) -> types.Part:
    response = types.FunctionResponse(id=result.id, name=result.name, response={"result": text})
    return types.Part(function_response=response)


class EventItems(Items[Event]):
    """Not a request's contents: by then calls have lost their ids, and other agents their roles."""

    def read(self, item: Event) -> list[Message]:
        if item.partial or item.content is None:
            return []
        agent = None if item.author == "user" else item.author
        results = [
            Message(
                role="tool",
                text=result_text(result.response),
                call_id=result.id or "",
                attachments=_attachments(result.parts or ()),
                agent=agent,
            )
            for result in _results(item)
        ]
        return [*results, *read_content(item.content, agent)]

    def rewrite(self, item: Event, messages: Sequence[Message]) -> Event:
        assert item.content is not None
        results, stock = _results(item), item.content.parts or []
        told = {id(r): m.text for r, m in zip(results, messages, strict=False) if m.withheld}
        said = next((m for m in messages[len(results) :] if m.withheld), None)
        parts = [types.Part(text=said.text)] if said and said.text else []
        for part in stock:
            if (result := part.function_response) is not None:
                parts.append(saying(result, told[id(result)]) if id(result) in told else part)
            elif said is None or (said.attachments and _is_attached(part)):
                parts.append(part)
            elif part.function_call is not None:
                parts.append(without_args(part))
        # A provider pairs results with calls only if they come first.
        parts.sort(key=lambda part: part.function_response is None)
        return with_content(item, types.Content(role=item.content.role, parts=parts))


def with_content(event: Event, content: types.Content | None) -> Event:
    gone = dict.fromkeys(("output", "grounding_metadata", "citation_metadata"))
    return event.model_copy(update={"content": content, **gone})


def time_of(event: Event) -> datetime | None:
    try:
        return datetime.fromtimestamp(event.timestamp, UTC)
    except (OverflowError, OSError, ValueError):
        return None


class Around(NamedTuple):
    """A tool call that has run an agent or a node in the caller's own session."""

    position: int
    """Of the event that asks for it."""
    id: str


def calls_around(events: Sequence[Event]) -> list[list[Around]]:
    """For each event, the outermost first. A delegated task is none: it talks to the user."""
    if not any("@" in (event.branch or "") or "/" in event.node_info.path for event in events):
        return [[] for _ in events]  # the usual case, and this runs for every request
    asked: dict[str, int] = {}
    unanswered: dict[str, int] = {}
    found: list[list[Around]] = []
    for position, event in enumerate(events):
        if unanswered and is_users(event) and not event.node_info.path:
            unanswered.clear()  # the thread has gone on without them
        for result in _results(event) if unanswered else ():
            unanswered.pop(result.id or "", None)
        named = [one.rpartition("@")[2] for one in (event.branch or "").split(".") if "@" in one]
        ids = {id for id in named if id in asked}
        # What a tool starts with `run_node` has no branch of its own.
        ids |= {id for id, at in unanswered.items() if _is_below(event, events[at], named)}
        if ids:
            ids -= {event.isolation_scope, *(events[asked[id]].isolation_scope for id in ids)}
        found.append(sorted(Around(asked[id], id) for id in ids) if ids else [])
        for call in event.get_function_calls():
            if call.id and not is_adks(call):
                asked[call.id] = unanswered[call.id] = position
    return found


def _is_below(event: Event, caller: Event, named: list[str]) -> bool:
    is_a_siblings = any(call.id in named for call in caller.get_function_calls())
    is_under = event.node_info.path.startswith(f"{caller.node_info.path}/")
    return is_under and not is_a_siblings and event.invocation_id == caller.invocation_id


ITEMS = EventItems()
