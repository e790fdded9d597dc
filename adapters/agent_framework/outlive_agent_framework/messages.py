"""A run's input, and what Outlive has to tell a model, as the framework's messages."""

import copy
import json
from collections.abc import Iterable, Sequence
from typing import Any

from agent_framework import (
    GROUP_ANNOTATION_KEY,
    SUMMARY_OF_MESSAGE_IDS_KEY,
    Content,
    Message,
    normalize_messages,
)

from outlive import UsageError
from outlive.adapter import Messages, Requested, values
from outlive_agent_framework import encoding

APPROVALS = "function_approval_request", "function_approval_response"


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
    if any(content.type in APPROVALS for content in contents(given)):
        raise UsageError(
            "In a durable run an approval is a wait. Answer it with ledger.waits.approve or "
            "ledger.waits.reject, and then use resume(run_id)."
        )
    return encoding.dump(given, "input")


def contents(messages: Iterable[Message]) -> list[Content]:
    return [content for message in messages for content in message.contents]


def gist(reply: Sequence[Message]) -> tuple[str, list[Any]]:
    calls = [(one.call_id, one.name, one.arguments) for one in contents(reply) if is_call(one)]
    return "".join(message.text for message in reply), calls


def text_of(answer: Any) -> str:
    return answer if isinstance(answer, str) else json.dumps(values.plain(answer))


def is_call(content: Content) -> bool:
    """Whether this asks the application for a result, and not the provider."""
    return content.type == "function_call" and not (content.informational_only or content.hosted)


def group_of(message: Message) -> dict[str, Any]:
    """What compaction has noted on it."""
    found = message.additional_properties.get(GROUP_ANNOTATION_KEY)
    return found if isinstance(found, dict) else {}


def is_summary(message: Message) -> bool:
    """Compaction puts one before the messages that it stands for, which stay, as excluded."""
    return SUMMARY_OF_MESSAGE_IDS_KEY in group_of(message)


def open_calls(messages: Sequence[Message]) -> list[Content]:
    calls: dict[str | None, Content] = {}
    for content in contents(messages):
        if is_call(content):
            calls[content.call_id] = content
        elif content.type == "function_result":
            calls.pop(content.call_id, None)
    return list(calls.values())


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
        message.contents = [one for one in message.contents if one.type not in APPROVALS]
        kept += [message] if message.contents else []
    return kept


class Codec(Messages[Message]):
    def __init__(self) -> None:
        self.met: list[Any] = []
        """The stored form of each message that has passed through, in order."""
        self.drafted: dict[tuple[Any, ...], tuple[list[Content], Any]] = {}
        """Each draft repeats the one before. Clear this to see what has changed in a content."""

    def dump(self, value: Message) -> Any:
        about = value.role, value.author_name, value.message_id, str(value.additional_properties)
        key = *about, *map(id, value.contents)
        if key not in self.drafted or not value.contents:
            self.met.append(stored := encoding.dump(value, "A message"))
            self.drafted[key] = list(value.contents), stored  # so that their ids are not used again
        return self.drafted[key][1]

    def load(self, stored: Any) -> Message:
        self.met.append(stored)
        message: Message = encoding.load(stored)
        return message

    def identify(self, item: Message) -> str:
        return values.canonical([item.role, item.text, [one.call_id for one in item.contents]])

    def message(self, text: str) -> Message:
        return Message("user", [text])

    def calls(self, message: Message) -> list[Requested]:
        calls = (one.function_call or one for one in message.contents)
        named = {call.call_id or "": call.name or "" for call in calls if is_call(call)}
        return [Requested(*pair) for pair in named.items()]

    def answers(self, message: Message) -> list[str]:
        return [one.call_id or "" for one in message.contents if one.type == "function_result"]

    def closing(self, told: Sequence[tuple[Requested, str]]) -> list[Message]:
        return [Message("tool", [Content.from_function_result(c.id, result=t) for c, t in told])]

    def of_input(self, input: Any) -> list[Message]:
        """A workflow that has run on the same thread may have had any input."""
        given = encoding.load(input)
        if isinstance(given, str):
            return [self.message(given)]
        is_ours = isinstance(given, list) and all(isinstance(one, Message) for one in given)
        return given if is_ours else []
