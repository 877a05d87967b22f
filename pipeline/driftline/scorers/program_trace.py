"""The `program_trace` scorer: TraceCodegen's partial correctness of straight-line programs.

A program's state is the sorted values of its variables, without their names. A wrong program is
partly right as far as it reaches a state that a right one passes through, by no longer a route.
"""

import ast
import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from functools import cache
from typing import Annotated, Any, ClassVar

from pydantic import Field

from driftline.core.concurrency import in_threads
from driftline.core.records import Task, Verdict, without_reasoning
from driftline.core.sandbox.running import Sandbox
from driftline.core.spec import RUNTIME
from driftline.scorers.base import NO_ANSWER, TRUNCATED, Scored, Scorer, Scoring, Verdicts
from driftline.scorers.cases import Case, by_task
from driftline.scorers.columns import column
from driftline.scorers.marks import python_blocks
from driftline.sources.templates import as_text
from driftline.store.jobs import Store
from driftline.store.lookups import Lookups

_SOLVED = "solved"
"""Among the routes, stands for any state in which the answer is right."""
_TRACER = """
import hashlib, json, numbers, os, sys

def shown(value):
    return format(float(value) + 0.0, ".12g") if isinstance(value, numbers.Real) else repr(value)

report, sys.stdout, variables = sys.stdout, open(os.devnull, "w"), {}
sys.stderr = sys.stdout
for statement in STATEMENTS:
    exec(statement, variables)
    data = {name: one for name, one in variables.items() if not hasattr(one, "__name__")}
    del data["__builtins__"]
    values = sorted(map(shown, data.values()))
    state = hashlib.sha256(repr(values).encode()).hexdigest()[:16] if values else None
    print(json.dumps(["step", state, str(data.get(VARIABLE, ""))[:200]]), file=report, flush=True)
"""


@dataclass(frozen=True)
class Trace:
    """A program's run, up to its first error."""

    length: int
    """The statements in the whole program."""
    states: Sequence[str | None]
    """After each statement that ran. None while there is no variable."""
    solved: Sequence[bool]
    """After each of them, whether the answer is right."""
    answer: str | None

    @property
    def is_right(self) -> bool:
        return len(self.states) == self.length and self.solved[-1]

    def reached(self) -> Iterator[tuple[int, str]]:
        """Each number of statements, with what it has reached."""
        for steps, (state, is_solved) in enumerate(zip(self.states, self.solved, strict=True), 1):
            yield from ((steps, one) for one in (state, is_solved and _SOLVED) if one)


class ProgramTrace(Scorer):
    reads_the_group: ClassVar[bool] = True

    program: str | None = None
    variable: str = Field(default="answer", pattern=r"^[^\W\d]\w*$")
    sandbox: Sandbox = Sandbox()
    threads: Annotated[int, RUNTIME] = Field(default=4, ge=1)

    def check_setup(self, lookups: Lookups) -> None:
        self.sandbox.check("the limits in the scorer's sandbox")

    def columns_read(self, task: Task) -> Any:
        return column(task, "program", self.program, "program", "code", "solution")

    @contextmanager
    def scoring(self, store: Store, usage: Counter[str]) -> Iterator[Scoring]:
        yield lambda cases: Scored(by_task(self._verdicts_in, cases))

    def _verdicts_in(self, group: Sequence[Case]) -> list[Verdicts]:
        task = group[0].task
        trace = cache(lambda statements: self._trace(task, statements))
        if not (gold := trace(self._read_gold(task))).is_right:
            problem = f"the gold program leaves {self.variable} at {gold.answer!r}"
            return [{None: Verdict(None, "error", detail=problem)} for _ in group]
        programs = [() if case.is_unfinished else statements_of(case) for case in group]
        distinct = list(filter(None, dict.fromkeys(programs)))
        routes = shortest_routes([gold, *in_threads(self.threads, trace, distinct)])
        return [
            {None: _verdict(trace(program), routes) if program else _without_a_program(case)}
            for case, program in zip(group, programs, strict=True)
        ]

    def _trace(self, task: Task, statements: Sequence[str]) -> Trace:
        sandbox = self.sandbox.model_copy(update={"max_output_bytes": 2**20})
        run = sandbox.run(_TRACER, {"STATEMENTS": statements, "VARIABLE": self.variable})
        lines = (line for line in run.output.splitlines() if line.startswith('["step"'))
        steps = [json.loads(line)[1:] for line in lines]
        states, answers = [state for state, _ in steps], [answer for _, answer in steps]
        solved = [_equal(answer, task.answer) for answer in answers]
        return Trace(len(statements), states, solved, next(reversed(answers), "") or None)

    def _read_gold(self, task: Task) -> tuple[str, ...]:
        if not task.answer:
            raise ValueError("the task has no gold answer, which its program must compute")
        if not (found := _unparsed(program_in(as_text(self.columns_read(task))))):
            raise ValueError("it has no gold program in Python. Name its column in `program`")
        return found


def shortest_routes(traces: Sequence[Trace]) -> dict[str, int]:
    """The fewest statements in which a right program reaches each of its states."""
    routes: dict[str, int] = {}
    for trace in (trace for trace in traces if trace.is_right):
        for steps, state in trace.reached():
            routes[state] = min(steps, routes.get(state, steps))
    return routes


def _verdict(trace: Trace, routes: dict[str, int]) -> Verdict:
    """1 if it is right. A wrong one of n statements, of which k are kept, gets k / (n + 1)."""
    kept = max((n for n, state in trace.reached() if n <= routes.get(state, 0)), default=0)
    if trace.is_right and kept and trace.states[kept - 1] == trace.states[-1]:
        kept = trace.length  # what follows, such as a print, changes nothing
    value = 1.0 if trace.is_right else kept / (trace.length + 1)
    return Verdict(value, answer=trace.answer, detail=json.dumps({"kept": kept}))


def _without_a_program(case: Case) -> Verdict:
    return TRUNCATED if case.is_unfinished else NO_ANSWER


def _equal(given: str, gold: str) -> bool:
    try:
        found, wanted = Decimal(given), Decimal(gold.replace(",", ""))
        is_rounded = found != found.to_integral_value()  # as floats are
        return found == wanted or (is_rounded and math.isclose(found, wanted, rel_tol=1e-9))
    except InvalidOperation:
        return given == gold


def program_in(reply: str) -> str:
    """The last Python block, or else the whole reply."""
    visible = without_reasoning(reply)
    return next(reversed(python_blocks(visible)), visible.strip())


def statements_of(case: Case) -> tuple[str, ...]:
    """Those of the last reply, without comments and in one spelling. Empty if it is no program."""
    return _unparsed(program_in(case.trajectory.turns[-1].reply))


def _unparsed(program: str) -> tuple[str, ...]:
    try:
        return tuple(map(ast.unparse, ast.parse(program).body))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ()
