"""A SeaweedFS of the suite's own, which speaks S3 on loopback."""

import contextlib
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from outlive_conformance.points import PATIENCE
from outlive_conformance.servers import find_program

BUCKET = "outlive"
_KEY, _SECRET = "suite", "not-a-secret"


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


class Seaweed:
    def __init__(self, port: int) -> None:
        self.port = port
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def store(self, prefix: str | None = None) -> Any:
        from obstore.store import S3Store

        return S3Store(
            BUCKET,
            prefix=prefix,
            endpoint=self.environment["AWS_ENDPOINT_URL"],
            access_key_id=_KEY,
            secret_access_key=_SECRET,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )


@contextlib.contextmanager
def seaweed() -> Iterator[Seaweed]:
    from obstore.exceptions import BaseError

    program = find_program("weed", "conda-forge: seaweedfs")
    services = [
        f"{one}.port{kind}" for one in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    ]
    ports = dict(zip(services, _free_ports(len(services)), strict=True))
    with tempfile.TemporaryDirectory(prefix="outlive-seaweed-") as folder:
        identities, log = Path(folder, "identities.json"), Path(folder, "log")
        keys = [{"accessKey": _KEY, "secretKey": _SECRET}]
        identity = {"name": "suite", "credentials": keys, "actions": ["Admin", "Read", "Write"]}
        identities.write_text(json.dumps({"identities": [identity]}))
        options = {
            **ports,
            **dict.fromkeys(["ip", "ip.bind", "s3.ip.bind"], "127.0.0.1"),
            "dir": folder,
            "s3": "true",
            "s3.config": identities,
            "s3.port.iceberg": 0,
            "s3.localSocket": f"{folder}/s3.sock",
            "filer.localSocket": f"{folder}/filer.sock",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 32,
            "volume.minFreeSpace": "64MiB",
        }
        command = [program, "server", *(f"-{name}={value}" for name, value in options.items())]
        with log.open("w") as output:
            process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
        try:
            server, deadline = Seaweed(ports["s3.port"]), time.monotonic() + PATIENCE
            while True:
                with contextlib.suppress(BaseError, OSError):
                    # One makes the bucket. The next waits the 15 s until the server adds volumes.
                    for name in ("bucket", "volumes"):
                        server.store().put(name, bytes(2**20))
                    break
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"SeaweedFS did not start: {log.read_text()}")
                time.sleep(0.1)
            yield server
        finally:
            process.kill()
            process.wait()
