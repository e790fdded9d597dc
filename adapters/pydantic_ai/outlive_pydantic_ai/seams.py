"""How an agent's run gets Outlive's capabilities, and the check that it still does.

A tool may run any agent, and the framework has no hook for that. So `Agent.iter`, which all the
ways to run one go through, is wrapped for the process. Outside a durable run it changes nothing.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from pydantic_ai import Agent, ModelMessage, ModelResponse, TextPart, Tool, ToolCallPart
from pydantic_ai.conversation import Conversation
from pydantic_ai.models.function import AgentInfo, FunctionModel

from outlive import EffectPolicy
from outlive.adapter import Durable, Loop, Probe, Seams, current_attempt
from outlive_pydantic_ai.calls import Acting
from outlive_pydantic_ai.engine import OutliveDurability
from outlive_pydantic_ai.guarding import setting
from outlive_pydantic_ai.history import MESSAGES
from outlive_pydantic_ai.recording import REPLIES
from outlive_pydantic_ai.surrounding import Outermost

SEAMS = Seams({"pydantic-ai-slim": ("2.82", "2.84")})
_root: ContextVar[tuple[Acting, Conversation] | None] = ContextVar("root", default=None)


def wiring(acting: Acting, thread: Conversation) -> AbstractContextManager[None]:
    """The run that is given `thread` is the durable run's own. Any other is one inside it."""
    return setting(_root, (acting, thread))


@functools.cache
def _wrap_iter() -> None:
    stock = Agent.iter

    @functools.wraps(stock)
    def iter(agent: Agent[Any, Any], user_prompt: Any = None, **given: Any) -> Any:
        if (root := _root.get()) is not None and root[0].attempt is current_attempt():
            acting, thread = root
            if given.get("conversation") is not thread:
                name, prompt = agent.name or "agent", MESSAGES.message(user_prompt or "")
                turns = Loop.inside(acting.turns.replay, name, REPLIES, MESSAGES.identify(prompt))
                acting = Acting(name, f"{acting.run_id}/{turns.place.name}", turns, acting.policies)
            own = Outermost(acting, given.get("output_type") or agent.output_type)
            engine = OutliveDurability(acting, given.get("model"))
            given["capabilities"] = [*(given.get("capabilities") or ()), own, engine]
        return stock(agent, user_prompt, **given)

    Agent.iter = iter  # type: ignore[assignment, method-assign]


def install(durable: Callable[..., Durable]) -> None:
    def probe(p: Probe) -> Durable:
        asked, paid = p.mark("Agent.iter"), p.mark("get_wrapper_toolset", guarded=True)

        def script(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
            if len(messages) == 1:
                asked()
            due: list[Any] = [ToolCallPart("pay"), ToolCallPart("pause"), TextPart("Done.")]
            return ModelResponse([due[len(messages) // 2]])

        tools: list[Tool[Any]] = [Tool(paid, name="pay"), Tool(p.pause, name="pause")]
        agent = Agent(FunctionModel(script), name="probe", tools=tools)
        return durable(agent, p.ledger, effects={"pay": EffectPolicy()})

    _wrap_iter()
    SEAMS.check(probe)
