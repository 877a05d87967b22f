"""Rewards from stored scores, and agreement, on cases worked out by hand."""

import polars as pl
import pytest

import driftline
from driftline import BadInputError
from driftline.derive.agreement import agreement
from driftline.derive.reward import RewardSpec, returns
from driftline.recipe.scoring import resolve_reward
from driftline.scorers.given import Given
from driftline.scorers.math.verifier import MathVerifier
from driftline.scorers.tool_match import ToolMatch
from support.logs import attempts, dialogue

SCORERS = {"correct": MathVerifier(), "step": ToolMatch(), "style": Given(pass_at=3)}
SCORES = {"scorer": str, "turn": pl.Int32, "value": float, "answer": str}


def total(spec, answers="abcdef", **values):
    """A list holds a value for each turn, of which the last is also the whole."""
    rows = []
    for name, given in values.items():
        turns = given if isinstance(given, list) else []
        rows += [(name, n + 1, value, answers[n]) for n, value in enumerate(turns)]
        rows.append((name, None, turns[-1] if turns else given, None))
    scores = pl.LazyFrame(rows, SCORES, orient="row").with_columns(
        trajectory_id=pl.lit("t"), status=pl.lit("ok"), detail=pl.lit(None, str)
    )
    turns = pl.LazyFrame({"trajectory_id": "t", "token_ids": [[1] * 30, [1] * 20]})
    reward = resolve_reward(RewardSpec.model_validate(spec), SCORERS, None)
    return returns(scores, turns, reward).collect()["total_return"].item()


def test_peak_rewards_the_best_draft_less_regression_and_turns():
    def peak(*drafts, **settings):
        term = {"turns": "peak", "max_turns": 5} | settings
        return total({"terms": {"step": term}}, step=list(drafts))

    assert peak(0.2, 0.9, 0.5) == pytest.approx(0.9 - 0.5 * 0.4 - 0.05 * 2 / 4)
    assert peak(0.2, 0.9) == pytest.approx(0.9 - 0.05 / 4)
    assert peak(0.9, max_turns=1) == 0.9
    assert peak(0.9, 0.5, regression_penalty=1, turn_penalty=0.4) == pytest.approx(0.5 - 0.1)
    assert peak(0.2, None, 0.5) is None
    with pytest.raises(ValueError, match="max_turns: logs do not tell it"):
        peak(0.9, max_turns=None)


def test_peak_takes_the_environments_budget(workspace):
    reward = {"terms": {"correct": {"turns": "peak", "turn_penalty": 0.2}}, "repeat_penalty": 0}
    settings = {"reward": reward, "sample.environment.max_turns": 3}
    workspace.run("weigh", settings)
    query = """SELECT DISTINCT n_turns, round(total_return, 6) FROM weights
    JOIN trajectories USING (trajectory_id) WHERE end_reason = 'solved' ORDER BY 1"""
    found = [tuple(row.values()) for row in workspace.sql(query, settings)]
    assert found == [(1, 1), (2, 0.9), (3, 0.8)]


def test_ufo_is_a_preset():
    assert total("ufo", "xX7", correct=[0, 0, 1]) == pytest.approx(0.25 - 0.5 / 3)
    assert total("ufo", [None, "7", "8"], correct=[0, 1, 1]) == pytest.approx(0.5 - 0.1)


@pytest.mark.parametrize(
    ("turns", "whole", "with_a_failure"),
    [
        ("discounted", 1 + 0.81, None),
        ("first_success", 1, None),
        ("sum", 2, None),
        ("mean", 2 / 3, None),
        ("last", 1, 0.5),
        ("whole", 1, 0.5),
        ("tcsr", 0.3 * 0 + 0.7 * 2 / 3, 0.3 * 0.5 + 0.7 * 0.75),
    ],
)
def test_aggregation(turns, whole, with_a_failure):
    spec = {"terms": {"step": {"turns": turns}}}
    assert total(spec, step=[1, 0, 1]) == pytest.approx(whole)
    assert total(spec, step=[1, None, 0.5]) == pytest.approx(with_a_failure)
    assert total(spec, step=[None, None]) is None


@pytest.mark.parametrize(
    ("correct", "style", "step", "expected"),
    [
        (1, 4, 1, 1 + 0.4 + 0.02),
        (1, 2, 1, 1 + 0.2),
        (0, 4, 1, 0),
        (0, None, None, 0),
        (1, None, 1, None),
        (1, 4, None, None),
        (None, 4, 1, None),
    ],
)
def test_a_term_counts_only_behind_open_gates_and_a_needed_null_spreads(
    correct, style, step, expected
):
    terms = {
        "correct": 1,
        "style": {"weight": 0.1, "gate": "correct"},
        "step": {"weight": 0.01, "turns": "sum", "gate": ["correct", "style"]},
    }
    assert total({"terms": terms}, correct=[correct], style=style, step=[1, step]) == pytest.approx(
        expected
    )


def test_the_length_penalty_is_for_each_token():
    assert total({"length_penalty": 0.002}, correct=[1]) == pytest.approx(0.9)


