"""Deciding in the console, without script."""

import asyncio
import contextlib
import re
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from clicking import forms, links, signed_in, submit, words
from pydantic import BaseModel, Field

from outlive import Ledger, NotApplied, current_run

STAMP = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC"
on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


class Address(BaseModel):
    street: str
    floor: int = 0


class Receipt(BaseModel):
    reference: str
    cents: int


@pytest.fixture
def ann(ledger):
    return signed_in(ledger)


@pytest.fixture
def bob(ledger):
    return signed_in(ledger, "bob")


def is_stale(page, what):
    return page.status_code == 409 and re.search(f"{what}.* at {STAMP}", words(page))


def fail(shop, *ids):
    for id in ids:
        with pytest.raises(RuntimeError):
            shop.flaky.run_sync(run_id=id)


class Till:
    def __init__(self, ledger, **given):
        self.paid = []

        @ledger.effect(approval=True)
        def pay(
            cents: Annotated[int, Field(gt=0, description="In the shop's currency")],
            fee: Decimal,
            speed: Literal["slow", "fast"],
            notify: bool,
            to: Address,
            note: str | None,
            tags: list[str],
        ):
            self.paid.append(locals().copy())

        self.args = {
            "cents": 500,
            "fee": Decimal("1.50"),
            "speed": "slow",
            "notify": False,
            "to": Address(street="Mill Lane"),
            "note": None,
            "tags": ["a"],
            **given,
        }
        self.job = ledger.job(lambda: pay(**self.args), name="till")
        self.job.run_sync(run_id="r", user="bo")

    def finish(self):
        self.job.resume_sync("r").raise_for_status()
        (paid,) = self.paid
        return {name: paid[name] for name in self.args}


@on_sqlite
def test_an_approvals_form_gives_the_tool_each_edit_in_its_type(ann, ledger):
    till = Till(ledger)
    assert "In the shop's currency. A whole number, more than 0" in words(ann.get("/ops/"))
    typed = {"cents": " 150 ", "fee": "0.10", "speed": '"fast"', "notify": "true"}
    typed |= {
        "to.floor": "2",
        "to.street": "Mill Road\r\n",
        "note": "zu groß",
        "tags": '["b", "c"]',
    }
    page = submit(ann, "/ops/", "approve", {f"value.{k}": text for k, text in typed.items()})
    assert "Approved." in words(page)
    assert repr(till.finish()) == repr(
        {
            "cents": 150,
            "fee": Decimal("0.10"),
            "speed": "fast",
            "notify": True,
            "to": Address(street="Mill Road", floor=2),
            "note": "zu groß",
            "tags": ["b", "c"],
        }
    )


@on_sqlite
@pytest.mark.parametrize("note", ["", " a ", "\nb\n", "a\r\nb\r", "\x00\u202e\x7f", "null", '"q"'])
def test_what_a_person_does_not_touch_is_sent_exactly_as_it_was(ann, ledger, note):
    till = Till(ledger, note=note, tags=[note], to=Address(street=note))
    submit(ann, "/ops/", "approve", {"value.to.floor": "1"})
    assert till.finish() == {**till.args, "to": Address(street=note, floor=1)}
    assert list(ledger.decisions.list()[0].detail) == ["to"]


@on_sqlite
def test_a_mistyped_edit_brings_the_form_back_with_all_that_was_typed(ann, ledger):
    till, page = Till(ledger), "/ops/run?id=r"
    mistakes = [("cents", text) for text in ("150.50", "null", "NaN", "", "1,500", "0", "1e999")]
    mistakes += [("cents", "1.000"), ("cents", "150.00")]  # a thousand, and dollars
    for name, text in (*mistakes, ("fee", "NaN"), ("to.floor", "two"), ("tags", "[b")):
        typed = {f"value.{name}": text, "value.note": "one\r\ntwo"}
        again = submit(ann, page, "approve", typed)
        ((_, fields),) = forms(again, "approve?")
        assert (again.status_code, {key: fields[key][0] for key in typed}) == (400, typed)
        assert re.findall(r'name="value.([\w.]+)"[^>]*aria-invalid', again.text) == [name]
    done = submit(ann, again, "approve", {"value.tags": "[]"})
    assert done.url.path == "/ops/run" and till.finish()["note"] == "one\ntwo"


