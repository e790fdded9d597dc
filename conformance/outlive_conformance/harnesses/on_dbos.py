"""The controls on DBOS: a message is a workflow, a tool is a step, and a new process recovers.

DBOS stores no history. A workflow keeps its messages in memory, where a replay builds them again,
and returns them. So no case fails for what a replay would add to a framework's own store.

As in the integrations' READMEs, model calls are steps too, and a failed workflow is rewound to its
failed step. The backend `dbos` is on SQLite, and is part of `--controls`. `dbos-postgres` is played
on request, in throwaway databases. Without the integrations the cases are skipped.

```sh
pip install dbos-google-adk dbos-openai-agents
outlive conformance --framework adk --framework openai-agents --backend dbos --backend dbos-postgres
```

The manual's figures are for DBOS 3.9, `dbos-google-adk` 0.1 and `dbos-openai-agents` 0.3, and are
the same for both integrations on both databases. DBOS runs a step again if its result was not
recorded, and leaves it to the step to be idempotent. `approved` and `rejected` do not apply, since
the integrations have no approvals. Nor does `racing-resumes`: DBOS recovers by executor id, which
no two living processes may share.
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from dbos import DBOS, SetWorkflowID

from outlive_conformance.peers import database_of
from outlive_conformance.protocol import (
    Blueprint,
    Envelope,
    Message,
    Native,
    NotApplicable,
    Outcome,
)

Turn: TypeAlias = Callable[[Blueprint, str], Awaitable[list[Message]]]
"""Runs the agent on a user's message, through its framework's integration, and gives all said."""

_POLL = 0.05
_NO_APPROVALS = "DBOS's integrations have no approvals."
_serving: list[Callable[[str], Awaitable[list[Message]]]] = []


@DBOS.workflow()
async def _answer(thread: str, text: str) -> list[Message]:
    return await _serving[-1](text)


def _step(tool: Callable[..., Any]) -> Callable[..., Any]:
    """Async, since the integrations order parallel steps only on the event loop."""

    @functools.wraps(tool)
    async def step(*args: Any, **kwargs: Any) -> Any:
        return await asyncio.to_thread(tool, *args, **kwargs)

    return DBOS.step()(step)


@contextlib.asynccontextmanager
async def launched(blueprint: Blueprint, folder: Path, turn: Turn) -> AsyncIterator[Native]:
    """Launching is what recovers the workflows that a dead process has left."""
    if blueprint.needs_approval:
        raise NotApplicable(_NO_APPROVALS)
    stepped = replace(blueprint, tools=[_step(tool) for tool in blueprint.tools])
    _serving[:] = [functools.partial(turn, stepped)]
    DBOS(
        config={
            "name": blueprint.name,
            "application_version": "1",
            "system_database_url": database_of(folder),
            "enable_otlp": False,
            "log_level": "WARNING",
        }
    )
    try:
        await asyncio.to_thread(DBOS.launch)
        yield _Native()
    finally:
        DBOS.destroy()


class _Native:
    async def send(self, message: Envelope) -> Outcome:
        with SetWorkflowID(message.run_id):
            await DBOS.start_workflow_async(_answer, message.thread, message.text)
        return await self._outcome(message)

    async def resume(self, message: Envelope) -> Outcome:
        """A killed workflow is being recovered already. A failed one goes back to its error."""
        status = await DBOS.get_workflow_status_async(message.run_id)
        if status is not None and status.status == "ERROR":
            steps = await DBOS.list_workflow_steps_async(message.run_id)
            failed = next((step["function_id"] for step in steps if step["error"]), None)
            await DBOS.rewind_workflow_async(message.run_id, start_step=failed)
        return await self._outcome(message)

    async def decide(self, message: Envelope, approved: bool) -> Outcome:
        raise NotApplicable(_NO_APPROVALS)

    async def history(self, thread: str, user: str) -> list[Message]:
        said: list[Message] = []
        for workflow in await DBOS.list_workflows_async():
            if workflow.input and workflow.input["args"][0] == thread:
                said += await self._result(workflow.workflow_id)
        return said

    async def _outcome(self, message: Envelope) -> Outcome:
        return Outcome("completed", text=(await self._result(message.run_id))[-1].text)

    async def _result(self, id: str) -> list[Message]:
        handle: Any = await DBOS.retrieve_workflow_async(id)
        said: list[Message] = await handle.get_result(polling_interval_sec=_POLL)
        return said
