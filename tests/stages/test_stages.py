"""The weigh, train and evaluate stages, from a recipe."""

import math

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import driftline
from driftline import DriftlineError
from driftline.core.records import replay
from driftline.store.rows import stream_groups
from driftline.training.trainers import ObjectiveTrainer
from support.models import reference_logprobs, save_adapter, save_tiny, tiny_model
from support.training import logged
from support.workspace import flip_a_bit

PROBE = [1, 2, 3, 4, 5]


def weights_of(artifact):
    return load_file(artifact.path / "model.safetensors")


def test_stored_weights_follow_from_the_stored_dialogues(workspace):
    workspace.run("weigh")
    rows = workspace.sql("FROM trajectories JOIN weights USING (trajectory_id, task_id)")
    for row in rows:
        answers = [message["content"] for message in row["messages"][1::2]]
        success = 0.9 ** (len(answers) - 1) * (row["end_reason"] == "solved")
        assert row["total_return"] == pytest.approx(
            success - 0.5 * (1 - len(set(answers)) / len(answers))
        )
        tilts = [math.exp(r["total_return"] / 0.1) for r in rows if r["task_id"] == row["task_id"]]
        assert row["weight"] == pytest.approx(math.exp(row["total_return"] / 0.1) * 4 / sum(tilts))
    assert len(workspace.sql("FROM scores WHERE turn IS NULL")) == len(rows) == 72


def test_beta_auto_reaches_its_target_on_the_training_split(workspace):
    overrides = {"weigh.beta": "auto", "weigh.target_ess": 0.8}
    details = workspace.run("weigh", overrides).manifest.details
    query = """SELECT sum(weight)^2 / sum(weight^2) AS size, count(*) AS n
        FROM weights JOIN tasks USING (task_id)"""
    [row] = workspace.sql(f"{query} WHERE split = 'train'", overrides)
    assert row["size"] == pytest.approx(0.8 * row["n"], rel=1e-4)
    assert details["effective_sample_size"] == pytest.approx(row["size"])


def test_tasks_that_nobody_solves_are_reported_and_can_be_dropped(workspace):
    overrides = {"sample.sampler.skill": 0.08, "tasks.validation": 0}
    kept = workspace.run("weigh", overrides).manifest
    unsolved = workspace.sql(
        "SELECT task_id FROM trajectories GROUP BY 1 HAVING bool_and(end_reason != 'solved')",
        overrides,
    )
    assert kept.details["never_solved_share"] == pytest.approx(len(unsolved) / 18)
    counts = workspace.run("weigh", overrides | {"weigh.drop_unsolved": True}).manifest.counts
    assert counts == {"weighted": 72 - 4 * len(unsolved), "dropped_never_solved": 4 * len(unsolved)}


def test_every_weighted_row_is_trained_on_or_counted(workspace):
    overrides = {"train.max_length": 100}
    counts = workspace.run("train", overrides).manifest.counts
    assert counts["dropped_too_long"] == len(
        workspace.sql("FROM trajectories WHERE n_turns = 3", overrides)
    )
    parts = ("rows", "validation_rows", "dropped_too_long", "dropped_thinned")
    assert sum(counts.get(part, 0) for part in parts) == 72
    assert (
        len(workspace.sql("FROM dropped", overrides))
        == 72 - counts["rows"] - counts["validation_rows"]
    )


@pytest.mark.parametrize("architecture", ["qwen3", "delta_rule", "alibi"])
def test_training_lowers_the_loss_and_saves_a_plain_model(workspace, tmp_path, architecture):
    overrides = {
        "policy.model": str(save_tiny(tmp_path / "m", architecture)),
        "train.validate_every": 1,
    }
    trained = workspace.run("train", overrides)
    losses = logged(trained, "eval_loss")
    assert losses[8] < 0.7 * losses[1]
    assert trained.manifest.details["forward"] == ("padded" if architecture == "alibi" else "tree")
    model = AutoModelForCausalLM.from_pretrained(trained.path)
    assert model.config.use_cache
    assert not torch.equal(model.lm_head.weight, tiny_model(architecture).lm_head.weight)
    assert AutoTokenizer.from_pretrained(trained.path).chat_template
    assert not (trained.path / "scratch").exists()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_lora_gives_an_adapter_and_the_same_model_merged(workspace, precision):
    overrides = {
        "train.lora.rank": 4,
        "train.precision": precision,
        "train.gradient_checkpointing": True,
    }
    trained = workspace.run("train", overrides)
    merged = reference_logprobs(AutoModelForCausalLM.from_pretrained(trained.path), PROBE)
    adapted = reference_logprobs(
        PeftModel.from_pretrained(tiny_model(), trained.path / "adapter"), PROBE
    )
    assert_close(merged, adapted, atol=1e-4, rtol=0)
    assert not torch.allclose(merged, reference_logprobs(tiny_model(), PROBE), atol=0.01)
    assert torch.equal(weights_of(trained)["lm_head.weight"], tiny_model().lm_head.weight)


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_training_starts_from_the_policys_adapter_and_not_the_bare_base(workspace, tmp_path, lora):
    adapted = save_adapter(tiny_model(), tmp_path / "adapter")
    overrides = {
        "policy.adapter": str(tmp_path / "adapter"),
        "train.learning_rate": 1e-9,
        "train.lora": lora,
    }
    model = AutoModelForCausalLM.from_pretrained(workspace.run("train", overrides).path)
    assert_close(
        reference_logprobs(model, PROBE), reference_logprobs(adapted, PROBE), atol=1e-4, rtol=0
    )


