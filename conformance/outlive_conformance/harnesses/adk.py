"""Google ADK: an `LlmAgent`. Its stock backend is `DatabaseSessionService`, with resumability."""

import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from pathlib import Path
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.apps import App, ResumabilityConfig
from google.adk.events import Event
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.runners import Runner
from google.adk.sessions import BaseSessionService, InMemorySessionService
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.function_tool import FunctionTool
from google.genai import types

import outlive_adk
from outlive import Durable, Ledger
from outlive_conformance import protocol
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
from outlive_conformance.scenario import ON_DBOS

_CONFIRMATION = "adk_request_confirmation"


class _Model(BaseLlm):
    ask: Any
    pieces: Any = protocol.whole

    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        system = Message("system", str(llm_request.config.system_instruction or ""))
        reply = await self.ask([system, *_messages(llm_request.contents)])
        if stream and reply.text:
            async for piece in self.pieces(reply.text):
                yield LlmResponse(content=types.ModelContent(piece), partial=True)
        parts = [
            types.Part(function_call=types.FunctionCall(id=c.id, name=c.tool, args=c.args))
            for c in reply.calls
        ]
        yield LlmResponse(
            content=types.Content(role="model", parts=parts or [types.Part(text=reply.text)]),
            usage_metadata=types.GenerateContentResponseUsageMetadata(
                prompt_token_count=USED.input_tokens,
                candidates_token_count=USED.output_tokens - USED.reasoning_tokens,
                cached_content_token_count=USED.cached_tokens,
                thoughts_token_count=USED.reasoning_tokens,
                total_token_count=USED.input_tokens + USED.output_tokens,
            ),
        )


def _text(response: dict[str, Any]) -> str:
    """ADK's results are dicts, also where a tool has given a plain text."""
    plain = response.get("result", response.get("error")) if len(response) == 1 else None
    return plain if isinstance(plain, str) else json.dumps(response, default=dict)


def _messages(contents: Iterable[types.Content]) -> list[Message]:
    messages = []
    for content in contents:
        parts = content.parts or []
        text = "".join(part.text or "" for part in parts)
        calls = tuple(
            Call(call.id or "", call.name or "", call.args or {})
            for call in (part.function_call for part in parts)
            if call and call.name != _CONFIRMATION
        )
        messages += [
            Message("tool", _text(result.response or {}), answers=result.id)
            for result in (part.function_response for part in parts)
            if result and result.name != _CONFIRMATION
        ]
        if text or calls:
            messages.append(Message("model" if content.role == "model" else "user", text, calls))
    return messages


def _tell(error: Exception, **_: Any) -> dict[str, str]:
    return {"error": str(error)}


def _agent(
    blueprint: Blueprint, agents: Sequence[Blueprint] = (), tool_errors: ToolErrors = None
) -> LlmAgent:
    tools: list[Any] = [
        FunctionTool(tool, require_confirmation=tool.__name__ in blueprint.needs_approval)
        for tool in blueprint.tools
    ]
    tools += [AgentTool(_agent(inner, (), tool_errors)) for inner in agents]
    tools += outlive_adk.plan_tools if blueprint.plan else []
    tools += outlive_adk.memory_tools if blueprint.memory else []
    model = _Model(model="scripted", ask=blueprint.model, pieces=blueprint.pieces)
    on_error: Any = _tell if tool_errors == "tell" else None
    return LlmAgent(name=blueprint.name, model=model, tools=tools, on_tool_error_callback=on_error)


async def _events(sessions: BaseSessionService, app: str, thread: str, user: str) -> list[Event]:
    session = await sessions.get_session(app_name=app, user_id=user, session_id=thread)
    return session.events if session else []


def _transcript(events: Iterable[Event]) -> list[Message]:
    # While a call waits for its confirmation, ADK stores a placeholder as its result.
    said = (event for event in events if not event.actions.requested_tool_confirmations)
    return _messages(event.content for event in said if event.content)


