"""What holds for any input: weights, pairs, packing, keys and the funnel's sums."""

import math
import tempfile
from pathlib import Path

import polars as pl
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from driftline import BadInputError
from driftline.core.hashing import digest
from driftline.derive.pairs import PairSpec, make_pairs
from driftline.derive.weights import effective_share, tilted, with_weights
from driftline.reports.funnel import funnel
from driftline.store.jobs import Job, Store
from driftline.store.lineage import Lineage
from driftline.training.forward import PaddedForward, TreeForward
from driftline.training.tree import PrefixTree
from support.logs import Logs, dialogue
from support.models import reference_logprobs, tiny_model

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
approx = pytest.approx

returns = st.lists(st.tuples(st.integers(0, 3), st.floats(-1e3, 1e3)), min_size=1, max_size=20)
betas = st.floats(1e-3, 1e3)


def frame(rows):
    return pl.DataFrame(rows, ["task_id", "total_return"], orient="row")


@seeded
@given(returns, betas, st.floats(-100, 100))
def test_weights_average_one_follow_returns_and_ignore_other_tasks(rows, beta, shift):
    weighted = with_weights(frame(rows), beta)
    for (task,), group in weighted.group_by("task_id"):
        weights = group["weight"].to_list()
        assert sum(weights) == approx(len(weights)) and min(weights) >= 0
        assert group.sort("total_return")["weight"].is_sorted()
        alone = frame([(task, value + shift) for value in group["total_return"]])
        assert with_weights(alone, beta)["weight"].to_list() == approx(weights, abs=1e-6)


@seeded
@given(returns, betas, st.floats(1, 100))
def test_a_larger_beta_keeps_more_rows_stays_nearer_and_gains_less(rows, beta, factor):
    trajectories = frame(rows).with_columns(solved=pl.col("total_return") > 0)
    sharp, mild = (tilted(trajectories, b) for b in (beta, beta * factor))
    assert -1e-9 <= mild["kl"] <= sharp["kl"] + 1e-9 <= math.log(len(rows)) + 2e-9
    assert 0 <= mild["success"] <= sharp["success"] + 1e-9 <= 1 + 2e-9
    sharp, mild = (effective_share(with_weights(trajectories, b)) for b in (beta, beta * factor))
    assert 0 < sharp <= mild + 1e-9 <= 1 + 2e-9


outcomes = st.fixed_dictionaries(
    {
        "task_id": st.sampled_from("ab"),
        "score": st.sampled_from([None, 0.0, 0.5, 1.0, 1.0]),
        "tokens": st.integers(1, 6),
        "content": st.integers(0, 12),
        "truncated": st.sampled_from([False, False, False, True]),
        "ends_on_tool_error": st.sampled_from([False, False, False, True]),
    }
)
pair_specs = st.builds(
    PairSpec,
    rule=st.sampled_from(["random", "best_worst"]),
    per_task=st.integers(1, 4),
    margin=st.sampled_from([0, 0.75]),
    max_length_gap=st.none() | st.integers(0, 3),
    capped_losers=st.booleans(),
)


@seeded
@given(st.lists(outcomes, min_size=6, max_size=16), pair_specs, st.randoms(use_true_random=False))
def test_each_trajectory_is_in_a_sound_pair_or_has_one_reason(given_rows, spec, draw):
    # Task c must get its pair, or dropping every row would satisfy all of the rest.
    sound = {"task_id": "c", "tokens": 1, "truncated": False, "ends_on_tool_error": False}
    given_rows = [*given_rows, *(sound | {"score": float(n), "content": n} for n in (0, 1))]
    draws = draw.sample(range(100), len(given_rows))
    rows = {
        str(n): row
        | {
            "trajectory_id": str(n),
            "reward": row["score"],
            "draw": draws[n],
            "length": row["tokens"],
        }
        for n, row in enumerate(given_rows)
    }
    table = pl.DataFrame(
        list(rows.values()), schema_overrides=dict.fromkeys(("score", "reward"), pl.Float64)
    )
    pairs, dropped = make_pairs(
        table.with_columns(end_reason=pl.lit("solved"), is_expert=False), spec
    )
    paired = {*pairs["chosen_id"], *pairs["rejected_id"]}
    assert sorted([*paired, *dropped["trajectory_id"]]) == sorted(rows)
    assert "c" in pairs["task_id"] and not pairs.is_duplicated().any()
    assert all(count <= spec.per_task for count in pairs.group_by("task_id").len()["len"])
    for pair in pairs.iter_rows(named=True):
        chosen, rejected = rows[pair["chosen_id"]], rows[pair["rejected_id"]]
        assert chosen["task_id"] == rejected["task_id"] == pair["task_id"]
        assert chosen["score"] - rejected["score"] == pair["margin"] >= max(spec.margin, 0.5)
        assert chosen["content"] != rejected["content"]
        assert not chosen["truncated"] and not chosen["ends_on_tool_error"]
        assert spec.capped_losers or not rejected["truncated"]
        assert (
            spec.max_length_gap is None
            or abs(chosen["tokens"] - rejected["tokens"]) <= spec.max_length_gap
        )


