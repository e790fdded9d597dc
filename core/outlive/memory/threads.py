"""A stored thread of any framework, as a conversation to take in."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import Protocol, runtime_checkable

from outlive.base.flow import Flow
from outlive.base.names import digest
from outlive.citations import log
from outlive.citations.withholding import Withholding
from outlive.db import Store, Tx
from outlive.db.records import moment
from outlive.errors import NotFound
from outlive.history.archives import archive_of
from outlive.history.messages import Message
from outlive.history.tables import threads
from outlive.history.threads import ThreadRef
from outlive.memory.conversations import Conversation, Turn
from outlive.memory.drafts import Draft
from outlive.runs.tables import turn_key, turns
from outlive.threads import lookup
from outlive.threads.lookup import Found

RECALLED = "What is remembered from earlier conversations with this user:"
"""Begins a message that shows a model memories. Stored anew, they could not be forgotten."""


@runtime_checkable
class NamesItsTurns(Protocol):
    """An `Archive` whose framework has its own way into memory. Both must give the same names."""

    def conversation(
        self, store: Store, thread: ThreadRef, line: str, spoken: Sequence[Message]
    ) -> Flow[Conversation]:
        """Only the `spoken` messages get a draft. `line` is what `line_of` gives."""


class Revoked(Exception):
    """Something in the thread was revoked after it was read."""


def find(tx: Tx, tenant: str, thread: str, user: str | None, *, or_nobodys: bool) -> Found:
    try:
        return lookup.find(tx, tenant, thread, user)
    except NotFound:
        owners = tx.find(threads, tenant=tenant, name=thread)
        turn = tx.get(turns, key=turn_key(tenant, thread))
        if not or_nobodys or not owners or any(row and row.user_key for row in (turn, *owners)):
            raise
        return lookup.find(tx, tenant, thread, None)


def user_of(found: Found) -> str | None:
    rows = (found.latest_run, found.history, *found.rows)
    return next((row.user_id for row in rows if row and row.user_id is not None), None)


def line_of(store: Store, thread: ThreadRef, runs_of: str) -> Flow[str]:
    """The name of the runs with which its line of forks began, which may be its own.

    For a session that may be an alias, which unlike the session's name outlasts its deletion.
    """

    def read(tx: Tx) -> str:
        turn = tx.get(turns, key=turn_key(thread.tenant, runs_of))
        is_ours = turn is not None and turn.framework == thread.framework
        return str(turn.origin or runs_of) if is_ours else thread.name

    return store.read(read)


def turn_name(framework: str, thread: str | None, role: str, text: str, repeat: int = 0) -> str:
    """By what was said. A message's id changes when history is compacted or sent again."""
    return digest(framework, thread, role, text, *([repeat] if repeat else [])).hex()[:24]


def read(store: Store, found: Found, happened_at: datetime | None) -> Flow[Conversation]:
    row, turn = found.history, found.turn
    assert row is not None
    archive, ref = archive_of(row.framework), lookup.ref_of(row)
    stored = yield from archive.messages(store, ref)

    def withholding(tx: Tx) -> Withholding:
        return Withholding(log.read_if_revoked(tx, store, turn.key) if turn else [])

    # The log is read last: a result's citation is committed before the result.
    entries = yield from store.read(lambda tx: log.read(tx, store, turn.key) if turn else [])
    revoked = Withholding(entries)
    line = yield from line_of(store, ref, found.runs_of)
    shown = revoked.applied(stored) if revoked.seen else stored
    hidden = {one.id for one in shown if one.withheld or one.text.startswith(RECALLED)}
    said = [one for one in stored if one.role in ("user", "assistant") and one.text.strip()]

    def check(tx: Tx) -> None:
        # Locked, so that an erasure either comes first or finds the memories.
        if tx.get(threads, key=row.key, lock=True) is None:
            raise NotFound(f"Thread {row.name!r} has been deleted.")
        if withholding(tx).seen != revoked.seen:
            raise Revoked

    if isinstance(archive, NamesItsTurns):
        spoken = [message for message in said if message.id not in hidden]
        conversation = yield from archive.conversation(store, ref, line, spoken)
    else:
        when = happened_at or moment(row.updated_at).astimezone()
        name = digest(ref.framework, ref.name).hex()
        conversation = Conversation(name, ref.name, _turns(ref, line, said, hidden, when))
    if entries:
        conversation.turns = _with_quotes_as_the_agents(conversation.turns, entries)
    conversation.updates, conversation.check = False, check
    return conversation


def _with_quotes_as_the_agents(given: Sequence[Turn], entries: Sequence[log.Entry]) -> list[Turn]:
    """A summary may stand in the user's name, and a later revocation has to reach it."""
    at_worst = Withholding([entry._replace(is_revoked=True) for entry in entries])
    texts = (turn.draft.text if turn.is_users and turn.draft else "" for turn in given)
    shown = at_worst.applied([Message(role="user", text=text) for text in texts])
    return [
        turn._replace(is_users=False) if message.withheld else turn
        for turn, message in zip(given, shown, strict=True)
    ]


def _turns(
    thread: ThreadRef, line: str, said: Sequence[Message], hidden: set[str], when: datetime
) -> list[Turn]:
    found, repeats = [], Counter[tuple[str, str]]()
    for message in said:
        words = message.role, message.text
        name, own = (
            turn_name(thread.framework, one, *words, repeats[words]) for one in (line, thread.name)
        )
        repeats[words] += 1  # the withheld too, or a later one would take its name
        if message.id not in hidden:
            about = {"role": message.role} | ({"author": message.agent} if message.agent else {})
            at = message.at.astimezone() if message.at else when
            draft = Draft(message.text, ref=name, metadata=about, happened_at=at)
            found.append(Turn(name, name, draft, message.role == "user", own))
    return found
