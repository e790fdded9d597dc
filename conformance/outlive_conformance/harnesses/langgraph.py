"""LangGraph: LangChain's `create_agent`. Its stock backend is `AsyncSqliteSaver`, synchronous."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.tools import BaseTool, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

import outlive_langgraph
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


class _Model(BaseChatModel):
    ask: Any
    pieces: Any = protocol.whole

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, *_: Any, **__: Any) -> Self:
        return self

    def _generate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        return asyncio.run(self._agenerate(messages))

    async def _agenerate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        reply = await self.ask(_messages(messages))
        calls = [{"id": call.id, "name": call.tool, "args": call.args} for call in reply.calls]
        usage = {
            "input_tokens": USED.input_tokens,
            "output_tokens": USED.output_tokens,
            "total_tokens": USED.input_tokens + USED.output_tokens,
            "input_token_details": {"cache_read": USED.cached_tokens},
            "output_token_details": {"reasoning": USED.reasoning_tokens},
        }
        message = AIMessage(reply.text, tool_calls=calls, usage_metadata=usage)
        return ChatResult(generations=[ChatGeneration(message=message)])

    async def _astream(
        self, messages: list[BaseMessage], *_: Any, **__: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        whole: Any = (await self._agenerate(messages)).generations[0].message
        if whole.text:
            async for piece in self.pieces(str(whole.text)):
                yield ChatGenerationChunk(message=AIMessageChunk(content=piece))
        calls: Any = [
            {"id": call["id"], "name": call["name"], "args": json.dumps(call["args"]), "index": n}
            for n, call in enumerate(whole.tool_calls)
        ]
        last = AIMessageChunk(
            content="", tool_call_chunks=calls, usage_metadata=whole.usage_metadata
        )
        yield ChatGenerationChunk(message=last)


def _messages(messages: Iterable[BaseMessage]) -> list[Message]:
    roles: dict[str, Any] = {"human": "user", "ai": "model", "tool": "tool"}
    return [
        Message(
            roles.get(message.type, "system"),
            str(message.text),
            tuple(Call(c["id"], c["name"], c["args"]) for c in getattr(message, "tool_calls", ())),
            getattr(message, "tool_call_id", None),
        )
        for message in messages
    ]


def _as_tool(name: str, graph: Any) -> BaseTool:
    @tool(name, description="Hand a request to another agent.")
    async def delegate(request: str) -> str:
        state = await graph.ainvoke({"messages": [("user", request)]})
        return str(state["messages"][-1].text)

    return delegate


def _graph(
    blueprint: Blueprint,
    checkpointer: Any = None,
    agents: Sequence[Blueprint] = (),
    tool_errors: ToolErrors = None,
) -> Any:
    tools: list[Any] = list(blueprint.tools)
    tools += [_as_tool(inner.name, _graph(inner, None, (), tool_errors)) for inner in agents]
    tools += outlive_langgraph.plan_tools if blueprint.plan else []
    tools += outlive_langgraph.memory_tools if blueprint.memory else []
    gated: dict[str, Any] = dict.fromkeys(blueprint.needs_approval, True)
    middleware: list[Any] = [HumanInTheLoopMiddleware(gated)] if gated else []
    middleware += [ToolRetryMiddleware(max_retries=0)] if tool_errors == "tell" else []
    model = _Model(ask=blueprint.model, pieces=blueprint.pieces)
    return create_agent(model, tools, middleware=middleware, checkpointer=checkpointer)


def _config(thread: str, user: str) -> dict[str, Any]:
    return {"configurable": {"thread_id": thread, "user_id": user}}


async def _history(graph: Any, thread: str, user: str) -> list[Message]:
    return _messages((await graph.aget_state(_config(thread, user))).values.get("messages", ()))


class LangGraph:
    def durable(
        self,
        blueprint: Blueprint,
        ledger: Ledger,
        *,
        agents: Sequence[Blueprint] = (),
        tool_errors: ToolErrors = None,
        **settings: Any,
    ) -> Durable:
        graph = _graph(blueprint, None, agents, tool_errors)
        if settings.get("strict"):  # LangChain's agent as a tool is a function, which could do more
            settings["read_only"] = [*settings.get("read_only", ()), *(one.name for one in agents)]
        return outlive_langgraph.durable(graph, ledger, name=blueprint.name, **settings)

    def stock(self, blueprint: Blueprint, agent: Any) -> Native:
        return _Native(_graph(blueprint, outlive_langgraph.OutliveSaver(agent.ledger)))

    async def history(self, agent: Any, thread: str, user: str) -> list[Message]:
        return await _history(agent.graph, thread, user)

    @contextlib.asynccontextmanager
    async def native(
        self, blueprint: Blueprint, backend: str, folder: Path
    ) -> AsyncIterator[Native]:
        if backend == "memory":
            yield _Native(_graph(blueprint, InMemorySaver()))
        elif backend == "stock":
            from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

            async with AsyncSqliteSaver.from_conn_string(str(folder / "langgraph.db")) as saver:
                yield _Native(_graph(blueprint, saver))
        else:
            raise NotApplicable(f"LangGraph has no backend {backend!r}.")


class _Native:
    def __init__(self, graph: Any) -> None:
        self._graph = graph

    async def send(self, message: Envelope) -> Outcome:
        return await self._run(message, {"messages": [("user", message.text)]})

    async def resume(self, message: Envelope) -> Outcome:
        return await self._run(message, None)

    async def decide(self, message: Envelope, approved: bool) -> Outcome:
        decision = {"type": "approve" if approved else "reject"}
        return await self._run(message, Command(resume={"decisions": [decision]}))

    async def history(self, thread: str, user: str) -> list[Message]:
        return await _history(self._graph, thread, user)

    async def _run(self, message: Envelope, input: Any) -> Outcome:
        config = _config(message.thread, message.user) | {"metadata": {"run_id": message.run_id}}
        state = await self._graph.ainvoke(input, config, durability="sync")
        if "__interrupt__" in state:
            return Outcome("waiting", "approval")
        return Outcome("completed", text=str(state["messages"][-1].text))
