"""Previews of an undo, what a scoped ledger is shown, and decisions from the command line."""

import contextlib
import getpass

import pytest

from outlive import Ledger, UsageError, current_run
from outlive.base import flow
from outlive.operating import steering
from outlive.operating.overview import known_handlers, live_workers, overview, tenants
from outlive.operating.timeline import timeline
from outlive.operating.undos import preview
from outlive.worker.duties import duties
from outlive.worker.presence import Presence


@contextlib.contextmanager
def alive(ledger, *agents):
    """A worker that has announced itself, and takes nothing."""
    presence = Presence(ledger._store)
    flow.run(presence.announce(duties(ledger, agents).values(), lambda: True))
    yield
    flow.run(presence.withdraw())


def booked(effects):
    return [effect.args.get("what", effect.name) for effect in effects]


def test_an_undo_does_what_its_preview_showed_or_nothing(ledger, agency):
    run = agency.trip.run_sync(["flight", "ask", "hotel"], run_id="trip")
    early = preview(ledger, run_id="trip")
    assert (booked(early.taken_back), booked(early.standing)) == (["flight"], ["mail"])
    assert (early.cancels, early.served, early.refusal) == (("trip", "ask"), True, None)

    ledger.waits.answer(run.waits[0], "this", by="uma")
    agency.work()
    with pytest.raises(steering.StalePreview):
        steering.undo(ledger, run_id="trip", by="ann", token=early.token)
    assert not ledger.runs.get("trip").undone

    shown = preview(ledger, run_id="trip")
    with alive(ledger, agency.trip):
        asked = steering.undo(ledger, run_id="trip", by="ann", token=shown.token)
    assert (booked(asked.pending), agency.cancelled) == (["hotel", "flight"], [])
    agency.work()
    assert agency.cancelled == booked(shown.taken_back) == ["hotel", "flight"]
    assert booked(preview(ledger, run_id="trip").already_undone) == agency.cancelled
    assert "itself an undo" in preview(ledger, run_id=asked.run.id).refusal


def test_an_effect_that_cannot_be_undone_is_refused(ledger, agency):
    with pytest.raises(Exception, match="none left"):
        agency.trip.run_sync(["flight", "sold out"], run_id="trip")
    mail, flight, sold_out = ledger.effects.list()
    assert booked(steering.undo(ledger, effect_id=flight.id, by="ann").undone) == ["flight"]
    for effect, why in (mail, "no undo="), (sold_out, "did not happen"), (flight, "already"):
        with pytest.raises(UsageError, match=why):
            steering.undo(ledger, effect_id=effect.id, by="bob")
    assert [one.by for one in ledger.decisions.list()] == ["ann"]


def test_a_preview_counts_doubt_and_an_undo_that_only_a_worker_has(ledger, url, shop):
    shop.refund.run_sync("a", run_id="r")
    before = preview(ledger, run_id="r")
    assert (booked(before.standing), before.in_doubt) == (["pay_back"], ())
    with Ledger(url) as deployed:
        deployed.effect(name="pay_back", undo=print)(lambda order: None)
        with alive(deployed, deployed.job(print, name="refund")):
            after = preview(ledger, run_id="r")
    assert (after.standing, booked(after.in_doubt)) == ((), ["pay_back"])


def test_a_scoped_ledger_shows_no_worker_or_agent_of_another_tenant(ledger, outlive):
    acme, globex = ledger.scoped("acme"), ledger.scoped("globex")
    ours, timed, theirs = (ledger.job(str, name=name) for name in ("ours", "timed", "secret"))
    ours.run_sync(tenant="acme")
    timed.schedule(name="daily", every=86400, tenant="acme")
    theirs.run_sync(tenant="globex")
    ledger.on("wait.opened", name="tell")(lambda notice: None)
    with (
        alive(ledger, ours, timed, theirs),
        alive(globex, globex.job(str, name="ours")),
        alive(acme, acme.job(str, name="new")),
    ):
        served = {tuple(agent.split()[0] for agent in one.serves) for one in live_workers(acme)}
        assert {("ours", "tell", "timed"), ("new", "tell")} <= served
        assert not any("ours" in one and "timed" not in one for one in served)
        assert overview(acme).workers == tuple(live_workers(acme))
        assert [one.served for one in known_handlers(acme)] == [True]
        assert "secret" not in outlive("status --tenant acme").out
        assert "secret" in outlive("status").out
    assert tenants(acme) == ["acme"]


def test_a_timeline_leaves_out_what_its_run_did_in_another_tenant(ledger):
    other = ledger.scoped("other")
    send = other.effect(name="secret")(lambda: None)
    child = other.job(lambda _: current_run().ask("secret"), name="child")

    @ledger.job
    def parent(_):
        send()
        current_run().start(child, run_id="secret").result()

    parent.run_sync(run_id="p")
    story = timeline(ledger, "p")
    assert (story.effects, story.run.waits, story.circumstances.children.total) == ((), (), 0)
    assert not any(entry.run_id for one in story.stretches for entry in one.entries)


def test_commands_act_on_several_runs_and_say_who_came_first(outlive, shop, monkeypatch):
    for id in "ab":
        with pytest.raises(RuntimeError):
            shop.flaky.run_sync(run_id=id)
    shop.echo.schedule(name="daily", every=86400)
    retried = outlive("runs retry a none b --by ann").has("Run a is queued", "Run b is queued")
    assert (retried.code, "no run 'none'" in retried.err) == (1, True)
    for line, code, first in [
        ("runs retry a", 1, "ann retried run a at 2"),
        ("runs cancel a b", 0, None),
        ("runs cancel b", 0, "bob cancelled run b"),
        ("runs undo a --dry-run", 0, None),
        ("runs undo a", 0, None),
        ("runs undo a", 0, "bob asked to undo run a"),
        ("schedules pause daily", 0, None),
        ("schedules pause daily", 0, "bob paused"),
        ("schedules resume daily", 0, None),
        ("schedules resume daily", 0, "bob resumed"),
    ]:
        result = outlive(f"{line} --by bob")
        assert (result.code, first in result.err if first else not result.err) == (code, True), line
    outlive("runs show a").has("decision ann retried run a", "decision bob cancelled run a")
    outlive("audit --by ann --run b").has("ann run.retry retried run b b")
    page = outlive("audit --action run.cancel --limit 1 --json").json
    rest = outlive(f"audit --action run.cancel --json --after '{page['cursor']}'").json
    assert [one["subject"] for one in page["items"] + rest["items"]] == ["b", "a"]

    monkeypatch.setattr(getpass, "getuser", lambda: {}["uid"])
    shop.ask.run_sync(run_id="c")
    for line in ("runs cancel c", "signal paid", "prune --older-than 9d -y", "erase --user u -y"):
        assert outlive(line).code == 0
    assert [":" in one["by"] for one in outlive("audit --limit 4 --json").json["items"]] == [
        True
    ] * 4
