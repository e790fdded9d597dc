"""The soak: workers drain a queue of refunds while they are killed at random.

```sh
python -m outlive_conformance.soak --runs 200 --backend sqlite  # --help has the rest
```

On PostgreSQL it has a server of its own, which it crashes when half the runs are done. It passes if
every run completes and the bank got exactly one request for each, and otherwise exits with 1.

There is no kill unless a run has finished since the last, because kills that outpace all progress
are a crash loop. `reconcile` settles unknown refunds. If its one retry is killed too, the soak does
a person's job: it asks the bank, gives the verdict, and counts that. Likewise it retries a run that
was killed so often in a row that Outlive has stopped it as a crash loop.

The manual's soak, on PostgreSQL 15, took 106 s. In it 290 runs were taken over, 22 refunds were
unknown for a time, and none was left to a person.
"""

import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import typer
from sqlalchemy import func, select

from outlive import Applied, NotApplied, OutliveError, RunReason, StaleVerdict, UsageError
from outlive.base import flow
from outlive.db import Tx
from outlive.effects.tables import effects, trail
from outlive.runs.tables import runs
from outlive_conformance import child, harnesses
from outlive_conformance.child import Agent
from outlive_conformance.cli import sigterm_as_interrupt
from outlive_conformance.outage import expect_intact
from outlive_conformance.points import PATIENCE
from outlive_conformance.process import Killed, Process
from outlive_conformance.protocol import NotApplicable
from outlive_conformance.scenario import LEDGERS
from outlive_conformance.script import Ask, ask, refund
from outlive_conformance.servers import OwnServer
from outlive_conformance.stage import Stage
from outlive_conformance.suite import Suite

_LEASE = 3
_SETTLE_AFTER = 10
"""Longer than the restart, through which a living worker loses its leases and may yet send."""
_STUCK_AFTER = PATIENCE
"""Seconds without a run that ends, after which the rest count as stranded."""
_BATCH = 100


@dataclass(frozen=True)
class Load:
    frameworks: Sequence[str]
    """They share out the runs and the workers."""
    backend: str = "postgres"
    workers: int = 5
    runs: int = 2000
    kill_every: float = 1
    seed: int = 0


@dataclass
class Tally:
    finished: int = 0
    requests: int = 0
    kills_by_framework: Counter[str] = field(default_factory=Counter)
    restarts: int = 0
    taken_over: int = 0
    """Runs that needed more than one attempt."""
    unknown: int = 0
    """Effects that were unknown at some time."""
    left_to_a_person: int = 0
    """Those whose one retry was killed too."""
    crash_loops: int = 0
    seconds: float = 0
    problems: list[str] = field(default_factory=list)

    @property
    def kills(self) -> int:
        return self.kills_by_framework.total()

    def __str__(self) -> str:
        each = ", ".join(f"{name} {n}" for name, n in sorted(self.kills_by_framework.items()))
        return (
            f"{self.finished} runs finished and {self.requests} requests in {self.seconds:.0f} s. "
            f"Kills: {self.kills} ({each}). Database restarts: {self.restarts}. "
            f"Runs taken over: {self.taken_over}. Unknown effects: {self.unknown}, of which left "
            f"to a person: {self.left_to_a_person}. Crash loops retried: {self.crash_loops}."
        )


