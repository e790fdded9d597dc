"""A call is given its own record and no other's, whatever its input holds."""

import asyncio
import dataclasses
import inspect
import uuid

import pytest
from langchain_core.language_models import BaseChatModel, GenericFakeChatModel
from langchain_core.messages import HumanMessage
from langchain_core.messages.content import create_text_block
from langchain_core.runnables import RunnableLambda
from langgraph.config import get_config
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.pregel import Pregel
from langgraph.runtime import get_runtime
from langgraph.types import interrupt
from pydantic import BaseModel

from outlive import ReplayDiverged, current_run
from outlive.kernel import send_gate
from outlive_langgraph import durable

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("impatient"), pytest.mark.patience(0.5)]


@pytest.fixture
def pay(world):
    @world.ledger.effect
    def pay(who):
        world.note("sent", who)
        return f"paid {who}"

    return pay


def answered(world, flow):
    agent = durable(flow, world.ledger, retries=1, backoff=0)
    [wait] = agent.run_sync(1, run_id="r").waits
    world.ledger.waits.answer(wait, "yes", by="ann")
    return agent.resume_sync("r").output


class Person:
    def __init__(self, name):
        self.name = name


@dataclasses.dataclass
class Ann:
    name = "ann"


@dataclasses.dataclass
class Bob:
    name = "bob"


class Team(BaseModel):
    members: list[str] = []

    @property
    def name(self):
        return self.members[0]


def team_of(who):
    team = Team()
    team.members.append(who)
    return team


@pytest.mark.parametrize("kind", ["task", "subgraph", "unsaved", "chain"])
def test_a_new_call_does_not_take_the_record_of_one_whose_object_differs(world, pay, kind):
    def settle(one):
        return pay(one.name)

    inner = StateGraph(dict).add_node("n", lambda state: {"paid": settle(state["who"])})
    inner = inner.add_edge(START, "n").compile(checkpointer=False if kind == "unsaved" else None)

    def start(one):
        if kind == "task":
            return task(settle)(one).result()
        if kind == "chain":
            return RunnableLambda(settle).with_retry().invoke(one)
        return inner.invoke({"who": one})["paid"]

    @entrypoint()
    async def payroll(_):
        async def after(seconds, who):
            await asyncio.sleep(seconds)
            storable = {"ann": Ann, "bob": Bob}[who]()
            return await asyncio.to_thread(start, storable if kind == "subgraph" else Person(who))

        if current_run().attempt == 1:
            await after(0, "ann")
            raise ConnectionError
        paid = await asyncio.gather(after(0.2, "ann"), after(0, "bob"))
        interrupt("Go on?")
        return paid

    assert answered(world, payroll) == ["paid ann", "paid bob"]
    assert world.seen("sent") == ["ann", "bob"]


def test_a_task_that_starts_on_the_event_loop_does_not_take_anothers_record(world, pay):
    @task
    async def settle(one):
        return await asyncio.to_thread(pay, one.name)

    @entrypoint()
    async def payroll(_):
        async def after(seconds, who):
            await asyncio.sleep(seconds)
            return await settle(Person(who))

        if current_run().attempt == 1:
            await after(0, "ann")
            raise ConnectionError
        paid = await asyncio.gather(after(0.2, "ann"), after(0, "bob"))
        interrupt("Go on?")
        return paid

    assert answered(world, payroll) == ["paid ann", "paid bob"]
    assert world.seen("sent") == ["ann", "bob"]


@pytest.mark.parametrize(
    "make",
    [lambda who: {"ann": Ann, "bob": Bob}[who](), team_of, lambda w: HumanMessage("Pay", name=w)],
    ids=["class", "filled default", "speaker"],
)
def test_inputs_that_differ_in_little_are_told_apart(world, pay, make):
    settle = task(lambda one: pay(one.name))

    @entrypoint()
    def payroll(_):
        people = ["ann", "bob"] if current_run().attempt == 1 else ["bob", "ann"]
        paid = {who: settle(make(who)).result() for who in people}
        interrupt("Done?")
        return paid

    assert answered(world, payroll) == {"ann": "paid ann", "bob": "paid bob"}


@pytest.mark.parametrize(
    "extra",
    [get_config, get_runtime, lambda: Person(uuid.uuid4().hex)],
    ids=["config", "runtime", "client"],
)
@pytest.mark.parametrize("awaited", [False, True])
def test_a_task_may_be_handed_what_each_attempt_makes_anew(world, pay, extra, awaited):
    settle = task(lambda who, _: pay(who))

    def blocking(_):
        return [settle("ann", extra()).result(), interrupt("Done?")]

    async def on_the_loop(_):
        return [await settle("ann", extra()), interrupt("Done?")]

    assert answered(world, entrypoint()(on_the_loop if awaited else blocking)) == [
        "paid ann",
        "yes",
    ]
    assert world.seen("sent") == ["ann"]


@pytest.mark.parametrize(
    "message",
    [
        lambda: HumanMessage("Pay", id=uuid.uuid4().hex),
        lambda: {"role": "user", "content": "Pay", "id": uuid.uuid4().hex},
        lambda: HumanMessage(content_blocks=[create_text_block("Pay")]),
    ],
    ids=["object", "dict", "block"],
)
def test_the_ids_of_a_fresh_message_are_no_part_of_an_input(world, pay, message):
    inner = StateGraph(MessagesState).add_node("n", lambda _: {"messages": interrupt(pay("ann"))})
    inner = inner.add_edge(START, "n").compile()

    @entrypoint()
    def supervise(_):
        return inner.invoke({"messages": [message()]})["messages"][-1].text

    assert answered(world, supervise) == "yes"
    assert world.seen("sent") == ["ann"]


