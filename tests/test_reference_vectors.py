"""The published numbers, through the functions that the stages call."""

import json
import os
from pathlib import Path

import polars as pl
import pytest

from driftline.derive.outcomes import sft_drop_reason
from driftline.derive.reward import RewardSpec, returns
from driftline.derive.weights import with_weights
from driftline.methods.datasets.weighted import last_turns
from driftline.methods.dmpo import Dmpo
from driftline.methods.drift import Drift
from driftline.methods.mdpo import Mdpo
from driftline.methods.mkto import Mkto
from driftline.methods.on_policy_sft import OnPolicySft
from driftline.methods.refuel import Refuel
from driftline.recipe.scoring import resolve_reward
from driftline.scorers.math.verifier import MathVerifier
from support.losses import Sequence, batch_for, step_loss

FILE = Path(os.environ.get("REFERENCE_VECTORS") or Path(__file__).parent / "data/reference.json")
CASES = json.loads(FILE.read_text())["cases"]


def cases(method):
    chosen = [case for case in CASES if case["method"] == method]
    return pytest.mark.parametrize("case", chosen, ids=[case["id"] for case in chosen])


def close_to(expected):
    return pytest.approx(expected, rel=1e-6, abs=1e-6)


def sequences(cases):
    return [Sequence(one["policy_logp"], one["turn"], one.get("ref_logp")) for one in cases]


def assert_gradients(sequences, expected):
    for sequence, values in zip(sequences, expected, strict=True):
        assert sequence.gradient == close_to(values)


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
    scores = turns.with_columns(scorer=pl.lit("correct"), status=pl.lit("ok"), detail=pl.lit(""))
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
    weights, given = case["inputs"]["weights"], case["inputs"]["sequences"]
    table = pl.DataFrame({"n_turns": [max(one["turn"]) for one in given]})
    trained = last_turns(table.with_row_index("trajectory_id"))["turn"]
    rows = [whole.only(turn) for whole, turn in zip(sequences(given), trained, strict=True)]

    loss = step_loss(Drift(), rows, weight=weights)
    loss.backward()
    assert loss.item() == close_to(case["expected"]["loss"])
    assert_gradients(rows, case["expected"]["grad"])
    for variant in case.get("variants", ()):
        if variant["name"] == "self_normalised":
            loss = step_loss(Drift(self_normalised=True), rows, weight=weights)
            assert loss.item() == close_to(variant["loss"])


def test_a_step_in_which_every_weight_is_zero_has_no_loss_and_no_gradient():
    rows = [Sequence([-1.0, -2.0], [0, 1]), Sequence([-1.0, -3.0], [0, 1])]
    loss = step_loss(Drift(self_normalised=True), rows, weight=[0.0, 0.0])
    loss.backward()
    assert loss.item() == 0
    assert_gradients(rows, [[0, 0], [0, 0]])


def check_pair_loss(case, kind):
    settings, expected = dict(case["inputs"]), case["expected"]
    pairs = settings.pop("pairs")
    method = kind(**settings)
    sides = {name: sequences(pair[name] for pair in pairs) for name in ("chosen", "rejected")}
    loss = step_loss(method, *sides.values())
    loss.backward()
    assert loss.item() == close_to(expected["loss"])
    for name, side in sides.items():
        rewards = method.implicit_reward(batch_for(method, side))
        assert rewards.tolist() == close_to(expected[f"{name}_reward"])
        assert_gradients(side, expected[f"grad_{name}"])
    return method, sides


@cases("mdpo")
def test_mdpo(case):
    check_pair_loss(case, Mdpo)


@cases("dmpo")
def test_dmpo(case):
    method, sides = check_pair_loss(case, Dmpo)
    for name, side in sides.items():
        weights = method.turn_weights(batch_for(method, side)).tolist()
        for ours, expected in zip(weights, case["expected"][f"{name}_turn_weights"], strict=True):
            assert ours == close_to(expected + [0] * (len(ours) - len(expected)))


@cases("mkto")
def test_mkto(case):
    settings, expected = dict(case["inputs"]), case["expected"]
    given, mismatched = settings.pop("sequences"), sequences(settings.pop("kl_sequences"))
    method, rows, labels = Mkto(**settings), sequences(given), [s["desirable"] for s in given]
    baseline = method.step_baseline(batch_for(method, mismatched).log_ratio)
    loss = step_loss(method, rows, desirable=labels, baseline=[baseline] * len(rows))
    loss.backward()
    assert (baseline, loss.item()) == close_to((expected["z0"], expected["loss"]))
    assert_gradients(rows, expected["grad"])
    assert not any(value for row in mismatched for value in row.gradient)


@cases("refuel")
def test_refuel(case):
    pairs, expected = case["inputs"]["pairs"], case["expected"]
    a, b = ([sequences([p[side]])[0].only(p["branch_turn"]) for p in pairs] for side in "ab")
    gaps = [pair["a"]["reward"] - pair["b"]["reward"] for pair in pairs]
    loss = step_loss(Refuel(eta=case["inputs"]["eta"]), a, b, margin=gaps)
    loss.backward()
    assert loss.item() == close_to(expected["loss"])
    assert_gradients(a, expected["grad_a"])
    assert_gradients(b, expected["grad_b"])


@cases("on_policy_sft")
def test_on_policy_sft(case):
    given, expected = case["inputs"]["sequences"], case["expected"]
    scores = pl.DataFrame({"score": [float(one["reward"]) for one in given]})
    reasons = scores.with_columns(has_cut_off_turn=False).select(sft_drop_reason(None))
    kept = reasons.to_series().is_null().arg_true().to_list()
    assert kept == expected["kept"]
    if not kept:  # such a step makes no update
        assert expected.get("loss") is None
        return
    rows = sequences(given)
    loss = step_loss(OnPolicySft(), [rows[number] for number in kept])
    loss.backward()
    assert loss.item() == close_to(expected["loss"])
    assert_gradients(rows, expected["grad"])
