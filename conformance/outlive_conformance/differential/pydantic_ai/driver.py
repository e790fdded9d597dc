"""A program builds an `Agent`, alone or in a `Setup`.

On stock, a handler answers the framework's pauses inside the run, and the conversation is kept in
the framework's in-memory store.
"""

import uuid
from dataclasses import dataclass, field
from typing import Any

import pydantic_ai
from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    DeferredToolResults,
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelResponse,
    RequestUsage,
    RunContext,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    capture_run_conversation,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.conversation import Conversation
from pydantic_ai.conversation_store import InMemoryConversationStore
from pydantic_ai.models.function import AgentInfo, FunctionModel

import outlive_pydantic_ai
from outlive import Durable, Ledger
from outlive_conformance.differential.program import THREAD, USER, Program, Stock
from outlive_conformance.differential.world import INPUT_TOKENS, OUTPUT_TOKENS, Step, World

pydantic_ai.BANNER_ENABLED = False  # it would ask the internet for the latest release
_FIELDS = ("part_kind", "content", "tool_name", "tool_call_id", "args", "outcome", "metadata")


@dataclass
class Setup:
    agent: Agent[Any, Any]
    options: dict[str, Any] = field(default_factory=dict)
    """Keywords of `Agent.run`."""


def model(world: World, name: str, *steps: Step, down: int = 0) -> FunctionModel:
    async def respond(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
        request = {
            "system": info.instructions,
            "tools": [tool.name for tool in (*info.function_tools, *info.output_tools)],
            "settings": info.model_settings,
            "messages": _parts(messages),
        }
        reply = world.reply(name, request, steps, down)
        parts: list[Any] = (
            [TextPart(reply)]
            if isinstance(reply, str)
            else [ToolCallPart(tool, args, uuid.uuid4().hex) for tool, args in reply]
        )
        usage = RequestUsage(input_tokens=INPUT_TOKENS, output_tokens=OUTPUT_TOKENS)
        return ModelResponse(parts, usage=usage)

    return FunctionModel(respond, model_name=name)


def agent(world: World, name: str, *steps: Step, **fields: Any) -> Agent[Any, Any]:
    return Agent(model(world, name, *steps), name=name, **fields)


def _parts(messages: list[ModelMessage]) -> list[dict[str, Any]]:
    """As a provider gets them, which is also how a store keeps them: as JSON."""
    roles = {"request": "user", "response": "model"}
    return [
        {"role": roles[message["kind"]]} | {name: part.get(name) for name in _FIELDS}
        for message in ModelMessagesTypeAdapter.dump_python(messages, mode="json")
        for part in message["parts"]
    ]


def _setup(built: Any) -> Setup:
    return built if isinstance(built, Setup) else Setup(built)


class _Stock:
    def __init__(self, setup: Setup, answer: Any) -> None:
        self._setup, self._answer, self._store = setup, answer, InMemoryConversationStore()

    def _agree(self, ctx: RunContext[Any], asked: DeferredToolRequests) -> DeferredToolResults:
        answers = {call.tool_call_id: self._answer for call in asked.calls}
        return asked.build_results(approve_all=True, calls=answers)

    async def _load(self) -> Conversation:
        stored = await self._store.load(THREAD) or Conversation(conversation_id=THREAD)
        stored.usage = type(stored.usage)()  # limits are a run's, as with `message_history=`
        return stored

    async def run(self, input: Any) -> Any:
        with capture_run_conversation() as captured:
            try:
                return await self._setup.agent.run(
                    input,
                    conversation=await self._load(),
                    capabilities=[HandleDeferredToolCalls(self._agree)],
                    **self._setup.options,
                )
            finally:
                if captured.conversation is not None:
                    await self._store.save(captured.conversation)

    async def stored(self) -> dict[str, Any]:
        history = _parts((await self._load()).messages)
        return {"history": history}


class Driver:
    def stock(self, built: Any, program: Program) -> Stock:
        return _Stock(_setup(built), program.answer)

    def durable(self, built: Any, ledger: Ledger, **settings: Any) -> Durable:
        setup = _setup(built)
        return outlive_pydantic_ai.durable(
            setup.agent, ledger, options=lambda run: setup.options, **settings
        )

    async def stored(self, agent: Any, program: Program) -> dict[str, Any]:
        history = outlive_pydantic_ai.OutliveHistory(THREAD, agent.ledger, user=USER)
        return {"history": _parts(await history.messages())}

    def result(self, result: Any, program: Program) -> dict[str, Any]:
        parts = [part for message in result.new_messages() for part in message.parts]
        usage = result.usage
        return {
            "output": result.output,
            "results": [[p.content, p.metadata] for p in parts if isinstance(p, ToolReturnPart)],
            "own-usage": [usage.requests, usage.tool_calls, usage.total_tokens],
        }
