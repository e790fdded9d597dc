"""What `durable(...)` returns in every framework, and the little that an adapter adds to it."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from typing import Any, ClassVar, Literal, TypedDict, Unpack

from outlive.base import background, flow, telemetry
from outlive.base.flow import Flow
from outlive.base.names import (
    MAX_TENANT,
    check_keywords,
    check_name,
    check_optional_name,
    digest,
)
from outlive.db import Store
from outlive.db.records import member, seconds
from outlive.effects.policy import EffectPolicy, Errors, error_types, names_of
from outlive.errors import UsageError
from outlive.history import archives
from outlive.history.archives import Archive
from outlive.kernel import once_writes
from outlive.kernel.addressing import Addressing, Queueing, timing
from outlive.kernel.admission import Admission
from outlive.kernel.attempt import Attempt, current_attempt
from outlive.kernel.child import Child
from outlive.kernel.child_records import Offspring
from outlive.kernel.children import Asked, place_run
from outlive.kernel.driving import Driver
from outlive.kernel.execution import Ending, outside_any_run
from outlive.kernel.program import Finished, Host, Options, Program, store_of
from outlive.kernel.retries import Retries
from outlive.kernel.streaming import RunStream
from outlive.kernel.tools import declare_tools
from outlive.kernel.undo import finish_earlier, undo_so_far
from outlive.runs.acceptance import OnWaiting
from outlive.runs.limits import Limit, check_for_shards
from outlive.runs.model import ENDED, Run, RunStatus, Watched
from outlive.runs.new_rows import Request
from outlive.runs.terms import Terms
from outlive.schedules import api as schedules
from outlive.schedules.model import Schedule
from outlive.usage.budgets import Budget


class DurableSettings(TypedDict, total=False):
    """The keyword arguments of every `durable(...)`, and of `@ledger.job` and `@ledger.on`.

    All are optional. One that makes no sense raises `UsageError` where it is declared.
    """

    version: str
    """Your label for the code, "1" by default. Workers find a run's code by name and version."""
    accepts: Collection[str]
    """Other versions whose runs this code can continue."""
    options: Options | None
    """A function of the run, sync or async, that returns keyword arguments for the framework.

    It is called on every attempt. Live objects cannot be stored, and a worker has no request, so
    commit what you need as `data=` and build the rest here:

    ```python
    def options(run):
        return {"context": Shop(pool=pool, user=run.user, locale=run.data["locale"])}
    ```
    """
    on_unknown: Literal["wait", "report"]
    """What a run does when it meets an unknown effect.

    With "wait", the default, it waits until the effect is settled. With "report" it goes on, and
    the model is told that the outcome is unknown and that it must not try again.
    """
    on_waiting: Literal["refuse", "queue", "supersede"]
    """What a new message does while its thread's run waits for a person, an event or a time.

    "refuse", the default, raises `ThreadWaiting`. "queue" returns the new run as `queued`, and
    "supersede" cancels the waiting one. `enqueue` and schedules always queue.
    """
    retries: int
    """How often a run that raises is tried again before it fails. By default 0.

    An error is not tried again if a signal or an answer was sent while it was being handled, since
    that may have set a fallback going. To tell others of a failure, use a `run.ended` handler.
    """
    retry_on: Errors
    """The exception classes that are retried, by default all. An error raised `from` one counts."""
    backoff: timedelta | float
    """The pause before the first retry, by default one second. It doubles from there."""
    effects: Mapping[str, EffectPolicy] | None
    """Makes effects of tools that you did not write, by the name that the model sees.

    A name that matches no tool is an error. An MCP tool without a read-only hint is an effect by
    default. Any other tool counts as harmless, and runs again if it was in flight at a crash.
    """
    strict: bool
    """Treat every tool as an effect, except those in `read_only`."""
    read_only: Collection[str]
    """The names of tools that are harmless to run again."""
    limits: Collection[Limit]
    """How many of this agent's runs may execute at once, or start in a period."""
    deadline: timedelta | float | None
    """How long a run and its children may take from its first start, waits included.

    It is checked before each new model call, effect, step and child, and nothing is interrupted. A
    waiting run ends when it passes. The run is then `failed` with the reason `deadline`: `run`
    returns it and raises nothing, it is not retried, and it raises no alarm. `resume` or
    `ledger.runs.retry` continues it with a new deadline.
    """
    budget: Budget | None
    """How much a run and its children may use."""
    undo_on: Collection[Literal["failed", "cancelled"]]
    """Undo every run that ends in one of these ways, once its retries are spent.

    "failed" includes a run that diverged, or was ended by a guardrail, a deadline or a budget.
    After `ledger.runs.cancel`, the undo takes a worker or a `resume`.
    """
    live: bool | None
    """Whether models are asked to stream their text, which changes the request.

    None, the default, asks once someone has read the run's events. True always asks, so that a
    reader who comes late to a chat finds the first reply under way. False asks only under `stream`:
    choose it if your provider refuses to stream.
    """


