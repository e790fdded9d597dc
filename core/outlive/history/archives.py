"""How `ledger.threads` reads and forks what one framework has stored.

An adapter offers its `Archive` under the entry-point group `outlive.archives`, named after its
framework, so that a process which has made no agent finds it too.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, bindparam, select

from outlive.base.flow import Flow
from outlive.db import Query, Row, Store, Tx
from outlive.db.damage import MALFORMED
from outlive.errors import ConfigurationError, NotFound, UsageError
from outlive.history import threads
from outlive.history.messages import Message
from outlive.history.tables import items
from outlive.history.threads import ThreadRef

_start = bindparam("start", type_=BigInteger)
_some = select(items).where(items.c.thread == bindparam("thread")).limit(bindparam("limit"))
_ON_FROM = Query(_some.where(items.c.seq >= _start).order_by(items.c.seq))
_BACK_FROM = Query(_some.where(items.c.seq <= _start).order_by(items.c.seq.desc()))


class Window(NamedTuple):
    """A page of messages."""

    limit: int
    after: str | None = None
    """The id of the last message of the page before."""
    newest_first: bool = False

    def of(self, messages: Sequence[Message]) -> list[Message]:
        ordered = list(reversed(messages) if self.newest_first else messages)
        start = 0 if self.after is None else position_of(self.after, ordered) + 1
        return ordered[start : start + self.limit]


class Cut(NamedTuple):
    """A thread's messages, parted where no call is without its result."""

    kept: Sequence[Message]
    dropped: Sequence[Message]


def position_of(id: str, messages: Sequence[Message]) -> int:
    for position, message in enumerate(messages):
        if message.id == id:
            return position
    raise NotFound(f"The thread has no message {id!r}.")


class Archive:
    def messages(self, store: Store, thread: ThreadRef) -> Flow[list[Message]]:
        """All of them, oldest first, each with an id that stays the same."""
        raise NotImplementedError

    def page(self, store: Store, thread: ThreadRef, window: Window) -> Flow[list[Message]]:
        return window.of((yield from self.messages(store, thread)))

    def begins_item(self, message: Message) -> bool:
        """False if it cannot be parted from the message before it."""
        return True

    def fork(
        self, store: Store, thread: ThreadRef, to: ThreadRef, cut: Cut
    ) -> Flow[Callable[[Tx], None]]:
        """Read what the new thread is to hold, and return what writes it. By then it exists."""
        raise NotImplementedError

    def of_input(self, input: Any) -> Sequence[Message]:
        """A run's input, as `Durable._prepare_input` returned it."""
        return [Message(role="user", text=input)] if isinstance(input, str) else []


class TranscriptArchive(Archive):
    """For threads that are a `Transcript`. A page costs the same however long the thread is."""

    def read(self, stored: Any) -> Sequence[Message]:
        """The messages in one stored value."""
        raise NotImplementedError

    def _in(self, store: Store, row: Row) -> list[Message]:
        try:
            found = enumerate(self.read(store.unpack(row.payload, strict=False)))
        except MALFORMED:
            return [Message(role="system", id=f"{row.seq}.0", damaged=("role", "text"))]
        return [one.model_copy(update={"id": f"{row.seq}.{n}"}) for n, one in found]

    def begins_item(self, message: Message) -> bool:
        return message.id.endswith(".0")

    def messages(self, store: Store, thread: ThreadRef) -> Flow[list[Message]]:
        query = select(items).where(items.c.thread == thread.key).order_by(items.c.seq)
        rows = yield from store.read(lambda tx: tx.all(query), single=True)
        return [message for row in rows for message in self._in(store, row)]

    def page(self, store: Store, thread: ThreadRef, window: Window) -> Flow[list[Message]]:
        step, query = (-1, _BACK_FROM) if window.newest_first else (1, _ON_FROM)
        after = None if window.after is None else _place(window.after)
        found: list[Message] = []
        start = after[0] if after else sys.maxsize * -step
        while len(found) < window.limit:
            rows = yield from _read(store, query, thread, start, window.limit + 1)
            for one in (one for row in rows for one in self._in(store, row)[::step]):
                if after is None or (
                    _place(one.id) < after if step < 0 else _place(one.id) > after
                ):
                    found.append(one)
            if len(rows) <= window.limit:
                break
            start = rows[-1].seq + step
        return found[: window.limit]

    def fork(
        self, store: Store, thread: ThreadRef, to: ThreadRef, cut: Cut
    ) -> Flow[Callable[[Tx], None]]:
        last = _place(cut.kept[-1].id)[0] if cut.kept else 0
        query = select(items).where(items.c.thread == thread.key, items.c.seq <= last)
        rows = yield from store.read(lambda tx: tx.all(query), single=True)
        if last and all(row.seq != last for row in rows):
            raise NotFound(f"Thread {thread.name!r} was rewritten meanwhile. Read it again.")

        def write(tx: Tx) -> None:
            tx.insert_many(items, [{**row._asdict(), "thread": to.key} for row in rows])
            threads.advance(tx, threads.lock_or_create(tx, to), last)

        return write


def _read(store: Store, query: Query, thread: ThreadRef, start: int, limit: int) -> Flow[list[Row]]:
    given = {"thread": thread.key, "start": start, "limit": limit}
    return store.read(lambda tx: tx.all(query, **given), single=True)


def _place(id: str) -> tuple[int, int]:
    seq, _, part = id.partition(".")
    if not (seq.isdecimal() and part.isdecimal() and len(id) < 19):
        raise UsageError("after= takes the cursor of the page before.")
    return int(seq), int(part)


known: dict[str, Archive] = {}


@functools.cache
def _offered() -> metadata.EntryPoints:
    """Looking takes milliseconds, and a list asks for each thread whose framework has none."""
    return metadata.entry_points(group="outlive.archives")


def archive_of(framework: str) -> Archive:
    if framework not in known:
        for entry in _offered().select(name=framework):
            known.setdefault(framework, entry.load())
    if framework not in known:
        raise ConfigurationError(
            f"This process cannot read {framework} threads: their adapter offers no Archive."
        )
    return known[framework]
