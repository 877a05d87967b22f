"""The `tools` environment: the policy calls the user's own functions, in the sandbox."""

import inspect
import json
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from driftline.core.errors import BadInputError
from driftline.core.hashing import file_digest
from driftline.core.records import ToolSchema
from driftline.core.sandbox import functions
from driftline.core.sandbox.running import Execution
from driftline.core.spec import locate_file
from driftline.environments.sandboxed import RunCode, SandboxedTools
from driftline.models.tool_calls import ToolCall


class Tools(SandboxedTools):
    functions: list[str] = Field(min_length=1)

    @field_validator("functions")
    @classmethod
    def _locate(cls, written: list[str], info: ValidationInfo) -> list[str]:
        found: dict[str, str] = {}
        for entry in written:
            place, _, name = entry.rpartition(":")
            if not place.endswith(".py") or not name.isidentifier():
                raise ValueError(f"expected file.py:function, not '{entry}'")
            file = locate_file(place, info)
            if name in found:
                raise ValueError(f"two functions are named {name}. Rename or remove one")
            found[name] = f"{file.resolve()}:{name}"
        return list(found.values())

    def identity(self) -> dict[str, Any]:
        # A function is hashed by its file's contents, so moving the file keeps the key.
        contents = [[name, file_digest(Path(file))] for name, file in self._files.items()]
        return super().identity() | {"functions": contents}

    def tools(self) -> list[ToolSchema]:
        return self._schemas

    def check(self) -> None:
        self.tools()

    def files(self, call: ToolCall | None = None) -> list[str]:
        return [self._files[call.name]] if call else sorted(set(self._files.values()))

    def run(self, call: ToolCall, run_code: RunCode) -> Execution:
        return self._serve(run_code, call.name, call.arguments)

    @cached_property
    def _files(self) -> dict[str, str]:
        return {name: file for file, _, name in (f.rpartition(":") for f in self.functions)}

    @cached_property
    def _schemas(self) -> list[ToolSchema]:
        """The functions' schemas. Reading them in the sandbox also checks that they load there."""
        sandbox = self.sandbox.model_copy(update={"max_output_bytes": 2**20})
        schemas = []
        for name, file in self._files.items():
            outcome = self._serve(partial(sandbox.run, files=[file]), name, None)
            if outcome.status != "ok":
                raise BadInputError(
                    f"The function {name} of {file} does not load in the sandbox "
                    f"({outcome.output[-400:]}). List the files that it reads or imports in "
                    "sample.environment.sandbox.readable."
                )
            schemas.append(json.loads(outcome.output.splitlines()[-1]))
        return schemas

    def _serve(self, run_code: RunCode, name: str, arguments: dict[str, Any] | None) -> Execution:
        request = {"file": self._files[name], "name": name, "arguments": arguments}
        return run_code(inspect.getsource(functions), {"REQUEST": request})
