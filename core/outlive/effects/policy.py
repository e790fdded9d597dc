"""How an effect is identified, retried and settled."""

import inspect
import random
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeAlias, TypedDict

from outlive.base import flow
from outlive.base.names import check_optional_name
from outlive.db.records import seconds
from outlive.effects import reconcilers
from outlive.effects.approval_rule import Approval, ApprovalRule, check_answer
from outlive.effects.intent import Intent, IntentLike
from outlive.effects.model import Effect, Verdict
from outlive.effects.return_types import Returns
from outlive.errors import UsageError

Reconcile: TypeAlias = Callable[[Effect], Verdict | Awaitable[Verdict | None] | None]
Undoer: TypeAlias = Callable[[Effect], Any]
Errors: TypeAlias = type[BaseException] | Iterable[type[BaseException]]


@dataclass(frozen=True)
class EffectPolicy:
    """The options of `@ledger.effect`, also given by tool name for tools that others wrote.

    Attributes:
        intent: A template or function over the arguments, and `run`, that identifies the action.
            Without one the action is the call's place in its durable run.
        name: Stays the same when the function is renamed. By default the function's or tool's.
        may_differ: Arguments that a repeated call may change. The first call's are sent.
        ignore: Arguments that are neither stored nor compared, such as a client.
        reconcile: Asks the service whether an unknown effect was applied.
        settle_after: How long after an attempt began `reconcile`'s "not applied" counts.
        idempotent_for: How long the service enforces `current_effect().key`.
        repeat_after: How long after completing the same intent is a new action.
        retry_on: Exceptions that mean "not applied; try again".
        fail_on: Exceptions that mean "not applied; give up".
        attempts: How often one call sends, at most.
        backoff: The pause before the second attempt. It doubles from there.
        patience: How long a call waits for another caller's attempt. By default two leases.
        approval: Ask a person first. A timedelta is the deadline, which is otherwise 48 hours.
            A function over the arguments, and `run` or `call`, returns one of those for each call.
        undo: Takes a completed effect back. For options of its own, make it an effect too.
        transactional: The body only writes through `current_effect().connection`.
    """

    intent: IntentLike | None = None
    _: KW_ONLY
    name: str | None = None
    may_differ: Collection[str] = ()
    ignore: Collection[str] = ()
    reconcile: Reconcile | None = None
    settle_after: timedelta | float = timedelta(seconds=60)
    idempotent_for: timedelta | float | None = None
    repeat_after: timedelta | float | None = None
    retry_on: Errors = ()
    fail_on: Errors = ()
    attempts: int = 3
    backoff: timedelta | float = 0.5
    patience: timedelta | float | None = None
    approval: Approval = False
    transactional: bool = False
    undo: Undoer | None = None

    def __post_init__(self) -> None:
        check_optional_name(self.name, "An effect's name")
        for option in ("may_differ", "ignore"):
            object.__setattr__(self, option, names_of(getattr(self, option)))
        for option in ("retry_on", "fail_on"):
            object.__setattr__(self, option, error_types(getattr(self, option), option))
        for option in ("settle_after", "backoff"):
            seconds(getattr(self, option), option)
        for option in ("idempotent_for", "repeat_after", "patience"):
            self.span(option)
        if not isinstance(self.attempts, int) or self.attempts < 1:
            raise UsageError(f"attempts must be 1 or more, not {self.attempts!r}.")
        if self.reconcile is not None and not callable(self.reconcile):
            raise UsageError("reconcile must be a function of the effect.")
        if self.parsed_intent is None and self.repeat_after is not None:
            raise UsageError("repeat_after needs an intent to repeat.")
        if self.approval_rule is None:
            check_answer(self.approval, "approval must be a function of the call, or")
        if self.undo is not None and not flow.takes_one(self.undo):
            raise UsageError("undo must be a function of one argument, the effect to take back.")
        _ = self._fingerprint, self._undo_fingerprint  # now, while their clients are unused

    @cached_property
    def approval_rule(self) -> ApprovalRule | None:
        return ApprovalRule(self.approval) if callable(self.approval) else None

    @cached_property
    def _returns(self) -> dict[str, Callable[[], Returns | None]]:
        """By name, for the functions that it decorates. Their `undo` gets a result in that type."""
        return {}

    @cached_property
    def _undo_fingerprint(self) -> bytes | None:
        return None if self.undo is None else reconcilers.fingerprint(inspect.unwrap(self.undo))

    def _undoer(self, name: str) -> bytes | None:
        """Stored with an effect, to tell its `undo` from that of a namesake."""
        return self._undo_fingerprint and reconcilers.stored_form(self._undo_fingerprint, name)

    @cached_property
    def _fingerprint(self) -> bytes | None:
        return None if self.reconcile is None else reconcilers.fingerprint(self.reconcile)

    def _reconciler(self, name: str) -> bytes | None:
        """What is stored with an effect, so that only its own `reconcile` is asked about it."""
        return self._fingerprint and reconcilers.stored_form(self._fingerprint, name)

    @cached_property
    def parsed_intent(self) -> Intent | None:
        return None if self.intent is None else Intent(self.intent)

    def span(self, option: str) -> float | None:
        value = getattr(self, option)
        return None if value is None else seconds(value, option)

    def pause_after(self, attempts: int) -> float:
        return backoff(seconds(self.backoff, "backoff"), attempts)


