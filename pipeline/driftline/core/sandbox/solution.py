"""The process that holds a solution, apart from its tests. It is passed to a sandbox as source."""

import builtins
import io
import os
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # in the sandbox, this follows that module's source
    from driftline.core.sandbox.remote import Link


class Borrowed(dict[str, Any]):
    """Built-in names, and after them, those that the other process lends."""

    def __init__(self, borrow: Callable[[str], Any]) -> None:
        super().__init__(vars(builtins))
        self._borrow = borrow

    def __missing__(self, name: str) -> Any:
        return self._borrow(name)


class _Printed(io.TextIOBase):
    """Passes output on, since a test may have captured its own."""

    def __init__(self, link: "Link", stream: str) -> None:
        self._link, self._stream = link, stream

    def write(self, text: str) -> int:
        self._link.ask("print", self._stream, str(text))
        return len(text)


def hold_solution(inward: int, outward: int) -> None:
    module = sys.modules["solution"] = types.ModuleType("solution")
    names = vars(module)
    link = Link(os.fdopen(inward, "rb"), os.fdopen(outward, "wb"), names.__getitem__, False)

    def run(program: str, is_captured: bool) -> list[str]:
        if is_captured:
            sys.stdout, sys.stderr = _Printed(link, "stdout"), _Printed(link, "stderr")
        exec(compile(program, "<solution>", "exec"), names)
        return list(names)

    names["__builtins__"] = Borrowed(lambda name: link.ask("name", name))
    link.actions["run"] = run
    try:
        link.serve()
    finally:
        os._exit(0)  # in silence, since the output must end with the receipt
