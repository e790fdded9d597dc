"""The ledger: one object through which every record is reached."""

import copy
from datetime import timedelta
from typing import Self, TypeAlias

from outlive.db import Store
from outlive.db.database import Database
from outlive.db.location import Location, SqliteFile, Target, locate
from outlive.errors import UsageError
from outlive.flow import Flow, call, operation
from outlive.names import MAX_TENANT, check_name
from outlive.records import seconds


class Ledger:
    """Keeps what an agent must not lose. It connects on first use, and serves any thread or loop.

    Args:
        database: A file path, a URL or a SQLAlchemy engine. By default `$OUTLIVE_URL`, else
            `./outlive.db`.
        keys: The keys that sign and encrypt tokens. By default `$OUTLIVE_KEYS`.
        lease: How long after its last heartbeat a process counts as gone.
        timeout: How long an operation waits for a locked or restarting database.
    """

    def __init__(
        self,
        database: Target = None,
        *,
        keys: object = None,
        lease: timedelta | float = 15,
        timeout: timedelta | float = 30,
    ) -> None:
        if seconds(lease, "lease") == 0:
            raise UsageError("lease must be longer than zero.")
        self.store = Store(
            Database(
                locate(database), lease=seconds(lease, "lease"), timeout=seconds(timeout, "timeout")
            )
        )
        self.keys = keys

    @property
    def tenant(self) -> str:
        """The tenant of this view. Inside a run, a ledger that was not scoped has the run's."""
        return self.store.tenant

    def scoped(self, tenant: str) -> Self:
        """A view that sees one tenant only. It shares this ledger's connections."""
        view = copy.copy(self)
        view.store = Store(self.store.database, check_name(tenant, "tenant", limit=MAX_TENANT))
        return view

    @operation
    def close(self) -> Flow[None]:
        """Finish pending writes and disconnect. A later call connects again."""
        yield from call(self.store.database.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close.aio()

    def __deepcopy__(self, memo: object) -> Self:
        """Frameworks copy their configuration; a copy must reach the same connections."""
        return self

    def __repr__(self) -> str:
        scope = f".scoped({self.store.own_tenant!r})" if self.store.own_tenant else ""
        return f"Ledger({str(self.store.database.location)!r}){scope}"


LedgerLike: TypeAlias = Ledger | Target

_shared: dict[Location, Ledger] = {}


def as_ledger(given: LedgerLike) -> Ledger:
    """`given` if it is a ledger, or else this process's one ledger for that database.

    Stores are often made for each request, and must not open connections each time.
    """
    if isinstance(given, Ledger):
        return given
    location = locate(given)
    if location == SqliteFile(None):
        return Ledger(given)
    return _shared.get(location) or _shared.setdefault(location, Ledger(given))
