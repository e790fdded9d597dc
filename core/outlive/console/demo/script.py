"""What the shop's models say."""

import asyncio
import itertools
import re
import secrets
import threading
from collections.abc import AsyncIterator, Sequence
from typing import Any

from outlive.adapter import Message, ToolUse

_ADDRESS = {"name": "Ben Okafor", "street": "12 Mill Lane", "city": "Leeds", "country": "GB"}

# By a word of the customer's: what the model says, the tool that it calls, and the arguments.
_REMEDIES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "cracked": (
        "I am sorry about that. The order is within its 30 days, so I will refund it in full.",
        "refund",
        {"cents": 12_900, "reason": "damaged", "note": "Cracked in transit; no return needed."},
    ),
    "late": (
        "It came four days after we promised. I will refund the postage.",
        "refund",
        {"cents": 495, "reason": "late"},
    ),
    "never": (
        "The carrier has lost track of it. I will send another by express.",
        "send_replacement",
        {"to": _ADDRESS, "insured_for": "129.00", "express": True},
    ),
    "twice": (
        "I can see both payments. I will reverse the second.",
        "reverse_payment",
        {"cents": 12_900},
    ),
    "send back": ("Of course. I will book a courier to collect it.", "book_pickup", {}),
    "engrave": (
        "I will ask the workshop.",
        "ask_staff",
        {"question": "Can this teapot still be engraved before it ships?"},
    ),
    "invoice": ("I will fetch it for you.", "fetch_invoice", {}),
}


def _calling(text: str, tool: str, args: dict[str, Any]) -> Message:
    call = ToolUse(id=f"call-{secrets.token_hex(4)}", name=tool, args=args)
    return Message(role="assistant", text=text, calls=(call,))


def support(said: Sequence[Message]) -> Message:
    """It looks the order up, tries the remedy that fits, and says how that went."""
    asked, last = said[0].text, said[-1].text
    if not (order := re.search(r"order-\d+", asked)):
        return Message(role="assistant", text="Gladly. Which order is it about?")
    steps = [("Let me look at that order.", "look_up_order", dict[str, Any]())]
    steps += [remedy for word, remedy in _REMEDIES.items() if word in asked]
    if (turn := len(said) // 2) < len(steps):
        text, tool, args = steps[turn]
        return _calling(text, tool, {"order_id": order[0], **args})
    if len(steps) == 1:
        text = f"We sent {order[0]} on Monday by Parcelways. It should be with you in two days."
    elif last.startswith("{"):
        text = f"That is done for {order[0]}. Is there anything else that I can help with?"
    else:
        text = "I am sorry, I could not do that. A colleague will write to you today."
    return Message(role="assistant", text=text)


def going_in_circles(said: Sequence[Message]) -> Message:
    order = f"order-{900 + len(said)}"
    return _calling("Nothing so far. I will try another.", "look_up_order", {"order_id": order})


async def commentary(until: threading.Event, _: Sequence[Message]) -> AsyncIterator[str]:
    findings = itertools.cycle(
        ["arrived on time.", "is with the courier.", "is a day late, and the customer knows."]
    )
    yield "I am going through this week's parcels, one by one.\n"
    for number, finding in enumerate(findings, 1100):
        for word in f"\nOrder {number} {finding}".split(" "):
            if until.is_set():
                return
            yield f"{word} "
            await asyncio.sleep(0.5)
