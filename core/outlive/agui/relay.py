"""The events of one connection, from where the client left off to the run's end.

To reconnect, send the last event's id as `Last-Event-ID` with the same `POST`, or with the `GET`,
which also takes it as `&after=`. An `EventSource` does that by itself, and gets a 204 once it has
had the end. No content is missed or repeated. So that each connection is valid alone, it begins
with `RUN_STARTED`, and a message or call that was open gets its `START` event again.

| The run | Last event |
|---|---|
| Completed, or was cancelled | `RUN_FINISHED`, with the outcome `success` or `cancelled` |
| Failed | `RUN_ERROR`, with the code `deadline`, `budget`, `stopped` or `failed` |
| Waits for an effect whose outcome is unknown | `RUN_ERROR`, `unknown` |
| Goes on, but the endpoint met an error | `RUN_ERROR`, `unavailable`. Reconnect. |

An error's own text goes to the log and the ledger, and not into these events.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ag_ui import core as ag

from outlive.agui import snapshots, wire
from outlive.agui.bookmarks import Bookmark, Stage
from outlive.agui.chat import Chat, current
from outlive.agui.interrupts import Interrupts
from outlive.agui.wakeups import Watch, watch
from outlive.base import flow
from outlive.base.telemetry import log
from outlive.citations.withholding import REPLY
from outlive.db import Row, Tx
from outlive.history.messages import Message
from outlive.runs import family
from outlive.runs.model import ENDED, Run, RunReason, RunStatus
from outlive.runs.tables import runs
from outlive.runs.views import view
from outlive.streams.cursors import Cursor
from outlive.streams.model import EventKind, RunEvent

_BROKEN = "The assistant cannot be reached just now. Nothing is lost."
_FAILED = "The assistant could not finish."
_WHY = {
    RunReason.DEADLINE: "The assistant ran out of time.",
    RunReason.BUDGET: "The assistant reached its limit.",
    RunReason.STOPPED: "The assistant was stopped before it finished.",
}
_UNKNOWN = "It is not known whether an action took effect. It is held until someone has checked."


@dataclass(frozen=True)
class Settings:
    interrupts: Interrupts
    show_tools: bool
    stir: Callable[[Chat], None]
    """Has the thread's runs go on, if they can."""


class Sent(NamedTuple):
    event: ag.BaseEvent
    bookmark: Bookmark


class _Waiting(NamedTuple):
    run: Run
    is_unknown: bool


