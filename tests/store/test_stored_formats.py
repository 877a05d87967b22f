"""What an earlier version stored still opens.

Each folder in data/ is a store of one format, with the recipe, tasks and tiny model that made it,
by `retrain`, `release` and `run --set train.method=mkto`. Never make one again: a new format gets
a folder of its own, and a migration for the old ones.

`store-format-1-methods` holds what the same release added to that store when it ran the other seven
methods, and in keys.json, the artifacts that each of the nine stood for.
"""

import json
import shutil

import datasets
import pytest

import driftline
from driftline import DriftlineError
from driftline.store.manifests import FORMAT_VERSION
from support.workspace import TESTS, Workspace

METHODS = TESTS / "data" / "store-format-1-methods"
KEYS = json.loads((METHODS / "keys.json").read_text())
ROWS = {
    "tasks": 20,
    "trajectories": 64,
    "turns": 111,
    "scores": 175,
    "weights": 64,
    "pairs": 13,
    "labels": 26,
    "reference_logprobs": 52,
    "dropped": 38,
    "evaluations": 8,
}


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path):
    place = Workspace(tmp_path / "work", None)
    original = TESTS / "data" / f"store-format-{request.param}"
    shutil.copytree(original, place.folder, symlinks=True, dirs_exist_ok=True)
    return place


def test_it_is_whole_and_nothing_is_to_be_done_again(stored):
    found = driftline.verify(store=stored.store)
    assert (found.artifacts, found.damage) == (17, [])
    for method in ("drift", "mkto"):
        assert set(stored.states({"train.method": method}).values()) == {"done"}
    assert stored.cycle().run().outcome == "unchanged"


@pytest.fixture(scope="module")
def every_method(tmp_path_factory):
    place = Workspace(tmp_path_factory.mktemp("methods"), None)
    for original in (TESTS / "data" / "store-format-1", METHODS):
        shutil.copytree(original, place.folder, symlinks=True, dirs_exist_ok=True)
    assert driftline.verify(store=place.store).damage == []
    return place


@pytest.mark.parametrize("method", KEYS)
def test_every_method_keeps_its_keys_and_its_results_open(every_method, method):
    settings = {"train.method": method}
    artifacts = every_method.project(settings).artifacts()
    assert [f"{a.manifest.stage}/{a.manifest.key}" for a in artifacts] == KEYS[method]
    assert len(every_method.sql("FROM evaluations", settings)) == ROWS["evaluations"]
    page = driftline.report(every_method.recipe, overrides=settings, store=every_method.store)
    assert "Before and after" in page.read_text()


def test_its_tables_keep_their_rows(stored):
    for table, count in ROWS.items():
        assert len(stored.sql(f"FROM {table}", {"train.method": "mkto"})) == count
    assert "⟧" in str(driftline.show(stored.recipe, store=stored.store))
    assert "Before and after" in driftline.report(stored.recipe, store=stored.store).read_text()


def test_its_releases_serve_a_new_recipe(stored, tmp_path):
    rows = datasets.load_dataset(str(stored.store / "release/letters@1"), cache_dir=str(tmp_path))
    assert sum(rows["train"]["weight"]) == pytest.approx(rows["train"].num_rows)
    champion = stored.store / "champions/letters"
    assert driftline.lineage(champion)[-1].stage == "tasks"
    settings = {"tasks": None, "trajectories": "letters@1", "policy.model": str(champion)}
    assert stored.release("next", settings, model=True).manifest.key == "next@1"


@pytest.mark.parametrize("files", ["sample/*/manifest.json", "retrain/*/state.json"])
def test_a_newer_format_is_refused(stored, files):
    [file] = stored.store.glob(files)
    file.write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(
        DriftlineError, match=f"store format {FORMAT_VERSION + 1}.*Upgrade Driftline"
    ):
        stored.cycle({"train.epochs": 2}).run()