class Adk:
    def durable(
        self,
        blueprint: Blueprint,
        ledger: Ledger,
        *,
        agents: Sequence[Blueprint] = (),
        tool_errors: ToolErrors = None,
        **settings: Any,
    ) -> Durable:
        agent = _agent(blueprint, agents, tool_errors)
        return outlive_adk.durable(agent, ledger, name=blueprint.name, **settings)

    def stock(self, blueprint: Blueprint, agent: Any) -> Native:
        return _Native(blueprint, outlive_adk.OutliveSessionService(agent.ledger), agent.app.name)

    async def history(self, agent: Any, thread: str, user: str) -> list[Message]:
        sessions = outlive_adk.OutliveSessionService(agent.ledger)
        return _transcript(await _events(sessions, agent.app.name, thread, user))

    @contextlib.asynccontextmanager
    async def native(
        self, blueprint: Blueprint, backend: str, folder: Path
    ) -> AsyncIterator[Native]:
        if backend == "memory":
            yield _Native(blueprint, InMemorySessionService())
        elif backend == "stock":
            from google.adk.sessions import DatabaseSessionService

            async with DatabaseSessionService(f"sqlite+aiosqlite:///{folder}/adk.db") as sessions:
                yield _Native(blueprint, sessions)
        elif backend in ON_DBOS:
            from outlive_conformance.harnesses import on_dbos

            async with on_dbos.launched(blueprint, folder, _turn_on_dbos) as native:
                yield native
        else:
            raise NotApplicable(f"ADK has no backend {backend!r}.")


async def _turn_on_dbos(blueprint: Blueprint, text: str) -> list[Message]:
    from dbos_google_adk import DBOSPlugin  # type: ignore[import-untyped]

    sessions, name = InMemorySessionService(), blueprint.name
    app = App(name=name, root_agent=_agent(blueprint), plugins=[DBOSPlugin()])
    runner = Runner(app=app, session_service=sessions, auto_create_session=True)
    said = types.UserContent(text)
    try:
        async for _ in runner.run_async(user_id=name, session_id=name, new_message=said):
            pass
    except RuntimeError as error:  # ADK wraps a plugin's error, and the model is called in one
        raise (error.__cause__ or error) from None
    return _transcript(await _events(sessions, name, name, name))


class _Native:
    def __init__(self, blueprint: Blueprint, sessions: BaseSessionService, name: str = "") -> None:
        self._name, self._sessions = name or blueprint.name, sessions
        resumable = ResumabilityConfig(is_resumable=True)
        app = App(name=self._name, root_agent=_agent(blueprint), resumability_config=resumable)
        self._runner = Runner(app=app, session_service=sessions, auto_create_session=True)

    async def send(self, message: Envelope) -> Outcome:
        return await self._run(message, types.Part(text=message.text))

    async def resume(self, message: Envelope) -> Outcome:
        return await self._run(message, None)

    async def decide(self, message: Envelope, approved: bool) -> Outcome:
        events = await _events(self._sessions, self._name, message.thread, message.user)
        asked = [
            c for event in events for c in event.get_function_calls() if c.name == _CONFIRMATION
        ]
        if not asked:
            raise LookupError("No approval is waiting.")
        answer = types.FunctionResponse(
            id=asked[0].id, name=_CONFIRMATION, response={"confirmed": approved}
        )
        return await self._run(message, types.Part(function_response=answer))

    async def history(self, thread: str, user: str) -> list[Message]:
        return _transcript(await _events(self._sessions, self._name, thread, user))

    async def _run(self, message: Envelope, part: types.Part | None) -> Outcome:
        waiting = False
        async for event in self._runner.run_async(
            user_id=message.user,
            session_id=message.thread,
            invocation_id=message.run_id,
            new_message=types.Content(role="user", parts=[part]) if part else None,
        ):
            waiting |= bool(event.long_running_tool_ids)
        if waiting:
            return Outcome("waiting", "approval")
        said = await self.history(message.thread, message.user)
        return Outcome("completed", text=said[-1].text)
