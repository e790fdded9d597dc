"""What may become a run's output is held back from readers until its guardrails have passed it."""

from contextvars import ContextVar
from typing import Any

from agents import Agent, FunctionTool, ModelResponse, ToolCallOutputItem
from agents.result import RunResultBase

from outlive import StepKind
from outlive.adapter import Message, Said, Speech
from outlive_openai_agents import encoding, results
from outlive_openai_agents.items import ITEMS
from outlive_openai_agents.places import Scope


class HeldOutput:
    """For one attempt's top runner. Readers get nothing of the others."""

    def __init__(self, scope: Scope, agent: Agent[Any]) -> None:
        self._scope, self._attempt = scope, scope.attempt
        self.agent = agent
        """Whose turn it is."""
        self.is_handled = False
        """An error handler has given the output."""

    @property
    def _key(self) -> str:
        """Recorded, so that code with other guardrails neither repeats the text nor loses it."""
        return f"output of {self.agent.name} held"

    @property
    def _is_guarded(self) -> bool:
        config = self._scope.config
        return bool(self.agent.output_guardrails or (config and config.output_guardrails))

    async def before(self, speech: Speech[Any]) -> None:
        """Nothing tells whether a reply is the last one until it is whole."""
        if self._is_guarded:
            await self._attempt.record.aio(self._key, None, kind=StepKind.NOTE, name="output held")
        if self._attempt.has_record(self._key):
            speech.is_live = False

    def after(self, speech: Speech[Any], reply: ModelResponse) -> None:
        if self._attempt.has_record(self._key) and _is_final(reply):
            speech.is_shown = False

    def holds_result_of(self, tool: object) -> bool:
        """If so, readers get it as the model does: with the next request, or at the run's end."""
        may_end = self.agent.tool_use_behavior != "run_llm_again" and self._is_guarded
        return may_end or (isinstance(tool, FunctionTool) and bool(tool.tool_output_guardrails))

    async def release(self, result: RunResultBase) -> None:
        """Give readers what they lack of a run that has passed."""
        attempt = self._attempt
        outputs = (item for item in result.new_items if isinstance(item, ToolCallOutputItem))
        answers = {one.call_id: one for item in outputs for one in ITEMS.read(item.to_input_item())}
        await self._say(
            "last results", [answers[id] for id in attempt.voice.unanswered if id in answers]
        )
        last = result.raw_responses[-1] if result.raw_responses else None
        if self.is_handled:
            await self._say(
                "output", [Message(role="assistant", text=results.text_of(result) or "")]
            )
        elif last is not None and attempt.has_record(self._key) and _is_final(last):
            await self._say("output", messages_of(last))

    async def _say(self, key: str, messages: list[Message]) -> None:
        if messages:
            said = Said([one.model_copy(update={"agent": self.agent.name}) for one in messages])
            await self._attempt.record.aio(key, None, kind=StepKind.NOTE, name=key, said=said)


current: ContextVar[HeldOutput] = ContextVar("outlive_openai_holding")


def messages_of(reply: ModelResponse) -> list[Message]:
    return [one for item in reply.output for one in ITEMS.read(encoding.dump_item(item))]


def _is_final(reply: ModelResponse) -> bool:
    """A call that has its result in the reply was made at the provider."""
    messages = messages_of(reply)
    calls = {call.id for one in messages for call in one.calls} - {one.call_id for one in messages}
    return not calls and getattr(reply, "end_turn", None) is not False
