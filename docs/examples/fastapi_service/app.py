"""The HTTP service. No process remembers anything, so any request may reach any of them."""

import contextlib
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel
from stand_ins import Login, log_in
from support import ledger, pool, support

from outlive import (
    NotFound,
    Run,
    RunConflict,
    RunStream,
    ThreadWaiting,
    UsageError,
    Wait,
    WaitClosed,
)


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    # The worker continues runs that were approved, and those whose process died.
    async with ledger, pool, ledger.worker(support):
        yield


STATUS = {NotFound: 404, RunConflict: 409, ThreadWaiting: 409, WaitClosed: 409, UsageError: 422}


async def refuse(request: Request, error: Exception) -> JSONResponse:
    status = next(status for kind, status in STATUS.items() if isinstance(error, kind))
    return JSONResponse({"detail": str(error)}, status)


app = FastAPI(lifespan=lifespan, exception_handlers=dict.fromkeys(STATUS, refuse))

Who = Annotated[Login, Depends(log_in)]


class Message(BaseModel):
    thread: str
    text: str


class Decision(BaseModel):
    approve: bool
    reason: str | None = None


def own(who: Login, name: str) -> str:
    """Ids are shared within a tenant. Under this prefix, a user can name only their own."""
    return f"{who.user}/{name}"


def outcome(run: Run) -> ServerSentEvent:
    return ServerSentEvent(event="outcome", data={"status": run.status, "text": run.text})


async def accept(id: str, message: Message, who: Who) -> RunStream:
    """Commits the message, or refuses it, before the response begins."""
    thread, run_id = own(who, message.thread), own(who, id)
    return await support.stream(
        message.text, tenant=who.tenant, user=who.user, thread=thread, run_id=run_id
    ).start()


@app.put("/messages/{id}", response_class=EventSourceResponse)
async def send(stream: Annotated[RunStream, Depends(accept)]) -> AsyncIterator[ServerSentEvent]:
    """The reply as it is written. The run goes on if the browser leaves."""
    async for event in stream:
        if event.type == "agent_updated_stream_event":
            yield ServerSentEvent(event="agent", data=event.new_agent.name)
        elif event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
            yield ServerSentEvent(event="text", data=event.data.delta)
    yield outcome(stream.run)


async def find(id: str, who: Who) -> Run:
    return await ledger.scoped(who.tenant).runs.get.aio(own(who, id))


@app.get("/messages/{id}/events", response_class=EventSourceResponse)
async def follow(
    run: Annotated[Run, Depends(find)], last_event_id: Annotated[int, Header()] = 0
) -> AsyncIterator[ServerSentEvent]:
    """For an `EventSource`, which reconnects by itself and says how far it has got."""
    runs = ledger.scoped(run.tenant).runs
    async for step in runs.follow(run.id, after=last_event_id):
        data = {"kind": step.kind, "name": step.name}
        yield ServerSentEvent(event="step", id=str(step.seq), data=data)
    yield outcome(await runs.get.aio(run.id))


def staff(who: Who) -> Login:
    if not who.is_staff:
        raise HTTPException(403, "Only staff decide on refunds.")
    return who


@app.get("/approvals")
async def approvals(who: Annotated[Login, Depends(staff)]) -> list[dict[str, Any]]:
    waits = await ledger.scoped(who.tenant).waits.list.aio(status="open", kind="approval")
    return [{"id": wait.id, "run": wait.run_id, "args": wait.args} for wait in waits]


@app.put("/approvals/{id}")
async def decide(id: str, decision: Decision, who: Annotated[Login, Depends(staff)]) -> Wait:
    waits = ledger.scoped(who.tenant).waits
    if decision.approve:
        return await waits.approve.aio(id, by=who.user)
    return await waits.reject.aio(id, by=who.user, reason=decision.reason)
