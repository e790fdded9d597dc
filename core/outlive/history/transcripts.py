"""A transcript: a thread whose history is a plain list of values."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json
from sqlalchemy import BigInteger, LargeBinary, Text, bindparam, exists, select

from outlive import values
from outlive.base.flow import Flow, operation
from outlive.db import Clock, Query, Store, Tx, envelope
from outlive.errors import UsageError
from outlive.history import tables, threads
from outlive.history.threads import ThreadRef
from outlive.values.kinds import TAG

_items, _threads = tables.items.c, tables.threads.c
_ALL = 2**62
_BATCH = 256
_TAG = TAG.encode()
_TAGGED = b'{"%b":' % _TAG

_key = bindparam("thread_key", type_=LargeBinary)
_user = bindparam("user", type_=Text)
_limit = bindparam("limit", type_=BigInteger)
_count = bindparam("count", type_=BigInteger)
_seq = bindparam("at_seq", type_=BigInteger)

_rows = select(_items.seq, _items.payload).where(_items.thread == _key)
_of_another_user = exists().where(_threads.key == _key, _threads.user_id != _user)
_NEWEST = Query(_rows.where(~_of_another_user).order_by(_items.seq.desc()).limit(_limit))
_OLDEST = Query(_rows.order_by(_items.seq).limit(_limit))
_AFTER = Query(_rows.where(_items.seq > _seq).order_by(_items.seq.desc()))
_NAMED = Query(_rows.add_columns(_items.ref).where(_items.seq > _seq).order_by(_items.seq))
_DELETE_FROM = Query(tables.items.delete().where(_items.thread == _key, _items.seq >= _seq))
_DELETE_THROUGH = Query(tables.items.delete().where(_items.thread == _key, _items.seq <= _seq))
_reserve = (
    tables.threads.update()
    .where(_threads.key == _key, _user.is_(None) | (_threads.user_id == _user))
    .values(
        revision=_threads.revision + 1,
        last_seq=_threads.last_seq + _count,
        updated_at=Clock(),
    )
)
_RESERVE, _RESERVE_AND_TELL = Query(_reserve), Query(_reserve.returning(_threads.last_seq))
_as_last = select(_threads.key, _threads.last_seq, bindparam("item", type_=LargeBinary))
_INSERT_LAST = Query(
    tables.items.insert()
    .inline()
    .from_select(["thread", "seq", "payload"], _as_last.where(_threads.key == _key))
)


class Tail(NamedTuple):
    """The newest part of a transcript as it was read, oldest first."""

    values: list[Any]
    rows: list[tuple[int, bytes]]
    complete: bool
    """Whether nothing older exists."""


class Transcript:
    """Every change is one transaction. Sequence numbers are never used twice."""

    def __init__(self, store: Store, framework: str, name: str, user: str | None = None) -> None:
        self._store = store
        self._ref = ThreadRef(store.tenant, framework, name, user)

    @property
    def ref(self) -> ThreadRef:
        """The thread in the current tenant, which follows the run on an unscoped store."""
        ref, tenant = self._ref, self._store.tenant
        return ref if ref.tenant == tenant else ThreadRef(tenant, ref.framework, ref.name, ref.user)

    def pack(self, batch: Sequence[object]) -> list[bytes]:
        """`batch` as `append` takes it inside a transaction."""
        return [self._store.pack(value, f"items[{i}]") for i, value in enumerate(batch)]

    def appending(self, batch: Sequence[object]) -> Callable[[Tx], None]:
        """`append` as a part of someone else's transaction."""
        ref, payloads = self.ref, self.pack(batch)
        return lambda tx: append(tx, ref, payloads) if payloads else None

    def removing(
        self, after: int, counts: Mapping[str, int], name: Callable[[Any], str]
    ) -> Callable[[Tx], None]:
        """Likewise, remove that many of the newest values of each name, from past seq `after`."""
        ref = self.ref

        def op(tx: Tx) -> None:
            if (thread := threads.lock(tx, ref)) is None:
                return
            left = Counter(counts)
            for seq, payload in tx.tuples(_AFTER, thread_key=ref.key, at_seq=after):
                left[found := name(self._store.unpack(payload))] -= 1
                if left[found] >= 0:
                    tx.delete(tables.items, thread=ref.key, seq=seq)
            threads.advance(tx, thread)

        return op

    def exchanging(
        self, gone: Sequence[bytes], new: Mapping[bytes, object]
    ) -> Callable[[Tx], None]:
        """Likewise, remove the values with these names, and append others under theirs."""
        ref, payloads = self.ref, self.pack(list(new.values()))

        def op(tx: Tx) -> None:
            if gone and threads.lock(tx, ref) is not None:
                for name in gone:
                    tx.delete(tables.items, thread=ref.key, ref=name)
            if gone or new:
                append(tx, ref, payloads, list(new))

        return op

    @operation
    def named(self, after: int) -> Flow[list[tuple[bytes | None, Any]]]:
        """The values past seq `after`, each with the name that `exchanging` gave it, if any."""
        key = self.ref.key
        rows = yield from self._store.read(
            lambda tx: tx.tuples(_NAMED, thread_key=key, at_seq=after), single=True
        )
        return [(name, self._store.unpack(payload)) for _, payload, name in rows]

    @operation
    def append(self, batch: Sequence[object]) -> Flow[None]:
        ref, payloads = self.ref, self.pack(batch)
        if payloads:
            yield from self._store.write(lambda tx: append(tx, ref, payloads))

    @operation
    def append_after(self, count: int, batch: Sequence[object]) -> Flow[bool]:
        """Append only if exactly `count` values were ever added, removed ones included."""
        ref, payloads = self.ref, self.pack(batch)

        def op(tx: Tx) -> bool:
            if threads.lock_or_create(tx, ref).last_seq != count:
                return False
            append(tx, ref, payloads)
            return True

        return (yield from self._store.write(op))

    @operation
    def read(self, limit: int | None = None) -> Flow[list[Any]]:
        """The newest `limit` values, oldest first; none for a limit below one."""
        return self._unpack((yield from self._newest(_bounded(limit))))

    @operation
    def tail(self, limit: int | None) -> Flow[Tail]:
        """Like `read`, with what `replace_tail` needs."""
        limit = _bounded(limit)
        rows = yield from self._newest(limit + 1)
        complete = len(rows) <= limit
        rows = rows if complete else rows[1:]
        return Tail(self._unpack(rows), rows, complete)

    @operation
    def pop(self, check: Callable[[Any], None] | None = None) -> Flow[Any]:
        """Remove and return the newest value, or None. It stays if unreadable or `check` raises."""
        ref = self.ref

        def op(tx: Tx) -> Any:
            thread = threads.lock(tx, ref)
            if thread is None or not (rows := _newest(tx, ref, 1)):
                return None
            [value] = self._unpack(rows)
            if check is not None:
                check(value)
            tx.execute(_DELETE_FROM, thread_key=ref.key, at_seq=rows[0][0])
            threads.advance(tx, thread)
            return value

        return (yield from self._store.write(op))

    @operation
    def replace(self, batch: Sequence[object]) -> Flow[None]:
        """Put `batch` in the place of everything. The thread keeps its user."""
        ref, payloads = self.ref, self.pack(batch)

        def op(tx: Tx) -> None:
            if (threads.lock_or_create if payloads else threads.lock)(tx, ref) is not None:
                tx.delete(tables.items, thread=ref.key)
                append(tx, ref, payloads)

        yield from self._store.write(op)

    @operation
    def clear(self) -> Flow[None]:
        return self.replace.flow([])

    @operation
    def replace_tail(
        self,
        tail: Tail,
        start: int,
        batch: Sequence[object],
        *,
        expired: Callable[[Any], bool] | None = None,
    ) -> Flow[bool]:
        """Put `batch` in the place of `tail.values[start:]`, if the transcript still ends so.

        The oldest values go too, up to the first that is not `expired`.
        """
        ref, payloads, expected = self.ref, self.pack(batch), tail.rows[start:]

        def op(tx: Tx) -> bool:
            if threads.lock(tx, ref) is None or _newest(tx, ref, len(expected)) != expected:
                return False
            tx.execute(_DELETE_FROM, thread_key=ref.key, at_seq=expected[0][0])
            if expired is not None:
                self._drop_oldest(tx, ref, expired)
            append(tx, ref, payloads)
            return True

        return bool(expected) and (yield from self._store.write(op))

    def _drop_oldest(self, tx: Tx, ref: ThreadRef, expired: Callable[[Any], bool]) -> None:
        while rows := tx.tuples(_OLDEST, thread_key=ref.key, limit=_BATCH):
            for seq, payload in rows:
                if not expired(self._store.unpack(payload)):
                    tx.execute(_DELETE_THROUGH, thread_key=ref.key, at_seq=seq - 1)
                    return
            tx.execute(_DELETE_THROUGH, thread_key=ref.key, at_seq=rows[-1][0])

    def _newest(self, limit: int) -> Flow[list[tuple[int, bytes]]]:
        ref = self.ref
        return self._store.read(lambda tx: _newest(tx, ref, limit), single=True)

    def _unpack(self, rows: list[tuple[int, bytes]]) -> list[Any]:
        # One array parses much faster than its elements do one by one.
        found: list[Any] = _parse(b"[%b]" % b",".join([envelope.unseal(row[1]) for row in rows]))
        return found