class EffectOptions(TypedDict, total=False):
    """`EffectPolicy`'s keywords, for type checkers."""

    name: str | None
    may_differ: Collection[str]
    ignore: Collection[str]
    reconcile: Reconcile | None
    settle_after: timedelta | float
    idempotent_for: timedelta | float | None
    repeat_after: timedelta | float | None
    retry_on: Errors
    fail_on: Errors
    attempts: int
    backoff: timedelta | float
    patience: timedelta | float | None
    approval: Approval
    undo: Undoer | None
    transactional: bool


def backoff(first: float, attempts: int, longest: float = 300) -> float:
    """A doubling pause, spread out so that callers who failed together do not return together."""
    return min(first * 2.0 ** min(attempts - 1, 30), max(first, longest)) * random.uniform(0.75, 1)


def names_of(given: str | Iterable[str]) -> frozenset[str]:
    return frozenset([given] if isinstance(given, str) else given)


def error_types(given: Any, option: str) -> tuple[type[BaseException], ...]:
    types = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in types):
        raise UsageError(f"{option} takes exception classes, not {given!r}.")
    return types


class ToolPolicies:
    """Which of an agent's tools are effects, by the name that the model sees."""

    def __init__(
        self,
        effects: Mapping[str, EffectPolicy] | None = None,
        *,
        strict: bool = False,
        read_only: Collection[str] = (),
    ) -> None:
        self.effects = dict(effects or {})
        self.strict = strict
        self.read_only = names_of(read_only)
        for name, policy in self.effects.items():
            if not isinstance(policy, EffectPolicy):
                raise UsageError(f"effects[{name!r}] must be an EffectPolicy.")
            if policy.transactional:
                raise UsageError(f"{name} can be transactional only through @ledger.effect.")
        if both := sorted(self.read_only & self.effects.keys()):
            raise UsageError(f"{', '.join(both)} cannot be in both effects= and read_only=.")

    def policy_for(self, tool: str, *, unhinted_mcp: bool = False) -> EffectPolicy | None:
        """None for a tool that is harmless to run again."""
        if tool in self.effects:
            return self.effects[tool]
        if tool in self.read_only or not (self.strict or unhinted_mcp):
            return None
        return DEFAULT_POLICY

    def check_names(self, tools: Collection[str]) -> None:
        """A misspelt name must not leave a tool unguarded in silence."""
        if unknown := sorted((self.effects.keys() | self.read_only) - set(tools)):
            raise UsageError(
                f"effects= or read_only= names {', '.join(unknown)}, but the tools are: "
                f"{', '.join(sorted(tools)) or 'none'}."
            )


DEFAULT_POLICY = EffectPolicy()
