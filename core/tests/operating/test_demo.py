"""`outlive console --demo`."""

import os
import subprocess
import sys

import httpx
import pytest

from outlive import EffectState, RunStatus, WaitKind
from outlive.cli import main
from outlive.console.demo import staged


@pytest.mark.slow
def test_the_demo_has_something_in_every_state_and_carries_out_a_decision():
    with staged() as ledger:
        runs, effects = ledger.runs.list(limit=1000), ledger.effects.list()
        assert {run.status for run in runs} == set(RunStatus)
        assert {run.reason for run in runs} >= {
            *("approval", "question", "event", "timer", "unknown", "child"),
            *("delayed", "unserved", "limited", "error", "diverged", "budget"),
        }
        assert {effect.state for effect in effects} == set(EffectState)
        assert [effect.name for effect in effects if effect.flagged] == ["issue_voucher"]
        assert {wait.kind for wait in ledger.waits.list(status="open")} == set(WaitKind)
        assert (runs[-1].created_at - runs[0].created_at).days == 6

        (wait,) = ledger.runs.get("refund-order-1042").waits
        ledger.waits.approve(wait, by="bo", args={"cents": 500})
        *_, end = ledger.runs.events(wait.run_id)
        assert end.status == "completed"
        assert ledger.effects.list(run_id=wait.run_id)[0].result.cents == 500
        assert ledger.threads.messages("chat-ann")[-1].text == end.run.text


@pytest.mark.slow
def test_the_command_serves_it_apart_from_the_users_ledger_and_leaves_nothing(tmp_path):
    theirs = {"OUTLIVE_URL": "theirs.db", "OUTLIVE_KEYS": "no key", "TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-m", "outlive.cli", "console", "--demo", "--port=0", "--by=bo"],
        env=os.environ | theirs,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as demo:
        try:
            link = demo.stdout.readline().removeprefix("Open ").strip()
            with httpx.Client(follow_redirects=True, trust_env=False, timeout=30) as browser:
                assert browser.get(link).status_code == 200
            assert [path.name[:13] for path in tmp_path.iterdir()] == ["outlive-demo-"]
        finally:
            demo.terminate()
        assert demo.communicate() == ("", "")
    assert (demo.returncode, list(tmp_path.iterdir())) == (0, [])


def test_the_demo_refuses_a_url(capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["console", "--demo", "--url", "agent.db"])
    assert "Leave out --url" in capsys.readouterr().err
