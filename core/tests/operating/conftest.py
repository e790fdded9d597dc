import asyncio
import io
import json
import os
import shlex
import signal
import sys
from typing import NamedTuple

import pytest
from forking import until_killed

from outlive import Refused, ReplayDiverged, current_run
from outlive.cli import main


class Shop:
    """Jobs that end in each state that an operator meets."""

    def __init__(self, ledger):
        self.credited, self.fatal = [], False

        @ledger.effect(intent="refund:{order}")
        def pay_back(order):
            if self.fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            raise TimeoutError("The bank did not answer.")

        @ledger.effect(approval=True)
        def give_credit(cents):
            self.credited.append(cents)

        @ledger.job
        def refund(order):
            run = current_run()
            run.plan.set("Refund the order", [{"id": "pay", "description": "Send the money"}])
            run.step("look up", lambda: {"order": order})
            receipt = pay_back(order)
            run.plan.mark("pay", "done")
            return receipt

        @ledger.job
        def flaky():
            if current_run().attempt == 1:
                raise RuntimeError("429")

        @ledger.job
        def fickle():
            current_run().step(f"way {min(current_run().attempt, 2)}", str)
            flaky.fn()

        self.refund, self.flaky, self.fickle = refund, flaky, fickle
        self.credit = ledger.job(lambda cents: give_credit(cents), name="credit")
        self.ask = ledger.job(lambda about="Which size?": current_run().ask(about), name="ask")
        self.listen = ledger.job(lambda: current_run().wait_for("shipped"), name="listen")
        self.echo = ledger.job(lambda input: input, name="echo")

    def diverge(self, run_id):
        for error in (RuntimeError, ReplayDiverged):
            with pytest.raises(error):
                self.fickle.run_sync(run_id=run_id)

    def kill_during_refund(self, order, **to):
        def doomed():
            self.fatal = True
            self.refund.run_sync(order, **to)

        until_killed(doomed)


@pytest.fixture
def shop(ledger):
    return Shop(ledger)


class Agency:
    """Books a trip through children. `trouble` has, by booking, what cancelling it raises once."""

    def __init__(self, ledger):
        self.ledger, self.cancelled, self.trouble = ledger, [], {}

        def cancel(effect):
            if error := self.trouble.pop(effect.args["what"], None):
                raise error
            self.cancelled.append(effect.args["what"])

        @ledger.effect(intent="book:{what}", undo=cancel)
        def book(what):
            if what == "sold out":
                raise Refused("There is none left.")
            return f"ticket for {what}"

        mail = ledger.effect(name="mail")(lambda: None)

        @ledger.job
        def part(what):
            return current_run().ask("Which one?") if what == "ask" else book(what)

        @ledger.job
        def trip(parts):
            mail()
            return [current_run().start(part, what, run_id=what).result() for what in parts]

        self.book, self.part, self.trip = book, part, trip

    def work(self):
        asyncio.run(self.ledger.worker(self.trip, self.part, poll=0.01).run(until_idle=True))


@pytest.fixture
def agency(ledger):
    return Agency(ledger)


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def lines(self):
        """With one space between columns."""
        return [" ".join(line.split()) for line in self.out.splitlines()]

    def has(self, *wanted):
        """Asserts that each is part of a line."""
        for words in wanted:
            assert any(words in line for line in self.lines), f"{words!r} in:\n{self.out}{self.err}"
        return self

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


class Keyboard(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def outlive(url, capsys, monkeypatch):
    monkeypatch.setenv("OUTLIVE_URL", url)

    def call(line, *, typing=None):
        monkeypatch.setattr(sys, "stdin", io.StringIO() if typing is None else Keyboard(typing))
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(shlex.split(line))
        return Result(ended.value.code, *capsys.readouterr())

    return call
