"""ADK's session service on a ledger."""

import asyncio
import functools
import re
import weakref
from collections.abc import Coroutine
from typing import Any, Self, TypeVar

from google.adk.errors import StaleSessionError
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event
from google.adk.platform import time as platform_time
from google.adk.platform import uuid as platform_uuid
from google.adk.sessions import BaseSessionService, Session, State
from google.adk.sessions.base_session_service import GetSessionConfig, ListSessionsResponse

from outlive import OutliveError, Page
from outlive.adapter import PAGE_SIZE, LedgerLike, as_ledger, delete_stored, flow, store_of
from outlive.history import sessions
from outlive.history.sessions import Entry, Sessions, StoredSession
from outlive.history.threads import ThreadRef
from outlive_adk import earlier_state, encoding, private
from outlive_adk.messages import message_id_of

T = TypeVar("T")

FRAMEWORK = "adk"

ANONYMOUS = "user"
"""ADK needs a user id. This is the one that its command line gives."""


class SessionExists(AlreadyExistsError, OutliveError):
    """ADK's error for a duplicate id."""


class SessionNotFound(SessionNotFoundError, OutliveError):
    """ADK's error for an append to a session that does not exist."""


class StaleSession(StaleSessionError, OutliveError):
    """ADK's error for an append through a handle that another writer has overtaken."""


# Appends through one handle take turns, since each needs the revision that the last one left.
_turns: weakref.WeakValueDictionary[tuple[int, int], asyncio.Lock] = weakref.WeakValueDictionary()


