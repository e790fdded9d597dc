"""Which shards a worker has to visit, and in what order. A quiet one costs it next to nothing.

It keeps, for each shard, when the next thing there is due. It asks again when that time comes,
while the shard is stirred, and now and then anyway, since a stirring can be lost.
"""

import itertools
import math
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Double, Integer, cast, func, literal_column, select, union_all

from outlive.base.flow import Flow
from outlive.base.telemetry import log
from outlive.db import Clock, Query, Store
from outlive.db.backend import ShardAway
from outlive.db.keys import WrongKey
from outlive.db.schema import shards
from outlive.effects.model import EffectState
from outlive.effects.tables import effects
from outlive.errors import DatabaseError, DatabaseUnavailable, SchemaMismatch
from outlive.runs.tables import IS_READY, IS_TIMED, gates, runs
from outlive.schedules.tables import schedules
from outlive.worker.duties import Duties

_RUN, _CHORE, _PARENT = range(3)
_UNASKED = 1
"""How many quiet shards it looks into at each poll. Each costs the server a new plan."""
_STIRRED = Query(select(Clock(), shards.c.number, shards.c.stirred_until))


@dataclass(eq=False)
class Shard:
    store: Store
    seen_at: float = -math.inf
    run_at: float = -math.inf
    rank: int = 0
    """The best among its runs that are due."""
    chore_at: float = -math.inf
    has_parents: bool = True
    turn: int = 0


class Rounds:
    """A ledger's only shard is always due: asking first would cost as much as the visit."""

    def __init__(self, stores: list[Store], poll: float) -> None:
        self._shards, self._poll = [Shard(store) for store in stores], poll
        self._unasked = itertools.cycle(self._shards)
        self._turns = itertools.count(1)
        self._now, self._polled_at = 0.0, -math.inf
        self._about: object = None
        self._ahead: Query

    def look(self, duties: Duties, reconciled: Collection[str], *, at_all: bool) -> Flow[None]:
        if len(self._shards) == 1:
            return
        if (about := (set(duties), set(reconciled))) != self._about:
            self._about, self._ahead, at_all = about, _ahead(duties, reconciled), True
        is_poll = time.monotonic() >= self._polled_at + self._poll
        if not (is_poll or at_all) and self.with_runs():
            return  # there is enough to do until the next
        first = self._shards[0].store
        rows = yield from first.read(lambda tx: tx.tuples(_STIRRED), single=True)
        self._now, until = rows[0][0], {number: at for _, number, at in rows}
        wanted = [
            shard
            for number, shard in enumerate(self._shards)
            if at_all
            or shard.seen_at < until[number]
            or min(shard.run_at, shard.chore_at) <= self._now
        ]
        if is_poll:
            self._polled_at = time.monotonic()
            wanted += itertools.islice(self._unasked, _UNASKED)
        for shard in dict.fromkeys(wanted):
            yield from self.sparing(shard, self._look_into(shard))

    def _look_into(self, shard: Shard) -> Flow[None]:
        rows = yield from shard.store.read(lambda tx: tx.tuples(self._ahead), single=True)
        shard.seen_at = self._now
        shard.run_at, shard.chore_at = (
            min((at for of, at, _ in rows if of == kind), default=math.inf)
            for kind in (_RUN, _CHORE)
        )
        due = (rank for of, at, rank in rows if of == _RUN and at <= self._now)
        shard.rank, shard.has_parents = min(due, default=0), any(row[0] == _PARENT for row in rows)

    def sparing(self, shard: Shard, visit: Flow[Any]) -> Flow[Any]:
        """A shard that fails, as when its node is down, waits for its turn among the quiet ones."""
        try:
            return (yield from visit)
        except DatabaseError as error:
            is_general = isinstance(error, DatabaseUnavailable | SchemaMismatch | WrongKey)
            if (is_general and not isinstance(error, ShardAway)) or len(self._shards) == 1:
                raise
            log.warning("The worker passes over shard %s: %s", shard.store.pinned, error)
            shard.seen_at, shard.has_parents = self._now, False
            shard.run_at = shard.chore_at = math.inf
            return None

    def __iter__(self) -> Iterator[Shard]:
        return iter(self._shards)

    def with_runs(self) -> list[Shard]:
        """Those with the highest priority, in turn."""
        due = [shard for shard in self._shards if shard.run_at <= self._now]
        best = min((shard.rank for shard in due), default=0)
        return sorted((shard for shard in due if shard.rank == best), key=lambda shard: shard.turn)

    def served(self, shard: Shard, has_more: bool) -> None:
        shard.turn = next(self._turns)
        if not has_more and len(self._shards) > 1:
            shard.run_at, shard.seen_at = math.inf, -math.inf

    def with_chores(self) -> list[Shard]:
        return [shard for shard in self._shards if shard.chore_at <= self._now]

    def due_within(self, seconds: float) -> list[Shard]:
        return [one for one in self._shards if min(one.run_at, one.chore_at) <= self._now + seconds]


def _ahead(duties: Duties, reconciled: Collection[str]) -> Query:
    """For each kind of work, the time and rank of its next piece. Each part probes an index."""

    def first(kind: int, at: Any, rank: Any, *where: Any, by: Any = ()) -> Any:
        values: Any = literal_column(str(kind)), cast(at, Double), cast(rank, Integer)
        columns = [value.label(f"c{number}") for number, value in enumerate(values)]
        return select(select(*columns).where(*where).order_by(*by or [at]).limit(1).subquery())

    zero, parts = literal_column("0", Integer), []
    for key, duty in duties.items():
        own = [runs.c.agent_key == key]
        own += [] if duty.tenant is None else [runs.c.tenant == duty.tenant]
        rank, by_time = func.coalesce(runs.c.rank, zero), [runs.c.ready, runs.c.due_at]
        parts += [
            first(_RUN, zero, rank, *own, IS_READY, by=[runs.c.rank]),
            first(_RUN, runs.c.due_at, rank, *own, IS_TIMED, by=by_time),
            first(_PARENT, zero, zero, own[0], runs.c.awaits.is_not(None), by=[runs.c.key]),
        ]
    names = sorted({duty.program.name for duty in duties.values()})
    to_ask = (effects.c.state == EffectState.UNKNOWN) & effects.c.name.in_(sorted(reconciled))
    for at, which in (
        (schedules.c.due_at, schedules.c.agent.in_(names)),
        (gates.c.check_at, gates.c.agent.in_(names)),
        (effects.c.due_at, effects.c.owner.is_not(None) | to_ask),
    ):
        parts.append(first(_CHORE, at, zero, at.is_not(None), which))
    return Query(union_all(*parts))
