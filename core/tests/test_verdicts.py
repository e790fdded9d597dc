"""Results that come with a verdict: checked, typed, correctable; and what `reconcile` has said."""

import dataclasses
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import NotRequired, TypedDict

import pytest
from pydantic import BaseModel, Field, field_validator

from outlive import (
    Applied,
    InvalidInput,
    Ledger,
    NotApplied,
    NotFound,
    OutcomeUnknown,
    ReplayDiverged,
    ResultUnavailable,
    StaleVerdict,
    UsageError,
    current_run,
)
from outlive.base import flow
from outlive.effects.tables import calls, effects
from outlive.operating.doubts import inquiries
from outlive.runs.tables import steps


class Receipt(BaseModel):
    id: str
    cents: int = 0

    @field_validator("id")
    @classmethod
    def is_the_banks(cls, id):
        assert id.startswith("re_")
        return id


class Aliased(BaseModel, strict=True):
    paid_at: datetime = Field(alias="paidAt")


@dataclasses.dataclass
class Label:
    price: Decimal


class Slip(TypedDict):
    at: datetime
    note: NotRequired[str]


class Speed(Enum):
    FAST = "fast"


NOON, AS_TEXT = datetime(2030, 1, 1, 12, tzinfo=UTC), "2030-01-01T12:00:00Z"


def lost(ledger, sent, returns, **policy):
    """An effect whose reply is always lost."""

    def pay(order="17"):
        sent.append(order)
        raise TimeoutError

    pay.__annotations__["return"] = returns
    return ledger.effect(intent="pay:{order}", **policy)(pay)


def unknown(ledger, pay, *args):
    with pytest.raises(OutcomeUnknown) as raised:
        pay(*args)
    return ledger.effects.get(raised.value.effect.id)


def settle(ledger, result):
    [effect] = ledger.effects.list(state="unknown")
    return ledger.effects.resolve(effect, Applied(result), by="ann")


def write(ledger, statement):
    flow.run(ledger._store.write(lambda tx: tx.execute(statement)))


def as_released(ledger, effect, result):
    """The released code stored no schema, and marked no result."""
    row = effects.update().where(effects.c.key == bytes.fromhex(effect.id))
    write(ledger, row.values(expected=None, result=ledger._store.pack({"value": result}, "it")))


def test_a_verdicts_result_comes_back_in_the_declared_type(sqlite_ledger, sent):
    for order, (returns, given, served) in enumerate(
        [
            (Receipt, {"id": "re_1"}, Receipt(id="re_1")),
            (list[Receipt], [{"id": "re_1"}], [Receipt(id="re_1")]),
            (Receipt | None, None, None),
            (Aliased, {"paidAt": AS_TEXT}, Aliased(paidAt=NOON)),
            (Aliased, Aliased(paidAt=NOON), Aliased(paidAt=NOON)),
            (Label, {"price": "1.50"}, Label(Decimal("1.50"))),
            (Slip, {"at": AS_TEXT}, {"at": NOON}),
            (list[Slip] | None, [{"at": AS_TEXT}], [{"at": NOON}]),
            (tuple[int, Speed], [1, "fast"], (1, Speed.FAST)),
            (Decimal, 19.99, Decimal("19.99")),
            (str, None, ""),
            (None, "found", "found"),
            ("OnlyForTypeCheckers", 1, 1),
        ]
    ):
        pay = lost(sqlite_ledger, sent, returns)
        unknown(sqlite_ledger, pay, order)
        settle(sqlite_ledger, given)
        assert (got := pay(order)) == served and type(got) is type(served), returns


def test_a_result_that_cannot_be_that_type_is_refused_without_the_code(ledger, url, sent):
    effect = unknown(ledger, lost(ledger, sent, Receipt))
    assert effect.returns == Receipt.model_json_schema()
    with Ledger(url) as other:
        for wrong, field in (None, ""), ("re_1", ""), ({"id": "re_1", "cents": 1.5}, "cents"):
            with pytest.raises(InvalidInput) as refused:
                other.effects.resolve(effect, Applied(wrong), by="ann")
            assert list(refused.value.fields) == [field]
    assert ledger.effects.get(effect.id) == effect


def test_an_effect_that_returned_keeps_no_schema_and_cannot_be_corrected(ledger):
    @ledger.effect(intent="pay")
    def pay() -> Receipt:
        return Receipt(id="re_1")

    pay()
    [effect] = ledger.effects.list()
    assert flow.run(ledger._store.read(lambda tx: tx.get(effects, name="pay"))).expected is None
    with pytest.raises(UsageError, match="the call itself returned"):
        ledger.effects.correct(effect, {"id": "re_2"}, by="ann")


