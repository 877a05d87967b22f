"""Rounds as repeated stages, and on-policy SFT's loop inside one."""

import math

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import driftline
from driftline import BadInputError, DriftlineError
from driftline.models import loading
from driftline.recipe.rounds import RoundsSpec
from driftline.training.trainers import ObjectiveTrainer
from support.models import save_adapter, tiny_model
from support.on_policy import ONE_STEP_A_ROUND, largest_gap
from support.training import logged

MDPO = {"train.method": "mdpo", "pair.rule": "best_worst", "pair.rank_by": "return"}
ON_POLICY = {"train.method": "on_policy_sft", "rounds": 3, "train.warmup": 0}


def of_stage(workspace, stage, overrides):
    return [a for a in workspace.project(overrides).artifacts() if a.manifest.stage == stage]


def weights_of(artifact):
    return load_file(artifact.path / "model.safetensors")


def interrupt_at(monkeypatch, trainer, call):
    real, calls = trainer.loss, []

    def loss(self, batch):
        calls.append(self.model.training)
        if calls[-1] and sum(calls) == call:
            raise KeyboardInterrupt
        return real(self, batch)

    monkeypatch.setattr(trainer, "loss", loss)


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [("disjoint", ["ab", "cd", "efg"]), ("same", ["abcdefg"] * 3), (3, ["abc", "def", "gab"])],
)
def test_the_tasks_of_each_round(tasks, expected):
    rounds = RoundsSpec(count=3, tasks=tasks)
    assert ["".join(rounds.tasks_of(number, "abcdefg")) for number in (1, 2, 3)] == expected


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_each_round_samples_from_the_last_model_and_takes_it_as_reference(
    workspace, tmp_path, lora
):
    overrides = MDPO | {"rounds": 2, "train.lora": lora, "train.warmup": 0, "train.epochs": 2}
    if lora:  # so that even round 1 must not fall back on the bare base
        save_adapter(tiny_model(), tmp_path / "adapter")
        overrides["policy.adapter"] = str(tmp_path / "adapter")
    workspace.run("train", overrides)
    first, second = of_stage(workspace, "train", overrides)
    for trained in (first, second):
        losses = logged(trained, "loss")
        assert losses[1] == pytest.approx(math.log(2), abs=1e-5)
        assert losses[2] < 0.6
    for stage in ("sample", "reference", "train"):
        later = of_stage(workspace, stage, overrides)[1].manifest
        assert later.spec["policy"]["weights"] == first.manifest.weights
    tasks = workspace.sql(
        """SELECT split, count(DISTINCT round) AS rounds, count(*) AS n FROM trajectories
        JOIN tasks USING (task_id) GROUP BY split, task_id""",
        overrides,
    )
    assert {tuple(row.values()) for row in tasks} == {("train", 1, 4), ("validation", 2, 8)}


def test_every_round_is_evaluated_and_the_last_against_the_start(workspace):
    overrides = {"rounds": 3, "evaluate.sampler": "transformers"}
    workspace.run("evaluate", overrides)
    rounds = workspace.sql(
        "SELECT round, count(*) FROM round_evaluations GROUP BY 1 ORDER BY 1", overrides
    )
    assert [tuple(row.values()) for row in rounds] == [(1, 2), (2, 2), (3, 2)]
    last = "FROM round_evaluations SELECT * EXCLUDE round WHERE round = 3 ORDER BY ALL"
    final = "FROM evaluations WHERE model = 'trained' ORDER BY ALL"
    assert workspace.sql(last, overrides) == workspace.sql(final, overrides)
    assert len(list((workspace.store / "attempts").iterdir())) == 6  # 3 + 1, and 2 greedy
    result = driftline.run(workspace.recipe, overrides=overrides, store=workspace.store)
    assert [line.split()[0] for line in result.report.splitlines()[:4]] == ["round", "1", "2", "3"]
    assert result.model == of_stage(workspace, "train", overrides)[-1].path


def test_a_later_round_can_mix_in_samples_of_the_model_before(workspace):
    overrides = MDPO | {"rounds": {"count": 3, "tasks": "same", "previous": 2}}
    workspace.run("train", overrides)
    samples = [artifact.manifest.spec for artifact in of_stage(workspace, "sample", overrides)]
    assert [(s["round"], s["per_task"]) for s in samples] == [
        (1, 4),
        (2, 4),
        (2, 2),
        (3, 4),
        (3, 2),
    ]
    assert [samples[2]["policy"], samples[4]["policy"]] == [
        samples[0]["policy"],
        samples[1]["policy"],
    ]
    calls = workspace.take_calls()
    assert len({call["seed"] for call in calls}) == len(calls) >= 18 * 16
    ids = [row["trajectory_id"] for row in workspace.sql("FROM trajectories", overrides)]
    assert len(set(ids)) == len(ids) == 18 * 16
    assert workspace.sql("FROM pairs WHERE chosen_id LIKE '%/r3-previous-%'", overrides)


