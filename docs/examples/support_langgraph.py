"""A support agent on LangGraph: lookup, approval, refund and a remembered preference.

Needs the `langgraph` extra, and support_chat.py beside it.
Run it with `python support_langgraph.py`.
"""

from typing import Any, Self

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel, GenericFakeChatModel
from langchain_core.messages import AIMessage
from support_chat import look_up, play

from outlive import Durable, Ledger
from outlive_langgraph import durable, memory_tools


def call(name: str, **args: Any) -> AIMessage:
    return AIMessage("", tool_calls=[{"name": name, "args": args, "id": name}])


SCRIPT = [
    call("look_up", order_id="17"),
    call("refund", order_id="17", cents=2500),
    call("store_memory", text="Prefers contact by email"),
    AIMessage("Order 17 is refunded."),
    call("recall_memories", query="contact"),
    AIMessage("By email, as you asked."),
]


class Scripted(GenericFakeChatModel):
    def bind_tools(self, *args: Any, **kwargs: Any) -> Self:
        return self


# For a real model, put "provider:name" here, install its langchain-* package and set its API key.
MODEL: str | BaseChatModel = Scripted(messages=iter(SCRIPT))


def build(ledger: Ledger) -> Durable:
    @ledger.effect(intent="refund:{order_id}", approval=True)
    def refund(order_id: str, cents: int) -> str:
        """Refund an order."""
        print(f"bank: refunded {cents} cents for order {order_id}")
        return "Refunded."

    agent = create_agent(
        name="support",
        system_prompt="Look an order up before you refund it. Store and recall preferences.",
        model=MODEL,
        tools=[look_up, refund, *memory_tools],
    )
    return durable(agent, ledger)


if __name__ == "__main__":
    play(build)
