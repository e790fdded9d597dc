"""What a process can get from its host: a wrong clock, or a parent's connections."""

import os
import signal
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from multiprocessing import Pipe
from typing import Any

from outlive import RunTimeout
from outlive_conformance import child
from outlive_conformance.child import Agent, App
from outlive_conformance.errand import Errand
from outlive_conformance.outage import expect_intact
from outlive_conformance.points import PATIENCE
from outlive_conformance.process import Process
from outlive_conformance.protocol import Outcome
from outlive_conformance.scenario import scenario
from outlive_conformance.script import Ask, ask, refund
from outlive_conformance.stage import Stage

ONE = ask("Refund order 17", refund("17"))
DAY = 86400


async def _set_clock(app: App, offset: int) -> None:
    """Also where a module has taken the clock by name, or keeps it in a context variable."""
    seconds, nanoseconds = time.time, time.time_ns
    skewed = {
        id(seconds): lambda: seconds() + offset,
        id(nanoseconds): lambda: nanoseconds() + offset * 10**9,
    }
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        for name, value in list(names.items()):
            if id(value) in skewed:
                names[name] = skewed[id(value)]
            elif type(value) is ContextVar and (clock := _clock_in(value, skewed)):
                value.set(clock)


def _clock_in(variable: ContextVar[Any], skewed: dict[int, Any]) -> Any:
    try:
        return skewed.get(id(variable.get()))
    except LookupError:
        return None


async def _takes_over(app: App, message: Ask) -> bool:
    try:
        await app.durable.resume(message.run_id, timeout=0.05)
    except RunTimeout:
        return False
    return True


def _expect_finished(stage: Stage, process: Process, message: Ask, outcome: Outcome) -> Errand:
    errand = Errand(stage, process.brief.agent, message)
    errand.process, errand.outcome = process, outcome
    errand.expect_finished()
    return errand


@scenario("P1", "P2", "P4", fault=True)
def skewed_clocks(stage: Stage) -> None:
    """Two processes whose clocks are two days apart share a run, and take turns on its thread."""
    slow, fast = stage.start(Agent()), stage.start(Agent())
    slow.call(_set_clock, -DAY)
    fast.call(_set_clock, DAY)
    trap = stage.trap("after-effect-1", slow)
    slow.begin(child.send, ONE)
    trap.wait()
    taken = fast.call(_takes_over, ONE)
    # SQLite's clock is the host's. There, this is a clock that jumps, and the fence must hold.
    stage.expect(not taken or stage.backend == "sqlite", "A fast clock ended a living lease.")
    trap.release()
    errand = _expect_finished(stage, slow, ONE, slow.finish())

    asked = [ONE.text]
    for order, process in (("18", fast), ("19", slow), ("20", fast)):
        message = ask(f"Refund order {order}", refund(order), run_id=order)
        errand = _expect_finished(stage, process, message, process.call(child.send, message))
        asked.append(message.text)
        for name, said in (("history", errand.history()), ("model", stage.model.calls[-1].shown)):
            found = [one.text for one in said if one.role == "user"]
            stage.expect(found == asked, f"The {name} has the user's messages as: {found}")
    expect_intact(stage)


def _send_sync(app: App, message: Ask) -> Outcome:
    where: Any = {"thread": message.thread, "user": message.user, "run_id": message.run_id}
    return child.outcome_of(app.durable.run_sync(message.text, **where))


def _begin_sending(app: App, message: Ask) -> None:
    vars(app)["sending"] = ThreadPoolExecutor(1).submit(_send_sync, app, message)


def _finish_sending(app: App) -> Outcome:
    outcome: Outcome = vars(app)["sending"].result()
    return outcome


def _send_from_a_fork(app: App, message: Ask) -> Outcome:
    """The fork uses the agent and the ledger that it inherits, and closes that before it exits."""
    ours, theirs = Pipe(duplex=False)
    if (pid := os.fork()) == 0:
        try:
            signal.alarm(PATIENCE // 2)  # the suite does not know of this process
            app.client.close()
            outcome = _send_sync(app, message)
            app.ledger.close()
            theirs.send(outcome)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    theirs.close()
    try:
        answer: Outcome = ours.recv()
    except EOFError:
        answer = Outcome("raised", text="The fork ended without an outcome.")
    os.waitpid(pid, 0)
    return answer


@scenario(
    "P1",
    "P2",
    "P4",
    variants={"in-model-call": {"at": "before-model-2"}, "in-effect": {"at": "after-effect-1"}},
    fault=True,
)
def fork_after_use(stage: Stage, at: str) -> None:
    """A process forks in the middle of a run: the fork runs another, and the parent goes on."""
    parent = stage.start(Agent(settle="person"))
    first, second = (
        ask(f"Refund order {order}", refund(order), thread=order, run_id=order)
        for order in ("18", "19")
    )
    trap = stage.trap(at, parent)
    parent.call(_begin_sending, ONE)
    trap.wait()
    outcomes = [(first, parent.call(_send_from_a_fork, first))]
    trap.release()
    outcomes.append((ONE, parent.call(_finish_sending)))
    outcomes.append((second, parent.call(_send_from_a_fork, second)))
    parent.end()
    # What the parent wrote must be in the database, and not only in its own view of it.
    reader = stage.start(Agent())
    for message, outcome in outcomes:
        _expect_finished(stage, reader, message, outcome)
    attempts = stage.ledger.runs.get(ONE.run_id).attempt
    stage.expect(attempts == 1, f"The parent's run took {attempts} attempts.")
    expect_intact(stage)
