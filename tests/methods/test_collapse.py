"""Training notices when a preference method makes the chosen replies unlikely."""

import re
import shutil

import pytest
from transformers import TrainerState

import driftline
from driftline import DriftlineError
from driftline.recipe.training import TrainSection
from driftline.training.collapse import ChosenReply, CollapseWatch, collapse_warning
from driftline.training.trainers import ObjectiveTrainer
from support.models import save_tiny
from support.training import logged
from support.workspace import Workspace

COLLAPSED = "The likelihood of the chosen replies has collapsed"
RUINED, SOUND = ChosenReply(-74, -5, 55), ChosenReply(-6, -5, 55)


@pytest.mark.parametrize(
    ("reference", "policy", "tokens", "has_collapsed"),
    [
        (-5, -74, 55, True),  # a tool call that the model no longer makes
        (-5, -20, 55, True),  # on the way there
        (-5, -12, 55, False),
        (-31, -38, 27, False),  # a healthy run of the quickstart
        (-1, -5, 5, False),
        (-1, -9, 5, True),
        (-900, -1200, 3000, False),  # long replies lose many nats in a healthy run
        (-60, -300, 3000, False),
        (-900, -2500, 3000, True),
        (-300, -250, 55, False),  # unlikely, but more so under the reference
    ],
)
def test_what_counts_as_a_collapsed_reply(reference, policy, tokens, has_collapsed):
    assert ChosenReply(policy, reference, tokens).has_collapsed == has_collapsed


@pytest.mark.parametrize(
    ("steps", "warned_in"),
    [
        ([[SOUND] * 8] * 3 + [[RUINED] * 4 + [SOUND] * 4, [RUINED] * 8], 4),
        ([[SOUND] * 30, [RUINED] * 5], 2),
        ([[SOUND]] * 20 + [[RUINED]] * 8, 24),
        ([[RUINED] * 2, [], [RUINED] * 2], 3),  # a step of M-KTO may have no desirable row
        ([[ChosenReply(-900, -5, 55)] * 3 + [SOUND] * 5] * 5, None),
        ([[RUINED], [SOUND], [SOUND], [SOUND]] * 10, None),
    ],
)
def test_it_takes_half_of_the_latest_replies_and_warns_once(steps, warned_in, capsys):
    watch, state = CollapseWatch("", stops=False, is_silent=False), TrainerState()
    for state.global_step, replies in enumerate(steps):
        watch.after_step(state, replies)
    assert re.findall(r"in step (\d+)", capsys.readouterr().err) == [str(warned_in)] * bool(
        warned_in
    )
    assert bool(collapse_warning(state)) == bool(warned_in)


@pytest.fixture(scope="module")
def fluent(tmp_path_factory):
    """A workspace, and settings for a tiny model that is nearly certain of its replies' form."""
    folder = tmp_path_factory.mktemp("fluent")
    place = Workspace(folder / "work", save_tiny(folder / "model"))
    settings = {
        "sample.sampler.layout": "The sum is {}.",
        "sample.max_tokens": 24,
        "sample.environment.max_turns": 2,
        "tasks.validation": 0,
        "evaluate.greedy": False,
    }
    model = place.run("train", settings | {"train.method": "sft", "train.epochs": 8})
    return place, settings | {"policy.model": str(model.path), "train.max_steps": 6}


def ruinous(settings, method="mdpo"):
    return settings | {"train.method": method, "train.learning_rate": 0.03}


@pytest.mark.parametrize(
    ("method", "remedy"),
    [("mdpo", "nll_coef"), ("dmpo", "beta"), ("mkto", "desirable_weight"), ("refuel", "eta")],
)
def test_a_collapsing_run_warns_early_and_names_its_methods_settings(
    fluent, method, remedy, capsys
):
    place, settings = fluent
    model = place.run("train", ruinous(settings, method))
    [warning] = model.manifest.warnings
    assert re.match(rf"{COLLAPSED} in step [345] of 6", warning)
    assert capsys.readouterr().err.count(warning) == 1
    named = set(re.findall(r"train\.(\w+)", warning.partition("The method")[0]))
    own = type(TrainSection(method=method).method).model_fields
    assert remedy in named <= {*TrainSection.model_fields, *own}
    assert logged(model, "logps/chosen")[6] < 3 * logged(model, "logps/chosen_reference")[6]


def test_a_healthy_run_is_quiet_and_is_not_stopped(fluent):
    place, settings = fluent
    careful = {"train.learning_rate": 5e-4, "train.max_steps": 10, "train.stop_on_collapse": True}
    model = place.run("train", ruinous(settings) | careful)
    assert model.manifest.warnings == []
    assert logged(model, "rewards/margins")[10] > 0 > min(logged(model, "rewards/chosen").values())


def test_the_warning_comes_again_and_reaches_the_card_and_the_report(fluent, capsys):
    place, settings = fluent[0], ruinous(fluent[1])
    place.run("train", settings)
    card = (place.release(None, settings, model=True).path / "README.md").read_text()
    assert f"already done)\nwarning: {COLLAPSED}" in capsys.readouterr().err
    page = driftline.report(place.recipe, overrides=settings, store=place.store).read_text()
    assert COLLAPSED in card and COLLAPSED in page
    assert "Log-probability of the chosen replies" in page


def test_the_validation_rows_show_what_the_last_step_did(fluent):
    place, settings = fluent
    one_step = {"train.max_steps": 1, "tasks.validation": 0.5}
    [warning] = place.run("train", ruinous(settings) | one_step).manifest.warnings
    assert warning.startswith(f"{COLLAPSED} on the validation rows after step 1 of 1")


def test_a_stopped_run_leaves_no_model_and_stops_there_again(fluent, capsys):
    place, settings = fluent
    settings = ruinous(settings) | {"train.stop_on_collapse": True, "train.checkpoint_minutes": 0}
    messages = []
    for _ in range(2):
        with pytest.raises(DriftlineError, match=f"{COLLAPSED}.*No model is saved") as stop:
            place.run("train", settings)
        messages.append(str(stop.value))
    assert messages[0] == messages[1] and "resuming from" in capsys.readouterr().err
    training = place.project(settings).status("train")[-1]
    assert training.state == "partial" and not list(training.path.glob("*.safetensors"))


@pytest.mark.parametrize("steps_done", [2, 5])
def test_a_resumed_run_has_the_same_warning(fluent, steps_done, monkeypatch, capsys):
    place, settings = fluent
    settings = ruinous(settings) | {"train.checkpoint_minutes": 0}
    whole, loss = place.run("train", settings), ObjectiveTrainer.loss
    shutil.rmtree(whole.path)

    def interrupted(trainer, batch):
        if trainer.state.global_step == steps_done:
            raise KeyboardInterrupt
        return loss(trainer, batch)

    monkeypatch.setattr(ObjectiveTrainer, "loss", interrupted)
    with pytest.raises(KeyboardInterrupt):
        place.run("train", settings)
    monkeypatch.undo()
    capsys.readouterr()
    assert place.run("train", settings).manifest.warnings == whole.manifest.warnings
    said = capsys.readouterr().err
    assert f"resuming from checkpoint-{steps_done}" in said and said.count(COLLAPSED) == 1
