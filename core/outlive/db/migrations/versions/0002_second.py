"""Traces for replay, children, the queue and its limits, budgets, undo, streams, shards, audit."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"
additive = True

_COLUMNS: dict[str, dict[str, type[sa.types.TypeEngine]]] = {  # type: ignore[type-arg]
    "outlive_meta": {
        "coverage": sa.Text,
        "namespaces": sa.Text,
        "handlers": sa.Text,
        "shards": sa.Integer,
        "shard": sa.Integer,
        "move": sa.Text,
        "large": sa.Text,
    },
    "outlive_memory_vectors": {"sealed": sa.LargeBinary},
    "outlive_steps": {"trace": sa.Text, "said": sa.LargeBinary},
    "outlive_run_contents": {"traceparent": sa.Text},
    "outlive_turns": {"origin": sa.Text, "folded": sa.LargeBinary, "folded_user": sa.LargeBinary},
    "outlive_threads": {"folded": sa.LargeBinary, "folded_user": sa.LargeBinary},
    "outlive_memory_shelves": {"folded_user": sa.LargeBinary},
    "outlive_waits": {"terms": sa.LargeBinary},
    "outlive_effect_calls": {"trace": sa.Text, "pending": sa.Boolean},
    "outlive_effects": {
        "folded": sa.LargeBinary,
        "folded_user": sa.LargeBinary,
        "reconciler": sa.LargeBinary,
        "undoer": sa.LargeBinary,
        "undoes": sa.LargeBinary,
        "undoing": sa.Text,
        "undo": sa.LargeBinary,
        "within": sa.LargeBinary,
        "expected": sa.LargeBinary,
        "instant": sa.LargeBinary,
        "spent_for": sa.Double,
    },
    "outlive_runs": {
        "parent": sa.LargeBinary,
        "detached": sa.Boolean,
        "awaits": sa.LargeBinary,
        "rank": sa.Integer,
        "ready": sa.Boolean,
        "held": sa.LargeBinary,
        "has_slots": sa.Boolean,
        "deadline_at": sa.Double,
        "budget": sa.LargeBinary,
        "stopped_by": sa.Text,
        "undo_on": sa.Text,
        "undo": sa.LargeBinary,
        "heard": sa.Text,
        "about": sa.LargeBinary,
        "watched": sa.Integer,
        "drafted": sa.BigInteger,
        "origin": sa.Text,
        "folded": sa.LargeBinary,
        "new_path": sa.LargeBinary,
        "tried": sa.Text,
    },
    "outlive_schedules": {
        "paused": sa.Boolean,
        "version": sa.Text,
        "framework": sa.Text,
        "traceparent": sa.Text,
        "declared_by": sa.LargeBinary,
    },
    "outlive_usage": {"cached_tokens": sa.BigInteger, "reasoning_tokens": sa.BigInteger},
}

_INDEXES = [
    ("outlive_runs", ["parent", "created_at"], "parent IS NOT NULL"),
    ("outlive_runs", ["agent_key", "key"], "awaits IS NOT NULL"),
    ("outlive_runs", ["agent_key", "rank", "tenant", "due_at"], "ready IS NOT NULL"),
    ("outlive_runs", ["agent_key", "ready", "due_at"], "ready IS NULL AND due_at IS NOT NULL"),
    (
        "outlive_runs",
        ["held", "rank", "tenant", "created_at"],
        "held IS NOT NULL AND due_at IS NULL",
    ),
    ("outlive_runs", ["tenant", "new_path"], "new_path IS NOT NULL OR tried IS NOT NULL"),
    ("outlive_schedules", ["declared_by"], "declared_by IS NOT NULL"),
    ("outlive_runs", ["about"], "about IS NOT NULL"),
    ("outlive_runs", ["status"], "heard IS NOT NULL AND failures > 0 OR agent = 'outlive.undo'"),
    ("outlive_waits", ["status", "created_at"], None),
    ("outlive_slots", ["run"], None),
    ("outlive_starts", ["agent", "until_at"], None),
    ("outlive_gates", ["check_at"], None),
    ("outlive_citations", ["user_key"], None),
    ("outlive_citations", ["source"], "source IS NOT NULL"),
    ("outlive_revocations", ["source"], None),
    ("outlive_parts", ["digest"], None),
    ("outlive_holds", ["part"], None),
    ("outlive_revocations", ["user_key"], "user_key IS NOT NULL"),
    ("outlive_runs", ["tenant", "created_at"], "request IS NOT NULL"),
    ("outlive_runs", ["user_key", "created_at"], "user_key IS NOT NULL"),
    (
        "outlive_runs",
        ["tenant", "status", "created_at", "position"],
        "request IS NOT NULL AND status NOT IN ('queued', 'running', 'waiting')",
    ),
    ("outlive_effects", ["tenant", "created_at"], "call IS NOT NULL OR doubt"),
    (
        "outlive_effects",
        ["tenant", "state", "created_at", "service_key"],
        "call IS NOT NULL AND state NOT IN ('retryable', 'started', 'unknown', 'waiting')",
    ),
    ("outlive_waits", ["tenant", "created_at"], None),
    ("outlive_waits", ["created_at"], None),
    ("outlive_waits", ["run", "status", "created_at"], None),
    ("outlive_usage", ["user_key", "created_at"], "user_key IS NOT NULL"),
    ("outlive_threads", ["tenant", "updated_at"], None),
    *((f"outlive_{t}", ["folded"], "folded IS NOT NULL") for t in ("runs", "turns", "threads")),
    ("outlive_effects", ["folded", "created_at"], "folded IS NOT NULL"),
    *(
        (f"outlive_{table}", ["folded_user", "user_key"], "folded_user IS NOT NULL")
        for table in ("turns", "threads", "memory_shelves", "effects")
    ),
    ("outlive_turns", ["user_key"], "user_key IS NOT NULL"),
    ("outlive_schedules", ["user_key"], "user_key IS NOT NULL"),
    ("outlive_a2a_tasks", ["tenant", "ended_at"], "ended_at IS NOT NULL"),
    ("outlive_decisions", ["tenant", "at"], None),
    ("outlive_decisions", ["tenant", "actor_head", "at"], None),
    ("outlive_decisions", ["tenant", "action", "at"], None),
    ("outlive_decisions", ["about", "at"], None),
    ("outlive_decisions", ["run"], "run IS NOT NULL"),
    ("outlive_decisions", ["user_key"], "user_key IS NOT NULL"),
]
# One above takes the place of each, also for the statements of older builds.
_REPLACED_INDEXES = [
    "outlive_runs_tenant_created_at_ix",
    "outlive_runs_user_key_ix",
    "outlive_usage_user_key_ix",
    "outlive_waits_run_ix",
]
_HASH_INDEXES = [
    ("outlive_threads", ["name"], None),
    ("outlive_effects", ["thread"], "run IS NULL AND thread IS NOT NULL"),
    ("outlive_memories", ["run_id"], "run_id IS NOT NULL"),
    ("outlive_citations", ["run_id"], None),
    ("outlive_steps", ["detail"], "name = 'child run'"),
]

# The decisions so far. What was entered stays where it is: a ciphertext is bound to its row.
_DECIDED = """INSERT INTO outlive_decisions
    (id, tenant, at, actor, actor_head, action, about, subject, name, run, run_id, user_key)"""
_ANSWERS = f"""{_DECIDED}
SELECT w.id, w.tenant, w.answered_at, w.answered_by, substr(w.answered_by, 1, 100),
    CASE w.status WHEN 'approved' THEN 'wait.approve' WHEN 'rejected' THEN 'wait.reject'
        ELSE 'wait.answer' END,
    w.slot, w.id, w.tool, w.run, w.run_id, r.user_key
