import pytest

from outlive import PlanError, current_run
from outlive.kernel import plan_tools as tools


def test_finished_steps_are_not_done_again_and_changes_are_not_applied_twice(ledger):
    done, briefings = [], []

    def act(name):
        if name == "ship" and current_run().attempt == 1:
            raise RuntimeError
        done.append(name)
        return name.upper()

    @ledger.job
    def work():
        plan = current_run().plan
        briefings.append(plan.briefing())
        plan.set("Send it", ["pack"])
        plan.set("Send it", ["pack", {"id": "ship", "depends_on": ["pack"]}])
        return [plan.do(step, act, step) for step in ("pack", "ship")]

    with pytest.raises(RuntimeError):
        work.run_sync(run_id="r")
    stored = ledger.runs.get("r").plan
    assert [(s.id, s.status) for s in stored.steps] == [("pack", "done"), ("ship", "started")]
    run = work.resume_sync("r")
    assert (run.output, done, run.plan.remaining) == (["PACK", "SHIP"], ["pack", "ship"], ())
    assert briefings[0] is None
    assert "[done] pack" in briefings[1]
    assert len([step for step in ledger.runs.steps("r") if step.name == "set"]) == 2


def test_a_step_waits_for_its_dependencies_and_inputs(ledger):
    @ledger.job
    def work():
        plan = current_run().plan
        plan.set("Pay", ["check", {"id": "pay", "depends_on": ["check"], "requires": ["iban"]}])
        with pytest.raises(PlanError, match="wait for: check"):
            plan.mark("pay", "started")
        plan.mark("check", "done")
        with pytest.raises(PlanError, match="iban"):
            plan.mark("pay", "started")
        plan.provide(iban="DE02")
        plan.mark("pay", "started")
        with pytest.raises(PlanError, match="not done again"):
            plan.mark("check", "started")
        plan.set("Pay", ["pay"])

    plan = work.run_sync().plan
    assert [(s.id, s.status) for s in plan.steps] == [("check", "done"), ("pay", "started")]
    assert plan.inputs == {"iban": "DE02"}


@pytest.mark.parametrize(
    "steps",
    [
        "one",
        ["a", "a"],
        [{"id": "a", "depends_on": ["b"]}],
        [{"id": "a", "depends_on": ["b"]}, {"id": "b", "depends_on": ["a"]}],
        [{"id": "a", "after": ["b"]}],
    ],
)
def test_a_plan_that_makes_no_sense_is_refused(sqlite_ledger, steps):
    job = sqlite_ledger.job(lambda: current_run().plan.set("Do it", steps), name="job")
    with pytest.raises(PlanError):
        job.run_sync(run_id="r")
    assert sqlite_ledger.runs.get("r").plan is None


async def test_the_models_tools_tell_it_what_was_wrong(sqlite_ledger):
    @sqlite_ledger.job
    async def work():
        assert await tools.show_plan() == "There is no plan yet."
        await tools.set_plan("Help", [tools.Step(id="look", description="Look it up")])
        await tools.update_plan_step("look", "done", "found")
        return await tools.update_plan_step("lok", "done"), await tools.show_plan()

    refusal, shown = (await work.run()).output
    assert "Its steps are: look" in refusal
    assert shown == "Objective: Help\n- [done] look: Look it up (result: found)"
