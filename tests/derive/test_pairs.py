"""The rules for pairs and labels, on hand-made rows."""

import random
from collections import Counter

import polars as pl
import pytest

from driftline.derive.labels import labels_from_pairs, labels_from_threshold, with_partners
from driftline.derive.pairs import PairSpec, make_pairs

USUAL = {
    "task_id": "t",
    "end_reason": "max_turns",
    "is_expert": False,
    "tokens": 10,
    "length": 50,
    "ends_on_tool_error": False,
    "truncated": False,
}


def frame(rows):
    """From a mapping of id to reward, or to (reward, other columns)."""
    records = []
    for place, (name, given) in enumerate(rows.items()):
        reward, more = given if isinstance(given, tuple) else (given, {})
        own = {
            "trajectory_id": name,
            "reward": reward,
            "score": reward,
            "draw": place,
            "content": place,
        }
        records.append(USUAL | own | more)
    return pl.DataFrame(records, schema_overrides=dict.fromkeys(("reward", "score"), pl.Float64))


def pairs_of(rows, **settings):
    pairs, dropped = make_pairs(frame(rows), PairSpec(**settings))
    couples = set(pairs.select("chosen_id", "rejected_id").rows())
    paired = {name for couple in couples for name in couple}
    assert sorted([*paired, *dropped["trajectory_id"]]) == sorted(rows)  # each row once
    return couples, dict(dropped.rows())


def test_the_papers_rule_draws_one_winner_and_one_loser_uniformly():
    draw = random.Random(0)
    rows = {
        f"{task}/{name}": (
            float(name in "ab"),
            {"task_id": str(task), "draw": draw.getrandbits(60)},
        )
        for task in range(1200)
        for name in "abxyz"
    }
    couples, dropped = pairs_of(rows)
    counts = Counter(chosen[-1] + rejected[-1] for chosen, rejected in couples)
    assert len(couples) == 1200 and set(dropped.values()) == {"not_drawn"}
    assert counts == pytest.approx(dict.fromkeys(["ax", "ay", "az", "bx", "by", "bz"], 200), abs=40)


def test_several_pairs_use_every_rollout_before_one_is_repeated():
    rows = {"a": 1, "b": 1, "x": 0, "y": 0, "z": 0}
    assert pairs_of(rows, per_task=2)[0] == {("a", "x"), ("b", "y")}
    assert pairs_of(rows, per_task=3)[1] == {}
    assert len(pairs_of(rows, per_task=99)[0]) == 6


@pytest.mark.parametrize(
    ("rows", "reason"), [({"a": 1, "b": 1}, "no_loser"), ({"a": 0, "b": 0.5}, "no_winner")]
)
def test_a_task_with_one_kind_of_outcome_gives_no_pair(rows, reason):
    assert pairs_of(rows) == (set(), {"a": reason, "b": reason})


def test_a_success_is_a_winner_however_much_its_return_is_discounted():
    rows = {"at_once": 1, "after_a_call": (0.9, {"score": 1})}
    assert set(pairs_of(rows)[1].values()) == {"no_loser"}


def test_the_threshold_decides_who_wins():
    assert pairs_of({"a": 0.5, "b": 0.2}, threshold=0.5)[0] == {("a", "b")}


@pytest.mark.parametrize("rule", ["random", "best_worst", "expert"])
@pytest.mark.parametrize(
    ("odd", "reason"),
    [
        ((None, {}), "failed_score"),
        ((0, {"content": 1}), "duplicate"),
        ((2, {"ends_on_tool_error": True}), "ends_on_tool_error"),
        ((0, {"truncated": True}), "unfinished"),
        ((0, {"end_reason": "context_limit"}), "unfinished"),
        ((0, {"length": 51}), "too_long"),
    ],
)
def test_rows_that_never_make_a_pair(rule, odd, reason):
    rows = {"won": (1, {"is_expert": True}), "lost": 0, "odd": odd}
    found = pairs_of(rows, rule=rule, per_task=9, max_length=50)
    assert found == ({("won", "lost")}, {"odd": reason})


