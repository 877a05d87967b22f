"""The `code_tests` verifier: runs a reply's Python against the task's tests, in the sandbox."""

import ast
import builtins
import inspect
import re
import secrets
import sys
from dataclasses import dataclass
from functools import cache, lru_cache
from types import ModuleType
from typing import Annotated, Any, ClassVar

from driftline.core.records import Task, Verdict, without_reasoning
from driftline.core.sandbox import remote, solution, testing
from driftline.core.sandbox.running import Sandbox
from driftline.core.spec import IF_SET
from driftline.scorers.base import NO_ANSWER, Verifier
from driftline.scorers.columns import column
from driftline.scorers.marks import python_blocks
from driftline.sources.templates import as_text, parse_cell
from driftline.store.lookups import Lookups

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_PREPARATIONS = (ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign)
_SHARED = "The tests shared the solution's interpreter."
_SETUP_COLUMNS = ("test_imports", "test_setup_code")
_PLAIN_LIBRARIES = {*sys.stdlib_module_names, "numpy", "pytest", "solution"}
_REACHING_IN = {
    *("mock", "patch", "builtins", "inspect", "types", "pickle", "dataclasses"),
    *("asyncio", "threading", "concurrent", "multiprocessing", "warnings", "logging"),
    *("stdin", "environ", "chdir", "seed", "warns", "assertWarns", "assertLogs", "Match"),
}
"""Modules, and attributes, by which tests depend on the state of the solution's process."""
_INTROSPECTS = re.compile(
    r"\btype\(.{0,80}\)(?:\.__name__| (?:is|==) [A-Z])|__class__|__doc__|SystemExit|globals\("
)
_MAX_PARSED = 2**20
"""In characters. Parsing happens outside the sandbox, and takes far more memory than the text."""
_MIN_OUTPUT_BYTES = 400
"""Enough for the receipt, or for the test that failed."""


@dataclass(frozen=True)
class _Exercise:
    tests: str
    entry_point: str
    starter: str
    setup: str


class CodeTests(Verifier):
    verdicts_version: ClassVar[int] = 2

    tests: str | None = None
    entry_point: str | None = None
    starter: str | None = None
    setup: Annotated[str | None, IF_SET] = None
    shared_interpreter: Annotated[bool | None, IF_SET] = None
    sandbox: Sandbox = Sandbox()

    def verify(self, task: Task, reply: str) -> Verdict:
        exercise, code = self._exercise(task), _code(without_reasoning(reply))
        if not code.strip():
            return NO_ANSWER
        continues = code.lstrip("\n")[:1] in " \t"
        programs = [f"{exercise.starter}\n{code}"] if continues else [exercise.starter, code]
        receipt = secrets.token_hex(16)
        holder = None if self._shares(exercise) else _source(remote, solution)
        request: dict[str, Any] = {"programs": programs, "holder": holder, "receipt": receipt}
        request["may_share"] = self.shared_interpreter is None
        request |= {name: getattr(exercise, name) for name in ("setup", "tests", "entry_point")}
        room = {
            "max_output_bytes": max(self.sandbox.max_output_bytes, _MIN_OUTPUT_BYTES),
            "processes": self.sandbox.processes + 1,  # the tests' own
        }
        sandbox, script = self.sandbox.model_copy(update=room), _source(remote, solution, testing)
        outcome = sandbox.run(script, {"REQUEST": request}, is_private=True)
        if f"{receipt} {testing.TOO_MUCH_TRAFFIC}" in outcome.output:
            return self.model_copy(update={"shared_interpreter": True}).verify(task, reply)
        if outcome.status == "ok" and outcome.output.endswith(receipt):
            return Verdict(1.0, answer=code, detail=None if holder else _SHARED)
        if receipt in outcome.output:  # the tests are faulty, which says nothing of the reply
            return Verdict(None, "error", code, outcome.output.rpartition(receipt)[2].strip())
        if outcome.status == "ok":
            return Verdict(0.0, answer=code, detail="The program exited before its tests had run.")
        return Verdict(0.0, answer=code, detail=outcome.output.strip())

    def check_setup(self, lookups: Lookups) -> None:
        self.sandbox.check()

    def columns_read(self, task: Task) -> Any:
        read = vars(self._exercise(task))
        return {name: value for name, value in read.items() if value or name != "setup"}

    def _shares(self, exercise: _Exercise) -> bool:
        if self.shared_interpreter is None:
            return _need_the_interpreter(f"{exercise.setup}\n{exercise.tests}")
        return self.shared_interpreter

    def _read_gold(self, task: Task) -> None:
        exercise = self._exercise(task)
        if not re.search(r"assert|\braises?\b", exercise.tests):
            raise ValueError("it has no test that asserts anything. Name their column in `tests`")
        if len(exercise.tests) < _MAX_PARSED and not _statements(exercise.tests):
            raise ValueError("its tests are not valid Python")
        if exercise.setup.strip() and _parsed(exercise.setup) is None:
            raise ValueError("its set-up code is not valid Python")
        is_uncalled = len(re.findall(r"\bcheck\(", exercise.tests)) == 1
        if "def check(" in exercise.tests and is_uncalled and not exercise.entry_point:
            raise ValueError("nothing calls its `check`. Name the function for it in `entry_point`")

    def _exercise(self, task: Task) -> _Exercise:
        tests = column(task, "tests", self.tests, "test", "tests", "test_list")
        tests = parse_cell(task.answer if tests is None else tests)
        entry_point = as_text(column(task, "entry_point", self.entry_point, "entry_point")).strip()
        starter = as_text(column(task, "starter", self.starter))
        if self.starter is None:
            usual = (as_text(column(task, "starter", None, n)) for n in ("prompt", "starter_code"))
            kinds = (*_DEFINITIONS, ast.Import, ast.ImportFrom)
            code = (text for text in usual if any(isinstance(s, kinds) for s in _statements(text)))
            starter = next(code, "")
        usual_setups = (column(task, "setup", None, name) for name in _SETUP_COLUMNS)
        setups = usual_setups if self.setup is None else [column(task, "setup", self.setup)]
        setup = "\n".join(filter(None, (_lines(parse_cell(one)) for one in setups)))
        return _Exercise(_lines(tests), entry_point, starter, setup)


