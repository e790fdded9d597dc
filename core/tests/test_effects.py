"""Effects outside any run: identity, outcomes and settling."""

import asyncio
import inspect
import threading
import time
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

import pytest
from pydantic import BaseModel

from outlive import (
    Applied,
    EffectFailed,
    EffectWaiting,
    InProgress,
    IntentConflict,
    Ledger,
    NotApplied,
    NotFound,
    OutcomeUnknown,
    Refused,
    ResultUnavailable,
    StaleVerdict,
    TryAgain,
    UnstorableValue,
    UsageError,
    WaitFor,
    current_effect,
)
from outlive.adapter import Caller, acting_for
from outlive.kernel.effects import starting


class Bank:
    """Answers each request with the next of `script`, and with a receipt after that."""

    def __init__(self, *script):
        self.script = list(script)
        self.requests = []
        self.keys = []

    def refund(self, order_id: str, cents: int = 500, note: str = ""):
        """Refund an order."""
        self.requests.append((order_id, cents, note))
        self.keys.append(current_effect().key)
        if self.script and isinstance(answer := self.script.pop(0), BaseException):
            raise answer
        return {"receipt": len(self.requests)}

    def guarded(self, ledger, **options):
        options = {"intent": "refund:{order_id}", "may_differ": ["note"], "backoff": 0, **options}
        return ledger.effect(**options)(self.refund)


def states(ledger):
    return [effect.state for effect in ledger.effects.list()]


def test_a_repeated_intent_is_answered_from_the_record(ledger):
    bank = Bank()
    refund = bank.guarded(ledger)
    assert refund("17", 500, "sorry") == refund(order_id="17", cents=500.0, note="oops")
    assert refund("18") == {"receipt": 2}
    assert bank.requests == [("17", 500, "sorry"), ("18", 500, "")]


def test_the_guarded_function_keeps_its_signature_and_docstring(ledger):
    bank = Bank()
    refund = bank.guarded(ledger)
    assert inspect.signature(refund) == inspect.signature(bank.refund)
    assert (refund.__name__, refund.__doc__) == ("refund", "Refund an order.")


def test_another_amount_is_a_conflict_that_says_what_the_first_call_did(ledger):
    bank = Bank()
    refund = bank.guarded(ledger)
    refund("17", 500)
    with pytest.raises(IntentConflict, match=r"differs in cents.*500.*was done") as raised:
        refund("17", 900)
    assert raised.value.effect.result == {"receipt": 1}
    assert len(bank.requests) == 1


def test_another_effect_with_the_same_intent_is_a_conflict(ledger):
    bank = Bank()
    bank.guarded(ledger)("17")
    with pytest.raises(IntentConflict, match="its tool"):
        bank.guarded(ledger, name="charge")("17")


def test_another_users_call_is_a_conflict_and_learns_nothing(ledger):
    refund = Bank().guarded(ledger)
    with acting_for(Caller(tenant="default", user="ann")):
        refund("17", 777, "secret")
    with acting_for(Caller(tenant="default", user="bob")), pytest.raises(IntentConflict) as raised:
        refund("17", 777)
    assert raised.value.effect is None
    assert not any(word in str(raised.value) for word in ("777", "secret", "ann", "receipt"))


def test_tenants_share_no_intents_and_see_no_effects_of_others(ledger):
    bank = Bank()
    bank.guarded(ledger)("17")
    bank.guarded(ledger.scoped("acme"))("17")
    assert len(bank.requests) == 2
    (mine,) = ledger.effects.list()
    with pytest.raises(NotFound):
        ledger.scoped("acme").effects.get(mine.id)


def test_fields_are_escaped_so_that_different_values_are_different_intents(ledger):
    pay = ledger.effect(intent="pay:{a}-{b}", name="pay")(lambda a, b: current_effect().intent)
    pairs = [("x-y", "z"), ("x", "y-z"), ("x%2Dy", "z"), ("x\0", "\ud800")]
    assert len({pay(*pair) for pair in pairs}) == 4


@pytest.mark.parametrize(
    "options",
    [
        {"intent": "refund:{order}"},
        {"intent": "refund:{run.usr}"},
        {"intent": "refund:{order_id}{cents}"},
        {"intent": "refund:{}"},
        {"intent": "refund:{order_id"},
        {"intent": lambda order: order},
        {"may_differ": ["notes"]},
        {"retry_on": ["TimeoutError"]},
        {"idempotent_for": timedelta(days=-1)},
        {"attempts": 0},
    ],
)
def test_a_wrong_declaration_fails_at_decoration(sqlite_ledger, options):
    with pytest.raises(UsageError):
        Bank().guarded(sqlite_ledger, **options)


