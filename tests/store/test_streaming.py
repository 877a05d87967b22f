"""Working in batches changes no result. benchmarks/scale.py measures the memory that it saves."""

import shutil

import pytest

from driftline.derive import pairs
from driftline.stages.shared import gold
from driftline.stages.shared import logs as log_stages
from driftline.store import batches
from support.logs import attempts


def tables(place, settings, *names):
    for stage in ("weigh", "pair"):
        place.run(stage, settings)
    found = {name: place.sql(f"FROM {name}", settings) for name in names}
    shutil.rmtree(place.store)
    assert all(found.values())
    return found


@pytest.mark.parametrize(
    "settings",
    [
        {"pair.per_task": 3},
        # The worst score, which a cut-off reply gets here, is in one batch and not in the others.
        {"sample.max_tokens": 2, "reward.terms": {"correct": -1}, "pair.capped_losers": True},
    ],
)
def test_weights_and_pairs_do_not_depend_on_the_batches(workspace, monkeypatch, settings):
    settings = settings | {"sample.tasks_per_shard": 1}
    whole = tables(workspace, settings, "weights", "pairs", "dropped")
    monkeypatch.setattr(batches, "_BATCH_BYTES", 1)
    monkeypatch.setattr(pairs, "_ROWS_AT_ONCE", 5)
    assert tables(workspace, settings, "weights", "pairs", "dropped") == whole


def test_an_import_does_not_depend_on_its_shards_or_the_order_of_its_rows(logs, monkeypatch):
    rows = [
        row | {"reward": len(row["id"]) % 2, "answer": task}
        for task in ("b", "a", "\u00e9", "\U0001f600", "\uffee", "B")
        for row in attempts(task, task * 2, task * 3, task=task)
    ]
    names = "tasks", "logs", "scores", "weights", "pairs"
    whole = tables(logs.write(rows), {}, *names)
    assert [row["task_id"] for row in whole["tasks"]] == sorted({row["task_id"] for row in rows})
    monkeypatch.setattr(log_stages, "_TRAJECTORIES_PER_SHARD", 4)
    monkeypatch.setattr(log_stages, "_TASKS_PER_SHARD", 4)
    monkeypatch.setattr(gold, "_AT_ONCE", 5)
    assert tables(logs.write(rows[::2] + rows[1::2]), {}, *names) == whole
