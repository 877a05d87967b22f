"""What a loss is given: the log-probabilities of the trained tokens, and each example's values.

Loading a recipe imports this, so it uses only the methods of tensors, and never imports torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from driftline.core.errors import BadInputError
from driftline.training.examples import Example, TokenRow, rows_of, trained_tokens

if TYPE_CHECKING:
    from torch import Tensor as Tensor
else:
    Tensor = Any

Reference = bool | Literal["tokens"]
"""Whether rows hold the reference's log-probability of each turn, or of each token."""


@dataclass(frozen=True)
class Batch:
    """Some trajectories, or single turns. Each tensor has one value a row, unless it says more.

    Only trained tokens are here: no prompt, feedback or tool output. Reals are float64.
    """

    token_logprobs: Tensor
    """[row, token], and 0 past a row's last token."""
    token_turns: Tensor
    """[row, token]: each token's turn, counted from 1, and 0 past a row's last token."""
    _rows: Sequence[TokenRow]
    _examples: Sequence[Example] = ()
    _reference: Reference = False

    @property
    def mask(self) -> Tensor:
        """[row, token]: whether there is a token."""
        return self.token_turns > 0

    @property
    def tokens(self) -> Tensor:
        return self.mask.sum(dim=1)

    @property
    def logprob(self) -> Tensor:
        return self.token_logprobs.sum(dim=1)

    @property
    def mean_logprob(self) -> Tensor:
        return self.logprob / self.tokens.clamp(min=1)

    @property
    def log_ratio(self) -> Tensor:
        """log π - log π_ref, summed over the tokens."""
        return self.turn_log_ratios.sum(dim=1)

    @cached_property
    def turn_tokens(self) -> Tensor:
        """[row, turn], and 0 past a row's last turn."""
        return self._by_turn(self.mask.double())

    @cached_property
    def turn_logprobs(self) -> Tensor:
        """[row, turn]."""
        return self._by_turn(self.token_logprobs)

    @cached_property
    def turn_log_ratios(self) -> Tensor:
        """[row, turn]."""
        if self._reference == "tokens":
            return self._by_turn(self.token_log_ratios)
        return self.turn_logprobs - self._reference_like(self.turn_logprobs, True)

    @cached_property
    def token_log_ratios(self) -> Tensor:
        """[row, token]."""
        return self.token_logprobs - self._reference_like(self.token_logprobs, "tokens")

    @property
    def weight(self) -> Tensor:
        return self._column("weight")

    @property
    def reward(self) -> Tensor:
        return self._column("reward")

    @property
    def baseline(self) -> Tensor:
        """What the method's `group_baseline` or `step_baseline` gave."""
        return self._column("baseline")

    @property
    def desirable(self) -> Tensor:
        """Booleans: a label, or in a group, whether the trajectory solved its task."""
        return self._column("desirable").bool()

    def _column(self, name: str) -> Tensor:
        values: list[Any] = [example.get(name) for example in self._examples]
        if None in values:
            raise BadInputError(f"train.method: its dataset gives no `{name}`. Choose another.")
        return self.token_logprobs.new_tensor(values)

    def _by_turn(self, values: Tensor) -> Tensor:
        sums = values.new_zeros(len(values), int(self.token_turns.max()) + 1)
        return sums.scatter_add(1, self.token_turns, values)[:, 1:]

    def _reference_like(self, logprobs: Tensor, needed: Reference) -> Tensor:
        if self._reference != needed:
            raise BadInputError(
                "train.method: it reads the reference's log-probabilities. Set "
                f"`needs_reference = {needed!r}` in its class."
            )
        width, stored = logprobs.shape[1], (row["reference"] for row in self._rows)
        return logprobs.new_tensor([values + [0.0] * (width - len(values)) for values in stored])


@dataclass(frozen=True)
class PairBatch:
    """Some preference pairs. Row i of each side belongs to pair i."""

    chosen: Batch
    rejected: Batch

    @property
    def margin(self) -> Tensor:
        """The chosen side's reward minus the rejected side's."""
        return self.chosen._column("margin")


def logsigmoid(values: Tensor) -> Tensor:
    return -(-values).logaddexp(values.new_zeros(()))


def trained_only(logprobs: Tensor, turn: Tensor, rows: Sequence[TokenRow]) -> tuple[Tensor, Tensor]:
    """From a forward pass's [sequence, token] to a batch's [row, token], for both arguments."""
    counts = list(map(trained_tokens, rows))
    mask = turn.new_ones(max(counts)).cumsum(0) <= turn.new_tensor(counts)[:, None]
    values, turns = logprobs[turn > 0].double(), turn[turn > 0]
    return (
        values.new_zeros(mask.shape).masked_scatter(mask, values),
        turns.new_zeros(mask.shape).masked_scatter(mask, turns),
    )


def batch_of(
    logprobs: Tensor, turn: Tensor, examples: Sequence[Example], reference: Reference
) -> Batch | PairBatch:
    """From a forward pass over the examples' rows. Examples of two rows are pairs."""
    rows = rows_of(examples)
    logprobs, turn = trained_only(logprobs, turn, rows)
    count = len(examples[0]["rows"])
    sides = [
        Batch(logprobs[side::count], turn[side::count], rows[side::count], examples, reference)
        for side in range(count)
    ]
    return PairBatch(*sides) if count == 2 else sides[0]
