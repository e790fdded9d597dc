"""A warm parent: it loads a framework once, and forks a child whenever it is asked.

It reaps a child only when told to, so until then the child's id cannot pass to another process.
"""

import asyncio
import contextlib
import faulthandler
import gc
import os
import signal
import subprocess
import sys
import threading
import traceback
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, NoReturn

from outlive import UsageError
from outlive_conformance import child, harnesses, probes
from outlive_conformance.child import Brief
from outlive_conformance.jobs import JOB, Jobs
from outlive_conformance.points import PATIENCE
from outlive_conformance.protocol import Envelope, Harness
from outlive_conformance.scenario import everything
from outlive_conformance.service import Client

OFFLINE = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "NO_GCE_CHECK": "true",
}


class Nursery:
    def __init__(self, framework: str) -> None:
        self._link, theirs = Pipe()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OUTLIVE_", "DBOS"))}
        with theirs:
            self._parent = subprocess.Popen(
                [sys.executable, "-m", __name__, framework, str(theirs.fileno())],
                env={**inherited, **OFFLINE, "PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the suite's to handle
            )
        self._lock = threading.Lock()

    def rehearse(self, brief: Brief, message: Envelope, *, by_worker: bool = False) -> None:
        self._request("rehearse", brief, message, by_worker)

    def fork(self, brief: Brief) -> tuple[int, Connection]:
        """A new child's id, and the connection that takes its commands."""
        ours, theirs = Pipe()
        with theirs:
            return self._request("fork", brief, handle=theirs.fileno()), ours

    def wait(self, pid: int, options: int = 0) -> int:
        """`os.waitpid`'s status."""
        return int(self._request("wait", pid, options))

    def _request(self, *request: Any, handle: int | None = None) -> Any:
        with self._lock:
            self._link.send(request)
            if handle is not None:
                send_handle(self._link, handle, self._parent.pid)
            result = self._link.recv()
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        """End the parent, which ends any child that is left."""
        self._parent.terminate()
        self._parent.wait()
        self._link.close()


def _serve(framework: str, link: Connection, children: set[int]) -> None:
    harness: Harness | Exception
    gc.disable()  # imports make little garbage, and collecting it takes a third of their time
    everything()  # or each child would import the module of each command that it is given
    try:
        harness = Jobs() if framework == JOB else harnesses.load(framework)
    except Exception as error:
        traceback.print_exc(limit=-1)
        harness = UsageError(f"The harness {framework} did not load: {error!r}")
    while True:
        op, *args = link.recv()
        handle = recv_handle(link) if op == "fork" else -1
        if isinstance(harness, Exception):
            link.send(harness)
        elif op == "rehearse":
            _rehearse(harness, *args)
            link.send(None)
        elif op == "wait":
            status = os.waitpid(*args)[1]
            if not os.WIFSTOPPED(status):
                children.discard(args[0])
            link.send(status)
        elif pid := os.fork():
            children.add(pid)
            link.send(pid)
        else:
            link.close()
            _live(harness, args[0], Connection(handle))
        if handle >= 0:
            os.close(handle)


def _rehearse(harness: Harness, brief: Brief, message: Envelope, by_worker: bool) -> None:
    # Whatever goes wrong here goes wrong again in a case, which reports it.
    with open(os.devnull, "w") as null, contextlib.suppress(Exception):
        usual = os.dup(2)
        os.dup2(null.fileno(), 2)
        try:
            rehearsal = child.rehearse(harness, brief, message, by_worker)
            asyncio.run(asyncio.wait_for(rehearsal, PATIENCE))
        finally:
            os.dup2(usual, 2)
            os.close(usual)
    gc.freeze()


def _live(harness: Harness, brief: Brief, commands: Connection) -> NoReturn:
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        gc.freeze()  # or a collection would copy every page of the parent's
        gc.enable()
        log = os.open(brief.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.register(signal.SIGUSR1)
        client = Client(brief.port, brief.number)
        probes.install(lambda when, writes: client.request("commit", when=when, writes=writes))
        for prepare in brief.setup:
            prepare()
        child.serve(harness, brief, client, commands)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _main(framework: str, descriptor: str) -> None:
    children: set[int] = set()

    def leave(*_: object) -> NoReturn:
        for pid in children:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                if os.waitpid(pid, os.WNOHANG)[0] == 0:
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
        os._exit(0)

    signal.signal(signal.SIGTERM, leave)
    try:
        _serve(framework, Connection(int(descriptor)), children)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    leave()


if __name__ == "__main__":
    _main(*sys.argv[1:])
