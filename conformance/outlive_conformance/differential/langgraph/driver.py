"""A program builds a graph or an `@entrypoint`, alone or in a `Setup`."""

import uuid
from dataclasses import dataclass, field
from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command

import outlive_langgraph
from outlive import Durable, Ledger
from outlive_conformance.differential.program import THREAD, USER, Program, Stock
from outlive_conformance.differential.world import INPUT_TOKENS, OUTPUT_TOKENS, Step, World

_THREAD = {"configurable": {"thread_id": THREAD, "user_id": USER}}


@dataclass
class Setup:
    graph: Any
    options: dict[str, Any] = field(default_factory=dict)
    """Keywords of `ainvoke`."""


class _Model(BaseChatModel):
    world: Any
    steps: Any
    down: int

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Any, **_: Any) -> Any:
        return self.bind(offered=[convert_to_openai_tool(t)["function"]["name"] for t in tools])

    def _generate(self, messages: list[BaseMessage], *_: Any, **bound: Any) -> ChatResult:
        request = {"tools": bound.get("offered"), "messages": _shown(messages)}
        reply = self.world.reply(self.name, request, self.steps, self.down)
        content, calls = (reply, []) if isinstance(reply, str) else ("", reply)
        message = AIMessage(
            content,
            tool_calls=[{"id": uuid.uuid4().hex, "name": n, "args": dict(a)} for n, a in calls],
            usage_metadata={
                "input_tokens": INPUT_TOKENS,
                "output_tokens": OUTPUT_TOKENS,
                "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
            },
        )
        return ChatResult(generations=[ChatGeneration(message=message)])

    async def _agenerate(self, messages: list[BaseMessage], *_: Any, **bound: Any) -> ChatResult:
        return self._generate(messages, **bound)


def model(world: World, name: str, *steps: Step, down: int = 0) -> BaseChatModel:
    return _Model(name=name, world=world, steps=steps, down=down)


def agent(world: World, name: str, *steps: Step, down: int = 0, **fields: Any) -> Any:
    return create_agent(model(world, name, *steps, down=down), name=name, **fields)


def _shown(value: Any) -> Any:
    if isinstance(value, BaseMessage):
        fields = "content", "name", "tool_calls", "tool_call_id", "status", "artifact"
        shown = {name: getattr(value, name, None) for name in (*fields, "usage_metadata")}
        role = "user" if value.type == "human" else value.type
        return {"role": role} | {name: held for name, held in shown.items() if held}
    if isinstance(value, dict):
        return {key: _shown(held) for key, held in value.items()}
    return [_shown(member) for member in value] if type(value) is list else value


def _setup(built: Any) -> Setup:
    return built if isinstance(built, Setup) else Setup(built)


async def _stored(graph: Any) -> dict[str, Any]:
    state = _shown((await graph.aget_state(_THREAD)).values)
    history = state.pop("messages", None) if isinstance(state, dict) else None
    kept = {f"{item.namespace} {item.key}": item.value for item in await graph.store.asearch(())}
    return {"state": state, "history": history, "store": kept}


class _Stock:
    def __init__(self, setup: Setup, program: Program) -> None:
        self._graph = setup.graph.copy({"checkpointer": InMemorySaver(), "store": InMemoryStore()})
        self._options = setup.options | {"config": setup.options.get("config", {}) | _THREAD}
        self._program = program

    async def run(self, input: Any) -> Any:
        if isinstance(input, str) and "messages" in self._graph.channels:
            input = {"messages": [("user", input)]}
        while True:
            result = await self._graph.ainvoke(input, **self._options)
            if isinstance(result, dict) and (asked := result.get("__interrupt__")):
                input = Command(resume={one.id: self._answer(one.value) for one in asked})
            elif (await self._graph.aget_state(_THREAD)).next:  # a breakpoint
                input = None
            else:
                return result

    def _answer(self, asked: Any) -> Any:
        if isinstance(asked, dict) and "action_requests" in asked:
            return {"decisions": [{"type": "approve"} for _ in asked["action_requests"]]}
        return self._program.answer

    async def stored(self) -> dict[str, Any]:
        return await _stored(self._graph)


class Driver:
    def stock(self, built: Any, program: Program) -> Stock:
        return _Stock(_setup(built), program)

    def durable(self, built: Any, ledger: Ledger, **settings: Any) -> Durable:
        setup = _setup(built)
        return outlive_langgraph.durable(
            setup.graph, ledger, name="shop", options=lambda run: setup.options, **settings
        )

    async def stored(self, agent: Any, program: Program) -> dict[str, Any]:
        return await _stored(agent.graph)

    def result(self, result: Any, program: Program) -> dict[str, Any]:
        return {"output": _shown(result)}
