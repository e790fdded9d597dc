"""A throwaway Redis on loopback, which syncs each write before it answers."""

import asyncio
import contextlib
import socket
import subprocess
import tempfile
from collections.abc import AsyncIterator

from harness import check


@contextlib.asynccontextmanager
async def running(program: str) -> AsyncIterator[str]:
    """Gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--bind 127.0.0.1 --port {port} --appendonly yes --appendfsync always".split()
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            [program, *options, "--save", ""], cwd=folder, stdout=subprocess.DEVNULL
        ) as server,
    ):
        try:
            while not _listens(port):
                check(server.poll() is None, "Redis to start")
                await asyncio.sleep(0.02)
            yield f"redis://127.0.0.1:{port}"
        finally:
            server.terminate()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
