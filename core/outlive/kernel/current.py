"""The run as the code inside it sees it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import datetime, timedelta
from typing import Any

from outlive import values
from outlive.base.flow import Flow, call, operation
from outlive.base.names import check_name
from outlive.errors import UnstorableValue, UsageError
from outlive.kernel import frameworks
from outlive.kernel.attempt import Attempt, current_attempt
from outlive.kernel.places import at
from outlive.kernel.planning import Planner
from outlive.runs import failures
from outlive.runs.model import Caller, StepKind
from outlive.settings.model import AgentSettings
from outlive.waits.asking import DEFAULT_DEADLINE
from outlive.waits.model import NoAnswer, WaitKind, WaitStatus


class CurrentRun:
    """From `current_run()`, and the argument of `options`.

    A wait ends the attempt. The run goes on from the top of the tool, node or job, where the same
    call then returns.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self.id = attempt.run_id
        self.tenant = attempt.tenant
        self.thread = attempt.thread
        self.user = attempt.user
        self.attempt = attempt.number
        self.agent: str = attempt.row.agent
        self.version: str = attempt.row.version
        self.plan = Planner(attempt)

    @functools.cached_property
    def data(self) -> Any:
        """What was given as `data=`; an empty dict if nothing was."""
        data = self._attempt.data
        return {} if data is None else data

    @functools.cached_property
    def settings(self) -> AgentSettings:
        """The agent's stored settings, as they were when this run first started."""
        return self._attempt.settings

    @operation
    def step(self, name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Flow[Any]:
        """Call `fn` and record its result, which a replay returns without calling it.

        A step that was in flight at a crash runs again. Make it an effect if it must not.
        """
        attempt = self._attempt
        place = attempt.require_place(f"Step {check_name(name, 'A step name')!r}")
        in_order, key = place.in_order, place.position("step", name)
        request = [name, _if_storable([args, kwargs])]
        if (found := attempt.recorded(key, request=request)) is not None:
            if found.kind is StepKind.ERROR:
                raise failures.thaw(found.value)
            return found.value
        if in_order and key in attempt.effect_keys:
            attempt.diverged(f"step {name!r} stands where an effect was")
        attempt.proceed()
        try:
            with at(place.within(key)):
                result = yield from call(functools.partial(fn, *args, **kwargs))
        except Exception as error:
            if not attempt.halted and not frameworks.is_pause(error):
                about: dict[str, Any] = {"kind": StepKind.ERROR, "name": name, "request": request}
                record = functools.partial(
                    attempt.record.flow, key, failures.freeze(error), **about
                )
                if in_order:
                    yield from record()
                else:
                    place.defer(record)  # a framework's retry of this tool or node must not find it
            raise
        yield from attempt.record.flow(key, result, name=name, request=request)
        return result

    @operation
    def ask(
        self, question: Any, *, timeout: timedelta | float | None = DEFAULT_DEADLINE
    ) -> Flow[Any]:
        """Wait for a person's answer. Raises `NoAnswer` on rejection or at the deadline."""
        return self._wait(WaitKind.QUESTION, payload=question, timeout=timeout)

    @operation
    def wait_for(self, event: str, *, timeout: timedelta | float | None = None) -> Flow[Any]:
        """Wait for `ledger.signal(event)` and return its payload, or raise `NoAnswer`."""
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

    def _wait(self, kind: WaitKind, **question: Any) -> Flow[Any]:
        place = self._attempt.require_place("A wait")
        key = place.key("wait", kind, question.get("event", ""))
        wait = yield from self._attempt.ask.flow(key, kind, **question)
        if wait.status is WaitStatus.OPEN:
            self._attempt.park([wait])
        if wait.status is not WaitStatus.ANSWERED:
            raise NoAnswer(wait)
        return wait.answer


def _if_storable(value: object) -> object:
    try:
        values.dumps(value)
    except UnstorableValue:
        return None
    return value


def current_run() -> CurrentRun:
    """The durable run that the calling code belongs to."""
    attempt = current_attempt()
    if attempt is None:
        raise UsageError(
            "There is no current run here. Call this from code that `durable(...)` or a job runs; "
            "a thread that you start yourself needs contextvars.copy_context()."
        )
    return CurrentRun(attempt)


_caller: ContextVar[Caller | None] = ContextVar("outlive_caller", default=None)


@contextlib.contextmanager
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
