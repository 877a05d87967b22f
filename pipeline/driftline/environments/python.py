"""The `python` environment: the policy writes code, reads its output and goes on to an answer."""

import re
import textwrap
from typing import Annotated, Literal

from pydantic import Field

from driftline.core.records import Message, Task, ToolSchema, with_preface, without_reasoning
from driftline.core.sandbox.running import Execution
from driftline.core.spec import IF_SET
from driftline.environments.sandboxed import RunCode, SandboxedTools
from driftline.models.tool_calls import ToolCall

_BLOCK = re.compile(
    r"```(?:python3?|py)[ \t]*\r?\n(.*?)(?:^[ \t]*```|```\s*\Z|(\Z))", re.I | re.M | re.S
)
_INSTRUCTIONS = (
    "You can run Python: write it in a ```python block and end your reply, and you will get its "
    "output. {} A reply without code is your final answer."
)
_WHAT_IS_KEPT = {False: "Nothing is kept between runs.", True: "Variables are kept between runs."}
_PARAMETERS = {
    "type": "object",
    "properties": {"code": {"type": "string", "description": "The program to run."}},
    "required": ["code"],
}


class Python(SandboxedTools):
    calls: Literal["fenced", "native"] = "fenced"
    instructions: str | None = None
    stop: Annotated[str | None, IF_SET] = Field(default=None, min_length=1)

    @property
    def stop_texts(self) -> tuple[str, ...]:  # type: ignore[override]
        return (self.stop,) if self.stop else ()

    def tools(self) -> list[ToolSchema]:
        about = f"Runs Python code and returns its output. {_WHAT_IS_KEPT[self.keep_state]}"
        function = {"name": "python", "description": about, "parameters": _PARAMETERS}
        return [{"type": "function", "function": function}] if self.calls == "native" else []

    def check(self) -> None:
        self.sandbox.check("the limits in sample.environment.sandbox")

    def opening(self, task: Task) -> list[Message]:
        usual = (
            _INSTRUCTIONS.format(_WHAT_IS_KEPT[self.keep_state]) if self.calls == "fenced" else ""
        )
        text = usual if self.instructions is None else self.instructions
        return with_preface(super().opening(task), text)

    def calls_in(self, reply: str) -> list[ToolCall]:
        if self.calls == "native":
            return super().calls_in(reply)
        blocks = list(_BLOCK.finditer(without_reasoning(reply)))
        closed = [textwrap.dedent(block[1]) for block in blocks if block[2] is None]
        if blocks and not closed:
            raise ValueError("its block has no closing ```")
        return [ToolCall("python", {"code": "\n".join(closed)})] if closed else []

    def run(self, call: ToolCall, run_code: RunCode) -> Execution:
        if not isinstance(code := call.arguments.get("code"), str):
            return Execution("error", "The argument `code` must hold the program, as text.")
        return run_code(code, {})
