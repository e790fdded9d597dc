"""An approver's edit is carried out as it was entered, refused at once, or asked about again."""

import functools
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal, Optional, TypedDict
from uuid import UUID

import pytest
from pydantic import AfterValidator, BaseModel, Field, create_model

from outlive import InvalidInput, WaitClosed, current_run
from outlive.base import flow
from outlive.values.schemas import conformed, faults
from outlive.waits.tables import waits

NAN, INF = float("nan"), float("inf")


class Line(BaseModel):
    sku: str = Field(pattern="^[A-Z]+$", alias="SKU")
    count: int = Field(1, ge=1)


def asking(ledger, fn, *args, **policy):
    """A job that calls `fn` behind an approval, and its wait."""
    effect = ledger.effect(approval=True, **policy)(fn)
    job = ledger.job(lambda: effect(*args), name="desk")
    return job, job.run_sync(run_id="r").waits[0]


def refusal(ledger, wait, **edits):
    with pytest.raises(InvalidInput) as raised:
        ledger.waits.approve(wait, by="ann", args=edits)
    return raised.value.fields


def forget_schemas(ledger):
    flow.run(ledger._store.write(lambda tx: tx.update(waits, {"run_id": "r"}, terms=None)))


def test_an_edit_is_checked_against_the_parameters_and_arrives_in_their_types(ledger):
    sent = []

    def pay(
        cents: Annotated[int, Field(ge=1)],
        rate: float,
        lines: list[Line],
        fee: Annotated[Decimal, Field(gt=0, decimal_places=2)] = Decimal(1),
        on: date | None = None,
        to: UUID | None = None,
        via: Literal["card", "bank"] = "card",
        client: str = "secret",
    ):
        sent.append((cents, rate, lines, fee, on, to))

    job, wait = asking(ledger, pay, 500, 5, [Line(SKU="A")], ignore=["client"])
    assert list(wait.accepts["properties"]) == list(wait.args)
    for bad, shown in (150.5, "150.5"), (None, "null"), (True, "true"), ("150", '"150"'):
        assert refusal(ledger, wait, cents=bad, rate=1) == {
            "cents": f"must be a whole number, not {shown}"
        }
    for name, wrong in {
        "cents": [0, NAN, INF, Decimal("1.5"), object()],
        "rate": [NAN, -INF, Decimal("NaN"), "5"],
        "fee": ["all", "NaN", "-1", -1, 1.001, "1.001"],
        "on": ["2030-02-30", "0", 5],
        "to": ["17"],
        "via": ["cash"],
        "client": ["other"],
    }.items():
        for bad in wrong:
            assert list(refusal(ledger, wait, **{name: bad})) == [name], bad
    lines = [{"sku": "a"}, {"SKU": "B", "count": 0}, {}]
    assert list(refusal(ledger, wait, lines=lines[:1])) == ["lines.0.sku"]
    assert len(refusal(ledger, wait, lines=lines)) >= 3

    lines, to = [{"sku": "B", "count": 2.0}, Line(SKU="C")], UUID(int=1)
    edits = {"cents": 150.0, "rate": 5.5, "lines": lines, "fee": 19.99, "on": "2030-01-31"}
    ledger.waits.approve(wait, by="ann", args=edits | {"to": to})
    assert job.resume_sync("r").status == "completed"
    lines = [Line(SKU="B", count=2), Line(SKU="C")]
    assert repr(sent) == repr([(150, 5.5, lines, Decimal("19.99"), date(2030, 1, 31), to)])
    with pytest.raises(WaitClosed):
        ledger.waits.approve(wait, by="bob", args={"cents": 0})


class Price(BaseModel):
    cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)]
    note: str = ""


class Order(BaseModel):
    price: Price
    seal: bytes = b""
    note: str = ""


class Gift(Order):
    to: str = ""


