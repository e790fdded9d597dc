"""Crash-test your own agent: a real SIGKILL at each of its crash points, then its recovery."""

import asyncio
import contextlib
import functools
import inspect
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast
from unittest.mock import patch

from outlive import Run, UsageError
from outlive.base import background
from outlive.db import Store
from outlive.db.cipher import Encryption
from outlive.db.database import Database, all_databases
from outlive.db.keys import keyring
from outlive.db.location import SqliteFile
from outlive_conformance import probes
from outlive_conformance.databases import Files
from outlive_conformance.points import PATIENCE
from outlive_conformance.stage import LONG_LEASE, let_pass

T = TypeVar("T")


class CrashTest:
    """Runs your code in forks of the test's process, on a throwaway ledger for each case.

    The crash points lie before and after each commit, and each call of an `outside` fake. During a
    case, and in its `check`, every `Ledger` reaches one SQLite file that began empty. Your code's
    result is pickled on its way to `check`, and a `Run` arrives without its `output`.

    Args:
        downtime: Seconds that the ledger takes to have passed between a kill and the recovery.
            The default is longer than the default `settle_after`.
        patience: Seconds of silence after which a process counts as stuck.
    """

    def __init__(self, *, downtime: float = 120, patience: float = PATIENCE) -> None:
        self._downtime, self._patience = downtime, patience
        self._factories: list[Callable[[], object]] = []
        self._fakes: list[Any] = []
        self._link: Connection | None = None  # set in a fork only
        self._turn = threading.Lock()

    def outside(self, make: Callable[[], T]) -> T:
        """A stand-in for a fake service that no kill touches. Each case gets a new `make()`.

        The moments before and after each call of it are crash points. Arguments and results are
        pickled on their way.
        """
        self._factories.append(make)
        self._fakes.append(make())
        return cast(T, _Outside(self, len(self._fakes) - 1))

    def run(
        self,
        start: Callable[[], Any],
        check: Callable[[Any], object],
        *,
        recover: Callable[[], Any] | None = None,
        only: str | None = None,
    ) -> list[str]:
        """Run `start` once undisturbed, then kill it at each point that it passed.

        After a kill a new process calls `recover`, by default `start` again. `check` then gets
        what that returned, and asserts on it, on the fakes and on the ledger. All three may be
        async. Returns the points at which a process was killed, or raises `AssertionError` with
        those that failed. `only` names one point to try.
        """
        __tracebackhide__ = True
        killed, failures = [], {}
        with tempfile.TemporaryDirectory(prefix="outlive-crashes-") as folder:
            files = Files(Path(folder))
            with self._case(files, Path(folder)):
                points, result = self._fork(start, None)
                _finish(check(result))
            if not points:
                raise UsageError("The function neither wrote to a ledger nor called `outside`.")
            if only is not None and only not in points:
                raise UsageError(f"There is no point {only!r}. There are: {', '.join(points)}.")
            for point in [only] if only else points:
                with self._case(files, Path(folder)) as store:
                    try:
                        passed, result = self._fork(start, point)
                        if point in passed:  # parallel commits can merge, and leave fewer points
                            killed.append(point)
                            let_pass(store, self._downtime)
                            _, result = self._fork(recover or start, None)
                        _finish(check(result))
                    except _failures() as error:
                        failures[point] = error
        if failures:
            lines = "".join(f"\n  {at}: {_gist(error)}" for at, error in failures.items())
            first = next(iter(failures))
            raise AssertionError(
                f"{len(failures)} of {len(killed)} kills went wrong:{lines}\n"
                f'Replay one with only="{first}".'
            ) from failures[first]
        return killed

    @contextlib.contextmanager
    def _case(self, files: Files, parent: Path) -> Iterator[Store]:
        """New fakes, and one empty file behind every ledger, whenever it is made."""
        self._fakes[:] = [make() for make in self._factories]
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent)))
            file = SqliteFile(Path(stack.enter_context(files.lend(folder)).url))
            for name in ("locate", "placed"):
                stack.enter_context(patch(f"outlive.ledger.{name}", lambda *_: file))
            theirs = all_databases()
            keys = next((d.encryption.ring for d in theirs if d.encryption.ring), keyring(None))
            database = Database(file, lease=LONG_LEASE, timeout=30, encryption=Encryption(keys))
            stack.callback(database.close)
            for one in theirs:
                stack.enter_context(one.replaced_by(database))
            yield Store(database)

    def _fork(self, work: Callable[[], Any], last: str | None) -> tuple[list[str], Any]:
        """The points that `work` passed, and its result unless it was killed at `last`."""
        ours, theirs = Pipe()
        _flush()
        if (pid := os.fork()) == 0:
            ours.close()
            self._live(work, theirs)
        theirs.close()
        try:
            return self._serve(ours, last)
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            ours.close()

    def _serve(self, link: Connection, last: str | None) -> tuple[list[str], Any]:
        passed: list[str] = []
        seen = Counter[str]()

        def is_last(kind: str) -> bool:
            seen[kind] += 1
            passed.append(f"{kind}-{seen[kind]}")
            return passed[-1] == last

        while link.poll(self._patience):
            try:
                request = link.recv()
            except EOFError:
                raise AssertionError("The process ended by itself.") from None
            match request:
                case "returned", result:
                    return passed, result
                case "raised", text:
                    raise AssertionError(f"The process raised {text}")
                case "commit", when:
                    if is_last(f"{when}-commit"):
                        return passed, None
                    link.send((None, None))
                case "get", fake, name:
                    link.send(_outcome(functools.partial(getattr, self._fakes[fake], name)))
                case "call", fake, name, args, kwargs:
                    label = "call" if name == "__call__" else name
                    if is_last(f"before-{label}"):
                        return passed, None
                    method = getattr(self._fakes[fake], name)
                    outcome = _outcome(functools.partial(method, *args, **kwargs))
                    if is_last(f"after-{label}"):
                        return passed, None
                    link.send(outcome)
        raise AssertionError(f"The process was stuck for {self._patience:g} s.")

    def _live(self, work: Callable[[], Any], link: Connection) -> NoReturn:
        self._link = link
        try:
            probes.install(lambda when, writes: self._ask("commit", when))
            result = work()
            if inspect.isawaitable(result):
                result = asyncio.run(_awaited(result))
            if isinstance(result, Run):  # a framework's own result holds live objects
                result = result.model_copy(update={"output": None})
            _flush()
            self._ask("returned", result)
        except BaseException as error:
            _flush()
            self._ask("raised", f"{error!r}\n{traceback.format_exc()}")
        finally:
            os._exit(1)

    def _ask(self, *request: Any) -> Any:
        assert self._link is not None
        with self._turn:
            self._link.send(request)
            value, error = self._link.recv()
        if error is not None:
            raise error
        return value


