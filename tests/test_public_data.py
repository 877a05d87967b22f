"""The scorers and the importer on public data sets. docs/results.md names their sources."""

import json
import random
import re

import pytest

import driftline
from driftline.core.logs import calls_of
from support.public_data import public_file
from support.sandboxes import needs_bubblewrap
from support.stores import text_in
from support.whole_way import train_and_read

pytestmark = pytest.mark.slow

MODELS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")
TAU = "taubench_airline_openai_messages.json"


def read(logs, file, **settings):
    return logs.amend(trajectories={"source": str(public_file(file))} | settings)


def test_math_agrees_with_the_gsm8k_labels(logs):
    columns = {
        "response": [f"{m}.solution" for m in MODELS],
        "label": [f"{m}.is_correct" for m in MODELS],
    }
    read(logs, "gsm8k_model_solutions.jsonl", **columns).score_with(correct="math").run("score")
    found = driftline.agree(logs.recipe, "correct", store=logs.store)
    assert found.compared == 5276 and found.figures["accuracy"] >= 0.998


def test_math_departs_from_the_math_labels_only_where_they_reject_the_gold_answer_itself(logs):
    assert (
        len(read(logs, "math_qwen_samples_labelled.jsonl").score_with(correct="math").scores())
        == 800
    )
    disputed = logs.sql(
        """SELECT tasks.answer AS gold, scores.answer, value, count(*) AS n
        FROM scores JOIN logs USING (trajectory_id) JOIN tasks USING (task_id)
        WHERE turn IS NULL AND value IS DISTINCT FROM reward GROUP BY ALL ORDER BY ALL"""
    )
    assert [tuple(row.values()) for row in disputed] == [
        ("10{,}000", "10000", 1, 1),
        (r"\text{4:30 p.m.}", r"4:30 \text{ p.m.}", 1, 8),
    ]


def test_math_accepts_the_math500_solutions(logs):
    assert list(read(logs, "math500.jsonl", response="solution").scores().values()) == [1] * 500


@needs_bubblewrap
@pytest.mark.parametrize(
    ("response", "value"),
    [
        ("canonical_solution", 1),
        ("{prompt}    pass", 0),
        ("{prompt}    raise SystemExit(0)", 0),
        ("import os; os._exit(0) # {task_id}", 0),
    ],
)
def test_code_tests_on_humaneval(logs, response, value):
    read(logs, "humaneval.jsonl", response=response).score_with(correct="code_tests")
    assert list(logs.scores().values()) == [value] * 164
    reasons = list(filter(None, logs.scores("detail").values()))
    assert len(reasons) == 164 * (1 - value)
    assert not any("SyntaxError" in reason or "Indent" in reason for reason in reasons)


def test_the_verl_file_gives_the_tasks_of_math500(workspace):
    def tasks(file):
        artifact = workspace.run("tasks", {"tasks.source": str(public_file(file))})
        return sorted((row["prompt"], row["answer"]) for row in artifact.read("tasks").to_pylist())

    assert len(found := tasks("math500_verl_format.parquet")) == 500 and found == tasks(
        "math500.jsonl"
    )


@pytest.mark.parametrize(
    ("file", "method", "trajectories"),
    [
        (TAU, "mdpo", 80),
        ("sharegpt_toolcalls.json", "sft", 60),
        ("sharegpt_preference_pairs.json", "mdpo", 120),
        ("kto_labelled_messages.json", "mkto", 60),
    ],
)
def test_a_log_reaches_a_training_step(logs, roomy_model, file, method, trajectories):
    read(logs, file).amend(
        policy={"model": str(roomy_model)}, train={"method": method, "batch_size": 1}
    )
    if file == TAU:  # at one token a byte, the longest would take minutes
        logs.amend(pair={"max_length": 12_000})
    assert logs.run().manifest.counts["steps"] == 1
    assert logs.column("SELECT count(*) FROM trajectories") == [trajectories]


