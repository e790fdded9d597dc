"""docs/examples/adk_billing, run by the commands in its README."""

import contextlib
import os
import re
import runpy
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from http.server import HTTPServer
from pathlib import Path

import httpx
import pytest

from outlive import Ledger

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[3] / "docs/examples/adk_billing"


@pytest.fixture
def bank():
    """The example's bank. It kills its `victim` between a charge and the reply."""
    module = runpy.run_path(str(EXAMPLE / "bank.py"))

    class Fatal(module["Bank"]):
        def reply(self, body):
            if self.command == "POST" and (victim := vars(server).pop("victim", None)):
                victim.kill()
                victim.wait()
            else:
                super().reply(body)

    with HTTPServer(("127.0.0.1", 0), Fatal) as server:
        server.charges = module["CHARGES"]
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def start(tmp_path, bank):
    """Starts a command in a copy of the example, and reads its output as far as `until`."""
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    env = os.environ | {
        "OUTLIVE_URL": "billing.db",
        "BANK_URL": f"http://127.0.0.1:{bank.server_port}",
        "NO_PROXY": "127.0.0.1",
        "HOME": str(tmp_path),
    }

    def start(command, until):
        program, *arguments = command.split()
        process = subprocess.Popen(
            [Path(sys.executable).with_name(program), *arguments],
            cwd=tmp_path,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        log = ""
        while not (found := re.search(until, log)):
            line = process.stdout.readline()
            assert line, log
            log += line
        threading.Thread(target=process.stdout.read, daemon=True).start()
        return process, found

    with contextlib.ExitStack() as stack:
        yield start


def test_a_worker_finishes_a_killed_servers_charge_and_then_the_nightly_runs(tmp_path, bank, start):
    server, address = start(
        "adk api_server apps --session_service_uri outlive+sqlite:///billing.db "
        "--host 127.0.0.1 --port 0",
        until=r"Uvicorn running on (\S+)",
    )
    bank.victim = server
    with httpx.Client(base_url=address[1], timeout=120, trust_env=False) as client:
        client.post("/apps/billing/users/ann/sessions", json={"session_id": "s1"})
        message = {"role": "user", "parts": [{"text": "Settle my account."}]}
        request = {"appName": "billing", "userId": "ann", "sessionId": "s1", "newMessage": message}
        with pytest.raises(httpx.TransportError):
            pytest.fail(client.post("/run", json=request).text)
    assert server.wait() == -signal.SIGKILL and len(bank.charges) == 1

    with Ledger(tmp_path / "billing.db") as ledger:
        (killed,) = ledger.runs.list()
        worker, _ = start("outlive worker worker:billing", until="Serving billing")
        list(ledger.runs.follow(killed.id))
        assert ledger.runs.get(killed.id).text == "Everything is paid."
        assert (tmp_path / "outbox.txt").read_text() == "A-1: Paid, with thanks.\n"

        # Night falls: only the schedules' next time is moved.
        with contextlib.closing(sqlite3.connect(tmp_path / "billing.db")) as database, database:
            database.execute("UPDATE outlive_schedules SET due_at = due_at - 2 * 86400")
        while len(runs := ledger.runs.list()) < 3:
            with pytest.raises(subprocess.TimeoutExpired):
                worker.wait(0.1)
        for run in runs:
            list(ledger.runs.follow(run.id))
        assert sorted((run.user, run.text) for run in ledger.runs.list()) == [
            (user, "Everything is paid.") for user in ("ann", "ann", "bob")
        ]
        assert {effect.state for effect in ledger.effects.list()} == {"completed"}
    worker.terminate()
    assert worker.wait() == 0
    invoices = ["A-1", "B-1", "B-2"]
    assert [charge["invoice"] for charge in bank.charges.values()] == invoices
    assert re.findall(r"^[^:\n]+", (tmp_path / "outbox.txt").read_text(), re.M) == invoices
