"""Takes one program to its end, on the stock runner or on `durable`. The world notes the ending."""

import asyncio
import contextlib
import gc
import os
import signal
import traceback
import warnings
from typing import Any

from outlive import Ledger, Run, RunStatus, Wait, WaitKind
from outlive_conformance.databases import Schema, Site
from outlive_conformance.differential.program import THREAD, USER, Framework, Program
from outlive_conformance.differential.values import text
from outlive_conformance.differential.world import (
    INPUT_TOKENS,
    OUTPUT_TOKENS,
    PAUSE,
    Fault,
    World,
)
from outlive_conformance.points import PATIENCE

_MOST_ATTEMPTS = 12
_END_LEASES = ";".join(
    f"UPDATE {table} SET due_at = 0 WHERE owner IS NOT NULL"
    for table in ("outlive_runs", "outlive_effects")
)


def on_stock(framework: Framework, program: Program, world: World) -> Exception | None:
    """Returns the error in which it ended, if any."""

    async def run() -> Exception | None:
        stock, failure = framework.stock(program.build(world), program), None
        try:
            for input in program.inputs:
                _end(world, framework.result(await stock.run(input), program))
        except Exception as error:
            _end(world, {"output": _raised(failure := error)})
        calls = sum(note.name not in program.unseen for note in world.noted("answered"))
        usage = _usage(calls, calls * INPUT_TOKENS, calls * OUTPUT_TOKENS)
        _end(world, await stock.stored() | usage)
        return failure

    return asyncio.run(asyncio.wait_for(run(), PATIENCE))


def on_durable(framework: Framework, program: Program, world: World, site: Site) -> None:
    def finish() -> None:
        asyncio.run(asyncio.wait_for(_finish(framework, program, world, site.url), PATIENCE))

    if world.disturbance.kind != "killed":
        return finish()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        try:
            gc.disable()  # or a collection would copy every page of the parent's
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(int(PATIENCE))
            finish()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    world.reload()
    if code == 0:
        return None
    if code != -signal.SIGKILL:
        raise RuntimeError(f"The process that was to be killed ended with {code}.")
    world.note("interrupted")
    if isinstance(site, Schema):  # SQLite sees for itself that the owner is dead
        site.execute(_END_LEASES)
    return finish()


def is_fault(error: BaseException | None) -> bool:
    """Whether it is a case's own `Fault`, however the framework has wrapped that."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_fault, error.exceptions))
    return error is not None and (
        isinstance(error, Fault) or is_fault(error.__cause__ or error.__context__)
    )


async def _finish(framework: Framework, program: Program, world: World, url: str) -> None:
    for _ in range(_MOST_ATTEMPTS):
        with contextlib.closing(Ledger(url)) as ledger:
            world.ledger = ledger
            agent = framework.durable(program.build(world), ledger, effects=world.policies)
            turn = len(world.noted("ended", "output"))
            try:
                run = await agent.run(
                    program.inputs[turn], thread=THREAD, user=USER, run_id=f"run-{turn}"
                )
            except Exception as error:
                if is_fault(error) and not world.noted("interrupted", "failed"):
                    world.note("interrupted", "failed")
                    continue
                world.note("error", value=" ".join(f"{type(error).__name__}: {error}".split()))
                _end(world, {"output": _raised(error)})
            else:
                if run.waits:
                    world.note("interrupted")
                    for wait in run.waits:
                        await _answer(ledger, wait, program, world)
                    continue
                completed = run.status is RunStatus.COMPLETED
                _end(world, framework.result(run.output, program) if completed else _stuck(run))
                if completed and turn + 1 < len(program.inputs):
                    continue
            total = await ledger.usage.total.aio()
            # An unseen model may be asked more often than on stock, and each answer counts.
            unseen = sum(note.name in program.unseen for note in world.noted("answered"))
            usage = _usage(
                total.model_calls - unseen,
                total.input_tokens - unseen * INPUT_TOKENS,
                total.output_tokens - unseen * OUTPUT_TOKENS,
            )
            return _end(world, await framework.stored(agent, program) | usage)
    return _end(world, {"output": f"still waiting after {_MOST_ATTEMPTS} attempts"})


async def _answer(ledger: Ledger, wait: Wait, program: Program, world: World) -> None:
    if wait.kind is WaitKind.APPROVAL:
        await ledger.waits.approve.aio(wait.id, by=USER)
    else:
        await ledger.waits.answer.aio(wait.id, program.answer, by=USER)
    plan = world.disturbance
    if wait.payload == PAUSE or (plan.kind, plan.at) == ("approval", wait.tool):
        world.note("waited")


def _end(world: World, aspects: dict[str, Any]) -> None:
    for aspect, value in aspects.items():
        world.note("ended", aspect, text(value))


def _raised(error: Exception) -> str:
    return f"raised {type(error).__name__}"


def _stuck(run: Run) -> dict[str, Any]:
    return {"output": f"{run.status} ({run.reason}): {run.error}"}


def _usage(calls: int, input_tokens: int, output_tokens: int) -> dict[str, Any]:
    """On stock, what the models were paid. On `durable`, what the ledger says that they were."""
    return {"usage": {"calls": calls, "input": input_tokens, "output": output_tokens}}
