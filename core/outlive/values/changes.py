"""What code has changed in an object, part by part, and the same changes made in another.

Only parts that changed are stored, and they are set in place. So a record is no larger for a large
context, and whoever else holds a part of it goes on seeing the same object.
"""

import asyncio
import contextlib
import dataclasses
import functools
import io
import pickle
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple, TypeAlias
from uuid import UUID

from pydantic import BaseModel

from outlive import values
from outlive.errors import UnstorableValue
from outlive.values.objects import attributes_of, contents_of, set_attributes

Path: TypeAlias = tuple[Any, ...]

_DEEPEST = 50
_ATOMS = frozenset(
    {type(None), bool, int, float, str, bytes, Decimal, UUID, date, datetime, time, timedelta}
)
_SIGNALS = asyncio.Queue, asyncio.Event, asyncio.Lock, asyncio.Semaphore, asyncio.Condition
"""These look like plain data while no task waits on them, but are live all the same."""


class Change(NamedTuple):
    path: Path
    how: str
    """Either "set" or "remove"; or, from an index of a list on, "add" or "replace"."""
    value: Any = None


class Seen(NamedTuple):
    """A value as it was at one moment, in at most one of three forms. A live one has none."""

    value: Any
    pickled: bytes | None = None
    parts: dict[Any, "Seen"] | None = None
    captured: bytes | None = None
    is_copy: bool = False
    """It was unpickled, and so has lost its identity."""


class Observer:
    def __init__(self) -> None:
        self._live: dict[int, object] = {}
        """Finding that an object is live can take long, so it is done once."""

    def see(self, root: Any, but: Collection[str] = ()) -> Seen:
        """`root` is taken apart even if it is live."""
        parts, met = _parts_of(root).items(), {id(root)}
        return Seen(root, parts={k: self._see(v, met, 1) for k, v in parts if k not in but})

    def _see(self, value: Any, met: set[int], depth: int) -> Seen:
        if type(value) in _ATOMS or id(value) in met or id(value) in self._live or depth > _DEEPEST:
            return Seen(value)
        if isinstance(value, _SIGNALS):
            return Seen(value)
        if isinstance(value, dict | list | BaseModel) or dataclasses.is_dataclass(type(value)):
            if (pickled := _pickled(value)) is not None:
                return Seen(value, pickled)
        elif (captured := _captured(value)) is None:
            self._live[id(value)] = value
            return Seen(value)
        elif not _has_only_attributes(value):
            return Seen(value, captured=captured)
        met.add(id(value))
        parts = _parts_of(value).items()
        return Seen(value, parts={k: self._see(v, met, depth + 1) for k, v in parts})

    def between(self, old: Seen, new: Seen, path: Path = ()) -> Iterator[Change]:
        """`new` must be of this moment, since the changes hold its values."""
        whole = Change(path, "set", new.value)
        if type(old.value) is not type(new.value) or len(path) > 2 * _DEEPEST:
            yield whole
        elif old.pickled is not None and old.pickled == new.pickled:
            return
        elif (before := self._parts_then(old)) is None:
            if not _is_same_leaf(old, new):
                yield whole
        elif (after := self._parts_now(new)) is None:
            yield whole
        elif found := list(self._among(before, after, new.value, path)):
            # An object that was replaced may be another's too, and must not be altered.
            yield from found if old.value is new.value or old.is_copy else [whole]

    def _parts_now(self, seen: Seen) -> dict[Any, Seen] | None:
        return seen.parts if seen.pickled is None else self.see(seen.value).parts

    def _parts_then(self, seen: Seen) -> dict[Any, Seen] | None:
        parts = seen.parts
        if seen.pickled is not None:
            # These bytes were written by this process, a moment ago, and are never stored.
            parts = self.see(seen.value if seen.is_copy else pickle.loads(seen.pickled)).parts
        if parts is None or not (seen.pickled or seen.is_copy):
            return parts
        return {key: Seen(*part[:4], is_copy=True) for key, part in parts.items()}

    def _among(
        self, before: dict[Any, Seen], after: dict[Any, Seen], whole: Any, path: Path
    ) -> Iterator[Change]:
        kept = (key for key in after if key in before)
        inner = [one for key in kept for one in self.between(before[key], after[key], (*path, key))]
        if not isinstance(whole, list):
            yield from (Change((*path, key), "remove") for key in before if key not in after)
            yield from inner
            yield from (Change((*path, k), "set", after[k].value) for k in after if k not in before)
        elif len(before) == len(after):
            yield from inner
        elif len(before) < len(after) and not inner:
            yield Change((*path, len(before)), "add", whole[len(before) :])
        else:
            yield Change((*path, 0), "replace", list(whole))


