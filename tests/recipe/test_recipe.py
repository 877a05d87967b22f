import re
from pathlib import Path

import pytest

import driftline
from driftline import BadInputError
from driftline.recipe.loading import RecipeText, parse_overrides
from driftline.training.arguments import check_arguments

SHIPPED = sorted((Path(driftline.__file__).parent / "recipes").glob("*.yaml"))
MINIMAL = "name: a\ntasks: {source: arithmetic}\n"


def read(folder, text, *assignments):
    path = folder / "r.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return RecipeText.read(path, parse_overrides(assignments)).validate()


@pytest.mark.parametrize("shipped", SHIPPED, ids=lambda path: path.stem)
def test_shipped_recipes_are_written_out_and_load(shipped, tmp_path):
    path = driftline.init(shipped.stem, folder=tmp_path)
    recipe = RecipeText.read(path, {}).validate()
    assert recipe.name == shipped.stem
    for method in recipe.methods or [recipe.train.method.kind]:
        train = RecipeText.read(path, {"train.method": method}).validate().train
        check_arguments(train)
    with pytest.raises(BadInputError, match="already exists"):
        driftline.init(shipped.stem, folder=tmp_path)


def test_the_7b_recipe_has_the_published_settings(tmp_path):
    recipe = RecipeText.read(driftline.init("drift-7b", folder=tmp_path), {}).validate()
    sample, weigh, train = recipe.sample, recipe.weigh, recipe.train
    assert (
        recipe.reward.gamma,
        weigh.beta,
        recipe.reward.repeat_penalty,
        recipe.reward.format_penalty,
    ) == (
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


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("mdpo", {"learning_rate": 4e-7, "batch_size": 32, "beta": 0.1, "warmup": 40}),
        ("mkto", {"learning_rate": 2e-7, "beta": 0.1, "desirable_weight": 1, "warmup": 40}),
        ("dmpo", {"learning_rate": 1e-6, "batch_size": 32, "gamma": 0.7, "epochs": 3}),
        ("on-policy-sft", {"learning_rate": 1e-6, "batch_size": 256, "weight_decay": 0.01}),
    ],
)
def test_each_method_ships_with_its_published_settings(name, published):
    [path] = (path for path in SHIPPED if path.stem.rpartition("-")[0] == name)
    train = RecipeText.read(path, {}).validate().train
    assert train.method.name == name.replace("-", "_")
    assert published.items() <= train.identity().items()


BY_METHOD = f"""{MINIMAL}
sample: {{environment: {{kind: retry, max_turns: 5}}}}
train: {{learning_rate: 1e-3, batch_size: 7}}
methods:
  mdpo:
    train: {{learning_rate: 1e-4}}
    pair: {{per_task: 3}}
    rounds: 2
    weigh:
  mkto:
    sample: {{environment: {{kind: python}}}}
  dmpo:
"""


def test_a_methods_own_settings_amend_the_recipe_and_set_wins_over_them(tmp_path):
    def settings(*assignments):
        recipe = read(tmp_path, BY_METHOD, *assignments)
        return recipe.train.learning_rate, recipe.train.batch_size, recipe.pair.per_task

    assert settings() == settings("train.method=dmpo") == (1e-3, 7, 1)
    assert settings("train.method=mdpo") == (1e-4, 7, 3)
    assert settings("train.learning_rate=0.5", "train.method=mdpo") == (0.5, 7, 3)
    assert settings("train.method=mdpo", "methods.mdpo.pair.per_task=4") == (1e-4, 7, 4)
    rounds = read(tmp_path, BY_METHOD, "train.method=mdpo", "rounds.tasks=same").rounds
    assert (rounds.count, rounds.tasks) == (2, "same")
    assert read(tmp_path, MINIMAL + "rounds: {tasks: 32}", "rounds=2").rounds.tasks == 32
    assert read(tmp_path, BY_METHOD, "train.method=mkto").sample.environment.max_turns == 6


def test_a_method_brings_its_defaults_and_hashes_only_its_own_settings(tmp_path):
    def train(*assignments):
        return read(tmp_path, MINIMAL, *assignments).train

    assert (train().epochs, train("train.method=dmpo").epochs) == (1, 3)
    for method, matters in (("mdpo", False), ("dmpo", True)):
        usual, changed = (train(f"train.method={method}", f"train.gamma={g}") for g in (0.7, 0.2))
        assert (usual.identity() != changed.identity()) == matters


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
        ("policy.model=./gone", "no folder, release, or Hub name"),
        ("train.trl.packing=true", "packing is not passed to TRL"),
        ("train.trl.gradient_accumulation_steps=4", "set train.batch_size"),
        ("policy.template_date=2026-02-30", "policy.template_date: "),
        ("train.method=dpo", "train.method: unknown kind 'dpo'. Did you mean 'mdpo'?"),
        ("train.warmup=1.5", "train.warmup: expected a share below 1 or a whole number"),
        ("train.trl.beta=0.2", "set train.beta"),
        ("train={method: on_policy_sft, epochs: 2}", "Set `rounds` instead"),
        ("train={method: sft, data: demonstrations}", "Set tasks.demonstration"),
        ("rounds=0", "rounds.count: Input should be greater"),
        ("rounds.tasks=all", "rounds.tasks: expected `disjoint`, `same` or a number"),
        ("rounds.previous=2", "rounds.previous: drift holds only"),
        ("methods.dpo.seed=1", "methods.dpo"),
        ("methods.drift.train.method=mdpo", "cannot choose a method"),
        ("methods.drift.train.lr=1", "train.lr: unknown key"),
        ("policy.model=gone.yaml", "there is no recipe at 'gone.yaml'"),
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
        ("name: " + "[" * 5000, "nested over 100 levels"),
        ("name: &a [*a]", "expand without end"),
        (
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
            "expand",
        ),
        pytest.param(MINIMAL + "#" * 2**21, "over 500,000 characters", id="large"),
        (MINIMAL + "name: b", "line 3.*'name' is set twice"),
        ("name: a\ntasks:\n  source: arithmetic\n  prompt: {question}", "in quotes"),
        ("name: a\ntasks:\n  source: arithmetic\n  prompt: {a} {b}", "line 4: not valid YAML"),
    ],
)
def test_bad_yaml_is_explained(tmp_path, text, message):
    with pytest.raises(BadInputError, match=message):
        read(tmp_path, text)


def test_a_benchmark_that_is_only_named_can_be_given_a_setting(workspace):
    overrides = {"evaluate.benchmarks": ["gsm8k"], "evaluate.benchmarks.0.limit": 5}
    [benchmark] = workspace.project(overrides).recipe.evaluate.benchmarks
    assert (benchmark.task, benchmark.limit) == ("gsm8k", 5)
