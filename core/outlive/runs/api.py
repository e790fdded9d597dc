"""`ledger.runs`: looking at runs and steering them, from any process."""

import builtins
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Self

from sqlalchemy import select

from outlive.base import flow
from outlive.base.flow import Flow, operation
from outlive.db import Store, Tx
from outlive.db.damage import whole
from outlive.db.once import Once, WriteOnce, steer, write_plainly
from outlive.db.records import INT32, PAGE_SIZE, Page, ordinal, read_page, stamp
from outlive.db.store import current_run_key
from outlive.decisions.deciding import Decider, Subject
from outlive.decisions.model import Action
from outlive.errors import UsageError
from outlive.runs import journal, turns
from outlive.runs.listing import listed
from outlive.runs.model import ENDED, Run, RunError, RunStatus, Step, StepKind
from outlive.runs.tables import runs
from outlive.runs.view_extras import ViewExtras
from outlive.runs.views import find, view
from outlive.streams.events import EventsOf


class Following:
    """A run's journal as it is committed, for `for` or `async for`.

    It ends with the entry for the status in which the run has ended or is waiting.
    """

    def __init__(self, store: Store, run_id: str, after: int) -> None:
        self._store, self._tenant, self._run_id, self._after = store, store.tenant, run_id, after
        self._ready: deque[Step] = deque()
        self._at_rest = False

    def _read(self, tx: Tx) -> tuple[list[Step], int, bool]:
        run = find(tx, self._tenant, self._run_id)
        steps = journal.since(tx, self._store, run.key, self._after, PAGE_SIZE)
        at_rest = run.status in ENDED or run.status == RunStatus.WAITING
        return steps, steps[-1].seq if steps else self._after, at_rest and len(steps) < PAGE_SIZE

    def _next(self) -> Flow[Step | None]:
        pause = 0.0
        while not self._ready and not self._at_rest:
            yield from flow.sleep(pause)
            steps, self._after, self._at_rest = yield from self._store.read(self._read)
            self._ready.extend(step for step in steps if step.kind is not StepKind.NOTE)
            pause = min(pause * 2 + 0.01, 0.25)
        return self._ready.popleft() if self._ready else None

    def __iter__(self) -> Iterator[Step]:
        while (step := flow.run(self._next())) is not None:
            yield step

    async def __aiter__(self) -> AsyncIterator[Step]:
        while (step := await flow.arun(self._next())) is not None:
            yield step


class _Follow:
    def __init__(self, store: Store) -> None:
        self._store = store

    def __call__(self, id: str, *, after: int = 0) -> Following:
        """The run's committed steps after number `after`, and then its final status."""
        return Following(self._store, id, ordinal(after, "after"))

    @property
    def aio(self) -> Self:
        return self


