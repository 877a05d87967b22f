"""A folder with a recipe, its tasks and a store, as a user would have."""

import json
import os
import subprocess
import sys
from pathlib import Path

import yaml

import driftline
from driftline.executor.plan import Project
from driftline.executor.runner import Runner
from driftline.executor.worker import WorkerRequest
from driftline.recipe.loading import RecipeText
from driftline.releases import making
from driftline.releases.retraining.cycle import Cycle

TESTS = Path(__file__).parents[1]
# For a new interpreter, so that it finds the tests' plug-ins, and starts sooner.
_PATH = [str(TESTS), str(TESTS / "startup"), os.getenv("PYTHONPATH")]
WITH_TESTS = {"PYTHONPATH": os.pathsep.join(filter(None, _PATH))}


def sums(count):
    return [{"question": f"What is {n} + 3?", "answer": str(n + 3)} for n in range(count)]


def flip_a_bit(file):
    """As a disk does: the size and the time of modification stay."""
    stat, stored = file.stat(), bytearray(file.read_bytes())
    stored[len(stored) // 4] ^= 1
    file.write_bytes(stored)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def command(*arguments, folder, **variables):
    return subprocess.run(
        [sys.executable, "-m", "driftline", *map(str, arguments)],
        cwd=folder,
        env=os.environ | WITH_TESTS | variables,
        capture_output=True,
        text=True,
        check=False,
    )


class Workspace:
    def __init__(self, folder, model):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.recipe, self.store, self.log = folder / "r.yaml", folder / "store", folder / "calls"
        self.write_tasks(sums(20))
        sampler = {"kind": "support.scripted:Solver", "log": str(self.log)}
        settings = {
            "name": "test",
            "policy": {"model": str(model)},
            "tasks": {"source": "tasks.jsonl", "holdout": 0.2, "validation": 0.2},
            "sample": {"sampler": sampler, "per_task": 4, "max_tokens": 8, "tasks_per_shard": 4},
            "train": {"learning_rate": 1e-2, "batch_size": 8, "precision": "float32"},
        }
        self.recipe.write_text(yaml.safe_dump(settings))

    def write_tasks(self, rows, name="tasks.jsonl"):
        (self.folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    def project(self, overrides=None):
        return Project(RecipeText.read(self.recipe, overrides or {}), self.store)

    def run(self, until="evaluate", overrides=None):
        """Runs in this process, to spare importing torch again. Returns the last artifact."""
        project = self.project(overrides)
        Runner(project, WorkerRequest.execute).run(until)
        return project.artifacts(until)[-1]

    def check(self, overrides=None):
        return Runner(self.project(overrides), WorkerRequest.execute).check()

    def release(self, name=None, overrides=None, model=False):
        return making.release(
            Runner(self.project(overrides), WorkerRequest.execute), name, model=model
        )

    def cycle(self, overrides=None):
        return Cycle(
            RecipeText.read(self.recipe, overrides or {}), self.store, WorkerRequest.execute
        )

    def sql(self, query, overrides=None):
        return driftline.sql(self.recipe, query, overrides=overrides, store=self.store).to_pylist()

    def states(self, overrides=None):
        return {entry.stage: entry.state for entry in self.project(overrides).status()}

    def take_calls(self):
        """The sampler's requests since this was last asked."""
        lines = self.log.read_text().splitlines() if self.log.exists() else []
        self.log.unlink(missing_ok=True)
        return [json.loads(line) for line in lines]

    def start(self, verb, *arguments, python=()):
        return subprocess.Popen(
            [sys.executable, *python, "-m", "driftline", verb, self.recipe.name, *arguments],
            cwd=self.folder,
            env=os.environ | WITH_TESTS | {"DRIFTLINE_STORE": str(self.store)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def cli(self, verb, *arguments, python=()):
        process = self.start(verb, *arguments, python=python)
        stdout, stderr = process.communicate()
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
