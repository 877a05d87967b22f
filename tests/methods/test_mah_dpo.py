"""One head for each objective: which pairs train which, and what is saved."""

import math

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from driftline import BadInputError
from support.models import save_tiny
from support.scripted import cued
from support.whole_way import train_and_read

SCORERS = {name: {"kind": "regex", "pattern": name} for name in "ab"}
SETTINGS = {"score.scorers": SCORERS, "sample.environment": "single", "train.method": "mah_dpo"}


def test_each_head_learns_its_own_objective_and_their_mix_is_saved(workspace, tmp_path):
    workspace.write_tasks([{"question": question, "answer": "-"} for question in "WXYZ"])
    tied = save_tiny(tmp_path / "tied", tie_word_embeddings=True)
    # The objectives disagree on three tasks, and only `a` ranks the fourth's replies.
    settings = SETTINGS | cued(("Z", ["a", "c"]), ("", ["a", "b"])) | {"policy.model": str(tied)}
    settings |= {"tasks.holdout": 0, "tasks.validation": 0, "sample.per_task": 2}
    settings |= {"train.mix": {"a": 3, "b": 1}, "train.epochs": 8, "train.beta": 1}
    model, _, _ = train_and_read(workspace, settings)
    counts = workspace.sql("SELECT objective, count(*) FROM pairs GROUP BY 1 ORDER BY 1", settings)
    assert [tuple(row.values()) for row in counts] == [("a", 4), ("b", 3)]
    project = workspace.project(settings)
    records = project.settled().dataset.records(project.steps("train")[-1].job.inputs).collect()
    assert sorted(set(records.select("head", "weight").rows())) == [(0, 7 / 8), (1, 7 / 6)]
    query = "SELECT value FROM training_log WHERE metric = 'loss' ORDER BY step"
    first, *_, last = (row["value"] for row in workspace.sql(query, settings))
    assert first == pytest.approx(math.log(2), abs=0.02)
    assert last < 0.3  # with one head, six of the seven pairs cancel, and hold it above 0.6

    heads = load_file(model.path / "heads" / "heads.safetensors")
    saved = AutoModelForCausalLM.from_pretrained(model.path)
    assert torch.allclose(saved.lm_head.weight, 0.75 * heads["a"] + 0.25 * heads["b"], atol=1e-6)
    assert not torch.allclose(saved.lm_head.weight, saved.get_input_embeddings().weight, atol=0.01)

    later = {
        "tasks": None,
        "trajectories": "test@1",
        "train.method": "mah_dpo",
        "train.max_steps": 1,
    }
    again = workspace.run("train", later).manifest
    assert "heads/heads.safetensors" in again.files
    assert not any("cancel" in warning for warning in again.warnings)
    one_head = workspace.run("train", later | {"train.method": "mdpo"}).manifest
    assert any(warning.startswith("6 pairs are ranked the other") for warning in one_head.warnings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"score.scorers": {"a": "math"}}, "needs two or more"),
        ({"pair.objectives": ["a", "c"]}, "no reward named 'c'"),
        ({"train.mix": {"c": 1}}, "no objective named 'c'"),
        ({"train.mix": {"a": 0}}, "a weight above 0"),
        ({"train.lora": {}}, "whole output heads"),
        ({"pair.rule": "random"}, "Choose `by_objective`"),
        ({"train.method": "mdpo", "pair.objectives": ["a", "b"]}, "only the rules by_objective"),
    ],
)
def test_settings_that_cannot_work_are_refused(workspace, settings, message):
    with pytest.raises(BadInputError, match=message):
        workspace.project(SETTINGS | settings)
