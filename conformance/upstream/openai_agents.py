"""The OpenAI Agents SDK's own session tests, with `OutliveSession` for `SQLiteSession`."""

import sys

import common

TESTS = [
    "tests/memory/test_session.py",
    "tests/memory/test_session_limit.py",
    "tests/memory/test_session_pending_async_calls.py",
    "tests/memory/test_compaction_suffix.py",
    "tests/memory/test_compaction_model_visibility.py",
    "tests/memory/test_openai_responses_compaction_session.py",
    "tests/extensions/memory/test_encrypt_session.py",
    "tests/test_soft_cancel.py",
    "tests/test_tool_batch_failure_history.py",
    "tests/test_native_tool_failure_history.py",
]
_REASONS = {
    "They inspect or break SQLiteSession's own connections and locks.": [
        "test_sqlite_session_close_*",
        "test_sqlite_session_reaps_connections_from_exited_worker_threads",
        "test_sqlite_session_closes_retired_connections_before_the_next_allocation",
        "test_sqlite_session_keeps_connections_of_live_worker_threads",
        "test_sqlite_session_file_lock_is_shared_across_instances",
        "test_sqlite_session_late_serialization_failure_rolls_back[*",
        "test_sqlite_session_rollback_failure_evicts_connection",
        "test_sqlite_session_post_commit_cancellation_propagates_after_known_outcome[*",
        "test_cancelled_suffix_transaction_settles_before_newer_append[sqlite]",
        "test_settled_*_failure_invalidates_response_chain[*",
    ],
    "They read, write or drop SQLiteSession's own tables by SQL.": [
        "test_sqlite_session_pop_item_skips_*",
        "test_sqlite_session_pop_item_returns_none_after_dropping_only_corrupt_rows[*",
        "test_sqlite_session_pop_item_preserves_falsey_non_null_rows[*",
        "test_sqlite_session_get_items_*_skips_corrupt_*",
        "test_sqlite_session_failed_clear_session_rolls_back",
        "test_sqlite_session_failed_pop_item_releases_write_lock",
        "test_suffix_transaction_rolls_back_failed_insert[sqlite]",
        "test_failed_encrypted_suffix_transaction_preserves_original_tokens[sqlite-*",
        "test_run_compaction_restores_sqlite_history_after_partial_clear[*",
        "test_encrypted_pop_authentication_is_atomic_with_concurrent_mutations[*",
        "test_encrypted_pop_wrong_key_preserves_row_identity",
        "test_encrypted_session_preserves_authenticatable_non_ascii_token",
    ],
    "They expect a negative limit to give everything; Outlive gives nothing.": [
        "test_compaction_preserves_unlimited_read[negative]",
        "test_compaction_preserves_unlimited_read[override]",
        "test_encrypted_session_scan_budget_rejects_negative_limit_before_read[*",
    ],
    "They expect a manual compaction to drop the items that a limit hid; Outlive keeps them.": [
        "test_automatic_compaction_does_not_reload_unbounded_hidden_history[*-False]",
        "test_automatic_compaction_does_not_reload_unbounded_hidden_history[none-True]",
        "test_manual_encrypted_compaction_respects_rollback_limit[logical-budget]",
        "test_manual_compaction_uses_retained_history_after_append[retrieval-limit]",
    ],
    "It expects a closed session to refuse calls; Outlive's still works.": [
        "test_sqlite_session_closed_rejects_empty_add_items",
    ],
    "It expects TypeError for a value that cannot be stored; Outlive raises UnstorableValue.": [
        "test_sqlite_session_failed_add_items_releases_write_lock",
    ],
    "They make no session, and read the SDK's traces, which are off here.": [
        "test_notification_cancellation_preserves_an_earlier_input_verdict[*",
    ],
    "It tests the Redis session.": [
        "test_encrypted_session_scan_budget_does_not_turn_redis_negative_limit_into_history"
    ],
}
LEFT_OUT = {f"*::{test}": reason for reason, tests in _REASONS.items() for test in tests}

if __name__ == "__main__":
    root = common.fetch_sdist("openai-agents")
    # The versions that the SDK's `encrypt` extra allows. Its tests cannot set a later one's clock.
    cryptography = common.fetch_package("cryptography", ">=45,<51")
    status = common.run_suite(
        "OpenAI Agents SDK",
        root,
        TESTS,
        plugin="openai_agents_plugin",
        left_out=LEFT_OUT,
        packages=[cryptography],
    )
    sys.exit(status)
