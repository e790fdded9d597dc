"""A `SandboxAgent`'s sandbox outlives a pause or a crash, and is released when the run ends.

```python
def options(run):
    return {"run_config": RunConfig(sandbox=SandboxRunConfig(client=UnixLocalSandboxClient()))}


coder = durable(SandboxAgent(name="coder"), ledger, options=options)
```

A replay skips the commands that are done, so it needs their files. The SDK would take a sandbox
down at a pause, and on resuming would lay the manifest or an old snapshot over whatever it found.
In a durable run:

- When the run waits, its sandbox stays and a snapshot is taken. Commands that are still running are
  ended. When the process is killed, the sandbox stays too.
- When the run continues, the sandbox is reattached as it is. If it is gone, it is restored from a
  snapshot that has all of the run's work. With neither, the run fails with `SandboxLost`.
- When the run completes, fails or is cancelled while it executes, the sandbox is saved to its
  snapshot and deleted, as by the SDK's runner. A retry restores it, so with `NoopSnapshotSpec` a
  retry has none.
- If the run is cancelled while it waits, or while its process is dead, no process has the sandbox.
  Delete it yourself.

Limits:

- Run workers where the sandbox can be reached. A local workspace and a local snapshot are on one
  machine.
- The ledger holds the session's state, which includes the manifest's inline files and environment.
- One agent can serve several runs at once. Each has its own sandbox.
- With `SandboxRunConfig(session=)` the session is yours to keep and to close. Give each attempt the
  same object, or `await client.resume(state)` without starting it. Any other fails the run, as does
  one that you have started again, which may have put older files back.
- `Memory` makes its memories when the sandbox is released, at most once. If the process dies
  meanwhile, that run adds none.
- A function tool of your own, or of your own capability, is an effect only if you make it one.
- Only `UnixLocalSandboxClient` is tested. For the others, Outlive relies on the client's own report
  of whether `resume` found the sandbox.
"""

import contextlib
import copy
import dataclasses
import functools
import os
import uuid
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from agents import Agent
from agents.run_config import SandboxRunConfig
from agents.sandbox.errors import SandboxError
from agents.sandbox.snapshot import NoopSnapshot

from outlive import OutliveError, RunStatus, StepKind
from outlive_openai_agents import private
from outlive_openai_agents.places import Scope, inside, scope_of

_TOKEN = "outlive_token"
"""On a session object, to tell it from another that was resumed from the same state."""


class SandboxLost(OutliveError):
    """A run's sandbox cannot be had again with the files that the run left in it."""


@functools.cache
def install() -> None:
    private.wrap_sandboxes(_acquire)


async def _acquire(
    agent: Agent[Any], config: SandboxRunConfig, acquire: Callable[[Any], Awaitable[Any]]
) -> Any:
    if (scope := scope_of(agent)) is None:
        return await acquire(config)
    sandbox = _Owned(scope, agent.name) if config.session is None else _Given(scope, agent.name)
    await sandbox.acquire(config, acquire)
    return sandbox


@dataclasses.dataclass(frozen=True)
class _Known:
    """What a run's record holds of a sandbox."""

    state: Any = None
    """The SDK's, if the runner made it. Otherwise the token of the session that was given."""
    is_ready: bool = False
    """It has started, so the run may have worked in it."""
    folder: int | None = None
    """The inode of a workspace on this machine."""
    has_files: bool = False
    is_saved: bool = False
    """Its snapshot has all that the run has done."""
    is_deleted: bool = False
    """Or about to be. Whatever is still there may be only a part."""


