"""The `agent` environment: the user's own program runs the loop, and calls the policy as an API.

An instance is one run of that program. Each of its requests is feedback, and each turn a reply.
"""

import os
import signal
import subprocess
import tempfile
import threading
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field

from driftline.core import exact_json
from driftline.core.records import OVERRIDDEN, Task, Turn
from driftline.core.spec import RUNTIME
from driftline.environments import Context, Response
from driftline.environments.adapters.command import Command, command_identity, resolved
from driftline.environments.agent.endpoint import Call, Endpoint
from driftline.environments.agent.histories import Histories
from driftline.environments.agent.replies import as_openai_message
from driftline.environments.instances import Instance, StatefulEnvironment

_GRACE_SECONDS = 2
_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "max_tokens", "max_completion_tokens", "stop"),
    *("presence_penalty", "frequency_penalty", "logit_bias", "seed", "response_format"),
)


class Agent(StatefulEnvironment):
    builds_contexts: ClassVar[bool] = True

    command: Command
    max_instances: Annotated[int, RUNTIME] = Field(default=16, ge=1)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"command": command_identity(self.command)}

    def preload(self) -> None:
        resolved(self.command)

    def open(self, task: Task, seed: int) -> Instance:
        own = {name: getattr(task, name) for name in ("task_id", "prompt", "system", "answer")}
        return _Run(resolved(self.command), {**task.columns, **own, "seed": seed})

    def first_context(self, task: Task, instance: Instance) -> Context:
        assert isinstance(instance, _Run)
        return instance.first_context()


class _Run(Instance):
    def __init__(self, command: list[str], task: dict[str, Any]) -> None:
        self._endpoint, self._histories = Endpoint(), Histories()
        variables = self._endpoint.variables() | {"OPENAI_AGENTS_DISABLE_TRACING": "1"}
        with tempfile.TemporaryFile() as given:  # a pipe would block if the agent read nothing
            given.write(exact_json.dumps(task).encode() + b"\n")
            given.seek(0)
            self._process = subprocess.Popen(
                command, stdin=given, env=os.environ | variables, process_group=0
            )
        threading.Thread(target=self._report_exit, daemon=True).start()

    def first_context(self) -> Context:
        if (call := self._next_call()) is None:
            raise RuntimeError("the agent ended without a call to $OPENAI_BASE_URL")
        self._call = call
        return Context(call.messages, call.tools)

    def step(self, turn: Turn) -> Response:
        asked, reply = self._call, as_openai_message(turn, has_tools=bool(self._call.tools))
        self._histories.add(asked.messages, asked.tools, reply)
        asked.answer(reply, turn)
        call = self._next_call()
        ended = Response(
            end_reason="agent_finished",
            tool_status="ok" if "tool_calls" in reply else None,
            events={OVERRIDDEN: int(_sets_sampling(asked.body))},
            reward=self._endpoint.take_reward(),
        )
        if call is None:
            return ended
        self._call = call
        feedback, context = self._histories.next_context(call.messages, call.tools)
        return replace(ended, end_reason=None, feedback=feedback, context=context)

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE_SECONDS)
            os.killpg(self._process.pid, signal.SIGKILL)
        self._endpoint.close()

    def _next_call(self) -> Call | None:
        """Waits for the agent's next request. None if it has finished."""
        call = self._endpoint.calls.get()
        if call is None and self._process.returncode:
            raise RuntimeError(f"the agent ended with status {self._process.returncode}")
        return call

    def _report_exit(self) -> None:
        self._process.wait()
        self._endpoint.calls.put(None)


def _sets_sampling(body: dict[str, Any]) -> bool:
    forces_a_call = body.get("tool_choice") not in (None, "auto")
    return forces_a_call or any(body.get(name) is not None for name in _SAMPLING)
