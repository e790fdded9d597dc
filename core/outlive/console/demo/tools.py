"""The shop's tools, and the outside services behind them. None of them reaches anything."""

from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from outlive import Effect, Refused, TryAgain, WaitFor, current_effect, current_run

OrderId = Annotated[str, Field(description="The order, as in order-1042.")]
Cents = Annotated[int, Field(ge=1, le=50_000, description="The amount, in cents.")]


class Address(BaseModel):
    name: str = Field(description="Who signs for the parcel.")
    street: str
    city: str
    country: Literal["GB", "IE", "FR", "DE"]


class Receipt(BaseModel):
    reference: str = Field(description="The bank's reference for the payment.")
    cents: Cents


def _reference(prefix: str) -> str:
    return f"{prefix}-{current_effect().key[-8:]}"


def _is_first_send() -> bool:
    """What goes wrong does so once, so that sending it again succeeds."""
    return current_effect().attempt == 1


def look_up_order(order_id: OrderId) -> dict[str, Any]:
    return {"order": order_id, "item": "Stoneware teapot", "cents": 12_900, "status": "shipped"}


def ask_staff(order_id: OrderId, question: str) -> dict[str, Any]:
    return {"answer": current_run().ask({"order": order_id, "question": question})}


def fetch_invoice(order_id: OrderId) -> dict[str, str]:
    try:
        _connect_to_accounts()
    except OSError as error:
        raise RuntimeError(f"The invoice for {order_id} could not be fetched.") from error
    return {"invoice": f"{order_id}.pdf"}


def _connect_to_accounts() -> None:
    if current_run().attempt == 1:
        raise ConnectionRefusedError("accounts.example refused the connection")


def refund(
    order_id: OrderId,
    cents: Cents,
    reason: Annotated[Literal["damaged", "late", "recalled"], Field(description="For the books.")],
    notify: Annotated[bool, Field(description="Tell the customer by mail.")] = True,
    note: Annotated[str | None, Field(max_length=200, description="On the statement.")] = None,
) -> Receipt:
    """Pay money back to the card that the order was paid with."""
    return Receipt(reference=_reference("re"), cents=cents)


def send_replacement(
    order_id: OrderId,
    to: Address,
    insured_for: Annotated[Decimal, Field(ge=0, decimal_places=2, description="In euros.")],
    express: Annotated[bool, Field(description="Deliver on the next day.")] = False,
) -> dict[str, str]:
    """Send the order's items again, free of charge."""
    return {"tracking": _reference("pw")}


def reverse_payment(order_id: OrderId, cents: Cents) -> Receipt:
    """Take back a payment that was made by mistake."""
    if _is_first_send():
        raise TimeoutError("The bank did not answer within 30 seconds.")
    return Receipt(reference=_reference("rv"), cents=cents)


def book_pickup(order_id: OrderId) -> dict[str, str]:
    """Have a courier collect a return."""
    if _is_first_send():
        raise ConnectionResetError("Parcelways closed the connection.")
    return {"pickup": _reference("pw")}


def find_pickup(effect: Effect) -> None:
    """Parcelways lists a booking only on the next day, so this cannot tell."""


def reserve_stock(order_id: OrderId, item: str) -> dict[str, str]:
    if item == "blue-mug" and _is_first_send():
        raise WaitFor(f"restocked:{item}")
    return {"reservation": _reference("st")}


def release_stock(effect: Effect) -> dict[str, Any]:
    return {"released": effect.args["item"]}


def charge_card(order_id: OrderId, cents: Cents, card: str) -> Receipt:
    if card == "prepaid" and _is_first_send():
        raise Refused("The card has too little on it.")
    return Receipt(reference=_reference("ch"), cents=cents)


def void_charge(effect: Effect) -> Receipt:
    return Receipt(reference=_reference("vo"), cents=effect.args["cents"])


def send_mail(to: str, subject: str) -> dict[str, str]:
    if "sale" in subject and _is_first_send():
        raise TryAgain("Today's quota of mails is used up.", after=timedelta(hours=6))
    return {"message": _reference("ml")}


def pay_supplier(supplier: str, cents: Cents) -> Receipt:
    return Receipt(reference=_reference("tr"), cents=cents)
