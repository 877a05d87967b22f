"""One trajectory's OpenAI-compatible server: a loopback port and a key that no other one has."""

import math
import os
import secrets
import socket
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import SimpleQueue
from typing import Any

from driftline.core import exact_json
from driftline.core.errors import BadInputError
from driftline.core.logs import LogMessage, in_call_order
from driftline.core.records import ToolSchema, Turn
from driftline.environments.agent.replies import chunks, completion
from driftline.sources.messages import read_messages, read_tools
from driftline.sources.rows import Row

_MAX_REQUEST_BYTES = 64 * 2**20
_MODELS = {
    "object": "list",
    "data": [{"id": "policy", "object": "model", "created": 0, "owned_by": "driftline"}],
}


@dataclass
class Call:
    """A request for a reply. The thread that took it waits until `answer` is called."""

    body: dict[str, Any]
    messages: list[LogMessage]
    tools: list[ToolSchema]
    connection: socket.socket
    answers: SimpleQueue[tuple[LogMessage, Turn]] = field(default_factory=SimpleQueue)

    @classmethod
    def read(cls, body: dict[str, Any], connection: socket.socket) -> "Call":
        row = Row("the request", body)
        messages = in_call_order(read_messages(body.get("messages"), row, "`messages`"))
        if not messages or messages[-1]["role"] not in ("user", "tool"):
            raise ValueError("`messages` must end with a user's message or a tool's result.")
        if body.get("n") not in (None, 1):
            raise ValueError("`n` must be 1. The recipe's sample.per_task repeats the whole run.")
        return cls(body, messages, read_tools(body.get("tools"), row), connection)

    def answer(self, message: LogMessage, turn: Turn) -> None:
        with suppress(BlockingIOError):
            if not self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                raise RuntimeError("the agent hung up before its reply. Raise its client's timeout")
        self.answers.put((message, turn))


class Endpoint(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.key = secrets.token_hex(16)
        self.calls: SimpleQueue[Call | None] = SimpleQueue()
        self.rewards: SimpleQueue[float] = SimpleQueue()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def variables(self) -> dict[str, str]:
        """The key is in the address, so that an agent which sets an API key of its own works."""
        address = f"http://127.0.0.1:{self.server_port}/{self.key}/v1"
        direct = ",".join(filter(None, ("127.0.0.1", os.getenv("no_proxy"), os.getenv("NO_PROXY"))))
        ours = {"OPENAI_BASE_URL": address, "OPENAI_API_BASE": address, "OPENAI_API_KEY": "unused"}
        return ours | {"no_proxy": direct, "NO_PROXY": direct}

    def take_reward(self) -> float | None:
        """The sum of the rewards that were reported since this was last asked."""
        given = [self.rewards.get() for _ in range(self.rewards.qsize())]
        return math.fsum(given) if given else None

    def close(self) -> None:
        self.shutdown()
        self.socket.close()


class _Handler(BaseHTTPRequestHandler):
    server: Endpoint

    def do_GET(self) -> None:
        if self._route == "models":
            self._send(200, exact_json.dumps(_MODELS))
        else:
            self._refuse_route()

    def do_POST(self) -> None:
        try:
            body = self._body()
            if self._route == "reward":
                self.server.rewards.put(_reward_in(body))
                self._send(200, "{}")
            elif self._route == "chat/completions":
                self._complete(Call.read(body, self.connection))
            else:
                self._refuse_route()
        except (ValueError, BadInputError) as error:
            self._refuse(400, str(error))

    def log_message(self, format: str, *args: Any) -> None:
        """Nothing is logged, since an instance's output is quoted as the reason for a failure."""

    @property
    def _route(self) -> str:
        return self.path.partition("?")[0].partition(f"/{self.server.key}/v1/")[2].strip("/")

    def _body(self) -> dict[str, Any]:
        if not 0 < (size := int(self.headers.get("Content-Length", 0))) <= _MAX_REQUEST_BYTES:
            raise ValueError("The request needs a Content-Length, of at most 64 MB.")
        if not isinstance(body := exact_json.loads(self.rfile.read(size).decode()), dict):
            raise ValueError("The request must be a JSON object.")
        return body

    def _complete(self, call: Call) -> None:
        self.server.calls.put(call)
        message, turn = call.answers.get()
        if call.body.get("stream"):
            events = [*map(exact_json.dumps, chunks(call.body, message, turn)), "[DONE]"]
            self._send(200, "".join(f"data: {event}\n\n" for event in events), "text/event-stream")
        else:
            self._send(200, exact_json.dumps(completion(call.body, message, turn)))

    def _refuse_route(self) -> None:
        self._refuse(
            404,
            "Only chat/completions, models and reward are served, under $OPENAI_BASE_URL. With "
            'openai-agents, call set_default_openai_api("chat_completions").',
        )

    def _refuse(self, status: int, message: str) -> None:
        error = {"message": message, "type": "invalid_request_error"}
        self._send(status, exact_json.dumps({"error": error}))

    def _send(self, status: int, text: str, kind: str = "application/json") -> None:
        data = text.encode(errors="replace")
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


def _reward_in(body: dict[str, Any]) -> float:
    reward = body.get("reward")
    if not (isinstance(reward, int | float) and abs(reward) <= sys.float_info.max):
        raise ValueError('A reward is a finite number, as in {"reward": 1}.')
    return float(reward)