class Durable(ABC):
    """An agent whose runs survive their process: what `durable(...)` returns in every framework.

    It holds a copy of your agent with Outlive wired in, and yours stays as it was.

    ```python
    support = durable(agent, ledger, name="support")
    run = await support.run("Refund order 17", thread="t1", user="ann", run_id="msg-4711")
    ```

    The `_sync` methods are for scripts and notebooks. They work inside an event loop too, but block
    it.
    """

    framework: ClassVar[str]
    _refused_options: ClassVar[Mapping[str, str]] = {}
    """The framework's keyword arguments that would break recovery, each with the reason."""
    _final_errors: ClassVar[tuple[type[Exception], ...]] = ()
    """What the framework raises to stop a run on purpose. Those are never retried."""

    archive: ClassVar[Archive | None] = None
    """How `ledger.threads` reads its threads, if no entry point offers that."""

    ledger: Any
    """The `Ledger` that it was made with."""

    def __init__(self, ledger: Host, name: str, **settings: Unpack[DurableSettings]) -> None:
        check_keywords(settings, DurableSettings)
        self.ledger = ledger
        self.name = check_name(name, "name")
        """The name under which its runs are stored. By default the agent's own."""
        self.version = check_name(settings.get("version", "1"), "version")
        """The version that its new runs get."""
        accepted = names_of(settings.get("accepts", ()))
        self.versions = frozenset({self.version, *(check_name(v, "accepts") for v in accepted)})
        self.policies = self._policies = declare_tools(
            ledger,
            settings.get("effects"),
            strict=settings.get("strict", False),
            read_only=settings.get("read_only", ()),
        )
        options = settings.get("options")
        if options is not None and not callable(options):
            raise UsageError(
                "options must be a function of the run that returns keyword arguments."
            )
        on_unknown = settings.get("on_unknown", "wait")
        if on_unknown not in ("wait", "report"):
            raise UsageError(f'on_unknown must be "wait" or "report", not {on_unknown!r}.')
        if not isinstance(live := settings.get("live"), bool | None):
            raise UsageError(f"live must be True, False or None, not {live!r}.")
        self._on_waiting = member(OnWaiting, settings.get("on_waiting", "refuse"), "on_waiting")
        self._program = Program(
            self.name,
            self.version,
            self.versions,
            options,
            self._refused_options,
            on_unknown == "report",
            _retries(settings, self._is_final),
            self._attempt_run,
            self._load_output,
            Terms.of(
                settings.get("limits", ()),
                settings.get("deadline"),
                settings.get("budget"),
                settings.get("undo_on", ()),
            ),
            ledger._declared,
            functools.partial(undo_so_far, ledger._declared),
            live,
            is_agent=self.framework != "job",
        )
        if store_of(ledger).database.is_sharded:
            check_for_shards(self._program.terms.rules)
        if self.archive is not None:
            archives.known[self.framework] = self.archive
        ledger._declared.agents.add(self.name)

    # What an adapter supplies

    def _prepare_input(self, input: Any) -> Any:
        """Check the input, and return it as a storable value that is equal for equal input."""
        return input

    @abstractmethod
    async def _execute(self, attempt: Attempt, options: dict[str, Any]) -> Finished:
        """Start or continue the run in the framework. `attempt` is bound while it runs."""

    async def _load_output(self, run: Run) -> Any:
        """The framework's result for a completed run, whose `output` is `Finished.stored`."""
        return run.output

    def _is_final(self, error: BaseException) -> bool:
        """For a stop that its class alone does not show. It is asked about each cause too."""
        return isinstance(error, self._final_errors)

    # What users call

    async def run(
        self,
        input: Any = None,
        *,
        timeout: timedelta | float | None = None,
        **to: Unpack[Addressing],
    ) -> Run:
        """Run the agent, and return when the run has ended or is waiting.

        Sending a `run_id` again continues that run, even if it failed (unless it was `stopped`), or
        returns its outcome. If another process is executing it, this call waits, and takes over
        when that one's lease ends. After `timeout` it raises `RunTimeout` instead.

        An exception from the agent fails the run, and is raised here if this call was executing it.
        A database error or a lost lease never fails a run. Cancelling this call leaves the run
        going: only `ledger.runs.cancel` stops one.

        Inside another run, this starts a `Child` and waits for it. If you pass `thread=` there,
        pass `user=` too, or a new thread belongs to nobody and erasure will not find it.
        """
        return await flow.arun(_call(self._calling(input, to), timeout))

    def run_sync(
        self,
        input: Any = None,
        *,
        timeout: timedelta | float | None = None,
        **to: Unpack[Addressing],
    ) -> Run:
        """`run`, for sync code."""
        return flow.run(_call(self._calling(input, to), timeout))

    async def resume(
        self, run_id: str, *, tenant: str | None = None, timeout: timedelta | float | None = None
    ) -> Run:
        """Continue a run that died, failed or has had its answer, or return its outcome.

        A failed run stays failed if a handler or a delayed run may have done its work, since an
        answer can be delivered twice. `ledger.runs.retry` continues it anyway.

        Inside a run, it waits for a child that was started elsewhere, such as in an earlier tool
        call.
        """
        return await flow.arun(_call(self._resuming(run_id, tenant), timeout))

    def resume_sync(
        self, run_id: str, *, tenant: str | None = None, timeout: timedelta | float | None = None
    ) -> Run:
        """`resume`, for sync code."""
        return flow.run(_call(self._resuming(run_id, tenant), timeout))

    def stream(
        self,
        input: Any = None,
        *,
        timeout: timedelta | float | None = None,
        **to: Unpack[Addressing],
    ) -> RunStream:
        """Like `run`, giving the framework's own events on the way. Leaving early stops nothing."""
        return _stream(self._calling(input, to), timeout)

    def resume_stream(
        self, run_id: str, *, tenant: str | None = None, timeout: timedelta | float | None = None
    ) -> RunStream:
        """Like `resume`, giving the framework's own events on the way."""
        return _stream(self._resuming(run_id, tenant), timeout)

    async def enqueue(self, input: Any = None, **to: Unpack[Queueing]) -> Run:
        """Commit a run for a worker to do, and return at once.

        Inside another run, the new one shares only its tenant, and is not its child. So a
        supervisor that answers a run's waits itself makes that run with `enqueue`, and continues it
        with `resume`.
        """
        return await flow.arun(self._enqueue(input, to))

    def enqueue_sync(self, input: Any = None, **to: Unpack[Queueing]) -> Run:
        """`enqueue`, for sync code."""
        return flow.run(self._enqueue(input, to))

    async def schedule(
        self, input: Any = None, *, name: str, **when: Unpack[schedules.Timing]
    ) -> Schedule:
        """Have workers start a run at each occurrence of `cron`, `every` or `at`.

        Declare your schedules at every start: an unchanged one keeps its next time, and a changed
        one replaces that of the same name. Each occurrence makes one run, however many workers
        there are, and occurrences that were missed during downtime collapse into one.
        """
        return await flow.arun(self._schedule(input, name, when))

    def schedule_sync(
        self, input: Any = None, *, name: str, **when: Unpack[schedules.Timing]
    ) -> Schedule:
        """`schedule`, for sync code."""
        return flow.run(self._schedule(input, name, when))

    async def _attempt_run(self, attempt: Attempt, options: dict[str, Any]) -> Finished:
        await finish_earlier(self._program.declared, attempt)
        return await self._execute(attempt, options)

    def _store_for(self, tenant: str | None) -> Store:
        store = store_of(self.ledger)
        own = store.own_tenant
        if tenant is not None and own not in (None, check_name(tenant, "tenant", limit=MAX_TENANT)):
            raise UsageError(f"This agent's ledger sees only tenant {own!r}, not {tenant!r}.")
        return Store(store.database, store.tenant if tenant is None else tenant)

    @property
    def _code(self) -> schedules.Code:
        return schedules.Code(self.name, self.version, self.framework)

    def _calling(self, input: Any, to: Addressing) -> Admission:
        check_keywords(to, Addressing)
        return self._sending(input, to, is_child=True)

    def _sending(
        self,
        input: Any,
        to: Addressing,
        *,
        is_child: bool,
        started_as: list[str | None] | None = None,
        detached: bool = False,
    ) -> Admission:
        given, user = (
            check_optional_name(to.get("run_id"), "run_id"),
            check_optional_name(to.get("user"), "user"),
        )
        thread = check_optional_name(to.get("thread"), "thread")
        prepared, store = self._prepare_input(input), self._store_for(to.get("tenant"))
        packed = store.pack(prepared, "input", tight=True)
        verb, name = ("start", started_as[0]) if started_as else ("run", None)
        whom, is_tied = [store.tenant, thread, user], is_child and not detached
        is_delayed = bool(to.get("delay") or to.get("at"))
        about = Asked(verb, whom, prepared, to.get("data"), name, is_tied, is_delayed)
        data = store.pack(to.get("data"), "data")
        placed = place_run(store, self.name, given, about)
        run_id, parent = placed.run_id, placed.parent
        inherited = parent.inheritance(is_child=is_child, detached=detached) if parent else {}
        if placed.apart is not None:
            inherited = placed.apart.inheritance(is_child=False)
        above = parent.attempt.row if parent and "parent" in inherited else None
        heir = (
            above.user_id if above and above.tenant == store.tenant and "user" not in to else None
        )
        # Runs of several users may have called on one thread that is nobody's, and still can.
        takes_thread = thread is None or started_as is not None
        request = Request(
            tenant=store.tenant,
            id=run_id,
            agent=self.name,
            version=self.version,
            framework=self.framework,
            thread=thread or run_id,
            user=user or (heir if takes_thread else None),
            input=packed,
            data=data,
            digest=digest(self.name, thread or run_id, user, about.whole),
            inherited=inherited,
            if_theirs=heir,
            traceparent=telemetry.traceparent(),
            **timing(to, -(above.rank or 0) if above else 0),
        )
        on_waiting = OnWaiting.QUEUE if started_as else self._on_waiting
        return Admission(self._program, store, placed, request, on_waiting)

    def _start_child(
        self, input: Any, name: str | None, detached: bool, to: Queueing
    ) -> Flow[Child]:
        check_keywords(to, Queueing)
        admission = self._sending(input, to, is_child=True, started_as=[name], detached=detached)
        if admission.parent is None:
            if (caller := current_attempt()) and caller.store.database.is_same(
                admission.store.database
            ):
                raise UsageError(
                    "In a sharded ledger a child has its parent's tenant. For another, use "
                    f"{self.name}'s enqueue() or run()."
                )
            raise UsageError(
                f"{self.name} keeps its runs in {self.ledger}, and its parent does not."
            )
        child = Offspring(admission, name=name)
        yield from child.start()
        self.ledger._nudge_workers()
        return child

    def _resuming(self, run_id: str, tenant: str | None) -> Admission:
        store = self._store_for(tenant)
        placed = place_run(store, self.name, check_name(run_id, "run_id"), Asked())
        return Admission(self._program, store, placed)

    def _enqueue(self, input: Any, to: Queueing) -> Flow[Run]:
        check_keywords(to, Queueing)
        admission = self._sending(input, to, is_child=False)
        # Whatever `on_waiting` says: a run that was put in a queue takes its turn on the thread.
        run = yield from dataclasses.replace(admission, on_waiting=OnWaiting.QUEUE).enqueue()
        self.ledger._nudge_workers()
        return run

    def _schedule(self, input: Any, name: str, when: schedules.Timing) -> Flow[Schedule]:
        check_keywords(when, schedules.Timing)
        store = self._store_for(when.get("tenant"))
        input = self._prepare_input(input)
        return schedules.declare(store, once_writes.write, name, self._code, input, when)


