"""The functions and types that the programs of every framework share."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

from outlive_conformance.differential.world import Call, call


class Receipt(BaseModel):
    order: str
    cents: int


@dataclass
class Quote:
    price: Decimal
    until: date


QUOTE = Quote(Decimal("25.10"), date(2031, 5, 17))


async def pay(order: str, cents: int) -> dict[str, Any]:
    """Pay for an order."""
    return {"paid": order, "cents": cents}


def mail(to: str, body: str) -> str:
    """Send a mail."""
    return f"Mailed {to}."


async def audit(line: str) -> None:
    """Add a line to the audit trail."""


async def look_up(order: str) -> str:
    """Look an order up."""
    return f"Order {order} is open."


def paying(order: str, cents: int = 100) -> Call:
    return call("pay", order=order, cents=cents)
