"""As much of the Hub's HTTP API as is needed to load one dataset or model."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


def _sha(text):
    return hashlib.sha1(_as_bytes(text)).hexdigest()


def _as_bytes(content):
    return content.encode() if isinstance(content, str) else content


@contextmanager
def hub_server(name, revisions, repo_type="datasets", faults=None):
    """`revisions` holds each revision's files by name. Yields the address.

    `faults` maps patterns of paths to the status that they are answered with, or to 0 for a dropped
    connection. It may be changed while the server runs.
    """
    prefix = "(?:/api)?/datasets" if repo_type == "datasets" else "(?:/api/models)?"
    commits = {
        each: _sha(revision) for revision in revisions for each in (revision, _sha(revision))
    }
    trees = {_sha(revision): files for revision, files in revisions.items()}

    def answer(path):
        found = re.fullmatch(rf"{prefix}/{name}(?:/([\w-]+)/(\w+)/?(.*))?", path)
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
            path = urlsplit(self.path).path
            for pattern, status in dict(faults or {}).items():
                if re.search(pattern, path):
                    return self.fail(status)
            return self.send(*answer(path))

        def fail(self, status):
            if status:
                self.send_error(status)

        def log_message(self, *_):
            pass

        def send(self, body, commit):
            self.send_response(404 if body is None else 200)
            headers = {"X-Error-Code": "EntryNotFound"} if body is None else {"ETag": _sha(body)}
            for key, value in (
                headers | {"X-Repo-Commit": commit, "Content-Length": len(body or "")}
            ).items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else _as_bytes(body or ""))

        do_GET = do_HEAD = do_POST = respond

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
