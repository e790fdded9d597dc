"""Counting a database's payloads by key, and rewriting them under one. Both cover all tenants."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from sqlalchemy import Column, LargeBinary, bindparam, func, select, tuple_

from outlive.base.flow import Flow, call
from outlive.db import envelope, marking, payloads
from outlive.db.cipher import Coverage, KeysInUse
from outlive.db.keys import Key, Keyring, NoKey
from outlive.db.large import upkeep
from outlive.db.query import Query
from outlive.db.store import Store
from outlive.db.tx import Tx
from outlive.errors import UnreadableValue, UsageError

RowKey: TypeAlias = tuple[Any, ...]

BATCH_ROWS = 256
_BATCH_BYTES = 4 * 2**20


class Derived(NamedTuple):
    """What is made from payloads and depends on the key, yet is no payload. Both take a shard."""

    name: str
    usage: Callable[[Store], Flow[Counter[str | None]]]
    rewrite: Callable[[Store, Key, Callable[[Tx], None]], Flow[Counter[bool]]]
    """Counts by success. Its transactions call the function, which raises if another key leads."""


class _Glimpse(NamedTuple):
    row: RowKey
    start: bytes | None
    size: int


class _Walk:
    """The statements that go through one payload column in the order of its primary key."""

    def __init__(self, column: Column[bytes]) -> None:
        self.column = column
        self._key = key = list(column.table.primary_key)

        def bound(prefix: str) -> list[Any]:
            return [bindparam(prefix + part.name, type_=part.type) for part in key]

        start = func.substr(column, 1, envelope.LONGEST_HEADER, type_=LargeBinary)
        page = select(*key, start, func.length(column)).order_by(*key).limit(bindparam("limit"))
        self._first = Query(page)
        self._next = Query(page.where(tuple_(*key) > tuple_(*bound("after_"))))
        stale = select(*key, column).where(
            tuple_(*key) >= tuple_(*bound("from_")),
            tuple_(*key) <= tuple_(*bound("to_")),
            func.substr(column, 1, bindparam("length"), type_=LargeBinary) != bindparam("header"),
        )
        self._stale = {
            skip: Query(stale.with_for_update(skip_locked=skip)) for skip in (False, True)
        }
        same_row = [part == value for part, value in zip(key, bound("at_"), strict=True)]
        self._put = Query(
            column.table.update().where(*same_row).values({column: bindparam("value")})
        )

    def _named(self, prefix: str, row: RowKey) -> dict[str, Any]:
        return {prefix + part.name: value for part, value in zip(self._key, row, strict=True)}

    def page(self, store: Store, after: RowKey | None) -> Flow[list[_Glimpse]]:
        query, where = (self._next, self._named("after_", after)) if after else (self._first, {})
        rows = yield from store.read(
            lambda tx: tx.tuples(query, limit=BATCH_ROWS, **where), single=True
        )
        return [_Glimpse(row[:-2], *row[-2:]) for row in rows]

    def rewrite(self, tx: Tx, epoch: int, header: bytes, rows: list[RowKey]) -> dict[RowKey, bool]:
        """Say for each stale row that could be locked whether it was readable, and so rewritten.

        Only a batch of one waits for a lock, so this can be no part of a deadlock.
        """
        _check(epoch, tx)
        tx.leave_frames()  # a frame names its parts by keys that do not change
        span = {**self._named("from_", rows[0]), **self._named("to_", rows[-1])}
        found = tx.tuples(self._stale[len(rows) > 1], header=header, length=len(header), **span)
        readable = {row[:-1]: row[-1] for row in found if row[-1][:1] != envelope.REFUSED}
        tx.many(self._put, [{"value": v, **self._named("at_", row)} for row, v in readable.items()])
        return {row[:-1]: row[:-1] in readable for row in found}


_walk = functools.cache(_Walk)


def _walks(store: Store) -> list[_Walk]:
    from outlive.db.declared import metadata

    if store.own_tenant is not None:
        raise UsageError("Keys serve every tenant. Use a ledger that is not scoped.")
    return [_walk(column) for table in metadata.sorted_tables for column in payloads.columns(table)]


def key_usage(store: Store, derived: Derived) -> Flow[dict[str | None, int]]:
    counts: Counter[str | None] = Counter()
    for walk, shard in itertools.product(_walks(store), (yield from store.shards())):
        after = None
        while page := (yield from walk.page(shard, after)):
            after = page[-1].row
            counts.update(
                envelope.key_id(start) if start[:1] == envelope.ENCRYPTED else None
                for _, start, _ in page
                if start is not None
            )
    for shard in (yield from store.shards()):
        counts += yield from derived.usage(shard)
        counts += yield from upkeep.key_usage(shard)
    return dict(counts)


def reencrypt(store: Store, derived: Derived) -> Flow[int]:
    """One pass is enough: from the moment that the key leads, no write uses another."""
    database, walks = store.database, _walks(store)
    key = _first_key(database.encryption.ring)
    yield from store.read(marking.keys_in_use)  # brings the schema up
    # The first shard comes last, since it speaks for all when a ledger is opened.
    shards = list(enumerate((yield from store.shards())))[::-1]

    def change(
        number: int, to: Callable[[KeysInUse | None], KeysInUse], reach: Coverage
    ) -> Flow[KeysInUse]:
        return call(lambda: marking.change(database.backend, to, database.timeout, number, reach))

    epochs, outcomes = {}, defaultdict[str, Counter[bool]](Counter)
    for number, _ in shards:
        led = yield from change(number, functools.partial(_led_by, key), Coverage.WRITES)
        epochs[number] = led.epoch
    for (number, shard), walk in itertools.product(shards, walks):
        done = yield from _rewrite(shard, walk, epochs[number], envelope.header(key))
        outcomes[str(walk.column)] += done
    for _, shard in shards:
        outcomes["outlive_parts"] += yield from upkeep.reencrypt(shard, envelope.header(key))
    for number, shard in shards:
        done = yield from derived.rewrite(shard, key, functools.partial(_check, epochs[number]))
        outcomes[derived.name] += done
    if damaged := [f"{n[False]} in {column}" for column, n in outcomes.items() if n[False]]:
        raise UnreadableValue(
            "Some payloads are damaged, in the wrong row, or plain where none may be: "
            f"{', '.join(damaged)}. The others were rewritten. Restore or delete those records, "
            "then run this again."
        )

    def retire_others(epoch: int, now: KeysInUse | None) -> KeysInUse:
        _same_rotation(now, epoch)
        return KeysInUse(epoch, {key.fingerprint: key.id})

    for number, epoch in epochs.items():
        yield from change(number, functools.partial(retire_others, epoch), Coverage.ALL)
        database.encryption.note_covered(number)
    return sum(n[True] for n in outcomes.values())


def _first_key(ring: Keyring | None) -> Key:
    if ring is None:
        raise NoKey("reencrypt() needs a key: pass keys=, or set $OUTLIVE_KEYS.")
    return ring.primary


def _led_by(key: Key, now: KeysInUse | None) -> KeysInUse:
    if now is not None and now.writing == key.fingerprint:
        return now
    epoch, others = now or (0, {})
    return KeysInUse(epoch + 1, {key.fingerprint: key.id, **others})


def _check(epoch: int, tx: Tx) -> None:
    _same_rotation(marking.keys_in_use(tx), epoch)


def _same_rotation(now: KeysInUse | None, epoch: int) -> None:
    if now is None or now.epoch != epoch:
        raise UsageError(
            "Another reencrypt() has begun, with another first key. Let that one finish."
        )


def _rewrite(store: Store, walk: _Walk, epoch: int, header: bytes) -> Flow[Counter[bool]]:
    def write(rows: list[RowKey]) -> Flow[dict[RowKey, bool]]:
        return store.write(lambda tx: walk.rewrite(tx, epoch, header, rows), fenced=False)

    outcomes: Counter[bool] = Counter()
    after = None
    while page := (yield from walk.page(store, after)):
        after = page[-1].row
        stale = [one for one in page if one.start is not None and not one.start.startswith(header)]
        for rows in _batches(stale):
            done = yield from write(rows)
            for skipped in [row for row in rows if row not in done]:
                done |= yield from write([skipped])
            outcomes.update(done.values())
    return outcomes


def _batches(stale: list[_Glimpse]) -> Iterator[list[RowKey]]:
    rows: list[RowKey] = []
    size = 0
    for one in stale:
        if rows and size + one.size > _BATCH_BYTES:
            yield rows
            rows, size = [], 0
        rows.append(one.row)
        size += one.size
    if rows:
        yield rows
