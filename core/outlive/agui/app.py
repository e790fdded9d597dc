"""The requests that the endpoint takes, and how it refuses one.

- A `POST` with a new user message starts a run. The same message `id` again on that thread, under
  any `runId`, gives that run's events, and never a second run or a retry.
- A `POST` with `resume` answers interrupts and follows the run. Its messages are ignored.
- A `POST` with neither, or `GET ?threadId=`, gives the thread's messages and then follows its open
  runs. Use it when a page loads.

Only the text of the newest user message is taken, and only if no reply follows it and its id does
not begin with `outlive:`, as those from this endpoint do. So a page should get its messages from
here. The client's history, `tools`, `context`, `state` and `forwardedProps` are ignored. A `POST`
must be `application/json`, which another site's page cannot send unless your CORS settings let it.

A refusal is `{"detail": "..."}`, with one of these statuses:

| Status | Means |
|---|---|
| 400, 413, 415, 422 | Bad input |
| 403 | The caller may not do this |
| 404 | The interrupt is not this thread's |
| 409 | A message's `id` with another text, a second answer, or a thread that waits |
| 410 | The run was removed |
| 503 | The database is down |
"""

import dataclasses
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeAlias

from ag_ui import core as ag
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from outlive.agui import inputs
from outlive.agui.bookmarks import NOT_OURS, Bookmark, Stage
from outlive.agui.chat import MAX_ID, Chat, current
from outlive.agui.interrupts import Interrupts, Permission
from outlive.agui.local_runs import Drivers
from outlive.agui.refusals import Refusal, asked, refusal_for
from outlive.agui.relay import Relay, Sent, Settings
from outlive.base import flow
from outlive.base.names import check_name, new_id
from outlive.db import Row, Store
from outlive.db.records import positive
from outlive.errors import OutliveError, UsageError
from outlive.kernel.addressing import Addressing
from outlive.kernel.durable import Durable
from outlive.runs.model import ENDED, Caller, Watched
from outlive.streams.cursors import Cursor
from outlive.streams.model import EventKind

Who: TypeAlias = Callable[[Request], str | Caller | Awaitable[str | Caller | None] | None]

_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def create_app(
    agent: Durable,
    *,
    who: Who,
    may_answer: Permission | None = None,
    may_edit: Permission | None = None,
    show_tools: bool = True,
    drive: bool = True,
    max_body: int = 4 * 2**20,
) -> Starlette:
    """Make the endpoint. Each function that you give it may be async.

    Args:
        agent: What `durable(...)` or `@ledger.job` returned.
        who: Gives the user behind a request, a `Caller` with their tenant, or None for a 403.
        may_answer: A function of a caller and a wait: whether they may answer this approval or
            question of their own run. Without it they may answer none.
        may_edit: Likewise, whether they may approve with other arguments than were shown.
        show_tools: Whether the client gets tool calls and their results. A result is what the model
            was told, which may be a tool's error.
        drive: Whether this process executes the runs too. If not, only workers do.
        max_body: In bytes. A larger request is refused unread. A client sends the whole
            conversation with each message.
    """
    if not isinstance(agent, Durable):
        raise UsageError("create_app takes what durable(...) or @ledger.job returns.")
    if not callable(who):
        raise UsageError("who= takes a function that names the user behind a request.")
    if not all(one is None or callable(one) for one in (may_answer, may_edit)):
        raise UsageError("may_answer= and may_edit= take a function of a caller and a wait.")
    stir = Drivers().stir if drive else lambda _: None
    settings = Settings(Interrupts(may_answer, may_edit), show_tools, stir)
    endpoint = _Endpoint(agent, who, settings, positive(max_body, "max_body"))
    return Starlette(routes=[Route("/", endpoint.serve, methods=["GET", "POST"])])


