"""The first schema. What a release has created never changes: add a revision instead."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None
additive = False

BYTES, TEXT, DOUBLE = sa.LargeBinary(), sa.Text(), sa.Double[float]()
BIGINT, INTEGER, BOOLEAN = sa.BigInteger(), sa.Integer(), sa.Boolean()


def _only(condition: str) -> dict[str, Any]:
    return {"sqlite_where": sa.text(condition), "postgresql_where": sa.text(condition)}


def upgrade() -> None:
    op.create_table(
        "outlive_a2a_tasks",
        sa.Column("key", BYTES, nullable=False),
        sa.Column("tenant", TEXT, nullable=False),
        sa.Column("scope", BYTES, nullable=False),
        sa.Column("id", TEXT.with_variant(sa.Text(collation="C"), "postgresql"), nullable=False),
        sa.Column("context", BYTES, nullable=False),
        sa.Column("user_key", BYTES, nullable=True),
        sa.Column("state", INTEGER, nullable=False),
        sa.Column("seconds", BIGINT, nullable=False),
        sa.Column("nanos", INTEGER, nullable=False),
        sa.Column("task", BYTES, nullable=False),
        sa.Column("ended_at", DOUBLE, nullable=True),
        sa.PrimaryKeyConstraint("key", name="outlive_a2a_tasks_pk"),
    )
    op.create_index(
        "outlive_a2a_tasks_scope_seconds_nanos_ix",
        "outlive_a2a_tasks",
        ["scope", "seconds", "nanos"],
    )
    op.create_index("outlive_a2a_tasks_user_key_ix", "outlive_a2a_tasks", ["user_key"])
    op.create_table(
        "outlive_artifacts",
        sa.Column("scope", BYTES, nullable=False),
        sa.Column("file", BYTES, nullable=False),
        sa.Column("version", BIGINT, nullable=False),
        sa.Column("tenant", TEXT, nullable=False),
        sa.Column("user_key", BYTES, nullable=False),
        sa.Column("created_at", DOUBLE, nullable=False),
        sa.Column("name", BYTES, nullable=False),
        sa.Column("details", BYTES, nullable=False),
        sa.Column("content", BYTES, nullable=False),
        sa.PrimaryKeyConstraint("scope", "file", "version", name="outlive_artifacts_pk"),
    )
    op.create_index("outlive_artifacts_user_key_ix", "outlive_artifacts", ["user_key"])
    op.create_table(
        "outlive_checkpoint_logs",
        sa.Column("thread", BYTES, nullable=False),
        sa.Column("key", BYTES, nullable=False),
        sa.Column("payload", BYTES, nullable=False),
        sa.PrimaryKeyConstraint("thread", "key", name="outlive_checkpoint_logs_pk"),
    )
    op.create_table(
        "outlive_checkpoint_pieces",
        sa.Column("thread", BYTES, nullable=False),
        sa.Column("digest", BYTES, nullable=False),
        sa.Column("payload", BYTES, nullable=False),
        sa.PrimaryKeyConstraint("thread", "digest", name="outlive_checkpoint_pieces_pk"),
    )
    op.create_table(
        "outlive_checkpoint_tombstones",
        sa.Column("thread", BYTES, nullable=False),
        sa.Column("slots", BYTES, nullable=False),
        sa.PrimaryKeyConstraint("thread", name="outlive_checkpoint_tombstones_pk"),
    )
    op.create_table(
        "outlive_checkpoint_writes",
        sa.Column("thread", BYTES, nullable=False),
        sa.Column("slot", BYTES, nullable=False),
        sa.Column("task", TEXT, nullable=False),
        sa.Column("position", INTEGER, autoincrement=False, nullable=False),
        sa.Column("payload", BYTES, nullable=False),
        sa.PrimaryKeyConstraint(
            "thread", "slot", "task", "position", name="outlive_checkpoint_writes_pk"
        ),
    )
    op.create_table(
        "outlive_checkpoints",
        sa.Column("thread", BYTES, nullable=False),
        sa.Column("slot", BYTES, nullable=False),
        sa.Column("space", BYTES, nullable=False),
        sa.Column("seq", BIGINT, nullable=False),
        sa.Column("namespace", TEXT, nullable=False),
        sa.Column("id", BYTES, nullable=False),
        sa.Column("parent", TEXT, nullable=True),
        sa.Column("run_key", BYTES, nullable=True),
        sa.Column("metadata", BYTES, nullable=True),
        sa.Column("contents", BYTES, nullable=False),
        sa.PrimaryKeyConstraint("thread", "slot", name="outlive_checkpoints_pk"),
    )
    op.create_index(
        "outlive_checkpoints_run_key_ix",
        "outlive_checkpoints",
        ["run_key"],
        **_only("run_key IS NOT NULL"),
    )
    op.create_index(
        "outlive_checkpoints_thread_space_seq_ix", "outlive_checkpoints", ["thread", "space", "seq"]
    )
    op.create_table(
        "outlive_commits",
        sa.Column("writer", TEXT, nullable=False),
        sa.Column("number", BIGINT, nullable=False),
        sa.Column("at", DOUBLE, nullable=False),
        sa.PrimaryKeyConstraint("writer", name="outlive_commits_pk"),
    )
    op.create_table(
        "outlive_effect_calls",
        sa.Column("key", BYTES, nullable=False),
        sa.Column("effect", BYTES, nullable=False),
        sa.Column("run", BYTES, nullable=True),
        sa.Column("place", TEXT, nullable=False),
        sa.Column("request", BYTES, nullable=True),
        sa.Column("tool_call", BYTES, nullable=True),
        sa.Column("blocked", BOOLEAN, nullable=False),
        sa.PrimaryKeyConstraint("key", name="outlive_effect_calls_pk"),
    )
    op.create_index("outlive_effect_calls_effect_ix", "outlive_effect_calls", ["effect"])
    op.create_index("outlive_effect_calls_run_ix", "outlive_effect_calls", ["run"])
    op.create_index("outlive_effect_calls_tool_call_ix", "outlive_effect_calls", ["tool_call"])
    op.create_table(
        "outlive_effect_trail",
        sa.Column("effect", BYTES, nullable=False),
        sa.Column("seq", INTEGER, nullable=False),
        sa.Column("state", TEXT, nullable=False),
        sa.Column("attempt", INTEGER, nullable=False),
        sa.Column("at", DOUBLE, nullable=False),
        sa.Column("actor", TEXT, nullable=False),
        sa.Column("why", TEXT, nullable=False),
        sa.Column("detail", BYTES, nullable=True),
        sa.PrimaryKeyConstraint("effect", "seq", name="outlive_effect_trail_pk"),
    )
    op.create_table(
        "outlive_effects",
        sa.Column("key", BYTES, nullable=False),
        sa.Column("tenant", TEXT, nullable=False),
        sa.Column("intent_key", BYTES, nullable=True),
        sa.Column("name", TEXT, nullable=False),
        sa.Column("call", BYTES, nullable=True),
        sa.Column("service_key", TEXT, nullable=False),
        sa.Column("run", BYTES, nullable=True),
        sa.Column("run_id", TEXT, nullable=True),
        sa.Column("thread", TEXT, nullable=True),
        sa.Column("turn", BYTES, nullable=True),
        sa.Column("user_id", TEXT, nullable=True),
        sa.Column("user_key", BYTES, nullable=True),
        sa.Column("state", TEXT, nullable=False),
        sa.Column("doubt", BOOLEAN, nullable=False),
        sa.Column("attempt", INTEGER, nullable=False),
        sa.Column("tries", INTEGER, nullable=False),
        sa.Column("cleared", INTEGER, nullable=False),
        sa.Column("retried", BOOLEAN, nullable=False),
        sa.Column("flagged", BOOLEAN, nullable=False),
        sa.Column("owner", TEXT, nullable=True),
        sa.Column("due_at", DOUBLE, nullable=True),
        sa.Column("event", TEXT, nullable=True),
        sa.Column("signal_floor", BIGINT, nullable=False),
        sa.Column("result", BYTES, nullable=True),
        sa.Column("error", BYTES, nullable=True),
        sa.Column("first_at", DOUBLE, nullable=False),
        sa.Column("began_at", DOUBLE, nullable=False),
        sa.Column("created_at", DOUBLE, nullable=False),
        sa.Column("updated_at", DOUBLE, nullable=False),
        sa.Column("last_seq", INTEGER, nullable=False),
        sa.CheckConstraint(
            "(state = 'started') = (owner IS NOT NULL)", name="outlive_effects_owner_ck"
        ),
        sa.CheckConstraint(
            "state = 'started' OR doubt = (state = 'unknown')", name="outlive_effects_doubt_ck"
        ),
        sa.CheckConstraint(
            "state IN ('started', 'completed', 'retryable', 'waiting', 'failed', 'unknown')",
            name="outlive_effects_state_ck",
        ),
        sa.PrimaryKeyConstraint("key", name="outlive_effects_pk"),
        sa.UniqueConstraint("intent_key", name="outlive_effects_intent_key_uq"),
    )
    op.create_index(
        "outlive_effects_due_at_ix", "outlive_effects", ["due_at"], **_only("due_at IS NOT NULL")
    )
    op.create_index(
        "outlive_effects_run_ix", "outlive_effects", ["run"], **_only("run IS NOT NULL")
    )
    op.create_index(
        "outlive_effects_tenant_ix",
        "outlive_effects",
        ["tenant"],
        sqlite_where=sa.text("flagged = 1"),
        postgresql_where=sa.text("flagged"),
    )
    op.create_index(
        "outlive_effects_tenant_state_created_at_ix",
        "outlive_effects",
        ["tenant", "state", "created_at"],
    )
    op.create_index(
        "outlive_effects_turn_state_ix",
        "outlive_effects",
        ["turn", "state"],
        **_only("turn IS NOT NULL"),
    )
    op.create_index(
        "outlive_effects_user_key_ix",
        "outlive_effects",
        ["user_key"],
        **_only("user_key IS NOT NULL"),
    )
    op.create_table(
        "outlive_items",
        sa.Column("thread", BYTES, nullable=False),
        sa.Column("seq", BIGINT, nullable=False),
        sa.Column("ref", BYTES, nullable=True),
        sa.Column("stamp", DOUBLE, nullable=True),
        sa.Column("payload", BYTES, nullable=False),
        sa.PrimaryKeyConstraint("thread", "seq", name="outlive_items_pk"),
    )
    op.create_index(
        "outlive_items_thread_ref_ix",
        "outlive_items",
        ["thread", "ref"],
        unique=True,
        **_only("ref IS NOT NULL"),
    )
    op.create_table(
        "outlive_memories",
        sa.Column("shelf", BIGINT, nullable=False),
        sa.Column("slot", BIGINT, nullable=False),
        sa.Column("seq", BIGINT, nullable=False),
        sa.Column("key", BYTES, nullable=False),
        sa.Column("conversation", BYTES, nullable=True),
        sa.Column("exchange", BYTES, nullable=True),
        sa.Column("alias", BYTES, nullable=True),
        sa.Column("version", BIGINT, nullable=False),
        sa.Column("category", TEXT, nullable=True),
        sa.Column("run_id", TEXT, nullable=True),
        sa.Column("thread", TEXT, nullable=True),
        sa.Column("created_at", DOUBLE, nullable=False),
        sa.Column("updated_at", DOUBLE, nullable=False),
        sa.Column("expires_at", DOUBLE, nullable=True),
        sa.Column("slides_by", DOUBLE, nullable=True),
        sa.Column("terms", BYTES, nullable=False),
        sa.Column("words", BIGINT, nullable=False),
        sa.Column("payload", BYTES, nullable=True),
        sa.PrimaryKeyConstraint("shelf", "slot", name="outlive_memories_pk"),
        sa.UniqueConstraint("key", name="outlive_memories_key_uq"),
    )
    op.create_index(
        "outlive_memories_alias_ix", "outlive_memories", ["alias"], **_only("alias IS NOT NULL")
    )
    op.create_index(
        "outlive_memories_conversation_ix",
        "outlive_memories",
        ["conversation"],
        **_only("conversation IS NOT NULL"),
    )
    op.create_index(
        "outlive_memories_expires_at_ix",
        "outlive_memories",
        ["expires_at"],
        **_only("expires_at IS NOT NULL"),
    )
    op.create_table(
        "outlive_memory_embedders",
        sa.Column("id", INTEGER, autoincrement=False, nullable=False),
        sa.Column("probe", BYTES, nullable=False),
        sa.PrimaryKeyConstraint("id", name="outlive_memory_embedders_pk"),
    )
    op.create_table(
        "outlive_memory_postings",
        sa.Column("shelf", BIGINT, nullable=False),
        sa.Column("term", BIGINT, nullable=False),
        sa.Column("block", BIGINT, nullable=False),
        sa.Column("entries", BYTES, nullable=False),
        sa.PrimaryKeyConstraint("shelf", "term", "block", name="outlive_memory_postings_pk"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "outlive_memory_receipts",
        sa.Column("key", BYTES, nullable=False),
        sa.Column("user_key", BYTES, nullable=True),
        sa.Column("run", BYTES, nullable=True),
        sa.Column("request", BYTES, nullable=True),
        sa.Column("answer", BYTES, nullable=False),
        sa.PrimaryKeyConstraint("key", name="outlive_memory_receipts_pk"),
    )
    op.create_index("outlive_memory_receipts_run_ix", "outlive_memory_receipts", ["run"])
    op.create_index("outlive_memory_receipts_user_key_ix", "outlive_memory_receipts", ["user_key"])
    op.create_table(
        "outlive_memory_shelves",
        sa.Column("id", BIGINT.with_variant(INTEGER, "sqlite"), nullable=False),
        sa.Column("key", BYTES, nullable=False),
        sa.Column("tenant", TEXT, nullable=False),
        sa.Column("space", TEXT, nullable=False),
        sa.Column(
            "space_start", TEXT.with_variant(sa.Text(collation="C"), "postgresql"), nullable=False
        ),
        sa.Column("user_id", TEXT, nullable=True),
        sa.Column("user_key", BYTES, nullable=True),
        sa.Column("last_seq", BIGINT, nullable=False),
        sa.Column("size", BIGINT, nullable=False),
        sa.Column("words", BIGINT, nullable=False),
        sa.Column("has_turns", BOOLEAN, nullable=False),
        sa.PrimaryKeyConstraint("id", name="outlive_memory_shelves_pk"),
        sa.UniqueConstraint("key", name="outlive_memory_shelves_key_uq"),
    )
    op.create_index(
        "outlive_memory_shelves_tenant_space_start_ix",
        "outlive_memory_shelves",
        ["tenant", "space_start"],
    )
    op.create_index("outlive_memory_shelves_user_key_ix", "outlive_memory_shelves", ["user_key"])
    op.create_table(
        "outlive_memory_vectors",
        sa.Column("shelf", BIGINT, nullable=False),
        sa.Column("slot", BIGINT, nullable=False),
        sa.Column("embedder", INTEGER, nullable=False),
        sa.Column("part", INTEGER, nullable=False),
        sa.Column("vector", BYTES.with_variant(sa.ARRAY(sa.REAL()), "postgresql"), nullable=False),
        sa.PrimaryKeyConstraint(
            "shelf", "slot", "embedder", "part", name="outlive_memory_vectors_pk"
        ),
    )
    op.create_table(
        "outlive_memory_versions",
        sa.Column("shelf", BIGINT, nullable=False),
        sa.Column("slot", BIGINT, nullable=False),
        sa.Column("version", BIGINT, nullable=False),
        sa.Column("run_id", TEXT, nullable=True),
        sa.Column("thread", TEXT, nullable=True),
        sa.Column("updated_at", DOUBLE, nullable=False),
        sa.Column("payload", BYTES, nullable=False),
        sa.PrimaryKeyConstraint("shelf", "slot", "version", name="outlive_memory_versions_pk"),
    )
    op.create_table(
        "outlive_meta",
        sa.Column("id", INTEGER, autoincrement=False, nullable=False),
        sa.Column("oldest_build", INTEGER, nullable=False),
        sa.Column("encryption", TEXT, nullable=True),
        sa.PrimaryKeyConstraint("id", name="outlive_meta_pk"),
    )
    op.create_table(
        "outlive_plans",
        sa.Column("run", BYTES, nullable=False),
        sa.Column("plan", BYTES, nullable=False),
        sa.PrimaryKeyConstraint("run", name="outlive_plans_pk"),
    )
    op.create_table(
        "outlive_run_contents",
        sa.Column("run", BYTES, nullable=False),
        sa.Column("input", BYTES, nullable=False),
        sa.Column("data", BYTES, nullable=False),
        sa.Column("outcome", BYTES, nullable=True),
        sa.PrimaryKeyConstraint("run", name="outlive_run_contents_pk"),
    )
    op.create_table(
        "outlive_runs",
        sa.Column("key", BYTES, nullable=False),
        sa.Column("tenant", TEXT, nullable=False),
        sa.Column("id", TEXT, nullable=False),
        sa.Column("agent", TEXT, nullable=False),
        sa.Column("version", TEXT, nullable=False),
        sa.Column("agent_key", BYTES, nullable=False),
        sa.Column("thread", TEXT, nullable=False),
        sa.Column("turn", BYTES, nullable=False),
        sa.Column("position", BIGINT, nullable=False),
        sa.Column("user_id", TEXT, nullable=True),
        sa.Column("user_key", BYTES, nullable=True),
        sa.Column("request", BYTES, nullable=True),
        sa.Column("status", TEXT, nullable=False),
        sa.Column("reason", TEXT, nullable=True),
        sa.Column("attempt", INTEGER, nullable=False),
        sa.Column("owner", TEXT, nullable=True),
        sa.Column("due_at", DOUBLE, nullable=True),
        sa.Column("woken", BOOLEAN, nullable=False),
        sa.Column("alone", BOOLEAN, nullable=False),
        sa.Column("deaths", INTEGER, nullable=False),
        sa.Column("deaths_alone", INTEGER, nullable=False),
        sa.Column("failures", INTEGER, nullable=False),
        sa.Column("last_seq", BIGINT, nullable=False),
        sa.Column("settings_version", INTEGER, nullable=True),
        sa.Column("signal_floor", BIGINT, nullable=False),
        sa.Column("created_at", DOUBLE, nullable=False),
        sa.Column("updated_at", DOUBLE, nullable=False),
        sa.CheckConstraint(
            "(status = 'running') = (owner IS NOT NULL)", name="outlive_runs_owner_ck"
        ),
        sa.CheckConstraint(
            "status IN ('queued', 'running', 'waiting', 'completed', 'failed', 'cancelled')",
            name="outlive_runs_status_ck",
        ),
        sa.PrimaryKeyConstraint("key", name="outlive_runs_pk"),
    )
    op.create_index(
        "outlive_runs_agent_key_due_at_ix",
        "outlive_runs",
        ["agent_key", "due_at"],
        **_only("due_at IS NOT NULL"),
    )
    op.create_index(
        "outlive_runs_owner_ix", "outlive_runs", ["owner"], **_only("owner IS NOT NULL")
    )
    op.create_index("outlive_runs_tenant_created_at_ix", "outlive_runs", ["tenant", "created_at"])
    op.create_index(
        "outlive_runs_tenant_status_created_at_ix",
        "outlive_runs",
        ["tenant", "status", "created_at"],
    )
    op.create_index("outlive_runs_turn_position_ix", "outlive_runs", ["turn", "position"])
    op.create_index(
        "outlive_runs_user_key_ix", "outlive_runs", ["user_key"], **_only("user_key IS NOT NULL")
    )
    op.create_table(
        "outlive_schedules",
        sa.Column("key", BYTES, nullable=False),
        sa.Column("tenant", TEXT, nullable=False),
        sa.Column("name", TEXT, nullable=False),
        sa.Column("agent", TEXT, nullable=False),
        sa.Column("cron", TEXT, nullable=True),
        sa.Column("timezone", TEXT, nullable=True),
        sa.Column("every", DOUBLE, nullable=True),
        sa.Column("at", DOUBLE, nullable=True),
        sa.Column("thread", TEXT, nullable=True),
        sa.Column("user_id", TEXT, nullable=True),
        sa.Column("user_key", BYTES, nullable=True),
        sa.Column("input", BYTES, nullable=False),
        sa.Column("data", BYTES, nullable=False),
        sa.Column("due_at", DOUBLE, nullable=True),
        sa.Column("last_run_id", TEXT, nullable=True),
        sa.PrimaryKeyConstraint("key", name="outlive_schedules_pk"),
    )
    op.create_index("outlive_schedules_due_at_ix", "outlive_schedules", ["due_at"])
    op.create_index("outlive_schedules_tenant_ix", "outlive_schedules", ["tenant"])
    op.create_table(
        "outlive_settings",
        sa.Column("key", BYTES, nullable=False),
        sa.Column("version", INTEGER, autoincrement=False, nullable=False),
        sa.Column("content", BYTES, nullable=False),
        sa.Column("secrets", BYTES, nullable=True),
        sa.Column("actor", TEXT, nullable=False),
        sa.Column("created_at", DOUBLE, nullable=False),
        sa.PrimaryKeyConstraint("key", "version", name="outlive_settings_pk"),
    )
    op.create_table(
        "outlive_signals",
        sa.Column("tenant", TEXT, nullable=False),
        sa.Column("number", BIGINT, nullable=False),
        sa.Column("event_key", BYTES, nullable=False),
        sa.Column("event", TEXT, nullable=False),
        sa.Column("payload", BYTES, nullable=False),
        sa.Column("created_at", DOUBLE, nullable=False),
        sa.PrimaryKeyConstraint("tenant", "number", name="outlive_signals_pk"),
    )
    op.create_index(
        "outlive_signals_event_key_number_ix", "outlive_signals", ["event_key", "number"]
    )
    op.create_table(
        "outlive_spent_tokens",
        sa.Column("key", BYTES, nullable=False),
        sa.Column("claim", BYTES, nullable=True),
        sa.Column("spent_at", DOUBLE, nullable=False),
        sa.PrimaryKeyConstraint("key", name="outlive_spent_tokens_pk"),
    )
    op.create_table(
        "outlive_state",
        sa.Column("scope", BYTES, nullable=False),
        sa.Column("name", BYTES, nullable=False),
        sa.Column("tenant", TEXT, nullable=False),
        sa.Column("user_key", BYTES, nullable=True),
        sa.Column("position", BIGINT, nullable=False),
        sa.Column("adopted", BYTES, nullable=True),
        sa.Column("payload", BYTES, nullable=False),
        sa.PrimaryKeyConstraint("scope", "name", name="outlive_state_pk"),
    )
    op.create_index("outlive_state_user_key_ix", "outlive_state", ["user_key"])
    op.create_table(
        "outlive_steps",
        sa.Column("run", BYTES, nullable=False),
        sa.Column("seq", BIGINT, nullable=False),
        sa.Column("key", BYTES, nullable=True),
        sa.Column("request", BYTES, nullable=True),
        sa.Column("kind", TEXT, nullable=False),
        sa.Column("name", TEXT, nullable=False),
        sa.Column("detail", TEXT, nullable=True),
        sa.Column("value", BYTES, nullable=True),
        sa.Column("attempt", INTEGER, nullable=False),
        sa.Column("at", DOUBLE, nullable=False),
        sa.PrimaryKeyConstraint("run", "seq", name="outlive_steps_pk"),
    )
    op.create_table(
        "outlive_threads",
        sa.Column("key", BYTES, nullable=False),
        sa.Column("tenant", TEXT, nullable=False),
        sa.Column("framework", TEXT, nullable=False),
        sa.Column("app", TEXT, nullable=False),
        sa.Column("app_key", BYTES, nullable=False),
        sa.Column("name", TEXT.with_variant(sa.Text(collation="C"), "postgresql"), nullable=False),
        sa.Column(
            "user_id", TEXT.with_variant(sa.Text(collation="C"), "postgresql"), nullable=True
        ),
        sa.Column("user_key", BYTES, nullable=True),
        sa.Column("revision", BIGINT, nullable=False),
        sa.Column("last_seq", BIGINT, nullable=False),
        sa.Column("created_at", DOUBLE, nullable=False),
        sa.Column("updated_at", DOUBLE, nullable=False),
        sa.Column("stamp", DOUBLE, nullable=False),
        sa.PrimaryKeyConstraint("key", name="outlive_threads_pk"),
    )
    op.create_index("outlive_threads_app_key_ix", "outlive_threads", ["app_key"])
    op.create_index("outlive_threads_user_key_ix", "outlive_threads", ["user_key"])
    op.create_table(
        "outlive_turns",
        sa.Column("key", BYTES, nullable=False),
        sa.Column("framework", TEXT, nullable=False),
        sa.Column("user_key", BYTES, nullable=True),
        sa.Column("holder", BYTES, nullable=True),
        sa.Column("last_position", BIGINT, nullable=False),
        sa.PrimaryKeyConstraint("key", name="outlive_turns_pk"),
    )
    op.create_table(
        "outlive_usage",
        sa.Column("key", BYTES, nullable=False),
        sa.Column("tenant", TEXT, nullable=False),
        sa.Column("run_id", TEXT, nullable=True),
        sa.Column("run", BYTES, nullable=True),
        sa.Column("user_id", TEXT, nullable=True),
        sa.Column("user_key", BYTES, nullable=True),
        sa.Column("name", TEXT, nullable=False),
        sa.Column("model_calls", BIGINT, nullable=False),
        sa.Column("input_tokens", BIGINT, nullable=False),
        sa.Column("output_tokens", BIGINT, nullable=False),
        sa.Column("micros", BIGINT, nullable=False),
        sa.Column("created_at", DOUBLE, nullable=False),
        sa.PrimaryKeyConstraint("key", name="outlive_usage_pk"),
    )
    op.create_index("outlive_usage_run_ix", "outlive_usage", ["run"])
    op.create_index("outlive_usage_tenant_created_at_ix", "outlive_usage", ["tenant", "created_at"])
    op.create_index("outlive_usage_user_key_ix", "outlive_usage", ["user_key"])
    op.create_table(
        "outlive_waits",
        sa.Column("id", TEXT, nullable=False),
        sa.Column("slot", BYTES, nullable=False),
        sa.Column("tenant", TEXT, nullable=False),
        sa.Column("run", BYTES, nullable=False),
        sa.Column("run_id", TEXT, nullable=False),
        sa.Column("kind", TEXT, nullable=False),
        sa.Column("status", TEXT, nullable=False),
        sa.Column("tool", TEXT, nullable=True),
        sa.Column("event", TEXT, nullable=True),
        sa.Column("listening", BYTES, nullable=True),
        sa.Column("signal", BIGINT, nullable=True),
        sa.Column("shown", BYTES, nullable=False),
        sa.Column("deadline", DOUBLE, nullable=True),
        sa.Column("answer", BYTES, nullable=True),
        sa.Column("answered_by", TEXT, nullable=True),
        sa.Column("answered_at", DOUBLE, nullable=True),
        sa.Column("created_at", DOUBLE, nullable=False),
        sa.CheckConstraint(
            "kind IN ('approval', 'question', 'event', 'timer')", name="outlive_waits_kind_ck"
        ),
        sa.CheckConstraint(
            "status IN ('open', 'approved', 'rejected', 'answered', 'expired', 'withdrawn')",
            name="outlive_waits_status_ck",
        ),
        sa.PrimaryKeyConstraint("id", name="outlive_waits_pk"),
    )
    op.create_index("outlive_waits_listening_ix", "outlive_waits", ["listening"])
    op.create_index("outlive_waits_run_ix", "outlive_waits", ["run"])
    op.create_index(
        "outlive_waits_tenant_status_created_at_ix",
        "outlive_waits",
        ["tenant", "status", "created_at"],
    )
    op.create_table(
        "outlive_workers",
        sa.Column("key", BYTES, nullable=False),
        sa.Column("worker", TEXT, nullable=False),
        sa.Column("agent", TEXT, nullable=False),
        sa.Column("version", TEXT, nullable=False),
        sa.Column("agent_key", BYTES, nullable=False),
        sa.Column("attempt", INTEGER, nullable=False),
        sa.Column("owner", TEXT, nullable=False),
        sa.Column("due_at", DOUBLE, nullable=False),
        sa.Column("started_at", DOUBLE, nullable=False),
        sa.PrimaryKeyConstraint("key", name="outlive_workers_pk"),
    )
