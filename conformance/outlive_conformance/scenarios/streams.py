"""Those who watch a run see it through a kill."""

from concurrent.futures import ThreadPoolExecutor

from outlive import StepKind
from outlive_conformance import child
from outlive_conformance.child import Agent, App
from outlive_conformance.errand import Errand
from outlive_conformance.points import Event
from outlive_conformance.scenario import scenario
from outlive_conformance.script import FINISHED, ask, refund
from outlive_conformance.stage import Stage

ONE = ask("Refund order 17", refund("17"))


def _follow(app: App, after: int) -> list[int]:
    return [step.seq for step in app.ledger.runs.follow(ONE.run_id, after=after)]


def _start_following(app: App) -> None:
    """Returns once it has the first step, so that the rest are followed as they come."""
    steps = iter(app.ledger.runs.follow(ONE.run_id))
    first = next(steps)
    reading = ThreadPoolExecutor(1).submit(lambda: [step.seq for step in (first, *steps)])
    vars(app)["following"] = reading


def _followed(app: App) -> list[int]:
    return list(vars(app)["following"].result())


def _streamed(app: App) -> list[str]:
    return app.streamed


@scenario("P1", "P2", "P4", kills=["after-effect-1"], sweep="after-commit")
def streamed(stage: Stage) -> None:
    """A stream is killed and sent again: one refund, and a follower sees each step once."""
    follower, commits = stage.start(Agent(), spared=True), list[Event]()

    def follow_once_accepted(event: Event) -> None:
        if event.is_at("after", "commit"):
            commits.append(event)
            if commits[0] is event:
                follower.call(_start_following)

    stage.service.hooks.append(follow_once_accepted)
    errand = Errand(stage, Agent(), ONE)
    errand.drive(child.stream, child.stream)
    errand.expect_finished()
    if errand.model_calls[-1].process == errand.process.number:
        heard = any(FINISHED in event for event in errand.process.call(_streamed))
        stage.expect(heard, "The stream did not carry the model's reply.")

    steps, seen = stage.ledger.runs.steps(ONE.run_id), follower.call(_followed)
    due = [step.seq for step in steps if step.kind is not StepKind.NOTE]
    if any(step.seq == seen[-1] and step.name == "waiting" for step in steps):
        seen += follower.call(_follow, seen[-1])  # two kills can park a run, which ends a follow
    stage.expect(seen == due, f"The follower saw the steps {seen}, not {due}.")
    middle = len(due) // 2
    rest = follower.call(_follow, due[middle])
    stage.expect(rest == due[middle + 1 :], f"After step {due[middle]}, a follower saw {rest}.")
