from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from outlive import Ledger, NotFound, StaleSettings, current_run, generate_key
from outlive.base import flow
from outlive.db.keys import NoKey


def test_an_edit_reaches_the_next_run_and_a_resumed_run_keeps_its_own(ledger):
    @ledger.job(name="support", options=lambda run: {"model": run.settings.get("model", "none")})
    def support(*, model):
        current_run().wait_for("go")
        return model

    for run_id in ("none", "small", "large"):
        if run_id != "none":
            ledger.settings.update("support", {"model": run_id}, by="ann")
        support.run_sync(run_id=run_id)
    ledger.signal("go")
    assert [support.resume_sync(run.id).output for run in ledger.runs.list()] == [
        "none",
        "small",
        "large",
    ]
    assert ledger.scoped("acme").settings.get("support").version == 0


def test_updates_merge_and_each_real_change_is_a_version(ledger):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: ledger.settings.update("a", {name: 1}, by=name), "wxyzww"))
    assert ledger.settings.update("a", {"w": None}, by="ann").values == {"x": 1, "y": 1, "z": 1}
    assert [len(version.values) for version in ledger.settings.versions("a")] == [1, 2, 3, 4, 3]
    assert ledger.settings.get("a", version=4)["w"] == 1
    with pytest.raises(StaleSettings):
        ledger.settings.update("a", {"x": 2}, by="bob", if_version=4)
    with pytest.raises(NotFound):
        ledger.settings.get("a", version=9)


def test_secrets_are_encrypted_even_in_a_plain_database(ledger, url):
    with pytest.raises(NoKey):
        ledger.settings.update("a", secrets={"token": "hunter2"}, by="ann")
    with Ledger(url, keys=generate_key()) as keyed:
        stored = keyed.settings.update(
            "a", {"model": "small"}, secrets={"token": "hunter2"}, by="ann"
        )
        job = keyed.job(lambda: len(current_run().settings.secret("token")), name="a")
        assert job.run_sync().output == 7
    raw = text("SELECT * FROM outlive_settings")
    dump = repr(flow.run(ledger._store.read(lambda tx: tx.tuples(raw))))
    assert "small" in dump
    assert "hunter2" not in dump + repr(stored) + stored.model_dump_json()


def test_a_value_that_only_python_takes_for_equal_is_a_change(sqlite_ledger):
    sqlite_ledger.settings.update("support", {"limit": True}, by="ann")
    assert sqlite_ledger.settings.update("support", {"limit": 1}, by="ann").version == 2
