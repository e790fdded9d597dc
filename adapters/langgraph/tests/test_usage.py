"""Every request to a model is counted, and none gets past the budget."""

import asyncio
import time

import pytest
from deadlines import HOUR, pass_while_running
from langchain.agents import create_agent
from langchain.agents.middleware import (
    ModelFallbackMiddleware,
    ModelRetryMiddleware,
    SummarizationMiddleware,
)
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langgraph.func import task
from langgraph.graph import START, MessagesState, StateGraph

from outlive import Budget
from outlive.adapter import current_attempt
from outlive_langgraph import durable

pytestmark = pytest.mark.slow

USED = {
    "input_tokens": 7,
    "output_tokens": 3,
    "total_tokens": 10,
    "input_token_details": {"priority_cache_read": 4, "priority": 3},
    "output_token_details": {"priority_reasoning": 2, "priority": 1},
}


class Talker(BaseChatModel):
    asked: list

    @property
    def _llm_type(self):
        return "talker"

    def _generate(self, messages, *_, **__):
        self.asked.append(messages[-1].text)
        return ChatResult(
            generations=[ChatGeneration(message=AIMessage("Hi", usage_metadata=USED))]
        )

    def _stream(self, messages, *_, **__):
        self.asked.append(messages[-1].text)
        yield ChatGenerationChunk(message=AIMessageChunk("Hi", usage_metadata=USED))


def graph_of(*nodes):
    builder = StateGraph(MessagesState)
    for node in nodes:
        builder.add_node(node).add_edge(START, node.__name__)
    return builder.compile(name="graph")


async def astream(model, text):
    return [chunk async for chunk in model.astream(text)]


async def astream_events(model, text):
    return await (await model.astream_events(text, version="v3"))


async def in_a_task(model, text):
    @task
    async def ask(text):
        return await model.ainvoke(text)

    return await ask(text)


async def in_a_subgraph(model, text):
    return await create_agent(model).ainvoke({"messages": [text]})


async def with_handlers(model, text):
    careless = model.with_fallbacks([model], exceptions_to_handle=(BaseException,))
    return await careless.with_retry(wait_exponential_jitter=False).ainvoke(text)


def in_a_thread(ask):
    return lambda model, text: asyncio.to_thread(ask, model, text)


WAYS = {
    "invoke": in_a_thread(lambda model, text: model.invoke(text)),
    "stream": in_a_thread(lambda model, text: list(model.stream(text))),
    "batch": in_a_thread(lambda model, text: model.batch([text])),
    "ainvoke": lambda model, text: model.ainvoke(text),
    **{way.__name__: way for way in (astream, in_a_task, in_a_subgraph, with_handlers)},
}


@pytest.mark.parametrize("way", [*WAYS, "astream_events"])
def test_each_way_to_ask_is_stopped_and_counted(world, way):
    model, ledger = Talker(asked=[]), world.ledger

    async def node(state):
        for text in "abc":
            await WAYS.get(way, astream_events)(model, text)

    run = durable(graph_of(node), ledger, budget=Budget(model_calls=2)).run_sync("Go")
    assert (run.reason, model.asked) == ("budget", ["a", "b"])
    assert durable(graph_of(node), ledger).resume_sync(run.id).status == "completed"
    assert "".join(model.asked) == ("abc" if way in WAYS else "ababc")  # that one is not recorded
    total, calls = ledger.usage.total(), len(model.asked)
    assert total.model_calls == calls
    assert (total.cached_tokens, total.reasoning_tokens) == (4 * calls, 2 * calls)


@pytest.mark.parametrize("kind", ["retry", "fallback", "summary"])
def test_middleware_does_not_get_past_a_stop(world, kind):
    def look() -> str:
        """Read something."""
        return "found"

    other = world.model("In short", name="other")
    middleware = {
        "retry": ModelRetryMiddleware(initial_delay=0),
        "fallback": ModelFallbackMiddleware(other),
        "summary": SummarizationMiddleware(other, trigger=("messages", 3), keep=("messages", 2)),
    }[kind]
    agent = create_agent(world.model([("look", {})]), [look], middleware=[middleware], name="clerk")
    run = durable(agent, world.ledger, budget=Budget(model_calls=1)).run_sync("Go")
    assert (run.reason, world.seen("model"), world.seen("other")) == ("budget", [0], [])
    assert durable(agent, world.ledger).resume_sync(run.id).text == "Told: found"
    assert world.ledger.usage.total().model_calls == (3 if kind == "summary" else 2)


@pytest.mark.parametrize("way", WAYS)
def test_a_reply_in_flight_in_a_parallel_node_is_recorded(world, monkeypatch, way):
    class Slow(Talker):
        def _generate(self, *args, **kwargs):
            return linger(super()._generate(*args, **kwargs))

        def _stream(self, *args, **kwargs):
            yield from map(linger, super()._stream(*args, **kwargs))

    def linger(reply):
        while current_attempt().number == 1 and not current_attempt().halted:
            time.sleep(0.005)
        time.sleep(0.1)  # in which a run that does not wait for it would end
        return reply

    slow, quick = Slow(asked=[]), Talker(asked=[])

    async def ask(state):
        await WAYS[way](slow, "a")

    async def overstay(state):
        while not slow.asked:
            await asyncio.sleep(0.005)
        pass_while_running(monkeypatch)
        await quick.ainvoke("b")

    agent = durable(graph_of(ask, overstay), world.ledger, deadline=HOUR)
    run = agent.run_sync("Go")
    assert (run.reason, quick.asked, world.ledger.usage.total().model_calls) == ("deadline", [], 1)
    assert agent.resume_sync(run.id).status == "completed"
    assert (slow.asked, quick.asked, world.ledger.usage.total().model_calls) == (["a"], ["b"], 2)
