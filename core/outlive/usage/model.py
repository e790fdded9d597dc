from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal, InvalidOperation

from outlive.db.records import Record
from outlive.errors import UsageError


@dataclass(frozen=True)
class ModelUsage:
    """What one model call used, as its provider reported it."""

    model: str
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    """Those of `input_tokens` that were read from the provider's cache."""
    reasoning_tokens: int = 0
    """Those of `output_tokens` that the model spent on thinking."""


class UsageTotal(Record):
    """The sum of some model calls and charges."""

    model_calls: int
    input_tokens: int
    output_tokens: int
    amount: Decimal
    """The sum of the application's charges, in its own unit."""
    cached_tokens: int = 0
    """Part of `input_tokens`."""
    reasoning_tokens: int = 0
    """Part of `output_tokens`."""


class UsageEntry(UsageTotal):
    """One recorded model call, or one charge. It has the fields of `UsageTotal` too."""

    name: str
    """The model, or what was charged for."""
    run_id: str | None
    user: str | None
    at: datetime


def micros_of(amount: Decimal | int | float | str, what: str) -> int:
    try:
        micros = Decimal(str(amount)).scaleb(6)
        if micros == micros.to_integral_value() and abs(micros) < 10**18:
            return int(micros)
    except InvalidOperation:
        pass
    raise UsageError(f"{what} is a number with at most six decimal places, not {amount!r}.")
