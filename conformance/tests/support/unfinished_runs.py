"""What the programs of the released unfinished runs have in common.

A release's build starts each program and stops it on the way. Every later build must finish it.
So a program is never changed once it is released, nor are the names of its classes: add another.
"""

import os
import re
import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

PROGRAMS = {}
EDIT = {"what": "edited"}


@dataclass(frozen=True)
class Program:
    build: Callable
    """Takes a `World`, and returns the durable agent or job."""
    before: str
    after: str
    """The effects, steps and model calls on each side of the stop, in any order."""
    result: Any
    """The run's text, or what `read` makes of the run."""
    stop: str = "waiting"
    """Or "failed", "killed", "in_flight" (killed inside an effect), "edited" (an approver has
    answered), or "edited_and_waiting" or "rejected_and_waiting" (it went on to another wait)."""
    input: Any = "go"
    read: Callable = lambda run: run.text
    greeted: bool = False
    """Its thread has an earlier run."""
    unrecorded: dict = field(default_factory=dict)
    """By release, the calls that it did not store, which are therefore made again."""


def program(family, before, after, result, **fields):
    def add(build):
        PROGRAMS[f"{family}_{build.__name__}"] = Program(build, before, after, result, **fields)
        return build

    return add


def address(name):
    return {"thread": name, "user": "ann", "run_id": name}


def call(tool, what=None, **args):
    return tool, args if what is None else {"what": what, **args}


class World:
    """The outside world of one program. No effect here has an intent: only its place guards it."""

    def __init__(self, ledger, name, *, stopping=False):
        self.ledger, self.name, self.stopping = ledger, name, stopping
        self.greeting = False
        self.done = []
        self.on_death = lambda: None

        @ledger.effect
        def send(what: str) -> str:
            """Send something."""
            return self.note(what)

        @ledger.effect
        async def post(what: str) -> str:
            """Post something."""
            return self.note(what)

        @ledger.effect(approval=True)
        def gated(what: str) -> str:
            """Send something that a person has approved."""
            return self.note(what)

        @ledger.effect
        def confirmed(what: str) -> str:
            """Send something behind the framework's own approval."""
            return self.note(what)

        @ledger.effect
        def fatal(what: str) -> str:
            """Send something, and die before the answer."""
            self.note(what)
            self.die()

        self.send, self.post, self.gated = send, post, gated
        self.confirmed, self.fatal = confirmed, fatal

    def note(self, what):
        self.done.append(what)
        return f"<{what}>"

    def did(self, expected):
        assert sorted(self.done) == sorted(expected.split()), f"{self.name} did {self.done}"

    def die(self):
        if self.stopping:
            self.on_death()
            os.kill(os.getpid(), signal.SIGKILL)

    def script(self, name, *rounds, fails_at=None):
        """A model that makes each round of calls, and then repeats the <marks> in their results.

        It is given the results by call id, and nothing else of the request.
        """

        def reply(results):
            if self.greeting:
                return "Hello."
            self.note(f"model:{name}")
            marks = []
            for number, calls in enumerate(rounds):
                calls = [(f"{name}_{number}_{n}", *made) for n, made in enumerate(calls)]
                if not any(id in results for id, _, _ in calls):
                    if self.stopping and number == fails_at:
                        raise ConnectionError("The model is overloaded.")
                    return calls
                for id, _, _ in calls:
                    marks += re.findall(r"<[\w.]+>", results[id])
            return "".join(marks)

        return reply