class _Outside:
    """In the test's process, the current case's fake. In a fork, a line to it."""

    def __init__(self, test: CrashTest, number: int) -> None:
        vars(self).update(_test=test, _number=number)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise UsageError(f"Each case gets a new fake, so set {name} where the fake is made.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__("__call__")(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        test, number = vars(self)["_test"], vars(self)["_number"]
        found = getattr(test._fakes[number], name)
        if test._link is None:
            return found
        if not callable(found):
            return test._ask("get", number, name)

        @functools.wraps(found)
        def call(*args: Any, **kwargs: Any) -> Any:
            return test._ask("call", number, name, args, kwargs)

        @functools.wraps(found)
        async def call_async(*args: Any, **kwargs: Any) -> Any:
            return await asyncio.to_thread(call, *args, **kwargs)

        return call_async if inspect.iscoroutinefunction(found) else call


async def _awaited(result: Awaitable[T]) -> T:
    return await result


def _finish(result: Any) -> Any:
    return background.block_on(_awaited(result)) if inspect.isawaitable(result) else result


def _outcome(call: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return _finish(call()), None
    except Exception as error:
        return None, error


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def _failures() -> tuple[type[BaseException], ...]:
    """What `pytest.fail` raises is no `Exception`."""
    pytest = sys.modules.get("pytest")
    return (Exception, pytest.fail.Exception) if pytest else (Exception,)


def _gist(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or repr(error)
