"""The `reward_model` judge: a sequence classifier's logit."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from driftline.core.records import Turn
from driftline.core.spec import RUNTIME
from driftline.scorers.base import TRUNCATED, Scored, Scoring, Verdicts, mean_of_turns
from driftline.scorers.cases import Case
from driftline.scorers.judges.settings import ModelScorer
from driftline.store.jobs import Store

if TYPE_CHECKING:
    from driftline.scorers.judges.classifier import Classifier


class RewardModel(ModelScorer):
    label: str | None = None
    per: Literal["turn", "trajectory"] = "trajectory"
    batch_tokens: Annotated[int, RUNTIME] = Field(default=8192, ge=1)

    @contextmanager
    def scoring(self, store: Store, usage: Counter[str]) -> Iterator[Scoring]:
        from driftline.scorers.judges.classifier import Classifier

        # Not loaded at all if every trajectory has been scored before.
        load = cache(lambda: Classifier(self.pinned(store.lookups), self.label, usage))
        yield lambda cases: Scored(self._verdicts(load(), cases) if cases else [])

    def _default_pass_at(self) -> float:
        return 0.0

    def _verdicts(self, classifier: "Classifier", cases: Sequence[Case]) -> list[Verdicts]:
        shown = [(case.up_to(turn), case.tools) for case in cases for turn in self._to_rate(case)]
        verdicts = iter(classifier.rate(shown, self.batch_tokens))
        if not self.scores_turns:
            return [{None: TRUNCATED if case.is_unfinished else next(verdicts)} for case in cases]
        return [
            mean_of_turns(case, {turn.turn: next(verdicts) for turn in self._to_rate(case)})
            for case in cases
        ]

    def _to_rate(self, case: Case) -> Sequence[Turn]:
        if self.scores_turns:
            return [turn for turn in case.trajectory.turns if not turn.cut_off]
        return [] if case.is_unfinished else case.trajectory.turns[-1:]
