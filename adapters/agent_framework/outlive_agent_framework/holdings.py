"""What an object holds, as far as a workflow's copy and its record have to look."""

import contextlib
import functools
import inspect
from collections import deque
from types import FunctionType, MethodType
from typing import Any

from agent_framework import BaseAgent, Executor, Workflow

from outlive import Durable, Ledger
from outlive.adapter import attributes_of, contents_of

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_REACH = 8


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


def named_by(function: FunctionType) -> list[Any]:
    """The values of the variables that its code takes from its closure and its module."""
    with contextlib.suppress(ValueError):  # one of them is not assigned yet
        found = inspect.getclosurevars(function)
        return [*found.nonlocals.values(), *found.globals.values()]
    return []


def agents_in(workflow: Workflow) -> list[Any]:
    """Those that its executors hold, and those that their code names."""
    level = parts_in(workflow)
    seen: set[int] = set()
    agents: list[Any] = []
    for _ in range(_REACH):
        level = [one for one in {id(one): one for one in level}.values() if id(one) not in seen]
        seen.update(map(id, level))
        agents += filter(is_agent, level)
        level = [inner for one in level for inner in _leads_to(one)]
    return agents


def _leads_to(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        return named_by(value)
    if isinstance(value, MethodType | functools.partial):
        return [value.__func__] if isinstance(value, MethodType) else [value.func, *value.args]
    if isinstance(value, Executor):
        own = (cls for cls in type(value).__mro__ if not is_frameworks(cls))
        return [*attributes_of(value).values(), *(one for cls in own for one in vars(cls).values())]
    if isinstance(value, Workflow):
        return list(value.executors.values())
    return (parts_of(value) or []) if isinstance(value, list | tuple | dict) else []


def is_frameworks(code: Any) -> bool:
    return str(code.__module__).startswith("agent_framework")
