"""A thread's messages as a `MESSAGES_SNAPSHOT`, which always holds the whole thread.

One comes first, again when half a reply is lost with its worker, and at the run's end. Revoked
content is a notice with `metadata.withheld`. A job's text comes in the last snapshot, and its
output as `result`.

Where a message's id begins with `outlive:stored:`, the rest is its id in the thread's history, for
`ledger.threads.fork(at=)`. The newest run's messages have none until it completes.

- Replies that arrive while a message is queued stand below it, until the next snapshot.
- A run that failed or was cancelled shows only its input and what its events said. Once the thread
  goes on or is forked, it shows what the framework's history has. The Agents SDK keeps a reply
  there whose output guardrail raised an error, so have a guardrail trip when it cannot check.
- An unfinished run's place in the history is found by its input's text. If your code rewords that
  before it is stored, or the input is no message, a reload can show a message twice until a run
  completes.
"""

# A snapshot is what a client must have at one point in a run's events: the history before the run,
# its input, what its events have said, and the inputs of the runs that wait their turn. A client
# keeps the messages that it knows where they are, and appends the others. So wherever a message's
# id changes, the ids of all that follow it change too.

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy import exists, select

from outlive.agui.chat import Chat, current
from outlive.agui.wire import STORED, message_id
from outlive.base import flow
from outlive.base.names import digest
from outlive.citations import log
from outlive.citations.withholding import REPLY, RESULT
from outlive.db import Row, Tx
from outlive.db.damage import Damage
from outlive.errors import ConfigurationError, NotFound
from outlive.history.archives import Archive, archive_of
from outlive.history.messages import Message
from outlive.runs.model import ENDED, RunStatus, StepKind
from outlive.runs.tables import contents, runs, steps
from outlive.streams.cursors import Cursor
from outlive.streams.model import EventKind, RunEvent

_ALL = 10**9


@dataclass
class Snapshot:
    messages: list[Message]
    is_behind: bool = False
    """Another run has the turn, so the history before this one is not yet whole."""


async def at(chat: Chat, run: Row, cursor: str) -> Snapshot:
    thread = await _read(chat)
    if thread.is_behind(run):
        return Snapshot(await now(chat), is_behind=True)
    said = await said_by(chat, run, cursor)
    messages = [*thread.before(run), *thread.input(run), *said]
    return Snapshot(messages + thread.queued(run, messages))


async def now(chat: Chat) -> list[Message]:
    """Of a run that has not completed, the history may hold what no guardrail has passed."""
    run = current(await flow.arun(chat.store.read(chat.runs)))
    if run is None:
        return await _history(chat)
    thread, said = await _read(chat), await said_by(chat, run)
    if run.status == RunStatus.COMPLETED and thread.history:
        messages = list(thread.history)
    else:
        messages = [*thread.before(run), *thread.input(run), *said]
    if not any(one.text for one in said if one.role == "assistant"):
        told = {one.text for one in messages[-1:] if one.role == "assistant"}
        messages += [one for one in thread.answer(run) if one.text not in told]
    return messages + thread.queued(run, messages)


async def said_by(chat: Chat, run: Row, cursor: str | None = None) -> list[Message]:
    """Up to `cursor`, or else up to now."""
    events = [event async for event in chat.ledger.runs.events(run.id, until="now")]
    return _said(run, events, Cursor.parse(cursor or events[-1].cursor)) if events else []


def result_id(run: Row, event: RunEvent) -> str:
    return message_id(run, event.cursor.partition("_")[0])


def _said(run: Row, events: Iterable[RunEvent], until: Cursor) -> list[Message]:
    """`events` are read afresh, so a reply that was half written at `until` may be whole."""
    said: dict[str, Message] = {}
    for event in events:
        here, id = Cursor.parse(event.cursor), message_id(run, event.message)
        reply = said.get(id) or Message(id=id, role="assistant", agent=event.agent)
        if event.kind is EventKind.TEXT:
            is_withheld = event.text == REPLY
            reply = reply.model_copy(
                update={"text": reply.text + event.text, "withheld": is_withheld}
            )
            if event.message in until.drafts and not is_withheld:
                text = reply.text[: until.drafts[event.message]]
                said[id] = reply.model_copy(update={"text": text})
            if event.message in until.drafts or event.message in here.drafts:
                continue
        if (here.seq, here.part) > (until.seq, until.part):
            continue
        if event.kind is EventKind.TEXT:
            said[id] = reply
        elif event.kind is EventKind.DISCARD:
            said.pop(id, None)
        elif event.kind is EventKind.TOOL_CALL:
            said[id] = reply.model_copy(update={"calls": (*reply.calls, event.call)})
        elif event.kind is EventKind.TOOL_RESULT and event.call:
            id, text = result_id(run, event), event.result or ""
            said[id] = Message(
                id=id, role="tool", call_id=event.call.id, text=text, withheld=text == RESULT
            )
    return list(said.values())


