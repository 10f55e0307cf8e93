"""A Hub on the loopback interface, which serves folders and can fail on demand."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34


class FakeHub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, repositories):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories = repositories
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.paths = []
        self.status = None
        """Answer everything with this status."""
        self.stalls_at = None
        """Never answer a request whose method and path hold this text."""
        self.stalled = threading.Event()
        self._closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_close(self):
        self._closed.set()
        self.shutdown()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.paths.append(path)
        if hub.stalls_at is not None and hub.stalls_at in f"{self.command} {path}":
            hub.stalled.set()
            hub._closed.wait()
            return
        status, code, body = (hub.status, None, b"") if hub.status else self._look_up(path)
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _look_up(self, path):
        owner, name, verb, revision, file = [
            *path.removeprefix("/api/models").split("/", 5)[1:],
            "",
            "",
            "",
            "",
        ][:5]
        folder = self.server.repositories.get(f"{owner}/{name}")
        if name == "gated":
            return 401, "GatedRepo", b""
        if folder is None:
            return 401, "RepoNotFound", b""
        if revision not in ("", "main", COMMIT):
            return 404, "RevisionNotFound", b""
        files = sorted(entry.relative_to(folder).as_posix() for entry in folder.rglob("*") if entry.is_file())
        if verb in ("", "revision"):
            siblings = [{"rfilename": file} for file in files]
            return (
                200,
                None,
                json.dumps({"id": f"{owner}/{name}", "sha": COMMIT, "siblings": siblings}).encode(),
            )
        if verb == "tree" and not file:
            tree = [{"type": "file", "path": file, "size": 1, "oid": COMMIT} for file in files]
            return 200, None, json.dumps(tree).encode()
        if verb == "resolve" and file in files:
            return 200, None, (folder / file).read_bytes()
        return 404, "EntryNotFound", b""

    def log_message(self, *args):
        pass
