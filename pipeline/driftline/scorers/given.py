"""The `given` scorer: the reward, label or side of a pair that an imported row came with."""

from driftline.core.records import Verdict
from driftline.scorers.base import DirectScorer, Verdicts
from driftline.scorers.cases import Case


class Given(DirectScorer):
    def verdicts_on(self, case: Case) -> Verdicts:
        if case.log is None or case.log.reward is None:
            return {None: Verdict(None, "error", detail="its row has no reward or label")}
        return {None: Verdict(case.log.reward)}