@dataclasses.dataclass(frozen=True)
class _Endpoint:
    agent: Durable
    who: Who
    settings: Settings
    max_body: int

    async def serve(self, request: Request) -> Response:
        try:
            store, user = await self._caller(request)
            answer = self._post if request.method == "POST" else self._get
            return await answer(request, store, user)
        except (Refusal, OutliveError) as error:
            refusal = refusal_for(error)
            return JSONResponse({"detail": str(refusal)}, refusal.status, _HEADERS)

    async def _caller(self, request: Request) -> tuple[Store, str]:
        found = await asked(self.who, request)
        tenant, user = (found.tenant, found.user) if isinstance(found, Caller) else (None, found)
        try:
            return self.agent._store_for(tenant), check_name(user, "user")
        except UsageError:
            raise Refusal(403, "You may not use this assistant. Sign in first.") from None

    async def _chat(self, store: Store, user: str, thread_id: str) -> Chat:
        return await flow.arun(
            store.read(lambda tx: Chat.of(tx, self.agent, store, user, thread_id))
        )

    async def _get(self, request: Request, store: Store, user: str) -> Response:
        if (thread_id := request.query_params.get("threadId")) is None:
            raise Refusal(422, "Say which thread, with ?threadId=.")
        chat, bookmark = await self._chat(store, user, thread_id), inputs.bookmark(request)
        # Only this stops an EventSource from reconnecting.
        if request.method == "HEAD" or (bookmark and bookmark.stage is Stage.OVER):
            return Response(status_code=204, headers=_HEADERS)
        return await self._attach(chat, bookmark, thread_id, new_id())

    async def _post(self, request: Request, store: Store, user: str) -> Response:
        given, bookmark = await inputs.read(request, self.max_body), inputs.bookmark(request)
        chat, ids = await self._chat(store, user, given.thread_id), (given.thread_id, given.run_id)
        check_name(given.run_id, "runId", limit=MAX_ID)
        if bookmark and bookmark.stage is Stage.OVER:  # this request may have the run go on
            bookmark = bookmark._replace(stage=Stage.LEVEL)
        if given.resume:
            return await self._resume(chat, given.resume, bookmark, *ids)
        if (message := inputs.new_message(given)) is None:
            return await self._attach(chat, bookmark, *ids)
        run = await self._accept(chat, *message)
        if bookmark is None or bookmark.position != run.position:
            bookmark = Bookmark(run.position)
        return self._stream(chat, run, _checked(bookmark, run), *ids, and_later=False)

    async def _accept(self, chat: Chat, message_id: str, text: str) -> Row:
        run_id = chat.run_id(message_id)
        to = Addressing(tenant=chat.store.tenant, user=chat.user, thread=chat.thread, run_id=run_id)
        admission = self.agent._sending(text, to, is_child=False)
        admission = dataclasses.replace(admission, watched=Watched.EVENTS)
        run = await flow.arun(chat.store.write(admission.accept, fenced=False))
        if run.request is None:
            raise Refusal(410, "This message's run has been removed, and is not done again.")
        self._get_going(chat)
        return run

    async def _resume(
        self, chat: Chat, entries: list[ag.ResumeEntry], bookmark: Bookmark | None, *ids: str
    ) -> Response:
        run, answers = await self.settings.interrupts.check(chat, entries)
        if bookmark is None or bookmark.position < run.position:
            # Before the answers, so that all that follows from them comes as events.
            bookmark = await _now(chat, run)
        try:
            for give in answers:
                await give()
        finally:
            self._get_going(chat)
        return await self._attach(chat, bookmark, *ids)

    def _get_going(self, chat: Chat) -> None:
        self.settings.stir(chat)
        self.agent.ledger._nudge_workers()

    async def _attach(self, chat: Chat, bookmark: Bookmark | None, *ids: str) -> Response:
        thread = await flow.arun(chat.store.read(chat.runs))
        run = bookmark and next((one for one in thread if one.position == bookmark.position), None)
        if bookmark and run:
            return self._stream(chat, run, _checked(bookmark, run), *ids, and_later=True)
        if run := current(thread):
            bookmark = await _now(chat, run)
        elif bookmark is None or bookmark.position:
            bookmark = Bookmark(0)
        return self._stream(chat, run, bookmark, *ids, and_later=True)

    def _stream(
        self, chat: Chat, run: Row | None, bookmark: Bookmark, *ids: str, and_later: bool
    ) -> Response:
        events = Relay(self.settings, chat, bookmark, *ids).events(run, and_later=and_later)
        # AG-UI's own client splits events at "\n\n" only.
        return EventSourceResponse(_encoded(events), headers=_HEADERS, sep="\n")


async def _now(chat: Chat, run: Row) -> Bookmark:
    """What the run has said so far comes among the thread's messages, and not as events."""
    past = [event async for event in chat.ledger.runs.events(run.id, until="now")]
    cursors = [event.cursor for event in past if event.kind is not EventKind.END]
    stage = Stage.LEVEL if run.status in ENDED else Stage.FRESH  # its end brings the messages
    return Bookmark(run.position, cursors[-1] if cursors else str(Cursor()), stage)


def _checked(bookmark: Bookmark, run: Row) -> Bookmark:
    if Cursor.parse(bookmark.cursor).seq > run.last_seq:
        raise UsageError(NOT_OURS)
    return bookmark


async def _encoded(events: AsyncIterator[Sent]) -> AsyncIterator[ServerSentEvent]:
    async for event, bookmark in events:
        data = json.dumps(event.model_dump(by_alias=True), separators=(",", ":"))
        yield ServerSentEvent(data, id=str(bookmark), sep="\n")