def test_reconcile_and_undo_have_the_declared_type_too(ledger, sent):
    undone = []
    found = Applied({"id": "re_1"})
    pay = lost(ledger, sent, Receipt, reconcile=lambda _: found, undo=lambda e: undone.append(e))

    @ledger.job
    def work():
        receipt = pay()
        current_run().undo()
        return receipt

    assert work.run_sync().output == undone[0].result == Receipt(id="re_1")


def test_an_undo_that_failed_on_the_wrong_result_is_given_the_right_one(sqlite_ledger, sent):
    ledger = sqlite_ledger
    pay = lost(ledger, sent, dict, undo=lambda effect: sent.append(effect.result["id"]))
    work = ledger.job(lambda: (pay(), current_run().undo())[0], name="work")
    work.run_sync(run_id="r")
    effect = settle(ledger, {"di": "re_1"})
    work.resume_sync("r")
    ledger.effects.correct(effect, {"id": "re_1"}, by="bob")
    ledger.effects.resolve(ledger.effects.list(state="unknown")[0], NotApplied(), by="bob")
    assert (work.resume_sync("r").status, sent) == ("completed", ["17", "re_1"])


def test_a_result_that_only_a_validator_refuses_stops_the_run_until_it_is_corrected(ledger, sent):
    pay = lost(ledger, sent, Receipt)

    @ledger.job
    def work():
        try:
            return pay().id
        except Exception:
            return pay("another way")

    work.run_sync(run_id="r")
    effect = settle(ledger, {"id": "typo"})
    with pytest.raises(ResultUnavailable, match=f"Correct that .effect {effect.id}"):
        work.resume_sync("r")
    with pytest.raises(InvalidInput):
        ledger.effects.correct(effect, {"id": 1}, by="bob")
    with pytest.raises(NotFound):
        ledger.scoped("other").effects.correct(effect, {"id": "re_1"}, by="bob")
    assert (
        ledger.effects.correct(effect.id, {"id": "re_1"}, by="bob").updated_at == effect.updated_at
    )
    assert (work.resume_sync("r").output, sent) == ("re_1", ["17"])
    last = ledger.effects.trail(effect)[-1]
    assert (last.by, last.detail) == ("bob", {"was": {"id": "typo"}, "now": {"id": "re_1"}})
    assert ("bob", "effect.correct") in [(one.by, one.action) for one in ledger.decisions.list()]


def test_a_released_verdict_is_converted_and_can_be_corrected(ledger, sent):
    pay = lost(ledger, sent, Receipt)
    effect = unknown(ledger, pay)
    settle(ledger, {"id": "re_1"})
    as_released(ledger, effect, {"id": "re_1"})
    assert pay() == Receipt(id="re_1")
    as_released(ledger, effect, None)
    assert pay() is None
    assert ledger.effects.list()[0].correctable and ledger.effects.get(effect.id).correctable
    ledger.effects.correct(effect, {"id": "re_2"}, by="bob")
    assert pay() == Receipt(id="re_2")


def test_a_result_that_could_not_be_stored_can_be_supplied(sqlite_ledger):
    @sqlite_ledger.effect(intent="pay")
    def pay() -> Receipt:
        return object()

    work = sqlite_ledger.job(lambda: pay().id, name="work")
    with pytest.raises(ResultUnavailable):
        work.run_sync(run_id="r")
    [effect] = sqlite_ledger.effects.list()
    assert sqlite_ledger.effects.correct(effect, {"id": "re_1"}, by="ann").error is None
    assert work.resume_sync("r").output == "re_1"


def test_a_step_that_recorded_the_wrong_result_gets_the_right_one(ledger, sent):
    pay, mail = lost(ledger, sent, dict), ledger.effect(name="mail")(lambda: sent.append("mail"))
    looked = []

    @ledger.job
    def work():
        current_run().step("look", lambda: looked.append(1))
        receipt = current_run().step("outer", lambda: current_run().step("inner", pay))
        mail()
        return receipt["id"]

    work.run_sync(run_id="r")
    effect = settle(ledger, {"di": "re_1"})
    with pytest.raises(KeyError):
        work.resume_sync("r")
    ledger.effects.correct(effect, {"id": "re_1"}, by="bob")
    ledger.runs.retry("r")
    assert (work.resume_sync("r").output, sent, looked) == ("re_1", ["17", "mail"], [1])


