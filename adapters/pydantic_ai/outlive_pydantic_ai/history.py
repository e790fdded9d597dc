"""Pydantic AI's messages as stored values, and a thread of them."""

from collections.abc import Sequence
from typing import Any

from pydantic_ai import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    RetryPromptPart,
    ToolReturnPart,
    UserPromptPart,
)

from outlive.adapter import (
    LedgerLike,
    Messages,
    Requested,
    Transcript,
    as_ledger,
    flow,
    store_of,
    withheld,
)
from outlive_pydantic_ai.items import Parts

FRAMEWORK = "pydantic-ai"


class Conversing(Parts, Messages[ModelMessage]):
    def dump(self, message: ModelMessage) -> Any:
        return ModelMessagesTypeAdapter.dump_python([message], mode="json", fallback=str)[0]

    def load(self, stored: Any) -> ModelMessage:
        return ModelMessagesTypeAdapter.validate_python([stored])[0]

    def identify(self, message: ModelMessage) -> str:
        parts = self.dump(message)["parts"]
        return repr([{**part, "timestamp": None} for part in parts])

    def message(self, text: str) -> ModelMessage:
        return ModelRequest([UserPromptPart(text)])

    def calls(self, message: ModelMessage) -> list[Requested]:
        calls = message.tool_calls if isinstance(message, ModelResponse) else []
        return [Requested(call.tool_call_id, call.tool_name) for call in calls]

    def answers(self, message: ModelMessage) -> list[str]:
        results = (ToolReturnPart, RetryPromptPart)
        return [part.tool_call_id for part in message.parts if isinstance(part, results)]

    def closing(self, told: Sequence[tuple[Requested, str]]) -> list[ModelMessage]:
        return [ModelRequest([ToolReturnPart(call.name, text, call.id) for call, text in told])]

    def of_input(self, input: Any) -> list[ModelMessage]:
        return [self.load({"kind": "request", "parts": [{"part_kind": "user-prompt", **input}]})]


MESSAGES = Conversing()


class OutliveHistory:
    """The thread that durable runs keep, for reading, and for `message_history=` in your own."""

    def __init__(self, thread: str, ledger: LedgerLike = None, *, user: str | None = None) -> None:
        self._kept, self._thread = store_of(as_ledger(ledger)), thread
        self._transcript = Transcript(self._kept, FRAMEWORK, thread, user)

    async def messages(self) -> list[ModelMessage]:
        """With a notice in the place of what is withheld."""
        stored = ModelMessagesTypeAdapter.validate_python(await self._transcript.read.aio())
        return await flow.arun(withheld(self._kept, self._thread, stored, Parts(stored)))

    async def add(self, messages: Sequence[ModelMessage]) -> None:
        """All of them are stored, or none."""
        await self._transcript.append.aio([MESSAGES.dump(message) for message in messages])

    async def clear(self) -> None:
        """Empty the history. `ledger.threads.delete` removes the thread's runs too."""
        await self._transcript.clear.aio()
