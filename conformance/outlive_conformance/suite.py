"""Running cases: many at a time, so that their waits for leases overlap."""

import contextlib
import functools
import logging
import os
import random
import shlex
import tempfile
import threading
import time
import traceback
import unittest
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from sqlalchemy import URL, make_url

from outlive import ConfigurationError, UsageError
from outlive.db.location import PostgresServer, SqliteFile, locate
from outlive_conformance import harnesses, peers, postgres
from outlive_conformance.child import Agent
from outlive_conformance.cluster import Clusters
from outlive_conformance.databases import Files, Schemas, Sites
from outlive_conformance.jobs import JOB
from outlive_conformance.nursery import Nursery
from outlive_conformance.points import Point, points_of
from outlive_conformance.protocol import NotApplicable
from outlive_conformance.scenario import (
    ALL_LEDGERS,
    DBOS_ON_POSTGRES,
    LEDGERS,
    ON_DBOS,
    SHARDED,
    Case,
    Cell,
    Scenario,
    everything,
    find,
)
from outlive_conformance.script import ask, refund
from outlive_conformance.servers import Missing, OwnServers, shared_server
from outlive_conformance.stage import Stage

_SECOND_KILLS = 0.3
"""The share of a sweep's kills that are tried again with another kill during the recovery."""


@dataclass(frozen=True)
class Result:
    cell: Cell
    case: Case
    status: Literal["passed", "failed", "skipped", "not applicable"]
    """A case is skipped if it applies, and a program that it needs is missing."""
    problems: tuple[str, ...] = ()
    kills: int = 0
    refunds: int = 0
    model_calls: int = 0
    seconds: float = 0
    output: str = ""
    """For a failure, what the processes printed."""
    next_points: tuple[Point, ...] = field(default=(), repr=False)
    """The crash points that were passed after the last kill."""

    def replay(self, *more: str) -> str:
        where = "--framework", self.cell.framework, "--backend", self.cell.backend
        return shlex.join(["outlive", "conformance", *where, "--case", str(self.case), *more])

    def explain(self, *more: str) -> str:
        problems = "".join(f"\n  - {problem}" for problem in self.problems)
        where = f"{self.case} on {self.cell.framework}, {self.cell.backend}"
        return f"{where}:{problems}\n  Replay: {self.replay(*more)}"


def cells(
    frameworks: Iterable[str] | None = None,
    backends: Iterable[str] = LEDGERS,
    scenarios: Iterable[str] | None = None,
) -> list[Cell]:
    """By default every scenario, on every installed framework and as jobs, on both databases."""
    frameworks = list([*harnesses.installed(), JOB] if frameworks is None else frameworks)
    backends = list(backends)
    return [
        Cell(find(name).name, framework, backend)
        for name in (everything() if scenarios is None else scenarios)
        for framework in frameworks
        for backend in backends
    ]


