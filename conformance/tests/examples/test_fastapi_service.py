"""The FastAPI example under gunicorn, in a browser and over HTTP."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psycopg
import pytest
from browsing import chromium
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[3] / "docs/examples/fastapi_service"
SERVE = "-m gunicorn paced:app --preload --workers 2 --worker-class uvicorn_worker.UvicornWorker"
HOLD = """
-- Whoever has lock 17 holds a payment up.
CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN PERFORM pg_advisory_xact_lock(17); RETURN NEW; END';
CREATE TRIGGER hold BEFORE INSERT ON bank FOR EACH ROW EXECUTE FUNCTION hold();
"""
LISTEN = """new Promise((resolve) => {
    const types = [], source = new EventSource(`agent/?threadId=${location.hash.slice(1)}`);
    source.onmessage = ({ data }) => types.push(JSON.parse(data).type);
    source.onerror = () => source.readyState === EventSource.CLOSED && resolve(types);
})"""
# The example, with a model that says a word for each byte in the file "words", if there is one.
PACED = """
import asyncio, os, pathlib, stand_ins

said, words = 0, pathlib.Path("words")

async def take_time():
    global said
    said += 1
    pathlib.Path(f"speaker {os.getpid()}").touch()
    while words.exists() and said >= words.stat().st_size:
        await asyncio.sleep(0.02)

