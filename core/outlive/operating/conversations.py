"""What was said in a run, from its own record: a framework may store history only at its end."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from outlive.base import flow
from outlive.db import Row, Store, Tx
from outlive.db.damage import MALFORMED, Damage
from outlive.db.records import Record
from outlive.errors import DatabaseError, OutliveError
from outlive.history.archives import archive_of
from outlive.history.messages import Message
from outlive.ledger import Ledger
from outlive.operating.roles import title
from outlive.runs import views
from outlive.runs.model import RunStatus
from outlive.runs.tables import contents, runs, turns
from outlive.streams.cursors import Cursor
from outlive.streams.model import EventKind, RunEvent
from outlive.streams.reading import Reading

_EARLIER = 6
"""How many messages from before the run are shown with what it asks."""
_STEPS = 24


class Conversation(Record):
    agent: str
    user: str | None
    thread: str
    parent: str | None
    is_job: bool
    input: Any
    """If it cannot be read as messages."""
    opening: tuple[Message, ...]
    """Its input, after the messages before that if they were asked for."""
    messages: tuple[Message, ...]
    """A tool's message has the tool as its `agent`."""
    is_cut: bool
    """Some are left out before `messages`."""


def conversation(ledger: Ledger, run_id: str, *, steps: int = 300) -> Conversation:
    """The last so many steps, with the reply that is being written."""
    store, tenant = ledger._store, ledger.tenant
    run, parent, framework, input, events = flow.run(
        store.read(lambda tx: _read(tx, store, views.find(tx, tenant, run_id), steps))
    )
    if run.status == RunStatus.RUNNING and not run.watched and framework != "job":
        next(iter(ledger.runs.events(run_id, until="now")), None)  # it drafts only for a reader
    opening = _as_messages(framework, input)
    return Conversation(
        agent=title(run),
        user=run.user_id,
        thread=run.thread,
        parent=parent.id if parent else None,
        is_job=framework == "job",
        input=None if opening else input,
        opening=tuple(opening),
        messages=tuple(_messages(events)),
        is_cut=run.last_seq > steps,
    )


def leading_to(ledger: Ledger, run_id: str) -> Conversation:
    """For a run that has its thread's turn: its last steps, and the end of the thread before it."""
    own = conversation(ledger, run_id, steps=_STEPS)
    if own.is_job:
        return own
    limit = _EARLIER + len(own.opening) + (2 * len(own.messages) or _STEPS)
    try:
        tail = ledger.threads.messages(own.thread, user=own.user, limit=limit, newest_first=True)
    except DatabaseError:
        raise
    except (OutliveError, ImportError):  # the framework need not be installed here
        return own
    if not own.messages and _is_mid_turn(tail, own):  # the first release kept them only there
        said = tuple(one for one in tail[::-1] if one.role != "system")
        return own.model_copy(update={"opening": said})
    earlier = [one for one in _before(tail[::-1], own) if one.role != "system"]
    return own.model_copy(update={"opening": (*earlier[-_EARLIER:], *own.opening)})


def _is_mid_turn(newest_first: Sequence[Message], own: Conversation) -> bool:
    """Whether the thread has the run's input already, and ends in calls that followed it."""
    asked = next((one for one in newest_first if one.role == "user"), None)
    last = next((one for one in newest_first if one.role in ("user", "assistant")), None)
    is_own = asked is None or not own.opening or asked.text == own.opening[-1].text
    return is_own and last is not None and bool(last.calls)


def _before(history: Sequence[Message], own: Conversation) -> Sequence[Message]:
    """It may have some of the run's messages by now. An earlier "yes" has other replies."""
    last = max((n for n, one in enumerate(history) if one.role == "user"), default=None)
    if last is None:
        return [] if own.is_cut else history
    if own.opening and history[last].text != own.opening[-1].text:
        return history
    said = {(one.text, *(call.id for call in one.calls))[bool(one.calls)] for one in own.messages}
    replies = (one for one in history[last + 1 :] if one.role == "assistant")
    is_own = all((one.calls[0].id if one.calls else one.text) in said for one in replies)
    return history[: max(last + 1 - len(own.opening), 0)] if is_own or own.is_cut else history


def _read(
    tx: Tx, store: Store, run: Row, steps: int
) -> tuple[Row, Row | None, str, Any, list[RunEvent]]:
    content, turn = tx.get(contents, run=run.key), tx.get(turns, key=run.turn)
    framework = turn.framework if turn else "job"
    events: list[RunEvent] = []
    cursor, read, is_whole = Cursor.parse(None), (max(run.last_seq - steps, 0), 0), False
    while not is_whole and framework != "job":
        found = Reading(tx, store, run, cursor, read)
        cursor, read, is_whole = found.cursor, found.read, found.is_whole
        events += found.events
    parent = tx.get(runs, key=run.parent) if run.parent else None
    return run, parent, framework, content and Damage(store).unpack("input", content.input), events


def _as_messages(framework: str, input: Any) -> Sequence[Message]:
    if framework == "job" or input is None:
        return []
    try:
        return archive_of(framework).of_input(input)
    except (OutliveError, ImportError, *MALFORMED):
        return [Message(role="user", text=input)] if isinstance(input, str) else []


def _messages(events: Iterable[RunEvent]) -> Iterator[Message]:
    found: dict[str, dict[str, Any]] = {}
    for event in events:
        id = event.message or event.cursor
        if event.kind in (EventKind.TEXT, EventKind.TOOL_CALL):
            reply = found.setdefault(id, {"role": "assistant", "text": "", "calls": []})
            reply.update(agent=event.agent, text=reply["text"] + event.text)
            reply["calls"] += filter(None, [event.call])
        elif event.kind is EventKind.DISCARD:
            found.pop(id, None)
        elif event.kind is EventKind.TOOL_RESULT and event.call is not None:
            about = {"agent": event.call.name, "call_id": event.call.id}
            found[event.cursor] = {"role": "tool", "text": event.result or "", **about}
        elif event.kind is EventKind.DAMAGED:
            found[event.cursor] = {"role": "system", "damaged": ("text",)}
    return (Message(id=id, **fields) for id, fields in found.items())
