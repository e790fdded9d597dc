"""The `outlive` command, called in this process. Its queries are tested on both databases apart."""

import contextlib
import shlex
import sqlite3
import subprocess
import sys
from importlib import metadata

import pytest

from outlive import Ledger, NotApplied, OutcomeUnknown, generate_key
from outlive.cli import importing
from outlive.operating.importing import Report

HOSTILE = "[red]x[/red] \x1b]0;title\x07 \x9b2J \r \u202e :smile: \ud800"


@pytest.fixture
def url(sqlite_url):
    return sqlite_url


READS = ["status", "doctor", "usage", "keys list", "memory search a --user u", "runs show r"]
READS += [f"{records} list" for records in ("runs", "effects", "waits", "schedules", "handlers")]
WRITES = ["signal e", "backup copy.db", "erase --user u -y", "prune --older-than 1d -y", "console"]
WRITES += ["runs undo r", "effects undo e", "handlers remove h -y"]
WRITES += [f"schedules {verb} s" for verb in ("pause", "resume", "run-now")]


def test_no_command_but_migrate_makes_a_database(outlive, tmp_path):
    for line in READS + WRITES:
        result = outlive(line)
        assert (result.code, "There is no ledger" in result.out + result.err) == (1, True), line
    assert list(tmp_path.iterdir()) == []
    assert outlive("migrate").out.startswith("Made a new ledger")
    assert "already has schema" in outlive("migrate").out


def test_another_programs_file_is_left_as_it_is(outlive, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "theirs.db")) as connection:
        connection.execute("CREATE TABLE orders (id)")
    (tmp_path / "notes.txt").write_text("Not a database, but long enough to be taken for one.")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert [outlive(f"status --url {path}").code for path in before] == [1, 1]
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_every_read_prints_json_on_request(outlive, shop):
    shop.refund.run_sync("17", run_id="r")
    effect = outlive("effects list --json").json["items"][0]["id"]
    wait = shop.ask.run_sync().waits[0].id
    for line in [*READS, f"effects show {effect}", f"waits show {wait}", "memory list --user u"]:
        assert isinstance(outlive(f"{line} --json").json, dict | list), line
        assert outlive(line).code == 0, line


def test_check_fails_only_while_a_person_is_needed(outlive, shop, age):
    shop.echo.run_sync("hi")
    assert outlive("status --check").code == 0
    shop.refund.run_sync("17", tenant="a b")
    plain = outlive("status")
    assert plain.code == 0
    assert "outlive effects list --state unknown --tenant 'a b'" in plain.out
    assert outlive("status --check").code == outlive("status --check --json").code == 3
    for lenient in ("--tenant default", "--ignore unknown", "--older-than 1h"):
        assert outlive(f"status --check {lenient}").code == 0
    age(7200)
    assert outlive("status --check --older-than 1h").code == 3


def test_the_command_that_status_suggests_opens_the_same_ledger(outlive, shop, url, monkeypatch):
    shop.refund.run_sync("17")
    monkeypatch.delenv("OUTLIVE_URL")
    suggested = outlive(f"status --url {url}").out.splitlines()[-1]
    assert "pay_back" in outlive(suggested.strip().removeprefix("outlive ")).out


def test_an_id_that_is_not_found_says_where_ids_are_listed(outlive, shop):
    shop.credit.run_sync(5, run_id="r")
    assert "`list`" in outlive("waits approve r").err


def test_the_version_is_the_installed_one(outlive):
    assert outlive("--version")[:2] == (0, f"outlive {metadata.version('outlive')}\n")


def test_what_an_import_reports_of_its_source_stays_text(outlive, monkeypatch):
    async def report(*_, **__):
        return Report(total=1, problems={HOSTILE: HOSTILE})

    monkeypatch.setattr(importing, "find_importer", lambda framework: None)
    monkeypatch.setattr(importing, "import_threads", report)
    code, _, err = outlive("import langgraph stock.db")
    assert (code, err.count("[red]x[/red]")) == (1, 2)
    assert err.replace("\n", "").isprintable()


def test_an_empty_list_says_that_another_tenant_needs_a_person(outlive, shop):
    shop.credit.run_sync(5, tenant="acme")
    assert "Other tenants" in outlive("waits list").err
    assert outlive("waits list --tenant acme").err == ""


