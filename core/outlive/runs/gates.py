"""Keeping to limits. A run for which there is no room leaves the queue, and costs no claim after.

A run that frees a slot lets the next one ask again. So does a worker, now and then, which covers
a period's end, a changed limit, and a slot that was freed just as a run was held back.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import bindparam, func, null, select

from outlive import values
from outlive.base.names import digest
from outlive.db import Query, Row, Store, Tx, leases
from outlive.db.damage import unreadable
from outlive.db.row_isolation import Sieve
from outlive.effects.tables import effects
from outlive.errors import UsageError
from outlive.runs import failures, queue
from outlive.runs.limits import Rule, check_for_shards
from outlive.runs.model import RunStatus
from outlive.runs.new_rows import NO_PLACE
from outlive.runs.status import let_ask_again
from outlive.runs.tables import IS_READY, gates, runs, slots, starts
from outlive.runs.views import view

RECHECK = 1.0
LONGEST_HOLD = 60  # a deploy may raise the limit, so even a long period is looked at again
_AT_ONCE = 16
_WINDOW = 500

_OCCUPANTS = Query(
    select(runs.c.key, runs.c.status, runs.c.owner, runs.c.due_at)
    .join(slots, slots.c.run == runs.c.key)
    .where(slots.c.bucket == bindparam("bucket"))
)
_UNLESS_LOCKED = Query(
    select(runs).where(runs.c.key == bindparam("run")).with_for_update(skip_locked=True)
)
_EXPIRE = Query(
    starts.delete().where(
        starts.c.agent == bindparam("agent"), starts.c.until_at <= bindparam("now")
    )
)
_in_bucket = starts.c.bucket == bindparam("bucket")
_FIRST_AND_LAST = Query(
    select(
        select(func.min(starts.c.number)).where(_in_bucket).scalar_subquery(),
        select(func.max(starts.c.number)).where(_in_bucket).scalar_subquery(),
    )
)


class Bucket(NamedTuple):
    key: bytes
    rule: Rule


def buckets_of(tx: Tx, store: Store, run: Row, rules: Sequence[Rule]) -> list[Bucket]:
    """Raises `UsageError` if a function of the user's cannot say."""
    if rules and store.database.is_sharded:
        check_for_shards(rules)
    counting = (rule for rule in rules if rule.every is None or run.attempt == 0)
    found = ((rule, _group(tx, store, run, rule)) for rule in counting)
    return [
        Bucket(digest("bucket", run.agent, rule.name, *group), rule)
        for rule, group in found
        if group is not None
    ]


def _group(tx: Tx, store: Store, run: Row, rule: Rule) -> tuple[str | None, ...] | None:
    if not callable(rule.per):
        return {None: (), "tenant": (run.tenant,), "user": (run.tenant, run.user_id)}[rule.per]
    shown = view(tx, store, run)
    if lacking := sorted({"input", "data"}.intersection(shown.damaged)):
        raise UsageError(str(unreadable(f"Run {run.id!r}", *lacking)))
    try:
        value = rule.per(shown)
        group = None if value is None else (values.canonical(value),)
    except Exception as error:
        raise UsageError(f"Its limit's per= failed: {failures.describe(error)}") from error
    is_own = isinstance(value, tuple) and value[:1] == (run.tenant,)
    if group and store.database.is_sharded and not is_own:
        raise UsageError(
            "A sharded ledger counts no runs across tenants. Have the limit's per= return a "
            "tuple that starts with run.tenant."
        )
    return group


def take_turn(tx: Tx, agent: str) -> None:
    """Whoever counts an agent's runs does so alone."""
    tx.lock(digest("limits", agent))


