"""The console over HTTP, without a browser. The incident test drives it in Chromium."""

import html
import re
import socket

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from outlive import Budget, ConfigurationError, EffectFailed, NotApplied
from outlive.console import create_app
from outlive.console.standalone import TokenGate, serve

OWN_PAGE = {"sec-fetch-site": "same-origin"}
HOSTILE = '"><script>alert(1)</script>{{ 7*7 }}\u202e/../?&#'


@pytest.fixture
def url(sqlite_url):
    return sqlite_url


@pytest.fixture
def client(ledger):
    """Signed in to an application that has the console under /ops."""

    async def who(request):
        return request.cookies.get("user")

    app = Starlette(routes=[Mount("/ops", create_app(ledger, who=who))])
    return TestClient(app, cookies={"user": "ann"})


def links(page):
    return [html.unescape(link) for link in re.findall(r'(?:href|action)="([^"]*)"', page.text)]


def button(page, action):
    (found,) = [link for link in links(page) if link.startswith(f"/ops/{action}?")]
    return found


def press(client, action, on="/ops/", **form):
    return client.post(button(client.get(on), action), data=form, headers=OWN_PAGE)


def test_every_page_keeps_stored_text_as_text_and_its_links_under_the_mount(client, shop, ledger):
    shop.refund.run_sync(HOSTILE + "\ud800", run_id=HOSTILE, user=HOSTILE, thread=HOSTILE)
    shop.credit.run_sync({HOSTILE: HOSTILE})
    shop.ask.run_sync(HOSTILE)
    shop.ask.run_sync(tenant=HOSTILE)
    shop.echo.run_sync(HOSTILE * 20)
    shop.refund.run_sync("18", user="erased")
    ledger.erase(user="erased")
    shop.echo.schedule_sync(HOSTILE, name=HOSTILE, every=60)
    ledger.memory.remember(HOSTILE, user="ann", ref=HOSTILE)

    waiting, seen = ["/ops/", "/ops/memory?user=ann&q=script", "/ops/memory?user=ann"], {}
    while waiting:
        if (link := waiting.pop()) not in seen:
            seen[link] = page = client.get(link)
            assert page.status_code in (200, 405), link  # the second for a form's address
            assert "<script" not in page.text and "\u202e" not in page.text, link
            found = [link for link in links(page) if not link.startswith(("#", "data:"))]
            assert all(link.startswith("/ops/") for link in found)
            waiting += found
    showing = {link.partition("?")[0] for link, page in seen.items() if "&lt;script" in page.text}
    assert showing == {"/ops/", "/ops/runs", "/ops/run", "/ops/schedules", "/ops/memory"}
    assert "default-src 'none'" in seen["/ops/"].headers["content-security-policy"]


def test_someone_who_is_not_signed_in_sees_and_changes_nothing(client, shop, ledger):
    shop.credit.run_sync(500)
    approve = button(client.get("/ops/"), "approve")
    client.cookies.clear()
    assert client.get("/ops/").status_code == 403
    assert client.post(approve, headers=OWN_PAGE).status_code == 403
    assert ledger.waits.list()[0].status == "open"


def test_only_a_post_from_the_consoles_own_page_is_taken(client, shop, ledger):
    shop.credit.run_sync(500)
    approve = button(client.get("/ops/"), "approve")
    for headers in (
        {},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site", "origin": "http://testserver"},
        {"origin": "http://testserver:81"},
        {"origin": "null"},
        {"origin": "http://["},
    ):
        assert client.post(approve, headers=headers).status_code == 403, headers
    assert client.get(approve, headers=OWN_PAGE).status_code == 405
    assert client.post(approve, content=b"x" * 2**21, headers=OWN_PAGE).status_code == 413
    assert ledger.waits.list()[0].status == "open"
    assert "Approved." in client.post(approve, headers={"origin": "http://testserver"}).text
    assert ledger.waits.list()[0].answered_by == "ann"


def test_a_verdict_from_a_stale_page_is_refused(client, shop, ledger):
    shop.refund.run_sync("17", run_id="r")
    stale = button(client.get("/ops/"), "not_applied")
    ledger.effects.resolve(ledger.effects.list()[0], NotApplied(), by="bob")
    shop.refund.resume_sync("r")
    assert client.post(stale, data={"checked": "on"}, headers=OWN_PAGE).status_code == 409
    assert press(client, "not_applied").status_code == 400
    mistyped = press(client, "applied", result="{re_1")
    assert (mistyped.status_code, "{re_1" in mistyped.text) == (400, True)
    assert ledger.effects.list()[0].state == "unknown"
    press(client, "not_applied", checked="on")
    assert ledger.effects.list()[0].state == "retryable"


def test_each_button_reaches_its_run(client, shop, ledger):
    def answer(job, action, *input, **form):
        (wait,) = job.run_sync(*input).waits
        assert press(client, action, **form).status_code == 200
        return ledger.waits.get(wait.id).answer

    assert answer(shop.ask, "answer", answer="17") == "17"
    assert answer(shop.ask, "answer", answer="17", json="on") == 17
    assert answer(shop.credit, "approve", 500, args='{"cents": 5}') == {"cents": 5}
    assert answer(shop.credit, "reject", 500, reason="zu groß") == "zu groß"

    with pytest.raises(RuntimeError):
        shop.flaky.run_sync(run_id="r")
    for action, status in (("retry", "queued"), ("cancel", "cancelled")):
        assert press(client, action, on="/ops/run?id=r").url.path == "/ops/run"
        assert ledger.runs.get("r").status == status


