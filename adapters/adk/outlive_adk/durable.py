"""Durable runs of an ADK agent, workflow or app."""

import contextlib
import json
import weakref
from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

from google.adk.agents import BaseAgent, InvocationContext, RunConfig
from google.adk.agents.run_config import StreamingMode  # type: ignore[attr-defined]
from google.adk.apps import App, ResumabilityConfig
from google.adk.events import Event
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService, Session
from google.adk.workflow import BaseNode
from google.genai import types
from pydantic_core import to_jsonable_python

from outlive import Ledger, Run
from outlive.adapter import (
    Attempt,
    Durable,
    DurableSettings,
    Finished,
    LedgerLike,
    as_ledger,
)
from outlive.errors import OutliveError, UsageError
from outlive_adk import pauses
from outlive_adk.artifacts import OutliveArtifactService
from outlive_adk.guarding import ToolGuard, warn_of_unguarded
from outlive_adk.history import FRAMEWORK, OutliveSessionService, SessionExists
from outlive_adk.intercepting import Interceptor, outer_call
from outlive_adk.layout import Layout
from outlive_adk.leftovers import close_leftovers, note_failure
from outlive_adk.memory import OutliveMemoryService
from outlive_adk.messages import checked, message_id_of, to_message
from outlive_adk.recording import Recorder
from outlive_adk.replay import Replay, own_events

ANONYMOUS = "user"
"""ADK needs a user id. This is the one that its command line gives."""

HOST = "outlive_adk.host"
"""In the data of a run that a host began: the names of its app and session."""

START = "start"
"""In the record of such a run: where its message stands in the session."""

_SERVICES = ("artifact_service", "memory_service", "credential_service")
_OPTIONS = ("run_config", "state_delta", *_SERVICES)

_declared: "weakref.WeakSet[DurableAgent]" = weakref.WeakSet()


class ModelError(OutliveError):
    """The invocation ended on an error that ADK reported in an event. `resume` asks again."""


class _Plugin(Interceptor):
    async def on_user_message_callback(
        self, *, invocation_context: InvocationContext, user_message: types.Content
    ) -> None:
        replay = invocation_context.session_service
        if isinstance(replay, Replay) and replay.message is not None:
            invocation_context.invocation_id = replay.message.invocation_id


class DurableAgent(Durable):
    """What `durable` returns. `run.output` is the list of the run's events."""

    framework = FRAMEWORK
    _refused_options: ClassVar[Mapping[str, str]] = {
        "session_service": "the run's history has to be in its ledger.",
        "session_id": "the session is the run's thread=.",
        "user_id": "the user is the run's user=.",
        "invocation_id": "the run keeps its own.",
        "new_message": "the message is the run's input, which is committed first.",
        "abort_signal": "an abort answers open calls falsely. Use ledger.runs.cancel.",
        "plugins": "give durable an App that has them.",
    }

    def __init__(
        self,
        agent: BaseNode | App,
        ledger: Ledger,
        name: str | None = None,
        **settings: Unpack[DurableSettings],
    ) -> None:
        if not isinstance(agent, BaseNode | App):
            raise UsageError(
                f"durable takes an ADK agent, Workflow or App, not a {type(agent).__name__}."
            )
        app = agent if isinstance(agent, App) else App(name="app", root_agent=agent)
        super().__init__(ledger, agent.name if name is None else name, **_inherit(app, settings))
        assert app.root_agent is not None
        self.agent: BaseNode = app.root_agent
        self.layout = Layout(self.agent)
        self.guard = ToolGuard(ledger._store, self._policies)
        self.guard.check_known_names(self.agent)
        warn_of_unguarded(self.agent)
        theirs = [plugin for plugin in app.plugins if not isinstance(plugin, Interceptor)]
        wiring: dict[str, Any] = {"plugins": [_Plugin("outlive", self.guard), *theirs]}
        if not isinstance(self.agent, BaseAgent):
            # A workflow's checkpoints say which of its nodes have finished.
            wiring["resumability_config"] = ResumabilityConfig(is_resumable=True)
        if app is not agent:
            wiring["name"] = self.name
        self.app = app.model_copy(update=wiring)

    def _prepare_input(self, input: Any) -> Any:
        return checked(input)

    async def _execute(self, attempt: Attempt, options: dict[str, Any]) -> Finished:
        run_config = _run_config(options, streams=attempt.emit is not None)
        ledger = self.ledger.scoped(attempt.tenant)
        replay = await self._open(attempt, OutliveSessionService(ledger))
        await self.layout.check(attempt, replay.own)
        try:
            return await self._invoke(attempt, options, replay, run_config)
        except Exception:
            if not attempt.halted:
                await note_failure(attempt, replay.stored)
            raise

    async def _invoke(
        self, attempt: Attempt, options: dict[str, Any], replay: Replay, run_config: RunConfig
    ) -> Finished:
        ledger = self.ledger.scoped(attempt.tenant)
        services: dict[str, Any] = {
            "artifact_service": OutliveArtifactService(ledger),
            "memory_service": OutliveMemoryService(ledger, space="default"),
            **{name: options[name] for name in _SERVICES if name in options},
        }
        session = replay.live
        runner = Runner(app=self.app, app_name=session.app_name, session_service=replay, **services)
        own_pauses = _host_of(attempt.data) is None
        recorder = Recorder(
            attempt, self.guard, own_pauses=own_pauses, expects_calls=replay.expects_calls
        )
        message: types.Content | None = to_message(attempt.input)
        state_delta = options.get("state_delta")
        outer_call.set(None)
        with recorder.bind(run_config):
            while message is not None:
                events = runner.run_async(
                    user_id=session.user_id,
                    session_id=session.id,
                    new_message=message,
                    state_delta=state_delta,
                    run_config=run_config,
                )
                async with contextlib.aclosing(events):
                    async for event in events:
                        if attempt.emit is not None and not attempt.halted:
                            attempt.emit(event)
                if attempt.halted or not own_pauses:
                    break
                message = await pauses.answers(attempt, session.events[replay.start :])
                state_delta = None
        if (last := _last_said(session.events[replay.start + 1 :])) and not _says(last):
            raise ModelError(f"{last.author} ended with {last.error_code}: {last.error_message}")
        return finished(replay.stored, replay.start)

    async def _open(self, attempt: Attempt, service: OutliveSessionService) -> Replay:
        host = _host_of(attempt.data)
        app_name, session_id = host or (self.app.name, attempt.thread)
        key = {"app_name": app_name, "user_id": attempt.user or ANONYMOUS, "session_id": session_id}
        session = await service.get_session(**key, config=None)
        if session is None:
            try:
                session = await service.create_session(**key, state=None)
            except SessionExists:
                return await self._open(attempt, service)
        message_id = message_id_of(attempt.tenant, attempt.run_id)
        if (recorded := attempt.recorded(START)) is not None:
            start = recorded.value
        else:
            start = next((i for i, e in enumerate(session.events) if e.id == message_id), None)
        if start is None:
            await close_leftovers(attempt, service, session, self.app.plugins)
            start = len(session.events)
        return Replay(attempt, service, session, start, message_id)

    async def _load_output(self, run: Run) -> list[Event]:
        app_name, user_id, session_id, first, count = run.output
        session = await OutliveSessionService(self.ledger.scoped(run.tenant)).get_session(
            app_name=app_name, user_id=user_id, session_id=session_id
        )
        if session is None:
            return []
        events = session.events
        start = next((i for i, event in enumerate(events) if event.id == first), len(events))
        return own_events(session, start)[1 : 1 + count]

    async def close(self) -> None:
        """Close the agent's toolsets and plugins, as `Runner.close` does."""
        await Runner(app=self.app, session_service=InMemorySessionService()).close()


