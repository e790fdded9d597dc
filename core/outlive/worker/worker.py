"""`ledger.worker(...)`: a loop that finds due work and keeps a bounded number of runs going."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Protocol, Self

from outlive.base import background, flow, telemetry
from outlive.base.flow import Flow
from outlive.base.telemetry import log
from outlive.db import Row, Store, Tx
from outlive.db.damage import MALFORMED
from outlive.db.keys import WrongKey
from outlive.db.large.objects import StoreUnavailable
from outlive.db.records import INT32, quoted, seconds
from outlive.db.row_isolation import sifted
from outlive.effects import reconciling
from outlive.effects.api import doubt_orphans
from outlive.effects.declared import Declared, Reconcilers
from outlive.effects.policy import EffectPolicy
from outlive.errors import DatabaseError, SchemaMismatch, UsageError
from outlive.kernel.durable import Durable
from outlive.kernel.execution import Execution, outside_any_run
from outlive.runs import gates
from outlive.runs.claims import Claim
from outlive.runs.limits import check_for_shards
from outlive.worker import duties, finding, firing
from outlive.worker.presence import Presence
from outlive.worker.rounds import Rounds, Shard

_SOON = 5
"""`until_idle` waits for a retry or a timer that is due within a lease and this many seconds."""


class Employer(duties.Declaring, Protocol):
    """The `Ledger` that a worker was made with."""

    _workers: set["Worker"]


class Worker:
    """What `ledger.worker(...)` returns. Use it with `async with`, or await `run()`.

    It starts queued and scheduled runs, takes over those whose process died, runs handlers and
    undos, and calls `reconcile` for the unknown effects that its process has declared. It serves
    all tenants, except that an agent made on `ledger.scoped(...)` gets only that tenant's work. Any
    number of workers can share one PostgreSQL, or one SQLite file on one host, and they ride out a
    restart of the database.

    - **Takeover.** A process renews its leases from a thread of its own. A run is free one `lease`
      after the last renewal, and on SQLite as soon as its process is dead.
    - **Stopping.** Leaving the `async with`, or SIGTERM under `outlive worker`, lets each step in
      hand finish and hands its run back. After `grace` the rest are handed back anyway, and an
      effect that is still in flight when the process exits is unknown.
    - **Crash loops.** After two deaths without progress a run executes alone, in a worker that
      first finishes its other runs, so that it takes no others down. Three more deaths fail it.
    """

    def __init__(
        self,
        ledger: Employer,
        agents: Sequence[Durable],
        *,
        concurrency: int,
        grace: timedelta | float,
        poll: timedelta | float,
    ) -> None:
        if not isinstance(concurrency, int) or concurrency < 1:
            raise UsageError(f"concurrency must be 1 or more, not {quoted(concurrency)}.")
        self._ledger = ledger
        self._store = Store(ledger._store.database)
        self.agents = tuple(agents)
        duties.check(ledger, agents)
        self._duties: duties.Duties = {}
        self._turns: dict[Store, dict[bytes, str]] = {}
        """By shard, the tenant that each agent served last. The agent that was last comes last."""
        self._parents_seen: dict[Store, dict[bytes, bytes]] = {}
        self._parents_at = 0.0
        scopes = {agent.ledger._store.own_tenant for agent in agents}
        self._tenants = scopes or {ledger._store.own_tenant}
        self._by_name = {agent.name: agent for agent in agents}
        self._concurrency = min(concurrency, INT32)
        self._grace, self._poll = seconds(grace, "grace"), seconds(poll, "poll")
        self._presence = Presence(self._store)
        self._rounds = Rounds([], self._poll)
        self._executions: dict[asyncio.Task[None], Execution] = {}
        self._reconciling: dict[asyncio.Task[None], Row] = {}
        self._task: asyncio.Task[None] | None = None
        self._wake: Callable[[], object] = lambda: None
        self._stopping = False
        self._stopped_at = 0.0

    async def __aenter__(self) -> Self:
        await self._start(until_idle=False)
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()
        assert self._task is not None
        await background.outcome(self._task)

    async def run(self, *, until_idle: bool = False) -> None:
        """Work until `stop` is called, or until nothing is left that can go on by itself."""
        task = await self._start(until_idle)
        try:
            await asyncio.wait([task])
        finally:
            await self.__aexit__()

    def stop(self) -> None:
        """Take no more work, let the steps in hand finish, and hand the runs back."""
        if not self._stopping:
            self._stopping, self._stopped_at = True, time.monotonic()
        for execution in tuple(self._executions.values()):
            execution.attempt.drain()
        self.nudge()

    def nudge(self) -> None:
        """Look for work now. Any thread may call it."""
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            self._wake()

    async def _start(self, until_idle: bool) -> asyncio.Task[None]:
        if self._task is not None and not self._task.done():
            raise UsageError("This worker is already running.")
        self._stopping, self._parents_at = False, 0
        stores = await flow.arun(self._store.shards())
        for agent in self.agents if len(stores) > 1 else ():
            check_for_shards(agent._program.terms.rules)
        self._rounds = rounds = Rounds(stores, self._poll)
        await self._announce()
        for shard in rounds:
            await flow.arun(rounds.sparing(shard, firing.adopt(shard.store, self._by_name)))
        self._task = background.spawn(self._work(until_idle), outside_any_run())
        return self._task

    async def _announce(self) -> None:
        found = duties.duties(self._ledger, self.agents)
        if found.keys() != self._duties.keys() or not self._presence.announced:
            await flow.arun(self._presence.announce(found.values(), self._is_alive))
            self._duties = found

    def _is_alive(self) -> bool:
        return not (self._task and self._task.done())

    async def _work(self, until_idle: bool) -> None:
        woken, loop = asyncio.Event(), asyncio.get_running_loop()
        self._wake = lambda: loop.call_soon_threadsafe(woken.set)
        self._ledger._workers.add(self)
        chores_at = 0.0
        try:
            while not self._stopping:
                woken.clear()
                try:
                    if has_chores := time.monotonic() >= chores_at:
                        await self._announce()
                    await self._look(at_all=False)
                    if has_chores:
                        await self._chores()
                        chores_at = time.monotonic() + self._poll
                    await self._take_runs()
                    if until_idle and await self._is_idle():
                        break
                except SchemaMismatch:
                    log.error("The worker stops: the database needs a newer build of Outlive")
                    raise
                except WrongKey as error:
                    log.error("The worker stops: %s", error)
                    raise
                except DatabaseError as error:
                    log.warning("The worker waits for the database: %s", error)
                except Exception as error:
                    # Under `async with`, nobody sees it raised until the application exits.
                    telemetry.failure("The worker, which stops,", error)
                    raise
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._poll):
                        await woken.wait()
        finally:
            self._ledger._workers.discard(self)
            await self._drain()

    async def _look(self, *, at_all: bool) -> None:
        if self._store.database.is_sharded:
            await flow.arun(self._rounds.look(self._duties, self._reconcilers(), at_all=at_all))

    async def _take_runs(self) -> None:
        """Shards with runs of equal priority share the room."""
        shards, may_be_more = self._rounds.with_runs(), False
        for left, shard in zip(range(len(shards), 0, -1), shards, strict=True):
            room = self._concurrency - len(self._executions)
            if not room or any(e.attempt.row.alone for e in self._executions.values()):
                return
            taking = self._take_from(shard.store, -(-room // left))
            took = await flow.arun(self._rounds.sparing(shard, taking)) or finding.Taking([])
            if took.must_empty:
                return
            self._rounds.served(shard, took.has_moved)
            may_be_more |= took.has_moved
        may_be_more |= not {*shards}.issuperset(self._rounds.with_runs())  # of lower priority
        if may_be_more and len(self._executions) < self._concurrency:
            self.nudge()

    def _take_from(self, store: Store, room: int) -> Flow[finding.Taking]:
        served, turns, idle = self._duties, self._turns.setdefault(store, {}), not self._executions

        def look(tx: Tx) -> list[bytes]:
            return list(served) if finding.dead_owners(tx, store) else finding.with_work(tx, served)

        if not (keys := (yield from store.read(look))):
            return finding.Taking([])
        order = {key: place for place, key in enumerate(turns)}
        due = {key: served[key] for key in sorted(keys, key=lambda key: order.get(key, -1))}
        took = yield from sifted(
            store, lambda tx, sieve: finding.take(tx, store, due, turns, room, idle, sieve)
        )
        for claim in took.claims:
            turns.pop(claim.run.agent_key, None)
            turns[claim.run.agent_key] = claim.run.tenant
            self._execute(claim)
        return took

    def _execute(self, claim: Claim) -> None:
        execution = Execution(self._duties[claim.run.agent_key].program, self._store, claim)

        async def perform() -> None:
            try:
                ending = await execution.perform(by_worker=True)
                if ending.error is not None:
                    telemetry.failure(f"Run {claim.run.id}", ending.error)
            finally:
                del self._executions[task]
                self.nudge()

        task = execution.task = background.spawn(perform())
        self._executions[task] = execution

    def _reconcilers(self) -> dict[str, Reconcilers]:
        ledgers = [self._ledger, *(agent.ledger for agent in self.agents)]
        return Declared.reconcilers(ledger._declared for ledger in ledgers)

    async def _chores(self) -> None:
        rounds = self._rounds
        if time.monotonic() >= self._parents_at:
            self._parents_at = time.monotonic() + self._store.database.lease
            for shard in (shard for shard in rounds if shard.has_parents):
                await self._chore(shard, self._wake_stranded(shard.store))
        for shard in rounds.with_chores():
            await self._chore(shard, doubt_orphans(shard.store))
            await self._chore(shard, self._chores_in(shard.store))

    async def _chore(self, shard: Shard, chore: Flow[None]) -> None:
        try:
            await flow.arun(self._rounds.sparing(shard, chore))
        except StoreUnavailable as error:
            log.warning("A chore of the worker waits for the object store: %s", error)
        except MALFORMED as error:
            telemetry.failure("A chore of the worker, which goes on without it,", error)

    def _chores_in(self, store: Store) -> Flow[None]:
        policies, agents = self._reconcilers(), self._by_name
        # Each name has its own allowance, so that one silent service holds up no other.
        asking = Counter(row.name for row in self._reconciling.values())
        free = {name: p for name, p in policies.items() if asking[name] < self._concurrency}
        in_hand = [row.key for row in self._reconciling.values()]

        def find(tx: Tx, take: bool) -> list[Row]:
            return finding.unknown_effects(
                tx, free, self._duties, self._tenants, besides=in_hand, take=take
            )

        def look(tx: Tx) -> tuple[Row, Row, list[Row]]:
            tx.leave_frames()
            occurrence = tx.first(firing.due(agents, tx.now))
            return occurrence, tx.first(gates.due(names, tx.now).limit(1)), find(tx, take=False)

        names = {duty.program.name for duty in self._duties.values()}
        occurrences, gate, unknown = yield from store.read(look)
        if gate:
            yield from sifted(store, lambda tx, sieve: gates.reopen(tx, names, sieve))
        if occurrences:
            yield from sifted(store, lambda tx, sieve: firing.fire(tx, store, agents, sieve))
        if unknown:
            rows, now = yield from store.write_at_once(lambda tx: (find(tx, take=True), tx.now))
            for row in rows:
                policy = policies[row.name].get(row.reconciler)
                task = background.spawn(self._reconcile(store, policy, row, now))
                self._reconciling[task] = row
                task.add_done_callback(self._reconciling.pop)

    def _wake_stranded(self, store: Store) -> Flow[None]:
        seen = self._parents_seen.get(store, {})
        found = yield from store.read(
            lambda tx: {k: finding.stranded(tx, store, k, seen.get(k, b"")) for k in self._duties}
        )
        self._parents_seen[store] = {key: after for key, (_, after) in found.items()}
        if due := [parent for parents, _ in found.values() for parent in parents]:
            yield from sifted(store, lambda tx, sieve: finding.wake(tx, due, sieve))

    async def _reconcile(
        self, store: Store, policy: EffectPolicy | None, row: Row, now: float
    ) -> None:
        if policy is None:
            # Each run asks its own. Queued with nobody to serve it, one would hold up its thread.
            served = partial(finding.serves, self._duties)
            await flow.arun(store.write(lambda tx: reconciling.wake_parked(tx, row.key, served)))
        else:
            own = Store(store.database, row.tenant)  # a large result is stored for its tenant
            await flow.arun(reconciling.reconcile(own, policy, row, now, by_name=True))
        self.nudge()

    async def _is_idle(self) -> bool:
        if self._executions or self._reconciling:
            return False
        await self._announce()
        policies, horizon = self._reconcilers(), self._store.database.lease + _SOON

        def pending(tx: Tx) -> bool:
            tx.leave_frames()
            unknown = finding.unknown_effects(tx, policies, self._duties, self._tenants, _SOON)
            return (
                bool(finding.with_work(tx, self._duties, horizon))
                or finding.any_held(tx, self._duties, horizon)
                or tx.first(firing.due(self._by_name, tx.now)) is not None
                or any(
                    finding.is_unasked(row, policies[row.name].get(row.reconciler))
                    for row in unknown
                )
            )

        async def has_pending() -> bool:
            for shard in self._rounds.due_within(horizon):
                if await flow.arun(shard.store.read(pending)):
                    return True
            return False

        if await has_pending():
            return False
        if not self._store.database.is_sharded:
            return True
        await self._look(at_all=True)
        return not await has_pending()

    async def _drain(self) -> None:
        for execution in self._executions.values():
            execution.attempt.drain()
        for task in self._reconciling:
            task.cancel()  # it only asks, and the next worker asks again
        if busy := [*self._executions, *self._reconciling]:
            spent = time.monotonic() - self._stopped_at if self._stopping else 0
            await asyncio.wait(busy, timeout=max(self._grace - spent, 0))
        for execution in self._executions.values():
            execution.hand_back_now()
        if self._executions:
            await asyncio.wait(list(self._executions), timeout=self._store.database.timeout)
        with contextlib.suppress(DatabaseError):
            await flow.arun(self._presence.withdraw())
