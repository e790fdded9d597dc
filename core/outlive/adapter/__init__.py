"""What an adapter must supply, and what it gets.

# The run

Subclass [`Durable`][outlive.Durable]. Pass its `__init__` a name, the user's `DurableSettings`, and
`as_ledger(ledger)`, which takes any `LedgerLike`, such as a URL. Never change the user's agent.

| You supply | |
|---|---|
| `framework` | The name under which its runs and threads are stored. |
| `async _execute(attempt, options)` | One attempt. `options` is what `options(run)` returned. |
| `_prepare_input(input)` | Checks it, and makes it storable and equal for equal input. |
| `async _load_output(run)` | The result of a run that completed earlier, from `run.output`. |
| `_refused_options` | Keyword arguments that would break recovery, each with the reason. |
| `_final_errors`, `_is_final(error)` | What the framework raises on purpose. It is not retried. |

The last four are optional. `_execute` makes a `Replay`, runs the framework inside
`at(replay.root)` so that steps and effects work outside tools too, awaits `replay.finish.aio()`,
and returns `Finished`. While someone streams the run, `attempt.emit` is not None: give it each of
the framework's events, also for what comes from the record. `current_attempt()` gives the `Attempt`
that the calling code is in, if any.

A pause is a `Halt`, which is a `BaseException`. If the framework wraps or swallows it, no harm is
done: nothing new starts, and what `_execute` returns or raises is ignored.

# History

Subclass `Messages`, and `await History.open(...)` in each attempt. Pass `history.saving(said)` as
`Finished.also`, where `said` is the run's own messages from its input on. If the framework raises,
`await history.save(said)` stores the results that it had by then. `messages_of` reads the thread
for `_load_output`. Outside a run, build a store for the framework on
`Transcript(store_of(ledger), framework, thread, user)`, whose values are what `dump` made.

By default `dump` and `load` are `values.capture` and `values.restore`, which keep the types of
dates, `Decimal`, enums, dataclasses, pydantic models and plain objects. For messages, prefer the
framework's own JSON, which its later releases can read. Never use pickle. Neither `identify` nor
`_prepare_input` may give a timestamp.

# The model

Subclass `Replies`, which gives each reply's `Requested` calls and its `ModelUsage`, and make one
`Loop` for the attempt, called `turns` here. For each request, use `recorded`, `asking` and `keep`.

- To stream, pass the pieces on inside `asking`, and `keep` the whole reply before any tool starts.
  Send a recorded reply as one piece.
- A framework that retries a request, or falls back to another model, calls `recorded` again.
- `recorded` halts if the run's deadline or budget allows no new request. It never refuses a
  recorded reply for that.
- The run stops as diverged if a recorded reply calls a tool that is no longer on offer. If the
  framework can hide a tool in mid-run, offer on replay what was offered then.
- If the framework rejects a reply as malformed, `discard` it, or every retry would get it again.
- The framework's limits on calls and tokens work as long as it counts recorded replies too.
- Put `turns.inside(name, input)` around an agent that a tool runs. That loop takes no `said`, and
  `input` must be the same on replay. If it fails after sending something, a retry goes on from
  there.

# Tools

Subclass `Results`, and put `turns.call(id, work, results)` around each call, with `Tool.run` inside
`work`. An unknown effect, a conflict or a rejection becomes a `refusal`. A pause in one call waits
for the calls beside it. A call that an earlier attempt kept from its tool, by a wait or by an
answer that the model has heard, stops the run as diverged if it now gets through.

| If the framework has | Use |
|---|---|
| The user's hooks around each call | `turns.around` |
| Hooks that can run a call again | `args=`. A try with equal arguments sends nothing again. |
| Calls that code makes, and no model | `turns.other_call`, unless `turns.has_call(id)` |
| Validators, or functions that make the output | `turns.verdict` |
| Replies that can hold one id twice | `nth=` |
| A handler that turns exceptions into results inside `work` | `tool_raised`, beneath it |
| An object of the application's that tools share | `Replay(attempt, context=)` |

Read the rules under `Tool.run`, which say when you need `policy_of` and `mcp`. If the framework
uses an exception for an ordinary outcome, such as "try other arguments", catch that in `work`,
return a result that `is_failure`, and raise it again after `call`.

Call `self.policies.check_names(names)` on these `ToolPolicies` once all tools are known, so that a
misspelt name leaves no tool unguarded. If they are listed at run time, do it in the first attempt.
`PLAN_TOOLS` are plain async functions: wrap each as a tool. `FrameworkHooks` tell `@ledger.effect`
about the framework.

# Pauses

Turn the framework's pauses into waits inside `work`, so that it never sees one. For an approval use
`replay.approval`, and for anything else `current_run().ask`. If the user's code decides whether to
ask, record that with `current_run().step`, so that a replay cannot skip a rejection.

An edit that does not fit the approval's `Signature` is refused, and after one that a validator
refuses the person is asked again. A question `accepts=` a JSON schema, which `schema_of` makes from
a type. `reason_of` puts a validator's error in words for its `problem=`.

A framework may collect a reply's pauses and hand them over outside any call. Then use `turns.asked`
for each, run the calls that have their answer, and call `turns.park()`.

# Events, threads and revocation

All three rest on `Items.read`, which gives the neutral `Message` with a `ToolUse` for each call.
`as_text` and `as_args` help with that. Runs are durable without any of this.

| Supply | Or else |
|---|---|
| `Replies.said` | Readers of a run's events get only waits, statuses and the end. |
| Each piece of text to `turns.speech.add`, if that `Speech` is live | They get replies whole. |
| `Results.text`, or None if hooks may still change it | They get a result with the next request. |
| A `TranscriptArchive` | Threads can only be listed and deleted. |
| `read`, `rewrite` and `said` | A run fails in a thread with a revoked citation. |

Offer the archive under the entry-point group `outlive.archives`, named after `framework`. Send the
model only what `asking` gives, which lacks what is revoked. A reader must never change a run: put
together the reply that a plain request gives, and do not stream unless `streams_alike`.

| If the framework has | Use |
|---|---|
| Requests that are not for readers, such as a judge's | `turns.is_shown = False` before `asking` |
| Requests that no `Loop` makes | `replay.speech` |
| A store that its own runner reads | `flow.arun(withheld(...))`, and `delete_stored` to delete |
| History that is no `Transcript` | An `Archive` with `messages` and `fork` |

If a hook replaces a reply or makes one up, tell readers with a note, unless
`attempt.has_record(key)`: `attempt.record.aio(key, None, kind=StepKind.NOTE, said=Said(messages))`.
`Said(retracts=turns.reply_key)` has them discard the model's. `digest` shortens a text for a key.

# Other work

| For | Use |
|---|---|
| A hook or guardrail that must not run again | `replay.once`, with `turns.place.key("its name")` |
| A small fact that a replay need not come to | `attempt.recorded`, and a note as above |
| A request whose reply you cannot record | `replay.metered` |
| The same as a stream | `replay.afford`, `replay.pulled`, then `replay.count` |
| A request that you record without a `Loop` | `replay.turn`, then `replay.in_flight` |
| A path that you can see has changed | `replay.left_path` |
| A graph's node | `at` a `Place` of its own, `replay.match` and `Entry.perform` |
| A node that the framework skips | `replay.pass_over` |
| A setting that lists names | `names_of`, which also takes a single one |
| An import of the framework | `needs_extra`, for an error that says what to install |

If a request goes through none of these, a deadline or a budget stops the run only at its next step
or effect.

# New releases of the framework

An adapter must never run unguarded. Name the minor releases that you have tested, and call
`SEAMS.check(probe)` in `__init__`. Get any private name with `SEAMS.need`.

```python
SEAMS = Seams({"your-framework": ("1.2", "1.4")})


def probe(p: Probe) -> Durable:
    asked, paid = p.mark("the model's hook"), p.mark("the tools' hook", guarded=True)
    agent = ...  # its scripted model calls asked() once, then the tools paid and p.pause
    return durable(agent, p.ledger, effects={"pay": EffectPolicy()})
```

On any other release the probe is run, paused and replayed, once in a process. If a mark was reached
twice or unguarded, `durable` refuses, and names the seam.
"""

