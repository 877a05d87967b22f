"""Nothing is paid for twice, and a key changes exactly when a result can."""

import json
import shutil
import threading

import pytest

from driftline import DriftlineError
from driftline.core.hashing import digest, seed_from
from driftline.store.jobs import Job, Store
from support.models import save_tiny
from support.workspace import Workspace, sums

VERIFIER = """
from pathlib import Path
from driftline import Verdict, Verifier

class Exact(Verifier):
    rubric: str = ""

    def verify(self, task, reply):
        with Path(__file__).with_suffix(".log").open("a") as log:
            print(task.task_id, file=log)
        return Verdict(float(reply == task.answer))
"""


def keys(workspace, overrides=None):
    return {entry.stage: entry.key for entry in workspace.project(overrides).status()}


def tables(workspace, overrides=None):
    names = ("trajectories", "turns", "scores", "weights")
    found = [workspace.sql(f"FROM {name} ORDER BY ALL", overrides) for name in names]
    assert all(found)  # empty tables would compare as equal
    return found


def tasks_of(calls):
    return {call["id"].partition("/")[0] for call in calls}


def test_the_encoding_of_keys_and_seeds_is_pinned(workspace):
    assert digest("a", {"y": 1, "x": [0.5, None]}) == "f21a076fa3ea1232c204fb5f"
    assert seed_from(0, "sample", "task", 1, 2) == 6453715413475460917
    assert keys(workspace)["tasks"] == "bb9d4c4cec25384ca1070dab"


def test_a_second_run_does_nothing(workspace):
    assert set(workspace.states().values()) == {"missing"}
    assert [stage for stage, key in keys(workspace).items() if key] == ["tasks"]
    workspace.run()
    assert set(workspace.states().values()) == {"done"}
    workspace.take_calls()
    before = {file: file.stat().st_mtime_ns for file in workspace.store.rglob("*")}
    workspace.run()
    assert workspace.take_calls() == []
    assert {file: file.stat().st_mtime_ns for file in workspace.store.rglob("*")} == before


def test_a_new_beta_samples_only_the_new_model(workspace):
    first = workspace.run()
    workspace.take_calls()
    workspace.run("train", {"weigh.beta": 0.5})
    assert workspace.take_calls() == []
    second = workspace.run("evaluate", {"weigh.beta": 0.5}).manifest.inputs
    same = {name for name, used in first.manifest.inputs.items() if second[name] == used}
    assert same == {"tasks", "evaluations/reference", "greedy_evaluations/reference"}


def test_each_setting_invalidates_its_own_stage_and_no_earlier_one(workspace):
    workspace.run()
    first_missing = {
        "tasks.system": ("Be brief.", "tasks"),
        "seed": (1, "sample"),
        "policy.template_args": ({"a": 1}, "sample"),
        "sample.top_p": (0.9, "sample"),
        "sample.sampler.skill": (0.5, "sample"),
        "sample.environment.verifier.extract": (["box"], "sample"),
        "score.scorers.correct.extract": (["box"], "score"),
        "weigh.gamma": (0.5, "weigh"),
        "train.learning_rate": (1e-3, "train"),
        "train.trl.adam_beta2": (0.9, "train"),
        "evaluate.per_task": (2, "evaluate"),
        "name": ("another", None),
        "sample.sampler.concurrency": (1, None),
        "score.scorers.correct.threads": (1, None),
        "train.micro_batch_tokens": (64, None),
        "train.trl.report_to": ("wandb", None),
    }
    for key, (value, expected) in first_missing.items():
        states = workspace.states({key: value})
        assert next((stage for stage in states if states[stage] != "done"), None) == expected, key


def test_the_built_in_samplers_share_a_key_unless_they_change_the_distribution(workspace):
    workspace.run("tasks")
    server = {"kind": "server", "base_url": "http://127.0.0.1:1"}
    exact = ["auto", "transformers", server, {"kind": "vllm", "tensor_parallel_size": 4}]
    lossy = {"kind": "vllm", "engine_args": {"quantization": "fp8"}}
    found = [keys(workspace, {"sample.sampler": sampler})["sample"] for sampler in (*exact, lossy)]
    assert len(set(found[:-1])) == 1
    assert found[-1] != found[0]


def test_files_count_by_their_contents_and_not_their_place(workspace, model_folder, tmp_path):
    workspace.run("sample")
    copy = shutil.copytree(model_folder, tmp_path / "copy")
    moved = Workspace(tmp_path / "elsewhere", copy)
    shutil.copytree(workspace.store, moved.store)
    assert moved.states()["sample"] == "done"
    save_tiny(copy, initializer_range=0.1)
    assert moved.states()["sample"] == "missing"


