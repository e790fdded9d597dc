"""The support agent of the incident test. Its model is scripted, and its bank is a file."""

import json
import os
import signal

from agents import Agent, function_tool
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from outlive import Ledger, current_effect
from outlive_openai_agents import durable

DOOMED = __name__ == "__main__"

ledger = Ledger(lease=1 if DOOMED else 15)


def tell_bank(**request):
    """The bank does not deduplicate: each line is money that has moved."""
    with open(os.environ["BANK"], "a") as bank:
        print(json.dumps(request), file=bank)


@function_tool
@ledger.effect(intent="refund:{order}")
def refund(order: str, cents: int) -> str:
    """Refund an order."""
    tell_bank(refund=order, cents=cents, key=current_effect().key)
    if DOOMED:
        os.kill(os.getpid(), signal.SIGKILL)
    return "the bank's receipt"


@function_tool(needs_approval=True)
@ledger.effect(intent="credit:{customer}")
def credit(customer: str, cents: int) -> str:
    """Give a customer store credit."""
    tell_bank(credit=customer, cents=cents)
    return f"{cents} cents credited"


def respond(call):
    last = call.input[-1]
    if last.get("type") == "function_call_output":
        return ModelStep(output=[assistant_message(f"Done: {last['output']}.")])
    if "Refund" in str(last["content"]):
        tool, args = "refund", {"order": "17", "cents": 4200}
    else:
        tool, args = "credit", {"customer": "bob", "cents": 1500}
    return ModelStep(output=[function_call(tool, args, call_id=f"call-{tool}")])


model = ScriptedModel([ModelStep.respond(respond)] * 4)
support = durable(Agent(name="support", model=model, tools=[refund, credit]), ledger)

if DOOMED:
    support.run_sync("Make up for my late parcel", thread="t2", user="bob", run_id="msg-4710")
    support.run_sync("Refund order 17", thread="t1", user="ann", run_id="msg-4711")
