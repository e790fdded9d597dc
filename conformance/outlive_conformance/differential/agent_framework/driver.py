"""A program builds an `Agent`, alone or in a `Setup`, or a `Workflow`."""

import dataclasses
import json
import uuid
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from agent_framework import (
    Agent,
    AgentResponse,
    AgentSession,
    BaseChatClient,
    ChatMiddlewareLayer,
    ChatResponse,
    ChatResponseUpdate,
    Content,
    FunctionInvocationLayer,
    InMemoryHistoryProvider,
    Message,
    Workflow,
    WorkflowEvent,
    WorkflowRunResult,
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


class _StockWorkflow:
    def __init__(self, workflow: Workflow, program: Program) -> None:
        self._workflow, self._answer = workflow, program.answer

    async def run(self, input: Any) -> Any:
        result = await self._workflow.run(input)
        events = list(result)
        while requests := result.get_request_info_events():
            responses = {one.request_id: self._reply_to(one) for one in requests}
            result = await self._workflow.run(responses=responses)
            events += result
        events = [event for event in events if event.type != "request_info"]
        return WorkflowRunResult(events, result.status_timeline())

    def _reply_to(self, request: WorkflowEvent[Any]) -> Any:
        wanted = request.response_type
        if wanted == list[Message]:
            return [Message("user", [self._answer])]
        is_review = dataclasses.is_dataclass(wanted) and self._answer == []
        return wanted([]) if is_review else self._answer

    async def stored(self) -> dict[str, Any]:
        return {}


def _workflow_result(result: WorkflowRunResult, program: Program) -> dict[str, Any]:
    def said(outputs: list[Any]) -> list[Any]:
        return [shown(one.messages) if isinstance(one, AgentResponse) else one for one in outputs]

    events = [f"{event.type} {event.executor_id} {event.iteration}" for event in result]
    return {
        "output": said(result.get_outputs()),
        "intermediate": said(result.get_intermediate_outputs()),
        "events": sorted(events) if program.concurrent else events,
        "status": result.get_final_state().value,
    }


class Driver:
    def stock(self, built: Any, program: Program) -> Stock:
        if isinstance(built, Workflow):
            return _StockWorkflow(built, program)
        return _Stock(_setup(built), program)

    def durable(self, built: Any, ledger: Ledger, **settings: Any) -> Durable:
        if isinstance(built, Workflow):
            return outlive_agent_framework.durable(built, ledger, **settings)
        setup = _setup(built)
        return outlive_agent_framework.durable(
            setup.agent, ledger, options=lambda run: setup.options, **settings
        )

    async def stored(self, agent: Any, program: Program) -> dict[str, Any]:
        if isinstance(agent, outlive_agent_framework.DurableWorkflow):
            return {}
        session = await outlive_agent_framework.OutliveSessionStore(agent.ledger).get(THREAD)
        history = outlive_agent_framework.OutliveHistoryProvider(agent.ledger, user=USER)
        return _stored(session.state if session else {}, await history.get_messages(THREAD))

    def result(self, result: Any, program: Program) -> dict[str, Any]:
        if isinstance(result, WorkflowRunResult):
            return _workflow_result(result, program)
        return {
            "output": {"text": result.text, "value": result.value},
            "messages": shown(result.messages),
            "framework-usage": result.usage_details,
        }
