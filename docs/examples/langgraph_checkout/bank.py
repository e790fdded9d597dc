"""A stand-in for a card processor, which charges whenever it is asked. Its books are bank.txt."""

import os
import signal
from pathlib import Path

BOOKS = Path("bank.txt")


class CardDeclined(Exception):
    pass


def charge(customer: str, cents: int, reference: str) -> str:
    if cents > 20_000:
        raise CardDeclined("The amount is over the card's limit.")
    with BOOKS.open("a") as books:
        print(reference, customer, cents, file=books)
    if os.environ.get("DIE_AFTER_CHARGE"):
        os.kill(os.getpid(), signal.SIGKILL)
    return _receipt(reference)


def find(reference: str) -> str | None:
    charged = BOOKS.exists() and reference in BOOKS.read_text().split()
    return _receipt(reference) if charged else None


def _receipt(reference: str) -> str:
    return f"r-{reference[-8:]}"
