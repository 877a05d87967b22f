"""The script that runs a solution and then its tests. It runs inside a sandbox.

An exit status proves nothing, since the solution can exit with any. So the output ends with a
secret, the `receipt`, only if every test passed. Faulty tests give the receipt and then the reason.
"""

import ast
import builtins
import gc
import inspect
import math
import os
import re
import sys
import traceback
import types
import unittest
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:  # in the sandbox, this follows those modules' source
    from driftline.core.sandbox.remote import Link, LinkClosed
    from driftline.core.sandbox.solution import Borrowed

TOO_MUCH_TRAFFIC = "too much traffic"
"""Follows the receipt where calls through the pipe would use up the solution's time."""
_BYTES_OF_A_CALL, _MOST_BYTES = 1000, 10_000_000
_NOTE = "__an_assertion_ran__"


class _UnusableTestsError(Exception):
    pass


def serve(
    programs: list[str],
    setup: str,
    tests: str,
    entry_point: str,
    holder: str | None,
    may_share: bool,
    receipt: str,
) -> None:
    """`holder` is the source of the solution's own process. Without it, they share this one."""
    write, leave, output = os.write, os._exit, os.dup(1)

    def end(status: int, text: str) -> NoReturn:
        write(output, f"\n{text}".encode(errors="replace"))
        leave(status)

    traffic = 0

    def count(size: int) -> None:
        nonlocal traffic
        if (traffic := traffic + _BYTES_OF_A_CALL + size) > _MOST_BYTES and may_share:
            end(1, f"{receipt} {TOO_MUCH_TRAFFIC}")

    try:
        if holder:
            _test(tests, entry_point, _apart(holder, programs, setup, tests, entry_point, count))
        else:
            _test_together(programs, setup, tests, entry_point)
    except _UnusableTestsError as error:
        end(1, f"{receipt} {error}")
    except LinkClosed:
        end(1, "The program exited before its tests had run.")
    except BaseException as error:
        frames = traceback.extract_tb(error.__traceback__)
        if isinstance(error, ModuleNotFoundError) and frames[-1].filename in ("<tests>", "<setup>"):
            end(1, f"{receipt} The tests import {error.name}, which is not installed.")
        lines = tests.split("\n")
        tried = [lines[(f.lineno or 1) - 1].strip() for f in frames if f.filename == "<tests>"]
        failed = [f"In the test: {line}\n" for line in tried[-1:]]
        end(1, "".join([*failed, *traceback.format_exception_only(error)]))
    end(0, receipt)


def _test_together(programs: list[str], setup: str, tests: str, entry_point: str) -> None:
    """Only the plainest cheats can be noticed here: a patched tool, and a class that equals all."""
    tools = [(vars(tool), dict(vars(tool))) for tool in (builtins, math, unittest.TestCase)]
    # Not `__main__` yet, so that a solution's own demonstration does not run.
    module = sys.modules["solution"] = types.ModuleType("solution")
    for program in programs:
        exec(compile(program, "<solution>", "exec"), vars(module))
    if any(now.get(name) is not value for now, was in tools for name, value in was.items()):
        raise AssertionError("The program replaced a tool of its tests.")
    exec(compile(setup, "<setup>", "exec"), vars(module))
    _test(tests, entry_point, vars(module))
    for kind in (one for one in gc.get_objects() if isinstance(one, type)):
        if vars(kind).get("__module__") == "solution" and _equals_anything(kind):
            raise AssertionError(f"{kind.__name__} equals anything.")


def _equals_anything(kind: Any) -> bool:
    try:
        return kind.__eq__(kind.__new__(kind), object()) is True
    except Exception:
        return False


