"""What a graph's functions hold: other agents, and their tools."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType

from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

_DEPTH = 14
_LIBRARIES = ("langchain", "langgraph", "outlive.", "outlive_langgraph", "pydantic", "asyncio")


def tool_names(graph: object) -> set[str]:
    """Of all that could be a tool. A function counts, since an agent may be built around it."""
    names: set[str] = set()
    seen: dict[int, object] = {}
    level = [graph]
    for _ in range(_DEPTH):
        level = [one for one in level if id(one) not in seen]
        seen.update((id(one), one) for one in level)
        names.update(one.name for one in level if isinstance(one, BaseTool))
        functions = (one for one in level if isinstance(one, FunctionType))
        names.update(fn.__name__ for fn in functions if not _is_a_librarys(fn))
        level = list({id(part): part for one in level for part in _held_by(one)}.values())
    return names


def _is_a_librarys(thing: object) -> bool:
    return (getattr(thing, "__module__", None) or "").startswith(_LIBRARIES)


def _held_by(thing: object) -> Iterator[object]:
    if isinstance(thing, Pregel):
        yield from (node.bound for node in thing.nodes.values())
    elif isinstance(thing, ToolNode):
        yield from thing.tools_by_name.values()
    elif isinstance(thing, Mapping):
        yield from thing.values()
    elif isinstance(thing, list | tuple | set | frozenset):
        yield from thing
    elif isinstance(thing, functools.partial):
        yield from (thing.func, thing.args, thing.keywords)
    elif isinstance(thing, MethodType):
        yield from (thing.__func__, thing.__self__)
    elif isinstance(thing, FunctionType):
        for cell in thing.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                yield cell.cell_contents
        if not _is_a_librarys(thing):
            yield from map(thing.__globals__.get, _names_in(thing.__code__))
    elif isinstance(thing, Runnable) or not (_is_a_librarys(thing) or inspect.ismodule(thing)):
        yield from tuple(getattr(thing, "__dict__", {}).values())


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
