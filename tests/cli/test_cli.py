"""The command as users run it: real processes, exit statuses and streams."""

import json
import signal
import subprocess
import time
import tomllib
from pathlib import Path

import psutil
import pytest

import driftline
from driftline.cli.output import distinct
from driftline.stages import STAGES
from support.processes import survivors
from support.workspace import command

ROOT = Path(__file__).parents[2]


def test_version_prints_that_of_the_project_and_needs_no_verb(tmp_path):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    result = command("--version", folder=tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (0, f"driftline {version}\n", "")


def test_a_run_from_tasks_to_evaluation(workspace):
    run = workspace.cli("run")
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith("2 holdout tasks, temperature 1")
    assert all(
        text in run.stdout for text in ("solved by turn 3", "greedy", "cut off", "95% interval")
    )
    assert "effective sample size" in run.stderr

    status = json.loads(workspace.cli("status", "--json").stdout)
    assert [list(entry) for entry in status] == [["stage", "state", "key", "path"]] * 6
    assert {entry["state"] for entry in status} == {"done"}
    assert run.stdout.splitlines()[-1] == f"model: {status[4]['path']}"

    query = "SELECT sum(n_turns) AS n, 1 AS n, first(messages)[1].role AS role FROM trajectories"
    rows = json.loads(workspace.cli("sql", query, "--format", "json").stdout)
    assert rows == [{"n": len(workspace.sql("FROM turns")), "n_1": 1, "role": "user"}]
    assert "⟧" in workspace.cli("show").stdout


def test_light_verbs_import_no_torch(workspace):
    workspace.run()
    for verb, *arguments in (["status"], ["run"], ["status", "--help"], ["sql", "FROM weights"]):
        result = workspace.cli(verb, *arguments, python=["-X", "importtime"])
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert result.returncode == 0
        assert "typer" in imported
        assert imported.isdisjoint({"torch", "transformers", "datasets", "sympy", "openai"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--set", "weigh.betta=1"], "Did you mean 'beta'?"),
        (["run", "--until", "trian"], "Did you mean 'train'?"),
        (["check", "--set", "policy.max_context=8"], "leaves no room"),
        (["sql", "FROM weights"], "Tables so far: none"),
        (["show"], "Nothing has been sampled"),
        (["status", "--store", "tasks.jsonl"], "is a file"),
    ],
)
def test_bad_input_exits_2_with_a_message_and_no_traceback(workspace, arguments, message):
    result = workspace.cli(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("verb", "stop"),
    [("run", signal.SIGINT), ("retrain", signal.SIGTERM), ("run", signal.SIGKILL)],
)
def test_stopping_the_command_leaves_no_process_behind(workspace, verb, stop):
    with workspace.start(verb, "--set", "sample.sampler.delay=600") as process:
        while not workspace.log.exists():
            assert process.poll() is None
            time.sleep(0.05)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(stop)
        try:
            _, stderr = process.communicate(timeout=120)  # the pipe closes with the last child
        finally:
            process.kill()
    assert children and survivors(children) == []
    assert process.returncode != 0
    assert "Traceback" not in stderr
    if verb == "retrain":
        assert "A signal stopped" in (workspace.store / "retrain/test/cycles.jsonl").read_text()


def test_each_stage_has_a_make_target():
    # ARGS is given, or the inner make would inherit that of `make test ARGS=...`.
    settings = ["RECIPE=my recipe.yaml", "ARGS=--set seed=1"]
    for stage in STAGES:
        make = ["make", "--dry-run", stage, *settings]
        printed = subprocess.run(make, cwd=ROOT, capture_output=True, text=True, check=True).stdout
        assert f'driftline run "my recipe.yaml" --set seed=1 --until {stage}' in printed


def test_the_other_verbs_have_make_targets():
    for verb in ("release", "report", "retrain", "rollback"):
        make = ["make", "--dry-run", verb, "RECIPE=my recipe.yaml", "ARGS="]
        printed = subprocess.run(make, cwd=ROOT, capture_output=True, text=True, check=True)
        assert f'driftline {verb} "my recipe.yaml"' in printed.stdout


def test_every_public_name_resolves():
    assert [getattr(driftline, name).__name__ for name in driftline.__all__] == driftline.__all__


def test_a_repeated_column_takes_no_name_that_another_has():
    assert distinct(["a", "a", "a_1", "a"]) == ["a", "a_2", "a_1", "a_3"]
