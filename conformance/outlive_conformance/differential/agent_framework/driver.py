"""A program builds an `Agent`, alone or in a `Setup`."""

import json
import uuid
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from agent_framework import (
    Agent,
    AgentSession,
    BaseChatClient,
    ChatMiddlewareLayer,
    ChatResponse,
    ChatResponseUpdate,
    Content,
    FunctionInvocationLayer,
    InMemoryHistoryProvider,
    Message,
)

import outlive_agent_framework
from outlive import Durable, Ledger
from outlive_conformance.differential.program import THREAD, USER, Program, Stock
from outlive_conformance.differential.world import INPUT_TOKENS, OUTPUT_TOKENS, Step, World

_HISTORY = InMemoryHistoryProvider.DEFAULT_SOURCE_ID


@dataclass
class Setup:
    agent: Agent[Any]
    options: dict[str, Any] = field(default_factory=dict)
    """Keywords of `Agent.run`."""


class Client(FunctionInvocationLayer[Any], ChatMiddlewareLayer[Any], BaseChatClient[Any]):
    def __init__(self, world: World, name: str, *steps: Step, down: int = 0, **rest: Any) -> None:
        super().__init__(**rest)
        self._world, self._name, self._steps, self._down = world, name, steps, down

    def _inner_get_response(
        self, *, messages: Sequence[Message], stream: bool, options: Mapping[str, Any], **_: Any
    ) -> Any:
        async def updates() -> AsyncIterator[ChatResponseUpdate]:
            for update in (await self._reply(messages, options)).to_updates():
                yield update

        if not stream:
            return self._reply(messages, options)
        return self._build_response_stream(
            updates(), response_format=options.get("response_format")
        )

    async def _reply(self, messages: Sequence[Message], options: Mapping[str, Any]) -> Any:
        request = {
            "system": options.get("instructions"),
            "tools": [tool.name for tool in options.get("tools") or ()],
            "tool_choice": options.get("tool_choice"),
            "messages": shown(messages),
        }
        reply = self._world.reply(self._name, request, self._steps, self._down)
        contents = [
            Content.from_text(one)
            if isinstance(one, str)
            else Content.from_function_call(uuid.uuid4().hex, one[0], arguments=json.dumps(one[1]))
            for one in ([reply] if isinstance(reply, str) else reply)
        ]
        return ChatResponse(
            messages=[Message("assistant", contents)],
            usage_details={"input_token_count": INPUT_TOKENS, "output_token_count": OUTPUT_TOKENS},
            response_format=options.get("response_format"),
        )


def agent(world: World, name: str, *steps: Step, down: int = 0, **fields: Any) -> Agent[Any]:
    return Agent(Client(world, name, *steps, down=down), name=name, **fields)


def shown(messages: Iterable[Message]) -> list[dict[str, Any]]:
    def content(one: Content) -> dict[str, Any]:
        names = "type", "text", "call_id", "name", "arguments", "result", "exception", "approved"
        return {name: value for name in names if (value := getattr(one, name)) is not None}

    return [
        {"role": message.role, "contents": [content(one) for one in message.contents]}
        | ({"excluded": True} if message.additional_properties.get("_excluded") else {})
        for message in messages
    ]


def _setup(built: Any) -> Setup:
    return built if isinstance(built, Setup) else Setup(built)


def _stored(state: Mapping[str, Any], history: Iterable[Message]) -> dict[str, Any]:
    """The framework's notes on approvals and budgets hold random ids and clock readings."""
    own = {k: v for k, v in state.items() if k not in (_HISTORY, "tool_approval") and k[0] != "_"}
    return {"state": own, "history": shown(history)}


class _Stock:
    def __init__(self, setup: Setup, program: Program) -> None:
        self._setup, self._answer = setup, program.answer
        self._session = AgentSession(session_id=THREAD)

    async def run(self, input: Any) -> Any:
        while True:
            response = await self._setup.agent.run(
                input, session=self._session, **self._setup.options
            )
            if not response.user_input_requests:
                return response
            input = [self._reply_to(request) for request in response.user_input_requests]

    def _reply_to(self, request: Content) -> Message:
        if request.type == "function_approval_request":
            return Message("user", [request.to_function_approval_response(True)])
        result = Content.from_function_result(request.call_id or "", result=self._answer)
        return Message("tool", [result])

    async def stored(self) -> dict[str, Any]:
        state = self._session.state
        return _stored(state, state.get(_HISTORY, {}).get("messages", ()))


class Driver:
    def stock(self, built: Any, program: Program) -> Stock:
        return _Stock(_setup(built), program)

    def durable(self, built: Any, ledger: Ledger, **settings: Any) -> Durable:
        setup = _setup(built)
        return outlive_agent_framework.durable(
            setup.agent, ledger, options=lambda run: setup.options, **settings
        )

    async def stored(self, agent: Any, program: Program) -> dict[str, Any]:
        session = await outlive_agent_framework.OutliveSessionStore(agent.ledger).get(THREAD)
        history = outlive_agent_framework.OutliveHistoryProvider(agent.ledger, user=USER)
        return _stored(session.state if session else {}, await history.get_messages(THREAD))

    def result(self, result: Any, program: Program) -> dict[str, Any]:
        return {
            "output": {"text": result.text, "value": result.value},
            "messages": shown(result.messages),
            "framework-usage": result.usage_details,
        }
