"""A release never changes, opens anywhere, and feeds other recipes."""

import json
import shlex
import shutil

import datasets
import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import driftline
from driftline import BadInputError, DriftlineError
from support.logs import attempts, call, dialogue
from support.models import save_tiny
from support.workspace import Workspace, command, flip_a_bit, sums

PAIRED = {"train.method": "mdpo", "pair.per_task": 3}


def load(release, *config, cache):
    return datasets.load_dataset(str(release.path), *config, cache_dir=str(cache))


def live_sampler(workspace, **sections):
    """Another recipe on the same store."""
    other = Workspace(workspace.folder / "follower", None)
    settings = yaml.safe_load(workspace.recipe.read_text())
    kept = {name: settings[name] for name in ("policy", "train")}
    other.recipe.write_text(yaml.safe_dump({"name": "follower"} | kept | sections))
    other.store = workspace.store
    return other


def weights_of(artifact):
    return load_file(artifact.path / "model.safetensors")


def test_a_name_means_one_content_for_good(workspace):
    first = workspace.release()
    assert first.manifest.key == "test@1"
    assert workspace.states()["train"] == "missing"
    assert workspace.release() == workspace.release("test@1") == first
    with pytest.raises(BadInputError, match=r"test@1 exists with other contents.*test@2"):
        workspace.release("test@1", {"weigh.beta": 1})
    assert workspace.release(None, {"weigh.beta": 1}).manifest.key == "test@2"
    assert workspace.release("test@2026-01.a").manifest.key == "test@2026-01.a"
    assert not driftline.verify(store=workspace.store).damage


@pytest.mark.parametrize(
    "name", ["../up@1", "a@b/c", "a@1@2", ".a", "a@", "a b", "a@latest", "a\n"]
)
def test_a_bad_name_is_refused_before_any_work(workspace, name):
    with pytest.raises(BadInputError, match=r"cannot name a release|newest version"):
        workspace.release(name)
    assert not workspace.store.exists()


def test_datasets_opens_a_weighted_set_without_the_store(workspace, tmp_path):
    settings = {"weigh.drop_unsolved": True, "sample.sampler.skill": 0.1}
    release = workspace.release(None, settings)
    expected = workspace.sql(
        """SELECT trajectory_id, weight, messages FROM weights JOIN tasks USING (task_id)
        JOIN trajectories USING (trajectory_id) WHERE split = 'train' ORDER BY 1""",
        settings,
    )
    for folder in workspace.store.iterdir():
        if folder.name != "release":
            shutil.rmtree(folder)
    splits = load(release, cache=tmp_path)
    assert list(splits) == ["train", "validation"]
    rows = splits["train"].select_columns(list(expected[0])).sort("trajectory_id")
    assert rows.to_list() == expected
    assert len(expected) < 15 * 4
    assert {"tasks", "trajectories", "turns", "scores", "weights"} <= release.manifest.counts.keys()
    for table, count in release.manifest.counts.items():
        assert load(release, table, cache=tmp_path)["train"].num_rows == count


def test_datasets_does_not_confuse_two_stores_releases_of_one_name(
    workspace, tmp_path, model_folder
):
    other = Workspace(tmp_path / "other", model_folder)
    other.write_tasks(sums(30))
    for config in ((), ("tasks",)):
        sizes = {
            load(w.release(), *config, cache=tmp_path)["train"].num_rows for w in (workspace, other)
        }
        assert len(sizes) == 2


def test_pairs_and_labels_are_in_the_columns_of_trl(workspace, tmp_path):
    stored = {
        r["trajectory_id"]: r["messages"]
        for r in workspace.run("sample").read("trajectories").to_pylist()
    }
    pairs = load(workspace.release("pairs", PAIRED), cache=tmp_path)["train"]
    labels = load(workspace.release("labels", {"train.method": "mkto"}), cache=tmp_path)["train"]
    for row in pairs:
        assert [message["role"] for message in row["prompt"]] == ["user"]
        for side in ("chosen", "rejected"):
            assert row["prompt"] + row[side] == stored[row[f"{side}_id"]]
    assert all(row["prompt"] + row["completion"] == stored[row["trajectory_id"]] for row in labels)
    assert len(pairs) > 0 and set(labels["label"]) == {True, False}


@pytest.mark.parametrize(
    "settings",
    [
        {"weigh.beta": 0.3, "weigh.drop_unsolved": True},
        PAIRED,
        {"train.method": "mkto", "pair.labels": "threshold"},
        {"train.method": "sft"},
    ],
)
def test_a_release_as_trajectories_trains_the_very_model_that_its_recipe_does(workspace, settings):
    workspace.release("sums@1", settings)
    original = workspace.run("train", settings)
    workspace.take_calls()
    other = live_sampler(workspace, trajectories="sums@1")
    again = other.run("train", {"train.method": settings.get("train.method", "drift")})
    torch.testing.assert_close(weights_of(again), weights_of(original), atol=0, rtol=0)
    # At the tests' high learning rate, M-DPO rightly warns of a collapse in both runs.
    assert again.manifest.warnings == original.manifest.warnings
    assert workspace.take_calls() == []


