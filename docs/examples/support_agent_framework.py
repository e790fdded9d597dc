"""A support agent on Agent Framework: lookup, approval, refund and a remembered preference.

Needs the `agent-framework` extra, and support_chat.py beside it.
Run it with `python support_agent_framework.py`.
"""

from typing import Any

from agent_framework import (
    Agent,
    BaseChatClient,
    ChatMiddlewareLayer,
    ChatResponse,
    Content,
    FunctionInvocationLayer,
    Message,
    tool,
)
from support_chat import look_up, play

from outlive import Durable, Ledger
from outlive_agent_framework import durable, memory_tools

SCRIPT: list[Content | str] = [
    Content.from_function_call("1", "look_up", arguments={"order_id": "17"}),
    Content.from_function_call("2", "refund", arguments={"order_id": "17", "cents": 2500}),
    Content.from_function_call("3", "store_memory", arguments={"text": "Prefers contact by email"}),
    "Order 17 is refunded.",
    Content.from_function_call("4", "recall_memories", arguments={"query": "contact"}),
    "By email, as you asked.",
]


class Scripted(FunctionInvocationLayer[Any], ChatMiddlewareLayer[Any], BaseChatClient[Any]):
    async def _inner_get_response(self, **_: Any) -> ChatResponse:
        return ChatResponse(messages=Message("assistant", [SCRIPT.pop(0)]))


CLIENT = Scripted()  # For a real model, put its chat client here.


def build(ledger: Ledger) -> Durable:
    @tool
    @ledger.effect(intent="refund:{order_id}", approval=True)
    def refund(order_id: str, cents: int) -> str:
        """Refund an order."""
        print(f"bank: refunded {cents} cents for order {order_id}")
        return "Refunded."

    agent = Agent(
        CLIENT,
        name="support",
        instructions="Look an order up before you refund it. Store and recall preferences.",
        tools=[tool(look_up), refund, *memory_tools],
    )
    return durable(agent, ledger)


if __name__ == "__main__":
    play(build)
