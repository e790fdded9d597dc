"""What the records that users read have in common."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Any, TypeVar, overload

from pydantic import BaseModel, ConfigDict
from sqlalchemy import BigInteger, ColumnElement, Integer, LargeBinary, Select, literal, tuple_

from outlive.base.names import printable
from outlive.db import Row, Tx
from outlive.errors import UsageError

T = TypeVar("T")
E = TypeVar("E", bound=StrEnum)

PAGE_SIZE = 100
INT32 = 2**31 - 1
"""PostgreSQL takes no more for an `Integer`, or as a LIMIT."""
_INT64 = 2**63 - 1
_LONGEST_SPAN = 1e11
_EARLIEST, _LATEST = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)


class Record(BaseModel):
    """A snapshot of a row. It does not change when the row does."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Page(list[T]):
    """One page of a list of records. It is a `list`, with a `cursor`.

    Pass `cursor` as `after=` to get the next page. It is None on the last one.
    """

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
    limit = min(positive(limit, "limit", _INT64 - 1), INT32 - 1)
    if after is not None:
        try:
            if not isinstance(given := json.loads(after), list):
                raise TypeError
            last = [literal(_fitted(v, c.type), c.type) for v, c in zip(given, order, strict=True)]
        except (TypeError, ValueError, OverflowError, RecursionError):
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


def _fitted(value: Any, kind: Any) -> Any:
    """A part of a cursor, if a column of that type can hold it."""
    if isinstance(kind, LargeBinary):
        return bytes.fromhex(value)
    if isinstance(kind, Integer):
        most = _INT64 if isinstance(kind, BigInteger) else INT32
        fits = type(value) is int and abs(value) <= most
    elif kind.python_type is str:
        fits = type(value) is str and printable(value) == value
    else:
        fits = type(value) in (int, float) and math.isfinite(value := float(value))
    if not fits:
        raise ValueError
    return value


@overload
def moment(seconds: float) -> datetime: ...
@overload
def moment(seconds: None) -> None: ...
def moment(seconds: float | None) -> datetime | None:
    """A stored time as a datetime in UTC. One beyond the calendar is shown as its nearer end."""
    try:
        return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
    except (ValueError, OverflowError, OSError):
        return _EARLIEST if seconds is not None and seconds < 0 else _LATEST


def stamp(at: datetime) -> str:
    return f"{at.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def instant(at: object, what: str) -> float:
    """A time that a user gave, as it is stored."""
    if not isinstance(at, datetime) or at.utcoffset() is None:
        raise UsageError(f"{what} must be a datetime with a time zone.")
    if not _EARLIEST < moment(at.timestamp()) < _LATEST:
        raise UsageError(f"{what} must lie after the start of year 1 and before the end of 9999.")
    return at.timestamp()


def seconds(span: timedelta | float, what: str) -> float:
    """A span that a user gave as a timedelta or in seconds."""
    value = span.total_seconds() if isinstance(span, timedelta) else span
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not 0 <= value < _LONGEST_SPAN:
        raise UsageError(
            f"{what} must be a timedelta or seconds, from 0 to less than 1e11 s (about 3,000 "
            f"years): got {quoted(span)}."
        )
    return float(value)


def positive(number: object, what: str, most: int = 10**15 - 1) -> int:
    if isinstance(number, bool) or not isinstance(number, int) or not 0 < number <= most:
        raise UsageError(
            f"{what} must be a positive whole number, at most {most:,}, not {quoted(number)}."
        )
    return number


def ordinal(number: Any, what: str) -> int:
    """A number to compare with an `Integer` column. No row lies beyond what this is cut to."""
    try:
        if abs(whole := int(number)) <= _INT64:
            return max(-INT32, min(whole, INT32))
    except (TypeError, ValueError, OverflowError):
        pass
    raise UsageError(f"{what} must be a whole number within ±{_INT64:,}, not {quoted(number)}.")


def quoted(given: object) -> str:
    """For an error. Python refuses to write out a huge integer."""
    is_huge = isinstance(given, int) and given.bit_length() > 256
    return "a number of more than 70 digits" if is_huge else repr(given)[:200]


def member(kind: type[E], value: str, what: str) -> E:
    """The member of `kind` that a user named."""
    try:
        return kind(value)
    except ValueError:
        raise UsageError(f"{what} must be one of {', '.join(kind)}; got {value!r}.") from None
