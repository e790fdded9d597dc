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
    """How an effect is identified, retried and settled: the options of `@ledger.effect`.

    To guard a tool that you did not write, give a policy under the name that the model sees:

    ```python
    durable(agent, ledger, effects={"send_mail": EffectPolicy(intent="mail:{to}:{subject}")})
    ```
    """

    intent: IntentLike | None = None
    """Names the action. Within a tenant, two calls with one intent are one effect.

    A template reads arguments (`{order_id}`, `{state[order_id]}`, `{self.account}`) and the run,
    which no model can influence (`{run.user}`, `{run.thread}`, `{run.id}`, `{run.tenant}`). Its
    fields are escaped. A misspelt field fails at decoration. One that is missing, None or empty
    fails at the call, and nothing is sent.

    A function names the arguments that it wants, and may ask for `run`:

    ```python
    @ledger.effect(intent=lambda email: ("invite", email.lower()), may_differ=["email"])
    def invite(email: str) -> None: ...
    ```

    An effect without an intent works only inside a durable run. It is identified by its name and
    arguments within the tool call, node, step or job that makes it, so concurrent tasks need no
    intent. That survives crashes and retries, but a message that is sent again as a new run is a
    new action. If a hook tries a failed tool again with other arguments, the effects and runs that
    it asks for as before are not sent again, unless the run has undone them.

    While such an effect is unknown, other calls of that tool on its thread are not sent. A child
    that was given no thread counts as part of its parent's. Children that were started side by
    side do not hold each other up. One that code starts later is refused only the same arguments.
    """
    _: KW_ONLY
    name: str | None = None
    """By default the function's or tool's. Keep it unique, and set it before you rename those."""
    may_differ: Collection[str] = ()
    """Arguments that a repeat may change, such as text that a model words freely.

    The first call's values are the ones that are sent. A change to any other argument raises
    `IntentConflict`.
    """
    ignore: Collection[str] = ()
    """Arguments that are neither stored nor compared, such as a client.

    `self` and whatever a framework injects are always ignored.
    """
    reconcile: Reconcile | None = None
    """Asks the service whether an unknown effect happened. It may be sync or async.

    It gets the `Effect`, and returns `Applied(result)`, `NotApplied()`, or None if it cannot tell:

    ```python
    def find_refund(effect):
        found = bank.find_refund(idempotency_key=effect.key)
        return Applied(found) if found else NotApplied()
    ```

    A call that meets the unknown effect asks it, and workers keep asking, with backoff.
    `NotApplied` earns one more attempt. If that one ends unknown too, it is left for a person.

    An answer that settles nothing (it could not tell, raised, or came too early) is kept if it
    differs from the last, up to ten for an attempt. The console shows them all, and `outlive
    effects show` the last.

    An answer that takes over 60 seconds counts as "cannot tell", and the function is stopped if it
    can be:

    - An async function is cancelled.
    - A sync function that a sync call asks on the main thread runs there. It is interrupted by
      `SIGURG`, as Ctrl-C would interrupt it, unless the program handles that signal.
    - Any other runs on a thread of its own, so it cannot use what is tied to its caller's thread.
      It is left running, and while 16 of them hang, that effect's name is not asked about.
    """
    settle_after: timedelta | float = timedelta(seconds=60)
    """How long after an attempt began a `NotApplied` from `reconcile` counts.

    Until then the request may still be on its way to the service.
    """
    idempotent_for: timedelta | float | None = None
    """How long the service enforces `current_effect().key` as an idempotency key.

    For that long after the first attempt, an unknown effect is sent again with its stored arguments
    and the same key.
    """
    repeat_after: timedelta | float | None = None
    """How long after it completed an intent stands for a new action. By default it never does."""
    retry_on: Errors = ()
    """Exception classes that mean "nothing happened; try again", as `TryAgain` does.

    List only errors that prove it. A refused connection does, but a timeout or a 500 does not.
    After one unknown attempt, a later attempt's error leaves the effect unknown, whatever its
    class.
    """
    fail_on: Errors = ()
    """Exception classes that mean "nothing happened; give up", as `Refused` does."""
    attempts: int = 3
    """How often one call sends, at most."""
    backoff: timedelta | float = 0.5
    """The pause before the second attempt. It doubles from there."""
    patience: timedelta | float | None = None
    """How long a call waits for another caller's attempt. By default two leases."""
    approval: Approval = False
    """Ask a person first. The run waits until `ledger.waits` has their answer.

    True gives them 48 hours, and a positive timedelta sets another deadline. An effect that is
    already done asks nobody.

    A function picks the calls to ask about, as in `lambda cents: cents > 10_000`. Its parameters
    name the arguments that it wants. It may also ask for `run`, or for `call`, which has `name`,
    `args` and `run`. It returns True, False or a timedelta. If it returns anything else, or raises,
    nothing is sent. A call that has been shown stays subject to its answer, whatever the function
    says later.
    """
    transactional: bool = False
    """The body only writes to the ledger's own database, through `current_effect().connection`.

    Its rows and the effect's record commit together, so the effect is never unknown. If the body
    raises, nothing is stored and the exception passes on. The body must be sync, may run again
    after a rollback, and must not idle for longer than a lease.
    """
    undo: Undoer | None = None
    """A function that takes the effect back. It gets the `Effect`, with its `args` and `result`.

    An undo is an effect itself, with its own key and trail. To give it `reconcile`, `approval` or
    any other option, decorate it with `@ledger.effect` too. It needs no intent, and one that it has
    is not used here. Its `reconcile` finds the original in `args["effect"]`.

    - `effect.result` is None if the result was not stored, or if its verdict had none.
    - For a tool in `effects=`, the arguments are as its framework passes them: JSON under ADK, the
      Agents SDK and Agent Framework, and the parameters' types under LangGraph and Pydantic AI. The
      same goes for an `approval` function.
    - Effects that an undo calls keep their intents, and one without an intent is sent once for that
      undo. Put `effect.key` in such an intent: if the undo of an earlier, equal action has spent
      it, this undo is left unknown.
    - The function is found by the effect's name, so you can add or change it after the effect was
      sent. If a process declares several under one name, they are told apart as `reconcile`
      functions are. Give each account's effect its own `name`.
    """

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
    def _takes_back(self) -> set[str]:
        """The names of the effects that have one of its functions as their `undo`."""
        return set()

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
        given: Any = effects or {}
        if not isinstance(given, Mapping) and any(isinstance(one, str) for one in given):
            raise UsageError('effects= maps names to policies, as in {"refund": EffectPolicy()}.')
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
