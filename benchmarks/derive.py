"""The weigh and pair stages, beside a plain pass that gives the same weights and as many pairs."""

import json
import math
import shutil
import tempfile
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks import synthetic
from benchmarks.harness import Figures, apart, compared, in_turn, timed

_TRAJECTORIES = 1_000_000
_BETA, _GAMMA, _REPEAT_PENALTY, _FORMAT_PENALTY = 0.1, 0.9, 0.5, 0.1


def run(trajectories: int = _TRAJECTORIES) -> Figures:
    with tempfile.TemporaryDirectory(dir="build") as name:
        folder = Path(name)
        apart(partial(synthetic.fill, folder, trajectories))
        apart(partial(synthetic.write_jsonl, folder / "rows.jsonl", trajectories))
        sides = in_turn(baseline=partial(_plain, folder), ours=partial(_ours, folder, trajectories))
        size = (folder / "rows.jsonl").stat().st_size
    for result in ("pairs", "sum_of_squared_weights"):
        assert math.isclose(sides["baseline"][result], sides["ours"][result]), sides
    return compared(sides) | {"trajectories": trajectories, "jsonl_gb": size / 1e9}


def _ours(folder: Path, trajectories: int) -> Figures:
    """With the checks of their inputs' digests, and with writing their artifacts."""
    project, made = synthetic.project(folder, trajectories), {}
    with timed() as figures:
        for stage in ("weigh", "pair"):
            job = project.steps(stage)[-1].job
            assert job
            made[stage] = project.store.build(job)
    weights = made["weigh"].read("weights")["weight"].to_numpy()
    figures |= {"pairs": made["pair"].manifest.counts["pairs"]}
    figures |= {"sum_of_squared_weights": float(weights @ weights)}
    figures |= {"stages": {stage: artifact.manifest.seconds for stage, artifact in made.items()}}
    for artifact in made.values():
        shutil.rmtree(artifact.path)
    return figures


def _plain(folder: Path) -> Figures:
    pairs, squares = 0, 0.0
    with (
        timed() as figures,
        (folder / "rows.jsonl").open("rb") as lines,
        (folder / "derived.jsonl").open("w") as output,
    ):
        for _, rows in groupby(map(json.loads, lines), itemgetter("task_id")):
            group = list(rows)
            tilts = [math.exp(_total_return(row) / _BETA) for row in group]
            mean = fmean(tilts)
            weights = {row["trajectory_id"]: t / mean for row, t in zip(group, tilts, strict=True)}
            pair = _pair(group)
            print(json.dumps({"weights": weights, "pair": pair}), file=output)
            pairs, squares = pairs + bool(pair), squares + sum(w * w for w in weights.values())
    return figures | {"pairs": pairs, "sum_of_squared_weights": squares}


def _total_return(row: dict[str, Any]) -> float:
    turns = [score for score in row["scores"] if score["turn"]]
    answers = [score["answer"] for score in turns if score["answer"] is not None]
    repetition = 1 - len(set(answers)) / len(answers) if answers else 0
    discounted = sum(_GAMMA ** (score["turn"] - 1) * score["value"] for score in turns)
    return discounted - _REPEAT_PENALTY * repetition - _FORMAT_PENALTY * (len(turns) - len(answers))


def _pair(group: list[dict[str, Any]]) -> list[str] | None:
    """A winner and a loser, drawn by their seeds from the rollouts that repeat no other."""
    distinct = {tuple(tuple(turn["token_ids"]) for turn in row["turns"]): row for row in group}
    drawn = sorted(distinct.values(), key=lambda row: row["turns"][0]["seed"])
    sides = {row["scores"][-1]["value"] >= 1: row["trajectory_id"] for row in reversed(drawn)}
    return [sides[True], sides[False]] if len(sides) == 2 else None
