"""`outlive worker`: finding what to serve, and what it prints."""

import importlib
import subprocess
import sys

import pytest

from outlive import Ledger
from outlive.cli import main

APP = """
from outlive import Ledger, current_run
ledger = Ledger("agent.db")

@ledger.job(name="work\\x1b[2J", retries=1, backoff=0)
def work():
    assert current_run().attempt > 1
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in ("shop_app.py", "other/shop_app.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(APP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield tmp_path
    if loaded := sys.modules.pop("shop_app", None):
        loaded.ledger.close()


@pytest.mark.parametrize(
    ("targets", "said"),
    [
        ("shop_ap:work", "There is no module 'shop_ap'"),
        ("shop_app:wrok", "shop_app has no 'wrok'. Serve one of: shop_app:work."),
        ("shop_app:ledger", "is of type Ledger. A worker serves what durable(...)"),
        ("shop_app.work", "write it like shop_app:work"),
        ("other/shop_app:work", "write it like other.shop_app:work"),
        ("missing/shop_app.py:work", "There is no file"),
        ("shop_app.py other/shop_app.py", "Another module is called 'shop_app'"),
        ("json", "json has nothing that durable(...) or @ledger.job returned"),
        (":work", "names no module"),
    ],
)
def test_a_target_that_is_wrong_says_what_to_write(folder, capsys, targets, said):
    with pytest.raises(SystemExit) as ended:
        main(["worker", *targets.split(), "--until-idle"])
    assert ended.value.code == 1
    assert said in capsys.readouterr().err
    assert not (folder / "agent.db").exists()


def test_stored_text_in_the_workers_log_stays_text(folder):
    with Ledger("agent.db") as ledger:
        ledger.job(lambda: None, name="work\x1b[2J").enqueue_sync(run_id="r\x1b]0;x\x07\u202e")
    command = [sys.executable, "-m", "outlive.cli", "worker", "shop_app.py", "--until-idle"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0
    assert r"Serving work\x1b[2J (version 1)" in done.stderr
    assert r"Run r\x1b]0;x\x07\u202e raised AssertionError" in done.stderr
    assert r"\u202e of work\x1b[2J is completed" in done.stderr
    assert done.stderr.replace("\n", "").isprintable()


HANDLERS = """
def register():
    @LEDGER.on("run.ended")
    def tell(notice):
        print("told of", notice.run_id)

register()
"""


@pytest.mark.parametrize(
    ("start", "ledger", "target"),
    [
        ("from shop_app import ledger", "ledger", "shop_handlers"),
        ("from shop_app import ledger", "ledger", "shop_handlers:ledger"),
        ("import shop_app", "shop_app.ledger", "shop_handlers.py"),
        ("from shop_app import ledger, work", "ledger", "shop_handlers"),
    ],
)
def test_handlers_are_served_though_their_functions_are_not_exported(
    folder, capsys, monkeypatch, start, ledger, target
):
    (folder / "shop_handlers.py").write_text(start + HANDLERS.replace("LEDGER", ledger))
    monkeypatch.syspath_prepend(folder)
    try:
        importlib.import_module("shop_handlers")
        sys.modules["shop_app"].ledger.job(lambda: None, name="other").run_sync(run_id="r")
        with pytest.raises(SystemExit) as ended:
            main(["worker", target, "--until-idle"])
    finally:
        del sys.modules["shop_handlers"]
    out, err = capsys.readouterr()
    assert (ended.value.code, out) == (0, "told of r\n")
    assert "handler tell (version 1)" in err
