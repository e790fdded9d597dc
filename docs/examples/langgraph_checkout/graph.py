"""A clerk fills the cart, the customer confirms or edits it, and a node charges the card."""

from typing import Any, Literal, Self

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel, GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolCall
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Overwrite, interrupt
from pydantic import BaseModel, Field, PositiveInt
from tools import PRICES, Order, charge_card, ledger, put_in_cart

from outlive import CurrentRun, EffectFailed, IntentConflict, NoAnswer
from outlive_langgraph import durable


class Scripted(GenericFakeChatModel):
    def bind_tools(self, *args: Any, **kwargs: Any) -> Self:
        return self


CALLS = [
    ToolCall(name="put_in_cart", args={"item": "teapot", "quantity": 1}, id="1"),
    ToolCall(name="put_in_cart", args={"item": "cup", "quantity": 4}, id="2"),
]
SCRIPT = [AIMessage("", tool_calls=CALLS), AIMessage("That is a teapot and four cups.")]

# For a real model, put "provider:name" here, install its langchain-* package and set its API key.
MODEL: str | BaseChatModel = Scripted(messages=iter(SCRIPT))


class Confirmed(BaseModel):
    cart: dict[Literal["teapot", "cup"], PositiveInt] = Field(min_length=1)


def confirm(state: Order) -> Command[Literal["charge"]]:
    try:
        answer = interrupt({"cart": state["cart"]}, response_schema=Confirmed)
    except NoAnswer:
        return Command(update={"messages": [AIMessage("Nothing was ordered.")]})
    return Command(update={"cart": Overwrite(answer.cart)}, goto="charge")


def charge(state: Order) -> dict[str, Any]:
    cents = sum(PRICES[item] * quantity for item, quantity in state["cart"].items())
    try:
        receipt = charge_card(cents)
    except EffectFailed:
        return {"messages": [AIMessage("Your card was declined.")]}
    except IntentConflict:
        return {"messages": [AIMessage("This order was already paid, with another amount.")]}
    return {"receipt": receipt, "messages": [AIMessage(f"Paid {cents} cents.")]}


builder = StateGraph(Order)
builder.add_node("clerk", create_agent(MODEL, [put_in_cart], state_schema=Order))
builder.add_node(confirm).add_node(charge)
builder.add_edge(START, "clerk").add_edge("clerk", "confirm")


def options(run: CurrentRun) -> dict[str, Any]:
    return {"config": {"configurable": {"checkpoint_id": run.data.get("fork_from")}}}


checkout = durable(builder.compile(), ledger, name="checkout", options=options)
