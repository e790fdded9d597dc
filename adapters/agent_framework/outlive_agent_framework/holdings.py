"""What an object holds, as far as a workflow's copy and its record have to look."""

from collections import deque
from typing import Any

from agent_framework import BaseAgent, Executor, Workflow

from outlive import Durable, Ledger
from outlive.adapter import attributes_of, contents_of

SCALARS = frozenset({type(None), bool, int, float, str, bytes})


def is_agent(value: Any) -> bool:
    """The framework's protocol, judged by the class, so that no property of the object runs."""
    needed = "run", "create_session"
    return isinstance(value, BaseAgent) or all(hasattr(type(value), name) for name in needed)


def is_part(value: Any) -> bool:
    """Whether it is one of the things that a workflow is made of."""
    return type(value) not in SCALARS and (
        isinstance(value, Executor | Workflow) or is_agent(value)
    )


def parts_of(value: Any) -> list[Any] | None:
    """Its items and attributes, or None if it has state that those do not show."""
    if type(value) in SCALARS or isinstance(value, Ledger | Durable):
        return None
    try:
        contents_of(value)
    except TypeError:
        return None
    items: list[Any] = []
    if isinstance(value, dict):
        items = [*value, *value.values()]
    elif isinstance(value, list | tuple | set | frozenset | deque):
        items = list(value)
    return [*items, *attributes_of(value).values()]


def holds_part(value: Any, depth: int = 3, kinds: Any = object) -> bool:
    """Whether it is a part, of these `kinds`, or has one within `depth` steps."""
    if is_part(value):
        return isinstance(value, kinds)
    inner = (parts_of(value) or ()) if depth else ()
    return any(holds_part(part, depth - 1, kinds) for part in inner)


def parts_in(workflow: Workflow) -> list[object]:
    """The workflow, its executors, and the parts that those hold in turn."""
    found: dict[int, object] = {}
    left: list[Any] = [workflow]
    while left:
        if id(value := left.pop()) not in found and holds_part(value):
            found[id(value)] = value
            left += (
                value.executors.values() if isinstance(value, Workflow) else parts_of(value) or ()
            )
    return list(found.values())
