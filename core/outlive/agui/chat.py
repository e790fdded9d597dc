"""One caller's thread. The ids that a client chooses are its user's, and never the tenant's."""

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
from outlive.runs.creating import NO_PLACE
from outlive.runs.model import ENDED, Caller
from outlive.runs.tables import run_key, runs, turn_key
from outlive.threads import finding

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

        def theirs(name: str) -> finding.Found | None:
            with contextlib.suppress(NotFound):
                return finding.find(tx, store.tenant, name, user)
            return None

        check_name(thread_id, "threadId", limit=MAX_ID)
        prefix = f"agui:{quote(agent.name)}:{quote(user, safe='@')}:"
        name = check_name(prefix + thread_id.removeprefix(prefix), "threadId, with its prefix,")
        if theirs(name) is None and (found := theirs(thread_id)) is not None:
            # What other agents do on a user's behalf is not for that user to read.
            run = found.latest_run
            is_chat = run is None or (run.agent == agent.name and run.parent is None)
            if is_chat and found.framework == agent.framework:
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

    def run_id(self, given: str) -> str:
        """A digest, since a run's tombstone must not tell whose it was."""
        check_name(given, "runId", limit=MAX_ID)
        return f"agui-{digest('agui', self.agent.name, self.user, given).hex()}"

    def run(self, tx: Tx, run_id: str) -> Row | None:
        run = tx.get(runs, key=run_key(self.store.tenant, run_id))
        return run if run and (run.turn, run.user_id) == (self.turn, self.user) else None

    def runs(self, tx: Tx) -> list[Row]:
        """In the thread's order."""
        query = select(runs).where(runs.c.turn == self.turn, runs.c.user_id == self.user)
        return tx.all(query.where(runs.c.position != NO_PLACE).order_by(runs.c.position))


def current(thread: list[Row]) -> Row | None:
    """The run that has the turn, or else the last that began."""
    still_open = next((run for run in thread if run.status not in ENDED), None)
    return still_open or next((run for run in reversed(thread) if run.attempt), None)
