"""The `reward_model` judge: a sequence classifier's logit."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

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
        shown = {}
        for place, case in enumerate(cases):
            turns = case.trajectory.turns
            for turn in turns if self.scores_turns else () if case.is_unfinished else turns[-1:]:
                if not turn.cut_off:
                    shown[place, turn.turn] = (case.up_to(turn), case.tools)
        verdicts = classifier.rate(list(shown.values()), self.batch_tokens)
        rated = dict(zip(shown, verdicts, strict=True))
        results: list[Verdicts] = []
        for place, case in enumerate(cases):
            turns = case.trajectory.turns
            by_turn = {turn.turn: rated.get((place, turn.turn), TRUNCATED) for turn in turns}
            results.append(
                mean_of_turns(case, by_turn) if self.scores_turns else {None: by_turn[len(turns)]}
            )
        return results
