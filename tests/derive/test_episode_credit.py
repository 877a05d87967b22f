"""The credit rules that read an environment's steps, on cases worked out from their equations."""

import pytest

from driftline.core.records import Step, Turn, Verdict
from driftline.derive.credit import Rollout, standardised
from driftline.derive.credit.episodes import Gagpo, MrSearch


def rollout(name, rewards, states=None):
    numbers = range(1, len(rewards) + 1)
    turns = [Turn(number, "", [], [], "stop", 0, [], 0) for number in numbers]
    scores = {n: Verdict(r or 0.0) for n, r in zip(numbers, rewards, strict=True)}
    steps = list(map(Step, numbers, rewards, states or [None] * len(rewards)))
    nodes = [f"{name}#{number}" for number in numbers]
    return Rollout(turns, nodes, {"r": scores | {None: Verdict(0.0)}}, "r", 0.0, steps=steps)


def test_gagpo_values_a_state_by_all_its_visits():
    group = [rollout("a", [0, 1], "st"), rollout("b", [0, 0], "st"), rollout("c", [0], "s")]
    # V(s) = 0.5 / 3 and V(t) = 1 / 2. So delta = 1/12 at s before t, +-1/2 at t, and -1/6 for c.
    expected = standardised([1 / 12 + 1 / 8, 1 / 2, 1 / 12 - 1 / 8, -1 / 2, -1 / 6])
    rule = Gagpo(gamma=0.5, trace_decay=0.5)
    assert [value for row in rule.advantages(group) for value in row] == pytest.approx(expected)
    assert rule.counts(group) == {"turns_in_shared_states": 5}


def test_gagpo_learns_nothing_from_states_that_are_seen_once():
    group = [rollout("a", [0.1, 0.7, 1]), rollout("b", [0.3, 0], "xy")]
    assert Gagpo().advantages(group) == [[0, 0, 0], [0, 0]]
    assert Gagpo().counts(group) == {"turns_in_shared_states": 0}


def test_mr_search_compares_attempts_and_not_turns():
    group = [
        rollout("a", [None, 1, None, 0]),
        rollout("b", [0, None, None, 1]),
        rollout("c", [0, None]),  # a limit ended it before its second attempt
    ]
    # b_1 = 1, -1/2, -1/2, and b_2 = -1, 1.
    assert MrSearch().advantages(group) == [[0, 0, -1, -1], [0.5, 1, 1, 1], [-0.5, None]]
