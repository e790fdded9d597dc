"""`durable(agent, ledger)`: the SDK's runner, replayed from the top over the run's record."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar, Unpack

from agents import (
    Agent,
    FunctionTool,
    ItemHelpers,
    ModelBehaviorError,
    RunConfig,
    RunContextWrapper,
    Runner,
    Tool,
)
from agents.result import RunResultBase

from outlive.adapter import (
    Attempt,
    Durable,
    DurableSettings,
    Finished,
    LedgerLike,
    StepKind,
    as_ledger,
)
from outlive.effects.policy import names_of
from outlive.errors import UsageError
from outlive.runs.model import Run
from outlive_openai_agents import models, results
from outlive_openai_agents.approvals import Gate
from outlive_openai_agents.context import Kept
from outlive_openai_agents.frozen import FrozenSession
from outlive_openai_agents.history import FRAMEWORK, as_json
from outlive_openai_agents.replay import Replay, Scope, inside
from outlive_openai_agents.wiring import Wiring, configure

_AT_THE_PROVIDER = "history that the provider keeps cannot be replayed. Use thread=."


class DurableAgent(Durable):
    framework = FRAMEWORK
    _refused_options: ClassVar[Mapping[str, str]] = {
        "starting_agent": "a replay starts with the agent that was given to durable.",
        "input": "the input is committed with the run.",
        "session": "history is kept in the ledger, under the run's thread.",
        "conversation_id": _AT_THE_PROVIDER,
        "previous_response_id": _AT_THE_PROVIDER,
        "auto_previous_response_id": _AT_THE_PROVIDER,
    }

    def __init__(
        self,
        agent: Agent[Any],
        ledger: LedgerLike,
        name: str | None,
        keep: Collection[str],
        **settings: Unpack[DurableSettings],
    ) -> None:
        own_name = getattr(agent, "name", "agent")
        super().__init__(as_ledger(ledger), own_name if name is None else name, **settings)
        wiring = Wiring(self._policies)
        self.agent = wiring.agent(agent)
        """The wired copy."""
        self._agents = list({id(pair[0]): pair for pair in wiring.agents.values()}.values())
        self._keep = names_of(keep)
        self._names_checked = not (self._policies.effects or self._policies.read_only)
        if not any(_lists_tools_late(original) for original, _ in self._agents):
            self._check_names([])

    def _prepare_input(self, input: Any) -> Any:
        if isinstance(input, str):
            return input
        if isinstance(input, list | tuple):
            items = ItemHelpers.input_to_new_input_list(list(input))
            if all(isinstance(item, dict) for item in items):
                return [as_json(item) for item in items]
        raise UsageError(
            f"The input must be a string or a list of input items, not {type(input).__name__}. "
            "To continue a run, use resume(run_id)."
        )

    async def _execute(self, attempt: Attempt, options: dict[str, Any]) -> Finished:
        context = options.get("context")
        if not self._names_checked:
            await self._check_listed_names(context)
        own = context.context if isinstance(context, RunContextWrapper) else context
        replay = Replay(attempt, FrozenSession(attempt), Kept(attempt, own, self._keep))
        await replay.session.open()
        scope = Scope(replay, "run")
        try:
            with inside(scope, scope.place):
                result = await self._run(scope, options)
        except Exception as error:
            if not attempt.halted and not replay.open_waits:
                await _note_failure(scope, error)
            raise
        finally:
            if replay.open_waits:
                attempt.park(replay.open_waits)
        if getattr(result, "interruptions", None):
            raise UsageError(
                "A tool that runs at the provider asked for an approval, which a durable run "
                "cannot wait for. Give it on_approval_request=, or run the MCP server from here."
            )
        result.tool_input_guardrail_results[:] = [
            each
            for each in result.tool_input_guardrail_results
            if not isinstance(each.guardrail, Gate)
        ]
        stored, also = results.dump(result), replay.session.ending_turn()
        return Finished(result, results.text_of(result), stored, also)

    async def _run(self, scope: Scope, options: dict[str, Any]) -> RunResultBase:
        attempt, given = scope.replay.attempt, options.pop("run_config", None) or {}
        config = configure(RunConfig(**given) if isinstance(given, dict) else given)
        options |= {"run_config": config, "session": scope.replay.session}
        try:
            if attempt.emit is None:
                return await Runner.run(self.agent, attempt.input, **options)
            result = Runner.run_streamed(self.agent, attempt.input, **options)
            async for event in result.stream_events():
                attempt.emit(event)
            return result
        finally:
            if isinstance(given, dict) and "model_provider" not in given:
                await config.model_provider.aclose()

    async def _load_output(self, run: Run) -> Any:
        if run.output is None:
            return None
        named = {wired.name: wired for _, wired in reversed(self._agents)}
        return results.load(run.output, run.input, lambda name: named.get(name, self.agent))

    async def _check_listed_names(self, context: Any) -> None:
        wrapper = context if isinstance(context, RunContextWrapper) else RunContextWrapper(context)
        late = [original for original, _ in self._agents if _lists_tools_late(original)]
        self._check_names([tool for agent in late for tool in await agent.get_all_tools(wrapper)])

    def _check_names(self, listed: Iterable[Tool]) -> None:
        tools = [*listed, *(tool for original, _ in self._agents for tool in original.tools)]
        functions = [tool for tool in tools if isinstance(tool, FunctionTool)]
        self._policies.check_names(
            {n for tool in functions for n in (tool.name, tool.qualified_name)}
        )
        self._names_checked = True


def _lists_tools_late(agent: Agent[Any]) -> bool:
    return bool(agent.mcp_servers) or type(agent).get_all_tools is not Agent.get_all_tools


async def _note_failure(scope: Scope, error: Exception) -> None:
    await scope.replay.session.flush()
    if isinstance(error, ModelBehaviorError) and scope.unused_reply is not None:
        # Nothing rests on the malformed reply, and replaying it would fail every retry.
        key = models.discarded(scope.unused_reply)
        await scope.replay.attempt.record.aio(key, None, kind=StepKind.NOTE, name="discarded reply")


def durable(
    agent: Agent[Any],
    ledger: LedgerLike = None,
    *,
    name: str | None = None,
    keep: Collection[str] = (),
    **settings: Unpack[DurableSettings],
) -> DurableAgent:
    """An agent whose runs outlive the process. `agent` itself is not changed.

    Args:
        agent: The starting agent, with its handoffs and tools already in place.
        ledger: A `Ledger`, or whatever `Ledger()` takes.
        name: What its runs are stored under. By default the agent's name.
        keep: Fields of the context that tools change. They are recorded with each result and set
            again on replay, and tools then run one at a time.
    """
    return DurableAgent(agent, ledger, name, keep, **settings)
