"""What tools and hooks change in the application's context is recorded, and set again on replay."""

import functools
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from contextvars import ContextVar
from typing import Any, Self, TypeVar

from outlive import values
from outlive.base import scopes
from outlive.base.telemetry import log
from outlive.errors import OutliveError, UnreadableValue, UnstorableValue, UsageError
from outlive.kernel import frameworks
from outlive.kernel.attempt import Attempt, current_attempt
from outlive.kernel.entries import Codec
from outlive.kernel.frameworks import ContextWatch
from outlive.values.changes import Change, Observer, Seen, make

T = TypeVar("T")


class Kept:
    """The fields that `keep=` names. Each is stored whole, or else the run stops."""

    def __init__(self, attempt: Attempt, context: Any, names: Collection[str]) -> None:
        self._attempt = attempt
        self._context = context
        self.names = names
        if names and context is None:
            raise UsageError("keep= needs a context. Return one from options(run).")
        missing = sorted(name for name in names if not hasattr(context, name))
        if missing and not isinstance(context, Mapping):
            raise UsageError(
                f"keep= names {', '.join(missing)}, which a {type(context).__name__} lacks."
            )
        self.snapshot()

    def snapshot(self) -> dict[str, bytes]:
        fields = self._context
        if not isinstance(fields, Mapping):
            fields = {name: getattr(fields, name) for name in self.names}
        try:
            return {
                name: values.dumps(values.capture(fields[name], f"The context's {name}"))
                for name in self.names
                if name in fields
            }
        except OutliveError as error:
            self._attempt.stop(error)

    def since(self, before: Mapping[str, bytes]) -> dict[str, Any]:
        """What has changed. A field's new value is in a list, which is empty if it was removed."""
        now = self.snapshot()
        changed = sorted(name for name in self.names if now.get(name) != before.get(name))
        return {name: [values.loads(now[name])] if name in now else [] for name in changed}

    def restore(self, changes: Mapping[str, list[Any]]) -> None:
        for name, value in changes.items():
            if not isinstance(self._context, MutableMapping):
                setattr(self._context, name, values.restore(*value))
            elif value:
                self._context[name] = values.restore(*value)
            else:
                self._context.pop(name, None)


class Context:
    """One attempt's context.

    Where two pieces of work overlap, nothing says which of them made a change, so a record names
    the unfinished work *beside* it. If that has to be done again it makes its own changes again.
    The record's are then held back until it has, and fill in only what it left alone.
    """

    def __init__(self, attempt: Attempt, value: Any, keep: Collection[str]) -> None:
        self.attempt, self.value, self.kept = attempt, value, Kept(attempt, value, keep)
        self.observer = Observer()
        self.unfinished: dict[str, Work] = {}
        self._held: list[tuple[set[str], list[Change]]] = []

    def see(self) -> Seen:
        return self.observer.see(self.value, but=self.kept.names)

    def restore(self, stored: Mapping[str, Any], *, at_once: bool = False) -> None:
        """Make the changes that `Work.changes` gave."""
        self.kept.restore(stored.get("context", {}))
        changes = [Change(*values.restore(each)) for each in stored.get("changes", ())]
        awaited = {key for key in stored.get("beside", ()) if not self.attempt.has_record(key)}
        if awaited and not at_once:
            self._held.append((awaited, changes))
            return
        for change in changes:
            make(self.value, change)

    def release(self, work: "Work") -> None:
        """Make the changes that were held back for this work, which has now ended."""
        held = [(awaited, changes) for awaited, changes in self._held if work.key in awaited]
        made = {change.path for change in work.found()} if held else ()
        for awaited, changes in held:
            awaited.discard(work.key)
            changes[:] = [each for each in changes if each.how == "add" or each.path not in made]
            for change in () if awaited else changes:
                make(self.value, change)

    def begin_turn(self) -> None:
        """Nothing is under way between two turns of the top runner."""
        for _, changes in filter(lambda held: held[0], self._held):
            for change in changes:
                make(self.value, change)
        self._held.clear()
        self.unfinished.clear()