class _Sandbox:
    """Stands in for the SDK's hold on a session: `session`, `ensure_started` and `cleanup`."""

    def __init__(self, scope: Scope, agent: str) -> None:
        scope.attempt.is_rooted = True
        self._scope, self._attempt, self._agent = scope, scope.attempt, agent
        self._key, self._known = "", _Known()
        self._stock: Any = None
        self._is_attached = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def _recall(self, key: str) -> None:
        found = self._attempt.recorded(key)
        self._key, self._known = key, _Known(**found.value) if found else _Known()

    async def _note(self, **facts: Any) -> None:
        if (known := dataclasses.replace(self._known, **facts)) != self._known:
            about: dict[str, Any] = {"kind": StepKind.NOTE, "name": f"sandbox of {self._agent}"}
            await self._attempt.record.aio(self._key, vars(known), replaces=True, **about)
            self._known = known

    def _lose(self, why: str) -> NoReturn:
        self._attempt.stop(
            SandboxLost(
                f"The sandbox of {self._agent} cannot be reattached with its contents: {why}. The "
                "run does not go on without the files that it has worked on."
            )
        )

    async def ensure_started(self) -> None:
        """The runner calls it before each turn."""
        if not self._known.is_ready:
            await self._stock.ensure_started()
        elif not await self.session.running() or not (self._is_attached or self._is_the_same()):
            self._is_attached = False
            await self._reattach()
        elif self._is_on_this_machine and self._inode() != self._known.folder:
            self._is_attached = False
            self._lose(f"{self._root} has been removed or replaced")
        self._is_attached = True
        private.set_started(self._stock)
        await self._note(**self._facts(), is_ready=True, is_saved=False, is_deleted=False)

    def _is_the_same(self) -> bool:
        """Whether a session that is running already has never left this run's hands."""
        return False

    def _facts(self) -> dict[str, Any]:
        return {"folder": self._inode(), "has_files": self._has_files()}

    @property
    def _is_on_this_machine(self) -> bool:
        return bool(self.session.state.type == "unix_local")

    @property
    def _root(self) -> str:
        return str(self.session.state.manifest.root)

    def _inode(self) -> int | None:
        is_there = self._is_on_this_machine and os.path.isdir(self._root)
        return os.stat(self._root).st_ino if is_there else None

    def _has_files(self) -> bool:
        """Asked only of a folder here, which cleaners of temporary files empty and leave."""
        return self._inode() is not None and bool(os.listdir(self._root))

    def _is_alive(self) -> bool:
        known = self._known
        if known.is_deleted:
            return False
        if not self._is_on_this_machine:
            return private.is_preserved(self.session)
        return self._inode() == known.folder and (self._has_files() or not known.has_files)

    async def _reattach(self) -> None:
        if not (self._is_alive() and await self._start_as_it_is()):
            await self._restore()

    async def _start_as_it_is(self) -> bool:
        """False if the provider finds only now that it has to make another."""
        state, snapshot = self.session.state, self.session.state.snapshot
        state.snapshot, state.workspace_root_ready = NoopSnapshot(id=snapshot.id), True
        if self._is_on_this_machine:
            private.set_preserved(self.session)
        try:
            await self.session.start()
        finally:
            self.session.state.snapshot = snapshot
        return private.is_preserved(self.session)

    async def _restore(self) -> None:
        session, gone = self.session, f"its workspace {self._root} is gone or has been replaced"
        is_saved = self._known.is_saved
        if not (
            is_saved and await session.state.snapshot.restorable(dependencies=session.dependencies)
        ):
            self._lose(f"{gone}, and no snapshot of the run's latest work is at hand")
        if self._has_files() and not self._is_disposable:
            self._lose(f"{gone}, and its snapshot would overwrite the files that are there")
        await self._note(is_deleted=True)
        try:
            await session.start()
        except SandboxError as error:
            if error.retryable:
                raise
            self._lose(f"{gone}, and its snapshot could not be restored ({error})")

    @property
    def _is_disposable(self) -> bool:
        """A folder that the application has named stays when its sandbox is deleted."""
        return bool(getattr(self.session.state, "workspace_root_owned", True))