@pytest.mark.parametrize("retrying", [False, True])
def test_a_prompt_that_has_changed_is_asked_again_without_waiting(
    world, pay, retrying, monkeypatch
):
    monkeypatch.setattr(send_gate, "patience_for", lambda mark: pytest.fail(f"Waited for {mark}"))
    chain = GenericFakeChatModel(messages=iter(["ann", "ann"])) | (lambda reply: reply.content)
    chain = chain.with_retry() if retrying else chain

    @entrypoint()
    def settle(_):
        return [pay(chain.invoke(f"It is {uuid.uuid4()}")), interrupt("Done?")]

    assert answered(world, settle) == ["paid ann", "yes"]
    assert world.seen("sent") == ["ann"]


def test_a_retrying_chain_whose_prompt_has_changed_must_lead_the_same_way(world, pay):
    model = GenericFakeChatModel(messages=iter(["ann", "bob"]))
    chain = (model | (lambda reply: pay(reply.content))).with_retry()

    @entrypoint()
    def settle(_):
        return [chain.invoke(f"It is {uuid.uuid4()}"), interrupt("Done?")]

    with pytest.raises(ReplayDiverged):
        answered(world, settle)
    assert world.seen("sent") == ["ann"]


@pytest.mark.parametrize("option", ["model", "scope"])
def test_a_model_takes_options_of_any_name(world, option):
    model = GenericFakeChatModel(messages=iter("abc")).bind(**{option: "large"})

    @entrypoint()
    async def ask(_):
        said = [await model.ainvoke("?"), *model.stream("?")]
        said += [chunk async for chunk in model.astream("?")]
        return "".join(one.content for one in said)

    assert durable(ask, world.ledger).run_sync(1).output == "abc"


def test_the_wrapped_streams_are_still_generator_functions(world):
    durable(entrypoint()(lambda _: None), world.ledger, name="app")
    model = GenericFakeChatModel(messages=iter(["a b"]))

    for cls in Pregel, BaseChatModel:
        assert inspect.isgeneratorfunction(cls.stream)
        assert inspect.isasyncgenfunction(cls.astream)
        assert inspect.signature(cls.stream) == inspect.signature(cls.stream.__wrapped__)
        assert cls.stream.__doc__ == cls.stream.__wrapped__.__doc__
    assert RunnableLambda(model.stream).invoke("?").content == "a b"


@pytest.mark.parametrize("form", ["invoke", "stream"])
@pytest.mark.parametrize(
    "options",
    [
        lambda who: {"tools": [{"type": "function", "function": {"name": who}}]},
        lambda who: {"response_format": {"ann": Ann, "bob": Bob}[who]},
    ],
    ids=["tools", "schema"],
)
def test_one_prompt_has_a_reply_for_each_form_that_is_asked_for(world, options, form):
    model = GenericFakeChatModel(messages=iter(["ann", "bob"]))

    def ask(who):
        bound = model.bind(**options(who))
        replies = [bound.invoke("Who?")] if form == "invoke" else list(bound.stream("Who?"))
        return replies[0].content

    @entrypoint()
    def extract(_):
        people = ["ann", "bob"] if current_run().attempt == 1 else ["bob", "ann"]
        said = {who: ask(who) for who in people}
        interrupt("Done?")
        return said

    assert answered(world, extract) == {"ann": "ann", "bob": "bob"}


@pytest.mark.parametrize("kind", ["closure", "method", "subgraph", "nodes"])
def test_namesakes_with_one_input_are_told_apart(world, pay, kind):
    class Payee(Person):
        def settle(self):
            return pay(self.name)

    def graph(name, node):
        return StateGraph(dict).add_node(name, node).add_edge(START, name).compile()

    nodes = {"ann": lambda _: {"paid": pay("ann")}, "bob": lambda _: {"paid": pay("bob")}}
    start = {
        "closure": lambda who: task(lambda: pay(who))().result(),
        "method": lambda who: task(Payee(who).settle)().result(),
        "subgraph": lambda who: graph("n", lambda _: {"paid": pay(who)}).invoke({"a": 1})["paid"],
        "nodes": lambda who: graph(who, nodes[who]).invoke({"a": 1})["paid"],
    }[kind]

    @entrypoint()
    def payroll(_):
        people = ["ann", "bob"] if current_run().attempt == 1 else ["bob", "ann"]
        paid = {who: start(who) for who in people}
        interrupt("Done?")
        return paid

    assert answered(world, payroll) == {"ann": "paid ann", "bob": "paid bob"}
    assert world.seen("sent") == ["ann", "bob"]


def test_a_task_that_counts_its_own_calls_finds_its_records(world, pay):
    calls = 0

    @task
    def settle():
        nonlocal calls
        calls += 1
        return pay(f"number {calls}")

    @entrypoint()
    def payroll(_):
        return [settle().result(), settle().result(), interrupt("Done?")]

    assert answered(world, payroll) == ["paid number 1", "paid number 2", "yes"]
    assert calls == 2