class Work:
    """A tool, a hook or a guardrail, from its start until its record is committed."""

    def __init__(self, context: Context, key: str, around: Collection[str] = ()) -> None:
        self.context, self.key, self.around = context, key, around
        self.lost: set[str] = set()
        """The types of what it has put in the context and cannot be stored."""
        self._kept = context.kept.snapshot()
        self._before = [context.see()]

    @property
    def is_incomplete(self) -> bool:
        return bool(self.lost)

    def found(self) -> list[Change]:
        now, between = self.context.see(), self.context.observer.between
        found = {each.path: each for before in self._before for each in between(before, now)}
        if found:  # another that undoes this change must record that
            for other in tuple(self.context.unfinished.values()):
                if other.key != self.key:
                    other._before[1:] = [now]
        return list(found.values())

    def changes(self) -> dict[str, Any]:
        """What to store beside its result."""
        changes = []
        for change in self.found():
            try:
                changes.append(values.capture(tuple(change)))
            except UnstorableValue:
                self.lost.add(type(change.value).__name__)
        others = set(self.context.unfinished) - {self.key, *self.around}
        stored = {
            "context": self.context.kept.since(self._kept),
            "changes": changes,
            "beside": sorted(others) if changes else None,
        }
        return {name: value for name, value in stored.items() if value}


current_work: ContextVar[Work | None] = ContextVar("outlive_work", default=None)


class Watch(ContextWatch):
    """Covers a kill between an effect's record and its tool's, after which the body is skipped."""

    def __init__(self, work: Work) -> None:
        self._work = Work(work.context, work.key, work.around)
        self._call = f"{work.context.attempt.key.hex()} {work.key}"

    @classmethod
    def current(cls) -> "Watch | None":
        work = current_work.get()
        if work is None or work.context.value is None:
            return None
        return cls(work) if work.context.attempt is current_attempt() else None

    def changes(self) -> Any:
        changed = self._work.changes()
        return {"call": self._call, **changed} if changed else None

    def reapply(self, changes: Any) -> None:
        # Another call with this intent had another context, whose values would undo this one's.
        if isinstance(changes, dict) and changes.get("call") == self._call:
            self._work.context.restore(changes, at_once=True)


def watch(injected: Mapping[str, Any]) -> ContextWatch:
    """For an effect's call: its framework's own watch, or else that of the work around it."""
    watches = (hooks.watch(injected) for hooks in frameworks.active())
    return next(filter(None, watches), None) or Watch.current() or ContextWatch()


@functools.cache
def _warn_of_loss(agent: str, kind: str) -> None:
    """No error, since a client that a tool makes when it finds none looks just the same."""
    log.warning(
        "A tool of %s put a %s in its context, which cannot be stored, so a continued run will "
        "lack it. If it is data, store it as plain values, or store a key to fetch it by.",
        agent,
        kind,
    )


class Noting(Codec[T]):
    """For one record. Enter it around the kernel's call, and `working` around the code itself."""

    makes_good = False
    """The code runs again on replay if it has made a change that cannot be stored."""

    def __init__(self, context: Context, key: str, around: Collection[str] = ()) -> None:
        """`around` has the keys of the unfinished work that this is part of."""
        self._context, self._key, self._around = context, key, around
        self.work: Work | None = None
        self.stored: dict[str, Any] = {}
        self.is_replayed = False

    def encode(self, value: T) -> Any:
        return values.capture(value)

    def decode(self, stored: Any) -> T:
        return values.restore(stored)  # type: ignore[no-any-return]

    def dump(self, value: T) -> Any:
        changes = self.work.changes() if self.work else {}
        for kind in self.work.lost if self.work and not self.makes_good else ():
            _warn_of_loss(self._context.attempt.row.agent, kind)
        return {"result": self.encode(value), **changes}

    def load(self, stored: Any) -> T:
        self.stored, self.is_replayed = stored, True
        return self.decode(stored["result"])

    @scopes.scope
    def working(self) -> Iterator[None]:
        context = self._context
        self.work = context.unfinished[self._key] = Work(context, self._key, self._around)
        token = current_work.set(self.work)
        try:
            yield
        finally:
            current_work.reset(token)
        context.release(self.work)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is not None:
            return
        unfinished = self._context.unfinished
        for key, work in tuple(unfinished.items()):
            if self._key == key or self._key in work.around:
                del unfinished[key]
        try:
            self._context.restore(self.stored)
        except UnreadableValue as unreadable:
            self._context.attempt.stop(unreadable)
