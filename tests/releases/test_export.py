"""Exports load in the tools that they are for, and import again as they were."""

import json

import datasets
import pytest
from openai.types.chat import ChatCompletionMessageParam
from pydantic import TypeAdapter
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer, SFTConfig, SFTTrainer

import driftline
from driftline import BadInputError, Task
from driftline.core.logs import calls_of, with_call_ids
from driftline.scorers.cases import Case
from support.logs import Logs, call
from support.models import tiny_chat, tiny_model, tiny_tokenizer, trl_template
from support.scripted import Replies, play

TOOLS = [
    {"type": "function", "function": {"name": "pay", "description": "Pays.", "parameters": {}}}
]
TYPED = {
    "id": "c0",
    "type": "function",
    "function": {"name": "pay", "arguments": '{"sum":3.10, "to":"007"}'},
}


def conversation(task, last):
    return [
        {"role": "system", "content": "Help."},
        {"role": "user", "content": [{"type": "text", "text": f"Pay {task}\u2028"}]},
        {"role": "assistant", "content": None, "tool_calls": [TYPED]},
        {"role": "tool", "content": "paid", "tool_call_id": "c0"},
        {
            "role": "assistant",
            "content": "One more.",
            "tool_calls": [call("pay", sum=[1, None], to={"a": True})],
        },
        {"role": "tool", "content": "paid", "tool_call_id": "c1"},
        {"role": "assistant", "content": last},
        {"role": "user", "content": "Thanks"},
    ]


ROWS = [
    {
        "id": f"{task}{reward}",
        "task_id": task,
        "reward": reward,
        "tools": TOOLS,
        "messages": conversation(task, last),
    }
    for task in "ab"
    for reward, last in enumerate(("No.", "Done."))
]


@pytest.fixture
def paired(logs):
    logs.write(ROWS).run("weigh")
    logs.amend(train={"method": "mkto"}).run("pair")
    return logs


def test_openai_messages_leave_as_they_came(paired):
    rows = paired.export("out.jsonl", format="openai", table="trajectories")
    assert [{name: row[name] for name in ROWS[0]} for row in rows] == ROWS
    assert [row["weight"] for row in rows] == pytest.approx([0, 2, 0, 2], abs=1e-3)
    for message in rows[0]["messages"]:
        TypeAdapter(ChatCompletionMessageParam).validate_python(message)
    plain = paired.export("plain.jsonl", format="openai", table="trajectories", plain=True)
    assert plain[0].keys() == {"messages", "tools"}


@pytest.mark.parametrize("form", ["trl", "openai", "sharegpt"])
@pytest.mark.parametrize("table", ["trajectories", "pairs", "labels"])
def test_calls_tools_pairs_and_labels_survive_a_round_trip(paired, tmp_path, form, table):
    def essence(logs):
        rows = logs.sql("FROM logs ORDER BY task_id, reward")
        dialogues = [json.loads(row["messages"], parse_float=str) for row in rows]
        calls = [[c for m in messages for c in calls_of(m)] for messages in dialogues]
        assert [len(made) for made in calls] == [2] * len(ROWS)
        return str(calls).replace("'3.10'", "3.10"), [
            (r["task_id"], r["reward"], r["tools"]) for r in rows
        ]

    again = Logs(tmp_path / "again").write(paired.export("out.jsonl", format=form, table=table))
    (again.folder / "logs.jsonl").write_bytes((paired.folder / "out.jsonl").read_bytes())
    again.run("sample")
    assert essence(again) == essence(paired)
    assert again.sql("SELECT text FROM turns ORDER BY ALL") == paired.sql(
        "SELECT text FROM turns ORDER BY ALL"
    )


def test_sharegpt_alternates_and_says_what_had_no_room(paired, capsys):
    row = paired.export("out.jsonl", format="sharegpt", table="trajectories")[0]
    speakers = [turn["from"] for turn in row["conversations"]]
    assert speakers == [
        "human",
        "function_call",
        "observation",
        "function_call",
        "observation",
        "gpt",
    ]
    assert (row["system"], json.loads(row["tools"])) == ("Help.", [TOOLS[0]["function"]])
    warnings = capsys.readouterr().err
    assert "4 message(s) after a last reply" in warnings and "4 text(s) beside a call" in warnings


