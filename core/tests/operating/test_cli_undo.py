"""Undoing from the command line, which has none of the application's code. On both databases."""

import pytest

from outlive import Applied, Refused
from outlive.operating.doctor import examine
from outlive.operating.overview import concerns

pytestmark = pytest.mark.slow


def said(ledger):
    return [one.describe() for one in concerns(ledger)]


def test_an_undo_is_left_to_a_worker_and_says_so(outlive, agency, ledger, age):
    agency.trip.run_sync(["flight", "hotel"], run_id="trip")
    asked = outlive("runs undo trip --by ann").has(
        "book pending book:hotel hotel",
        "mail left standing trip",
        "0 undone, 2 pending, 1 left standing.",
        "a worker has yet to do it, and none that is alive can",
    )
    assert (asked.code, agency.cancelled) == (0, [])
    undo = outlive("runs undo trip --json").json["run"]["id"]
    assert said(ledger) == ["1 undo of trip that no live worker serves"]
    outlive("runs show trip").has(f"0 of 3 effects taken back; run {undo} is queued (unserved)")

    agency.work()
    assert (agency.cancelled, said(ledger)) == (["hotel", "flight"], [])
    hotel = f"book {ledger.effects.list(run_id='hotel')[0].id[:12]}"
    outlive("runs show hotel").has(
        "1 of 1 effect taken back", f"{hotel} being undone (by ann)", f"{hotel} undone"
    )
    outlive(f"runs show {undo}").has(
        "Agent undo of trip", "Undoes run trip", "undo run trip, asked for by ann", "takes back "
    )
    back = ledger.effects.list(name="undo book")[0]
    outlive("effects list").has(
        f"{back.undoes[:12]} book completed (undone)",
        f"its undo is {back.id[:12]}",
        f"undoes {back.undoes[:12]}",
    )
    outlive(f"effects show {back.id}").has(f"Undoes {back.undoes}")
    outlive(f"effects show {back.undoes}").has(f"Undo {back.id} (completed)")
    assert outlive(f"effects show {back.undoes} --json").json["undo"]["id"] == back.id
    for refused in (f"runs undo {undo}", f"effects undo {back.id}", "runs undo none"):
        assert outlive(refused).code == 1

    age(7200)
    ledger.prune(older_than=3600)
    assert "Undo" not in outlive("runs show trip").has("erased or pruned", "(removed) part").out


def test_an_undo_that_waits_or_fails_needs_a_person_until_it_is_done(outlive, agency, ledger):
    agency.trip.run_sync(["flight", "hotel"], run_id="trip")
    agency.trouble.update(hotel=TimeoutError(), flight=Refused("Too late."))
    ledger.runs.undo("trip", by="ann")
    assert "1 undo of trip waiting for an unknown effect to be settled" in said(ledger)
    outlive("runs undo trip").has("waits for an unknown effect")
    outlive("effects list").has("completed (being undone)")
    assert [one.level for one in examine(ledger) if one.check == "integrity"] == ["ok"]

    ledger.effects.resolve(ledger.effects.list(state="unknown")[0], Applied(), by="ann")
    agency.work()
    checked = outlive("status --check").has("failed: 1 undo of trip that failed in the last day")
    assert checked.code == 3
    outlive(checked.lines[-1].removeprefix("outlive ")).has("undo of trip failed (error)")
    outlive("effects list").has("completed (not undone)")

    outlive("runs undo trip").has("1 undone, 1 pending, 1 left standing.")
    agency.work()
    assert (agency.cancelled, said(ledger)) == (["flight"], [])


def test_one_effect_is_undone_unless_it_has_no_undo(outlive, agency, ledger):
    agency.book("bus")
    agency.trip.run_sync([])
    bus, mail = ledger.effects.list()
    standing = outlive(f"effects undo {mail.id[:12]}").has("left standing has no undo=")
    assert standing.code == 1
    assert outlive(f"effects undo {bus.id[:12]} --by ann").has("the code of book.").code == 0
    assert said(ledger) == ["1 undo of book that no live worker serves"]
    agency.work()
    begun, done = ledger.effects.trail(bus)[-2:]
    assert (begun.why, begun.by, done.why) == ("being undone", "ann", "undone")
    assert agency.cancelled == ["bus"]
    outlive(f"effects undo {bus.id}").has("1 undone, 0 pending", "has ended")
    assert agency.cancelled == ["bus"]