class OutliveSessionService(BaseSessionService):
    """Stands in for `DatabaseSessionService`, and implements all of `BaseSessionService`.

    An append is on disk when it returns, and `append_events` stores all of its events and their
    state, or none. `append_event` goes through `append_events`, so a subclass needs to override
    only that. Listing makes no query per session.

    State comes back in the JSON form that ADK's databases give it: dates, `Decimal`s and bytes as
    strings. A value with no JSON form, such as a function, is stored as its text, and ADK logs a
    warning.

    It raises ADK's `AlreadyExistsError`, `SessionNotFoundError` and `StaleSessionError`, as
    subclasses that are also `OutliveError`s. It also refuses these, storing nothing and leaving the
    session object as it was:

    - An event or a value in state of more than 128 MiB, with `UnstorableValue`.
    - A value in an event that pydantic cannot write as JSON, with an `UnstorableValue` that gives
      the path to it.
    - An app name, user id or session id of more than 1,024 characters, or with a NUL or a lone
      surrogate, with `UsageError`.

    Args:
        ledger: A `Ledger`, or whatever `Ledger()` takes. `ledger.scoped("acme")` gives a tenant its
            own sessions, and its own `app:` and `user:` state.
    """

    _hosted = False
    """ADK's command line built it, so the runner that uses it is not the application's."""

    def __init__(self, ledger: LedgerLike = None) -> None:
        self.ledger = as_ledger(ledger)
        self._sessions = Sessions(store_of(self.ledger), FRAMEWORK)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # As in ADK's own services: a batch must not slip past an override of `append_event`.
        if "append_event" in vars(cls) and cls.append_events is OutliveSessionService.append_events:
            cls.append_events = BaseSessionService.append_events  # type: ignore[method-assign]

    async def create_session(
        self,
        *,
        app_name: str,
        user_id: str,
        state: dict[str, Any] | None = None,
        session_id: str | None = None,
    ) -> Session:
        given = self._sessions.ref(app_name, user_id, session_id or "").name.strip()
        ref = self._sessions.ref(app_name, user_id, given or platform_uuid.new_uuid())
        initial = encoding.to_scoped(state or {}, "state")
        try:
            stored = await self._sessions.create.aio(ref, initial, platform_time.get_time())
        except sessions.SessionExists as error:
            raise SessionExists(str(error)) from None
        return to_session(app_name, stored)

    async def get_session(
        self,
        *,
        app_name: str,
        user_id: str,
        session_id: str,
        config: GetSessionConfig | None = None,
    ) -> Session | None:
        last = config.num_recent_events if config else None
        since = config.after_timestamp if config else None
        for ref in self._spellings(app_name, user_id, session_id):
            if stored := await self._sessions.load.aio(ref, last=last, since=since):
                return to_session(app_name, stored)
        return None

    async def list_sessions(
        self, *, app_name: str, user_id: str | None = None
    ) -> ListSessionsResponse:
        found = await self._sessions.list.aio(app_name, user_id, limit=None)
        return ListSessionsResponse(sessions=[to_session(app_name, one) for one in found])

    async def list_sessions_page(
        self,
        *,
        app_name: str,
        user_id: str | None = None,
        limit: int = PAGE_SIZE,
        after: str | None = None,
    ) -> Page[Session]:
        """`list_sessions` a page at a time, oldest update first.

        Pass the page's `cursor` as `after=` for the next.
        """
        page = await self._sessions.list.aio(app_name, user_id, limit=limit, after=after)
        return Page((to_session(app_name, one) for one in page), page.cursor)

    async def delete_session(self, *, app_name: str, user_id: str, session_id: str) -> None:
        """Delete the session with its runs, as `ledger.threads.delete` does.

        As in ADK, its artifacts and the shared state stay. So do the runs of another app or user
        that has a session of this id.
        """
        for ref in self._spellings(app_name, user_id, session_id):
            stored = await self._sessions.load.aio(ref)
            pick = functools.partial(_own_runs, ref, stored.items if stored else [])
            delete = functools.partial(delete_stored, thread=ref, pick=pick, keep_artifacts=True)
            await flow.arun(self._sessions.store.write(delete))
            if stored:
                return

    async def get_user_state(self, *, app_name: str, user_id: str) -> dict[str, Any]:
        return await self._sessions.user_state.aio(app_name, user_id)

    async def append_event(self, session: Session, event: Event) -> Event:
        if type(self).append_events is BaseSessionService.append_events:
            return (await OutliveSessionService.append_events(self, session, [event]))[0]
        return (await self.append_events(session, [event]))[0]

    async def append_events(self, session: Session, events: list[Event]) -> list[Event]:
        events = list(events)
        if whole := [event for event in events if not event.partial]:
            for rewind in (event for event in whole if event.actions.rewind_before_invocation_id):
                ref = self._sessions.ref(session.app_name, session.user_id, session.id)
                initial = encoding.from_scoped(await self._sessions.initial.aio(ref))
                earlier_state.keep_initial(rewind, session.events, initial)
            entries = [to_entry(event) for event in whole]
            handle = id(asyncio.get_running_loop()), id(session)
            async with _turns.setdefault(handle, asyncio.Lock()):
                # After a cancellation the runner appends again, so the handle must keep up.
                await _to_the_end(self._store(session, whole, entries))
        return events

    async def _store(self, session: Session, events: list[Event], entries: list[Entry]) -> None:
        ref = self._sessions.ref(session.app_name, session.user_id, session.id)
        held = private.revision_of(session)
        if held is None:
            held = await self._infer_revision(ref, session)
        try:
            appended = await self._sessions.append.aio(ref, held, entries)
        except sessions.SessionMissing as error:
            raise SessionNotFound(str(error)) from None
        except sessions.SessionChanged as error:
            raise StaleSession(str(error)) from None
        private.set_revision(session, appended.revision)
        for event, added in zip(events, appended.added, strict=True):
            if added:
                await BaseSessionService.append_event(self, session, event)
                session.last_update_time = event.timestamp

    async def _infer_revision(self, ref: ThreadRef, session: Session) -> int:
        """The revision of a handle that was built by hand or from JSON; -1 if it is behind."""
        stored = await self._sessions.load.aio(ref, last=1)
        if stored is None:
            return -1
        if not stored.items:
            return stored.revision
        if session.events:
            latest = encoding.load(stored.items[0], Event).id
            current = any(event.id == latest for event in reversed(session.events))
        else:
            current = session.last_update_time >= stored.stamp
        return stored.revision if current else -1

    def _spellings(self, app_name: str, user_id: str, session_id: str) -> list[ThreadRef]:
        """A new session's id is trimmed, but an imported one keeps its spaces."""
        ref = self._sessions.ref(app_name, user_id, session_id)
        if session_id == session_id.strip():
            return [ref]
        return [ref, self._sessions.ref(app_name, user_id, session_id.strip())]

    async def close(self) -> None:
        """Do nothing: no write is buffered, and the connections are the ledger's to close."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _own_runs(session: ThreadRef, items: list[bytes], runs: list[Any]) -> list[Any]:
    """A run does not name its app. That is its agent's name, unless the agent is an `App`."""
    theirs = [run for run in runs if (run.user_id or ANONYMOUS) == session.user]
    # Not decoded: a session that cannot be read must still be deleted.
    ids = {id for item in items for id in re.findall(rb'"id":"(run-[0-9a-f]{32})"', item)}
    agents = {run.agent for run in theirs if message_id_of(run.tenant, run.id).encode() in ids}
    return [run for run in theirs if run.agent in agents or run.agent == session.app]


def to_entry(event: Event) -> Entry:
    """An event as it is stored. The event itself keeps its temporary state until it has been."""
    what = f"event {event.id!r}"
    delta = event.actions.state_delta
    changes = encoding.to_scoped(delta, f"{what}.actions.state_delta")
    if len(changes) != len(delta):
        kept = {key: value for key, value in delta.items() if not key.startswith(State.TEMP_PREFIX)}
        actions = event.actions.model_copy(update={"state_delta": kept})
        event = event.model_copy(update={"actions": actions})
    return Entry(encoding.dump(event, Event, what), event.timestamp, changes, what)


def to_session(app_name: str, stored: StoredSession) -> Session:
    session = Session(
        id=stored.name, app_name=app_name, user_id=stored.user, last_update_time=stored.stamp
    )
    session.state = encoding.from_scoped(stored.state)
    session.events = [encoding.load(item, Event) for item in stored.items]
    private.set_revision(session, stored.revision)
    return session


async def _to_the_end(work: Coroutine[Any, Any, T]) -> T:
    """Await `work`, and raise a cancellation only once it has ended."""
    task = asyncio.create_task(work)
    cancelled = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled is None:
        return task.result()
    raise cancelled from (None if task.cancelled() else task.exception())
