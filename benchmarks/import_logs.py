"""Importing and scoring logs that carry rewards, beside only parsing them and writing Parquet."""

import gc
import json
import shutil
import tempfile
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import driftline
from benchmarks import synthetic
from benchmarks.harness import Figures, apart, compared, fastest, in_turn, timed
from benchmarks.memory import with_children

_DIALOGUES = 100_000


def run(dialogues: int = _DIALOGUES) -> Figures:
    with tempfile.TemporaryDirectory(dir="build") as name:
        folder = Path(name).absolute()
        (folder / "logs.yaml").write_text("name: logs\ntrajectories: logs.jsonl\n")
        apart(partial(synthetic.write_logs, folder / "logs.jsonl", dialogues))
        plain = {codec: partial(_plain, folder, codec) for codec in ("none", "snappy", "zstd")}
        best, tried = fastest(plain)
        sides = in_turn(baseline=plain[best], ours=partial(_ours, folder))
        # In a run of its own, since watching takes time.
        sides["ours"]["peak_gb"] = apart(partial(with_children, partial(_ours, folder)))["peak_gb"]
        size = (folder / "logs.jsonl").stat().st_size
    for result in ("rows", "sum_of_rewards"):
        assert sides["baseline"][result] == sides["ours"][result], sides
    figures = compared(sides) | tried
    return figures | {"times_as_long": 1 / figures["ratio"], "jsonl_gb": size / 1e9}


def _ours(folder: Path) -> Figures:
    """A user's call on an empty store: with hashing the file, every check, and three artifacts."""
    recipe, store, run = folder / "logs.yaml", folder / "store", driftline.run
    with timed() as figures:
        stages = run(recipe, until="score", store=store).stages
    manifests = {one.stage: json.loads((one.path / "manifest.json").read_text()) for one in stages}
    values = pq.read_table(stages[-1].path / "scores", columns=["value"])["value"]
    shutil.rmtree(store)
    figures |= {"stages": {stage: manifest["seconds"] for stage, manifest in manifests.items()}}
    return figures | {"rows": len(values), "sum_of_rewards": pc.sum(values).as_py()}


def _plain(folder: Path, codec: str) -> Figures:
    gc.disable()  # it would scan the growing list of rows again and again
    with timed() as figures, (folder / "logs.jsonl").open() as lines:
        table = pa.Table.from_pylist(list(map(json.loads, lines)))
        pq.write_table(table, folder / "plain.parquet", compression=codec)
    gc.enable()
    (folder / "plain.parquet").unlink()
    return figures | {"rows": len(table), "sum_of_rewards": pc.sum(table["reward"]).as_py()}
