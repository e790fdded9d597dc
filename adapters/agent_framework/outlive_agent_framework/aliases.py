"""A stored value comes back with a copy in each place that held an object. Links undo that."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from outlive.adapter import attributes_of, set_attributes
from outlive_agent_framework.holdings import SCALARS, is_applications, is_part, parts_of

Path: TypeAlias = tuple[int | str, ...]
"""A number is the position of an item, also in a dict. A name is that of an attribute."""


def links(root: Any, is_stored: Callable[[Path], bool], shared: Collection[int]) -> list[Any]:
    """Each place that will hold a copy, with the place of the object that it should hold.

    Args:
        root: Holds all that is to be looked through.
        is_stored: Whether what is there comes from the record. Elsewhere it stays who it is.
        shared: The ids of objects that are not looked into.
    """
    places: dict[int, list[Path]] = {}
    left: deque[tuple[Path, Any]] = deque([((), root)])
    while left:
        path, holder = left.popleft()
        for step, value in _inside(holder).items():
            if type(value) in SCALARS or id(value) in shared or not _is_followed(value):
                continue
            if id(value) not in places:
                left.append(((*path, step), value))
            places.setdefault(id(value), []).append((*path, step))
    found = []
    for paths in places.values():
        if paths[1:]:
            first = min(paths, key=is_stored)
            found += [[path, first] for path in paths if path != first and is_stored(path)]
    return found


def relink(root: Any, found: list[Any]) -> None:
    keys: dict[int, tuple[list[Any], Any]] = {}  # holds the dict, so that its id is not used

    def key(holder: Any, position: int) -> Any:
        if not isinstance(holder, dict):
            return position
        if id(holder) not in keys:
            keys[id(holder)] = list(holder), holder
        return keys[id(holder)][0][position]

    def into(holder: Any, step: int | str) -> Any:
        return attributes_of(holder)[step] if isinstance(step, str) else holder[key(holder, step)]

    for (*path, last), first in found:
        with contextlib.suppress(LookupError):  # its class has lost that attribute since
            holder, value = functools.reduce(into, path, root), functools.reduce(into, first, root)
            if isinstance(last, str):
                set_attributes(holder, {last: value})
            elif not isinstance(holder, tuple):
                holder[key(holder, last)] = value


def _is_followed(value: Any) -> bool:
    if isinstance(value, list | dict | tuple | set | deque):
        return True
    return is_applications(value) and not is_part(value) and parts_of(value) is not None


def _inside(value: Any) -> dict[Any, Any]:
    items = value.values() if isinstance(value, dict) else value
    has_items = isinstance(value, list | dict | tuple | deque)
    return dict(enumerate(items if has_items else ())) | attributes_of(value)