def test_rounds_resume_in_the_middle_of_one_and_more_can_follow(
    workspace, monkeypatch, tmp_path, capsys
):
    overrides = MDPO | {"rounds": {"count": 2, "tasks": "same"}, "train.checkpoint_minutes": 0}
    overrides["train.micro_batch_tokens"] = 10_000
    steps = workspace.run("train", overrides | {"rounds": 1}).manifest.counts["steps"]
    workspace.take_calls()
    interrupt_at(monkeypatch, ObjectiveTrainer, steps)
    with pytest.raises(KeyboardInterrupt):
        workspace.run("train", overrides)
    assert {call["id"].partition("/")[2][:2] for call in workspace.take_calls()} == {"r2"}
    entries = workspace.project(overrides).status("train")
    assert [(e.stage, e.round) for e in entries if e.state != "done"] == [("train", 2)]
    resumed = workspace.run("train", overrides)
    assert "resuming from checkpoint" in capsys.readouterr().err
    assert workspace.take_calls() == []
    workspace.store = tmp_path / "uninterrupted"
    assert_close(weights_of(resumed), weights_of(workspace.run("train", overrides)), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rounds": 16}, "15 training task.* cannot fill 16 disjoint rounds"),
        (
            {"rounds": 2, "sample.sampler": {"kind": "server", "base_url": "http://127.0.0.1:1"}},
            "must load each round's model",
        ),
    ],
)
def test_rounds_that_cannot_run_are_refused(workspace, overrides, message):
    with pytest.raises(BadInputError, match=message):
        workspace.run(overrides=overrides)


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_on_policy_rounds_sample_the_weights_being_trained_and_load_them_once(
    workspace, model_folder, monkeypatch, lora
):
    loads, load = [], loading._load_base
    monkeypatch.setattr(loading, "_load_base", lambda *a: loads.append(1) or load(*a))
    overrides = ONE_STEP_A_ROUND | {"train.lora": lora, "sample.sampler": "transformers"}
    three = workspace.run("train", overrides)
    assert len(loads) == (2 if lora else 1)  # an adapter is merged into a fresh copy at the end
    assert three.manifest.details["engines_started"] == 1
    two = workspace.run("train", overrides | {"rounds.count": 2})
    assert largest_gap(three, 3, two.path) < 1e-3
    assert largest_gap(three, 3, model_folder) > 0.1
    first, _, last = three.manifest.details["rounds"]
    assert last["kept"] > first["kept"] > 0 and last["tokens"] < first["tokens"]


def test_on_policy_rounds_account_for_every_rollout_and_log_their_figures(workspace):
    overrides = ON_POLICY | {"sample.sampler.skill": 0.2, "train.validate_every": 2}
    workspace.run("evaluate", overrides)
    assert list(workspace.states(overrides)) == ["tasks", "train", "evaluate"]
    [trained] = of_stage(workspace, "train", overrides)
    counts = trained.manifest.counts
    assert counts["rows"] + counts["dropped_unsolved"] == 15 * 4
    rates = workspace.sql(
        """SELECT round, avg((end_reason = 'solved')::INT) AS value FROM trajectories
        JOIN tasks USING (task_id) WHERE split = 'train' GROUP BY 1 ORDER BY 1""",
        overrides,
    )
    query = "SELECT round, value FROM training_log WHERE metric = 'sample/{}' ORDER BY 1"
    assert workspace.sql(query.format("solved"), overrides) == rates
    assert [r["round"] for r in workspace.sql(query.format("validation_solved"), overrides)] == [
        1,
        3,
    ]
    steps = sum(math.ceil(one["kept"] / 8) for one in trained.manifest.details["rounds"])
    assert len(logged(trained, "loss")) == steps < 9
    with pytest.raises(BadInputError, match="on_policy_sft has no sample stage"):
        workspace.run("sample", overrides)


def test_a_round_that_keeps_nothing_makes_no_update(workspace):
    overrides = ON_POLICY | {"sample.sampler.skill": 0, "train.weight_decay": 0.5}
    with pytest.raises(BadInputError, match="no round kept a trajectory"):
        workspace.run("train", overrides)
    trained = workspace.run("train", overrides | {"train.allow_no_signal": True})
    assert torch.equal(weights_of(trained)["lm_head.weight"], tiny_model().lm_head.weight)


@pytest.mark.parametrize("minutes", [0, 99], ids=["from a checkpoint", "from the start"])
def test_the_loop_resumes_mid_round_and_samples_nothing_twice(
    workspace, monkeypatch, tmp_path, capsys, minutes
):
    overrides = ON_POLICY | {"train.checkpoint_minutes": minutes, "train.micro_batch_tokens": 9999}
    interrupt_at(monkeypatch, ObjectiveTrainer, 4)
    with pytest.raises(KeyboardInterrupt):
        workspace.run("train", overrides)
    before = workspace.take_calls()
    assert any("/r2-" in call["id"] for call in before)
    resumed = workspace.run("train", overrides)
    assert ("resuming from checkpoint" in capsys.readouterr().err) == (minutes == 0)
    assert {call["id"].partition("/")[2][:2] for call in workspace.take_calls()} == {"r3"}
    workspace.store = tmp_path / "uninterrupted"
    whole = workspace.run("train", overrides)
    assert resumed.manifest.counts == whole.manifest.counts
    assert logged(resumed, "loss") == logged(whole, "loss")
    assert_close(weights_of(resumed), weights_of(whole), atol=0, rtol=0)


def test_failed_scores_stop_the_loop_and_are_never_trained_on(workspace):
    overrides = ON_POLICY | {"score.scorers.correct": "support.scripted:FailsOnFives"}
    with pytest.raises(DriftlineError, match=r"trajectories, first with: .*the judge is down"):
        workspace.run("train", overrides)
    overrides["score.max_failure_rate"] = 1
    counts = workspace.run("train", overrides).manifest.counts
    failed = workspace.sql(
        """SELECT DISTINCT trajectory_id FROM scores JOIN trajectories USING (trajectory_id)
        JOIN tasks USING (task_id) WHERE value IS NULL AND split = 'train'""",
        overrides,
    )
    assert counts["dropped_failed_score"] == len(failed) > 0


def test_the_loop_warns_of_rows_that_are_too_long(workspace):
    manifest = workspace.run("train", ON_POLICY | {"train.max_length": 100}).manifest
    assert f"Left out {manifest.counts['dropped_too_long']} row(s)" in manifest.warnings[0]