def test_a_loser_may_end_on_a_tool_error_and_is_never_chosen_for_it():
    rows = {"a": 1, "failed": (0.5, {"ends_on_tool_error": True}), "z": 0}
    expected = {("a", "z"), ("a", "failed")}
    assert pairs_of(rows, rule="best_worst", per_task=9)[0] == expected


@pytest.mark.parametrize("rule", ["random", "best_worst"])
def test_a_capped_rollout_loses_if_the_recipe_says_so_and_never_wins(rule):
    rows = {"a": 1, "capped": (0, {"truncated": True}), "worse": (-1, {"truncated": True})}
    couples, _ = pairs_of(rows, rule=rule, capped_losers=True, per_task=9)
    assert couples == {("a", "capped"), ("a", "worse")}


def test_a_copy_of_a_row_whose_score_failed_takes_its_place():
    assert pairs_of({"a": None, "copy": (1, {"content": 0}), "z": 0})[0] == {("copy", "z")}


def test_best_meets_worst_and_wider_margins_come_first():
    rows = {"mid": 0.6, "worst": 0.1, "best": 0.9, "low": 0.15}
    assert pairs_of(rows, rule="best_worst")[0] == {("best", "worst")}
    assert pairs_of(rows, rule="best_worst", per_task=2)[0] == {("best", "worst"), ("best", "low")}
    found = pairs_of(rows, rule="best_worst", per_task=9, margin=0.8)
    assert found == ({("best", "worst")}, {"mid": "below_margin", "low": "below_margin"})


def test_ties_make_no_pair_even_where_rounding_differs():
    assert pairs_of({"a": 0.1 + 0.2, "b": 0.3}, rule="best_worst")[1] == {"a": "tie", "b": "tie"}


def test_the_length_gap_is_capped_in_both_directions_and_another_loser_steps_in():
    rows = {
        "a": 1,
        "long": (0, {"tokens": 16}),
        "short": (0, {"tokens": 4}),
        "z": (0, {"tokens": 15}),
    }
    found = pairs_of(rows, max_length_gap=5)
    assert found == ({("a", "z")}, {"long": "length_gap", "short": "length_gap"})


def test_the_expert_meets_each_rollout_and_the_higher_reward_is_chosen():
    rows = {"better": 0.9, "same": 0.5, "worse": 0.1, "expert": (0.5, {"is_expert": True})}
    rows |= {"copy": (0.5, {"content": 3}), "elsewhere": (0, {"task_id": "u"})}
    assert pairs_of(rows, rule="expert", per_task=9) == (
        {("better", "expert"), ("expert", "worse")},
        {"same": "tie", "copy": "duplicate", "elsewhere": "no_expert"},
    )


def test_labels_from_pairs_hold_each_trajectory_once_and_none_on_both_sides():
    pairs = pl.DataFrame({"task_id": "t", "chosen_id": list("aab"), "rejected_id": list("bcc")})
    assert labels_from_pairs(pairs).drop("task_id").rows() == [
        ("a", True, None),
        ("b", False, "on_both_sides"),
        ("c", False, None),
    ]


def test_labels_from_a_threshold_need_no_pair_and_skip_what_pairs_skip():
    rows = {"a": 0.8, "b": (0.1, {"task_id": "u"}), "c": None, "d": (0, {"truncated": True})}
    labels = labels_from_threshold(frame(rows), PairSpec(threshold=0.8))
    assert labels["reason"].to_list() == [None, None, "failed_score", "unfinished"]
    assert labels["desirable"].to_list()[:2] == [True, False]


@pytest.mark.parametrize("prompts", ["ab", "abc", "aab", "aaaaab", "aabbcc"])
def test_no_row_is_partnered_with_itself_its_own_prompt_or_another_split(prompts):
    rows = [(f"{prompt}{i}", prompt, "train") for i, prompt in enumerate(prompts)]
    rows += [("v0", "v", "validation"), ("v1", "v", "validation")]
    labels = with_partners(pl.DataFrame(rows, ["trajectory_id", "prompt", "split"], orient="row"))
    *training, first, second = labels["partner_id"]
    assert first is second is None
    for prompt, partner in zip(prompts, training, strict=True):
        assert partner[0] in set(prompts) - {prompt}
