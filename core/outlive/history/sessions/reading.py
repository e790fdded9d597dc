"""Loading and listing sessions, with no statement per item or per session."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import (
    BigInteger,
    Double,
    LargeBinary,
    Select,
    bindparam,
    cast,
    literal_column,
    null,
    select,
    union_all,
)

from outlive.base.names import user_key
from outlive.db import Query, Row, Store, Tx
from outlive.db.damage import readable
from outlive.errors import UnreadableValue
from outlive.history.sessions import state, tables
from outlive.history.sessions.model import Scope, StoredSession
from outlive.history.tables import items, threads
from outlive.history.threads import ThreadRef

Rows = list[tuple[Any, ...]]

ORDER = (threads.c.stamp, threads.c.user_id, threads.c.name)

_THREAD, _ITEM = -1, len(Scope)  # the kinds of row that a load returns, besides each scope
_ALL = 2**62
_KEYS_AT_ONCE = 5000  # both databases bound the parameters of a statement
_state = tables.state.c
_is_current = _state.position != tables.INITIAL
_ROWS = select(_state.scope, _state.position, _state.payload)
_STATE_ROWS = _ROWS.where(_is_current)
STATE = Query(_STATE_ROWS.where(_state.scope == bindparam("scope")))
INITIAL_STATE = Query(_ROWS.where(_state.scope == bindparam("scope"), ~_is_current))


@functools.cache
def _load(since: bool) -> Query:
    def part(kind: int, *columns: Any) -> Select[*tuple[Any, ...]]:
        return select(literal_column(str(kind)), *columns)

    key, no_stamp = bindparam("SESSION", type_=LargeBinary), cast(null(), Double)
    tail = select(items.c.thread, items.c.seq, items.c.payload).where(items.c.thread == key)
    if since:
        tail = tail.where(items.c.stamp >= bindparam("since"))
    tail = tail.order_by(items.c.seq.desc()).limit(bindparam("last", type_=BigInteger))
    newest = tail.subquery().c
    return Query(
        union_all(
            part(_THREAD, threads.c.revision, threads.c.stamp, cast(null(), LargeBinary)).where(
                threads.c.key == key
            ),
            part(_ITEM, newest.seq, no_stamp, newest.payload),
            *(
                part(scope.value, _state.position, no_stamp, _state.payload).where(
                    _state.scope == bindparam(scope.name, type_=LargeBinary), _is_current
                )
                for scope in Scope
            ),
        )
    )


def load(tx: Tx, ref: ThreadRef, last: int | None, since: float | None) -> Rows:
    """One statement, so one snapshot without a transaction."""
    keys = {scope.name: state.scope_key(ref, scope) for scope in Scope}
    limit = _ALL if last is None else min(last, _ALL)
    return tx.tuples(_load(since is not None), last=limit, since=since, **keys)


def loaded(store: Store, ref: ThreadRef, rows: Rows) -> StoredSession | None:
    rows.sort(key=lambda row: row[:2])
    if not rows or rows[0][0] != _THREAD:
        return None
    _, revision, stamp, _ = rows[0]
    scoped = [(Scope(row[0]), row[1], row[3]) for row in rows[1:] if row[0] != _ITEM]
    content = [store.unseal(row[3]) for row in rows if row[0] == _ITEM]
    return StoredSession(
        ref.name, ref.user or "", revision, stamp, state.decode(store, scoped), content
    )


def listing(within: ThreadRef) -> Select[*tuple[Any, ...]]:
    """The sessions of an app, and of one user if `within` names one."""
    query = select(threads.c.key, threads.c.revision, *ORDER).where(
        threads.c.app_key == state.scope_key(within, Scope.APP), threads.c.user_id.is_not(None)
    )
    if within.user is None:
        return query
    return query.where(threads.c.user_key == user_key(within.tenant, within.user))


def with_state(
    tx: Tx, store: Store, within: ThreadRef, listed: Sequence[Row]
) -> Iterator[StoredSession]:
    app = state.scope_key(within, Scope.APP)
    users = {
        user: state.scope_key(replace(within, user=user), Scope.USER)
        for user in {row.user_id for row in listed}
    }
    found = defaultdict(list)
    for scope, position, payload in _state_of(
        tx, [app, *users.values(), *(row.key for row in listed)]
    ):
        found[scope].append((position, payload))
    for row in listed:
        keys = {Scope.SESSION: row.key, Scope.APP: app, Scope.USER: users[row.user_id]}
        scoped = [(scope, *value) for scope, key in keys.items() for value in found.get(key, ())]
        try:
            decoded = state.decode(store, scoped)
        except UnreadableValue:
            what = f"A value in the state of session {row.name!r}"
            decoded = state.decode(store, [one for one in scoped if readable(store, one[2], what)])
        yield StoredSession(row.name, row.user_id, row.revision, row.stamp, decoded, [])


def _state_of(tx: Tx, keys: list[bytes]) -> Iterator[tuple[Any, ...]]:
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        some = keys[start : start + _KEYS_AT_ONCE]
        yield from tx.tuples(_STATE_ROWS.where(_state.scope.in_(some)))
