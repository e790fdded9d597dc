"""`nest_handoff_history` gives the next agent one message, with a line for each earlier item."""

import contextlib
import json
import re
from typing import Any

from agents import default_handoff_history_mapper, get_conversation_history_wrappers

_PLAIN = re.compile(r"(\w+)(?: \((.*?)\))?: ?(.*)", re.DOTALL)


def opened(item: Any) -> list[Any]:
    """The items that it quotes, if it is such a message. Otherwise itself."""
    text = item.get("content") if isinstance(item, dict) and item.get("role") == "assistant" else 0
    if not isinstance(text, str) or get_conversation_history_wrappers()[0] not in text:
        return [item]
    head, _, tail = closed([{"role": "user", "content": "?"}])[0]["content"].partition("1. user: ?")
    if not (text.startswith(f"{head}1. ") and text.endswith(tail)):
        return [item]
    lines = text.removeprefix(head).removesuffix(tail).split("\n")
    return [_item_in(line.partition(". ")[2]) for line in lines]


def closed(items: list[Any]) -> list[Any]:
    return default_handoff_history_mapper(items)


def _item_in(line: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(item := json.loads(line), dict):
            return item
    role, name, text = found.groups() if (found := _PLAIN.fullmatch(line)) else ("user", None, line)
    return {"role": role, "content": text} | ({"name": name} if name else {})
