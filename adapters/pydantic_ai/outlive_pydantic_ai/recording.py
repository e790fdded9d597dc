"""A run continues by starting over, and what had finished is answered from its record.

That goes for:

- Model replies, their usage, and errors that a fallback acted on.
- Tool results with their types, `ModelRetry` and `ToolFailed`.
- What a tool enqueued, emitted, added to `ctx.usage` or changed in `ctx.deps`.
- `args_validator`s, output validators, output functions and `@durable_operation` methods.

These run again: instructions, `prepare` functions, dynamic toolsets, the validators of an
argument's type, history processors, hooks, `HandleDeferredToolCalls`, event handlers and requests
through `pydantic_ai.direct`. Put an action there in an effect, and a decision or a request in
`current_run().step`, or test `current_run().replaying`. If one of them now lets a call through that
it had held back, the run stops as diverged.

**Dependencies.** Build new `deps` for each attempt. The parts that a tool changed are stored, and
set again in place. A client, a lock or anything else with live state is left alone. If parallel
calls change one field and one of them is interrupted, the other's change can be lost: name that
field in `keep=`.

What a tool puts in `deps` and cannot be stored, such as a pandas `DataFrame`, is missing after a
replay, since that tool does not run again. Store plain data there, or a key to fetch it by. To make
such a change an error at once, name the field in `keep=`.

**Inner agents.** An agent that a tool, an output function or a hook runs is recorded, guarded and
paused like the run's own. For that, `durable` wraps `Agent.iter` for the whole process. Outside a
durable run the wrapper changes nothing.

An inner agent is known by its name and its prompt, so build a prompt that reads the clock in a
step. Its `deps`, `message_history` and `instructions` tell equal ones apart. If it has `deps` of
its own, a replay makes its tools' changes to those again, but not what they changed elsewhere.

**Usage.** `usage_limits` count the whole run, however many attempts it takes. `ledger.usage` and
`budget=` also count requests through `direct`, compactions and replies that a `FallbackModel`
rejects. They miss batches, and a `Model` whose methods you call yourself. A budget is checked once
for a `FallbackModel`, before its first model.

**Failures.** `UsageLimitExceeded`, `ContentFilterError` and `RunCancelled` are final: `retries=`
does not apply. If a reply fails the run with `UnexpectedModelBehavior` before any of its calls has
begun, `resume` asks for it again.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_ai import (
    ModelResponse,
    ModelRetry,
    RequestUsage,
    RunUsage,
    ToolFailed,
    ToolReturn,
    ToolReturnPart,
)
from pydantic_ai.exceptions import ToolFailedError, ToolRetryError
from pydantic_ai.messages import ModelRequestAttempt
from pydantic_core import to_jsonable_python

from outlive import UnstorableValue
from outlive.adapter import Message, ModelUsage, Replies, Requested, Results, values
from outlive_pydantic_ai.history import MESSAGES

USAGE = TypeAdapter(RunUsage)
FAILURES = (ModelRetry, ToolRetryError, ValidationError, ToolFailed, ToolFailedError)
"""What the framework tells the model of, and goes on."""


@dataclass
class Reply:
    response: ModelResponse
    beside: dict[str, Any]
    """What a streamed request gives with its response, such as the mode of its output."""


class Replying(Replies[Reply]):
    def dump(self, reply: Reply) -> Any:
        return {**reply.beside, "response": MESSAGES.dump(reply.response)}

    def load(self, stored: Any) -> Reply:
        response = MESSAGES.load(stored["response"])
        assert isinstance(response, ModelResponse)
        return Reply(response, {key: stored[key] for key in stored.keys() - {"response"}})

    def calls(self, reply: Reply) -> list[Requested]:
        return MESSAGES.calls(reply.response)

    def usage(self, reply: Reply) -> ModelUsage:
        return usage_of(reply.response)

    def said(self, reply: Reply) -> list[Message]:
        return MESSAGES.spoken(reply.response)


def usage_of(paid: ModelResponse | ModelRequestAttempt) -> ModelUsage:
    used = paid.usage or RequestUsage()
    return ModelUsage(
        paid.model_name or "unknown",
        used.input_tokens,
        used.output_tokens,
        cached_tokens=used.cache_read_tokens,
        reasoning_tokens=used.output_reasoning_tokens,
    )


@dataclass
class Outcome:
    unit: dict[str, Any] = field(default_factory=dict)
    """The framework's own record: how the call ended, and what it enqueued, emitted and set."""
    value: Any = None
    """Kept apart, because that record is JSON, from which it would come back as another type."""
    usage: RunUsage = field(default_factory=RunUsage)
    notes: tuple[str, ...] = ()
    error: Exception | None = None
    """Never stored: the framework makes it anew from `unit`."""

    def given(self) -> Any:
        """Return it or raise it, as the framework expects, with the notes for the model."""
        if self.notes and isinstance(self.error, FAILURES):
            kind = (
                ToolFailed if isinstance(self.error, ToolFailed | ToolFailedError) else ModelRetry
            )
            raise kind("\n".join([str(self.error), *self.notes])) from self.error
        if self.error is not None:
            raise self.error
        if self.notes and isinstance(self.value, ToolReturn):
            return replace(self.value, return_value=[self.value.return_value, *self.notes])
        return [self.value, *self.notes] if self.notes else self.value


