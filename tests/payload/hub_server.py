"""As much of the Hugging Face hub as downloads need, on loopback, serving the folders under a root."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import yaml

COMMIT = "c" * 40
_PAGE = 10
_API = re.compile(r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)(?:/(.*))?)?")
_FILE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


@contextlib.contextmanager
def serve_hub(root, fault=lambda _request: None):
    """Gives the endpoint. `root/OWNER/NAME` is a repository.

    For one with a history, that is a link to `root/OWNER/NAME@COMMIT`, and so is `NAME@TAG`.
    `fault` gets each request's handler, and may give a status and headers to answer with instead,
    and no body.
    """
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.root, server.fault = root, fault
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


class _Handler(BaseHTTPRequestHandler):
    commit = COMMIT

    def do_GET(self):
        if failure := self.server.fault(self):
            return self._reply(failure[0], b"", failure[1])
        url = urlsplit(self.path)
        match = _API.fullmatch(unquote(url.path)) or _FILE.fullmatch(unquote(url.path))
        if not match or not (repo := self.server.root / match[1]).is_dir():
            return self._reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        if repo.is_symlink():
            repo = (
                repo if match[3] in (None, "main") else repo.with_name(f"{repo.name}@{match[3]}")
            ).resolve()
            if not repo.is_dir():
                return self._reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
            self.commit = repo.name.partition("@")[2]
        if match.re is _FILE:
            return self._file(repo / match[4])
        entries = {str(path.relative_to(repo)): _entry(repo, path) for path in sorted(repo.rglob("*"))}
        if match[2] == "tree":
            folder = (match[4] or "").strip("/")
            if folder and not (repo / folder).is_dir():
                return self._reply(404, b"", {"X-Error-Code": "EntryNotFound"})
            listing = (
                (repo / folder).rglob("*")
                if "recursive=true" in url.query.lower()
                else (repo / folder).iterdir()
            )
            return self._page([_entry(repo, path) for path in sorted(listing)])
        if match[2] == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            answer = [entries[name] for name in asked if name in entries]
        else:
            files = [{"rfilename": name} for name, entry in entries.items() if entry["type"] == "file"]
            answer = {"id": match[1], "sha": self.commit, "siblings": files, "cardData": card_of(repo)}
        return self._reply(200, json.dumps(answer).encode(), {"Content-Type": "application/json"})

    do_HEAD = do_POST = do_GET

    def _page(self, entries):
        path, _, cursor = self.path.partition("&cursor=")
        end = int(cursor or 0) + _PAGE
        address = f"http://{self.headers['Host']}{path}{'' if '?' in path else '?'}&cursor={end}"
        headers = {"Link": f'<{address}>; rel="next"'} if end < len(entries) else {}
        return self._reply(200, json.dumps(entries[end - _PAGE : end]).encode(), headers)

    def _file(self, path):
        if not path.is_file():
            return self._reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        content = path.read_bytes()
        headers = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self._reply(206, content[int(wanted[1]) : int(wanted[2] or len(content)) + 1], headers)
        return self._reply(200, content, headers)

    def _reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {"X-Repo-Commit": self.commit, "Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def card_of(repo):
    text = (repo / "README.md").read_text() if (repo / "README.md").is_file() else ""
    return yaml.safe_load(text.split("---")[1]) if text.startswith("---") else None


def _entry(repo, path):
    content = path.read_bytes() if path.is_file() else b""
    kind = "file" if path.is_file() else "directory"
    return {
        "type": kind,
        "path": str(path.relative_to(repo)),
        "size": len(content),
        "oid": hashlib.sha1(content).hexdigest(),
    }
