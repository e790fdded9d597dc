"""The OpenAI Agents SDK: an `Agent`. Its stock backend is `SQLiteSession`, with saved states."""

import contextlib
import json
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from agents import (
    Agent,
    Model,
    ModelResponse,
    Runner,
    RunState,
    SQLiteSession,
    Usage,
    function_tool,
)
from agents.testing import assistant_message, function_call
from openai.types.responses import Response, ResponseCompletedEvent, ResponseTextDeltaEvent
from openai.types.responses.response_usage import InputTokensDetails, OutputTokensDetails
from pydantic import BaseModel

import outlive_openai_agents
from outlive import Durable, Ledger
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

_USED: dict[str, Any] = {
    "input_tokens": USED.input_tokens,
    "output_tokens": USED.output_tokens,
    "total_tokens": USED.input_tokens + USED.output_tokens,
    "input_tokens_details": InputTokensDetails.construct(
        cached_tokens=USED.cached_tokens, cache_write_tokens=0
    ),
    "output_tokens_details": OutputTokensDetails(reasoning_tokens=USED.reasoning_tokens),
}


class _Model(Model):
    def __init__(self, blueprint: Blueprint) -> None:
        self._ask, self._pieces = blueprint.model, blueprint.pieces

    async def get_response(
        self, system_instructions: str | None, input: Any, *_: Any, **__: Any
    ) -> ModelResponse:
        items = [{"role": "user", "content": input}] if isinstance(input, str) else input
        reply = await self._ask([Message("system", system_instructions or ""), *_messages(items)])
        calls = [function_call(c.tool, c.args, call_id=c.id) for c in reply.calls]
        output = calls or [assistant_message(reply.text)]
        return ModelResponse(output=output, usage=Usage(requests=1, **_USED), response_id=None)

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        output = (await self.get_response(*args, **kwargs)).output
        for text in (part.text for item in output for part in getattr(item, "content", ())):
            async for piece in self._pieces(text):
                yield ResponseTextDeltaEvent.construct(
                    type="response.output_text.delta", delta=piece
                )
        response = Response.construct(id="scripted", status="completed", output=output, usage=_USED)
        yield ResponseCompletedEvent(
            type="response.completed", sequence_number=0, response=response
        )


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def _messages(items: Iterable[Any]) -> list[Message]:
    roles: dict[str, Any] = {"user": "user", "assistant": "model"}
    messages: list[Message] = []
    for item in items:
        if item.get("type") == "function_call":
            call = Call(item["call_id"], item["name"], json.loads(item["arguments"]))
            reply = messages.pop() if messages and messages[-1].calls else Message("model")
            messages.append(replace(reply, calls=(*reply.calls, call)))
        elif item.get("type") == "function_call_output":
            messages.append(Message("tool", _text(item["output"]), answers=item["call_id"]))
        elif "role" in item:
            messages.append(Message(roles.get(item["role"], "system"), _text(item["content"])))
    return messages


class _Request(BaseModel):
    request: str


def _agent(
    blueprint: Blueprint, agents: Sequence[Blueprint] = (), tool_errors: ToolErrors = None
) -> Agent[Any]:
    errors: dict[str, Any] = {"failure_error_function": None} if tool_errors == "raise" else {}
    tools: list[Any] = [
        function_tool(tool, needs_approval=tool.__name__ in blueprint.needs_approval, **errors)
        for tool in blueprint.tools
    ]
    tools += [
        _agent(inner, (), tool_errors).as_tool(
            inner.name,
            "Hand a request to another agent.",
            parameters=_Request,
            input_builder=lambda options: options["params"]["request"],
            **errors,
        )
        for inner in agents
    ]
    tools += outlive_openai_agents.plan_tools if blueprint.plan else []
    tools += outlive_openai_agents.memory_tools if blueprint.memory else []
    return Agent(name=blueprint.name, model=_Model(blueprint), tools=tools)


class OpenAiAgents:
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
        return outlive_openai_agents.durable(agent, ledger, name=blueprint.name, **settings)

    def stock(self, blueprint: Blueprint, agent: Any) -> Native:
        return _Native(_agent(blueprint), None, agent.ledger)

    async def history(self, agent: Any, thread: str, user: str) -> list[Message]:
        session = outlive_openai_agents.OutliveSession(thread, agent.ledger, user=user)
        return _messages(await session.get_items())

    @contextlib.asynccontextmanager
    async def native(
        self, blueprint: Blueprint, backend: str, folder: Path
    ) -> AsyncIterator[Native]:
        if backend in ("memory", "stock"):
            native = _Native(_agent(blueprint), folder if backend == "stock" else None)
            yield native
            for session in native.sessions.values():
                session.close()
        elif backend in ON_DBOS:
            from outlive_conformance.harnesses import on_dbos

            async with on_dbos.launched(blueprint, folder, _turn_on_dbos) as peer:
                yield peer
        else:
            raise NotApplicable(f"The OpenAI Agents SDK has no backend {backend!r}.")


async def _turn_on_dbos(blueprint: Blueprint, text: str) -> list[Message]:
    from dbos_openai_agents import DBOSRunner  # type: ignore[import-untyped]

    return _messages((await DBOSRunner.run(_agent(blueprint), text)).to_input_list())


class _Native:
    def __init__(
        self, agent: Agent[Any], folder: Path | None, ledger: Ledger | None = None
    ) -> None:
        self._agent, self._folder, self._ledger = agent, folder, ledger
        self.sessions: dict[str, SQLiteSession] = {}
        self._paused: dict[str, str] = {}

    def _session(self, thread: str, user: str) -> Any:
        if self._ledger is not None:
            return outlive_openai_agents.OutliveSession(thread, self._ledger, user=user)
        if thread not in self.sessions:
            path = self._folder / "openai.db" if self._folder else ":memory:"
            self.sessions[thread] = SQLiteSession(thread, path)
        return self.sessions[thread]

    async def send(self, message: Envelope) -> Outcome:
        return await self._run(message, message.text)

    async def resume(self, message: Envelope) -> Outcome:
        """The SDK resumes only a run that paused. Any other is sent again."""
        return await self.send(message)

    async def decide(self, message: Envelope, approved: bool) -> Outcome:
        id = message.run_id
        saved = (self._folder / f"{id}.json").read_text() if self._folder else self._paused[id]
        state = await RunState.from_string(self._agent, saved)
        for asked in state.get_interruptions():
            (state.approve if approved else state.reject)(asked)
        return await self._run(message, state)

    async def history(self, thread: str, user: str) -> list[Message]:
        return _messages(await self._session(thread, user).get_items())

    async def _run(self, message: Envelope, input: Any) -> Outcome:
        session = self._session(message.thread, message.user)
        result = await Runner.run(self._agent, input, session=session)
        if not result.interruptions:
            return Outcome("completed", text=result.final_output)
        self._paused[message.run_id] = saved = result.to_state().to_string()
        if self._folder:
            (self._folder / f"{message.run_id}.json").write_text(saved)
        return Outcome("waiting", "approval")