def storable(value: Any) -> Any:
    """What cannot be stored as it is, in the form that a model is shown."""
    if _can_store(value):
        return value
    if isinstance(value, ToolReturn):  # it must still say which part is for the model
        shown, metadata = storable(value.return_value), storable(value.metadata)
        if _can_store(kept := replace(value, return_value=shown, metadata=metadata)):
            return kept
    return to_jsonable_python(value, bytes_mode="base64", fallback=str)


def capture(value: Any) -> Any:
    return values.capture(storable(value))


def _can_store(value: Any) -> bool:
    try:
        values.capture(value)
    except UnstorableValue:
        return False
    return True


class Outcomes(Results[Outcome]):
    def dump(self, outcome: Outcome) -> Any:
        usage = USAGE.dump_python(outcome.usage, mode="json", exclude_defaults=True)
        value = capture(outcome.value)
        return {"unit": outcome.unit, "value": value, "usage": usage, "notes": outcome.notes}

    def load(self, stored: Any) -> Outcome:
        value, usage = values.restore(stored["value"]), USAGE.validate_python(stored["usage"])
        return Outcome(stored["unit"], value, usage, stored["notes"])

    def refusal(self, text: str) -> Outcome:
        # Unlike `ModelRetry`, this neither asks the model to try again nor spends a retry.
        return Outcome({"kind": "tool_failed", "message": text}, error=ToolFailed(text))

    def amended(self, result: Outcome, text: str, about: str) -> Outcome:
        return replace(result, notes=(*result.notes, text))

    def is_failure(self, result: Outcome) -> bool:
        kinds = ("model_retry", "tool_failed", "validation_error")
        return result.unit.get("kind") in kinds or isinstance(result.error, FAILURES)


class Shown(Outcomes):
    """Of a tool whose result goes to the model as it is, so that readers can have it at once."""

    def text(self, result: Outcome) -> str | None:
        if result.unit.get("kind") != "tool_return":
            return None
        value = result.given()
        content = value.return_value if isinstance(value, ToolReturn) else value
        return ToolReturnPart("", content).model_response_str()


class Verdicts(Outcomes):
    def refusal(self, text: str) -> Outcome:
        return Outcome({"kind": "model_retry"}, text)

    def amended(self, result: Outcome, text: str, about: str) -> Outcome:
        """Only a failure goes to the model."""
        return super().amended(result, text, about) if self.is_failure(result) else result

    def stands(self, outcome: Outcome) -> bool:
        """An output goes to the application, which needs the thing itself."""
        return _can_store(outcome.value)


REPLIES, OUTCOMES, SHOWN, VERDICTS = Replying(), Outcomes(), Shown(), Verdicts()
