"""One program on any adapter, or as a job, with a scripted model and a list of what was sent."""

import asyncio
import inspect
import re

from outlive import WaitKind
from outlive_conformance import harnesses
from outlive_conformance.protocol import Blueprint
from outlive_conformance.script import Model, ask

JOB = "job"


def use(tool, **args):
    return tool, args


def named(name, fn):
    fn.__name__ = fn.__qualname__ = name
    fn.__doc__ = "Do as the name says."
    return fn


async def words(text):
    for word in re.findall(r"\S+\s*|\s+", text):
        yield word


class Desk:
    def __init__(self, framework, ledger):
        self.framework, self.ledger = framework, ledger
        self.harness = None if framework == JOB else harnesses.load(framework)
        self.model = Model()
        self.outages = {}
        """By the number of a model request, from 0, the error that it meets."""
        self.requests = []
        self.sent = []
        self.pieces = words
        """How the model streams a reply's text."""

    # The outside

    def sender(self, name, *, sync=False, raises=None):
        """A function that is not guarded. `sent` gets its name, and its argument if it has one."""

        def send(what: str = "") -> str:
            self.sent.append(f"{name} {what}".strip())
            if raises is not None:
                raise raises
            return f"receipt for {name}"

        async def asend(what: str = "") -> str:
            return send(what)

        return named(name, send if sync else asend)

    def effect(self, name, *, intent=False, sync=False, raises=None, **policy):
        intent = (lambda what: f"{name}:{what}") if intent is True else intent or None
        return self.ledger.effect(intent=intent, **policy)(
            self.sender(name, sync=sync, raises=raises)
        )

    async def reply(self, shown):
        self.requests.append(tuple(shown))
        if error := self.outages.get(len(self.requests) - 1):
            raise error
        return self.model.answer(0, shown)

    # Programs

    def blueprint(self, *tools, name="clerk", gated=(), model=None, **extras):
        extras["pieces"] = lambda text: self.pieces(text)
        return Blueprint(name, model or self.reply, tools, frozenset(gated), **extras)

    def agent(self, *tools, gated=(), model=None, plan=False, memory=False, **settings):
        blueprint = self.blueprint(*tools, gated=gated, model=model, plan=plan, memory=memory)
        return self.harness.durable(blueprint, self.ledger, **settings)

    def running(self, body, **settings):
        """`body` as a job, or as the one tool of an agent. Either way its error fails the run."""
        if self.framework == JOB:
            return self.ledger.job(name="clerk", **settings)(_without_input(body))
        self.script("Go", use("work"))
        return self.agent(named("work", body), tool_errors="raise", **settings)

    def script(self, text, *rounds, run_id="r1"):
        self.model.scripts[text] = message = ask(text, *rounds, run_id=run_id)
        return message

    # Driving

    def start(self, agent, *rounds, text="Go", run_id="r1", thread="t1", user="ann"):
        if rounds or text not in self.model.scripts:
            self.script(text, *rounds)
        return self._outcome(agent.run_sync, text, thread=thread, user=user, run_id=run_id)

    def resume(self, agent, run_id="r1"):
        return self._outcome(agent.resume_sync, run_id=run_id)

    def _outcome(self, drive, *args, run_id, **to):
        """The run, also when the call raises the error that failed it."""
        try:
            return drive(*args, run_id=run_id, **to)
        except Exception:
            if (run := self.ledger.runs.get(run_id)).status != "failed":
                raise
            return run

    def agree(self, agent, run):
        """Say yes to all that the run waits for, and continue it."""
        assert run.status == "waiting", (run.status, run.reason, run.error)
        for wait in run.waits:
            if wait.kind is WaitKind.APPROVAL:
                self.ledger.waits.approve(wait, by="ann")
            else:
                self.ledger.waits.answer(wait, "yes", by="ann")
        return self.resume(agent, run.id)

    # Looking

    def heard(self):
        """The results in the model's latest request, in the order of their calls."""
        shown = self.requests[-1]
        results = {message.answers: message.text for message in shown if message.role == "tool"}
        return [results[call.id] for message in shown for call in message.calls]

    def history(self, agent):
        return asyncio.run(self.harness.history(agent, "t1", "ann"))

    def effect_names(self):
        return sorted(effect.name for effect in self.ledger.effects.list())


def _without_input(body):
    async def ajob(_):
        return await body()

    return ajob if inspect.iscoroutinefunction(body) else lambda _: body()


def completed(run):
    assert run.status == "completed", (run.status, run.reason, run.error)
    return run


def failed(run, reason="error"):
    assert (run.status, run.reason) == ("failed", reason), run.error
    return run