class _Soak:
    def __init__(self, stage: Stage, load: Load) -> None:
        self._stage, self._load = stage, load
        self._dice = random.Random(load.seed)
        self._messages = [
            ask(f"Refund order {n}", refund(str(n)), thread=f"t{n}", run_id=f"r{n}")
            for n in range(load.runs)
        ]
        self.tally = Tally(problems=stage.problems)

    def _start(self, framework: str) -> Process:
        # The version keeps each framework's workers to its own runs.
        agent = Agent(policy={"settle_after": _SETTLE_AFTER}, settings={"version": framework})
        process = self._stage.start(agent, framework=framework, lease=_LEASE)
        process.call(child.ready)
        return process

    def _enqueue(self, framework: str, messages: list[Ask]) -> None:
        process = self._start(framework)
        for start in range(0, len(messages), _BATCH):
            process.call(child.enqueue, *messages[start : start + _BATCH])
        process.end()

    def _framework_of(self, place: int) -> str:
        return self._load.frameworks[place % len(self._load.frameworks)]

    def _hire(self, place: int) -> Process:
        worker = self._start(self._framework_of(place))
        worker.begin(child.work, until_idle=False, concurrency=4, poll=0.2)
        return worker

    def _kill(self, worker: Process, framework: str) -> None:
        worker.kill()
        try:
            worker.finish()
            self._stage.expect(False, "A worker stopped by itself.")
        except Killed:
            self.tally.kills_by_framework[framework] += 1
        except RuntimeError as error:
            self._stage.expect(False, f"A worker failed: {error}")
        worker.end()

    def _statuses(self) -> Counter[str]:
        counted = select(runs.c.status, func.count()).group_by(runs.c.status)
        rows = flow.run(self._stage.ledger._store.read(lambda tx: tx.tuples(counted)))
        return Counter(dict(rows))

    def _failed_for_good(self) -> int:
        """How many have, once those that only the kills have failed are retried."""
        ledger, count = self._stage.ledger, 0
        for run in ledger.runs.list(status="failed"):
            if run.reason is RunReason.CRASH_LOOP:
                ledger.runs.retry(run.id, by="bea")
                self.tally.crash_loops += 1
            else:
                count += 1
        return count

    def _be_the_operator(self) -> None:
        """`reconcile` earns an effect one retry. If that is unknown too, a person asks the bank."""
        ledger = self._stage.ledger

        def parked(tx: Tx) -> list[bytes]:
            query = select(effects.c.key).where(effects.c.state == "unknown", effects.c.retried)
            quiet = effects.c.began_at < tx.now - _SETTLE_AFTER
            return [key for (key,) in tx.tuples(query.where(quiet))]

        for key in flow.run(ledger._store.read(parked)):
            effect = ledger.effects.get(key.hex())
            found = self._stage.bank.find(effect.key)
            try:
                ledger.effects.resolve(effect, Applied(found) if found else NotApplied(), by="bea")
                self.tally.left_to_a_person += 1
            except StaleVerdict:
                pass  # `reconcile` has found it meanwhile

    def run(self, say: Callable[[str], object]) -> None:
        load, tally, site = self._load, self.tally, self._stage.site
        for first, framework in enumerate(load.frameworks):
            self._enqueue(framework, self._messages[first :: len(load.frameworks)])
        workers = [self._hire(place) for place in range(load.workers)]
        began = progressed = due = time.monotonic()
        while tally.finished < load.runs:
            due = max(due + load.kill_every, time.monotonic())
            time.sleep(max(due - time.monotonic(), 0))
            statuses = self._statuses()
            ended = statuses["completed"] + (statuses["failed"] and self._failed_for_good())
            self._be_the_operator()
            if ended > tally.finished:
                progressed = time.monotonic()
                if ended * 10 // load.runs > tally.finished * 10 // load.runs:
                    say(f"{ended} of {load.runs} runs, {tally.kills} kills")
            elif time.monotonic() > progressed + _STUCK_AFTER:
                break
            else:
                continue  # kills that outpace all progress are a crash loop, which fails its runs
            tally.finished = ended
            place = self._dice.randrange(load.workers)
            self._kill(workers[place], self._framework_of(place))
            if isinstance(site, OwnServer) and not tally.restarts and 2 * ended >= load.runs:
                site.server.stop()
                site.server.start()
                tally.restarts += 1
            workers[place] = self._hire(place)
        tally.seconds = time.monotonic() - began

    def judge(self) -> None:
        stage, tally, statuses = self._stage, self.tally, self._statuses()
        tally.finished, tally.requests = statuses["completed"], len(stage.bank.requests)
        stage.expect(tally.finished == self._load.runs, f"The runs are: {dict(statuses)}")
        for run in stage.ledger.runs.list(status="failed"):
            stage.expect(False, f"Run {run.id} failed ({run.reason}): {run.error}")
        sent = Counter(request.order_id for request in stage.bank.requests)
        for [order] in (message.orders for message in self._messages):
            stage.expect(sent[order] == 1, f"The bank got {sent[order]} requests for {order}.")

        def read(tx: Tx) -> set[str]:
            doubted = select(func.count(trail.c.effect.distinct())).where(
                trail.c.state == "unknown"
            )
            tally.unknown = tx.scalar(doubted)
            tally.taken_over = tx.scalar(select(func.count()).where(runs.c.attempt > 1))
            done = select(effects.c.service_key).where(effects.c.state == "completed")
            return {key for (key,) in tx.tuples(done)}

        agree = flow.run(stage.ledger._store.read(read)) == {r.key for r in stage.bank.refunds}
        stage.expect(agree, "The ledger and the bank disagree about which refunds were made.")
        for made in stage.bank.refunds:
            run = stage.ledger.runs.get(f"r{made.order_id}")
            stage.expect(made.receipt in str(run.text), f"Run {run.id} lacks its receipt.")
        expect_intact(stage)


