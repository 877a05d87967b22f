"""The filter stage: what it drops, what it redacts, and who then reads its copies."""

import json
import re

import pytest

import driftline
from driftline import BadInputError
from driftline.core.records import token_sequences
from driftline.models.chat import Chat
from driftline.stages.shared import logs as log_stages
from support.logs import call, dialogue
from support.producers import said
from support.scripted import script
from support.stores import text_in
from support.whole_way import groups_of, train_and_read, trained_rows

ADDRESS = re.compile(r"\w@example")


def dropped(place, settings=None):
    rows = place.sql("SELECT id, reason FROM dropped WHERE stage = 'filter'", settings)
    return {row["id"]: row["reason"] for row in rows}


def words(start, count=80):
    return " ".join(f"w{n}" for n in range(start, start + count))


def test_each_condition_drops_its_rows_with_its_reason(logs, monkeypatch):
    monkeypatch.setattr(log_stages, "_TRAJECTORIES_PER_SHARD", 1)  # so that some become empty
    rows = {
        "good": dialogue(words(0), "a"),
        "also good": dialogue(words(0), "b"),
        "copy": dialogue(words(0), "B"),
        "long": dialogue("Q", "a", "R", "b"),
        "rude": dialogue("S", "No!"),
        "leak": dialogue(f"Homework: {words(200, 12).upper()}. Thanks!", "a"),
        "private": dialogue("I am a@example.com", "a"),
        "unscored": dialogue("T", "a"),
        "v1": dialogue(words(500), "a"),
        "v2": dialogue(f"{words(500)} please", "b"),
    }
    system = {"system": words(1000, 900), "topic": "t"}
    logs.write(
        [
            {"id": k, "messages": v, "reward": None if k == "unscored" else 1} | system
            for k, v in rows.items()
        ]
    )
    logs.write_tasks([{"question": words(200, 12)}], "test.jsonl")
    (logs.folder / "keep.py").write_text(
        "def is_good(row):\n"
        "    return row['columns']['topic'] == 't' and '!' not in row['messages'][-1]['content']\n"
    )
    conditions = {
        "where": "n_turns = 1 AND correct > 0 -- a comment",
        "function": "keep.py:is_good",
    }
    detectors = {"near_duplicates": 0.9, "contamination": "test.jsonl", "personal_data": "drop"}
    logs.amend(filter=conditions | detectors).run("weigh")
    reasons = dropped(logs)
    assert sorted(reasons.pop(n, "") for n in ("v1", "v2", "copy", "also good")) == [
        "",
        "",
        *["near_duplicate"] * 2,
    ]
    assert reasons == {
        "long": "where",
        "unscored": "where_null",
        "rude": "function",
        "leak": "contamination",
        "private": "personal_data",
    }
    for table in ("logs", "trajectories", "turns", "scores", "weights"):
        assert logs.column(f"SELECT count(*) FROM {table}") == [3]
    assert logs.column("SELECT task_id FROM tasks EXCEPT SELECT task_id FROM logs") == []


def test_a_template_that_all_prompts_share_makes_no_duplicates(logs):
    rows = [{"prompt": f"{words(0, 300)} Item {n} of {n}?", "response": "a"} for n in range(30)]
    logs.write(rows).amend(filter={"near_duplicates": 0.9}, train={"method": "sft"}).run("filter")
    assert dropped(logs) == {}


def test_of_near_duplicates_the_held_out_one_stays(logs):
    rows = [{"prompt": f"{words(100 * (n // 4))} {n}", "response": "a"} for n in range(40)]
    logs.write(rows, holdout=0.3).amend(train={"method": "sft"}).run("tasks")
    groups = "SELECT min(split) FROM tasks GROUP BY prompt[:8] ORDER BY prompt[:8]"
    before = logs.column(groups)
    logs.amend(filter={"near_duplicates": 0.9}).run("filter")
    assert logs.column("SELECT split FROM tasks ORDER BY prompt[:8]") == before
    assert "holdout" in before


