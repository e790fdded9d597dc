"""Everything that an adapter needs to give a framework durable runs and guarded tools."""

from outlive.effects import mcp
from outlive.effects.declaring import declare_tools
from outlive.effects.decorator import policy_of
from outlive.effects.guard import aguard, guard
from outlive.effects.policy import ToolPolicies
from outlive.effects.telling import CallOutcome, Truth, call_outcomes
from outlive.frameworks import ContextWatch, FrameworkHooks
from outlive.ledger import LedgerLike, as_ledger
from outlive.plans.tools import PLAN_TOOLS
from outlive.runs.attempt import Attempt, current_attempt
from outlive.runs.current import CurrentRun, acting_for, current_caller
from outlive.runs.durable import Durable, DurableSettings
from outlive.runs.execution import Execution, Finished
from outlive.runs.hosting import adopt
from outlive.runs.leftovers import Unfinished, note_stored, split_unstored, unfinished_before
from outlive.runs.model import Caller, Halt, StepKind
from outlive.runs.places import Place, at, current_place
from outlive.runs.storing import is_storable, storable
from outlive.usage.model import ModelUsage
from outlive.waits.deferring import DeferredWaits

__all__ = [
    "PLAN_TOOLS",
    "Attempt",
    "CallOutcome",
    "Caller",
    "ContextWatch",
    "CurrentRun",
    "DeferredWaits",
    "Durable",
    "DurableSettings",
    "Execution",
    "Finished",
    "FrameworkHooks",
    "Halt",
    "LedgerLike",
    "ModelUsage",
    "Place",
    "StepKind",
    "ToolPolicies",
    "Truth",
    "Unfinished",
    "acting_for",
    "adopt",
    "aguard",
    "as_ledger",
    "at",
    "call_outcomes",
    "current_attempt",
    "current_caller",
    "current_place",
    "declare_tools",
    "guard",
    "is_storable",
    "mcp",
    "note_stored",
    "policy_of",
    "split_unstored",
    "storable",
    "unfinished_before",
]
