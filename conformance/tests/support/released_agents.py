"""The agents whose runs wait in the released databases."""

from dataclasses import dataclass

from agents import Agent, function_tool
from agents.testing import ScriptedModel

from outlive_conformance import harnesses
from outlive_conformance.protocol import Blueprint, Call, Message

KEYS = "released:not-a-secret-not-a-secret-not-a-secret-0000"
ROUNDS = [("charge", {"order_id": "17"}), ("refund", {"order_id": "17", "cents": 500})]


class Shop:
    """In each framework: charge an order, refund it behind the framework's approval, and say so."""

    def __init__(self, ledger, frameworks=harnesses.KNOWN):
        self.done = []

        @ledger.effect
        def charge(order_id: str) -> str:
            """Charge an order."""
            self.done.append("charge")
            return "charged"

        @ledger.effect(intent="refund:{run.thread}:{order_id}")
        def refund(order_id: str, cents: int) -> str:
            """Refund an order."""
            self.done.append(f"refund {cents}")
            return "refunded"

        self.agents = {
            framework: harnesses.load(framework).durable(
                Blueprint(
                    framework.replace("-", "_"), self.reply, [charge, refund], frozenset({"refund"})
                ),
                ledger,
            )
            for framework in frameworks
        }

    async def reply(self, shown):
        self.done.append("model")
        results = [message.text for message in shown if message.role == "tool"]
        if len(results) < len(ROUNDS):
            return Message("model", calls=(Call(f"call_{len(results)}", *ROUNDS[len(results)]),))
        return Message("model", " ".join(results))


@dataclass
class Customer:
    name: str


def token_agent(*replies):
    @function_tool(needs_approval=True)
    def close_account() -> str:
        """Close the account."""
        return "closed"

    return Agent(name="accounts", model=ScriptedModel(list(replies)), tools=[close_account])
