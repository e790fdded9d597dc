"""One message seen through a case's kills, and the invariants that hold when it has finished."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

from outlive import Effect, Ledger, NotApplied, NotFound, Step, StepKind
from outlive_conformance import child
from outlive_conformance.child import Agent
from outlive_conformance.points import MOVES_EFFECT, STARTS_EFFECT
from outlive_conformance.process import Killed, Process
from outlive_conformance.protocol import Message, Outcome
from outlive_conformance.script import Ask, ModelCall
from outlive_conformance.stage import Stage

Command: TypeAlias = Callable[..., Any]


class _Left(NamedTuple):
    """What a killed process left in the ledger."""

    process: int
    steps: list[Step]


class Errand:
    process: Process
    """The latest process that drove the run."""
    outcome: Outcome

    def __init__(self, stage: Stage, agent: Agent, message: Ask) -> None:
        self.stage, self.agent, self.message = stage, agent, message
        self._left: list[_Left] = []
        self._acknowledged = False
        stage.model.scripts[message.text] = message

    @property
    def ledger(self) -> Ledger:
        return self.stage.ledger.scoped(self.message.tenant)

    def drive(
        self, first: Command = child.send, restart: Command = child.resume, *args: Any
    ) -> Outcome:
        """Give a new process the `first` command, and after each kill give another `restart`."""
        command = first
        while True:
            self.process = self.stage.start(self.agent)
            try:
                outcome: Outcome = self.process.call(command, self.message, *args)
            except Killed:
                self.process.end()
                command = restart if self._survived() else first
                continue
            if outcome.reason != "unknown" or not self._clear_killed_retry():
                self.outcome = outcome
                return outcome
            command = restart

    def _clear_killed_retry(self) -> bool:
        """`reconcile` earns one retry. If a kill kept that from the bank too, a person says so."""
        if self.agent.settle != "reconcile" or len(self.stage.deaths) < 2:
            return False
        effects = self.ledger.effects
        parked = [
            effect
            for effect in self.unknown()
            if sum(step.state == "unknown" for step in effects.trail(effect)) == 2
            and not self.stage.bank.find(effect.key)
        ]
        for effect in parked:
            effects.resolve(effect, NotApplied(), by="bea")
        return bool(parked)

    def _survived(self) -> bool:
        """Whether there is a run to continue, after a kill."""
        if self.stage.site is None:
            return True
        passed = [e for e in self.stage.service.events if e.process == self.process.number]
        self._acknowledged |= any(e.when == "after" or e.what != "commit" for e in passed)
        try:
            self._left.append(_Left(self.process.number, self._steps()))
        except NotFound:
            self.stage.expect(not self._acknowledged, "The run was accepted, and then lost.")
            return False
        return True

    def _steps(self) -> list[Step]:
        return self.ledger.runs.steps(self.message.run_id)

    @property
    def model_calls(self) -> list[ModelCall]:
        return [call for call in self.stage.model.calls if call.about == self.message.text]

    def history(self) -> list[Message]:
        said: list[Message] = self.process.call(
            child.history, self.message.thread, self.message.user
        )
        return said

    def unknown(self) -> Sequence[Effect]:
        return self.ledger.effects.list(state="unknown")

    def expect_finished(self, refunds: int = 1) -> None:
        """The run completed, with that many refunds for each order and a whole history."""
        stage, outcome = self.stage, self.outcome
        for order in self.message.orders:
            expect_refunds(stage, order, refunds)
        if stage.expect(outcome.status == "completed", f"The run did not finish: {outcome}"):
            for made in stage.bank.refunds if refunds else ():
                told = made.order_id not in self.message.orders or made.receipt in str(outcome.text)
                stage.expect(told, f"The model never heard of a refund of order {made.order_id}.")
        self._expect_whole_history()
        self._expect_no_reply_twice()
        if stage.site is not None:
            self._expect_nothing_lost()
            self._expect_doubt_only_in_the_span()

    def _expect_whole_history(self) -> None:
        expect, said = self.stage.expect, self.history()
        copies = [i for i, m in enumerate(said) if m.role == "user" and m.text == self.message.text]
        if not expect(len(copies) == 1, f"The history has the message {len(copies)} times."):
            return
        expect_answered(self.stage, said)
        replies = [m for m in said[copies[0] :] if m.role == "model"]
        latest = {call.round: call.reply for call in self.model_calls}
        expect(
            [_gist(reply) for reply in replies] == [_gist(latest[n]) for n in sorted(latest)],
            f"The history does not hold the model's replies, once each and in order: {replies}",
        )

    def _expect_no_reply_twice(self) -> None:
        """A reply counts as recorded once it is in the journal, or has been acted on."""
        calls = self.model_calls
        again = [b for a, b in pairwise(calls) if b.round < a.round]
        for left in self._left:
            recorded = sum(step.kind is StepKind.MODEL for step in left.steps)
            again += [c for c in calls if c.process > left.process and c.round < recorded]
        notes = {request.note for request in self.stage.bank.requests}
        for position, call in enumerate(calls):
            acted_on = any(use.args.get("note") in notes for use in call.reply.calls)
            repeats = [later for later in calls[position + 1 :] if later.round == call.round]
            again += [later for later in repeats if acted_on or later.process == call.process]
        self.stage.expect(not again, "A recorded model reply was asked for again.")

    def _expect_nothing_lost(self) -> None:
        expect, steps = self.stage.expect, self._steps()
        probed = any(event.what == "commit" for event in self.stage.service.events)
        expect(
            probed, "The suite saw no commit, so it cannot kill at one. Its probes need mending."
        )
        for left in self._left:
            kept = {(step.seq, step.kind) for step in steps}
            lost = [step for step in left.steps if (step.seq, step.kind) not in kept]
            expect(not lost, f"Committed steps were lost: {lost}")
        run = self.ledger.runs.get(self.message.run_id)
        expect(run.status == "completed", f"The ledger shows the run as {run.status}.")
        replies, due = sum(s.kind is StepKind.MODEL for s in steps), len(self.message.rounds) + 1
        expect(replies == due, f"The journal has {replies} model replies, not {due}.")
        effects = self.ledger.effects.list()
        done = {effect.key for effect in effects if effect.state == "completed"}
        expect(len(done) == len(effects), f"Effects are left open: {[e.state for e in effects]}")
        made = {refund.key for refund in self.stage.bank.refunds}
        expect(made == done, "The ledger and the bank disagree about which refunds were made.")

    def _expect_doubt_only_in_the_span(self) -> None:
        """Another thread's commit may be under way at the kill, so some points prove nothing."""
        if not len(self.stage.kills) == len(self.stage.deaths) == 1:
            return
        death, effects = self.stage.deaths[0], self.ledger.effects
        passed = [e for e in self.stage.service.events if e.process == death.process]
        begun, ended = Counter[str](), Counter[str]()
        for event in passed:
            if event.when == "after":
                ended.update(event.writes)
            elif event is not death:
                begun.update(event.writes)
        states = {step.state.value for effect in effects.list() for step in effects.trail(effect)}
        doubted = "unknown" in states
        # An effect that has waited starts again by an update, which looks like its end.
        if begun[STARTS_EFFECT] <= ended[MOVES_EFFECT] and "waiting" not in states:
            self.stage.expect(not doubted, "A kill outside any effect's span left one unknown.")
        if sum(event.is_at("before", "effect") for event in passed) > begun[MOVES_EFFECT]:
            self.stage.expect(doubted, "An effect that never reported back was never unknown.")


