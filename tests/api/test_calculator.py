"""The shipped calculator recipe: its tool, its tasks, and a check of the whole."""

import re
import runpy
from pathlib import Path

import pytest

import driftline
from driftline import BadInputError
from driftline.sources.generators import word_problems
from support.models import save_tiny, trl_template
from support.workspace import Workspace, sums

calculate = runpy.run_path(Path(driftline.__file__).parent / "recipes/calculator.py")["calculate"]


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        (" (932,900 + 1) * 418170", "390111211170"),
        ("-7 / 2", "-3.5"),
        ("0.1 + 0.2", "0.3"),
        ("999999 * 999999 * 999999 / 3", "333332333334333333"),
    ],
)
def test_the_calculator_is_exact(expression, value):
    assert calculate(expression) == value


@pytest.mark.parametrize("expression", ["9 ** 9 ** 9", "print(1)", "x + 1", "'a' * 3"])
def test_the_calculator_runs_no_code(expression):
    with pytest.raises(ValueError, match="only numbers"):
        calculate(expression)


def test_word_problems_are_seeded_distinct_and_right():
    tasks = list(word_problems(300, seed=1))
    assert tasks[:20] == list(word_problems(20, seed=1)) != list(word_problems(20, seed=2))
    assert len({task["question"] for task in tasks}) == 300
    assert all(int(task["answer"]) > 0 for task in tasks)
    for phrase, solve in {
        "gave away": lambda had, given: had - given,
        "It lost": lambda had, lost, bought: had - lost + bought,
        "Each crate": lambda _, each, crates: each * crates,
        "did it spend": lambda first, second, _: first + second,
    }.items():
        task = next(task for task in tasks if phrase in task["question"])
        assert solve(*map(int, re.findall(r"\d+", task["question"]))) == int(task["answer"])


def test_init_writes_the_tool_too_and_overwrites_neither(tmp_path):
    (tmp_path / "calculator.py").write_text("mine")
    with pytest.raises(BadInputError, match=r"calculator\.py already exists"):
        driftline.init("calculator", folder=tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_the_recipe_takes_files_and_check_names_the_training_path(tmp_path, capsys):
    template = trl_template("qwen3")
    model = save_tiny(tmp_path / "model", "sinks", template)
    place = Workspace(tmp_path / "work", model)
    place.recipe = driftline.init("calculator", folder=place.folder)
    settings = {"policy.model": str(model)}
    for start, split in enumerate(("source", "validation", "holdout")):
        place.write_tasks(sums(9)[start::3], f"{split}.jsonl")
        settings[f"tasks.{split}"] = f"{split}.jsonl"
    counts = place.check(settings).manifest.counts
    assert [counts[split] for split in ("train", "validation", "holdout")] == [3, 3, 3]
    said = capsys.readouterr().err
    assert "a prefix tree, which suits its layers (sliding windows)" in said
    assert "may stop calling" not in said
    place.check(settings | {"train.method": "drift"})
    assert "may stop calling" in capsys.readouterr().err
