"""`--framework job`: the agent as a plain `@ledger.job`, whose model calls are steps."""

import asyncio
import inspect
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

from outlive import Durable, Ledger, current_run
from outlive_conformance.protocol import Blueprint, Message, Native, NotApplicable

JOB = "job"
MODEL_STEP = "model"


class Jobs:
    def durable(self, blueprint: Blueprint, ledger: Ledger, **settings: Any) -> Durable:
        tools = {tool.__name__: tool for tool in blueprint.tools}

        async def loop(text: str) -> str:
            said = [Message("user", text)]
            while True:
                reply: Message = await current_run().step.aio(MODEL_STEP, blueprint.model, said)
                if not reply.calls:
                    return reply.text
                said.append(reply)
                for call in reply.calls:
                    if inspect.iscoroutinefunction(tool := tools[call.tool]):
                        result = await tool(**call.args)
                    else:
                        result = await asyncio.to_thread(tool, **call.args)
                    said.append(Message("tool", str(result), answers=call.id))

        return ledger.job(loop, name=blueprint.name, **settings)

    async def history(self, agent: Any, thread: str, user: str) -> list[Message]:
        raise NotApplicable("A job has no history.")

    def native(
        self, blueprint: Blueprint, backend: str, folder: Path
    ) -> AbstractAsyncContextManager[Native]:
        raise NotApplicable("A job needs a ledger.")
