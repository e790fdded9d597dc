"""An agent or a job, as the kernel runs it."""

from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from outlive.base.flow import Flow
from outlive.db import Row, Store, Tx
from outlive.effects.declared import Declared
from outlive.effects.model import Undo
from outlive.kernel.attempt import Attempt
from outlive.kernel.current import CurrentRun
from outlive.kernel.retries import Retries
from outlive.runs.model import Run
from outlive.runs.terms import Terms

Options: TypeAlias = Callable[[CurrentRun], Mapping[str, Any] | Awaitable[Mapping[str, Any]]]


class Host(Protocol):
    """What the kernel needs of the `Ledger` above it."""

    @property
    def _store(self) -> Store: ...

    @property
    def _declared(self) -> Declared: ...

    def _nudge_workers(self) -> None: ...


def store_of(ledger: Host) -> Store:
    """For an adapter's stores, and for `guard`."""
    return ledger._store


@dataclass(frozen=True)
class Finished:
    """What an adapter returns when the framework has run to its end."""

    output: Any
    """The framework's own result."""
    text: str | None
    stored: Any
    """What `Durable._load_output` makes the result from. It must not grow with the thread."""
    also: Callable[[Tx], Any] | None = None
    """Runs in the transaction that completes the run."""


@dataclass(frozen=True)
class Program:
    name: str
    version: str
    versions: frozenset[str]
    options: Options | None
    refused_options: Mapping[str, str]
    report_unknown: bool
    retries: Retries
    execute: Callable[[Attempt, dict[str, Any]], Awaitable[Finished]]
    load_output: Callable[[Run], Coroutine[Any, Any, Any]]
    terms: Terms
    declared: Declared
    """Its ledger's effects, among which an undo looks for their functions."""
    undo: Callable[[Attempt], Flow[Undo]] | None = None
    """For `current_run().undo`."""
    live: bool | None = None
    is_agent: bool = False

    def serves(self, run: Row) -> bool:
        return run.agent == self.name and run.version in self.versions
