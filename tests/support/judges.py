"""A scripted chat endpoint on loopback, for a judge's faults."""

import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Raw:
    """A response other than a plain completion."""

    status: int = 200
    body: object = None
    headers: dict = field(default_factory=dict)


@dataclass
class Held:
    """A reply that is sent once an event is set."""

    text: str
    until: threading.Event


HANG, TRICKLE = object(), object()


def completion(text, finish_reason="stop", **choice):
    choice |= {"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return Raw(body={"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 5}})


def fenced(prompt, title):
    """What a prompt shows under a title, without the markers."""
    found = re.search(rf"(?s)\[start of {title} (\w+)\]\n(.*)\n\[end of {title} \1\]", prompt)
    return re.sub(rf"\[\w+ {found[1]}\]\n", "", found[2])


def quoted(prompt):
    """The first text that a writer's prompt quotes."""
    return json.JSONDecoder().raw_decode(prompt, prompt.index('"'))[0]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            keys = {"key": self.headers["Authorization"], "api-key": self.headers["api-key"]}
            server.calls.append(body | keys | {"path": self.path, "at": time.monotonic()})
            reply = server.script(
                "\n".join(message["content"] or "" for message in body["messages"])
            )
        with suppress(OSError):
            if reply is HANG:
                server.closing.wait()
            elif isinstance(reply, Held):
                reply.until.wait(60)
                self._send(completion(reply.text))
            elif reply is TRICKLE:
                self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n")
                while not server.closing.wait(0.02):
                    self.wfile.write(b" ")
            else:
                self._send(reply if isinstance(reply, Raw) else completion(reply))

    def _send(self, reply):
        data = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        self.send_response(reply.status)
        usual = {"Content-Type": "application/json", "Content-Length": len(data)}
        for name, value in (usual | (reply.headers or {"Retry-After-Ms": 1})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def judge(self, kind, **settings):
        url = f"http://127.0.0.1:{self.server_port}/v1"
        return {"kind": kind, "model": "a/judge:v1", "base_url": url} | settings

    def take_calls(self):
        calls, self.calls = self.calls, []
        return calls


@contextmanager
def scripted_judge():
    """Set its `script` to a function from a request's text to a reply."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.lock, server.closing, server.calls = threading.Lock(), threading.Event(), []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
