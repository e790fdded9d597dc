"""One attempt's call of the SDK's runner, from the top of the run."""

from collections.abc import Callable, Collection
from typing import Any

from agents import (
    Agent,
    ModelBehaviorError,
    OutputGuardrailTripwireTriggered,
    RunConfig,
    RunContextWrapper,
    Runner,
)
from agents.result import RunResultBase

from outlive import StepKind, UsageError
from outlive.adapter import Attempt, Finished, Replay, Said, Tx, flow
from outlive_openai_agents import callbacks, guardrails, held_output, metering, next_turn, results
from outlive_openai_agents.places import Scope, Shared, discarded, inside
from outlive_openai_agents.run_history import RunSession
from outlive_openai_agents.wiring import configure


class Invocation:
    def __init__(
        self,
        team: next_turn.Team,
        keep: Collection[str],
        attempt: Attempt,
        options: dict[str, Any],
    ) -> None:
        self._attempt, self._options = attempt, options
        context = options.get("context")
        own = context.context if isinstance(context, RunContextWrapper) else context
        replay = Replay(attempt, context=own, keep=keep)
        self._session = RunSession(replay)
        shared = Shared(replay, self._session, replay.context)
        self._scope = Scope(shared, replay.root, edits=self._session.edits)
        self._continuation = next_turn.Continuation(team, replay)
        self._holding = held_output.HeldOutput(self._scope, team.first)

    async def finish(self) -> Finished:
        metering.install()
        metering.bound_replay.set(self._scope.replay)
        next_turn.current.set(self._continuation)
        held_output.current.set(self._holding)
        await self._session.open()
        await callbacks.decide_on_recording(self._scope.shared)
        self._holding.agent = agent = await self._continuation.begin()
        try:
            with inside(self._scope, self._scope.place):
                result = await self._invoke(agent)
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
        await self._holding.release(result)
        writes = self._session.ending_turn(), self._continuation.ending(result.last_agent)

        def also(tx: Tx) -> None:
            for write in writes:
                write(tx)

        return Finished(result, results.text_of(result), results.dump(result), also)

    async def _invoke(self, agent: Agent[Any]) -> RunResultBase:
        attempt, given = self._attempt, self._options.get("run_config") or {}
        config = configure(RunConfig(**given) if isinstance(given, dict) else given)
        options: dict[str, Any] = self._options | {
            "run_config": config,
            "session": self._session,
            "hooks": callbacks.following(self._options.get("hooks"), self._handed),
        }
        if handlers := options.get("error_handlers"):
            options["error_handlers"] = {
                kind: handler and self._handling(kind, handler)
                for kind, handler in handlers.items()
            }
        try:
            if attempt.emit is None:
                return await Runner.run(agent, attempt.input, **options)
            result = Runner.run_streamed(agent, attempt.input, **options)
            async for event in result.stream_events():
                attempt.emit(event)
            return result
        finally:
            if isinstance(given, dict) and "model_provider" not in given:
                await config.model_provider.aclose()

    async def _handed(self, agent: Agent[Any]) -> None:
        self._holding.agent, scope = agent, self._scope
        await self._continuation.handed(f"{scope.turn.name} handed", agent, scope.calls)

    def _handling(self, kind: str, handler: Callable[..., Any]) -> Callable[..., Any]:
        answering = callbacks.answering(f"handler of {kind}", handler)

        async def handle(*args: Any) -> Any:
            answer = await answering(*args)
            self._holding.is_handled |= answer is not None
            return answer

        return handle

    async def _note_failure(self, error: Exception) -> None:
        guardrails.name_in(error)
        await self._session.flush()
        if isinstance(error, OutputGuardrailTripwireTriggered):
            # The reply was in the thread before its tools ran. What the runner has left out goes.
            await flow.arun(self._attempt.store.write(self._session.ending_turn()))
        if isinstance(error, ModelBehaviorError) and (reply := self._scope.unused_reply):
            # Nothing rests on the malformed reply, and replaying it would fail every retry.
            about: dict[str, Any] = {"name": "discarded reply", "said": Said(retracts=reply)}
            await self._attempt.record.aio(discarded(reply), None, kind=StepKind.NOTE, **about)
