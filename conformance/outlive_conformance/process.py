"""A real child, as a scenario holds it."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from outlive_conformance.child import Brief
from outlive_conformance.nursery import Nursery
from outlive_conformance.points import PATIENCE
from outlive_conformance.script import Ask
from outlive_conformance.service import Service


class Killed(Exception):
    """The suite killed the process before its command returned."""


class Process:
    def __init__(self, nursery: Nursery, brief: Brief, service: Service) -> None:
        self.number = brief.number
        self.brief = brief
        self._nursery, self._service = nursery, service
        self.pid, self._link = nursery.fork(brief)
        self._status: int | None = None
        self._reaping = threading.Lock()

    def call(self, command: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `command(app, ...)` in the child and return its result, or raise `Killed`."""
        self.begin(command, *args, **kwargs)
        return self.finish()

    def begin(self, command: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._service.model.scripts.update({a.text: a for a in args if isinstance(a, Ask)})
        with contextlib.suppress(ConnectionError):  # `finish` says what became of it
            self._link.send((command, args, kwargs))

    def finish(self, patience: float = PATIENCE) -> Any:
        if not self._link.poll(patience):
            self.signal(signal.SIGUSR1)  # it writes its threads' stacks to its log
            self._link.poll(1)
            raise TimeoutError(f"Process {self.number} gave no answer in {patience:g} s.")
        try:
            result, error = self._link.recv()
        except (EOFError, ConnectionError):
            code = self._reap()
            if self.killed and code == -signal.SIGKILL:
                raise Killed from None
            raise RuntimeError(f"Process {self.number} ended by itself, with {code}.") from None
        if error is not None:
            raise error
        return result

    @property
    def has_answered(self) -> bool:
        """Whether `finish` would return at once."""
        return self._link.poll()

    @property
    def killed(self) -> bool:
        return self.number in self._service.dead

    @property
    def output(self) -> str:
        """What it has printed and logged."""
        return self.brief.log.read_text(errors="replace") if self.brief.log.exists() else ""

    def signal(self, number: int) -> None:
        with self._reaping:
            if self._status is None:
                os.kill(self.pid, number)

    def kill(self) -> None:
        """SIGKILL. From now on the service drops its requests."""
        with self._service.changed:
            self._service.dead.add(self.number)
            self.signal(signal.SIGKILL)
            self._service.changed.notify_all()

    def freeze(self) -> None:
        self.signal(signal.SIGSTOP)
        self._nursery.wait(self.pid, os.WUNTRACED)

    def thaw(self) -> None:
        self.signal(signal.SIGCONT)

    def end(self) -> None:
        """Kill it, and return once it is gone."""
        self.kill()
        self._reap()
        self._link.close()

    def _reap(self) -> int:
        with self._reaping:
            if self._status is None:
                self._status = self._nursery.wait(self.pid)
            return os.waitstatus_to_exitcode(self._status)
