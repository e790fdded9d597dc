"""The row that each thread's history hangs from. Whoever changes a thread locks it first."""

import secrets
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sqlalchemy import Table

from outlive.base.folded_names import folded_key
from outlive.base.names import check_name, check_optional_name, digest, user_key
from outlive.db import Row, Tx
from outlive.errors import OutliveError
from outlive.history.tables import threads


class ThreadOwnedByAnother(OutliveError):
    """The thread belongs to another user or framework. Use another id for this conversation."""


@dataclass(frozen=True)
class ThreadRef:
    tenant: str
    framework: str
    name: str
    user: str | None = None
    app: str | None = None
    """Where a framework has apps, names are unique only within an app and a user."""

    def __post_init__(self) -> None:
        check_name(self.name, "The thread's id", empty=True)
        if self.app is None:
            check_optional_name(self.user, "The user's id")
        else:
            check_name(self.app, "The app's name", empty=True)
            if self.user is not None:
                check_name(self.user, "The user's id", empty=True)

    @cached_property
    def key(self) -> bytes:
        within = () if self.app is None else (self.app, self.user)
        return digest("thread", self.tenant, self.framework, self.name, *within)


def alias_of(app: str, user: str | None, name: str) -> str:
    """The thread of a session's hosted runs, if the one with its name is another's."""
    return digest(app, user, name).hex()


def app_key(tenant: str, framework: str, app: str | None = None) -> bytes:
    return digest("app", tenant, framework, app)


def _owner(ref: ThreadRef) -> dict[str, Any]:
    return {
        "user_id": ref.user,
        "user_key": user_key(ref.tenant, ref.user),
        "folded_user": folded_key("user", ref.tenant, ref.user),
    }


def create(tx: Tx, ref: ThreadRef, stamp: float | None = None) -> Row | None:
    """Start an empty thread, which is then locked; None if it exists."""
    return tx.create(
        threads,
        "ignore",
        key=ref.key,
        tenant=ref.tenant,
        framework=ref.framework,
        app=ref.app or "",
        app_key=app_key(ref.tenant, ref.framework, ref.app),
        name=ref.name,
        folded=folded_key("turn", ref.tenant, ref.name),
        **_owner(ref),
        # A random start keeps a handle on a deleted thread from matching its successor.
        revision=secrets.randbits(60),
        last_seq=0,
        created_at=tx.now,
        updated_at=tx.now,
        stamp=tx.now if stamp is None else stamp,
    )


def lock(tx: Tx, ref: ThreadRef) -> Row | None:
    """The thread's row, locked. A thread without a user becomes `ref.user`'s."""
    row = tx.get(threads, key=ref.key, lock=True)
    if row is None or ref.user is None or row.user_id == ref.user:
        return row
    check_user(ref, row.user_id)
    return tx.change(threads, row, **_owner(ref))


def lock_or_create(tx: Tx, ref: ThreadRef) -> Row:
    while (row := lock(tx, ref) or create(tx, ref)) is None:
        pass  # another writer has just made it
    return row


def check_user(ref: ThreadRef, stored_user: str | None) -> None:
    if None not in (ref.user, stored_user) and ref.user != stored_user:
        raise ThreadOwnedByAnother(
            f"Thread {ref.name!r} belongs to another user. Use a thread of this user's own."
        )


def advance(tx: Tx, row: Row, added: int = 0) -> Row:
    """Note a change to a locked thread that takes `added` more sequence numbers."""
    return tx.change(
        threads, row, revision=row.revision + 1, last_seq=row.last_seq + added, updated_at=tx.now
    )


def delete(tx: Tx, key: bytes, *, keep: Container[Table] = ()) -> bool:
    """Remove a thread with everything that hangs from it; False if there was none."""
    from outlive.db.declared import metadata

    tx.purge()
    found = tx.get(threads, key=key, lock=True) is not None
    for table in metadata.tables.values():
        if (column := table.info.get("thread")) and table not in keep:
            tx.delete(table, **{column: key})
    return found
