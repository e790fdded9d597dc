"""`ledger.memory`."""

import builtins
import contextlib
import re
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import select

from outlive.base.flow import Flow, operation
from outlive.base.names import check_name, check_optional_name, digest, user_key
from outlive.db import Store, Tx
from outlive.db.records import PAGE_SIZE, Page, read_page
from outlive.decisions.deciding import Decider, Subject
from outlive.decisions.model import Action
from outlive.errors import NotFound, UsageError
from outlive.kernel.current import current_caller
from outlive.memory import namespaces, once, owning, reading, reindexing, threads
from outlive.memory.drafts import Draft, MemoryFields, check_importance, found_in, memory_of
from outlive.memory.library import Change, Library
from outlive.memory.model import (
    DEFAULT_IMPORTANCE,
    DEFAULT_SPACE,
    Found,
    Memory,
    Shelf,
    check_limit,
)
from outlive.memory.tables import memories, receipts, shelves

_ID = re.compile("[0-9a-f]{40}")


def _draft(given: str | MemoryFields) -> Draft:
    fields: Any = {"text": given} if isinstance(given, str) else given
    known = MemoryFields.__annotations__.keys()
    if not isinstance(fields, Mapping) or "text" not in fields or fields.keys() - known:
        raise UsageError(
            "Each memory of a batch is a text, or a dict with `text` and any of "
            f"{', '.join(list(known)[1:])}; got {repr(given)[:200]}."
        )
    draft = Draft(**fields)
    if not draft.text.strip():
        raise UsageError("A memory's text must not be empty.")
    if draft.ref == "":
        raise UsageError("ref must not be empty.")
    return draft


