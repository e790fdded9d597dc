"""Waiting, in a thread or on any event loop, for what another thread or task brings about."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from outlive.base.flow import Flow


class Bells:
    """One for each topic, so that a change wakes only those whom it concerns."""

    def __init__(self) -> None:
        self._listeners: dict[Hashable, list[Callable[[], object]]] = {}
        self._lock = threading.Lock()

    def topics(self) -> list[Hashable]:
        """Those that someone waits for."""
        with self._lock:
            return list(self._listeners)

    def ring(self, topic: Hashable) -> None:
        for wake in tuple(self._listeners.get(topic, ())):
            with contextlib.suppress(RuntimeError):  # its loop has been closed
                wake()

    def wait(self, topic: Hashable, ready: Callable[[], bool], seconds: float) -> Flow[None]:
        """Return at the next ring, after `seconds`, or at once if `ready`."""
        yield _Wait(self, topic, ready, seconds)

    @contextlib.contextmanager
    def listening(self, topic: Hashable, wake: Callable[[], object]) -> Iterator[None]:
        with self._lock:
            self._listeners.setdefault(topic, []).append(wake)
        try:
            yield
        finally:
            with self._lock:
                self._listeners[topic].remove(wake)
                if not self._listeners[topic]:
                    del self._listeners[topic]


@dataclass(slots=True)
class _Wait:
    bells: Bells
    topic: Hashable
    ready: Callable[[], bool]
    seconds: float

    def run(self) -> None:
        rung = threading.Event()
        with self.bells.listening(self.topic, rung.set):
            if not self.ready():
                rung.wait(self.seconds)

    async def arun(self) -> None:
        rung, loop = asyncio.Event(), asyncio.get_running_loop()
        timer = loop.call_later(self.seconds, rung.set)
        try:
            with self.bells.listening(self.topic, lambda: loop.call_soon_threadsafe(rung.set)):
                if not self.ready():
                    await rung.wait()
        finally:
            timer.cancel()
