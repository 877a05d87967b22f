"""`driftline compare`: several methods, one sample and one table."""

import pytest
import yaml

import driftline
from driftline import BadInputError
from driftline.api import comparing
from driftline.executor.runner import Runner
from driftline.executor.worker import WorkerRequest

QUICK = {"evaluate.greedy": False}


def compare(workspace, *methods, overrides=None):
    projects = {
        m: workspace.project(QUICK | (overrides or {}) | {"train.method": m}) for m in methods
    }
    return comparing.compare({m: Runner(p, WorkerRequest.execute) for m, p in projects.items()})


def test_methods_share_one_sample_except_on_policy_sft_whose_cost_says_so(workspace):
    overrides = {"methods": {"on_policy_sft": {"rounds": 2}}}
    comparison = compare(workspace, "drift", "mdpo", "dmpo", "on_policy_sft", overrides=overrides)
    assert len(list((workspace.store / "sample").iterdir())) == 1
    drift, mdpo, dmpo, on_policy = comparison.results
    assert drift.sampling_seconds == mdpo.sampling_seconds != on_policy.sampling_seconds > 0
    [pairs] = workspace.sql(
        """SELECT sum(len(token_ids))::INT AS tokens FROM pairs JOIN tasks USING (task_id)
        JOIN turns ON trajectory_id IN (chosen_id, rejected_id) WHERE split = 'train'""",
        {"train.method": "mdpo"},
    )
    assert (mdpo.tokens_trained, dmpo.tokens_trained) == (pairs["tokens"], 3 * pairs["tokens"])
    title, _, *rows = str(comparison).splitlines()
    assert title == "2 holdout tasks, temperature 1"
    assert [row.split()[0] for row in rows] == [
        "reference",
        "drift",
        "mdpo",
        "dmpo",
        "on_policy_sft",
    ]
    assert [row.split()[-1] for row in rows[1:]] == ["shared", "shared", "shared", "own"]


def test_a_method_that_fails_is_reported_and_does_not_stop_the_others(workspace):
    compare(workspace, "drift")
    settings = yaml.safe_load(workspace.recipe.read_text())
    settings |= {"methods": {"mdpo": {"pair": {"margin": 5}}}, "evaluate": {"greedy": False}}
    workspace.recipe.write_text(yaml.safe_dump(settings))
    result = workspace.cli("compare", "--methods", "mdpo", "drift")
    assert result.returncode == 1
    assert "\ndrift  " in result.stdout
    assert "mdpo failed: The training tasks give no pair" in result.stdout


@pytest.mark.parametrize(
    ("methods", "own", "message"),
    [
        (["drift", "dpo"], {}, "no method named 'dpo'"),
        (["drift", "mdpo"], {"sample": {"max_tokens": 4}}, "different evaluation"),
        (["drift", "mdpo"], {"sample": {"sampler": {"skill": 1}}}, "different evaluation"),
        (["drift", "mdpo"], {"tasks": {"holdout": 0.5}}, "different set of tasks"),
        (["drift", "mdpo"], {"train": {"bta": 1}}, "train.bta: unknown key"),
    ],
)
def test_an_unfair_or_misspelt_comparison_is_refused_before_any_work(
    workspace, methods, own, message
):
    with pytest.raises(BadInputError, match=message):
        driftline.compare(
            workspace.recipe, methods, overrides={"methods.mdpo": own}, store=workspace.store
        )
    assert workspace.take_calls() == []
