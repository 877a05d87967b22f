"""Cycles on a tiny model that really samples and learns."""

import json
import math
import shutil
import sys
from types import SimpleNamespace

import pytest
import yaml

import driftline
from driftline import BadInputError, DriftlineError
from driftline.recipe.retraining import RetrainSpec
from driftline.releases.retraining.gate import objections
from driftline.releases.retraining.ledger import Ledger
from driftline.store.locks import locked
from driftline.training.trainers import ObjectiveTrainer
from support.models import save_guesser
from support.workspace import Workspace, flip_a_bit


def cases(numbers, answer="a"):
    return [{"id": f"t{n}", "question": f"Case {n}", "answer": answer} for n in numbers]


MONDAY, WEDNESDAY, POISON = (
    cases(range(100, 112)),
    cases(range(200, 260)),
    cases(range(300, 420), "b"),
)


@pytest.fixture(scope="module")
def guesser(tmp_path_factory):
    return save_guesser(tmp_path_factory.mktemp("guesser"))


@pytest.fixture
def nightly(tmp_path, guesser):
    place = Workspace(tmp_path / "work", guesser)
    place.write_tasks(MONDAY)
    place.write_tasks(cases(range(800, 900)), "held.jsonl")
    settings = {
        "name": "nightly",
        "policy": {"model": str(guesser)},
        "tasks": {"source": "tasks*.jsonl", "holdout": "held.jsonl", "validation": 0},
        "sample": {
            "sampler": {"kind": "support.scripted:Watched", "log": str(place.log)},
            "environment": {"max_turns": 1, "verifier": "exact"},
            "max_tokens": 3,
        },
        "weigh": {"drop_unsolved": True},
        "train": {"learning_rate": 2e-3, "batch_size": 32, "warmup": 0, "precision": "float32"},
        "evaluate": {"greedy": False},
        "retrain": {"hook": "cat >> told.jsonl"},
    }
    place.recipe.write_text(yaml.safe_dump(settings))
    return place


def records(place, file="store/retrain/nightly/cycles.jsonl"):
    return [json.loads(line) for line in (place.folder / file).read_text().splitlines()]


def champion(place):
    return (place.store / "champions/nightly").resolve().name


def sampled(place):
    return {call["id"].partition("/")[0] for call in place.take_calls()}


def test_a_week(nightly):
    monday = nightly.cycle().run()
    assert (monday.outcome, champion(nightly)) == ("promoted", "nightly-model@1")
    assert (monday.champion / "model.safetensors").is_file()
    nightly.take_calls()

    tuesday = nightly.cli("retrain", python=["-X", "importtime"])
    assert (tuesday.returncode, tuesday.stdout.splitlines()[0]) == (0, "unchanged")
    assert "typer" in tuesday.stderr and " torch\n" not in tuesday.stderr

    nightly.write_tasks(WEDNESDAY, "tasks-new.jsonl")
    wednesday = nightly.cycle().run().record
    assert (wednesday["previous"], champion(nightly)) == ("nightly-model@1", "nightly-model@2")
    assert wednesday["evaluation"]["champion"] == monday.record["evaluation"]["candidate"]
    calls = [call["id"].partition("/")[0] for call in nightly.take_calls()]
    assert {name for name in calls if "holdout" not in name} == {row["id"] for row in WEDNESDAY}
    assert sum("holdout" in name for name in calls) == 100  # the candidate's attempts alone

    nightly.write_tasks(POISON, "tasks-poison.jsonl")
    nightly.run()  # so that the command, which is here for its status, has little left to do
    thursday = nightly.cli("retrain", "--json")
    assert (thursday.returncode, champion(nightly)) == (3, "nightly-model@2")
    assert json.loads(thursday.stdout)["evaluation"]["gain"]["high"] < 0
    nightly.take_calls()

    assert nightly.cycle().run().outcome == "unchanged"
    assert nightly.cli("rollback").returncode == 0
    assert nightly.cycle().run().outcome == "unchanged"
    assert (champion(nightly), sampled(nightly)) == ("nightly-model@1", set())
    with pytest.raises(BadInputError, match="no earlier champion"):
        nightly.cycle().roll_back()

    week = ["promoted", "unchanged", "promoted", "refused", "unchanged", "rolled_back", "unchanged"]
    assert [record["outcome"] for record in records(nightly)] == week
    assert records(nightly, "told.jsonl") == records(nightly)
    assert len({tuple(record) for record in records(nightly)}) == 1

    (nightly.folder / "tasks-poison.jsonl").unlink()
    nightly.write_tasks(cases([900]), "validation.jsonl")  # another log, but the same weights
    again = nightly.cycle({"tasks.validation": "validation.jsonl"}).run()
    assert "rolled back before" in again.record["reasons"][0]
    assert driftline.gc(store=nightly.store, keep_runs=False).removed
    assert not driftline.verify(store=nightly.store).damage