def test_a_diverged_run_has_a_button_that_lets_it_go_on(client, shop):
    shop.diverge("r")
    press(client, "allow_divergence", on="/ops/run?id=r")
    assert shop.fickle.resume_sync("r").status == "completed"


def test_the_inbox_is_empty_only_when_no_tenant_needs_a_person(client, shop):
    assert "Nothing needs a person" in client.get("/ops/").text
    shop.credit.run_sync(500, tenant="acme")
    page = client.get("/ops/")
    assert "Nothing needs a person" not in page.text and "/ops/?tenant=acme" in links(page)
    assert "Approved." in press(client, "approve", on="/ops/?tenant=acme").text


def test_the_console_of_a_scoped_ledger_shows_no_other_tenant(shop, ledger):
    (wait,) = shop.credit.run_sync(500, tenant="zeta", run_id="r").waits
    client = TestClient(create_app(ledger.scoped("acme"), who=lambda _: "ann"), headers=OWN_PAGE)
    assert "zeta" not in client.get("/").text
    for query in ("", "&tenant=zeta"):
        assert client.get(f"/run?id=r{query}").status_code == 404
        assert client.post(f"/approve?id={wait.id}{query}").status_code == 404


def test_runs_are_filtered_and_paged(client, shop):
    for number in range(51):
        shop.echo.enqueue_sync("hi", run_id=f"q{number}", user="ann")
    shop.echo.run_sync("hi", run_id="done", user="bob")

    def ids(page):
        return [link.partition("=")[2] for link in links(page) if link.startswith("/ops/run?")]

    assert ids(client.get("/ops/runs?status=&user=bob")) == ["done"]
    first = client.get("/ops/runs?status=queued")
    assert (ids(first)[0], ids(client.get(button(first, "runs")))) == ("q50", ["q0"])
    for bad in ("runs?status=odd", "runs?after=odd", "runs?user=%00", "run", "?tenant=%00"):
        assert client.get(f"/ops/{bad}").status_code == 400


def test_alone_it_needs_its_token_and_a_loopback_name(ledger):
    app = TokenGate(create_app(ledger, who=lambda _: "ann"), "right")
    client = TestClient(app, base_url="http://127.0.0.1:8377")
    assert {client.get(link).status_code for link in ("/", "/?token=wrong", "/?token=é")} == {403}
    page = client.get("/?token=right")
    assert (page.status_code, page.url.query) == (200, b"")
    assert "HttpOnly" in page.history[0].headers["set-cookie"]
    for host in ("other.test:8377", "127.0.0.1.other.test:8377", ""):
        assert client.get("/?token=right", headers={"host": host}).status_code == 400


def test_a_port_that_is_taken_is_a_clear_error(ledger):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(ConfigurationError, match="--port"),
    ):
        serve(ledger, port=taken.getsockname()[1], by="ann", ready=print)


def test_a_parent_links_its_children_and_takes_the_answer_to_their_question(client, agency):
    agency.trip.run_sync(["hotel", "ask"], run_id="trip")
    page = client.get("/ops/run?id=trip")
    assert {"/ops/run?id=hotel", "/ops/run?id=ask"} <= set(links(page))
    assert "Children: 1 waiting, 1 completed" in page.text and ">child</span>" in page.text
    assert "/ops/run?id=trip" in links(client.get("/ops/run?id=hotel"))
    listed = links(client.get("/ops/runs?parent=trip"))
    assert "/ops/run?id=hotel" in listed and "/ops/run?id=trip" not in listed
    assert press(client, "answer", on="/ops/run?id=trip", answer="That").url.params["id"] == "trip"
    assert agency.trip.resume_sync("trip").output == ["ticket for hotel", "That"]


def test_undos_pauses_and_bounds_show_on_their_pages(client, agency, ledger):
    with pytest.raises(EffectFailed):
        agency.trip.run_sync(["hotel", "car", "sold out"], run_id="trip")
    agency.trouble["hotel"] = TimeoutError()
    undo = ledger.runs.undo("trip", by="ann").run
    page = client.get("/ops/run?id=trip")
    assert "1 of 3 effects taken back" in page.text and f"/ops/run?id={undo.id}" in links(page)
    assert not [link for link in links(page) if link.startswith("/ops/retry")]
    assert ">undone</span>" in client.get("/ops/run?id=car").text
    assert "/ops/run?id=trip" in links(client.get(f"/ops/run?id={undo.id}"))
    assert "undo of trip" in client.get("/ops/runs").text
    assert "1 undo of trip waiting for an unknown effect" in client.get("/ops/").text

    agency.part.schedule_sync("bus", name="daily", every=86400)
    ledger.schedules.pause("daily")
    assert ">paused</span>" in client.get("/ops/schedules").text
    agency.part.enqueue_sync("bus", run_id="later", delay=60, priority=7)
    page = client.get("/ops/run?id=later").text
    assert ">delayed</span>" in page and "<dt>Due</dt>" in page and "<dd>7</dd>" in page
    ledger.job(
        lambda: ledger.usage.charge("sms", 1) and None,
        name="sms",
        budget=Budget(amount=2),
        deadline=9,
    ).run_sync(run_id="sms")
    page = client.get("/ops/run?id=sms").text
    assert "1 of 2 in charges" in page and "<dt>Deadline</dt>" in page
