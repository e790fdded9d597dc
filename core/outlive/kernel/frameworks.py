"""What a guard must know about an agent framework, without core importing one.

Each adapter offers `FrameworkHooks` under the entry-point group `outlive.frameworks`, named after
a module of its framework. They are loaded once the application has imported that module.
"""

import functools
import sys
import traceback
from collections.abc import Mapping
from contextvars import ContextVar
from importlib import metadata
from typing import Any

from outlive.kernel.places import strand

OWN_RUNNER = (
    "If this run calls an agent through its framework's own runner, such as Runner.run, "
    "graph.invoke or agent.run, nothing records that agent, and every replay asks its model again. "
    "Make it durable(...) and await its .run() here, which makes it a child run. Or, if it has no "
    "side effects, call it inside current_run().step(...) and return its answer as plain data."
)


called_from: ContextVar[object] = ContextVar("outlive_called_from", default=None)


def calling_task() -> object:
    """For `FrameworkHooks.watch`: who has called the effect. An async one has a task of its own."""
    return called_from.get() or strand()


class ContextWatch:
    """Follows what one call of a tool does to the context that its framework injected."""

    def paused(self) -> bool:
        """Whether the tool, though it returned, only asked its framework for a pause."""
        return False

    def changes(self) -> Any:
        """What the tool changed, as a storable value, or None."""
        return None

    def reapply(self, changes: Any) -> None:
        """Make the changes again, for a call that is answered from the record."""


class FrameworkHooks:
    """What `@ledger.effect` must know of a framework.

    Offer an instance of your subclass under the entry-point group `outlive.frameworks`, named after
    the framework's module.
    """

    built_on: tuple[str, ...] = ()
    """Other packages in whose context variables the framework keeps the current call."""
    messages_in: tuple[str, ...] = ()
    """Other packages whose classes its tools return in the place of data."""

    def injects(self, name: str, annotation: Any, value: Any) -> bool:
        """Whether the framework, not the model, supplies it. Then it is not stored or compared."""
        return False

    def is_pause(self, error: BaseException) -> bool:
        """Whether the framework raises this to pause, and will call the tool again."""
        return False

    def is_outcome(self, error: BaseException) -> bool:
        """Whether a tool raises this once it has done its work, to tell its framework something.

        An effect that raises it is completed, and a replay gets the same error.
        """
        return False

    def watch(self, injected: Mapping[str, Any]) -> ContextWatch | None:
        """Called before the tool, with the arguments that were left out of the record."""
        return None


@functools.cache
def _offered() -> tuple[metadata.EntryPoint, ...]:
    return tuple(metadata.entry_points(group="outlive.frameworks"))


@functools.cache
def _load(name: str) -> FrameworkHooks:
    entry = next(entry for entry in _offered() if entry.name == name)
    try:
        hooks: FrameworkHooks = entry.load()
    except ImportError:
        return FrameworkHooks()  # the application has a module of its own by that name
    return hooks


def active() -> list[FrameworkHooks]:
    return [_load(entry.name) for entry in _offered() if entry.name in sys.modules]


def context_variables() -> frozenset[ContextVar[Any]]:
    """Those of Outlive, of its adapters, and of the frameworks that have been imported."""
    return _context_variables(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _context_variables(_: int) -> frozenset[ContextVar[Any]]:
    packages = {"outlive", *(entry.name for entry in _offered())}
    packages.update(entry.module.partition(".")[0] for entry in _offered())
    packages.update(name for hooks in active() for name in hooks.built_on)
    prefixes = tuple(f"{package}." for package in packages)
    loaded = [one for name, one in sys.modules.copy().items() if f"{name}.".startswith(prefixes)]
    held = (value for one in loaded for value in list(getattr(one, "__dict__", {}).values()))
    return frozenset(value for value in held if type(value) is ContextVar)


def with_advice(text: str) -> str:
    """For a replay that went another way. An agent that only answers leaves no sign of itself."""
    return f"{text} {OWN_RUNNER}" if active() else text


def has_raised(error: BaseException) -> bool:
    """Whether the error is of a framework's class, or has come through a framework's code."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    modules = [cls.__module__ for cls in type(error).__mro__]
    modules += (frame.f_globals.get("__name__", "") for frame in frames)
    packages = tuple(f"{entry.name}." for entry in _offered())
    return any(f"{module}.".startswith(packages) for module in modules)


def owns(cls: object) -> bool:
    """Whether this is a class of a framework, or of its messages."""
    packages = [entry.name for entry in _offered()]
    packages += (name for hooks in active() for name in hooks.messages_in)
    module = cls.__module__ if isinstance(cls, type) else ""
    return f"{module}.".startswith(tuple(f"{package}." for package in packages))


def is_pause(error: BaseException) -> bool:
    return any(hooks.is_pause(error) for hooks in active())


def is_outcome(error: BaseException) -> bool:
    return any(hooks.is_outcome(error) for hooks in active())
