"""`ledger.usage`: model calls and the application's own charges, each counted once."""

from datetime import datetime
from decimal import Decimal
from typing import Any

from sqlalchemy import func, select

from outlive.base.flow import Flow, operation
from outlive.base.names import check_name, check_optional_name, digest, user_key
from outlive.db import Row, Store, Tx
from outlive.db.records import PAGE_SIZE, Page, moment, read_page
from outlive.errors import UsageError
from outlive.kernel.attempt import current_attempt
from outlive.runs.family import tree_of
from outlive.runs.tables import run_key
from outlive.usage import budgets
from outlive.usage.model import UsageEntry, UsageTotal, micros_of
from outlive.usage.tables import usage

_COUNTS = "model_calls", "input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens"


class Usage:
    """What runs have used: model calls with their tokens, and charges of your own.

    Each recorded model call and each charge is counted once, however often its run is replayed. A
    total is summed from its entries, so the two always agree. A [`Budget`][outlive.Budget] bounds a
    run's usage.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    @operation
    def charge(
        self,
        name: str,
        amount: Decimal | int | float | str,
        *,
        key: str | None = None,
        user: str | None = None,
    ) -> Flow[UsageEntry]:
        """Add a charge in a unit of your own, to six decimal places: `charge("sms", "0.07")`.

        Inside a run it belongs to that run and its user, and a replay adds nothing. Outside one,
        `key` is required, and is what makes a repeat harmless.
        """
        tenant, attempt = self._store.tenant, current_attempt()
        micros = micros_of(amount, "A charge")
        check_name(name, "name")
        user = check_optional_name(user, "user") or (attempt.user if attempt else None)
        if key is not None:
            row_key = digest("charge", tenant, check_name(key, "key"))
        elif attempt is not None:
            place = attempt.require_place("A charge without key=").key("charge", name, str(micros))
            row_key = digest("charge", tenant, attempt.key.hex(), place)
        else:
            raise UsageError("Outside a run a charge needs key=, so that a retry counts it once.")

        def add(tx: Tx) -> Row:
            is_new = tx.insert(
                usage,
                "ignore",
                key=row_key,
                tenant=tenant,
                run_id=attempt and attempt.run_id,
                run=attempt and attempt.key,
                user_id=user,
                user_key=user_key(tenant, user),
                name=name,
                model_calls=0,
                input_tokens=0,
                output_tokens=0,
                micros=micros,
                created_at=tx.now,
            )
            if is_new and attempt is not None:
                budgets.spend(tx, attempt.row, micros=micros)
            return tx.get(usage, key=row_key)

        row = yield from self._store.write(add)
        if (row.name, row.micros) != (name, micros) or len({row.user_id, user} - {None}) > 1:
            raise UsageError(f"The key {key!r} belongs to another charge. Nothing was added.")
        return _entry(row)

    @operation
    def total(
        self,
        *,
        run_id: str | None = None,
        children: bool = True,
        user: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Flow[UsageTotal]:
        """The sum of what `list` gives for the same filters: by default, the whole tenant's."""
        sums = select(*(func.sum(usage.c[name]).label(name) for name in (*_COUNTS, "micros")))
        query = sums.where(*self._filters(run_id, children, user, since, until))
        row = yield from self._store.read(lambda tx: tx.first(query), single=True)
        return UsageTotal(**_counts(row))

    @operation
    def list(
        self,
        *,
        run_id: str | None = None,
        children: bool = True,
        user: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int = PAGE_SIZE,
        after: str | None = None,
    ) -> Flow[Page[UsageEntry]]:
        """Model calls and charges, oldest first.

        A run's include those of its descendants, unless `children=False`. `since` and `until` need
        a time zone.
        """
        query = select(usage).where(*self._filters(run_id, children, user, since, until))
        order = [usage.c.created_at, usage.c.key]
        return self._store.read(
            lambda tx: read_page(tx, query, order, _entry, limit=limit, after=after)
        )

    def _filters(
        self,
        run_id: str | None,
        children: bool,
        user: str | None,
        since: datetime | None,
        until: datetime | None,
    ) -> tuple[Any, ...]:
        tenant = self._store.tenant
        given = [time for time in (since, until) if time is not None]
        if not all(isinstance(time, datetime) and time.tzinfo for time in given):
            raise UsageError("since= and until= take a datetime, and need a time zone.")
        filters = (
            # The other keys hold their tenant, whose index must not be preferred to theirs.
            usage.c.tenant == tenant if run_id is None and user is None else None,
            None if run_id is None else _of_run(run_key(tenant, run_id), children),
            None
            if user is None
            else usage.c.user_key == user_key(tenant, check_name(user, "user")),
            None if since is None else usage.c.created_at >= since.timestamp(),
            None if until is None else usage.c.created_at < until.timestamp(),
        )
        return tuple(found for found in filters if found is not None)


def _of_run(run: bytes, children: bool) -> Any:
    return usage.c.run.in_(select(tree_of(run).c.key)) if children else usage.c.run == run


def _counts(row: Row) -> dict[str, Any]:
    counts: dict[str, Any] = {name: int(getattr(row, name) or 0) for name in _COUNTS}
    return counts | {"amount": Decimal(int(row.micros or 0)) / 10**6}


def _entry(row: Row) -> UsageEntry:
    return UsageEntry(
        name=row.name,
        run_id=row.run_id,
        user=row.user_id,
        at=moment(row.created_at),
        **_counts(row),
    )
