"""Microsoft Agent Framework: an `Agent`. Its stock backend is its history and session files."""

import contextlib
import json
import warnings
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import agent_framework as af

import outlive_agent_framework
from outlive import Durable, Ledger
from outlive.runs.failures import describe
from outlive_conformance.harnesses import USED, ToolErrors
from outlive_conformance.protocol import (
    Blueprint,
    Call,
    Envelope,
    Message,
    Native,
    NotApplicable,
    Outcome,
)


class _Model(af.FunctionInvocationLayer[Any], af.ChatMiddlewareLayer[Any], af.BaseChatClient[Any]):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self._ask, self._pieces = blueprint.model, blueprint.pieces

    def _inner_get_response(
        self, *, messages: Sequence[af.Message], stream: bool, options: Mapping[str, Any], **_: Any
    ) -> Any:
        async def whole() -> af.ChatResponse:
            instructions = Message("system", options.get("instructions") or "")
            reply = await self._ask([instructions, *_messages(messages)])
            calls = [
                af.Content.from_function_call(call.id, call.tool, arguments=json.dumps(call.args))
                for call in reply.calls
            ]
            usage = af.UsageDetails(
                input_token_count=USED.input_tokens,
                output_token_count=USED.output_tokens,
                cache_read_input_token_count=USED.cached_tokens,
                reasoning_output_token_count=USED.reasoning_tokens,
            )
            said = af.Message("assistant", calls or [reply.text])
            return af.ChatResponse(messages=said, usage_details=usage)

        async def updates() -> AsyncIterator[af.ChatResponseUpdate]:
            for update in (await whole()).to_updates():
                for text in (one.text for one in update.contents if one.text):
                    async for piece in self._pieces(text):
                        said = [af.Content.from_text(piece)]
                        yield af.ChatResponseUpdate(contents=said, role="assistant")
                update.contents = [one for one in update.contents if not one.text]
                yield update

        return self._build_response_stream(updates()) if stream else whole()


def _messages(messages: Iterable[af.Message]) -> list[Message]:
    """Requests for approval, and their answers, are no part of the conversation."""
    roles: dict[str, Any] = {"user": "user", "assistant": "model"}
    found = []
    for message in messages:
        calls = tuple(
            Call(str(content.call_id), str(content.name), content.parse_arguments() or {})
            for content in message.contents
            if content.type == "function_call"
        )
        found += [
            Message("tool", str(content.result), answers=content.call_id)
            for content in message.contents
            if content.type == "function_result"
        ]
        if calls or any(content.type == "text" for content in message.contents):
            found.append(Message(roles.get(message.role, "system"), message.text, calls))
    return found


@af.function_middleware
async def _failing(context: af.FunctionInvocationContext, call_next: Any) -> None:
    """The framework tells the model of any other exception."""
    try:
        await call_next()
    except (af.MiddlewareTermination, af.MiddlewareFailure):
        raise
    except Exception as error:
        raise af.MiddlewareFailure(describe(error)) from error


def _agent(
    blueprint: Blueprint,
    history: af.HistoryProvider | None = None,
    agents: Sequence[Blueprint] = (),
    tool_errors: ToolErrors = None,
) -> af.Agent[Any]:
    tools: list[Any] = [
        af.tool(tool, approval_mode="always_require")
        if tool.__name__ in blueprint.needs_approval
        else af.tool(tool)
        for tool in blueprint.tools
    ]
    tools += [
        _agent(inner, None, (), tool_errors).as_tool(
            description="Hand a request to another agent.", arg_name="request"
        )
        for inner in agents
    ]
    tools += outlive_agent_framework.plan_tools if blueprint.plan else []
    tools += outlive_agent_framework.memory_tools if blueprint.memory else []
    model = _Model(blueprint)
    model.function_invocation_configuration["include_detailed_errors"] = tool_errors == "tell"
    return af.Agent(
        model,
        name=blueprint.name,
        tools=tools,
        context_providers=[history] if history else None,
        middleware=[_failing] if tool_errors == "raise" else None,
    )


class AgentFramework:
    def durable(
        self,
        blueprint: Blueprint,
        ledger: Ledger,
        *,
        agents: Sequence[Blueprint] = (),
        tool_errors: ToolErrors = None,
        **settings: Any,
    ) -> Durable:
        agent = _agent(blueprint, None, agents, tool_errors)
        return outlive_agent_framework.durable(agent, ledger, name=blueprint.name, **settings)

    def stock(self, blueprint: Blueprint, agent: Any) -> Native:
        history = outlive_agent_framework.OutliveHistoryProvider(agent.ledger)
        return _Native(
            blueprint, history, outlive_agent_framework.OutliveSessionStore(agent.ledger)
        )

    async def history(self, agent: Any, thread: str, user: str) -> list[Message]:
        provider = outlive_agent_framework.OutliveHistoryProvider(agent.ledger, user=user)
        return _messages(await provider.get_messages(thread))

    @contextlib.asynccontextmanager
    async def native(
        self, blueprint: Blueprint, backend: str, folder: Path
    ) -> AsyncIterator[Native]:
        with warnings.catch_warnings(action="ignore"):  # the stores say that they are experimental
            if backend == "memory":
                native = _Native(blueprint, af.InMemoryHistoryProvider(), af.SessionStore())
            elif backend == "stock":
                history = af.FileHistoryProvider(folder / "history")
                native = _Native(blueprint, history, af.FileSessionStore(folder / "sessions"))
            else:
                raise NotApplicable(f"Agent Framework has no backend {backend!r}.")
        yield native


class _Native:
    def __init__(self, blueprint: Blueprint, history: af.HistoryProvider, sessions: Any) -> None:
        self._agent = _agent(blueprint, history)
        self._history, self._sessions = history, sessions

    async def send(self, message: Envelope) -> Outcome:
        return await self._run(message, message.text)

    async def resume(self, message: Envelope) -> Outcome:
        """An agent stores its messages as it ends, so a run that did not is sent again."""
        return await self.send(message)

    async def decide(self, message: Envelope, approved: bool) -> Outcome:
        session = await self._session(message.thread, message.user)
        answers = [
            asked.to_function_approval_response(approved)
            for asked in session.state["asked"].contents
        ]
        return await self._run(message, af.Message("user", answers))

    async def history(self, thread: str, user: str) -> list[Message]:
        state = (await self._session(thread, user)).state.get(self._history.source_id, {})
        return _messages(await self._history.get_messages(thread, state=state))

    async def _session(self, thread: str, user: str) -> af.AgentSession:
        session = await self._sessions.get(thread) or af.AgentSession(session_id=thread)
        session.state["user_id"] = user
        return session

    async def _run(self, message: Envelope, input: str | af.Message) -> Outcome:
        session = await self._session(message.thread, message.user)
        response = await self._agent.run(input, session=session)
        session.state["asked"] = af.Message("assistant", response.user_input_requests)
        await self._sessions.set(message.thread, session)
        if response.user_input_requests:
            return Outcome("waiting", "approval")
        return Outcome("completed", text=response.text)
