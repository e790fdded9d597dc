"""What an adapter gives durable runs and guarded tools with. `docs/adapters.md` shows how."""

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
from outlive.kernel.frameworks import ContextWatch, FrameworkHooks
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
