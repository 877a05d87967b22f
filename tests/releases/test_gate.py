"""The gate over many cycles, with scores that fail, a hook that is killed and a copied store."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
import yaml

import driftline
from benchmarks import gate as simulation
from driftline.derive.significance import CYCLES, at_their_worst, p_value, share_of_budget
from driftline.recipe.retraining import RetrainSpec
from driftline.releases.retraining.hook import Hook
from support.workspace import Workspace, sums


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model_folder):
    """A store with a candidate, so that the tests' cycles only evaluate."""
    place = Workspace(tmp_path_factory.mktemp("gate") / "work", model_folder)
    shutil.copytree(model_folder, place.folder / "model")
    place.write_tasks(sums(8))
    place.write_tasks(sums(200)[100:], "held.jsonl")
    settings = {
        "name": "nightly",
        "policy": {"model": "./model"},
        "tasks": {"source": "tasks.jsonl", "holdout": "held.jsonl", "validation": 0},
        "sample": {
            "sampler": "support.scripted:Holdouts",
            **{"environment": "single", "per_task": 4, "max_tokens": 8, "tasks_per_shard": 100},
        },
        "score": {"scorers": {"correct": "support.scripted:is_the_integer"}},
        "train": {"learning_rate": 1e-3, "precision": "float32"},
        "evaluate": {"greedy": False},
        "retrain": {"hook": "cat >> told.jsonl"},
    }
    place.recipe.write_text(yaml.safe_dump(settings))
    place.run()
    return place


@pytest.fixture
def nightly(trained, tmp_path):
    place = Workspace(tmp_path / "work", None)
    shutil.copytree(trained.folder, place.folder, dirs_exist_ok=True)
    return place


def playing(**skills):
    return {"evaluate.sampler": {"kind": "support.scripted:Holdouts", **skills}}


def told(place):
    lines = (place.folder / "told.jsonl").read_text().splitlines()
    return [json.loads(line)["outcome"] for line in lines]


def test_replies_that_cannot_be_scored_count_against_the_candidate(nightly):
    record = nightly.cycle(playing(after=50, unsure=18)).run().record
    assert record["outcome"] == "refused" and "could not be scored" in record["warnings"][0]
    gain, candidate = record["evaluation"]["gain"], record["evaluation"]["candidate"]
    assert (gain["mean"], gain["tasks"]) == (pytest.approx(-0.1), 100)
    assert (candidate["value"], candidate["unscored"]) == (0.5, 18)

    too_many = playing(after=50, unsure=50)
    for _ in range(2):  # it is tried again, since a judge may have been down
        record = nightly.cycle(too_many).run().record
        assert record["outcome"] == "refused" and "failed on 50 of 200" in record["reasons"][0]


def test_a_null_takes_the_value_that_is_worst_for_the_candidate():
    rows = pl.DataFrame(
        {
            "model": ["reference", "reference", "trained", "trained"],
            "solved": [None, False, None, True],
            "reward": [None, -2.0, None, 4.0],
        }
    )
    filled = at_their_worst(rows, passing=3)
    assert filled["solved"].to_list() == [True, False, False, True]
    assert filled["reward"].to_list() == [4, -2, -2, 4]


def test_refusals_spend_the_budget_and_a_promotion_renews_it(nightly):
    def judged(settings):
        record = nightly.cycle(settings).run().record
        return record["outcome"], record["evaluation"].get("decision")

    assert judged(playing(after=61)) == ("refused", 1)
    assert judged(playing(after=61) | {"retrain.min_tasks": 20}) == ("refused", 1)
    slight = playing(after=67)  # seven wins and no loss, by luck once in 128
    record = nightly.cycle(slight).run().record
    assert record["evaluation"]["gain"]["low"] > 0 and record["evaluation"]["decision"] == 2
    assert ["retrain.error_budget" in reason for reason in record["reasons"]] == [True]
    assert len(nightly.sql("FROM evaluations", slight | {"evaluate.per_task": 4})) == 800
    assert judged(slight | {"retrain.error_budget": 0.1}) == ("promoted", 2)
    state = json.loads((nightly.store / "retrain/nightly/state.json").read_text())
    assert state["refused"] == []


