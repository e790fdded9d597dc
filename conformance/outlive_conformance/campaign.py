"""Several runs seen through a case's kills, and the invariants that hold for all of them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from outlive import Applied, NotApplied, Run, Step, StepKind
from outlive_conformance.child import Agent
from outlive_conformance.errand import Command
from outlive_conformance.jobs import MODEL_STEP
from outlive_conformance.process import Killed
from outlive_conformance.script import Ask
from outlive_conformance.stage import Stage


class Campaign:
    """A child's id is Outlive's to choose, so a run is known by the text of its message."""

    def __init__(self, stage: Stage, agent: Agent, *messages: Ask) -> None:
        self.stage, self.agent = stage, agent
        self.verdicts = 0
        """How many unknown effects a person has settled."""
        self._left: dict[int, dict[str, list[Step]]] = {}
        """By killed process, and then by run id."""
        stage.model.scripts.update({message.text: message for message in messages})

    def drive(self, command: Command, *args: Any, agent: Agent | None = None) -> Any:
        """Give a new process the command, and again after each kill, and after each verdict."""
        stage = self.stage
        while True:
            process = stage.start(agent or self.agent)
            try:
                result = process.call(command, *args)
            except Killed:
                process.end()
                runs = stage.ledger.runs
                self._left[process.number] = {run.id: runs.steps(run.id) for run in runs.list()}
                continue
            process.end()
            if not self._give_verdicts():
                return result

    def set_scene(self, command: Command, *args: Any) -> Any:
        """Give the command to a process that has no crash points."""
        process = self.stage.start(self.agent, spared=True)
        result = process.call(command, *args)
        process.end()
        return result

    def _give_verdicts(self) -> bool:
        """A person asks the bank, if nothing else does, or `reconcile`'s one retry was killed."""
        effects, before = self.stage.ledger.effects, self.verdicts
        for effect in effects.list(state="unknown"):
            found = self.stage.bank.find(effect.key)
            doubts = sum(step.state == "unknown" for step in effects.trail(effect))
            is_spent = doubts == len(self.stage.deaths) == 2 and not found
            if self.agent.settle == "person" or is_spent:
                effects.resolve(effect, Applied(found) if found else NotApplied(), by="bea")
                self.verdicts += 1
        return self.verdicts > before

    def runs_of(self, message: Ask) -> list[Run]:
        return [run for run in self.stage.ledger.runs.list() if message.text in _texts(run)]

    def expect_runs(self, status: str, *messages: Ask, parent: Ask | None = None) -> bool:
        """Each message has one run, which has that status, and that parent."""
        expect, holds = self.stage.expect, True
        parents = [run.id for run in self.runs_of(parent)] if parent else [None]
        for message in messages:
            found = self.runs_of(message)
            holds &= expect(len(found) == 1, f"{message.text!r} was started {len(found)} times.")
            for run in found:
                how = " ".join(str(part) for part in (run.status, run.reason, run.error) if part)
                holds &= expect(run.status == status, f"{message.text!r} is not {status}: {how}")
                expect(run.parent in parents, f"{message.text!r} has the parent {run.parent}.")
        return holds

    def expect_sent(self, due: Sequence[str], *, in_order: bool = True) -> None:
        """The bank has had these requests and no other, each under a key of its own."""
        expect, requests = self.stage.expect, self.stage.bank.requests
        sent = [request.order_id for request in requests]
        for what in Counter(sent) - Counter(due) | Counter(due) - Counter(sent):
            expect(False, f"{what!r} was sent {sent.count(what)} times, not {due.count(what)}.")
        if in_order and sorted(sent) == sorted(due):
            expect(sent == list(due), f"The requests came in the wrong order: {sent}")
        keys = {request.key for request in requests}
        expect(len(keys) == len(requests), "A key was used for two requests.")

    def expect_sound(self) -> None:
        """Nothing that was recorded is lost or paid for again, and the ledger is the bank's."""
        stage, runs = self.stage, self.stage.ledger.runs
        for process, left in self._left.items():
            for id, steps in left.items():
                kept = {(step.seq, step.kind) for step in runs.steps(id)}
                lost = [step for step in steps if (step.seq, step.kind) not in kept]
                stage.expect(not lost, f"Committed steps were lost: {lost}")
                recorded, texts = sum(map(_is_reply, steps)), _texts(runs.get(id))
                later = (c for c in stage.model.calls if c.process > process and c.about in texts)
                again = any(call.round < recorded for call in later)
                stage.expect(not again, "A recorded model reply was asked for again.")
        effects = stage.ledger.effects.list()
        left_open = [e.state.value for e in effects if e.state not in ("completed", "failed")]
        stage.expect(not left_open, f"Effects are left open: {left_open}")
        done = {effect.key for effect in effects if effect.state == "completed"}
        made = {refund.key for refund in stage.bank.refunds}
        stage.expect(made == done, "The ledger and the bank disagree about what was done.")


def _texts(run: Run) -> list[str]:
    """The strings in its input, which each framework stores in a form of its own."""
    left, found = [run.input], []
    while left:
        if isinstance(value := left.pop(), str):
            found.append(value)
        elif isinstance(value, dict | list | tuple):
            left += value.values() if isinstance(value, dict) else value
        elif hasattr(value, "__dict__") and not isinstance(value, type):
            left += [part for name, part in vars(value).items() if not name.startswith("__")]
    return found


def _is_reply(step: Step) -> bool:
    return step.kind is StepKind.MODEL or (step.kind, step.name) == (StepKind.STEP, MODEL_STEP)