def test_lists_are_newest_first_and_page_by_the_cursor_that_they_print(outlive, shop):
    for run_id in "abc":
        shop.echo.run_sync("hi", run_id=run_id)

    def ids(options):
        return [run["id"] for run in outlive(f"runs list --json {options}").json["items"]]

    assert (ids("--limit 2"), ids("--oldest-first")) == (["c", "b"], ["a", "b", "c"])
    assert ids(outlive("runs list --limit 2").err.partition("add ")[2]) == ["a"]
    assert outlive("runs list --after nonsense").code == 1


def test_what_a_user_or_a_model_wrote_stays_text(outlive, shop, ledger):
    name = HOSTILE[:-1]
    shop.refund.run_sync(HOSTILE, run_id=name, user=name)
    wait = shop.ask.run_sync(HOSTILE).waits[0]
    shop.echo.schedule_sync("hi", name=name, every=60)
    ledger.memory.remember(HOSTILE, user="u")
    effect, run = ledger.effects.list()[0], shlex.quote(name)
    for line in (
        *(f"{records} list" for records in ("runs", "effects", "waits", "schedules")),
        *(f"runs show {run}", f"runs show {run} --full", f"runs show {run} --json"),
        *(f"effects show {effect.id}", f"waits show {wait.id}", "memory list --user u"),
        f"runs retry {run}",
    ):
        _, out, err = outlive(line)
        assert "[red]x[/red]" in out + err, line
        assert (out + err).replace("\n", "").isprintable(), line
    assert outlive(f"waits show {wait.id} --json").json["payload"] == HOSTILE


def test_a_verdict_is_about_the_attempt_that_was_named_or_shown(outlive, shop, ledger):
    shop.refund.run_sync("17", run_id="r")
    (effect,) = ledger.effects.list()
    resolve = f"effects resolve {effect.id[:12]}"
    ledger.effects.resolve(effect, NotApplied(), by="bob")
    shop.refund.resume_sync("r")

    for refused, why in (
        ("--applied --attempt 1", "now unknown at attempt 2"),
        ("--applied", "Pass --attempt 2"),
        ("--attempt 2", "one verdict"),
        ("--applied --not-applied --attempt 2", "one verdict"),
        ("--applied --attempt 2 --result re_1", "not JSON"),
        ("--not-applied --attempt 2 --result 1", "goes with --applied"),
    ):
        code, _, err = outlive(f"{resolve} {refused}")
        assert (code, why in err) == (1, True), err
    assert outlive(f"{resolve} --applied", typing="n\n").code == 1
    assert ledger.effects.get(effect.id).state == "unknown"

    asked = outlive(f"""{resolve} --applied --result '{{"id": 1}}' --by ann""", typing="y\n")
    assert (asked.code, effect.key in asked.out) == (0, True)
    assert shop.refund.resume_sync("r").output == {"id": 1}
    assert ledger.effects.trail(effect)[-1].by == "ann"
    code, _, err = outlive(f"{resolve} --not-applied")
    assert (code, "ann found that it happened at" in err) == (1, True)

    assert outlive(f"""effects correct {effect.id[:12]} --result '{{"id": 2}}'""").code == 0
    assert ledger.effects.get(effect.id).result == {"id": 2}


def test_show_says_why_an_effect_is_unknown_and_where_a_run_failed(outlive, ledger):
    @ledger.effect(intent="pay", reconcile=lambda effect: None)
    def pay() -> int:
        raise TimeoutError

    with pytest.raises(OutcomeUnknown):
        ledger.job(lambda: pay(), name="work", on_unknown="report").run_sync(run_id="r")
    assert "in <lambda>" in outlive("runs show r").out
    show = f"effects show {ledger.effects.list()[0].id}"
    assert all(part in outlive(show).out for part in ("could not tell, at", '"integer"'))
    assert outlive(f"{show} --json").json["inquiry"]["cause"] == "raised"


def test_approving_rejecting_answering_and_signalling_reach_the_run(outlive, shop, ledger):
    def outcome(job, command, *input):
        run = job.run_sync(*input)
        assert outlive(command.replace("ID", run.waits[0].id[:12])).code == 0
        return job.resume_sync(run.id).output

    assert outcome(shop.ask, "waits answer ID 17") == "17"
    assert outcome(shop.ask, "waits answer ID --value 17") == 17
    assert outcome(shop.listen, "signal shipped --payload [1]") == [1]
    outcome(shop.credit, """waits approve ID --args '{"cents": 5}'""", 500)
    assert shop.credited == [5]

    (wait,) = shop.credit.run_sync(500).waits
    assert outlive(f"waits approve {wait.id} --args ''").code == 1
    assert outlive(f"waits reject {wait.id} --reason 'too much' --by ann").code == 0
    late = outlive(f"waits approve {wait.id}")
    assert (late.code, "already rejected by ann" in late.err) == (1, True)
    assert ledger.waits.get(wait.id).answer == "too much"
    assert outlive("waits list --json").json["items"] == []
    assert len(outlive("waits list --all --json").json["items"]) == 5


