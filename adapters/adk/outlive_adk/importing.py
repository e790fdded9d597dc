"""What `outlive import adk` copies from `DatabaseSessionService` and `SqliteSessionService`.

It reads the current and the legacy schema. Each session is copied in one transaction, with its
events in the order that ADK's service gives them. App and user state are copied too, and a key that
has changed on both sides is reported and left as it is. Artifacts are not copied.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple, Self

from google.adk.sessions import BaseSessionService, Session
from google.adk.sessions.base_session_service import GetSessionConfig

from outlive import Ledger
from outlive.adapter import ImportConflict, Source, SourceError
from outlive.history.sessions import Scope, SessionChanged, State
from outlive.history.threads import ThreadRef
from outlive_adk import encoding, private
from outlive_adk.history import OutliveSessionService, to_entry


class Unit(NamedTuple):
    """A session, or the state that the sessions of an app or a user share."""

    scope: Scope
    app: str
    user: str = ""
    session: str = ""

    def __str__(self) -> str:
        if self.scope is Scope.APP:
            return f"state of app {self.app!r}"
        what = "state" if self.scope is Scope.USER else f"session {self.session!r}"
        return f"{what} of user {self.user!r} in app {self.app!r}"


class Importer:
    """Copies each session in one transaction. The kind of store is told from its tables."""

    options: Sequence[str] = ()

    def __init__(self, source: Source, stock: BaseSessionService, ledger: Ledger) -> None:
        self._source = source
        self._stock = stock
        self._service = OutliveSessionService(ledger)
        self._a_session_of: dict[str, Unit] = {}

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, source: Source, ledger: Ledger) -> AsyncIterator[Self]:
        tables = "sessions", "events", "app_states", "user_states"
        await asyncio.to_thread(source.require, "an ADK session database", *tables)
        legacy = "event_data" not in await asyncio.to_thread(source.columns, "events")
        versioned = await asyncio.to_thread(source.columns, "adk_internal_metadata")
        if source.path and not legacy and not versioned:
            from google.adk.sessions.sqlite_session_service import SqliteSessionService

            yield cls(source, SqliteSessionService(str(source.path)), ledger)
            return

        from google.adk.sessions.database_session_service import DatabaseSessionService

        if source.path:
            stock = DatabaseSessionService(source.url("aiosqlite"))
        else:
            read_only = {"postgresql_readonly": True}
            stock = DatabaseSessionService(source.url("psycopg"), execution_options=read_only)
            private.skip_table_setup(stock, legacy=legacy)
        async with stock:
            yield cls(source, stock, ledger)

    async def threads(self) -> Sequence[Unit]:
        # ADK's API lists neither apps nor users.
        apps = await self._distinct("app_states", "app_name")
        users = await self._distinct("user_states", "app_name", "user_id")
        found = await self._distinct("sessions", "app_name", "user_id", "id")
        sessions = [Unit(Scope.SESSION, *row) for row in found]
        self._a_session_of = {unit.app: unit for unit in sessions}
        shared = [Unit(Scope.APP, *row) for row in apps] + [Unit(Scope.USER, *row) for row in users]
        return shared + sessions

    async def copy(self, unit: Unit, /) -> bool:
        sessions, ref = self._service._sessions, self._ref(unit)
        try:
            if unit.scope is not Scope.SESSION:
                shared = await self._shared_state(unit)
                return bool(shared) and await sessions.adopt_shared.aio(ref, shared)
            theirs = await self._session(unit)
            entries = [to_entry(event) for event in theirs.events]
            own = _state_in(Scope.SESSION, theirs)
            return await sessions.adopt.aio(ref, entries, own, theirs.last_update_time)
        except SessionChanged as error:
            raise ImportConflict(f"{error} Nothing was copied over it.") from None

    async def compare(self, unit: Unit, /) -> str | None:
        if unit.scope is Scope.SESSION:
            theirs = await self._session(unit)
            if difference := await self._compare_events(theirs):
                return difference
            state = _state_in(Scope.SESSION, theirs)
        else:
            state = await self._shared_state(unit)
        lacking = await self._service._sessions.lacking.aio(self._ref(unit), state)
        return f"The state differs in {', '.join(map(repr, lacking))}." if lacking else None

    async def _compare_events(self, theirs: Session) -> str | None:
        ours = await self._service.get_session(
            app_name=theirs.app_name, user_id=theirs.user_id, session_id=theirs.id
        )
        if ours is None or ours.id != theirs.id:
            return "The ledger does not have this session."
        if len(ours.events) < len(theirs.events):
            return f"The ledger has {len(ours.events)} of its {len(theirs.events)} events."
        for our, their in zip(ours.events, theirs.events, strict=False):
            if to_entry(our).content != to_entry(their).content:
                return f"Event {their.id!r} is not the same in the ledger."
        return None

    def _ref(self, unit: Unit) -> ThreadRef:
        return self._service._sessions.ref(unit.app, unit.user, unit.session)

    async def _session(self, unit: Unit, config: GetSessionConfig | None = None) -> Session:
        session = await self._stock.get_session(
            app_name=unit.app, user_id=unit.user, session_id=unit.session, config=config
        )
        if session is None:
            raise SourceError("It was deleted from the source during the import. Run it again.")
        return session

    async def _shared_state(self, unit: Unit) -> State:
        if unit.scope is Scope.USER:
            found = await self._stock.get_user_state(app_name=unit.app, user_id=unit.user)
        elif session := self._a_session_of.get(unit.app):
            no_events = GetSessionConfig(num_recent_events=0)
            return _state_in(Scope.APP, await self._session(session, no_events))
        else:
            found = await self._state_of_app_without_sessions(unit.app)
        return {(unit.scope, name): value for name, value in found.items()}

    async def _state_of_app_without_sessions(self, app: str) -> Any:
        """Read from the table, since ADK's API shows an app's state only through a session."""
        if engine := getattr(self._stock, "db_engine", None):
            async with engine.connect() as connection:
                result = await connection.exec_driver_sql("SELECT app_name, state FROM app_states")
                rows = result.all()
        else:
            rows = await self._distinct("app_states", "app_name", "state")
        stored = dict(rows)[app]
        return json.loads(stored) if isinstance(stored, str) else stored

    async def _distinct(self, table: str, *columns: str) -> list[Any]:
        return await asyncio.to_thread(self._source.distinct, table, *columns)


def _state_in(wanted: Scope, session: Session) -> State:
    scoped = encoding.to_scoped(session.state, "state")
    return {key: value for key, value in scoped.items() if key[0] is wanted}