@pytest.mark.parametrize(
    ("intent", "order_id"),
    [
        ("refund:{order_id}", None),
        ("refund:{order_id}", ""),
        ("refund:{order_id[id]}", {}),
        ("refund:{run.user}", "17"),
        ("refund:{order_id}", object()),
        (lambda order_id: None, "17"),
        (None, "17"),
    ],
)
def test_a_call_without_an_identity_sends_nothing(sqlite_ledger, intent, order_id):
    bank = Bank()
    with pytest.raises(UsageError, match="intent"):
        bank.guarded(sqlite_ledger, intent=intent)(order_id)
    assert bank.requests == []


def test_an_argument_that_cannot_be_stored_is_refused_before_sending(ledger):
    bank = Bank()
    with pytest.raises(UnstorableValue, match="note"):
        bank.guarded(ledger)("17", note=threading.Lock())
    assert (bank.requests, states(ledger)) == ([], [])


def test_self_and_ignored_arguments_are_neither_stored_nor_compared(ledger):
    class Shop:
        account = "a1"

        @ledger.effect(intent="ship:{self.account}:{order}", ignore=["client"])
        def ship(self, order, client, **extra):
            client.append((order, extra))

    first, second = [], []
    Shop().ship("17", first, express=True)
    Shop().ship("17", second, express=True)
    assert (first, second) == ([("17", {"express": True})], [])
    assert ledger.effects.list()[0].args == {"order": "17", "express": True}


def test_a_parameter_named_cls_is_compared_unless_it_is_a_class(sqlite_ledger):
    book = sqlite_ledger.effect(intent="book:{flight}", name="book")(lambda cls, flight: None)
    book("economy", "LH1")
    with pytest.raises(IntentConflict, match="cls"):
        book("first", "LH1")
    book(Decimal, "LH2")
    assert sqlite_ledger.effects.list()[1].args == {"flight": "LH2"}


class Receipt(BaseModel):
    amount: Decimal


@dataclass
class Slip:
    lines: tuple[int, ...]


@pytest.mark.parametrize(
    "result", [Receipt(amount=Decimal("5.10")), Slip((1, 2)), (1, b"\0"), None]
)
def test_a_replayed_result_has_the_type_of_the_first(ledger, result):
    pay = ledger.effect(intent="pay", name="pay")(lambda: result)
    assert pay() is result
    assert (pay(), type(pay())) == (result, type(result))


def test_a_result_that_cannot_be_stored_still_completes_the_effect(ledger):
    sent = []
    pay = ledger.effect(intent="pay", name="pay")(
        lambda: sent.append(1) or {"lock": threading.Lock()}
    )
    for _ in range(2):
        with pytest.raises(ResultUnavailable, match=r"was done.*'lock'"):
            pay()
    assert (sent, states(ledger)) == ([1], ["completed"])


def test_try_again_resends_under_one_key_until_the_attempts_are_used_up(ledger):
    bank = Bank(TryAgain(), ConnectionRefusedError(), TryAgain("busy"))
    refund = bank.guarded(ledger, retry_on=ConnectionRefusedError)
    with pytest.raises(EffectFailed, match="busy"):
        refund("17")
    assert (len(bank.keys), len(set(bank.keys)), states(ledger)) == (3, 1, ["failed"])


@pytest.mark.parametrize("error", [Refused("no"), PermissionError("no")])
def test_after_a_refusal_a_new_call_has_a_new_key_and_may_differ(ledger, error):
    bank = Bank(error)
    refund = bank.guarded(ledger, fail_on=[PermissionError])
    with pytest.raises(EffectFailed) as raised:
        refund("17", 900)
    assert raised.value.__cause__ is error
    assert refund("17", 500) == {"receipt": 2}
    assert len(set(bank.keys)) == 2
    assert all(key.isascii() and len(key) <= 64 for key in bank.keys)


def test_any_other_error_is_unknown_for_every_later_call_until_resolved(ledger):
    bank = Bank(TimeoutError())
    refund = bank.guarded(ledger)
    for _ in range(2):
        with pytest.raises(OutcomeUnknown, match="Do not retry"):
            refund("17")
    (effect,) = ledger.effects.list(state="unknown")
    ledger.effects.resolve(effect, Applied({"receipt": "found"}), by="ann")
    assert (refund("17"), len(bank.requests)) == ({"receipt": "found"}, 1)
    trail = [(entry.state, entry.why) for entry in ledger.effects.trail(effect)]
    assert trail == [("started", "called"), ("unknown", "raised"), ("completed", "found applied")]
    assert ledger.effects.trail(effect)[-1].by == "ann"


def test_an_interrupted_body_is_unknown_and_the_interrupt_passes(ledger):
    with pytest.raises(KeyboardInterrupt):
        Bank(KeyboardInterrupt()).guarded(ledger)("17")
    assert states(ledger) == ["unknown"]


