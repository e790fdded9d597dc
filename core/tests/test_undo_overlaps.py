"""Undos beside other undos, other runs, and effects of their own."""

import threading

import pytest
from working import work_off_sync

from outlive import Applied, NotApplied, Refused, current_effect, current_run

pytestmark = pytest.mark.slow


def test_a_spent_refund_does_not_pass_for_the_undo_of_a_second_charge(ledger):
    sent = []

    @ledger.effect(intent="refund:{order}")
    def refund(order):
        sent.append("refund")

    @ledger.effect(intent="charge:{order}", undo=lambda effect: refund(effect.args["order"]))
    def charge(order):
        sent.append("charge")

    buy = ledger.job(lambda order: charge(order), name="buy")
    for id in "ab":
        buy.run_sync("o1", run_id=id)
        undo = ledger.runs.undo(id, by="ann")
    assert (undo.undone, undo.run.reason, sent) == ((), "unknown", ["charge", "refund", "charge"])
    assert "Put the key" in ledger.effects.list(state="unknown")[0].error


def test_an_undo_may_return_the_sdks_own_object(ledger):
    book = ledger.effect(name="book", intent="b:{x}", undo=lambda e: threading.Lock())(lambda x: x)
    ledger.job(lambda: book(1), name="j").run_sync(run_id="a")
    undo = ledger.runs.undo("a", by="ann")
    assert undo.undone and undo.status == "completed", undo.run.error


def test_a_run_that_only_waited_for_an_effect_is_not_given_its_undone_result(ledger):
    sent = []

    @ledger.effect(intent="book:{x}", undo=lambda e: sent.append("cancel"))
    def book(x):
        sent.append("book")
        if len(sent) == 1:
            raise TimeoutError
        return "new ticket"

    job = ledger.job(lambda: book(1), name="j")
    assert job.run_sync(run_id="a").status == job.run_sync(run_id="b").status == "waiting"
    ledger.runs.undo("a", by="ann")
    [effect] = ledger.effects.list(state="unknown")
    ledger.effects.resolve(effect, Applied("old ticket"), by="ann")
    assert ledger.runs.undo("a", by="ann").undone
    assert (job.resume_sync("b").output, sent) == ("new ticket", ["book", "cancel", "book"])


def test_an_effect_stays_its_senders_when_another_run_resends_its_key(ledger):
    sent, down = [], [True]

    @ledger.effect(
        intent="c:{x}", idempotent_for=3600, attempts=1, undo=lambda e: sent.append("refund")
    )
    def charge(x):
        if not sent:
            sent.append("charge")  # the service applies a key once
        if down:
            raise TimeoutError

    job = ledger.job(lambda: charge(1), name="j")
    assert job.run_sync(run_id="a").status == "waiting"
    down.clear()
    assert job.run_sync(run_id="b").status == job.resume_sync("a").status == "completed"
    of_a, of_b = (ledger.runs.undo(id, by="ann") for id in "ab")
    assert (len(of_a.undone), len(of_a.standing), len(of_b.undone)) == (1, 0, 0)


def test_the_report_of_a_runs_own_undo_is_the_same_on_replay(ledger):
    sent, refuses = [], [True]

    def cancel(effect):
        if refuses:
            raise Refused("try later")
        sent.append("cancel")

    book = ledger.effect(name="book", intent="b:{x}", undo=cancel)(lambda x: x)
    credit = ledger.effect(name="credit")(lambda: sent.append("credit"))

    @ledger.job
    def job():
        book(1)
        if current_run().undo().standing:
            current_run().ask("Please cancel it by hand")
        credit()

    run = job.run_sync(run_id="a")
    refuses.clear()
    ledger.effects.undo(next(e for e in ledger.effects.list() if e.name == "book"), by="ann")
    ledger.waits.answer(run.waits[0], "done", by="ann")
    assert job.resume_sync("a").status == "completed"


@pytest.mark.parametrize("how", ["supersede", "cancel"])
def test_a_new_run_does_not_rest_on_a_booking_whose_undo_is_committed(ledger, how):
    sent = []

    @ledger.effect(intent="flight:{trip}", undo=lambda e: sent.append("cancel"))
    def book(trip):
        sent.append("book")
        return f"ticket {len(sent)}"

    @ledger.job(undo_on=["cancelled"], on_waiting="supersede")
    def trip(asks):
        ticket = book("t1")
        if asks:
            current_run().ask("Which hotel?")
        return ticket

    trip.run_sync(True, thread="t", run_id="a")
    if how == "cancel":
        ledger.runs.cancel("a")
    trip.run_sync(False, thread="t" if how == "supersede" else None, run_id="b")
    work_off_sync(ledger, trip)
    assert (ledger.runs.get("b").output, sent) == ("ticket 3", ["book", "cancel", "book"])


