"""A stored thread of any framework, as a conversation to take in."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import Protocol, runtime_checkable

from outlive.base.flow import Flow
from outlive.base.names import digest, user_key
from outlive.citations import log
from outlive.citations.withholding import Withholding
from outlive.db import Store, Tx
from outlive.db.records import moment
from outlive.errors import NotFound
from outlive.history.archives import archive_of
from outlive.history.messages import Message
from outlive.history.tables import threads
from outlive.history.threads import ThreadRef, alias_of
from outlive.memory.conversations import Conversation, Turn
from outlive.memory.drafts import Draft
from outlive.runs.tables import turn_key, turns
from outlive.threads import finding
from outlive.threads.finding import Found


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
        return finding.find(tx, tenant, thread, user)
    except NotFound:
        owners = tx.find(threads, tenant=tenant, name=thread)
        turn = tx.get(turns, key=turn_key(tenant, thread))
        if not or_nobodys or not owners or any(row and row.user_key for row in (turn, *owners)):
            raise
        return finding.find(tx, tenant, thread, None)


def user_of(found: Found) -> str | None:
    rows = (found.latest_run, found.history, *found.rows)
    return next((row.user_id for row in rows if row and row.user_id is not None), None)


def line_of(store: Store, thread: ThreadRef, runs_of: str) -> Flow[str]:
    """The name of the thread with which its line of forks began, which may be its own."""
    key, whose = turn_key(thread.tenant, runs_of), user_key(thread.tenant, thread.user)

    def read(tx: Tx) -> str:
        turn = tx.get(turns, key=key)
        if turn is None or turn.origin is None or turn.framework != thread.framework:
            return thread.name
        # The runs of a session may be under an alias, and then that is the origin.
        theirs = tx.find(threads, user_key=whose, app=thread.app) if thread.app and whose else []
        names = {alias_of(row.app, row.user_id, row.name): row.name for row in theirs}
        return str(names.get(turn.origin, turn.origin))

    return store.read(read)


def turn_name(framework: str, thread: str | None, role: str, text: str, repeat: int = 0) -> str:
    """By what was said. A message's id changes when history is compacted or sent again."""
    return digest(framework, thread, role, text, *([repeat] if repeat else [])).hex()[:24]


def read(store: Store, found: Found, happened_at: datetime | None) -> Flow[Conversation]:
    row = found.history
    assert row is not None
    archive, ref = archive_of(row.framework), finding.ref_of(row)
    stored = yield from archive.messages(store, ref)

    def withholding(tx: Tx) -> Withholding:
        return Withholding(log.read_if_revoked(tx, store, found.turn.key) if found.turn else [])

    # The log is read last: a result's citation is committed before the result.
    revoked = yield from store.read(withholding)
    line = yield from line_of(store, ref, found.runs_of)
    shown = revoked.applied(stored) if revoked.seen else stored
    hidden = {message.id for message in shown if message.withheld}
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
    conversation.updates, conversation.check = False, check
    return conversation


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
