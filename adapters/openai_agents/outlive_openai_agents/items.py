"""The SDK's input items as neutral messages."""

from collections.abc import Mapping, Sequence
from typing import Any

from outlive.adapter import Items, Message, ToolUse, as_args, as_text
from outlive_openai_agents import nested_history, withholding
from outlive_openai_agents.run_history import identity_of

_ROLES = {"user": "user", "assistant": "assistant", "system": "system", "developer": "system"}
_TEXTS = ("text", "refusal", "stdout", "stderr")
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
    parts = [content] if isinstance(content, dict) else content
    if not isinstance(parts, list) or not all(
        isinstance(part, dict) and ("type" in part or "stdout" in part) for part in parts
    ):
        return {"text": "" if content is None else as_text(content)}
    texts = [part[name] for part in parts for name in _TEXTS if isinstance(part.get(name), str)]
    others = (str(part["type"]) for part in parts if part.keys().isdisjoint(_TEXTS))
    return {"text": "".join(texts), "attachments": tuple(others)}


class InputItems(Items[Any]):
    def identify(self, item: Any) -> str:
        return identity_of(item)

    def message(self, text: str) -> Any:
        return {"role": "user", "content": text}

    def read(self, item: Any) -> list[Message]:
        """A handoff's nested history is read as the messages that it quotes."""
        return [message for one in nested_history.opened(item) if (message := _message_in(one))]

    def rewrite(self, item: Any, messages: Sequence[Message]) -> Any:
        return self.rewritten([item], {0: messages})[0]

    def rewritten(
        self, items: Sequence[Any], changes: Mapping[int, Sequence[Message]]
    ) -> list[Any]:
        opened = [nested_history.opened(item) for item in items]
        flat: list[withholding.Part] = []
        for position, some in enumerate(opened):
            new = iter(changes.get(position, ()))
            for item in some:
                message = _message_in(item)
                flat.append(withholding.Part(item, message and next(new, message)))
        sent, kept = iter(withholding.applied(flat)), []
        for item, some in zip(items, opened, strict=True):
            now = [one for _ in some for one in next(sent)]
            kept += (
                [item] if now == some else now if some[0] is item else nested_history.closed(now)
            )
        return kept


def _message_in(item: Any) -> Message | None:
    if not isinstance(item, dict):
        return None
    kind, id = str(item.get("type")), item.get("call_id")
    if kind in _ARGUMENTS and id:
        name = item.get("name") or kind.removesuffix("_call")
        args = item.get("actions") or item.get(_ARGUMENTS[kind])
        return Message(role="assistant", calls=(ToolUse(id=id, name=name, args=as_args(args)),))
    if kind.removesuffix("_output") in _ARGUMENTS and (id := id or item.get("id")):
        return Message(role="tool", call_id=id, **_content(item.get("output")))
    if (role := _ROLES.get(str(item.get("role")))) is not None and "content" in item:
        return Message(role=role, **_content(item["content"]))  # type: ignore[arg-type]
    return None


ITEMS = InputItems()
