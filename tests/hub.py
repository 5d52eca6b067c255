"""As much of the Hub's HTTP API as datasets needs to load one repository."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


def _sha(text):
    return hashlib.sha1(text.encode()).hexdigest()


@contextmanager
def hub_server(name, revisions):
    """`revisions` holds each revision's files by name. Yields the address."""
    commits = {
        each: _sha(revision) for revision in revisions for each in (revision, _sha(revision))
    }
    trees = {_sha(revision): files for revision, files in revisions.items()}

    def answer(path):
        found = re.fullmatch(rf"(?:/api)?/datasets/{name}(?:/([\w-]+)/(\w+)/?(.*))?", path)
        kind, revision, file = found.groups() if found else ("", "absent", "")
        if not (commit := commits.get(revision or "main")):
            return None, ""
        files = trees[commit]
        if kind == "resolve":
            return files.get(file), commit
        if kind in ("tree", "paths-info"):
            listed = [
                {"type": "file", "path": k, "size": len(v), "oid": _sha(v)}
                for k, v in files.items()
            ]
            return None if file else json.dumps(listed), commit
        return json.dumps(
            {"id": name, "sha": commit, "siblings": [{"rfilename": k} for k in files]}
        ), commit

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body, commit = answer(urlsplit(self.path).path)
            self.send_response(404 if body is None else 200)
            headers = {"X-Error-Code": "EntryNotFound"} if body is None else {"ETag": _sha(body)}
            for key, value in (
                headers | {"X-Repo-Commit": commit, "Content-Length": len(body or "")}
            ).items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else (body or "").encode())

        do_GET = do_HEAD = do_POST = respond

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
