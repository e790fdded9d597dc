"""The SDK's `Session`, kept in a ledger."""

import json
from typing import Any

from agents import SessionSettings, TResponseInputItem
from agents.memory.session_settings import coerce_session_settings, resolve_session_limit

from outlive import UsageError
from outlive.adapter import LedgerLike, as_ledger, clear_stored, current_attempt, flow, store_of
from outlive_openai_agents import compaction
from outlive_openai_agents.private import SessionHooks

FRAMEWORK = "openai-agents"
HANDOFFS = f"{FRAMEWORK}/handoffs"
"""Beside a thread: where its next turn begins."""


class OutliveSession(SessionHooks):
    """One conversation's history. It holds no connection, so make one for each request.

    Each call is one transaction. A batch is stored whole or not at all, and once even if the reply
    to its commit is lost. A write that has begun ends before its caller's cancellation is raised,
    so a finished tool keeps its record.

    It works under the SDK's compacting and encrypting sessions. A kill during a compaction leaves
    the old history or the new, and a `pop_item` with a wrong key raises and removes nothing. With
    both wrappers one hides the session from the other, so two losses remain, as over any session:

    - With encryption outermost, a `pop_item` with a wrong key **erases the history**.
    - With compaction outermost, a kill during `run_compaction()` **can leave no history**.
      Automatic compaction is safe.

    A subclass that overrides `get_items`, `add_items` or `clear_session` is compacted through those
    methods, so not atomically. One that overrides `pop_item` loses the check of the key. If the
    session has a `limit`, compaction replaces only the newest items, and the older ones stay in
    front of the summary.

    Args:
        session_id: The thread's id within the ledger's tenant.
        ledger: A `Ledger`, or whatever `Ledger()` takes. For a tenant, `ledger.scoped("acme")`.
        user: Whose thread it is. The first user to write owns it, and any other gets
            `ThreadOwnedByAnother`. A session without a user is not checked.
        session_settings: The SDK's settings: a default `limit` for `get_items`.
    """

    _transcript: compaction.Compactable

    def __init__(
        self,
        session_id: str,
        ledger: LedgerLike = None,
        *,
        user: str | None = None,
        session_settings: SessionSettings | dict[str, Any] | None = None,
    ) -> None:
        self.ledger = as_ledger(ledger)
        self._user = user
        self.session_id = session_id
        self.session_settings = coerce_session_settings(
            SessionSettings() if session_settings is None else session_settings
        )

    @property
    def user(self) -> str | None:
        return self._user

    @property
    def session_id(self) -> str:
        return self._transcript.ref.name

    @session_id.setter
    def session_id(self, value: str) -> None:
        self._transcript = compaction.Compactable(
            store_of(self.ledger),
            FRAMEWORK,
            value,
            self.user,
            lambda: resolve_session_limit(None, self.session_settings),
        )

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """The newest `limit` items, oldest first. A limit of zero or less gives none."""
        limit = resolve_session_limit(limit, self.session_settings)
        self._report_window(limit)
        return await self._transcript.read.aio(limit)

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        """Append all of `items`, or none of them."""
        await self._transcript.append.aio(self._storable(items))

    async def clear_session(self) -> None:
        """Delete the thread as `ledger.threads.delete` does, except that it stays its user's.

        That deletes its runs too. Called by compaction, or by a run of this thread, it removes only
        the items. To rewrite history yourself and keep the runs, use `pop_item`. If you put replies
        or results back after a clear, a revocation still reaches them, but not their quotes.
        """
        ref, attempt, steps = self._transcript.ref, current_attempt(), compaction.steps_under_way()
        # A run that clears its own thread has yet to give its answer.
        is_own = attempt is not None and (attempt.tenant, attempt.thread) == (ref.tenant, ref.name)
        if compaction.is_replacing(steps):
            await self._transcript.replace.aio([])
        elif steps or is_own:
            await self._transcript.clear.aio()
        else:
            store = store_of(self.ledger)
            await flow.arun(store.write(lambda tx: clear_stored(tx, store, ref)))

    def close(self) -> None:
        """There is nothing to release: the connections are the ledger's, and others share them."""

    def _storable(self, items: list[TResponseInputItem]) -> list[object]:
        """`items` as they will be read back."""
        if isinstance(items, dict | str | bytes):
            raise UsageError(f"items must be a list of items, not a {type(items).__name__}.")
        return [as_json(item) for item in items or () if item is not None]

    def __repr__(self) -> str:
        user = "" if self.user is None else f", user={self.user!r}"
        return f"{type(self).__name__}({self.session_id!r}, {self.ledger!r}{user})"


def as_json(item: object) -> object:
    """What JSON can hold comes back as JSON, as from the SDK's sessions: an enum as its value.

    The ledger keeps the rest with its types, or names the place that it cannot store.
    """
    try:
        return item if _is_json(item) else json.loads(json.dumps(item, ensure_ascii=False))
    except (TypeError, ValueError, RecursionError):
        return item


def _is_json(value: object) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    return value is None or type(value) in (str, int, float, bool)