class _Given(_Sandbox):
    """The application's own, from `SandboxRunConfig(session=)`. That also takes it down."""

    async def acquire(self, config: Any, acquire: Callable[[Any], Awaitable[Any]]) -> None:
        attempt, first = self._attempt, f"first sandbox of {self._agent}"
        self._recall(f"sandbox {config.session.state.session_id}")
        before = attempt.recorded(first)
        if before is not None and before.value != attempt.number and not self._known.is_ready:
            self._lose(
                "options(run) gave another session than before. Give the same, or "
                "client.resume(its state), or leave it to the run with SandboxRunConfig(client=)"
            )
        self._stock, self._first = await acquire(config), first

    def _is_the_same(self) -> bool:
        if vars(self.session).get(_TOKEN) != self._known.state:
            self._lose(
                "its session has been started again, which may have put older files back. Give "
                "it as client.resume(state) returns it"
            )
        return True

    async def ensure_started(self) -> None:
        await super().ensure_started()
        about: dict[str, Any] = {"kind": StepKind.NOTE, "name": self._first}
        await self._attempt.record.aio(self._first, self._attempt.number, **about)

    def _facts(self) -> dict[str, Any]:
        if self._known.state is not None:
            vars(self.session)[_TOKEN] = self._known.state
        token = vars(self.session).setdefault(_TOKEN, uuid.uuid4().hex)
        return super()._facts() | {"state": token}


class _Owned(_Sandbox):
    """One that the runner makes, with `SandboxRunConfig(client=)`."""

    async def acquire(self, config: Any, acquire: Callable[[Any], Awaitable[Any]]) -> None:
        self._client, self._has_ended, self._is_new = config.client, False, False
        self._recall(self._scope.place.key("sandbox", self._agent))
        if self._known.state is not None:
            state = config.client.deserialize_session_state(copy.deepcopy(self._known.state))
            self._stock = await acquire(dataclasses.replace(config, session_state=state))
            if self._known.is_ready:
                return
            await self._let_go(delete=True)  # it may have only a part of its manifest
        self._stock, self._is_new = await acquire(config), config.session_state is None

    async def ensure_started(self) -> None:
        if self._is_new:  # starting takes long, and a crash in it would leave the sandbox behind
            self._is_new = False
            await self._note(**self._facts())
        await super().ensure_started()

    def _facts(self) -> dict[str, Any]:
        state = self._client.serialize_session_state(self.session.state)
        return super()._facts() | {"state": state}

    async def cleanup(self) -> None:
        if self._has_ended:
            return
        self._has_ended, attempt, halts = True, self._attempt, self._attempt.halts
        status = await attempt.status.aio()
        # An agent in a tool can come to its end although a call beside that has paused.
        has_paused = self._scope.place.halted if self._scope.outer else attempt.halted
        goes_on = (has_paused or halts.is_over) and halts.fault is None
        with inside(None, self._scope.place):
            if not self._known.is_ready:
                await self._stock.cleanup()
            elif not self._is_attached:  # only a stand-in that `resume` has made is deleted
                await self._let_go(delete=not (self._is_on_this_machine or self._is_alive()))
            elif status is RunStatus.CANCELLED:
                await self._stock.cleanup()
            elif status is not RunStatus.RUNNING or (
                goes_on and (halts.lost or halts.effects_in_flight)
            ):
                # Another owner, or a command that outlives the attempt, may be at work in it.
                await self._let_go(delete=False)
            elif goes_on:
                try:
                    await self._save()
                finally:
                    await self._let_go(delete=False)
            else:
                await self._release()

    async def _save(self) -> None:
        """The snapshot is for the case that the sandbox is gone when the run needs it again."""
        await self.session.stop()
        await self._note(**self._facts(), is_saved=True)

    async def _release(self) -> None:
        """The SDK's own steps, with a note between: a retry or a crash may still follow."""
        key = f"{self._key} closing {self._scope.replies}"
        try:
            if private.has_stop_hooks(self.session) and not self._attempt.has_record(key):
                # They make memories, by an agent whose commands are not recorded. So at most once.
                await self._attempt.record.aio(key, None, kind=StepKind.NOTE, name="sandbox hooks")
                await self.session.run_pre_stop_hooks()
            await self._save()
        finally:
            await self._note(is_deleted=self._is_disposable)
            await self._let_go(delete=True)

    async def _let_go(self, *, delete: bool) -> None:
        async with contextlib.AsyncExitStack() as steps:
            steps.push_async_callback(private.close_dependencies, self.session)
            if delete:
                steps.push_async_callback(self._client.delete, self.session)
                await self.session.shutdown()
