"""Evaluating any model, lm-eval's benchmarks on a local task, and sweeps."""

import json
import re
import shutil

import numpy as np
import pytest
import yaml

import driftline
from driftline import BadInputError
from driftline.api.sweeping import Sweeper
from driftline.derive.significance import interval_over_seeds
from driftline.executor.worker import WorkerRequest
from driftline.recipe.loading import parse_grid
from support.models import save_guesser
from support.workspace import Workspace

QUIZ = """\
task: quiz
dataset_path: json
dataset_kwargs: {data_files: {test: quiz.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "{{question}}"
doc_to_choice: [a, b]
doc_to_target: "{{label}}"
target_delimiter: ""
metric_list: [{metric: acc}, {metric: mcc, aggregation: matthews_corrcoef, higher_is_better: true}]
"""


def test_any_model_is_evaluated_without_sampling_or_training(workspace, model_folder, tmp_path):
    other = shutil.copytree(model_folder, tmp_path / "other")
    (other / "notes.txt").write_text("Another model.")
    arguments = "--model", str(other), "--json", "--set", "evaluate.greedy=false"
    first = workspace.cli("evaluate", *arguments)
    assert json.loads(first.stdout)["evaluations"]["gain"]["tasks"] == 2
    assert not {"sample", "train"} & {folder.name for folder in workspace.store.iterdir()}
    assert workspace.take_calls()

    settings = {"evaluate.greedy": False}
    again = driftline.evaluate(workspace.recipe, other, overrides=settings, store=workspace.store)
    assert again.evaluation == json.loads(first.stdout) and again.model is None
    assert workspace.take_calls() == []
    assert len(workspace.sql("FROM evaluations", settings | {"evaluate.model": str(other)})) == 4

    run = workspace.run("evaluate", settings).manifest
    trained = workspace.project().artifacts("train")[-1].path
    workspace.take_calls()
    same = workspace.run("evaluate", settings | {"evaluate.model": str(trained)}).manifest
    assert same.details == run.details and workspace.take_calls() == []
    with pytest.raises(BadInputError, match="only evaluates"):
        workspace.run("sample", {"evaluate.model": str(other)})


@pytest.mark.slow
def test_benchmarks_show_what_training_broke_and_the_gate_holds_them(tmp_path):
    place = Workspace(tmp_path / "work", save_guesser(tmp_path / "guesser"))
    place.write_tasks([{"question": f"Case {n}", "answer": "a"} for n in range(100, 160)])
    (place.folder / "quiz.yaml").write_text(QUIZ)
    place.write_tasks([{"question": f"Case {n}", "label": 1} for n in range(20)], "quiz.jsonl")
    settings = {
        "sample": {"environment": {"max_turns": 1, "verifier": "exact"}, "max_tokens": 3},
        "train.learning_rate": 2e-3,
        "weigh.drop_unsolved": True,
        "evaluate": {"greedy": False, "benchmarks": [{"task": "quiz.yaml", "chat": True}]},
        "retrain": {"min_gain": -1, "min_tasks": 1, "max_benchmark_drop": {"quiz": 0.1}},
    }
    record = place.cycle(settings).run().record
    found = record["evaluation"]["benchmarks"]["quiz"]
    assert found["acc"]["trained"] == 0 < found["acc"]["reference"]
    assert found["acc"]["change"]["tasks"] == 20 and found["mcc"]["change"] is None
    assert ["retrain.max_benchmark_drop" in reason for reason in record["reasons"]] == [True]
    query = "SELECT avg(value) AS v FROM benchmarks WHERE metric = 'acc' AND model = 'reference'"
    assert place.sql(query, settings) == [{"v": found["acc"]["reference"]}]

    promoted = place.cycle(settings | {"retrain.max_benchmark_drop": 1}).run()
    assert len(list(place.store.glob("benchmark/*"))) == 2
    page = driftline.report(place.recipe, overrides=settings, store=place.store)
    assert all("quiz" in file.read_text() for file in (page, promoted.champion / "README.md"))

    place.write_tasks([{"question": "Case 1", "label": 0}], "quiz.jsonl")
    assert place.states(settings)["evaluate"] != "done"
    with pytest.raises(BadInputError, match=r"no metric 'ac'\. Did you mean 'acc'"):
        place.check(settings | {"evaluate.benchmarks.0.metric": "ac"})
    written_out = yaml.safe_load(QUIZ) | {"unsafe_code": True}
    with pytest.raises(BadInputError, match="quiz would run the model's code outside a sandbox"):
        place.check(settings | {"evaluate.benchmarks": [written_out]})


