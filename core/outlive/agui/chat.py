"""Which stored thread a client's `threadId` means. A client's ids are its user's own.

The `threadId` "t1" is stored as the thread `agui:support:ann:t1`, and a run's id is a digest of the
agent, the user, the thread and the message's `id`.

Another thread of the user's works as a `threadId` too, such as one from `ledger.threads.list`, if
its latest run is this agent's. So does a fork without runs, if the first thread of its line does
and no other agent has run on a fork in that line. Any other is an empty thread: someone else's,
another agent's, or one with no run left to tell by.
"""

import contextlib
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote

from sqlalchemy import select

from outlive.base.names import check_name, digest
from outlive.db import Row, Store, Tx
from outlive.errors import NotFound
from outlive.kernel.durable import Durable
from outlive.ledger import Ledger
from outlive.runs.model import ENDED, Caller
from outlive.runs.new_rows import NO_PLACE
from outlive.runs.tables import runs, turn_key
from outlive.threads import lookup

MAX_ID = 512


@dataclass(frozen=True)
class Chat:
    agent: Durable
    store: Store
    user: str
    thread: str

    @classmethod
    def of(cls, tx: Tx, agent: Durable, store: Store, user: str, thread_id: str) -> Self:
        """A new thread is named under its user's prefix. One that they have keeps its name."""

        def theirs(name: str) -> lookup.Found | None:
            with contextlib.suppress(NotFound):
                return lookup.find(tx, store.tenant, name, user)
            return None

        check_name(thread_id, "threadId", limit=MAX_ID)
        prefix = _prefix(agent, user)
        name = check_name(prefix + thread_id.removeprefix(prefix), "threadId, with its prefix,")
        found = None if theirs(name) else theirs(thread_id)
        if found and found.framework == agent.framework and _is_chat(tx, agent, user, found):
            name = thread_id
        return cls(agent, store, user, name)

    @property
    def ledger(self) -> Ledger:
        ledger: Ledger = self.agent.ledger.scoped(self.store.tenant)
        return ledger

    @property
    def caller(self) -> Caller:
        return Caller(tenant=self.store.tenant, thread=self.thread, user=self.user)

    @property
    def turn(self) -> bytes:
        return turn_key(self.store.tenant, self.thread)

    def run_id(self, message_id: str) -> str:
        """From the message, since a client that sends it again makes up another runId.

        A digest, since a run's tombstone must not tell whose it was.
        """
        check_name(message_id, "A message's id", limit=MAX_ID)
        thread = self.thread.removeprefix(_prefix(self.agent, self.user))
        return f"agui-{digest('agui', self.agent.name, self.user, thread, message_id).hex()}"

    def runs(self, tx: Tx) -> list[Row]:
        """In the thread's order."""
        query = select(runs).where(runs.c.turn == self.turn, runs.c.user_id == self.user)
        return tx.all(query.where(runs.c.position != NO_PLACE).order_by(runs.c.position))


def _prefix(agent: Durable, user: str) -> str:
    return f"agui:{quote(agent.name)}:{quote(user, safe='@')}:"


def _is_chat(tx: Tx, agent: Durable, user: str, found: lookup.Found) -> bool:
    """What other agents do on a user's behalf is not for that user to read. In doubt it is not."""

    def is_ours(run: Row | None) -> bool:
        return run is not None and (run.agent, run.user_id, run.parent) == (agent.name, user, None)

    if found.latest_run or not (turn := found.turn) or turn.origin is None:
        return is_ours(found.latest_run)
    # It may be a fork of any other fork in its line.
    line = select(runs).where(runs.c.user_key == turn.user_key, runs.c.origin == turn.origin)
    if tx.first(line.where((runs.c.agent != agent.name) | runs.c.parent.is_not(None)).limit(1)):
        return False
    first = select(runs).where(runs.c.turn == turn_key(found.tenant, turn.origin))
    return turn.origin.startswith(_prefix(agent, user)) or is_ours(
        tx.first(first.order_by(runs.c.position.desc()).limit(1))
    )


def current(thread: list[Row]) -> Row | None:
    """The run that has the turn, or else the last that began."""
    still_open = next((run for run in thread if run.status not in ENDED), None)
    return still_open or next((run for run in reversed(thread) if run.attempt), None)
