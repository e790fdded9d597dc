"""A run as users see it."""

from typing import Any

from outlive.db import Row, Store, Tx
from outlive.db.records import moment
from outlive.errors import NotFound
from outlive.plans import tables as plans
from outlive.runs.model import Run, RunReason, RunStatus
from outlive.runs.tables import contents, run_key, runs, serves_tenant, workers
from outlive.waits import asking


def find(tx: Tx, tenant: str, run_id: str) -> Row:
    row = tx.get(runs, key=run_key(tenant, run_id))
    if row is None:
        raise NotFound(f"Tenant {tenant!r} has no run {run_id!r}.")
    return row._replace(id=run_id)  # a tombstone does not keep its id


def pack_outcome(
    store: Store, *, text: str | None = None, output: Any = None, error: str | None = None
) -> bytes:
    return store.pack({"text": text, "output": output, "error": error}, "The run's outcome")


def view(tx: Tx, store: Store, row: Row) -> Run:
    soon = tx.get_soon(contents, run=row.key)
    plan, content = plans.load(tx, store, row.key), soon()
    outcome = (content and store.unpack(content.outcome, strict=False)) or {}
    return Run(
        id=row.id,
        tenant=row.tenant,
        agent=row.agent,
        version=row.version,
        thread=row.thread,
        user=row.user_id,
        status=row.status,
        reason=_reason(tx, row),
        attempt=row.attempt,
        input=content and store.unpack(content.input, strict=False),
        data=content and store.unpack(content.data, strict=False),
        text=outcome.get("text"),
        output=outcome.get("output"),
        error=outcome.get("error"),
        waits=asking.open_waits(tx, store, row.key) if row.status == RunStatus.WAITING else (),
        plan=plan,
        removed=row.request is None,
        created_at=moment(row.created_at),
        updated_at=moment(row.updated_at),
    )


def is_stopped(row: Row) -> bool:
    return row.status == RunStatus.FAILED and row.reason is None


def _reason(tx: Tx, row: Row) -> Any:
    if is_stopped(row):
        return row.stopped_by or RunReason.STOPPED
    return RunReason.UNSERVED if _is_unserved(tx, row) else row.reason


def _is_unserved(tx: Tx, row: Row) -> bool:
    if row.status != RunStatus.QUEUED or row.due_at is None or row.due_at > tx.now:
        return False
    known = tx.find(workers, agent=row.agent, version=row.version)
    return not any(worker.due_at > tx.now and serves_tenant(worker, row.tenant) for worker in known)
