"""What code has changed in an object, part by part, and the same changes made in another.

Only parts that changed are stored, and they are set in place. So a large context costs a record
no more than a small one, and whoever else holds a part of it goes on seeing the same object.
"""

import contextlib
import dataclasses
import marshal
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from enum import Enum
from typing import Any, NamedTuple, TypeAlias

from pydantic import BaseModel

from outlive import UnstorableValue
from outlive.adapter import attributes_of, contents_of, set_attributes, values

Path: TypeAlias = tuple[Any, ...]

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})


class Change(NamedTuple):
    path: Path
    how: str
    """Either "set" or "remove"; or, from an index of a list on, "add" or "replace"."""
    value: Any = None


class Seen(NamedTuple):
    """A value as it was at one moment. With neither parts nor a form, only its identity counts."""

    value: Any
    parts: dict[Any, "Seen"] | None = None
    form: bytes | None = None


class Observer:
    def __init__(self) -> None:
        self._is_data: dict[int, tuple[object, bool]] = {}
        """Finding that an object is live can take long, so it is done once."""

    def see(self, root: Any, but: Collection[str] = ()) -> Seen:
        """`root` is taken apart even if it is live."""
        parts, around = _parts_of(root).items(), frozenset({id(root)})
        return Seen(root, {k: self._see(v, around) for k, v in parts if k not in but})

    def _see(self, value: Any, around: frozenset[int] = frozenset()) -> Seen:
        if type(value) in _ATOMS or id(value) in around:
            return Seen(value)
        if type(value) in (dict, list):
            # Far quicker than a walk. Version 2 writes equal data alike, however it is shared.
            with contextlib.suppress(ValueError):
                return Seen(value, form=marshal.dumps(value, 2))
        if not (isinstance(value, dict | list | BaseModel) or _is_dataclass(value)):
            if not self._holds_only_data(value):
                return Seen(value)
            if not _has_only_attributes(value):
                return Seen(value, form=_form_of(value))
        around |= {id(value)}
        return Seen(value, {k: self._see(v, around) for k, v in _parts_of(value).items()})

    def _holds_only_data(self, value: object) -> bool:
        if id(value) not in self._is_data:
            self._is_data[id(value)] = value, _form_of(value) is not None
        return self._is_data[id(value)][1]

    def between(self, old: Seen, new: Seen, path: Path = ()) -> Iterator[Change]:
        """`new` must be of this moment, since the changes hold its values."""
        if type(old.value) is not type(new.value):
            yield Change(path, "set", new.value)
        elif old.form is not None and old.form == new.form:
            return
        elif (before := self._opened(old, then=True)) is None:
            is_same = old.value is new.value or (
                type(old.value) in _ATOMS and old.value == new.value
            )
            if not is_same or old.form != new.form:
                yield Change(path, "set", new.value)
        elif (after := self._opened(new, then=False)) is None:
            yield Change(path, "set", new.value)
        elif found := list(self._among(before, after, new.value, path)):
            # An object that was replaced may be another's too, and must not be altered.
            is_whole = old.value is not new.value and not isinstance(old, _Copy)
            yield from [Change(path, "set", new.value)] if is_whole else found

    def _opened(self, seen: Seen, *, then: bool) -> dict[Any, Seen] | None:
        if seen.form is None or type(seen.value) not in (dict, list):
            return seen.parts
        if not then:
            return {k: self._see(v) for k, v in _parts_of(seen.value).items()}
        copy = marshal.loads(seen.form)  # written just now, by this process
        return {k: _Copy(*self._see(v)) for k, v in _parts_of(copy).items()}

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


class _Copy(Seen):
    """Of a value that was read back from a form, and so has lost its identity."""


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


def _is_dataclass(value: object) -> bool:
    return dataclasses.is_dataclass(type(value))


def _has_only_attributes(value: object) -> bool:
    try:
        return not isinstance(value, Enum | type) and contents_of(value) is None
    except TypeError:
        return False


def _form_of(value: object) -> bytes | None:
    try:
        return values.dumps(values.capture(value))
    except (UnstorableValue, RuntimeError):  # the second, if another thread is changing it
        return None
