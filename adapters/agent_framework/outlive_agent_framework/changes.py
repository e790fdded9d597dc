"""What code did to a session's state, so that a replay that skips the code can do it again."""

import contextlib
from collections.abc import Iterator, MutableMapping, MutableSequence
from typing import Any, TypeAlias

from agent_framework import Message

from outlive import UnstorableValue
from outlive.adapter import attributes_of, set_attributes
from outlive_agent_framework import encoding

State: TypeAlias = dict[Any, Any]


class Changes:
    """Those that are made to `state` from now on. An error calls it `what`."""

    def __init__(self, state: State, what: str = "session.state") -> None:
        self.state, self._before, self._what = state, _noted(state), what

    def stored(self) -> Any:
        """Empty if there are none. Raises `UnstorableValue`."""
        return encoding.dump(list(_differences(self._before, self.state, [])), self._what)


def apply(state: State, stored: Any, *, has_run: bool = False) -> None:
    """As the code did it: other code may hold on to a value, or share the one that it replaced.

    If the code `has_run` again, what it has made the same as before stays.
    """
    for (*path, last), *change in encoding.load(stored):
        holder = state
        for key in path:
            holder = holder.setdefault(key, {})
        if not change:
            holder.pop(last, None)
            continue
        value, in_place = change
        if in_place and type(holder.get(last)) is type(value):
            _refill(holder[last], value)
        if not ((in_place or has_run) and picture(holder.get(last, ...)) == picture(value)):
            holder[last] = value


def _refill(held: Any, value: Any) -> None:
    with contextlib.suppress(TypeError):  # it cannot be changed, so it is replaced
        if isinstance(held, MutableSequence):
            held.clear()
            held.extend(value)
        elif isinstance(held, MutableMapping | set):
            held.clear()
            held.update(value)
        set_attributes(held, attributes_of(value))


def picture(value: Any) -> Any:
    """Equal to a later one unless `value` has changed."""
    if type(value) is dict:
        return {key: picture(item) for key, item in value.items()}
    if _is_history(value):
        # History is long. What changes it replaces messages or contents, or annotates them.
        return [(id(one), one, str(one.additional_properties), *one.contents) for one in value]
    try:
        return encoding.dump_text(value)
    except UnstorableValue:
        return (id(value),)


def _is_history(value: Any) -> bool:
    return type(value) is list and bool(value) and all(type(item) is Message for item in value)


def _noted(state: State) -> State:
    """Each value itself, and what it has in it now."""
    return {
        key: (value, _noted(value) if type(value) is dict else picture(value))
        for key, value in state.items()
    }


def _differences(before: State, now: State, path: list[Any]) -> Iterator[list[Any]]:
    """A path, its value and whether that was changed in place. A path alone is of what is gone."""
    yield from ([[*path, key]] for key in before if key not in now)
    for key, value in now.items():
        held, was = before.get(key, (..., ...))
        if value is held and type(value) is dict:
            yield from _differences(was, value, [*path, key])
        elif (value is not held and not _is_history(value)) or was != picture(value):
            yield [[*path, key], value, value is held]
