"""What was learned outlives the run, the thread and the framework."""

from outlive_conformance import child, harnesses
from outlive_conformance.child import Agent
from outlive_conformance.errand import Errand, kill_first_attempt, results_shown
from outlive_conformance.process import Process
from outlive_conformance.scenario import scenario
from outlive_conformance.script import ask
from outlive_conformance.stage import Stage

AGENT = Agent(memory=True)
PREFERENCE = "Prefers short replies in Portuguese"
TELL = ask("Keep it short", ("store_memory", {"text": PREFERENCE, "category": "", "ref": ""}))


def _recalls(stage: Stage, process: Process, user: str = "ann", tenant: str = "default") -> bool:
    """Whether the preference reaches the model on a new thread."""
    name = f"recall-{len(stage.model.calls)}"
    use = "recall_memories", {"query": "how does she like replies?"}
    question = ask(name, use, thread=name, run_id=name, user=user, tenant=tenant)
    outcome = process.call(child.send, question)
    stage.expect(outcome.status == "completed", f"A run that recalls is {outcome}.")
    return any(PREFERENCE in result for result in results_shown(stage.model.calls[-1]))


@scenario("P1", "P6", kills=["before-model-2"])
def memory_is_shared(stage: Stage) -> None:
    """Stored before a kill, a preference is recalled in every framework, for its user alone."""
    kill_first_attempt(stage, AGENT, TELL)
    process = stage.start(AGENT)
    stage.expect(_recalls(stage, process), "It is not recalled in a new thread.")
    stage.expect(not _recalls(stage, process, user="bob"), "Another user sees it.")
    stage.expect(not _recalls(stage, process, tenant="acme"), "Another tenant sees it.")
    for other in harnesses.installed():
        if other != stage.framework:
            elsewhere = stage.start(AGENT, framework=other)
            stage.expect(_recalls(stage, elsewhere), f"It is not recalled through {other}.")


@scenario("P1", "P6", kills=["before-model-2"], sweep=True)
def remembered_once(stage: Stage) -> None:
    """A run that is replayed stores its memory once."""
    errand = Errand(stage, AGENT, TELL)
    errand.drive()
    errand.expect_finished()
    stored = [memory.text for memory in stage.ledger.memory.list(user=TELL.user)]
    stage.expect(stored == [PREFERENCE], f"The memories are: {stored}")
