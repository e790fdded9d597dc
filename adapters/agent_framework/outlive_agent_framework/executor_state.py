"""What an invocation changed in its executor and in its message, and making those changes again."""

from collections import deque
from collections.abc import Callable, Collection
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NamedTuple

from agent_framework import (
    Content,
    Executor,
    FunctionExecutor,
    FunctionTool,
    Message,
    RawAgent,
    Workflow,
)

from outlive import UnstorableValue
from outlive.adapter import attributes_of, set_attributes, values
from outlive_agent_framework import aliases, encoding
from outlive_agent_framework.holdings import SCALARS, holds_part, is_frameworks, parts_of, reaches


async def _nothing(message: str) -> None:
    pass


ENGINES_OWN = frozenset({*vars(FunctionExecutor(_nothing)), "execute"})
"""The attributes that every executor has."""


class AtWork(NamedTuple):
    """The executor whose handler is running."""

    executor: Executor
    shared: set[int]
    """The ids of what it shares with other runs."""
    key: str
    task: object
    """The handler's, unless its changes are not recorded at all."""


at_work: ContextVar[AtWork | None] = ContextVar("outlive_af_work", default=None)


def state_of(executor: Executor) -> dict[str, Any]:
    return {name: one for name, one in attributes_of(executor).items() if name not in ENGINES_OWN}


class Held:
    """The values of one record. An object that is in two places comes back as one object."""

    def __init__(self, executor: Executor, message: Any, stored: list[Any] | None = None) -> None:
        self.values = stored or []
        self._executor, self._message = executor, message
        self._indexes: dict[int, int] = {}

    def refer(self, value: Any, *, by_name: bool = True) -> int | str | None:
        if value is self._message:
            return None
        if by_name and not isinstance(value, str | int | None):
            for name, one in state_of(self._executor).items():
                if one is value:
                    return name
        if id(value) not in self._indexes:
            self._indexes[id(value)] = len(self.values)
            self.values.append(value)
        return self._indexes[id(value)]

    def root(self, replaced: Collection[str]) -> Any:
        """For `aliases`. An attribute that is `replaced` is among the values."""
        state = {
            name: one for name, one in state_of(self._executor).items() if name not in replaced
        }
        return SimpleNamespace(
            state=SimpleNamespace(**state), message=self._message, values=self.values
        )

    def find(self, reference: int | str | None) -> Any:
        if isinstance(reference, str):
            return state_of(self._executor)[reference]
        return self._message if reference is None else self.values[reference]


class Watch:
    """Make it before the invocation. `shared` has the ids of what is not the run's own."""

    def __init__(self, executor: Executor, message: Any, shared: set[int]) -> None:
        self._executor, self._message, self._shared = executor, message, shared
        self._before = {name: (one, self._look(one)) for name, one in state_of(executor).items()}
        self._message_was = self._look(message)

    def overlook_live_objects(self) -> None:
        """Such as a client that is made when it is first needed, as it will be again."""
        for name, one in state_of(self._executor).items():
            if name not in self._before or one is not self._before[name][0]:
                try:
                    encoding.dump(one)
                except UnstorableValue:
                    self._before[name] = one, self._look(one)

    async def changes(self, held: Held) -> dict[str, Any]:
        """Raises `UnstorableValue`, or has the value that does, unless `restore` can make them.

        Call it last, when `held` has all the record's other values.
        """
        is_hidden = self._saves_more(state_of(self._executor))
        return self.seen(
            held, {"saved": await self._executor.on_checkpoint_save()} if is_hidden else {}
        )

    def seen(self, held: Held, saved: dict[str, Any]) -> dict[str, Any]:
        """`changes`, without asking the executor's own hooks."""
        state = state_of(self._executor)
        found: dict[str, Any] = {"set": {}, "edited": {}, **saved}
        found["gone"] = [name for name in self._before if name not in state]
        for name, value in state.items():
            old, was = self._before.get(name, (None, None))
            if name not in self._before or value is not old:
                found["set"][name] = held.refer(value, by_name=False)
            elif (now := self._look(value)) != was:
                found["edited"][name] = _edit(value, was, now)
        if (now := self._look(self._message)) != self._message_was:
            found["message"] = _edit(self._message, self._message_was, now)
        if any(map(holds_part, [*held.values, *found["edited"].values()])):
            raise UnstorableValue("An agent, an executor or a workflow cannot be stored.")
        root = held.root(found["set"])
        found["links"] = aliases.links(root, _stored_by(found, root), self._shared)
        return {name: change for name, change in found.items() if change}

    def _saves_more(self, state: dict[str, Any]) -> bool:
        """Only its own hooks can say what an executor keeps inside a live object."""
        is_own = not is_frameworks(self._executor.on_checkpoint_save)
        return is_own and any(id(value) in self._shared for value in state.values())

    def _look(self, value: Any, within: tuple[int, ...] = ()) -> Any:
        """Equal for as long as the value is unchanged."""
        if type(value) in SCALARS:
            return repr(value) if type(value) is float else (type(value), value)
        is_apart = isinstance(value, Executor | Workflow | RawAgent)
        if is_apart or id(value) in self._shared or id(value) in within:
            return id(value)
        within += (id(value),)
        if type(value) is dict:
            return {key: self._look(item, within) for key, item in value.items()}
        if type(value) in (Message, Content):  # there are many, and most of their fields are empty
            held = vars(value) | {"raw_representation": None}
            return {name: self._look(one, within) for name, one in held.items() if one is not None}
        if type(value) is not list and not holds_part(value):
            try:
                return values.dumps(encoding.dump(value))
            except UnstorableValue:
                pass
        parts = parts_of(value)
        return id(value) if parts is None else [self._look(part, within) for part in parts]


