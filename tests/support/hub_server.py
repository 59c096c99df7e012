"""A Hugging Face Hub on two loopback ports: the Hub itself, and the store of its large files."""

import hashlib
import json
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
PAGE = 3
SLOW_SECONDS, SLOW_STEPS = 5, 50


def is_large(name):
    return name.endswith((".safetensors", ".bin", ".h5"))


def git_sha1(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def entry(name, data):
    listed = {"type": "file", "path": name, "size": len(data), "oid": git_sha1(data)}
    if is_large(name):
        digest = hashlib.sha256(data).hexdigest()
        listed["lfs"] = {"oid": digest, "size": len(data), "pointerSize": 134}
        listed["oid"] = git_sha1(digest.encode())
    return listed


@dataclass
class Request:
    at_store: bool
    path: str
    authorization: str | None
    range: str | None
    sent: int = 0


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, code, body=b"", headers=(), fault=None):
        """`fault` is "cut" or "stall", which strike halfway, or "flip", or "slow"."""
        self.send_response(code)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        if fault in ("cut", "stall"):
            body, self.close_connection = body[: len(body) // 2], True
        if fault == "flip":
            body = body[:-1] + bytes([body[-1] ^ 1])
        self.record.sent = len(body)
        step = len(body) // SLOW_STEPS + 1
        while fault == "slow" and len(body) > step:
            self.wfile.write(body[:step])
            body = body[step:]
            time.sleep(SLOW_SECONDS / SLOW_STEPS)
        self.wfile.write(body)
        if fault == "stall":
            self.server.hub.stalled.set()
            self.server.hub.released.wait()

    def send_file(self, data, fault, headers=()):
        if not self.record.range or fault == "no range":
            return self.answer(200, data, headers, fault)
        first, last = self.record.range.removeprefix("bytes=").split("-")
        part = data[int(first) : int(last or len(data)) + 1]
        span = {"Content-Range": f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}"}
        return self.answer(206, part, {**dict(headers), **span}, fault)

    def send_listing(self, files, url):
        hub = self.server.hub
        entries = [entry(*file) for file in files.items()] + hub.extra_entries
        start = int(parse_qs(url.query).get("cursor", ["0"])[0])
        link = {"Link": f'<{hub.url}{url.path}?cursor={start + PAGE}>; rel="next"'}
        page = json.dumps(entries[start : start + PAGE]).encode()
        self.answer(200, page, link if start + PAGE < len(entries) else {})

    def resolve(self, model, name, fault):
        hub = self.server.hub
        data = hub.models[model].get(name)
        headers = {"X-Repo-Commit": hub.commit}
        if data is None:
            return self.answer(404, headers={**headers, "X-Error-Code": "EntryNotFound"})
        if not is_large(name):
            return self.send_file(data, fault, {**headers, "ETag": f'"{git_sha1(data)}"'})
        # The store is on the Hub's host here, so huggingface_hub names the blob by its answer.
        headers["X-Linked-Etag"] = f'"{hashlib.sha256(data).hexdigest()}"'
        if self.record.at_store:
            return self.send_file(data, fault, headers)
        headers["X-Linked-Size"] = len(data)
        headers["Location"] = f"{hub.store_url}/{model}/resolve/main/{quote(name)}"
        return self.answer(302, headers=headers)

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        at_store = self.server is hub.servers[1]
        self.record = Request(
            at_store, url.path, self.headers["Authorization"], self.headers["Range"]
        )
        hub.requests.append(self.record)
        # huggingface_hub follows a HEAD to the store, and that must not use up a download's fault.
        is_download = at_store and self.command == "GET"
        fault = hub.next_fault(url.path) if is_download or not is_large(url.path) else None
        if isinstance(fault, tuple):
            return self.answer(fault[0], headers=fault[1])
        words = [unquote(word) for word in url.path.removeprefix("/api/models").split("/")[1:]]
        at = next(i for i, word in enumerate(words) if word in ("revision", "tree", "resolve"))
        model, (topic, revision, *name) = "/".join(words[:at]), words[at:]
        if model not in hub.models:
            return self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        if revision not in ("main", "refs/pr/1", hub.commit):
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        if topic == "revision":
            return self.answer(200, json.dumps({"id": model, "sha": hub.commit}).encode())
        if topic == "tree":
            return self.send_listing(hub.models[model], url)
        return self.resolve(model, "/".join(name), fault)

    do_HEAD = do_GET


class Server(ThreadingHTTPServer):
    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


class Hub:
    def __init__(self):
        self.models, self.faults, self.requests, self.extra_entries = {}, {}, [], []
        self.commit = COMMIT
        self.stalled, self.released = threading.Event(), threading.Event()
        self.servers = [Server(("127.0.0.1", 0), Handler) for _ in range(2)]
        self.url, self.store_url = (f"http://127.0.0.1:{s.server_port}" for s in self.servers)
        for server in self.servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.released.set()
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def publish(self, model, folder):
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        self.models[model] = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        return self.models[model]

    def next_fault(self, path):
        """`faults` maps the end of a path to what its next requests meet: a fault that
        Handler.answer knows, "no range", or a status with its headers."""
        for ending, queue in self.faults.items():
            if path.endswith(ending) and queue:
                return queue.pop(0)
        return None

    def sent(self, ending):
        return sum(request.sent for request in self.requests if request.path.endswith(ending))
