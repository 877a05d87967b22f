"""Each rule against a case worked out with a calculator. Deviations are a sample's."""

import json
import math

import pytest
from pydantic import TypeAdapter

from driftline import CreditRule, DriftlineError, Turn, Verdict
from driftline.derive.credit import AnyCreditRule, Rollout
from driftline.derive.credit.weights import CreditSpec, advantage_rows

HALF_ROOT = 0.70711  # z of the higher of any two values


def rollout(rewards, *, nodes=None, unsure=None, cut_off=(), **others):
    numbers = range(1, len(rewards) + 1)
    turns = [
        Turn(n, "", [1], [-u], "max_tokens" if n in cut_off else "stop", 0, [], 0)
        for n, u in zip(numbers, unsure or [1] * len(rewards), strict=True)
    ]
    scores = {
        name: {n: Verdict(v) for n, v in enumerate(values, 1) if v is not None}
        | {None: Verdict(values[-1] or 0)}
        for name, values in {"correct": rewards, "step": others.get("step", [0])}.items()
    }
    scores["probe"] = {
        k: Verdict(forms[0][0], detail=json.dumps([{"logprob": v, "tokens": n} for v, n in forms]))
        for k, probe in enumerate(others.get("probe", ()))
        for forms in [probe if isinstance(probe, list) else [(probe, 1)]]
    }
    return Rollout(turns, nodes or [object() for _ in turns], scores, "correct", rewards[-1])


def check(rule, group, expected):
    found = TypeAdapter(AnyCreditRule).validate_python(rule).advantages(group)
    assert list(map(list, found)) == [pytest.approx(row, abs=1e-4) for row in expected]


def test_trloo_leaves_one_out_among_those_that_reached_the_turn():
    group = [rollout([1]), rollout([0, 1]), rollout([0, 0, 0])]
    # G is (1), (0.5, 1) and (0, 0, 0).
    check({"kind": "trloo", "gamma": 0.5}, group, [[0.75], [0, 1], [-0.75, -1, 0]])


def test_gtpo_pools_the_returns_of_all_turns():
    group = [rollout([0, 1], step=[-0.1, 1]), rollout([0], step=[0.3])]
    # G is (0.8, 1) and (0.3), of mean 0.7 and deviation 0.36056.
    check({"kind": "gtpo", "scorer": "step"}, group, [[0.27735, 0.83205], [-1.1094]])


def test_a_score_of_the_whole_alone_goes_to_the_last_turn():
    group = [rollout([None, 1]), rollout([None, 0])]
    for one in group:
        del one.scores["correct"][2]
    check({"kind": "trloo", "gamma": 0.5}, group, [[0.5, 1], [-0.5, -1]])


def test_mt_grpo_adds_the_steps_own_term_to_all_but_the_last_turn():
    group = [
        rollout([None, 1], step=[0.2, None]),
        rollout([None, 0], step=[0.4, None]),
        rollout([0], step=[0]),
    ]
    # z(O) = (1.1547, -0.57735, -0.57735) and z(I) = (0, 1, -1). I + O has mean 0.53333 and
    # deviation 0.61101.
    expected = [[1.1547, 1.1547], [-0.57735 + 0.5, -0.57735], [-0.87287]]
    check({"kind": "mt_grpo", "scorer": "step", "weight": 0.5}, group, expected)


def test_match_tir_averages_its_two_levels():
    group = [rollout([1, 0]), rollout([0, 1]), rollout([0.4])]
    # The sums (1, 1, 0.4) give z = (0.57735, 0.57735, -1.1547). G_1 = (1, 0.9, 0.4) has mean
    # 0.76667 and deviation 0.32146, which gives (0.72587, 0.41478, -1.14065).
    expected = [[0.65161, -0.06488], [0.49607, 0.64223], [-1.14767]]
    check("match_tir", group, expected)


def test_igpo_has_a_signal_where_every_rollout_fails():
    tenth, half, fifth = map(math.log, (0.1, 0.5, 0.2))
    group = [rollout([0, 0], probe=[tenth, half]), rollout([0, 0], probe=[tenth, fifth])]
    # The rewards (0.4, 0, 0.1, 0) have mean 0.125 and deviation 0.18930.
    check("igpo", group, [[0.79241, -0.66034], [-0.79241, -0.66034]])


