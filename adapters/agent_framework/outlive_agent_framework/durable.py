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
    """What `durable` returns for an agent, with the methods of [`Durable`][outlive.Durable].

    - A run's input is a string, a `Content`, a `Message` or a list of those.
    - `run.output` is the framework's `AgentResponse`. `stream` gives `AgentResponseUpdate`s, for
      recorded replies too.
    - `options(run)` returns the other keywords of `Agent.run`.
    - The thread takes the place of the session. It holds the history and `session.state`, which is
      committed when a run completes.
      [`OutliveSessionStore`][outlive_agent_framework.OutliveSessionStore] reads and sets it.
    - The agent needs no history provider. An `InMemoryHistoryProvider` or an
      `OutliveHistoryProvider` lends its settings.
    - A content filter's error is not retried. Nor is a `MiddlewareFailure`, unless it is raised
      `from` another error, as when the check itself failed.
    """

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
    """Make runs of an agent or a workflow outlive their process. `agent` itself is not changed.

    It returns a [`DurableAgent`][outlive_agent_framework.DurableAgent] or a
    [`DurableWorkflow`][outlive_agent_framework.DurableWorkflow]. Every agent and chat client that
    runs inside a run is [recorded and guarded][outlive_agent_framework.recording]: one made with
    `as_tool`, one that a tool or an executor calls, a model that middleware falls back to, and the
    one that writes summaries. A tool that runs at the provider is part of the model's request, and
    cannot be guarded.

    `@tool` goes above `@ledger.effect`. `effects=` and `read_only=` can also name the tools of an
    agent that an executor holds, or that the code of a tool or a handler names directly. For an
    agent that is built inside a tool or a handler, use `@ledger.effect` or `strict=True`.

    Middleware reaches only the agent that it is given to. So the first call of `durable` wraps
    `AgentMiddlewareLayer.run`, two `get_response` methods, `FunctionTool.invoke`, compaction and
    the MCP client's reconnection for the whole process. Outside a durable run and its effects the
    wrappers only call the framework's own.

    Args:
        agent: An `Agent`, a `Workflow`, or a function without arguments that builds a workflow.
        ledger: A `Ledger`, or whatever `Ledger()` takes.
        name: What workers know these runs by. By default the name of `agent`, or for a workflow
            without one, the id of its start executor.
        **settings: The [settings][outlive.kernel.durable.DurableSettings] that `durable` takes in
            every framework.
    """
    if workflows.is_workflow(agent):
        return workflows.DurableWorkflow(agent, ledger, name=name, **settings)
    return DurableAgent(agent, ledger, name=name, **settings)
