"""Durable runs for the framework in loop.py."""

from dataclasses import replace

import loop

from outlive import WaitStatus, adapter
from outlive.adapter import (
    Durable,
    Finished,
    History,
    Loop,
    Messages,
    ModelUsage,
    Replay,
    Replies,
    Requested,
    Results,
    Signature,
    Tool,
    ToolUse,
    TranscriptArchive,
    at,
)
from outlive_conformance.protocol import Message


class LoopMessages(Messages, Replies):  # here a reply is one message
    def identify(self, message):
        return repr(message)

    def message(self, text):
        return Message("user", text)

    def calls(self, message):
        return [Requested(call.id, call.tool) for call in message.calls]

    def answers(self, message):
        return [message.answers] if message.answers else []

    def closing(self, told):
        return [Message("tool", text, answers=call.id) for call, text in told]

    def usage(self, reply):
        return ModelUsage("scripted")

    def read(self, message):
        role = "assistant" if message.role == "model" else message.role
        calls = [ToolUse(id=call.id, name=call.tool, args=call.args) for call in message.calls]
        return [adapter.Message(role=role, text=message.text, calls=calls, call_id=message.answers)]

    said = read

    def rewrite(self, message, messages):
        [notice] = messages
        calls = tuple(replace(call, args={}) for call in message.calls)
        return replace(message, text=notice.text, calls=calls)


class LoopArchive(TranscriptArchive):
    def read(self, stored):
        return LoopMessages().read(LoopMessages().load(stored))


ARCHIVE = LoopArchive()  # for the entry point "loop" in the group "outlive.archives"


class Texts(Results):
    def refusal(self, text):
        return text

    def amended(self, result, text, about):
        return f"{result} {text}"

    def text(self, result):
        return result


class Recording(loop.Hooks):
    def __init__(self, turns, history, policies):
        self.turns, self.history, self.policies = turns, history, policies

    async def model(self, agent, said, ask):
        if (reply := await self.turns.recorded([t.__name__ for t in agent.tools])) is None:
            own = said[len(self.history.earlier) :]
            async with self.turns.asking(said, own) as request:
                speech = self.turns.speech
                reply = await ask(request, speech.add if speech.is_live else None)
            await self.turns.keep(reply, [*own, reply])
        if emit := self.turns.replay.attempt.emit:  # someone streams this attempt
            emit(reply)
        return reply

    async def tool(self, agent, call, tool, run):
        async def work():
            args = call.args
            if call.tool in agent.needs_approval:
                accepts = Signature(tool)  # what the approver's edit is checked against
                wait = await self.turns.replay.approval.aio(call.tool, args, accepts=accepts)
                if wait.status is not WaitStatus.APPROVED:
                    return wait.refusal
                args = wait.answer or args
            return await Tool([call.tool], [tool]).run(self.policies, args, run)

        return await self.turns.call(call.id, work, Texts())


class DurableLoop(Durable):
    framework = "loop"

    def __init__(self, agent, ledger, **settings):
        super().__init__(ledger, agent.name, **settings)
        self.policies.check_names([tool.__name__ for tool in agent.tools])
        self.agent = agent

    async def _execute(self, attempt, options):
        replay, messages = Replay(attempt), LoopMessages()
        history = await History.open(replay, self.framework, messages)
        hooks = Recording(Loop(replay, self.name, messages, history), history, self.policies)
        said = [*history.earlier, *messages.of_input(attempt.input)]
        with at(replay.root):
            text = await loop.run(self.agent, said, hooks)
        await replay.finish.aio()
        return Finished(text, text, stored=text, also=history.saving(said[len(history.earlier) :]))
