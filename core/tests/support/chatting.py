"""The least that an adapter needs for events, threads and revocation. Its items are `Message`s."""

import inspect

from outlive import Message, ToolUse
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
    TranscriptArchive,
    at,
)


class Plain(Messages, Replies):
    def dump(self, message):
        return message.model_dump(exclude_defaults=True, mode="json")

    def load(self, stored):
        return Message(**stored)

    def identify(self, message):
        return repr(message)

    def message(self, text):
        return Message(role="user", text=text)

    def calls(self, message):
        return [Requested(call.id, call.name) for call in message.calls]

    def answers(self, message):
        return [message.call_id] if message.call_id else []

    def closing(self, told):
        return [Message(role="tool", text=text, call_id=call.id) for call, text in told]

    def usage(self, reply):
        return ModelUsage("scripted")

    def read(self, message):
        return [message]

    said = read

    def rewrite(self, message, messages):
        return messages[0]


class Texts(Results):
    def text(self, result):
        return result


class Stored(TranscriptArchive):
    def read(self, stored):
        return [Message(**stored)]


def says(text):
    return Message(role="assistant", text=text)


def calls(name, id="c1", **args):
    return Message(role="assistant", calls=(ToolUse(id=id, name=name, args=args),))


class Chat(Durable):
    """`model(request, add)` returns a reply, and may `add` pieces of it first."""

    framework, archive = "chat", Stored()

    def __init__(self, ledger, model, *tools, **settings):
        super().__init__(ledger, "chat", **settings)
        self.model, self.tools = model, {tool.__name__: tool for tool in tools}

    async def _execute(self, attempt, options):
        replay, plain = Replay(attempt), Plain()
        history = await History.open(replay, self.framework, plain)
        loop, own = Loop(replay, self.name, plain, history), [plain.message(attempt.input)]
        with at(replay.root):
            while own[-1].role != "assistant":
                if (reply := await loop.recorded(self.tools)) is None:
                    async with loop.asking([*history.earlier, *own]) as request:
                        reply = self.model(request, loop.speech.add)
                        reply = await reply if inspect.isawaitable(reply) else reply
                    await loop.keep(reply, [*own, reply])
                own.append(reply)
                for call in reply.calls:
                    result = await loop.call(call.id, self.tools[call.name], Texts())
                    own.append(Message(role="tool", text=result, call_id=call.id))
        return Finished(own[-1].text, own[-1].text, own[-1].text, also=history.saving(own))
