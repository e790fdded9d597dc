"""What stands under a thread's name: its history, the row of its durable runs, or both."""

from typing import NamedTuple

from sqlalchemy import bindparam, select

from outlive.base.names import check_name, check_optional_name, user_key
from outlive.db import Query, Row, Tx
from outlive.errors import NotFound, UsageError
from outlive.history.tables import threads
from outlive.history.threads import ThreadRef, alias_of
from outlive.runs.tables import runs, turn_key, turns

_LATEST = Query(
    select(runs).where(runs.c.turn == bindparam("turn")).order_by(runs.c.position.desc()).limit(1)
)


def is_beside(row: Row) -> bool:
    """An adapter keeps more of a thread under "<framework>/<what>", which holds no messages."""
    return "/" in row.framework


def ref_of(row: Row, name: str | None = None) -> ThreadRef:
    ref = ThreadRef(row.tenant, row.framework, row.name, row.user_id, row.app)
    app = row.app if ref.key == row.key else None
    return ThreadRef(row.tenant, row.framework, name or row.name, row.user_id, app)


class Found(NamedTuple):
    tenant: str
    name: str
    rows: list[Row]
    turn: Row | None
    latest_run: Row | None
    has_turn: bool
    """The runs under its name are its own."""
    runs_of: str
    """The name of `turn`."""

    @property
    def history(self) -> Row | None:
        """The row whose messages are the thread's."""
        framework = self.turn and self.turn.framework
        rows = (row for row in self.rows if not is_beside(row))
        # Agent Framework keeps a workflow's checkpoints in an app, beside the history.
        return max(
            rows, key=lambda r: (r.framework == framework, not r.app, r.updated_at), default=None
        )

    @property
    def user_key(self) -> bytes | None:
        return next((row.user_key for row in (self.turn, *self.rows) if row and row.user_key), None)

    @property
    def framework(self) -> str:
        return str((self.history or self.turn or self.rows[0]).framework)


def find(tx: Tx, tenant: str, name: str, user: str | None, *, is_nobodys: bool = False) -> Found:
    """With a `user`, another's thread is not found."""
    check_name(name, "The thread's id")
    whose = user_key(tenant, check_optional_name(user, "user"))
    rows = tx.find(threads, tenant=tenant, name=name)
    turn = tx.get(turns, key=turn_key(tenant, name))
    if whose is not None:
        turn = turn if turn and turn.user_key == whose else None
        theirs = {row.framework.partition("/")[0] for row in rows if row.user_key == whose}
        theirs.update([turn.framework] if turn else [])
        rows = [
            row
            for row in rows
            if row.user_key in (None, whose) and row.framework.partition("/")[0] in theirs
        ]
    elif is_nobodys:
        rows = [row for row in rows if row.user_key is None]
        turn = turn if turn and turn.user_key is None else None
    elif len({row.user_key for row in rows} - {None}) > 1:
        raise UsageError(f"Several users have a thread {name!r}. Say whose is meant, with user=.")
    found = Found(tenant, name, rows, turn, None, turn is not None, name)
    if (row := found.history) is not None and row.app:
        alias = alias_of(row.app, row.user_id, name)
        if (own := tx.get(turns, key=turn_key(tenant, alias))) is not None:
            turn, found = own, found._replace(turn=own, runs_of=alias)
    run = turn and tx.first(_LATEST, turn=turn_key(tenant, found.runs_of))
    if not rows and not run:
        owner = f"Tenant {tenant!r}" if user is None else f"User {user!r}"
        raise NotFound(f"{owner} has no thread {name!r}.")
    return found._replace(latest_run=run)
