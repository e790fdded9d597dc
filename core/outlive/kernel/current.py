"""The run as the code inside it sees it, and what that code gets on replay.

- **Steps, effects and questions** are found in the record by name and arguments, so concurrent
  tasks may come in any order.
- **A race** has the same winner, because outcomes are handed out one by one, in the order in which
  they were first seen. An outcome waits up to 30 seconds for steps that came before it.
- **A step that timed out or was cancelled** is not called. It waits to be cancelled again, which
  takes as long as the timeout.
- **An error** from a step, an effect, `plan.do` or a child is raised again, with its class, text,
  attributes and causes. Credentials in its headers and URLs are masked. Using a part that could not
  be stored raises `UnreadableValue`.
- **The error that failed the run**, or a node that its framework retries, is forgotten, and the
  work is tried again. But the error stands if the run acted on it: if it then sent something or
  asked a person, or a job's own task completed a later step. So keep the clean-up in a `finally`
  out of steps. If the error stands because the replay no longer comes to something that was sent
  after it, and it fails the run again, the run has diverged.
- **A wait for a time or an event** returns what it returned. Code that polls need not come to it
  again.
- **`plan.get()`** returns the plan as it is now, and the code may then skip what it had done by the
  plan's last change.

In a job's own task, anything new that comes too early is a divergence at once. Elsewhere it may be
a sibling task's work, so it is held until the others have met their record. If they stand still for
3 seconds, plus twice what they first took (at most a minute), the run has diverged. An effect that
cannot be held, because it blocks the event loop or has the others' lock, steps aside and is sent by
one more attempt.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import datetime, timedelta
from typing import Any, Unpack
from uuid import UUID

from outlive.base import scopes
from outlive.base.flow import Flow, operation
from outlive.base.names import check_name, check_optional_name
from outlive.citations.log import source_key
from outlive.effects.model import Undo
from outlive.errors import UsageError
from outlive.kernel import citations, send_gate
from outlive.kernel.addressing import Queueing
from outlive.kernel.attempt import Attempt, current_attempt, digest_of
from outlive.kernel.child import AsCompleted, Child, Startable
from outlive.kernel.entries import Codec, Entry
from outlive.kernel.halts import inside_effect
from outlive.kernel.marks import label_of
from outlive.kernel.planning import Planner
from outlive.runs.model import Caller, StepKind
from outlive.runs.storing import storable
from outlive.settings.model import AgentSettings
from outlive.waits.asking import DEFAULT_DEADLINE
from outlive.waits.model import NoAnswer, WaitKind, WaitStatus

_is_spelling: ContextVar[bool] = ContextVar("outlive_is_spelling", default=False)


@scopes.scope
def spelling_intent() -> Iterator[None]:
    """Around an intent's function. To that, a fork is the thread with which its line began."""
    token = _is_spelling.set(True)
    try:
        yield
    finally:
        _is_spelling.reset(token)