def durable(
    agent: BaseNode | App,
    ledger: LedgerLike = None,
    *,
    name: str | None = None,
    **settings: Unpack[DurableSettings],
) -> DurableAgent:
    """Make runs of an agent, a `Workflow` or an `App` outlive their process.

    `options(run)` may return `run_config`, `state_delta`, and a runner's `artifact_service`,
    `memory_service` and `credential_service`.
    """
    made = DurableAgent(agent, as_ledger(ledger), name, **settings)
    _declared.add(made)
    return made


def declared_workflow(ledger: Ledger, name: str, version: str) -> BaseNode | None:
    """The workflow with which a worker in this process would continue such a run."""
    for made in _declared:
        serves = (made.name, made.version) == (name, version)
        same = serves and made.ledger._store.database.is_same(ledger._store.database)
        if same and not isinstance(made.agent, BaseAgent):
            return made.agent
    return None


def finished(session: Session, start: int) -> Finished:
    message, *events = own_events(session, start)
    stored = [session.app_name, session.user_id, session.id, message.id, len(events)]
    last = _last_said(events)
    return Finished(events, None if last is None else _says(last), stored)


def _says(event: Event) -> str | None:
    parts = event.content.parts if event.content else None
    if text := "".join(part.text for part in parts or () if part.text and not part.thought):
        return text
    if event.output is None or isinstance(event.output, str):
        return event.output
    return json.dumps(to_jsonable_python(event.output, serialize_unknown=True), ensure_ascii=False)


def _last_said(events: list[Event]) -> Event | None:
    said = (e for e in reversed(events) if e.author != "user" and (e.error_code or _says(e)))
    return next(said, None)


def _host_of(data: Any) -> list[str] | None:
    return data.get(HOST) if isinstance(data, dict) else None


def _inherit(app: App, settings: DurableSettings) -> DurableSettings:
    """The policies of the app's `OutlivePlugin` hold here too, so that a worker guards alike."""
    for plugin in app.plugins:
        if isinstance(plugin, Interceptor):
            theirs = plugin.guard.policies
            inherited: DurableSettings = {"strict": theirs.strict, "read_only": theirs.read_only}
            settings = inherited | settings
            settings["effects"] = {**theirs.effects, **(settings.get("effects") or {})}
    return settings


def _run_config(options: dict[str, Any], *, streams: bool) -> RunConfig:
    if unknown := sorted(options.keys() - set(_OPTIONS)):
        raise UsageError(f"options(run) gave {unknown[0]}, but may give: {', '.join(_OPTIONS)}.")
    config = RunConfig.model_validate(options.get("run_config") or {})
    if config.support_cfc or config.streaming_mode is StreamingMode.BIDI:
        raise UsageError("A durable run cannot use the live API (support_cfc or BIDI streaming).")
    if config.get_session_config is not None:
        raise UsageError(
            "options(run) may not set run_config.get_session_config: a replay needs the same "
            "history. Use the app's events_compaction_config."
        )
    if streams and "streaming_mode" not in config.model_fields_set:
        return config.model_copy(update={"streaming_mode": StreamingMode.SSE})
    return config
