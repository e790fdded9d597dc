import json
import re

import pytest
from pydantic_ai import ModelResponse, RequestUsage, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel


class World:
    """Scripted models, and what they were asked."""

    def __init__(self):
        self.asked = []
        self.sent = []

    def model(self, *steps):
        """A step is a text, a (tool, arguments) pair or a list of those. The last one repeats."""

        def reply(messages):
            self.asked.append(messages)
            done = sum(isinstance(message, ModelResponse) for message in messages)
            step = steps[min(done, len(steps) - 1)]
            return [step] if isinstance(step, tuple) else step

        async def respond(messages, info):
            step = reply(messages)
            # Some providers use the same ids in every reply.
            calls = [] if isinstance(step, str) else enumerate(step)
            parts = [ToolCallPart(name, args, f"call_{at}") for at, (name, args) in calls]
            usage = RequestUsage(input_tokens=10, output_tokens=2)
            return ModelResponse(parts or [TextPart(step)], usage=usage)

        async def stream(messages, info):
            if isinstance(step := reply(messages), str):
                for word in re.findall(r"\S+\s*", step):
                    yield word
            else:
                for at, (name, args) in enumerate(step):
                    yield {at: DeltaToolCall(name, json.dumps(args), tool_call_id=f"call_{at}")}

        return FunctionModel(respond, stream_function=stream, model_name="scripted")

    def heard(self):
        """The tools' results in the latest request."""
        parts = (part for message in self.asked[-1] for part in message.parts)
        return [part.model_response_str() for part in parts if isinstance(part, ToolReturnPart)]


@pytest.fixture
def world():
    return World()


@pytest.fixture
def pay(world):
    async def pay(to: str, cents: int = 100) -> str:
        """Pay someone."""
        world.sent.append((to, cents))
        return f"paid {to} {cents}"

    return pay
