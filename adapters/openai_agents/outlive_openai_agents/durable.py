"""`durable(agent, ledger)`: the SDK's runner, replayed from the top over the run's record."""

from collections.abc import Collection, Iterable, Mapping
from datetime import timedelta
from typing import Any, ClassVar, Literal, Unpack

from agents import (
    Agent,
    InputGuardrailTripwireTriggered,
    MaxTurnsExceeded,
    OutputGuardrailTripwireTriggered,
    RunContextWrapper,
    Tool,
    ToolInputGuardrailTripwireTriggered,
    ToolOutputGuardrailTripwireTriggered,
)

from outlive import Durable, Run
from outlive.adapter import (
    Addressing,
    Attempt,
    DurableSettings,
    Finished,
    LedgerLike,
    as_ledger,
    names_of,
)
from outlive_openai_agents import messages, probe, results
from outlive_openai_agents.history import FRAMEWORK
from outlive_openai_agents.invocation import Invocation
from outlive_openai_agents.needs import SEAMS
from outlive_openai_agents.next_turn import Team
from outlive_openai_agents.streams import AgentStream
from outlive_openai_agents.wiring import Wiring, tool_names

_AT_THE_PROVIDER = "history that the provider keeps cannot be replayed. Use thread=."


class DurableAgent(Durable):
    """What `durable` returns. `run.output` is the SDK's `RunResult`."""

    framework = FRAMEWORK
    _refused_options: ClassVar[Mapping[str, str]] = {
        "starting_agent": "a replay must start with the same agent. See continue_with=.",
        "input": "the input is committed with the run.",
        "session": "history is kept in the ledger, under the run's thread.",
        "conversation_id": _AT_THE_PROVIDER,
        "previous_response_id": _AT_THE_PROVIDER,
        "auto_previous_response_id": _AT_THE_PROVIDER,
    }
    _final_errors = (
        InputGuardrailTripwireTriggered,
        OutputGuardrailTripwireTriggered,
        ToolInputGuardrailTripwireTriggered,
        ToolOutputGuardrailTripwireTriggered,
        MaxTurnsExceeded,
    )

    def __init__(
        self,
        agent: Agent[Any],
        ledger: LedgerLike = None,
        *,
        name: str | None = None,
        keep: Collection[str] = (),
        continue_with: Literal["starting_agent", "last_agent"] = "starting_agent",
        **settings: Unpack[DurableSettings],
    ) -> None:
        SEAMS.check(lambda trial: probe.program(trial, DurableAgent))
        own_name = getattr(agent, "name", "agent")
        super().__init__(as_ledger(ledger), own_name if name is None else name, **settings)
        wiring = Wiring(self.policies)
        self.agent = wiring.agent(agent)
        """The wired copy."""
        self._team = Team(self.agent, continue_with)
        self._agents = list({id(pair[0]): pair for pair in wiring.agents.values()}.values())
        self._keep = names_of(keep)
        self._names_checked = not (self.policies.effects or self.policies.read_only)
        if not any(_lists_tools_late(original) for original, _ in self._agents):
            self._check_names([])

    def stream(
        self,
        input: Any = None,
        *,
        timeout: timedelta | float | None = None,
        **to: Unpack[Addressing],
    ) -> AgentStream:
        """Like `run`, giving the SDK's own events on the way."""
        return AgentStream.of(super().stream(input, timeout=timeout, **to))

    def resume_stream(
        self, run_id: str, *, tenant: str | None = None, timeout: timedelta | float | None = None
    ) -> AgentStream:
        """Like `resume`, giving the SDK's own events on the way."""
        return AgentStream.of(super().resume_stream(run_id, tenant=tenant, timeout=timeout))

    def _prepare_input(self, input: Any) -> Any:
        return messages.prepare(input)

    async def _execute(self, attempt: Attempt, options: dict[str, Any]) -> Finished:
        if not self._names_checked:
            await self._check_listed_names(options.get("context"))
        return await Invocation(self._team, self._keep, attempt, options).finish()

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
        originals = (original for original, _ in self._agents)
        self.policies.check_names(set(tool_names(originals, listed)))
        self._names_checked = True


def _lists_tools_late(agent: Agent[Any]) -> bool:
    return bool(agent.mcp_servers) or type(agent).get_all_tools is not Agent.get_all_tools


def durable(
    agent: Agent[Any],
    ledger: LedgerLike = None,
    *,
    name: str | None = None,
    keep: Collection[str] = (),
    continue_with: Literal["starting_agent", "last_agent"] = "starting_agent",
    **settings: Unpack[DurableSettings],
) -> DurableAgent:
    """An agent whose runs outlive the process. `agent` itself is not changed.

    It copies the agent and all that it reaches through handoffs and `as_tool`. Hooks and results
    see the copies, so compare agents by name. A run's input is a string or a list of input items,
    and its history is that of `OutliveSession(thread, ledger)`.

    `options(run)` is called for every attempt. Build a new context there, live objects and all.
    What a tool, hook or guardrail changes in it is recorded, and a replay sets it again:

    - Only the parts that changed are stored: a field, a key, the items added to a list. They are
      set in place.
    - A lock, a client, a `SecretStr` or anything else with live or hidden state is left alone.
    - Keep plain data that several runs share out of the context. One run's record would hold what
      another changed meanwhile, and its replay would set that again.
    - If parallel calls change the same field and one of them is interrupted, the other's change can
      be lost, unless it added to a list. Name such a field in `keep=`.

    Args:
        agent: The starting agent, with its handoffs and tools already in place.
        ledger: A `Ledger`, or whatever `Ledger()` takes.
        name: What its runs are stored under. By default the agent's name.
        keep: Fields of the context whose changes must come back exactly, even if parallel calls
            make them. Tools then run one at a time, and a value that cannot be stored is an error.
        continue_with: With "last_agent", a thread's next turn starts with the agent that it was
            last handed to, and its context has what the callbacks of its handoffs changed.
        **settings: Those of [every durable agent][outlive.Durable]. `options(run)` returns keywords
            for `Runner.run`, such as `context` and `run_config`.
    """
    return DurableAgent(
        agent, ledger, name=name, keep=keep, continue_with=continue_with, **settings
    )
