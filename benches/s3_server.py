"""SeaweedFS on 127.0.0.1, behind the delaying proxy. Run by itself, it prints its variables and serves until stopped.

It needs `scripts/environment storage`.
"""

import argparse
import collections
import contextlib
import http.client
import json
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from measure import Command, once

HERE = Path(__file__).parent
PROGRAMS = HERE.parent / ".venvs/storage/bin"
HOST, BUCKET, KEY, SECRET = "127.0.0.1", "bench", "bench-key", "bench-secret"
PARTS = ["master", "volume", "filer", "s3"]
PORT_FLAGS = [f"{part}.port{kind}" for part in PARTS for kind in ("", ".grpc")]


class Endpoint(NamedTuple):
    port: int

    def variables(self) -> list[str]:
        """For mapc, and for rclone, to which the server is `s3:`."""
        url = f"http://{HOST}:{self.port}"
        aws = dict(ENDPOINT_URL=url, ACCESS_KEY_ID=KEY, SECRET_ACCESS_KEY=SECRET, REGION="us-east-1")
        rclone = dict(TYPE="s3", PROVIDER="SeaweedFS", ENDPOINT=url, ACCESS_KEY_ID=KEY, SECRET_ACCESS_KEY=SECRET)
        return [
            *(f"AWS_{name}={value}" for name, value in aws.items()),
            *(f"RCLONE_CONFIG_S3_{name}={value}" for name, value in rclone.items()),
            "RCLONE_CONFIG=/dev/null",
        ]

    def client(self, command: Command) -> Command:
        """With no other variables, so that the user's own credentials and proxies play no part."""
        return ["env", "-i", *self.variables(), *command]

    def rclone(self, *arguments: object) -> Command:
        return self.client([PROGRAMS / "rclone", *arguments])

    def get(self, path: str) -> bytes:
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=10)) as connection:
            connection.request("GET", path)
            return connection.getresponse().read()


class Server(NamedTuple):
    direct: Endpoint
    delayed: Endpoint

    def counts(self) -> collections.Counter[str]:
        """The proxy's, since the last call."""
        return collections.Counter(json.loads(self.delayed.get("/_counts")))


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def running(command: Command, endpoint: Endpoint, folder: Path) -> Iterator[None]:
    """Enters once the process answers at the endpoint."""
    log = folder / f"{endpoint.port}.log"
    with open(log, "wb") as file:
        words, variables = [str(word) for word in command], {"HOME": str(folder), "TMPDIR": str(folder)}
        process = subprocess.Popen(words, stdout=file, stderr=file, cwd=folder, env=variables)
    try:
        deadline = time.monotonic() + 90
        while True:
            with contextlib.suppress(ConnectionError):
                endpoint.get("/status")
                break
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{command} did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.2)
        yield
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(20)
        process.kill()
        process.wait()


@contextlib.contextmanager
def serving(parent: Path | None = None, milliseconds: int = 20) -> Iterator[Server]:
    """A server with one empty bucket. Its data lies in a temporary folder under `parent`."""
    proxy_port, *others = free_ports(1 + len(PORT_FLAGS))
    ports = dict(zip(PORT_FLAGS, others, strict=True))
    server = Server(Endpoint(ports["s3.port"]), Endpoint(proxy_port))
    with tempfile.TemporaryDirectory(dir=parent) as scratch, contextlib.ExitStack() as cleanup:
        folder = Path(scratch).resolve()
        for part in PARTS:  # SeaweedFS leaves these behind, and has no flag to place them.
            left = Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock")
            cleanup.callback(left.unlink, missing_ok=True)
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {"name": "bench", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = ports | {
            "ip": HOST,
            "ip.bind": HOST,
            "dir": folder,
            "master.telemetry": "false",
            "volume.max": 64,
            "volume.preStopSeconds": 0,
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        weed = [PROGRAMS / "weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
        proxy = [sys.executable, HERE / "delaying_proxy.py", proxy_port, server.direct.port, milliseconds]
        with running(weed, server.direct, folder), running(proxy, server.delayed, folder):
            once(server.direct.rclone("mkdir", f"s3:{BUCKET}"))
            server.counts()
            yield server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("uploads", nargs="*", type=Path, help=f"folders to copy to s3://{BUCKET}/NAME")
    parser.add_argument("--delay", type=int, default=20, help="milliseconds added to each request")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), serving(milliseconds=args.delay) as server:
        for folder in args.uploads:
            once(server.direct.rclone("copy", folder.resolve(), f"s3:{BUCKET}/{folder.name}"))
        print(f"# The bucket is `{BUCKET}`, and port {server.direct.port} serves it without the proxy.")
        print("# $AWS_ENDPOINT_URL/_counts gives the counts since it was last asked.")
        print("export", *server.delayed.variables(), flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
