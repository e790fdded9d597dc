"""`durable`, and one attempt's call of the framework."""

import contextlib
import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar, Unpack

from pydantic import TypeAdapter
from pydantic_ai import (
    Agent,
    AgentRunResult,
    FunctionToolset,
    ModelMessage,
    RunCancelled,
    UnexpectedModelBehavior,
    UsageLimitExceeded,
    UserContent,
    UserPromptPart,
    capture_run_conversation,
)
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.capabilities import ReinjectSystemPrompt
from pydantic_ai.conversation import Conversation
from pydantic_ai.exceptions import ContentFilterError
from pydantic_core import to_json

from outlive import Run, UsageError
from outlive.adapter import (
    Attempt,
    Durable,
    DurableSettings,
    Finished,
    History,
    LedgerLike,
    Loop,
    Replay,
    Tool,
    ToolPolicies,
    as_ledger,
    at,
    messages_of,
    names_of,
    policy_of,
    store_of,
    values,
)
from outlive_pydantic_ai import seams
from outlive_pydantic_ai.calls import Acting
from outlive_pydantic_ai.guarding import leaves
from outlive_pydantic_ai.history import FRAMEWORK, MESSAGES, Conversing
from outlive_pydantic_ai.outer_capability import output_functions
from outlive_pydantic_ai.recording import REPLIES, USAGE, capture
from outlive_pydantic_ai.speaking import Speaker

_RESULT = TypeAdapter(AgentRunResult[Any])
_PROMPT: TypeAdapter[Any] = TypeAdapter(str | list[UserContent])
_THREAD = "the run's thread is its history"


class DurableAgent(Durable):
    """What `durable` returns, with the methods of [`Durable`][outlive.Durable].

    The input is a string or a list of user content, and `run.output` is an `AgentRunResult`.
    """

    framework = FRAMEWORK
    _final_errors = (UsageLimitExceeded, ContentFilterError, RunCancelled)
    _refused_options: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(["message_history", "conversation", "conversation_id"], _THREAD),
        "user_prompt": "the run's input is its prompt",
        "run_id": "the run's id is the framework's too",
        "deferred_tool_results": "answer the run's waits instead",
        "usage": "a replay would add to it again, so read run.output.usage",
        "cancellation_token": "use ledger.runs.cancel",
    }

    def __init__(
        self,
        agent: AbstractAgent[Any, Any],
        ledger: LedgerLike = None,
        *,
        name: str | None = None,
        keep: Collection[str] = (),
        later: Collection[str] = (),
        **settings: Unpack[DurableSettings],
    ) -> None:
        inner = agent
        while isinstance(inner, WrapperAgent):
            inner = inner.wrapped
        if not isinstance(inner, Agent):
            raise UsageError(f"durable() takes an Agent, or a wrapper of one, not {agent!r}.")
        if not (name := name or agent.name):
            raise UsageError("Runs are found by their agent's name: give Agent or durable a name=.")
        seams.install(DurableAgent)
        super().__init__(as_ledger(ledger), name, **settings)
        self.agent, self.keep, self.later = agent, names_of(keep), names_of(later)

    def _prepare_input(self, input: Any) -> Any:
        try:
            [part] = MESSAGES.dump(MESSAGES.message(_PROMPT.validate_python(input)))["parts"]
        except ValueError as error:
            raise UsageError(f"The input is a text or a list of user content: {error}") from error
        return {"content": part["content"]}

    async def _execute(self, attempt: Attempt, options: dict[str, Any]) -> Finished:
        replay = Replay(attempt, context=options.get("deps"), keep=self.keep)
        history = await History.open(replay, self.framework, MESSAGES)
        earlier = list(history.earlier)
        thread = Conversation(
            messages=earlier, new_message_index=len(earlier), conversation_id=attempt.thread
        )
        if earlier and earlier[0].run_id is None:
            # The framework gives the system prompt to an empty thread only, and never saw this one.
            options = options | {
                "capabilities": [*options.get("capabilities", ()), ReinjectSystemPrompt()]
            }
        [request] = MESSAGES.of_input(attempt.input)
        [prompt] = request.parts
        assert isinstance(prompt, UserPromptPart)

        def so_far() -> list[ModelMessage]:
            now = captured.conversation or thread
            return now.messages[now.new_message_index :]

        items = Conversing([*earlier, request])
        turns = Loop(replay, self.name, REPLIES, history, items=items)
        names = {*self.later, *(name for name, _ in _tools(self.agent, self.policies, set()))}
        speaker = Speaker(turns, items)
        acting = Acting(self.name, attempt.run_id, speaker, self.policies, so_far, names)
        try:
            with (
                capture_run_conversation() as captured,
                seams.wiring(acting, thread),
                at(replay.root),
                self._taking_turns(),
            ):
                given: dict[str, Any] = options | {"conversation": thread, "infer_name": False}
                result = await self.agent.run(prompt.content, **given)
        except Exception as error:
            # The framework ends on an empty request, which would hide the calls that are open.
            await history.save([message for message in so_far() if message.parts])
            if isinstance(error, UnexpectedModelBehavior):
                await turns.discard(error)
            raise
        await replay.finish.aio()
        output, said = result.output, so_far()
        if said and said[-1].kind == "request":  # no request will tell readers of these results
            await replay.speech.aio(said, items)
        stored = {"output": capture(output), "usage": USAGE.dump_python(result.usage, mode="json")}
        shown = to_json(output, bytes_mode="base64", fallback=str).decode()
        text = output if isinstance(output, str) else shown
        return Finished(result, text, stored, also=history.saving(said))

    def _taking_turns(self) -> contextlib.AbstractContextManager[None]:
        """A kept field is stored whole, so no other call's unfinished change may be in it."""
        if not self.keep:
            return contextlib.nullcontext()
        return self.agent.parallel_tool_call_execution_mode("sequential")

    async def _load_output(self, run: Run) -> AgentRunResult[Any]:
        earlier, said = await messages_of(store_of(self.ledger), self.framework, run, MESSAGES)
        thread = {"messages": earlier + said, "new_message_index": len(earlier)}
        ids = {"run_id": run.id, "conversation_id": run.thread}
        output = {"output": values.restore(run.output["output"])}
        return _RESULT.validate_python(run.output | thread | ids | output)


