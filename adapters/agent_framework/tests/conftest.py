"""A scripted model and a bank, whose calls are counted in a file that outlives a killed child."""

import copy
import json
import uuid

import pytest
from agent_framework import (
    BaseChatClient,
    ChatMiddlewareLayer,
    ChatResponse,
    Content,
    FunctionInvocationLayer,
    Message,
    tool,
)
from bank_world import BankWorld


class Scripted(FunctionInvocationLayer, ChatMiddlewareLayer, BaseChatClient):
    """A chat client whose replies are the contents that `respond(messages, options)` returns."""

    def __init__(self, respond, **settings):
        super().__init__(**settings)
        self.respond = respond

    def _inner_get_response(self, *, messages, stream, options, **kwargs):
        async def whole():
            return ChatResponse(
                messages=[Message("assistant", self.respond(messages, options))],
                model="scripted",
                usage_details={"input_token_count": 10, "output_token_count": 2},
                response_format=options.get("response_format"),
            )

        async def updates():
            for update in (await whole()).to_updates():
                yield update

        if not stream:
            return whole()
        return self._build_response_stream(
            updates(), response_format=options.get("response_format")
        )


class World(BankWorld):
    def model(self, name, *steps):
        """A step is a text, or calls as (tool, arguments). Ids are new each time it is asked."""

        def respond(messages, options):
            step = 0
            for message in messages:
                if message.role == "user" and message.text and "interrupted" not in message.text:
                    step = 0
                for content in message.contents:
                    if (content.call_id or "").startswith(f"{name}-"):
                        step = int(content.call_id.split("-")[-2]) + 1
            self.asked.append(copy.deepcopy(list(messages)))
            self.note(f"{name} {step}")
            if isinstance(steps[step], str):
                return [Content.from_text(steps[step])]
            return [
                Content.from_function_call(
                    f"{name}-{step}-{uuid.uuid4().hex}", called, arguments=json.dumps(arguments)
                )
                for called, arguments in steps[step]
            ]

        return Scripted(respond)

    def heard(self):
        """The tool results in the latest request to a model."""
        contents = (content for message in self.asked[-1] for content in message.contents)
        return [content.result for content in contents if content.type == "function_result"]


@pytest.fixture
def scripted():
    return Scripted


@pytest.fixture
def world(tmp_path, sqlite_url):
    return World(tmp_path / "events", sqlite_url)


@pytest.fixture
def refund(world):
    return world.refunds(tool)