def test_tips_adds_up_the_aliases():
    start = [(math.log(0.1), 2), (math.log(0.1), 1)]
    later = [(math.log(0.3), 2), (math.log(0.1), 1)]
    group = [rollout([0, 1], probe=[start, later]), rollout([0], probe=[start])]
    tips = {"kind": "tips", "alpha": 0.1}
    # The potential goes from ln 0.2 to ln 0.4, or with sums from ln 0.11 to ln 0.19.
    check(tips, group, [[0.5, 0.5 - 0.069315], [-0.5]])
    check(tips | {"tokens": "sum"}, group, [[0.5, 0.5 - 0.054654], [-0.5]])
    check(tips | {"final_potential": "last"}, group, [[0.534657, 0.465343], [-0.534657]])


def test_trace_looks_three_turns_ahead():
    gaps = (16, 8, 8, 2, 1)  # so delta is ln 2 times (1, 0, 2, 1)
    group = [rollout([0, 0, 0, 0, 1], probe=[0.1 - gap for gap in gaps]), rollout([0], probe=[-1])]
    averages = [2.28 / 2.44, 2.24 / 2.44, 2.8 / 1.8, 1]
    bonuses = [0, 1.024, 1.28, 1.6]
    turns = [
        HALF_ROOT + 0.2 * (0.693147 * average + bonus * HALF_ROOT)
        for average, bonus in zip(averages, bonuses, strict=True)
    ]
    check("trace", group, [[*turns, HALF_ROOT], [-HALF_ROOT]])


def tree():
    """a is followed by b or by c, which was three times as surprising. d stands alone."""
    return [
        rollout([0, 1], nodes=["a", "b"], unsure=[1, 1]),
        rollout([0, 0], nodes=["a", "c"], unsure=[1, 1 + math.log(3)]),
        rollout([0.5], nodes=["d"]),
    ]


def test_a_trees_node_is_worth_its_children_by_their_uncertainty():
    check("tree", tree(), [[-0.5, 1], [-0.5, -1], [0]])
    check({"kind": "tree", "children": "equal"}, tree(), [[0, 1], [0, -1], [0]])
    check({"kind": "tree", "minus_parent": True}, tree(), [[-0.25, 1.5], [-0.25, -0.5], [0.25]])


@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        ("all", [0.5, 0, 0.2, 0.5, 1]),
        ("improved", [0.5, None, 0.2, 0.5, 1]),
        ("best_so_far", [0.5, None, None, 0.5, 1]),
        ("correct", [None, None, None, None, 1]),
    ],
)
def test_rises_filters(keep, expected):
    check({"kind": "rise", "keep": keep}, [rollout([0.5, 0, 0.2, 0.5, 1])], [expected])


def rows_of(group, **settings):
    rows = advantage_rows(CreditSpec(**settings), "t", dict(zip("xyz", group, strict=False)))
    return [(r["trajectory_id"], r["turn"], r["reason"] or round(r["weight"], 2)) for r in rows]


def test_advantages_become_weights_or_a_filter():
    group = [rollout([0, 1]), rollout([0, 0], cut_off=[2])]
    by_reward = [("x", 1, 1), ("x", 2, 12.18), ("y", 1, 1), ("y", 2, "cut_off")]
    assert rows_of(group, rule="rise", beta=0.4) == by_reward
    assert rows_of(group, rule="rise", beta=1e-9)[1] == ("x", 2, 20)
    filtered = [fate for *_, fate in rows_of(group, rule="trloo", weights="filter")]
    assert filtered == [1, 1, "no_advantage", "cut_off"]


def test_a_shared_turn_is_one_row_with_the_mean_of_its_branches():
    # G_1 = (1, 0, 0.5) gives 0.75 and -0.75 for the turn that x and y share.
    assert rows_of(tree(), rule="trloo") == [
        ("x", 1, 1),
        ("x", 2, 2.72),
        ("y", 2, 0.37),
        ("z", 1, 1),
    ]


@pytest.mark.parametrize(
    ("given", "cause"), [([[1]], "shorter"), ([[1, math.nan]], "not finite"), ([], "shorter")]
)
def test_a_rule_that_miscounts_is_an_error(given, cause):
    class Careless(CreditRule):
        def advantages(self, group):
            return given

    with pytest.raises(DriftlineError, match=f"credit rule failed on task t.*{cause}"):
        rows_of([rollout([0, 1])], rule=Careless())