def test_keep_best_saves_the_checkpoint_with_the_lowest_validation_loss(workspace):
    # The rate climbs all the way, so that training first helps and then does harm.
    settings = {
        "learning_rate": 1.0,
        "warmup": 0.99,
        "validate_every": 1,
        "epochs": 3,
        "keep_best": True,
    }
    best = workspace.run("train", {f"train.{name}": value for name, value in settings.items()})
    losses = logged(best, "eval_loss")
    step = min(losses, key=losses.get)
    assert best.manifest.details["kept_step"] == step < max(losses)

    model = AutoModelForCausalLM.from_pretrained(best.path)
    rows = workspace.sql("FROM weights JOIN tasks USING (task_id) WHERE split = 'validation'")
    turns = {t.trajectory_id: t.turns for g in stream_groups(workspace.run("sample")) for t in g}
    total = 0
    for row in rows:
        own = turns[row["trajectory_id"]]
        reply = reference_logprobs(model, replay(own).ids)[-len(own[-1].token_ids) :]
        total -= row["weight"] * reply.mean().item()
    assert total / len(rows) == pytest.approx(losses[step], rel=1e-4)


def test_a_generation_config_that_contradicts_itself_does_not_cost_the_model(workspace, tmp_path):
    config = save_tiny(tmp_path / "m") / "generation_config.json"
    config.write_text('{"temperature": 0.9, "top_p": 0.6, "eos_token_id": [259, 260]}')
    trained = workspace.run("train", {"policy.model": str(config.parent)})
    assert AutoModelForCausalLM.from_pretrained(trained.path).generation_config.eos_token_id == [
        259,
        260,
    ]


def test_a_loggers_files_stay_with_the_model(workspace):
    trained = workspace.run("train", {"train.trl.report_to": "tensorboard"})
    assert any(name.startswith("runs/") and "tfevents" in name for name in trained.manifest.files)


def test_a_model_that_has_lost_its_weights_is_not_reported_as_done(workspace):
    (workspace.run("train").path / "model.safetensors").unlink()
    with pytest.raises(DriftlineError, match=r"model\.safetensors is missing"):
        workspace.run("train")


def test_trls_own_arguments_are_passed_through(workspace):
    arguments = {"lr_scheduler_type": "linear", "logging_steps": 4}
    rates = logged(
        workspace.run("train", {"train.trl": arguments, "train.warmup": 0}), "learning_rate"
    )
    assert rates == pytest.approx({4: 0.01 * 5 / 8, 8: 0.01 * 1 / 8})


@pytest.mark.parametrize(
    ("lora", "stop"), [(None, 8), ({"rank": 4}, 2)], ids=["between_epochs", "lora_mid_epoch"]
)
def test_training_resumes_from_its_last_whole_checkpoint(
    workspace, monkeypatch, tmp_path, lora, stop
):
    overrides = {"train.checkpoint_minutes": 0, "train.lora": lora, "train.epochs": 2}
    steps, real_step = [], ObjectiveTrainer.training_step

    def step_that_fails_once(self, *arguments):
        steps.append(self.state.global_step)
        if steps == list(range(stop + 1)):
            raise KeyboardInterrupt
        return real_step(self, *arguments)

    monkeypatch.setattr(ObjectiveTrainer, "training_step", step_that_fails_once)
    with pytest.raises(KeyboardInterrupt):
        workspace.run("train", overrides)
    entry = workspace.project(overrides).status("train")[-1]
    assert entry.state == "partial"
    (entry.path / "scratch" / f"checkpoint-{stop + 2}").mkdir()
    resumed = workspace.run("train", overrides)
    assert steps == [*range(stop + 1), *range(stop, 16)]
    workspace.store = tmp_path / "uninterrupted"
    whole = workspace.run("train", overrides)
    assert_close(weights_of(resumed), weights_of(whole), atol=0, rtol=0)
    assert list(logged(resumed, "eval_loss")) == list(logged(whole, "eval_loss")) == [8, 16]


