"""The framework's messages as neutral ones, and with a notice in the place of one."""

import base64
import copy
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from agent_framework import GROUP_ANNOTATION_KEY, GROUP_ID_KEY, Content, FunctionTool, Message

from outlive.adapter import Items, ToolUse, as_args, as_text
from outlive.adapter import Message as Neutral
from outlive_agent_framework.messages import APPROVALS, contents, group_of, is_call

HEEDS = "outlive_heeds"
"""On a summary that was written after a revocation: the number of the latest one."""

_ROLES: dict[str, Any] = {"user": "user", "assistant": "assistant"}
_REASONING = "text_reasoning"
_UNSPOKEN = _REASONING, "usage", *APPROVALS
_UNSIGNED = base64.b64encode(b"skip_thought_signature_validator").decode()


def read(message: Message) -> list[Neutral]:
    """One for each result of a tool, then one for all else that it says, if anything."""
    results = _results(message)
    rest = [one for one in message.contents if not any(one is result for result in results)]
    found = [Neutral(role="tool", call_id=one.call_id, **_of_result(one)) for one in results]
    calls = tuple(
        ToolUse(id=one.call_id or "", name=one.name or "", args=_args(one))
        for one in rest
        if is_call(one)
    )
    text = "".join(one.text or "" for one in rest if one.type == "text")
    attachments = _attachments(one for one in rest if not is_call(one))
    if text or calls or attachments:
        role = _ROLES.get(message.role, "system")
        agent = message.author_name if role == "assistant" else None
        found += [Neutral(role=role, text=text, calls=calls, attachments=attachments, agent=agent)]
    return found


def texts_of(messages: Iterable[Message]) -> list[str]:
    return [one.text for message in messages for one in read(message) if one.text]


def text_of(result: Any) -> str:
    """What a tool or its middleware has returned, as the model gets it."""
    if not (isinstance(result, Content) and result.type == "function_result"):
        result = Content.from_function_result("-", result=FunctionTool.parse_result(result))
    return str(_of_result(result)["text"])


def _results(message: Message) -> list[Content]:
    """A tool that runs at the provider has its result in the reply, and is part of that."""
    found = [one for one in message.contents if one.type == "function_result"]
    return [] if message.role == "assistant" else found


def _of_result(result: Content) -> dict[str, Any]:
    text = "" if result.result is None else as_text(result.result)
    return {"text": text, "attachments": _attachments(result.items or ())}


def _attachments(parts: Iterable[Content]) -> tuple[str, ...]:
    return tuple(
        one.media_type or one.type for one in parts if one.type not in ("text", *_UNSPOKEN)
    )


def _args(call: Content) -> Any:
    given = call.arguments
    return dict(given) if isinstance(given, Mapping) else as_args(given or "")


class Requests(Items[Message]):
    """`rewritten` keeps positions, so a message may come out without contents.

    Args:
        signs: For Gemini, which wants a signature before each call. Its client would put the
            withheld one back from a cache, so it gets the one that Google has for made-up calls.
    """

    def __init__(self, *, signs: bool = False) -> None:
        self._signs = signs

    def read(self, item: Message) -> list[Neutral]:
        if HEEDS in item.additional_properties:  # as a reply, it would go with those before it
            return [one.model_copy(update={"role": "system"}) for one in read(item)]
        return read(item)

    def rewrite(self, item: Message, messages: Sequence[Neutral]) -> Message:
        results = zip(_results(item), messages, strict=False)
        parts = [_result(old, new.text) if new.withheld else old for old, new in results]
        for said in messages[len(parts) :]:
            parts += [Content.from_text(said.text)] if said.text else []
            for call in said.calls:
                if self._signs:
                    parts.append(Content.from_text_reasoning(protected_data=_UNSIGNED))
                arguments = json.dumps(call.args)
                parts.append(Content.from_function_call(call.id, call.name, arguments=arguments))
        return Message(item.role, parts, author_name=item.author_name)

    def rewritten(
        self, items: Sequence[Message], changes: Mapping[int, Sequence[Neutral]]
    ) -> list[Message]:
        """A reply's reasoning and approvals go with it, and its results still fit their calls."""
        kept = super().rewritten(items, changes)
        replies = [items[n] for n in changes if items[n].role == "assistant"]
        asked = {_call_in(one) for one in contents(replies)} - {None}
        groups = {group_of(reply).get(GROUP_ID_KEY) for reply in replies} - {None}
        calls: dict[str | None, Content] = {}
        for n, message in enumerate(kept):
            calls.update((one.call_id, one) for one in message.contents if is_call(one))
            parts = [
                _fitted(one, calls.get(one.call_id))
                if one.type == "function_result" and (n in changes or one.call_id in asked)
                else one
                for one in message.contents
                if not (one.type in APPROVALS and _call_in(one) in asked)
            ]
            if _is_thought_of_a_changed_reply(items, n, changes):
                parts = []
            # OpenAI's client refuses a group that is noted to have reasoning, and has none.
            is_parted = group_of(message).get(GROUP_ID_KEY) in groups
            if is_parted or list(map(id, parts)) != list(map(id, message.contents)):
                kept[n] = other = copy.copy(message)
                other.contents, other.raw_representation = parts, None
                other.additional_properties = dict(message.additional_properties)
                other.additional_properties.pop(GROUP_ANNOTATION_KEY, None)
        return kept


def _result(old: Content, text: str) -> Content:
    return Content.from_function_result(old.call_id or "", id=old.id, result=text)


def _fitted(result: Content, call: Content | None) -> Content:
    """A result has its call's properties, which tell a client what kind of item each becomes."""
    other = copy.copy(result)
    other.additional_properties = dict(call.additional_properties) if call else {}
    return other


def _call_in(content: Content) -> str | None:
    return (content.function_call or content).call_id


def _is_thought_of_a_changed_reply(
    items: Sequence[Message], position: int, changes: Mapping[int, Any]
) -> bool:
    """A reply's reasoning may be a message of its own, and may be all that there is of it."""

    def is_thought(message: Message) -> bool:
        return any(one.type == _REASONING for one in message.contents) and not read(message)

    if not is_thought(items[position]):
        return False
    after = next((n for n in range(position, len(items)) if not is_thought(items[n])), None)
    if after is not None and items[after].role == "assistant":
        return after in changes
    return any(n < position for n in changes)