def _gist(reply: Message) -> tuple[str, list[str]]:
    return reply.text, [call.id for call in reply.calls]


def expect_refunds(stage: Stage, order: str, count: int = 1) -> None:
    made = sum(refund.order_id == order for refund in stage.bank.refunds)
    stage.expect(made == count, f"Order {order} was refunded {made} times.")


def expect_answered(stage: Stage, said: Sequence[Message]) -> None:
    """Each tool call has one result, and each result a call."""
    calls = Counter(call.id for message in said for call in message.calls)
    results = Counter(str(message.answers) for message in said if message.role == "tool")
    stage.expect(not calls - results, "The history has a tool call with no result.")
    stage.expect(not results - calls, "The history has a result twice, or with no call.")


def results_shown(call: ModelCall) -> list[str]:
    return [message.text for message in call.shown if message.role == "tool"]


def race(stage: Stage, agent: Agent, rivals: int, command: Command, *args: Any) -> list[Any]:
    """The results of one command that several new processes begin at the same moment."""
    processes = [stage.start(agent) for _ in range(rivals)]
    for step, given in ((child.ready, ()), (command, args)):
        for process in processes:
            process.begin(step, *given)
        results = [process.finish() for process in processes]
    return results


def kill_first_attempt(stage: Stage, agent: Agent, message: Ask) -> None:
    """Send the message in a process that dies at the case's crash point."""
    victim = stage.start(agent)
    try:
        outcome = victim.call(child.send, message)
    except Killed:
        return victim.end()
    raise AssertionError(f"The process did not reach its crash point. The run is {outcome}.")
