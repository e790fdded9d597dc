"""What `durable(...)` returns in every framework, and the little that an adapter adds to it."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias, TypedDict, Unpack

from outlive import values
from outlive.base import background, flow
from outlive.base.flow import Flow
from outlive.base.names import (
    MAX_TENANT,
    check_keywords,
    check_name,
    check_optional_name,
    digest,
    new_id,
)
from outlive.db import Row, Store, Tx
from outlive.db.records import member, seconds
from outlive.effects.policy import EffectPolicy, names_of
from outlive.errors import UsageError
from outlive.kernel.attempt import Attempt, current_attempt
from outlive.kernel.current import CurrentRun
from outlive.kernel.driving import Driver
from outlive.kernel.execution import Execution, Finished, Retries, outside_any_run
from outlive.kernel.streaming import RunStream
from outlive.kernel.tools import declare_tools
from outlive.runs import turns
from outlive.runs.claims import Claim
from outlive.runs.model import ENDED, NotRetryable, Run, RunStatus
from outlive.runs.tables import run_key
from outlive.runs.turns import OnWaiting
from outlive.runs.views import find, view
from outlive.schedules import api as schedules
from outlive.schedules.model import Schedule

if TYPE_CHECKING:
    from outlive.ledger import Ledger

Options: TypeAlias = Callable[[CurrentRun], Mapping[str, Any] | Awaitable[Mapping[str, Any]]]


class DurableSettings(TypedDict, total=False):
    """The keyword arguments that every `durable` takes, besides `name`."""

    version: str
    accepts: Collection[str]
    """Other versions whose runs this code can continue."""
    options: Options | None
    on_unknown: Literal["wait", "report"]
    on_waiting: Literal["refuse", "queue", "supersede"]
    retries: int
    """How often a run that raises is tried again before it fails."""
    backoff: timedelta | float
    effects: Mapping[str, EffectPolicy] | None
    strict: bool
    read_only: Collection[str]


class Addressing(TypedDict, total=False):
    """The keyword arguments that say whose run it is."""

    thread: str | None
    """By default the run has a thread of its own."""
    user: str | None
    tenant: str | None
    run_id: str | None
    data: Any


class Durable(ABC):
    framework: ClassVar[str]
    _refused_options: ClassVar[Mapping[str, str]] = {}
    """The framework's keyword arguments that would break recovery, each with the reason."""

    def __init__(self, ledger: "Ledger", name: str, **settings: Unpack[DurableSettings]) -> None:
        check_keywords(settings, DurableSettings)
        self.ledger = ledger
        self.name = check_name(name, "name")
        self.version = check_name(settings.get("version", "1"), "version")
        accepted = names_of(settings.get("accepts", ()))
        self.versions = frozenset({self.version, *(check_name(v, "accepts") for v in accepted)})
        self._policies = declare_tools(
            ledger,
            settings.get("effects"),
            strict=settings.get("strict", False),
            read_only=settings.get("read_only", ()),
        )
        self._options = settings.get("options")
        if self._options is not None and not callable(self._options):
            raise UsageError(
                "options must be a function of the run that returns keyword arguments."
            )
        self._on_unknown = settings.get("on_unknown", "wait")
        if self._on_unknown not in ("wait", "report"):
            raise UsageError(f'on_unknown must be "wait" or "report", not {self._on_unknown!r}.')
        self._on_waiting = member(OnWaiting, settings.get("on_waiting", "refuse"), "on_waiting")
        retries = settings.get("retries", 0)
        if not isinstance(retries, int) or retries < 0:
            raise UsageError(f"retries must be 0 or more, not {retries!r}.")
        self._retries = Retries(retries, seconds(settings.get("backoff", 1), "backoff"))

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

    # What users call

    async def run(
        self,
        input: Any = None,
        *,
        timeout: timedelta | float | None = None,
        **to: Unpack[Addressing],
    ) -> Run:
        """Run the agent, and return when the run has ended or is waiting.

        Sending a `run_id` again continues that run or returns its outcome. `timeout` bounds the
        wait for another owner. Cancelling this call leaves the run going.
        """
        request = self._request(input, to)
        return await self._drive(self._driver(request.tenant, self._accepting(request), timeout))

    def run_sync(
        self,
        input: Any = None,
        *,
        timeout: timedelta | float | None = None,
        **to: Unpack[Addressing],
    ) -> Run:
        request = self._request(input, to)
        return self._block(self._driver(request.tenant, self._accepting(request), timeout))

    async def resume(
        self, run_id: str, *, tenant: str | None = None, timeout: timedelta | float | None = None
    ) -> Run:
        """Continue a run that died, failed or was freed, or return its outcome."""
        return await self._drive(self._resuming(run_id, tenant, timeout))

    def resume_sync(
        self, run_id: str, *, tenant: str | None = None, timeout: timedelta | float | None = None
    ) -> Run:
        return self._block(self._resuming(run_id, tenant, timeout))

    def stream(
        self,
        input: Any = None,
        *,
        timeout: timedelta | float | None = None,
        **to: Unpack[Addressing],
    ) -> RunStream:
        """Like `run`, giving the framework's own events on the way."""
        request = self._request(input, to)
        accept = self._accepting(request)
        driver = functools.partial(self._driver, request.tenant, accept, timeout)
        return RunStream(request.id, driver)

    async def enqueue(self, input: Any = None, **to: Unpack[Addressing]) -> Run:
        """Commit a run for a worker to do, and return at once."""
        return await flow.arun(self._enqueue(input, to))

    def enqueue_sync(self, input: Any = None, **to: Unpack[Addressing]) -> Run:
        return flow.run(self._enqueue(input, to))

    async def schedule(
        self, input: Any = None, *, name: str, **when: Unpack[schedules.Timing]
    ) -> Schedule:
        """Have workers start a run at each occurrence of `cron`, `every` or `at`.

        Declaring a name again replaces its schedule; declaring it unchanged changes nothing.
        """
        return await flow.arun(self._schedule(input, name, when))

    def schedule_sync(
        self, input: Any = None, *, name: str, **when: Unpack[schedules.Timing]
    ) -> Schedule:
        return flow.run(self._schedule(input, name, when))

    # What workers and hosts call

    def _serves(self, run: Row) -> bool:
        return run.agent == self.name and run.version in self.versions

    def _execution(self, claim: Claim, emit: Callable[[Any], None] | None = None) -> Execution:
        report = self._on_unknown == "report"
        attempt = Attempt(self.ledger._store, claim, report_unknown=report, emit=emit)
        return Execution(attempt, self._retries)

    async def _attempt(self, attempt: Attempt) -> Finished:
        options: Any = {}
        if self._options is not None:
            build = functools.partial(self._options, CurrentRun(attempt))
            options = await flow.arun(flow.call(build, inline=True))
        if not isinstance(options, Mapping | None):
            raise UsageError(f"options(run) must return a dict, not a {type(options).__name__}.")
        for name in options or ():
            if name in self._refused_options:
                raise UsageError(f"options(run) may not set {name}: {self._refused_options[name]}")
        return await self._execute(attempt, dict(options or {}))

    def _tenant(self, tenant: str | None) -> str:
        if tenant is None:
            return self.ledger.tenant
        own = self.ledger._store.own_tenant
        if own not in (None, check_name(tenant, "tenant", limit=MAX_TENANT)):
            raise UsageError(f"This agent's ledger sees only tenant {own!r}, not {tenant!r}.")
        return tenant

    def _request(self, input: Any, to: Addressing) -> turns.Request:
        check_keywords(to, Addressing)
        run_id = check_optional_name(to.get("run_id"), "run_id") or self._new_run_id()
        thread = check_optional_name(to.get("thread"), "thread") or run_id
        user = check_optional_name(to.get("user"), "user")
        prepared, store = self._prepare_input(input), self.ledger._store
        return turns.Request(
            tenant=self._tenant(to.get("tenant")),
            id=run_id,
            agent=self.name,
            version=self.version,
            framework=self.framework,
            thread=thread,
            user=user,
            input=store.pack(prepared, "input"),
            data=store.pack(to.get("data"), "data"),
            digest=digest(self.name, thread, user, values.canonical(prepared)),
        )

    def _new_run_id(self) -> str:
        """A run that another run starts is the same run when that one is replayed."""
        parent = current_attempt()
        place = None if parent is None else parent.locate()
        if parent is None or place is None:
            return new_id()
        return digest(parent.key.hex(), place.key("run", self.name)).hex()[:32]

    def _parent(self) -> Attempt | None:
        """The calling run, if it is kept in the same database."""
        parent, database = current_attempt(), self.ledger._store.database
        return parent if parent is not None and parent.store.database.is_same(database) else None

    def _accepting(self, request: turns.Request) -> Callable[[Tx], Row]:
        store, parent = self.ledger._store, self._parent()

        def accept(tx: Tx) -> Row:
            if parent is not None:
                parent.check(tx)
                parent.note_child(tx, run_key(request.tenant, request.id))
            run = turns.accept(tx, store, request, self._on_waiting)
            if parent is not None and run.turn == parent.row.turn and run.status not in ENDED:
                raise UsageError(
                    f"The calling run has the turn on thread {request.thread!r}, so it would wait "
                    "for ever. Use another thread, or enqueue."
                )
            try:
                return self._revive(tx, run)
            except NotRetryable:
                return run

        return accept

    def _revive(self, tx: Tx, run: Row) -> Row:
        failed = run.status == RunStatus.FAILED and self._serves(run)
        return turns.retry(tx, self.ledger._store, run) if failed else run

    def _resuming(
        self, run_id: str, tenant: str | None, timeout: timedelta | float | None
    ) -> Driver:
        tenant, parent = self._tenant(tenant), self._parent()

        def revive(tx: Tx) -> Row:
            if parent is not None:
                parent.note_child(tx, run_key(tenant, run_id))
            return self._revive(tx, find(tx, tenant, run_id))

        return self._driver(tenant, revive, timeout)

    def _driver(
        self,
        tenant: str,
        find: Callable[[Tx], Row],
        timeout: timedelta | float | None,
        emit: Callable[[Any], None] | None = None,
    ) -> Driver:
        bound = None if timeout is None else seconds(timeout, "timeout")
        return Driver(self, Store(self.ledger._store.database, tenant), find, bound, emit)

    @staticmethod
    async def _drive(driver: Driver) -> Run:
        return await background.outcome(background.spawn(driver.outcome(), outside_any_run()))

    def _block(self, driver: Driver) -> Run:
        return background.block_on(self._drive(driver))

    def _enqueue(self, input: Any, to: Addressing) -> Flow[Run]:
        request, store, parent = self._request(input, to), self.ledger._store, self._parent()

        def accept(tx: Tx) -> Run:
            if parent is not None:
                parent.note_child(tx, run_key(request.tenant, request.id))
            return view(tx, store, turns.accept(tx, store, request, OnWaiting.QUEUE))

        run = yield from store.write(accept)
        self.ledger._nudge_workers()
        return run

    def _schedule(self, input: Any, name: str, when: schedules.Timing) -> Flow[Schedule]:
        check_keywords(when, schedules.Timing)
        store = Store(self.ledger._store.database, self._tenant(when.get("tenant")))
        return schedules.declare(store, name, self.name, self._prepare_input(input), when)
