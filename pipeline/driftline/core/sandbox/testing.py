"""The script that runs a solution and then its tests. It runs inside a sandbox.

An exit status proves nothing, since the solution can exit with any. So the output ends with a
secret, the `receipt`, only if every test passed. Faulty tests give the receipt and then the reason.
"""

import ast
import inspect
import os
import re
import sys
import traceback
import types
import unittest
from collections.abc import Callable
from typing import Any, NoReturn

_NOTE = "__an_assertion_ran__"


class _UnusableTestsError(Exception):
    pass


def serve(programs: list[str], tests: str, entry_point: str, receipt: str) -> None:
    write, leave, output = os.write, os._exit, os.dup(1)

    def end(status: int, text: str) -> NoReturn:
        write(output, f"\n{text}".encode(errors="replace"))
        leave(status)

    # Not `__main__` yet, so that a solution's own demonstration does not run.
    module = sys.modules["solution"] = types.ModuleType("solution")
    try:
        for program in programs:
            exec(compile(program, "<solution>", "exec"), vars(module))
        _test(tests, entry_point, vars(module))
    except _UnusableTestsError as error:
        end(1, f"{receipt} {error}")
    except BaseException as error:
        frames = traceback.extract_tb(error.__traceback__)
        if isinstance(error, ModuleNotFoundError) and frames[-1].filename == "<tests>":
            end(1, f"{receipt} The tests import {error.name}, which is not installed.")
        lines = tests.split("\n")
        tried = [lines[(f.lineno or 1) - 1].strip() for f in frames if f.filename == "<tests>"]
        failed = [f"In the test: {line}\n" for line in tried[-1:]]
        end(1, "".join([*failed, *traceback.format_exception_only(error)]))
    end(0, receipt)


def _test(tests: str, entry_point: str, names: dict[str, Any]) -> None:
    before, ran = dict(names), set[bool]()
    names |= {"__name__": "__main__", _NOTE: lambda: ran.add(True)}
    vars(unittest)["main"] = lambda *_, **__: None  # its tests are run below, and it would exit
    exec(compile(_noting_assertions(tests), "<tests>", "exec"), names)
    defined = {name: value for name, value in names.items() if before.get(name) is not value}
    if entry_point and "check" in defined:
        defined["check"](eval(entry_point, names))
    for name, value in defined.items():
        if inspect.isfunction(value) and name.startswith("test"):
            # One that takes arguments is a helper, if the tests have called it themselves.
            _call(value, may_skip=f"{name}(" in tests.replace(f"def {name}(", ""))
        elif isinstance(value, type) and issubclass(value, unittest.TestCase):
            result = unittest.defaultTestLoader.loadTestsFromTestCase(value).run(
                unittest.TestResult()
            )
            for case, trace in (*result.failures, *result.errors):
                raise AssertionError(f"{case.id()}: {trace.strip().splitlines()[-1]}")
        elif isinstance(value, type) and name.startswith("Test"):
            for method in (method for method in dir(value) if method.startswith("test")):
                _call(getattr(value(), method))
    if not ran:
        raise _UnusableTestsError("No assertion ran. A `check(candidate)` needs an `entry_point`.")


def _call(test: Callable[..., Any], may_skip: bool = False) -> None:
    try:
        inspect.signature(test).bind()
    except TypeError:
        if may_skip:
            return
        raise _UnusableTestsError(
            f"{test.__name__} needs arguments, as only pytest gives."
        ) from None
    if inspect.iscoroutine(result := test()):
        import asyncio  # which takes longer to load than most tests take to run

        asyncio.run(result)


def _noting_assertions(tests: str) -> ast.Module:
    """Instruments the tests to record that an assertion ran. Uncalled tests would pass anything."""

    def asserts(statement: ast.stmt) -> bool:
        if isinstance(statement, ast.If):
            return any(isinstance(inner, ast.Raise) for inner in statement.body)
        heads = [item.context_expr for item in getattr(statement, "items", ())]
        heads += [statement.value] if isinstance(statement, ast.Expr) else []
        called = (ast.unparse(head.func) for head in heads if isinstance(head, ast.Call))
        return isinstance(statement, ast.Assert) or any(
            re.search("assert|raises", c) for c in called
        )

    program = ast.parse(tests)
    for node in list(ast.walk(program)):
        for block in (getattr(node, name, None) for name in ("body", "orelse")):
            if isinstance(block, list):
                for place in reversed([i for i, one in enumerate(block) if asserts(one)]):
                    note = ast.Expr(ast.Call(ast.Name(_NOTE, ast.Load()), [], []))
                    block.insert(place, ast.copy_location(note, block[place]))
    return ast.fix_missing_locations(program)


if __name__ == "__main__":
    serve(**globals().pop("REQUEST"))