def durable(
    agent: AbstractAgent[Any, Any],
    ledger: LedgerLike = None,
    *,
    name: str | None = None,
    keep: Collection[str] = (),
    later: Collection[str] = (),
    **settings: Unpack[DurableSettings],
) -> DurableAgent:
    """Durable runs of an agent, which is not changed and can still be run by itself.

    Args:
        agent: Its tools, and those of the agents that it runs, are recorded and guarded.
        ledger: Or a path or URL.
        name: By default the agent's.
        keep: Fields of `deps` that tools change, and that must come back whole on replay. The
            calls of a reply then run one at a time, and a value that cannot be stored is an error.
        later: Tools that `effects=` or `read_only=` names, and that only appear during a run.
        **settings: Those of every `durable`. `options(run)` gives keywords of `Agent.run` for each
            attempt, such as `deps`, `model` and `usage_limits`.
    """
    return DurableAgent(agent, ledger, name=name, keep=keep, later=later, **settings)


def _tools(
    agent: AbstractAgent[Any, Any], policies: ToolPolicies, seen: set[int]
) -> Iterator[tuple[str, bool]]:
    """Of its functions, and those of agents that they refer to: the name, and whether it asks."""
    seen.add(id(agent))
    found = [(name, one, False) for name, one in output_functions(agent.output_type).items()]
    for toolset in (leaf for one in agent.toolsets for leaf in leaves(one)):
        if isinstance(toolset, FunctionToolset):
            found += [(n, one.function, one.requires_approval) for n, one in toolset.tools.items()]
    for name, function, asks in found:
        policy = policy_of(function) or Tool([name], [function]).policy(policies)
        yield name, asks or bool(policy and policy.approval)
        if not inspect.isfunction(function := inspect.unwrap(function)):
            continue
        used = inspect.getclosurevars(function)
        for value in (*used.nonlocals.values(), *used.globals.values()):
            if isinstance(value, AbstractAgent) and id(value) not in seen:
                for inner, inner_asks in _tools(value, policies, seen):
                    if policy and inner_asks:
                        raise UsageError(
                            f"{inner!r} needs an approval, and nothing can wait inside an effect. "
                            f"Name {name!r} in read_only=: its agent's tools have their own guards."
                        )
                    yield inner, inner_asks
