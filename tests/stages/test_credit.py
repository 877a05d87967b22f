"""Turn-level credit from a recipe to a training step."""

import json

import pytest
from transformers import AutoModelForCausalLM

import driftline
from driftline import BadInputError
from driftline.core.records import turn_alone
from support.models import reference_logprobs, tiny_chat
from support.training import logged, trajectory
from support.whole_way import groups_of, train_and_read, trained_rows
from support.workspace import sums

AWR = {"train.method": "awr"}
PROBED = {"score.scorers": {"probe": "gold_probe", "correct": "math"}}
FAILS_ON_8 = "def score(reply):\n    return 1 / (reply != '8') * len(reply)\n"


@pytest.mark.parametrize(
    "settings",
    [
        {"credit": {"rule": "trloo", "weights": "filter"}},
        {"credit": "match_tir"},
        {"credit.rule": {"kind": "mt_grpo", "scorer": "correct"}},
        PROBED | {"credit": "tips"},
        PROBED | {"credit": "trace"},
    ],
    ids=["trloo", "match_tir", "mt_grpo", "tips", "trace"],
)
def test_each_rule_reaches_a_training_step(workspace, settings):
    settings = AWR | settings | {"train.max_steps": 1}
    counts = workspace.run("train", settings).manifest.counts
    weighted = "SELECT count(weight) AS n FROM advantages JOIN tasks USING (task_id) WHERE split = "
    assert counts["steps"] == 1
    assert [{"n": counts["rows"]}] == workspace.sql(weighted + "'train'", settings)


def test_igpo_works_with_show_the_card_and_the_report(workspace):
    settings = AWR | PROBED | {"credit": {"rule": "igpo", "drop_unsolved": True}}
    _, page, card = train_and_read(workspace, settings)
    assert "Credit by turn" in page and "DRIFT" not in page
    assert "weighted turns" in card and "igpo" in card and "own log-probabilities" in card
    shown = str(driftline.show(workspace.recipe, overrides=settings, store=workspace.store))
    assert "score probe, turn 0: -" in shown and "turn 1: advantage" in shown


def test_the_first_loss_is_the_weighted_mean_over_single_turns(workspace, model_folder):
    settings = AWR | {"train.batch_size": 1000}
    trained, model = (
        workspace.run("train", settings),
        AutoModelForCausalLM.from_pretrained(model_folder),
    )
    rows = workspace.sql(
        """SELECT trajectory_id, turn, weight, advantage, messages, token_ids
        FROM advantages JOIN turns USING (trajectory_id, turn)
        JOIN trajectories USING (trajectory_id, task_id) JOIN tasks USING (task_id)
        WHERE split = 'train'""",
        settings,
    )
    chat, total = tiny_chat(), 0
    for row in rows:
        history = chat.encode(chat.render(row["messages"][: 2 * row["turn"] - 1]))
        logprobs = reference_logprobs(model, history + row["token_ids"])[len(history) :]
        assert row["weight"] == pytest.approx(2.718281828 ** row["advantage"])
        total -= row["weight"] * logprobs.mean().item()
    assert {row["turn"] for row in rows} == {1, 2, 3}
    assert logged(trained, "loss")[1] == pytest.approx(total / len(rows), rel=1e-4)


def test_the_probe_is_the_models_log_probability_of_each_form(workspace, model_folder):
    workspace.write_tasks([row | {"aliases": ["<|im_end|>"]} for row in sums(8)])
    [group, *_] = groups_of(workspace.run("sample", PROBED))
    longest = max(group, key=lambda one: len(one.turns))
    workspace.run("score", PROBED)
    rows = workspace.sql(
        f"""SELECT turn, value, detail, tasks.answer FROM scores JOIN trajectories
        USING (trajectory_id) JOIN tasks USING (task_id) WHERE scorer = 'probe'
        AND trajectory_id = '{longest.trajectory_id}' AND turn IS NOT NULL ORDER BY turn""",
        PROBED,
    )
    assert [row["turn"] for row in rows] == list(range(len(longest.turns))) and len(rows) > 1
    model, chat = AutoModelForCausalLM.from_pretrained(model_folder), tiny_chat()
    for row in rows:
        before = chat.encode(
            chat.render(longest.messages[: 2 * row["turn"] + 1]) + "The answer is "
        )
        expected = reference_logprobs(model, before + chat.encode(row["answer"]))[len(before) :]
        assert row["value"] == pytest.approx(expected.mean().item(), abs=1e-4)
        assert [form["tokens"] for form in json.loads(row["detail"])] == [len(expected), 10]


def test_turns_become_kto_labels_with_partners_that_are_turns(workspace):
    settings = {"train.method": "mkto", "credit": "trloo"}
    model, _, card = train_and_read(workspace, settings)
    rows = workspace.sql(
        """SELECT advantage, desirable, partner_turn FROM advantages
        LEFT JOIN labels USING (trajectory_id, turn)""",
        settings,
    )
    assert all(r["desirable"] == (r["advantage"] > 0 if r["advantage"] else None) for r in rows)
    assert {row["partner_turn"] for row in rows} == {None, 1, 2, 3}
    assert logged(model, "loss")[1] == pytest.approx(0.5, abs=1e-5)  # the reference's values fit
    assert {trained.count("<|im_end|>") for _, trained in trained_rows(workspace, settings)} == {1}
    assert "labelled turns" in card


