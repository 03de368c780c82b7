"""A small Hugging Face hub on loopback, a second port that plays its CDN, and a proxy.

The replies are those that huggingface_hub expects, and `test_hub.py` has that client download from here.
"""

import contextlib
import hashlib
import json
import re
import select
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

TOKEN = "hf_OpensEveryModel"
# Valid, but of someone who may read neither private nor gated models.
STRANGERS_TOKEN = "hf_OfAStranger"
LARGE = (".safetensors", ".bin", ".pt", ".distcp")

ROUTES = {
    "info": r"/api/models/(?P<name>[^/]+/[^/]+)(/revision/(?P<revision>[^/]+))?",
    "tree": r"/api/models/(?P<name>[^/]+/[^/]+)/tree/(?P<revision>[^/]+)",
    "small": r"/api/resolve-cache/models/(?P<name>[^/]+/[^/]+)/(?P<revision>[^/]+)/(?P<file>.+)",
    "resolve": r"/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)",
}


@dataclass
class Request:
    host: str
    method: str
    path: str
    headers: dict
    sent: int = 0


@dataclass
class Reply:
    status: int
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    # The connection closes after this many bytes of the body.
    cut: int | None = None


def error(status, message, code=None, **headers):
    headers |= {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
    return Reply(status, headers, json.dumps({"error": message}).encode())


def rate_limit(seconds):
    return error(429, "Too Many Requests", RateLimit=f'"resolvers";r=0;t={seconds}')


def blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def ranged(request, data, headers):
    headers = headers | {"Accept-Ranges": "bytes"}
    if "range" not in request.headers:
        return Reply(200, headers, data)
    first, last = request.headers["range"].removeprefix("bytes=").split("-")
    first, last = int(first), min(int(last or len(data)), len(data) - 1)
    if first > last:
        return Reply(416, {"Content-Range": f"bytes */{len(data)}"})
    return Reply(206, headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1])


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, handler, tls=None):
        super().__init__(("127.0.0.1", 0), handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class HubHandler(Handler):
    def handle(self):
        # Clients hang up, and refuse certificates.
        with contextlib.suppress(OSError):
            super().handle()

    def answer(self):
        hub, host = self.server.hub, "cdn" if self.server is self.server.hub.cdn else "hub"
        request = Request(host, self.command, self.path, {key.lower(): value for key, value in self.headers.items()})
        with hub.lock:
            reply = hub.from_cdn(request) if host == "cdn" else hub.from_hub(request)
            reply = hub.trouble(request, reply) or reply
            body = b"" if self.command == "HEAD" else reply.body[: reply.cut]
            request.sent = len(body)
            hub.requests.append(request)
        self.send_response(reply.status)
        for key, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body)
        self.close_connection |= reply.cut is not None

    do_GET = do_HEAD = answer


class Hub:
    """`trouble` sees each request with the proper reply, and may return another."""

    def __init__(self, tls=None):
        self.revisions, self.commits, self.large = {}, {}, {}
        self.private, self.gated, self.renamed = set(), set(), {}
        self.requests, self.trouble, self.lock = [], lambda request, reply: None, threading.Lock()
        self.signature = 0
        self.front, self.cdn = Server(HubHandler, tls), Server(HubHandler, tls)
        self.front.hub = self.cdn.hub = self
        self.url = self.front.url

    def close(self):
        self.front.close()
        self.cdn.close()

    def publish(self, name, files, revision="main"):
        """Moves `revision` to a commit of just these files, and returns that commit."""
        commit = blob_id(repr(sorted((file, blob_id(data)) for file, data in files.items())).encode())
        self.commits[commit] = files
        self.revisions.setdefault(name, {}).update({revision: commit, commit: commit})
        return commit

    def expire_links(self):
        self.signature += 1

    def downloads(self):
        return [request for request in self.requests if request.host == "cdn" and request.method == "GET"]

    def from_cdn(self, request):
        url = urlsplit(request.path)
        if parse_qs(url.query).get("Signature") != [f"signed{self.signature}"]:
            return Reply(403, body=b"<Error><Code>AccessDenied</Code></Error>")
        return ranged(request, self.large[url.path], {})

    def from_hub(self, request):
        matches = ((route, re.fullmatch(pattern, urlsplit(request.path).path)) for route, pattern in ROUTES.items())
        route, match = next(((route, match) for route, match in matches if match), (None, None))
        if not match:
            return error(404, "Sorry, we can't find the page you are looking for.")
        name, revision = match["name"], unquote(match["revision"] or "main")
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if token not in ("", TOKEN, STRANGERS_TOKEN):
            return error(401, "Invalid credentials in Authorization header")
        if name in self.renamed:
            return Reply(307, {"Location": request.path.replace(name, self.renamed[name], 1)})
        if name not in self.revisions or (name in self.private and token != TOKEN):
            if token:
                return error(404, "Repository not found", "RepoNotFound")
            return error(401, "Invalid username or password.")
        if revision not in self.revisions[name]:
            return error(404, f"Invalid rev id: {revision}", "RevisionNotFound")
        commit = self.revisions[name][revision]
        if route == "info":
            siblings = [{"rfilename": file} for file in self.commits[commit]]
            return Reply(200, body=json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode())
        if route == "tree":
            return Reply(200, body=json.dumps([entry(*file) for file in self.commits[commit].items()]).encode())
        # Anyone may list a gated model.
        if name in self.gated and token != TOKEN:
            return error(403 if token else 401, f"Access to model {name} is restricted.", "GatedRepo")
        return self.file(request, route, name, commit, unquote(match["file"]))

    def file(self, request, route, name, commit, file):
        data, headers = self.commits[commit].get(file), {"X-Repo-Commit": commit}
        if data is None:
            return error(404, "Entry not found", "EntryNotFound", **headers)
        if route == "small":
            return ranged(request, data, headers | {"ETag": f'"{blob_id(data)}"'})
        if not file.endswith(LARGE):
            location = f"/api/resolve-cache/models/{name}/{commit}/{quote(file)}?etag={blob_id(data)}"
            return Reply(307, headers | {"Location": location, "X-Linked-Etag": f'"{blob_id(data)}"'}, b"Redirecting")
        digest = hashlib.sha256(data).hexdigest()
        self.large[f"/{digest}"] = data
        location = f"{self.cdn.url}/{digest}?Signature=signed{self.signature}"
        headers |= {"Location": location, "X-Linked-Etag": f'"{digest}"', "X-Linked-Size": len(data)}
        return Reply(302, headers, b"Found")


def entry(file, data):
    described = {"type": "file", "path": file, "size": len(data), "oid": blob_id(data)}
    if file.endswith(LARGE):
        described["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}
    return described


class Tunnel(Handler):
    """A proxy for HTTPS, to ports on loopback. Its server's `ports` gathers those that were asked for."""

    def do_CONNECT(self):
        port = int(self.path.removeprefix("127.0.0.1:"))
        self.server.ports.add(port)
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", port)) as upstream, contextlib.suppress(OSError):
            self.send_response(200)
            self.end_headers()
            other = {self.connection: upstream, upstream: self.connection}
            while True:
                ready = select.select(list(other), [], [])[0][0]
                if not (data := ready.recv(1 << 16)):
                    return
                other[ready].sendall(data)
