"""The SDK's input items as neutral messages, and with a notice in the place of one."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from outlive.adapter import Items, Message, ToolUse, as_args, as_text
from outlive_openai_agents.run_history import identity_of

_ROLES = {"user": "user", "assistant": "assistant", "system": "system", "developer": "system"}
_TEXTS = ("text", "refusal")
_ARGUMENTS = {
    "function_call": "arguments",
    "custom_tool_call": "input",
    "shell_call": "action",
    "local_shell_call": "action",
    "apply_patch_call": "operation",
    "computer_call": "action",
}
"""The calls that the application answers, each with the field that says what it asks."""


def _content(content: Any) -> dict[str, Any]:
    if not isinstance(content, list) or not all(
        isinstance(p, dict) and "type" in p for p in content
    ):
        return {"text": "" if content is None else as_text(content)}
    texts = [part[name] for part in content for name in _TEXTS if isinstance(part.get(name), str)]
    others = (str(part["type"]) for part in content if part.keys().isdisjoint(_TEXTS))
    return {"text": "".join(texts), "attachments": tuple(others)}


class InputItems(Items[Any]):
    def identify(self, item: Any) -> str:
        return identity_of(item)

    def message(self, text: str) -> Any:
        return {"role": "user", "content": text}

    def read(self, item: Any) -> list[Message]:
        if not isinstance(item, dict):
            return []
        kind, id = str(item.get("type")), item.get("call_id")
        if kind in _ARGUMENTS and id:
            name, args = item.get("name") or kind.removesuffix("_call"), item.get(_ARGUMENTS[kind])
            call = ToolUse(id=id, name=name, args=as_args(args))
            return [Message(role="assistant", calls=(call,))]
        if kind.removesuffix("_output") in _ARGUMENTS and id:
            return [Message(role="tool", call_id=id, **_content(item.get("output")))]
        if (role := _ROLES.get(item.get("role", ""))) is not None:
            return [Message(role=role, **_content(item.get("content")))]  # type: ignore[arg-type]
        return []

    def rewrite(self, item: Any, messages: Sequence[Message]) -> Any:
        [message] = messages
        if message.calls:
            kept = {
                name: item[name]
                for name in ("type", "call_id", "name", "namespace")
                if name in item
            }
            return kept | {"arguments": json.dumps(message.calls[0].args)}
        if message.role == "tool":
            return {"type": item["type"], "call_id": item["call_id"], "output": message.text}
        return {"role": item["role"], "content": message.text}

    def rewritten(
        self, items: Sequence[Any], changes: Mapping[int, Sequence[Message]]
    ) -> list[Any]:
        """A reply's reasoning goes with it."""
        kept: list[Any] = []
        for position, item in enumerate(super().rewritten(items, changes)):
            if position in changes and changes[position][0].role == "assistant":
                while kept and kept[-1].get("type") == "reasoning":
                    kept.pop()
            kept.append(item)
        return kept


ITEMS = InputItems()
