"""Once a source is revoked, a request has notices in the place of what is withheld.

The provider takes only certain forms, so these items change too:

- A withheld reply's reasoning, hosted tools' calls and item ids are left out. So is a hosted
  program that was given a withheld result.
- A withheld shell, patch, computer or custom call keeps its kind, and asks for nothing.
- A withheld screenshot becomes a blank one, followed by the notice.
- Nested handoff history has notices in the place of the withheld lines.
- A compaction item always becomes a notice, since nothing tells what it was made from.

Revocation does not reach the request that compacts an `OutliveSession`, what your input filter or
history mapper rewrites as an assistant's message, or the parts of the context that a thread keeps.
"""

import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from agents.models.fake_id import FAKE_RESPONSES_ID

from outlive.adapter import Message, digest
from outlive_openai_agents.call_items import BLANK_SCREEN

_SUMMARY = (
    "[Withheld: a summary of the conversation so far, which may draw on something to which the "
    "user no longer has access.]"
)
_WITHHELD = "[Withheld]"
_ASKS: dict[str, dict[str, Any]] = {
    "custom_tool_call": {"input": _WITHHELD},
    "shell_call": {"action": {"commands": [_WITHHELD]}},
    "local_shell_call": {"action": {"type": "exec", "command": [_WITHHELD], "env": {}}},
    "apply_patch_call": {"operation": {"type": "update_file", "path": _WITHHELD, "diff": ""}},
}
_FRAME = "type", "call_id", "name", "namespace", "status", "caller", "environment", "async"
"""The fields of a call or a result that hold nothing that a model wrote or a tool read."""
_NEEDS_ID = "computer_call", "local_shell_call"
_UNSIGNED = "skip_thought_signature_validator"
"""What Gemini takes in the place of a call's signature, which is its reasoning in sealed form."""


class Part(NamedTuple):
    item: Any
    message: Message | None
    """What it is to say."""

    def field(self, name: str) -> Any:
        return self.item.get(name) if isinstance(self.item, dict) else None

    @property
    def is_withheld(self) -> bool:
        return self.message is not None and self.message.withheld

    @property
    def is_opaque(self) -> bool:
        """Reasoning and the work of hosted tools, in which no notice can stand."""
        kind = str(self.field("type"))
        is_hosted = kind.startswith(("mcp_", "program")) or kind.endswith(("_call", "_output"))
        return self.message is None and (is_hosted or kind in ("reasoning", "item_reference"))

    @property
    def is_models(self) -> bool:
        return self.message is None or self.message.role == "assistant"

    @property
    def program(self) -> Any:
        return (self.field("caller") or {}).get("caller_id")

    @property
    def links(self) -> set[Any]:
        """The provider takes the opaque items that share one only together."""
        names = ("call_id", "approval_request_id", "id") if self.is_opaque else ()
        return {*map(self.field, names), self.program} - {None, FAKE_RESPONSES_ID}


def applied(parts: Sequence[Part]) -> list[list[Any]]:
    """What to send for each, in a thread in which something is revoked."""
    stripped, gone = _stripped(parts)
    hosted = {p.field("call_id") for p in parts if p.is_withheld and _is_hosted_shell(p)}
    sent: list[list[Any]] = []
    notes: list[Any] = []
    for position, part in enumerate(parts):
        item, message = part
        if part.field("type") == "compaction":  # nothing tells what it was made from
            item = {"role": "assistant", "content": _SUMMARY}
        elif message is not None and message.withheld:
            item = _notice(item, message)
            if item.get("type") == "computer_call_output":
                notes.append({"role": "user", "content": f"That screen is blank. {message.text}"})
        elif message is not None and message.call_id in hosted:
            item = _notice(item, message.model_copy(update={"text": _WITHHELD}))
        if position in stripped and message is not None:
            item = _on_its_own(item)
        if part.program in gone:
            item = {name: value for name, value in item.items() if name != "caller"}
        sent.append([] if position in stripped and part.is_opaque else [item])
        # No message may come between the results of one reply.
        if not any(p.message and p.message.call_id for p in parts[position + 1 : position + 2]):
            sent[-1] += notes
            notes = []
    return sent


