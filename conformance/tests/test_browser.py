"""The console's demo in Chromium: at a phone's width, by keyboard, live, and without script."""

import contextlib
import socket
import threading
from typing import Literal

import pytest
import uvicorn
from browsing import chromium

from outlive import Applied, Ledger
from outlive.console import create_app, pages
from outlive.console.demo import staged

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def serving(ledger):
    app = create_app(ledger, who=lambda _: "olga")
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def demo():
    """The tests share it, so each decides on records of its own."""
    with staged() as ledger, serving(ledger) as home:
        yield ledger, home


@pytest.fixture
def ledger(demo):
    return demo[0]


@pytest.fixture
def tab(demo):
    complaints = []

    def open_tab(**options):
        page = browser.new_page(base_url=demo[1], **options)
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda said: "Policy" in said.text and complaints.append(said.text))
        page.on("request", lambda sent: sent.url.startswith(demo[1]) or complaints.append(sent.url))
        return page

    with chromium() as browser:
        yield open_tab
    assert complaints == []


def card(page, run_id):
    return page.get_by_role("article").filter(has_text=run_id)


def tab_to(page, target):
    for _ in range(200):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    pytest.fail(f"The keyboard does not reach {target}.")


def test_every_page_fits_a_phone_and_names_its_controls(tab, ledger):
    (wait,) = ledger.waits.list(run_id="replace-order-1038")
    (effect,) = ledger.effects.list(run_id="pickup-order-1033")
    asked = {"wait": wait.id, "effect": effect.id, "thread": "chat-ann", "user": "ann"}
    asked |= {"run": "invoice-order-1047", "undo": "fulfil-order-1050"}
    page = tab(viewport={"width": 320, "height": 640})
    for path in pages.ALL:
        assert page.goto(f"/{path}?id={asked.get(path)}&user=ann&q=nobody").status == 200, path
        for folds in ("none", "details"):
            page.eval_on_selector_all(folds, "all => all.forEach(one => one.open = true)")
            assert page.evaluate("document.documentElement.scrollWidth") <= 320, path
        unnamed = page.eval_on_selector_all(
            "input:not([type=hidden]), select, textarea",
            "all => all.filter(one => !one.labels.length && !one.ariaLabel).length",
        )
        assert unnamed == 0, path


def test_a_run_is_found_and_its_call_is_edited_and_approved_by_keyboard_alone(tab, ledger):
    page = tab()
    page.goto("/")
    page.keyboard.press("/")
    page.keyboard.type(" REFUND-order-1042 \n")
    page.wait_for_url("**/run?id=refund-order-1042")
    cents = page.get_by_label("cents", exact=True)
    tab_to(page, cents)
    page.keyboard.type("150.50")
    assert page.get_by_role("button", name="Approve with changes").is_visible()
    page.keyboard.press("Enter")
    page.get_by_role("alert").wait_for()
    page.wait_for_function("document.activeElement.ariaInvalid === 'true'")
    assert cents.input_value() == "150.50"
    page.keyboard.press("Control+A")
    page.keyboard.type("15050\n")
    page.get_by_text("has completed").wait_for()
    assert ledger.effects.list(run_id="refund-order-1042")[0].args["cents"] == 15050


def test_a_refresh_brings_news_and_keeps_what_is_typed_and_where_it_is(tab, ledger):
    page = tab()
    page.clock.install()
    page.goto("/?tenant=acme")
    reason = card(page, "refund-order-2207").get_by_label("Reason to reject")
    card(page, "refund-order-2207").get_by_label("cents").fill("1")
    reason.fill("Ask for a photo fir")
    place = reason.bounding_box()

    acme = ledger.scoped("acme")
    (effect,) = acme.effects.list(state="unknown")
    acme.effects.resolve(effect, Applied({"reference": "rv-1", "cents": 1}), by="tom")
    page.clock.fast_forward(5000)
    card(page, "reverse-order-2204").get_by_text("no longer open").wait_for()
    assert reason.bounding_box() == place
    assert page.get_by_role("button", name="Approve with changes").is_visible()
    page.keyboard.type("st")
    page.reload()
    assert reason.input_value() == "Ask for a photo first"

    acme.waits.approve(acme.runs.get("refund-order-2207").waits[0], by="tom")
    page.clock.fast_forward(5000)
    page.get_by_text("no longer open").wait_for()
    page.get_by_role("button", name="Reject").click()
    assert "approved by tom" in (refusal := page.get_by_role("alert").inner_text())
    assert "Ask for a photo first" in refusal


def test_a_reply_grows_on_its_runs_page_and_a_lost_server_is_noticed(tab):
    page = tab()
    page.goto("/run?id=parcel-review")
    page.evaluate("window.first = document.querySelector('#conversation').innerText")
    page.wait_for_function("() => document.querySelector('#conversation').innerText !== first")
    page.context.set_offline(True)
    page.get_by_text("cannot be refreshed").wait_for()


def test_decisions_work_without_script(tab, ledger):
    page = tab(java_script_enabled=False)
    page.goto("/")
    doubt = card(page, "reverse-order-1045")
    doubt.get_by_label("reference").fill("rv-77")
    doubt.get_by_label("cents").fill("12900")
    doubt.get_by_role("button", name="It happened").click()
    page.get_by_text("Recorded that it happened").wait_for()

    page.goto("/runs?status=queued")
    page.get_by_label("Choose report-year-end").check()
    page.get_by_role("button", name="Cancel the ticked").click()
    page.get_by_role("button", name="Cancel 1 run").click()
    page.get_by_text("1 run of 1 cancelled").wait_for()
    (decision,) = ledger.decisions.list(run_id="report-year-end")
    assert (decision.by, ledger.runs.get("report-year-end").status) == ("olga", "cancelled")


@pytest.fixture
def twins(sqlite_url):
    """An inbox of three approvals that look alike, and its ledger."""
    with Ledger(sqlite_url) as ledger, serving(ledger) as home, chromium() as browser:

        @ledger.effect(approval=True)
        def pay(iban: str, speed: Literal["slow", "fast"]): ...

        job = ledger.job(lambda: pay("DE89370400440532013000", "slow"), name="pay out")
        for _ in range(3):
            job.run_sync()
        page = browser.new_page()
        page.goto(home)
        yield page, ledger


def test_neither_going_back_nor_a_double_click_decides_for_the_next_card(twins):
    page, ledger = twins
    iban, speed = page.get_by_label("iban").first, page.get_by_label("speed").first
    approve = page.get_by_role("button", name="Approve").first
    iban.fill("GB33BUKB20201555555555")
    speed.select_option("fast")

    # The sign-in has expired, and the edit outlives that.
    page.route("**/approve?*", lambda post: post.fulfill(status=403, body="Sign in."), times=1)
    approve.click()
    page.get_by_text("Sign in.").wait_for()
    page.go_back()
    page.get_by_role("button", name="Approve with changes").click()
    page.get_by_text("Approved.").wait_for()
    assert ledger.decisions.list()[0].detail == {"iban": "GB33BUKB20201555555555", "speed": "fast"}

    page.go_back()
    approve.click(trial=True)
    assert (iban.input_value(), speed.input_value()) == ("DE89370400440532013000", '"slow"')

    # With time stopped, the second click comes at once however slow the machine is.
    clock = page.context.new_cdp_session(page)
    clock.send("Animation.enable")
    clock.send("Animation.setPlaybackRate", {"playbackRate": 0})
    with page.expect_navigation():
        approve.click()
    assert approve.evaluate("button => getComputedStyle(button).pointerEvents") == "none"
