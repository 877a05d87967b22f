"""Kills, a full disk and a second run. Whatever happens, the result is that of a quiet run."""

import json
import random
import signal
import subprocess
import sys
import time

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import driftline
from driftline.stages import STAGES
from driftline.store.schemas import SCHEMAS
from support.killing import Moment, start_run
from support.logs import dialogue
from support.sandboxes import needs_bubblewrap
from support.workspace import TESTS, Workspace

pytestmark = pytest.mark.slow

QUICK = {
    "sample.environment.verifier": "exact",  # `math` takes seconds to start
    "sample.tasks_per_shard": 2,
    "train.checkpoint_minutes": 0,
    "evaluate.greedy": False,
    "tasks.holdout": 0.4,
}
IMPORT = {
    "tasks": None,
    "trajectories": {"source": "logs.jsonl", "validation": 0},
    "train": {"max_steps": 1, "precision": "float32"},
}
# For each stage's folder: the number of kills, and over how many file operations they are spread.
# Training writes its first checkpoint after 50 to 90 of them, and another every 40 to 90.
KILLS = {
    "drift": (
        QUICK | {"train.epochs": 2},
        {
            "tasks": (3, 15),
            "sample": (5, 30),
            "score": (4, 30),
            "weigh": (3, 12),
            "train": (5, 150),
            "attempts": (3, 20),
            "evaluate": (3, 8),
            "release": (2, 30),
        },
    ),
    "mkto": (
        QUICK | {"train.method": "mkto", "train.batch_size": 2},
        {"pair": (3, 12), "reference": (3, 8), "train": (3, 180)},
    ),
    "on_policy_sft": (QUICK | {"train.method": "on_policy_sft", "rounds": 3}, {"train": (4, 200)}),
    "awr": (
        QUICK | {"train.method": "awr", "train.max_steps": 1, "curriculum.pilot": 4},
        {"curriculum": (3, 12), "credit": (3, 12)},
    ),
    "nft": (QUICK | {"train.method": "nft", "train.max_steps": 1}, {"group": (3, 12)}),
    "rc_grpo": (
        QUICK | {"train.method": "sft", "train.max_steps": 1, "rewrite": "rc_grpo"},
        {"rewrite": (3, 12)},
    ),
    "logs": (IMPORT | {"filter.personal_data": "redact"}, {"filter": (4, 30), "tokenize": (3, 12)}),
}


def finished_shards(store):
    """A shard counts once all of its tables are there, and `trajectories` is written last."""
    patterns = ("*/*/trajectories", "*/*/scores", "*/*/reference_logprobs")
    shards = (s for p in patterns for s in store.glob(f"{p}/*.parquet") if "release" not in s.parts)
    return {shard: (shard.stat().st_ino, shard.stat().st_mtime_ns) for shard in shards}


def checkpoints(store):
    marks = store.glob("train/*/scratch/checkpoint-*/whole")
    return {int(mark.parent.name.split("-")[1]): mark.stat().st_mtime_ns for mark in marks}


def assert_same_results(workspace, quiet, settings):
    models = [place.release(None, settings, model=True) for place in (workspace, quiet)]
    assert_close(*(load_file(m.path / "model.safetensors") for m in models), atol=0, rtol=0)
    artifacts = quiet.project(settings).artifacts()
    tables = [table for table in SCHEMAS if any(a.shards(table) for a in artifacts)]
    assert {"trajectories", "scores", "training_log"} <= set(tables)
    for table in tables:
        query = f"FROM {table} ORDER BY ALL"
        assert workspace.sql(query, settings) == quiet.sql(query, settings), table
    assert not driftline.verify(store=workspace.store).damage


def test_no_stage_of_the_product_is_spared_the_kills():
    assert set(STAGES) - {stage for _, plan in KILLS.values() for stage in plan} == set()


