"""What you would replace: the login, the bank and the model."""

import asyncio
import os
import re
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import psycopg
from agents import Model, ModelResponse, Usage
from agents.testing import assistant_message, function_call
from fastapi import HTTPException, Request
from openai.types.responses import Response, ResponseCompletedEvent, ResponseTextDeltaEvent


@dataclass(frozen=True)
class Login:
    tenant: str
    user: str
    is_staff: bool = False


SESSIONS = {
    "acme-ann": Login("acme", "ann"),
    "acme-cy": Login("acme", "cy"),
    "acme-bob": Login("acme", "bob", is_staff=True),
    "globex-ann": Login("globex", "ann"),
    "globex-dee": Login("globex", "dee", is_staff=True),
}


async def log_in(request: Request) -> Login:
    """Whoever has no cookie is Ann, so that the page works as it is."""
    if (session := request.cookies.get("session", "acme-ann")) not in SESSIONS:
        raise HTTPException(401, "Log in first.")
    return SESSIONS[session]


@dataclass
class Bank:
    """It pays as often as it is asked."""

    url: str

    async def refund(self, order_id: str, cents: int, *, reference: str) -> str:
        query = "INSERT INTO bank VALUES (DEFAULT, %s, %s, %s) RETURNING receipt"
        return f"r-{(await self._ask(query, reference, order_id, cents))[0]}"

    async def find(self, *, reference: str) -> str | None:
        row = await self._ask("SELECT receipt FROM bank WHERE reference = %s", reference)
        return None if row is None else f"r-{row[0]}"

    async def _ask(self, query: str, *values: object) -> Any:
        connecting = psycopg.AsyncConnection.connect(
            self.url, autocommit=True, application_name=f"bank client {os.getpid()}"
        )
        async with await connecting as db:
            return await (await db.execute(query, values)).fetchone()


HELP = (
    'I can help with your orders. Tell me the number of one, as in "Refund order 18", and I will '
    "pay it back in full. You confirm a small refund yourself, and our staff approve a large one."
)


class StandInModel(Model):
    """It refunds the order that a message names, and passes on what the tool says."""

    async def get_response(
        self, system_instructions: str | None, input: Any, *_: Any, **__: Any
    ) -> ModelResponse:
        last = input[-1]
        if last.get("type") == "function_call_output":
            item = assistant_message(last["output"])
        elif order := re.search(r"\d+", last["content"]):
            item = function_call("refund", {"order_id": order[0]}, call_id=uuid.uuid4().hex)
        else:
            item = assistant_message(HELP)
        return ModelResponse(output=[item], usage=Usage(), response_id=None)

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        [item] = (await self.get_response(*args, **kwargs)).output
        text = item.content[0].text if item.type == "message" else ""
        for word in re.findall(r"\S+\s*", text):
            yield ResponseTextDeltaEvent.construct(type="response.output_text.delta", delta=word)
            await take_time()
        whole = Response.construct(id="stand-in", status="completed", output=[item])
        yield ResponseCompletedEvent(type="response.completed", sequence_number=0, response=whole)


async def take_time() -> None:
    await asyncio.sleep(0.1)