def test_a_resend_uses_the_stored_arguments_and_a_stale_verdict_is_refused(ledger):
    bank = Bank(TimeoutError(), TimeoutError())
    refund = bank.guarded(ledger)
    with pytest.raises(OutcomeUnknown) as first:
        refund("17", note="first")
    ledger.effects.resolve(first.value.effect, NotApplied(), by="ann")
    with pytest.raises(OutcomeUnknown):
        refund("17", note="second")
    assert bank.requests == [("17", 500, "first")] * 2
    with pytest.raises(StaleVerdict):
        ledger.effects.resolve(first.value.effect, NotApplied(), by="bob")
    with pytest.raises(UsageError, match="attempt"):
        ledger.effects.resolve(first.value.effect.id, NotApplied(), by="bob")
    assert states(ledger) == ["unknown"]


def test_an_enforced_key_is_resent_unchanged(ledger):
    bank = Bank(TimeoutError(), TimeoutError())
    assert bank.guarded(ledger, idempotent_for=timedelta(hours=1))("17") == {"receipt": 3}
    assert len(set(bank.keys)) == 1


def test_nothing_is_resent_once_the_service_may_have_forgotten_the_key(ledger, age):
    bank = Bank(TimeoutError())
    refund = bank.guarded(ledger, idempotent_for=timedelta(hours=1), attempts=1)
    with pytest.raises(OutcomeUnknown):
        refund("17")
    age(3601)
    with pytest.raises(OutcomeUnknown):
        refund("17")
    assert len(bank.requests) == 1


@pytest.mark.parametrize("later", [Refused("duplicate"), TryAgain(), WaitFor("open")])
def test_doubt_outlasts_a_later_attempt_that_was_not_applied(ledger, later):
    bank = Bank(TimeoutError(), later)
    with pytest.raises(OutcomeUnknown):
        bank.guarded(ledger, idempotent_for=3600, attempts=2)("17")
    assert (len(bank.requests), states(ledger)) == (2, ["unknown"])


def test_reconcile_that_finds_it_applied_gives_the_result(ledger):
    bank, seen = Bank(TimeoutError()), []

    async def find(effect):
        seen.append((effect.key, effect.intent, effect.args["cents"]))
        return Applied("found")

    assert bank.guarded(ledger, reconcile=find)("17") == "found"
    assert seen == [(bank.keys[0], "refund:17", 500)]


def test_reconciles_not_applied_counts_only_after_settle_after_and_only_once(ledger, age):
    bank = Bank(TimeoutError(), TimeoutError())
    refund = bank.guarded(ledger, reconcile=lambda effect: NotApplied())
    for sent in (1, 2, 2):
        with pytest.raises(OutcomeUnknown):
            refund("17")
        assert len(bank.requests) == sent
        age(61)


@pytest.mark.parametrize("find", [lambda e: None, lambda e: 1 / 0, lambda e: False])
def test_reconcile_that_cannot_tell_leaves_it_unknown(ledger, find):
    bank = Bank(TimeoutError())
    with pytest.raises(OutcomeUnknown):
        bank.guarded(ledger, reconcile=find, settle_after=0)("17")
    assert len(bank.requests) == 1


def test_an_intent_is_free_again_after_repeat_after(ledger, age):
    bank = Bank()
    refund = bank.guarded(ledger, repeat_after=timedelta(days=1))
    assert refund("17") == refund("17")
    age(86401)
    assert refund("17", 900) == {"receipt": 2}
    assert states(ledger) == ["completed", "completed"]


def test_an_effect_wakes_only_on_a_signal_sent_after_its_attempt_began(ledger):
    bank = Bank(WaitFor("open"))
    refund = bank.guarded(ledger)
    ledger.signal("open")
    for _ in range(2):
        with pytest.raises(EffectWaiting):
            refund("17")
    ledger.signal("open")
    assert refund("17") == {"receipt": 2}


def test_an_effect_whose_event_never_comes_fails_at_its_deadline(ledger, age):
    refund = Bank(WaitFor("open", timeout=60)).guarded(ledger)
    with pytest.raises(EffectWaiting):
        refund("17")
    age(61)
    with pytest.raises(EffectFailed, match="did not come"):
        refund("17")


class Held:
    """An async effect that stays in its body until it is released."""

    def __init__(self, ledger, **options):
        self.entered, self.release, self.sent = asyncio.Event(), asyncio.Event(), 0

        @ledger.effect(intent="pay", **options)
        async def pay():
            self.sent += 1
            self.entered.set()
            await self.release.wait()
            return f"paid {self.sent}"

        self.pay = pay

    async def start(self):
        task = asyncio.create_task(self.pay())
        await self.entered.wait()
        return task


async def test_callers_at_once_share_one_result(ledger):
    held = Held(ledger)
    calls = [asyncio.create_task(held.pay()) for _ in range(8)]
    await held.entered.wait()
    held.release.set()
    assert set(await asyncio.gather(*calls)) == {"paid 1"}


