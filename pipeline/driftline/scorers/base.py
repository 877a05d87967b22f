"""The verifier interface, and the rules that hold for every verifier."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypeVar

from pydantic import Field

from driftline.errors import one_line
from driftline.plugins import Plugin
from driftline.records import Task, Turn, Verdict
from driftline.spec import RUNTIME

Item = TypeVar("Item")
Result = TypeVar("Result")


class Verifier(Plugin):
    """Decides whether a reply is right. Its methods are called from several threads."""

    threads: Annotated[int, RUNTIME] = Field(default=4, ge=1)

    @abstractmethod
    def verify(self, task: Task, reply: str) -> Verdict:
        """Judges a reply that the policy finished. A value of 1 or more is a success."""

    def gold_problem(self, task: Task) -> str | None:
        """Why this task's gold answer cannot be used, if it cannot. Asked before sampling."""
        return None


def judge(verifier: Verifier, task: Task, turn: Turn) -> Verdict:
    """An unfinished reply is never a success, and a verifier's failure is never a zero."""
    if turn.cut_off or turn.tool_status:
        return Verdict(0.0, "truncated")
    try:
        verdict = verifier.verify(task, turn.text)
        if verdict.status in ("timeout", "error"):
            return Verdict(None, verdict.status, verdict.answer, verdict.detail)
        if verdict.status != "ok":
            return Verdict(0.0, verdict.status, None, verdict.detail)
        if verdict.value is None or not math.isfinite(verdict.value):
            raise ValueError(f"the verifier returned {verdict.value} with the status 'ok'")
        answer = turn.text if verdict.answer is None else str(verdict.answer)
        return Verdict(float(verdict.value), "ok", answer, verdict.detail)
    except Exception as error:
        return Verdict(None, "error", detail=one_line(error))


def in_threads(count: int, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(work, items))
