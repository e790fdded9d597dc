"""What the clerk can do, and what changes the world."""

from typing import Annotated, NotRequired

import bank
from langchain.agents import AgentState
from langchain.tools import InjectedToolCallId, tool
from langchain_core.messages import ToolMessage
from langgraph.types import Command

from outlive import Applied, Effect, Ledger, NotApplied, current_effect, current_run

ledger = Ledger()  # $OUTLIVE_URL, else ./outlive.db

PRICES = {"teapot": 2500, "cup": 600}


def merge(cart: dict[str, int], changes: dict[str, int]) -> dict[str, int]:
    return {item: quantity for item, quantity in (cart | changes).items() if quantity}


class Order(AgentState[None]):
    cart: Annotated[dict[str, int], merge]
    receipt: NotRequired[str]


@tool
def put_in_cart(
    item: str, quantity: int, call_id: Annotated[str, InjectedToolCallId]
) -> Command[str] | str:
    """Set how many of an item the cart holds."""
    if item not in PRICES or quantity < 0:
        return f"That cannot be ordered. We sell: {', '.join(PRICES)}."
    done = ToolMessage(f"The cart holds {quantity} of {item}.", tool_call_id=call_id)
    return Command(update={"cart": {item: quantity}, "messages": [done]})


def find_charge(effect: Effect) -> Applied | NotApplied:
    receipt = bank.find(effect.key)
    return Applied(receipt) if receipt else NotApplied()


# A thread is one order. The intent holds in every branch of its history.
@ledger.effect(intent="charge:{run.thread}", fail_on=bank.CardDeclined, reconcile=find_charge)
def charge_card(cents: int) -> str:
    customer = current_run().user
    assert customer is not None
    return bank.charge(customer, cents, reference=current_effect().key)
