"""Outlive for the OpenAI Agents SDK.

[`durable`][outlive_openai_agents.durable.durable] takes the place of the SDK's `Runner`.
[`OutliveSession`][outlive_openai_agents.OutliveSession] and
[`RunStateSerializer`][outlive_openai_agents.RunStateSerializer] work under a runner of your own.
Give an agent `*plan_tools` to let its model keep a plan, and `*memory_tools` to let it remember.

# Differences from the SDK's runner

A durable run ends as the SDK's own runner ends undisturbed, with the same model requests, tool
calls, context, history and output. These are the exceptions.

In the history and the output:

- Hooks and results see copies of your agents, because yours are left unchanged.
- A result has no `interruptions`, because a [wait][outlive_openai_agents.guarding] stands in for
  each.
- A result that is read back after its run has `final_output`, `new_items`, `last_agent`, the usage
  and the run's own `input`. Its context, raw responses and guardrail results are not stored.
- If a run starts but ends before the SDK has stored its input, the thread's next run adds those
  messages, so that they are not lost. A run that is cancelled before it starts adds none.

In what the model is shown:

- The request of a continued run that has a plan has one more message, the plan's briefing, so that
  the model knows where it stands.
- After an approver's edit the call stays as the model made it, so a note after the result says what
  was changed.
- The results of parallel calls keep the calls' order across an approval, because the run is
  replayed without an interruption. The SDK puts a result that had to wait after the others.
- A function tool's rejection says that the call was not done, before the approver's reason. A
  reason alone might not tell the model so.
- [What became of an effect][outlive_openai_agents.guarding] is told in Outlive's words, because
  the SDK's invite a retry.
- Calls that an earlier run left open are answered with what is known of them, so that the model
  does not make them again. One that your own runner left open is of unknown outcome.
- [Revoked content][outlive_openai_agents.withholding] gives way to notices, since it must not be
  read again.

In what runs:

- Work that was in flight at a crash [runs again][outlive_openai_agents.recording], because its end
  was never recorded.
- Input guardrails end before the model is asked, so that none trips after an effect.
- A tool's timeout does not interrupt a `@ledger.effect`, because the model would send it again.
- Inside a tool, `usage` has the run's usage until the call began, and the call's own. It lacks that
  of parallel calls, so that each call's share can be recorded.
- A computer's safety check that has no handler opens a wait. The SDK would go ahead with a warning.
- Some errors of [shells and computers][outlive_openai_agents.local_tools] make the run wait where
  the SDK would fail it, because the call may have acted.

Refused:

- Realtime agents, because a live session cannot be replayed.
- An `input_queue`, because its messages are not committed.
- `session`, `conversation_id` and `previous_response_id`, also on `as_tool`, because a replay would
  add its items to that history again.
- A reply that pauses at a checkpoint, as at persistent reasoning's deadline, because it has no
  output. It fails the run and is not kept, so `resume` asks the model again.

Hosted MCP, the code interpreter, a hosted shell and programmatic tool calling draw a warning. They
run at the provider, where they can neither be guarded nor wait for an approval.

# Differences from `SQLiteSession`

| Case | `SQLiteSession` | `OutliveSession` |
|---|---|---|
| No database is given | In memory | `$OUTLIVE_URL`, or else `./outlive.db` |
| A negative limit | Everything | Nothing |
| Bytes, dates, dataclasses or pydantic models | `TypeError` | Stored, and read back typed |
| Any other object | `TypeError` | `UnstorableValue`, naming the place |
| An item over 128 MiB | SQLite's limit | `UnstorableValue` |
| Two lone surrogates in a row | Joined into one character | Kept |
| An id with NUL, or over 1,024 characters | Accepted | `UsageError` |
| A damaged row | Skipped, and deleted by a pop | An error; nothing is deleted |
| After `close()` | Calls fail | Calls work: the ledger owns the connections |
| Table names | Options | Fixed; use tenants |

`isinstance(session, SQLiteSession)` is true on either database, because `EncryptedSession` checks
its key before a pop for that class alone.

`make upstream` fetches the source of the installed SDK and runs ten of its test files, with
`OutliveSession` wherever they make a `SQLiteSession`. With 0.30.0, on each database, 401 tests pass
on Outlive. Another 280 pass without making such a session, 8 skip themselves, and 59 are left out.
Of those, 40 reach into `SQLiteSession`'s own tables, connections or locks.
`conformance/upstream/openai_agents.py` names all 59, each with its reason.
"""

from outlive.adapter import needs_extra

with needs_extra("openai-agents"):
    from outlive_openai_agents.durable import DurableAgent, durable
    from outlive_openai_agents.history import OutliveSession
    from outlive_openai_agents.memory import memory_tools
    from outlive_openai_agents.run_state import PendingApproval, RunStateSerializer
    from outlive_openai_agents.tools import failure_error_function, plan_tools

__all__ = [
    "DurableAgent",
    "OutliveSession",
    "PendingApproval",
    "RunStateSerializer",
    "durable",
    "failure_error_function",
    "memory_tools",
    "plan_tools",
]
