"""The `code_tests` verifier: runs a reply's Python against the task's tests, in the sandbox."""

import ast
import inspect
import re
import secrets
from dataclasses import dataclass
from typing import Any

from driftline.core.records import Task, Verdict, without_reasoning
from driftline.core.sandbox import testing
from driftline.core.sandbox.running import Sandbox
from driftline.scorers.base import NO_ANSWER, Verifier
from driftline.scorers.columns import column
from driftline.scorers.marks import fenced_blocks
from driftline.sources.templates import as_text, parse_cell
from driftline.store.lookups import Lookups

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_PREPARATIONS = (ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign)
_MAX_PARSED = 2**20
"""In characters. Parsing happens outside the sandbox, and takes far more memory than the text."""
_MIN_OUTPUT_BYTES = 400
"""Enough for the receipt, or for the test that failed."""


@dataclass(frozen=True)
class _Exercise:
    tests: str
    entry_point: str
    starter: str


class CodeTests(Verifier):
    tests: str | None = None
    entry_point: str | None = None
    starter: str | None = None
    sandbox: Sandbox = Sandbox()

    def verify(self, task: Task, reply: str) -> Verdict:
        exercise, code = self._exercise(task), _code(without_reasoning(reply))
        if not code.strip():
            return NO_ANSWER
        continues = code.lstrip("\n")[:1] in " \t"
        programs = [f"{exercise.starter}\n{code}"] if continues else [exercise.starter, code]
        receipt = secrets.token_hex(16)
        request = {"programs": programs, "tests": exercise.tests, "receipt": receipt}
        request["entry_point"] = exercise.entry_point
        room = {"max_output_bytes": max(self.sandbox.max_output_bytes, _MIN_OUTPUT_BYTES)}
        sandbox = self.sandbox.model_copy(update=room)
        outcome = sandbox.run(inspect.getsource(testing), {"REQUEST": request})
        if outcome.status == "ok" and outcome.output.endswith(receipt):
            return Verdict(1.0, answer=code)
        if receipt in outcome.output:  # the tests are faulty, which says nothing of the reply
            return Verdict(None, "error", code, outcome.output.rpartition(receipt)[2].strip())
        if outcome.status == "ok":
            return Verdict(0.0, answer=code, detail="The program exited before its tests had run.")
        return Verdict(0.0, answer=code, detail=outcome.output.strip())

    def check_setup(self, lookups: Lookups) -> None:
        self.sandbox.check()

    def columns_read(self, task: Task) -> Any:
        return vars(self._exercise(task))

    def _read_gold(self, task: Task) -> None:
        exercise = self._exercise(task)
        if not re.search(r"assert|\braises?\b", exercise.tests):
            raise ValueError("it has no test that asserts anything. Name their column in `tests`")
        if len(exercise.tests) < _MAX_PARSED and not _statements(exercise.tests):
            raise ValueError("its tests are not valid Python")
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
        lines = map(as_text, tests if isinstance(tests, list) else [tests])
        return _Exercise("\n".join(lines), entry_point, starter)


def _code(reply: str) -> str:
    """Joins the code blocks that make up the solution, without broken drafts or usage examples."""
    blocks = fenced_blocks(reply, "python", "python3", "py")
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
    try:
        return ast.parse(code).body if len(code) < _MAX_PARSED else []
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
