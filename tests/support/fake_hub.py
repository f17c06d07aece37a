"""A loopback server that answers as Hugging Face's file endpoint does, and misbehaves on request."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

REPO, REVISION = "someone/model", "ab" * 20


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def folder_pin(folder):
    """As `sha256sum * | sha256sum` in the C locale."""
    return sha256("".join(f"{sha256(p.read_bytes())}  {p.name}\n" for p in sorted(folder.iterdir())).encode())


def write_catalog(path, files, **more):
    listed = [{"path": name, "bytes": len(content), "sha256": sha256(content)} for name, content in files.items()]
    repo = {"repo": REPO, "revision": REVISION, "licence": "Test License", "files": listed, **more}
    path.write_text(json.dumps({"current": [repo], "superseded": [], "unsupported": []}))
    return path


def aim_at(url, monkeypatch):
    """HF_ENDPOINT is read only at import."""
    monkeypatch.setattr(
        "quickdit.engine.hub.download.hf_hub_url",
        lambda repo, file, revision: f"{url}/{repo}/resolve/{revision}/{file}",
    )


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"HF_ENDPOINT": self.url, "HF_TOKEN": "hf_notarealtoken", "HF_HUB_OFFLINE": "0"}
        self.stalled, self.released = threading.Event(), threading.Event()
        self.reset()

    def reset(self):
        self.files, self.requests = {}, []  # content by path; (method, path, Range, Authorization)
        self.refusal = None  # (status, error code)
        self.fault = None  # once: "cut", "stall", "flip" or "overlong"; until reset: "no ranges"
        self.silent = []  # methods that get no answer
        self.stalled.clear()
        self.page = None  # (methods, content, headers): a proxy's own answer, with status 200

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _answer(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _refusal(self, repo, revision, name):
        if repo != f"/{REPO}":
            return 401, "RepoNotFound"
        if revision != REVISION:
            return 404, "RevisionNotFound"
        return self.server.refusal or (None if name in self.server.files else (404, "EntryNotFound"))

    def _list_files(self):
        files = [{"type": "file", "path": x, "size": len(y), "oid": sha256(y)} for x, y in self.server.files.items()]
        self.server.requests.append((self.command, "tree", None, self.headers["Authorization"]))
        self._answer(200, {"Content-Length": len(body := json.dumps(files).encode())})
        self.wfile.write(body)

    def do_GET(self):
        hub, wanted = self.server, self.headers["Range"]
        if self.path.startswith(f"/api/models/{REPO}/tree/{REVISION}"):
            return self._list_files()
        repo, rest = unquote(self.path).split("/resolve/")
        revision, name = rest.split("/", 1)
        hub.requests.append((self.command, name, wanted, self.headers["Authorization"]))
        if self.command in hub.silent:
            hub.stalled.set()
            return hub.released.wait(120)
        if hub.page and self.command in hub.page[0]:
            self._answer(200, hub.page[2])
            return self.wfile.write(hub.page[1] * (self.command == "GET"))
        if refusal := self._refusal(repo, revision, name):
            return self._answer(refusal[0], {"X-Error-Code": refusal[1], "Content-Length": 0})
        content = hub.files[name]
        start = int(wanted.removeprefix("bytes=").split("-")[0]) if wanted and hub.fault != "no ranges" else 0
        headers = {"X-Repo-Commit": revision, "ETag": f'"{sha256(content)}"'}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        body, fault = content[start:], hub.fault if self.command == "GET" else None
        if fault in ("flip", "overlong"):
            body = body[:-1] + bytes([body[-1] ^ 1]) if fault == "flip" else body + bytes(100)
        if fault not in (None, "no ranges"):
            hub.fault = None
        self._answer(206 if start else 200, headers | {"Content-Length": len(body)})
        if self.command == "GET":
            with suppress(OSError):
                self.wfile.write(body[: len(body) // 2] if fault in ("cut", "stall") else body)
            if fault == "stall":
                hub.stalled.set()
                hub.released.wait(120)

    do_HEAD = do_GET
