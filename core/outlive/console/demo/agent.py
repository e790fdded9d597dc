"""An agent on the adapter kit alone, whose model is a function of the conversation."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from decimal import Decimal
from typing import Any, Unpack

from pydantic import validate_call

from outlive.adapter import (
    Attempt,
    Durable,
    DurableSettings,
    Finished,
    History,
    Loop,
    Message,
    Messages,
    ModelUsage,
    Replay,
    Replies,
    Requested,
    Results,
    ToolUse,
    TranscriptArchive,
    as_text,
    at,
)
from outlive.ledger import Ledger

Model = Callable[[Sequence[Message]], Message | AsyncIterator[str]]
"""Given the run's own messages, it returns a whole reply, or streams a text."""


class _Messages(Messages[Message], Replies[Message]):
    def dump(self, value: Message) -> Any:
        return value.model_dump(mode="json", exclude_defaults=True)

    def load(self, stored: Any) -> Message:
        return Message.model_validate(stored)

    def identify(self, item: Message) -> str:
        return item.model_dump_json()

    def message(self, text: str) -> Message:
        return Message(role="user", text=text)

    def calls(self, message: Message) -> Sequence[Requested]:
        return [Requested(call.id, call.name) for call in message.calls]

    def answers(self, message: Message) -> Collection[str]:
        return [message.call_id] if message.call_id else []

    def closing(self, told: Sequence[tuple[Requested, str]]) -> Sequence[Message]:
        return [Message(role="tool", text=text, call_id=call.id) for call, text in told]

    def usage(self, reply: Message) -> ModelUsage:
        length = len(self.identify(reply))
        return ModelUsage("scripted", 600 + 3 * length, length // 4, cached_tokens=512)

    def read(self, item: Message) -> Sequence[Message]:
        return [item]

    def said(self, reply: Message) -> Sequence[Message]:
        return [reply]


class _Archive(TranscriptArchive):
    def read(self, stored: Any) -> Sequence[Message]:
        return [_Messages().load(stored)]


class _Texts(Results[str]):
    def refusal(self, text: str) -> str:
        return text

    def amended(self, result: str, text: str, about: str) -> str:
        return f"{result} {text}"

    def text(self, result: str) -> str:
        return result


class ScriptedAgent(Durable):
    framework = "demo"
    archive = _Archive()

    def __init__(
        self,
        ledger: Ledger,
        name: str,
        model: Model,
        tools: Sequence[Callable[..., Any]] = (),
        **settings: Unpack[DurableSettings],
    ) -> None:
        super().__init__(ledger, name, **settings)
        self._model = model
        self._tools = {tool.__name__: validate_call(tool) for tool in tools}

    async def _execute(self, attempt: Attempt, options: dict[str, Any]) -> Finished:
        replay, messages = Replay(attempt), _Messages()
        history = await History.open(replay, self.framework, messages)
        turns = Loop(replay, self.name, messages, history)
        said = [*messages.of_input(attempt.input)]
        with at(replay.root):
            while (reply := await self._reply(turns, history, said)).calls:
                said.append(reply)
                for call in reply.calls:
                    text = await turns.call(call.id, functools.partial(self._use, call), _Texts())
                    said.append(Message(role="tool", text=text, call_id=call.id))
            await self.ledger.usage.charge.aio("model", Decimal("0.004") * len(said))
        await replay.finish.aio()
        text = reply.text
        return Finished(text, text, stored=text, also=history.saving([*said, reply]))

    async def _reply(
        self, turns: Loop[Message], history: History[Message], said: list[Message]
    ) -> Message:
        if (recorded := await turns.recorded(self._tools, said)) is not None:
            return recorded
        async with turns.asking([*history.earlier, *said], said):
            if not isinstance(reply := self._model(said), Message):
                assert turns.speech is not None
                text = ""
                async for piece in reply:
                    turns.speech.add(piece)
                    text += piece
                reply = Message(role="assistant", text=text)
        return await turns.keep(reply, [*said, reply])

    async def _use(self, call: ToolUse) -> str:
        return as_text(await asyncio.to_thread(self._tools[call.name], **call.args))
