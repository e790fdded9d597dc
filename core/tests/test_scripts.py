"""A run goes on in a process that knows its script by another name."""

import os
import subprocess
import sys

import pytest

from outlive import Ledger, values
from outlive.cli import targets
from outlive.errors import UnreadableValue
from outlive.values import scripts

SCRIPT = """
import asyncio, dataclasses, enum, sys
import pydantic
from outlive import Ledger, current_run
import other

ledger = Ledger("agent.db")

class Status(enum.Enum):
    OPEN = 1

@dataclasses.dataclass
class Line:
    status: Status

class Order(pydantic.BaseModel):
    lines: list[Line]

class Declined(Exception):
    pass

def decline():
    raise Declined(Status.OPEN)

@ledger.job()
def ship(text):
    order = current_run().step("order", lambda: Order(lines=[Line(Status.OPEN)]))
    try:
        current_run().step("pay", decline)
    except Declined as error:
        status = error.args[0]
    current_run().wait_for("packed")
    return order == Order(lines=[Line(status)]) and status is Status.OPEN

if __name__ == "__main__":
    if sys.argv[1] == "enqueue":
        asyncio.run(ship.enqueue("17", run_id="r"))
    else:
        asyncio.run(ledger.worker(ship).run(until_idle=True))
"""
TILL = """
import enum, outlive
ledger = outlive.Ledger({url!r})
TillState = enum.Enum("TillState", "OPEN")
count = ledger.job(name="count")(lambda text: 0)
"""
AS_FILE, AS_MODULE = "shop/app.py work", "-m shop.app work"
WORKER = "-m outlive.cli worker --until-idle"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (AS_FILE, f"{WORKER} shop/app.py"),
        (AS_MODULE, f"{WORKER} shop.app"),
        (f"{WORKER} shop/app.py", AS_MODULE),
        (f"{WORKER} shop.app", AS_FILE),
    ],
)
def test_a_scripts_classes_are_those_of_the_code_that_continues(first, second, tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/app.py").write_text(SCRIPT)
    (tmp_path / "other.py").write_text("class Order: pass\nclass Declined(Exception): pass")
    path = os.pathsep.join([str(tmp_path), *sys.path])

    def python(command):
        environment = os.environ | {"PYTHONPATH": path}
        subprocess.run(
            [sys.executable, *command.split()], cwd=tmp_path, env=environment, check=True
        )

    python("shop/app.py enqueue")
    python(first)
    with Ledger(tmp_path / "agent.db") as ledger:
        assert ledger.runs.get("r").status == "waiting"
        ledger.signal("packed")
        python(second)
        run = ledger.runs.get("r")
        assert (run.status, run.error, run.output) == ("completed", None, True)


def test_a_class_that_an_earlier_release_stored_from_a_script_is_found(tmp_path, monkeypatch):
    for name in ("till", "bystander"):
        (tmp_path / f"{name}.py").write_text(TILL.format(url=str(tmp_path / "agent.db")))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(scripts, "served", set())
    stored = b'{"$":"object","class":"__main__:TillState","v":1}'
    till, bystander = __import__("till"), __import__("bystander")
    with till.ledger, bystander.ledger:
        with pytest.raises(UnreadableValue, match="several modules"):
            values.loads(stored)
        targets.load("till")
        assert values.loads(stored) is till.TillState.OPEN
