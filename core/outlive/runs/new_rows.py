"""The rows of a new run."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from sqlalchemy import bindparam, select

from outlive import values
from outlive.base.folded_names import folded_key
from outlive.base.names import digest, user_key
from outlive.db import Row, Tx, envelope
from outlive.db.query import Query
from outlive.runs.model import RunStatus
from outlive.runs.tables import agent_key, contents, run_key, runs, turn_key, turns
from outlive.waits import signals

NO_PLACE = 0
"""The position of a delayed run. It joins its thread once it is due, so that it holds up nobody."""

_TRACEPARENT = Query(select(contents.c.traceparent).where(contents.c.run == bindparam("run")))


@dataclass(frozen=True)
class Request:
    tenant: str
    id: str
    agent: str
    version: str
    framework: str
    thread: str
    user: str | None
    digest: bytes
    input: bytes
    data: bytes
    rank: int = 0
    delay: float = 0
    at: float | None = None
    inherited: Mapping[str, Any] = field(default_factory=dict)
    """Columns that it has from the run that starts it."""
    if_theirs: str | None = None
    """The user that it takes if the thread is already theirs."""
    traceparent: str | None = None

    @functools.cached_property
    def key(self) -> bytes:
        return run_key(self.tenant, self.id)

    @property
    def content(self) -> dict[str, Any]:
        given = {"input": self.input, "data": self.data, "traceparent": self.traceparent}
        return {"run": self.key, **given}

    @classmethod
    def of_job(
        cls,
        tenant: str,
        id: str,
        agent: str,
        version: str,
        user: str | None,
        input: object,
        traceparent: str | None = None,
        **inherited: Any,
    ) -> Self:
        """For one of Outlive's own, on a thread of its own."""
        packed, data = (envelope.seal(values.dumps(one), "input") for one in (input, None))
        about = tenant, id, agent, version, "job", id, user, digest("own", id), packed, data
        return cls(*about, inherited=inherited, traceparent=traceparent)


def create(tx: Tx, request: Request, turn: Row, signal_floor: int) -> Row:
    """The caller holds the lock on the thread's row, and knows that the id is free."""
    key = request.key
    due_at: float | None = tx.now + request.delay if request.at is None else request.at
    position, ready = NO_PLACE, None
    if due_at is not None and due_at <= tx.now:
        turn = add_to_thread(tx, turn, key)
        position = turn.last_position
        due_at, ready = (tx.now, True) if turn.holder == key else (None, None)
    tx.insert(contents, **request.content)
    return tx.draft(
        runs,
        key=key,
        tenant=request.tenant,
        id=request.id,
        agent=request.agent,
        version=request.version,
        agent_key=agent_key(request.agent, request.version),
        thread=request.thread,
        turn=turn.key,
        position=position,
        user_id=request.user or (turn.user_key and request.if_theirs),
        user_key=turn.user_key,
        request=request.digest,
        status=RunStatus.QUEUED,
        attempt=0,
        due_at=due_at,
        ready=ready,
        rank=request.rank,
        woken=False,
        alone=False,
        deaths=0,
        deaths_alone=0,
        failures=0,
        last_seq=0,
        signal_floor=signal_floor,
        created_at=tx.now,
        updated_at=tx.now,
        origin=turn.origin,
        folded=folded_key("run", request.tenant, request.id),
        **request.inherited,
    )


def add_to_thread(tx: Tx, turn: Row, run: bytes) -> Row:
    return tx.change(turns, turn, holder=turn.holder or run, last_position=turn.last_position + 1)


def new_thread(request: Request) -> dict[str, Any]:
    return {
        "key": turn_key(request.tenant, request.thread),
        "framework": request.framework,
        "user_key": user_key(request.tenant, request.user),
        "last_position": 0,
        "folded": folded_key("turn", request.tenant, request.thread),
        "folded_user": folded_key("user", request.tenant, request.user),
    }


def traceparent_of(tx: Tx, run: bytes | None) -> str | None:
    """For a run of Outlive's own, which belongs with the trace of the run that it is about."""
    return None if run is None else tx.scalar(_TRACEPARENT, run=run)


def create_alone(tx: Tx, request: Request) -> Row:
    """For a run whose id and thread nobody else can name."""
    turn = tx.draft(turns, **new_thread(request))
    return create(tx, request, turn, signals.latest(tx, request.tenant))