class Suite:
    """Holds the warm parents and the databases, from entering to leaving.

    To run the suite under pytest:

    ```python
    from outlive_conformance.suite import Suite, cells


    @pytest.fixture(scope="session")
    def suite():
        with Suite("postgresql://app@db/app") as suite:
            yield suite


    @pytest.mark.parametrize("cell", cells(["langgraph"], ["postgres"]), ids=str)
    def test_outlive_keeps_its_promises(suite, cell):
        suite.check(cell)
    ```

    Args:
        urls: A PostgreSQL database to make schemas in, and a SQLite path to make a folder beside.
            By default $OUTLIVE_TEST_POSTGRES or a throwaway server, and a temporary folder.
        jobs: How many cases run at once.
        thorough: End each case with the database's own integrity check.
    """

    def __init__(self, *urls: str, jobs: int | None = None, thorough: bool = False) -> None:
        places = [locate(url) for url in urls]
        if len(set(map(type, places))) < len(places):
            raise UsageError("Give at most one SQLite path and one PostgreSQL URL.")
        self._server = next((p for p in places if isinstance(p, PostgresServer)), None)
        self._beside = next((p.path for p in places if isinstance(p, SqliteFile)), None)
        self.where = [part for place in places for part in ("--url", str(place))]
        """The options with which a replay reaches the same databases, less their passwords."""
        self._jobs = jobs or min(3 * (os.cpu_count() or 1), 8)
        self._thorough = thorough
        self._stack = contextlib.ExitStack()
        self._made: dict[object, Any] = {}
        self._making: dict[object, threading.Lock] = {}

    def __enter__(self) -> Self:
        beside = self._beside and self._beside.parent
        folder = tempfile.TemporaryDirectory(prefix="outlive-conformance-", dir=beside)
        self._folder = Path(self._stack.enter_context(folder))
        # The suite's own look at a ledger meets the unknown effects that it has caused.
        log, quiet = logging.getLogger("outlive"), logging.NullHandler()
        log.addHandler(quiet)
        self._stack.callback(log.removeHandler, quiet)
        self._pool = ThreadPoolExecutor(self._jobs)
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            self._pool.shutdown(cancel_futures=True)

    def _once(self, key: object, make: Callable[[], Any]) -> Any:
        with self._making.setdefault(key, threading.Lock()):
            if key not in self._made:
                self._made[key] = make()
            return self._made[key]

    def sites(self, backend: str) -> Sites:
        def make() -> Sites:
            sites = (
                Files(self._folder)
                if backend == "sqlite"
                else Schemas(self._postgres(), _shards(backend))
            )
            self._stack.callback(sites.close)
            return sites

        made: Sites = self._once(("sites", backend), make)
        return made

    def own_servers(self, shards: int = 1) -> Sites:
        """For cases that stop a server. None of them is ever the one in `urls`."""

        def make() -> Sites:
            return self._stack.enter_context(contextlib.closing(OwnServers(shards)))

        made: Sites = self._once(("own servers", shards), make)
        return made

    def _sites_for(self, scenario: Scenario, backend: str) -> Sites | None:
        if backend not in ("postgres", SHARDED) or not scenario.fault:
            return None
        shards = _shards(backend)
        if scenario.cluster:
            return Clusters(shards)
        if scenario.stops_server:
            return self.own_servers(shards)
        made: Sites = self._once(
            ("shared", shards), lambda: self._stack.enter_context(shared_server(shards))
        )
        return made

    def _postgres(self) -> URL:
        if self._server is not None:
            return self._server.url
        if not postgres.is_available():
            raise ConfigurationError(
                "PostgreSQL needs the `postgres` extra, and either its server's binaries or --url."
            )
        return make_url(self._stack.enter_context(postgres.throwaway_database()))

    def _scratch_database(self) -> contextlib.AbstractContextManager[str]:
        """Never on the server in `urls`, where the suite makes nothing but schemas."""

        def start() -> str:
            return self._stack.enter_context(postgres.throwaway_database())

        return postgres.scratch_database(self._once("scratch server", start))

    def nursery(self, framework: str, backend: str) -> Nursery:
        def start() -> Nursery:
            return self._stack.enter_context(contextlib.closing(Nursery(framework)))

        def rehearse() -> None:
            message = ask("Rehearse a refund", refund("0"))
            with self.stage(framework, backend) as stage:
                stage.model.scripts[message.text] = message
                nursery.rehearse(stage.brief(Agent()), message)

        # DBOS has threads and global state, which stay out of the other backends' processes.
        nursery: Nursery = self._once(("nursery", framework, backend in ON_DBOS), start)
        self._once(("rehearsal", framework, backend), rehearse)
        return nursery

    @contextlib.contextmanager
    def stage(
        self,
        framework: str,
        backend: str,
        kills: Sequence[Point] = (),
        setup: Sequence[Callable[[], object]] = (),
        sites: Sites | None = None,
    ) -> Iterator[Stage]:
        """`setup` are importable functions that each child calls before it builds its agent."""
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=self._folder)))
            site = None
            if backend in ALL_LEDGERS:
                site = stack.enter_context((sites or self.sites(backend)).lend(folder))
            elif backend == DBOS_ON_POSTGRES:
                peers.assign(folder, stack.enter_context(self._scratch_database()))
            kind = "postgres" if backend == SHARDED else backend
            stage = Stage(
                framework, kind, site, folder, lambda f: self.nursery(f, backend), kills, setup
            )
            yield stack.enter_context(contextlib.closing(stage))

    def play(
        self,
        cell: Cell,
        case: Case,
        *,
        exact: bool = True,
        setup: Sequence[Callable[[], object]] = (),
        frameworks: Sequence[str] = (),
    ) -> Result:
        """Run one case. With `exact`, a crash point that is never reached fails it.

        `frameworks` are all those that share its cluster, if it has one.
        """
        scenario = find(case.scenario)
        if cell.backend not in ALL_LEDGERS and not scenario.native:
            return Result(cell, case, "not applicable", ("It needs a ledger.",))
        if cell.framework == JOB and not (scenario.jobs and cell.backend in ALL_LEDGERS):
            return Result(cell, case, "not applicable", ("It needs an agent framework.",))
        try:
            if cell.backend in ON_DBOS:
                peers.check(cell.framework, cell.backend)
            sites = self._sites_for(scenario, cell.backend)
        except Missing as reason:
            return Result(cell, case, "skipped", (str(reason),))
        except NotApplicable as reason:
            return Result(cell, case, "not applicable", (str(reason),))
        self.nursery(cell.framework, cell.backend)
        began = time.monotonic()
        with self.stage(cell.framework, cell.backend, case.kills, setup, sites) as stage:
            stage.frameworks = frameworks or stage.frameworks
            try:
                scenario.play(stage, **scenario.variants[case.variant])
                stage.expect(not (exact and stage.doomed), "A crash point was never reached.")
            except Missing as reason:
                return Result(cell, case, "skipped", (str(reason),))
            except NotApplicable as reason:
                return Result(cell, case, "not applicable", (str(reason),))
            except Exception as error:
                stage.problems.append("".join(traceback.format_exception(error)).strip())
            if self._thorough and stage.site is not None:
                stage.problems += [f"Integrity check: {fault}" for fault in stage.site.faults()]
            return _result(cell, case, stage, time.monotonic() - began)

    def run(
        self,
        work: Iterable[Cell | tuple[Cell, Case]],
        *,
        sweep: bool = False,
        seed: int = 0,
        sample: float = 1,
        planned: Callable[[int], object] = lambda count: None,
    ) -> Iterator[Result]:
        """Run each cell's fixed cases, or the one case given with it, and yield as they end.

        A sweep adds a clean run of each variant, then a case for each point that it passed (or a
        `sample` of them), then second kills. `planned` hears how many cases there are so far.
        """
        running: dict[Future[Result], bool] = {}
        sharing: dict[tuple[str, Case], list[str]] = {}
        count = 0

        def submit(cell: Cell, case: Case, swept: bool) -> None:
            nonlocal count
            frameworks = sharing.get((cell.backend, case), [cell.framework])
            if cell.framework == frameworks[0]:
                play = functools.partial(self.play, exact=not swept, frameworks=frameworks)
                running[self._pool.submit(play, cell, case)] = swept
            count += 1

        chosen = [(w, [*w.cases()]) if isinstance(w, Cell) else (w[0], [w[1]]) for w in work]
        for cell, cases in chosen:
            for case in cases if find(cell.scenario).cluster else ():
                if cell.framework not in (sharers := sharing.setdefault((cell.backend, case), [])):
                    sharers.append(cell.framework)
        for cell, cases in chosen:
            for case in cases:
                submit(cell, case, False)
            if (
                sweep
                and cell.backend in ALL_LEDGERS
                and find(cell.scenario).sweep_on(cell.framework)
            ):
                for variant in find(cell.scenario).variants:
                    submit(cell, Case(cell.scenario, variant), True)
        try:
            while running:
                planned(count)
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    result = future.result()
                    if running.pop(future):
                        for case in _further(result, seed, sample):
                            submit(result.cell, case, True)
                    yield result
                    for framework in sharing.get((result.cell.backend, result.case), [])[1:]:
                        yield replace(result, cell=replace(result.cell, framework=framework))
        finally:
            for future in running:
                future.cancel()

    def check(self, *cells: Cell) -> list[Result]:
        """Run the cells' fixed cases for a test, and raise `AssertionError` if any fails.

        Otherwise the test is skipped if a case was, or if none applies. Several cells run at once,
        which is faster.
        """
        __tracebackhide__ = True
        results = list(self.run(cells))
        if failed := [result for result in results if result.status == "failed"]:
            raise AssertionError("\n".join(f"{r.explain(*self.where)}\n{r.output}" for r in failed))
        skipped = [result for result in results if result.status == "skipped"]
        if skipped or not any(result.status == "passed" for result in results):
            reasons = {reason for result in skipped or results for reason in result.problems}
            raise unittest.SkipTest(" ".join(sorted(reasons)))
        return results


