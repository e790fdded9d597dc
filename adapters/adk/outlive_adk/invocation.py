"""One attempt's calls of ADK's runner, from the top of the run's invocation."""

import contextlib
from dataclasses import dataclass
from typing import Any

from google.adk.agents import RunConfig
from google.adk.agents.run_config import StreamingMode  # type: ignore[attr-defined]
from google.adk.apps import App
from google.adk.runners import Runner
from google.genai import types

from outlive import Ledger, UsageError
from outlive.adapter import Attempt, Finished
from outlive_adk import pauses, results
from outlive_adk.artifacts import OutliveArtifactService
from outlive_adk.guarding import ToolGuard
from outlive_adk.history import ANONYMOUS, OutliveSessionService, SessionExists
from outlive_adk.layout import Layout
from outlive_adk.leftovers import close_leftovers, note_failure
from outlive_adk.memory import OutliveMemoryService
from outlive_adk.messages import message_id_of, to_message
from outlive_adk.notes import Notes
from outlive_adk.places import outer_call
from outlive_adk.recording import Recorder
from outlive_adk.replayed_services import with_recorded_saves
from outlive_adk.run_history import RunSessionService

HOST = "outlive_adk.host"
"""In the data of a run that a host began: the names of its app and session."""

START = "start"
"""In the record of such a run: where its message stands in the session."""

_SERVICES = ("artifact_service", "memory_service", "credential_service")
_OPTIONS = ("run_config", "state_delta", *_SERVICES)


@dataclass(frozen=True)
class Wired:
    """What all runs of one `durable` share."""

    app: App
    guard: ToolGuard
    layout: Layout


class Invocation:
    def __init__(
        self, wired: Wired, ledger: Ledger, attempt: Attempt, options: dict[str, Any]
    ) -> None:
        self._wired, self._ledger, self._attempt, self._options = wired, ledger, attempt, options
        self._run_config = _run_config(options, streams=attempt.emit is not None)
        self._host, self._notes = _host_of(attempt.data), Notes(attempt)

    async def finish(self) -> Finished:
        attempt, history = self._attempt, await self._open()
        await self._wired.layout.check(self._notes.replay, history.own)
        try:
            recorder = await self._invoke(history)
            results.raise_if_failed([e for e in history.emitted() if not recorder.nodes.raised(e)])
            await self._notes.replay.finish.aio()
            return results.finished(history.stored, history.start, self._wired.layout.agents)
        except Exception:
            if not attempt.halted:
                await note_failure(attempt, history.stored)
            raise

    async def _invoke(self, history: RunSessionService) -> Recorder:
        attempt, session, runner = self._attempt, history.live, self._runner(history)
        own_pauses = self._host is None
        recorder = Recorder(self._notes, self._wired.guard, session, history, own_pauses=own_pauses)
        await recorder.lanes.open()
        message: types.Content | None = to_message(attempt.input)
        state_delta = self._options.get("state_delta")
        outer_call.set(None)  # a run that a tool has started is no part of that tool's call
        with recorder.bind(self._run_config):
            while message is not None:
                events = runner.run_async(
                    user_id=session.user_id,
                    session_id=session.id,
                    new_message=message,
                    state_delta=state_delta,
                    run_config=self._run_config,
                )
                async with contextlib.aclosing(events):
                    async for event in events:
                        if attempt.emit is not None and not attempt.halted:
                            attempt.emit(event)
                if attempt.halted or not own_pauses:
                    break
                message = await pauses.answers(self._notes, session.events[history.start :])
                state_delta = None
        return recorder

    def _runner(self, history: RunSessionService) -> Runner:
        services: dict[str, Any] = {
            "artifact_service": OutliveArtifactService(self._ledger),
            "memory_service": OutliveMemoryService(self._ledger, space="default"),
            **{name: self._options[name] for name in _SERVICES if name in self._options},
        }
        if services["artifact_service"] is not None:
            services["artifact_service"] = with_recorded_saves(services["artifact_service"])
        app, app_name = self._wired.app, history.live.app_name
        return Runner(app=app, app_name=app_name, session_service=history, **services)

    async def _open(self) -> RunSessionService:
        attempt, app, service = self._attempt, self._wired.app, OutliveSessionService(self._ledger)
        app_name, session_id = self._host or (app.name, attempt.thread)
        key = {"app_name": app_name, "user_id": attempt.user or ANONYMOUS, "session_id": session_id}
        # Whoever loses a race to create the session reads the winner's.
        while (session := await service.get_session(**key, config=None)) is None:
            with contextlib.suppress(SessionExists):
                session = await service.create_session(**key, state=None)
                break
        message_id = message_id_of(attempt.tenant, attempt.run_id)
        if (recorded := attempt.recorded(START)) is not None:
            start = recorded.value
        else:
            start = next((i for i, e in enumerate(session.events) if e.id == message_id), None)
        if start is None:
            await close_leftovers(attempt, service, session, app.plugins)
            start = len(session.events)
        return RunSessionService(
            self._notes, service, session, start, message_id, self._wired.layout.agents
        )


def _host_of(data: Any) -> list[str] | None:
    return data.get(HOST) if isinstance(data, dict) else None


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