class _Thread:
    """Its runs, read in one transaction, and its history."""

    def __init__(self, tx: Tx, chat: Chat) -> None:
        self._store, self._archive = chat.store, _archive(chat) or Archive()
        self.runs = chat.runs(tx)
        # A reply that is held back from readers has a record, which says nothing.
        is_reply = steps.c.said.is_not(None) | (steps.c.kind == StepKind.MODEL)
        spoke = exists().where(steps.c.run == runs.c.key, is_reply)
        query = select(contents, spoke.label("spoke")).join(runs, runs.c.key == contents.c.run)
        self._contents = {row.run: row for row in tx.all(query.where(runs.c.turn == chat.turn))}
        self._revoked = log.revoked_runs(log.read_if_revoked(tx, chat.store, chat.turn))
        self.history: list[Message] = []

    @property
    def progress(self) -> list[tuple[bytes, bool, bool]]:
        return [(r.key, r.attempt > 0, self._spoke(r)) for r in self.runs]

    def _spoke(self, run: Row) -> bool:
        return run.key in self._contents and bool(self._contents[run.key].spoke)

    def is_behind(self, run: Row) -> bool:
        return any(one.position < run.position and one.status not in ENDED for one in self.runs)

    def input(self, run: Row, name: str = "input") -> list[Message]:
        if (content := self._contents.get(run.key)) is None:
            return []
        given = Damage(self._store).read(
            "input",
            lambda: self._archive.of_input(self._store.unpack(content.input, strict=False)),
            [],
        )
        return [
            one.model_copy(update={"id": message_id(run, f"{name}.{n}")})
            for n, one in enumerate(given)
        ]

    def answer(self, run: Row) -> list[Message]:
        """The run's own text, which for a job is all that it says."""
        content = self._contents.get(run.key)
        outcome = content and Damage(self._store).unpack("outcome", content.outcome)
        if not (text := outcome and outcome.get("text")):
            return []
        is_revoked, id = run.id in self._revoked, message_id(run, "answer")
        return [
            Message(
                id=id, role="assistant", text=REPLY if is_revoked else text, withheld=is_revoked
            )
        ]

    def queued(self, run: Row, after: list[Message]) -> list[Message]:
        name = "queued." + digest(*(one.id for one in after)).hex()[:8]
        later = (r for r in self.runs if r.position > run.position and r.status not in ENDED)
        return [one for r in later if not r.attempt for one in self.input(r, name)]

    def before(self, run: Row) -> list[Message]:
        earlier = [one for one in self.runs if one.position < run.position and one.attempt]
        if not self.history:
            return [m for one in earlier for m in (*self.input(one), *self.answer(one))]
        if (start := self.start_of(run)) is not None:
            return self.history[:start]
        # The history gets the message of a run that failed early only when the next one begins.
        if earlier and earlier[-1].status != RunStatus.COMPLETED and not self._spoke(earlier[-1]):
            is_missing = self.start_of(earlier[-1]) is None
            return self.history + (self.input(earlier[-1]) if is_missing else [])
        return self.history

    def start_of(self, run: Row) -> int | None:
        """Where the history has the run's input. No framework says, so this goes by its text."""
        run = next((one for one in self.runs if one.key == run.key), run)
        given, begun = self.input(run), [one for one in self.runs if one.attempt]
        texts = [one.text for one in given if one.role == "user"]
        if not (run.attempt and texts):
            return None

        def repeats(other: Row) -> bool:
            return texts[-1] in [one.text for one in self.input(other) if one.role == "user"]

        later = [one for one in begun if one.position > run.position]
        if later and self.start_of(later[-1]) is None:
            later.pop()
        asked = [n for n, one in enumerate(self.history) if one.role == "user"]
        if later or self._spoke(run) or run.status == RunStatus.COMPLETED:
            # Code may have reworded the message before it was stored.
            same = [n for n in asked if self.history[n].text == texts[-1]]
            found = same[: len(same) - sum(map(repeats, later))] if same or later else asked
        else:
            # With no reply yet, it is the last message, if that is not an earlier silent run's.
            earlier = (one for one in reversed(begun) if one.position < run.position)
            silent = itertools.takewhile(
                lambda r: r.status != RunStatus.COMPLETED and not self._spoke(r) and repeats(r),
                earlier,
            )
            count = 1 + len(list(silent))
            tail = [(one.role, one.text) for one in self.history[-count:]]
            found = asked if tail == [("user", texts[-1])] * count else []
        if not found:
            return None
        leading = max(n for n, one in enumerate(given) if one.role == "user")
        return max(found[-1] - leading, 0)


def _archive(chat: Chat) -> Archive | None:
    try:
        return archive_of(chat.agent.framework)
    except ConfigurationError:  # a job's, or an adapter's that offers none
        return None


async def _history(chat: Chat) -> list[Message]:
    if _archive(chat) is None:
        return []
    try:
        stored = await chat.ledger.threads.messages.aio(chat.thread, user=chat.user, limit=_ALL)
    except NotFound:
        return []
    return [one.model_copy(update={"id": STORED + one.id}) for one in stored]


async def _read(chat: Chat) -> _Thread:
    """History is the framework's to read, so the runs are read on both sides of it."""

    async def look() -> _Thread:
        return await flow.arun(chat.store.read(lambda tx: _Thread(tx, chat)))

    thread, before = await look(), None
    while thread.progress != before:
        before, history = thread.progress, await _history(chat)
        thread = await look()
    thread.history = history
    return thread