def test_no_run_of_cycles_spends_more_than_the_budget():
    shares = [share_of_budget(n) for n in range(1, 100)]
    assert max(sum(shares[n : n + CYCLES]) for n in range(70)) == pytest.approx(1)


def test_p_values_are_those_of_flipping_every_sign():
    assert p_value(np.array([1.0] * 7 + [0] * 93)) == pytest.approx(2**-7)
    assert p_value(np.zeros(5)) == 1
    gains = np.array([0.5, 0.25, 1, -0.25, 0.75, 0.5, 0, 1, -0.5, 0.25])
    signs = 1 - 2 * (np.arange(1024)[:, None] >> np.arange(10) & 1)
    assert p_value(gains) == pytest.approx(np.mean(signs @ gains >= gains.sum()), rel=0.15)


def test_simulated_schedules_seldom_promote_luck_and_mostly_promote_a_gain():
    world, spec = "every task a coin flip", RetrainSpec()
    assert simulation.false_promotions(world, spec, 60) < 0.1  # 5%, and the noise of so few
    assert simulation.false_promotions(world, RetrainSpec(error_budget=None), 30) > 0.15
    assert simulation.true_promotions(world, spec, 20, CYCLES) > 0.5


def test_another_rival_is_judged_again(nightly):
    better = nightly.release("better", model=True).manifest.key
    assert nightly.cycle({"evaluate.against": better}).run().outcome == "refused"
    assert nightly.cycle({"evaluate.against": better}).run().outcome == "unchanged"
    assert nightly.cycle({"evaluate.against": "./model"}).run().outcome == "promoted"


def test_the_hook_hears_of_a_promotion_that_a_kill_or_its_own_failure_kept_from_it(
    nightly, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(Hook, "tell", lambda *_: pytest.exit("killed"))
        with pytest.raises(pytest.exit.Exception):
            nightly.cycle().run()
    assert nightly.cycle({"retrain.hook": "exit 1"}).run().outcome == "unchanged"
    for _ in range(2):
        nightly.cycle().run()
    assert told(nightly) == ["promoted", "unchanged", "unchanged"]


@pytest.mark.parametrize("keeps_state", [True, False])
def test_a_store_copied_with_its_links_resolved_retrains(nightly, tmp_path, keeps_state):
    nightly.cycle().run()
    copy = Workspace(tmp_path / "copy", None)
    shutil.copytree(nightly.folder, copy.folder, symlinks=False, dirs_exist_ok=True)
    shutil.rmtree(nightly.folder)
    if not keeps_state:
        (copy.store / "retrain/nightly/state.json").unlink()
    record = copy.cycle({"train.epochs": 2, "retrain.min_gain": -1}).run().record
    assert (record["previous"], record["champion"]) == ("nightly-model@1", "nightly-model@2")
    assert [link.resolve().name for link in (copy.store / "champions").iterdir()] == [
        "nightly-model@2"
    ]
    assert not driftline.verify(store=copy.store).damage


def test_sql_reads_a_moved_store_without_its_model(trained, nightly, capfd):
    tables = ("trajectories", "weights", "training_log", "evaluations")
    expected = [trained.sql(f"FROM {table}") for table in tables]
    shutil.copytree(nightly.folder / "model", nightly.folder / "other")
    shutil.rmtree(nightly.folder / "model")
    assert [nightly.sql(f"FROM {table}") for table in tables] == expected
    assert "./model is not here" in capfd.readouterr().err

    (nightly.folder / "other/notes.txt").write_text("Another model.")
    nightly.run("sample", {"policy.model": "./other"})
    shutil.rmtree(nightly.store / "latest")
    with pytest.raises(driftline.BadInputError, match="results for 2 models"):
        nightly.sql("FROM weights")