def admit(
    tx: Tx,
    store: Store,
    run: Row,
    buckets: Sequence[Bucket],
    recover: Callable[[Row], object],
    lenders: Collection[bytes],
) -> bool:
    """Count a queued run in each bucket, or else hold it back.

    `recover` takes a run from a dead owner, who may only be frozen and must not go on uncounted.
    The `lenders` only wait for this run, so their slots do not count against it.
    """
    if buckets:
        take_turn(tx, run.agent)
    rooms, numbers = {}, {}
    for bucket in buckets:
        if bucket.rule.every is None:
            used, opens_at = (
                len({*_occupants(tx, store, bucket, recover)} - {*lenders}),
                tx.now + RECHECK,
            )
        else:
            used, numbers[bucket.key], opens_at = _started(tx, run, bucket)
        if used >= bucket.rule.most:
            _hold(tx, run, bucket, opens_at)
            if run.held not in (None, bucket.key):  # it leaves its room there to another
                let_ask_again(tx, run.held, 1, run.tenant)
            return False
        # With no start left, the next to ask finds out when there is one.
        rooms[bucket.key] = max(bucket.rule.most - used - 1, bucket.rule.every is not None)
    for key, rule in buckets:
        if rule.every is None:
            tx.insert_many(slots, [{"bucket": key, "run": run.key}], "ignore")
        else:
            agent, until_at = digest(run.agent), tx.now + rule.every
            tx.insert(starts, bucket=key, number=numbers[key], agent=agent, until_at=until_at)
    if run.held is not None:
        tx.update(gates, {"bucket": run.held}, last=run.tenant)
        let_ask_again(tx, run.held, min(rooms.get(run.held, _AT_ONCE), _AT_ONCE), run.tenant)
    return True


def _occupants(
    tx: Tx, store: Store, bucket: Bucket, recover: Callable[[Row], object]
) -> Iterator[bytes]:
    def is_orphan(row: Row | None) -> bool:
        return bool(row and row.owner and leases.owner_gone(tx, store.database, row))

    for row in tx.all(_OCCUPANTS, bucket=bucket.key):
        if row.status != RunStatus.RUNNING:  # it was cancelled, or an older build has ended it
            if any(one.owner and not is_orphan(one) for one in tx.find(effects, run=row.key)):
                yield row.key
            else:
                tx.delete(slots, bucket=bucket.key, run=row.key)
        elif is_orphan(row) and is_orphan(locked := tx.first(_UNLESS_LOCKED, run=row.key)):
            recover(locked)
        else:
            yield row.key


def _started(tx: Tx, run: Row, bucket: Bucket) -> tuple[int, int, float]:
    """How many starts count, the next one's number, and when there is room for it."""
    tx.execute(_EXPIRE, agent=digest(run.agent), now=tx.now)
    [(first, last)] = tx.tuples(_FIRST_AND_LAST, bucket=bucket.key)
    if first is None:
        return 0, 1, tx.now
    oldest = tx.get(starts, bucket=bucket.key, number=max(first, last - bucket.rule.most + 1))
    return last - first + 1, last + 1, oldest.until_at if oldest else tx.now + RECHECK


def _hold(tx: Tx, run: Row, bucket: Bucket, opens_at: float) -> None:
    check_at = min(opens_at, tx.now + LONGEST_HOLD)
    tx.insert(gates, "update", bucket=bucket.key, agent=run.agent, check_at=check_at)
    tx.change(runs, run, held=bucket.key, due_at=None, ready=None, rank=run.rank or 0)
    if run.held is None and not callable(bucket.rule.per):
        _hold_those_behind(tx, run, bucket)


def _hold_those_behind(tx: Tx, run: Row, bucket: Bucket) -> None:
    """Each would be refused too, one claim at a time."""
    lane = (runs.c[name] == getattr(run, name) for name in ("agent_key", "rank", "tenant"))
    window = select(runs.c.key).where(IS_READY, *lane).order_by(runs.c.due_at).limit(_WINDOW)
    alike: list[Any] = [runs.c.attempt == 0, runs.c.position != NO_PLACE, runs.c.held.is_(None)]
    if bucket.rule.per == "user":
        alike.append(runs.c.user_id.is_not_distinct_from(run.user_id))
    behind = runs.update().where(runs.c.key.in_(window.with_for_update(skip_locked=True)), *alike)
    tx.execute(behind.values(held=bucket.key, due_at=null(), ready=null()))


def due(agents: Collection[str], now: float) -> Any:
    return select(gates).where(gates.c.check_at <= now, gates.c.agent.in_(agents))


def reopen(tx: Tx, agents: Collection[str], sieve: Sieve) -> None:
    rows = tx.all(due(agents, tx.now).limit(100).with_for_update(skip_locked=True))
    for gate in sieve.each(tx, gates, rows, "check_at"):
        if queue.HELD.is_empty(tx, bucket=gate.bucket):
            tx.delete(gates, bucket=gate.bucket)
        else:
            tx.change(gates, gate, check_at=tx.now + RECHECK)
            let_ask_again(tx, gate.bucket, 1, gate.last or "")