def _retries(settings: DurableSettings, final: Callable[[BaseException], bool]) -> Retries:
    limit = settings.get("retries", 0)
    if not isinstance(limit, int) or limit < 0:
        raise UsageError(f"retries must be 0 or more, not {limit!r}.")
    on = error_types(settings.get("retry_on", Exception), "retry_on")
    return Retries(limit, seconds(settings.get("backoff", 1), "backoff"), on, final)


def _stream(admission: Admission, timeout: timedelta | float | None) -> RunStream:
    span = None if timeout is None else seconds(timeout, "timeout")
    driver = functools.partial(Driver, dataclasses.replace(admission, watched=Watched.STREAM), span)
    return RunStream(admission.run_id, driver, functools.partial(_see_through, admission))


async def _drive(driver: Driver) -> Run:
    # A task of its own, so that cancelling the caller leaves the run going.
    return await background.outcome(background.spawn(driver.outcome(), outside_any_run()))


def _call(admission: Admission, timeout: timedelta | float | None) -> Flow[Run]:
    span = None if timeout is None else seconds(timeout, "timeout")
    if admission.parent is not None and admission.parent.spot is not None:
        child = Offspring(admission, is_awaited=True)
        if (yield from child.start()):
            return (yield from child.as_called(span))
    return (yield from background.awaiting(lambda: _drive(Driver(admission, span))))


async def _see_through(admission: Admission, run: Run) -> Run:
    """After a child's stream. If the child only waits, its parent parks as it does for `run`."""
    parent = admission.parent
    if not (parent and parent.spot and run.parent == parent.attempt.run_id):
        return run
    child = Offspring(admission, is_awaited=True)
    ended = parent.attempt.children.ended
    if run.status is RunStatus.COMPLETED:
        ended[child._key] = Ending(run)
    elif run.status in ENDED:
        ended.setdefault(child._key, None)
    return await flow.arun(child.as_called(None))
