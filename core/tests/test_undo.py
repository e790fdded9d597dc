import asyncio
import threading
from datetime import timedelta

import pytest
from working import work_off_sync

from outlive import (
    Applied,
    Budget,
    EffectFailed,
    InProgress,
    Ledger,
    NotApplied,
    NotRetryable,
    Refused,
    UsageError,
    current_effect,
    current_run,
)

pytestmark = pytest.mark.slow


class Agency:
    """Books and cancels. `trouble` has, by request, what the service does instead of answering."""

    def __init__(self, ledger, *, undo_options=None, **options):
        self.requests, self.keys, self.trouble = [], [], {}

        def cancel(effect):
            assert effect.result == f"ticket for {effect.args['what']}"
            assert effect.key in self.keys
            self.request(f"cancel {effect.args['what']}")

        if undo_options is not None:
            cancel = ledger.effect(**undo_options)(cancel)

        @ledger.effect(intent="book:{what}", undo=cancel, **options)
        def book(what):
            self.request(f"book {what}")
            return f"ticket for {what}"

        self.book = book
        self.mail = ledger.effect(name="mail")(lambda: self.request("mail"))
        self.trip = ledger.job(lambda parts: [book(part) for part in parts], name="trip")

    def request(self, text):
        self.requests.append(text)
        self.keys.append(current_effect().key)
        if trouble := self.trouble.pop(text, None):
            if isinstance(trouble, Exception):
                raise trouble
            trouble()

    @property
    def cancelled(self):
        return [text.split()[1] for text in self.requests if text.startswith("cancel")]


@pytest.fixture
def agency(ledger):
    return Agency(ledger)


def whats(effects):
    return [effect.args.get("what", effect.name) for effect in effects]


def test_a_run_and_its_children_are_undone_newest_first_and_once(ledger, agency):
    @ledger.job
    def holiday():
        agency.book("flight")
        agency.trip.run_sync(["hotel", "car"])
        agency.mail()
        current_run().start(agency.trip, ["insurance"], detached=True).result()
        agency.book("boat")

    holiday.run_sync(run_id="r")
    for _ in range(2):
        undo = ledger.runs.undo("r", by="ann")
        assert whats(undo.undone) == agency.cancelled == ["boat", "car", "hotel", "flight"]
        assert (undo.status, whats(undo.standing), undo.pending) == ("completed", ["mail"], ())
    assert len(set(agency.keys)) == len(agency.requests)
    assert ledger.runs.get("r").undone


def test_an_undo_has_its_own_trail_and_shows_in_the_originals(ledger, agency):
    agency.book("flight")
    (effect,) = ledger.effects.undo(ledger.effects.list()[0], by="ann").undone
    (undo,) = ledger.effects.list(name="undo book")
    assert (effect.undone, undo.undoes, undo.state) == (True, effect.id, "completed")
    assert [(t.why, t.by) for t in ledger.effects.trail(effect)][2] == ("being undone", "ann")
    assert [t.why for t in ledger.effects.trail(effect)][3:] == ["undone"]
    assert [t.state for t in ledger.effects.trail(undo)] == ["started", "completed"]
    with pytest.raises(UsageError, match="itself an undo"):
        ledger.effects.undo(undo, by="ann")


def test_an_effect_that_a_run_only_met_is_not_its_to_undo(ledger, agency):
    agency.trip.run_sync(["flight"])
    agency.trip.run_sync(["flight", "hotel"], run_id="r")
    assert whats(ledger.runs.undo("r", by="ann").undone) == agency.cancelled == ["hotel"]


@pytest.mark.parametrize("spent_again", [False, True])
def test_an_undone_intent_is_free_but_not_to_the_replay_of_its_run(ledger, agency, spent_again):
    @ledger.job
    def waiting():
        return agency.book("flight"), current_run().wait_for("go")

    waiting.run_sync(run_id="r")
    ledger.effects.undo(ledger.effects.list()[0], by="ann")
    if spent_again:
        agency.book("flight")
    ledger.signal("go")
    assert waiting.resume_sync("r").output == ("ticket for flight", None)
    assert agency.requests == ["book flight", "cancel flight", *["book flight"] * spent_again]
    assert len(set(agency.keys)) == len(agency.requests)
    assert [e.undone for e in ledger.effects.list(run_id="r")] == [True]


def test_a_second_booking_gets_a_second_cancellation_whatever_intent_the_undo_has(ledger):
    agency = Agency(ledger, undo_options={"intent": "cancel:{effect.name}"})
    for run_id in "ab":
        agency.trip.run_sync(["flight"], run_id=run_id)
        ledger.runs.undo(run_id, by="ann")
    assert agency.requests == ["book flight", "cancel flight"] * 2


