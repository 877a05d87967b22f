"""The base of scorers that read log-probabilities under the model that sampled."""

from typing import Any, ClassVar, Self

from pydantic import PrivateAttr

from driftline.core.hashing import digest
from driftline.models.policy import Policy
from driftline.scorers.base import Scorer
from driftline.scorers.cases import Case
from driftline.store.lookups import Lookups


class Probe(Scorer):
    runs_policy: ClassVar[bool] = True

    _policy: Policy | None = PrivateAttr(default=None)

    @property
    def holds_model(self) -> bool:
        return True

    def on(self, policy: Policy) -> Self:
        probe = self.model_copy()
        probe._policy = policy
        return probe

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        return super().contents(lookups) | {"policy": self._policy and self._policy.identity()}

    def digest_of(self, case: Case) -> str:
        ids = [(t.context_kept, t.context_added, t.token_ids) for t in case.trajectory.turns]
        return digest(super().digest_of(case), ids)
