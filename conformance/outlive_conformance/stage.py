"""What one case of a scenario has to itself: a database, a service, and its processes."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from sqlalchemy import Double, select

from outlive import DatabaseUnavailable, Ledger
from outlive.base import flow
from outlive.db import Store, Tx
from outlive.db.declared import metadata
from outlive.db.schema import shards
from outlive_conformance.child import Agent, Brief
from outlive_conformance.databases import Site
from outlive_conformance.nursery import Nursery
from outlive_conformance.points import PATIENCE, Countdown, Event, Point, Trap
from outlive_conformance.process import Process
from outlive_conformance.protocol import NotApplicable
from outlive_conformance.service import Service

SHORT_LEASE = 0.5
"""For a process that is going to die or freeze. Until it does, it must have no rival."""
LONG_LEASE = 600


def let_pass(store: Store, seconds: float) -> None:
    """Move every stored time back, as if nothing had run for that long."""

    def shift(tx: Tx) -> None:
        for table in metadata.tables.values():
            times = {
                column.name: column - seconds
                for column in table.c
                if isinstance(column.type, Double) and column.name.endswith(("at", "deadline"))
            }
            if times and table.name != "outlive_commits":
                tx.execute(table.update().values(times))

    for shard in flow.run(store.shards()):
        flow.run(shard.write(shift))


class Stage:
    def __init__(
        self,
        framework: str,
        backend: str,
        site: Site | None,
        folder: Path,
        nursery: Callable[[str], Nursery],
        kills: Sequence[Point] = (),
        setup: Sequence[Callable[[], object]] = (),
    ) -> None:
        self.framework, self.backend, self.site, self.folder = framework, backend, site, folder
        self.frameworks: Sequence[str] = [framework]
        """All that the case is played for. Only one with a cluster has several."""
        self.kills = tuple(kills)
        """Where the case's processes are killed. Each point is counted from the kill before it."""
        self.deaths: list[Event] = []
        """Where processes have been killed."""
        self.spared: set[int] = set()
        """The processes that have no crash points."""
        self.strike: Callable[[Event], None] = self.kill_at
        """What happens at those points. A scenario may put another fault in the kill's place."""
        self.problems: list[str] = []
        self.processes: dict[int, Process] = {}
        self.service = Service(self._observe)
        self.bank, self.model = self.service.bank, self.service.model
        self._nursery, self._setup = nursery, tuple(setup)
        self._pending = [Countdown(point) for point in kills]
        self._numbers = itertools.count(1)
        self._traps: list[Trap] = []

    @functools.cached_property
    def ledger(self) -> Ledger:
        """The suite's own view of the ledger, as an operator has it."""
        if self.site is None:
            raise NotApplicable("It needs a ledger.")
        return Ledger(self.site.url, lease=LONG_LEASE)

    @property
    def doomed(self) -> bool:
        """Whether a kill is still to come."""
        return bool(self._pending)

    def brief(self, agent: Agent, url: str | None = None, **ledger_options: Any) -> Brief:
        # On SQLite a dead owner is replaced at once, whatever its lease.
        lease = SHORT_LEASE if self.doomed and self.backend != "sqlite" else LONG_LEASE
        return Brief(
            next(self._numbers),
            agent,
            self.backend,
            url or (self.site.url if self.site else None),
            {"lease": lease, "timeout": PATIENCE, **ledger_options},
            self.folder,
            self.service.port,
            self._setup,
        )

    def start(
        self,
        agent: Agent,
        *,
        framework: str | None = None,
        url: str | None = None,
        spared: bool = False,
        **ledger_options: Any,
    ) -> Process:
        """Fork a process that holds the agent.

        `url` is another way to the same ledger. A `spared` process has no crash points: it sets a
        scene whose own points other scenarios sweep.
        """
        self.bank.enforces_keys = agent.settle == "keys"
        if spared:
            ledger_options.setdefault("lease", LONG_LEASE)
        brief = self.brief(agent, url, **ledger_options)
        if spared:
            self.spared.add(brief.number)
        process = Process(self._nursery(framework or self.framework), brief, self.service)
        self.processes[process.number] = process
        return process

    def expect(self, holds: object, problem: str) -> bool:
        """Fail the case unless `holds`, and go on, so that all that is wrong gets reported."""
        if not holds and problem not in self.problems:
            self.problems.append(problem)
        return bool(holds)

    def kill_at(self, event: Event) -> None:
        with self.service.changed:
            if event.process not in self.service.dead:
                self.deaths.append(event)
                self.processes[event.process].kill()

    def _observe(self, event: Event) -> None:
        if event.process in self.spared:
            return
        if self._pending and self._pending[0].ends_at(event):
            del self._pending[0]
            self.strike(event)

    def trap(self, point: str, process: Process | None = None) -> Trap:
        trap = Trap(Point.parse(point), process.number if process else None)
        self._traps.append(trap)
        self.service.hooks.append(trap)
        return trap

    def wait_until(self, holds: Callable[[], object], patience: float = PATIENCE) -> bool:
        """Wait for something that an event or a death makes true."""
        with self.service.changed:
            return bool(self.service.changed.wait_for(holds, patience))

    def freeze(self, process: Process) -> None:
        """SIGSTOP, and on SQLite not in a heartbeat's write, which would stop every writer."""
        process.freeze()
        while self.backend == "sqlite" and self.site is not None:
            try:
                with Ledger(self.site.url, timeout=0.2) as probe:
                    probe.signal("is anyone writing?")
                return
            except DatabaseUnavailable:
                process.thaw()
                self.wait_until(lambda: False, 0.02)
                process.freeze()

    def let_pass(self, seconds: float) -> None:
        let_pass(self.ledger._store, seconds)

    def rows(self) -> dict[str, list[str]]:
        """All that the ledger holds, by table."""

        def read(tx: Tx) -> dict[str, list[str]]:
            tables = [item for item in metadata.tables.items() if item[1] is not shards]
            return {name: sorted(map(repr, tx.tuples(select(table)))) for name, table in tables}

        found = [flow.run(shard.read(read)) for shard in flow.run(self.ledger._store.shards())]
        return {name: [row for rows in found for row in rows[name]] for name in found[0]}

    def close(self) -> None:
        for process in self.processes.values():
            process.kill()
        for trap in self._traps:
            trap.release()
        self.service.close()
        if "ledger" in vars(self):
            self.ledger.close()
        for process in self.processes.values():
            process.end()
