"""Runs a solution and then its tests. It is run as source, inside a sandbox.

An exit status proves nothing, since the solution can exit with any. Only a run that gets past the
last test prints the receipt.
"""

import inspect
import os
import sys
import traceback
import types
import unittest
from typing import Any


def serve(programs: list[str], tests: str, entry_point: str, receipt: str) -> None:
    write, leave, output = os.write, os._exit, os.dup(1)
    # Not `__main__`, so that a solution's own demonstration does not run.
    module = sys.modules["solution"] = types.ModuleType("solution")
    names = vars(module)
    try:
        for program in programs:
            exec(compile(program, "<solution>", "exec"), names)
        _test(tests, entry_point, names)
    except BaseException as error:
        lines = tests.split("\n")
        frames = (f for f in traceback.extract_tb(error.__traceback__) if f.filename == "<tests>")
        failed = [f"In the test: {lines[(frame.lineno or 1) - 1].strip()}\n" for frame in frames]
        report = "".join([*failed[-1:], *traceback.format_exception_only(error)])
        write(output, f"\n{report}".encode(errors="replace"))
        leave(1)
    write(output, f"\n{receipt}".encode())
    leave(0)


def _test(tests: str, entry_point: str, names: dict[str, Any]) -> None:
    before = dict(names)
    exec(compile(tests, "<tests>", "exec"), names)
    defined = {name: value for name, value in names.items() if before.get(name) is not value}
    if entry_point and "check" in defined:
        defined["check"](eval(entry_point, names))
    for name, value in defined.items():
        if inspect.isfunction(value) and name.startswith("test"):
            if not inspect.signature(value).parameters:
                value()
        elif isinstance(value, type) and issubclass(value, unittest.TestCase):
            unittest.defaultTestLoader.loadTestsFromTestCase(value).debug()


if __name__ == "__main__":
    serve(**globals().pop("REQUEST"))