def test_a_cycle_can_start_from_the_champion_and_promotion_alone_starts_none(nightly):
    settings = {"retrain.start_from": "champion"}
    assert [nightly.cycle(settings).run().outcome for _ in range(2)] == ["promoted", "unchanged"]
    nightly.write_tasks(cases(range(800, 901)), "held.jsonl")
    assert nightly.cycle(settings | {"sample.tasks_per_shard": 5}).run().outcome == "unchanged"
    nightly.take_calls()
    nightly.write_tasks(WEDNESDAY, "tasks-new.jsonl")
    second = nightly.cycle(settings).run()
    assert (second.outcome, second.record["start"]) == ("promoted", "nightly-model@1")
    assert sampled(nightly) > {row["id"] for row in MONDAY + WEDNESDAY}
    assert "nightly-model@1" in [one.key for one in driftline.lineage(second.champion)]

    flip_a_bit(nightly.store / "release/nightly-model@1/model.safetensors")
    with pytest.raises(DriftlineError, match="has changed"):
        nightly.cycle().roll_back()
    assert champion(nightly) == "nightly-model@2"


def test_a_further_set_can_refuse_and_a_new_limit_judges_the_same_candidate(nightly):
    nightly.write_tasks(cases(range(700, 800), "b"), "other.jsonl")
    settings = {"retrain.sets": {"other": "other.jsonl"}}
    refused = nightly.cycle(settings).run()
    assert (refused.outcome, refused.champion) == ("refused", None)
    assert ["retrain.sets.other.max_drop" in reason for reason in refused.record["reasons"]] == [
        True
    ]
    nightly.take_calls()
    again = nightly.cycle(settings | {"retrain.sets.other.max_drop": 1}).run()
    assert (again.outcome, again.record["candidate"]) == ("promoted", refused.record["candidate"])
    assert sampled(nightly) == set()


def test_a_loss_that_turns_nan_is_never_promoted_nor_trained_again(nightly, monkeypatch):
    nightly.cycle().run()
    nightly.write_tasks(WEDNESDAY, "tasks-new.jsonl")
    loss = ObjectiveTrainer.loss

    def diverging(trainer, batch):
        return loss(trainer, batch) * (math.nan if trainer.state.global_step == 2 else 1)

    monkeypatch.setattr(ObjectiveTrainer, "loss", diverging)
    with pytest.raises(DriftlineError, match="loss became nan in step 3"):
        nightly.cycle().run()
    nightly.cycle().run()
    assert [r["outcome"] for r in records(nightly, "told.jsonl")] == [
        "promoted",
        "diverged",
        "unchanged",
    ]
    assert (champion(nightly), nightly.states()["train"]) == ("nightly-model@1", "partial")


def test_a_crash_in_a_promotion_is_completed_by_the_next_cycle(nightly, monkeypatch):
    def crash(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "_point_at", crash)
        with pytest.raises(OSError, match="No space"):
            nightly.cycle().run()
    assert nightly.cycle().run().outcome == "unchanged"
    assert champion(nightly) == "nightly-model@1"
    assert [record["outcome"] for record in records(nightly)] == ["failed", "promoted", "unchanged"]


def test_a_rollback_need_not_wait_for_a_cycle_which_then_promotes_nothing(nightly):
    nightly.cycle().run()
    nightly.write_tasks(WEDNESDAY, "tasks-new.jsonl")
    nightly.cycle().run()
    nightly.write_tasks(cases([500]), "tasks-more.jsonl")
    cycle = nightly.cycle({"retrain.min_gain": -1})

    def interrupted(order):
        if champion(nightly) == "nightly-model@2":
            assert nightly.cycle().run().outcome == "busy"
            nightly.cycle().roll_back()
        order.execute()

    cycle.dispatch = interrupted
    with pytest.raises(DriftlineError, match="rolled back during this cycle"):
        cycle.run()
    assert champion(nightly) == "nightly-model@1"


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [({"tasks.source": "gone.jsonl"}, "no file matches"), ({"retrain.min_gian": 1}, "min_gain")],
)
def test_a_mistake_in_the_recipe_is_logged_and_told(nightly, mistake, reason):
    with pytest.raises(BadInputError, match=reason):
        nightly.cycle(mistake).run()
    [record] = records(nightly, "told.jsonl")
    assert record["outcome"] == "failed" and reason in record["reasons"][0]


