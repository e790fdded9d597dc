"""What the command line shows of children, on both databases."""

import pytest

from outlive import Budget, EffectFailed, StepKind, current_run
from outlive.adapter import ModelUsage, current_attempt
from outlive.base import flow
from outlive.operating.doctor import examine
from outlive.operating.overview import concerns
from outlive.runs.tables import runs

pytestmark = pytest.mark.slow


def integrity(ledger):
    return [one.text for one in examine(ledger) if one.check == "integrity" and one.level != "ok"]


def test_a_parked_parent_shows_its_children_and_what_they_wait_for(outlive, agency, ledger):
    (wait,) = agency.trip.run_sync(["hotel", "ask"], run_id="trip").waits
    outlive("runs show trip").has(
        "Status waiting (child)",
        "Children: 1 waiting, 1 completed",
        "ask part waiting (question)",
        f"{wait.id[:12]} question ask in ",
        "child part hotel started",
        "child part completed",
        "status waiting (child)",
    )
    outlive("runs show ask").has("Parent trip")
    listed = outlive("runs list --parent trip --json").json["items"]
    assert [run["id"] for run in listed] == ["ask", "hotel"]
    assert outlive("runs list --parent trap").code == 1

    def change(run_id, **columns):
        changed = runs.update().where(runs.c.id == run_id).values(**columns)
        flow.run(ledger._store.write(lambda tx: tx.execute(changed)))

    change("trip", due_at=None)  # as it is when a worker serves the child
    assert integrity(ledger) == []
    change("ask", status="cancelled")
    assert integrity(ledger) == ["Waiting runs that wait for nothing: 1, such as trip."]


def test_a_childs_failure_reads_as_its_error_and_its_id_stays_text(outlive, agency):
    with pytest.raises(EffectFailed):
        agency.trip.run_sync(["[red]x\x1b[2J", "sold out"], run_id="trip")
    shown = outlive("runs show trip").has("child part error: ", "sold out part failed (error)")
    assert shown.out.count(r"[red]x\x1b[2J") == 2 and "\x1b" not in shown.out


def test_many_children_are_counted_and_those_that_matter_are_listed(outlive, ledger):
    leaf = ledger.job(lambda: None, name="leaf")

    @ledger.job
    def fan():
        children = [current_run().start(leaf, run_id=f"c{n}", detached=True) for n in range(23)]
        children[-1].result()
        current_run().step("the end of it", lambda: "a step of its own")

    fan.run_sync(run_id="fan")
    shown = outlive("runs show fan").has(
        "Children: 22 queued, 1 completed",
        "c0 leaf queued (unserved) detached",
        "And 3 more",
        "and 14 more starts and ends",
        "step the end of it: a step of its own",
    )
    assert "c22" not in shown.out
    outlive("runs show fan --full").has("child leaf c22 started")
    children = outlive("runs show fan --json").json["circumstances"]["children"]
    assert (sum(children["counts"].values()), len(children["listed"])) == (23, 20)


def test_children_that_their_parent_will_execute_need_no_worker(ledger):
    leaf = ledger.job(lambda: None, name="leaf")

    @ledger.job
    def fan():
        current_run().start(leaf, detached=True)
        children = [current_run().start(leaf) for _ in range(2)]
        found = current_run().step("look", lambda: [one.count for one in concerns(ledger)])
        list(current_run().as_completed(children))
        return found

    assert fan.run_sync().output == [1]


def test_usage_and_a_budget_add_up_over_the_tree(outlive, ledger):
    def think(number):
        used = ModelUsage("m", 1000, 200, cached_tokens=600, reasoning_tokens=50)
        current_attempt().record(f"reply {number}", "", kind=StepKind.MODEL, name="m", usage=used)

    thinker = ledger.job(think)

    @ledger.job(budget=Budget(tokens=2000, amount="2.50"), deadline=600)
    def lead():
        think(0)
        ledger.usage.charge("sms", "0.25")
        for child in current_run().as_completed([current_run().start(thinker, 1, run_id="a")]):
            child.wait()
        current_run().start(thinker, 2)

    lead.run_sync(run_id="lead")
    outlive("runs show lead").has(
        "Status failed (budget)",
        "UTC, in 9m",
        "Budget 2,400 of 2,000 tokens; 0.25 of 2.5 in charges",
        "Usage 2 model calls, 2,000 tokens in (1,200 cached), 400 out (100 reasoning), 0.25 in "
        "charges, with its children",
        "child think a (the next to end)",
        "status failed (budget): Its budget of 2,000 tokens is used up",
    )
    outlive("runs show a").has("2,400 of 2,000 tokens (of run lead)")
    outlive("usage --run lead").has("Input tokens 2,000", "cached 1,200", "reasoning 100")
    assert outlive("usage --run lead --no-children --json").json["cached_tokens"] == 600
    assert outlive("usage --no-children").code == 1
