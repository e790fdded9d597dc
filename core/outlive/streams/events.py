"""`ledger.runs.events`."""

from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import Literal, Self

from outlive.base import flow
from outlive.base.flow import Flow
from outlive.base.names import check_name
from outlive.db import Store, Tx
from outlive.errors import UsageError
from outlive.runs.model import ENDED, Watched
from outlive.runs.tables import runs
from outlive.runs.views import find
from outlive.streams import poller
from outlive.streams.cursors import Cursor
from outlive.streams.model import RunEvent
from outlive.streams.reading import Reading

Until = Literal["end", "waiting", "now"]


class Events:
    """For `for` or `async for`. Iterating it again goes on where it was left."""

    def __init__(self, store: Store, run_id: str, after: str | None, until: Until) -> None:
        if until not in ("end", "waiting", "now"):
            raise UsageError(f'until must be "end", "waiting" or "now", not {until!r}.')
        self._store, self._run_id = (
            Store(store.database, store.tenant),
            check_name(run_id, "run_id"),
        )
        self._cursor, self._until, self._read = Cursor.parse(after), until, (0, 0)
        self._ready: deque[RunEvent] = deque()
        self._sight: poller.Sight | None = None
        self.is_over = False

    def _look(self, tx: Tx) -> Reading:
        run = find(tx, self._store.tenant, self._run_id)
        return Reading(tx, self._store, run, self._cursor, self._read)

    def more(
        self, seconds: float = 3600, others: tuple[poller.Sight, ...] = ()
    ) -> Flow[deque[RunEvent]]:
        """Wait this long at most for the run or `others` to change. The caller takes its fill."""
        store = self._store
        if self._ready or self.is_over:
            return self._ready
        if self._sight is not None:
            yield from poller.changed(store.database, (self._sight, *others), seconds)
        found = yield from store.read(self._look)
        run = found.run
        rests = run.status in ENDED or self._until == "now" or self._until == run.status
        if not run.watched and run.status not in ENDED:
            unwatched = runs.update().where(runs.c.key == run.key, runs.c.watched.is_(None))
            watch = unwatched.values(watched=int(Watched.EVENTS))
            yield from store.write(lambda tx: tx.execute(watch), fenced=False)
        self._ready.extend(found.events)
        self._cursor, self._read = found.cursor, found.read
        self._sight = poller.Sight.of(run) if found.is_whole else None
        self.is_over = found.is_whole and rests
        return self._ready

    def __iter__(self) -> Iterator[RunEvent]:
        while self._ready or not self.is_over:
            if self._ready or flow.run(self.more()):
                yield self._ready.popleft()

    async def __aiter__(self) -> AsyncIterator[RunEvent]:
        while self._ready or not self.is_over:
            if self._ready or await flow.arun(self.more()):
                yield self._ready.popleft()


class EventsOf:
    def __init__(self, store: Store) -> None:
        self._store = store

    def __call__(self, id: str, *, after: str | None = None, until: Until = "end") -> Events:
        """The run's events from its start, or from the cursor `after`, as they happen.

        It goes on through waits, unless `until` is "waiting". With "now" it waits for nothing.
        """
        return Events(self._store, id, after, until)

    @property
    def aio(self) -> Self:
        return self
