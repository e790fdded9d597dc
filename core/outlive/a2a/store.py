"""A2A tasks in the ledger, so that a caller can ask for one by id after a restart."""

from typing import Any

from a2a.server.context import ServerCallContext
from a2a.server.owner_resolver import OwnerResolver, resolve_user_scope
from a2a.server.tasks.task_store import TaskStore
from a2a.types.a2a_pb2 import ListTasksRequest, ListTasksResponse, Task
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE, TERMINAL_TASK_STATES
from a2a.utils.errors import InvalidParamsError
from a2a.utils.task import ListTasksCursor, decode_list_tasks_cursor, encode_list_tasks_cursor
from sqlalchemy import ColumnElement, func, literal, select, tuple_

from outlive.a2a.tables import tasks
from outlive.base import flow
from outlive.base.names import check_name, digest, printable, user_key
from outlive.db import Row, Tx
from outlive.db.damage import unreadable
from outlive.errors import DatabaseError, UnreadableValue, UsageError
from outlive.ledger import LedgerLike, as_ledger

_NO_TIME = -(2**62)  # before every valid time, so that a task without one is listed last
_BILLION = 10**9
_ORDER = (tasks.c.seconds, tasks.c.nanos, tasks.c.id)


class OutliveTaskStore(TaskStore):
    """Keeps an `a2a-sdk` server's tasks, so that callers can get and continue one after a restart.

    It needs the `a2a` extra, and goes wherever a `TaskStore` does, such as the `task_store=` of
    ADK's `to_a2a`.

    ```python
    store = OutliveTaskStore(Ledger("agent.db"))  # was: InMemoryTaskStore()
    handler = DefaultRequestHandler(executor, store, agent_card)
    ```

    Lists have the order, filters and page tokens of the SDK's in-memory store. A task is encrypted
    when the ledger is, though its id, state and time stay readable. `ledger.erase(user=...)`
    removes the tasks of the authenticated user of that name, and `ledger.prune` those that have
    ended.

    - The store does not continue the work behind a task. One that was `working` when its server
      died stays so until your executor updates it. Make the work a durable run, with the message's
      id as `run_id`, so that none of it is repeated.
    - The last save wins. The SDK's `VersionedTaskStore` and its event stream, which are for
      replicas that work on one task at once, are not implemented.
    - Push notification settings are not stored.

    Args:
        ledger: A ledger, or whatever `Ledger()` takes. For a tenant, pass `ledger.scoped("acme")`.
            The tenant that a request names is ignored, because the client chooses it.
        agent: Keeps apart the tasks of several servers that share a ledger.
        owner_resolver: Names whose tasks a call may see. By default that is the authenticated user,
            and callers that are not authenticated share one owner. It can use the request's tenant
            where your server has checked that.
    """

    def __init__(
        self,
        ledger: LedgerLike = None,
        *,
        agent: str = "default",
        owner_resolver: OwnerResolver = resolve_user_scope,
    ) -> None:
        self.ledger = as_ledger(ledger)
        self.agent = check_name(agent, "agent")
        self.owner_resolver = owner_resolver

    def _scope(self, context: ServerCallContext) -> bytes:
        return digest("a2a", self.ledger.tenant, self.agent, self.owner_resolver(context))

    def _key(self, task_id: str, context: ServerCallContext) -> bytes:
        return digest("a2a task", self._scope(context).hex(), task_id)

    def _task(self, row: Row) -> Task:
        task = Task()
        try:
            task.ParseFromString(self.ledger._store.unseal(row.task))
        except DatabaseError:
            raise
        except Exception as error:  # protobuf's own, too
            raise unreadable(f"Task {row.id!r}", "content") from error
        return task

    def _listed(self, row: Row) -> Task:
        try:
            return self._task(row)
        except UnreadableValue:
            return Task(id=row.id, status={"state": row.state}, metadata={"damaged": True})

    async def save(self, task: Task, context: ServerCallContext) -> None:
        store, tenant, status = self.ledger._store, self.ledger.tenant, task.status
        try:
            check_name(task.id, "The task's id")
        except UsageError as error:
            raise InvalidParamsError(str(error)) from None
        columns: dict[str, Any] = {
            "key": self._key(task.id, context),
            "tenant": tenant,
            "scope": self._scope(context),
            "id": task.id,
            "context": digest(task.context_id),
            "user_key": user_key(tenant, context.user.user_name or None),
            "state": int(status.state),
            "seconds": status.timestamp.seconds if status.HasField("timestamp") else _NO_TIME,
            "nanos": status.timestamp.nanos,
            "task": store.seal(task.SerializeToString(), "The task"),
        }
        ended = status.state in TERMINAL_TASK_STATES

        def put(tx: Tx) -> None:
            tx.insert(tasks, "update", ended_at=tx.now if ended else None, **columns)

        await flow.arun(store.write(put))

    async def get(self, task_id: str, context: ServerCallContext) -> Task | None:
        key = self._key(task_id, context)
        row = await flow.arun(
            self.ledger._store.read(lambda tx: tx.get(tasks, key=key), single=True)
        )
        return None if row is None else self._task(row)

    async def delete(self, task_id: str, context: ServerCallContext) -> None:
        key = self._key(task_id, context)
        await flow.arun(self.ledger._store.write(lambda tx: tx.delete(tasks, key=key)))

    async def list(self, params: ListTasksRequest, context: ServerCallContext) -> ListTasksResponse:
        size = params.page_size or DEFAULT_LIST_TASKS_PAGE_SIZE
        if size < 0:
            raise InvalidParamsError("page_size must not be negative.")
        matching = [tasks.c.scope == self._scope(context)]
        if params.context_id:
            matching.append(tasks.c.context == digest(params.context_id))
        if params.status:
            matching.append(tasks.c.state == int(params.status))
        if params.HasField("status_timestamp_after"):
            since = params.status_timestamp_after
            matching.append(tuple_(*_ORDER[:2]) >= _position(since.seconds, since.nanos))
        page = select(tasks).where(*matching).order_by(*(c.desc() for c in _ORDER)).limit(size + 1)
        if params.page_token:
            page = page.where(tuple_(*_ORDER) < _position_of(params.page_token))
        count = select(func.count()).select_from(tasks).where(*matching)
        rows, total = await flow.arun(
            self.ledger._store.read(lambda tx: (tx.all(page), tx.scalar(count)))
        )
        return ListTasksResponse(
            tasks=map(self._listed, rows[:size]),
            next_page_token=_token_after(rows[size - 1]) if len(rows) > size else None,
            page_size=size,
            total_size=total,
        )


def _position(*values: int | str) -> ColumnElement[Any]:
    return tuple_(*(literal(v, column.type) for v, column in zip(values, _ORDER, strict=False)))


def _token_after(row: Row) -> str:
    time = None if row.seconds == _NO_TIME else row.seconds * _BILLION + row.nanos
    return encode_list_tasks_cursor(ListTasksCursor(timestamp_ns=time, task_id=row.id))


def _position_of(token: str) -> ColumnElement[Any]:
    cursor = decode_list_tasks_cursor(token)
    if cursor is not None and printable(cursor.task_id) == cursor.task_id:
        time = cursor.timestamp_ns
        seconds, nanos = (_NO_TIME, 0) if time is None else divmod(time, _BILLION)
        if abs(seconds) <= -_NO_TIME:
            return _position(seconds, nanos, cursor.task_id)
    raise InvalidParamsError("Invalid page token.")
