"""The group stage, and SimPO, IPO, OAPL and NFT from a recipe."""

import json
import math
from statistics import fmean

import polars as pl
import pytest

import driftline
from driftline import BadInputError
from driftline.derive.groups import GroupSpec, grouped
from support.models import save_tiny
from support.training import logged
from support.whole_way import train_and_read, trained_rows
from support.workspace import Workspace

OAPL, NFT = {"train.method": "oapl"}, {"train.method": "nft"}
ONE_STEP = {"train.batch_size": 1000}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call>'


def rewards_by_task(workspace, settings):
    query = "SELECT list(reward) AS r FROM groups JOIN tasks USING (task_id) WHERE split = 'train'"
    return [row["r"] for row in workspace.sql(f"{query} GROUP BY task_id", settings)]


@pytest.fixture(scope="module")
def with_a_tool(tmp_path_factory):
    """A sample in which each trajectory calls a real tool, reads its output, and then answers."""
    folder = tmp_path_factory.mktemp("tool")
    place = Workspace(folder / "work", save_tiny(folder / "model", max_position_embeddings=2048))
    place.write_tasks([{"question": f"Case {n}: 2 + 3?", "answer": "5"} for n in range(3)])
    (place.folder / "tool.py").write_text("def add(a: int, b: int):\n    return f'SUM={a + b}'\n")
    tools = {"kind": "tools", "functions": ["tool.py:add"], "sandbox": {"isolation": "process"}}
    sampler = {"kind": "support.scripted:Script", "replies": [[CALL], ["5", "It is 6"]]}
    settings = {"sample.environment": tools, "sample.sampler": sampler, "sample.max_tokens": 99}
    return place, settings | {"tasks.holdout": 0, "tasks.validation": 0, "sample.per_task": 3}


@pytest.mark.parametrize("method", ["simpo", "ipo", "oapl", "nft"])
def test_calls_and_answers_are_trained_on_the_tree_and_tool_output_is_not(with_a_tool, method):
    place, settings = with_a_tool
    settings = settings | {"train.method": method}
    model, _, _ = train_and_read(place, settings)
    assert model.manifest.details["forward"] == "tree"
    assert logged(model, "computed_tokens")[1] < logged(model, "plain_tokens")[1]
    rows = trained_rows(place, settings)
    assert {trained.partition("<|im_end|>")[0] for _, trained in rows} == {CALL}
    assert {"It is 6" in trained for _, trained in rows} == {True, False}
    assert all("SUM=5" in whole and "SUM" not in trained for whole, trained in rows)
    assert ("reference" in place.states(settings)) == (method != "simpo")


def test_oapl_starts_at_each_rewards_distance_from_its_groups_value(workspace):
    model = workspace.run("train", OAPL | ONE_STEP)
    groups = rewards_by_task(workspace, OAPL)
    assert {len(set(rewards)) for rewards in groups} == {1, 2}  # uniform groups stay
    gaps = [r - math.log(fmean(map(math.exp, rewards))) for rewards in groups for r in rewards]
    assert logged(model, "loss")[1] == pytest.approx(fmean(gap**2 for gap in gaps), rel=1e-4)
    assert logged(model, "logps/chosen") == pytest.approx(logged(model, "logps/chosen_reference"))


def test_nft_leaves_out_and_counts_uniform_groups_and_has_each_tokens_reference(workspace):
    workspace.run("group", OAPL)
    everything = rewards_by_task(workspace, OAPL)
    model = workspace.run("train", NFT | ONE_STEP)
    mixed = [rewards for rewards in everything if len(set(rewards)) > 1]
    assert sorted(map(sum, rewards_by_task(workspace, NFT))) == sorted(map(sum, mixed))
    query = "SELECT reason, count(*) AS n FROM dropped GROUP BY reason"
    [dropped] = workspace.sql(query, NFT)
    assert dropped == {"reason": "uniform_group", "n": 72 - len(workspace.sql("FROM groups", NFT))}
    assert logged(model, "loss")[1] == pytest.approx(0, abs=1e-4)  # every ratio starts at 1
    assert logged(model, "grad_norm")[1] > 0.1
    [lengths] = workspace.sql(
        """SELECT (SELECT sum(len(logprobs)) FROM reference_token_logprobs) AS stored,
        sum(len(token_ids)) AS sampled FROM turns SEMI JOIN groups USING (trajectory_id)""",
        NFT,
    )
    assert lengths["stored"] == lengths["sampled"] > 0


def test_a_groups_reward_can_be_the_return_and_is_exported(workspace, tmp_path):
    settings = OAPL | {"group.reward": "return"}
    workspace.run("group", settings)
    workspace.run("weigh", settings)
    returns = {r["trajectory_id"]: r["total_return"] for r in workspace.sql("FROM weights")}
    file = tmp_path / "groups.jsonl"
    driftline.export(workspace.recipe, file, overrides=settings, store=workspace.store)
    rows = map(json.loads, file.read_text().splitlines())
    assert {row["id"]: row["reward"] for row in rows} == pytest.approx(returns)
    assert len(set(returns.values())) > 2


def test_a_release_keeps_its_groups_rewards_for_the_recipe_that_reads_it(workspace):
    workspace.release("sums", OAPL | {"reward.length_penalty": 0.01})
    query = "SELECT trajectory_id, reward FROM groups ORDER BY ALL"
    released = workspace.sql(query, OAPL | {"reward.length_penalty": 0.01})
    reader = {"tasks": None, "trajectories": "sums@1"}
    workspace.run("group", OAPL | reader)
    workspace.run("group", NFT | reader)
    assert workspace.sql(query, OAPL | reader) == released
    assert len({row["reward"] for row in released}) > 2
    assert {row["reward"] for row in workspace.sql(query, NFT | reader)} == {0, 1}


def test_the_difference_of_two_releases_counts_the_rows_of_their_groups(workspace):
    workspace.release("sums@1", OAPL)
    workspace.release("sums@2", OAPL | {"reward.length_penalty": 0.01})
    count = len(workspace.sql("FROM groups", OAPL))
    rows = driftline.diff("sums@1", "sums@2", store=workspace.store).rows["groups"]
    assert rows == {"added": 0, "removed": 0, "changed": count, "same": 0}


def test_a_failed_score_is_no_failure_and_no_part_of_its_group():
    scores = [1.0, None, 1.0, 0.9, 0.2, 1.0]
    rows = pl.DataFrame(
        {
            "task_id": list("aaabbb"),
            "score": scores,
            "reward": scores,
            "truncated": [False] * 5 + [True],
        }
    )
    found = grouped(rows, GroupSpec(reward="success", drop_uniform=True), passing=0.5)
    assert found["reason"][:3].to_list() == ["uniform_group", "failed_score", "uniform_group"]
    assert found["reward"].to_list() == [1, None, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (OAPL | {"sample.per_task": 1}, "needs several that differ"),
        (OAPL | {"sample.branching": "two_ways"}, "holds only for plain samples"),
        (NFT | {"rounds": {"count": 2, "previous": 2}}, "only for samples of the model"),
        (OAPL | {"sample.sampler.skill": 0}, "no signal: the rewards are equal"),
        (NFT | {"sample.sampler.skill": 1}, "no signal: the rewards are equal"),
    ],
)
def test_samples_that_the_methods_cannot_learn_from_are_refused(workspace, settings, message):
    with pytest.raises(BadInputError, match=message):
        workspace.run("train", settings)