from outlive import values
from outlive.adapter.seams import Probe, Seams
from outlive.adapter.streaming import streams_alike
from outlive.base import background, flow
from outlive.base.extras import needs_extra
from outlive.base.flow import Flow
from outlive.base.names import check_name, check_optional_name, digest
from outlive.citations.log import QUOTABLE
from outlive.citations.withholding import REPLY as WITHHELD
from outlive.citations.withholding import RESULT as WITHHELD_RESULT
from outlive.citations.withholding import has_revoked, notice_for, thread_of_runs, withheld
from outlive.db import Store, Tx
from outlive.db.keys import Keys, require_keyring
from outlive.db.records import PAGE_SIZE, Record
from outlive.effects import mcp
from outlive.effects.annotations import schema_of
from outlive.effects.edit_checks import Signature, reason_of
from outlive.effects.parameters import Arguments
from outlive.effects.policy import ToolPolicies, names_of
from outlive.history.archives import Archive, Cut, TranscriptArchive, Window
from outlive.history.messages import Items, Message, ToolUse, as_args, as_text
from outlive.history.threads import ThreadRef
from outlive.history.transcripts import Transcript
from outlive.kernel.addressing import Addressing
from outlive.kernel.attempt import Attempt, Recorded, current_attempt
from outlive.kernel.calls import Results, ToolCall, edit_of, tool_raised
from outlive.kernel.context import Context, Noting
from outlive.kernel.current import CurrentRun, acting_for
from outlive.kernel.deferring import DeferredWaits
from outlive.kernel.durable import Durable, DurableSettings
from outlive.kernel.effects.decorator import policy_of
from outlive.kernel.effects.guard import aguard, guard
from outlive.kernel.effects.telling import Truth, call_outcomes
from outlive.kernel.entries import Codec, Entry
from outlive.kernel.execution import Execution
from outlive.kernel.frameworks import ContextWatch, FrameworkHooks, calling_task
from outlive.kernel.halts import inside_effect
from outlive.kernel.hosting import adopt
from outlive.kernel.leftovers import Unfinished, note_stored, split_unstored, unfinished_before
from outlive.kernel.loop import Loop, Replies
from outlive.kernel.places import Place, at, call_path, current_place
from outlive.kernel.plan_tools import PLAN_TOOLS
from outlive.kernel.program import Finished, store_of
from outlive.kernel.replay import Replay
from outlive.kernel.run_history import History, Messages, Requested, messages_of
from outlive.kernel.tools import Tool, check_unpacked, declare_tools, harmless
from outlive.kernel.trail import Spot
from outlive.ledger import LedgerLike, as_ledger, keys_of
from outlive.operating.importing import ImportConflict, Source, SourceError
from outlive.retention.clearing import clear_stored
from outlive.retention.deleting import delete_stored, users_of_runs
from outlive.runs.model import Caller, Halt, StepKind
from outlive.runs.storing import is_storable, storable
from outlive.runs.tables import run_key
from outlive.streams.voice import Said, Speech
from outlive.tokens.operations import LIFETIME as TOKEN_LIFETIME
from outlive.usage.model import ModelUsage
from outlive.values.objects import assemble, attributes_of, contents_of, set_attributes

