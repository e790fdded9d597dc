"""What runs in a child: the refund agent, and the commands that a scenario gives it.

A command is any importable function, sync or async, whose first parameter is the `App`.
"""

import asyncio
import contextlib
import functools
import inspect
import sys
import traceback
import types
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from outlive import (
    Applied,
    Durable,
    Effect,
    Ledger,
    NotApplied,
    Run,
    WaitFor,
    current_effect,
    current_run,
)
from outlive.cli.worker import worker as worker_command
from outlive_conformance.protocol import (
    Blueprint,
    Envelope,
    Harness,
    Message,
    Native,
    NotApplicable,
    Outcome,
)
from outlive_conformance.service import Client, ServiceError

REJECTION = "Too late for a refund."
NO_COINS = "only whole euros are refunded"
PARCEL = "parcel-returned"
"""The event that a refund may have to wait for."""
NOT_YET = 425
"""The status with which the bank asks for that."""


@dataclass(frozen=True)
class Agent:
    """How the refund agent is set up."""

    settle: Literal["reconcile", "keys", "person"] = "reconcile"
    """What settles an unknown refund."""
    intent: bool = True
    approval: Literal["effect", "framework"] | None = None
    plan: bool = False
    memory: bool = False
    waits: bool = False
    """It also has the tools `await_parcel` and `sleep`."""
    undo: bool = False
    """A refund has an undo, which is settled in the same way."""
    equip: "Callable[[App], Sequence[Callable[..., Any]]] | None" = None
    """An importable function that returns more tools. It may also declare handlers."""
    delegates: bool = False
    """There is also `app.clerk`, which has the same tools and none of the `settings`."""
    policy: Mapping[str, Any] = field(default_factory=dict)
    """More options for `@ledger.effect`."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Keyword arguments for `durable`."""
    validates: bool = False
    """A validator, which no schema shows, lets only whole euros be refunded."""


@dataclass(frozen=True)
class Brief:
    """All that a child is told."""

    number: int
    agent: Agent
    backend: str
    url: str | None
    """The ledger's, or None on a backend other than Outlive."""
    ledger_options: Mapping[str, Any]
    folder: Path
    port: int
    setup: tuple[Callable[[], object], ...] = ()

    @property
    def log(self) -> Path:
        return self.folder / f"process-{self.number}.log"


def await_parcel() -> str:
    """Wait until a parcel has come back."""
    return str(current_run().wait_for(PARCEL))


def sleep(hours: int) -> str:
    """Wait for some hours."""
    current_run().sleep(hours * 3600)
    return "Awake."


def _whole_euros(cents: int) -> int:
    if cents % 100:
        raise ValueError(NO_COINS)
    return cents


