"""What an object holds, as far as a workflow's copy and its record have to look."""

import asyncio
import contextlib
import dis
import functools
import inspect
import itertools
import sys
from collections import deque
from collections.abc import Iterator
from enum import Enum
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from agent_framework import BaseAgent, Executor, FunctionTool, Workflow

from outlive import Durable, Ledger, UnstorableValue
from outlive.adapter import attributes_of, contents_of
from outlive_agent_framework import encoding

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_SIGNALS = asyncio.Lock, asyncio.Semaphore, asyncio.Event, asyncio.Condition, asyncio.Queue
_REACH = 8
_VARIABLES = "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST"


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
    items: list[Any] = []
    if isinstance(value, dict):
        items = [*value, *value.values()]
    elif isinstance(value, list | tuple | set | frozenset | deque):
        items = list(value)
    else:
        try:
            contents_of(value)
        except TypeError:
            return None
    return [*items, *attributes_of(value).values()]


def holds_part(value: Any, depth: int = 3, kinds: Any = object) -> bool:
    """Whether it is a part, of these `kinds`, or has one within `depth` steps."""
    if is_part(value):
        return isinstance(value, kinds)
    inner = (parts_of(value) or ()) if depth else ()
    return any(holds_part(part, depth - 1, kinds) for part in inner)


def holds_signal(value: Any, depth: int = 4) -> bool:
    """What tasks coordinate by looks like plain data until one of them waits for it."""
    inner = (parts_of(value) or ()) if depth else ()
    return isinstance(value, _SIGNALS) or any(holds_signal(part, depth - 1) for part in inner)


def is_data(value: Any) -> bool:
    """Whether it can be stored, and a copy of it would serve as well."""
    try:
        encoding.dump(value)
    except UnstorableValue:
        return False
    return not holds_signal(value)


def is_applications(value: Any) -> bool:
    """Whether it is an object whose attributes the application has chosen."""
    cls = type(value)
    is_given = is_frameworks(cls) or cls.__module__.partition(".")[0] in sys.stdlib_module_names
    return cls is SimpleNamespace or not (is_given or isinstance(value, Enum | type))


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


def _named_by(function: FunctionType) -> dict[str, Any]:
    """The variables that its code takes from its closure and its module."""
    with contextlib.suppress(ValueError):  # one of them is not assigned yet
        found = inspect.getclosurevars(function)
        return {**found.globals, **found.nonlocals}
    return {}


def attributes_used_by(function: Any) -> Iterator[tuple[Any, str]]:
    """Each part that its code reaches without being given it, and the attribute that it uses."""
    named: dict[str, Any] = {}
    if isinstance(function, FunctionType):
        function = inspect.unwrap(function)
    if isinstance(function, MethodType) and isinstance(function.__func__, FunctionType):
        named = dict.fromkeys(function.__code__.co_varnames[:1], function.__self__)
        function = function.__func__
    elif isinstance(function, FunctionType):
        named = _named_by(function)
    if parts := {name: one for name, one in named.items() if is_part(one)}:
        for load, use in itertools.pairwise(dis.get_instructions(function)):
            is_use = use.opname.endswith(("_ATTR", "_METHOD"))
            if is_use and load.opname.startswith(_VARIABLES) and load.argval in parts:
                yield parts[load.argval], use.argval


def reaches(tool: FunctionTool, executor: Executor) -> bool:
    """Whether the tool is a method of the executor, or names it."""
    function: Any = tool.func
    held = [*attributes_of(tool).values(), getattr(function, "__self__", None)]
    if isinstance(function := inspect.unwrap(function), FunctionType | functools.partial):
        held += _leads_to(function)
    return any(one is executor for one in (*held, getattr(function, "__self__", None)))


def methods_of(executor: Executor) -> list[FunctionType]:
    """Those that the application has written."""
    own = (cls for cls in type(executor).__mro__ if not is_frameworks(cls))
    return [one for cls in own for one in vars(cls).values() if isinstance(one, FunctionType)]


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
        return list(_named_by(value).values())
    if isinstance(value, MethodType | functools.partial):
        return [value.__func__] if isinstance(value, MethodType) else [value.func, *value.args]
    if isinstance(value, Executor):
        return [*attributes_of(value).values(), *methods_of(value)]
    if isinstance(value, Workflow):
        return list(value.executors.values())
    return (parts_of(value) or []) if isinstance(value, list | tuple | dict) else []


def is_frameworks(code: Any) -> bool:
    return str(code.__module__).startswith("agent_framework")
