"""SimPO, IPO, OAPL and NFT against values that were worked out by hand."""

import math

import pytest

from driftline.methods.ipo import Ipo
from driftline.methods.nft import Nft
from driftline.methods.oapl import Oapl
from driftline.methods.simpo import Simpo
from support.losses import Sequence, step_loss


def near(expected):
    return pytest.approx(expected, abs=5e-5)


def moved(*log_ratios):
    """One turn after a prompt token, whose own large log-ratio must play no part."""
    policy = [-9.0, *(ratio - 20 for ratio in log_ratios)]
    return Sequence(policy, [0] + [1] * len(log_ratios), [-1.0] + [-20.0] * len(log_ratios))


def test_simpo_compares_means_over_all_turns_and_leaves_out_feedback():
    chosen = Sequence([-7, -0.2, -7, -0.5, -0.8], [0, 1, 0, 2, 2])  # a mean of -0.5
    rejected = Sequence([-7, -1.0, -2.0], [0, 1, 1])  # a mean of -1.5
    loss = step_loss(Simpo(), [chosen], [rejected])
    loss.backward()
    assert loss.item() == near(0.3133)  # -log sigmoid(2 * 1 - 1)
    # beta sigmoid(-1) = 0.5379, shared among a side's tokens
    assert chosen.gradient == near([0, -0.1793, 0, -0.1793, -0.1793])
    assert rejected.gradient == near([0, 0.2689, 0.2689])


def test_ipo_aims_at_a_gap_of_one_over_two_beta_for_each_token():
    assert step_loss(Ipo(), [moved(0.3, 0.1)], [moved(0.2)]).item() == near(25)
    chosen, rejected = moved(1, 3), moved(-3, 0, 0)  # means of 2 and -1
    loss = step_loss(Ipo(), [chosen], [rejected])
    loss.backward()
    assert loss.item() == near(4)
    assert chosen.gradient == near([0, -2, -2]) and rejected.gradient == near([0] + [4 / 3] * 3)


def test_oapl_regresses_on_the_reward_less_a_soft_maximum_of_its_group():
    value = Oapl().group_baseline([1, 0])
    assert value == near(0.6201)
    losses = [step_loss(Oapl(), [moved(0)], reward=[r], baseline=[value]).item() for r in (1, 0)]
    assert losses == near([0.1443, 0.3845])
    failure = moved(-1, -2)
    loss = step_loss(Oapl(beta=0.1), [failure], reward=[0], baseline=[value])
    loss.backward()
    assert loss.item() == near(0.1025)  # (-0.3 + 0.6201)^2
    assert failure.gradient == near([0, 0.0640, 0.0640])


def test_oapls_value_lies_between_the_mean_and_the_best_reward_and_never_overflows():
    values = [Oapl(value_beta=beta).group_baseline([1000, 0]) for beta in (1e-3, 1e12)]
    assert values == pytest.approx([1000, 500], abs=0.01)


@pytest.mark.parametrize(
    ("is_right", "rate", "ratio", "loss", "gradient"),
    [
        (True, 0.25, 1, 0, -0.75),
        (False, 0.25, 1, 0, 0.25),
        (True, 0.25, 2, -0.5199, -0.75),  # -0.75 log 2
        (False, 0.25, 0.5, -0.1156, 0.1071),  # -0.75 log (7 / 6), and 0.125 / (7 / 6)
        (False, 0.25, 8, 0, 2),  # below the floor, the value is 1 and the gradient passes
        (False, 0.001, 1, 0, 0.02),  # the rate is clamped
        (True, 0.999, 1, 0, -0.02),
        (True, 0.25, math.exp(11), -7.5, 0),  # and so is the log-ratio
    ],
)
def test_nft_costs_each_token_apart_and_sums_them(is_right, rate, ratio, loss, gradient):
    row = moved(math.log(ratio), math.log(ratio))
    ours = step_loss(Nft(), [row], desirable=[is_right], baseline=[rate])
    ours.backward()
    assert ours.item() / 2 == near(loss)
    assert row.gradient == near([0, gradient, gradient])


def test_nfts_floor_costs_padding_nothing():
    rows = [moved(0), moved(0, 0, 0)]
    loss = step_loss(Nft(epsilon=2), rows, desirable=[False, False], baseline=[0.5, 0.5])
    assert loss.item() == near(4 * -0.5 * math.log(2) / 2)
