"""The published numbers, through the functions that the stages call."""

import json
import os
from pathlib import Path

import polars as pl
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from driftline.derive.outcomes import not_imitated
from driftline.derive.reward import RewardSpec, returns
from driftline.derive.weights import with_weights
from driftline.methods.dpo import dmpo_loss, mdpo_loss, turn_weights
from driftline.methods.drift import drift_loss
from driftline.methods.kto import kl_baseline, mkto_loss
from driftline.methods.refuel import refuel_loss
from driftline.methods.sft import sft_loss
from driftline.recipe.scoring import resolve_reward
from driftline.scorers.math.verifier import MathVerifier
from driftline.training.examples import denominator_share
from driftline.training.forward import pad
from driftline.training.logprobs import Turns, turn_sums

FILE = Path(os.environ.get("REFERENCE_VECTORS") or Path(__file__).parent / "data/reference.json")
CASES = json.loads(FILE.read_text())["cases"]


def cases(method):
    chosen = [case for case in CASES if case["method"] == method]
    return pytest.mark.parametrize("case", chosen, ids=[case["id"] for case in chosen])


def close_to(expected):
    return pytest.approx(expected, rel=1e-6, abs=1e-6)


class Batch:
    """A case's sequences as the padded tensors that a forward pass gives."""

    def __init__(self, sequences):
        self.sequences = sequences
        self.rows = [self._tensor(s["policy_logp"]).requires_grad_() for s in sequences]
        self.logprobs = pad_sequence(self.rows, batch_first=True)
        self.turn = pad([s["turn"] for s in sequences], -1, self.logprobs.device)

    def turns(self):
        reference = pad_sequence([self._tensor(s["ref_logp"]) for s in self.sequences], True)
        values = (self.logprobs, reference, torch.ones_like(reference))
        return Turns(*(turn_sums(value, self.turn) for value in values))

    def assert_gradients(self, expected):
        for row, values in zip(self.rows, expected, strict=True):
            assert row.grad.tolist() == close_to(values)

    @staticmethod
    def _tensor(values):
        return torch.tensor(values, dtype=torch.float64)


@cases("drift_weights")
def test_drift_weights(case):
    settings = dict(case["inputs"])
    trajectories = settings.pop("trajectories")
    beta = settings.pop("beta")
    reward = resolve_reward(RewardSpec(**settings), {"correct": MathVerifier()}, None)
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
    scores = turns.with_columns(scorer=pl.lit("correct"), status=pl.lit("ok"))
    rows = (
        returns(scores, pl.LazyFrame(), reward)
        .sort("trajectory_id")
        .collect()
        .with_columns(task_id=tasks)
    )
    weighted = with_weights(rows, beta)
    assert weighted["total_return"].to_list() == close_to(case["expected"]["returns"])
    assert weighted["weight"].to_list() == close_to(case["expected"]["weights"])


@cases("drift_loss")
def test_drift_loss(case):
    weights, batch = case["inputs"]["weights"], Batch(case["inputs"]["sequences"])

    def loss(self_normalised):
        denominator = sum(denominator_share(weight, self_normalised) for weight in weights)
        return drift_loss(
            batch.logprobs, batch.turn, torch.tensor(weights, dtype=torch.float64), denominator
        )

    loss(False).backward()
    assert loss(False).item() == close_to(case["expected"]["loss"])
    batch.assert_gradients(case["expected"]["grad"])
    for variant in case.get("variants", ()):
        if variant["name"] == "self_normalised":
            assert loss(True).item() == close_to(variant["loss"])


def check_pair_loss(case, loss_of, setting):
    inputs, expected = case["inputs"], case["expected"]
    sides = {name: Batch([p[name] for p in inputs["pairs"]]) for name in ("chosen", "rejected")}
    turns = (side.turns() for side in sides.values())
    loss, *rewards = loss_of(*turns, inputs["beta"], inputs[setting], len(inputs["pairs"]))
    loss.backward()
    assert loss.item() == close_to(expected["loss"])
    for (name, side), reward in zip(sides.items(), rewards, strict=True):
        assert reward.tolist() == close_to(expected[f"{name}_reward"])
        side.assert_gradients(expected[f"grad_{name}"])
    return sides


@cases("mdpo")
def test_mdpo(case):
    check_pair_loss(case, mdpo_loss, "nll_coef")


@cases("dmpo")
def test_dmpo(case):
    for name, side in check_pair_loss(case, dmpo_loss, "gamma").items():
        weights = turn_weights(side.turns().tokens, case["inputs"]["gamma"]).tolist()
        for ours, expected in zip(weights, case["expected"][f"{name}_turn_weights"], strict=True):
            assert ours == close_to(expected + [0] * (len(ours) - len(expected)))


@cases("mkto")
def test_mkto(case):
    settings, expected = dict(case["inputs"]), case["expected"]
    batch, mismatched = Batch(settings.pop("sequences")), Batch(settings.pop("kl_sequences"))
    baseline = kl_baseline(mismatched.turns().log_ratios.sum(dim=1))
    desirable = torch.tensor([sequence["desirable"] for sequence in batch.sequences])
    loss, _ = mkto_loss(batch.turns(), desirable, baseline, **settings, denominator=len(desirable))
    loss.backward()
    assert (baseline, loss.item()) == close_to((expected["z0"], expected["loss"]))
    batch.assert_gradients(expected["grad"])
    assert all(row.grad is None for row in mismatched.rows)


@cases("refuel")
def test_refuel(case):
    pairs, expected = case["inputs"]["pairs"], case["expected"]

    def at_the_branch(pair, side):
        return pair[side] | {"turn": [int(t == pair["branch_turn"]) for t in pair[side]["turn"]]}

    a, b = (Batch([at_the_branch(pair, side) for pair in pairs]) for side in "ab")
    gaps = torch.tensor([p["a"]["reward"] - p["b"]["reward"] for p in pairs], dtype=torch.float64)
    loss = refuel_loss(a.turns(), b.turns(), gaps, case["inputs"]["eta"], len(pairs)).loss
    loss.backward()
    assert loss.item() == close_to(expected["loss"])
    a.assert_gradients(expected["grad_a"])
    b.assert_gradients(expected["grad_b"])


@cases("on_policy_sft")
def test_on_policy_sft(case):
    batch, expected = Batch(case["inputs"]["sequences"]), case["expected"]
    rows = pl.DataFrame({"score": [float(s["reward"]) for s in batch.sequences]})
    reasons = rows.with_columns(has_cut_off_turn=False).select(not_imitated(None))
    kept = reasons.to_series().is_null().arg_true().to_list()
    assert kept == expected["kept"]
    if not kept:  # such a step makes no update
        assert expected.get("loss") is None
        return
    logprobs, turn = batch.logprobs[kept], batch.turn[kept]
    loss = sft_loss(logprobs, turn, int((turn > 0).sum()))
    loss.backward()
    assert loss.item() == close_to(expected["loss"])
    batch.assert_gradients(expected["grad"])
