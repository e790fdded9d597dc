"""A scripted model and a bank, whose calls are counted in a file that outlives a killed child."""

import uuid

import pytest
from agents import Usage, function_tool
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from bank_world import BankWorld
from openai.types.responses import Response, ResponseCompletedEvent


class World(BankWorld):
    def model(self, name, *steps):
        """A step is a text, or calls as (tool, arguments). Ids are new each time it is asked."""

        def respond(call):
            step = 0
            for item in call.input:
                if item.get("role") == "user" and "interrupted" not in str(item["content"]):
                    step = 0
                elif item.get("call_id", "").startswith(f"{name}-"):
                    step = int(item["call_id"].split("-")[1]) + 1
            self.asked.append(call)
            self.note(f"{name} {step}")
            if isinstance(steps[step], str):
                output = [assistant_message(steps[step])]
            else:
                output = [
                    function_call(tool, args, call_id=f"{name}-{step}-{uuid.uuid4().hex}")
                    for tool, args in steps[step]
                ]
            usage = Usage(requests=1, input_tokens=10, output_tokens=2, total_tokens=12)
            return ModelStep(output=output, usage=usage)

        return ScriptedModel([ModelStep.respond(respond)] * 12)

    def scripted(self, *steps, name="model"):
        """A step is a text, or a reply's items. It is given once those before are answered."""

        def respond(call):
            answered = {i["call_id"] for i in call.input if i.get("type", "").endswith("_output")}
            number, step = next(
                (number, step)
                for number, step in enumerate(steps)
                if isinstance(step, str) or step[-1]["call_id"] not in answered
            )
            self.asked.append(call)
            self.note(f"{name} {number}")
            if isinstance(step, str):
                return ModelStep(output=[assistant_message(step)])
            reply = Response.construct(id="resp", output=step)
            if not call.streamed:
                return ModelStep(output=reply.output)
            return ModelStep.stream(
                [
                    ResponseCompletedEvent(
                        type="response.completed", response=reply, sequence_number=0
                    )
                ]
            )

        return ScriptedModel([ModelStep.respond(respond)] * 24)

    def heard(self):
        """The tool results in the latest request to a model."""
        items = self.asked[-1].input
        return [item["output"] for item in items if item.get("type") == "function_call_output"]


@pytest.fixture
def world(tmp_path, sqlite_url):
    return World(tmp_path / "events", sqlite_url)


@pytest.fixture
def either_world(tmp_path, url):
    return World(tmp_path / "events", url)


@pytest.fixture
def refund(world):
    return world.refunds(function_tool)
