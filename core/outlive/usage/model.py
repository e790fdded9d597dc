from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

from outlive.db.records import Record


@dataclass(frozen=True)
class ModelUsage:
    """What one model call used, as its provider reported it."""

    model: str
    input_tokens: int = 0
    output_tokens: int = 0


class UsageTotal(Record):
    model_calls: int
    input_tokens: int
    output_tokens: int
    amount: Decimal
    """The sum of the application's charges, in its own unit."""


class UsageEntry(UsageTotal):
    """One recorded model call, or one charge."""

    name: str
    """The model, or what was charged for."""
    run_id: str | None
    user: str | None
    at: datetime
