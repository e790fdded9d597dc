"""Pydantic AI: an `Agent`. Its stock backend is the conversation in a file, saved at each step.

That is what `StepPersistence` keeps. Its package pins one release of Pydantic AI, so the suite
cannot depend on it.
"""

import contextlib
import json
import uuid
from collections.abc import AsyncIterator, Iterable, Sequence
from pathlib import Path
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
    Tool,
    ToolCallPart,
    ToolFailed,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import repair_messages
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, FunctionModel

import outlive_pydantic_ai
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

pydantic_ai.BANNER_ENABLED = False  # it would ask the internet for the latest release


def _usage() -> RequestUsage:
    return RequestUsage(
        input_tokens=USED.input_tokens,
        output_tokens=USED.output_tokens,
        cache_read_tokens=USED.cached_tokens,
        output_reasoning_tokens=USED.reasoning_tokens,
    )


class _Scripted(FunctionModel):
    @contextlib.asynccontextmanager
    async def request_stream(self, *args: Any, **given: Any) -> AsyncIterator[Any]:
        """A stream function cannot say what it has used, and would be billed by an estimate."""
        async with super().request_stream(*args, **given) as stream:
            yield stream
        stream._usage = _usage()


def _model(blueprint: Blueprint) -> FunctionModel:
    async def ask(messages: list[ModelMessage], info: AgentInfo) -> Message:
        system = Message("system", info.instructions or "")
        return await blueprint.model([system, *_messages(messages)])

    async def respond(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
        reply = await ask(messages, info)
        calls: list[Any] = [ToolCallPart(call.tool, call.args, call.id) for call in reply.calls]
        return ModelResponse(calls or [TextPart(reply.text)], usage=_usage())

    async def stream(messages: list[ModelMessage], info: AgentInfo) -> AsyncIterator[Any]:
        reply = await ask(messages, info)
        calls = {
            position: DeltaToolCall(call.tool, json.dumps(call.args), tool_call_id=call.id)
            for position, call in enumerate(reply.calls)
        }
        if calls or not reply.text:
            yield calls or ""
        else:
            async for piece in blueprint.pieces(reply.text):
                yield piece

    return _Scripted(respond, stream_function=stream, model_name="scripted")


def _messages(history: Iterable[ModelMessage]) -> list[Message]:
    messages: list[Message] = []
    for message in history:
        if isinstance(message, ModelResponse):
            calls = (
                Call(c.tool_call_id, c.tool_name, c.args_as_dict()) for c in message.tool_calls
            )
            messages.append(Message("model", message.text or "", tuple(calls)))
        for part in message.parts:
            if isinstance(part, ToolReturnPart):
                text = part.model_response_str()
                messages.append(Message("tool", text, answers=part.tool_call_id))
            elif isinstance(part, UserPromptPart):
                messages.append(Message("user", str(part.content)))
    return messages


class _TellErrors(AbstractCapability[Any]):
    async def on_tool_execute_error(
        self, ctx: RunContext[Any], *, error: Exception, **_: Any
    ) -> Any:
        raise ToolFailed(f"The tool failed: {error}")


def _delegate(name: str, inner: Agent[None, Any]) -> Tool[None]:
    async def hand_over(ctx: RunContext[None], request: str) -> Any:
        """Hand a request to another agent."""
        return (await inner.run(request, usage=ctx.usage)).output

    return Tool(hand_over, name=name)


def _agent(
    blueprint: Blueprint, agents: Sequence[Blueprint] = (), tool_errors: ToolErrors = None
) -> Agent[None, Any]:
    tools: list[Any] = [
        Tool(tool, requires_approval=tool.__name__ in blueprint.needs_approval)
        for tool in blueprint.tools
    ]
    tools += [_delegate(inner.name, _agent(inner, (), tool_errors)) for inner in agents]
    tools += outlive_pydantic_ai.plan_tools if blueprint.plan else []
    tools += outlive_pydantic_ai.memory_tools if blueprint.memory else []
    return Agent(
        _model(blueprint),
        name=blueprint.name,
        tools=tools,
        output_type=[str, DeferredToolRequests],
        capabilities=[_TellErrors()] if tool_errors == "tell" else [],
    )


class PydanticAi:
    def durable(
        self,
        blueprint: Blueprint,
        ledger: Ledger,
        *,
        agents: Sequence[Blueprint] = (),
        tool_errors: ToolErrors = None,
        **settings: Any,
    ) -> Durable:
        if agents:  # here, a tool that hands over to an agent is a function like any other
            settings["read_only"] = [*settings.get("read_only", ()), *(a.name for a in agents)]
        agent = _agent(blueprint, agents, tool_errors)
        return outlive_pydantic_ai.durable(agent, ledger, name=blueprint.name, **settings)

    def stock(self, blueprint: Blueprint, agent: Any) -> Native:
        return _Native(_agent(blueprint), _InLedger(agent.ledger))

    async def history(self, agent: Any, thread: str, user: str) -> list[Message]:
        return _messages(await _InLedger(agent.ledger).load(thread, user))

    def native(
        self, blueprint: Blueprint, backend: str, folder: Path
    ) -> contextlib.AbstractAsyncContextManager[Native]:
        if backend not in ("memory", "stock"):
            raise NotApplicable(f"Pydantic AI has no backend {backend!r}.")
        store = _InFiles(folder) if backend == "stock" else _InMemory()
        return contextlib.nullcontext(_Native(_agent(blueprint), store))


class _InMemory:
    def __init__(self) -> None:
        self._threads: dict[str, list[ModelMessage]] = {}

    async def load(self, thread: str, user: str) -> list[ModelMessage]:
        return list(self._threads.get(thread, ()))

    async def save(self, thread: str, user: str, messages: list[ModelMessage]) -> None:
        self._threads[thread] = list(messages)


class _InFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    async def load(self, thread: str, user: str) -> list[ModelMessage]:
        path = self._folder / f"{thread}.json"
        return ModelMessagesTypeAdapter.validate_json(path.read_bytes()) if path.exists() else []

    async def save(self, thread: str, user: str, messages: list[ModelMessage]) -> None:
        draft = self._folder / f"{uuid.uuid4().hex}.draft"
        draft.write_bytes(ModelMessagesTypeAdapter.dump_json(messages))
        draft.replace(self._folder / f"{thread}.json")


class _InLedger:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    async def load(self, thread: str, user: str) -> list[ModelMessage]:
        return await outlive_pydantic_ai.OutliveHistory(thread, self._ledger, user=user).messages()

    async def save(self, thread: str, user: str, messages: list[ModelMessage]) -> None:
        history = outlive_pydantic_ai.OutliveHistory(thread, self._ledger, user=user)
        await history.add(messages[len(await history.messages()) :])


class _Native:
    def __init__(self, agent: Agent[None, Any], store: _InMemory | _InFiles | _InLedger) -> None:
        self._agent, self._store = agent, store

    async def send(self, message: Envelope) -> Outcome:
        # A new prompt is refused while the last reply has calls without results.
        history = repair_messages(await self._store.load(message.thread, message.user))
        return await self._run(message, history, user_prompt=message.text)

    async def resume(self, message: Envelope) -> Outcome:
        """A run without a prompt goes on from the last saved step."""
        history = await self._store.load(message.thread, message.user)
        if Message("user", message.text) not in _messages(history):
            return await self.send(message)
        return await self._run(message, history)

    async def decide(self, message: Envelope, approved: bool) -> Outcome:
        history = await self._store.load(message.thread, message.user)
        if not (calls := _messages(history)[-1].calls):
            return await self.resume(message)
        results = DeferredToolResults(approvals={call.id: approved for call in calls})
        return await self._run(message, history, deferred_tool_results=results)

    async def history(self, thread: str, user: str) -> list[Message]:
        return _messages(await self._store.load(thread, user))

    async def _run(self, message: Envelope, history: list[ModelMessage], **given: Any) -> Outcome:
        async with self._agent.iter(message_history=history, **given) as run:
            async for node in run:
                if not Agent.is_user_prompt_node(node):
                    # The results of a step's tools are in the next node before they are history.
                    due = [node.request] if Agent.is_model_request_node(node) else []
                    await self._store.save(message.thread, message.user, run.all_messages() + due)
        assert run.result is not None
        if isinstance(run.result.output, DeferredToolRequests):
            return Outcome("waiting", "approval")
        return Outcome("completed", text=run.result.output)
