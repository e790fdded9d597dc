"""Durable runs in each framework, over a model that answers at once with 1 KB."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, NamedTuple

import agents
from agents.testing import assistant_message
from google.adk import Runner
from google.adk.agents import LlmAgent
from google.adk.models import BaseLlm, LlmResponse
from google.genai import types
from graphs import chatbot
from harness import Bench, Clock, check, each, new_name, text
from langchain_core.messages import HumanMessage

import outlive_adk
import outlive_langgraph
import outlive_openai_agents
from outlive import Durable, Ledger

TURNS = 10
USUAL, LONG = 30, 300

Turn = Callable[[str], Awaitable[object]]
"""Sends a message on a thread."""


class Ways(NamedTuple):
    store: Turn
    """The framework's own runner, over Outlive's store."""
    durable: Turn


def durably(agent: Durable) -> Turn:
    async def turn(thread: str) -> None:
        run = await agent.run(text(), thread=thread, user="ann")
        check(len(run.text or "") == 1024, "the model's reply")

    return turn


class AdkModel(BaseLlm):
    async def generate_content_async(self, *_: Any, **__: Any) -> AsyncGenerator[LlmResponse]:
        usage = types.GenerateContentResponseUsageMetadata(prompt_token_count=1)
        yield LlmResponse(content=types.ModelContent(text()), usage_metadata=usage)


def adk(ledger: Ledger) -> Ways:
    agent = LlmAgent(name="chat", model=AdkModel(model="scripted"))
    service = outlive_adk.OutliveSessionService(ledger)
    runner = Runner(app_name="chat", agent=agent, session_service=service, auto_create_session=True)

    async def turn(thread: str) -> object:
        message = types.UserContent(text())
        events = runner.run_async(user_id="ann", session_id=thread, new_message=message)
        return [event async for event in events]

    return Ways(turn, durably(outlive_adk.durable(agent, ledger)))


class OpenAIModel(agents.Model):
    async def get_response(self, *_: Any, **__: Any) -> agents.ModelResponse:
        return agents.ModelResponse([assistant_message(text())], agents.Usage(requests=1), None)

    def stream_response(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("The benchmark does not stream.")


def openai(ledger: Ledger) -> Ways:
    agent = agents.Agent(name="chat", model=OpenAIModel())

    async def turn(thread: str) -> object:
        session = outlive_openai_agents.OutliveSession(thread, ledger)
        return await agents.Runner.run(agent, text(), session=session)

    return Ways(turn, durably(outlive_openai_agents.durable(agent, ledger)))


def langgraph(ledger: Ledger) -> Ways:
    graph = chatbot(outlive_langgraph.OutliveSaver(ledger))

    async def turn(thread: str) -> object:
        config = {"configurable": {"thread_id": thread}}
        return await graph.ainvoke({"messages": [HumanMessage(text())]}, config, durability="sync")

    return Ways(turn, durably(outlive_langgraph.durable(chatbot(), ledger, name="chat")))


async def chat(turn: Turn, clock: Clock) -> None:
    threads = [new_name() for _ in range(3)]
    with clock(len(threads) * TURNS):
        for thread in threads * TURNS:
            await turn(thread)


async def bytes_a_turn(bench: Bench, ways: Callable[[Ledger], Ways], way: str) -> list[float]:
    database = bench.empty()
    turn, grown = getattr(ways(bench.ledger(database)), way), bench.meter(database)
    found = []
    for done in range(1, LONG + 1):
        await turn("long")
        if done in (USUAL, LONG):
            found.append(grown() / done)
    return found


async def measure(bench: Bench) -> None:
    for name, ways in {"ADK": adk, "OpenAI": openai, "LangGraph": langgraph}.items():
        if bench.wants(row := f"{name}: a durable run"):
            found = await bench.race(each(chat, ways(bench.ledger())._asdict()))
            bench.say(row, f"adds {(found['durable'] - found['store']) * 1e3:.1f} ms", found)
        for way in Ways._fields:
            if bench.wants(row := f"{name}: bytes a turn, {way}"):
                usual, long = await bytes_a_turn(bench, ways, way)
                bench.say(row, f"{usual:,.0f} over {USUAL} turns, {long:,.0f} over {LONG}")
