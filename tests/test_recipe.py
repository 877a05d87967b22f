import re
from pathlib import Path

import pytest

import driftline
from driftline import BadInputError
from driftline.environments.retry import Retry
from driftline.recipe import sections
from driftline.recipe.loading import RecipeText, parse_overrides
from driftline.samplers.server import ServerSampler
from driftline.samplers.vllm import VllmSampler
from driftline.scorers.math.verifier import MathVerifier
from driftline.training.settings import LoraSpec

SHIPPED = sorted((Path(driftline.__file__).parent / "recipes").glob("*.yaml"))
MINIMAL = "name: a\ntasks: {source: arithmetic}\n"


def read(folder, text, *assignments):
    path = folder / "r.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return RecipeText.read(path, parse_overrides(assignments)).validate()


@pytest.mark.parametrize("shipped", SHIPPED, ids=lambda path: path.stem)
def test_shipped_recipes_are_written_out_and_load(shipped, tmp_path):
    path = driftline.init(shipped.stem, folder=tmp_path)
    assert RecipeText.read(path, {}).validate().name == shipped.stem
    with pytest.raises(BadInputError, match="already exists"):
        driftline.init(shipped.stem, folder=tmp_path)


def test_the_7b_recipe_has_the_published_settings(tmp_path):
    recipe = RecipeText.read(driftline.init("drift-7b", folder=tmp_path), {}).validate()
    sample, weigh, train = recipe.sample, recipe.weigh, recipe.train
    assert (weigh.gamma, weigh.beta, weigh.repeat_penalty, weigh.format_penalty) == (
        0.9,
        0.1,
        0.5,
        0.1,
    )
    assert (sample.per_task, sample.environment.max_turns, sample.max_tokens) == (16, 5, 512)
    assert (train.batch_size, train.learning_rate, train.warmup, train.weight_decay) == (
        128,
        5e-6,
        0.1,
        0.1,
    )


def test_a_name_and_a_source_are_enough(tmp_path):
    recipe = read(tmp_path, MINIMAL + "weigh:\n")
    assert (recipe.sample.environment.kind, recipe.scorers["correct"].kind) == ("retry", "math")


def test_the_evaluations_environment_amends_that_of_the_sample(tmp_path):
    changes = ("sample.environment.feedback=Nope", "evaluate.environment.max_turns=5")
    environment = read(tmp_path, MINIMAL, *changes).evaluate.environment
    assert (environment.feedback, environment.max_turns) == ("Nope", 5)


def test_the_reward_comes_from_the_scorer_named_correct_or_else_the_first(tmp_path):
    assert (
        read(tmp_path, MINIMAL, "score.scorers={b: math, correct: math}").reward_scorer == "correct"
    )
    assert read(tmp_path, MINIMAL, "score.scorers={b: math, a: math}").reward_scorer == "b"


def test_a_recipe_saved_on_windows_reads_the_same(tmp_path):
    assert read(tmp_path, MINIMAL.replace("\n", "\r\n").encode("utf-16")) == read(tmp_path, MINIMAL)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("5e-5", 5e-5),
        ("true", True),
        ("No", "No"),
        ("null", None),
        ("", ""),
        ("[box, tag]", ["box", "tag"]),
        ("{kind: math}", {"kind": "math"}),
        ("{}", {}),
        ("{Answer}", "{Answer}"),
        ("{Body} {Question}", "{Body} {Question}"),
        ("Wrong: try #2", "Wrong: try #2"),
        ("a=b", "a=b"),
    ],
)
def test_set_values(text, value):
    assert parse_overrides([f"a.b={text}"]) == {"a.b": value}


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("sample.per_tsak=3", "sample.per_tsak: unknown key. Did you mean 'per_task'?"),
        ("sample.environment.verifier.timout=3", "sample.environment.verifier.timout: unknown key"),
        ("sample.environment.kind=retyr", "unknown kind 'retyr'. Did you mean 'retry'?"),
        ("sample.sampler=gone.py:Mine", "sample.sampler: cannot import gone.py"),
        ("sample.sampler=json:JSONDecoder", "that extends driftline.Sampler"),
        ("sample.sampler.kind=server", "sample.sampler.base_url: this setting is required"),
        ("sample.per_task=0", "sample.per_task: Input should be greater than or equal to 1, not 0"),
        ("weigh.beta=0", "weigh.beta: expected a number above 0 or `auto`"),
        ("weigh.scorer=corect", "no scorer named 'corect'. Did you mean 'correct'?"),
        ("tasks.source=gone.jsonl", "no file matches 'gone.jsonl'"),
        ("tasks.holdout=128", "tasks.holdout: 128 is not a share"),
        ("tasks.holdout=0.96", "leave nothing to train on"),
        ("tasks.prompt=question", 'Write "{question}"'),
        ("policy.model=./gone", "neither a folder nor a Hub name"),
        ("train.trl.packing=true", "packing is not passed to TRL"),
        ("train.trl.gradient_accumulation_steps=4", "set train.batch_size"),
        ("policy.template_date=2026-02-30", "policy.template_date: "),
        ("train=3", "train: expected a section"),
        ("weigh", "expected KEY=VALUE"),
    ],
)
def test_a_bad_setting_gets_one_line_with_its_place(tmp_path, assignment, message):
    with pytest.raises(BadInputError, match=re.escape(message)) as raised:
        read(tmp_path, MINIMAL, assignment)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no settings"),
        (MINIMAL + "name: b", "line 3.*'name' is set twice"),
        ("name: a\ntasks:\n  source: arithmetic\n  prompt: {question}", "in quotes"),
        ("name: a\ntasks:\n  source: arithmetic\n  prompt: {a} {b}", "line 4: not valid YAML"),
    ],
)
def test_bad_yaml_is_explained(tmp_path, text, message):
    with pytest.raises(BadInputError, match=message):
        read(tmp_path, text)


def test_every_setting_is_documented():
    manual = (Path(__file__).parents[1] / "docs/recipes.md").read_text()
    specs = [field.annotation for field in sections.Recipe.model_fields.values()]
    specs += [sections.Recipe, Retry, MathVerifier, VllmSampler, ServerSampler, LoraSpec]
    names = {name for spec in specs for name in getattr(spec, "model_fields", ())}
    assert {name for name in names if f"`{name}`" not in manual} == set()