def test_an_undo_that_calls_an_effect_without_intent_sends_it_once_over_two_requests(ledger):
    sent, refuses = [], [True]
    refund = ledger.effect(name="refund")(lambda x: sent.append("refund"))

    def undo(effect):
        refund(effect.args["x"])
        if not sent[1:] and refuses:
            refuses.clear()
            raise TimeoutError

    book = ledger.effect(name="book", intent="b:{x}", undo=undo)(lambda x: x)
    ledger.job(lambda: book(1), name="j").run_sync(run_id="a")
    first = ledger.runs.undo("a", by="ann")
    [unknown] = ledger.effects.list(state="unknown")
    ledger.effects.resolve(unknown, NotApplied(), by="ann")
    original = first.pending[0]
    ledger.effects.undo(original, by="ann")
    ledger.runs.undo("a", by="ann")
    assert sent == ["refund"]


def test_the_undo_of_a_failed_child_is_finished_before_its_parent_books_again(ledger):
    sent = []
    cancel = ledger.effect(name="cancel", approval=True)(lambda effect: sent.append("cancel"))
    book = ledger.effect(name="book", intent="b", undo=cancel)(lambda: sent.append("book"))

    @ledger.job(undo_on=["failed"])
    def child(fails):
        book()
        assert not fails

    @ledger.job
    def parent():
        current_run().start(child, True).wait()
        current_run().start(child, False).result()

    parent.enqueue_sync(run_id="p")
    work_off_sync(ledger, parent, child)
    for wait in ledger.waits.list(status="open"):
        ledger.waits.approve(wait, by="ann")
    work_off_sync(ledger, parent, child)
    assert (ledger.runs.get("p").status, sent) == ("completed", ["book", "cancel", "book"])


def test_a_second_undo_waits_for_the_childs_own_before_older_effects(ledger):
    sent = []
    cancel = ledger.effect(name="cancel", approval=True)(lambda effect: sent.append("cancel"))
    book = ledger.effect(name="book", intent="b", undo=cancel)(lambda: 1)
    child = ledger.job(lambda: book() / 0, name="child", undo_on=["failed"])
    parent = ledger.job(lambda: child.run_sync(), name="parent", undo_on=["failed"])
    parent.enqueue_sync(run_id="p")
    work_off_sync(ledger, parent, child)
    assert len(ledger.waits.list(status="open")) == 1


def test_a_parents_undo_does_not_send_again_what_its_childs_undo_was_refused(ledger):
    sent = []

    def cancel(effect):
        sent.append(current_effect().key)
        raise Refused("no")

    book = ledger.effect(name="book", intent="b", undo=cancel)(lambda: 1)
    child = ledger.job(lambda: book() / 0, name="child", undo_on=["failed"])
    parent = ledger.job(lambda: child.run_sync(), name="parent", undo_on=["failed"])
    parent.enqueue_sync(run_id="p")
    work_off_sync(ledger, parent, child)
    assert len(sent) == 1


def test_a_refused_undo_is_not_sent_again_when_its_run_continues(ledger):
    sent = []

    def no(effect):
        sent.append("refused")
        raise Refused("no")

    cancel = ledger.effect(name="cancel", approval=True)(lambda effect: sent.append("cancel"))
    a = ledger.effect(name="a", intent="a", undo=cancel)(lambda: 1)
    b = ledger.effect(name="b", intent="b", undo=no)(lambda: 1)
    ledger.job(lambda: (a(), b()), name="j").run_sync(run_id="r")
    undo = ledger.runs.undo("r", by="ann")
    ledger.waits.approve(undo.run.waits[0], by="ann")
    ledger.runs.undo("r", by="ann")
    assert sent == ["refused", "cancel"]


def test_a_parents_undo_does_not_repeat_the_inner_refund_of_its_childs(ledger):
    sent = []
    refund = ledger.effect(name="refund")(lambda x: sent.append("refund"))

    def undo(effect):
        refund(effect.args["x"])
        raise Refused("the seat cannot be released")

    book = ledger.effect(name="book", intent="b:{x}", undo=undo)(lambda x: x)
    child = ledger.job(lambda: book(1) / 0, name="child", undo_on=["failed"])
    parent = ledger.job(lambda: child.run_sync(), name="parent", undo_on=["failed"])
    parent.enqueue_sync(run_id="p")
    work_off_sync(ledger, parent, child)
    assert sent == ["refund"]
