"""One body for the sync and the async form of an operation.

An operation is a generator that yields the steps that would block. `run` performs them in the
calling thread and `arun` awaits them, so no rule is written twice.
"""

import asyncio
import contextvars
import functools
import inspect
import time
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import (
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    Self,
    TypeAlias,
    TypeVar,
    overload,
)

P = ParamSpec("P")
T = TypeVar("T")


class Blocking(Protocol):
    def run(self) -> Any: ...

    def arun(self) -> Awaitable[Any]: ...


Flow: TypeAlias = Generator[Blocking, Any, T]


def run(flow: Flow[T]) -> T:
    resume: Callable[[Any], Blocking] = flow.send
    value: Any = None
    while True:
        try:
            step = resume(value)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        try:
            resume, value = flow.send, step.run()
        except BaseException as error:
            resume, value = flow.throw, error


async def arun(flow: Flow[T]) -> T:
    resume: Callable[[Any], Blocking] = flow.send
    value: Any = None
    while True:
        try:
            step = resume(value)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        try:
            resume, value = flow.send, await step.arun()
        except GeneratorExit:
            raise
        except BaseException as error:
            resume, value = flow.throw, error


def is_async(fn: object) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def takes_one(fn: object) -> bool:
    """Whether it is a function that can be called with one argument, and is no generator."""
    if not callable(fn) or inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        return False
    try:
        inspect.signature(fn).bind(None)
    except TypeError:
        return False
    except ValueError:  # some builtins do not say
        pass
    return True


def on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def for_future(fn: Callable[..., T], *args: Any) -> T:
    """Call `fn`. An asyncio future cannot carry StopIteration, and would never finish."""
    try:
        return fn(*args)
    except StopIteration as error:
        raise RuntimeError("function raised StopIteration") from error


@dataclass(slots=True)
class _Sleep:
    seconds: float

    def run(self) -> None:
        time.sleep(self.seconds)

    async def arun(self) -> None:
        await asyncio.sleep(self.seconds)


@dataclass(slots=True)
class _Call:
    fn: Callable[[], Any]
    inline: bool

    def run(self) -> Any:
        result = self.fn()
        if not inspect.isawaitable(result):
            return result

        async def finish() -> Any:
            return await result

        # This thread may be running a loop of its own, which cannot be entered again.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(contextvars.copy_context().run, asyncio.run, finish()).result()

    async def arun(self) -> Any:
        direct = self.inline or is_async(self.fn)
        result = self.fn() if direct else await asyncio.to_thread(for_future, self.fn)
        return await result if inspect.isawaitable(result) else result


@dataclass(slots=True)
class _Uninterrupted:
    flow: Flow[Any]

    def run(self) -> Any:
        return run(self.flow)

    async def arun(self) -> Any:
        task, cancelled = asyncio.ensure_future(arun(self.flow)), None
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancelled = error
        if cancelled is not None and not task.cancelled():
            raise cancelled from task.exception()
        return task.result()


class _CanWait:
    def run(self) -> bool:
        return not on_event_loop()

    async def arun(self) -> bool:
        return True


class _Performer:
    def run(self) -> Callable[[Flow[T]], T]:
        return run

    async def arun(self) -> Callable[[Flow[T]], Awaitable[T]]:
        return arun


def as_function(flow: Flow[Any]) -> Flow[Callable[[], Any]]:
    """For `call`: a function that performs `flow` in the form, sync or async, of this one."""
    return functools.partial((yield _Performer()), flow)


def sleep(seconds: float) -> Flow[None]:
    yield _Sleep(seconds)


def call(fn: Callable[[], Any], *, inline: bool = False) -> Flow[Any]:
    """Call a function, sync or async. From async code a sync one gets a thread, unless `inline`."""
    return (yield _Call(fn, inline))


def uninterrupted(flow: Flow[T]) -> Flow[T]:
    """A cancellation takes effect only when `flow` has ended."""
    return (yield _Uninterrupted(flow))  # type: ignore[no-any-return]


def can_wait() -> Flow[bool]:
    """Whether sleeping here leaves every event loop free."""
    return bool((yield _CanWait()))


class Operation(Generic[P, T]):
    """Call it to block, await `.aio(...)` from async code, or `yield from .flow(...)`."""

    def __init__(self, flow: Callable[P, Flow[T]]) -> None:
        self.flow = flow

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return run(self.flow(*args, **kwargs))

    async def aio(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return await arun(self.flow(*args, **kwargs))

    @property
    def __wrapped__(self) -> Callable[P, Flow[T]]:
        """Lets `inspect.signature` and `help` see the parameters."""
        return self.flow


class operation(Generic[P, T]):
    """Turn a method that is written as a flow into an `Operation`."""

    def __init__(self, method: Callable[Concatenate[Any, P], Flow[T]]) -> None:
        self._method = method
        functools.update_wrapper(self, method)  # type: ignore[arg-type]

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...

    @overload
    def __get__(self, instance: object, owner: type) -> Operation[P, T]: ...

    def __get__(self, instance: object, owner: type) -> Self | Operation[P, T]:
        if instance is None:
            return self
        return Operation(self._method.__get__(instance, owner))