def test_deleted_champions_are_noticed_and_passed_over_and_their_numbers_retired(nightly):
    def promote(seed):
        return nightly.cycle({"seed": seed, "retrain.min_gain": -1}).run().record["champion"]

    for release in [promote(seed) for seed in range(3)][1:]:
        shutil.rmtree(nightly.store / "release" / release)
    with pytest.raises(DriftlineError, match="The champion nightly-model@3 is gone"):
        promote(2)
    assert nightly.cycle().roll_back().record["champion"] == "nightly-model@1"
    nightly.write_tasks(MONDAY[:5] + cases(range(800, 820)), "held.jsonl")
    assert promote(3) == "nightly-model@4"
    assert "trained on 5 of the 25 tasks" in records(nightly)[-1]["warnings"][0]


def test_a_new_release_of_the_same_trajectories_is_a_change(nightly):
    settings = {
        "tasks": None,
        "trajectories": "data@latest",
        "weigh": None,
        "evaluate.environment": {"kind": "retry", "max_turns": 1, "verifier": "exact"},
    }
    candidates = set()
    for beta in (0.1, 5):
        nightly.release("data", {"weigh.beta": beta})
        candidates.add(nightly.cycle(settings).run().record["candidate"])
    assert len(candidates - {None}) == 2


@pytest.mark.parametrize(
    ("hook", "warning"),
    [
        ("test $DRIFTLINE_OUTCOME = busy && exit 7", "failed with the status 7"),
        (["./absent"], "could not be started"),
        ([sys.executable, "-c", "import time; time.sleep(600)"], "was stopped after"),
    ],
)
def test_a_hook_that_fails_only_warns(nightly, capfd, hook, warning):
    timeout = 0.2 if "stopped" in warning else 60
    with locked(Ledger(nightly.store, "nightly").cycle_lock):
        assert (
            nightly.cycle({"retrain.hook": hook, "retrain.hook_timeout": timeout}).run().outcome
            == "busy"
        )
    assert warning in capfd.readouterr().err


def test_logs_without_an_evaluation_and_bad_sets_are_refused_before_any_work(logs, nightly):
    with pytest.raises(BadInputError, match=r"Set evaluate\.tasks"):
        logs.write([]).cycle().run()
    with pytest.raises(BadInputError, match=r"retrain\.sets\.x: .*Did you mean 'metric'"):
        nightly.cycle({"retrain.sets.x.metrik": "exact"}).run()
    assert sampled(nightly) == set()


def test_a_data_set_on_the_hub_is_looked_at_again(nightly, monkeypatch):
    hub = SimpleNamespace(sha="1" * 40, card_data=SimpleNamespace(license="mit"))
    monkeypatch.setattr("huggingface_hub.HfApi.dataset_info", lambda *_, **__: hub)
    rows = {"1" * 40: MONDAY, "2" * 40: MONDAY + WEDNESDAY}
    monkeypatch.setattr("datasets.load_dataset", lambda *_, revision, **__: rows[revision])
    settings = {"tasks.source": "owner/cases"}
    assert nightly.cycle(settings).run().record["tasks"]["train"] == 12
    hub.sha = "2" * 40
    second = nightly.cycle(settings).run()
    assert second.record["tasks"]["train"] == 72
    assert "Its licence: mit" in (second.champion / "README.md").read_text()


@pytest.mark.parametrize(
    ("low", "candidate", "settings", "blamed"),
    [
        (0.01, {}, {}, []),
        (0.0, {}, {}, ["min_gain"]),
        (0.1, {}, {"min_tasks": 11}, ["min_tasks"]),
        (math.nan, {}, {}, ["min_gain"]),
        (0.05, {}, {"min_gain": 0.05}, ["min_gain"]),
        (-0.01, {}, {"min_gain": -0.02}, []),
        (0.1, {"cut_off": 0.15, "tokens": 15}, {}, []),
        (0.1, {"cut_off": 0.16, "tokens": 16}, {}, ["max_cut_off_rise", "max_length_ratio"]),
        (0.1, {"cut_off": 0.9}, {"max_cut_off_rise": None}, []),
        (0.1, {}, {"max_cut_off": 0.05}, ["max_cut_off"]),
    ],
)
def test_the_gate(low, candidate, settings, blamed):
    usual, gain = (
        {"cut_off": 0.1, "tokens": 10},
        {"mean": 0.2, "low": low, "high": 0.4, "tasks": 10},
    )
    result = {"measure": "success", "gain": gain, "champion": usual, "candidate": usual | candidate}
    found = objections(RetrainSpec(**settings), result, {})
    assert [reason.rpartition("retrain.")[2][:-2] for reason in found] == blamed