class Runs:
    _write_once: WriteOnce = staticmethod(write_plainly)

    def __init__(self, store: Store) -> None:
        self._store = store
        self.follow = _Follow(store)
        """Call it as `follow(id, after=0)` to get each `Step` as it is committed.

        It serves `for` and `async for`, and ends with the status in which the run has ended or is
        waiting.
        """
        self.events = EventsOf(store)
        """Call it as `events(id, after=cursor, until="end")` to get each `RunEvent` as it happens.

        It serves `for` and `async for`. It goes on through waits, unless `until` is "waiting". With
        "now" it gives only what has happened so far.
        """

    @operation
    def get(self, id: str, *, allow_damaged: bool = False) -> Flow[Run]:
        """One run. A damaged one raises `UnreadableValue`, unless that is allowed."""
        store, tenant = self._store, self._store.tenant
        run = yield from store.read(lambda tx: view(tx, store, find(tx, tenant, id)))
        return whole(run, f"Run {id!r}", unless=allow_damaged)

    @operation
    def steps(self, id: str, *, after: int = 0, limit: int = 10_000) -> Flow[builtins.list[Step]]:
        """The run's record so far, in order."""
        store, tenant = self._store, self._store.tenant
        after, limit = ordinal(after, "after"), ordinal(limit, "limit")
        limit = INT32 if limit < 0 else limit  # as SQLite has always read it
        return store.read(
            lambda tx: journal.since(tx, store, find(tx, tenant, id).key, after, limit)
        )

    @operation
    def cancel(self, id: str, *, by: str | None = None) -> Flow[Run]:
        """Stop a run, and its children that are not detached.

        An effect in flight finishes and is recorded. An ended run itself stays as it is.
        """
        store, tenant, decider = self._store, self._store.tenant, Decider(self._store, by)

        def cancel(tx: Tx) -> Run:
            root, *_ = tree = turns.lock_tree(tx, find(tx, tenant, id))
            if stopped := [run for run in tree if run.status not in ENDED]:
                named = stopped[0] if root.request is None else root
                decider.note(tx, Action.CANCEL, Subject.of_run(named))
            elif root.status == RunStatus.CANCELLED and decider.is_person:
                decider.check(tx, "run", id, repeats=(Action.CANCEL, Action.UNDO))
                run = view(tx, store, root._replace(id=id))
                how = f" ({run.reason})" if run.reason else ""
                when = f"was cancelled{how} at {stamp(run.updated_at)}"
                raise RunError(f"Nothing was changed: run {id} {when}.", run)
            return view(tx, store, turns.cancel(tx, root)._replace(id=id))

        return self._steer(id, Once("cancel", [tenant, id], is_held=False), cancel)

    @operation
    def retry(self, id: str, *, allow_divergence: bool = False, by: str | None = None) -> Flow[Run]:
        """Queue a failed run again, under its own id and with its record.

        `allow_divergence` lets a diverged run go its new way, and needs `by`. What the run has
        sent stays sent, and is not sent again where the new way asks for the same.
        """
        store, tenant, decider = self._store, self._store.tenant, Decider(self._store, by)
        if allow_divergence and by is None:
            raise UsageError('Say who allows it, as in allow_divergence=True, by="ann".')
        action = Action.ALLOW_DIVERGENCE if allow_divergence else Action.RETRY
        asker = current_run_key()

        def retry(tx: Tx) -> Run:
            _, run = turns.lock(tx, found := find(tx, tenant, id))
            is_spent = run.status != RunStatus.FAILED
            decider.check(tx, "run", id, repeats=is_spent or (Action.UNDO,))
            retried = turns.retry(tx, store, found, by if allow_divergence else None, asker=asker)
            if run.status == RunStatus.FAILED:
                decider.note(tx, action, Subject.of_run(run))
            return view(tx, store, retried)

        return self._steer(id, Once("retry", [tenant, id], binds=True), retry)

    def _steer(self, id: str, once: Once, act: Callable[[Tx], Run]) -> Flow[Run]:
        store, tenant = self._store, self._store.tenant
        return steer(
            store, self._write_once, once, act, lambda tx: view(tx, store, find(tx, tenant, id))
        )

    @operation
    def list(
        self,
        *,
        status: str | None = None,
        agent: str | None = None,
        thread: str | None = None,
        user: str | None = None,
        parent: str | None = None,
        limit: int = PAGE_SIZE,
        after: str | None = None,
        newest_first: bool = False,
    ) -> Flow[Page[Run]]:
        """A page of runs, oldest first. `parent` gives the children of that run."""
        store, tenant = self._store, self._store.tenant
        query = select(runs).where(*listed(tenant, status, agent, thread, user, parent))
        order = [runs.c.created_at, runs.c.position, runs.c.id]

        def read(tx: Tx) -> Page[Run]:
            rows = read_page(
                tx,
                query,
                order,
                lambda row: row,
                limit=limit,
                after=after,
                newest_first=newest_first,
            )
            nearby = ViewExtras(tx, rows)
            return Page((view(tx, store, row, nearby) for row in rows), rows.cursor)

        return store.read(read)
