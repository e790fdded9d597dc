"""The graph API and the functional API."""

import asyncio
import contextlib
import operator
from typing import Annotated, Any, TypedDict

from langgraph.channels import UntrackedValue
from langgraph.config import get_store
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.managed import RemainingSteps
from langgraph.types import Command, RetryPolicy, Send, interrupt

from outlive_conformance.differential import shop
from outlive_conformance.differential.langgraph.driver import Setup, agent, model
from outlive_conformance.differential.program import program
from outlive_conformance.differential.shop import QUOTE, Quote, paying
from outlive_conformance.differential.world import Outage, World, call

_NOTHING: list[Any] = [{"log": []}]


class State(TypedDict, total=False):
    log: Annotated[list[Any], operator.add]
    quote: Quote
    token: Annotated[str, UntrackedValue(str)]
    left: RemainingSteps


def _chain(*nodes: Any, state: Any = State) -> Any:
    return StateGraph(state).add_sequence(nodes).add_edge(START, nodes[0].__name__)


@program(inputs=_NOTHING, concurrent=True)
def map_reduce(w: World) -> Any:
    pay = w.effect(shop.pay)

    async def settle(state: Any) -> State:
        return {"log": [await pay(state["order"], 100)]}

    @w.watched
    def total(state: State) -> State:
        return {"log": [sum(one["cents"] for one in state["log"])]}

    graph = StateGraph(State).add_sequence([settle, total])
    graph.add_conditional_edges(START, lambda _: [Send("settle", {"order": o}) for o in "ab"])
    return graph.compile()


@program(inputs=_NOTHING)
def subgraph_with_a_question_and_a_breakpoint(w: World) -> Any:
    mail = w.effect(shop.mail)

    @w.watched
    def draft(state: State) -> State:
        return {"log": ["drafted"]}

    def review(state: State) -> State:
        return {"log": [mail("ann", interrupt({"draft": state["log"]}))]}

    @w.watched
    def file(state: State) -> State:
        return {"log": ["filed"]}

    graph = StateGraph(State).add_node("inner", _chain(draft, review).compile()).add_node(file)
    graph.add_edge(START, "inner").add_edge("inner", "file")
    return graph.compile(interrupt_before=["file"])


@program()
def handoff_to_the_parent_graph(w: World) -> Any:
    @w.watched
    def to_billing() -> Command[Any]:
        """Hand over to billing."""
        return Command(goto="billing", graph=Command.PARENT, update={"messages": ["Over to you."]})

    graph = StateGraph(MessagesState)
    graph.add_node("desk", agent(w, "desk", call("to_billing"), tools=[to_billing]))
    graph.add_node("billing", agent(w, "billing", paying("a"), "Paid.", tools=[w.effect(shop.pay)]))
    return graph.add_edge(START, "desk").compile()


@program(inputs=_NOTHING)
def node_that_asks_a_model_and_acts(w: World) -> Any:
    pay, judge = w.effect(shop.pay), model(w, "judge", "a")

    async def settle(state: State) -> State:
        order = str((await judge.ainvoke("Which order?")).content)
        return {"log": [await pay(order, 100)]}

    return _chain(settle).compile()


@program(inputs=_NOTHING)
def retry_policy_and_error_handler(w: World) -> Any:
    pay = w.effect(shop.pay)

    async def by_card(state: State) -> State:
        w.outage("cards", 2)
        return {"log": [await pay("by card", 100)]}

    async def by_invoice(state: State) -> State:
        return {"log": [await pay("by invoice", 100)]}

    retry = RetryPolicy(max_attempts=2, initial_interval=0, jitter=False, retry_on=Outage)
    graph = StateGraph(State).add_node(by_card, retry_policy=retry, error_handler=by_invoice)
    return graph.add_edge(START, "by_card").compile()


@program(inputs=_NOTHING)
def loop_on_remaining_steps(w: World) -> Any:
    @w.watched
    def think(state: State) -> State:
        return {"log": [state["left"]]}

    graph = _chain(think)
    graph.add_conditional_edges("think", lambda state: "think" if state["left"] > 2 else END)
    return Setup(graph.compile(), {"config": {"recursion_limit": 5}})


@program(inputs=_NOTHING, raises="GraphRecursionError")
def recursion_limit(w: World) -> Any:
    pay = w.effect(shop.pay)

    async def settle(state: State) -> State:
        return {"log": [await pay("a", len(state["log"]))]}

    graph = _chain(settle).add_edge("settle", "settle")
    return Setup(graph.compile(), {"config": {"recursion_limit": 2}})


@program(inputs=_NOTHING)
def typed_and_untracked_state(w: World) -> Any:
    mail = w.effect(shop.mail)

    @w.watched
    def quote(state: State) -> State:
        return {"quote": QUOTE, "token": "t-1", "log": [("a", QUOTE.until)]}

    def offer(state: State) -> State:
        body = f"{state['quote'].price * 2} {state.get('token')} {state['log'][0]}"
        return {"log": [mail("ann", body)]}

    return _chain(quote, offer).compile()


@program(inputs=_NOTHING)
def long_term_store(w: World) -> Any:
    pay = w.effect(shop.pay)

    async def settle(state: State) -> State:
        seen = await get_store().aget(("ann",), "visits")
        visits = seen.value["count"] + 1 if seen else 1
        await get_store().aput(("ann",), "visits", {"count": visits})
        return {"log": [await pay("a", 100 - visits)]}

    return _chain(settle).compile()


@program(inputs=[["a", "b"]], concurrent=True)
def gathered_tasks(w: World) -> Any:
    pay, quick = w.effect(shop.pay), asyncio.Event()

    @task
    async def look_up(order: str) -> str:
        if order == "a":  # the slower, unless the other's result comes from the record
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(quick.wait(), 0.2)
        return order.upper()

    @task
    async def settle(account: str) -> Any:
        quick.set()
        return await pay(account, 100)

    async def both(order: str) -> Any:
        return await settle(await look_up(order))

    @entrypoint()
    async def payroll(orders: list[str]) -> Any:
        return await asyncio.gather(*map(both, orders))

    return payroll


@program(inputs=[{"order": "a"}])
def task_with_a_fallback(w: World) -> Any:
    pay = w.effect(shop.pay)

    @task
    async def settle(by: str) -> Any:
        if by == "card":
            w.outage("cards")
        return await pay(by, 100)

    @entrypoint()
    @w.watched
    async def checkout(order: dict[str, str]) -> Any:
        try:
            return await settle("card")
        except Outage:
            return await settle("invoice")

    return checkout


@program(inputs=[1, 2])
def entrypoint_that_remembers_and_asks(w: World) -> Any:
    writer = model(w, "writer", "One.", "Two.")

    @task
    def draft(number: int) -> tuple[Any, Quote]:
        return writer.invoke(f"Draft {number}").content, QUOTE

    @entrypoint()
    def drafts(number: int, *, previous: Any = None) -> Any:
        text, quote = draft(number).result()
        done = [*(previous or []), f"{text} {quote.price * number} {interrupt(text)}"]
        w.point(f"reviewed-{number}")
        return entrypoint.final(value={"last": done[-1]}, save=done)

    return drafts