@on_sqlite
def test_a_number_is_sent_as_it_was_typed_or_not_at_all(ann, ledger):
    @ledger.effect(approval=True)
    def pay(untyped, rate: float, fee: Decimal, parts: list[Decimal]):
        return fee

    job, long = ledger.job(lambda: pay(5.5, 0.5, 5, []), name="till"), "12345678901234567.89"
    job.run_sync(run_id="r")
    for name, text in (("untyped", ""), ("rate", long), ("rate", "1e-999"), ("parts", f"[{long}]")):
        again = submit(ann, "/ops/", "approve", {f"value.{name}": text})
        assert re.findall(r'name="value.(\w+)"[^>]*aria-invalid', again.text) == [name]
    submit(ann, "/ops/", "approve", {"value.fee": long})
    assert job.resume_sync("r").output == Decimal(long)


@on_sqlite
def test_a_call_with_names_that_look_alike_or_a_huge_argument_is_approved_as_it_is(ann, ledger):
    args = {"é": 1, "\\xe9": 2, "\ud800": 3}, "x" * 2**21, dict.fromkeys(map(str, range(999)), 0)
    send = ledger.effect(approval=True, name="send")(lambda a, b, c: (a, b, c))
    job = ledger.job(lambda: send(*args), name="till")
    job.run_sync(run_id="r")
    page = ann.get("/ops/")
    assert (page.text.count(args[1]), len(forms(page, "approve?")[0][1])) == (1, 4)
    submit(ann, page, "approve")
    assert job.resume_sync("r").output == args


@on_sqlite
def test_a_mistyped_entry_is_shown_even_if_its_form_has_gone(ann, bob, ledger):
    Till(ledger)
    stale = ann.get("/ops/")
    submit(bob, stale, "approve")
    refused = words(submit(ann, stale, "approve", {"value.tags": "[urgent"}))
    assert "approved by bob" in refused and "[urgent" in refused


