"""Moving in from the SDK's `SQLiteSession` and `SQLAlchemySession`."""

import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Self, TypeAlias

from agents import SQLiteSession, TResponseInputItem

from outlive import ConfigurationError, Ledger
from outlive.adapter import ImportConflict, Source, SourceError
from outlive_openai_agents.history import OutliveSession

_Items: TypeAlias = list[TResponseInputItem]
_Reader: TypeAlias = Callable[[str], Awaitable[_Items]]

_TABLES = {"sessions_table": "agent_sessions", "messages_table": "agent_messages"}
_BRANCHES = "message_structure"  # where `AdvancedSQLiteSession` keeps them


class Importer:
    """Copies each session in one transaction. Items are copied as they are, encrypted or not."""

    options: Sequence[str] = tuple(_TABLES)

    def __init__(self, ledger: Ledger, read: _Reader, ids: list[str], branched: set[str]) -> None:
        self._ledger = ledger
        self._read = read
        self._ids = ids
        self._branched = branched

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, source: Source, ledger: Ledger) -> AsyncIterator[Self]:
        sessions, messages = (source.options.get(name, table) for name, table in _TABLES.items())
        source.require("a session store of the OpenAI Agents SDK", sessions, messages)
        ids = [session_id for (session_id,) in source.distinct(messages, "session_id")]
        branches = []
        if "branch_id" in source.columns(_BRANCHES):
            branches = source.distinct(_BRANCHES, "session_id", "branch_id")
        branched = {session_id for session_id, branch in branches if branch != "main"}
        async with (_sqlite if source.path else _postgres)(source, sessions, messages) as read:
            yield cls(ledger, read, ids, branched)

    async def threads(self) -> Sequence[str]:
        return self._ids

    async def copy(self, session_id: str, /) -> bool:
        if session_id in self._branched:
            raise SourceError(
                "It has branches, which an OutliveSession does not. Read the one that you want "
                "from AdvancedSQLiteSession, and pass its items to add_items."
            )
        session = OutliveSession(session_id, self._ledger)
        theirs, ours = await self._read(session_id), await session.get_items()
        if difference := _first_difference(theirs, ours):
            raise ImportConflict(f"The ledger already has this session, and {difference}.")
        if len(ours) >= len(theirs):
            return False
        if not await session._transcript.append_after.aio(len(ours), theirs[len(ours) :]):
            raise ImportConflict("The ledger's session has been changed since it was imported.")
        return True

    async def compare(self, session_id: str, /) -> str | None:
        theirs = await self._read(session_id)
        ours = await OutliveSession(session_id, self._ledger).get_items()
        if len(ours) < len(theirs):
            return f"the ledger has {len(ours)} of its {len(theirs)} items"
        return _first_difference(theirs, ours)


def _first_difference(theirs: _Items, ours: _Items) -> str | None:
    for number, (left, right) in enumerate(zip(theirs, ours, strict=False), 1):
        # As text, NaN equals itself and 1 differs from True.
        if json.dumps(left, sort_keys=True) != json.dumps(right, sort_keys=True, default=repr):
            return f"item {number} differs"
    return None


@contextlib.asynccontextmanager
async def _sqlite(source: Source, sessions: str, messages: str) -> AsyncIterator[_Reader]:
    """Both stock stores have the same tables, and this one needs no further driver."""

    async def read(session_id: str) -> _Items:
        session = SQLiteSession(session_id, str(source.path), sessions, messages)
        with contextlib.closing(session):
            return await session.get_items()

    yield read


@contextlib.asynccontextmanager
async def _postgres(source: Source, sessions: str, messages: str) -> AsyncIterator[_Reader]:
    try:
        from agents.extensions.memory.sqlalchemy_session import SQLAlchemySession
    except ImportError as error:
        raise ConfigurationError(
            f"SQLAlchemySession cannot be loaded ({error}): pip install 'openai-agents[sqlalchemy]'"
        ) from None
    engine = SQLAlchemySession.from_url("", url=source.url("psycopg")).engine

    async def read(session_id: str) -> _Items:
        return await SQLAlchemySession(
            session_id, engine=engine, sessions_table=sessions, messages_table=messages
        ).get_items()

    try:
        yield read
    finally:
        await engine.dispose()