def _is_hosted_shell(part: Part) -> bool:
    """Its output is part of the reply that called it."""
    return (part.field("environment") or {}).get("type") not in (None, "local")


def _stripped(parts: Sequence[Part]) -> tuple[set[int], set[Any]]:
    """The positions in the replies that lose their opaque items, and the links of those."""
    grouped = itertools.groupby(range(len(parts)), lambda n: parts[n].is_models)
    replies = [list(positions) for is_models, positions in grouped if is_models]
    first = next((n for n, part in enumerate(parts) if part.is_withheld), len(parts))
    stripped: set[int] = set()
    gone = {part.program for part in parts if part.is_withheld} - {None}
    while True:
        before = len(stripped)
        for reply in replies:
            own = [parts[n] for n in reply]
            # The log knows a reply by its messages. One without any may have seen what went before.
            is_unknown = reply[0] > first and not any(part.message for part in own)
            if is_unknown or any(p.is_withheld or (p.is_opaque and p.links & gone) for p in own):
                stripped.update(reply)
                gone.update(link for part in own if part.is_opaque for link in part.links)
        if len(stripped) == before:
            return stripped, gone


def _on_its_own(item: dict[str, Any]) -> dict[str, Any]:
    """By an item's id the provider finds the reasoning that went with it, and demands that."""
    if "role" in item and isinstance(item["content"], list):
        texts = (part.get("text") or part.get("refusal") or "" for part in item["content"])
        return {"role": item["role"], "content": "".join(texts)}
    alone = {name: value for name, value in item.items() if name != "id"}
    if item.get("type") in _NEEDS_ID:
        prefix = "cu" if item["type"] == "computer_call" else "lsh"
        alone["id"] = f"{prefix}_{digest('withheld', item['call_id']).hex()[:32]}"
    return alone


def _notice(item: dict[str, Any], message: Message) -> dict[str, Any]:
    if message.role == "tool":
        return _frame_of(item) | _result(item, message.text)
    if message.calls:
        return _frame_of(item) | _call(item, message.calls[0].args)
    return {"role": item["role"], "content": message.text}


def _frame_of(item: dict[str, Any]) -> dict[str, Any]:
    frame = {name: item[name] for name in _FRAME if name in item}
    for checks in item.keys() & {"pending_safety_checks", "acknowledged_safety_checks"}:
        frame[checks] = [{"id": check["id"]} for check in item[checks] or ()]
    return frame


def _call(item: dict[str, Any], args: Any) -> dict[str, Any]:
    if item["type"] == "computer_call":
        look = {"type": "screenshot"}
        return {"actions": [look]} if item.get("actions") else {"action": look}
    asks = _ASKS.get(item["type"]) or {"arguments": json.dumps(args)}
    if "thought_signature" in (data := item.get("provider_data") or {}):
        unsigned = {"model": data.get("model"), "thought_signature": _UNSIGNED}
        return asks | {"provider_data": unsigned}
    return asks


def _result(item: dict[str, Any], text: str) -> dict[str, Any]:
    if item["type"] == "shell_call_output":
        parts = item["output"] if isinstance(item.get("output"), list) else []
        outcome = (parts and parts[-1].get("outcome")) or {"type": "exit", "exit_code": 0}
        return {"output": [{"stdout": text, "stderr": "", "outcome": outcome}]}
    if item["type"] == "computer_call_output":
        return {"output": {"type": "computer_screenshot", "image_url": BLANK_SCREEN}}
    # The provider knows a local shell's result by this field.
    has_id = item["type"] == "local_shell_call_output" and "id" in item
    return {"output": text} | ({"id": item["id"]} if has_id else {})
