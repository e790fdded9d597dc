"""Outlive for LangGraph.

[`durable`][outlive_langgraph.durable.durable] takes the place of a graph's `invoke`. The saver, the
store and the middleware also work in a graph that you invoke yourself.

# Differences from `invoke`

A durable run ends as LangGraph's own `invoke` ends undisturbed, with the same model requests, tool
calls, state, history and output. These are the exceptions, each with its reason.

In the state:

- An update that a pydantic state rejects fails the run at that node and is not stored, since
  nothing could go on from that checkpoint.
- A pause does not end the run, because a [wait][outlive_langgraph.pauses] stands in for it. So
  `recursion_limit`, `RemainingSteps` and the `run_limit` of the call-limit middleware count over
  the whole run, pauses included. Reaching one is final, whatever `retries=` says.
- An `UntrackedValue` lasts for the run too. It is kept in the run's record until the run completes,
  and never in the thread. One that cannot be stored, such as a connection, is gone after a pause or
  a crash.
- A run gets its state back as it was, also what the serializer would change: a tuple, a subclass, a
  generic model. Such a value is stored a second time in the ledger's own encoding, to which the
  serializer's allowlist does not apply, and `get_state` shows the serializer's form. If neither can
  give it back, or its class has moved, continuing raises `UnreadableValue`.

In what the model is shown:

- In a continued run that has a plan, each model call outside a tool gets the plan as a user's
  message after those that it has seen, so that the model knows where it stands. That message stays
  out of the state.
- If middleware, `handle_tool_errors` or a `ToolNode`'s fallback answers for a call that has an
  effect, the message also says what became of that effect, so that the model does not send it
  again.
- Calls that an earlier run left open are answered with what is known of them, or the model would
  make them again. Calls are known by their ids, so if a model reuses an id within a run, what it is
  told of a failed or open call also names the earlier call's effects.
- [Revoked content][outlive_langgraph.items] gives way to notices, since it must not be read again.

In what runs:

- A node that was in flight at a crash [runs again][outlive_langgraph.recording], because its end
  was never recorded.
- Such a node repeats its `store.put` too. Under a fresh `uuid4()` that leaves a second item,
  because nothing says that the two are one. Make the key with `current_run().step("key", uuid4)`.
- A retry is a replay of the try before it, or it would send that try's effects again.
- A model may be [streamed][outlive_langgraph.speaking] where your code calls `invoke`, so that
  readers get its text early.

# Limits

- Tools that run at the model's provider, and whatever a `RemoteGraph` does, are not guarded.
  Provider tools that the request names by `type` give a warning, and so does a `RemoteGraph` that
  `get_subgraphs()` finds.
- A breakpoint in a graph that `get_subgraphs()` does not find, such as one built inside a node,
  fails the run, and a crash just then would pass it. Use `interrupt()` there.
- A graph that a node invokes with a `thread_id` of its own is no subgraph: after a crash it gets
  its input again, and its interrupts go to that node. If that leads it another way, the run stops
  as diverged.
- A thread that a node starts is part of the run only under `contextvars.copy_context()`.
- While a run is unfinished, write to its thread only at a breakpoint. Any other write stops the run
  as diverged.
- A run stops as diverged if its graph no longer has a node that it was about to run, or a `@task`
  or a tool in which it has sent something.
- `ledger.usage` and `budget=` count every chat model that is asked inside the run, whether by a
  node, a tool, middleware or a subgraph. They miss a `BaseLLM`, embeddings, and a stream that its
  reader leaves early.
- An `EncryptedSerializer` covers checkpoints only. To encrypt a run's input, record and effects,
  give the ledger keys.
"""

from outlive.adapter import needs_extra

with needs_extra("langgraph"):
    from outlive_langgraph.durable import DurableGraph, durable
    from outlive_langgraph.history import OutliveSaver
    from outlive_langgraph.memory import OutliveStore, memory_namespace, memory_tools
    from outlive_langgraph.middleware import OutliveMiddleware
    from outlive_langgraph.tools import plan_tools

__all__ = [
    "DurableGraph",
    "OutliveMiddleware",
    "OutliveSaver",
    "OutliveStore",
    "durable",
    "memory_namespace",
    "memory_tools",
    "plan_tools",
]
