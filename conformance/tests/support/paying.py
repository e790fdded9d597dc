"""Small programs that pay someone, for the tests of what must not be sent twice."""

import asyncio
import uuid

import pytest
from pydantic import BaseModel, Field

from outlive import (
    OutcomeUnknown,
    current_run,
)


def first_attempt():
    return current_run().attempt == 1


async def confirm() -> str:
    """Ask a person."""
    return await current_run().ask.aio("Go on?")


def paying_job(desk, ledger=None, **effect):
    pay = (ledger or desk.ledger).effect(name="pay")(desk.sender("pay", **effect))

    async def cashier(what):
        return await pay(what)

    return (ledger or desk.ledger).job(cashier)


def work_off(ledger, *agents):
    asyncio.run(ledger.worker(*agents, poll=0.01, concurrency=1).run(until_idle=True))


class Payment(BaseModel):
    to: str
    id: uuid.UUID = Field(default_factory=uuid.uuid4)


def by_data(desk):
    pay = desk.effect("pay")

    async def cashier(_):
        return await pay(current_run().data)

    return desk.ledger.job(cashier)


def left_unknown_by(text):
    return pytest.raises(OutcomeUnknown, check=lambda error: text in error.effect.error)