def test_not_finishing_never_beats_a_negative_score():
    scores = pl.LazyFrame(
        {
            "trajectory_id": ["a", "b", "c"],
            "value": [-3.0, -1.0, 0.0],
            "status": ["ok", "ok", "truncated"],
            "detail": "",
        }
    ).with_columns(scorer=pl.lit("rm"), turn=pl.lit(None, pl.Int32), answer=pl.lit(None, str))
    reward = resolve_reward(RewardSpec(), {"rm": Given(pass_at=0)}, None)
    found = returns(scores, pl.LazyFrame(), reward).sort("trajectory_id").collect()
    assert found.select("total_return", "solved").rows() == [(-3, False), (-1, False), (-3, False)]
    cost = resolve_reward(RewardSpec(terms={"rm": -1}), {"rm": Given()}, None)
    found = returns(scores.with_columns(pl.col("value").abs()), pl.LazyFrame(), cost)
    assert found.sort("trajectory_id").collect()["total_return"].to_list() == [-3, -1, -3]


def test_a_reward_orders_weights_and_pairs_and_changing_it_scores_nothing(logs):
    logs.write(attempts("7", "7 it is", "8", answer="7")).score_with(
        correct="math", wordy={"kind": "regex", "pattern": "it is"}
    )
    logs.run("score")
    before = sorted((logs.store / "score").iterdir())
    assert before
    for weight, best in ((0.5, "7 it is"), (-0.5, "7")):
        logs.amend(reward={"terms": {"correct": 1, "wordy": weight}}).run("weigh")
        assert logs.column("SELECT trajectory_id FROM weights ORDER BY weight DESC")[0] == best
        assert logs.run("pair").read("pairs")["chosen_id"].to_pylist() == [best]
    assert sorted((logs.store / "score").iterdir()) == before


def test_a_verifier_can_score_the_trajectory_alone(logs):
    logs.write([{"messages": dialogue("?", "Let me see.", "Well?", "7"), "answer": "7"}])
    for per, rows, expected in (("turn", 3, 0.9 - 0.1), ("trajectory", 1, 1)):
        logs.score_with(correct={"kind": "math", "per": per}).run("weigh")
        assert len(logs.sql("FROM scores")) == rows
        assert logs.column("SELECT total_return FROM weights") == [pytest.approx(expected)]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"reward.terms.corect": 1}, "reward.terms: .*Did you mean 'correct'"),
        ({"reward.terms.correct.gate": "x"}, r"reward\.terms\.correct\.gate: .*named 'x'"),
        ({"reward.terms.correct.turns": "mean"}, "scores no turns"),
        ({"reward.gamma": 0.5, "weigh.gamma": 0.6}, "Set only one"),
        ({"pair.rule": "judge"}, "kind pairwise"),
    ],
)
def test_a_reward_that_does_not_fit_its_scorers_is_refused(logs, overrides, message):
    with pytest.raises(BadInputError, match=message):
        logs.write(attempts("a")).project(overrides)


def test_a_penalty_that_no_verifier_feeds_gets_a_warning(logs, capsys):
    logs.amend(reward={"repeat_penalty": 1})
    for row, is_idle in ({"answer": "7"}, False), ({"reward": 1}, True):
        logs.write(attempts("7", **row)).run("score")
        assert ("repeat_penalty has no effect" in capsys.readouterr().err) == is_idle


def test_the_figures_of_agreement():
    # The textbook case: 20 both yes, 15 both no, 5 and 10 split, for a kappa of 0.4.
    verdicts = [(1, 1)] * 20 + [(0, 0)] * 15 + [(1, 0)] * 5 + [(0, 1)] * 10
    rows = pl.DataFrame(verdicts, ["first", "second"], orient="row").with_columns(
        first_passes=pl.col("first") == 1,
        second_passes=pl.col("second") == 1,
        length=10 - pl.col("first"),
        task_id=0,
    )
    assert agreement(rows) == pytest.approx(
        {
            "accuracy": 0.7,
            "kappa": 0.4,
            "only_first_passes": 5,
            "only_second_passes": 10,
            "correlation": 250 / (25 * 25 * 30 * 20) ** 0.5,
            "first_length_correlation": -1,
            "second_length_correlation": -250 / (25 * 25 * 30 * 20) ** 0.5,
            "ordered_couples": 600,
            "ranking_accuracy": (20 * 15 + (20 * 5 + 10 * 15) / 2) / 600,
        }
    )
    assert agreement(rows.head(20))["kappa"] is None


def test_agree_compares_with_the_logs_labels_or_another_scorer(logs):
    labels = {"7": True, "seven": True, "8": False, "9": True, "10": None}
    logs.write([attempts(r, answer="7", label=label)[0] for r, label in labels.items()])
    logs.score_with(correct="math", same="exact")
    with pytest.raises(BadInputError, match="--until score"):
        driftline.agree(logs.recipe, "correct", store=logs.store)
    logs.run("score")
    found = driftline.agree(logs.recipe, "correct", store=logs.store)
    assert (found.compared, found.left_out, found.figures["accuracy"]) == (4, 1, 0.75)
    printed = logs.cli("agree", "correct", "same").stdout
    assert printed.startswith("correct against same: 5 trajectories") and "80.00%" in printed

    logs.amend(filter={"where": "trajectory_id != '9'"}).run("filter")
    found = driftline.agree(logs.recipe, "correct", store=logs.store)
    assert (found.second, found.compared, found.figures["accuracy"]) == ("given", 3, 1)
