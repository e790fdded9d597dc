"""Unit tests. They need no graph and no model, and touch no real ledger."""

from pathlib import Path

import bank
import pytest
from tools import charge_card, ledger, put_in_cart

from outlive import CurrentRun, EffectFailed, IntentConflict


@pytest.fixture(autouse=True)
def books(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(bank, "BOOKS", tmp_path / "bank.txt")


def test_only_what_is_sold_goes_into_the_cart() -> None:
    call = {"type": "tool_call", "name": "put_in_cart", "id": "1"}
    cups = put_in_cart.invoke({**call, "args": {"item": "cup", "quantity": 2}})
    yacht = put_in_cart.invoke({**call, "args": {"item": "yacht", "quantity": 1}})
    assert cups.update["cart"] == {"cup": 2}
    assert "cannot be ordered" in yacht.content


@pytest.mark.outlive(user="ann", thread="order-1")
def test_an_order_is_charged_once(outlive_run: CurrentRun) -> None:
    assert charge_card(2500) == charge_card(2500)
    with pytest.raises(IntentConflict):
        charge_card(600)
    assert bank.BOOKS.read_text().split()[1:] == ["ann", "2500"]


def test_a_declined_order_can_still_be_paid() -> None:
    with ledger.testing(user="bob"):
        with pytest.raises(EffectFailed, match="over the card's limit"):
            charge_card(99_000)
        charge_card(600)
    assert bank.BOOKS.read_text().split()[1:] == ["bob", "600"]
