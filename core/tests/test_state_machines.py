"""The effect, run and wait state machines against a simple reference, and against the manual."""

import asyncio
import re
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from outlive import (
    Applied,
    EffectError,
    NotApplied,
    NotRetryable,
    Refused,
    StaleVerdict,
    ThreadWaiting,
    TryAgain,
    WaitClosed,
    WaitFor,
    current_effect,
    current_run,
)
from outlive.base.names import new_id
from outlive.effects import model as effects
from outlive.runs import model as runs

SEEDED = settings(
    max_examples=20,
    stateful_step_count=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.parametrize(("page", "model"), [("effects.md", effects), ("runs.md", runs)])
def test_the_manuals_diagram_is_the_codes_table(page, model):
    text = (Path(__file__).parents[2] / "docs/concepts" / page).read_text()
    drawn = set(re.findall(r"^ +(\w+) --> (\w+)", text, re.MULTILINE))
    assert drawn == {(start, end) for start, ends in model.TRANSITIONS.items() for end in ends}


ANSWERS = {
    "ok": None,
    "busy": TryAgain(),
    "no": Refused(),
    "lost": OSError(),
    "shut": WaitFor("open"),
}


@dataclass
class ReferenceEffect:
    """One intent under `attempts=2`, told as plainly as it can be."""

    enforced: bool
    state: str | None = None
    amount: int = 0
    tries: int = 0
    signalled: bool = False
    keys: int = 0
    sends: list = field(default_factory=list)

    def call(self, amount, answers):
        if self.state in (None, "failed"):
            self.state, self.amount, self.tries, self.keys = "retryable", amount, 0, self.keys + 1
        if amount != self.amount:
            return "IntentConflict"
        for sent, answer in enumerate(answers):
            resend = self.state == "unknown" and self.enforced and sent < 2
            if not (
                resend or self.state == "retryable" or (self.state == "waiting" and self.signalled)
            ):
                break
            self.sends.append(self.keys)
            self.signalled = False
            self.tries += answer != "shut" or resend
            if answer == "ok":
                self.state = "completed"
            elif answer == "lost" or resend:
                self.state = "unknown"
            elif answer == "shut":
                self.state = "waiting"
            else:
                self.state = "retryable" if answer == "busy" and self.tries < 2 else "failed"
        told = {"unknown": "OutcomeUnknown", "failed": "EffectFailed", "waiting": "EffectWaiting"}
        return told.get(self.state, "receipt")


@pytest.mark.slow
def test_effects_follow_the_reference(ledger):
    class Machine(RuleBasedStateMachine):
        @initialize(enforced=st.booleans())
        def declare(self, enforced):
            self.ledger, self.reference = ledger.scoped(new_id()), ReferenceEffect(enforced)
            self.keys, self.answers, self.seen = [], [], []
            window = 3600 if enforced else None

            @self.ledger.effect(intent="pay", attempts=2, backoff=0, idempotent_for=window)
            def pay(amount):
                self.keys.append(current_effect().key)
                if error := ANSWERS[self.answers.pop(0)]:
                    raise error
                return "receipt"

            self.pay = pay

        @rule(
            amount=st.sampled_from([5, 5, 5, 9]),
            answers=st.lists(
                st.sampled_from(["lost", "busy", "no", "shut", "ok"]), min_size=4, max_size=4
            ),
        )
        def call(self, amount, answers):
            self.answers = list(answers)
            try:
                got = self.pay(amount)
            except EffectError as error:
                got = type(error).__name__
            assert got == self.reference.call(amount, answers)
            self.seen += self.ledger.effects.list(state="unknown")

        @rule()
        def signal(self):
            self.ledger.signal("open")
            self.reference.signalled = True

        @precondition(lambda self: self.seen)
        @rule(data=st.data(), applied=st.sampled_from([False, False, True]))
        def resolve(self, data, applied):
            effect, reference = data.draw(st.sampled_from(self.seen[::-1])), self.reference
            verdict = Applied("receipt") if applied else NotApplied()
            if reference.state == "unknown" and effect.attempt == len(reference.sends):
                self.ledger.effects.resolve(effect, verdict, by="ann")
                reference.state, reference.tries = "completed" if applied else "retryable", 0
            else:
                with pytest.raises(StaleVerdict):
                    self.ledger.effects.resolve(effect, verdict, by="ann")

        @invariant()
        def agrees(self):
            stored = [effect.state for effect in self.ledger.effects.list()]
            assert stored == [self.reference.state] * bool(self.reference.state)
            numbered = {key: number for number, key in enumerate(dict.fromkeys(self.keys), 1)}
            assert [numbered[key] for key in self.keys] == self.reference.sends

    run_state_machine_as_test(Machine, settings=SEEDED)


@dataclass
class ReferenceRun:
    id: str
    kind: str
    status: str = "queued"
    started: bool = False
    answer: str | None = None
    open: bool = False

    def execute(self):
        """A "flaky" run raises the first time. One that "asks" ends once it has its answer."""
        if self.kind == "flaky" and not self.started:
            self.status = "failed"
        elif self.kind == "asks" and self.answer is None:
            self.status, self.open = "waiting", True
        else:
            self.status = "completed"
        self.started = True


@pytest.mark.slow
def test_runs_and_waits_on_one_thread_follow_the_reference(ledger):
    class Machine(RuleBasedStateMachine):
        @initialize(on_waiting=st.sampled_from(["refuse", "queue", "supersede"]))
        def declare(self, on_waiting):
            self.ledger, self.on_waiting, self.runs = ledger.scoped(new_id()), on_waiting, []

            @self.ledger.job(name=new_id(), on_waiting=on_waiting)
            def work(kind):
                if kind == "flaky" and current_run().attempt == 1:
                    raise RuntimeError
                return current_run().ask("well?") if kind == "asks" else None

            self.job = work

        @property
        def holder(self):
            return next((run for run in self.runs if run.status in ("queued", "waiting")), None)

        def add(self, kind):
            self.runs.append(ReferenceRun(f"r{len(self.runs):02}", kind))
            return self.runs[-1].id

        @rule(kind=st.sampled_from(["asks", "flaky", "plain"]))
        def enqueue(self, kind):
            self.job.enqueue_sync(kind, thread="t", run_id=self.add(kind))

        @precondition(lambda self: self.holder is None or self.holder.status == "waiting")
        @rule(kind=st.sampled_from(["asks", "plain"]))
        def send(self, kind):
            holder = self.holder
            if holder and self.on_waiting == "refuse":
                with pytest.raises(ThreadWaiting):
                    self.job.run_sync(kind, thread="t")
                return
            if holder and self.on_waiting == "supersede":
                if any(run.status == "queued" for run in self.runs):
                    return  # the caller would first give their own callers a second
                holder.status, holder.open = "cancelled", False
            self.job.run_sync(kind, thread="t", run_id=self.add(kind))
            if self.holder is self.runs[-1]:
                self.holder.execute()

        @rule()
        def work(self):
            asyncio.run(self.ledger.worker(self.job).run(until_idle=True))
            while self.holder and self.holder.status == "queued":
                self.holder.execute()

        @precondition(lambda self: self.runs)
        @rule(data=st.data())
        def cancel(self, data):
            run = data.draw(st.sampled_from(self.runs))
            self.ledger.runs.cancel(run.id)
            if run.status in ("queued", "waiting"):
                run.status, run.open = "cancelled", False

        @precondition(lambda self: self.runs)
        @rule(data=st.data())
        def retry(self, data):
            run = data.draw(st.sampled_from(self.runs[::-1]))
            later = self.runs[self.runs.index(run) + 1 :]
            moved_on = any(other.started or other.status == "queued" for other in later)
            if run.status in ("completed", "cancelled") or (run.status == "failed" and moved_on):
                with pytest.raises(NotRetryable):
                    self.ledger.runs.retry(run.id)
            else:
                self.ledger.runs.retry(run.id)
                run.status = "queued" if run.status == "failed" else run.status

        @precondition(lambda self: any(run.kind == "asks" and run.started for run in self.runs))
        @rule(data=st.data(), answer=st.sampled_from(["yes", "no"]))
        def answer(self, data, answer):
            asked = [run for run in self.runs if run.kind == "asks" and run.started]
            run = data.draw(st.sampled_from(asked[::-1]))
            (wait,) = self.ledger.waits.list(run_id=run.id)
            if run.open:
                run.answer, run.open, run.status = answer, False, "queued"
            if run.answer == answer:
                self.ledger.waits.answer(wait, answer, by="ann")
            else:
                with pytest.raises(WaitClosed):
                    self.ledger.waits.answer(wait, answer, by="ann")

        @invariant()
        def agrees(self):
            assert [(run.id, run.status, run.output) for run in self.ledger.runs.list()] == [
                (run.id, run.status, run.answer if run.status == "completed" else None)
                for run in self.runs
            ]
            still_open = [wait.run_id for wait in self.ledger.waits.list(status="open")]
            assert still_open == [run.id for run in self.runs if run.open]

    run_state_machine_as_test(Machine, settings=SEEDED)
