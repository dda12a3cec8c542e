"""A loopback stand-in for the Hugging Face Hub and its CDN, as far as model downloads go."""

import contextlib
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

REPO, TOKEN = "someone/GLM-GGUF", "hf_test"


@dataclass
class Hub:
    revisions: dict = field(default_factory=dict)  # commit: {path: file}; the last is main
    gated: bool = False
    ignores_ranges: bool = False
    drops_after: int | None = None  # bytes of each reply
    budget: int | None = None  # bytes, after which every file is forbidden
    busy_replies: int = 0
    corrupts: bool = False
    sent: dict = field(default_factory=dict)  # path: bytes
    tokens_seen_by_cdn: list = field(default_factory=list)
    url: str = ""
    cdn_url: str = ""

    def publish(self, files):
        commit = hashlib.sha1(str(len(self.revisions)).encode()).hexdigest()
        self.revisions[commit] = files
        return commit


def _sibling(name, path):
    size = path.stat().st_size
    if size < 100_000:
        blob = hashlib.sha1(b"blob %d\0" % size + path.read_bytes()).hexdigest()
        return {"rfilename": name, "size": size, "blobId": blob}
    digest = hashlib.sha256(path.read_bytes()).hexdigest() if size < 1 << 30 else "0" * 64
    lfs = {"size": size, "sha256": digest, "pointerSize": 134}
    return {"rfilename": name, "size": size, "blobId": "0" * 40, "lfs": lfs}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        self.send_header("Content-Length", len(body) if length is None else length)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        if match := re.fullmatch(f"/api/models/{REPO}(?:/revision/(.+))?", path):
            commit = [*hub.revisions][-1] if match[1] in (None, "main") else match[1]
            if commit not in hub.revisions:
                return self.reply(404, X_Error_Code="RevisionNotFound")
            siblings = [_sibling(*file) for file in hub.revisions[commit].items()]
            return self.reply(
                200, json.dumps({"id": REPO, "sha": commit, "siblings": siblings}).encode()
            )
        if match := re.fullmatch(f"/{REPO}/resolve/(.+)", path):
            if hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
                return self.reply(401, X_Error_Code="GatedRepo")
            return self.reply(302, Location=f"{hub.cdn_url}/cdn/{match[1]}")
        if match := re.fullmatch("/cdn/([0-9a-f]{40})/(.+)", path):
            hub.tokens_seen_by_cdn += self.headers.get_all("Authorization", [])
            with contextlib.suppress(ConnectionError):
                return self.send_file(hub, match[2], Path(hub.revisions[match[1]][match[2]]))
            return None
        return self.reply(401, X_Error_Code="RepoNotFound")

    def send_file(self, hub, name, file):
        if hub.busy_replies > 0:
            hub.busy_replies -= 1
            return self.reply(503)
        if hub.budget is not None and sum(hub.sent.values()) >= hub.budget:
            return self.reply(403)
        size = file.stat().st_size
        if hub.ignores_ranges:
            start, last = 0, size - 1
            self.reply(200, length=size)
        else:
            start, last = map(
                int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups()
            )
            self.reply(206, length=last + 1 - start, Content_Range=f"bytes {start}-{last}/{size}")
        left = min(last + 1 - start, hub.drops_after or size)
        with file.open("rb") as source:
            source.seek(start)
            while left:
                block = source.read(min(left, 1 << 16))
                flipped = hub.corrupts and source.tell() == size
                self.wfile.write(block[:-1] + bytes([block[-1] ^ 1]) if flipped else block)
                hub.sent[name] = hub.sent.get(name, 0) + len(block)
                left -= len(block)
        return None


@contextlib.contextmanager
def running_hub(address="127.0.0.1"):
    hub, servers = Hub(), [ThreadingHTTPServer((address, 0), _Handler) for _ in range(2)]
    hub.url, hub.cdn_url = (f"http://{address}:{server.server_port}" for server in servers)
    for server in servers:
        server.hub = hub
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield hub
    finally:
        for server in servers:
            server.shutdown()
            server.server_close()
