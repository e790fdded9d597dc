"""Guards that share an intent or a name count as one, and still send only once."""

import asyncio
import contextlib

import pytest
from desk import Desk, completed, use
from paying import left_unknown_by

from outlive import (
    EffectPolicy,
    IntentConflict,
    OutcomeUnknown,
    TryAgain,
    UsageError,
)
from outlive_conformance.stage import let_pass

pytestmark = pytest.mark.slow


def test_an_inner_effect_with_the_outer_ones_name_is_guarded(ledger):
    desk, limits = Desk("job", ledger), [TryAgain(after=0)]

    @ledger.effect(name="send")
    def to_one(who):
        if who == "bob" and limits:
            raise limits.pop()
        desk.sent.append(who)

    @ledger.effect(name="send", backoff=0.01)
    def to_all():
        for who in ("ann", "bob"):
            to_one(who)

    completed(ledger.job(lambda: to_all(), name="campaign").run_sync())
    assert desk.sent == ["ann", "bob"]


@pytest.mark.parametrize("shared", ["intent", "name"])
def test_an_error_after_a_guard_that_counts_as_the_outer_one_is_no_reason_to_retry(ledger, shared):
    desk = Desk("job", ledger)
    pay = desk.effect("pay", sync=True, intent="pay" if shared == "intent" else None)

    @ledger.effect(name="pay", intent="pay", retry_on=ConnectionRefusedError, backoff=0.01)
    def pay_and_tell():
        pay()
        raise ConnectionRefusedError

    with pytest.raises(OutcomeUnknown):
        pay_and_tell()
    assert desk.sent == ["pay"]


@pytest.mark.parametrize("error", [None, TimeoutError()])
def test_a_body_that_shares_an_inner_intent_spends_it_once(ledger, error):
    desk = Desk("job", ledger)
    pay = desk.effect("pay", sync=True, intent="pay", raises=error)

    @ledger.effect(intent="pay", retry_on=TimeoutError)
    def carefully():
        with contextlib.suppress(TimeoutError):
            pay()
        return pay()

    with pytest.raises(OutcomeUnknown) if error else contextlib.nullcontext():
        assert carefully() == "receipt for pay"
    assert desk.sent == ["pay"]


def test_a_transaction_cannot_share_its_intent_with_what_it_could_not_roll_back(ledger):
    pay = (desk := Desk("job", ledger)).effect("pay", sync=True, intent="pay")
    with pytest.raises(UsageError, match="is transactional"):
        ledger.effect(name="book", intent="pay", transactional=True)(lambda: pay())()
    assert desk.sent == []


@pytest.mark.parametrize(
    "how", ["at once", "after a timeout", "with other arguments", "then fails"]
)
async def test_a_shared_intent_is_spent_once_however_the_body_calls_it(ledger, how):
    sent = []

    @ledger.effect(intent="refund")
    async def refund(cents):
        sent.append(cents)
        await asyncio.sleep(0.2)

    @ledger.effect(intent="refund", backoff=0.01)
    async def carefully():
        if how == "at once":
            return await asyncio.gather(refund(500), refund(500))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(refund(500), None if "other" in how else 0.1)
        if how == "then fails":
            raise TryAgain("The mail was not sent.")
        return await refund(500 if how == "after a timeout" else 900)

    with left_unknown_by("not sent"):
        await carefully()
    assert sent == [500]


def test_three_guards_with_one_intent_count_as_one(ledger):
    pay = (desk := Desk("job", ledger)).effect("pay", sync=True, intent="pay")
    charge = ledger.effect(name="charge", intent="pay")(lambda: pay())
    ledger.effect(name="sell", intent="pay")(lambda: charge())()
    assert (desk.sent, desk.effect_names()) == (["pay"], ["sell"])


@pytest.mark.parametrize("error", [None, TimeoutError()])
def test_the_middle_one_of_three_guards_cannot_send_the_innermost_again(ledger, error):
    pay = (desk := Desk("job", ledger)).effect("pay", sync=True, intent="pay", raises=error)

    @ledger.effect(intent="pay")
    def charge():
        for _ in range(2):
            with contextlib.suppress(TimeoutError):
                pay()
        raise TryAgain(after=0)

    with pytest.raises(OutcomeUnknown):
        ledger.effect(name="sell", intent="pay")(lambda: charge())()
    assert desk.sent == ["pay"]


def test_a_middle_guards_error_does_not_free_an_intent_that_was_spent_inside_it(ledger):
    pay = (desk := Desk("job", ledger)).effect("pay", sync=True, intent="pay")

    @ledger.effect(intent="pay", retry_on=ConnectionError)
    def with_receipt(what=""):
        pay()
        raise ConnectionError

    @ledger.effect(intent="pay")
    def check_out():
        with contextlib.suppress(ConnectionError):
            return with_receipt()
        return pay()

    with left_unknown_by("not sent again"):
        check_out()
    assert desk.sent == ["pay"]


