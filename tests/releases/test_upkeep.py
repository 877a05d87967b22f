"""`verify` names what is damaged, nothing is built on it, and `gc` removes only garbage."""

import json
import shutil

import pytest

import driftline
from driftline import BadInputError, DriftlineError
from driftline.executor.runner import Runner
from support.workspace import Workspace, command, flip_a_bit, sums


def gc(workspace, **options):
    removed = driftline.gc(store=workspace.store, **options).removed
    return sorted(folder.parent.name for folder in removed)


def files(workspace):
    return {
        file for file in workspace.store.rglob("*") if file.is_file() and "locks" not in file.parts
    }


def test_verify_names_each_damaged_file_and_no_other(workspace):
    release, sample = workspace.release(), workspace.run("sample")
    assert command("verify", "--store", workspace.store, folder=workspace.folder).returncode == 0
    flipped, cut, gone = sample.shards("turns")[:3]
    flip_a_bit(flipped)
    cut.write_bytes(cut.read_bytes()[:50])
    gone.unlink()
    assert not driftline.verify("test@1", store=workspace.store).damage
    assert len(driftline.verify(workspace.recipe, store=workspace.store).damage) == 3

    (added := release.path / "weights/000001.parquet").write_text("")
    [unreadable] = workspace.store.glob("weigh/*/manifest.json")
    unreadable.write_text("{")
    [edited] = workspace.store.glob("score/*/manifest.json")
    edited.write_text(json.dumps(json.loads(edited.read_text()) | {"counts": {}}))
    damaged = {flipped, cut, gone, added, unreadable, edited}
    assert {one.file for one in driftline.verify(store=workspace.store).damage} == damaged
    done = command("verify", "--store", workspace.store, folder=workspace.folder)
    assert done.returncode == 1
    assert all(str(file) in done.stdout for file in damaged)


def test_a_flipped_bit_stops_the_next_stage_and_the_advice_works(workspace):
    sample = workspace.run("sample")
    flip_a_bit(shard := sample.shards("turns")[1])
    with pytest.raises(DriftlineError, match=f"{shard.name} has changed since it was written"):
        workspace.run("score")
    (sample.path / "manifest.json").unlink()  # alone, since the shard fails its own checksums
    assert workspace.run("sample").manifest.digest == sample.manifest.digest


@pytest.mark.parametrize("is_finished", [True, False])
def test_damaged_rows_are_sampled_again_and_never_copied(
    workspace, tmp_path, model_folder, is_finished
):
    sample = workspace.run("sample")
    flip_a_bit(sample.shards("turns")[0])
    if not is_finished:
        (sample.path / "manifest.json").unlink()
    fresh = Workspace(tmp_path / "fresh", model_folder)
    for place in (workspace, fresh):
        place.write_tasks(sums(21))
    again = workspace.run("sample").manifest
    assert again.digest == fresh.run("sample").manifest.digest
    assert again.counts["tasks_reused"] == 18 - 4


def test_gc_keeps_releases_and_latest_runs_and_a_dry_run_removes_nothing(workspace):
    workspace.run("weigh")
    workspace.release("kept@1", {"weigh.beta": 0.2})
    for beta in (0.3, 0.4):
        workspace.run("weigh", {"weigh.beta": beta})
    (own := workspace.store / "weigh" / "my notes").mkdir()
    before = files(workspace)
    planned = driftline.gc(dry_run=True, store=workspace.store)
    assert files(workspace) == before
    size = sum(file.stat().st_size for file in before if file.is_relative_to(planned.removed[0]))
    assert (gc(workspace), planned.freed) == (["weigh"], size)

    def states():
        return [workspace.states({"weigh.beta": beta})["weigh"] for beta in (0.1, 0.2, 0.3, 0.4)]

    assert states() == ["done", "done", "missing", "done"]
    gc(workspace, keep_runs=False)
    assert states() == ["missing", "done", "missing", "missing"]
    kept = [one.stage for one in driftline.lineage("kept@1", store=workspace.store) if one.path]
    assert kept == ["release", "weigh", "score", "sample", "tasks"]
    assert own.is_dir()


def test_gc_keeps_an_old_sample_until_the_new_one_has_copied_it(workspace):
    workspace.run("weigh")
    workspace.write_tasks(sums(24))
    workspace.run("tasks")
    assert gc(workspace) == []
    assert workspace.run("weigh").manifest.counts["weighted"] > 72
    assert gc(workspace) == ["sample", "score", "tasks", "weigh"]


def test_gc_between_any_two_jobs_takes_nothing_that_the_run_needs(workspace):
    workspace.run("sample")
    workspace.write_tasks(sums(24))
    workspace.take_calls()
    built = []

    def sweep_first(order):
        gc(workspace, keep_runs=False)
        built.append(order.build)
        order.execute()

    Runner(workspace.project(), sweep_first).run()
    assert len(built) == len(set(built)) > 0
    assert workspace.run("sample").manifest.counts["tasks_reused"] == 18
    gc(workspace, keep_runs=False)
    assert set(workspace.states().values()) == {"missing"}
    assert not list(workspace.store.glob("running/*"))


def test_gc_removes_nothing_where_it_cannot_tell_what_is_needed(workspace, tmp_path):
    with pytest.raises(BadInputError, match="There is no store"):
        driftline.gc(store=tmp_path / "typo")
    manifest = workspace.release().path / "manifest.json"
    for text, message in (
        ("{", "is damaged"),
        ('{"format_version": 2}', "Upgrade"),
        (None, "is missing"),
    ):
        manifest.write_text(text) if text else manifest.unlink()
        before = files(workspace)
        with pytest.raises(DriftlineError, match=message):
            gc(workspace, keep_runs=False)
        assert files(workspace) == before
    shutil.rmtree(manifest.parent)
    assert len(gc(workspace, keep_runs=False)) == 4