class CurrentRun:
    """The run as its own code sees it: from `current_run()`, and as the argument of `options`.

    A wait (`ask`, `wait_for` or `sleep`) ends the attempt by raising something that is not an
    `Exception`, and catching that changes nothing. The tool, node or job later runs again from its
    top, and the same call then returns. So put what comes before a wait in steps or effects.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self.id = attempt.run_id
        self.tenant = attempt.tenant
        self.thread: str = (_is_spelling.get() and attempt.row.origin) or attempt.thread
        self.user = attempt.user
        self.attempt = attempt.number
        """The number of this attempt, from 1."""
        self.agent: str = attempt.row.agent
        self.version: str = attempt.row.version
        self.plan = Planner(attempt)
        """The run's plan, to read and change."""

    @functools.cached_property
    def data(self) -> Any:
        """What was given as `data=`; an empty dict if nothing was."""
        data = self._attempt.data
        return {} if data is None else data

    @functools.cached_property
    def settings(self) -> AgentSettings:
        """The agent's stored settings, as they were when this run first started."""
        return self._attempt.settings

    @property
    def replaying(self) -> bool:
        """Whether this code is still inside the run's record, and so has run before.

        It stays true until the last recorded reply, step, effect or wait has been met again.
        """
        return self.attempt > 1 and self._attempt.trail.is_replaying(self._attempt.locate())

    @operation
    def step(self, name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Flow[Any]:
        """Call `fn` and record its result, which a replay returns without calling it.

        Use it for whatever is costly or varies, such as a query, the clock or a random choice. A
        step that was in flight at a crash runs again. Make it an effect if it must not.

        Concurrent steps with one name are told apart by their arguments, and by the strings,
        integers and UUIDs in their closures. If those are equal they are matched by order, so pass
        what differs as an argument. A closure that holds something else on each attempt costs one
        more attempt, once.
        """
        attempt = self._attempt
        place = attempt.require_place(f"Step {check_name(name, 'A step name')!r}")
        request = digest_of([name, storable([args, kwargs], lambda _: None)])
        hint = None if place.sequential else _hint(fn, args, kwargs)
        borrows = yield from send_gate.may_borrow(attempt, place, request, hint)
        spot = attempt.trail.find(
            place,
            label_of(StepKind.STEP, name),
            request,
            lambda: place.position("step", name),
            hint=hint,
            borrows=borrows,
            fits=lambda key: attempt.is_free_for(key, request),
        )
        if place.in_order and spot.key in attempt.trail.record.untraced_calls:
            attempt.diverged(f"step {name!r} stands where an effect was")
        entry = Entry(attempt, spot, StepKind.STEP, name, request=request)
        if not attempt.has_record(spot.key):
            yield from attempt.afford.flow(model_call=False)
        work = functools.partial(fn, *args, **kwargs)
        (body := spot.inside()).is_a_body = True
        return (yield from entry.perform.flow(work, _AS_IT_IS, place=body, cancellations=True))

    @operation
    def cite(self, source: str, /, *more: str) -> Flow[None]:
        """Say that this tool's result draws on `source`, so `ledger.revoke` can withhold it."""
        row, names = self._attempt.row, (check_name(one, "A source") for one in (source, *more))
        keys = [source_key(self.tenant, name) for name in names]
        return citations.cite(self._attempt, dict.fromkeys(keys, row.created_at))

    @operation
    def ask(
        self, question: Any, *, timeout: timedelta | float | None = DEFAULT_DEADLINE
    ) -> Flow[Any]:
        """Wait for a person's answer. Raises `NoAnswer` on rejection or at the deadline.

        A replay that asks something else opens a new wait. Two differences do not count, here or in
        LangGraph's `interrupt()`:

        - A UUID, or 8 or more random hex digits, also inside text, unless either id is in the run's
          input, data, or recorded replies and results.
        - A datetime, ISO text or epoch number that is within two minutes of when it was asked.

        Make any other value that varies, such as `now + 1 hour`, in a step. The wait keeps the
        question that it first showed, so also make an id in a step if it matters after the answer.
        """
        return self._wait(WaitKind.QUESTION, payload=question, timeout=timeout)

    @operation
    def wait_for(self, event: str, *, timeout: timedelta | float | None = None) -> Flow[Any]:
        """Wait for `ledger.signal(event)` and return its payload, or raise `NoAnswer` on timeout.

        The run takes the first signal of that name that was sent after the run was created, and
        that it has not taken yet. Waits that are open at the same time, as in parallel tools, all
        take the same signal.
        """
        check_name(event, "The event's name")
        return self._wait(WaitKind.EVENT, event=event, timeout=timeout)

    @operation
    def sleep(self, duration: timedelta | float | datetime) -> Flow[None]:
        """Wait for a span, or until a time, without holding a process."""
        if isinstance(duration, datetime):
            if duration.tzinfo is None:
                raise UsageError("A time to sleep until needs a time zone.")
            duration = max(duration - datetime.now(duration.tzinfo), timedelta(0))
        with contextlib.suppress(NoAnswer):
            yield from self._wait(WaitKind.TIMER, timeout=duration)

    @operation
    def start(
        self,
        agent: Startable,
        input: Any = None,
        *,
        name: str | None = None,
        detached: bool = False,
        **to: Unpack[Queueing],
    ) -> Flow[Child]:
        """Start a durable agent or a job as this run's child, once however often this is replayed.

        The child is found again by its agent, name and input, so make an input that varies in a
        step. It has this run's tenant, user and priority, and a thread of its own, unless `to` says
        otherwise. Its usage counts towards this run's budget. A `detached` child is not cancelled
        or undone with this run, and does not share its deadline.

        A `run_id` that belongs to a run which is not this one's child raises `RunConflict`, whereas
        `run` and `resume` return such a run as it is.
        """
        if not isinstance(agent, Startable):
            raise UsageError(
                "start takes what durable(...) or @ledger.job returns, "
                f"not a {type(agent).__name__}."
            )
        self._attempt.require_place("Starting a child")
        return agent._start_child(input, check_optional_name(name, "name"), detached, to)

    @property
    def as_completed(self) -> AsCompleted:
        """Call it with children, in `for` or `async for`, to get them as they end.

        A replay gets them in the same order.
        """
        return AsCompleted(self._attempt)

    @operation
    def undo(self) -> Flow[Undo]:
        """Take back what this run and its children have sent so far, newest first, and go on.

        Children that are still open are cancelled.
        """
        if self._attempt.undo is None or inside_effect.get():
            where = "inside an effect" if inside_effect.get() else "by a stand-in run"
            raise UsageError(f"current_run().undo() cannot be called {where}.")
        return self._attempt.undo(self._attempt)

    def _wait(self, kind: WaitKind, **question: Any) -> Flow[Any]:
        attempt, event = self._attempt, question.get("event", "")
        place = attempt.require_place("A wait")
        spot = attempt.trail.find(
            place,
            label_of(StepKind.WAIT, kind),
            digest_of([kind, event, storable(question.get("payload"), lambda _: None)]),
            lambda: place.key("wait", kind, event),
        )
        attempt.trail.meet(spot.key)
        wait = yield from attempt.ask.flow(spot.key, kind, spot=spot, **question)
        if wait.status is WaitStatus.OPEN:
            attempt.park([wait])
        if wait.status is not WaitStatus.ANSWERED:
            raise NoAnswer(wait)
        return wait.answer


class _AsItIs(Codec[Any]):
    """A step's result has to be of a type that the ledger stores."""

    def dump(self, value: Any) -> Any:
        return value

    def load(self, stored: Any) -> Any:
        return stored


_AS_IT_IS = _AsItIs()


def _hint(fn: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Of the ids that a step holds where its request cannot see them: a closure, a partial."""
    held = [*args, *kwargs.values()]
    while isinstance(fn, functools.partial):
        held, fn = [*held, *fn.args, *fn.keywords.values()], fn.func
    held += getattr(fn, "__defaults__", None) or ()
    for cell in getattr(fn, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            held.append(cell.cell_contents)
    ids = [one for one in held if isinstance(one, str | UUID) or type(one) is int]
    return digest_of(ids).hex()[:8] if ids else None


def current_run() -> CurrentRun:
    """The durable run that the calling code belongs to. Outside one this raises `UsageError`.

    A thread that you start belongs to the run only if you give it `contextvars.copy_context()`.
    """
    attempt = current_attempt()
    if attempt is None:
        raise UsageError(
            "There is no current run here. Call this from code that `durable(...)` or a job runs; "
            "a thread that you start yourself needs contextvars.copy_context()."
        )
    return CurrentRun(attempt)


_caller: ContextVar[Caller | None] = ContextVar("outlive_caller", default=None)


@scopes.scope
def acting_for(caller: Caller) -> Iterator[None]:
    """Outside a durable run, tell effects and memory tools whose call this is."""
    token = _caller.set(caller)
    try:
        yield
    finally:
        _caller.reset(token)


def current_caller() -> Caller | None:
    attempt = current_attempt()
    return _caller.get() if attempt is None else attempt.caller
