"""Many refunds under way in live workers when a cluster loses its primary, and what must hold.

Each framework has a worker, and each worker has a run at every place where a failover can hurt.
"""

import threading
from collections import Counter
from typing import Any

from sqlalchemy import select

from outlive import Applied, Ledger, NotApplied, Run
from outlive.base import flow
from outlive.db import Tx
from outlive.effects.tables import trail
from outlive.operating.replication import replication
from outlive.runs.tables import runs, steps
from outlive_conformance import child
from outlive_conformance.child import Agent
from outlive_conformance.cluster import Replicated
from outlive_conformance.outage import expect_intact
from outlive_conformance.points import PATIENCE, STARTS_EFFECT, Event
from outlive_conformance.process import Killed, Process
from outlive_conformance.protocol import NotApplicable
from outlive_conformance.script import Ask, ask, refund
from outlive_conformance.stage import Stage

# Where a run is at the fault.
DONE = "done"
STARTING = "starting"
"""The commit that starts its effect is on the primary, and on no standby."""
RECORDING = "recording"
"""So is the commit that stores its effect's result."""
SENDING = "sending"
"""Its effect has started, and the request has yet to reach the bank."""
SENT = "sent"
"""The bank has made the refund, and the reply has yet to come."""
THINKING = "thinking"
QUEUED = "queued"
LATER = "later"
"""It is sent once there is a new primary."""

_IN_DOUBT = (STARTING, RECORDING, SENDING, SENT)
_UNDER_WAY = (*_IN_DOUBT, THINKING)
_BUSY = ("queued", "running")
_ROWS = 1000
_STALLED = """
SELECT wait_event FROM pg_stat_activity WHERE wait_event = 'SyncRep' OR wait_event_type = 'Lock'
"""


def message(framework: str, place: str, number: int = 1) -> Ask:
    order = f"{framework}-{place}-{number}"
    return ask(f"Refund order {order}.", refund(order), thread=order, run_id=order)


def _place(order: str) -> str:
    return order.split("-")[-2]


