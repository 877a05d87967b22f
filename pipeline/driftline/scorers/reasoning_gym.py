"""The `reasoning_gym` verifier: the library's own scorers, in the sandbox, since some use eval."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from driftline.core.errors import BadInputError, require_extra
from driftline.core.records import Task, Verdict, without_reasoning
from driftline.core.sandbox.running import Execution, Sandbox
from driftline.core.sandbox.session import Session
from driftline.scorers.base import NO_ANSWER, Verifier
from driftline.scorers.marks import last_tag, marked_text
from driftline.store.lookups import Lookups

_COLUMNS = ("dataset", "options", "entry")
_LOAD = "import ast, reasoning_gym"
_SCORE = """
scorer = reasoning_gym.create_dataset(dataset, size=1, seed=0, **options)
print(f"\\n{float(scorer.score_answer(answer, ast.literal_eval(entry)))}")
"""


class ReasoningGymVerifier(Verifier):
    partial_credit: bool = False
    sandbox: Sandbox = Sandbox(timeout=30)

    def verify(self, task: Task, reply: str) -> Verdict:
        visible = without_reasoning(reply)
        if not (answer := (last_tag(visible) or marked_text(visible) or visible).strip()):
            return NO_ANSWER
        if not task.answer.endswith("."):  # then it ends the sentence, and not the answer
            answer = answer.removesuffix(".")
        outcome = _scorer(self.sandbox.model_dump_json()).run(self._read_gold(task), answer)
        if outcome.status != "ok":
            return Verdict(None, outcome.status, answer, outcome.output[-300:])
        value = float(outcome.output.splitlines()[-1])
        return Verdict(value if self.partial_credit else float(value >= 1), answer=answer)

    def check_setup(self, lookups: Lookups) -> None:
        require_extra("reasoning_gym", "reasoning_gym", "The reasoning_gym verifier")
        self.sandbox.check("the limits in the verifier's sandbox")

    def columns_read(self, task: Task) -> Any:
        return {name: task.columns.get(name) for name in _COLUMNS}

    def _read_gold(self, task: Task) -> Any:
        if None in (gold := self.columns_read(task)).values():
            raise BadInputError("the task does not come from the generator reasoning_gym")
        return gold


class _Scorer:
    """The library takes seconds to import, so one interpreter does that and forks for each answer.

    It has a thread of its own, because bubblewrap ends with the thread that started it.
    """

    def __init__(self, sandbox: Sandbox) -> None:
        self._session, self._thread = Session(sandbox), ThreadPoolExecutor(1)

    def run(self, gold: dict[str, Any], answer: str) -> Execution:
        return self._thread.submit(self._score, gold | {"answer": answer}).result()

    def _score(self, inputs: dict[str, Any]) -> Execution:
        if not self._session.is_running and (loaded := self._session.run(_LOAD)).status != "ok":
            self._session.close()
            return loaded
        return self._session.run(_SCORE, inputs, apart=True)


@cache
def _scorer(sandbox: str) -> _Scorer:
    return _Scorer(Sandbox.model_validate_json(sandbox))
