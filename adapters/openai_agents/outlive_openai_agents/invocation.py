"""One attempt's call of the SDK's runner, from the top of the run."""

from collections.abc import Collection
from typing import Any

from agents import (
    Agent,
    ModelBehaviorError,
    RunConfig,
    RunContextWrapper,
    Runner,
)
from agents.result import RunResultBase

from outlive import StepKind, UsageError
from outlive.adapter import Attempt, Finished, Replay
from outlive_openai_agents import callbacks, guardrails, metering, results
from outlive_openai_agents.places import Scope, Shared, discarded, inside
from outlive_openai_agents.run_history import RunSession
from outlive_openai_agents.wiring import configure


class Invocation:
    def __init__(
        self, agent: Agent[Any], keep: Collection[str], attempt: Attempt, options: dict[str, Any]
    ) -> None:
        self._agent, self._attempt, self._options = agent, attempt, options
        context = options.get("context")
        own = context.context if isinstance(context, RunContextWrapper) else context
        replay = Replay(attempt, context=own, keep=keep)
        self._session = RunSession(replay)
        shared = Shared(replay, self._session, replay.context)
        self._scope = Scope(shared, replay.root, edits=self._session.edits)

    async def finish(self) -> Finished:
        metering.install()
        metering.bound_replay.set(self._scope.replay)
        await self._session.open()
        await callbacks.decide_on_recording(self._scope.shared)
        try:
            with inside(self._scope, self._scope.place):
                result = await self._invoke()
        except Exception as error:
            if not self._attempt.halted:
                await self._note_failure(error)
            raise
        if getattr(result, "interruptions", None):
            raise UsageError(
                "A tool that runs at the provider asked for an approval, which a durable run "
                "cannot wait for. Give it on_approval_request=, or run the MCP server from here."
            )
        await self._scope.replay.finish.aio()
        verdicts = result.tool_input_guardrail_results
        verdicts[:] = [each for each in verdicts if not guardrails.is_ours(each)]
        stored, also = results.dump(result), self._session.ending_turn()
        return Finished(result, results.text_of(result), stored, also)

    async def _invoke(self) -> RunResultBase:
        attempt, given = self._attempt, self._options.get("run_config") or {}
        config = configure(RunConfig(**given) if isinstance(given, dict) else given)
        options: dict[str, Any] = self._options | {
            "run_config": config,
            "session": self._session,
            "hooks": callbacks.run_hooks(self._options.get("hooks")),
        }
        if handlers := options.get("error_handlers"):
            options["error_handlers"] = {
                kind: handler and callbacks.answering(f"handler of {kind}", handler)
                for kind, handler in handlers.items()
            }
        try:
            if attempt.emit is None:
                return await Runner.run(self._agent, attempt.input, **options)
            result = Runner.run_streamed(self._agent, attempt.input, **options)
            async for event in result.stream_events():
                attempt.emit(event)
            return result
        finally:
            if isinstance(given, dict) and "model_provider" not in given:
                await config.model_provider.aclose()

    async def _note_failure(self, error: Exception) -> None:
        guardrails.name_in(error)
        await self._session.flush()
        if isinstance(error, ModelBehaviorError) and self._scope.unused_reply is not None:
            # Nothing rests on the malformed reply, and replaying it would fail every retry.
            key = discarded(self._scope.unused_reply)
            await self._attempt.record.aio(key, None, kind=StepKind.NOTE, name="discarded reply")
