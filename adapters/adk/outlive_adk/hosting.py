"""Runs under `adk api_server` and `adk web`.

With an `outlive+` session URI, which needs [`register_services`][outlive_adk.register_services],
`OutlivePlugin` also registers each invocation as a run. A worker finishes those that a crash or a
departed client leaves behind.

```sh
export OUTLIVE_URL=agent.db             # the ledger of a plugin that is given none
adk api_server apps --session_service_uri outlive+sqlite:///agent.db
outlive worker apps.shop.agent:support  # support = durable(app, ledger, name="shop")
```

- Put the plugin in `App(plugins=...)`. `--extra_plugins outlive_adk.OutlivePlugin` works too, but
  ADK only logs a misspelt name there, and then serves unguarded.
- The run's agent is the name under which ADK serves the app, and its version is the plugin's
  `version=`. The worker's `durable` must have both.
- The run's thread, and so `{run.thread}`, is the session's id. If another user or app has a session
  of that id, it is a digest of all three, and `support.run(thread=id)` does not take turns with it.
- ADK's own pauses stay with the client, whose answer is a run of its own. `approval=True` or a wait
  ends the request with `RunHalted`, and a worker goes on once it is answered. The session's next
  message cancels a run that is still waiting.
- If the session's next message comes before a worker does, the dead run is finished first. ADK
  shows a plugin no `Workflow`, so for such a root keep `support = durable(...)` in `agent.py`.
  Without it the dead run fails, and its open calls are answered with what is known.
- A folder called `agents` cannot be imported while the OpenAI Agents SDK is installed, which has
  that name.
"""

import asyncio
import contextlib
import functools
import logging
import sys

from google.adk.agents import BaseAgent, InvocationContext
from google.adk.apps import App
from google.adk.events import Event
from google.adk.sessions import Session
from google.genai import types

from outlive import Durable, Ledger, NotFound, Run, StepKind, UsageError
from outlive.adapter import (
    Attempt,
    DurableSettings,
    Execution,
    Finished,
    adopt,
    background,
    current_attempt,
    store_of,
)
from outlive.history.threads import alias_of
from outlive_adk import private, typed
from outlive_adk.durable import DurableAgent, declared_workflow
from outlive_adk.guarding import ToolGuard
from outlive_adk.history import FRAMEWORK, OutliveSessionService
from outlive_adk.invocation import HOST, START
from outlive_adk.leftovers import close_leftovers
from outlive_adk.nodes import with_checkpoints
from outlive_adk.notes import Notes
from outlive_adk.places import outer_call
from outlive_adk.recording import Recorder
from outlive_adk.replayed_services import with_recorded_saves
from outlive_adk.results import finished
from outlive_adk.run_history import Undo
from outlive_adk.summaries import History, with_own_summaries

log = logging.getLogger("outlive")


class _OutOfReach(Durable):
    """Registers the runs of a workflow that has no `durable` here. ADK shows a plugin none."""

    framework = FRAMEWORK

    async def _execute(self, attempt: Attempt, options: dict[str, object]) -> Finished:
        raise UsageError(
            "The run was interrupted, and its session went on before a worker came. To have such "
            f"runs finished first, call durable(app, ledger, name={self.name!r}) in agent.py."
        )


class _Hosted:
    """A run whose attempt is an invocation of the host's runner."""

    def __init__(self, execution: Execution, invocation: InvocationContext) -> None:
        self.execution = execution
        self.session = invocation.session
        self.start = 0
        self.notes = Notes(execution.attempt)
        self.undo = Undo(execution.attempt)
        self.bound = contextlib.ExitStack()
        self.ended = False

    async def end(self, result: Finished | Exception | None) -> None:
        """None hands the run back, for a worker to finish."""
        if not self.ended:
            self.ended = True
            await background.outcome(background.spawn(self.execution.conclude(result)))

    def unbind(self) -> None:
        # A generator that is collected, not closed, is finished in another context.
        with contextlib.suppress(ValueError):
            self.bound.close()


