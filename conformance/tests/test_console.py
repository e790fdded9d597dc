"""The console beside every adapter."""

import re

import pytest
from clicking import signed_in, submit, words
from desk import completed, use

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
