"""Outlive for Microsoft Agent Framework.

[`durable`][outlive_agent_framework.durable.durable] takes an agent or a workflow.

The history provider, the session store, the checkpoint storage and the memory provider also work
under the framework's own `run`. Each takes a ledger, a path or a URL, and holds no connection. For
a tenant, pass `ledger.scoped("acme")`. Their content is encrypted, pruned and erased like the rest
of the ledger.

A `@ledger.effect` tool works there too, but only its `intent` tells a repeat from a new call. The
framework reports an unknown outcome or a conflict to the model as "Function failed", unless the
client's `function_invocation_configuration` has `include_detailed_errors`.

# Differences from `Agent.run`

A durable run ends as the framework's own run ends undisturbed, with the same model requests, tool
calls, state, history and output. These are the exceptions, each with its reason.

In what runs:

- A tool runs alone, in the order of the reply, if it takes a `FunctionInvocationContext`, comes
  from a context provider, or is an agent with `propagate_session=True`. While it waits, later calls
  do not start. Its record must hold its own changes to the state, and no other's.
- Middleware that calls a tool again with the same arguments gets the effects and steps of the first
  try, and an agent that is retried after it has called tools goes on from the request that failed.
  Otherwise they would pay twice.
- `max_invocations` and `max_invocation_exceptions` count for each run, not for the life of the
  tool, and such a tool's calls run one after another. A replay must refuse the same calls, in any
  process.
- `max_duration_seconds` counts from the start of each attempt, because a run may wait for days.
- An inner agent that is run without a session gets one, because pending approvals are kept there.
  Middleware that runs it twice therefore sees the first exchange in the second.
- A `MiddlewareTermination` that a tool raises ends the loop even if the agent has no middleware,
  because Outlive's own is always there.
- An MCP effect is not sent again after a lost connection, because the server may have acted. Its
  outcome is unknown.

In what the model is sent:

- A tool's failure comes with the effects that it had, and an unknown effect, a conflict or a
  refusal is a result, not an exception. "Function failed" would have the model do it again.
- A client that stores by default, such as `OpenAIChatClient`, is sent `store=False`, because the
  history is the thread's.

In the thread and the output:

- A run that fails or is cancelled leaves its messages in the thread, because the next run must know
  what was done. It leaves no changes to the state, because a retry needs the state that the run
  began with.
- The input is in the thread from the start, as it was given, so that a run that dies at once does
  not lose it. The first call or the end replaces it with what middleware made of it. Redact before
  `run` what must never be stored.
- The same exchange said twice is stored twice. The framework's stores take it for a resend.
- A stream has no requests for input, and an inner agent's approval is no error, because both are
  [waits][outlive_agent_framework.pauses].
- What comes from the record has no `raw_representation`, which is the provider's live object.

Refused:

- `store=True`, `background=True`, a `conversation_id` or any other history at the provider, because
  it cannot be replayed. Use `thread=`.
- A history provider of another kind that loads messages, because the history is the thread's. With
  `load_messages=False` it keeps a copy.
- An agent without a `BaseChatClient`, such as a remote one, because Outlive cannot see what it
  sends. Call it from a tool or a job, in an effect or a step.
- A client with `FunctionInvocationLayer` but no `ChatMiddlewareLayer`. Add that layer.
- An approval for a tool that runs at the provider, because a request that is cut off would run it
  again. Connect to the MCP server from your process.
- Computer use, because it cannot be guarded. Offer its actions as function tools.
- `BackgroundAgentsProvider`, because its tasks die with the process. Use `as_tool`, or durable
  agents of their own.
- Security middleware that hides untrusted results, because a replay would give them other names.
  Set `auto_hide_untrusted=False`.
- An approval response as input. Use `ledger.waits.approve`, and then `resume`.

# Differences from `Workflow.run`

- Each run starts from the workflow as it was built, even on the same thread, and an agent's
  generated session id is the run's own, because one object serves every user. Pass earlier messages
  as input.
- The workflow's `checkpoint_storage` is not written to. The record takes its place, because the
  engine ignores a checkpoint that fails.
- An agent's approval is a wait inside its run, so that it stays with the call that was shown. There
  is no `request_info` event for it, its superstep waits, and the next agent still sees the
  conversation from before it.
- Executors that run side by side may interleave otherwise, because each commits its work before it
  takes its next message.
- After an interruption, an executor may not see a later change that another makes to an object that
  both hold, and an open request may not see its executor's. The same goes for a `Message` that is
  kept in two places and then changed. Each record holds its own copy.

Refused:

- `workflow.as_agent()`. Give `durable` the workflow, or nest it with `WorkflowExecutor`.
- The functional API (`@workflow`, `@step`). Use `@ledger.job` and `current_run().step`.
- A condition, handler or tool that reaches an executor's attributes, or runs a workflow, through a
  global or a closure, because all runs would share them. Give `durable` a function that builds them
  all.
- A `RawAgent` or a remote agent as a participant, because Outlive cannot see what it sends. Call it
  from an executor of your own, in an effect if it acts.
- `ctx.state.clear()`, `commit()`, `discard()` and `import_state()`, because they cannot be
  replayed. Use `set` and `delete`.
"""

from outlive.adapter import needs_extra

with needs_extra("agent-framework"):
    from outlive_agent_framework.checkpoints import OutliveCheckpointStorage
    from outlive_agent_framework.durable import DurableAgent, durable
    from outlive_agent_framework.history import OutliveHistoryProvider
    from outlive_agent_framework.memory import OutliveMemoryProvider, memory_tools
    from outlive_agent_framework.sessions import OutliveSessionStore
    from outlive_agent_framework.tools import plan_tools
    from outlive_agent_framework.workflows import DurableWorkflow

__all__ = [
    "DurableAgent",
    "DurableWorkflow",
    "OutliveCheckpointStorage",
    "OutliveHistoryProvider",
    "OutliveMemoryProvider",
    "OutliveSessionStore",
    "durable",
    "memory_tools",
    "plan_tools",
]
