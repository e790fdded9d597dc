"""`durable(agent, ledger)`: the agent's own run, replayed from the top over the run's record."""

from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

from agent_framework import Agent

from outlive import Durable, Run
from outlive.adapter import Attempt, DurableSettings, Finished, LedgerLike, as_ledger
from outlive_agent_framework import messages, results, seams, wiring, workflows
from outlive_agent_framework.history import FRAMEWORK
from outlive_agent_framework.invocation import invoke


class DurableAgent(Durable):
    """What `durable` returns for an agent. `run.output` is the framework's `AgentResponse`."""

    framework = FRAMEWORK
    _refused_options: ClassVar[Mapping[str, str]] = {
        "messages": "the input is committed with the run.",
        "session": "history and state are kept in the ledger, under the run's thread.",
        "stream": "call stream(...) in the place of run(...).",
    }

    def __init__(
        self,
        agent: Agent[Any],
        ledger: LedgerLike = None,
        *,
        name: str | None = None,
        **settings: Unpack[DurableSettings],
    ) -> None:
        seams.install()
        self.agent = wiring.check_agent(agent)
        own_name = agent.name or "agent"
        super().__init__(as_ledger(ledger), own_name if name is None else name, **settings)
        self._names = wiring.Names(self.policies, [agent], late=bool(settings.get("options")))

    def _is_final(self, error: BaseException) -> bool:
        return wiring.is_guardrails_stop(error)

    def _prepare_input(self, input: Any) -> Any:
        return messages.prepare(input)

    async def _execute(self, attempt: Attempt, options: dict[str, Any]) -> Finished:
        return await invoke(self.agent, self.policies, self._names, attempt, options)

    async def _load_output(self, run: Run) -> Any:
        if run.output is None:
            return None
        return results.load(run.output, self.agent.default_options.get("response_format"))


def durable(
    agent: Any,
    ledger: LedgerLike = None,
    *,
    name: str | None = None,
    **settings: Unpack[DurableSettings],
) -> Durable:
    """An agent or a workflow whose runs outlive the process. `agent` itself is not changed.

    Args:
        agent: An `Agent`, a `Workflow`, or a function that builds a workflow.
        ledger: A `Ledger`, or whatever `Ledger()` takes.
        name: What its runs are stored under. By default its own name.
    """
    if workflows.is_workflow(agent):
        return workflows.DurableWorkflow(agent, ledger, name=name, **settings)
    return DurableAgent(agent, ledger, name=name, **settings)
