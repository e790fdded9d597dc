"""One step of an agent: what its model may be shown, and what readers are told that it said.

Hooks lie between a request to a model and the step. They may ask the model for ends of their own,
have it asked again, change its reply or make one up.
"""

import inspect
from collections.abc import Sequence
from typing import Any

from pydantic_ai import ModelMessage, ModelResponse, RunContext
from pydantic_ai.capabilities import AbstractCapability, Hooks, ProcessEventStream

from outlive import StepKind, current_run
from outlive.adapter import Loop, Message, Said, digest
from outlive_pydantic_ai.items import Parts, summaries


class Speaker:
    def __init__(self, turns: Loop[Any], items: Parts) -> None:
        self.turns, self.items, self.replay = turns, items, turns.replay
        self.is_root = turns.is_shown
        self.begin()

    def begin(self) -> None:
        self.is_due = False
        """The next request is the step's own, and not a hook's."""
        self._shown: dict[str, ModelResponse] = {}
        """The step's replies that readers have, by their records' keys."""
        self._seen = 0
        self._known: list[Message] | None = None
        """The summaries that the step began with, once it has come to a request."""
        self._whole: str | None = None
        """If nothing was withheld from the step: the key under which to note that."""

    async def withheld(self, messages: list[ModelMessage], step: int) -> list[ModelMessage]:
        """Before a compaction reads them, and before ids and texts are fitted to a provider."""
        is_new, whole = not current_run().replaying, f"{self.turns.place.name}/whole-{step}"
        if self.replay.attempt.has_record(whole):
            return messages  # the step is on the record, where a summariser is known by its prompt
        about: dict[str, Any] = {"shown": self.is_root and is_new, "place": self.turns.place}
        speech = await self.replay.speech.aio(messages, self.items, **about)
        # What comes from the record has not heeded a revocation that was made since.
        self._seen, self._known = speech.seen * is_new, list(summaries(messages))
        self._whole = whole if speech.request == messages else None
        return speech.request

    async def asking(self, ctx: RunContext[Any]) -> None:
        # What the framework's own stream would pass through the user's filter is held back.
        is_filtered = any(map(_may_filter, _users(ctx)))
        self.turns.is_shown = self.is_root and self.is_due and not is_filtered
        if self.is_due and not any(one.state == "suspended" for one in self._shown.values()):
            await self.retract()

    def replied(self, response: ModelResponse) -> None:
        self.is_due &= response.state == "suspended"
        # An earlier attempt's hook may have blocked what this one's lets through.
        key = self.turns.reply_key
        if self.turns.is_shown and not self.replay.attempt.has_record(f"{key} retracted"):
            self._shown[key] = response

    async def retract(self) -> None:
        shown, self._shown = self._shown, {}
        for key in shown:
            await self._note(f"{key} retracted", Said(retracts=key))

    async def settle(self, response: ModelResponse, step: int) -> None:
        """The run acts on this reply. If readers have another, they get this in its place."""
        if not self.is_root:
            return
        final = self.items.spoken(response)
        if _gist(final) == _gist([m for r in self._shown.values() for m in self.items.spoken(r)]):
            return
        await self.retract()
        key = f"{self.turns.reply_key} settled {step}"
        for message in final:
            if message.text:
                await self._log(key, message.model_copy(update={"calls": ()}), shown=True)
            if message.calls:  # the log has them, and would take a second entry for another call
                calls = message.model_copy(update={"text": "", "agent": self.turns.name})
                await self._note(f"{key} calls", Said([calls]))

    async def summarised(self, history: Sequence[ModelMessage]) -> bool:
        """Log the step's new summaries, so that they give way with what they were made of."""
        new = [] if self._known is None else [m for m in summaries(history) if m not in self._known]
        for summary in new:
            key = f"{self.turns.place.name}/summary-{digest(summary.text).hex()[:16]}"
            await self._log(key, summary, shown=False)
        return bool(new)

    async def answered(self, history: Sequence[ModelMessage]) -> None:
        if await self.summarised(history) and self._whole:
            await self._note(self._whole, None)

    async def _log(self, key: str, message: Message, *, shown: bool) -> None:
        about: dict[str, Any] = {"agent": self.turns.name, "place": self.turns.place}
        speech = await self.replay.speech.aio([], self.items, shown=shown, **about)
        speech.seen = self._seen
        await self._note(key, speech.said([message]))

    async def _note(self, key: str, said: Said | None) -> None:
        if not self.replay.attempt.has_record(key):
            await self.replay.attempt.record.aio(key, None, kind=StepKind.NOTE, said=said)


def may_change_results(ctx: RunContext[Any]) -> bool:
    """Whether the user's code comes between a tool's recorded result and the model."""
    hooks = ("after_tool_execute", "wrap_tool_execute", "get_wrapper_toolset")
    return any(
        getattr(type(one), name) is not getattr(AbstractCapability, name)
        for one in _users(ctx)
        if isinstance(one, Hooks) or not type(one).__module__.startswith("pydantic_ai.")
        for name in hooks
    )


def _may_filter(one: AbstractCapability[Any]) -> bool:
    observes = isinstance(one, ProcessEventStream) and inspect.iscoroutinefunction(one.handler)
    return one.has_wrap_run_event_stream and not observes


def _users(ctx: RunContext[Any]) -> list[AbstractCapability[Any]]:
    found = ctx.capabilities.values()
    return [one for one in found if not type(one).__module__.startswith("outlive_pydantic_ai.")]


def _gist(messages: Sequence[Message]) -> tuple[str, list[Any]]:
    text = "".join(word for message in messages for word in message.text.split())
    return text, [call for message in messages for call in message.calls]
