"""An HTTP proxy on 127.0.0.1 that delays and counts requests: delaying_proxy.py PORT SERVER_PORT [MILLISECONDS]

`GET /_counts` returns the counts since it was last asked. Bodies pass through a pipe in the kernel, and are not copied.
"""

import collections
import contextlib
import fcntl
import json
import os
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Callable

PIPE_BYTES = 1 << 20


class Counts:
    """Requests by method, the bytes of bodies, and the most requests that were in flight at once."""

    def __init__(self) -> None:
        self.lock, self.in_flight = threading.Lock(), 0
        self.totals: collections.Counter[str] = collections.Counter()

    def add(self, name: str, amount: int) -> None:
        with self.lock:
            self.totals[name] += amount

    def begin(self, method: str) -> None:
        with self.lock:
            self.in_flight += 1
            self.totals.update([method, "requests"])
            self.totals["most_in_flight"] = max(self.totals["most_in_flight"], self.in_flight)

    def end(self) -> None:
        with self.lock:
            self.in_flight -= 1

    def take(self) -> bytes:
        with self.lock:
            totals, self.totals = self.totals, collections.Counter()
        return json.dumps(totals).encode()


def read_until(source: socket.socket, end: bytes) -> bytes:
    """Takes nothing past `end` from the socket."""
    text = b""
    while not text.endswith(end):
        ahead = source.recv(4096, socket.MSG_PEEK)
        if not ahead:
            raise ConnectionError
        found = (text + ahead).find(end)
        text += source.recv(len(ahead) if found < 0 else found + len(end) - len(text))
    return text


def fields_of(head: bytes) -> dict[bytes, bytes]:
    pairs = (line.partition(b":") for line in head.lower().split(b"\r\n")[1:])
    return {name: value.strip() for name, _, value in pairs}


class Relay(socketserver.BaseRequestHandler):
    """One client's connection, which has one to the server and a thread to itself."""

    server: "Proxy"

    def handle(self) -> None:
        self.pipe = os.pipe()
        with contextlib.suppress(PermissionError):  # Past a user's quota, a small pipe does too.
            fcntl.fcntl(self.pipe[1], fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        try:
            with contextlib.suppress(ConnectionError), socket.create_connection(self.server.behind) as behind:
                for side in (self.request, behind):
                    side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while self.serve_one(self.request, behind):
                    pass
        finally:
            for end in self.pipe:
                os.close(end)

    def serve_one(self, client: socket.socket, behind: socket.socket) -> bool:
        """Returns whether the connection stays open."""
        head, counts = read_until(client, b"\r\n\r\n"), self.server.counts
        method, target = head.decode().split()[:2]
        if target == "/_counts":
            body = counts.take()
            client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
            return True
        counts.begin(method)
        try:
            time.sleep(self.server.delay)
            behind.sendall(head)
            if b"expect" in fields_of(head):
                client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
            self.pass_body(fields_of(head), client, behind, lambda size: counts.add("bytes_up", size))
            while (reply := read_until(behind, b"\r\n\r\n")).split()[1] == b"100":
                pass
            client.sendall(reply)
            if method != "HEAD" and reply.split()[1] not in (b"204", b"304"):
                self.pass_body(fields_of(reply), behind, client, lambda size: counts.add("bytes_down", size))
        finally:
            counts.end()
        return fields_of(reply).get(b"connection") != b"close"

    def pass_body(
        self, fields: dict[bytes, bytes], source: socket.socket, target: socket.socket, count: Callable[[int], None]
    ) -> None:
        if fields.get(b"transfer-encoding") != b"chunked":
            self.pass_bytes(int(fields.get(b"content-length", 0)), source, target, count)
            return
        while True:
            target.sendall(line := read_until(source, b"\r\n"))
            size = int(line.partition(b";")[0], 16)
            if size == 0:
                break
            self.pass_bytes(size, source, target, count)
            target.sendall(read_until(source, b"\r\n"))
        while line != b"\r\n":  # Trailers.
            target.sendall(line := read_until(source, b"\r\n"))

    def pass_bytes(self, left: int, source: socket.socket, target: socket.socket, count: Callable[[int], None]) -> None:
        while left:
            held = os.splice(source.fileno(), self.pipe[1], min(left, PIPE_BYTES))
            if not held:
                raise ConnectionError
            count(held)
            left -= held
            while held:
                held -= os.splice(self.pipe[0], target.fileno(), held)


class Proxy(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 1024

    def __init__(self, port: int, server_port: int, milliseconds: int = 20) -> None:
        super().__init__(("127.0.0.1", port), Relay)
        self.behind, self.delay, self.counts = ("127.0.0.1", server_port), milliseconds / 1000, Counts()


if __name__ == "__main__":
    Proxy(*map(int, sys.argv[1:])).serve_forever()
