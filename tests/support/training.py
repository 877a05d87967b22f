"""Real trainers on hand-made rows, and the gradient of their first step."""

import pytest
import torch
from torch.testing import assert_close
from transformers import TrainerCallback

from driftline.core.records import Trajectory, Turn, token_sequences
from driftline.models.policy import Policy, PolicySpec
from driftline.training.examples import Examples, as_dataset, as_row
from driftline.training.fit import Fit

PROMPT, FEEDBACK = [10, 11], [30, 31, 32]
EXACT = {"max_grad_norm": 0, "precision": "float32"}
BOTH_FORWARDS = pytest.mark.parametrize("forward", ["auto", "padded"])


class Spy(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        trained = [p for p in model.parameters() if p.requires_grad]
        self.gradient = torch.cat([p.grad.flatten().cpu() for p in trained])


def first_step(trainer):
    spy = Spy()
    trainer.add_callback(spy)
    return trainer.train().training_loss, spy.gradient


def assert_same_step(ours, expected):
    assert ours[0] == pytest.approx(expected[0], rel=1e-5)
    assert_close(ours[1], expected[1], atol=2e-5, rtol=1e-4)


def trajectory(name, *replies, prompt=PROMPT, feedback=FEEDBACK, forgetful=False):
    """A `forgetful` template keeps only the prompt of the earlier context."""
    turns, length = [], 0
    for number, reply in enumerate(replies, start=1):
        added = prompt if number == 1 else feedback
        turns.append(Turn(number, "", reply, [], "stop", length, added, 0))
        length = len(prompt) if forgetful else length + len(added) + len(reply)
    return Trajectory(name, "task", [], turns, "solved")


def row_of(dialogue):
    return as_row(token_sequences(dialogue.turns))


def example_of(method, *rows, **values):
    return Examples(method.share, None).add(dict(enumerate(rows)), **values)


def policy_in(folder, **settings):
    return Policy(PolicySpec(model=str(folder), **settings), {})


def trainer_for(spec, model_folder, tasks, folder):
    """Each step takes two of `tasks`, which are lists of examples."""
    data = as_dataset(tasks, folder / "data.arrow")
    return Fit(policy_in(model_folder), spec, spec.method, 0, 2, 100).trainer(data, data, folder)


def logged(artifact, metric):
    rows = artifact.read("training_log").to_pylist()
    return {row["step"]: row["value"] for row in rows if row["metric"] == metric}