class Rush:
    def __init__(self, stage: Stage, **ledger_options: Any) -> None:
        if not isinstance(stage.site, Replicated):
            raise NotApplicable("It is about PostgreSQL.")
        self.stage, self.site, self.cluster = stage, stage.site, stage.site.cluster
        self.primary = self.cluster.primary()
        """The one that is going to fail."""
        self.messages: list[Ask] = []
        self._options = ledger_options
        self._workers: list[Process] = []
        self._acknowledged: set[tuple[Any, ...]] = set()
        self._held: set[tuple[int, str]] = set()
        self._gates = {name: threading.Event() for name in ("held", "lagging", "struck")}

    def start(self, framework: str, **options: Any) -> Process:
        # Nothing settles an unknown refund, so that none is hidden. The version keeps each
        # framework's worker to its own runs.
        agent = Agent(settle="person", settings={"version": framework})
        return self.stage.start(agent, framework=framework, **{**self._options, **options})

    def begin(self) -> None:
        """Returns with every run in its place, and the standbys behind the primary."""
        stage = self.stage
        for level, said in replication(stage.ledger):
            stage.expect(level == "ok", f"Doctor warned: {said}")
        self._enqueue({DONE: 2})
        for framework in stage.frameworks:
            self._workers.append(worker := self.start(framework))
            worker.begin(child.work, until_idle=False, concurrency=len(_UNDER_WAY), poll=0.2)
        self._await_rest()
        stage.service.hooks.append(self._hold)
        self._enqueue(dict.fromkeys(_UNDER_WAY, 1))
        self._await_held(len(_UNDER_WAY))
        if self.cluster.synchronous:  # lost claims would make the control's harm vary
            self._enqueue({QUEUED: 5})
        self._gates["held"].set()
        self._await_held(len(_UNDER_WAY) + 1)
        self.cluster.await_whole()
        self.primary.hold_back_wal()
        self._gates["lagging"].set()
        self.cluster.until(self._has_committed, "commits that no standby has")
        self._acknowledged = self._records()

    def _hold(self, event: Event) -> None:
        """Keep each run at its place. A commit names no run, so `STARTING` gets there alone."""
        place = _place(event.about.rstrip(".")) if event.about else None
        if event.is_at("before", "commit") and STARTS_EFFECT in event.writes:
            if self._gates["held"].is_set():
                self._wait(event, "commit", "lagging")
        elif event.is_at("before", "model") and place == STARTING:
            self._wait(event, STARTING, "held")
        elif event.is_at("after", "effect") and place == RECORDING:
            self._wait(event, RECORDING, "lagging")
        elif (place, event.when, event.what) in (
            (SENDING, "before", "effect"),
            (SENT, "after", "effect"),
            (THINKING, "before", "model"),
            (QUEUED, "before", "model"),
        ):
            self._wait(event, str(place), "struck")

    def _wait(self, event: Event, where: str, gate: str) -> None:
        with self.stage.service.changed:
            self._held.add((event.process, where))
            self.stage.service.changed.notify_all()
        self._gates[gate].wait(4 * PATIENCE)

    def _await_held(self, each: int) -> None:
        if not self.stage.wait_until(lambda: len(self._held) >= each * len(self._workers)):
            raise TimeoutError(f"Only these runs reached their places: {sorted(self._held)}")

    def _has_committed(self) -> bool:
        """The released commits wait for a standby. Or they did not, and their runs have ended."""
        if self.cluster.synchronous:
            waits = [wait for (wait,) in self.primary.query(_STALLED) or ()]
            # One may be stuck behind a heartbeat instead, which waits with its rows locked.
            count = len(self._workers)
            return waits.count("SyncRep") >= count and len(waits) >= 2 * count
        released = [run for run in self._runs() if _place(run.id) in (STARTING, RECORDING)]
        return all(run.status == "completed" for run in released)

    def release(self) -> None:
        """The primary is gone: let every run find that out."""
        self._gates["struck"].set()

    def await_recovery(self) -> None:
        """Returns once there is a new primary, and every run has come to rest."""
        heir = self.cluster.primary(other_than=self.primary)
        # The judge must not rest on what it judges, or a ledger that hangs would hang the suite.
        self.stage.ledger.close()
        self.stage.ledger = Ledger(self.site.url_at(heir), timeout=PATIENCE)
        self._await_rest()

    def carry_on(self) -> None:
        """The same workers serve new runs."""
        self._enqueue({LATER: 2})
        self._await_rest()

    def _enqueue(self, counts: dict[str, int]) -> None:
        clerks = [self.start(framework) for framework in self.stage.frameworks]
        for framework, clerk in zip(self.stage.frameworks, clerks, strict=True):
            batch = [message(framework, p, n + 1) for p in counts for n in range(counts[p])]
            clerk.begin(child.enqueue, *batch)
            self.messages += batch
        for clerk in clerks:
            clerk.finish()
            clerk.end()

    def _runs(self) -> list[Run]:
        return list(self.stage.ledger.runs.list(limit=_ROWS))

    def _await_rest(self) -> None:
        def at_rest() -> bool:
            return not any(self.stage.ledger.runs.list(status=s, limit=1) for s in _BUSY)

        try:
            self.cluster.until(at_rest, "the runs")
        except TimeoutError:
            left = {run.id: run.status.value for run in self._runs() if run.status in _BUSY}
            raise TimeoutError(f"These runs are stranded: {left}") from None

    def _records(self) -> set[tuple[Any, ...]]:
        """A commit that waits for a standby is not yet seen, so all of this was acknowledged."""
        queries = (
            select(runs.c.id, runs.c.status).where(runs.c.status == "completed"),
            select(steps.c.run, steps.c.seq, steps.c.kind, steps.c.at),
            select(trail.c.effect, trail.c.seq, trail.c.state, trail.c.at),
        )

        def read(tx: Tx) -> list[tuple[Any, ...]]:
            return [tuple(row) for query in queries for row in tx.tuples(query)]

        shards = flow.run(self.stage.ledger._store.shards())
        return {row for shard in shards for row in flow.run(shard.read(read))}

    def judge(self) -> None:
        stage = self.stage
        for worker in self._workers:
            self._dismiss(worker)
        self._settle()
        lost = self._acknowledged - self._records()
        stage.expect(not lost, "Acknowledged commits were lost.")
        sent = Counter(request.order_id for request in stage.bank.requests)
        made = {refund.order_id: refund for refund in stage.bank.refunds}
        found = {run.id: run for run in self._runs()}
        for order in (one.run_id for one in self.messages):
            stage.expect(sent[order] == 1, f"Order {order} was refunded {sent[order]} times.")
            if (run := found.get(order)) is None:
                stage.expect(False, f"Run {order} was accepted, and then lost.")
            elif stage.expect(
                run.status == "completed", f"Run {order} is {run.status}: {run.error}"
            ):
                told = order in made and made[order].receipt in str(run.text)
                stage.expect(told, f"Run {order} lacks its receipt.")
        effects = stage.ledger.effects.list(limit=_ROWS)
        agree = {(e.key, e.state) for e in effects} == {(r.key, "completed") for r in made.values()}
        stage.expect(agree, "The ledger and the bank disagree about which refunds were made.")
        for order in self.doubted():
            stage.expect(_place(order) in _IN_DOUBT, f"Order {order} was unknown for no reason.")
        for one in self.messages:
            if _place(one.run_id) in _IN_DOUBT:
                asked = sum(c.about == one.text and c.round == 0 for c in stage.model.calls)
                stage.expect(asked == 1, "A recorded model reply was asked for again.")
        expect_intact(stage)

    def doubted(self) -> list[str]:
        """The orders whose refund was unknown at some time."""
        effects = self.stage.ledger.effects
        return [
            effect.args["order_id"]
            for effect in effects.list(limit=_ROWS)
            if any(step.state == "unknown" for step in effects.trail(effect))
        ]

    def _dismiss(self, worker: Process) -> None:
        worker.kill()
        try:
            worker.finish()
            self.stage.expect(False, "A worker stopped by itself.")
        except Killed:
            pass
        except RuntimeError as error:
            self.stage.expect(False, f"A worker failed: {error}")
        worker.end()

    def _settle(self) -> None:
        """A person asks the bank. The workers are gone, so no request can still be on its way."""
        effects = self.stage.ledger.effects
        for effect in effects.list(state="unknown", limit=_ROWS):
            found = self.stage.bank.find(effect.key)
            effects.resolve(effect, Applied(found) if found else NotApplied(), by="bea")
        finishers = [self.start(framework) for framework in self.stage.frameworks]
        for finisher in finishers:
            finisher.begin(child.work, poll=0.2)
        for finisher in finishers:
            finisher.finish()
