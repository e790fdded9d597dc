"""The FastAPI example under gunicorn, driven over HTTP."""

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

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[3] / "docs/examples/fastapi_service"
REFUND = {"thread": "t1", "text": "Refund order 17"}
SERVE = "-m gunicorn app:app --preload --workers 2 --worker-class uvicorn_worker.UvicornWorker"
HOLD = """
-- Whoever has lock 17 holds a payment up.
CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN PERFORM pg_advisory_xact_lock(17); RETURN NEW; END';
CREATE TRIGGER hold BEFORE INSERT ON bank FOR EACH ROW EXECUTE FUNCTION hold();
"""


@pytest.fixture
def service(postgres_url, tmp_path):
    """Makes a client that is logged in."""
    env = os.environ | {"DATABASE_URL": postgres_url, "LEASE": "2", "PYTHONPATH": str(EXAMPLE)}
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


def events(response):
    fields = {}
    for line in response.raise_for_status().iter_lines():
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
            continue
        if "data" in fields:
            yield fields | {"data": json.loads(fields["data"])}
        fields = {}


def eventually(find):
    deadline = time.monotonic() + 120
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def test_an_approved_refund_is_paid_once_though_its_worker_is_killed(service, postgres_url):
    ann, cy, bob = map(service, ["acme-ann", "acme-cy", "acme-bob"])
    other_ann, dee = map(service, ["globex-ann", "globex-dee"])

    hello = list(events(ann.put("/messages/m0", json={"thread": "t1", "text": "Hello"})))
    assert "".join(e["data"] for e in hello if e["event"] == "text") == "Which order is it about?"

    # The browser leaves after the first event, and comes back.
    with ann.stream("PUT", "/messages/m1", json=REFUND) as response:
        next(events(response))
    *seen, outcome = events(ann.get("/messages/m1/events"))
    assert outcome["data"]["status"] == "waiting"
    assert ann.put("/messages/m1", json=REFUND | {"text": "Other words"}).status_code == 409
    assert ann.put("/messages/m2", json=REFUND).status_code == 409

    # Neither another user nor a namesake in another tenant reaches it.
    [approval] = bob.get("/approvals").json()
    assert approval["args"] == {"order_id": "17", "cents": 2500}
    decide, yes = f"/approvals/{approval['id']}", {"approve": True}
    assert [each.get("/messages/m1/events").status_code for each in (cy, other_ann)] == [404, 404]
    assert [each.put(decide, json=yes).status_code for each in (ann, dee)] == [403, 404]
    *_, outcome = events(cy.put("/messages/m1", json=REFUND))
    assert outcome["data"]["text"] == "You have no order 17."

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

        def reconnect():
            try:
                response = ann.get("/messages/m1/events", headers={"Last-Event-ID": seen[-1]["id"]})
            except httpx.TransportError:  # it reached the worker that was dying
                return None
            *steps, outcome = events(response)
            seen.extend(steps)
            return outcome["data"]["status"] != "waiting" and outcome["data"]

        paid = {"status": "completed", "text": "Refunded 2500 cents, receipt r-1."}
        assert eventually(reconnect) == paid
        assert seen == list(events(ann.get("/messages/m1/events")))[:-1]
        assert [e["data"] for e in events(ann.put("/messages/m1", json=REFUND))] == [paid]
        assert bob.put(decide, json={"approve": False}).status_code == 409

        # The same ids in another tenant are another message, about another order.
        assert other_ann.put("/messages/m1", json=REFUND).is_success
        [approval] = dee.get("/approvals").json()
        assert approval["args"] == {"order_id": "17", "cents": 900}
        dee.put(f"/approvals/{approval['id']}", json={"approve": False, "reason": "Too late."})
        *_, outcome = events(other_ann.get("/messages/m1/events"))
        assert outcome["data"]["text"].endswith("Too late.")

        assert db.execute("SELECT order_id, cents FROM bank").fetchall() == [("17", 2500)]