def test_a_plug_ins_settings_and_code_are_in_its_key_and_each_scorer_is_cached_alone(workspace):
    source = workspace.folder / "mine.py"
    source.write_text(VERIFIER)
    scorers = {"correct": "math", "mine": {"kind": "mine.py:Exact", "rubric": "a"}}
    overrides = {"score.scorers": scorers}
    workspace.run("weigh", overrides)

    def states():
        return [entry.state for entry in workspace.project(overrides).status("weigh")]

    assert states() == ["done"] * 5
    scorers["mine"]["rubric"] = "b"
    assert states() == ["done", "done", "done", "missing", "done"]
    scorers["mine"]["rubric"] = "a"
    source.write_text(VERIFIER.replace("==", "!="))
    assert states() == ["done", "done", "done", "missing", "done"]


def test_new_text_under_the_same_sample_key_is_scored_again(workspace):
    workspace.run("score")
    before = keys(workspace)
    manifest = workspace.store / "sample" / before["sample"] / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"digest": "other"}))
    assert keys(workspace)["sample"] == before["sample"]
    assert workspace.states()["score"] == "missing"


def test_only_new_and_changed_tasks_are_sampled_and_scored(workspace, tmp_path, model_folder):
    (workspace.folder / "mine.py").write_text(VERIFIER)
    scored = workspace.folder / "mine.log"
    overrides = {"score.scorers.correct": f"{workspace.folder}/mine.py:Exact", "tasks.holdout": 0}
    rows = [row | {"id": f"t{n}"} for n, row in enumerate(sums(23))]
    workspace.write_tasks(rows[:20])
    workspace.run("weigh", overrides)
    workspace.take_calls()
    scored.unlink()

    rows[5]["answer"] = "9"
    workspace.write_tasks(rows[1:])
    workspace.run("weigh", overrides)
    assert (
        tasks_of(workspace.take_calls())
        == set(scored.read_text().split())
        == {"t5", "t20", "t21", "t22"}
    )

    fresh = Workspace(tmp_path / "fresh", model_folder)
    fresh.write_tasks(rows[1:])
    fresh.run("weigh", overrides)
    assert tables(workspace, overrides) == tables(fresh, overrides)


def test_seeds_are_distinct_and_survive_resharding(workspace, tmp_path, model_folder):
    counts = workspace.run("weigh").manifest.counts
    calls = workspace.take_calls()
    assert len({call["seed"] for call in calls}) == len(calls) > counts["weighted"]
    other = Workspace(tmp_path / "other", model_folder)
    overrides = {"sample.tasks_per_shard": 7, "sample.sampler.concurrency": 1}
    other.run("weigh", overrides)
    assert tables(other, overrides) == tables(workspace)
    assert workspace.run("sample", overrides).manifest.counts["duplicates"] > 0
    assert workspace.take_calls() == []


def test_a_killed_run_resumes_with_every_row_once(workspace, tmp_path, model_folder):
    overrides = {"sample.tasks_per_shard": 1}
    killed = workspace.cli(
        "run", "--set=sample.tasks_per_shard=1", "--set=sample.sampler.die_after=70"
    )
    assert killed.returncode == 1
    assert "run again to resume" in killed.stderr and "Traceback" not in killed.stderr
    assert workspace.states(overrides)["sample"] == "partial"

    folder = workspace.project(overrides).status()[1].path
    *whole, half = sorted((folder / "trajectories").glob("*.parquet"))
    half.write_bytes(half.read_bytes()[:100])
    (folder / "turns" / ".000019.parquet.1.tmp").write_text("half")
    before = [shard.stat().st_mtime_ns for shard in whole]
    workspace.take_calls()
    counts = workspace.run("sample", overrides).manifest.counts
    assert len(whole) >= 5
    assert [shard.stat().st_mtime_ns for shard in whole] == before
    assert len(tasks_of(workspace.take_calls())) == counts["trajectories"] / 4 - len(whole)
    assert not list(folder.rglob("*.tmp"))

    uninterrupted = Workspace(tmp_path / "other", model_folder)
    assert (
        workspace.run("weigh", overrides).manifest.key
        == uninterrupted.run("weigh", overrides).manifest.key
    )
    assert tables(workspace, overrides) == tables(uninterrupted, overrides)


def test_nothing_is_built_on_a_damaged_artifact_and_the_advice_works(workspace):
    sample = workspace.run("sample")
    shard = sample.shards("turns")[0]
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(DriftlineError, match=f"{shard.name} has .* bytes, and was written with"):
        workspace.run("score")
    shard.unlink()
    (sample.path / "manifest.json").unlink()
    workspace.take_calls()
    assert workspace.run("sample").manifest.digest == sample.manifest.digest
    assert len(tasks_of(workspace.take_calls())) == 4


def test_two_runs_at_once_build_an_artifact_once(tmp_path):
    builds, together = [], threading.Barrier(4)
    job = Job("tasks", 1, {}, lambda draft: (builds.append(1), draft.write_shard(0, {"tasks": []})))
    threads = [
        threading.Thread(target=lambda: (together.wait(), Store(tmp_path).build(job)))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert builds == [1]
    assert Store(tmp_path).find(job)
