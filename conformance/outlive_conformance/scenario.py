"""Scenarios, and the cases that they are run as."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from outlive import UsageError
from outlive_conformance import scenarios
from outlive_conformance.jobs import JOB
from outlive_conformance.points import Point

F = TypeVar("F", bound=Callable[..., None])

LEDGERS = ("sqlite", "postgres")
SHARDED = "sharded"
"""PostgreSQL again, with a ledger of several shards. It is played only on request."""
ALL_LEDGERS = (*LEDGERS, SHARDED)
DBOS_ON_POSTGRES = "dbos-postgres"
"""It too is played only on request."""
ON_DBOS = ("dbos", DBOS_ON_POSTGRES)
CONTROLS = ("memory", "stock", *ON_DBOS)


@dataclass(frozen=True)
class Scenario:
    name: str
    promises: tuple[str, ...]
    play: Callable[..., None]
    variants: Mapping[str, Mapping[str, Any]]
    fixed: Mapping[str, Sequence[str]]
    sweep: bool | str
    native: bool
    fault: bool
    stops_server: bool
    jobs: bool
    job_sweep: bool | str
    cluster: bool

    def sweep_on(self, framework: str) -> bool | str:
        return self.job_sweep if framework == JOB else self.sweep

    @property
    def claim(self) -> str:
        return (self.play.__doc__ or "").strip().splitlines()[0]


@dataclass(frozen=True)
class Case:
    """Written like `refund-once/resume/after-effect-1+before-commit-2`."""

    scenario: str
    variant: str
    kills: tuple[Point, ...] = ()

    @classmethod
    def parse(cls, text: str) -> Self:
        name, variant, kills = (*text.split("/", 2), "", "")[:3]
        variants = find(name).variants
        if variant not in variants:
            raise UsageError(
                f"{name} has no variant {variant!r}. It has: {', '.join(variants)}. Write a case "
                f"like {name}/{next(iter(variants))}/after-effect-1."
            )
        return cls(name, variant, tuple(map(Point.parse, kills.split("+") if kills else ())))

    def __str__(self) -> str:
        return f"{self.scenario}/{self.variant}/{'+'.join(map(str, self.kills))}".rstrip("/")


@dataclass(frozen=True)
class Cell:
    """One scenario on one framework and one backend."""

    scenario: str
    framework: str
    backend: str

    def cases(self) -> Iterator[Case]:
        """The fixed ones."""
        scenario = find(self.scenario)
        for variant in scenario.variants:
            for kills in scenario.fixed.get(variant, [""]):
                yield Case.parse(f"{scenario.name}/{variant}/{kills}")

    def __str__(self) -> str:
        return f"{self.scenario}-{self.framework}-{self.backend}"


_registered: dict[str, Scenario] = {}


def scenario(
    *promises: str,
    variants: Mapping[str, Mapping[str, Any]] | None = None,
    kills: Sequence[str] | Mapping[str, Sequence[str]] = (),
    sweep: bool | str = False,
    native: bool = False,
    fault: bool = False,
    stops_server: bool = False,
    jobs: bool = False,
    job_sweep: bool | str = False,
    cluster: bool = False,
) -> Callable[[F], F]:
    """Register `play(stage, **variant)` under its own name. Its docstring is what it shows.

    Args:
        promises: Those that it checks, such as "P2".
        variants: Keyword arguments for `play`, by name.
        kills: The crash points of the fixed cases, for all variants or for each. Each must be
            reached. An empty string stands for a case with no kill.
        sweep: It recovers from a kill at any point, so a sweep tries them all. Or the one kind of
            point to try, such as "before-commit" or "after".
        native: It needs no ledger, so it also runs on the controls.
        fault: It is about a fault other than a kill. On PostgreSQL it gets the suite's own server.
        stops_server: It gets one that no other case is using.
        jobs: It also runs with plain jobs for agents.
        job_sweep: What `sweep` is for those. They are cheap, so they get the points that no
            framework bears on.
        cluster: It gets a Patroni cluster of its own. That is dear, so a case is played once, with
            the workers of all chosen frameworks side by side, and its result counts for each.
    """
    named = variants or {"plain": {}}
    fixed = kills if isinstance(kills, Mapping) else dict.fromkeys(named, kills or [""])

    def register(play: F) -> F:
        name = play.__name__.replace("_", "-")
        _registered[name] = Scenario(
            name,
            promises,
            play,
            named,
            fixed,
            sweep,
            native,
            fault,
            stops_server,
            jobs,
            job_sweep,
            cluster,
        )
        return play

    return register


def everything() -> dict[str, Scenario]:
    for module in pkgutil.iter_modules(scenarios.__path__):
        importlib.import_module(f"{scenarios.__name__}.{module.name}")
    return _registered


def find(name: str) -> Scenario:
    if name not in _registered and name not in everything():
        raise UsageError(f"There is no scenario {name!r}. There are: {', '.join(_registered)}.")
    return _registered[name]
