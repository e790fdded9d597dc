"""What you would replace: the login, the bank and the model."""

import os
import re
import uuid
from dataclasses import dataclass
from typing import Annotated, Any

import psycopg
from agents import Model
from agents.testing import ModelCall, ModelStep, ScriptedModel, assistant_message, function_call
from fastapi import Cookie, HTTPException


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


async def log_in(session: Annotated[str, Cookie()] = "") -> Login:
    if session not in SESSIONS:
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


def scripted_model() -> str | Model:
    """It refunds the order that a message names, and passes on what the tool says."""

    def reply(call: ModelCall) -> list[Any]:
        model.enqueue(ModelStep.respond(reply))
        last = call.input[-1]
        if last.get("type") == "function_call_output":
            return [assistant_message(last["output"])]
        if order := re.search(r"\d+", last["content"]):
            return [function_call("refund", {"order_id": order[0]}, call_id=uuid.uuid4().hex)]
        return [assistant_message("Which order is it about?")]

    model = ScriptedModel([ModelStep.respond(reply)] * 100)
    return model
