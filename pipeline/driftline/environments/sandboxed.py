"""The base of environments whose tools run in our sandbox, afresh for each call or not."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Self

from pydantic import model_validator

from driftline.core.sandbox.running import Execution, Sandbox
from driftline.core.sandbox.session import Session
from driftline.core.spec import IF_SET
from driftline.environments.calling import MAX_CALLS, Toolbox, ToolEnvironment
from driftline.models.tool_calls import ToolCall

RunCode = Callable[[str, Mapping[str, Any]], Execution]
"""Runs a program in the sandbox, with the given variables."""


class SandboxedTools(ToolEnvironment):
    sandbox: Sandbox = Sandbox()
    keep_state: Annotated[bool, IF_SET] = False

    @model_validator(mode="after")
    def _outwait_the_calls(self) -> Self:
        """A call that loops is the policy's mistake, which must not pass for the environment's."""
        if "step_timeout" not in self.model_fields_set:
            usual = type(self).model_fields["step_timeout"].default
            vars(self)["step_timeout"] = usual + MAX_CALLS * self.sandbox.timeout
        return self

    @property
    def has_state(self) -> bool:  # type: ignore[override]
        return self.keep_state

    @abstractmethod
    def run(self, call: ToolCall, run_code: RunCode) -> Execution: ...

    def files(self, call: ToolCall | None = None) -> Sequence[str]:
        """The files that this call must be able to read, or that any call must."""
        return ()

    def toolbox(self) -> Toolbox:
        return _InTheSandbox(self)


class _InTheSandbox(Toolbox):
    def __init__(self, tools: SandboxedTools) -> None:
        self._tools, self._session = tools, Session(tools.sandbox, tools.files())

    def run(self, call: ToolCall) -> Execution:
        tools = self._tools
        afresh = partial(tools.sandbox.run, files=tools.files(call))
        return tools.run(call, self._session.run if tools.keep_state else afresh)

    def close(self) -> None:
        self._session.close()