def test_a_given_pair_goes_whole(logs):
    rows = [{"id": n, "prompt": f"Q{n}", "chosen": "a", "rejected": "b" * n} for n in (1, 9)]
    logs.write(rows).amend(
        filter={"where": "length(messages[-1].content) < 5"}, train={"method": "mdpo"}
    )
    assert logs.run("pair").manifest.counts["pairs"] == 1
    assert dropped(logs) == {"9/rejected": "where", "9/chosen": "other_side_filtered"}


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"where": "n_turn < 2"}, "filter.where cannot be used.*n_turns.*correct"),
        ({"where": "n_turns"}, "not true or false"),
        ({"where": "true; DROP TABLE tasks"}, "filter.where cannot be used"),
        ({"function": "keep.py:is_good"}, "filter.function: cannot import"),
        (
            {"contamination": [{"source": "tasks.jsonl", "prompt": "problem"}]},
            "'problem', which is missing",
        ),
    ],
)
def test_a_slip_is_found_before_anything_is_sampled(workspace, section, message):
    with pytest.raises(BadInputError, match=message):
        workspace.run("filter", {"filter": section})
    assert workspace.take_calls() == []


def test_a_function_that_fails_and_a_filter_that_leaves_nothing_stop_the_run(logs):
    (logs.folder / "keep.py").write_text("def is_good(row):\n    pass\n")
    logs.write([{"id": "a", "prompt": "Q", "response": "a", "reward": 1}])
    with pytest.raises(BadInputError, match=r"failed on a .*returned NoneType"):
        logs.run("filter", {"filter.function": "keep.py:is_good"})
    with pytest.raises(BadInputError, match="drops all 1 trajectories"):
        logs.run("filter", {"filter.where": "reward = 0"})
    with pytest.raises(BadInputError, match="no filter stage"):
        logs.run("filter")


def private_logs():
    def row(n, reward):
        own = f"user{n}@example.com"
        messages = [
            said("user", f"I am {own}"),
            said("assistant", None, tool_calls=[call("mail", to="boss@example.com", cc=own)]),
            said("tool", json.dumps({"sent": f"to\n{own}"}), tool_call_id="c1"),
            said("assistant", f"Done, {own.upper()}" + "!" * reward),
        ]
        return {
            "task_id": own,
            "messages": messages,
            "reward": reward,
            "answer": own,
            "meta": {"by": own},
        }

    bad = {"prompt": "Q", "response": "a", "label": "x@example.com"}
    return [*(row(n, reward) for n in range(3) for reward in (0, 1)), bad]


@pytest.mark.parametrize("method", ["mdpo", "sft"])
def test_training_exports_releases_and_reports_get_only_redacted_logs(logs, roomy_model, method):
    logs.write(private_logs(), skip_bad_rows=True).amend(filter={"personal_data": "redact"})
    logs.amend(policy={"model": str(roomy_model)}, train={"method": method}).run("score")
    for read in (
        lambda: logs.export("early.jsonl", table="trajectories"),
        lambda: driftline.report(logs.recipe, store=logs.store),
    ):
        with pytest.raises(BadInputError, match="--until filter"):
            read()
    _, page, card = train_and_read(logs, {})
    exported = logs.export("out.jsonl", format="openai", table="trajectories")
    trained = trained_rows(logs, {})
    logs.release(model=True)
    assert not ADDRESS.search(f"{page}{exported}{trained}{text_in(logs.store / 'release')}".lower())
    asked, called, result, _ = exported[0]["messages"]
    assert (asked["content"], result["content"]) == ("I am [EMAIL_1]", '{"sent": "to\\n[EMAIL_1]"}')
    assert called["tool_calls"][0]["function"]["arguments"] == '{"to":"[EMAIL_2]","cc":"[EMAIL_1]"}'
    assert (len(exported), len({row["task_id"] for row in exported}), exported[0]["answer"]) == (
        6,
        3,
        "[EMAIL_1]",
    )
    assert "Done, [EMAIL_1]!" in str(trained) and "6 redacted" in card


MAILED = script(["0", "1"], ["I am a@example.com: 4", "4", "5"], ["6"]) | {
    "sample.max_tokens": 30,
    "sample.environment.verifier": "exact",
    "train.max_steps": 1,
    "filter.personal_data": "redact",
}


def test_a_sampled_turn_that_is_redacted_gets_new_ids_and_loses_its_logprobs(workspace):
    settings = MAILED | {"train.method": "mdpo"}
    _, page, _ = train_and_read(workspace, settings)
    project = workspace.project(settings)
    chat, steps = Chat.load(project.policy), {s.label(1): s.artifact for s in project.steps()}
    assert "no longer the policy's own" in steps["filter sample"].manifest.warnings[0]
    before, after = (
        [one for group in groups_of(steps[n]) for one in group] for n in ("sample", "filter sample")
    )
    changed = 0
    for old, new in zip(before, after, strict=True):
        if not ADDRESS.search(str(old.messages)):
            assert new == old
            continue
        changed += 1
        [sampled], [trained] = token_sequences(old.turns), token_sequences(new.turns)
        assert chat.decode(trained.ids) == chat.decode(sampled.ids).replace(
            "a@example.com", "[EMAIL_1]"
        )
        assert new.turns[0] == old.turns[0] and [t.logprobs for t in new.turns[1:]] == [[], []]
        assert chat.decode(new.turns[1].token_ids) == "I am [EMAIL_1]: 4<|im_end|>"
        assert (new.events[0].event, new.events[0].turn) == ("redacted", 2)
    assert changed > 5 and not ADDRESS.search(
        page + text_in(workspace.store / "release", "*.parquet")
    )


