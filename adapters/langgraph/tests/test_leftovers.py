"""Messages of runs that ended before the graph had them, where they cannot go in with the input."""

import operator
from typing import Annotated, TypedDict

import pytest
from langgraph.graph import START, StateGraph
from pydantic import BaseModel

from outlive_langgraph import OutliveSaver, durable


class Chat(BaseModel):
    messages: Annotated[list[str], operator.add] = []
    topic: str = ""


def chat(world, *, compiled=None, **schemas):
    builder = StateGraph(Chat, **schemas).add_node("reply", lambda _: {"messages": ["Hi"]})
    graph = builder.add_edge(START, "reply").compile(**compiled or {})
    return durable(
        graph, world.ledger, name="app", options=lambda run: 1 / run.data.get("n", 1) and {}
    )


def fail_early(agent, message):
    with pytest.raises(ZeroDivisionError):
        agent.run_sync({"messages": [message]}, thread="t", data={"n": 0})


@pytest.mark.parametrize("then", ["resumed", "cancelled"])
def test_a_kill_after_they_were_added_does_not_add_them_again(world, monkeypatch, then):
    put = OutliveSaver.aput

    async def noting_put(self, config, checkpoint, metadata, new_versions):
        stored = await put(self, config, checkpoint, metadata, new_versions)
        world.note("put", metadata["source"])
        return stored

    monkeypatch.setattr(OutliveSaver, "aput", noting_put)
    agent = chat(world)
    agent.run_sync({"messages": ["first"]}, thread="t")
    fail_early(agent, "lost")
    world.crash(("put", "update"), lambda: agent.run_sync(Chat(topic="a"), thread="t", run_id="r"))

    if then == "resumed":
        run = agent.resume_sync("r")
    else:
        world.ledger.runs.cancel("r")
        run = agent.run_sync({"topic": "b"}, thread="t")

    assert run.output["messages"] == ["first", "Hi", "lost", "Hi"]


def test_they_can_be_the_first_thing_in_the_thread(world):
    agent = chat(world)
    fail_early(agent, "lost")

    assert agent.run_sync(Chat(topic="a"), thread="t").output["messages"] == ["lost", "Hi"]


def test_what_the_input_schema_would_have_kept_out_is_not_added(world):
    class Topic(TypedDict):
        topic: str

    agent = chat(world, input_schema=Topic)
    agent.run_sync({"topic": "a"}, thread="t")
    fail_early(agent, "smuggled")

    assert agent.run_sync({"topic": "b"}, thread="t").output["messages"] == ["Hi", "Hi"]
