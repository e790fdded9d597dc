"""Code that catches errors takes no other path because a graph's record is damaged."""

from typing import TypedDict

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from outlive import UnreadableValue, current_run
from outlive.base import flow
from outlive.history.checkpoints.tables import checkpoints
from outlive.waits.tables import waits
from outlive_langgraph import durable

pytestmark = pytest.mark.slow


class State(TypedDict):
    how: str


def agent_of(node, ledger):
    graph = StateGraph(State).add_node("node", node).add_edge(START, "node").compile()
    return durable(graph, ledger, name="graph")


def damage(ledger, table, column):
    def harm(tx):
        for row in tx.all(table.select()):
            key = {part.name: getattr(row, part.name) for part in table.primary_key}
            tx.update(table, key, **{column: b"\x02x"})

    flow.run(ledger._store.write(harm))


async def test_a_damaged_answer_cannot_be_caught(ledger):
    def node(_):
        try:
            return {"how": interrupt("How?")}
        except UnreadableValue:
            return {"how": "by default"}

    agent = agent_of(node, ledger)
    [wait] = (await agent.run({"how": ""}, run_id="r")).waits
    ledger.waits.answer(wait, "by air", by="ann")
    damage(ledger, waits, "answer")
    with pytest.raises(UnreadableValue, match="of run 'r' cannot be read"):
        await agent.resume("r")


async def test_a_parent_does_not_take_a_childs_damaged_result_for_a_failure(ledger):
    agent = agent_of(lambda _: {"how": "by air"}, ledger)

    @ledger.job
    async def parent():
        try:
            await agent.run({"how": ""})
        except UnreadableValue:
            return "by road"
        return await current_run().wait_for.aio("go")

    await parent.run(run_id="r")
    ledger.signal("go")
    damage(ledger, checkpoints, "contents")
    with pytest.raises(UnreadableValue, match="of run 'r' cannot be read"):
        await parent.resume("r")