def test_what_an_edit_leaves_alone_is_sent_as_it_was_shown(sqlite_ledger):
    def pay(orders: list[Order], order: Order):
        return orders, order

    order = Gift(price=Price(cents=1), seal=b"\xff", to="bea")
    job, wait = asking(sqlite_ledger, pay, [order, order], order)
    shown = wait.payload["args"]["order"]
    assert refusal(sqlite_ledger, wait, order=shown | {"ntoe": "x"}) == {
        "order.ntoe": "is not a known field"
    }
    inner = shown | {"price": {"cents": 100, "note": "x"}}
    sqlite_ledger.waits.approve(wait, by="ann", args={"order": inner})
    [wait] = job.resume_sync("r").waits
    assert "order.price.cents would be sent as 10000, not as 100" in wait.problem
    edits = {"orders": [shown], "order": shown | {"note": "x"}}
    sqlite_ledger.waits.approve(wait, by="ann", args=edits)
    assert job.resume_sync("r").output == ([order], order.model_copy(update={"note": "x"}))


@pytest.mark.parametrize(
    ("kind", "number"), [(float, 10**400), (Annotated[int, AfterValidator(abs)], -7)], ids="ab"
)
def test_a_number_is_never_sent_as_another(sqlite_ledger, kind, number):
    def pay(amount: kind): ...

    job, wait = asking(sqlite_ledger, pay, 5)
    sqlite_ledger.waits.approve(wait, by="ann", args={"amount": number})
    assert job.resume_sync("r").waits[0].problem


class Terms(TypedDict):
    due: date


def test_every_way_to_write_a_type_counts(sqlite_ledger):
    count, text = create_model("Part", n=(int, 0)), create_model("Part", n=(str, ""))

    def pay(
        _,
        a: "date",
        b: Optional["date"],
        c: Terms,
        d: count,
        e: text,
        f: int = None,  # noqa: RUF013
    ):
        return repr((a, b, c, d.n, e.n, f))

    job, wait = asking(sqlite_ledger, functools.partial(pay, 0), *[None] * 5, 1, name="pay")
    day, text = date(2030, 1, 31), "2030-01-31"
    edits = {"a": text, "b": text, "c": {"due": text}, "d": {"n": 1}, "e": {"n": "x"}, "f": None}
    sqlite_ledger.waits.approve(wait, by="ann", args=edits)
    assert job.resume_sync("r").output == repr((day, day, {"due": day}, 1, "x", None))