async def test_a_second_caller_runs_out_of_patience_and_never_blocks_a_loop(ledger):
    held = Held(ledger, patience=0.05)
    first = await held.start()
    with pytest.raises(InProgress):
        await held.pay()
    with pytest.raises(InProgress):
        ledger.effect(intent="pay", name="pay", patience=3600)(lambda: None)()
    held.release.set()
    assert await first == "paid 1"


async def test_a_started_effect_is_shielded_from_its_callers_cancellation(ledger):
    held = Held(ledger)
    first = await held.start()
    first.cancel()
    await asyncio.wait([first])
    held.release.set()
    assert (first.cancelled(), await held.pay(), held.sent) == (True, "paid 1", 1)


@pytest.mark.parametrize("verdict", [None, NotApplied()])
async def test_a_late_result_settles_the_effect_and_flags_a_wrong_verdict(ledger, age, verdict):
    held = Held(ledger)
    first = await held.start()
    while not (unknown := await ledger.effects.list.aio(state="unknown")):
        age(60)  # again, if a heartbeat came in between
    if verdict:
        await ledger.effects.resolve.aio(unknown[0], verdict, by="ann")
    held.release.set()
    await first
    (effect,) = await ledger.effects.list.aio()
    assert (effect.state, effect.result, effect.flagged) == ("completed", "paid 1", bool(verdict))
    assert (await held.pay(), held.sent) == ("paid 1", 1)


def test_two_guards_around_one_call_count_as_one(ledger):
    bank = Bank()
    twice = ledger.effect(intent="refund:{order_id}")(bank.guarded(ledger))
    assert twice("17") == twice("17")
    assert (len(bank.requests), states(ledger)) == (1, ["completed"])


def test_an_inner_effects_refusal_does_not_clear_the_outer_one(ledger):
    inner = Bank(Refused()).guarded(ledger)
    with pytest.raises(OutcomeUnknown):
        ledger.effect(intent="outer", name="outer")(lambda: inner("17"))()
    assert sorted(states(ledger)) == ["failed", "unknown"]


def test_lists_come_in_pages(ledger):
    refund = Bank().guarded(ledger)
    for order in range(5):
        refund(str(order))
    first = ledger.effects.list(limit=3)
    second = ledger.effects.list(limit=3, after=first.cursor)
    assert [effect.intent for effect in first + second] == [f"refund:{n}" for n in range(5)]
    assert second.cursor is None
    with pytest.raises(UsageError, match="unknown"):
        ledger.effects.list(state="unkown")


def test_a_body_that_changes_its_arguments_is_resent_the_stored_ones(ledger):
    seen = []

    @ledger.effect(intent="order:{id}", backoff=0)
    def order(id, request):
        seen.append(dict(request))
        request["key"] = current_effect().key
        raise TryAgain if len(seen) == 1 else TimeoutError

    with pytest.raises(OutcomeUnknown):
        order("17", {"cents": 5})
    assert seen == [{"cents": 5}] * 2


async def test_a_task_that_a_body_left_behind_is_guarded_like_any_caller(ledger):
    sent, left, returned = [], [], asyncio.Event()

    async def later(order):
        await returned.wait()
        return await pay(order)

    @ledger.effect(intent="pay:{order}")
    async def pay(order):
        sent.append(order)
        if not left:
            left.append(asyncio.create_task(later(order)))
        return len(sent)

    await pay("17")
    returned.set()
    assert (await left[0], sent) == (1, ["17"])


def test_an_intent_that_failed_for_one_user_tells_the_next_nothing_of_that(ledger):
    refund = Bank(Refused("ann's card is blocked")).guarded(ledger)
    with acting_for(Caller(tenant="default", user="ann")), pytest.raises(EffectFailed):
        refund("17")
    with acting_for(Caller(tenant="default", user="bob")):
        refund("17")
    (effect,) = ledger.effects.list()
    assert "ann's" not in repr(ledger.effects.trail(effect))


def test_a_start_that_is_confirmed_after_its_lease_is_not_sent(url, monkeypatch):
    bank, start = Bank(), starting.start

    def meanwhile():
        monkeypatch.undo()
        while not (unknown := other.effects.list(state="unknown")):
            time.sleep(0.01)
        other.effects.resolve(unknown[0], NotApplied(), by="ann")
        bank.guarded(other)("17")

    def slow_to_confirm(tx, *args, **kwargs):
        tx.once_committed.append(meanwhile)
        return start(tx, *args, **kwargs)

    with Ledger(url, lease=0.1) as ledger, Ledger(url) as other:
        monkeypatch.setattr(starting, "start", slow_to_confirm)
        assert bank.guarded(ledger)("17") == {"receipt": 1}
    assert len(bank.requests) == 1
