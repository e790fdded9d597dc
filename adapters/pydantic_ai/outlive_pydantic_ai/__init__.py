"""Outlive for Pydantic AI.

[`durable`][outlive_pydantic_ai.durable.durable] takes the place of `Agent.run`. It is an engine of
`pydantic_ai.durable_exec` that each attempt adds to the run, so your agent is not changed, toolsets
need no `id`, and models need no registering. Install your model provider's package yourself.

# Differences from Pydantic AI's own run

A durable run ends as the framework's own run ends undisturbed, with the same model requests, tool
calls, history and output. These are the exceptions, each with its reason.

In the output:

- A result that is read back has no `metadata` or `compactions`, and its messages come from the
  thread, because only its output and usage are stored with the run.
- In messages that come from the thread, a tool's result is in its JSON form, as it is after
  `ModelMessagesTypeAdapter`, which stores them.
- A tool's result that cannot be stored is its JSON on replay, because nothing is pickled. Such an
  output is made again on replay, and is its JSON when it is read back.
- An `event_stream_handler`, and an inner agent's `run_stream`, get a reply once it is complete,
  because it is recorded first. [`stream`][outlive_pydantic_ai.streaming] has it live.

In what the model is shown:

- A result with a note on its effects, or on an approver's edit, is a list: the result, then the
  note. The model must hear of both.
- The request of a continued run that has a plan also has the plan's briefing, so that the model
  knows where it stands.
- Calls that an earlier run left open are answered with what is known of them, so that the model
  does not make them again.
- [Revoked content][outlive_pydantic_ai.items] gives way to notices, since it must not be read
  again.

In what runs:

- Some of your code [runs again][outlive_pydantic_ai.recording] when a run continues, because it is
  not recorded.
- In a tool, `ctx.cancel()`, `ctx.request_compaction()` and capability state without
  `tool_access="copy"` raise `UserError`. That is the framework's rule for every engine.
- In a tool, `ctx.usage` lacks what parallel calls add meanwhile, because each call's share is
  recorded.
- A tool that a recorded reply calls is offered on replay though `prepare` now hides it, because the
  replay must come to that call. If a filter hides it and its call had not ended, the run stops as
  diverged.
- An inner agent that fails after an effect, and is run again with the same prompt, goes on where it
  was. Started afresh, its model would send the effect again.
- With `keep=`, the calls of a reply run one at a time, so that each change belongs to one call.
- `timeout=` counts one attempt, because a run may wait for days.

Refused:

- The options `message_history`, `conversation`, `conversation_id`, `run_id` and `user_prompt`. Use
  the run's `thread=`, `run_id=` and input.
- The options `deferred_tool_results`, `cancellation_token` and `usage`. Use waits,
  `ledger.runs.cancel` and `run.output.usage`.
- `MCPServerTool`, because the provider calls its tools, and a repeated request would repeat them.
  Use `MCPToolset`, or `read_only=["mcp_server:ID"]` if it changes nothing.
- Another durable engine on the agent.
- `wait_for_external_event`. Use `current_run().ask` or `wait_for`.

# Pydantic AI's own tests

`adapters/pydantic_ai/tests/test_engine_suite.py` runs the framework's `DurableEngineSuite`. With
2.84, all 14 of its tests pass, including recovery from the middle of a record. None is skipped or
declared as limited.
"""

from outlive.adapter import needs_extra

with needs_extra("pydantic-ai"):
    from outlive_pydantic_ai.durable import DurableAgent, durable
    from outlive_pydantic_ai.history import OutliveHistory
    from outlive_pydantic_ai.tools import memory_tools, plan_tools

__all__ = ["DurableAgent", "OutliveHistory", "durable", "memory_tools", "plan_tools"]
