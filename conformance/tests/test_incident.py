"""An agent is killed mid-refund while another of its calls awaits approval, and a person mends it.

The agent, the worker and the console are each a process of their own.
"""

import contextlib
import io
import json
import os
import runpy
import signal
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import pytest
from browsing import chromium

from outlive import Ledger
from outlive.cli import main

pytestmark = pytest.mark.slow

APP = Path(__file__).with_name("incident_app.py")
OUTLIVE = [sys.executable, "-m", "outlive.cli"]
REFUND, CREDIT = "msg-4711", "msg-4710"


class Incident:
    def __init__(self, ledger, bank, processes):
        self.ledger, self._bank, self._processes = ledger, bank, processes

    def start(self, *arguments):
        process = subprocess.Popen([*OUTLIVE, *arguments], stdout=subprocess.PIPE, text=True)
        self._processes.enter_context(process)
        self._processes.callback(process.kill)
        return process

    def outlive(self, *arguments, code=0):
        with contextlib.redirect_stdout(io.StringIO()) as out, pytest.raises(SystemExit) as ended:
            main(arguments)
        assert ended.value.code == code, out.getvalue()
        return out.getvalue()

    def kill_the_agent_mid_refund(self):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            agent = os.fork()
        if agent == 0:
            try:
                runpy.run_path(str(APP), run_name="__main__")
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(agent, 0)[1]) == -signal.SIGKILL

    def start_a_worker(self):
        self.start("worker", f"{APP}:support")
        run = self.at_rest(REFUND)
        assert (run.status, run.reason) == ("waiting", "unknown")

    def at_rest(self, run_id):
        list(self.ledger.runs.follow(run_id))
        return self.ledger.runs.get(run_id)

    @property
    def bank(self):
        return [json.loads(line) for line in self._bank.read_text().splitlines()]

    def check_that_both_runs_finish_and_money_moves_once(self):
        texts = [self.at_rest(run_id).raise_for_status().text for run_id in (REFUND, CREDIT)]
        assert texts == ["Done: re_981.", "Done: 1500 cents credited."]
        assert [request["cents"] for request in self.bank] == [4200, 1500]


@pytest.fixture
def incident(url, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTLIVE_URL", url)
    monkeypatch.setenv("BANK", str(tmp_path / "bank"))
    with Ledger(url) as ledger, contextlib.ExitStack() as processes:
        incident = Incident(ledger, tmp_path / "bank", processes)
        incident.kill_the_agent_mid_refund()
        yield incident


@pytest.fixture
def page():
    with chromium() as browser:
        yield browser.new_page()


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_the_incident_is_mended_from_the_command_line(incident):
    incident.start_a_worker()
    status = incident.outlive("status", "--check", code=3)
    assert "1 effect of refund with an unknown outcome" in status
    assert "1 call of credit to approve" in status
    assert "serves support (version 1)" in status

    listed = incident.outlive("effects", "list", "--state", "unknown", "--json")
    (effect,) = json.loads(listed)["items"]
    assert [request["key"] for request in incident.bank] == [effect["key"]]
    verdict = ["--applied", "--result", '"re_981"', "--attempt", str(effect["attempt"])]
    incident.outlive("effects", "resolve", effect["id"], *verdict, "--by", "olga")

    (row,) = [row for row in incident.outlive("waits", "list").splitlines() if "credit" in row]
    assert '"cents": 1500' in row
    incident.outlive("waits", "approve", row.split()[0], "--by", "olga")

    incident.check_that_both_runs_finish_and_money_moves_once()
    story = incident.outlive("runs", "show", REFUND)
    told = ["Refund order 17", "→ refund", "started", "unknown", "The process died", "by olga"]
    assert sorted(told, key=story.index) == told
    assert "Nothing needs a person" in incident.outlive("status", "--check")


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_the_incident_is_mended_in_the_browser(incident, page):
    console = incident.start("console", "--port", "0", "--by", "olga")
    link = console.stdout.readline().split()[-1]
    home, asked, complaints = link.partition("?")[0], [], []
    assert page.goto(home).status == 403
    page.on("request", lambda request: asked.append(request.url))
    page.goto(link)
    page.on("console", lambda message: complaints.append(message.text))
    assert "whose process died" in page.inner_text("main")

    incident.start_a_worker()
    page.reload()
    doubt = page.get_by_role("article").filter(has_text="unknown")
    assert incident.bank[0]["key"] in doubt.inner_text()
    doubt.get_by_label("Result").fill('"re_981"')
    doubt.get_by_role("button", name="It happened").click()
    page.get_by_text("Recorded that it happened").wait_for()

    approval = page.get_by_role("article").filter(has_text="credit")
    assert "1500" in approval.inner_text()
    approval.get_by_role("button", name="Approve").click()
    page.get_by_text("Approved.").wait_for()

    incident.check_that_both_runs_finish_and_money_moves_once()
    page.reload()
    assert "Nothing needs a person" in page.inner_text("main")
    page.get_by_role("link", name="Runs").click()
    page.get_by_role("link", name=REFUND).click()
    page.get_by_text("found applied, by olga").wait_for()
    assert page.locator(".attempts a").all_inner_texts() == [
        "Attempt 1 crashed",
        "Attempt 2 waiting",
        "Attempt 3 completed",
    ]
    assert complaints == []
    assert all(url.startswith(home) for url in asked)
    console.send_signal(signal.SIGINT)
    assert console.wait() == 0
