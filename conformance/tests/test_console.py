"""The console beside every adapter."""

import contextlib
import re
import sqlite3

import pytest
from clicking import forms, signed_in, submit, words
from desk import Desk, completed, use

from outlive import Ledger

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("gated", [False, True], ids=["by its policy", "by its framework"])
def test_an_approval_shows_who_asks_what_led_to_it_and_a_form_that_reaches_the_tool(desk, gated):
    mail = desk.effect("mail", approval=not gated)
    agent = desk.agent(desk.sender("look"), mail, gated=["mail"] * gated)
    completed(desk.start(agent, text="Hello there", run_id="r0"))
    desk.start(agent, use("look", what="up"), use("mail", what="Bo"), text="Write to Bo")
    client = signed_in(desk.ledger, "olga")
    shown = words(client.get("/ops/"))
    assert "User ann Agent clerk Run r1" in shown
    told = [
        "Hello there",
        "Finished.",
        "Write to Bo",
        "calls look",
        "receipt for look",
        "calls mail",
    ]
    assert re.findall("|".join(map(re.escape, told)), shown) == told

    submit(client, "/ops/", "approve", {"value.what": "Cy"})
    completed(desk.resume(agent))
    assert desk.sent == ["look up", "mail Cy"]
    conversation = words(client.get("/ops/run?id=r1")).partition("Conversation")[2]
    assert re.search("Write to Bo.*calls mail.*receipt for mail.*Finished.*Timeline", conversation)
    assert "Hello there" in words(client.get("/ops/thread?id=t1"))


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_adks_confirmation_has_its_hint_and_one_button_for_arguments_and_payload(ledger):
    pytest.importorskip("outlive_adk")
    desk = Desk("adk", ledger)

    def time_off(days: int, tool_context):
        if tool_context.tool_confirmation is None:
            return tool_context.request_confirmation(hint="How many?", payload={"days": 0})
        return desk.sent.append((days, tool_context.tool_confirmation.payload))

    desk.start(agent := desk.agent(time_off), use("time_off", days=9))
    client = signed_in(ledger)
    page = client.get("/ops/")
    assert "How many? The whole request" in words(page) and forms(page, "answer?") == []
    both = submit(client, page, "approve", {"value.days": "8", "payload.days": "5"})
    assert both.status_code == 400 and "not both" in words(both)
    submit(client, both, "approve", {"value.days": "9"})
    completed(desk.resume(agent))
    assert desk.sent == [(9, {"days": 5})]


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_langgraphs_plain_interrupt_is_answered_in_plain_words(ledger):
    interrupt = pytest.importorskip("langgraph.types").interrupt
    desk = Desk("langgraph", ledger)
    agent = desk.running(lambda: desk.sent.append(interrupt("Which order?")))
    desk.start(agent)
    page = (client := signed_in(ledger)).get("/ops/")
    ((_, (field,)),) = forms(page, "answer?")
    assert submit(client, page, "answer", {field: "the last"}).status_code == 200
    completed(desk.resume(agent))
    assert desk.sent == ["the last"]


def test_a_damaged_thread_still_has_its_page(sqlite_url):
    pytest.importorskip("outlive_langgraph")
    with Ledger(sqlite_url) as ledger:
        desk = Desk("langgraph", ledger)
        completed(desk.start(desk.agent()))
        with contextlib.closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as db, db:
            db.execute("UPDATE outlive_checkpoint_pieces SET payload = x'ff00'")
        page = signed_in(ledger).get("/ops/thread?id=t1&user=ann")
    assert page.status_code == 200 and re.search("damaged.*Runs.*r1", words(page))