def test_no_schema_makes_a_check_endless():
    assert faults({"pattern": r"^(\w+\s?)+$"}, "a" * 99 + "!")
    assert faults({"type": "string", "pattern": r"^\p{L}+$"}, 5)
    assert faults({"uniqueItems": True}, [{"n": n} for n in (*range(20_000), 19_999)])
    below = {"anyOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}]}
    members = {k: {"properties": {"in": below, "n": {"type": "integer"}}} for k in "ab"}
    value = functools.reduce(lambda inner, _: {"in": inner}, range(40), {"n": 0.5})
    schema = below | {"$defs": members}
    assert faults(schema, conformed(schema, value)) == {
        "in." * 40 + "n": "must be a whole number, not 0.5"
    }


def test_an_edit_is_checked_while_others_may_write(sqlite_ledger):
    class Meddling(dict):
        def items(self):
            sqlite_ledger.waits.reject(wait, by="bob")
            return super().items()

    _, wait = asking(sqlite_ledger, lambda cents: cents, 5, name="pay")
    with pytest.raises(WaitClosed, match="rejected by bob"):
        sqlite_ledger.waits.approve(wait, by="ann", args=Meddling(cents=1))


def test_what_the_approver_has_not_changed_is_not_blamed(sqlite_ledger):
    def pay(cents: int, split: dict[str, int]):
        return split

    _, wait = asking(sqlite_ledger, pay, "500", {"a": 0.5, "b": 1})
    assert list(refusal(sqlite_ledger, wait, cents="500", split={"a": 0.5, "b": 1.5})) == [
        "split.b"
    ]


def test_without_a_schema_an_edit_must_be_like_what_was_shown(sqlite_ledger):
    job, wait = asking(sqlite_ledger, lambda *args: args, 500, 0.5, name="pay")
    assert list(refusal(sqlite_ledger, wait, args=[500, NAN])) == ["args.1"]
    sqlite_ledger.runs.cancel("r")

    pay = sqlite_ledger.effect(approval=True, name="send")(lambda cents, split: repr(cents))
    job = sqlite_ledger.job(lambda: pay(500, {"a": 1}), name="other")
    [wait] = job.run_sync(run_id="s").waits
    for bad in 150.5, None, NAN, True, "150":
        assert list(refusal(sqlite_ledger, wait, cents=bad)) == ["cents"]
    assert list(refusal(sqlite_ledger, wait, split={"a": 1.5})) == ["split.a"]
    sqlite_ledger.waits.approve(wait, by="ann", args={"cents": 150.0})
    assert job.resume_sync("s").output == "150"


def test_an_edit_that_was_taken_without_a_schema_is_checked_before_it_is_sent(sqlite_ledger):
    def pay(cents: int | None = None):
        return cents

    job, wait = asking(sqlite_ledger, pay)
    forget_schemas(sqlite_ledger)
    sqlite_ledger.waits.approve(wait.id, by="ann", args={"cents": True})
    [again] = job.resume_sync("r").waits
    assert "cents must be a whole number or null, not true" in again.problem


def test_an_edit_that_only_the_run_can_refuse_is_asked_about_again(ledger):
    banned, sent = {"13"}, []

    def known(order):
        if order in banned:
            raise ValueError("there is no such order")
        return order

    @ledger.effect(intent=lambda order: f"pay:{int(order)}", approval=lambda cents: cents > 1)
    def pay(order: Annotated[str, AfterValidator(known)], cents: int):
        sent.append((order, cents))

    def work():
        pay("17", 500)
        return current_run().ask("Done?")

    pay("18", 1)
    job = ledger.job(work)
    [wait] = job.run_sync(run_id="r").waits
    problems = {"13": "order: there is no such order", "x": "invalid literal", "18": "pay:18 has"}
    for order, problem in [*problems.items()] * 2:
        ledger.waits.approve(wait, by="ann", args={"order": order})
        [wait] = job.resume_sync("r").waits
        assert problem in wait.problem and "approved by ann" in wait.problem
        assert wait.args == {"order": "17", "cents": 500}

    banned.clear()  # an edit that has been asked about again stays undone
    ledger.waits.approve(wait, by="ann", args={"order": "19"})
    [wait] = job.resume_sync("r").waits
    banned.add("19")  # and one that has been sent stays sent
    ledger.waits.answer(wait, "yes", by="ann")
    assert (job.resume_sync("r").output, sent) == ("yes", [("18", 1), ("19", 500)])


@pytest.mark.parametrize(
    ("schema", "value", "found"),
    [
        ({"type": "object", "required": ["a"]}, {}, {"a": "is required"}),
        ({"additionalProperties": False}, {"a": 1}, {"a": "is not a known field"}),
        ({"items": {"maxLength": 1}}, ["ab"], {"0": "must have at most 1 character, not 2"}),
        ({"enum": ["a", 1]}, True, {"": 'must be "a" or 1, not true'}),
        ({"type": "number"}, NAN, {"": "must be a finite number, not NaN"}),
        ({"$ref": "#/$defs/gone"}, 1, {}),
    ],
)
def test_faults_are_told_in_plain_words(schema, value, found):
    assert faults(schema, value) == found


def test_an_edit_of_parameters_without_types_keeps_those_of_their_values(ledger):
    sent = []

    def pay(rate, parts, by_day, cents):
        sent.append(repr((parts, by_day, cents)))

    job, wait = asking(ledger, pay, 0.5, [Decimal("1.5")], {"fee": Decimal("2.5")}, 5)
    assert refusal(ledger, wait, rate=None) == {"rate": "must be a number, not null"}
    edits = {"parts": ["1.25", 0.25], "by_day": {"fee": "3.5"}, "cents": 150.0}
    ledger.waits.approve(wait, by="ann", args=edits)
    job.resume_sync("r")
    assert sent == [repr(([Decimal("1.25"), Decimal("0.25")], {"fee": Decimal("3.5")}, 150))]