def _apart(
    holder: str,
    programs: list[str],
    setup: str,
    tests: str,
    entry_point: str,
    on_traffic: Callable[[int], None],
) -> dict[str, Any]:
    """The tests' namespace, in which a name that they lack is the solution's."""
    names: dict[str, Any] = {}
    prepared: set[str] = set()

    def lend(name: str) -> Any:
        """Of what the tests define, classes and modules. Any other name could hold the answers."""
        value = names[name]
        is_a_class = isinstance(value, type) and not re.search("(?i)test", str(value.__mro__))
        if name in prepared or is_a_class or isinstance(value, types.ModuleType):
            return value
        raise KeyError(name)

    link, program = _start(holder, lend), ast.parse(f"{setup}\n{tests}")
    link.on_traffic = on_traffic
    is_captured = bool(re.search("stdout|stderr", tests))
    defined = {name for one in programs for name in link.ask("run", one, is_captured)}
    names["__builtins__"] = borrowed = Borrowed(lambda name: link.ask("name", name))
    sys.modules["solution"] = module = types.ModuleType("solution")
    vars(module).update(
        __getattr__=lambda name: _of_module(borrowed, name), __all__=sorted(defined)
    )
    used = {node.id for node in ast.walk(program) if isinstance(node, ast.Name)} & defined
    # A solution may be asked to define `sum`, but may not replace the `abs` that tests it.
    tested = (
        used if len(used) == 1 else {*re.findall(r"(?m)^assert (\w+)\([^A-Za-z]*\) ?==", tests)}
    )
    for name in {entry_point, *tested} & defined & vars(builtins).keys():
        del borrowed[name]
    names |= _tools(program, programs[0] if len(programs) > 1 and entry_point else "", entry_point)
    before = set(names)
    exec(compile(setup, "<setup>", "exec"), names)
    prepared |= names.keys() - before
    return names


def _start(holder: str, lend: Callable[[str], Any]) -> "Link":
    """A new interpreter, since a fork's memory would hold the tests and the receipt."""
    (from_it, its_output), (its_input, to_it) = os.pipe(), os.pipe()
    for descriptor in (its_input, its_output):
        os.set_inheritable(descriptor, True)
    source = f"{holder}\nhold_solution({its_input}, {its_output})"
    # Standard input is the request's file.
    no_input = (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)
    command = [sys.executable, "-sPBu", "-Xutf8", "-c", source]
    os.posix_spawn(sys.executable, command, os.environ, file_actions=[no_input])
    os.close(its_input)
    os.close(its_output)
    return Link(os.fdopen(from_it, "rb"), os.fdopen(to_it, "wb"), lend, True)


def _of_module(borrowed: dict[str, Any], name: str) -> Any:
    try:
        return borrowed[name]
    except KeyError:
        raise AttributeError(name) from None


def _tools(tests: ast.Module, starter: str, entry_point: str) -> dict[str, Any]:
    """What tests use without defining it, and must not take from the solution.

    These are the standard library, NumPy, and the finished functions beside the entry point.
    """
    tools: dict[str, Any] = {}
    with suppress(Exception):  # a starter may need the solution to complete it
        exec(compile(starter, "<starter>", "exec"), scope := dict[str, Any]())
        for one in ast.parse(starter).body:
            is_done = any(isinstance(node, ast.Return) and node.value for node in ast.walk(one))
            if isinstance(one, ast.FunctionDef) and is_done and one.name != entry_point:
                tools[one.name] = scope[one.name]
    for node in ast.walk(tests):
        match node:
            case ast.Name("np") if "np" not in tools:
                with suppress(ImportError):
                    tools["np"] = __import__("numpy")
            case ast.Attribute(ast.Name(name), member) if name in sys.stdlib_module_names:
                with suppress(ImportError):
                    if member in vars(module := __import__(name)) and member != name:
                        tools[name] = module
    return tools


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
            _run_case(value, may_skip=bool(re.search("(?i)skip", tests)))
        elif isinstance(value, type) and name.startswith("Test"):
            for method in (method for method in dir(value) if method.startswith("test")):
                _call(getattr(value(), method))
    if not ran:
        raise _UnusableTestsError("No assertion ran. A `check(candidate)` needs an `entry_point`.")


def _run_case(case: type[unittest.TestCase], may_skip: bool) -> None:
    """A test that is skipped, though the tests skip none, was skipped by the solution."""
    result = unittest.defaultTestLoader.loadTestsFromTestCase(case).run(unittest.TestResult())
    for test, trace in (*result.failures, *result.errors, *(() if may_skip else result.skipped)):
        raise AssertionError(f"{test.id()}: {trace.strip().rpartition(chr(10))[2]}")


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
