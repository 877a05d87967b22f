import json
from types import SimpleNamespace

import datasets
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from driftline import BadInputError, DriftlineError
from driftline.sources.generators import arithmetic_tasks
from support.workspace import sums

ROWS = [("Café, or tea?", "007"), ("Half?", "1/2"), ("Version?", "3.10")]
OBJECTS = [{"question": prompt, "answer": answer} for prompt, answer in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)
CSV = 'question,answer\n"Café, or tea?",007\nHalf?,1/2\nVersion?,3.10\n'
ALL_TRAIN = {"tasks.holdout": 0, "tasks.validation": 0}


def load(workspace, overrides=None):
    return workspace.run("tasks", overrides).read("tasks").to_pylist()


def load_file(workspace, name, content, overrides=None):
    (workspace.folder / name).write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    tasks = load(workspace, ALL_TRAIN | {"tasks.source": name} | (overrides or {}))
    return sorted((task["prompt"], task["answer"]) for task in tasks)


def test_parquet_and_globs(workspace):
    folder = workspace.folder / "parts[1]"
    folder.mkdir()
    pq.write_table(pa.Table.from_pylist(OBJECTS[:2]), folder / "a.parquet")
    (folder / "b.jsonl").write_text(JSONL.splitlines()[2])
    workspace.recipe = workspace.recipe.rename(folder / "r.yaml")
    tasks = load(workspace, ALL_TRAIN | {"tasks.source": "[ab].*"})
    assert sorted((task["prompt"], task["answer"]) for task in tasks) == ROWS


def test_a_hub_data_set_is_pinned_to_a_commit_that_is_asked_for_once(workspace, monkeypatch):
    asked, loaded = [], []

    def dataset_info(_, name, **__):
        asked.append(name)
        return SimpleNamespace(sha="abc123")

    def load_dataset(*arguments, **options):
        loaded.append((arguments, options))
        return datasets.Dataset.from_list(OBJECTS)

    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", dataset_info)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    source = ALL_TRAIN | {"tasks.source": {"hub": "owner/name", "config": "main"}}
    assert len(load(workspace, source)) == 3
    assert workspace.run("tasks", source).manifest.spec["source"]["revision"] == "abc123"
    assert asked == ["owner/name"]
    assert loaded == [(("owner/name", "main"), {"split": "train", "revision": "abc123"})]


def test_templates_join_columns_and_leave_a_rows_own_braces_alone(workspace):
    row = {"Body": "{answer}", "q": [{"text": "Why?"}], "gold": {"value": 51.0}}
    templates = {
        "tasks.prompt": r"{Body} {q.0.text} \boxed{} {{x}}",
        "tasks.answer": "{gold.value}",
    }
    assert load_file(workspace, "t.json", json.dumps([row]), templates) == [
        (r"{answer} Why? \boxed{} {x}", "51.0")
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jsonl", "\n", "tasks.source has no rows"),
        ("t.csv", "question,answer\n", "tasks.source has no rows"),
        (
            "t.jsonl",
            '{"text": "a", "answer": "1"}',
            "no column holds the prompt.*text, answer.*tasks.prompt",
        ),
        ("t.jsonl", JSONL + '{"question": "a", "answer": null}', r"line 4: the answer .* is empty"),
        ("t.jsonl", JSONL + '{"question": "a",\n' + JSONL, "line 4: not valid JSON"),
        ("t.jsonl", JSONL + "7", "line 4: expected an object"),
        ("t.jsonl", '{"question": ["a"], "answer": "1"}', "holds a list or an object"),
        ("t.jsonl", r'{"question": "\ud83d", "answer": "1"}', "half of a Unicode pair"),
        ("t.jsonl", JSONL.encode() + b'{"question": "\xff"}', "line 4: broken text"),
        ("t.csv", CSV + "a,b,1\n", "line 5: 3 cells under a header of 2"),
        ("t.csv", CSV + '"open,1\n', "Mend its quotes"),
        ("t.parquet", "text", "cannot be read"),
        ("t.docx", "text", "no known ending"),
        (
            "t.csv",
            "id,question,answer\n1,a,2\n1,b,3\n",
            "line 3: the id '1' also names another task",
        ),
    ],
)
def test_a_bad_file_is_refused_with_its_place(workspace, name, content, message):
    with pytest.raises(BadInputError, match=message):
        load_file(workspace, name, content)