class Memories:
    """Store and search what an agent has learned about a user.

    A memory belongs to a tenant, a user and a space, and is the same memory whichever framework
    asks. Inside a run the tenant and `user` are by default the run's. Anywhere else `user` must be
    given. `ledger.erase(user=...)` removes a user's memories in every space, with all that derives
    from them.

    A replayed run stores each write once, so it undoes no change that was made since. A write is
    recognized by its place in the run and its content. If a replay makes up another ref or text,
    that is another write, so make such values in `current_run().step(...)`.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._library = Library(store)

    @operation
    def remember(
        self,
        text: str,
        *,
        user: str | None = None,
        space: str = DEFAULT_SPACE,
        ref: str | None = None,
        category: str | None = None,
        importance: float = DEFAULT_IMPORTANCE,
        metadata: Mapping[str, Any] | None = None,
        ttl: timedelta | float | None = None,
        happened_at: datetime | None = None,
        thread: str | None = None,
        if_version: int | None = None,
    ) -> Flow[Memory]:
        """Store a memory.

        Args:
            space: Keeps sets of one user's memories apart. Each is searched on its own.
            ref: Your own name for it. Writing that again never makes a second memory: it replaces
                every field, and keeps the earlier version if the text has changed.
            importance: From 0 to 1, for `recall(min_importance=...)`.
            ttl: How long it lives, as a timedelta or seconds. By default, for ever. No read shows
                an expired memory, and `ledger.prune` frees its room.
            happened_at: The time that it tells of. Its date is searched along with the text.
            thread: Where it was learned. By default the current run's thread.
            if_version: Raise `MemoryConflict` unless the memory is at this version; 0 if it must
                not exist yet.
        """
        fields = MemoryFields(
            text=text,
            ref=ref,
            category=category,
            importance=importance,
            metadata=metadata,
            ttl=ttl,
            happened_at=happened_at,
            if_version=if_version,
        )
        stored = yield from self.remember_many.flow([fields], user=user, space=space, thread=thread)
        return stored[0]

    @operation
    def remember_many(
        self,
        batch: Iterable[str | MemoryFields],
        *,
        user: str | None = None,
        space: str = DEFAULT_SPACE,
        key: str | None = None,
        thread: str | None = None,
    ) -> Flow[builtins.list[Memory]]:
        """Store all of these memories or none.

        Args:
            batch: Texts, or dicts of `text` and the other fields that `remember` takes.
            key: Makes the batch safe to send again: a repeat stores nothing and returns the first
                answer. The same key with other memories raises `MemoryConflict`.
        """
        if isinstance(batch, str | Mapping) or not isinstance(batch, Iterable):
            raise UsageError("remember_many takes a list of memories. For one, call remember.")
        shelf, drafts = self._shelf(space, user), [_draft(one) for one in batch]
        stamps = yield from self._library.write(
            [Change.put(shelf, draft) for draft in drafts],
            key=check_optional_name(key, "key"),
            thread=check_optional_name(thread, "thread"),
        )
        return [memory_of(shelf, d.content, s) for d, s in zip(drafts, stamps, strict=True) if s]

    @operation
    def remember_thread(
        self,
        thread: str,
        *,
        user: str | None = None,
        space: str = DEFAULT_SPACE,
        happened_at: datetime | None = None,
    ) -> Flow[None]:
        """Make a memory of each message of the user and the agent that has not been one yet.

        Call it as often as you like, best after each run. A call reads the whole thread, and adds
        what is new in one transaction. It leaves out tool results, reasoning, withheld messages and
        the memories that `OutliveMemoryProvider` showed.

        - A message whose memory was forgotten or corrected stays out. So does one that ADK's
          `add_session_to_memory` or `OutliveMemoryProvider` has stored in the same space.
        - The messages that a fork has copied from its source are stored once for both.
        - After trimming, compaction or a regenerated reply, the old messages stay until you forget
          them. A summary is added if `threads.messages` shows it. Messages that an ADK rewind took
          back are removed.
        - Outside ADK a message is known by its role, its text and how often the thread has had that
          text before. So a word-for-word repeat of a message that was trimmed away is not stored
          again. Nor is one that another fork of the same source has had, or a deleted thread with
          the same id.
        - Memories do not say which reply drew on which source. A revocation withholds all the
          replies that one call has added after the citation, the earlier ones among them too, and a
          summary that quotes a cited result. If the thread's last run is revoked already, its new
          replies are stored as notices.

        Args:
            user: By default the run's, or else the thread's. The thread of another user is
                `NotFound`, and one that has no user needs this.
            happened_at: For messages that have no time of their own, as those of ADK and Pydantic
                AI have. By default, when the thread was last changed.
        """
        if not isinstance(happened_at, datetime | None):
            raise UsageError(f"happened_at must be a datetime, not {happened_at!r}.")
        store, caller = Store(self._store.database, self._store.tenant), current_caller()
        whose = caller.user if user is None and caller is not None else user
        asked, about = self._library.shelf(space, whose), check_name(thread, "The thread's id")
        receipt = once.in_run(asked, lambda: digest("thread", about), idempotent=True)

        def find(tx: Tx) -> Any:
            try:
                return threads.find(tx, store.tenant, thread, whose, or_nobodys=user is not None)
            except NotFound:
                if receipt is None or tx.get(receipts, key=receipt.key) is None:
                    raise
                return None  # this is a replay, and the thread has been deleted since

        while (found := (yield from store.read(find))) is not None:
            shelf = self._shelf(space, whose or threads.user_of(found))
            if found.history is None:
                return
            conversation = yield from threads.read(store, found, happened_at)
            runs_of = found.runs_of if found.turn else None
            with contextlib.suppress(threads.Revoked):
                yield from self._library.take_in(
                    shelf, conversation, runs_of=runs_of, receipt=receipt
                )
                return

    @operation
    def recall(
        self,
        query: str,
        *,
        user: str | None = None,
        space: str = DEFAULT_SPACE,
        limit: int = 10,
        category: str | None = None,
        min_importance: float = 0,
        metadata: Mapping[str, Any] | None = None,
    ) -> Flow[builtins.list[Memory]]:
        """The memories that best match `query`, which is plain text, best first.

        With `metadata`, only those that have each of its values.
        """
        if not isinstance(query, str):
            raise UsageError(f"The query must be a string, not {type(query).__name__}.")
        check_limit(limit)
        if not isinstance(metadata, Mapping | None):
            raise UsageError(f"metadata must be a dict, not {type(metadata).__name__}.")
        check_optional_name(category, "category")
        check_importance(min_importance, "min_importance")

        def keep(found: Found) -> bool:
            memory = found.memory
            return (
                category in (None, memory.category)
                and memory.importance >= min_importance
                and all(item in memory.metadata.items() for item in (metadata or {}).items())
            )

        shelf = yield from self._stored_shelf(space, user)
        best = yield from self._library.search(shelf, query, limit=limit, keep=keep, damaged=True)
        return [found.memory for found in best]

    @operation
    def get(
        self,
        id: str | None = None,
        *,
        ref: str | None = None,
        user: str | None = None,
        space: str | None = None,
    ) -> Flow[Memory]:
        """A memory by its id, or by its ref and user. Raises `NotFound`.

        An id alone is enough. With `user=`, it must be that user's.
        """
        where = yield from self._locate(id, ref, user, space)
        found = None if where is None else (yield from self._library.get(*where))
        if found is None:
            raise NotFound(f"There is no memory {id or ref!r}.")
        return found.memory

    @operation
    def versions(
        self,
        id: str | None = None,
        *,
        ref: str | None = None,
        user: str | None = None,
        space: str | None = None,
    ) -> Flow[builtins.list[Memory]]:
        """Each text that a memory has had, oldest first and ending with today's."""
        store, where = self._store, (yield from self._locate(id, ref, user, space))
        found = where and (yield from store.read(lambda tx: reading.history(tx, store, *where)))
        if not found:
            raise NotFound(f"There is no memory {id or ref!r}.")
        return found

    @operation
    def list(
        self,
        *,
        user: str | None = None,
        space: str = DEFAULT_SPACE,
        category: str | None = None,
        limit: int = PAGE_SIZE,
        after: str | None = None,
    ) -> Flow[Page[Memory]]:
        """A user's memories, oldest first. The turns of a conversation stay together."""
        store, shelf = self._store, (yield from self._stored_shelf(space, user))
        number = select(shelves.c.id).where(shelves.c.key == shelf.key).scalar_subquery()
        query = select(memories).where(memories.c.shelf == number)
        if category is not None:
            query = query.where(memories.c.category == check_name(category, "category"))

        def read(tx: Tx) -> Page[Memory]:
            return read_page(
                tx,
                query.where(reading.live_at(tx.now)),
                [memories.c.slot],
                lambda row: found_in(store, shelf, row).memory,
                limit=limit,
                after=after,
            )

        page = yield from store.read(read, single=True)
        yield from self._library.recalled(page)
        return page

    @operation
    def spaces(self, *, user: str | None = None) -> Flow[builtins.list[str]]:
        """The user's spaces that hold a memory: the default one first, and then by name.

        Among them are the LangGraph namespaces that were declared to be the user's.
        """
        found = yield from self._spaces(self._shelf(DEFAULT_SPACE, user))
        return sorted(found, key=lambda space: (space != DEFAULT_SPACE, space))

    @operation
    def forget(
        self,
        id: str | None = None,
        *,
        ref: str | None = None,
        user: str | None = None,
        space: str | None = None,
        by: str | None = None,
    ) -> Flow[bool]:
        """Remove a memory, with its earlier versions, index entries and vectors.

        Returns False if it was not there. With `by`, it is among the `decisions`, which keep
        nothing of its text.
        """
        decider = Decider(self._store, by)
        if (where := (yield from self._locate(id, ref, user, space))) is None:
            if decider.is_person:
                yield from self._store.read(
                    lambda tx: decider.check(tx, "memory", str(id), repeats=True)
                )
            return False
        shelf, key = where

        def note(tx: Tx, was_there: bool) -> None:
            if was_there:
                subject = Subject(key.hex(), user_key=user_key(shelf.tenant, shelf.user))
                decider.note_if_named(tx, Action.FORGET, subject)
            elif decider.is_person:
                decider.check(tx, "memory", key.hex(), repeats=True)

        (stamp,) = yield from self._library.write([Change(shelf, key, None)], then=note)
        return stamp is not None

    @operation
    def unembedded(self, *, user: str | None = None) -> Flow[int]:
        """How many of the tenant's memories, or one user's, lack a vector from this embedder."""
        if self._library.embedder is None:
            raise UsageError("This ledger has no embedder. Give it one: Ledger(embed=...).")
        user = check_optional_name(user, "user")
        return reindexing.count_unembedded(self._store, self._library.embedder, user)

    @operation
    def reindex(self, *, user: str | None = None, prune: bool = False) -> Flow[int]:
        """Embed the memories that `unembedded` counts, and return how many those were.

        It also brings the keyword index up to the installed stemmer. With `prune` it removes the
        vectors of other embedders. It works beside live traffic, and can be interrupted and called
        again.
        """
        user = check_optional_name(user, "user")
        return reindexing.reindex(self._store, self._library.embedder, user, prune)

    def _correct(
        self, name: str, text: str, user: str, space: str, thread: str | None
    ) -> Flow[str | None]:
        shelf = yield from self._stored_shelf(space, user)
        return (yield from self._library.correct(shelf, name, text, thread))

    def _shelf(self, space: str, user: str | None) -> Shelf:
        if user is None and (caller := current_caller()) is not None:
            user = caller.user
        if user is None:
            raise UsageError("Say whose memory this is: pass user=, here or to the run.")
        return self._library.shelf(space, user)

    def _spaces(self, of: Shelf) -> Flow[dict[str, Shelf]]:
        return self._store.read(lambda tx: owning.spaces_of(tx, of.tenant, str(of.user)))

    def _stored_shelf(self, space: str, user: str | None) -> Flow[Shelf]:
        """A namespace that was declared to be the user's has a shelf which does not name them."""
        shelf = self._shelf(space, user)
        if namespaces.holds_memories(space):
            return shelf
        return (yield from self._spaces(shelf)).get(space, shelf)

    def _locate(
        self, id: str | None, ref: str | None, user: str | None, space: str | None
    ) -> Flow[tuple[Shelf, bytes] | None]:
        if (id is None) == (ref is None) or not isinstance(id or ref, str):
            raise UsageError("Name the memory by its id or by ref=: one of them, as a string.")
        if ref is not None:
            shelf = yield from self._stored_shelf(DEFAULT_SPACE if space is None else space, user)
            return shelf, shelf.key_of(ref)
        if id is None or not _ID.fullmatch(id):
            return None
        if user is None and (caller := current_caller()) is not None:
            user = caller.user
        key, tenant = bytes.fromhex(id), self._store.tenant
        on = yield from self._store.read(lambda tx: reading.locate(tx, key))
        if on and on.tenant == tenant and user in (None, on.user) and space in (None, on.space):
            return on, key
        if on and user and space and on == (yield from self._stored_shelf(space, user)):
            return on, key
        return None
