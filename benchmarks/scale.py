"""Time and peak memory of each data stage at two sizes, each in a fresh process."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import driftline
from benchmarks import synthetic
from benchmarks.harness import REPEATS, Figures, apart, timed
from benchmarks.memory import with_children
from driftline.core import progress
from driftline.training.examples import Examples

_SIZES = (100_000, 1_000_000)
_SHARDS = 10_000


def run(sizes: tuple[int, ...] = _SIZES) -> Figures:
    return {"status": _status(), **{str(size): _stages(size) for size in sizes}}


def _stages(size: int) -> Figures:
    figures = {}
    with tempfile.TemporaryDirectory(dir="build") as name:
        folder = Path(name).absolute()
        recipe, store = folder / "logs.yaml", folder / "logs-store"
        recipe.write_text("name: logs\ntrajectories: logs.jsonl\n")
        apart(partial(synthetic.write_logs, folder / "logs.jsonl", size))
        apart(partial(_weighed_sample, folder, size))
        until = partial(partial, driftline.run, recipe, store=store)
        for stage, work in {
            "import": until(until="sample"),
            "score": until(until="score"),
            "weigh": until(until="weigh"),
            "pair": until(until="pair"),
            "export": partial(driftline.export, recipe, folder / "export.jsonl", store=store),
            "trainer_input": partial(_trainer_input, folder, size),
        }.items():
            figures[stage] = apart(partial(with_children, partial(_timed, work)))
            progress.say(f"  {size:,}, {stage}: {figures[stage]}")
    return figures


def _timed(work: Callable[[], object]) -> Figures:
    with timed() as figures:
        work()
    return figures


def _weighed_sample(folder: Path, size: int) -> None:
    synthetic.fill(folder, size)
    project = synthetic.project(folder, size)
    job = project.steps("weigh")[-1].job
    assert job
    project.store.build(job)


def _trainer_input(folder: Path, size: int) -> None:
    """DRIFT's examples from a sample with token ids, as the file that the trainer maps."""
    project = synthetic.project(folder, size)
    inputs = {artifact.manifest.stage: artifact for artifact in project.artifacts("weigh")}
    weighted = project.recipe.dataset
    made = Examples(weighted.objective.share, None)
    data = weighted.for_trainer(inputs, "train", made, folder / "train.arrow")
    assert len(data) == size // synthetic.PER_TASK


def _status() -> Figures:
    """The command, on a sample and its scores of `_SHARDS` shards each."""
    size = _SHARDS * synthetic.PER_TASK
    with tempfile.TemporaryDirectory(dir="build") as name:
        apart(partial(synthetic.fill, Path(name), size, synthetic.PER_TASK))
        project = synthetic.project(Path(name), size)
        project.text.path.write_text(json.dumps(project.text.settings))
        command = ["-m", "driftline", "status", project.text.path, "--store", project.store.root]
        ask = partial(subprocess.run, [sys.executable, *command], check=True, capture_output=True)
        assert ask().stdout.count(b"done") == 3
        seconds = median(_timed(ask)["seconds"] for _ in range(REPEATS))
    return {"shards": _SHARDS, "seconds": seconds}
