"""The interface of a training method."""

from typing import Any, ClassVar, Self

from pydantic import model_validator

from driftline.core.plugins import Plugin, load_plugin
from driftline.methods import BUILT_IN
from driftline.methods.datasets.base import Dataset, Setup
from driftline.methods.datasets.preferences import Labels
from driftline.training.batches import Reference
from driftline.training.objective import Objective


class Method(Plugin, Objective):
    """A loss on a kind of data set. Its fields are its settings, which recipes give under `train`.

    Set `dataset` and define `loss`. `Objective` has the optional hooks. The trainer owns the
    denominator, the micro-batches and the ranks, so the result is the same under any split.
    """

    dataset: ClassVar[type[Dataset]]
    needs_reference: ClassVar[Reference] = False
    """True for log-ratios of turns and trajectories, and "tokens" for those of tokens too."""
    collapse_remedy: ClassVar[str] = Objective.collapse_remedy
    """What to tell a user whose chosen replies have become unlikely."""
    defaults: ClassVar[dict[str, Any]] = {}
    """Its published values for settings of `train`, such as `learning_rate`."""
    needs_plain_samples: ClassVar[bool] = False
    """It holds only for unbranched samples of the model that it trains."""
    branching: ClassVar[str | None] = None
    """The default of `sample.branching`."""
    credit: ClassVar[dict[str, Any]] = {}
    """Defaults for the `credit` section."""

    @model_validator(mode="after")
    def _has_a_reference_for_its_baseline(self) -> Self:
        if self.has_step_baseline and not (self.needs_reference and self.dataset is Labels):
            raise ValueError("`step_baseline` needs `dataset = Labels` and `needs_reference`")
        return self

    @property
    def name(self) -> str:
        return type(self).__name__ if self.is_users_own else self.kind

    def check(self) -> None:
        """Raises BadInputError if training is bound to fail. Asked before sampling."""

    def dataset_in(self, setup: Setup) -> Dataset:
        return self.dataset(self, setup)

    def sampled_at(self, temperature: float) -> Self:
        """With the defaults that suit a sample of this temperature."""
        return self

    def without_scores(self) -> Self:
        """With the defaults that suit logs which have nothing to be scored by."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Other ranks cannot import a user's file by its module's name, so they load it again.
        return load_plugin, (Method, BUILT_IN, dict(self))