def _is_same_leaf(old: Seen, new: Seen) -> bool:
    if type(old.value) in _ATOMS:
        return values.identical(old.value, new.value)
    if old.is_copy and old.captured is not None:  # a set's copy may be in another order
        return values.identical(old.value, new.value)
    return old.value is new.value and old.captured == new.captured


class _DataPickler(pickle.Pickler):
    """Many times quicker than a walk. It refuses any class that might run code of its own."""

    def reducer_override(self, value: Any) -> Any:
        if not (isinstance(value, type) or _is_plain_data(type(value))):  # type: ignore[arg-type]
            raise pickle.PicklingError
        return NotImplemented


@functools.lru_cache(maxsize=1024)
def _is_plain_data(cls: type) -> bool:
    if cls in _ATOMS or cls is timezone or issubclass(cls, Enum):
        return True
    base = BaseModel if issubclass(cls, BaseModel) else object
    hooks = "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__new__", "__del__"
    is_stock = all(getattr(cls, name, None) is getattr(base, name, None) for name in hooks)
    return is_stock and (base is BaseModel or dataclasses.is_dataclass(cls))


def _pickled(value: object) -> bytes | None:
    pickler = _DataPickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # so equal data is written alike however it is shared, and a cycle fails
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError, RuntimeError):
        return None
    return file.getvalue()


def make(root: Any, change: Change) -> None:
    """Making a change twice does no more than making it once."""
    *way, last = change.path
    holder = root
    try:
        for key in way:
            holder = holder[key] if _has_items(holder) else attributes_of(holder)[key]
    except (KeyError, IndexError):
        return  # this attempt's context was built without that part
    if change.how in ("add", "replace"):
        if isinstance(holder, list):
            rest = holder[last:] if change.how == "add" else []
            holder[last:] = [*change.value, *_without(rest, change.value)]
    elif change.how == "remove":
        with contextlib.suppress(KeyError, AttributeError):
            del_ = holder.__delitem__ if _has_items(holder) else holder.__delattr__
            del_(last)
    elif _has_items(holder):
        with contextlib.suppress(IndexError):
            holder[last] = change.value
    elif hasattr(holder, "__dict__") or hasattr(type(holder), last):
        set_attributes(holder, {last: change.value})


def _without(items: list[Any], others: list[Any]) -> list[Any]:
    left = list(items)
    for other in others:
        at = next((i for i, item in enumerate(left) if values.identical(item, other)), None)
        if at is not None:
            del left[at]
    return left


def _has_items(value: object) -> bool:
    return isinstance(value, MutableMapping | list)


def _parts_of(value: Any) -> dict[Any, Any]:
    """Each is copied in one step, since a tool's thread may be changing it."""
    if isinstance(value, list):
        return dict(enumerate(list(value)))
    return dict(value) if isinstance(value, Mapping) else attributes_of(value)


def _has_only_attributes(value: object) -> bool:
    try:
        return not isinstance(value, Enum | type) and contents_of(value) is None
    except TypeError:
        return False


def _captured(value: object) -> bytes | None:
    try:
        return values.dumps(values.capture(value))
    except (UnstorableValue, RuntimeError):  # the second, if another thread is changing it
        return None
