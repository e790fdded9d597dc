"""What code did to a session's state, so that a replay that skips the code can do it again."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from agent_framework import Message

from outlive import UnstorableValue
from outlive_agent_framework import encoding

State: TypeAlias = dict[Any, Any]


class Changes:
    """Those that are made to `state` from now on. An error calls it `what`."""

    def __init__(self, state: State, what: str = "session.state") -> None:
        self.state, self._before, self._what = state, picture(state), what

    def stored(self) -> Any:
        """Empty if there are none. Raises `UnstorableValue`."""
        return encoding.dump(list(_differences(self._before, self.state, [])), self._what)


def apply(state: State, stored: Any) -> None:
    """In place, since a provider holds on to its own part of the state."""
    for (*path, last), *value in encoding.load(stored):
        holder = state
        for key in path:
            holder = holder.setdefault(key, {})
        if value:
            holder[last] = value[0]
        else:
            holder.pop(last, None)


def picture(value: Any) -> Any:
    """Equal to a later one unless `value` has changed."""
    if type(value) is dict:
        return {key: picture(item) for key, item in value.items()}
    if type(value) is list and value and all(type(item) is Message for item in value):
        # History is long. What changes it replaces messages or contents, or annotates them.
        return [(id(one), one, str(one.additional_properties), *one.contents) for one in value]
    try:
        return encoding.dump_text(value)
    except UnstorableValue:
        return (id(value),)


def _differences(before: State, now: State, path: list[Any]) -> Iterator[list[Any]]:
    """A path and its new value, or a path alone for what is gone."""
    yield from ([[*path, key]] for key in before if key not in now)
    for key, value in now.items():
        if type(value) is dict and type(before.get(key)) is dict:
            yield from _differences(before[key], value, [*path, key])
        elif key not in before or before[key] != picture(value):
            yield [[*path, key], value]
