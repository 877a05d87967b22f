"""As much of the Hub's HTTP API as pushing and pulling use, on loopback."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_API = re.compile(r"/api/(model|dataset)s/([^/]+/[^/]+)/(preupload|commit|tag|tree)/([^/]+)")
_FILE = re.compile(r"/(datasets/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, repositories = unquote(urlsplit(self.path).path), self.server.repositories
        if path == "/api/validate-yaml":
            return self._send({})
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            self.server.created.append(asked)
            repositories.setdefault(
                (asked.get("type") or "model", name), {"main": {".gitattributes": b""}}
            )
            return self._send({"url": f"{self.server.url}/{name}"})
        kind, name, action, revision = _API.fullmatch(path).groups()
        revisions = repositories[kind, name]
        if action == "tree":
            files = revisions[revision].items()
            return self._send(
                [{"type": "file", "path": n, "size": len(b), "oid": "0"} for n, b in files]
            )
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return self._send({"files": [file | modes for file in json.loads(body)["files"]]})
        if action == "tag":
            revisions[json.loads(body)["tag"]] = revisions[revision]
            return self._send({})
        files, commit = dict(revisions["main"]), hashlib.sha1(body).hexdigest()
        for line in map(json.loads, body.splitlines()[1:]):
            operation, value = line["key"], line["value"]
            files.pop(value["path"], None)
            if operation == "file":
                files[value["path"]] = base64.b64decode(value["content"])
        revisions["main"] = revisions[commit] = files
        return self._send(
            {"commitUrl": f"{self.server.url}/{name}/commit/{commit}", "commitOid": commit}
        )

    def do_GET(self):
        if not (match := _FILE.fullmatch(unquote(urlsplit(self.path).path))):
            return (
                self.do_POST() if _API.fullmatch(urlsplit(self.path).path) else self._send({}, 404)
            )
        found = self.server.repositories
        steps = {
            "Repo": ("dataset" if match[1] else "model", match[2]),
            "Revision": match[3],
            "Entry": match[4],
        }
        for thing, key in steps.items():
            if (found := found.get(key)) is None:
                return self._send({}, 404, {"X-Error-Code": f"{thing}NotFound"})
        digest = hashlib.sha1(found).hexdigest()
        return self._send(found, 200, {"ETag": f'"{digest}"', "X-Repo-Commit": digest})

    def do_HEAD(self):
        self.do_GET()

    def _send(self, body, status=200, headers=()):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(data)} | dict(headers)).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def scripted_hub():
    """`repositories` maps a type and a name to revisions, and those to files."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories, server.created = {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
