"""What the body of an effect or an undo has sent is not sent again when that body runs again."""

import asyncio
import contextlib
import functools
import time
import uuid
from datetime import UTC, datetime

import pytest
from desk import Desk, completed, failed
from paying import Payment, confirm, left_unknown_by, paying_job, work_off

from outlive import (
    EffectFailed,
    IntentConflict,
    NotApplied,
    OutcomeUnknown,
    Refused,
    ReplayDiverged,
    ResultUnavailable,
    TryAgain,
    UsageError,
    WaitFor,
    current_effect,
    current_run,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("in_a_run", [(False, False), (False, True), (True, False)])
def test_an_effect_that_is_resent_outside_a_run_repeats_nothing_inside_it(ledger, in_a_run):
    desk, outages, signals = Desk("job", ledger), [TimeoutError()], []
    cashier = paying_job(desk)

    @ledger.effect(intent="refund")
    def refund():
        for _ in range(2):
            cashier.enqueue_sync("the fee")
        signals.append(ledger.signal("refunding"))
        if outages:
            raise outages.pop()

    first, then = (
        ledger.job(lambda: refund(), name="j").run_sync if x else refund for x in in_a_run
    )
    with contextlib.suppress(OutcomeUnknown):
        first()
    ledger.effects.resolve(ledger.effects.list(state="unknown")[0], NotApplied(), by="ann")
    then()
    work_off(ledger, cashier)
    assert (desk.sent, signals) == (["pay the fee"] * 2, [1, 1])


@pytest.mark.parametrize("meanwhile", ["cancel", "prune"])
def test_an_effect_that_was_not_applied_still_knows_what_its_body_sent(ledger, meanwhile):
    desk, outages, signals = Desk("job", ledger), [TimeoutError()], []
    cashier = paying_job(desk)

    @ledger.effect(intent="refund")
    def refund():
        cashier.enqueue_sync("the fee")
        signals.append(ledger.signal("refunding"))
        if outages:
            raise outages.pop()

    clerk = ledger.job(lambda: refund(), name="clerk")
    with contextlib.suppress(OutcomeUnknown):
        clerk.run_sync(run_id="r") if meanwhile == "cancel" else refund()
    work_off(ledger, cashier)
    ledger.signal("other")
    ledger.effects.resolve(ledger.effects.list(state="unknown")[0], NotApplied(), by="ann")
    ledger.runs.cancel("r") if meanwhile == "cancel" else ledger.prune(older_than=0)
    completed(clerk.run_sync())
    work_off(ledger, cashier)
    assert (desk.sent, signals) == (["pay the fee"], [1, 1])


@pytest.mark.parametrize("again", ["resent", "undone"])
def test_an_inner_intent_that_names_its_run_is_the_same_for_the_next_run(ledger, again):
    desk, errors = Desk("job", ledger), [TimeoutError() if again == "resent" else Refused("No.")]
    pay = desk.effect("pay", sync=True, intent="pay:{run.id}")

    def body(_=None):
        pay()
        if errors:
            raise errors.pop()

    if again == "resent":
        outer = ledger.effect(intent="refund", idempotent_for=60, attempts=1, backoff=60)(body)
    else:
        outer = ledger.effect(name="book", undo=body)(lambda: None)
    clerk = ledger.job(lambda: outer(), name="clerk")
    clerk.run_sync(run_id="r")
    for _ in range(2):
        clerk.run_sync() if again == "resent" else ledger.runs.undo("r", by="ann")
    assert (desk.sent, errors) == (["pay"], [])


def test_an_effect_that_another_run_resends_does_not_signal_or_schedule_again(ledger):
    desk, outages, numbers = Desk("job", ledger), [TimeoutError()], []
    cashier = paying_job(desk)
    cashier.schedule_sync("all", name="payroll", cron="@yearly")

    @ledger.effect(intent="close", idempotent_for=3600, attempts=1, backoff=3600)
    def close():
        ledger.schedules.run_now("payroll")
        cashier.schedule_sync("ann", name="once", at=datetime.now(UTC))
        numbers.append(ledger.signal("closed"))
        if outages:
            raise outages.pop()

    clerk = ledger.job(lambda: close(), name="clerk")
    for id in ("r1", "r2"):
        clerk.run_sync(run_id=id)
        work_off(ledger, cashier)
    assert (sorted(desk.sent), numbers) == (["pay all", "pay ann"], [1, 1])


@pytest.mark.parametrize("by_a_child", [False, True])
@pytest.mark.parametrize("in_the_same_run", [False, True])
def test_an_effect_that_another_call_resends_does_not_repeat_what_is_inside_it(
    anywhere, by_a_child, in_the_same_run
):
    inner = paying_job(anywhere).run if by_a_child else anywhere.effect("pay")
    outages = [TimeoutError()] * 2

    @anywhere.ledger.effect(intent="refund", idempotent_for=3600, attempts=1, backoff=3600)
    async def refund():
        await inner("the fee")
        if outages:
            raise outages.pop()

    async def work() -> str:
        for _ in range(3 if in_the_same_run else 1):
            with contextlib.suppress(OutcomeUnknown):
                await refund()
        return await confirm()

    agent = anywhere.running(work, on_unknown="report")
    for id in ["r1"] if in_the_same_run else ["r1", "r2", "r3"]:
        completed(anywhere.agree(agent, anywhere.start(agent, run_id=id, thread=id)))
    assert (anywhere.sent, outages) == (["pay the fee"], [])


@pytest.mark.parametrize("how", ["effect", "run_sync", "enqueue_sync"])
@pytest.mark.parametrize("again", ["run", "effect"])
def test_an_undo_that_is_asked_for_again_does_not_repeat_what_its_body_sent(ledger, how, again):
    desk, refusals = Desk("job", ledger), [Refused("It is closed.")]
    cashier = paying_job(desk)
    repay = desk.effect("pay", sync=True) if how == "effect" else getattr(cashier, how)

    def cancel(effect):
        repay("back")
        if refusals:
            raise refusals.pop()

    book = desk.effect("book", sync=True, undo=cancel)
    ledger.job(lambda: book(), name="trip").run_sync(run_id="r")
    (booking,) = ledger.effects.list()
    ledger.runs.undo("r", by="ann")
    assert not (refusals or ledger.effects.get(booking.id).undone)
    ledger.runs.undo("r", by="ann") if again == "run" else ledger.effects.undo(booking, by="ann")
    work_off(ledger, cashier)
    assert (ledger.effects.get(booking.id).undone, desk.sent) == (True, ["book", "pay back"])


def test_the_children_of_an_undo_keep_their_own_children_apart(ledger):
    desk = Desk("job", ledger)
    cashier = paying_job(desk)
    branch = ledger.job(lambda: cashier.run_sync("back").output, name="branch")
    book = desk.effect("book", sync=True, undo=lambda _: [branch.run_sync(), branch.run_sync()])
    ledger.job(lambda: book(), name="trip").run_sync(run_id="r")
    ledger.runs.undo("r", by="ann")
    assert desk.sent == ["book", "pay back", "pay back"]


@pytest.mark.parametrize("in_steps", [False, True])
def test_an_undo_that_is_asked_for_again_knows_a_send_that_now_comes_earlier(ledger, in_steps):
    desk, cards, refusals = Desk("job", ledger), ["expired", "valid"], [Refused("It is closed.")]

    @ledger.effect
    def repay(card):
        if card == "expired":
            raise Refused(cards.pop(0))
        desk.sent.append(card)

    def cancel(effect):
        for card in list(cards):
            with contextlib.suppress(EffectFailed):
                current_run().step("repay", repay, card) if in_steps else repay(card)
        if refusals:
            raise refusals.pop()

    book = desk.effect("book", sync=True, undo=cancel)
    ledger.job(lambda: book(), name="trip").run_sync(run_id="r")
    for _ in range(2):
        ledger.runs.undo("r", by="ann")
    assert (ledger.effects.list()[0].undone, desk.sent) == (True, ["book", "valid"])


def checking_out(desk, *errors, **policy):
    """A job whose effect pays Ann and then raises the next of `errors`."""
    pay, errors = desk.effect("pay", sync=True, undo=lambda _: None), list(errors)

    @desk.ledger.effect(intent="check out", attempts=1, **policy)
    def check_out(address):
        pay("ann")
        if errors:
            raise errors.pop(0)
        desk.sent.append(f"ship to {address}")

    return desk.ledger.job(lambda address: check_out(address), name="shop")


@pytest.mark.parametrize("address", ["Oslo", "Bergen"])
def test_an_effect_whose_attempts_are_used_up_still_knows_what_its_body_sent(ledger, address):
    shop = checking_out(desk := Desk("job", ledger), TryAgain())
    failed(desk.start(shop, text="Oslo"))
    completed(shop.run_sync(address))
    assert desk.sent == ["pay ann", f"ship to {address}"]


@pytest.mark.parametrize("why", ["refused", "undone", "it may be repeated"])
def test_an_effect_of_which_nothing_stands_begins_anew(ledger, why):
    error = Refused("No.") if why == "refused" else TryAgain()
    policy = {"repeat_after": 1e-6} if why == "it may be repeated" else {}
    shop = checking_out(desk := Desk("job", ledger), error, **policy)
    run = failed(desk.start(shop))
    if why == "undone":
        ledger.runs.undo(run.id, by="ann")
    ledger.prune(older_than=0)
    completed(shop.run_sync("Oslo"))
    assert desk.sent == ["pay ann", "pay ann", "ship to Oslo"]


@pytest.mark.parametrize("how", ["pruned", "erased", "erased while unknown"])
def test_an_effect_that_was_partly_done_and_then_removed_is_refused(ledger, how):
    shop = checking_out(desk := Desk("job", ledger), TimeoutError())
    run = desk.start(shop)
    if how == "erased while unknown":
        ledger.erase(user="ann")
    ledger.effects.resolve(ledger.effects.list(state="unknown")[0], NotApplied(), by="bob")
    if how == "pruned":
        ledger.runs.cancel(run.id)
        ledger.prune(older_than=0)
    ledger.erase(user="ann")
    with pytest.raises(ResultUnavailable, match="part"):
        shop.run_sync("Go")
    assert desk.sent == ["pay ann"]


def resent(ledger, body, in_a_run, meanwhile=lambda: None):
    """Runs `body` in an effect that times out, and again in its resend by another caller."""
    outages = [TimeoutError()]

    @ledger.effect(intent="sign up", idempotent_for=3600, attempts=1, backoff=3600)
    def sign_up():
        body()
        if outages:
            raise outages.pop()

    call = ledger.job(lambda: sign_up(), name="j", on_unknown="report").run_sync
    with pytest.raises(OutcomeUnknown):
        call() if in_a_run else sign_up()
    meanwhile()
    call() if in_a_run else sign_up()


@pytest.mark.parametrize("in_a_run", [False, True])
@pytest.mark.parametrize("change", ["deleted", "declared again"])
def test_a_resent_effect_does_not_declare_again_a_schedule_that_has_changed(
    ledger, in_a_run, change
):
    cashier = paying_job(desk := Desk("job", ledger))

    def meanwhile():
        work_off(ledger, cashier)
        if change == "deleted":
            ledger.schedules.delete("welcome")
        else:
            cashier.schedule_sync("bob", name="welcome", cron="@yearly")

    def body():
        assert cashier.schedule_sync("ann", name="welcome", at=datetime.now(UTC)).name == "welcome"

    resent(ledger, body, in_a_run, meanwhile)
    work_off(ledger, cashier)
    assert desk.sent == ["pay ann"]


@pytest.mark.parametrize("in_a_run", [False, True])
def test_a_resent_effect_does_not_delete_a_schedule_that_is_back(ledger, in_a_run):
    cashier = paying_job(Desk("job", ledger))
    declare = functools.partial(cashier.schedule_sync, "ann", name="rent", cron="@yearly")
    declare()
    resent(ledger, lambda: ledger.schedules.delete("rent"), in_a_run, declare)
    assert len(ledger.schedules.list()) == 1


@pytest.mark.parametrize("in_a_run", [False, True])
def test_a_resent_effect_does_not_repeat_a_signal_that_tells_the_time(ledger, in_a_run):
    numbers = []
    resent(ledger, lambda: numbers.append(ledger.signal("in", {"at": time.time()})), in_a_run)
    assert numbers == [1, 1]


@pytest.mark.parametrize("in_a_run", [False, True])
@pytest.mark.parametrize("what", ["signal", "schedule"])
def test_a_resent_effect_that_makes_a_new_id_is_refused(ledger, impatient, in_a_run, what):
    cashier = paying_job(Desk("job", ledger))

    def body():
        if what == "signal":
            return ledger.signal("in", {"id": uuid.uuid4()})
        return cashier.schedule_sync("ann", name=str(uuid.uuid4()), at=datetime.now(UTC))

    with left_unknown_by("may be a repeat"):
        resent(ledger, body, in_a_run)
    assert ledger.signal("next") - 1 + len(ledger.schedules.list()) == 1


@pytest.mark.parametrize("in_a_run", [False, True])
@pytest.mark.parametrize("then", ["ann", "bob"])
def test_a_resent_effects_run_may_differ_only_in_its_fresh_defaults(
    ledger, impatient, in_a_run, then
):
    cashier, people = ledger.job(lambda _: None, name="cashier"), [then, "ann"]
    conflict = left_unknown_by("may be a repeat")
    with contextlib.nullcontext() if then == "ann" else conflict:
        resent(ledger, lambda: cashier.enqueue_sync(Payment(to=people.pop())), in_a_run)
    assert len(ledger.runs.list(agent="cashier")) == 1


def selling(desk, inner, *errors, **settings):
    """A job whose effect calls `inner`, and then raises the next of `errors` or ships."""
    errors = list(errors or [TryAgain()])

    @desk.ledger.effect(intent="sell", attempts=1)
    def sell():
        inner()
        if errors:
            raise errors.pop(0)
        desk.sent.append("ship")

    return desk.ledger.job(lambda _: sell(), name="shop", **settings)


@pytest.mark.parametrize("by", ["itself", "run_sync", "enqueue_sync"])
@pytest.mark.parametrize("has_undo", [False, True])
def test_an_inner_send_is_made_anew_only_if_it_was_taken_back(ledger, by, has_undo):
    desk = Desk("job", ledger)
    pay = desk.effect(
        "pay", sync=True, undo=(lambda _: desk.sent.append("back")) if has_undo else None
    )
    cashier = ledger.job(lambda: pay(), name="cashier")
    shop = selling(desk, pay if by == "itself" else getattr(cashier, by), undo_on=["failed"])
    failed(desk.start(shop))
    work_off(ledger, cashier)
    completed(shop.run_sync())
    work_off(ledger, cashier)
    is_back = has_undo and by != "enqueue_sync"
    assert desk.sent == ["pay", *(["back", "pay"] if is_back else []), "ship"]


def test_an_inner_effect_that_was_undone_alone_is_sent_anew(ledger):
    desk = Desk("job", ledger)
    pay, label = desk.effect("pay", sync=True, undo=lambda _: None), desk.effect("label", sync=True)
    failed(desk.start(shop := selling(desk, lambda: [pay(), label()])))
    ledger.effects.undo(ledger.effects.list(name="pay")[0], by="ann")
    completed(shop.run_sync())
    assert desk.sent == ["pay", "label", "pay", "ship"]


def test_a_body_knows_a_send_that_now_comes_earlier(ledger):
    desk, cards = Desk("job", ledger), ["expired", "valid"]

    @ledger.effect
    def pay(card):
        if card == "expired":
            raise Refused(cards.pop(0))
        desk.sent.append(card)

    def any_card():
        for card in list(cards):
            with contextlib.suppress(EffectFailed):
                pay(card)
                break

    failed(desk.start(shop := selling(desk, any_card)))
    completed(shop.run_sync())
    assert desk.sent == ["valid", "ship"]


def test_a_body_that_sends_the_same_twice_does_so_over_all_its_tries(ledger):
    desk, counts = Desk("job", ledger), [2, 1, 3]
    pay = desk.effect("pay", sync=True)
    shop = selling(desk, lambda: [pay() for _ in range(counts.pop(0))], TryAgain(), TryAgain())
    for id in ("r1", "r2", "r3"):
        desk.start(shop, run_id=id, thread=id)
    assert desk.sent == ["pay"] * 3 + ["ship"]


@pytest.mark.parametrize(
    "name", [lambda run: run.thread, lambda run: current_run().id, lambda run: current_effect().key]
)
def test_an_inner_intent_may_name_the_run_or_the_key(ledger, name):
    desk = Desk("job", ledger)
    pay = ledger.effect(intent=name)(desk.sender("pay", sync=True))
    failed(desk.start(shop := selling(desk, lambda: [pay(), pay()])))
    completed(shop.run_sync())
    assert desk.sent == ["pay", "ship"]


@pytest.mark.parametrize("what", ["an argument", "a run's id"])
def test_a_body_that_names_its_send_otherwise_than_before_is_refused(ledger, impatient, what):
    desk = Desk("job", ledger)
    pay, cashier = desk.effect("pay", sync=True), paying_job(desk)

    def inner():
        id = current_run().step("id", lambda: uuid.uuid4().hex)
        pay(id) if what == "an argument" else cashier.enqueue_sync("ann", run_id=id)

    failed(desk.start(shop := selling(desk, inner)))
    assert shop.run_sync().reason == "unknown"
    work_off(ledger, cashier)
    assert "may be a repeat" in ledger.effects.list(state="unknown")[0].error
    assert len(desk.sent) == 1


def test_a_body_may_go_on_with_other_actions_that_have_intents(ledger):
    desk, people = Desk("job", ledger), ["ann", "bob"]
    pay = desk.effect("pay", sync=True, intent=True)
    failed(desk.start(shop := selling(desk, lambda: pay(people.pop(0)))))
    completed(shop.run_sync())
    assert desk.sent == ["pay ann", "pay bob", "ship"]


def test_an_effect_that_was_partly_done_is_refused_to_another_user(ledger):
    desk = Desk("job", ledger)
    failed(desk.start(shop := selling(desk, desk.effect("pay", sync=True))))
    with pytest.raises(IntentConflict, match="another user's"):
        shop.run_sync(user="bob")
    assert desk.sent == ["pay"]


@pytest.mark.parametrize("by", ["itself", "an intent", "a child"])
def test_an_error_stands_once_the_body_has_paid_another_way(ledger, by):
    desk, refusals = Desk("job", ledger), [Refused("Declined.")]

    @ledger.effect(intent="pay:{card}" if by == "an intent" else None)
    def pay(card):
        if refusals:
            raise refusals.pop()
        desk.sent.append(card)

    cashier = ledger.job(lambda card: pay(card), name="cashier")
    charge = cashier.run_sync if by == "a child" else pay

    def either():
        try:
            charge("visa")
        except EffectFailed:
            charge("amex")

    failed(desk.start(shop := selling(desk, either)))
    completed(shop.run_sync())
    assert desk.sent == ["amex", "ship"]


@pytest.mark.parametrize("lateness", ["before the next try", "during it"])
async def test_a_task_that_outlasts_its_body_does_not_send_beside_the_next_try(ledger, lateness):
    cashier, tasks, go = ledger.job(lambda _: None, name="cashier"), [], asyncio.Event()

    async def fee():
        await go.wait()
        await cashier.enqueue("the fee")

    @ledger.effect(intent="refund", idempotent_for=3600, attempts=1)
    async def refund():
        tasks.append(asyncio.create_task(fee()))
        if len(tasks) == 1:
            raise TimeoutError
        go.set()
        await asyncio.gather(*tasks, return_exceptions=True)

    with pytest.raises(OutcomeUnknown):
        await refund()
    if lateness == "before the next try":
        go.set()
        await tasks[0]
    await refund()
    assert len(await ledger.runs.list.aio()) == 1


def test_an_inner_effect_that_has_failed_counts_for_what_its_own_body_sent(ledger, impatient):
    desk, addresses = Desk("job", ledger), ["Oslo", "Bergen"]
    pay = desk.effect("pay", sync=True)

    @ledger.effect(attempts=1)
    def post(address):
        pay("postage")
        raise TryAgain

    def inner():
        with contextlib.suppress(EffectFailed):
            post(addresses.pop(0))

    failed(desk.start(shop := selling(desk, inner)))
    assert (shop.run_sync().reason, desk.sent) == ("unknown", ["pay postage"])


def test_an_inner_effect_that_may_be_repeated_is_not_by_the_same_action(ledger):
    desk = Desk("job", ledger)
    remind = desk.effect("remind", sync=True, intent="remind", repeat_after=1e-6)
    failed(desk.start(shop := selling(desk, remind)))
    completed(shop.run_sync())
    assert desk.sent == ["remind", "ship"]


def test_an_undone_child_that_has_enqueued_a_run_is_not_started_again(ledger, impatient):
    desk = Desk("job", ledger)
    cashier, book = paying_job(desk), desk.effect("book", sync=True, undo=lambda _: None)
    agency = ledger.job(lambda: [book(), cashier.enqueue_sync("the fee").id], name="agency")
    failed(desk.start(shop := selling(desk, agency.run_sync, undo_on=["failed"])))
    assert shop.run_sync().reason == "unknown"
    work_off(ledger, cashier)
    assert desk.sent == ["book", "pay the fee"]


@pytest.mark.parametrize("in_a_run", [False, True])
def test_a_schedule_that_a_failed_try_has_deleted_is_not_taken_for_made(ledger, in_a_run):
    cashier = paying_job(Desk("job", ledger))

    @ledger.effect(intent="sign up", backoff=0.01)
    def sign_up():
        cashier.schedule_sync("ann", name="bill", cron="@yearly")
        if current_effect().attempt == 1:
            ledger.schedules.delete("bill")
            raise TryAgain

    with left_unknown_by("Make it last"):
        ledger.job(
            lambda: sign_up(), name="j", on_unknown="report"
        ).run_sync() if in_a_run else sign_up()


def test_an_error_stands_also_if_the_fallback_has_only_paid_in_a_later_try(ledger):
    desk, refusals = Desk("job", ledger), [Refused("Declined.") for _ in range(3)]

    @ledger.effect
    def pay(card):
        if refusals:
            raise refusals.pop()
        desk.sent.append(card)

    def any_card():
        for card in ("visa", "amex"):
            with contextlib.suppress(EffectFailed):
                pay(card)
                break

    shop = selling(desk, any_card, TryAgain(), TryAgain())
    for id in ("r1", "r2", "r3"):
        desk.start(shop, run_id=id, thread=id)
    assert desk.sent == ["amex", "ship"]


@pytest.mark.parametrize("first", ["a child that is undone", "a transaction"])
def test_a_failure_that_left_nothing_behind_stands_too(ledger, first):
    desk, errors = Desk("job", ledger), [LookupError()]
    book, rail = desk.effect("book", sync=True, undo=lambda _: None), desk.effect("rail", sync=True)

    def fly():
        if first != "a transaction":
            book()
        if errors:
            raise errors.pop()
        desk.sent.append("fly")

    ways = ledger.effect(transactional=True)(fly), ledger.job(fly, undo_on=["failed"]).run_sync

    def either():
        try:
            ways[first != "a transaction"]()
        except LookupError:
            rail()

    failed(desk.start(shop := selling(desk, either)))
    shop.run_sync()
    assert (desk.sent.count("rail"), desk.sent.count("fly")) == (1, 0)


def test_a_body_that_takes_another_way_than_before_is_refused(ledger, impatient):
    desk = Desk("job", ledger)
    cashier = paying_job(desk)
    ways = [cashier.enqueue_sync, desk.effect("pay", sync=True)]
    failed(desk.start(shop := selling(desk, lambda: ways.pop()("ann"))))
    assert shop.run_sync().reason == "unknown"
    work_off(ledger, cashier)
    assert desk.sent == ["pay ann"]


def test_a_signal_about_an_error_does_not_hold_up_a_bodys_next_try(ledger):
    cashier = paying_job(desk := Desk("job", ledger))

    @ledger.effect(intent="sell", backoff=0.01)
    def sell():
        if current_effect().attempt == 1:
            ledger.signal("trouble")
            raise TryAgain
        cashier.enqueue_sync("ann")

    sell()
    work_off(ledger, cashier)
    assert desk.sent == ["pay ann"]


def test_what_a_body_has_sent_after_an_error_of_its_own_binds_its_next_try(ledger, impatient):
    desk, outages = Desk("job", ledger), [ConnectionError()]
    air, road = desk.effect("air", sync=True), desk.effect("road", sync=True)

    def either():
        try:
            if outages:
                raise outages.pop()
            air()
        except ConnectionError:
            road()

    failed(desk.start(shop := selling(desk, either)))
    assert (shop.run_sync().reason, desk.sent) == ("unknown", ["road"])


def test_a_run_forgets_an_inner_error_that_another_run_has_got_past(ledger):
    desk, tries = Desk("job", ledger), []
    invoice = desk.effect("invoice", sync=True)

    @ledger.effect
    def wallet():
        if len(tries) == 1:
            raise Refused("It is empty.")
        desk.sent.append("wallet")

    @ledger.effect(intent="settle")
    def settle():
        tries.append(1)
        try:
            wallet()
        except EffectFailed:
            if len(tries) > 1:
                invoice()
        if len(tries) < 3:
            raise WaitFor(f"try {len(tries)}")

    clerk = ledger.job(lambda: settle(), name="clerk")
    for number, id in enumerate("aba"):
        ledger.signal(f"try {number}")
        run = clerk.run_sync(run_id=id)
    assert (run.status, desk.sent) == ("completed", ["wallet"])


def test_an_undos_own_next_try_does_not_take_one_run_for_another(ledger, impatient):
    cashier = paying_job(desk := Desk("job", ledger))

    def repay(_):
        is_first = current_effect().attempt == 1
        for who in ["ann"] if is_first else ["bob", "ann"]:
            cashier.enqueue_sync(who)
        if is_first:
            raise TryAgain(after=0)

    collect = desk.effect("collect", sync=True, undo=repay)
    ledger.job(lambda: collect(), name="trip").run_sync(run_id="r")
    with contextlib.suppress(ReplayDiverged):
        ledger.runs.undo("r", by="ann")
    work_off(ledger, cashier)
    assert desk.sent == ["collect", "pay ann"]
    assert not ledger.effects.list(name="collect")[0].undone


def test_a_refusal_says_nothing_of_what_an_earlier_try_has_sent(ledger):
    desk, refusals = Desk("job", ledger), [None, Refused("It is closed."), None]
    pay = desk.effect("pay", sync=True)

    def inner():
        if refusal := refusals.pop():
            raise refusal
        pay()

    shop = selling(desk, inner)
    for id in ("r1", "r2", "r3"):
        desk.start(shop, run_id=id, thread=id)
    assert desk.sent == ["pay", "ship"]


def test_an_undo_cannot_be_called_past_the_ledger(ledger):
    desk = Desk("job", ledger)
    refund = ledger.effect(name="refund", intent="{effect.id}")(
        lambda effect: desk.sent.append("back")
    )
    desk.effect("pay", sync=True, intent=True, undo=refund)("ann")
    with pytest.raises(UsageError, match=r"ledger\.effects\.undo"):
        refund(paid := ledger.effects.list()[0])
    ledger.effects.undo(paid, by="ann")
    assert desk.sent == ["pay ann", "back"]


@pytest.mark.parametrize("by", ["a transaction", "a child"])
def test_an_inner_refusal_says_nothing_of_the_bodys_other_sends(ledger, by):
    desk, refusals = Desk("job", ledger), [Refused("Out of stock.")]
    pay = desk.effect("pay", sync=True)

    def take():
        if refusals:
            raise refusals.pop()

    ways = ledger.effect(transactional=True)(take), ledger.job(take).run_sync

    @ledger.effect(intent="sell")
    def sell():
        pay()
        ways[by == "a child"]()

    failed(desk.start(shop := ledger.job(lambda _: sell(), name="shop")))
    completed(shop.run_sync())
    assert desk.sent == ["pay"]


@pytest.mark.parametrize("what", ["run", "signal"])
def test_a_transactional_effect_sends_nothing_that_a_rollback_would_leave(ledger, what):
    cashier = paying_job(Desk("job", ledger))
    send = cashier.enqueue_sync if what == "run" else ledger.signal
    with pytest.raises(UsageError, match="is transactional"):
        ledger.effect(name="book", intent="book", transactional=True)(lambda: send("ann"))()
    assert (ledger.runs.list(), ledger.signal("next")) == ([], 1)


def test_a_body_does_not_resume_a_run_whose_failure_it_has_paid_for_otherwise(ledger):
    desk, outages = Desk("job", ledger), [ConnectionError()]
    invoice = desk.effect("invoice", sync=True)

    @ledger.job
    def by_card():
        if outages:
            raise outages.pop()
        desk.sent.append("card")

    def either():
        with contextlib.suppress(ConnectionError):
            if by_card.resume_sync(by_card.enqueue_sync().id).status == "completed":
                return
        invoice()

    failed(desk.start(shop := selling(desk, either)))
    completed(shop.run_sync())
    assert desk.sent == ["invoice", "ship"]


def test_what_was_unknown_to_a_body_is_not_sent_beside_its_fallback(ledger):
    desk = Desk("job", ledger)
    card = desk.effect("card", sync=True, raises=TimeoutError())
    invoice = desk.effect("invoice", sync=True)

    def either():
        try:
            card()
        except OutcomeUnknown:
            invoice()

    failed(desk.start(shop := selling(desk, either, on_unknown="report")))
    ledger.effects.resolve(ledger.effects.list(state="unknown")[0], NotApplied(), by="ann")
    with left_unknown_by("did not go through"):
        shop.run_sync()
    assert desk.sent == ["card", "invoice"]


def test_a_bodys_next_try_does_not_undo_what_its_first_has_put_in_place(ledger, impatient):
    desk = Desk("job", ledger)
    pay = desk.effect("pay", sync=True, intent=True, undo=lambda _: desk.sent.append("back"))

    @ledger.effect(intent="reprice", backoff=0.01)
    def reprice():
        ledger.effects.undo(ledger.effects.list(name="pay")[-1], by="ann")
        pay("new")
        raise TryAgain

    pay("old")
    with left_unknown_by("may be a repeat"):
        reprice()
    assert desk.sent == ["pay old", "back", "pay new"]
