"""The HTTP service. No process remembers anything, so any request may reach any of them."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel
from stand_ins import Login, log_in
from support import ledger, pool, support

from outlive import Caller, NotFound, Thread, UsageError, Wait, WaitClosed, agui


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    # The worker continues runs that were approved, and those whose process died.
    async with ledger, pool, ledger.worker(support):
        yield


STATUS = {NotFound: 404, WaitClosed: 409, UsageError: 422}


async def refuse(request: Request, error: Exception) -> JSONResponse:
    status = next(status for kind, status in STATUS.items() if isinstance(error, kind))
    return JSONResponse({"detail": str(error)}, status)


app = FastAPI(lifespan=lifespan, exception_handlers=dict.fromkeys(STATUS, refuse))

Who = Annotated[Login, Depends(log_in)]


async def customer(request: Request) -> Caller:
    login = await log_in(request)
    return Caller(tenant=login.tenant, user=login.user)


def is_small(caller: Caller, wait: Wait) -> bool:
    """A customer confirms a small refund. The others wait for staff."""
    return wait.tool == "pay_back" and wait.args is not None and wait.args["cents"] <= 500


app.mount("/agent", agui.create_app(support, who=customer, may_answer=is_small))


@app.get("/threads")
async def threads(who: Who) -> list[Thread]:
    return await ledger.scoped(who.tenant).threads.list.aio(user=who.user)


class Fork(BaseModel):
    thread: str
    at: str


@app.post("/forks")
async def fork(fork: Fork, who: Who) -> Thread:
    """A thread with the messages before `at`. What the old one has paid is not paid again."""
    return await ledger.scoped(who.tenant).threads.fork.aio(fork.thread, at=fork.at, user=who.user)


class Decision(BaseModel):
    approve: bool
    reason: str | None = None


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


app.mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))