def _shards(backend: str) -> int:
    """Of three, the default tenant is not in the first, where a write that is astray would go."""
    return 3 if backend == SHARDED else 1


def _result(cell: Cell, case: Case, stage: Stage, seconds: float) -> Result:
    events = [event for event in stage.service.events if event.process not in stage.spared]
    last = max((i for i, e in enumerate(events) if any(e is d for d in stage.deaths)), default=-1)
    printed = {n: process.output for n, process in stage.processes.items() if stage.problems}
    return Result(
        cell,
        case,
        "failed" if stage.problems else "passed",
        tuple(stage.problems),
        len(stage.deaths),
        len(stage.bank.refunds),
        len(stage.model.calls),
        seconds,
        "".join(f"Process {n} printed:\n{text[-6000:]}\n" for n, text in printed.items() if text),
        tuple(points_of(events[last + 1 :])),
    )


def _further(result: Result, seed: int, sample: float) -> list[Case]:
    """The cases that a sweep derives from one that it has run."""
    case, points = result.case, list(result.next_points)
    dice = random.Random(f"{seed} {result.cell} {case}")
    if not case.kills:
        if isinstance(kind := find(case.scenario).sweep_on(result.cell.framework), str):
            points = [point for point in points if str(point).startswith(f"{kind}-")]
        chosen = [point for point in points if dice.random() < sample]
    elif result.kills == len(case.kills) == 1 and points and dice.random() < _SECOND_KILLS:
        chosen = [dice.choice(points)]
    else:
        chosen = []
    return [replace(case, kills=(*case.kills, point)) for point in chosen]