@on_sqlite
def test_a_result_is_entered_in_the_tools_type_and_can_be_corrected(ann, ledger):
    @ledger.effect
    def pay() -> Receipt:
        raise TimeoutError("The bank did not answer.")

    job = ledger.job(lambda: 100 // pay().cents, name="till")
    job.run_sync(run_id="r")
    (effect,) = ledger.effects.list()
    inbox = ann.get("/ops/")
    assert effect.key in words(inbox) and "This effect has none" in words(inbox)
    again = submit(ann, inbox, "applied", {"value.reference": "re_1"})
    assert again.status_code == 400 and "cents" in words(again).partition("Nothing was")[0]
    submit(ann, again, "applied", {"value.cents": "0"})
    with pytest.raises(ZeroDivisionError):
        job.resume_sync("r")
    failed = ann.get("/ops/run?id=r")
    assert "Traceback (most recent call last)" in words(failed) and "correct it" in words(failed)
    typed = {"value.reference": "re_1", "value.cents": "20"}
    assert "You corrected" in words(submit(ann, f"/ops/effect?id={effect.id}", "correct", typed))
    submit(ann, failed, "retry")
    assert job.resume_sync("r").output == 5


@on_sqlite
def test_an_unknown_shows_what_was_sent_its_key_and_what_reconcile_has_said(ann, ledger):
    def fails(*_):
        raise TimeoutError("The bank is away.")

    pay = ledger.effect(name="pay", reconcile=fails)(lambda cents: fails())
    ledger.job(lambda: pay(500), name="till").run_sync()
    shown = words(ann.get("/ops/"))
    assert f"cents 500 Key {ledger.effects.list()[0].key}" in shown
    assert re.search(f"reconcile raised.*The bank is away.*{STAMP}", shown)


def test_an_answer_from_a_stale_page_says_who_was_first_even_if_it_is_the_same(ann, bob, shop):
    shop.credit.run_sync(500, run_id="r")
    stale = ann.get("/ops/")
    submit(bob, stale, "approve")
    assert is_stale(submit(ann, stale, "approve"), "approved by bob")
    refused = submit(ann, stale, "reject", reason="Too much")
    assert is_stale(refused, "approved by bob") and "Too much" in words(refused)

    shop.ask.run_sync(run_id="other")
    stale = ann.get("/ops/")
    submit(bob, "/ops/run?id=other", "cancel")
    assert is_stale(submit(ann, stale, "answer", answer="L"), "bob cancelled run other")


def test_a_verdict_from_a_stale_page_says_who_was_first(ann, shop, ledger):
    shop.refund.run_sync("17", run_id="r")
    stale = ann.get("/ops/")
    ledger.effects.resolve(ledger.effects.list()[0], NotApplied(), by="bob")
    assert is_stale(submit(ann, stale, "not_applied", checked="on"), "bob")
    shop.refund.resume_sync("r")
    assert is_stale(submit(ann, stale, "applied"), "bob")
    assert submit(ann, "/ops/", "not_applied").status_code == 400
    mistyped = submit(ann, "/ops/", "applied", result="{re_1")
    assert (mistyped.status_code, forms(mistyped, "applied?")[0][1]) == (400, {"result": ["{re_1"]})
    assert ledger.effects.list()[0].state == "unknown"
    submit(ann, mistyped, "not_applied", checked="on")
    assert ledger.effects.list()[0].state == "retryable"


def test_a_retry_from_a_stale_page_is_refused_though_the_run_has_failed_again(ann, bob, ledger):
    job = ledger.job(lambda: 1 / 0, name="doomed")
    with pytest.raises(ZeroDivisionError):
        job.run_sync(run_id="r")
    stale = ann.get("/ops/run?id=r")
    submit(bob, stale, "retry")
    with pytest.raises(ZeroDivisionError):
        job.resume_sync("r")
    assert is_stale(refused := submit(ann, stale, "retry"), "bob retried run r")
    assert submit(ann, refused, "retry").status_code == 200
    audit = words(ann.get("/ops/audit"))
    assert re.findall(r"(\w+) retried run r", audit) == ["ann", "bob"]
    assert "ann retried" not in words(ann.get("/ops/audit?by=bob"))


def test_a_double_click_runs_a_schedule_and_sends_an_event_once(ann, shop, ledger):
    shop.echo.schedule_sync("hi", name="daily", every=86400)
    page = ann.get("/ops/schedules")
    assert "You ran schedule daily." in words(submit(ann, page, "run_now"))
    assert is_stale(submit(ann, page, "run_now"), "ann ran schedule daily")
    assert len(ledger.runs.list()) == 1
    paused = submit(ann, "/ops/schedules", "pause")
    assert ledger.schedules.get("daily").paused
    submit(ann, paused, "resume")
    assert not ledger.schedules.get("daily").paused

    shop.listen.run_sync(run_id="r")
    page = ann.get("/ops/run?id=r")
    submit(ann, page, "send_event", payload='{"by": "van"}')
    assert is_stale(submit(ann, page, "send_event"), "ann sent the event shipped")
    assert shop.listen.resume_sync("r").output == {"by": "van"}


@on_sqlite
def test_an_event_that_nothing_waits_for_is_sent_only_on_purpose(ann, ledger):
    again = submit(ann, "/ops/events", "send_event", event="shiped")
    assert again.status_code == 400 and ledger.decisions.list() == []
    assert "You sent the event shiped." in words(submit(ann, again, "send_event", anyway="on"))


@on_sqlite
def test_a_banner_says_how_the_run_stands_now(ann, bob, shop):
    shop.credit.run_sync(500, run_id="r")
    page = submit(ann, "/ops/", "approve")
    assert "Approved. Run r is queued, but no live worker serves credit." in words(page)
    shop.credit.resume_sync("r")
    assert "Approved. Run r has completed." in words(ann.get(page.url))
    assert "ann approved give_credit at" in words(bob.get(page.url))
    for made_up in ("done=approved", "done=wait&of=x", "done=effect&of=x", "done=run&of=%00"):
        assert words(ann.get(f"/ops/?{made_up}")).startswith("Inbox")


@on_sqlite
def test_retrying_all_leaves_out_a_child_that_its_parent_may_have_replaced(ann, ledger):
    child = ledger.job(lambda: 1 / 0, name="child")
    parent = ledger.job(lambda: current_run().start(child, run_id="c").wait().id, name="parent")
    parent.run_sync()
    review = words(submit(ann, "/ops/runs?status=failed", "review", do="retry all"))
    assert "Retry the parent" in review and "Retry 1 run?" not in review
    assert "Retry 1 run?" in words(submit(ann, "/ops/runs", "review", do="retry", run=["c"]))


@on_sqlite
@pytest.mark.parametrize("who", ["a handler", "a run that has waited for it", "nobody"])
def test_retrying_all_leaves_out_a_run_that_another_may_have_replaced(ann, ledger, who):
    charge, invoice = (
        ledger.job(lambda: 1 / 0, name="charge"),
        ledger.effect(name="bill")(lambda order: order),
    )
    ledger.on("run.ended", name="rescue")(lambda _: who == "a handler" and invoice("17"))

    @ledger.job
    def order():
        charge.enqueue_sync(run_id="c")
        if who == "a run that has waited for it":
            with contextlib.suppress(ZeroDivisionError):
                charge.resume_sync("c")
            invoice("17")

    order.run_sync()
    asyncio.run(ledger.worker(charge, poll=0.01).run(until_idle=True))
    review = words(submit(ann, "/ops/runs?status=failed", "review", do="retry all"))
    assert ("done another way" in review) == (who != "nobody")
    assert ("Retry 1 run?" in review) == (who == "nobody")
    assert "Retry 1 run?" in words(submit(ann, "/ops/runs", "review", do="retry", run=["c"]))


@on_sqlite
def test_many_runs_are_reviewed_and_then_retried_or_cancelled_each_by_itself(ann, shop, ledger):
    fail(shop, "a", "b\r\n/%41", "c")
    review = submit(ann, "/ops/runs?status=failed", "review", do="retry all")
    assert "Retry 3 runs?" in words(review) and len(ledger.runs.list(status="failed")) == 3
    ledger.runs.retry("c", by="bob")
    fail(shop, "later")
    done = words(submit(ann, review, "retry_many"))
    assert "2 runs of 3 retried" in done and "bob retried run c" in done
    assert [run.id for run in ledger.runs.list(status="failed")] == ["later"]

    review = submit(ann, "/ops/runs", "review", do="cancel", run=["a", "later", "nobody"])
    assert "Cancel 1 run?" in words(review)
    assert "/ops/runs" in links(submit(ann, review, "cancel_many"))
    assert [run.id for run in ledger.runs.list(status="cancelled")] == ["a"]
    for ticked in ([], [str(n) for n in range(201)]):
        assert submit(ann, "/ops/runs", "review", do="cancel", run=ticked).status_code == 400


@on_sqlite
def test_an_undo_takes_back_what_its_preview_showed_and_no_more(ann, agency, ledger):
    (wait,) = agency.trip.run_sync(["hotel", "ask", "car"], run_id="trip").waits
    stale = ann.get("/ops/undo?id=trip")
    assert re.search("first cancels.*taken back.*hotel.*Will stand.*mail", words(stale))
    ledger.waits.answer(wait, "That", by="bob")
    agency.trip.resume_sync("trip")
    refused = submit(ann, stale, "undo")
    assert (refused.status_code, agency.cancelled) == (409, []) and "car" in words(refused)
    assert ann.post("/ops/undo?id=trip").status_code == 400
    assert "You asked to undo run trip." in words(submit(ann, refused, "undo"))
    assert agency.cancelled == ["car", "hotel"]


@on_sqlite
def test_the_banner_after_an_effects_undo_says_if_no_worker_can_do_it(agency, ledger, url):
    agency.part.run_sync("bus")
    (effect,) = ledger.effects.list()
    with Ledger(url) as without_the_code:
        page = submit(signed_in(without_the_code), f"/ops/undo?kind=effect&id={effect.id}", "undo")
    assert re.search("You asked to undo book. Run .* no live worker serves", words(page))


@on_sqlite
def test_memory_shows_every_space_and_forgets(ann, bob, ledger):
    ledger.memory.remember("Likes tea", user="bo", space="drinks")
    page = ann.get("/ops/memory?user=bo")
    ledger.memory.remember("Lives in Leeds", user="bo")
    assert re.search("default.*Leeds.*drinks.*tea", words(ann.get(page.url)))
    assert "Leeds" not in words(ann.get("/ops/memory?user=bo&q=tea"))
    left = words(submit(ann, page, "forget"))
    assert "You forgot a memory." in left and "Leeds" in left and "tea" not in left
    assert is_stale(submit(bob, page, "forget"), "ann forgot a memory")


@on_sqlite
def test_the_posts_of_the_first_release_are_still_taken(ann, shop, ledger):
    def answer(job, action, *input, **form):
        (wait,) = job.run_sync(*input).waits
        page = ann.post(f"/ops/{action}?id={wait.id}&run={wait.run_id}", data=form)
        assert (page.status_code, page.url.params["id"]) == (200, wait.run_id)
        return ledger.waits.get(wait.id).answer

    assert answer(shop.ask, "answer", answer="17") == "17"
    assert answer(shop.ask, "answer", answer="17", json="on") == 17
    assert answer(shop.credit, "approve", 500, args='{"cents": 5}') == {"cents": 5}
    assert answer(shop.credit, "reject", 500, reason="zu groß") == "zu groß"

    fail(shop, "r")
    for action, status in (("retry", "queued"), ("cancel", "cancelled")):
        assert ann.post(f"/ops/{action}?id=r").url.path == "/ops/run"
        assert ledger.runs.get("r").status == status
    shop.refund.run_sync("17")
    (effect,) = ledger.effects.list(state="unknown")
    ann.post(f"/ops/applied?id={effect.id}&attempt=1", data={"result": '"re_1"'})
    assert ledger.effects.get(effect.id).result == "re_1"


@on_sqlite
def test_a_diverged_run_has_a_button_that_lets_it_go_on(ann, shop):
    shop.diverge("r")
    submit(ann, "/ops/run?id=r", "allow_divergence")
    assert shop.fickle.resume_sync("r").status == "completed"