@pytest.mark.slow
def test_settings_amend_lm_evals_own_tasks_and_each_task_of_a_group(workspace, model_folder):
    sums = [{"question": f"{n}+1?", "answer": f"#### {n + 1}"} for n in range(3)]
    workspace.write_tasks(sums, "sums.jsonl")
    workspace.write_tasks([{"question": f"Case {n}", "label": 1} for n in range(5)], "quiz.jsonl")
    (workspace.folder / "quiz.yaml").write_text(QUIZ)
    (workspace.folder / "again.yaml").write_text("{include: quiz.yaml, task: again}")
    (workspace.folder / "both.yaml").write_text("{group: both, task: [quiz, again]}")
    mirrored = {
        "task": "gsm8k",
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {"train": "sums.jsonl", "test": "sums.jsonl"}},
        "num_fewshot": 0,
        "generation_kwargs": {"max_gen_toks": 2, "until": ["\n"]},
    }
    group = {"task": "both.yaml", "limit": 4, "metric": "acc", "doc_to_text": "Q: {{question}}"}
    settings = {"evaluate.benchmarks": [mirrored, group], "evaluate.model": str(model_folder)}
    workspace.run("evaluate", settings)
    query = """SELECT benchmark, task, metric, count(*) FROM benchmarks WHERE model = 'trained'
        GROUP BY ALL ORDER BY ALL"""
    assert [tuple(row.values()) for row in workspace.sql(query, settings)] == [
        ("both", "again", "acc", 4),
        ("both", "quiz", "acc", 4),
        ("gsm8k", "gsm8k", "exact_match,flexible-extract", 3),
        ("gsm8k", "gsm8k", "exact_match,strict-match", 3),
    ]
    workspace.write_tasks([{"question": "Case 1", "label": 0}], "quiz.jsonl")
    assert workspace.states(settings)["evaluate"] != "done"


def test_a_sweep_shares_one_sample_never_plays_the_holdout_and_resumes(workspace):
    def sweep(grid, seeds=2):
        return Sweeper(
            workspace.recipe, {}, workspace.store, seeds, dispatch=WorkerRequest.execute
        ).run(grid)

    workspace.write_tasks([{"question": "What is 50 + 3?", "answer": "53"}], "held.jsonl")
    workspace.recipe.write_text(workspace.recipe.read_text() + "evaluate: {tasks: held.jsonl}\n")
    grid = {"train.max_length": [2, 500]}
    best, failed = sweep(grid).results
    assert best.settings == {"train.max_length": 500} and len(best.by_seed) == 2
    assert 0 <= best.low <= best.mean <= best.high <= 1
    assert failed.mean is None and "No row is left" in failed.error
    assert len(list(workspace.store.glob("sample/*"))) == 1
    models = {file.read_bytes() for file in workspace.store.glob("train/*/model.safetensors")}
    assert len(models) == 2
    played = {call["id"].partition("/")[0] for call in workspace.take_calls()}
    splits = workspace.sql(
        "SELECT DISTINCT split FROM tasks WHERE task_id IN " + str(sorted(played))
    )
    assert sorted(row["split"] for row in splits) == ["train", "validation"]
    assert played <= {row["task_id"] for row in workspace.sql("FROM tasks")}

    driftline.gc(store=workspace.store)
    again = workspace.cli("sweep", "--grid", "train.max_length=500", "--seeds", "2", "--json")
    assert json.loads(again.stdout) == [
        {name: getattr(best, name) for name in ("settings", "seeds", "mean", "low", "high")}
    ]
    assert workspace.take_calls() == []
    page = driftline.report(workspace.recipe, store=workspace.store).read_text()
    assert "The latest sweep" in page and "train.max_length=500" in page


@pytest.mark.parametrize(
    ("grid", "problem"),
    [
        ({"seed": [1, 2]}, "--seeds its seed"),
        ({"evaluate.split": ["holdout"]}, "a grid varies training"),
        ({"sample.max_tokens": [4, 8]}, "cannot be compared"),
        ({"weigh.beta": [0.1, -1]}, "weigh.beta"),
        ({"weigh.beta": list(range(1, 400))}, "over the limit"),
    ],
)
def test_a_bad_grid_is_refused_before_any_work(workspace, grid, problem):
    with pytest.raises(BadInputError, match=re.escape(problem)):
        driftline.sweep(workspace.recipe, grid, store=workspace.store)
    assert workspace.take_calls() == []


def test_a_grid_reads_values_as_set_does():
    grid = parse_grid(["a.b=1e-5, 2", "c=drift,mdpo", "d=[1,2],{x: 1}", "e='x, y',null"])
    expected = [[1e-5, 2], ["drift", "mdpo"], [[1, 2], {"x": 1}], ["x, y", None]]
    assert list(grid.values()) == expected
    with pytest.raises(BadInputError, match="expected KEY=A,B"):
        parse_grid(["weigh.beta"])


@pytest.mark.parametrize("luck", [0, 0.05, 0.15])
def test_intervals_cover_the_truth_however_much_seeds_differ(luck):
    draw, covered = np.random.default_rng(0), 0
    for _ in range(300):
        chances = draw.uniform(0.3, 0.7, 200) + draw.normal(0, luck, (3, 1))
        found = interval_over_seeds((draw.random((3, 200)) < chances).astype(float))
        covered += found["low"] <= 0.5 <= found["high"]
    assert 0.9 <= covered / 300 < 1
