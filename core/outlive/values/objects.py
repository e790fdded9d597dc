"""Objects taken apart into a builtin value and attributes, and put together without their code."""

import datetime as dt
import functools
import struct
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

from pydantic import Secret, SecretBytes, SecretStr

_FACTORIES = (None, bool, int, float, str, bytes, list, tuple, dict, set, frozenset)
_POINTER = struct.calcsize("P")

# What an instance of each holds besides its attributes. A subclass comes before its parent.
_CONTENTS: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    complex: lambda v: [v.real, v.imag],
    bytes: bytes.__bytes__,
    bytearray: bytes,
    tuple: lambda v: list(tuple.__iter__(v)),
    frozenset: lambda v: list(frozenset.__iter__(v)),
    set: lambda v: list(set.__iter__(v)),
    list: list.copy,
    deque: lambda v: [list(deque.__iter__(v)), v.maxlen],
    OrderedDict: lambda v: dict(OrderedDict.items(v)),
    defaultdict: lambda v: [_factory(v.default_factory), dict(dict.items(v))],
    dict: lambda v: dict(dict.items(v)),
    SimpleNamespace: lambda _: None,
    dt.tzinfo: lambda _: None,
    object: lambda _: None,
}


def contents_of(value: object) -> Any:
    """What `value` holds as a builtin. Raises `TypeError` if it has state that is out of sight."""
    cls: type = type(value)
    return _CONTENTS[_builtin_under(cls)](value)


def attributes_of(value: object) -> dict[str, Any]:
    """Those in its `__dict__` and its slots, but for cached properties, which compute again."""
    cls = type(value)
    found = {
        name: item
        for name, item in _dict_of(value).items()
        if not isinstance(getattr(cls, name, None), functools.cached_property)
    }
    for name, slot in _slots(cls).items():
        try:
            found[name] = slot.__get__(value)
        except AttributeError:
            continue
    return found


def _dict_of(value: object) -> Any:
    if issubclass(type(value), BaseException):  # which has to be stored, whatever its class does
        return vars(BaseException)["__dict__"].__get__(value)
    return getattr(value, "__dict__", {})


def set_attributes(value: object, attributes: dict[str, Any]) -> None:
    """Past `__setattr__` and properties, which may refuse, convert or count."""
    slots = _slots(type(value))
    for name, item in attributes.items():
        if name in slots:
            slots[name].__set__(value, item)
        else:
            (_dict_of(value) if isinstance(value, BaseException) else vars(value))[name] = item


def assemble(cls: type, contents: Any, attributes: dict[str, Any]) -> Any:
    base: Any = _builtin_under(cls)
    if base in (str, int, float, bytes, tuple, frozenset):
        value = base.__new__(cls, contents)
    elif base is complex:
        value = base.__new__(cls, *contents)
    else:
        value = base.__new__(cls)
    if base in (bytearray, list, set, dict):
        base.__init__(value, contents)
    elif base is deque:
        base.__init__(value, *contents)
    elif base is defaultdict:
        base.__init__(value, _factory(contents[0]), contents[1])
    elif base is OrderedDict:
        for key, item in contents.items():
            base.__setitem__(value, key, item)
    set_attributes(value, attributes)
    return value


def _factory(factory: Any) -> Any:
    if factory not in _FACTORIES:
        raise TypeError("its default factory is not a builtin type")
    return factory


def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for parent in reversed(cls.__mro__)
        if "__slots__" in vars(parent)
        for name, member in vars(parent).items()
        if isinstance(member, MemberDescriptorType)
    }


@functools.lru_cache(maxsize=512)
def _builtin_under(cls: type) -> type:
    if issubclass(cls, Secret | SecretStr | SecretBytes):
        raise TypeError("it is a secret")
    if cls is object or hasattr(cls, "__del__"):
        raise TypeError("a copy of it would not be the same thing")
    base: Any = next(base for base in _CONTENTS if issubclass(cls, base))
    # A class written in C shows as room in the instance that no attribute accounts for.
    pointers = sum(len(_slots(p).keys() & vars(p).keys()) for p in cls.__mro__)
    pointers += cls.__weakrefoffset__ > 0 and not base.__weakrefoffset__
    inline_dict = cls.__dictoffset__ > 0 or (cls.__dictoffset__ and cls.__itemsize__)
    pointers += bool(inline_dict) and not base.__dictoffset__
    room = -(-base.__basicsize__ // _POINTER) + pointers
    if cls.__basicsize__ > room * _POINTER or cls.__itemsize__ != base.__itemsize__:
        raise TypeError("it has state that its attributes do not show")
    base.__new__(cls)  # refuses a class that C code must construct
    return base  # type: ignore[no-any-return]
