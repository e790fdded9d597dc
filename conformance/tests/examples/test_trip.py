"""docs/examples/trip.py, run by the commands in its docstring."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from outlive import Ledger

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[3] / "docs/examples/trip.py"
UNTIL_THE_KILL = ["book flight", "book hotel", "book car", "cancel hotel"]


def start(*arguments):
    return subprocess.run([sys.executable, EXAMPLE, *arguments], capture_output=True, text=True)


def test_killed_while_it_undoes_it_books_and_cancels_each_once(url, tmp_path):
    def asked():
        return [line.split(":")[0] for line in (tmp_path / "agency.txt").read_text().splitlines()]

    killed = start(tmp_path, url)
    assert (killed.returncode, asked()) == (-signal.SIGKILL, UNTIL_THE_KILL), killed.stderr
    for _ in range(2):  # a third start finds nothing to do
        done = start(tmp_path, url)
        assert (done.returncode, asked()) == (0, [*UNTIL_THE_KILL, "cancel flight"]), done.stderr
        assert done.stdout.endswith("The trip has failed. Undone: flight, hotel.\n")

    with Ledger(url) as ledger:
        children = [(run.input, run.status) for run in ledger.runs.list(parent="trip")]
        hotel, flight = map(ledger.effects.trail, ledger.effects.list(name="cancel"))
    assert children == [("flight", "completed"), ("hotel", "completed"), ("car", "failed")]
    assert [step.state for step in hotel] == ["started", "unknown", "completed"]
    assert [step.state for step in flight] == ["started", "completed"]


def test_one_command_shows_both_starts():
    done = start()
    assert done.returncode == 0, done.stderr
    assert "cancel hotel.\nKilled. Starting again.\n" in done.stdout