def test_an_undone_run_is_not_continued(ledger, agency):
    agency.trouble["book car"] = Refused()
    with pytest.raises(EffectFailed):
        agency.trip.run_sync(["flight", "car"], run_id="r")
    ledger.runs.undo("r", by="ann")
    assert agency.trip.resume_sync("r").status == "failed"
    assert agency.trip.run_sync(["flight", "car"], run_id="r").status == "failed"
    with pytest.raises(NotRetryable, match="undone"):
        ledger.runs.retry("r")
    assert agency.requests == ["book flight", "book car", "cancel flight"]


@pytest.mark.parametrize(("verdict", "cancelled"), [(Applied, ["car"]), (NotApplied, [])])
def test_an_unknown_effect_is_settled_before_it_or_an_older_one_is_undone(
    ledger, agency, verdict, cancelled
):
    agency.trouble["book car"] = TimeoutError()
    agency.trip.run_sync(["flight", "car"], run_id="r")
    undo = ledger.runs.undo("r", by="ann")
    assert (undo.run.reason, whats(undo.pending), agency.cancelled) == (
        "unknown",
        ["car", "flight"],
        [],
    )
    found = Applied("ticket for car") if verdict is Applied else NotApplied()
    ledger.effects.resolve(undo.pending[0], found, by="ann")
    work_off_sync(ledger, agency.trip)
    assert agency.requests == [
        "book flight",
        "book car",
        *(f"cancel {w}" for w in [*cancelled, "flight"]),
    ]
    assert ledger.runs.get("r").status == "cancelled"
    assert ledger.effects.list(state="retryable") == []


def test_an_unknown_effect_is_reconciled_by_its_undo(ledger):
    verdicts = [None, Applied("ticket for car")]
    agency = Agency(ledger, reconcile=lambda effect: verdicts.pop(0))
    agency.trouble["book car"] = TimeoutError()
    assert agency.trip.run_sync(["car"], run_id="r").reason == "unknown"
    assert whats(ledger.runs.undo("r", by="ann").undone) == agency.cancelled == ["car"]


def test_an_undo_whose_reply_is_lost_is_not_sent_again_and_keeps_the_intent_shut(ledger, agency):
    agency.trouble["cancel car"] = TimeoutError()
    agency.trip.run_sync(["flight", "car"], run_id="r")
    for _ in range(2):
        assert ledger.runs.undo("r", by="ann").run.reason == "unknown"
    with pytest.raises(InProgress, match="being undone"):
        agency.book("car")
    ledger.effects.resolve(ledger.effects.list(state="unknown")[0], Applied(), by="ann")
    assert whats(ledger.runs.undo("r", by="ann").undone) == agency.cancelled == ["car", "flight"]
    agency.book("car")
    assert agency.requests.count("book car") == 2


def test_an_undo_has_a_reconcile_of_its_own(ledger):
    asked = []
    options = {"reconcile": lambda undo: asked.append(undo) or Applied()}
    agency = Agency(ledger, undo_options=options)
    agency.trouble["cancel car"] = TimeoutError()
    agency.trip.run_sync(["car"], run_id="r")
    assert ledger.runs.undo("r", by="ann").status == "completed"
    (undo,) = asked
    assert (undo.name, undo.key, undo.args["effect"].key) == ("cancel", *agency.keys[::-1])


def test_an_undo_can_need_an_approval(ledger):
    agency = Agency(ledger, undo_options={"approval": lambda effect: "car" in effect.result})
    agency.trip.run_sync(["flight", "car", "hotel"], run_id="r")
    (wait,) = ledger.runs.undo("r", by="ann").run.waits
    assert agency.cancelled == ["hotel"]
    ledger.waits.approve(wait, by="bob")
    work_off_sync(ledger, agency.trip)
    assert agency.cancelled == ["hotel", "car", "flight"]


def test_a_refused_undo_leaves_its_effect_standing_and_holds_up_no_other(ledger, agency):
    agency.trouble["cancel hotel"] = Refused("not refundable")
    agency.trip.run_sync(["flight", "hotel"], run_id="r")
    undo = ledger.runs.undo("r", by="ann")
    assert (undo.status, whats(undo.undone), whats(undo.standing)) == (
        "failed",
        ["flight"],
        ["hotel"],
    )
    assert "not refundable" in undo.run.error
    assert agency.book("hotel") == "ticket for hotel"
    assert ledger.runs.undo("r", by="ann").standing == ()
    assert agency.requests[2:] == ["cancel hotel", "cancel flight", "cancel hotel"]