def test_an_export_of_turns_ends_on_each_and_masks_those_before(workspace):
    workspace.run("credit", AWR)
    file = workspace.folder / "turns.jsonl"
    driftline.export(workspace.recipe, file, overrides=AWR, store=workspace.store)
    rows = list(map(json.loads, file.read_text().splitlines()))
    assert len(rows) == workspace.sql("SELECT count(*) AS n FROM turns", AWR)[0]["n"]
    for row in rows:
        weights = [m.get("weight", 1) for m in row["messages"] if m["role"] == "assistant"]
        assert weights == [0] * (row["turn"] - 1) + [1] and row["weight"] > 0
    again = {"tasks": None, "sample": None, "trajectories": "turns.jsonl"}
    assert workspace.run("sample", again).manifest.counts["turns"] == len(rows)


def test_logged_turns_are_siblings_only_after_the_same_messages(workspace):
    def log(earlier, reply, reward):
        said = [("user", "Q"), ("assistant", earlier), ("user", "Again"), ("assistant", reply)]
        messages = [{"role": role, "content": text} for role, text in said]
        messages[1]["weight"] = 0
        return {"id": reply, "task_id": "t", "messages": messages, "reward": reward}

    workspace.write_tasks([log("A", "best", 2), log("B", "good", 1), log("B", "bad", 0)])
    source = {"source": "tasks.jsonl", "holdout": 0, "validation": 0}
    settings = {"tasks": None, "sample": None, "trajectories": source, "pair.rule": "siblings"}
    [pair] = workspace.run("pair", settings).read("pairs").to_pylist()
    assert (pair["chosen_id"], pair["rejected_id"]) == ("good", "bad")


def test_a_reward_that_the_rule_does_not_read_gets_a_warning(workspace, capsys):
    workspace.check(AWR | {"reward.length_penalty": 0.5})
    assert "`reward` has no effect on the credit rule trloo" in capsys.readouterr().err


def test_a_failed_score_gives_no_advantage_and_moves_no_baseline(workspace):
    (workspace.folder / "mine.py").write_text(FAILS_ON_8)
    settings = AWR | {"score.scorers": {"correct": "math", "long": "mine.py:score"}}
    settings |= {"score.max_failure_rate": 1, "credit.rule": {"kind": "trloo", "scorer": "long"}}
    counts = workspace.run("credit", settings).manifest.counts
    [failed] = workspace.sql(
        "SELECT count(DISTINCT trajectory_id) AS n FROM turns WHERE text = '8'"
    )
    assert counts["dropped_failed_score"] == failed["n"] > 0
    totals = workspace.sql(
        """SELECT sum(advantage) AS s, max(advantage) AS largest FROM advantages
        GROUP BY task_id, turn""",
        settings,
    )
    assert any(row["largest"] for row in totals)
    assert [row["s"] for row in totals] == pytest.approx([0] * len(totals), abs=1e-6)


def test_a_turn_that_is_too_long_is_counted_and_its_earlier_turns_stay(workspace):
    settings = AWR | {"train.max_length": 60}
    manifest = workspace.run("train", settings).manifest
    assert manifest.counts["turns_too_long"] and "dropped_too_long" not in manifest.counts
    assert "longer than train.max_length" in manifest.warnings[0]


def test_equal_rewards_are_no_signal(workspace):
    with pytest.raises(BadInputError, match="no training turn has an advantage"):
        workspace.run("train", AWR | {"sample.sampler.skill": 1})


def test_logs_get_credit_and_a_release_keeps_its_own(workspace):
    settings = AWR | {"credit": {"rule": "match_tir", "beta": 2}}
    release = workspace.release("turns", settings)
    query = "FROM advantages ORDER BY ALL"
    imported = AWR | {"tasks": None, "trajectories": "turns@1", "sample": None}
    assert workspace.run("train", imported).manifest.counts["rows"]
    assert workspace.sql(query, imported) == workspace.sql(query, settings)
    assert release.manifest.counts["advantages"]
    anew = imported | {"credit": "trloo"}
    workspace.run("credit", anew)
    assert workspace.sql(query, anew) != workspace.sql(query, settings)


def test_a_turn_alone_keeps_the_context_that_it_was_sampled_in():
    turns = trajectory("t", [1], [2], [3], forgetful=True).turns
    [second] = turn_alone(turns, 2)
    assert (second.context_added, second.token_ids) == ([10, 11, 30, 31, 32], [2])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"credit": "igpo"}, "igpo needs `probe: {kind: gold_probe}`"),
        ({"train.method": "mkto", "credit": "trloo", "rounds.previous": 2}, "rounds.previous"),
        ({"credit": "trlo"}, "Did you mean 'trloo'"),
        ({"credit.rule": {"kind": "mt_grpo", "scorer": "step"}}, "no scorer named 'step'"),
        ({"score.scorers": {"probe": "gold_probe"}}, "does not say whether a task was solved"),
        (PROBED | {"credit.rule": {"scorer": "probe"}}, "is a probe, and no reward"),
        (PROBED | {"reward.terms": {"correct": 1, "probe": 1}}, "a probe is no reward"),
    ],
)
def test_a_rule_without_what_it_needs_is_refused(workspace, settings, message):
    with pytest.raises(BadInputError, match=message):
        workspace.project(AWR | settings)