def test_a_release_is_scored_and_weighed_anew_where_the_recipe_says_how(workspace):
    workspace.release("sums@1")
    workspace.run("weigh", {"weigh.beta": 2})
    other = live_sampler(
        workspace,
        trajectories="sums@latest",
        weigh={"beta": 2},
        score={"scorers": {"correct": "math"}},
    )
    other.run("weigh")
    query = "FROM weights ORDER BY ALL"
    assert other.sql(query) == workspace.sql(query, {"weigh.beta": 2}) != workspace.sql(query)


def test_another_policy_tokenizes_a_release_itself_and_says_so(workspace, tmp_path):
    workspace.release("sums@1")
    template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    other = live_sampler(
        workspace,
        trajectories="sums@1",
        policy={"model": str(save_tiny(tmp_path / "m", template=template))},
    )
    assert "Another policy sampled" in other.run("tokenize").manifest.warnings[0]
    assert "[user]What is" in str(driftline.show(other.recipe, store=other.store))
    assert other.sql("SELECT DISTINCT logprobs FROM turns") == [{"logprobs": []}]


def test_released_tasks_keep_their_ids_and_splits(workspace):
    release = workspace.release("sums@1")
    for source in ("sums@1", str(release.path), {"release": "sums@1"}):
        other = live_sampler(workspace, tasks={"source": source, "system": "Now {question}"})
        other.run("tasks")
        assert other.sql("SELECT * EXCLUDE system FROM tasks") == workspace.sql(
            "SELECT * EXCLUDE system FROM tasks"
        )
        assert other.sql("SELECT bool_and(system = 'Now ' || prompt) AS x FROM tasks") == [
            {"x": True}
        ]
    held_out = workspace.run("evaluate", {"evaluate.tasks": "sums@1"}).manifest.counts["tasks"]
    assert held_out == 2


def test_released_logs_need_no_model_and_come_back_whole(logs, tmp_path):
    logs.write(attempts("a", reward=1, note="kept") + attempts("b", reward=0))
    assert load(logs.release("logs@1"), cache=tmp_path)["train"]["trajectory_id"] == ["a", "b"]
    again = {"trajectories": "logs@1"}
    logs.run("weigh", again)
    for table in ("logs", "trajectories", "weights"):
        assert logs.sql(f"FROM {table}", again) == logs.sql(f"FROM {table}") != []


def test_rows_keep_their_tools_and_context_and_equal_an_export(logs, tmp_path):
    tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
    calling = [
        *dialogue("1?"),
        {"role": "assistant", "content": None, "tool_calls": [call("add", n=1)]},
    ]
    weighted = dialogue("2?", "first", "and?", "context", "so?", "last")
    weighted[3]["weight"] = 0
    logs.write(
        [
            {"messages": calling, "tools": tools, "label": True},
            {"messages": weighted, "label": False},
        ]
    )
    logs.amend(train={"method": "mkto"})
    rows = load(logs.release(), cache=tmp_path)["train"]
    exported = logs.export("rows.jsonl", plain=True)
    assert list(rows.select_columns(list(exported[0]))) == exported


def test_a_damaged_older_version_stands_in_no_ones_way(workspace):
    older = workspace.release()
    workspace.release(None, {"weigh.beta": 1})
    (older.path / "manifest.json").write_text("{")
    follows = workspace.release("next", {"tasks.source": "test@latest"})
    assert "--set tasks.source=test@2" in follows.manifest.spec["command"]
    assert workspace.release(None, {"weigh.beta": 2}).manifest.key == "test@3"


def test_a_released_model_is_a_policy_with_its_settings_and_leads_back_to_its_tasks(workspace):
    release = workspace.release(None, {"policy.template_args": {"a": 1}}, model=True)
    assert release.manifest.key == "test-model@1"
    assert AutoModelForCausalLM.from_pretrained(release.path).config.hidden_size == 32
    next_one = {"policy.model": "test-model@1"}
    assert workspace.run("train", next_one).manifest.spec["policy"]["template_args"] == {"a": 1}

    found = driftline.lineage(workspace.recipe, overrides=next_one, store=workspace.store)
    stages = [ancestor.stage for ancestor in found]
    assert (stages[0], stages[-1], stages.count("train"), stages.count("release")) == (
        "train",
        "tasks",
        2,
        1,
    )
    assert "tasks.jsonl (SHA-256" in found[-1].summary
    names = [f"{ancestor.stage}/{ancestor.key}" for ancestor in found]
    assert all(names.index(name) > place for place, one in enumerate(found) for name in one.inputs)


