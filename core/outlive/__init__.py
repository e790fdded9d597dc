"""Agent state that outlives the process."""

from outlive.base import moved as _moved
from outlive.base.extras import MissingExtra
from outlive.db.keys import WrongKey, generate_key
from outlive.db.records import Page
from outlive.decisions.model import Decision
from outlive.effects.errors import (
    EffectError,
    EffectFailed,
    EffectWaiting,
    InProgress,
    IntentConflict,
    McpToolError,
    NotApproved,
    OutcomeUnknown,
    Refused,
    ResultUnavailable,
    StaleVerdict,
    TryAgain,
    WaitFor,
)
from outlive.effects.model import Applied, Effect, EffectState, NotApplied, Transition, Undo
from outlive.effects.policy import EffectPolicy
from outlive.errors import (
    ConfigurationError,
    DatabaseError,
    DatabaseUnavailable,
    InvalidInput,
    LeaseLost,
    NotFound,
    OutliveError,
    SchemaMismatch,
    UnreadableValue,
    UnstorableValue,
    UsageError,
    WriteInDoubt,
)
from outlive.history.checkpoints.model import ThreadDeleted
from outlive.history.messages import Message, ToolUse
from outlive.history.threads import ThreadOwnedByAnother
from outlive.kernel.child import Child
from outlive.kernel.current import CurrentRun, current_run
from outlive.kernel.durable import Durable
from outlive.kernel.effects.current import CurrentEffect, current_effect
from outlive.kernel.jobs import Job
from outlive.kernel.notices import Notice
from outlive.kernel.streaming import RunStream
from outlive.ledger import Ledger
from outlive.memory.local import LocalEmbedder, LocalReranker
from outlive.memory.model import EmbeddingFailed, Memory, MemoryConflict
from outlive.notices.handlers import Handler, NoticeKind
from outlive.plans.model import Plan, PlanError, PlanStep, PlanStepStatus
from outlive.retention.model import Removed, Revoked
from outlive.runs.limits import Limit
from outlive.runs.model import (
    Caller,
    NotRetryable,
    ReplayDiverged,
    Run,
    RunConflict,
    RunError,
    RunNotCompleted,
    RunReason,
    RunStatus,
    RunTimeout,
    Step,
    StepKind,
    ThreadWaiting,
    VersionMismatch,
)
from outlive.schedules.model import Schedule
from outlive.settings.model import AgentSettings, StaleSettings
from outlive.streams.model import EventKind, RunEvent
from outlive.threads.model import Thread, ThreadExists
from outlive.usage.budgets import Budget
from outlive.usage.model import UsageEntry, UsageTotal
from outlive.waits.model import NoAnswer, Wait, WaitClosed, WaitKind, WaitStatus
from outlive.worker.worker import Worker

_moved.install()

__all__ = [
    "AgentSettings",
    "Applied",
    "Budget",
    "Caller",
    "Child",
    "ConfigurationError",
    "CurrentEffect",
    "CurrentRun",
    "DatabaseError",
    "DatabaseUnavailable",
    "Decision",
    "Durable",
    "Effect",
    "EffectError",
    "EffectFailed",
    "EffectPolicy",
    "EffectState",
    "EffectWaiting",
    "EmbeddingFailed",
    "EventKind",
    "Handler",
    "InProgress",
    "IntentConflict",
    "InvalidInput",
    "Job",
    "LeaseLost",
    "Ledger",
    "Limit",
    "LocalEmbedder",
    "LocalReranker",
    "McpToolError",
    "Memory",
    "MemoryConflict",
    "Message",
    "MissingExtra",
    "NoAnswer",
    "NotApplied",
    "NotApproved",
    "NotFound",
    "NotRetryable",
    "Notice",
    "NoticeKind",
    "OutcomeUnknown",
    "OutliveError",
    "Page",
    "Plan",
    "PlanError",
    "PlanStep",
    "PlanStepStatus",
    "Refused",
    "Removed",
    "ReplayDiverged",
    "ResultUnavailable",
    "Revoked",
    "Run",
    "RunConflict",
    "RunError",
    "RunEvent",
    "RunNotCompleted",
    "RunReason",
    "RunStatus",
    "RunStream",
    "RunTimeout",
    "Schedule",
    "SchemaMismatch",
    "StaleSettings",
    "StaleVerdict",
    "Step",
    "StepKind",
    "Thread",
    "ThreadDeleted",
    "ThreadExists",
    "ThreadOwnedByAnother",
    "ThreadWaiting",
    "ToolUse",
    "Transition",
    "TryAgain",
    "Undo",
    "UnreadableValue",
    "UnstorableValue",
    "UsageEntry",
    "UsageError",
    "UsageTotal",
    "VersionMismatch",
    "Wait",
    "WaitClosed",
    "WaitFor",
    "WaitKind",
    "WaitStatus",
    "Worker",
    "WriteInDoubt",
    "WrongKey",
    "current_effect",
    "current_run",
    "generate_key",
]
