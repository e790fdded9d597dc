"""A page of conversations, the last changed first, also those whose first run has not begun."""

import sys
from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Select, cast, func, select, tuple_

from outlive.base.names import digest, user_key
from outlive.db import Row, Tx
from outlive.db.records import INT32, Page, merge_pages, positive, read_page
from outlive.history.tables import threads
from outlive.runs.model import ENDED, RunStatus
from outlive.runs.tables import runs, turns

_ORDER = "at", "name", "user_id"


def page(tx: Tx, tenant: str, user: str | None, limit: int, after: str | None) -> Page[Row]:
    """The `name`, `user_id` and `at` of each."""
    whose = user_key(tenant, user)
    stored = _stored(tenant, whose)
    order = list(stored.selected_columns[_ORDER])

    def read(query: Select[*tuple[Any, ...]]) -> Page[tuple[Row, Row]]:
        by = list(query.selected_columns[_ORDER])
        return read_page(
            tx, query, by, lambda r: (r, r), limit=size, after=after, newest_first=True
        )

    kept: Page[tuple[Row, Row]] = Page()
    size = min(positive(limit, "limit", sys.maxsize - 1), INT32 - 2) + 1  # one tells of a next page
    while len(kept) <= limit:
        begun = read(stored)
        unbegun = read(_unbegun(tenant, whose, begun[-1][0].at if begun.cursor else None))
        both = merge_pages([begun, unbegun], order, limit=size, newest_first=True)
        children = _of_children(tx, tenant, whose, [row.name for row in both])
        kept += ((row, row) for row in both if row.name not in children)
        if (after := both.cursor) is None:
            break
        size = min(size * 4, INT32 - 1)
    return merge_pages([kept], order, limit=limit, newest_first=True)


def _is_of(table: Any, tenant: str, whose: bytes | None) -> Any:
    return table.c.tenant == tenant if whose is None else table.c.user_key == whose


def _is_named(table: Any, tenant: str, name: Any) -> ColumnElement[bool]:
    # Or SQLite goes through all of the tenant's.
    return (table.c.name == name) & (table.c.tenant + "" == tenant)  # type: ignore[no-any-return]


def _stored(tenant: str, whose: bytes | None) -> Select[*tuple[Any, ...]]:
    """Of a user's histories with one name, the last changed stands for all."""
    other, owner = threads.alias(), func.coalesce(threads.c.user_id, "")
    later = select(other.c.key).where(
        _is_named(other, tenant, threads.c.name),
        func.coalesce(other.c.user_id, "") == owner,
        other.c.framework.not_like("%/%"),
        tuple_(other.c.updated_at, other.c.key) > tuple_(threads.c.updated_at, threads.c.key),
    )
    return select(threads.c.name, owner.label("user_id"), threads.c.updated_at.label("at")).where(
        _is_of(threads, tenant, whose),
        threads.c.framework.not_like("%/%"),
        # As a value, so that PostgreSQL asks row by row and joins no whole tables.
        later.limit(1).scalar_subquery().is_(None),
    )


def _unbegun(tenant: str, whose: bytes | None, since: float | None) -> Select[*tuple[Any, ...]]:
    history = select(threads.c.key).where(_is_named(threads, tenant, runs.c.thread))
    name, owner = (cast(c, threads.c.name.type) for c in runs.c["thread", "user_id"])
    query = (
        select(
            name.label("name"),
            func.coalesce(owner, "").label("user_id"),
            func.max(runs.c.created_at).label("at"),
        )
        .join_from(runs, turns, turns.c.key == runs.c.turn)
        .where(_is_of(runs, tenant, whose), runs.c.status.in_(sorted({*RunStatus} - {*ENDED})))
        .where(turns.c.framework != "job", history.limit(1).scalar_subquery().is_(None))
        .group_by(runs.c.thread, runs.c.user_id)
    )
    return select((query if since is None else query.where(runs.c.created_at >= since)).subquery())


def _of_children(tx: Tx, tenant: str, whose: bytes | None, names: Sequence[str]) -> set[str]:
    """A child that was given no thread has one with its own id."""
    keys = {digest("run", tenant, name) for name in names}
    found = tx.among(runs, keys, ("id", "thread", "parent", "user_key"))
    return {r.id for r in found if r.parent and r.thread == r.id and whose in (None, r.user_key)}
