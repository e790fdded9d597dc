"""What the records that users read have in common."""

import json
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Any, TypeVar, overload

from pydantic import BaseModel, ConfigDict
from sqlalchemy import ColumnElement, LargeBinary, Select, literal, tuple_

from outlive.db import Row, Tx
from outlive.errors import UsageError

T = TypeVar("T")
E = TypeVar("E", bound=StrEnum)

PAGE_SIZE = 100


class Record(BaseModel):
    """A snapshot of a row. It does not change when the row does."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Page(list[T]):
    """One page of a list. Pass `cursor` as `after=` for the next; it is None on the last."""

    def __init__(self, items: Iterable[T] = (), cursor: str | None = None) -> None:
        super().__init__(items)
        self.cursor = cursor


def read_page(
    tx: Tx,
    query: Select[*tuple[Any, ...]],
    order: Sequence[ColumnElement[Any]],
    build: Callable[[Row], T],
    *,
    limit: int,
    after: str | None,
    newest_first: bool = False,
) -> Page[T]:
    """A page of `query` by `order`: selected columns that together are unique."""
    if isinstance(limit, bool) or not isinstance(limit, int) or limit < 1:
        raise UsageError(f"limit must be a positive whole number, not {limit!r}.")
    if after is not None:
        try:
            last = [
                literal(bytes.fromhex(value) if isinstance(c.type, LargeBinary) else value, c.type)
                for value, c in zip(json.loads(after), order, strict=True)
            ]
        except (TypeError, ValueError):
            raise UsageError("after= takes the cursor of the page before.") from None
        here, there = tuple_(*order), tuple_(*last)
        query = query.where(here < there if newest_first else here > there)
    sorting = [column.desc() for column in order] if newest_first else order
    rows = tx.all(query.order_by(*sorting).limit(limit + 1))
    cursor = _cursor(rows[limit - 1], order) if len(rows) > limit else None
    return Page(map(build, rows[:limit]), cursor)


def merge_pages(
    pages: Sequence[Page[tuple[Row, T]]],
    order: Sequence[ColumnElement[Any]],
    *,
    limit: int,
    newest_first: bool,
) -> Page[T]:
    """One page of those that `read_page` gave in each shard, where each item is beside its row.

    The columns of `order` must sort in Python as they do in the database.
    """
    found = [pair for page in pages for pair in page]
    found.sort(key=lambda pair: [getattr(pair[0], c.name) for c in order], reverse=newest_first)
    has_more = len(found) > limit or any(page.cursor for page in pages)
    cursor = _cursor(found[limit - 1][0], order) if has_more else None
    return Page((item for _, item in found[:limit]), cursor)


def _cursor(last: Row, order: Sequence[ColumnElement[Any]]) -> str:
    return json.dumps([getattr(last, c.name) for c in order], default=bytes.hex)


@overload
def moment(seconds: float) -> datetime: ...
@overload
def moment(seconds: None) -> None: ...
def moment(seconds: float | None) -> datetime | None:
    """A stored time as a datetime in UTC."""
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def seconds(span: timedelta | float, what: str) -> float:
    """A span that a user gave as a timedelta or in seconds."""
    value = span.total_seconds() if isinstance(span, timedelta) else span
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e11:
        raise UsageError(f"{what} must be a timedelta or seconds, not negative: got {span!r}.")
    return float(value)


def positive(number: object, what: str) -> int:
    if isinstance(number, bool) or not isinstance(number, int) or not 0 < number < 10**15:
        raise UsageError(f"{what} must be a whole number from 1 to 10**15, not {number!r}.")
    return number


def member(kind: type[E], value: str, what: str) -> E:
    """The member of `kind` that a user named."""
    try:
        return kind(value)
    except ValueError:
        raise UsageError(f"{what} must be one of {', '.join(kind)}; got {value!r}.") from None
