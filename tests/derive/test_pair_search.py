"""Searching for a task's pairs gives what listing all of its candidates would."""

import random
from itertools import product

import polars as pl
import pytest

from driftline.derive import pair_search
from driftline.derive.pairs import PairSpec, make_pairs

RULES = {
    "random": lambda a, b: a["score"] >= 1 > b["score"],
    "best_worst": lambda a, b: a is not b,
    "expert": lambda a, b: a["is_expert"] != b["is_expert"],
}


def by_listing(rows, spec):
    """One task's pairs, and the reason of each row that a condition leaves without a candidate."""
    conditions = {
        "tie": lambda a, b: a["reward"] - b["reward"] > 1e-9,
        "no_winner": lambda a, b: not a["ends_on_tool_error"],
        "below_margin": lambda a, b: a["reward"] - b["reward"] >= spec.margin - 1e-9,
        "length_gap": lambda a, b: abs(a["tokens"] - b["tokens"]) <= spec.max_length_gap,
    }
    left, reasons = [(a, b) for a, b in product(rows, rows) if RULES[spec.rule](a, b)], {}
    for reason, holds in conditions.items():
        before, left = left, [pair for pair in left if holds(*pair)]
        reasons |= dict.fromkeys(names(before) - names(left), reason)
    grid = [sorted({pair[side]["draw"] for pair in left}) for side in (0, 1)]

    def order(pair):
        row, column = (draws.index(one["draw"]) for draws, one in zip(grid, pair, strict=True))
        margin = round(pair[0]["reward"] - pair[1]["reward"], 9) * (spec.rule == "best_worst")
        return -margin, (row - column) % min(map(len, grid)), max(row, column), row

    pairs = sorted(left, key=order)[: spec.per_task]
    reasons |= dict.fromkeys(names(left) - names(pairs), "not_drawn")
    return {(a["trajectory_id"], b["trajectory_id"]) for a, b in pairs}, reasons


def names(pairs):
    return {row["trajectory_id"] for pair in pairs for row in pair}


def random_task(draw, task):
    """Rewards and draws are all distinct or often equal, as the draws of branches are."""
    levels, draws = draw.choice([2, 5, 10**6]), draw.choice([6, 10**9])
    scores = [2 * draw.randrange(levels) / levels for _ in range(draw.choice([1, 2, 3, 8, 40]))]
    return [
        {
            "trajectory_id": f"{task}/{number}",
            "task_id": str(task),
            "score": score,
            "reward": draw.choice([score, score, score - 0.7]),
            "tokens": draw.randrange(12),
            "draw": draw.randrange(draws),
            "content": number,
            "is_expert": draw.random() < 0.2,
            "ends_on_tool_error": score < 1 and draw.random() < 0.3,
            "truncated": False,
            "end_reason": "max_turns",
        }
        for number, score in enumerate(scores)
    ]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("seed", range(12))
def test_the_pairs_and_the_reasons_are_those_of_the_whole_list(monkeypatch, rule, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(pair_search, "_CANDIDATES_AT_ONCE", draw.choice([100, 2**20]))
    settings = {"per_task": draw.choice([1, 2, 7, 999]), "margin": draw.choice([0, 0.8])}
    spec = PairSpec(rule=rule, max_length_gap=draw.choice([0, 3, 10**12]), **settings)
    tasks = [random_task(draw, task) for task in range(30)]
    pairs, dropped = make_pairs(pl.DataFrame([row for task in tasks for row in task]), spec)
    listed = [by_listing(task, spec) for task in tasks]
    expected = sorted(pair for own, _ in listed for pair in own)
    assert sorted(pairs.select("chosen_id", "rejected_id").rows()) == expected != []
    assert {item for _, reasons in listed for item in reasons.items()} <= set(dropped.rows())