@pytest.mark.parametrize("released", [False, True])
def test_a_run_that_acted_on_the_wrong_result_stops_before_it_sends_again(ledger, sent, released):
    pay = lost(ledger, sent, str)
    ship = ledger.effect(name="ship", intent="ship:{receipt}")(lambda receipt: sent.append(receipt))

    @ledger.job
    def work():
        ship(pay())
        current_run().wait_for("delivered")

    work.run_sync(run_id="r")
    effect = settle(ledger, "wrong")
    work.resume_sync("r")
    if released:
        write(ledger, calls.update().values(trace=None))
        write(ledger, steps.update().values(trace=None))
    ledger.effects.correct(effect, "right", by="bob")
    ledger.signal("delivered")
    with pytest.raises(ReplayDiverged):
        work.resume_sync("r")
    assert sent == ["17", "wrong"]
    ledger.runs.retry("r", allow_divergence=True, by="bob")
    assert (work.resume_sync("r").status, sent) == ("completed", ["17", "wrong", "right"])


@pytest.mark.parametrize(
    ("first", "said"),
    [(Applied("re_1"), "ann found that it happened"), (NotApplied(), "ann found that it did not")],
)
def test_a_stale_verdict_says_who_decided_what_and_when(ledger, sent, first, said):
    effect = unknown(ledger, lost(ledger, sent, str))
    at = ledger.effects.resolve(effect, first, by="ann").updated_at
    for verdict in (first, Applied(["not even text"])):
        with pytest.raises(StaleVerdict, match=f"{said}.* at {at:%Y-%m-%d %H:%M:%S} UTC"):
            ledger.effects.resolve(effect, verdict, by="bob")


def test_what_reconcile_says_is_kept_once_and_bounded_and_is_no_transition(ledger, sent):
    answers = [None, None, ValueError("down"), NotApplied(), "yes"]

    def ask(_):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    pay = lost(ledger, sent, str, reconcile=ask)
    effect = unknown(ledger, pay)
    while answers:
        assert unknown(ledger, pay).updated_at == effect.updated_at
    bare = unknown(ledger, lost(ledger, sent, str), "18")
    found = inquiries(ledger, [effect, bare])
    inquiry = found[effect.id]
    assert [(one.why, one.detail) for one in inquiry.said] == [
        ("could not tell", None),
        ("raised an error", "ValueError: down"),
        ("found not applied, but too early to count", None),
        ("returned no verdict", "It returned a str."),
    ]
    assert (inquiry.has_reconcile, inquiry.cause) == (True, "raised")
    assert [step.state for step in ledger.effects.trail(effect)] == ["started", "unknown"]
    assert inquiry.next_at > inquiry.sent_at
    assert round((inquiry.quiet_at - inquiry.sent_at) / timedelta(seconds=1)) == 60
    assert (found[bare.id].has_reconcile, found[bare.id].next_at) == (False, None)
    assert inquiries(ledger.scoped("other"), [effect]) == {}

    answers += [ValueError(f"request {n}") for n in range(9)]
    while answers:
        unknown(ledger, pay)
    said = inquiries(ledger, [effect])[effect.id].said
    assert (len(said), said[-1].detail) == (10, "ValueError: request 8")


def test_a_failed_run_keeps_its_traceback_bounded_and_masked(ledger):
    def call_the_bank(password):
        raise ConnectionError(f"https://ann:{password}@bank.test {'x' * 100_000} the end")

    @ledger.job
    def work():
        try:
            call_the_bank("hunter" + str(2))
        except ConnectionError as error:
            raise ExceptionGroup("all", [ValueError("y" * 3000) for _ in range(14)]) from error

    with pytest.raises(ExceptionGroup):
        work.run_sync(run_id="r")
    text = ledger.runs.get("r").traceback
    assert text.startswith("Traceback (most recent call last):") and len(text) <= 32_000
    assert all(part in text for part in ("in call_the_bank", "ann:***@", "the end", "-- 14 --"))
    assert "hunter2" not in text
    assert ledger.runs.retry("r").traceback is None

    @ledger.job
    def parent():
        child = current_run().start(work).wait()
        return child.status, child.traceback

    assert parent.run_sync().output == ("failed", None)


def test_a_traceback_hides_the_secrets_in_its_source_lines_and_causes(sqlite_ledger):
    def connect(api_key, password):
        raise OSError(f"host=db password={password} {{'X-Api-Key': '{api_key}'}}")

    @sqlite_ledger.job
    def work():
        try:
            connect(api_key="hunter1", password="hunter2")
        except OSError as error:
            raise ValueError("no bank") from error

    with pytest.raises(ValueError, match="no bank"):
        work.run_sync(run_id="r")
    traceback = sqlite_ledger.runs.get("r").traceback
    assert "host=db" in traceback and "hunter" not in traceback