__all__ = [
    "PAGE_SIZE",
    "PLAN_TOOLS",
    "QUOTABLE",
    "TOKEN_LIFETIME",
    "WITHHELD",
    "WITHHELD_RESULT",
    "Addressing",
    "Archive",
    "Arguments",
    "Attempt",
    "Caller",
    "Codec",
    "Context",
    "ContextWatch",
    "CurrentRun",
    "Cut",
    "DeferredWaits",
    "Durable",
    "DurableSettings",
    "Entry",
    "Execution",
    "Finished",
    "Flow",
    "FrameworkHooks",
    "Halt",
    "History",
    "ImportConflict",
    "Items",
    "Keys",
    "LedgerLike",
    "Loop",
    "Message",
    "Messages",
    "ModelUsage",
    "Noting",
    "Place",
    "Probe",
    "Record",
    "Recorded",
    "Replay",
    "Replies",
    "Requested",
    "Results",
    "Said",
    "Seams",
    "Signature",
    "Source",
    "SourceError",
    "Speech",
    "Spot",
    "StepKind",
    "Store",
    "ThreadRef",
    "Tool",
    "ToolCall",
    "ToolPolicies",
    "ToolUse",
    "Transcript",
    "TranscriptArchive",
    "Truth",
    "Tx",
    "Unfinished",
    "Window",
    "acting_for",
    "adopt",
    "aguard",
    "as_args",
    "as_ledger",
    "as_text",
    "assemble",
    "at",
    "attributes_of",
    "background",
    "call_outcomes",
    "call_path",
    "calling_task",
    "check_name",
    "check_optional_name",
    "check_unpacked",
    "clear_stored",
    "contents_of",
    "current_attempt",
    "current_place",
    "declare_tools",
    "delete_stored",
    "digest",
    "edit_of",
    "flow",
    "guard",
    "harmless",
    "has_revoked",
    "inside_effect",
    "is_storable",
    "keys_of",
    "mcp",
    "messages_of",
    "names_of",
    "needs_extra",
    "note_stored",
    "notice_for",
    "policy_of",
    "reason_of",
    "require_keyring",
    "run_key",
    "schema_of",
    "set_attributes",
    "split_unstored",
    "storable",
    "store_of",
    "streams_alike",
    "thread_of_runs",
    "tool_raised",
    "unfinished_before",
    "users_of_runs",
    "values",
    "withheld",
]
