"""What tells apart two functions or graphs that have one name and are given one input."""

import contextlib
import dis
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from uuid import UUID

from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel


def traits(doer: object) -> Iterator[str]:
    """Its parts' names, and the ids that it holds where its input does not show them."""
    if isinstance(doer, Pregel):
        for name, node in doer.nodes.items():
            yield name
            yield from traits(node.bound)
    elif isinstance(doer, ToolNode):
        yield from sorted(doer.tools_by_name)
    elif isinstance(doer, functools.partial):
        yield from _ids(*doer.args, *doer.keywords.values())
        yield from traits(doer.func)
    elif isinstance(doer, MethodType):  # an object's numbers may be its counters
        held = getattr(doer.__self__, "__dict__", {}).values()
        yield from _ids(*(one for one in held if type(one) is not int))
        yield from traits(doer.__func__)
    elif isinstance(doer, FunctionType):
        yield doer.__qualname__
        yield from _ids(*doer.__defaults__ or ())
        for name, cell in zip(doer.__code__.co_freevars, doer.__closure__ or (), strict=True):
            if name not in _assigned_in(doer.__code__):
                with contextlib.suppress(ValueError):  # not assigned yet
                    yield from _ids(cell.cell_contents)
    else:
        own = getattr(doer, "__dict__", {})
        if (fn := own.get("func") or own.get("afunc")) is not None:
            yield from traits(fn)


def _ids(*held: object) -> list[str]:
    return [ascii(one) for one in held if type(one) in (str, int, UUID)]


@functools.lru_cache(maxsize=1024)
def _assigned_in(code: CodeType) -> frozenset[str]:
    """A replay that skips the function finds other values in these."""
    stores = (one for one in dis.get_instructions(code) if one.opname == "STORE_DEREF")
    return frozenset(one.argval for one in stores)
