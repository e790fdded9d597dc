"""`@ledger.on`: a job whose runs are notices."""

import functools
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, Unpack

from outlive.base import flow
from outlive.db import Tx
from outlive.db.records import Record, moment
from outlive.effects import states
from outlive.effects.model import Effect
from outlive.effects.tables import effects
from outlive.errors import UsageError
from outlive.kernel.attempt import Attempt
from outlive.kernel.durable import DurableSettings
from outlive.kernel.jobs import Job
from outlive.kernel.program import Host, store_of
from outlive.notices import handlers
from outlive.notices.handlers import Handler, NoticeKind
from outlive.runs.model import Run
from outlive.runs.tables import run_key, runs
from outlive.runs.views import view
from outlive.waits import asking
from outlive.waits.model import Wait
from outlive.waits.tables import waits

RETRIES = 10


class Notice(Record):
    """What a function declared with `@ledger.on` is told.

    Each notice is a run of that handler, committed in the same transaction as the change that it
    tells of, so none is lost. Notices can be handled out of order. A worker executes the handlers
    that its process has declared, in the tenant and for the user of what they are told about. A
    handler is replayed like any job, so make what it sends an effect.

    A handler is not told of what happens in its own runs, or in those that it starts with `run`,
    `start` or `enqueue`. It is told of a run that it retries, so bound that yourself. Nobody is
    told that a handler's own run has ended.

    A handler that is told of a failed run may do its work another way. So while it is open, or once
    it has sent something, a parent's retry, a repeated message and a `resume` all leave that run
    failed. `ledger.runs.retry` continues it, and so does a first `resume` by an unrelated run.

    `run`, `wait` and `effect` are read at the handler's first try, so a wait may have been answered
    by then. Each is None if it does not apply.
    """

    id: str
    """The same on every try."""
    kind: NoticeKind
    tenant: str
    at: datetime
    status: str
    """What the wait, the effect or the run became at that time."""
    run_id: str | None
    run: Run | None
    wait: Wait | None
    effect: Effect | None


class NoticeJob(Job):
    def __init__(
        self,
        fn: Callable[..., Any],
        ledger: Host,
        name: str | None,
        **settings: Unpack[DurableSettings],
    ) -> None:
        if not flow.takes_one(fn):
            raise UsageError("A handler is a function of one argument, the notice.")
        if name is None and getattr(fn, "__name__", "<lambda>") == "<lambda>":
            raise UsageError("This handler needs a name=.")
        settings.setdefault("retries", RETRIES)
        super().__init__(fn, ledger, name, **settings)
        self.kinds: tuple[str, ...] = ()

    def listen(self, kinds: Iterable[NoticeKind]) -> None:
        """The next write stores that, so declaring a handler connects to nothing."""
        store, self.kinds = store_of(self.ledger), tuple(sorted({*self.kinds, *map(str, kinds)}))
        me = Handler(
            name=self.name, version=self.version, kinds=self.kinds, tenant=store.own_tenant
        )
        store.database.declare(functools.partial(handlers.store, handler=me))

    def _prepare_input(self, input: Any) -> Any:
        raise UsageError(f"{self.name} handles notices. To try it out, call its .fn with one.")

    async def _input(self, attempt: Attempt) -> Notice:
        store, told = attempt.store, attempt.input

        def read(tx: Tx) -> Notice:
            run = told["run"] and tx.get(runs, key=run_key(attempt.tenant, told["run"]))
            wait = "wait" in told and tx.get(waits, id=told["wait"])
            effect = "effect" in told and tx.get(effects, key=bytes.fromhex(told["effect"]))
            return Notice(
                id=attempt.run_id,
                kind=told["kind"],
                tenant=attempt.tenant,
                at=moment(told["at"]),
                status=told["status"],
                run_id=told["run"],
                run=view(tx, store, run) if run and run.request else None,
                wait=asking.view(tx, store, wait) if wait else None,
                effect=states.view(store, effect) if effect else None,
            )

        return await flow.arun(attempt.first_seen("notice", "notice", store.read(read)))
