"""A session's state, kept in a ledger as the framework's `FileSessionStore` keeps it in a file."""

from typing import Any

from agent_framework import AgentSession

from outlive.adapter import (
    LedgerLike,
    ThreadRef,
    Transcript,
    Tx,
    as_ledger,
    check_name,
    check_optional_name,
    delete_stored,
    flow,
    store_of,
    users_of_runs,
)
from outlive.history import tables, threads
from outlive_agent_framework import encoding
from outlive_agent_framework.history import FRAMEWORK, or_the_runs, user_of

SESSIONS = f"{FRAMEWORK}/sessions"
IMPORTED = f"{FRAMEWORK}/imported"
"""The digests of what the importer has brought."""


class OutliveSessionStore:
    """Keeps each session's state, which holds its pending approvals.

    ```python
    sessions = OutliveSessionStore(ledger, user="ann")
    session = await sessions.get("chat-18") or agent.create_session(session_id="chat-18")
    response = await agent.run("Where is order 17?", session=session)
    await sessions.set("chat-18", session)
    ```

    It has the methods of `SessionStore`, which is experimental and so is not inherited from.

    Args:
        ledger: A `Ledger`, or whatever `Ledger()` takes.
        user: Whose sessions they are. By default, one that is stored belongs to its
            `state["user_id"]`, or else to the durable run's user. The first user to write owns a
            session, and any other is refused.
    """

    def __init__(self, ledger: LedgerLike = None, *, user: str | None = None) -> None:
        self.ledger = as_ledger(ledger)
        self.user = check_optional_name(user, "The user's id")

    async def get(self, session_id: str) -> AgentSession | None:
        found = await self.snapshots(session_id, self.user).read.aio(1)
        return load_session(found[0]) if found else None

    async def set(self, session_id: str, session: AgentSession) -> None:
        # The framework's own form, so that the codecs given to `register_state_type` apply.
        snapshots = self.snapshots(session_id, user_of(session, self.user))
        await snapshots.replace.aio([session.to_dict()])

    async def delete(self, session_id: str) -> None:
        """As `ledger.threads.delete`: the thread of that name goes too, with its runs."""
        ref = self.snapshots(session_id, self.user).ref
        await flow.arun(store_of(self.ledger).write(lambda tx: _delete(tx, ref), fenced=False))

    def snapshots(self, session_id: str, user: str | None) -> Transcript:
        """Holds only the latest one."""
        name = check_name(session_id, "The session's id")
        return Transcript(store_of(self.ledger), SESSIONS, name, or_the_runs(user))


def _delete(tx: Tx, session: ThreadRef) -> None:
    tenant, name = session.tenant, session.name
    found = tx.find(tables.threads, tenant=tenant, name=name)
    rows = [row for row in found if row.framework.partition("/")[0] == FRAMEWORK]
    owners = {row.user_id for row in rows if not row.app} | users_of_runs(tx, tenant, name)
    for owner in owners:
        threads.check_user(session, owner)
    delete_stored(tx, ThreadRef(tenant, FRAMEWORK, name))
    if any(row.framework == IMPORTED for row in rows):
        # It stays as an empty one, so that importing its file again does not bring it back.
        tx.delete(tables.items, thread=session.key)
        rows = [row for row in rows if row.framework not in (SESSIONS, IMPORTED)]
    # Each user has checkpoints of their own under any name.
    for row in (row for row in rows if row.user_id in {*owners, session.user, None}):
        delete_stored(tx, ThreadRef(tenant, row.framework, name, row.user_id, row.app or None))


def load_session(stored: Any) -> AgentSession:
    """From the framework's own form, or from a durable run's, which keeps every type."""
    session = stored if type(stored) is dict and "type" in stored else encoding.load(stored)
    return session if isinstance(session, AgentSession) else AgentSession.from_dict(session)