def _lines(code: Any) -> str:
    return "\n".join(map(as_text, code if isinstance(code, list) else [code]))


@cache
def _source(*modules: ModuleType) -> str:
    return "\n".join(map(inspect.getsource, modules))


@lru_cache(maxsize=256)
def _need_the_interpreter(tests: str) -> bool:
    """Whether tests reach into the solution's process, or handle more than plain data."""
    nodes = [node for statement in _statements(tests) for node in ast.walk(statement)]
    imported = {alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names}
    imported |= {n.module or "" for n in nodes if isinstance(n, ast.ImportFrom)}
    words = {part for name in imported for part in name.split(".")}
    words |= {n.attr for n in nodes if isinstance(n, ast.Attribute)}
    words |= {n.name for n in nodes if isinstance(n, ast.alias)}
    known = {getattr(n, "name", "") for n in nodes} | set(dir(builtins))
    built_on = [
        one for n in nodes for f in ("bases", "decorator_list") for one in getattr(n, f, ())
    ]
    return bool(
        words & _REACHING_IN
        or _INTROSPECTS.search(tests)
        or {name.partition(".")[0] for name in imported} - _PLAIN_LIBRARIES
        or any(isinstance(n, ast.Await) for n in nodes)
        or any(isinstance(one, ast.Name) and one.id not in known for one in built_on)
    )


def _code(reply: str) -> str:
    """Joins the code blocks that make up the solution, without broken drafts or usage examples."""
    blocks = python_blocks(reply)
    kept: list[str] = []
    waiting: list[str] = []
    for block in blocks:
        statements = _statements(block)
        if any(isinstance(one, _DEFINITIONS) for one in statements):
            kept, waiting = [*kept, *waiting, block], []
        elif statements and all(isinstance(one, _PREPARATIONS) for one in statements):
            waiting.append(block)
    return "\n".join(kept) or (blocks[-1] if blocks else reply)


def _statements(code: str) -> list[ast.stmt]:
    """The code's top-level statements, or an empty list if it does not parse."""
    return _parsed(code) or []


def _parsed(code: str) -> list[ast.stmt] | None:
    try:
        return ast.parse(code).body if len(code) < _MAX_PARSED else []
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
