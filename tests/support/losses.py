"""A method's loss on written-down log-probabilities, through the trainer's own arithmetic."""

import torch
from torch.nn.utils.rnn import pad_sequence

from driftline.training.batches import batch_of
from driftline.training.examples import Examples, TokenRow
from driftline.training.forward import pad
from driftline.training.steps import step_denominator


class Sequence:
    """Each token's log-probability under the policy, its turn or 0, and that of the reference."""

    def __init__(self, policy, turn, reference=None):
        self.policy = torch.tensor(policy, dtype=torch.float64, requires_grad=True)
        self.turn, self.reference = turn, reference

    @property
    def gradient(self):
        return [0] * len(self.turn) if self.policy.grad is None else self.policy.grad.tolist()

    def only(self, number):
        self.turn = [int(turn == number) for turn in self.turn]
        return self

    def row(self, method):
        """With the reference's values as its stage would store them for the method."""
        stored = []
        if method.needs_reference:
            tokens = [pair for pair in zip(self.turn, self.reference, strict=True) if pair[0] > 0]
            turns = range(1, max(self.turn) + 1)
            stored = [sum(value for own, value in tokens if own == turn) for turn in turns]
            stored = [v for _, v in tokens] if method.needs_reference == "tokens" else stored
        marks = [max(turn, 0) for turn in self.turn]
        return TokenRow(ids=[[0] * len(marks)], turn=[marks], reference=stored)


def batch_for(method, *sides, **columns):
    return _step(method, sides, columns)[0]


def step_loss(method, *sides, **columns):
    """`sides` are one list of sequences, or two for pairs. `columns` have a value an example."""
    batch, examples = _step(method, sides, columns)
    return method.loss(batch).sum() / step_denominator(examples)


def _step(method, sides, columns):
    groups, made = list(zip(*sides, strict=True)), Examples(method.share, None)
    examples = [
        made.add(
            {str(side): one.row(method) for side, one in enumerate(group)},
            **{name: values[number] for name, values in columns.items()},
        )
        for number, group in enumerate(groups)
    ]
    sequences = [one for group in groups for one in group]
    logprobs = pad_sequence([one.policy for one in sequences], batch_first=True)
    turn = pad([one.turn for one in sequences], -1, "cpu")
    return batch_of(logprobs, turn, examples, method.needs_reference), examples