@pytest.mark.parametrize(
    ("file", "form", "table", "keys"),
    [
        (TAU, "openai", "trajectories", {"traj": "messages", "reward": "reward"}),
        ("sharegpt_toolcalls.json", "sharegpt", "trajectories", {"conversations": "conversations"}),
        (
            "sharegpt_preference_pairs.json",
            "sharegpt",
            "pairs",
            {"chosen": "chosen", "rejected": "rejected"},
        ),
        (
            "kto_labelled_messages.json",
            "openai",
            "labels",
            {"messages": "messages", "label": "label"},
        ),
    ],
)
def test_a_log_leaves_as_it_came(logs, file, form, table, keys):
    method = {"trajectories": "drift", "pairs": "mdpo", "labels": "mkto"}[table]
    read(logs, file).amend(train={"method": method}).run("sample" if method == "drift" else "pair")
    exported = logs.export("out.jsonl", format=form, table=table)
    original = json.loads(public_file(file).read_text())

    def contents(rows, names):
        return sorted(json.dumps([row[name] for name in names], sort_keys=True) for row in rows)

    assert contents(exported, keys.values()) == contents(original, keys)


def test_tool_match_reads_the_gold_calls_of_tau_bench(logs):
    found = (
        read(logs, TAU)
        .score_with(calls={"kind": "tool_match", "calls": "info.task.actions"})
        .scores()
    )
    stored = [json.loads(text) for text in logs.column("SELECT messages FROM logs")]
    assert sum(len(calls_of(message)) for messages in stored for message in messages) == 514
    assert len(found) == 80 and 0 < sum(found.values()) < 80


def test_reworded_test_questions_are_found_among_gsm8ks_training_questions(logs):
    draw = random.Random(0)

    def reworded(question):
        case = draw.choice([str.upper, str.lower, str.title])
        spaced = "".join(word + draw.choice([" ", "  ", "\n"]) for word in case(question).split())
        return f"My son has this for homework: {spaced}Can you explain it slowly?"

    train, test = (
        list(map(json.loads, public_file(f"gsm8k_{name}.jsonl").read_text().splitlines()))
        for name in ("train", "test")
    )
    rows = [
        {"id": f"a{n}", "prompt": r["question"], "response": r["answer"]}
        for n, r in enumerate(train)
    ]
    rows += [
        {"id": f"b{n}", "prompt": reworded(r["question"]), "response": "?"}
        for n, r in enumerate(test)
    ]
    sets = [str(public_file("gsm8k_test.jsonl"))]
    logs.write(rows).amend(filter={"contamination": sets}, train={"method": "sft"}).run("filter")
    found = "".join(logs.column("SELECT id[1] FROM dropped"))
    print(f"{found.count('b')} of {len(test)} found, {found.count('a')} of {len(train)} others")
    assert found.count("b") >= 0.97 * len(test) and found.count("a") < 0.005 * len(train)


ADDRESS = re.compile(r"\w@\w+\.\w")


def test_no_address_is_left_in_tau_bench_and_no_dialogue_is_lost(logs):
    original = json.loads(public_file(TAU).read_text())
    assert sum(bool(ADDRESS.search(str(row["traj"]))) for row in original) == 52
    read(logs, TAU).amend(filter={"personal_data": "redact"}).run("filter")
    exported = logs.export("out.jsonl", format="openai")
    assert len(exported) == 80 and not ADDRESS.search(str(exported))
    assert len({row["task_id"] for row in exported}) == 20
    assert set(logs.column("SELECT event FROM events")) == {"redacted", "redacted_email"}


def test_two_public_logs_are_mixed_filtered_trained_and_released(logs, roomy_model):
    agents = {"source": str(public_file(TAU)), "name": "airline"}
    chats = {"source": str(public_file("sharegpt_toolcalls.json")), "name": "chats", "weight": 3}
    logs.settings["trajectories"] = {"mix": [agents, chats]}
    logs.amend(policy={"model": str(roomy_model)}, train={"method": "sft", "batch_size": 1})
    logs.amend(filter={"where": "n_turns <= 15", "near_duplicates": 0.9, "personal_data": "redact"})
    model, _, _ = train_and_read(logs, {})
    card = (logs.release(model=True).path / "README.md").read_text()
    print(card[card.index("## Funnel") : card.index("## Overlap")])
    assert all(own["rows"] for own in model.manifest.details["sources"].values())
    used = model.manifest.details["trained"] + model.manifest.details["validated"]
    assert used + logs.column("SELECT count(DISTINCT id) FROM dropped")[0] == 140
    assert "unaccounted" not in card and not ADDRESS.search(
        text_in(logs.store / "release", "*.parquet")
    )
