"""Who may see what in the console, over HTTP. Chromium drives it in the conformance tests."""

import asyncio
import re
import socket
from urllib.parse import urlencode

import pytest
from clicking import OWN_PAGE, forms, links, next_page, signed_in, submit, words
from starlette.testclient import TestClient

from outlive import Budget, ConfigurationError, EffectFailed, Ledger, current_run
from outlive.console import create_app, pages
from outlive.console.standalone import TokenGate, serve

HOSTILE = '"><script>alert(1)</script>{{ 7*7 }}\u202e/../?&#'


@pytest.fixture
def url(sqlite_url):
    return sqlite_url


@pytest.fixture
def client(ledger):
    return signed_in(ledger)


def button(page, action):
    ((address, _),) = forms(page, f"{action}?")
    return address


def crawl(client, *starts):
    """Every page that links lead to, but for the second of a list with the same filters."""
    waiting, seen, shapes = list(starts), {}, set()
    while waiting:
        link = waiting.pop().partition("#")[0]
        path, _, query = link.partition("?")
        shape = link if "id=" in query else (path, *sorted(re.findall(r"(\w+)=", query)))
        if shape not in shapes:
            shapes.add(shape)
            seen[link] = page = client.get(link)
            assert page.status_code == 200, link
            posts = {address for address, _ in forms(page)}
            found = [one for one in links(page) if not one.startswith(("#", "data:"))]
            assert all(one.startswith("/ops/") for one in found)
            waiting += [one for one in found if one not in posts]
    return seen


def test_every_page_keeps_stored_text_as_text_and_its_links_under_the_mount(client, shop, ledger):
    shop.refund.run_sync(HOSTILE + "\ud800", run_id=HOSTILE, user=HOSTILE, thread=HOSTILE)
    shop.credit.run_sync({HOSTILE: HOSTILE})
    shop.ask.run_sync(HOSTILE)
    shop.ask.run_sync(tenant=HOSTILE)
    shop.echo.run_sync(HOSTILE * 20)
    shop.refund.run_sync("18", user="erased")
    ledger.erase(user="erased")
    shop.echo.schedule_sync(HOSTILE, name=HOSTILE, every=60)
    ledger.schedules.pause(HOSTILE, by=HOSTILE)
    ledger.job(lambda: current_run().wait_for(HOSTILE), name=HOSTILE).run_sync()
    ledger.memory.remember(HOSTILE, user=HOSTILE, ref=HOSTILE, space=HOSTILE)

    asked = urlencode({"q": HOSTILE, "user": HOSTILE, "id": HOSTILE})
    seen = crawl(client, "/ops/", *(f"/ops/{to}?{asked}" for to in ("search", "memory", "thread")))
    for link, page in seen.items():
        assert "<script>" not in page.text and "\u202e" not in page.text, link
    showing = {link.partition("?")[0] for link, page in seen.items() if "<script>" in words(page)}
    assert showing == {f"/ops/{path}" for path in pages.ALL}
    policy = seen["/ops/"].headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy


def test_someone_who_may_only_look_sees_every_page_and_no_button(shop, ledger):
    shop.refund.run_sync("17", user="bo")
    shop.listen.run_sync()
    shop.echo.schedule_sync("hi", name="daily", every=86400)
    ledger.memory.remember("Likes tea", user="bo")
    (wait,) = shop.credit.run_sync(500).waits
    guest = signed_in(ledger, "guest")
    seen = crawl(guest, "/ops/")
    assert "cents 500" in words(seen["/ops/"]) and "Likes tea" in words(seen["/ops/memory?user=bo"])
    assert [form for page in seen.values() for form in forms(page)] == []
    posts = [
        route.path for route in create_app(ledger, who=print).routes if "POST" in route.methods
    ]
    assert {guest.post(f"/ops{path}?id={wait.id}").status_code for path in posts} == {403}
    assert ledger.decisions.list() == []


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
    del client.headers["sec-fetch-site"]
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


def test_the_inbox_is_empty_only_when_no_tenant_needs_a_person(client, shop):
    assert "Nothing needs a person" in client.get("/ops/").text
    shop.credit.run_sync(500, tenant="acme")
    page = client.get("/ops/")
    assert "Nothing needs a person" not in page.text and "/ops/?tenant=acme" in links(page)
    assert "Approved." in submit(client, "/ops/?tenant=acme", "approve").text


def test_among_many_tenants_the_others_notices_are_a_page_of_their_own(client, shop, monkeypatch):
    monkeypatch.setattr(pages.inbox, "_TENANTS", 1)
    for tenant in ("acme", "zeta"):
        shop.credit.run_sync(500, tenant=tenant)
    page = client.get("/ops/")
    assert "Nothing in this tenant" in words(page) and "/ops/?kind=notice" in links(page)
    assert "Tenant zeta:" in words(client.get("/ops/?kind=notice"))


