"""Bounding a blocking call without moving it off its thread, which only the main one allows."""

import inspect
import signal
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_SIGNAL = signal.SIGURG  # ignored by default, so one that comes too late does nothing


class _Overdue(BaseException):
    """No `Exception`, which a loop of retries would swallow."""


def is_available() -> bool:
    is_main = threading.current_thread() is threading.main_thread()
    is_real = inspect.isbuiltin(threading.get_ident)  # gevent's gives no thread to send a signal to
    is_blocked = _SIGNAL in signal.pthread_sigmask(signal.SIG_BLOCK, ())
    if not (is_main and is_real) or is_blocked or signal.getsignal(_SIGNAL) is not signal.SIG_DFL:
        return False
    try:
        signal.signal(_SIGNAL, signal.SIG_DFL)
    except ValueError:  # embedded in a server, `threading` can take another thread for the main one
        return False
    return True


def within(seconds: float, fn: Callable[[], T]) -> T:
    """Interrupt `fn` as Ctrl-C would, and raise `TimeoutError`."""
    thread, is_due = threading.get_ident(), threading.Event()

    def ring() -> None:
        is_due.set()
        signal.pthread_kill(thread, _SIGNAL)

    def interrupt(*_: object) -> None:
        if is_due.is_set():  # or else the signal is someone else's
            signal.signal(_SIGNAL, signal.SIG_DFL)
            raise _Overdue

    timer = threading.Timer(seconds, ring)
    timer.daemon = True
    try:
        try:
            signal.signal(_SIGNAL, interrupt)
            timer.start()
            return fn()
        finally:
            signal.signal(_SIGNAL, signal.SIG_DFL)
            timer.cancel()
    except _Overdue:
        raise TimeoutError from None
