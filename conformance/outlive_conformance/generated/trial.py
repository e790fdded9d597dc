"""One case, seen through to its end by a person who answers truthfully and resumes what fails."""

import itertools
import multiprocessing
import os
import signal
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from outlive import Applied, Durable, Ledger, NotApplied, Run, Wait, WaitKind
from outlive_conformance import harnesses, probes
from outlive_conformance.generated import forms, oracle
from outlive_conformance.generated.grammar import Case
from outlive_conformance.generated.interpreter import PASSING, Interpreter, answer_to
from outlive_conformance.generated.world import World
from outlive_conformance.points import PATIENCE
from outlive_conformance.protocol import Outcome

_MOST_ATTEMPTS = 60
_LEASE = 0.5
"""Of a process that is to be killed, since its successor may have to wait that long."""
_WARM = [
    __name__,
    "psycopg",
    *(f"{harnesses.__name__}.{known.harness.split(':')[0]}" for known in harnesses.KNOWN.values()),
    f"{__package__}.adk",
    f"{__package__}.agent_framework",
    f"{__package__}.langgraph",
]


@dataclass(frozen=True)
class Trial:
    case: Case
    form: str
    url: str
    folder: Path
    on_flip: Callable[[], None]
    """Called once the run is free to diverge. Another process must be able to import it."""
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def world(self) -> World:
        return World(self.folder / f"{self.run_id}.log")

    def faults(self, ledger: Ledger) -> list[str]:
        """Run the case. `ledger` is open on `url`."""
        for edges in self.case.kills:
            self._in_a_doomed_process(edges)
        return oracle.faults(self.case.program, self.world, self._see_through(ledger))

    def _in_a_doomed_process(self, edges: int) -> None:
        processes = multiprocessing.get_context("forkserver")
        processes.set_forkserver_preload(_WARM)
        process = processes.Process(target=self._until_killed, args=(edges,))
        process.start()
        process.join(PATIENCE)
        ended = process.exitcode
        process.kill()
        process.join()
        if ended not in (0, -signal.SIGKILL):
            raise RuntimeError("The process hung." if ended is None else f"It exited with {ended}.")

    def _until_killed(self, edges: int) -> None:
        passed = itertools.count()

        def at_edge(when: str, writes: list[str]) -> None:
            if next(passed) == edges:
                self.world.note("killed", f"{when} {', '.join(writes)}")
                os.kill(os.getpid(), signal.SIGKILL)

        probes.install(at_edge)
        with Ledger(self.url, lease=_LEASE) as ledger:
            self._see_through(ledger)

    def _see_through(self, ledger: Ledger) -> Outcome:
        code = Interpreter(ledger, self.world, self.on_flip)
        agent = forms.build(self.form, self.case.program, code)
        for _ in range(_MOST_ATTEMPTS):
            run = self._attempt(agent)
            self.world.note("run", f"{run.status} ({run.reason}) on attempt {run.attempt}")
            if run.status == "waiting":
                self._settle(ledger)
                for wait in run.waits[: 1 if self.case.singly else None]:
                    _answer(ledger, wait)
            elif run.reason != "error" or PASSING not in str(run.error):
                break
        return Outcome(run.status, run.reason, run.error)

    def _attempt(self, agent: Durable) -> Run:
        input = {"request": "Go"} if self.form == "langgraph-nodes" else "Go"
        try:
            return agent.run_sync(input, run_id=self.run_id, user="ann", timeout=PATIENCE)
        except Exception:
            run: Run = agent.ledger.runs.get(self.run_id)
            if run.status != "failed":
                raise
            return run

    def _settle(self, ledger: Ledger) -> None:
        for effect in ledger.effects.list(state="unknown", run_id=self.run_id):
            label = effect.args["label"]
            sent = label in self.world.all("sent")
            verdict = Applied(answer_to(label)) if sent else NotApplied()
            self.world.note("settled", label)
            ledger.effects.resolve(effect, verdict, by="ann")


def _answer(ledger: Ledger, wait: Wait) -> None:
    if wait.kind is WaitKind.QUESTION:
        ledger.waits.answer(wait, answer_to(wait.payload), by="ann")
    elif wait.args is not None:
        decide = ledger.waits.approve if wait.args["verdict"] == "given" else ledger.waits.reject
        decide(wait, by="ann")