class Hosts:
    """The runs of one `OutlivePlugin`, which describes `runs` and `version`."""

    def __init__(self, ledger: Ledger, guard: ToolGuard, runs: bool | None, version: str) -> None:
        self._ledger, self._guard, self._runs, self._version = ledger, guard, runs, version
        self._hosted: dict[int, _Hosted] = {}
        self._hosts: dict[tuple[str, int], Durable] = {}

    def service_for(self, invocation: InvocationContext) -> OutliveSessionService | None:
        """The invocation's session service, if it is to be a run."""
        service = invocation.session_service
        if self._runs is False or current_attempt() is not None:
            return None
        if not isinstance(service, OutliveSessionService):
            if self._runs:
                raise UsageError("OutlivePlugin(runs=True) needs an OutliveSessionService.")
            return None
        if not (self._runs or service._hosted):
            return None
        theirs, ours = store_of(service.ledger), store_of(self._ledger)
        if not theirs.database.is_same(ours.database) or theirs.tenant != ours.tenant:
            raise UsageError(
                f"OutlivePlugin has the ledger at {ours.database.location}, and the sessions are "
                f"at {theirs.database.location}. Give both one ledger and tenant (with "
                "--extra_plugins, through $OUTLIVE_URL), or pass runs=False."
            )
        return service

    def _host(self, invocation: InvocationContext) -> Durable:
        root = (
            invocation.agent.root_agent
            if isinstance(invocation.agent, BaseAgent)
            else declared_workflow(self._ledger, invocation.app_name, self._version)
        )
        key = invocation.app_name, id(root)
        if key not in self._hosts:
            settings: DurableSettings = {
                "version": self._version,
                "on_unknown": "report",
                "on_waiting": "supersede",
            }
            if root is None:
                self._hosts[key] = _OutOfReach(self._ledger, invocation.app_name, **settings)
            else:
                app = App(
                    name="app",
                    root_agent=root,
                    plugins=invocation.plugin_manager.plugins,
                    resumability_config=invocation.resumability_config,
                    events_compaction_config=invocation.events_compaction_config,
                )
                self._hosts[key] = DurableAgent(
                    app, self._ledger, name=invocation.app_name, **settings
                )
        return self._hosts[key]

    async def adopt(
        self, invocation: InvocationContext, service: OutliveSessionService, message: types.Content
    ) -> None:
        session, host = invocation.session, self._host(invocation)
        run_id = invocation.invocation_id
        if any(event.invocation_id == run_id for event in session.events):
            # The answer to one of ADK's pauses goes on in the same invocation, as another run.
            run_id = f"{run_id}:{len(session.events)}"
        execution = await adopt(
            host,
            message,
            thread=session.id,
            otherwise=alias_of(session.app_name, session.user_id, session.id),
            user=session.user_id,
            run_id=run_id,
            data={HOST: [session.app_name, session.id]},
        )
        if isinstance(execution, Run):
            raise UsageError(
                f"This message is run {execution.id!r}, which is {execution.status}, so it is not "
                "carried out here. Ask the ledger for its outcome."
            )
        attempt = execution.attempt
        hosted = self._hosted[id(session)] = _Hosted(execution, invocation)
        if (task := execution.task) is not None:
            # No plugin is told of a cancellation.
            task.add_done_callback(abandon := functools.partial(self._abandon, hosted))
            hosted.bound.callback(task.remove_done_callback, abandon)
        hosted.bound.enter_context(attempt.bind())
        recorder = Recorder(hosted.notes, self._guard, session, None, own_pauses=False)
        if invocation.artifact_service is not None:
            invocation.artifact_service = with_recorded_saves(invocation.artifact_service)
        if (config := invocation.events_compaction_config) is not None:
            history = History(attempt.store, attempt.thread, session)
            root = getattr(invocation.agent, "root_agent", None)
            invocation.events_compaction_config = with_own_summaries(config, root, history)
        hosted.bound.enter_context(recorder.bind(invocation.run_config))
        if invocation.agent is None:
            invocation.resumability_config = with_checkpoints(invocation.resumability_config)
        await _refresh(service, session)  # the thread's earlier runs have had their turn
        await close_leftovers(attempt, service, session, invocation.plugin_manager.plugins)
        if isinstance(host, DurableAgent):
            await host._wired.layout.check(hosted.notes.replay)
        hosted.start = len(session.events)
        await attempt.record.aio(START, hosted.start, kind=StepKind.NOTE, name=START)

    def _abandon(self, hosted: _Hosted, _: object) -> None:
        if self._hosted.get(id(hosted.session)) is hosted:
            del self._hosted[id(hosted.session)]
            background.spawn(hosted.end(None))

    async def begin(self, invocation: InvocationContext) -> types.Content | None:
        """The answer to give instead, if the invocation is a run that goes on by itself."""
        if hosted := self._hosted.get(id(invocation.session)):
            hosted.undo.begin(invocation.session.state)
        elif outer_call.get() or invocation.live_request_queue is not None:
            return None
        elif self.service_for(invocation) is not None:
            return await self._resume(invocation)
        return None

    async def _resume(self, invocation: InvocationContext) -> types.Content | None:
        """ADK's resume by invocation id must not run beside the run's own."""
        try:
            run = await self._host(invocation).resume(invocation.invocation_id)
        except NotFound:
            log.warning(
                "Invocation %s is not a run, so no worker will finish it. If a plugin that "
                "changes messages comes before OutlivePlugin, put it after.",
                invocation.invocation_id,
            )
            return None
        invocation.end_invocation = True
        return types.ModelContent(run.text or f"The run is {run.status}.")

    async def saw(self, invocation: InvocationContext, event: Event) -> bool:
        """Whether the event is a run's. Called before it is stored."""
        hosted = self._hosted.get(id(invocation.session))
        if hosted is None:
            if not (invocation.end_invocation and event.author == "model"):
                return False
            event.partial = True  # the answer of a resumed run, which is stored already
        elif private.is_abort(event) or hosted.ended or hosted.execution.attempt.halted:
            event.partial = True  # shown, but not stored: a worker will write what is true
            await hosted.end(None)
        elif not event.partial:
            await hosted.undo.cover(event)
            await typed.keep(hosted.notes, event)
        return True

    async def end(self, invocation: InvocationContext, error: Exception | None = None) -> None:
        if (hosted := self._hosted.pop(id(invocation.session), None)) is None:
            return
        left = isinstance(sys.exception(), GeneratorExit | asyncio.CancelledError)
        hosted.unbind()
        if error is not None or left or invocation.is_aborted:
            await hosted.end(error)
        else:
            await hosted.end(finished(invocation.session, hosted.start))


async def _refresh(service: OutliveSessionService, session: Session) -> None:
    """In place, because the runner holds this object."""
    fresh = await service.get_session(
        app_name=session.app_name, user_id=session.user_id, session_id=session.id
    )
    revision = private.revision_of(fresh) if fresh else None
    if fresh is not None and revision is not None and revision != private.revision_of(session):
        session.events[:] = fresh.events
        session.state.update(fresh.state)
        private.set_revision(session, revision)