@pytest.mark.parametrize(
    ("table", "trainer", "config"),
    [
        ("trajectories", SFTTrainer, SFTConfig),
        ("pairs", DPOTrainer, DPOConfig),
        ("labels", KTOTrainer, KTOConfig),
    ],
)
def test_trls_own_trainers_take_a_step_on_an_export(paired, tmp_path, table, trainer, config):
    paired.export("out.jsonl", table=table)
    rows = datasets.load_dataset(
        "json", data_files=str(paired.folder / "out.jsonl"), cache_dir=tmp_path
    )["train"]
    tiny_model(max_position_embeddings=2048).save_pretrained(tmp_path / "model")
    tokenizer = tiny_tokenizer(trl_template("qwen2_5"))
    options = {
        "max_steps": 1,
        "per_device_train_batch_size": 2,
        "max_length": None,
        "bf16": False,
        "use_cpu": True,
    }
    arguments = config(tmp_path / "out", save_strategy="no", report_to="none", **options)
    stock = trainer(
        str(tmp_path / "model"), args=arguments, train_dataset=rows, processing_class=tokenizer
    )
    assert stock.train().global_step == 1
    first = stock.train_dataset[0]
    text = "".join(tokenizer.decode(ids) for name, ids in first.items() if name.endswith("_ids"))
    assert '"arguments": {"sum": 3.1, "to": "007"}' in text and "Pays." in text


def test_a_sample_is_exported_with_its_weights_by_the_command_line(workspace):
    workspace.run("weigh")
    done = workspace.cli("export", "out.json", "--split", "train")
    assert done.stdout == "out.json: 60 trajectories (60 train)\n"
    rows = json.loads((workspace.folder / "out.json").read_text())
    stored = {
        r["trajectory_id"]: r
        for r in workspace.sql("FROM trajectories JOIN weights USING (trajectory_id)")
    }
    assert len(rows) == 60
    assert all(
        (r["messages"], r["weight"]) == (stored[r["id"]]["messages"], stored[r["id"]]["weight"])
        for r in rows
    )


def test_what_a_trainer_would_trip_over_or_misread_is_counted(logs, capsys):
    rows = [
        {"task_id": task, "prompt": prompt, "response": "x" * n, "reward": n}
        for task, prompts in (("same", "aa"), ("differs", "bc"))
        for n, prompt in enumerate(prompts, start=1)
    ]
    logs.amend(trajectories={"known_by": "task_id"})
    logs.write([*rows, {"prompt": "d", "response": "The ans", "finish_reason": "length"}]).run(
        "pair"
    )
    assert [row["task_id"] for row in logs.export("pairs.jsonl", table="pairs")] == ["same"]
    assert str(logs.export("all.jsonl")).count("'finish_reason': 'length'") == 1
    warnings = capsys.readouterr().err
    assert "1 pair(s) whose sides share no prompt" in warnings and "1 cut-off turn(s)" in warnings


def test_sampled_calls_become_structured_ones():
    reply = 'Let me see.\n<tool_call>\n{"name": "pay", "arguments": {"sum": 1}}\n</tool_call>'
    trajectory = play(tiny_chat(), Replies(tiny_chat(), reply))
    trajectory.messages[2]["role"] = trajectory.messages[4]["role"] = "tool"
    case = Case(Task("t", "train", "?", ""), trajectory)
    _, called, output, *_ = with_call_ids(case.as_log_messages(has_tools=True))
    assert (called["content"], calls_of(called)) == (
        "Let me see.",
        [{"name": "pay", "arguments": {"sum": 1}}],
    )
    assert output["tool_call_id"] == called["tool_calls"][0]["id"]
    assert list(with_call_ids(case.as_log_messages(has_tools=False)))[2]["role"] == "user"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("logs.jsonl", {}, "already exists"),
        ("out.csv", {}, "a .jsonl or a .json"),
        ("out.jsonl", {"format": "sharegtp"}, "Did you mean 'sharegpt'"),
        ("out.jsonl", {"table": "pairs"}, "--until pair"),
        ("out.jsonl", {"split": "holdout"}, "has no trajectories"),
    ],
)
def test_an_export_that_cannot_be_made_says_why(logs, name, options, message):
    logs.write(ROWS).run("sample")
    with pytest.raises(BadInputError, match=message):
        driftline.export(logs.recipe, logs.folder / name, store=logs.store, **options)
