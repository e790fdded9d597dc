"""A run as users see it."""

from typing import Any

from outlive.db import Row, Store, Tx
from outlive.db.damage import Damage
from outlive.db.records import moment
from outlive.errors import NotFound
from outlive.runs import family
from outlive.runs.able_workers import AbleWorkers
from outlive.runs.model import Run, RunReason, RunStatus
from outlive.runs.outlook import is_delayed
from outlive.runs.tables import run_key, runs
from outlive.runs.view_extras import ViewExtras
from outlive.waits import asking


def find(tx: Tx, tenant: str, run_id: str) -> Row:
    row = tx.get(runs, key=run_key(tenant, run_id))
    if row is None:
        raise NotFound(f"Tenant {tenant!r} has no run {run_id!r}.")
    return row._replace(id=run_id)  # a tombstone does not keep its id


def pack_outcome(
    store: Store,
    *,
    text: str | None = None,
    output: Any = None,
    error: str | None = None,
    raised: dict[str, Any] | None = None,
    traceback: str | None = None,
) -> bytes:
    """`raised` is the frozen exception, for a run that asks for the outcome later."""
    outcome = {"text": text, "output": output, "error": error}
    beside = {"raised": raised, "traceback": traceback}
    return store.pack(
        outcome | {k: v for k, v in beside.items() if v}, "The run's outcome", tight=True
    )


def view(tx: Tx, store: Store, row: Row, nearby: ViewExtras | None = None) -> Run:
    def read_outcome() -> tuple[Any, Any, Any, Any]:
        outcome = store.unpack(content.outcome, strict=False)
        return outcome["text"], outcome["output"], outcome["error"], outcome.get("traceback")

    near = nearby or ViewExtras(tx)
    soon, damage = near.content_soon(row.key), Damage(store)
    plan, content = damage.read("plan", lambda: near.plan(store, row.key)), soon()
    text = output = error = traceback = None
    if content and content.outcome is not None:
        text, output, error, traceback = damage.read("text output error", read_outcome, (None,) * 4)
    return damage.record(
        Run,
        id=row.id,
        tenant=row.tenant,
        agent=row.agent,
        version=row.version,
        thread=row.thread,
        user=row.user_id,
        status=row.status,
        reason=_reason(tx, row, near.staff),
        attempt=row.attempt,
        input=content and damage.unpack("input", content.input),
        data=content and damage.unpack("data", content.data),
        text=text,
        output=output,
        error=error,
        traceback=traceback,
        waits=tuple(
            asking.view(tx, store, wait)
            for one in family.waiting_under(tx, row)
            for wait in near.open_waits(one.key)
        ),
        plan=plan,
        removed=row.request is None,
        created_at=moment(row.created_at),
        updated_at=moment(row.updated_at),
        parent=(row.parent and damage.read("parent", lambda: near.id_of(row.parent))) or None,
        priority=-(row.rank or 0),
        undone=row.undo is not None,
    )


def is_stopped(row: Row) -> bool:
    return row.status == RunStatus.FAILED and row.reason is None


def _reason(tx: Tx, row: Row, staff: AbleWorkers | None = None) -> Any:
    if is_stopped(row):
        return row.stopped_by or RunReason.STOPPED
    if row.status == RunStatus.WAITING and row.reason == RunReason.EVENT and row.awaits:
        return RunReason.CHILD
    if row.status != RunStatus.QUEUED:
        return row.reason
    if row.due_at is None:
        return RunReason.LIMITED if row.held else row.reason
    if is_delayed(tx, row):
        return RunReason.DELAYED
    is_unserved = row.due_at <= tx.now and not (staff or AbleWorkers(tx)).serving(row)
    return RunReason.UNSERVED if is_unserved else row.reason
