"""An effect records which `reconcile` it was sent with, and only that one is asked about it.

Another account's client would truthfully say "not applied", and the effect would be sent again.

- A function is known by its module and name, and by what it holds when it is declared: its closure,
  defaults, `partial` arguments or `self`, down to their attributes. Attributes named for a pid, a
  thread, a cache or a count are left out. Its body may change, unless it is a lambda.
- Globals and the environment are not part of it. If they choose the account, and differ between
  processes that share the ledger, bind the account: `reconcile=partial(find_refund, account)`.
- A worker that lacks the right function continues the waiting run from time to time, and the run
  asks its own. That also happens after a rename, with a new API key, or with a client whose state
  differs in every process. An effect outside a run is then left for a person.
- An effect that was sent with no `reconcile` is asked about by name, if the worker has only one
  function for that name.

The record is a short scrypt digest, which erasure removes.
"""

import collections
import functools
import hashlib
import logging
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import Path, PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any
from uuid import UUID

from outlive.base.names import digest
from outlive.values.scripts import MAIN

_DEEPEST, _MOST_PARTS = 8, 2000
_PASSING = frozenset({"pid", "process", "thread", "fd", "fileno", "cache", "count", "calls"})
"""An attribute with one of these words in its name differs between clients of one account."""


def fingerprint(reconcile: object) -> bytes:
    """The same in every process that declares it over the same settings, whatever its body is.

    It is taken at the declaration, before use changes a client. It is not for storing.
    """
    found: list[str] = []
    pending: collections.deque[tuple[object, int]] = collections.deque([(reconcile, 0)])
    met: dict[int, object] = {}
    while pending and len(found) < _MOST_PARTS:
        value, depth = pending.popleft()
        if value is None or isinstance(value, str | bytes | int | UUID | PurePath | Enum):
            found.append(hex(value) if type(value) is int else repr(value))
            continue
        found.append(_name(value))
        if id(value) not in met and depth < _DEEPEST:
            met[id(value)] = value
            pending.extend((part, depth + 1) for part in _held_by(value))
    return digest(*found)


@functools.lru_cache(maxsize=1024)
def stored_form(fingerprint: bytes, effect: str) -> bytes:
    """A client may hold a password, so each guess at one has to be slow."""
    return hashlib.scrypt(fingerprint, salt=digest(effect), n=2**13, r=8, p=1, dklen=6)


def _name(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, FunctionType):
        return f"{_module(value.__globals__)}.{value.__code__.co_qualname}"
    return (value if isinstance(value, type) else type(value)).__qualname__


def _module(scope: Mapping[str, Any]) -> str:
    """A script goes by the name under which a worker imports it."""
    name = str(scope.get("__name__"))
    if name not in MAIN or not scope.get("__file__"):
        return name
    if scope.get("__spec__") is not None:
        return str(scope["__spec__"].name)
    path = Path(scope["__file__"]).absolute()
    parts = [path.stem]
    while (path := path.parent).name and (path / "__init__.py").exists():
        parts.insert(0, path.name)
    return ".".join(parts)


def _held_by(value: Any) -> Iterator[object]:
    if isinstance(value, functools.partial):
        yield from (value.func, *value.args, value.keywords)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, FunctionType):
        yield from (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        for cell in value.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # not assigned yet
                yield None
        if value.__code__.co_name == "<lambda>":  # its body is the only name that it has
            yield from (value.__code__.co_names, value.__code__.co_consts)
    elif isinstance(value, dict):
        for pair in list(dict.items(value))[:_MOST_PARTS]:
            yield from pair
    elif isinstance(value, list | tuple):
        yield from value[:_MOST_PARTS]
    elif not _is_shared(value):
        yield from _attributes(value)


def _is_shared(value: object) -> bool:
    """These belong to the process, and say nothing of an account."""
    ours = str(type(value).__module__).partition(".")[0] == "outlive"
    return ours or isinstance(value, type | ModuleType | logging.Logger)


def _attributes(value: object) -> Iterator[object]:
    try:
        state: Any = object.__getstate__(value)  # with its slots, and running none of its code
    except TypeError:
        state = getattr(value, "__dict__", None)
    for held in state if isinstance(state, tuple) else [state]:
        for name, item in list((held or {}).items()):
            if _PASSING.isdisjoint(str(name).lower().split("_")):
                yield item
