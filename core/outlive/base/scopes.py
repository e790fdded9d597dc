"""`contextlib.contextmanager`, for scopes that a user's exception passes through.

That one assigns to the exception's `__traceback__`. A frozen dataclass refuses, and its refusal
would then be raised in the exception's place.
"""

import functools
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, ParamSpec, TypeVar, cast

P = ParamSpec("P")
T = TypeVar("T")


class _Scope(AbstractContextManager[T]):
    def __init__(self, steps: Iterator[T]) -> None:
        self._steps = cast(Generator[T, None, None], steps)

    def __enter__(self) -> T:
        return next(self._steps)

    def __exit__(self, _: Any, error: BaseException | None, where: TracebackType | None) -> bool:
        try:
            next(self._steps) if error is None else self._steps.throw(error)
        except StopIteration as end:
            return end is not error
        except BaseException as raised:
            # A generator turns a StopIteration that passes through it into a RuntimeError.
            is_wrapped = isinstance(error, StopIteration) and raised.__cause__ is error
            if error is None or not (raised is error or is_wrapped):
                raise
            BaseException.with_traceback(error, where)
            return False
        raise RuntimeError("A scope yields once.")


def scope(steps: Callable[P, Iterator[T]]) -> Callable[P, AbstractContextManager[T]]:
    @functools.wraps(steps)
    def enter(*args: P.args, **kwargs: P.kwargs) -> Any:
        return _Scope(steps(*args, **kwargs))

    return enter
