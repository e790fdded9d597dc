"""How an agent's run gets Outlive's capabilities, and the check that it still does.

A tool may run any agent, and the framework has no hook for that. So `Agent.iter`, which all the
ways to run one go through, is wrapped for the process. Outside a durable run it changes nothing.
"""

import functools
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager
from contextvars import ContextVar
from typing import Any

from pydantic_ai import Agent, ModelMessage, ModelResponse, TextPart, Tool, ToolCallPart, direct
from pydantic_ai.conversation import Conversation
from pydantic_ai.models.function import AgentInfo, FunctionModel

from outlive import EffectPolicy
from outlive.adapter import Durable, Probe, Seams, current_attempt
from outlive_pydantic_ai.calls import Acting
from outlive_pydantic_ai.engine import OutliveDurability
from outlive_pydantic_ai.guarding import setting
from outlive_pydantic_ai.history import MESSAGES
from outlive_pydantic_ai.metering import metered
from outlive_pydantic_ai.outer_capability import Outermost
from outlive_pydantic_ai.speaking import Speaker

SEAMS = Seams({"pydantic-ai-slim": ("2.82", "2.84")})
SEAMS.need("pydantic_ai.direct:_prepare_model")
_root: ContextVar[tuple[Acting, Conversation] | None] = ContextVar("root", default=None)


def wiring(acting: Acting, thread: Conversation) -> AbstractContextManager[None]:
    """The run that is given `thread` is the durable run's own. Any other is one inside it."""
    return setting(_root, (acting, thread))


@functools.cache
def _wrap_iter() -> None:
    stock = Agent.iter

    def wired(acting: Acting, agent: Agent[Any, Any], prompt: Any, given: dict[str, Any]) -> Any:
        own = Outermost(acting, given.get("output_type") or agent.output_type)
        engine = OutliveDurability(acting, given.get("model"))
        given["capabilities"] = [*(given.get("capabilities") or ()), own, engine]
        return stock(agent, prompt, **given)

    @asynccontextmanager
    async def inner(
        root: Acting, agent: Agent[Any, Any], prompt: Any, given: dict[str, Any]
    ) -> AsyncIterator[Any]:
        name, earlier = agent.name or "agent", list(given.get("message_history") or ())
        last = MESSAGES.message(prompt or "") if prompt or not earlier else earlier.pop()
        traits = [*map(MESSAGES.identify, earlier), given.get("instructions")]
        input, deps = MESSAGES.identify(last), given.get("deps")
        root.speaker.items.admit([*earlier, last])
        async with root.turns.inside(name, input, context=deps, traits=traits) as turns:
            speaker = Speaker(turns, root.speaker.items)
            acting = Acting(name, f"{root.run_id}/{turns.place.name}", speaker, root.policies)
            async with wired(acting, agent, prompt, given) as run:
                yield run

    @functools.wraps(stock)
    def iter(agent: Agent[Any, Any], user_prompt: Any = None, **given: Any) -> Any:
        if (root := _root.get()) is None or root[0].attempt is not current_attempt():
            return stock(agent, user_prompt, **given)
        start = wired if given.get("conversation") is root[1] else inner
        return start(root[0], agent, user_prompt, given)

    Agent.iter = iter  # type: ignore[assignment, method-assign]


@functools.cache
def _wrap_direct() -> None:
    """Code imports the functions of `direct` by name, and all of them get their model here."""
    stock = vars(direct)["_prepare_model"]

    @functools.wraps(stock)
    def prepare(*args: Any, **given: Any) -> Any:
        model, root = stock(*args, **given), _root.get()
        if root is None or root[0].attempt is not current_attempt():
            return model
        return metered(model, root[0].speaker)

    vars(direct)["_prepare_model"] = prepare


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
    _wrap_direct()