def soak(
    suite: Suite,
    load: Load,
    say: Callable[[str], object] = lambda line: None,
    setup: Sequence[Callable[[], object]] = (),
) -> Tally:
    """On PostgreSQL it has a server of its own, which it crashes when half the runs are done."""
    if load.backend not in LEDGERS:
        raise UsageError(f"The soak runs on {' or '.join(LEDGERS)}, not on {load.backend!r}.")
    if not 0 < len(load.frameworks) <= load.workers:
        raise UsageError("The soak needs a framework, and at least one worker for each.")
    # Or each new worker would spend much of its short life compiling its statements.
    for framework in load.frameworks:
        message = ask("Rehearse a refund", refund("0"))
        with suite.stage(framework, load.backend) as stage:
            stage.model.scripts[message.text] = message
            nursery = suite.nursery(framework, load.backend)
            nursery.rehearse(stage.brief(Agent()), message, by_worker=True)
    sites = suite.own_servers() if load.backend == "postgres" else None
    with suite.stage(load.frameworks[0], load.backend, setup=setup, sites=sites) as stage:
        soaking = _Soak(stage, load)
        soaking.run(say)
        soaking.judge()
        return soaking.tally


def main(
    framework: Annotated[
        list[str] | None, typer.Option(help="By default all that are installed, side by side.")
    ] = None,
    backend: Annotated[str, typer.Option(help="postgres, or sqlite with no restart.")] = "postgres",
    workers: Annotated[int, typer.Option(min=1)] = 5,
    runs: Annotated[int, typer.Option(min=1)] = 2000,
    kill_every: Annotated[float, typer.Option(min=0.05, help="Seconds between kills.")] = 1,
    seed: Annotated[int, typer.Option(help="Chooses which workers die.")] = 0,
    rounds: Annotated[
        int, typer.Option(min=1, help="Each has a new ledger, and the next seed.")
    ] = 1,
) -> None:
    """Drain a queue of refunds while workers are killed at random, and count the requests."""
    has_failed = False
    try:
        frameworks = list(dict.fromkeys(map(harnesses.check, framework or harnesses.installed())))
        with sigterm_as_interrupt(), Suite() as suite:
            for own_seed in range(seed, seed + rounds):
                load = Load(frameworks, backend, workers, runs, kill_every, own_seed)
                tally = soak(suite, load, lambda line: typer.echo(line, err=True))
                typer.echo("\n".join([*tally.problems[:50], str(tally)]))
                has_failed |= bool(tally.problems)
    except (OutliveError, NotApplicable) as error:
        typer.echo(error, err=True)
        raise typer.Exit(2) from None
    raise typer.Exit(has_failed)


if __name__ == "__main__":
    typer.run(main)
