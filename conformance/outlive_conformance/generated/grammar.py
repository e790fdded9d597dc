"""The programs. A node's label is its way down from the top, such as `0.1.2`."""

from collections.abc import Iterator
from dataclasses import MISSING, dataclass, fields
from typing import Any, Literal, TypeAlias

Attempts: TypeAlias = Literal["odd", "even"] | None
"""On which attempts something holds. What is late on one attempt is early on the next."""

ALWAYS = 99
"""As a number of failures."""


class _Terse:
    """Leaves defaults out, so that a failing program is short enough to read and to paste."""

    def __repr__(self) -> str:
        this: Any = self
        shown = [
            repr(value) if field.default is MISSING else f"{field.name}={value!r}"
            for field in fields(this)
            if (value := getattr(self, field.name)) != field.default
        ]
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass(frozen=True, repr=False)
class Step(_Terse):
    """All steps have one name, and differ in their argument."""

    failures: int = 0
    late: Attempts = None
    slow: Attempts = None


@dataclass(frozen=True, repr=False)
class Send(_Terse):
    """An effect. Its failures are refusals, so nothing is sent by them."""

    intent: bool = False
    approval: Literal["given", "denied"] | None = None
    failures: int = 0
    late: Attempts = None
    slow: Attempts = None


@dataclass(frozen=True, repr=False)
class Pause(_Terse):
    """A question to a person."""


@dataclass(frozen=True, repr=False)
class Outage(_Terse):
    """Fails the run the first time that it is reached. Nothing records or catches it."""


@dataclass(frozen=True, repr=False)
class Then(_Terse):
    first: "Node"
    second: "Node"


@dataclass(frozen=True, repr=False)
class Both(_Terse):
    """Concurrent tasks. An error is raised once both have ended."""

    first: "Node"
    second: "Node"


@dataclass(frozen=True, repr=False)
class Branch(_Terse):
    """Each way of choosing gives another answer on the next attempt, if it is asked again.

    Only "unrecorded" is out of Outlive's sight.
    """

    on: Literal["step", "timeout", "race", "unrecorded"]
    first: "Node"
    second: "Node"


@dataclass(frozen=True, repr=False)
class Try(_Terse):
    body: "Node"
    fallback: "Node"


@dataclass(frozen=True, repr=False)
class Retry(_Terse):
    """A loop that gives its body a second go."""

    body: "Node"

    def labels(self, label: str) -> tuple[str, str]:
        """A leaf is asked the same again. More than that may have sent, and is then new work."""
        again = "" if isinstance(self.body, Step | Send) else "'"
        return f"{label}.0", f"{label}.0{again}"


@dataclass(frozen=True, repr=False)
class Apart(_Terse):
    """In a unit of its own: a step, a LangGraph `@task` or a dynamic ADK node."""

    body: "Node"


Node: TypeAlias = Step | Send | Pause | Outage | Then | Both | Branch | Try | Retry | Apart


@dataclass(frozen=True, repr=False)
class Nested(_Terse):
    """An agent as a tool, a subgraph or an inner workflow."""

    rounds: tuple[tuple[Node, ...], ...]


Program: TypeAlias = tuple[tuple[Node | Nested, ...], ...]
"""Rounds, one after another, of parts that run side by side as tool calls or as nodes.

A part gives up at an error that will not pass, and the program goes on. Others fail the run.
"""


def labelled(program: Program, label: str = "") -> Iterator[list[tuple[str, Node | Nested]]]:
    """Each round's parts, with labels that also serve as names for tools and nodes."""
    for number, parts in enumerate(program):
        yield [(f"{label}r{number}p{position}", part) for position, part in enumerate(parts)]


@dataclass(frozen=True, repr=False)
class Case(_Terse):
    program: Program
    singly: bool = False
    """Answer one wait at a time, and continue the run after each."""
    kills: tuple[int, ...] = ()
    """For each process in turn, how many edges of commits it passes before its SIGKILL."""
