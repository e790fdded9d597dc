"""A run's input, and what Outlive has to tell a model, as the framework's messages."""

import copy
import json
from collections.abc import Iterable, Sequence
from typing import Any

from agent_framework import Content, Message, normalize_messages

from outlive import UsageError
from outlive.adapter import Items, values
from outlive_agent_framework import encoding

_APPROVALS = "function_approval_request", "function_approval_response"


def prepare(input: Any) -> Any:
    if isinstance(input, str):
        return input
    parts = input if isinstance(input, list | tuple) else [input]
    if not parts or not all(isinstance(part, str | Content | Message) for part in parts):
        raise UsageError(
            "The input must be a string, a Content, a Message or a list of those, not "
            f"{type(input).__name__}. To continue a run, use resume(run_id)."
        )
    given = normalize_messages(list(parts))
    if any(content.type in _APPROVALS for content in contents(given)):
        raise UsageError(
            "In a durable run an approval is a wait. Answer it with ledger.waits.approve or "
            "ledger.waits.reject, and then use resume(run_id)."
        )
    return [encoding.dump(message, "input") for message in given]


def of_input(prepared: Any) -> list[Message]:
    if isinstance(prepared, str):
        return [Message("user", [prepared])]
    return [encoding.load(message) for message in prepared]


def contents(messages: Iterable[Message]) -> list[Content]:
    return [content for message in messages for content in message.contents]


def text_of(answer: Any) -> str:
    return answer if isinstance(answer, str) else json.dumps(values.plain(answer))


def is_call(content: Content) -> bool:
    """Whether this asks the application for a result, and not the provider."""
    return content.type == "function_call" and not (content.informational_only or content.hosted)


def open_calls(messages: Sequence[Message]) -> list[Content]:
    """Those since the user last spoke. A result for an older one would be out of place."""
    answered: set[str | None] = set()
    found: list[Content] = []
    for message in reversed(messages):
        if message.role == "user" and any(one.type not in _APPROVALS for one in message.contents):
            break
        for content in reversed(message.contents):
            if is_call(content) and content.call_id not in answered:
                found.append(content)
            if is_call(content) or content.type == "function_result":
                answered.add(content.call_id)
    return found[::-1]


def result_of(call_id: str | None, messages: Sequence[Message]) -> Content | None:
    """The latest one, since models use an id again."""
    for message in reversed(messages):
        for content in reversed(message.contents):
            if content.call_id == call_id and content.type in ("function_result", "function_call"):
                return content if content.type == "function_result" else None
    return None


def add_to(result: Content, text: str) -> None:
    """In place: the framework has put this very object in the response and in history."""
    result.items = [*(result.items or ()), Content.from_text(text)]
    result.result = f"{result.result}\n{text}" if result.result else text


def without_approvals(messages: Iterable[Message]) -> list[Message]:
    kept = []
    for message in map(copy.copy, messages):
        message.contents = [one for one in message.contents if one.type not in _APPROVALS]
        kept += [message] if message.contents else []
    return kept


class Messages(Items[Message]):
    def identify(self, item: Message) -> str:
        return values.canonical([item.role, item.text, [one.call_id for one in item.contents]])

    def message(self, text: str) -> Message:
        return Message("user", [text])