FROM outlive_waits w JOIN outlive_runs r ON r.key = w.run
WHERE w.status IN ('approved', 'rejected', 'answered')
    AND w.answered_by IS NOT NULL AND w.answered_at IS NOT NULL"""
_VERDICTS = f"""{_DECIDED}
SELECT {{id}} || '-' || t.seq, e.tenant, t.at, t.actor, substr(t.actor, 1, 100),
    CASE t.why WHEN 'found applied' THEN 'effect.applied'
        WHEN 'found not applied' THEN 'effect.not_applied' ELSE 'effect.acknowledge' END,
    e.key, {{id}}, e.name, e.run, e.run_id, e.user_key
FROM outlive_effect_trail t JOIN outlive_effects e ON e.key = t.effect
WHERE t.why IN ('found applied', 'found not applied', 'flag acknowledged')
    AND t.actor <> 'reconcile'"""


def upgrade() -> None:
    for table, columns in _COLUMNS.items():
        for name, kind in columns.items():
            op.add_column(table, sa.Column(name, kind(), nullable=True))
    op.create_table(
        "outlive_shards",
        sa.Column("number", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("stirred_until", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("number", name="outlive_shards_pk"),
    )
    op.create_table(
        "outlive_slots",
        sa.Column("bucket", sa.LargeBinary(), nullable=False),
        sa.Column("run", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("bucket", "run", name="outlive_slots_pk"),
    )
    op.create_table(
        "outlive_starts",
        sa.Column("bucket", sa.LargeBinary(), nullable=False),
        sa.Column("number", sa.BigInteger(), nullable=False),
        sa.Column("agent", sa.LargeBinary(), nullable=False),
        sa.Column("until_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("bucket", "number", name="outlive_starts_pk"),
    )
    op.create_table(
        "outlive_gates",
        sa.Column("bucket", sa.LargeBinary(), nullable=False),
        sa.Column("agent", sa.Text(), nullable=False),
        sa.Column("check_at", sa.Double(), nullable=False),
        sa.Column("last", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("bucket", name="outlive_gates_pk"),
    )
    op.create_table(
        "outlive_budgets",
        sa.Column("run", sa.LargeBinary(), nullable=False),
        sa.Column("within", sa.LargeBinary(), nullable=True),
        sa.Column("most_tokens", sa.BigInteger(), nullable=True),
        sa.Column("most_model_calls", sa.BigInteger(), nullable=True),
        sa.Column("most_micros", sa.BigInteger(), nullable=True),
        sa.Column("tokens", sa.BigInteger(), nullable=False),
        sa.Column("model_calls", sa.BigInteger(), nullable=False),
        sa.Column("micros", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("run", name="outlive_budgets_pk"),
    )
    op.create_table(
        "outlive_made_once",
        sa.Column("key", sa.LargeBinary(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("number", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("key", name="outlive_made_once_pk"),
    )
    op.create_table(
        "outlive_inner_sends",
        sa.Column("effect", sa.LargeBinary(), nullable=False),
        sa.Column("key", sa.LargeBinary(), nullable=False),
        sa.Column("caller", sa.LargeBinary(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("name", sa.LargeBinary(), nullable=False),
        sa.Column("likeness", sa.Text(), nullable=False),
        sa.Column("target", sa.LargeBinary(), nullable=False),
        sa.Column("met", sa.LargeBinary(), nullable=True),
        sa.Column("binds", sa.Boolean(), nullable=False),
        sa.Column("run_id", sa.Text(), nullable=True),
        sa.Column("at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("effect", "key", name="outlive_inner_sends_pk"),
    )
    op.create_table(
        "outlive_drafts",
        sa.Column("run", sa.LargeBinary(), nullable=False),
        sa.Column("number", sa.BigInteger(), nullable=False),
        sa.Column("draft", sa.Text(), nullable=False),
        sa.Column("payload", sa.LargeBinary(), nullable=True),
        sa.PrimaryKeyConstraint("run", "number", name="outlive_drafts_pk"),
    )
    op.create_table(
        "outlive_citations",
        sa.Column("turn", sa.LargeBinary(), nullable=False),
        sa.Column("seq", sa.BigInteger(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("user_key", sa.LargeBinary(), nullable=True),
        sa.Column("source", sa.LargeBinary(), nullable=True),
        sa.Column("since", sa.Double(), nullable=True),
        sa.Column("seen", sa.BigInteger(), nullable=True),
        sa.Column("about", sa.LargeBinary(), nullable=True),
        sa.PrimaryKeyConstraint("turn", "seq", name="outlive_citations_pk"),
    )
    op.create_table(
        "outlive_revocations",
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("number", sa.BigInteger(), nullable=False),
        sa.Column("source", sa.LargeBinary(), nullable=False),
        sa.Column("user_key", sa.LargeBinary(), nullable=True),
        sa.Column("actor", sa.Text(), nullable=True),
        sa.Column("at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("tenant", "number", name="outlive_revocations_pk"),
    )
    op.create_table(
        "outlive_parts",
        sa.Column("key", sa.LargeBinary(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("header", sa.LargeBinary(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("object", sa.Text(), nullable=True),
        sa.Column("content", sa.LargeBinary(), nullable=True),
        sa.PrimaryKeyConstraint("key", name="outlive_parts_pk"),
    )
    op.create_table(
        "outlive_holds",
        sa.Column("key", sa.LargeBinary(), nullable=False),
        sa.Column("part", sa.LargeBinary(), nullable=False),
        sa.Column("place", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("key", "part", name="outlive_holds_pk"),
    )
    op.create_table(
        "outlive_loose_objects",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.CheckConstraint(
            "state IN ('coming', 'given_up', 'released')", name="outlive_loose_objects_state_ck"
        ),
        sa.PrimaryKeyConstraint("name", name="outlive_loose_objects_pk"),
    )
    op.create_table(
        "outlive_decisions",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("actor_head", sa.Text(), nullable=False),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("about", sa.LargeBinary(), nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=True),
        sa.Column("run", sa.LargeBinary(), nullable=True),
        sa.Column("run_id", sa.Text(), nullable=True),
        sa.Column("user_key", sa.LargeBinary(), nullable=True),
        sa.Column("detail", sa.LargeBinary(), nullable=True),
        sa.PrimaryKeyConstraint("id", name="outlive_decisions_pk"),
    )
    op.create_index(
        "outlive_effects_service_key_ix",
        "outlive_effects",
        ["service_key"],
        sqlite_where=sa.text('substr(service_key, 9) != lower(hex("key"))'),
        postgresql_where=sa.text("substr(service_key, 9) != encode(key, 'hex')"),
    )
    is_sqlite = op.get_context().dialect.name == "sqlite"
    op.execute(_ANSWERS)
    op.execute(_VERDICTS.format(id="lower(hex(e.key))" if is_sqlite else "encode(e.key, 'hex')"))
    for name in _REPLACED_INDEXES:
        op.drop_index(name)
    for using, indexes in ((None, _INDEXES), ("hash", _HASH_INDEXES)):
        for table, names, condition in indexes:
            where = None if condition is None else sa.text(condition)
            name = f"{table}_{'_'.join(names)}_ix"
            op.create_index(
                name,
                table,
                names,
                sqlite_where=where,
                postgresql_where=where,
                postgresql_using=using,
            )