def test_cancel_and_retry_fail_when_they_did_not_do_as_asked(outlive, shop, ledger):
    shop.echo.run_sync("hi", run_id="done")
    shop.ask.run_sync(run_id="waits")
    with pytest.raises(RuntimeError):
        shop.flaky.run_sync(run_id="failed")
    refused = ("cancel done", "cancel failed", "cancel none", "retry done", "retry waits")
    assert {outlive(f"runs {line}").code for line in refused} == {1}
    assert outlive("runs cancel waits").code == outlive("runs retry failed").code == 0
    assert [run.status for run in ledger.runs.list()] == ["completed", "cancelled", "queued"]


def test_a_person_can_let_a_diverged_run_go_on(outlive, shop, ledger):
    shop.diverge("r")
    assert outlive("runs retry r --allow-divergence --by ann").code == 0
    assert shop.fickle.resume_sync("r").status == "completed"
    assert "ann" in outlive("runs show r").out


def test_nothing_is_removed_without_a_yes(outlive, shop, ledger, age):
    shop.echo.run_sync("hers", user="ann")
    shop.echo.run_sync("old", tenant="acme")
    shop.echo.schedule_sync("hi", name="nightly", cron="0 3 * * *")
    memory = ledger.memory.remember("Prefers tea", user="bob")
    age(2 * 86400)
    views = (ledger, ledger.scoped("acme"))

    def kept():
        runs = [run for view in views for run in view.runs.list() if not run.removed]
        return len(runs + ledger.schedules.list() + ledger.memory.list(user="bob"))

    assert outlive("memory search tea --user bob --json").json["items"][0]["id"] == memory.id
    assert "a number and a unit" in outlive("prune --older-than 1 -y").err
    for line in (
        "erase --user ann",
        "prune --older-than 1d --all-tenants",
        "schedules delete nightly",
        f"memory forget {memory.id}",
    ):
        before = kept()
        assert (outlive(line).code, outlive(line, typing="\n").code, kept()) == (1, 1, before)
        assert (outlive(f"{line} --yes").code, kept()) == (0, before - 1)


def test_keys_are_made_counted_and_rotated(outlive, url, monkeypatch):
    old, new = generate_key("old"), outlive("keys generate --id new").out.strip()
    with Ledger(url, keys=old, encrypt=True) as ledger:
        ledger.job(lambda: "secret", name="job").run_sync(run_id="r")
    assert outlive("status").code == 0
    assert "missing" in outlive("keys list").out
    assert outlive("runs show r").code == outlive("keys rotate -y").code == 1

    monkeypatch.setenv("OUTLIVE_KEYS", f"{new},{old}")
    assert outlive("keys rotate -y").code == 0
    used = {key["id"]: key["values"] > 0 for key in outlive("keys list --json").json}
    assert used == {"new": True, "old": False}
    monkeypatch.setenv("OUTLIVE_KEYS", new)
    assert outlive("runs show r --json").json["run"]["text"] == "secret"


def test_a_backup_is_a_ledger(outlive, shop, tmp_path):
    shop.echo.run_sync("hi", run_id="r")
    assert outlive(f"backup {tmp_path}/copy.db").code == 0
    assert outlive(f"runs show r --json --url {tmp_path}/copy.db").json["run"]["text"] == "hi"


WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["a2a", "jinja2", "starlette", "uvicorn"]))
import outlive.db.declared
from outlive.cli import main
try:
    from outlive.a2a import OutliveTaskStore
except ImportError as error:
    print(error)
main(["console"])
"""


def test_a_missing_extra_is_needed_only_on_use_and_names_the_command_that_installs_it():
    done = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS], capture_output=True, text=True)
    assert done.returncode == 1
    for said, extra in ((done.stdout, "a2a"), (done.stderr, "console")):
        assert "pip install" in said and f"[{extra}]" in said and "Traceback" not in said
