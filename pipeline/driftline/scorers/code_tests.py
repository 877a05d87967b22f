"""The `code_tests` verifier: a reply's Python against the task's tests, in the sandbox."""

import ast
import re
import secrets
from dataclasses import dataclass
from typing import Any

from driftline.errors import BadInputError
from driftline.records import Task, Verdict, without_reasoning
from driftline.sandbox import testing
from driftline.sandbox.running import Sandbox, source_of
from driftline.scorers.base import NO_ANSWER, Verifier, column, problem_in
from driftline.scorers.marks import fenced_blocks
from driftline.sources.templates import as_text, unpacked
from driftline.store.lookups import Lookups

_DEFINES = re.compile(r"^(?:(?:async )?def |class |import |from \S+ import )", re.MULTILINE)
_LEAST_OUTPUT = 400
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
        room = {"max_output_bytes": max(self.sandbox.max_output_bytes, _LEAST_OUTPUT)}
        outcome = self.sandbox.model_copy(update=room).run(source_of(testing), {"REQUEST": request})
        if outcome.status == "ok" and outcome.output.endswith(receipt):
            return Verdict(1.0, answer=code)
        early = "The program exited before its tests had run."
        return Verdict(
            0.0, answer=code, detail=early if outcome.status == "ok" else outcome.output.strip()
        )

    def check_setup(self, lookups: Lookups) -> None:
        if (outcome := self.sandbox.run("pass")).status != "ok":
            raise BadInputError(
                f"An empty program fails in the sandbox ({outcome.output}). Raise its limits."
            )

    def gold_problem(self, task: Task) -> str | None:
        return problem_in(lambda: _require_runnable(self._exercise(task)))

    def columns_read(self, task: Task) -> Any:
        return vars(self._exercise(task))

    def _exercise(self, task: Task) -> _Exercise:
        tests = column(task, "tests", self.tests, "test", "tests", "test_list")
        tests = unpacked(task.answer if tests is None else tests)
        entry_point = as_text(column(task, "entry_point", self.entry_point, "entry_point")).strip()
        starter = as_text(column(task, "starter", self.starter, "starter_code", "prompt"))
        if self.starter is None and not (_DEFINES.search(starter) and _compiles(starter)):
            starter = ""  # a prompt in words
        lines = map(as_text, tests if isinstance(tests, list) else [tests])
        return _Exercise("\n".join(lines), entry_point, starter)


def _code(reply: str) -> str:
    """The blocks that define something, and not those that show how to call it."""
    blocks = fenced_blocks(reply, "python", "python3", "py")
    return "\n".join(filter(_DEFINES.search, blocks)) or (blocks[-1] if blocks else reply)


def _compiles(code: str) -> bool:
    try:
        ast.parse(code)
    except (SyntaxError, ValueError):
        return False
    return True


def _require_runnable(exercise: _Exercise) -> None:
    """Tests that check nothing, or are never called, would pass every reply."""
    if not _compiles(exercise.tests):
        raise ValueError("its tests are not valid Python")
    if not re.search(r"assert|\braise\b", exercise.tests):
        raise ValueError("it has no test that asserts anything. Name their column in `tests`")
    body = ast.parse(exercise.tests).body
    functions = [node for node in body if isinstance(node, ast.FunctionDef)]
    runs_itself = any(
        isinstance(node, ast.Assert | ast.Expr | ast.For | ast.While | ast.With | ast.Try)
        and not isinstance(getattr(node, "value", None), ast.Constant)
        for node in body
    ) or any(isinstance(node, ast.If) and "__name__" not in ast.unparse(node.test) for node in body)
    is_called = any(
        (f.name == "check" and exercise.entry_point)
        or (f.name.startswith("test") and not f.args.args)
        for f in functions
    )
    if not (runs_itself or is_called or "TestCase" in exercise.tests):
        raise ValueError("nothing calls its tests. A `check(candidate)` needs an `entry_point`")