def test_a_release_in_the_wrong_place_is_refused(workspace):
    workspace.release("sums@1")
    workspace.release("model@1", model=True)
    for setting, value, message in (
        ("policy.model", "sums@1", "is a data set"),
        ("tasks.source", "model@1", "is a model"),
        ("tasks.source", "sums@2", "Did you mean 'sums@1'"),
    ):
        with pytest.raises(BadInputError, match=message):
            workspace.project({setting: value})
    with pytest.raises(BadInputError, match="Remove limit"):
        live_sampler(workspace, trajectories={"source": "sums@1", "limit": 3}).project()


def test_nothing_is_built_on_a_damaged_release(workspace):
    flip_a_bit(workspace.release("sums@1").shards("turns")[0])
    flip_a_bit(workspace.release("model@1", model=True).path / "model.safetensors")
    for setting, name in (("tasks.source", "sums@1"), ("policy.model", "model@1")):
        with pytest.raises(DriftlineError, match=rf"{name}/.* has changed .* `driftline pull`"):
            workspace.run("sample", {setting: name})


def test_the_difference_names_settings_figures_and_rows(workspace):
    workspace.release("sums@1")
    workspace.release("model@1", model=True)
    rows = [row | {"id": f"t{n}"} for n, row in enumerate(sums(23))]
    workspace.write_tasks(rows[:20])
    workspace.release("sums@2", {"tasks.holdout": 0})
    rows[3]["answer"] = "0"
    workspace.write_tasks(rows[1:])
    workspace.release("sums@3", {"tasks.holdout": 0, "weigh.beta": 0.5})
    found = driftline.diff("sums@2", "sums@3", store=workspace.store)
    assert found.settings.keys() == {"tasks.source.files", "weigh.beta"}
    assert found.settings["weigh.beta"] == (0.1, 0.5)
    assert found.figures["tasks.rows"] == (20, 22)
    assert found.rows["tasks"] == {"added": 3, "removed": 1, "changed": 1, "same": 18}
    assert found.rows["trajectories"]["added"] == 12
    assert found.rows["trajectories"]["same"] >= 18 * 4 > found.rows["weights"]["same"]
    workspace.release("pairs@1", {"tasks.holdout": 0, "train.method": "mdpo"})
    one_sided = driftline.diff("sums@3", "pairs@1", store=workspace.store).rows
    assert one_sided["weights"] == {"added": 0, "removed": 22 * 4, "changed": 0, "same": 0}
    assert one_sided["pairs"]["added"] == sum(one_sided["pairs"].values()) > 0
    with_its_data = driftline.diff("sums@1", "model@1", store=workspace.store).rows
    assert with_its_data["weights"] == {"added": 0, "removed": 0, "changed": 0, "same": 72}


def test_no_file_of_a_release_holds_a_secret(workspace):
    (workspace.folder / "mine.py").write_text(
        "from driftline.scorers.exact import Exact\nclass Mine(Exact):\n"
        "    api_key: str\n    stop_token: str\n"
    )
    settings = {
        "score.scorers.correct": {
            "kind": "mine.py:Mine",
            "api_key": "HIDDEN",
            "stop_token": "kept",
        },
        "retrain.hook": "tell HIDDEN",
        "methods.drift.retrain.hook": "tell HIDDEN",
    }
    folder = workspace.release(None, settings).path
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert {"README.md", "lineage.json", "manifest.json"} < {file.name for file in files}
    assert [file for file in files if b"HIDDEN" in file.read_bytes()] == []
    assert "stop_token: kept" in (folder / "recipe.yaml").read_text()


def test_the_commands_and_the_command_on_the_card(workspace, tmp_path):
    def run(*arguments, store=workspace.store):
        done = command(*arguments, "--store", store, folder=workspace.folder)
        assert done.returncode == 0, done.stderr
        return done.stdout

    overrides = {
        "tasks.system": "It's: {question}",
        "pair": {"margin": 0.0},
        "tasks.license": "1e5",
    }
    made = workspace.release("sums@1", overrides)
    _, *words = shlex.split(made.manifest.spec["command"])
    assert run(*words).splitlines() == [f"sums@1: {made.path}", "card: data_cards/sums@1.md"]
    assert (workspace.folder / "data_cards/sums@1.md").read_text() == (
        made.path / "README.md"
    ).read_text()
    assert json.loads(run("lineage", "sums@latest", "--json"))[-1]["stage"] == "tasks"
    assert "Settings: the same" in run("diff", "sums@1", made.path)
