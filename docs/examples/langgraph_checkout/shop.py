"""The shop's command line. Each command is a process of its own."""

import json
import sys

from graph import checkout
from tools import ledger

from outlive import Run

USER = "ann"


def order(thread: str, text: str) -> Run:
    return checkout.run_sync(text, thread=thread, user=USER)


def confirm(thread: str, edited_cart: str | None = None) -> Run:
    (run,) = ledger.runs.list(thread=thread, status="waiting")
    (wait,) = run.waits
    cart = json.loads(edited_cart) if edited_cart else wait.payload["cart"]
    ledger.waits.answer(wait.id, {"cart": cart}, by=USER)
    return checkout.resume_sync(run.id)


def recover(thread: str) -> Run:
    """A worker would do this by itself: `outlive worker graph:checkout`."""
    (run,) = ledger.runs.list(thread=thread, status="running")
    return checkout.resume_sync(run.id)


def rewind(thread: str) -> Run:
    """Go back to before the customer was asked."""
    history = checkout.graph.get_state_history({"configurable": {"thread_id": thread}})
    before = next(state for state in history if state.next == ("confirm",))
    data = {"fork_from": before.config["configurable"]["checkpoint_id"]}
    return checkout.run_sync(None, thread=thread, user=USER, data=data)


if __name__ == "__main__":
    commands = {command.__name__: command for command in (order, confirm, recover, rewind)}
    if len(sys.argv) < 3 or sys.argv[1] not in commands:
        sys.exit(f"Usage: python shop.py {'|'.join(commands)} THREAD [ARGUMENT]")
    with ledger:
        run = commands[sys.argv[1]](*sys.argv[2:])
    print(f"{run.status}: {json.dumps(run.waits[0].payload) if run.waits else run.text}")