async def test_the_console_of_a_scoped_ledger_shows_no_other_tenant(shop, ledger):
    (wait,) = (await shop.credit.run(500, tenant="zeta", run_id="zeta-run", user="zeta-user")).waits
    await shop.ask.run(tenant="acme")
    theirs = ledger.scoped("zeta").job(lambda: None, name="zeta-job")
    anyones = ledger.job(lambda: None, name="zeta-too")
    await anyones.run(tenant="zeta")
    client = signed_in(ledger.scoped("acme"))
    async with ledger.scoped("zeta").worker(theirs), ledger.worker(anyones, shop.ask):
        while "2 live workers" not in words(signed_in(ledger).get("/ops/?tenant=zeta")):
            await asyncio.sleep(0.01)
        seen = crawl(client, "/ops/")
    assert "1 live worker" in words(seen["/ops/"])
    assert [link for link, page in seen.items() if "zeta" in page.text] == []
    assert "No run, thread" in words(client.get("/ops/search?q=zeta-run"))
    for query in ("", "&tenant=zeta"):
        assert client.get(f"/ops/run?id=zeta-run{query}").status_code == 404
        assert client.get(f"/ops/wait?id={wait.id}{query}").status_code == 404
        assert client.post(f"/ops/approve?id={wait.id}{query}").status_code == 404


def test_the_inbox_is_paged_and_what_can_be_decided_comes_before_notices(client, shop):
    for number in range(22):
        shop.credit.run_sync(number)
    shop.echo.enqueue_sync("hi")
    page, approvals = client.get("/ops/"), []
    assert words(page).index("Approve") < words(page).index("no live worker serves")
    while page:
        approvals += [fields["value.cents"] for _, fields in forms(page, "approve?")]
        page = next_page(client, page)
    assert approvals == [[str(number)] for number in range(22)]


def test_search_leads_to_the_one_thing_that_it_finds_and_lists_several(client, shop, ledger):
    shop.refund.run_sync("17", run_id="Order-17", user="Bo")
    shop.echo.run_sync("hi", run_id="elsewhere", tenant="acme")
    (effect,) = ledger.effects.list()
    for text, to in (
        ("REFUND: 17", "effect"),
        (f" {effect.key.upper()} ", "effect"),
        ("bo", "user"),
    ):
        assert client.get("/ops/search", params={"q": text}).url.path == f"/ops/{to}"
    assert "Order-17" in words(client.get("/ops/search?q=order-17"))
    assert "/ops/run?tenant=acme&id=elsewhere" in links(client.get("/ops/search?q=Elsewhere"))


def test_a_long_timeline_is_paged(client, ledger):
    job = ledger.job(lambda: [current_run().step(f"s{n}.", str) for n in range(150)], name="long")
    job.run_sync(run_id="r")
    latest = client.get("/ops/run?id=r")
    (earlier,) = [link for link in links(latest) if "before=" in link]
    steps = [re.findall(r"step s(\d+)\.", words(page)) for page in (client.get(earlier), latest)]
    assert steps[0] + steps[1] == [str(n) for n in range(150)] and all(steps)


def test_an_undo_of_many_effects_is_previewed_in_pages(client, ledger):
    book = ledger.effect(undo=lambda effect: None, name="book")(lambda seat: None)
    ledger.job(lambda: [book(n) for n in range(52)], name="coach").run_sync(run_id="r")
    first = client.get("/ops/undo?id=r")
    seats = [re.findall(r"seat (\d+)", words(page)) for page in (first, next_page(client, first))]
    assert seats[1] == ["1", "0"] and len(seats[0]) == 50 and "Undo 52 effects" in words(first)


def test_a_huge_result_is_shortened(client, ledger):
    ledger.job(lambda: "x" * 10**6, name="long").run_sync()
    assert {link for link, page in crawl(client, "/ops/").items() if page.text[200_000:]} == set()


def test_a_database_that_cannot_be_opened_is_a_page_that_says_so(tmp_path):
    (path := tmp_path / "notes.db").write_text("These are notes, and no database.\n" * 99)
    with Ledger(path) as ledger:
        page = signed_in(ledger).post("/ops/reject?id=w", data={"reason": "Too much"})
    assert page.status_code >= 400 and "notes.db" in words(page) and "Too much" in words(page)


def test_runs_are_filtered_and_paged(client, shop):
    for number in range(51):
        shop.echo.enqueue_sync("hi", run_id=f"q{number}", user="ann")
    shop.echo.run_sync("hi", run_id="done", user="bob")

    def ids(page):
        return [link.partition("=")[2] for link in links(page) if link.startswith("/ops/run?")]

    assert ids(client.get("/ops/runs?status=&user=bob")) == ["done"]
    first = client.get("/ops/runs?status=queued")
    assert "queued 51 running 0 waiting 0 completed 1" in words(first)
    assert (ids(first)[0], ids(next_page(client, first))) == ("q50", ["q0"])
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
    assert "Run ask Parent trip" in words(client.get("/ops/"))
    assert submit(client, page, "answer", answer="That").url.params["id"] == "trip"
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
