"""What stands under a thread's name: its history, the row of its durable runs, or both."""

from typing import Any, NamedTuple

from sqlalchemy import Select, func, select, union_all

from outlive.base.names import check_name, check_optional_name, user_key
from outlive.db import Row, Tx
from outlive.errors import NotFound, UsageError
from outlive.history.tables import threads
from outlive.history.threads import ThreadRef, alias_of
from outlive.runs.model import ENDED, RunStatus
from outlive.runs.tables import runs, turn_key, turns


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
    latest = select(runs).where(runs.c.turn == turn_key(tenant, found.runs_of))
    run = turn and tx.first(latest.order_by(runs.c.position.desc()).limit(1))
    if not rows and not run:
        owner = f"Tenant {tenant!r}" if user is None else f"User {user!r}"
        raise NotFound(f"{owner} has no thread {name!r}.")
    return found._replace(latest_run=run)


def listing(tenant: str, user: str | None) -> Select[*tuple[Any, ...]]:
    """The `name`, `user_id` and `at` of each conversation, also before its first run has begun."""
    whose = user_key(tenant, check_optional_name(user, "user"))

    def of(table: Any) -> Any:
        return table.c.tenant == tenant if whose is None else table.c.user_key == whose

    stored = select(threads.c.name, threads.c.user_id, threads.c.updated_at.label("at")).where(
        of(threads), threads.c.framework.not_like("%/%")
    )
    has_history = select(threads.c.key).where(
        threads.c.name == runs.c.thread, threads.c.tenant == tenant
    )
    unbegun = (
        select(runs.c.thread, runs.c.user_id, runs.c.created_at)
        .join(turns, turns.c.key == runs.c.turn)
        .where(of(runs), runs.c.status.in_(sorted({*RunStatus} - {*ENDED})))
        .where(turns.c.framework != "job")
        .where(~has_history.exists())
    )
    # The tenant's index has every run that there ever was, and that of parents only the children.
    ours = runs.c.tenant + "" == tenant if whose is None else of(runs)
    children = select(runs.c.thread).where(
        ours, runs.c.parent.is_not(None), runs.c.thread == runs.c.id
    )
    both = union_all(stored, unbegun).subquery()
    owner = func.coalesce(both.c.user_id, "").label("user_id")
    grouped = (
        select(both.c.name, owner, func.max(both.c.at).label("at"))
        .where(both.c.name.not_in(children))
        .group_by(both.c.name, both.c.user_id)
    )
    return select(grouped.subquery())