def _parse(data: bytes) -> Any:
    """`values.loads`, several times as fast for plain JSON."""
    if _TAG not in data or _TAGGED not in data:  # one byte is found much sooner
        try:
            return from_json(data, cache_strings="keys")
        except ValueError:  # it refuses lone surrogates and deep nesting
            pass
    return values.loads(data)


def append(tx: Tx, ref: ThreadRef, payloads: Sequence[bytes], names: Sequence[bytes] = ()) -> None:
    """Add packed values to a thread, which is started if need be and stays locked."""
    reserve = {"thread_key": ref.key, "user": ref.user, "count": len(payloads)}
    # RETURNING costs SQLite a temporary table, and so more than the rest of its statement.
    if len(payloads) == 1 and not names and tx.can_move(payloads[0]):
        while not tx.execute(_RESERVE, **reserve):
            threads.lock_or_create(tx, ref)
        tx.many(_INSERT_LAST, [{"thread_key": ref.key, "item": payloads[0]}])
        return
    while (last := tx.scalar(_RESERVE_AND_TELL, **reserve)) is None:
        threads.lock_or_create(tx, ref)
    numbered = enumerate(payloads, last - len(payloads) + 1)
    rows = [{"thread": ref.key, "seq": seq, "payload": payload} for seq, payload in numbered]
    for row, name in zip(rows, names, strict=False):
        row["ref"] = name
    tx.insert_many(tables.items, rows)


def _newest(tx: Tx, ref: ThreadRef, limit: int) -> list[tuple[int, bytes]]:
    rows = tx.tuples(_NEWEST, thread_key=ref.key, user=ref.user, limit=limit)
    # Another user's thread reads as empty. The second statement only finds the error to raise.
    if not rows and ref.user is not None and (thread := tx.get(tables.threads, key=ref.key)):
        threads.check_user(ref, thread.user_id)
    return rows[::-1]


def _bounded(limit: int | None) -> int:
    if limit is None:
        return _ALL
    if not isinstance(limit, int):
        raise UsageError(f"limit must be a whole number or None, not {limit!r}.")
    return min(max(int(limit), 0), _ALL)