@pytest.mark.parametrize("keep_best", [False, True])
def test_a_damaged_checkpoint_is_never_resumed_from(workspace, monkeypatch, tmp_path, keep_best):
    overrides = {"train.checkpoint_minutes": 0, "train.keep_best": keep_best}
    overrides |= {"train.validate_every": 1, "train.learning_rate": 1.0}
    real_step = ObjectiveTrainer.training_step

    def interrupted(self, *arguments):
        if self.state.global_step == 6:
            raise KeyboardInterrupt
        return real_step(self, *arguments)

    monkeypatch.setattr(ObjectiveTrainer, "training_step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        workspace.run("train", overrides)
    monkeypatch.undo()
    older, newer = sorted(workspace.store.glob("train/*/scratch/checkpoint-*"))
    assert keep_best == (older.name != "checkpoint-5")  # the best one is kept instead
    flip_a_bit((older if keep_best else newer) / "model.safetensors")
    resumed = workspace.run("train", overrides).manifest
    workspace.store = tmp_path / "uninterrupted"
    assert resumed.digest == workspace.run("train", overrides).manifest.digest


def test_a_loss_that_is_not_finite_saves_no_model(workspace):
    overrides = {"train.learning_rate": 1e30}
    with pytest.raises(DriftlineError, match="no model is saved"):
        workspace.run("train", overrides)
    assert workspace.states(overrides)["train"] != "done"


def test_evaluations_hold_both_models_on_the_holdout_alone(workspace):
    overrides = {"evaluate.per_task": 3, "evaluate.environment.max_turns": 2}
    details = workspace.run("evaluate", overrides).manifest.details
    query = """SELECT model, split, count(*) AS n, max(turns_used), avg(solved::INT) AS rate
        FROM {} JOIN tasks USING (task_id) GROUP BY ALL ORDER BY ALL"""
    rows = workspace.sql(query.format("evaluations"), overrides)
    assert [tuple(row.values())[:4] for row in rows] == [
        ("reference", "holdout", 6, 2),
        ("trained", "holdout", 6, 2),
    ]
    assert details["evaluations"]["trained"]["solved_by_turn"][-1] == pytest.approx(rows[1]["rate"])
    assert [row["n"] for row in workspace.sql(query.format("greedy_evaluations"), overrides)] == [
        2,
        2,
    ]
    assert (
        workspace.sql("FROM trajectories JOIN tasks USING (task_id) WHERE split = 'holdout'") == []
    )


def test_tuning_on_validation_tasks_never_touches_the_holdout(workspace):
    overrides = {"evaluate.split": "validation", "evaluate.greedy": False}
    assert list(workspace.run("evaluate", overrides).manifest.details) == ["validation_evaluations"]
    holdout = {row["task_id"] for row in workspace.sql("FROM tasks WHERE split = 'holdout'")}
    sampled = {call["id"].partition("/")[0] for call in workspace.take_calls()}
    assert holdout and sampled == {row["task_id"] for row in workspace.sql("FROM tasks")} - holdout


def test_the_trained_model_is_the_one_that_is_evaluated(workspace):
    overrides = {"evaluate.sampler": "transformers", "train.epochs": 4}
    greedy = workspace.run("evaluate", overrides).manifest.details["greedy_evaluations"]
    assert (greedy["reference"]["cut_off"], greedy["trained"]["cut_off"]) == (1, 0)


def test_show_marks_the_last_turn_and_gives_its_scores_and_weight(workspace):
    overrides = {"sample.sampler.layout": "\x1b[b]{}"}
    workspace.run("weigh", overrides)
    shown = driftline.show(workspace.recipe, overrides=overrides, store=workspace.store)
    [row] = [
        r
        for r in workspace.sql("FROM trajectories JOIN weights USING (trajectory_id)", overrides)
        if r["trajectory_id"] == shown.trajectory_id
    ]
    reply = row["messages"][-1]["content"]
    assert row["n_turns"] > 1
    assert [span.text for span in shown.spans if span.trained] == [reply + "<|im_end|>"]
    assert f"⟦\\x1b{reply[1:]}<|im_end|>⟧" in str(shown)
    assert f"weight {row['weight']:.4g}" in str(shown)
    assert "score correct, turn 1: 0 (ok" in str(shown)
    assert "\x1b" not in str(shown)