def test_an_effect_in_flight_finishes_and_is_then_undone(ledger, agency):
    def undo_meanwhile():
        undoing.start()
        while not any(run.status == "running" for run in ledger.runs.list(agent="outlive.undo")):
            undoing.join(0.01)

    undoing = threading.Thread(target=lambda: ledger.runs.undo("r", by="ann"))
    agency.trouble["book hotel"] = undo_meanwhile
    assert agency.trip.run_sync(["flight", "hotel", "car"], run_id="r").status == "cancelled"
    undoing.join()
    assert agency.requests == ["book flight", "book hotel", "cancel hotel", "cancel flight"]


@pytest.mark.parametrize("subject", ["run", "effect of a run", "lone effect"])
def test_a_process_without_the_functions_leaves_the_undo_to_a_worker(ledger, url, agency, subject):
    agency.book("car") if subject == "lone effect" else agency.trip.run_sync(["car"], run_id="r")
    with Ledger(url) as operator:
        if subject == "run":
            undo = operator.runs.undo("r", by="ann")
        else:
            undo = operator.effects.undo(operator.effects.list()[0], by="ann")
    assert (undo.status, whats(undo.pending), agency.cancelled) == ("queued", ["car"], [])
    work_off_sync(ledger, agency.trip)
    assert agency.cancelled == ["car"]


def test_a_failed_runs_children_stop_when_its_undo_is_asked_for(ledger, url, agency):
    late = ledger.job(lambda: (current_run().wait_for("go"), agency.book("car")), name="late")

    @ledger.job
    def holiday():
        agency.book("flight")
        current_run().start(late, run_id="child")
        raise KeyError

    with pytest.raises(KeyError):
        holiday.run_sync(run_id="r")
    ledger.signal("go")
    with Ledger(url) as operator:
        operator.runs.undo("r", by="ann")
        assert late.resume_sync("child").status == "cancelled"
        work_off_sync(ledger, holiday)
        assert operator.runs.undo("r", by="ann").status == "completed"
    assert agency.requests == ["book flight", "cancel flight"]
    assert len(ledger.runs.list(agent="outlive.undo")) == 1


def test_a_namesakes_undo_is_not_called(ledger, sent):
    def shop(account):
        return ledger.effect(name="pay", undo=lambda effect: sent.append(account))(lambda: None)

    first, _ = shop("first"), shop("second")
    ledger.job(lambda: first(), name="job").run_sync(run_id="r")
    ledger.runs.undo("r", by="ann")
    assert sent == ["first"]


def test_an_undo_that_a_deploy_has_added_is_used_and_one_that_it_has_lost_is_missed(url, sent):
    def deploy(undo):
        ledger = Ledger(url)
        pay = ledger.effect(name="pay", undo=undo)(lambda: None)
        return ledger.job(lambda: pay(), name="job")

    old, new = deploy(None), deploy(sent.append)
    with old.ledger, new.ledger:
        old.run_sync(run_id="before")
        new.run_sync(run_id="after")
        assert len(new.ledger.runs.undo("before", by="ann").undone) == len(sent) == 1
        assert "declares none" in old.ledger.runs.undo("after", by="ann").run.error


@pytest.mark.parametrize("who", ["caller", "worker"])
def test_a_run_that_fails_is_undone_once_its_retries_are_spent(ledger, agency, who):
    @ledger.job(undo_on=["failed"], retries=1, backoff=0)
    def holiday():
        agency.trip.run_sync(["flight"])
        current_run().start(ledger.job(lambda: current_run().ask("?"), name="asking"))
        agency.book("hotel")
        raise ConnectionError

    holiday.enqueue_sync(run_id="r")
    if who == "worker":
        work_off_sync(ledger, holiday)
    else:
        with pytest.raises(ConnectionError):
            holiday.resume_sync("r")
    assert agency.requests == ["book flight", "book hotel", "cancel hotel", "cancel flight"]
    assert [run.status for run in ledger.runs.list(parent="r")] == ["completed", "cancelled"]


def test_a_run_that_any_process_cancels_is_undone_in_one_order_with_its_children(
    ledger, url, agency
):
    @ledger.job(undo_on="cancelled")
    def part(what):
        agency.book(what)
        part.run_sync("hotel") if what == "flight" else current_run().ask("?")

    part.run_sync("flight", run_id="r")
    with Ledger(url) as operator:
        operator.runs.cancel("r")
    assert len(ledger.runs.list(agent="outlive.undo")) == 1
    work_off_sync(ledger, part)
    assert agency.cancelled == ["hotel", "flight"]


