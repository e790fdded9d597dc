"""The tables of runs.

Any table whose rows are a run's content names the column with the run's key in `info={"run": ...}`.
"""

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
    literal_column,
)

from outlive.base.names import check_name, digest
from outlive.db import Payload, Row, metadata
from outlive.db.schema import hash_index, one_of, partial_index, spelled
from outlive.runs.model import ENDED, RunStatus


def run_key(tenant: str, run_id: str) -> bytes:
    return digest("run", tenant, check_name(run_id, "run_id"))


def turn_key(tenant: str, thread: str) -> bytes:
    return digest("turn", tenant, thread)


def agent_key(agent: str, version: str, only_tenant: str | None = None) -> bytes:
    """`only_tenant` is for the entry of a worker whose agent sees no other."""
    return digest("agent", agent, version, *([] if only_tenant is None else [only_tenant]))


def serves_tenant(worker: Row, tenant: str) -> bool:
    return worker.agent_key in [agent_key(worker.agent, worker.version, t) for t in (None, tenant)]


runs = Table(
    "outlive_runs",
    metadata,
    Column("key", LargeBinary, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("id", Text, nullable=False),
    Column("agent", Text, nullable=False),
    Column("version", Text, nullable=False),
    Column("agent_key", LargeBinary, nullable=False),
    Column("thread", Text, nullable=False),
    Column("turn", LargeBinary, nullable=False),
    Column("position", BigInteger, nullable=False),  # among the runs of its thread
    Column("user_id", Text),
    Column("user_key", LargeBinary),
    Column("request", LargeBinary),  # digest of what a repeat must match; NULL in a tombstone
    Column("status", Text, nullable=False),
    Column("reason", Text),
    Column("attempt", Integer, nullable=False),
    Column("owner", Text),
    # When it may be claimed: a lease's end, a deadline, a retry. NULL while it is not its turn.
    Column("due_at", Double),
    Column("woken", Boolean, nullable=False),  # something that it may wait for came while it ran
    Column("alone", Boolean, nullable=False),
    Column("deaths", Integer, nullable=False),  # since its last progress
    Column("deaths_alone", Integer, nullable=False),
    Column("failures", Integer, nullable=False),
    Column("last_seq", BigInteger, nullable=False),
    Column("settings_version", Integer),  # fixed by its first claim
    Column("signal_floor", BigInteger, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
    Column("parent", LargeBinary),
    Column("detached", Boolean),  # it outlives its parent's cancellation; else NULL
    Column("awaits", LargeBinary),  # while it is parked on children: `tag` of each, joined
    Column("rank", Integer),  # its priority, negated so that an index gives the highest first
    Column("ready", Boolean),  # it has been seen to be due, and stands in the queue; else NULL
    Column("held", LargeBinary),  # the bucket that had no room. It waits while `due_at` is NULL
    Column("has_slots", Boolean),
    Column("deadline_at", Double),
    Column("budget", LargeBinary),  # the nearest run that has one: itself, or an ancestor
    Column("stopped_by", Text),  # a reason that older builds could not read in `reason`
    Column("undo_on", Text),  # here because any process may cancel it
    Column("undo", LargeBinary),  # the latest run that undoes it
    Column("heard", Text),  # JSON: the handlers of the notices that led to it
    Column("about", LargeBinary),  # of a notice: the run that it tells of
    Column("watched", Integer),  # a `Watched`, once someone has wanted its text as it comes
    Column("drafted", BigInteger),  # how many rows of live text it has had
    Column("origin", Text),  # its thread's
    Column("folded", LargeBinary),  # the `folded_key` of its id
    Column("new_path", LargeBinary),  # its family's root, once a run of that was allowed to diverge
    Column("tried", Text),  # JSON: what the failed tries of the tool calls above it have sent
    one_of("status", RunStatus),
    CheckConstraint("(status = 'running') = (owner IS NOT NULL)", name="owner"),
    Index(None, "turn", "position"),
    Index(None, "tenant", "status", "created_at"),
)
for _columns in (("agent_key", "due_at"), ("owner",)):
    partial_index(*runs.c[_columns], where=runs.c[_columns[-1]].is_not(None))
partial_index(*runs.c["user_key", "created_at"], where=runs.c.user_key.is_not(None))
# Tombstones stay for good, so lists and pruning must not step over them.
IS_KEPT = runs.c.request.is_not(None)
IS_KEPT_AND_ENDED = IS_KEPT & runs.c.status.not_in(spelled({*RunStatus} - {*ENDED}))
partial_index(*runs.c["tenant", "created_at"], where=IS_KEPT)
partial_index(*runs.c["tenant", "status", "created_at", "position"], where=IS_KEPT_AND_ENDED)

IS_READY = runs.c.ready.is_not(None)
IS_TIMED = runs.c.ready.is_(None) & runs.c.due_at.is_not(None)
IS_HELD = runs.c.held.is_not(None) & runs.c.due_at.is_(None)
partial_index(*runs.c["agent_key", "rank", "tenant", "due_at"], where=IS_READY)
partial_index(*runs.c["agent_key", "ready", "due_at"], where=IS_TIMED)
partial_index(*runs.c["held", "rank", "tenant", "created_at"], where=IS_HELD)
partial_index(*runs.c["parent", "created_at"], where=runs.c.parent.is_not(None))
partial_index(runs.c.folded, where=runs.c.folded.is_not(None))
HAS_MOVED = runs.c.new_path.is_not(None) | runs.c.tried.is_not(None)
partial_index(*runs.c["tenant", "new_path"], where=HAS_MOVED)
partial_index(runs.c.about, where=runs.c.about.is_not(None))
partial_index(*runs.c["agent_key", "key"], where=runs.c.awaits.is_not(None))
MAY_STALL = (runs.c.heard.is_not(None) & (runs.c.failures > literal_column("0"))) | (
    runs.c.agent == spelled(["outlive.undo"])[0]
)
"""A handler that has failed before, or an undo (see `undoing.AGENT`). Few runs are either."""
partial_index(runs.c.status, where=MAY_STALL)

# Apart from the run's row, which is rewritten at every step.
contents = Table(
    "outlive_run_contents",
    metadata,
    Column("run", LargeBinary, primary_key=True),
    Column("input", Payload, nullable=False),
    Column("data", Payload, nullable=False),
    Column("outcome", Payload),
    Column("traceparent", Text),  # the OpenTelemetry span that started the run
    info={"run": "run"},
)

steps = Table(
    "outlive_steps",
    metadata,
    Column("run", LargeBinary, primary_key=True),
    Column("seq", BigInteger, primary_key=True),
    Column("key", LargeBinary),  # digest of its place, if a replay looks for it
    Column("request", LargeBinary),  # digest of what was asked there
    Column("kind", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("detail", Text),
    Column("value", Payload),
    Column("attempt", Integer, nullable=False),
    Column("at", Double, nullable=False),
    Column("trace", Text),  # where and when the run met it, if a replay must meet it again
    Column("said", Payload),  # for readers of its events. It can be read only beside `value`
    info={"run": "run"},
)
IS_ABOUT_A_CHILD = steps.c.name == spelled(["child run"])[0]
"""See `journal.CHILD`."""
hash_index(steps.c.detail, where=IS_ABOUT_A_CHILD)

# Of the writes of `kernel/once_writes.py`. Like tombstones, they hold digests and stay for good.
made_once = Table(
    "outlive_made_once",
    metadata,
    Column("key", LargeBinary, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("number", BigInteger, nullable=False),
)

# One row for each durable thread: whose it is, and which run has the turn.
turns = Table(
    "outlive_turns",
    metadata,
    Column("key", LargeBinary, primary_key=True),
    Column("framework", Text, nullable=False),
    Column("user_key", LargeBinary),
    Column("holder", LargeBinary),
    Column("last_position", BigInteger, nullable=False),
    Column("origin", Text),  # of a fork: the first thread of its line, whose intents it shares
    Column("folded", LargeBinary),  # the `folded_key` of its name
    Column("folded_user", LargeBinary),
)
partial_index(turns.c.folded, where=turns.c.folded.is_not(None))
partial_index(*turns.c["folded_user", "user_key"], where=turns.c.folded_user.is_not(None))
partial_index(turns.c.user_key, where=turns.c.user_key.is_not(None))

# One row for each agent and version that a live worker serves.
workers = Table(
    "outlive_workers",
    metadata,
    Column("key", LargeBinary, primary_key=True),
    Column("worker", Text, nullable=False),
    Column("agent", Text, nullable=False),
    Column("version", Text, nullable=False),
    Column("agent_key", LargeBinary, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("owner", Text, nullable=False),
    Column("due_at", Double, nullable=False),
    Column("started_at", Double, nullable=False),
)

# A bucket is the runs that one `Limit` counts together. These three are never shown to anyone.
slots = Table(
    "outlive_slots",
    metadata,
    Column("bucket", LargeBinary, primary_key=True),
    Column("run", LargeBinary, primary_key=True),
    Index(None, "run"),
    info={"run": "run"},
)

starts = Table(
    "outlive_starts",
    metadata,
    Column("bucket", LargeBinary, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("agent", LargeBinary, nullable=False),  # digest of its name
    Column("until_at", Double, nullable=False),  # when it no longer counts
    Index(None, "agent", "until_at"),
)

# One row for each bucket that holds runs back.
gates = Table(
    "outlive_gates",
    metadata,
    Column("bucket", LargeBinary, primary_key=True),
    Column("agent", Text, nullable=False),
    Column("check_at", Double, nullable=False),  # when one of them is to ask again
    Column("last", Text),  # the tenant that had the latest turn
    Index(None, "check_at"),
)
