"""State that belongs to a session, or that the sessions of an app or of a user share."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import bindparam

from outlive.base.names import digest, user_key
from outlive.db import Query, Store, Tx
from outlive.db.query import dialect_insert
from outlive.history.sessions.model import Scope, State
from outlive.history.sessions.tables import INITIAL, state
from outlive.history.threads import ThreadRef, app_key


def _upsert(dialect: str) -> Any:
    given = {c.name: bindparam(c.name, type_=c.type) for c in state.c if c.name != "adopted"}
    insert = dialect_insert(dialect, state).inline().values(given)
    return insert.on_conflict_do_update(
        index_elements=list(state.primary_key), set_={"payload": insert.excluded.payload}
    )


_UPSERT = Query(_upsert)


def scope_key(ref: ThreadRef, scope: Scope) -> bytes:
    if scope is Scope.SESSION:
        return ref.key
    if scope is Scope.APP:
        return app_key(ref.tenant, ref.framework, ref.app)
    return digest("user state", ref.tenant, ref.framework, ref.app, ref.user)


def to_rows(store: Store, ref: ThreadRef, changes: State, what: str) -> list[dict[str, Any]]:
    """Encode changes, so that one that cannot be stored is refused before any is."""
    return [
        {
            "scope": scope_key(ref, scope),
            "name": digest(name),
            "tenant": ref.tenant,
            "user_key": user_key(ref.tenant, ref.user) if scope is Scope.USER else None,
            "payload": store.pack([name, value], f"The {scope.name.lower()} state {name!r} {what}"),
        }
        for (scope, name), value in changes.items()
    ]


def write(tx: Tx, rows: Iterable[dict[str, Any]]) -> None:
    """Set each name to the last value that `rows` give it."""
    latest = {(row["scope"], row["name"]): row for row in rows}
    first = int(tx.now * 1e9)
    placed = {key: {**row, "position": first + n} for n, (key, row) in enumerate(latest.items())}
    # Writers of shared names lock them in one order, so they cannot deadlock.
    tx.many(_UPSERT, (placed[key] for key in sorted(placed)))


def keep_initial(tx: Tx, ref: ThreadRef, rows: Iterable[dict[str, Any]]) -> None:
    """No item says what a session's own state began as, and a rewind or a fork needs that."""
    own = (row for row in rows if row["scope"] == ref.key)
    kept = [{**r, "name": digest("initial", r["name"].hex()), "position": INITIAL} for r in own]
    tx.many(_UPSERT, kept)


def decode(store: Store, rows: Iterable[tuple[Scope, int, bytes]]) -> State:
    """State from the scope, position and payload of its rows."""
    found = {}
    for scope, _, payload in sorted(rows):
        name, value = store.unpack(payload)
        found[scope, name] = value
    return found
