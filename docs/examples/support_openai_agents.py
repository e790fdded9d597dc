"""A support agent on the OpenAI Agents SDK: lookup, approval, refund and a remembered preference.

Needs the `openai-agents` extra, and support_chat.py beside it.
Run it with `python support_openai_agents.py`.
"""

from agents import Agent, Model, function_tool, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call
from support_chat import look_up, play

from outlive import Durable, Ledger
from outlive_openai_agents import durable, memory_tools

SCRIPT = ScriptedModel(
    [
        [function_call("look_up", {"order_id": "17"}, call_id="1")],
        [function_call("refund", {"order_id": "17", "cents": 2500}, call_id="2")],
        [function_call("store_memory", {"text": "Prefers contact by email"}, call_id="3")],
        [assistant_message("Order 17 is refunded.")],
        [function_call("recall_memories", {"query": "contact"}, call_id="4")],
        [assistant_message("By email, as you asked.")],
    ]
)
MODEL: str | Model = SCRIPT  # For a real model, put its name here and set OPENAI_API_KEY.


def build(ledger: Ledger) -> Durable:
    @function_tool
    @ledger.effect(intent="refund:{order_id}", approval=True)
    def refund(order_id: str, cents: int) -> str:
        """Refund an order."""
        print(f"bank: refunded {cents} cents for order {order_id}")
        return "Refunded."

    agent = Agent(
        name="support",
        instructions="Look an order up before you refund it. Store and recall preferences.",
        model=MODEL,
        tools=[function_tool(look_up), refund, *memory_tools],
    )
    return durable(agent, ledger)


if __name__ == "__main__":
    set_tracing_disabled(True)
    play(build)