stand_ins.take_time = take_time
from app import app
"""


@pytest.fixture
def service(postgres_url, tmp_path):
    """Makes a client that is logged in."""
    path = os.pathsep.join(filter(None, [str(EXAMPLE), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"DATABASE_URL": postgres_url, "LEASE": "2", "PYTHONPATH": path}
    (tmp_path / "paced.py").write_text(PACED)
    with psycopg.connect(postgres_url) as db:
        db.execute((EXAMPLE / "tables.sql").read_text() + HOLD)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        command = [sys.executable, *SERVE.split(), "--no-control-socket", "--bind", f"fd://{fd}"]
        server = subprocess.Popen(
            command, cwd=tmp_path, env=env, pass_fds=[fd], start_new_session=True
        )
    # A connection for each request, since any worker may be killed.
    with httpx.HTTPTransport(limits=httpx.Limits(max_keepalive_connections=0)) as transport:
        try:
            yield lambda session: httpx.Client(
                base_url=url, cookies={"session": session}, timeout=120, transport=transport
            )
            server.terminate()
            assert server.wait(60) == 0
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGKILL)
                server.wait()


@pytest.fixture
def page():
    expect.set_options(timeout=60_000)
    with chromium() as browser:
        page, errors = browser.new_page(viewport={"width": 1000, "height": 680}), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert errors == []


def eventually(find):
    deadline = time.monotonic() + 120
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def chat(client, text):
    """The events of a message's run, until it ends or waits for staff."""
    body = {
        "threadId": "t1",
        "runId": "m1",
        "messages": [{"id": "1", "role": "user", "content": text}],
    }
    with client.stream("POST", "/agent/", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: "):
                yield (event := json.loads(line[6:]))
                if event["type"] == "CUSTOM":
                    return


def reply(events):
    return "".join(event["delta"] for event in events if event["type"] == "TEXT_MESSAGE_CONTENT")


def test_the_page_outlives_reloads_and_workers_and_no_refund_is_paid_twice(
    service, page, postgres_url, tmp_path
):
    ann, cy, bob = map(service, ["acme-ann", "acme-cy", "acme-bob"])
    other_ann, dee = map(service, ["globex-ann", "globex-dee"])
    said, words = page.locator("article p"), tmp_path / "words"

    def send(text):
        page.get_by_label("Message").fill(text)
        page.get_by_role("button", name="Send").click()

    def press(name):
        page.get_by_role("button", name=name).last.click()

    # A reply goes on after a reload.
    hello = "<b>Hello</b>"
    words.write_text("..")
    page.goto(str(ann.base_url), timeout=120_000)
    send(hello)
    expect(said).to_have_text([hello, "I can"])
    page.reload()
    expect(said).to_have_text([hello, "I can"])
    words.write_text("....")
    expect(said).to_have_text([hello, "I can help with"])

    # Its worker is killed. Another begins it again, and gets as far as a word.
    [speaker] = tmp_path.glob("speaker *")
    words.write_text(".")
    os.kill(int(speaker.name.split()[-1]), signal.SIGKILL)
    expect(said).to_have_text([hello, "I"])
    words.unlink()
    expect(page.get_by_role("button", name="Regenerate")).to_be_visible()
    _, whole = turn = said.all_text_contents()
    assert whole.count("I can help") == 1 and whole.endswith("approve a large one.")

    # A browser's EventSource reads the thread too, and stops by itself.
    assert page.evaluate(LISTEN) == ["RUN_STARTED", "MESSAGES_SNAPSHOT", "RUN_FINISHED"]

    # Ann confirms a small refund herself, also after a reload.
    send("Refund order 18")
    expect(page.locator("#approval")).to_contain_text("Refund 400 cents for order 18?")
    page.reload()
    expect(page.locator("#approval")).to_contain_text("Refund 400 cents for order 18?")
    page.screenshot(path=tmp_path / "approval.png")
    press("Approve")
    paid = "Refunded 400 cents, receipt r-1."
    expect(said).to_have_text([*turn, "Refund order 18", paid])

    # An edit and a regeneration are forks, which know of that refund.
    threads = page.locator("#threads a")
    page.once("dialog", lambda dialog: dialog.accept("Please refund order 18"))
    press("Edit")
    expect(said).to_have_text(turn := [*turn, "Please refund order 18", paid])
    press("Regenerate")
    expect(threads).to_have_text([paid] * 3)
    expect(said).to_have_text(turn)
    page.screenshot(path=tmp_path / "forks.png")
    threads.last.click()
    expect(said.nth(2)).to_have_text("Refund order 18")

    # A large one waits for staff. Neither another user nor a namesake in another tenant reaches it.
    page.get_by_text("New conversation").click()
    expect(said).to_have_count(0)
    send("Refund order 17")
    expect(page.get_by_role("status")).to_contain_text("Waiting for our staff")
    [approval] = bob.get("/approvals").json()
    assert approval["args"] == {"order_id": "17", "cents": 2500}
    decide, yes = f"/approvals/{approval['id']}", {"approve": True}
    assert [each.put(decide, json=yes).status_code for each in (ann, dee)] == [403, 404]
    thread = ann.get("/threads").json()[0]["id"]
    entry = {"interruptId": approval["id"], "status": "resolved", "payload": {"approved": True}}
    resume = {"threadId": thread, "runId": "r", "messages": [], "resume": [entry]}
    for each, status in (ann, 403), (cy, 404), (other_ann, 404):
        assert each.post("/agent/", json=resume).status_code == status
    for each in cy, other_ann:
        assert each.get("/threads").json() == []
        assert each.post("/forks", json={"thread": thread, "at": "1.0"}).status_code == 404
    assert reply(chat(cy, "Refund order 17")) == "You have no order 17."

    with psycopg.connect(postgres_url, autocommit=True) as db:

        def held_at_the_bank():
            db.execute("SELECT pg_stat_clear_snapshot()")
            return db.execute(
                "SELECT application_name FROM pg_stat_activity WHERE datname = current_database() "
                "AND wait_event_type = 'Lock' AND application_name LIKE 'bank client %'"
            ).fetchone()

        # The bank has the request when the worker dies, and then pays.
        with db.transaction():
            db.execute("SELECT pg_advisory_xact_lock(17)")
            bob.put(decide, json=yes).raise_for_status()
            [client] = eventually(held_at_the_bank)
            os.kill(int(client.split()[-1]), signal.SIGKILL)

        expect(said).to_have_text(["Refund order 17", "Refunded 2500 cents, receipt r-2."])
        assert bob.put(decide, json={"approve": False}).status_code == 409

        # The same ids in another tenant are another message, about another order.
        assert list(chat(other_ann, "Refund order 17"))[-1]["value"] == {"reason": "approval"}
        [approval] = dee.get("/approvals").json()
        assert approval["args"] == {"order_id": "17", "cents": 900}
        dee.put(f"/approvals/{approval['id']}", json={"approve": False, "reason": "Too late."})
        assert reply(chat(other_ann, "Refund order 17")).endswith("Too late.")

        payments = db.execute("SELECT order_id, cents FROM bank ORDER BY receipt").fetchall()
        assert payments == [("18", 400), ("17", 2500)]
