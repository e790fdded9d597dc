"""`ledger.usage`: model calls and the application's own charges, each counted once."""

from datetime import datetime
from decimal import Decimal, InvalidOperation
from typing import Any

from sqlalchemy import func, select

from outlive.base.flow import Flow, operation
from outlive.base.names import check_name, check_optional_name, digest, user_key
from outlive.db import Row, Store, Tx
from outlive.db.records import PAGE_SIZE, Page, moment, read_page
from outlive.errors import UsageError
from outlive.kernel.attempt import current_attempt
from outlive.runs.tables import run_key
from outlive.usage.model import UsageEntry, UsageTotal
from outlive.usage.tables import usage

_COUNTS = usage.c["model_calls", "input_tokens", "output_tokens", "micros"]


class Usage:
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
        """Add a charge, to six decimal places.

        Inside a run it belongs to that run and its user, and a replay adds nothing. Outside one,
        `key` is what makes a repeat harmless.
        """
        tenant, attempt, micros = self._store.tenant, current_attempt(), _micros(amount)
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
            tx.insert(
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
        user: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Flow[UsageTotal]:
        """The sum of what `list` gives for the same filters: by default, the whole tenant's."""
        sums = select(*(func.coalesce(func.sum(column), 0) for column in _COUNTS))
        query = sums.where(*self._filters(run_id, user, since, until))
        (row,) = yield from self._store.read(lambda tx: tx.tuples(query), single=True)
        return UsageTotal(**_counts(*map(int, row)))

    @operation
    def list(
        self,
        *,
        run_id: str | None = None,
        user: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int = PAGE_SIZE,
        after: str | None = None,
    ) -> Flow[Page[UsageEntry]]:
        query = select(usage).where(*self._filters(run_id, user, since, until))
        order = [usage.c.created_at, usage.c.key]
        return self._store.read(
            lambda tx: read_page(tx, query, order, _entry, limit=limit, after=after)
        )

    def _filters(
        self, run_id: str | None, user: str | None, since: datetime | None, until: datetime | None
    ) -> tuple[Any, ...]:
        tenant = self._store.tenant
        if any(time is not None and time.tzinfo is None for time in (since, until)):
            raise UsageError("since= and until= need a time zone.")
        filters = (
            usage.c.tenant == tenant,
            None if run_id is None else usage.c.run == run_key(tenant, run_id),
            None
            if user is None
            else usage.c.user_key == user_key(tenant, check_name(user, "user")),
            None if since is None else usage.c.created_at >= since.timestamp(),
            None if until is None else usage.c.created_at < until.timestamp(),
        )
        return tuple(found for found in filters if found is not None)


def _micros(amount: Decimal | int | float | str) -> int:
    try:
        micros = Decimal(str(amount)).scaleb(6)
        if micros == micros.to_integral_value() and abs(micros) < 10**18:
            return int(micros)
    except InvalidOperation:
        pass
    raise UsageError(f"A charge is a number with at most six decimal places, not {amount!r}.")


def _counts(model_calls: int, input_tokens: int, output_tokens: int, micros: int) -> dict[str, Any]:
    return {
        "model_calls": model_calls,
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "amount": Decimal(micros) / 10**6,
    }


def _entry(row: Row) -> UsageEntry:
    counts = _counts(row.model_calls, row.input_tokens, row.output_tokens, row.micros)
    return UsageEntry(
        name=row.name, run_id=row.run_id, user=row.user_id, at=moment(row.created_at), **counts
    )
