"""The `openenv` environment: a session with an OpenEnv server, over its WebSocket.

OpenEnv's own package cannot be installed beside version 2 of `mcp`, so its protocol is spoken here.
"""

import json
import time
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any
from urllib.request import urlopen

from pydantic import Field, JsonValue

from driftline.core import exact_json
from driftline.core.errors import BadInputError, one_line, require_extra, suggest
from driftline.core.logs import loads_lenient
from driftline.core.records import Task, Turn, without_reasoning
from driftline.core.spec import RUNTIME
from driftline.environments import Response
from driftline.environments.instances import Instance, StatefulEnvironment, observed
from driftline.scorers.marks import fenced_blocks
from driftline.sources.rows import Row
from driftline.sources.templates import as_text, fill

_NOT_SHOWN = ("metadata", "reward", "done")
_ADMISSION_TRIES = 50
"""A server frees a session's place a moment after it is closed."""


class OpenEnv(StatefulEnvironment):
    url: str = Field(pattern=r"^https?://")
    action: str | None = None
    observation: str | None = None
    options: dict[str, JsonValue] = {}
    max_instances: Annotated[int, RUNTIME] = Field(default=1, ge=1)

    def preload(self) -> None:
        require_extra("websockets", "openenv", "The openenv environment")
        import websockets.sync.client  # noqa: F401

        _ = self.text_field

    def open(self, task: Task, seed: int) -> Instance:
        return _Session(self, seed)

    @cached_property
    def action_schema(self) -> dict[str, Any]:
        try:
            with urlopen(f"{self.url.rstrip('/')}/schema", timeout=self.step_timeout) as reply:
                schema: dict[str, Any] = json.load(reply)["action"]
        except (OSError, ValueError, KeyError) as error:
            raise BadInputError(
                f"No OpenEnv server answers at {self.url} ({one_line(error)}). Start it, or mend "
                "the environment's `url`."
            ) from error
        schema.setdefault("properties", {}).pop("metadata", None)
        return schema

    @cached_property
    def text_field(self) -> str | None:
        """The field of an action that takes the reply as it is. None if the reply must be JSON."""
        fields = self.action_schema["properties"]
        if self.action and self.action not in fields:
            hint = suggest(self.action, fields)
            raise BadInputError(f"The server's actions have no field '{self.action}'. {hint}")
        is_text = [field.get("type") for field in fields.values()] == ["string"]
        return self.action or (next(iter(fields)) if is_text else None)


class _Session(Instance):
    def __init__(self, settings: OpenEnv, seed: int) -> None:
        from websockets.sync.client import connect

        self._settings, address = settings, f"ws{settings.url.removeprefix('http').rstrip('/')}/ws"
        for _ in range(_ADMISSION_TRIES):
            # No pings: a server that is busy in a step would miss them.
            self._socket = connect(address, max_size=None, ping_interval=None).__enter__()
            reply = self._exchange("reset", {"seed": seed} | settings.options)
            if reply.get("code") != "CAPACITY_REACHED":
                break
            self._socket.close()
            time.sleep(0.1)
        self.observation = self._shown(_checked(reply))
        if not settings.text_field:
            schema = exact_json.dumps(settings.action_schema)
            self.observation += f"\n\nReply with a JSON object that fits this schema: {schema}"

    def step(self, turn: Turn) -> Response:
        text, field = without_reasoning(turn.reply).strip(), self._settings.text_field
        action: object = {field: text} if field else None
        with suppress(ValueError):
            action = action or loads_lenient([text, *fenced_blocks(text, "json")][-1])
        if not isinstance(action, dict):
            return observed("That is not a JSON object.", 0.0)
        reply = self._exchange("step", action)
        if reply.get("code") == "VALIDATION_ERROR":
            problems = (f"{e.get('loc')}: {e.get('msg')}" for e in reply.get("errors") or ())
            return observed(f"That is not a valid action. {'; '.join(problems)}".strip(), 0.0)
        if _checked(reply).get("done"):
            return Response(end_reason="terminated", reward=reply.get("reward"))
        return observed(self._shown(reply), reply.get("reward"))

    def close(self) -> None:
        with self._socket:
            self._socket.send(json.dumps({"type": "close"}))

    def _exchange(self, kind: str, data: object) -> dict[str, Any]:
        from websockets import ConnectionClosed

        with suppress(ConnectionClosed):  # a server that is full says so, and closes at once
            self._socket.send(json.dumps({"type": kind, "data": data}))
        reply: dict[str, Any] = json.loads(self._socket.recv())["data"]
        return reply

    def _shown(self, reply: dict[str, Any]) -> str:
        fields = reply["observation"]
        if template := self._settings.observation:
            return fill(template, Row("an observation", fields), "the environment's `observation`")
        shown = {name: value for name, value in fields.items() if name not in _NOT_SHOWN}
        return as_text(next(iter(shown.values())) if len(shown) == 1 else shown)


def _checked(reply: dict[str, Any]) -> dict[str, Any]:
    if "observation" not in reply:
        raise RuntimeError(f"the server says {reply.get('code')}: {reply.get('message')}")
    return reply
