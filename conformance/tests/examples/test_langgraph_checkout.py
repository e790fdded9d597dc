"""docs/examples/langgraph_checkout, run by the commands in its README."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[3] / "docs/examples/langgraph_checkout"

# Runs each command in a child of its own, so that LangGraph is imported only once.
SHELL = """
import os, runpy, shlex, sys
import outlive_langgraph

for command in sys.argv[1:]:
    if not (child := os.fork()):
        variables, _, arguments = command.partition("python ")
        os.environ.update(variable.split("=") for variable in variables.split())
        sys.argv = shlex.split(arguments)
        runpy.run_path(sys.argv[0], run_name="__main__")
        sys.exit()
    if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        print("Killed" if code == -9 else f"Exit {code}", flush=True)
"""


def python(folder, *arguments):
    shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True)
    env = {name: value for name, value in os.environ.items() if name != "OUTLIVE_URL"}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_neither_a_kill_nor_time_travel_charges_the_card_twice(tmp_path):
    session = re.findall(r"^\$ (.*)\n(.*)", (EXAMPLE / "README.md").read_text(), re.M)
    commands, replies = zip(*session, strict=True)

    done = python(tmp_path, "-c", SHELL, *commands)

    assert done.stdout.splitlines() == list(replies), done.stderr
    assert re.fullmatch(r"The outcome of charge_card is unknown .*\n", done.stderr)
    assert "Killed" in replies
    assert (tmp_path / "bank.txt").read_text().split()[1:] == ["ann", "3700"]


def test_the_unit_tests_pass_and_touch_no_ledger(tmp_path):
    assert "3 passed" in python(tmp_path, "-m", "pytest", "-q", "-p", "no:asyncio").stdout
    assert not list(tmp_path.glob("outlive.db*"))
