"""What a program is, and what a framework supplies to have its programs compared."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from outlive import Durable, Ledger
from outlive_conformance.differential.world import World

FRAMEWORKS = ("adk", "openai-agents", "langgraph", "agent-framework", "pydantic-ai")
THREAD, USER = "t", "ann"


@dataclass(frozen=True)
class Program:
    build: Callable[[World], Any]
    """Makes what the framework runs. Each attempt calls it anew, as a new process would."""
    inputs: Sequence[Any] = ("Go",)
    """One run for each, in turn, on one thread."""
    answer: Any = "yes"
    """To each of its questions. Its approvals are granted."""
    concurrent: bool = False
    """Some of its work runs side by side, so the order of that work is not compared."""
    raises: str | None = None
    """The class of the error in which its last stock run ends. Any other is a broken program."""
    unseen: Mapping[str, str] = field(default_factory=dict)
    """Models whose replies are not recorded, each with the reason. This is an exception to P9:
    they are asked again, and counted again, if the code that asks them runs again."""

    @property
    def name(self) -> str:
        return self.build.__name__.replace("_", "-")


def program(**traits: Any) -> Callable[[Callable[[World], Any]], Program]:
    """Declare a program. The keywords are `Program`'s."""
    return lambda build: Program(build, **traits)


class Stock(Protocol):
    """The framework's own runner, on its in-memory store."""

    async def run(self, input: Any) -> Any:
        """The framework's result, once each of its own pauses has been answered."""

    async def stored(self) -> dict[str, Any]:
        """The thread's `state` and `history`, without ids and times."""


class Framework(Protocol):
    """`built` is what a program's `build` returned."""

    def stock(self, built: Any, program: Program) -> Stock: ...

    def durable(self, built: Any, ledger: Ledger, **settings: Any) -> Durable: ...

    async def stored(self, agent: Any, program: Program) -> dict[str, Any]:
        """As `Stock.stored`, for what `durable` made."""

    def result(self, result: Any, program: Program) -> dict[str, Any]:
        """What to compare of one run's result, by aspect. It has `output` at least."""


def load(framework: str) -> tuple[Framework, dict[str, Program]]:
    """A framework's `driver.Driver`, and the programs in the modules beside it, by name.

    `framework` names a package in this one, or with a dot any other.
    """
    name = framework if "." in framework else f"{__package__}.{framework.replace('-', '_')}"
    modules = {
        found.name: importlib.import_module(f"{name}.{found.name}")
        for found in pkgutil.iter_modules(importlib.import_module(name).__path__)
    }
    members = (member for module in modules.values() for member in vars(module).values())
    return modules["driver"].Driver(), {p.name: p for p in members if isinstance(p, Program)}
