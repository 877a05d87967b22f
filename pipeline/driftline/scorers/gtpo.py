"""The `gtpo` scorer: GTPO's reward for each turn of a dialogue with tools.

A wrong answer earns a part of the reward if its code is like that of the task's right answers.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from statistics import fmean
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field, SerializeAsAny

from driftline.core.records import Task, Turn, Verdict, without_reasoning
from driftline.core.spec import RUNTIME
from driftline.models.tool_calls import read_calls
from driftline.scorers import AnyVerifier
from driftline.scorers.base import Scored, Scoring, Verdicts
from driftline.scorers.cases import Case, by_task
from driftline.scorers.judges.settings import ModelScorer
from driftline.scorers.marks import python_blocks
from driftline.store.jobs import Store

Embed = Callable[[str], np.ndarray]
"""Gives a text's embedding, of length 1."""


class Gtpo(ModelScorer):
    reads_the_group: ClassVar[bool] = True
    reads_calls: ClassVar[bool] = True

    model: Annotated[str, RUNTIME] = "sentence-transformers/all-MiniLM-L6-v2"
    verifier: SerializeAsAny[AnyVerifier] = Field(default="math", validate_default=True)
    call_penalty: float = Field(default=0.1, ge=0)
    alpha: float = Field(default=0.5, ge=0, lt=1)

    @property
    def scores_turns(self) -> bool:
        return True

    @property
    def verdicts_version(self) -> int:  # type: ignore[override]
        return self.verifier.verdicts_version

    def gold_problem(self, task: Task) -> str | None:
        return self.verifier.gold_problem(task)

    def columns_read(self, task: Task) -> Any:
        return self.verifier.columns_read(task)

    @contextmanager
    def scoring(self, store: Store, usage: Counter[str]) -> Iterator[Scoring]:
        from driftline.scorers.judges.encoder import Encoder

        load = cache(lambda: Encoder(self.pinned(store.lookups), usage))

        def score(group: Sequence[Case]) -> list[Verdicts]:
            return self.verdicts_in(group, cache(lambda text: load().embed(text)))

        yield lambda cases: Scored(by_task(score, cases))

    def verdicts_in(self, group: Sequence[Case], embed: Embed) -> list[Verdicts]:
        outcomes = [self.verifier.verdicts_on(case)[None] for case in group]
        codes = ["\n".join(filter(None, map(code_in, case.trajectory.turns))) for case in group]
        attempts = list(zip(codes, outcomes, strict=True))
        right = [code for code, outcome in attempts if code and self.verifier.passes(outcome)]

        def earned(code: str, outcome: Verdict) -> float:
            if self.verifier.passes(outcome):
                return 1.0
            if not (code and right):
                return 0.0
            return self.alpha * fmean(float(embed(code) @ embed(other)) for other in right)

        return [
            self._by_turn(case.trajectory.turns, outcome, earned(code, outcome))
            for case, (code, outcome) in zip(group, attempts, strict=True)
        ]

    def _by_turn(self, turns: Sequence[Turn], outcome: Verdict, earned: float) -> Verdicts:
        def is_faulty(turn: Turn) -> bool:
            return bool(turn.tool_status or turn.turn == 1) and not code_in(turn)

        rewards = [-self.call_penalty if is_faulty(turn) else 0.0 for turn in turns]
        rewards[-1] += earned
        verdicts: Verdicts = {t.turn: Verdict(r) for t, r in zip(turns, rewards, strict=True)}
        if outcome.value is None or outcome.status == "truncated":
            return verdicts | {turns[-1].turn: outcome, None: outcome}
        return verdicts | {None: Verdict(sum(rewards), answer=outcome.answer)}


def code_in(turn: Turn) -> str:
    """The arguments of a turn's calls, or its Python blocks. Empty if none can be read."""
    if not turn.tool_status:
        return ""
    try:
        calls = read_calls(turn.reply)
    except ValueError:
        return ""
    if not calls:
        reply = without_reasoning(turn.reply)
        is_closed = reply.count("```") > 1
        return "\n".join(python_blocks(reply)) if is_closed else ""
    parts = (part for call in calls for part in (call.name, *call.arguments.values()))
    return "\n".join(part if isinstance(part, str) else json.dumps(part) for part in parts)
