import asyncio
import contextvars
import inspect
import threading

import pytest

from outlive.base import flow

who = contextvars.ContextVar("who")


class Caller:
    @flow.operation
    def attempt(self, fn, *, inline=False):
        try:
            return (yield from flow.call(fn, inline=inline))
        except KeyError:
            yield from flow.sleep(0)
            return "caught"


attempt = Caller().attempt


async def read_who():
    return who.get()


@pytest.mark.parametrize("fn", [who.get, read_who, lambda: read_who()])
async def test_both_forms_call_sync_and_async_functions_in_the_callers_context(fn):
    who.set("ann")
    assert attempt(fn) == await attempt.aio(fn) == "ann"


async def test_a_steps_error_is_raised_inside_the_flow():
    assert attempt({}.popitem) == await attempt.aio({}.popitem) == "caught"


async def test_stop_iteration_from_a_function_is_an_error_and_not_a_hang():
    with pytest.raises(RuntimeError, match="StopIteration"):
        attempt(iter(()).__next__)
    with pytest.raises(RuntimeError, match="StopIteration"):
        await asyncio.wait_for(attempt.aio(iter(()).__next__), 30)


async def test_a_sync_function_leaves_the_loop_unless_it_is_inline():
    assert await attempt.aio(threading.get_ident) != threading.get_ident()
    assert await attempt.aio(threading.get_ident, inline=True) == threading.get_ident()


async def test_a_cancelled_flow_can_still_take_steps_to_clean_up():
    started, cleaned = asyncio.Event(), []

    def body():
        try:
            started.set()
            yield from flow.sleep(3600)
        finally:
            yield from flow.call(lambda: cleaned.append(True))

    task = asyncio.create_task(flow.arun(body()))
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert cleaned


async def test_only_a_blocking_call_on_an_event_loop_cannot_wait():
    assert not flow.run(flow.can_wait())
    assert await flow.arun(flow.can_wait())
    assert await asyncio.to_thread(flow.run, flow.can_wait())


def test_an_operation_shows_its_parameters():
    assert list(inspect.signature(attempt).parameters) == ["fn", "inline"]
