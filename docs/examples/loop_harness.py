"""A harness for the framework in loop.py, with a backend of its own called "file".

outlive conformance --framework loop_harness:Loop --scenario refund-once --backend sqlite
"""

import contextlib
import dataclasses

import loop
from loop_adapter import DurableLoop, LoopMessages

from outlive.adapter import PLAN_TOOLS, Transcript, store_of, values
from outlive_conformance.protocol import Message, NotApplicable, Outcome


class SavedAtTheEnd:
    """The loop without Outlive. It writes a thread to a file when a run ends."""

    def __init__(self, blueprint, folder):
        self.blueprint, self.folder = blueprint, folder

    async def send(self, message):
        said = [*await self.history(message.thread, message.user), Message("user", message.text)]
        text = await loop.run(self.blueprint, said, loop.Hooks())
        (self.folder / message.thread).write_bytes(values.dumps(said))
        return Outcome("completed", text=text)

    resume = send

    async def history(self, thread, user):
        path = self.folder / thread
        return values.loads(path.read_bytes()) if path.exists() else []


class Loop:
    def durable(self, blueprint, ledger, **settings):
        if blueprint.memory:
            raise NotApplicable("The loop has no memory tools.")
        tools = [*blueprint.tools, *(PLAN_TOOLS if blueprint.plan else ())]
        return DurableLoop(dataclasses.replace(blueprint, tools=tools), ledger, **settings)

    async def history(self, agent, thread, user):
        transcript = Transcript(store_of(agent.ledger), agent.framework, thread, user)
        return [LoopMessages().load(stored) for stored in await transcript.read.aio()]

    def native(self, blueprint, backend, folder):
        if backend != "file":
            raise NotApplicable(f"The loop has no backend {backend!r}.")
        if blueprint.needs_approval:
            raise NotApplicable("Without Outlive the loop cannot wait for an approval.")
        return contextlib.nullcontext(SavedAtTheEnd(blueprint, folder))