def test_a_parent_hears_of_a_childs_failure_once_that_has_undone_itself(ledger, agency):
    @ledger.job(undo_on=["failed"])
    def child():
        agency.book("car")
        raise KeyError

    @ledger.job
    def parent():
        with pytest.raises(KeyError):
            current_run().start(child).result()
        agency.book("train")

    parent.run_sync()
    assert agency.requests == ["book car", "cancel car", "book train"]


def test_a_run_that_its_budget_ends_is_undone_past_that_budget(ledger, agency):
    @ledger.job(undo_on=["failed"], budget=Budget(amount=1))
    def job():
        for what in ("flight", "hotel"):
            agency.book(what)
            ledger.usage.charge("fee", 1)

    assert (job.run_sync().reason, agency.requests) == ("budget", ["book flight", "cancel flight"])


def test_erasing_a_user_undoes_nothing_and_leaves_no_copy(ledger, agency):
    job = ledger.job(
        lambda: (agency.book("boat"), current_run().ask("?")), name="j", undo_on="cancelled"
    )
    job.run_sync(user="ann")
    agency.trip.run_sync(["car"], user="ann", run_id="r")
    ledger.runs.undo("r", by="bob")
    ledger.erase(user="ann")
    work_off_sync(ledger, job, agency.trip)
    assert (agency.cancelled, ledger.effects.list(), ledger.runs.list()) == (["car"], [], [])


def test_a_run_undoes_what_it_has_done_so_far_and_goes_on(ledger, agency):
    @ledger.job
    def holiday():
        run = current_run()
        agency.book("flight")
        agency.trip.run_sync(["hotel"])
        undone = whats(run.undo().undone)
        agency.book("flight")
        agency.trip.run_sync(["tent"])
        run.wait_for("go")
        return undone

    holiday.run_sync(run_id="r")
    ledger.signal("go")
    assert holiday.resume_sync("r").output == ["hotel", "flight"]
    assert agency.requests == [
        *("book flight", "book hotel", "cancel hotel", "cancel flight", "book flight", "book tent")
    ]
    ledger.runs.undo("r", by="ann")
    assert agency.cancelled == ["hotel", "flight", "tent", "flight"]


def test_a_run_that_undid_itself_and_failed_books_nothing_on_a_retry(ledger, agency):
    agency.trouble["book car"] = Refused()

    @ledger.job(retries=2, backoff=0)
    def holiday():
        try:
            return [agency.trip.run_sync([what]).output for what in ("flight", "car")]
        except EffectFailed:
            current_run().undo()
            raise

    with pytest.raises(EffectFailed):
        holiday.run_sync()
    assert agency.requests == ["book flight", "book car", "cancel flight"]


def test_a_run_parks_while_its_own_undo_is_unknown(ledger, agency):
    agency.trouble["cancel car"] = TimeoutError()
    job = ledger.job(lambda: (agency.book("car"), current_run().undo().status)[1], name="job")
    assert job.run_sync(run_id="r").reason == "child"
    ledger.effects.resolve(ledger.effects.list(state="unknown")[0], Applied(), by="ann")
    assert (job.resume_sync("r").output, agency.cancelled) == ("completed", ["car"])


async def test_an_async_undo_runs_on_the_callers_loop(ledger, sent):
    async def refund(effect):
        sent.append(asyncio.get_running_loop())

    ledger.effect(intent="pay", name="pay", undo=refund)(lambda: None)()
    await ledger.effects.undo.aio(ledger.effects.list()[0].id, by="ann")
    assert sent == [asyncio.get_running_loop()]


def test_pruning_keeps_what_an_open_undo_needs(ledger, url, agency, age):
    agency.trip.run_sync(["car"], run_id="r")
    with Ledger(url) as operator:
        operator.runs.undo("r", by="ann")
    age(3600)
    ledger.prune(older_than=timedelta(minutes=1))
    work_off_sync(ledger, agency.trip)
    assert agency.cancelled == ["car"]


@pytest.mark.parametrize(
    "declare",
    [
        lambda ledger: ledger.effect(undo="refund"),
        lambda ledger: ledger.effect(undo=lambda: None),
        lambda ledger: ledger.effect(undo=lambda order, cents: None),
        lambda ledger: ledger.job(print, undo_on=["completed"]),
        lambda ledger: ledger.job(print, undo_on=True),
    ],
)
def test_a_bad_undo_fails_at_its_declaration(declare):
    with pytest.raises(UsageError, match="undo"):
        declare(Ledger(":memory:"))