def test_a_prompt_of_messages_and_a_nested_answer_need_no_settings(workspace):
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    workspace.write_tasks([{"prompt": prompt, "reward_model": {"ground_truth": True}}])
    [task] = load(workspace, ALL_TRAIN)
    assert (task["system"], task["prompt"], task["answer"]) == ("Be brief.", "Why?", "true")
    workspace.write_tasks([{"prompt": prompt * 2, "answer": 1}])
    with pytest.raises(BadInputError, match="one user message"):
        load(workspace)


def test_bad_rows_are_skipped_and_counted_on_request(workspace):
    content = f'[INFO] started\n{{"question": "cut\n{JSONL}{{"question": "a"}}\n'
    assert load_file(workspace, "t.jsonl", content, {"tasks.skip_bad_rows": True}) == ROWS
    overrides = ALL_TRAIN | {"tasks.source": "t.jsonl", "tasks.skip_bad_rows": True}
    artifact = workspace.run("tasks", overrides)
    assert (artifact.manifest.counts["rows"], artifact.manifest.counts["dropped_bad_row"]) == (6, 3)
    assert artifact.read("dropped")["id"].to_pylist() == [f"t.jsonl, line {n}" for n in (1, 2, 6)]
    with pytest.raises(BadInputError, match="No row can be used"):
        load_file(workspace, "t.jsonl", "nonsense", {"tasks.skip_bad_rows": True})


def test_a_missing_column_is_named_with_the_nearest_one(workspace):
    with pytest.raises(
        BadInputError, match=r"line 1: tasks.prompt needs .*'qestion'.*mean 'question'"
    ):
        load(workspace, {"tasks.prompt": "{qestion}"})


def test_added_and_reordered_tasks_move_nothing(workspace):
    before = workspace.run("tasks")
    workspace.write_tasks(sums(20)[::-1])
    assert workspace.run("tasks").manifest.digest == before.manifest.digest
    workspace.write_tasks(sums(2000))
    after = load(workspace, {"seed": 7})
    assert all(task in after for task in before.read("tasks").to_pylist())
    for split in ("holdout", "validation"):
        assert 340 < sum(task["split"] == split for task in after) < 460


def test_duplicates_and_prompts_in_both_splits_are_dropped_and_reported(workspace):
    workspace.write_tasks([*sums(5), sums(1)[0], {"question": "What is 1 + 3?", "answer": "5"}])
    workspace.write_tasks([{"question": "what is 4  + 3?", "answer": "7"}], "test.jsonl")
    artifact = workspace.run("tasks", {"tasks.holdout": "test.jsonl", "tasks.validation": 0})
    assert artifact.manifest.counts == {
        "rows": 8,
        "train": 5,
        "validation": 0,
        "holdout": 1,
        "dropped_duplicate": 1,
        "dropped_prompt_also_in_holdout": 1,
    }
    leak, duplicate, conflict = artifact.manifest.warnings
    assert "holdout split" in leak and "line 5" in leak
    assert "duplicates" in duplicate and "line 6" in duplicate
    assert "another answer" in conflict
    assert artifact.read("dropped").num_rows == 2


def test_a_file_that_changes_after_its_key_was_made_is_not_stored_under_that_key(workspace):
    project = workspace.project()
    job = project.tasks_job
    workspace.write_tasks(sums(21))
    with pytest.raises(DriftlineError, match="changed while it was being read"):
        project.store.build(job)


def test_a_slice_and_a_cap_on_prompt_length(workspace):
    counts = workspace.run(
        "tasks", ALL_TRAIN | {"tasks.limit": 12, "tasks.max_prompt_chars": 14}
    ).manifest.counts
    assert (counts["rows"], counts["train"], counts["dropped_prompt_too_long"]) == (12, 10, 2)


def test_the_generator_is_seeded_distinct_and_right():
    tasks = list(arithmetic_tasks(50, 9, ["+", "-", "*"], seed=1))
    assert tasks[:20] == list(arithmetic_tasks(20, 9, ["+", "-", "*"], seed=1))
    assert tasks != list(arithmetic_tasks(50, 9, ["+", "-", "*"], seed=2))
    assert len({task["question"] for task in tasks}) == 50
    assert all(eval(task["question"][8:-1]) == int(task["answer"]) >= 0 for task in tasks)
    with pytest.raises(BadInputError, match="only 3 questions"):
        list(arithmetic_tasks(4, 2, ["-"], seed=0))
