"""Weights and metrics, on cases worked out by hand."""

import numpy as np
import polars as pl
import pytest

from driftline.derive.metrics import by_attempt, paired_interval, summarise
from driftline.derive.weights import BETA_RANGE, beta_for, effective_share, with_weights


def group(*total_returns):
    return pl.DataFrame({"total_return": total_returns}).with_columns(task_id=pl.lit("t"))


def test_a_tiny_beta_does_not_overflow():
    assert with_weights(group(900.0, 900.0, -900.0), 1e-9)["weight"].to_list() == [1.5, 1.5, 0]


def test_beta_for_a_target_effective_sample_size():
    # Weights in the ratio 3:1 have (3 + 1)^2 / (2 (9 + 1)) = 0.8 of their rows, at beta = 1 / ln 3.
    beta = beta_for(group(1.0, 0.0), 0.8)
    assert beta == pytest.approx(1 / np.log(3), rel=1e-5)
    assert effective_share(with_weights(group(1.0, 0.0), beta)) == pytest.approx(0.8, rel=1e-5)
    assert beta_for(group(1.0, 0.0), 0.3) == BETA_RANGE[0]


def evaluations(model, *dialogues):
    """A dialogue is a list of answers. "ok" is right, None is cut off, "?" fails to score."""
    rows = [
        (
            str(task),
            str(task),
            turn,
            None if answer == "?" else float(answer == "ok"),
            answer,
            10,
            answer is None,
        )
        for task, answers in enumerate(dialogues)
        for turn, answer in enumerate(answers, start=1)
    ]
    names = ["task_id", "trajectory_id", "turn", "value", "answer", "tokens", "cut_off"]
    turns = pl.DataFrame(rows, schema=names, orient="row").with_columns(
        is_call=False, passes=pl.col("value") >= 1
    )
    return by_attempt(turns.with_columns(model=pl.lit(model)))


def test_the_metrics_of_an_evaluation():
    reference = evaluations("reference", ["ok"], [None, "ok"], ["x", " X", None], ["1", "2", "3"])
    trained = evaluations("trained", ["ok"], ["ok"], ["1", "1", "ok"], ["?"])
    summary = summarise(pl.concat([reference, trained]), max_turns=3)
    assert summary["reference"] == {
        "solved_by_turn": [1 / 4, 2 / 4, 2 / 4],
        "score": 0.5,
        "recovery": pytest.approx(1 / 3),
        "repeated": 1 / 7,
        "cut_off": 2 / 9,
        "tokens": 22.5,
        "unscored": 0,
    }
    assert summary["trained"]["solved_by_turn"] == pytest.approx([2 / 3, 2 / 3, 1])
    assert summary["trained"]["unscored"] == 1
    assert (summary["gain"]["mean"], summary["gain"]["tasks"]) == (pytest.approx(1 / 3), 3)


def test_the_paired_interval_agrees_with_the_normal_one_on_many_tasks():
    gains = np.array([1.0] * 300 + [0.0] * 600 + [-1.0] * 100)
    half_width = 1.96 * gains.std() / np.sqrt(len(gains))
    interval = paired_interval(gains)
    assert [interval["low"], interval["high"]] == pytest.approx(
        [0.2 - half_width, 0.2 + half_width], abs=0.003
    )
