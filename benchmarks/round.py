"""A smaller quickstart from tasks to evaluation, as a command, beside a script that does the same.

Both are timed from outside, so imports and loading count.
"""

import json
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import quickstart
from benchmarks.harness import Figures, compared, in_turn, run_module, timed

SLICE = {"tasks.source.count": 50, "evaluate.greedy": False}


def run() -> Figures:
    quickstart.project(SLICE).pin_policy()  # downloads
    return compared(in_turn(baseline=_script, ours=_command)) | {"recipe": SLICE}


def _script() -> Figures:
    with tempfile.TemporaryDirectory() as folder, timed() as figures:
        printed = run_module("benchmarks.stock_round", folder)
    return figures | dict(json.loads(printed.splitlines()[-1]))


def _command() -> Figures:
    settings = [f"--set={name}={value}" for name, value in SLICE.items()]
    with tempfile.TemporaryDirectory() as store:
        driftline = partial(run_module, "driftline")
        recipe = [str(quickstart.RECIPE), f"--store={store}", *settings]
        with timed() as figures:
            driftline("run", *recipe)
        query = "SELECT model, avg(solved::int) AS solved FROM evaluations GROUP BY 1"
        rates = json.loads(driftline("sql", *recipe, query, "--format=json"))
        stages: dict[str, float] = {}
        for file in Path(store).glob("*/*/manifest.json"):
            manifest = json.loads(file.read_bytes())
            stages[manifest["stage"]] = stages.get(manifest["stage"], 0) + manifest["seconds"]
    return figures | {"solved": {row["model"]: row["solved"] for row in rates}, "stages": stages}