@pytest.mark.parametrize("inner_window", [None, 60])
def test_an_outer_key_does_not_resend_an_inner_effect_that_has_none(ledger, inner_window):
    desk, outages = Desk("job", ledger), [TimeoutError()]
    pay = desk.effect("pay", sync=True, intent="pay", idempotent_for=inner_window)

    @ledger.effect(intent="pay", idempotent_for=60, backoff=0.01)
    def pay_and_book():
        pay()
        if outages:
            raise outages.pop()

    with contextlib.nullcontext() if inner_window else pytest.raises(OutcomeUnknown):
        pay_and_book()
    assert desk.sent == ["pay"] * (2 if inner_window else 1)


def test_an_outer_key_does_not_outlast_an_inner_effects(ledger):
    pay = (desk := Desk("job", ledger)).effect("pay", sync=True, intent="pay", idempotent_for=30)

    @ledger.effect(intent="pay", idempotent_for=3600, backoff=0.01)
    def pay_and_book():
        pay()
        let_pass(ledger._store, 60)
        raise TimeoutError

    with pytest.raises(OutcomeUnknown):
        pay_and_book()
    assert desk.sent == ["pay"]


def test_an_outer_effect_cannot_repeat_what_an_inner_one_does_once(ledger):
    pay = (desk := Desk("job", ledger)).effect("pay", sync=True, intent="pay")
    with left_unknown_by("the same repeat_after"):
        ledger.effect(name="collect", intent="pay", repeat_after=60)(lambda: pay())()
    assert desk.sent == []


def test_two_inner_effects_with_one_intent_are_not_taken_for_each_other(ledger):
    desk = Desk("job", ledger)
    pay, ship = (desk.effect(name, sync=True, intent="order") for name in ("pay", "ship"))
    with left_unknown_by("ship was not sent"):
        ledger.effect(name="fulfil", intent="order")(lambda: [pay(), ship()])()
    assert desk.sent == ["pay"]


def test_an_outer_key_does_not_resend_an_inner_namesake(ledger):
    mail = (desk := Desk("job", ledger)).effect("refund", sync=True)

    @ledger.effect(intent="refund", idempotent_for=60, backoff=0.01)
    def refund():
        mail()
        raise TimeoutError

    with pytest.raises(OutcomeUnknown):
        refund()
    assert desk.sent == ["refund"]


@pytest.mark.parametrize("repeat_after", [None, 60, 6000])
def test_another_effect_frees_only_an_intent_that_was_to_be_repeated(ledger, repeat_after):
    desk = Desk("job", ledger)
    mail = desk.effect("mail", sync=True, intent="remind", repeat_after=repeat_after)
    text = desk.effect("text", sync=True, intent="remind", repeat_after=60)
    mail()
    let_pass(ledger._store, 100)
    with contextlib.nullcontext() if repeat_after == 60 else pytest.raises(IntentConflict):
        text()
    assert desk.sent == ["mail", *["text"] * (repeat_after == 60)]


def test_a_keyed_undo_does_not_resend_an_inner_namesake(ledger):
    mail = (desk := Desk("job", ledger)).effect("refund", sync=True)

    @ledger.effect(idempotent_for=60, backoff=0.01)
    def refund(effect):
        mail()
        raise TimeoutError

    charge = desk.effect("charge", sync=True, undo=refund)
    ledger.job(lambda: charge(), name="order").run_sync(run_id="r")
    ledger.runs.undo("r", by="ann")
    assert desk.sent == ["charge", "refund"]


def test_a_tool_that_returns_to_ask_does_not_resend_what_shares_its_intent(ledger):
    from google.adk.tools import ToolContext

    pay = (desk := Desk("adk", ledger)).effect("pay", intent="pay")

    @ledger.effect(intent="pay")
    async def settle(tool_context: ToolContext) -> str:
        """Pay, and ask."""
        receipt = await pay()
        if not tool_context.tool_confirmation:
            tool_context.request_confirmation(hint="Close the ticket?")
        return receipt

    run = desk.start(agent := desk.agent(settle), use("settle"))
    desk.agree(agent, run)
    assert desk.sent == ["pay"]


def test_a_tool_that_raises_to_ask_does_not_resend_what_is_in_doubt(ledger):
    from pydantic_ai import ApprovalRequired, RunContext

    pay = (desk := Desk("pydantic-ai", ledger)).effect("pay", intent="pay", raises=TimeoutError())

    async def settle(context: RunContext) -> str:
        """Pay, and ask."""
        with contextlib.suppress(TimeoutError):
            await pay()
        if not context.tool_call_approved:
            raise ApprovalRequired
        return "delayed"

    agent = desk.agent(settle, effects={"settle": EffectPolicy(intent="pay")})
    desk.agree(agent, desk.start(agent, use("settle")))
    assert desk.sent == ["pay"]
