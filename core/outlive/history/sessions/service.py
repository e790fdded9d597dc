"""The operations on one framework's sessions."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from outlive.base.flow import Flow, operation
from outlive.base.names import check_name
from outlive.db import Store, Tx
from outlive.db.records import PAGE_SIZE, Page, read_page
from outlive.errors import UnstorableValue
from outlive.history import items, threads
from outlive.history.items import Item
from outlive.history.sessions import adopting, appending, reading, state
from outlive.history.sessions.model import (
    Appended,
    Entry,
    Scope,
    SessionExists,
    State,
    StoredSession,
)
from outlive.history.threads import ThreadRef


@dataclass(frozen=True)
class Sessions:
    store: Store
    framework: str

    def ref(self, app: str, user: str, name: str) -> ThreadRef:
        """A session's thread, in the current tenant."""
        return self._within(app, check_name(user, "The user's id", empty=True), name)

    def _within(self, app: str, user: str | None, name: str = "") -> ThreadRef:
        check_name(app, "The app's name", empty=True)
        return ThreadRef(self.store.tenant, self.framework, name, user, app)

    @operation
    def create(self, ref: ThreadRef, initial: State, stamp: float) -> Flow[StoredSession]:
        """Start a session, or raise `SessionExists` and change nothing."""
        changes = state.to_rows(self.store, ref, initial, f"of session {ref.name!r}")

        def op(tx: Tx) -> reading.Rows:
            if not threads.create(tx, ref, stamp):
                raise SessionExists(f"Session with id {ref.name} already exists.")
            state.write(tx, changes)
            state.keep_initial(tx, ref, changes)
            return reading.load(tx, ref, 0, None)

        created = reading.loaded(self.store, ref, (yield from self.store.write(op)))
        assert created is not None
        return created

    @operation
    def load(
        self, ref: ThreadRef, *, last: int | None = None, since: float | None = None
    ) -> Flow[StoredSession | None]:
        """A session with the `last` of its items that are stamped `since` or later."""
        rows = yield from self.store.read(
            lambda tx: reading.load(tx, ref, last, since), single=True
        )
        return reading.loaded(self.store, ref, rows)

    @operation
    def initial(self, ref: ThreadRef) -> Flow[State]:
        """The state of its own that it was created with. Not known of one that was adopted."""
        rows = yield from self.store.read(
            lambda tx: tx.tuples(reading.INITIAL_STATE, scope=ref.key), single=True
        )
        return state.decode(self.store, [(Scope.SESSION, row[1], row[2]) for row in rows])

    def filling(
        self, ref: ThreadRef, entries: Sequence[Entry], initial: State, final: State
    ) -> Callable[[Tx], None]:
        """What writes a fork into its empty thread. The entries' changes are not made again."""
        batch = [self._encode(ref, entry._replace(changes={})).item for entry in entries]
        first, last = (
            state.to_rows(self.store, ref, one, f"of session {ref.name!r}")
            for one in (initial, final)
        )

        def write(tx: Tx) -> None:
            items.append(tx, threads.lock_or_create(tx, ref), batch)
            state.write(tx, last)
            state.keep_initial(tx, ref, first)

        return write

    @operation
    def append(self, ref: ThreadRef, revision: int, entries: Sequence[Entry]) -> Flow[Appended]:
        """Store all the entries with their changes to state, or none of them.

        Raises `SessionMissing`, or `SessionChanged` if the session is no longer at `revision`.
        """
        batch = [self._encode(ref, entry) for entry in entries]
        return (yield from self.store.write(lambda tx: appending.append(tx, ref, revision, batch)))

    def _encode(self, ref: ThreadRef, entry: Entry) -> appending.Encoded:
        if not math.isfinite(entry.stamp):
            raise UnstorableValue(f"{entry.what} has the timestamp {entry.stamp}. Give it a time.")
        changes = state.to_rows(self.store, ref, entry.changes, f"in {entry.what}")
        payload = self.store.seal(entry.content, entry.what)
        same = hashlib.blake2b(entry.content, digest_size=20, key=ref.key).digest()
        return appending.Encoded(Item(payload, same, float(entry.stamp)), changes)

    @operation
    def adopt(
        self, ref: ThreadRef, entries: Sequence[Entry], final: State, stamp: float
    ) -> Flow[bool]:
        """Copy what this store lacks of another store's session; False if it lacked nothing.

        The state becomes `final`: the entries' changes are not made again, since shared state has
        moved on. Raises `SessionChanged`, and copies nothing, if the two sides have parted.
        """
        batch = [self._encode(ref, entry._replace(changes={})).item for entry in entries]
        rows = state.to_rows(self.store, ref, final, f"of session {ref.name!r}")

        def op(tx: Tx) -> bool:
            copied = adopting.adopt_items(tx, ref, batch, stamp)
            return adopting.adopt_state(tx, self.store, rows) or copied

        return (yield from self.store.write(op))

    @operation
    def adopt_shared(self, ref: ThreadRef, shared: State) -> Flow[bool]:
        """`adopt`, for the state of `ref`'s app or user. The session need not exist."""
        rows = state.to_rows(self.store, ref, shared, f"of app {ref.app!r}")
        return (yield from self.store.write(lambda tx: adopting.adopt_state(tx, self.store, rows)))

    @operation
    def lacking(self, ref: ThreadRef, theirs: State) -> Flow[Sequence[str]]:
        """The names in another store's state whose values have not been adopted."""
        rows = state.to_rows(self.store, ref, theirs, f"of app {ref.app!r}")
        return (yield from self.store.read(lambda tx: adopting.lacking_state(tx, self.store, rows)))

    @operation
    def user_state(self, app: str, user: str) -> Flow[dict[str, Any]]:
        key = state.scope_key(self.ref(app, user, ""), Scope.USER)
        rows = yield from self.store.read(
            lambda tx: tx.tuples(reading.STATE, scope=key), single=True
        )
        found = state.decode(self.store, [(Scope.USER, row[1], row[2]) for row in rows])
        return {name: value for (_, name), value in found.items()}

    @operation
    def list(
        self,
        app: str,
        user: str | None = None,
        *,
        limit: int | None = PAGE_SIZE,
        after: str | None = None,
    ) -> Flow[Page[StoredSession]]:
        """Sessions with their state and no items, oldest stamp first. `limit=None` gives all."""
        within = self._within(app, user)
        size = 2**62 if limit is None else limit

        def op(tx: Tx) -> Page[StoredSession]:
            query = reading.listing(within)
            page = read_page(tx, query, reading.ORDER, lambda row: row, limit=size, after=after)
            return Page(reading.with_state(tx, self.store, within, page), page.cursor)

        return (yield from self.store.read(op))
