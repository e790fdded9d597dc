"""Outlive for Google ADK.

[`durable`][outlive_adk.durable.durable] takes the place of ADK's `Runner`. The three services and
[`OutlivePlugin`][outlive_adk.OutlivePlugin] work under a runner of your own, or under ADK's command
line.

# Differences from ADK's runner

A durable run ends as ADK's own runner ends undisturbed, with the same model requests, tool calls,
state, history and output. These are the exceptions, each with its reason.

In the session and the output:

- A confirmation or a long-running tool leaves no events of its own, because a
  [wait][outlive_adk.pauses] stands in for them.
- If one of parallel calls fails the run, their results end up in two events, because ADK stores the
  others' results at once.
- A node that fails the run leaves no change to state, because it starts over when the run is
  resumed.
- A workflow stores checkpoints, and repeats the answer to a node's question as that node's output.
  Every resumable workflow does: they say which nodes have finished, and in which order.
- An event without an `invocation_id` gets the run's. Otherwise it could not be told from another
  writer's.
- Stored state comes back in its JSON form, as it does from ADK's databases.
- An invocation that ends on an error event fails with [`ModelError`][outlive_adk.ModelError], so
  that it can be resumed.
- If a run starts but ends before ADK has stored its message, the thread's next run adds that
  message, so that it is not lost. It does not if one of your plugins has an
  `on_user_message_callback`, which the message would bypass.

In what the model is shown:

- The request of a continued run that has a plan has one more user message, the plan's briefing, so
  that the model knows where it stands.
- After an approver's edit the call stays as the model made it, so the result says under `edits`
  what was changed.
- If a sub-agent fails after an effect, or a callback answers for a call that has one, the result
  names that effect under `effects`, so that the model does not send it again.
- Calls that an earlier run left open are answered with what is known of them. ADK would hide them,
  and the model would make them again. Calls are known by their ids, so if a model reuses an id
  within a run, what it is told of a failed or open call also names the earlier call's effects.
- [Revoked content][outlive_adk.withholding] gives way to notices, since it must not be read again.

In what runs:

- Work that was in flight at a crash [runs again][outlive_adk.recording], because its end was never
  recorded.
- A [retried][outlive_adk.nodes] agent is shown the calls that it had made, and its finished
  callbacks are answered from the record. A retried parent gets the earlier output of a child that
  has sent or asked something. Otherwise each would send its effects again.
- Sync tools and nodes run on a thread, because they may block on the ledger. They still take turns
  within a run, unless the run config has a `tool_thread_pool_config`.
- An MCP effect whose arguments break its `inputSchema` is not sent, and the model is told why: the
  server's error would not say whether anything had happened. Once a request has been sent, ADK's
  own resend is suppressed, since it could act twice.
- Tools inside an `AgentTool` can pause, because a wait needs no client to answer it.

Refused:

- `support_cfc` and bidirectional streaming, because a live session cannot be replayed.
- `get_session_config`, because a replay needs the same history. Use compaction instead.
- `abort_signal`, because an abort answers open calls falsely. Use `ledger.runs.cancel`.
- An approver's edit of a workflow node's confirmation, because the node takes its arguments from
  the graph.
- A tool call that runs one node twice without a `run_id=`, because a replay could not tell the two
  apart.

# Differences from ADK's services

From `DatabaseSessionService`:

- Events come back in the order in which they were appended. ADK sorts by timestamp, which reorders
  them when timestamps are equal or the clock steps back.
- A stale handle always raises `StaleSessionError`, because appends are counted. ADK may accept one
  if an append left the timestamp unchanged.
- The same event appended again is stored once, so that an append can be retried, and different
  events with one id are both kept. ADK raises `IntegrityError` for both.
- NaN in state and ids of 200 characters are stored, because both databases are to behave alike. ADK
  fails on PostgreSQL.
- Several processes can start on an empty database at once, because they take turns to create the
  tables.
- Spaces around a new session's id are trimmed, as by ADK's in-memory and SQLite services.

From the in-memory services:

- An append through a stale handle raises `StaleSessionError`, and state that is not JSON comes back
  in its JSON form. ADK's databases do both.
- An event with `temp:` state or NaN that is delivered again is stored once, because events are
  compared as they are stored.
- An artifact's `canonical_uri` is `artifact://...` and not `memory://...`, so that it works as a
  reference.
- A session called `user` can have artifacts, because no path is built that could clash with the
  user's own.

From all of them:

- A rewind gives a key back the value that `create_session` gave it. ADK clears it, because no event
  has that value.
- `delete_session` also removes the session's runs, because their records hold the same content.

Seeded state machines in `adapters/adk/tests/test_reference.py` make the same calls to Outlive's
services and to ADK's in-memory ones, on both databases. None of ADK's own tests run against
Outlive, because the source distribution of google-adk 2.17.1 has none. `make upstream` checks that.
"""

from outlive.adapter import needs_extra

with needs_extra("adk"):
    from outlive_adk.artifacts import OutliveArtifactService
    from outlive_adk.durable import DurableAgent, durable
    from outlive_adk.history import OutliveSessionService
    from outlive_adk.memory import OutliveMemoryService, memory_tools
    from outlive_adk.places import RunHalted
    from outlive_adk.plugin import OutlivePlugin
    from outlive_adk.results import ModelError
    from outlive_adk.services import register_services
    from outlive_adk.tools import plan_tools

__all__ = [
    "DurableAgent",
    "ModelError",
    "OutliveArtifactService",
    "OutliveMemoryService",
    "OutlivePlugin",
    "OutliveSessionService",
    "RunHalted",
    "durable",
    "memory_tools",
    "plan_tools",
    "register_services",
]
