"""Durable runs of an ADK agent, workflow or app."""

import weakref
from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

from google.adk.agents import BaseAgent, InvocationContext
from google.adk.agents.invocation_context import LlmCallsLimitExceededError
from google.adk.apps import App
from google.adk.events import Event
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.adk.workflow import BaseNode
from google.genai import types

from outlive import Durable, Ledger, Run, UsageError
from outlive.adapter import Attempt, DurableSettings, Finished, LedgerLike, as_ledger, store_of
from outlive_adk import messages, probe, results
from outlive_adk.guarding import ToolGuard, warn_of_unguarded
from outlive_adk.history import FRAMEWORK, OutliveSessionService
from outlive_adk.invocation import Invocation, Wired
from outlive_adk.layout import Layout
from outlive_adk.needs import SEAMS
from outlive_adk.nodes import with_checkpoints
from outlive_adk.run_history import RunSessionService
from outlive_adk.summaries import with_own_summaries
from outlive_adk.wiring import Interceptor

_declared: "weakref.WeakSet[DurableAgent]" = weakref.WeakSet()


class _Plugin(Interceptor):
    async def on_user_message_callback(
        self, *, invocation_context: InvocationContext, user_message: types.Content
    ) -> None:
        history = invocation_context.session_service
        if isinstance(history, RunSessionService) and history.message is not None:
            # A run's events are known by this id, so every attempt must have the first one's.
            invocation_context.invocation_id = history.message.invocation_id


class DurableAgent(Durable):
    """What `durable` returns, with the methods of [`Durable`][outlive.Durable].

    `run.output` is the list of the run's events.
    """

    framework = FRAMEWORK
    _final_errors = (LlmCallsLimitExceededError,)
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
        ledger: LedgerLike = None,
        *,
        name: str | None = None,
        **settings: Unpack[DurableSettings],
    ) -> None:
        check_seams()
        if not isinstance(agent, BaseNode | App):
            raise UsageError(
                f"durable takes an ADK agent, Workflow or App, not a {type(agent).__name__}."
            )
        app = agent if isinstance(agent, App) else App(name="app", root_agent=agent)
        ledger, name = as_ledger(ledger), agent.name if name is None else name
        super().__init__(ledger, name, **_inherit(app, settings))
        assert app.root_agent is not None
        self.agent: BaseNode = app.root_agent
        """The root agent or workflow."""
        guard = ToolGuard(store_of(ledger), self.policies)
        guard.check_known_names(self.agent)
        warn_of_unguarded(self.agent)
        theirs = [plugin for plugin in app.plugins if not isinstance(plugin, Interceptor)]
        # First, because ADK skips a plugin's callback once an earlier plugin has answered.
        wiring: dict[str, Any] = {"plugins": [_Plugin("outlive", guard), *theirs]}
        if not isinstance(self.agent, BaseAgent):
            wiring["resumability_config"] = with_checkpoints(app.resumability_config)
        if app.events_compaction_config is not None:
            config = app.events_compaction_config
            wiring["events_compaction_config"] = with_own_summaries(config, self.agent)
        if app is not agent:
            wiring["name"] = self.name
        self.app = app.model_copy(update=wiring)
        """A copy of the app, with Outlive's plugin in front of its own."""
        self._wired = Wired(self.app, guard, Layout(self.agent))

    def _prepare_input(self, input: Any) -> Any:
        return messages.prepare(input)

    async def _execute(self, attempt: Attempt, options: dict[str, Any]) -> Finished:
        ledger = self.ledger.scoped(attempt.tenant)
        return await Invocation(self._wired, ledger, attempt, options).finish()

    async def _load_output(self, run: Run) -> list[Event]:
        return await results.load(OutliveSessionService(self.ledger.scoped(run.tenant)), run.output)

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

    LLM, sequential, parallel, loop and custom agents, transfers, single-turn and task sub-agents,
    `AgentTool`, workflows and workflows as tools all [continue after a
    crash][outlive_adk.recording].

    - A run's input is a string, a `types.Content`, or its parts.
    - `run.output` is the list of the run's events, and `run.text` the last text or node output.
      `stream` gives the events as they come, with partial ones.
    - The session's id is the run's `thread=`, and its user the run's `user=`. All runs without one
      are the user `"user"`, and share its `user:` state and artifacts. Its app is the `App`'s name,
      or else `name`.
    - `options(run)` may return `run_config`, `state_delta`, and a runner's `artifact_service`,
      `memory_service` and `credential_service`. Artifacts and memory (the default space) are
      otherwise the ledger's.
    - `max_llm_calls` counts for the whole run, and a run that reaches it is not retried.

    `ledger.usage` and `budget=` count every request to a `BaseLlm` inside the run: also a
    summarizer's, one that your code makes itself, and those of a runner without Outlive's plugin.
    The last two are not recorded, so code that runs again pays again. A `FallbackModel` counts as
    one model. A summary that follows the last reply needs room in the budget too.

    Tools that run at the provider, code executors and remote agents cannot be guarded. `durable`
    logs a warning that names them.

    ADK has no public hook around a node, a single callback or a request's events. So `durable` and
    `OutlivePlugin` wrap six of its private functions for the whole process, and
    `generate_content_async` is wrapped on each class of model. Outside a run the wrappers only call
    ADK's own. A release of ADK in which one of the six has moved is refused.

    Args:
        agent: An `App` brings its plugins along, and the policies of its `OutlivePlugin`.
        ledger: A `Ledger`, or whatever `Ledger()` takes.
        name: What workers know these runs by. By default the name of `agent`.
        **settings: The [settings][outlive.kernel.durable.DurableSettings] that `durable` takes in
            every framework.
    """
    made = DurableAgent(agent, ledger, name=name, **settings)
    _declared.add(made)
    return made


def check_seams() -> None:
    SEAMS.check(lambda trial: probe.program(trial, DurableAgent))


def declared_workflow(ledger: Ledger, name: str, version: str) -> BaseNode | None:
    """The workflow with which a worker in this process would continue such a run."""
    for made in _declared:
        serves = (made.name, made.version) == (name, version)
        same = serves and store_of(made.ledger).database.is_same(store_of(ledger).database)
        if same and not isinstance(made.agent, BaseAgent):
            return made.agent
    return None


def _inherit(app: App, settings: DurableSettings) -> DurableSettings:
    """The policies of the app's `OutlivePlugin` hold here too, so that a worker guards alike."""
    for plugin in app.plugins:
        if isinstance(plugin, Interceptor):
            theirs = plugin._guard.policies
            inherited: DurableSettings = {"strict": theirs.strict, "read_only": theirs.read_only}
            settings = inherited | settings
            settings["effects"] = {**theirs.effects, **(settings.get("effects") or {})}
    return settings