@pytest.mark.parametrize("name", KILLS)
def test_kills_at_random_moments_lose_nothing_and_repeat_no_shard(
    workspace, tmp_path, model_folder, name
):
    (settings, plan), draw = KILLS[name], random.Random(name)
    quiet, finished, earlier = Workspace(tmp_path / "quiet", model_folder), {}, {}
    logs = [
        {"task_id": n // 2, "messages": dialogue(f"{n // 2}?", "!" * (1 + n % 2)), "reward": n % 2}
        for n in range(600)
    ]
    for place in (workspace, quiet):
        place.write_tasks(logs, "logs.jsonl")
    has_resumed = False
    for stage, (kills, operations) in plan.items():
        for number in range(kills):  # one in each equal part, so that some come late
            count = 1 + int((number + draw.random()) * operations / kills)
            delay = draw.choice([0, draw.uniform(0, 0.03)])
            process = start_run(workspace, settings, Moment(workspace.store / stage, count, delay))
            process.join()
            assert process.exitcode == -signal.SIGKILL
            saved = checkpoints(workspace.store)
            written = saved.items() - earlier.items()
            assert all(step > max(earlier, default=0) for step, _ in written)
            has_resumed |= bool(earlier and written)
            earlier = saved
            assert finished.items() <= (finished := finished_shards(workspace.store)).items()
    assert has_resumed or "train" not in plan, "no killed run went on from a checkpoint"
    assert finished, "no kill left a shard to keep"
    assert_same_results(workspace, quiet, settings)
    assert finished.items() <= finished_shards(workspace.store).items()
    assert not list(workspace.store.glob("*/*/**/.*.tmp"))


def test_the_command_itself_resumes_after_a_kill_in_training(workspace, tmp_path, model_folder):
    settings = QUICK | {"train.epochs": 6}
    arguments = [f"--set={key}={value}" for key, value in settings.items()]
    workspace.run("weigh", settings)
    with workspace.start("run", "--until=train", *arguments) as process:
        while not any(workspace.store.glob("train/*/scratch/checkpoint-3")):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        process.kill()
        process.communicate()
    assert workspace.states(settings)["train"] == "partial"
    assert "resuming from checkpoint" in workspace.cli("run", "--until=train", *arguments).stderr
    quiet = Workspace(tmp_path / "quiet", model_folder)
    assert workspace.cli("run", "--until=train", *arguments, "--store", quiet.store).returncode == 0
    assert len({place.run("train", settings).manifest.digest for place in (workspace, quiet)}) == 1


def test_a_cycle_that_is_killed_as_it_decides_promotes_once(workspace):
    settings = QUICK | {"retrain": {"min_gain": -1, "min_tasks": 1}}
    workspace.run("evaluate", settings)
    link, folder = workspace.store / "champions/test", workspace.store / "retrain"
    for count in range(2, 100, 2):
        (process := start_run(workspace, settings, Moment(folder, count, 0))).join()
        assert not link.is_symlink() or not driftline.verify(link).damage
        if process.exitcode != -signal.SIGKILL:
            break
    assert (process.exitcode, link.resolve().name) == (0, "test-model@1")
    log = (folder / "test/cycles.jsonl").read_text().splitlines()
    assert [json.loads(line)["outcome"] for line in log].count("promoted") == 1
    assert count > 6


def test_two_runs_at_once_sample_each_row_once(workspace, tmp_path, model_folder):
    settings = QUICK | {"sample.sampler.delay": 0.01}
    runs = [start_run(workspace, settings) for _ in range(2)]
    for run in runs:
        while run.is_alive():
            if workspace.store.exists():
                driftline.gc(store=workspace.store)
            run.join(0.2)
    assert [run.exitcode for run in runs] == [0, 0]
    quiet = Workspace(tmp_path / "quiet", model_folder)
    assert_same_results(workspace, quiet, settings)
    assert len(workspace.take_calls()) == len(quiet.take_calls()) > 0
    assert [release.name for release in workspace.store.glob("release/*@*")] == ["test-model@1"]


FILLING = """
import json, os, shutil, sys
from pathlib import Path
from driftline import DriftlineError
from driftline.api.arguments import in_store
from support.workspace import Workspace

place, settings = Workspace(Path(sys.argv[1]), sys.argv[2]), json.loads(sys.argv[3])
kept, place.store = place.store, Path(sys.argv[4], "store")
ballast, errors, room = place.store.with_name("ballast"), [], 4096
ballast.write_bytes(bytes(shutil.disk_usage(ballast.parent).free))
while True:
    try:
        with in_store(place.store):
            place.release(None, settings, model=True)
        break
    except DriftlineError as error:
        errors.append(str(error))
        os.truncate(ballast, ballast.stat().st_size - int(room))
        room *= 1.3
shutil.copytree(place.store, kept)
print(json.dumps(errors))
"""


@needs_bubblewrap
def test_a_full_disk_is_named_and_the_run_resumes_once_there_is_room(
    workspace, tmp_path, model_folder
):
    (disk := tmp_path / "disk").mkdir()
    small_disk = ["bwrap", "--dev-bind", "/", "/", "--size", str(2**24), "--tmpfs", disk]
    script = [
        sys.executable,
        "-c",
        FILLING,
        workspace.folder,
        model_folder,
        json.dumps(QUICK),
        disk,
    ]
    done = subprocess.run(
        [*small_disk, *script], cwd=TESTS, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-3000:]
    errors = json.loads(done.stdout.splitlines()[-1])
    assert len(errors) > 10
    assert all("free space" in error for error in errors), errors
    assert_same_results(workspace, Workspace(tmp_path / "quiet", model_folder), QUICK)