def test_another_filter_samples_nothing_and_none_keeps_the_keys(workspace):
    plain = workspace.run("weigh")
    workspace.take_calls()
    assert workspace.run("weigh", {"filter": {}}).path == plain.path
    settings = {"filter.where": "n_turns < 3 AND split = 'train'", "filter.near_duplicates": 0.9}
    kept = workspace.run("weigh", settings).manifest.counts["weighted"]
    assert workspace.take_calls() == []
    assert set(dropped(workspace, settings).values()) == {"where"}
    assert 0 < kept == plain.manifest.counts["weighted"] - len(dropped(workspace, settings))


def test_a_releases_own_pairs_give_way_to_the_filter(workspace):
    workspace.release("sums", {"train.method": "mdpo"})
    settings = {"tasks": None, "sample": None, "trajectories": "sums@1", "train.method": "mdpo"}
    settings |= {"filter.where": "trajectory_id NOT LIKE '%/0'", "train.max_steps": 1}
    train_and_read(workspace, settings)
    assert not [row for row in workspace.sql("FROM pairs", settings) if "/0" in str(row)]


def test_a_branch_goes_with_its_parent(workspace):
    settings = {
        "train.method": "awr",
        "sample.branching": "tree",
        "filter.where": "hash(trajectory_id) % 3 > 0",
    }
    workspace.run("credit", settings)
    assert set(dropped(workspace, settings).values()) == {"where", "parent_filtered"}


def test_each_round_is_filtered_and_the_evaluation_is_not(workspace):
    settings = {
        "rounds": 2,
        "train.max_steps": 1,
        "evaluate.greedy": False,
        "filter.where": "n_turns < 3",
    }
    evaluation = workspace.run("evaluate", settings)
    assert evaluation.manifest.inputs["tasks"]["stage"] == "tasks"
    found = workspace.sql(
        "SELECT round, max(n_turns) AS most FROM trajectories GROUP BY 1 ORDER BY 1", settings
    )
    assert found == [{"round": 1, "most": 2}, {"round": 2, "most": 2}]
    assert workspace.sql("SELECT count(*) AS n FROM tasks", settings) == [{"n": 20}]


def test_demonstrations_are_filtered_too(workspace):
    rows = [{"question": f"Q{n}", "answer": "1", "shown": f"{n}@example.com"} for n in range(10)]
    workspace.write_tasks(rows)
    settings = {"tasks.demonstration": "{shown}", "train.method": "sft", "train.max_steps": 1}
    settings |= {"filter.personal_data": "redact"}
    train_and_read(workspace, settings)
    assert {loss for _, loss in trained_rows(workspace, settings)} == {"[EMAIL_1]<|im_end|>"}
    assert not ADDRESS.search(text_in(workspace.store / "release"))


def test_a_password_that_only_a_call_names_goes_from_the_prompt_too(logs):
    messages = [
        said("user", "Log in with hunter2xyz9"),
        said("assistant", None, tool_calls=[call("login", password="hunter2xyz9")]),
    ]
    rows = [{"id": name, "messages": messages} for name in ("Bo@example.com", "bo@example.com")]
    logs.write(rows).amend(filter={"personal_data": "redact"}, train={"method": "sft"})
    assert "hunter2" not in text_in(logs.release().path)
    assert logs.column("SELECT prompt FROM tasks") == ["Log in with [SECRET_1]"]
    assert logs.column("SELECT count(DISTINCT trajectory_id) FROM logs") == [2]


def test_one_question_about_other_documents_is_no_duplicate(logs):
    rows = [{"system": words(100 * n), "prompt": "Sum it up.", "response": "a"} for n in range(3)]
    logs.write(rows).amend(filter={"near_duplicates": 0.9}, train={"method": "sft"}).run("filter")
    assert dropped(logs) == {}
