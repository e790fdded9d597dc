"""What the suite asks of a framework. A harness builds and drives an agent, and judges nothing.

Write a class that follows `Harness`, and raise `NotApplicable` for what your framework lacks. A
backend of your own is judged like Outlive, on the scenarios that need no ledger. The manual's
`loop_harness.py` has one that saves each thread to a file, and so repeats refunds:

```sh
cd docs/examples
outlive conformance --framework loop_harness:Loop --scenario refund-once --backend file
```
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from outlive import Durable, Ledger


class NotApplicable(Exception):
    """The case says nothing about this framework or backend. It neither passes nor fails."""


@dataclass(frozen=True)
class Call:
    id: str
    tool: str
    args: dict[str, Any]


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "model", "tool"]
    text: str = ""
    calls: tuple[Call, ...] = ()
    answers: str | None = None
    """The id of the call whose result this is."""


async def whole(text: str) -> AsyncIterator[str]:
    yield text


@dataclass(frozen=True)
class Blueprint:
    """The agent to build: one model in a loop with its tools."""

    name: str
    model: Callable[[Sequence[Message]], Awaitable[Message]]
    """Give it all that the framework shows its model, and let its errors through."""
    tools: Sequence[Callable[..., Any]]
    needs_approval: frozenset[str] = frozenset()
    """The tools to put behind the framework's own approval."""
    plan: bool = False
    """Add the adapter's `plan_tools`."""
    memory: bool = False
    """Add the adapter's `memory_tools`."""
    pieces: Callable[[str], AsyncIterator[str]] = whole
    """If the framework asks its model to stream: a reply's text, as the model is to give it."""


@dataclass(frozen=True)
class Outcome:
    """How a call that drove a run came back."""

    status: str
    """A run's status, or "raised"."""
    reason: str | None = None
    """Why the run waits or ended, or the name of the exception."""
    text: str | None = None

    def __str__(self) -> str:
        reason = f" ({self.reason})" if self.reason else ""
        return f"{self.status}{reason}" + (f": {self.text}" if self.status == "raised" else "")


@dataclass(frozen=True)
class Envelope:
    """A user's message, and where it goes."""

    text: str
    thread: str
    user: str
    run_id: str
    tenant: str = "default"


class Native(Protocol):
    """An agent on a backend other than Outlive, driven as its framework's docs advise."""

    async def send(self, message: Envelope) -> Outcome: ...

    async def resume(self, message: Envelope) -> Outcome:
        """Continue the run that `message` began, in the best way that the framework has."""

    async def decide(self, message: Envelope, approved: bool) -> Outcome:
        """Answer the approval that the run waits for, and continue it."""

    async def history(self, thread: str, user: str) -> list[Message]: ...


class Harness(Protocol):
    """Made without arguments, once, in the process that children are forked from."""

    def durable(self, blueprint: Blueprint, ledger: Ledger, **settings: Any) -> Durable:
        """The agent as a durable one, named `blueprint.name`."""

    async def history(self, agent: Any, thread: str, user: str) -> list[Message]:
        """The stored transcript of a thread of `agent`, which `durable` returned."""

    def native(
        self, blueprint: Blueprint, backend: str, folder: Path
    ) -> AbstractAsyncContextManager[Native]:
        """The agent on "memory", on "stock" or on a backend of the harness's own.

        Whatever it stores goes in `folder`, which the processes of one case share. Raises
        `NotApplicable` for a backend that it does not have.
        """
