"""As much of an exception as can be stored, with a mark in the place of all else.

An exception cannot be refused as a value can: it has happened, and code has seen it.
"""

from typing import Any

from outlive.errors import UnstorableValue
from outlive.values import exceptions
from outlive.values.kinds import TAG
from outlive.values.masking import is_secret, mask
from outlive.values.objects import attributes_of
from outlive.values.packing import Packer
from outlive.values.scripts import script_name

# Sizes, in parts. A part is one value, or this many characters of a text.
_CHARACTERS = 50
_MAX_ATTRIBUTE = 40_000
_MAX_TOTAL = 160_000
_MAX_CHAIN = 8
# Enough for `error.response.request` to lack a part. Further out lie clients and their pools.
_MAX_PARTIAL = 2


class _TooLarge(UnstorableValue):
    pass


class Salvager(Packer):
    _as_is = frozenset()

    def __init__(self) -> None:
        super().__init__(whole=True)
        self._spent = 0
        self._limit = _MAX_TOTAL
        self._depth = 0  # objects between here and the nearest exception
        self._chain = 0

    def pack(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind is exceptions.Lost:
            return _lost(path)
        size = 1 + (len(value) // _CHARACTERS if kind in (str, bytes) else 0)
        if self._spent + size > self._limit:
            raise _TooLarge(path)
        self._spent += size
        if id(value) in self._open and self._depth <= _MAX_PARTIAL:
            return _lost(path)  # it contains itself
        return super().pack(mask(value, path), path)

    def error(self, error: BaseException, path: str) -> dict[str, Any]:
        depth, self._depth = self._depth, 0
        self._open.add(id(error))
        try:
            return self._error(error, path)
        finally:
            self._depth = depth
            self._open.discard(id(error))

    def _error(self, error: BaseException, path: str) -> dict[str, Any]:
        classes = [cls for cls in type(error).__mro__ if issubclass(cls, BaseException)]
        if isinstance(error, Exception) and type(error) is not Exception:
            classes = [cls for cls in classes if cls not in (Exception, BaseException)]
        names = dict.fromkeys((cls.__module__, cls.__qualname__) for cls in classes)
        node: dict[str, Any] = {TAG: "error", "classes": list(names), "script": script_name()}
        args = exceptions.args_of(error)
        if isinstance(error, BaseExceptionGroup):
            inner = [self.error(one, f"{path}[{i}]") for i, one in enumerate(error.exceptions)]
            node["create"] = [mask(error.message, path), inner]
            if len(args) == 2 and type(args[1]) in (list, tuple):
                # Packed again, each level of nesting would double the record.
                node["listed"], args = type(args[1]).__name__, args[:1]
        else:
            node["create"] = [self._keep(v, path) for v in exceptions.needed_to_create(error)]
        node["message"] = self._keep(exceptions.message_of(error), path)
        node["v"] = [self._keep(arg, f"{path}.args[{i}]") for i, arg in enumerate(args)]
        members = exceptions.members_of(error)
        if isinstance(error, AttributeError) and "obj" in members:
            members["obj"] = exceptions.Lost(path)  # any object at all, which nobody chose to raise
        node["members"] = self._each(members, path)
        node["state"] = self._each(attributes_of(error), path, exceptions.reduced(error)[1])
        cause, context = (exceptions.own(error, name) for name in ("__cause__", "__context__"))
        node["cause"] = self._link(cause, f"{path}.__cause__")
        if context is not cause:
            node["context"] = self._link(context, f"{path}.__context__")
        return node | {"suppress": exceptions.own(error, "__suppress_context__")}

    def _link(self, error: BaseException | None, path: str) -> Any:
        beyond = self._chain >= _MAX_CHAIN or self._spent >= _MAX_TOTAL
        if error is None or beyond or id(error) in self._open:
            return None
        self._chain += 1
        try:
            return self.error(error, path)
        finally:
            self._chain -= 1

    def _object(self, value: Any, path: str) -> Any:
        if issubclass(type(value), BaseException):
            return self.error(value, path)
        self._depth += 1
        try:
            return super()._object(value, path)
        except _TooLarge:
            raise
        except Exception:
            if issubclass(type(value), dict) and not attributes_of(value):
                return self.pack(dict(dict.items(value)), path)  # an extension's: its entries serve
            if self._depth > _MAX_PARTIAL + 1:
                raise
            return _lost(path)
        finally:
            self._depth -= 1

    def _attributes(self, attributes: dict[str, Any], path: str) -> Any:
        hidden = {
            k: exceptions.Lost(k) for k, v in attributes.items() if is_secret(k) and v is not None
        }
        attributes = attributes | hidden
        if self._depth > _MAX_PARTIAL:
            return self.pack(attributes, path)
        return self._each(attributes, path)

    def _each(
        self, attributes: dict[str, Any], path: str, spare: dict[str, Any] | None = None
    ) -> Any:
        pairs = []
        for name, item in attributes.items():
            place = f"{path}.{name}"
            packed = self._keep(item, place)
            if spare and spare.get(name, item) is not item and packed == _lost(place):
                packed = self._keep(spare[name], place)
            pairs.append([name, packed])
        return {TAG: "dict", "v": pairs} if TAG in attributes else dict(pairs)

    def _keep(self, value: Any, path: str) -> Any:
        """Each attribute has an allowance of its own, so that a huge one starves no other."""
        limit = self._limit
        self._limit = min(self._spent + _MAX_ATTRIBUTE, _MAX_TOTAL)
        try:
            return self.pack(value, path)
        except Exception:
            return _lost(path)
        finally:
            self._limit = limit


def _lost(path: str) -> dict[str, Any]:
    return {TAG: "lost", "v": path[-200:]}
