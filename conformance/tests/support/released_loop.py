"""An adapter and a harness that were written against the first release, and must keep working."""

import asyncio
import contextlib
import json
from dataclasses import asdict

from outlive import EffectError
from outlive.adapter import Durable, Finished, Place, StepKind, at
from outlive.history.transcripts import Transcript
from outlive_conformance.protocol import Call, Message, NotApplicable, Outcome


async def loop(blueprint, said, step):
    """The framework. `step(key, kind, work)` is its hook around each model call and tool."""
    tools = {tool.__name__: tool for tool in blueprint.tools}

    async def use(call):
        try:
            result = await asyncio.to_thread(tools[call.tool], **call.args)
        except EffectError as error:  # a conflict, say, in words for the model
            result = str(error)
        return Message("tool", json.dumps(result), answers=call.id)

    while True:
        reply = await step(str(len(said)), StepKind.MODEL, lambda: blueprint.model(said))
        said.append(reply)
        for call in reply.calls:
            said.append(await step(str(len(said)), StepKind.TOOL, lambda call=call: use(call)))
        if not reply.calls:
            return reply.text


def revive(fields):
    return Message(**fields | {"calls": tuple(Call(**call) for call in fields["calls"])})


class DurableLoop(Durable):
    """The adapter: it replays from the top, over the recorded steps."""

    framework = "loop"

    def __init__(self, blueprint, ledger, **settings):
        super().__init__(ledger, blueprint.name, **settings)
        self.blueprint = blueprint

    def transcript(self, thread, user):
        return Transcript(self.ledger._store, self.framework, thread, user)

    async def _execute(self, attempt, options):
        async def step(key, kind, work):
            if (recorded := attempt.recorded(key)) is not None:
                return revive(recorded.value)
            attempt.proceed()
            with at(Place(key)):
                message = await work()
            await attempt.record.aio(key, asdict(message), kind=kind)
            if attempt.emit:  # someone streams this attempt
                attempt.emit(message)
            return message

        transcript = self.transcript(attempt.thread, attempt.user)
        earlier = [revive(fields) for fields in await transcript.read.aio()]
        said = [*earlier, Message("user", attempt.input)]
        text = await loop(self.blueprint, said, step)
        new = [asdict(message) for message in said[len(earlier) :]]
        return Finished(text, text, stored=text, also=transcript.appending(new))


class SavedAtTheEnd:
    """The loop without Outlive. It writes a thread to a file when a run ends."""

    def __init__(self, blueprint, folder):
        self.blueprint, self.folder = blueprint, folder

    async def send(self, message):
        said = [*await self.history(message.thread, message.user), Message("user", message.text)]
        text = await loop(self.blueprint, said, lambda key, kind, work: work())
        (self.folder / message.thread).write_text(json.dumps([asdict(one) for one in said]))
        return Outcome("completed", text=text)

    resume = send

    async def history(self, thread, user):
        path = self.folder / thread
        return [revive(fields) for fields in json.loads(path.read_text())] if path.exists() else []


def check(blueprint):
    if blueprint.needs_approval or blueprint.plan or blueprint.memory:
        raise NotApplicable("The loop has no approvals, plan tools or memory tools.")
    return blueprint


class Loop:
    def durable(self, blueprint, ledger, **settings):
        return DurableLoop(check(blueprint), ledger, **settings)

    async def history(self, agent, thread, user):
        return [revive(fields) for fields in await agent.transcript(thread, user).read.aio()]

    def native(self, blueprint, backend, folder):
        if backend != "file":
            raise NotApplicable(f"The loop has no backend {backend!r}.")
        return contextlib.nullcontext(SavedAtTheEnd(check(blueprint), folder))
