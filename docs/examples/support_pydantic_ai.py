"""A support agent on Pydantic AI: lookup, approval, refund and a remembered preference.

Needs the `pydantic-ai` extra, and support_chat.py beside it.
Run it with `python support_pydantic_ai.py`.
"""

import pydantic_ai
from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models import Model
from pydantic_ai.models.function import FunctionModel
from support_chat import look_up, play

from outlive import Durable, Ledger
from outlive_pydantic_ai import durable, memory_tools

REPLIES = [
    ModelResponse([ToolCallPart("look_up", {"order_id": "17"})]),
    ModelResponse([ToolCallPart("refund", {"order_id": "17", "cents": 2500})]),
    ModelResponse([ToolCallPart("store_memory", {"text": "Prefers contact by email"})]),
    ModelResponse([TextPart("Order 17 is refunded.")]),
    ModelResponse([ToolCallPart("recall_memories", {"query": "contact"})]),
    ModelResponse([TextPart("By email, as you asked.")]),
]
# For a real model, put its name here, install its provider's package and set its API key.
MODEL: str | Model = FunctionModel(lambda messages, info: REPLIES.pop(0))


def build(ledger: Ledger) -> Durable:
    @ledger.effect(intent="refund:{order_id}", approval=True)
    def refund(order_id: str, cents: int) -> str:
        """Refund an order."""
        print(f"bank: refunded {cents} cents for order {order_id}")
        return "Refunded."

    agent = Agent(
        name="support",
        instructions="Look an order up before you refund it. Store and recall preferences.",
        model=MODEL,
        tools=[look_up, refund, *memory_tools],
    )
    return durable(agent, ledger)


if __name__ == "__main__":
    pydantic_ai.BANNER_ENABLED = False
    play(build)