sequences = st.lists(st.lists(st.integers(1, 3), min_size=2, max_size=7), min_size=1, max_size=6)


@seeded
@given(sequences)
def test_a_tree_holds_each_prefix_once_and_a_token_sees_only_its_own(rows):
    tree = PrefixTree.build(rows, torch.device("cpu"))
    prefixes = len({tuple(row[: n + 1]) for row in rows for n in range(len(row))})
    assert len(tree.ids) == prefixes
    nodes = torch.arange(len(tree.ids))
    for row, path in zip(rows, tree.paths, strict=True):
        for place in range(len(row)):
            assert tree.ids[tree.sees(path[place], nodes)].tolist() == row[: place + 1]
            assert tree.depths[path[place]] == place


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@settings(seeded, max_examples=25)
@given(units=st.lists(sequences, min_size=1, max_size=4), budget=st.integers(1, 40))
@torch.no_grad()
def test_packing_under_any_budget_changes_no_log_probability(model, units, budget):
    for forward in (TreeForward(), PaddedForward()):
        batches = list(forward.split(units, budget))
        assert sorted(unit for batch, _ in batches for unit in batch) == list(range(len(units)))
        for batch, size in batches:
            [(_, alone)] = forward.split([units[batch[0]]], budget)
            assert size <= max(budget, alone)
            rows = [row for unit in batch for row in units[unit]]
            places = torch.arange(max(map(len, rows)))
            wanted = (places > 0) & (places < torch.tensor(list(map(len, rows)))[:, None])
            for row, found in zip(rows, forward.logprobs(model, rows, wanted), strict=True):
                torch.testing.assert_close(
                    found[: len(row)], reference_logprobs(model, row), atol=1e-4, rtol=0
                )


values = st.recursive(
    st.none() | st.integers(2, 5) | st.text('ab,"', max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=2), inner),
    max_leaves=6,
)
specs = st.dictionaries(st.text("abc", max_size=2), values, max_size=4)


@seeded
@given(specs, specs, st.randoms(use_true_random=False))
def test_keys_are_equal_exactly_when_specs_are(first, second, draw):
    def key(spec, version=1):
        return Job("tasks", version, spec, print).key

    assert (key(first) == key(second)) == (first == second)
    assert key(dict(draw.sample(list(first.items()), len(first)))) == key(first) != key(first, 2)
    assert digest(first, second) != digest([first, second])


@settings(seeded, max_examples=15)
@given(
    st.lists(
        st.tuples(specs, st.sampled_from(["x", "y"])),
        min_size=2,
        max_size=2,
        unique_by=lambda one: digest(one[0]),
    )
)
def test_a_key_follows_the_contents_of_its_inputs_and_not_their_keys(inputs):
    with tempfile.TemporaryDirectory() as folder:
        built = [
            Store(Path(folder)).build(
                Job("tasks", 1, spec, lambda draft, text=text: (draft.path / "f").write_text(text))
            )
            for spec, text in inputs
        ]
    first, second = (Job("sample", 1, {}, print, {"tasks": artifact}).key for artifact in built)
    assert (first == second) == (inputs[0][1] == inputs[1][1])


logged = st.tuples(
    st.integers(0, 5), st.sampled_from(["x", "y", "z", None]), st.sampled_from([None, 0, 0.5, 1])
)


@pytest.mark.parametrize("method", ["drift", "mdpo", "mkto"])  # so that each must have examples
@settings(seeded, max_examples=7)
@given(rows=st.lists(logged, min_size=8, max_size=30), choice=st.booleans())
def test_the_funnel_adds_up_and_agrees_with_the_tables(rows, method, choice):
    with tempfile.TemporaryDirectory() as folder:
        logs = Logs(Path(folder)).write(
            [
                {"task_id": t, "messages": reply and dialogue(f"{t}?", reply), "reward": r}
                for t, reply, r in rows
            ],
            skip_bad_rows=True,
            validation=0.2,
        )
        logs.amend(train={"method": method}, weigh={"drop_unsolved": choice})
        logs.amend(pair={"labels": "threshold" if choice else "pairs", "per_task": 2})
        try:
            logs.run("weigh" if method == "drift" else "pair")
        except BadInputError:  # no reward at all, or no pair
            assume(False)
        artifacts = logs.project().artifacts()
        steps = {artifact.manifest.name: artifact.manifest for artifact in artifacts}
        passages = funnel(steps, Lineage.of(artifacts, logs.store))
        assert passages[0].entering == len(rows)
        assert [passage.unaccounted for passage in passages] == [0] * len(passages)
        left_out = sum(sum(passage.left_out.values()) for passage in passages)
        assert [left_out] == logs.column("SELECT count(*) FROM dropped")
