"""The published numbers, through the functions that the stages call."""

import json
import os
from pathlib import Path

import polars as pl
import pytest
import torch

from driftline.derive.drift import WeighSpec, returns, with_weights
from driftline.objectives.drift import drift_loss, step_denominator
from driftline.training.forward import pad

FILE = Path(os.environ.get("REFERENCE_VECTORS") or Path(__file__).parent / "data/reference.json")
CASES = json.loads(FILE.read_text())["cases"]


def cases(method):
    chosen = [case for case in CASES if case["method"] == method]
    return pytest.mark.parametrize("case", chosen, ids=[case["id"] for case in chosen])


def close_to(expected):
    return pytest.approx(expected, rel=1e-6, abs=1e-6)


@cases("drift_weights")
def test_drift_weights(case):
    settings = dict(case["inputs"])
    trajectories = settings.pop("trajectories")
    spec = WeighSpec(**settings)
    turns = pl.LazyFrame(
        [
            (number, turn, value, answer)
            for number, row in enumerate(trajectories)
            for turn, (value, answer) in enumerate(
                zip(row["turn_rewards"], row["answers"], strict=True), start=1
            )
        ],
        schema={"trajectory_id": int, "turn": pl.Int32, "value": float, "answer": str},
        orient="row",
    )
    tasks = pl.Series([row["prompt_id"] for row in trajectories])
    rows = returns(turns, spec).sort("trajectory_id").collect().with_columns(task_id=tasks)
    weighted = with_weights(rows, spec.beta)
    assert weighted["total_return"].to_list() == close_to(case["expected"]["returns"])
    assert weighted["weight"].to_list() == close_to(case["expected"]["weights"])


@cases("drift_loss")
def test_drift_loss(case):
    weights, sequences = case["inputs"]["weights"], case["inputs"]["sequences"]
    rows = [
        torch.tensor(s["policy_logp"], dtype=torch.float64, requires_grad=True) for s in sequences
    ]
    logprobs = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    turn = pad([s["turn"] for s in sequences], -1, logprobs.device)

    def loss(self_normalised):
        denominator = step_denominator(weights, self_normalised)
        return drift_loss(logprobs, turn, torch.tensor(weights, dtype=torch.float64), denominator)

    loss(False).backward()
    assert loss(False).item() == close_to(case["expected"]["loss"])
    for row, expected in zip(rows, case["expected"]["grad"], strict=True):
        assert row.grad.tolist() == close_to(expected)
    for variant in case.get("variants", ()):
        if variant["name"] == "self_normalised":
            assert loss(True).item() == close_to(variant["loss"])