class ToolsOwner:
    """An executor whose agent calls a tool that can change it. A replay skips that tool."""

    def __init__(self, executor: Executor, shared: set[int]) -> None:
        self._executor, self._shared = executor, shared

    @classmethod
    def of(cls, tool: FunctionTool) -> "ToolsOwner | None":
        found = at_work.get()
        return (
            cls(found.executor, found.shared) if found and reaches(tool, found.executor) else None
        )

    def watch(self) -> None:
        self._watch = Watch(self._executor, None, self._shared)

    async def stored(self) -> Any:
        """The changes since `watch`, or None if there are none. Raises `UnstorableValue`."""
        changes = await self._watch.changes(held := Held(self._executor, None))
        return encoding.dump({"values": held.values, **changes}) if changes else None

    async def restore(self, stored: Any) -> None:
        await restore(self._executor, None, encoding.load(stored))


def _edit(value: Any, was: Any, now: Any) -> list[Any]:
    """Of a list or dict that has grown, only what is new: the rest is not stored again.

    First comes how much of the old value is kept: so many items, or with None all.
    """
    if isinstance(value, tuple | frozenset):
        raise UnstorableValue("A change inside a tuple cannot be made again.")
    if type(value) is list:
        same = [old == new for old, new in zip(was, now, strict=False)]
        return [kept := [*same, False].index(False), value[kept:]]
    if type(value) is dict and list(now)[: len(was)] == list(was):
        return [None, {key: value[key] for key in now if now[key] != was.get(key)}]
    return [0, value]


def _stored_by(changes: dict[str, Any], root: Any) -> Callable[[aliases.Path], bool]:
    """Whether `restore` takes what is at a path from the record."""
    edits: dict[aliases.Path, Any] = {
        ("state", name): edit for name, edit in changes["edited"].items()
    }
    tops: dict[aliases.Path, Any] = {("state", name): one for name, one in vars(root.state).items()}
    if "message" in changes:
        edits["message",], tops["message",] = changes["message"], root.message
    keys = {top: list(tops[top]) for top, (kept, _) in edits.items() if kept is None}

    def is_stored(path: aliases.Path) -> bool:
        top = path[: 2 if path[0] == "state" else 1]
        if top not in edits or top == path:
            return path[0] == "values"
        (kept, new), step = edits[top], path[len(top)]
        if isinstance(step, str):
            return True
        return bool(keys[top][step] in new if kept is None else step >= kept)

    return is_stored


async def restore(executor: Executor, message: Any, done: dict[str, Any]) -> Held:
    if "saved" in done:
        await executor.on_checkpoint_restore(done["saved"])
    return restore_seen(executor, message, done)


def restore_seen(executor: Executor, message: Any, done: dict[str, Any]) -> Held:
    held = Held(executor, message, done["values"])
    if "message" in done:
        _overwrite(message, *done["message"])
    for name, edit in done.get("edited", {}).items():
        _overwrite(state_of(executor)[name], *edit)
    aliases.relink(held.root(done.get("set", ())), done.get("links", []))
    set_attributes(executor, {name: held.find(one) for name, one in done.get("set", {}).items()})
    for name in done.get("gone", ()):
        object.__delattr__(executor, name)
    return held


def _overwrite(old: Any, kept: int | None, new: Any) -> None:
    """In place, since others may hold it too."""
    if kept is None:
        old.update(new)
    elif isinstance(old, list | bytearray):
        old[kept:] = new
    elif isinstance(old, dict | set | deque):
        old.clear()
        old.extend(new) if isinstance(old, deque) else old.update(new)
    attributes = attributes_of(new)
    for name in attributes_of(old).keys() - attributes.keys():
        object.__delattr__(old, name)
    set_attributes(old, attributes)
