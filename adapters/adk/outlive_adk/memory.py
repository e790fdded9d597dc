"""ADK's memory service, and the ready-made memory tools."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

from google.adk.events import Event
from google.adk.memory import BaseMemoryService
from google.adk.memory.base_memory_service import SearchMemoryResponse
from google.adk.memory.memory_entry import MemoryEntry
from google.adk.sessions import Session
from google.adk.tools.tool_context import ToolContext
from google.genai import types

from outlive import UsageError
from outlive.adapter import (
    LedgerLike,
    ThreadRef,
    as_ledger,
    check_name,
    flow,
    harmless,
    has_revoked,
    store_of,
    thread_of_runs,
)
from outlive.adapter.memory import (
    FORGET_MEMORY,
    MAX_SPACE,
    RECALL_MEMORIES,
    STORE_MEMORY,
    Change,
    Found,
    Library,
    MemoryTools,
    Shelf,
    Toolkit,
    check_limit,
    line_of,
)
from outlive_adk.history import FRAMEWORK, OutliveSessionService
from outlive_adk.session_memories import conversation_of, draft_of
from outlive_adk.withholding import shown_of


class OutliveMemoryService(BaseMemoryService):
    """ADK's long-term memory, in the ledger. Pass it as a runner's `memory_service`.

    `add_session_to_memory` and `add_events_to_memory` make a memory of each event that has text,
    once. Thoughts are left out, and rewound events are removed. An event that was stored earlier
    and is merely missing from the session stays, so a session that was loaded with
    `num_recent_events` loses nothing.

    Args:
        ledger: A `Ledger`, or whatever `Ledger()` takes.
        space: Where memories are kept. By default each app has its own, `"adk:<app_name>"`. Give
            `"default"` to share them with `ledger.memory`, the memory tools and other frameworks,
            as the service that `durable` sets up does.
        limit: How many memories a search returns.
    """

    def __init__(
        self, ledger: LedgerLike = None, *, space: str | None = None, limit: int = 10
    ) -> None:
        self.ledger = as_ledger(ledger)
        self.space = None if space is None else check_name(space, "space", limit=MAX_SPACE)
        self.limit = check_limit(limit)
        self._library = Library(store_of(self.ledger))

    def _shelf(self, app_name: str, user_id: str) -> Shelf:
        return self._library.shelf(self.space or f"adk:{app_name}", user_id)

    async def add_session_to_memory(self, session: Session) -> None:
        await self.add_events_to_memory(
            app_name=session.app_name,
            user_id=session.user_id,
            events=session.events,
            session_id=session.id,
        )

    async def add_events_to_memory(
        self,
        *,
        app_name: str,
        user_id: str,
        events: Sequence[Event],
        session_id: str | None = None,
        custom_metadata: Mapping[str, object] | None = None,
    ) -> None:
        """`custom_metadata` is kept with each memory. Its `"ttl"` is a timedelta or seconds."""
        session_id, thread, events = session_id or None, None, list(events)
        line = None
        if session_id is not None:
            store = store_of(self.ledger)
            thread = await flow.arun(thread_of_runs(store, app_name, user_id, session_id))
            given = Session(id=session_id, app_name=app_name, user_id=user_id, events=events)
            events = await self._shown(given, thread)
            ref = ThreadRef(store.tenant, FRAMEWORK, session_id, user_id, app_name)
            line = await flow.arun(line_of(store, ref, thread))
        conversation = conversation_of(app_name, session_id, line, events, custom_metadata)
        await flow.arun(
            self._library.take_in(self._shelf(app_name, user_id), conversation, runs_of=thread)
        )

    async def _shown(self, given: Session, thread: str) -> list[Event]:
        """A part of a session is judged within the whole, which says what went before it."""
        store = store_of(self.ledger)
        if not await flow.arun(has_revoked(store, thread)):
            return given.events
        whole = await OutliveSessionService(self.ledger).get_session(
            app_name=given.app_name, user_id=given.user_id, session_id=given.id
        )
        stored = whole.events if whole else []
        ids = {event.id for event in stored}
        events = [*stored, *(event for event in given.events if event.id not in ids)]
        shown = await shown_of(store, thread, given.model_copy(update={"events": events}))
        changed = {old.id: new for old, new in zip(events, shown, strict=True) if old is not new}
        return [changed.get(event.id, event) for event in given.events]

    async def add_memory(
        self,
        *,
        app_name: str,
        user_id: str,
        memories: Sequence[MemoryEntry],
        custom_metadata: Mapping[str, object] | None = None,
    ) -> None:
        """An entry's `id` is its ref: adding that again replaces it.

        `custom_metadata` is kept, and its `"ttl"` is the memory's lifetime.
        """
        shelf, changes = self._shelf(app_name, user_id), []
        for entry in memories:
            when = None
            with contextlib.suppress(ValueError):  # ADK allows a timestamp in any form
                when = datetime.fromisoformat(entry.timestamp or "")
            about = {"author": entry.author, "timestamp": entry.timestamp}
            metadata = {**(custom_metadata or {}), **entry.custom_metadata}
            draft = draft_of(entry.content, entry.id or None, None, when, about, metadata)
            if draft is None:
                raise UsageError("A memory needs some text, or no search could find it.")
            changes.append(Change.put(shelf, draft))
        await flow.arun(self._library.write(changes))

    async def search_memory(
        self, *, app_name: str, user_id: str, query: str
    ) -> SearchMemoryResponse:
        shelf = self._shelf(app_name, user_id)
        best = await flow.arun(self._library.search(shelf, query, limit=self.limit))
        return SearchMemoryResponse(memories=[_entry(found) for found in best])

    async def delete_memory(
        self, *, app_name: str, user_id: str, memory_id: str | None = None
    ) -> None:
        """An event that is deleted stays out when its session is added again."""
        if memory_id:
            await flow.arun(self._library.forget_named(self._shelf(app_name, user_id), memory_id))


def _entry(found: Found) -> MemoryEntry:
    memory, native = found.memory, found.native.get("adk", {})
    when = (memory.happened_at or memory.updated_at).astimezone().replace(tzinfo=None)
    parts = native.get("parts", [{"text": memory.text}])
    return MemoryEntry(
        id=native.get("id", found.name),
        content=types.Content.model_validate({"role": native.get("role"), "parts": parts}),
        author=native.get("author"),
        timestamp=native.get("timestamp", when.isoformat()),
        custom_metadata={str(key): value for key, value in memory.metadata.items()},
    )


def _tools(toolkit: Toolkit) -> list[Callable[..., Any]]:
    async def store_memory(
        text: str, tool_context: ToolContext, category: str = "", ref: str = ""
    ) -> str:
        user, thread = tool_context.user_id, tool_context.session.id
        return await toolkit.store.aio(text, category, ref, tool_context, user, thread)

    async def recall_memories(query: str, tool_context: ToolContext) -> str:
        return await toolkit.recall.aio(query, tool_context, tool_context.user_id)

    async def forget_memory(ref: str, tool_context: ToolContext, correction: str = "") -> str:
        user, thread = tool_context.user_id, tool_context.session.id
        return await toolkit.forget.aio(ref, correction, tool_context, user, thread)

    store_memory.__doc__, recall_memories.__doc__ = STORE_MEMORY, RECALL_MEMORIES
    forget_memory.__doc__ = FORGET_MEMORY
    offered: list[Any] = [
        store_memory,
        recall_memories,
        *([forget_memory] if toolkit.forgets else []),
    ]
    return [harmless(one) for one in offered]


memory_tools = MemoryTools(_tools)
"""`store_memory` and `recall_memories`, to go in an agent's `tools=[*memory_tools]`.

Call it to get them with [other settings][outlive.memory.tools]. Their context is the
`ToolContext`, whose `user_id` is the user outside a durable run.
"""