def _plain(tool: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(tool)
    def blocking(*args: Any, **kwargs: Any) -> Any:
        return asyncio.run(tool(*args, **kwargs))

    return blocking if inspect.iscoroutinefunction(tool) else tool


class App:
    ledger: Ledger
    durable: Durable
    clerk: Durable

    def __init__(self, harness: Harness, brief: Brief, client: Client) -> None:
        self.harness, self.brief, self.client = harness, brief, client
        self.native: Native | None = None
        self.streamed: list[str] = []

    async def open(self, stack: contextlib.AsyncExitStack) -> None:
        brief, agent = self.brief, self.brief.agent
        if brief.url is not None:
            self.ledger = await stack.enter_async_context(Ledger(brief.url, **brief.ledger_options))
        tools = [self._refund_tool()]
        if agent.waits:
            tools += [await_parcel, sleep]
        if agent.equip:
            # A harness from outside is promised plain functions.
            is_ours = type(self.harness).__module__.startswith(f"{__package__}.")
            tools += [tool if is_ours else _plain(tool) for tool in agent.equip(self)]
        blueprint = Blueprint(
            "support",
            self.client.ask_model,
            tools,
            frozenset({"refund"} if agent.approval == "framework" else ()),
            agent.plan,
            agent.memory,
        )
        if brief.url is not None:
            self.durable = self.harness.durable(blueprint, self.ledger, **agent.settings)
            if agent.delegates:
                self.clerk = self.harness.durable(replace(blueprint, name="clerk"), self.ledger)
        else:
            opening = self.harness.native(blueprint, brief.backend, brief.folder)
            self.native = await stack.enter_async_context(opening)

    @property
    def agents(self) -> list[Durable]:
        return [self.durable, self.clerk] if self.brief.agent.delegates else [self.durable]

    def settling(self) -> dict[str, Any]:
        """The options of `@ledger.effect` that settle an unknown request to the bank."""
        client = self.client

        def find_refund(effect: Effect) -> Applied | NotApplied:
            found = client.request("find", key=effect.key)
            return Applied(found) if found else NotApplied()

        if self.brief.agent.settle == "reconcile":
            # The service drops a dead process's requests, so none can still be on its way.
            return {"reconcile": find_refund, "settle_after": 0}
        return {"idempotent_for": 86400} if self.brief.agent.settle == "keys" else {}

    def _refund_tool(self) -> Callable[..., Any]:
        agent, client, guarded = self.brief.agent, self.client, self.brief.url is not None

        def refund(order_id: str, cents: int, note: str) -> dict[str, str]:
            """Refund an order."""
            key = current_effect().key if guarded else None
            try:
                return dict(
                    client.request("refund", order_id=order_id, cents=cents, note=note, key=key)
                )
            except ServiceError as error:
                if error.status == NOT_YET:
                    raise WaitFor(PARCEL) from None
                raise

        def reverse(effect: Effect) -> None:
            order, cents = f"undo {effect.args['order_id']}", -effect.args["cents"]
            receipt, key = effect.result["receipt"], current_effect().key
            client.request("refund", order_id=order, cents=cents, note=receipt, key=key)

        if agent.validates:
            refund.__annotations__["cents"] = Annotated[int, AfterValidator(_whole_euros)]
        options: dict[str, Any] = {"approval": agent.approval == "effect", **self.settling()}
        if agent.intent:
            options.update(intent="refund:{order_id}", may_differ=["note"])
        if agent.undo:
            options.update(undo=self.ledger.effect(**self.settling())(reverse))
        return self.ledger.effect(**{**options, **agent.policy})(refund) if guarded else refund


def serve(harness: Harness, brief: Brief, client: Client, commands: Connection) -> None:
    """Carry out commands until the other end hangs up."""
    app, stack = App(harness, brief, client), contextlib.AsyncExitStack()
    with asyncio.Runner() as runner, contextlib.suppress(EOFError):
        opened = False
        while True:
            command, args, kwargs = commands.recv()
            try:
                if not opened:
                    runner.run(app.open(stack))
                    opened = True
                result = command(app, *args, **kwargs)
                commands.send((runner.run(result) if inspect.iscoroutine(result) else result, None))
            except NotApplicable as error:
                commands.send((None, error))
            except Exception:
                commands.send((None, RuntimeError(traceback.format_exc())))


async def rehearse(harness: Harness, brief: Brief, message: Envelope, by_worker: bool) -> None:
    """One whole run, so that what a framework loads on first use is loaded before any fork."""
    async with contextlib.AsyncExitStack() as stack:
        client = Client(brief.port, brief.number)
        stack.callback(client.close)
        app = App(harness, brief, client)
        await app.open(stack)
        if by_worker:
            await enqueue(app, message)
            await work(app, concurrency=4, poll=0.05)
        await send(app, message)
        await resume(app, message)
        await history(app, message.thread, message.user)


async def _outcome(driving: Awaitable[Run | Outcome]) -> Outcome:
    try:
        run = await driving
    except NotApplicable:
        raise
    except Exception as error:
        traceback.print_exc()
        return Outcome("raised", type(error).__name__, str(error))
    return outcome_of(run) if isinstance(run, Run) else run


def outcome_of(run: Run) -> Outcome:
    return Outcome(run.status.value, run.reason and run.reason.value, run.text)


def ready(app: App) -> None:
    """Returns once the agent is built and connected, so that a race starts level."""
    if app.native is None:
        app.ledger.runs.list(limit=1)


def _address(message: Envelope) -> dict[str, Any]:
    return {name: getattr(message, name) for name in ("thread", "user", "run_id", "tenant")}


async def send(app: App, message: Envelope) -> Outcome:
    if app.native:
        return await _outcome(app.native.send(message))
    return await _outcome(app.durable.run(message.text, **_address(message)))


async def stream(app: App, message: Envelope) -> Outcome:
    """Like `send`. It keeps the framework's events, as text, in `app.streamed`."""

    async def read() -> Run:
        events = app.durable.stream(message.text, **_address(message))
        # Some events show their text in one form only.
        app.streamed = [f"{event!r} {event}" async for event in events]
        return events.run

    return await _outcome(read())


async def resume(app: App, message: Envelope) -> Outcome:
    if app.native:
        return await _outcome(app.native.resume(message))
    return await _outcome(app.durable.resume(message.run_id, tenant=message.tenant))


async def decide(
    app: App, message: Envelope, approved: bool, edit: Mapping[str, Any] | None = None
) -> Outcome:
    """Answer the run's first approval, and continue the run."""
    if app.native:
        return await _outcome(app.native.decide(message, approved))
    waits = app.ledger.scoped(message.tenant).waits
    wait = (await waits.list.aio(run_id=message.run_id))[0]
    if approved:
        await waits.approve.aio(wait, by="bea", args=edit)
    else:
        await waits.reject.aio(wait, by="bea", reason=REJECTION)
    return await resume(app, message)


async def history(app: App, thread: str, user: str) -> list[Message]:
    if app.native:
        return await app.native.history(thread, user)
    return await app.harness.history(app.durable, thread, user)


async def enqueue(app: App, *messages: Envelope) -> None:
    for message in messages:
        await app.durable.enqueue(message.text, **_address(message))


async def schedule(app: App, message: Envelope, **when: Any) -> None:
    await app.durable.schedule(message.text, name=message.run_id, user=message.user, **when)


async def work(app: App, *, until_idle: bool = True, **options: Any) -> None:
    await app.ledger.worker(*app.agents, **options).run(until_idle=until_idle)


async def work_alone(app: App) -> None:
    """One run at a time, so that a worker with a short lease is never its own rival."""
    await work(app, concurrency=1, poll=0.1)


def work_as_command(app: App, **options: Any) -> None:
    """Be `outlive worker`, which drains on SIGTERM."""
    module = sys.modules["served"] = types.ModuleType("served")
    vars(module)["support"] = app.durable
    worker_command(["served:support"], **options)


async def leave_to_worker(app: App, message: Envelope) -> Outcome:
    """Nobody names the run to the worker. It takes one at a time, so never its own twice."""
    await work_alone(app)
    return outcome_of(await app.ledger.scoped(message.tenant).runs.get.aio(message.run_id))


async def disconnect(app: App) -> None:
    """Returns once every write that was begun has ended."""
    await app.ledger.close.aio()