class Relay:
    def __init__(
        self, settings: Settings, chat: Chat, bookmark: Bookmark, thread_id: str, run_id: str
    ) -> None:
        self._settings, self._chat, self._at = settings, chat, bookmark
        self._thread_id, self._run_id = thread_id, run_id
        self._open: dict[str, None] = {}

    async def events(self, run: Row | None, *, and_later: bool) -> AsyncIterator[Sent]:
        """`and_later` goes on through the runs that are queued behind this one."""
        yield self._sent(
            ag.RunStartedEvent(
                thread_id=self._thread_id, run_id=self._run_id, protocol_version=ag.PROTOCOL_VERSION
            )
        )
        try:
            async for sent in self._all(run, and_later):
                yield sent
        except Exception:
            log.exception("An AG-UI stream broke off.")
            # Its id is the last one again: the run has not ended, and a client may come back.
            yield self._sent(ag.RunErrorEvent(message=_BROKEN, code="unavailable"))

    async def _all(self, run: Row | None, and_later: bool) -> AsyncIterator[Sent]:
        ending: Run | ag.BaseEvent = self._finished()
        while run is not None:
            async for one in self._follow(run):
                if isinstance(one, Sent):
                    yield one
                else:
                    ending = one
            for sent in self._closing():
                yield sent
            if not isinstance(ending, Run):
                yield self._sent(ending, stage=Stage.OVER)
                return
            run = await self._next() if and_later and ending.status != RunStatus.FAILED else None
            if run is not None:
                self._at = Bookmark(run.position)
        if self._at.stage not in (Stage.FINAL, Stage.OVER):
            yield self._snapshot(await snapshots.now(self._chat), Stage.FINAL)
        yield self._sent(self._end(ending) if isinstance(ending, Run) else ending, stage=Stage.OVER)

    async def _next(self) -> Row | None:
        run = current(await flow.arun(self._chat.store.read(self._chat.runs)))
        is_next = run and run.position > self._at.position and run.status not in ENDED
        return run if is_next else None

    async def _follow(self, run: Row) -> AsyncIterator[Sent | Run | ag.BaseEvent]:
        """The last is the run that has ended, or else the event that ends the connection."""
        chat, until = self._chat, Watch(0, ())
        events = chat.ledger.runs.events(run.id, after=self._at.cursor)
        if self._at.stage is Stage.FRESH:
            yield await self._resync(run)
        while True:
            ready, is_speaking = await flow.arun(events.more(*until)), False
            while ready:
                if (event := ready.popleft()).kind is EventKind.END and event.run:
                    yield event.run
                    return
                async for sent in self._translate(run, event):
                    yield sent
                is_speaking = event.kind is EventKind.TEXT and until.seconds > 0
            if is_speaking:
                continue
            until, waiting = await flow.arun(chat.store.read(lambda tx: self._look(tx, run)))
            self._settings.stir(chat)  # after the look, which leaves out what is already due
            if waiting is None:
                continue
            ending = await self._pause(run, waiting)
            if await flow.arun(events.more(0)):
                continue  # it has gone on, or said more before it parked
            if ending is not None:
                yield ending
                return
            if self._at.stage is not Stage.TOLD:
                reason = next((wait.kind for wait in waiting.run.waits), waiting.run.reason)
                told = ag.CustomEvent(name="outlive.waiting", value={"reason": str(reason)})
                yield self._sent(told, stage=Stage.TOLD)

    def _look(self, tx: Tx, run: Row) -> tuple[Watch, _Waiting | None]:
        run = tx.get(runs, key=run.key)
        return watch(tx, self._chat.store.database, run), self._waiting(tx, run)

    def _waiting(self, tx: Tx, run: Row) -> _Waiting | None:
        if run.status != RunStatus.WAITING:
            return None
        # One that has a time to ask the service again may yet settle by itself.
        is_unknown = any(
            one.reason == RunReason.UNKNOWN and one.due_at in (None, one.deadline_at)
            for one in family.waiting_under(tx, run)
        )
        return _Waiting(view(tx, self._chat.store, run), is_unknown)

    async def _pause(self, run: Row, waiting: _Waiting) -> ag.BaseEvent | None:
        chat, interrupts = self._chat, self._settings.interrupts
        if offered := await interrupts.offered(chat, waiting.run.waits):
            said = await snapshots.said_by(chat, run) if self._settings.show_tools else []
            described = [await interrupts.describe(chat, one, said) for one in offered]
            return self._finished(ag.RunFinishedInterruptOutcome(interrupts=described))
        return ag.RunErrorEvent(message=_UNKNOWN, code="unknown") if waiting.is_unknown else None

    async def _translate(self, run: Row, event: RunEvent) -> AsyncIterator[Sent]:
        if self._at.stage is Stage.BEHIND:
            yield await self._resync(run)
        id, past = wire.message_id(run, event.message), (event.cursor, Stage.LEVEL)
        is_new = id not in self._open
        if event.kind in (EventKind.TEXT, EventKind.TEXT_END) and is_new:
            self._open[id], cursor = None, Cursor.parse(self._at.cursor)
            if event.kind is EventKind.TEXT and event.message:
                cursor.drafts.setdefault(event.message, 0)  # if it is lost, this too is taken back
            start = ag.TextMessageStartEvent(message_id=id, role="assistant", name=event.agent)
            yield self._sent(start, str(cursor), Stage.LEVEL)
        if event.kind is EventKind.TEXT:
            yield self._sent(ag.TextMessageContentEvent(message_id=id, delta=event.text), *past)
        elif event.kind is EventKind.TEXT_END:
            del self._open[id]
            yield self._sent(ag.TextMessageEndEvent(message_id=id), *past)
        elif event.kind is EventKind.DISCARD:
            if not is_new:
                del self._open[id]
                yield self._sent(ag.TextMessageEndEvent(message_id=id))
            yield await self._resync(run, event.cursor)
        elif event.call and self._settings.show_tools:
            for sent in self._of_tool(run, event):
                yield sent
        self._at = Bookmark(self._at.position, *past)
        if event.text == REPLY:  # a client appends a notice to what it replaces
            yield await self._resync(run)

    def _of_tool(self, run: Row, event: RunEvent) -> Iterator[Sent]:
        assert event.call is not None
        call, past = event.call, (event.cursor, Stage.LEVEL)
        if event.kind is EventKind.TOOL_RESULT:
            result = ag.ToolCallResultEvent(
                message_id=snapshots.result_id(run, event),
                tool_call_id=call.id,
                content=event.result or "",
                role="tool",
            )
            yield self._sent(result, *past)
            return
        parent = wire.message_id(run, event.message)
        yield self._sent(
            ag.ToolCallStartEvent(
                tool_call_id=call.id, tool_call_name=call.name, parent_message_id=parent
            )
        )
        if self._at.stage is not Stage.ARGS:
            args = ag.ToolCallArgsEvent(tool_call_id=call.id, delta=wire.arguments(call))
            yield self._sent(args, stage=Stage.ARGS)
        yield self._sent(ag.ToolCallEndEvent(tool_call_id=call.id), *past)

    async def _resync(self, run: Row, cursor: str | None = None) -> Sent:
        cursor = cursor or self._at.cursor
        snapshot = await snapshots.at(self._chat, run, cursor)
        self._at = self._at._replace(cursor=cursor)
        return self._snapshot(
            snapshot.messages, Stage.BEHIND if snapshot.is_behind else Stage.LEVEL
        )

    def _snapshot(self, messages: list[Message], stage: Stage) -> Sent:
        shown = wire.messages(messages, show_tools=self._settings.show_tools)
        return self._sent(ag.MessagesSnapshotEvent(messages=shown), stage=stage)

    def _closing(self) -> Iterator[Sent]:
        while self._open:
            yield self._sent(ag.TextMessageEndEvent(message_id=self._open.popitem()[0]))

    def _end(self, run: Run) -> ag.BaseEvent:
        if run.status is RunStatus.FAILED:
            if run.reason in _WHY:
                return ag.RunErrorEvent(message=_WHY[run.reason], code=str(run.reason))
            return ag.RunErrorEvent(message=_FAILED, code="failed")
        if run.status is RunStatus.CANCELLED or run.removed:
            return self._finished(ag.RunFinishedCancelledOutcome())
        # An agent's stored output is its framework's whole result, prompts and all.
        agent = self._chat.agent
        is_job = agent.framework == "job" and run.agent == agent.name
        return self._finished(result=wire.as_json(run.output) if is_job else None)

    def _finished(
        self, outcome: ag.RunFinishedOutcome | None = None, result: object = None
    ) -> ag.BaseEvent:
        return ag.RunFinishedEvent(
            thread_id=self._thread_id,
            run_id=self._run_id,
            outcome=outcome or ag.RunFinishedSuccessOutcome(),
            result=result,
        )

    def _sent(
        self, event: ag.BaseEvent, cursor: str | None = None, stage: Stage | None = None
    ) -> Sent:
        at = self._at
        self._at = Bookmark(at.position, cursor or at.cursor, stage or at.stage)
        return Sent(event, self._at)
