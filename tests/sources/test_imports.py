"""Logs in each format become trajectories, and go on to every objective."""

import json
import math
import re

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from driftline import BadInputError
from driftline.core.records import token_sequences
from driftline.models.conversation import Conversation
from driftline.models.tool_calls import read_calls
from driftline.store.rows import stream_groups
from support.logs import attempts, call, dialogue
from support.models import save_tiny, tiny_chat, trl_template
from support.workspace import sums

ASKED, GOOD, BAD = (
    {"role": r, "content": t}
    for r, t in (("user", "Q"), ("assistant", "good"), ("assistant", "bad"))
)


def share(*texts):
    return [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(texts)]


def imported(logs, rows, **settings):
    """Each trajectory's texts, with its turns in brackets."""
    logs.write(rows, **settings).run("sample")
    found = {}
    for row in logs.sql("FROM logs"):
        texts = [
            m["content"]
            for m in logs.sql(f"FROM trajectories WHERE trajectory_id = '{row['trajectory_id']}'")[
                0
            ]["messages"]
        ]
        turns = [
            m["role"] == "assistant" and m.get("weight") != 0 for m in json.loads(row["messages"])
        ]
        found[row["trajectory_id"]] = " ".join(
            f"[{t}]" if is_turn else t for t, is_turn in zip(texts, turns, strict=True)
        )
    return found


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "good", "rejected": "bad"},
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {
            "prompt": "Q",
            "messages": [ASKED, GOOD],
            "chosen": [ASKED, GOOD],
            "rejected": [ASKED, BAD],
        },
        {
            "conversations": share("Q"),
            "chosen": share("", "good")[1],
            "rejected": share("", "bad")[1],
        },
        {"input": {"messages": [ASKED]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {" Prompt": json.dumps([ASKED]), "CHOSEN": str([GOOD]), "Rejected ": "bad"},
        {"messages": [ASKED, GOOD], "chosen": "good", "rejected": "bad"},
        {"chosen": "Q good", "rejected": "Q bad"},
        {"chosen": "\n\nHuman: Q\n\nAssistant: good", "rejected": "\n\nHuman: Q\n\nAssistant: bad"},
    ],
)
def test_every_form_of_a_pair(logs, row):
    assert imported(logs, [row | {"id": 1}]) == {"1/chosen": "Q [good]", "1/rejected": "Q [bad]"}
    assert logs.run("pair").read("pairs").select(["chosen_id", "rejected_id"]).to_pylist() == [
        {"chosen_id": "1/chosen", "rejected_id": "1/rejected"}
    ]


def test_an_eto_pair_has_several_turns_after_a_prompt_that_is_only_context(logs):
    row = {
        "id": 1,
        "prompt": share("rules", "OK", "Q"),
        "chosen": share("", "a", "seen", "b")[1:],
        "rejected": share("", "c")[1:],
    }
    assert imported(logs, [row]) == {
        "1/chosen": "rules OK Q [a] seen [b]",
        "1/rejected": "rules OK Q [c]",
    }


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"prompt": "Q", "completion": " 007"}, {}, {"1": "Q [ 007]"}),
        ({"prompt": [ASKED], "completion": [GOOD], "label": True}, {}, {"1": "Q [good]"}),
        (
            {"question": "Q", "responses": ["a", "b"], "system": "S"},
            {},
            {"1/0": "S Q [a]", "1/1": "S Q [b]"},
        ),
        ({"prompt": "Q", "response": '["a", "b"]'}, {}, {"1": 'Q [["a", "b"]]'}),
        (
            {"instruction": "Q", "input": "it", "output": "a", "History": [["H", "h"]]},
            {},
            {"1": "H h Q\n\nit [a]"},
        ),
        ({"prompt": "Q", "responses": [GOOD, BAD]}, {}, {"1/0": "Q [good]", "1/1": "Q [bad]"}),
        ({"prompt": "Q", "analysis": "[2, 3]"}, {"response": "analysis"}, {"1": "Q [[2, 3]]"}),
        ({"prompt": "Q", "response": json.dumps([GOOD])}, {}, {"1": f"Q [{json.dumps([GOOD])}]"}),
        (
            {"prompt": [GOOD | {"role": "system"}, ASKED], "completion": [ASKED, BAD]},
            {},
            {"1": "good Q [bad]"},
        ),
        ({"messages": [ASKED], "response": "a"}, {}, {"1": "Q [a]"}),
        (
            {"q": "Q", "x": {"t": "a"}, "y": {"t": "b"}},
            {"prompt": "{q}!", "response": ["x.t", "y.t"]},
            {"1/0": "Q! [a]", "1/1": "Q! [b]"},
        ),
        ({"question": "Q", "answer": "a"}, {"response": "answer"}, {"1": "Q [a]"}),
        ({"chat": share(*"QaRbS")}, {"messages": "chat"}, {"1": "Q [a] R [b] S"}),
        ({"messages": dialogue(*"QaRb")}, {"turns": "last"}, {"1": "Q a R [b]"}),
        (
            {"messages": [BAD, ASKED, BAD | {"weight": 0}, ASKED, GOOD]},
            {},
            {"1": "bad Q bad Q [good]"},
        ),
        (
            {"messages": [ASKED, GOOD | {"content": [{"type": "text", "text": "a"}, "b"]}]},
            {},
            {"1": "Q [a\nb]"},
        ),
        (
            {"messages": [ASKED, GOOD | {"reasoning_content": "hm"}]},
            {},
            {"1": "Q [<think>\nhm\n</think>\n\ngood]"},
        ),
    ],
)
def test_prompts_responses_and_dialogues(logs, row, settings, expected):
    assert imported(logs, [row | {"id": 1}], **settings) == expected


CALLED = [
    ASKED,
    {"role": "assistant", "content": None, "tool_calls": [call("find", city="Zürich", n=2)]},
    {"role": "tool", "tool_call_id": "c1", "content": "found"},
    GOOD,
]


@pytest.mark.parametrize(
    "message",
    [
        CALLED[1],
        {
            "role": "assistant",
            "tool_calls": [{"function": {"name": "find", "arguments": {"city": "Zürich", "n": 2}}}],
        },
        {
            "role": "assistant",
            "content": None,
            "function_call": call("find", city="Zürich", n=2)["function"],
        },
        {
            "from": "function_call",
            "value": '{"name": "find", "arguments": {"city": "Zürich", "n": 2}}',
        },
    ],
)
def test_every_form_of_a_call(logs, message):
    logs.write([{"messages": [ASKED, message, *CALLED[2:]]}]).run("sample")
    first, second = logs.sql("FROM turns ORDER BY turn")
    assert [vars(one)["arguments"] for one in read_calls(first["text"])] == [
        {"city": "Zürich", "n": 2}
    ]
    assert (first["tool_status"], second["tool_status"]) == ("logged", None)


def test_parquet_gives_what_json_does(logs):
    def calling(**arguments):
        function = {"name": "f", "arguments": arguments}
        return [ASKED, CALLED[1] | {"tool_calls": [{"function": function}]}, *CALLED[2:]]

    rows = [{"id": "x", "messages": calling(city="Oslo")}, {"id": "y", "messages": calling(n=1)}]
    before = logs.write(rows).run("sample").manifest.digest
    pq.write_table(pa.Table.from_pylist(rows), logs.folder / "logs.parquet")
    assert logs.run("sample", {"trajectories.source": "logs.parquet"}).manifest.digest == before


def test_ids_and_splits_come_from_the_content_and_no_row_is_lost(logs):
    rows = [{"messages": dialogue(f"Q{n % 50}", f"a{n % 70}")} for n in range(400)]
    before = logs.write(rows, holdout=0.3).run("tasks")
    assert logs.write(rows[::-1]).run("tasks").manifest.digest == before.manifest.digest
    assert logs.column("SELECT count(DISTINCT trajectory_id) FROM logs") == [400]
    assert before.manifest.counts["train"] + before.manifest.counts["holdout"] == 50


def test_rewards_or_else_answers_score_every_row_with_no_policy(logs, monkeypatch):
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *_, **__: pytest.fail("asked the Hub")
    )
    rows = [row for n in range(10) for row in attempts(f"{n}: 7", f"{n}: 8", task=n, answer=7)]
    assert sorted(logs.write(rows, holdout=0.5).scores().values()) == [0] * 10 + [1] * 10
    rewarded = [
        row | {"reward": reward} for row, reward in zip(rows, ["0,25", 0.5] * 10, strict=True)
    ]
    logs.write(rewarded).run("weigh")
    assert logs.column("SELECT DISTINCT total_return FROM weights ORDER BY 1") == [0.25, 0.5]
    assert logs.run("pair").manifest.counts["pairs"] == 10
    assert logs.states()["tokenize"] == "missing"
    with pytest.raises(BadInputError, match=r"no reward, label, pair or gold.*method=sft"):
        logs.write(attempts("a")).run("weigh")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Q"}, "no column holds a dialogue.*`tasks`"),
        ({"messages": [ASKED]}, "no assistant message"),
        ({"messages": "[{"}, "must be a list of messages"),
        ({"messages": [ASKED, {"role": "narrator", "content": "a"}]}, "message 2 .*'narrator'"),
        ({"messages": [ASKED, {"role": "assistant", "text": "a"}]}, "message 2 .*no `content`"),
        ({"messages": [ASKED | {"content": [{"type": "image_url"}]}, GOOD]}, "type 'image_url'"),
        ({"messages": [ASKED, {"from": "function_call", "value": "{oops"}]}, "not JSON"),
        ({"prompt": "R", "completion": [ASKED, GOOD]}, "does not hold the row's prompt"),
        ({"prompt": "Q", "chosen": "a"}, "no rejected side"),
        ({"prompt": "Q", "responses": ["a", None]}, "response is missing"),
        ({"prompt": "Q", "responses": ["a", "b"], "reward": 1}, "1 value.* for 2 response"),
        ({"prompt": "Q", "response": "a", "label": "maybe"}, "neither true nor false"),
        ({"prompt": "Q", "response": "a", "reward": "1,000"}, "not a plain number"),
    ],
)
def test_a_bad_row_is_named_or_on_request_skipped_and_counted(logs, row, message):
    logs.write([*attempts("a"), row, *attempts("b")])
    with pytest.raises(BadInputError, match=f"logs.jsonl, line 2: .*{message}.*skip_bad_rows"):
        logs.run("tasks")
    artifact = logs.run("tasks", {"trajectories.skip_bad_rows": True})
    assert [artifact.manifest.counts[n] for n in ("rows", "logs", "dropped_bad_row")] == [3, 2, 1]
    assert artifact.read("dropped")["id"].to_pylist() == ["logs.jsonl, line 2"]


def test_rows_that_contradict_each_other_are_refused(logs):
    with pytest.raises(BadInputError, match=r"line 2: the id 'a' also names.*line 1.*task_id"):
        logs.write(attempts("a", "a")).run("tasks")
    with pytest.raises(BadInputError, match=r"line 2: .*answer '8' here and '7' at .*line 1"):
        logs.write(attempts("a", answer=7) + attempts("b", answer=8)).run("tasks")


def trained_text(logs):
    """For each trajectory, its whole text with the tokens that carry loss in brackets."""
    chat, texts = tiny_chat(), {}
    for [trajectory] in (
        g[i : i + 1] for g in stream_groups(logs.run("tokenize")) for i in range(len(g))
    ):
        sequence = token_sequences(trajectory.turns)[-1]
        marks = zip(sequence.ids, [0, *sequence.turn], sequence.turn, strict=False)
        pieces = (
            ("⟦" * (now > 0) + "⟧" * (now == 0)) * (before != now) + chat.decode([i])
            for i, before, now in marks
        )
        texts[trajectory.trajectory_id] = "".join(pieces)
    return texts


def test_only_the_policys_turns_carry_loss_and_a_cut_off_one_has_no_stop_token(logs, model_folder):
    rows = [
        {"id": "x", "messages": [ASKED, GOOD, ASKED, BAD | {"weight": 0}, ASKED, GOOD, ASKED]},
        {"id": "cut", "prompt": "Q", "response": "go", "finish_reason": "length"},
    ]
    logs.write(rows).amend(policy={"model": str(model_folder)}, train={"method": "sft"})
    asked = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    assert trained_text(logs) == {
        "x": f"{asked}⟦good<|im_end|>⟧\n{asked}bad<|im_end|>\n{asked}⟦good<|im_end|>",
        "cut": f"{asked}⟦go",
    }


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_instruct_2507", "llama3_1", "qwen3_6"])
def test_calls_are_trained_as_the_policys_template_writes_them(logs, tmp_path, name):
    model = save_tiny(tmp_path / "model", template=trl_template(name))
    arguments = {"city": "<|im_end|>", "n": 2}
    calls = [{"type": "function", "function": {"name": "find", "arguments": arguments}}]
    message = {"role": "assistant", "content": "", "tool_calls": calls}
    logs.write([{"messages": [ASKED, message]}]).amend(
        policy={"model": str(model)}, train={"method": "sft"}
    )
    [[trajectory]] = stream_groups(logs.run("tokenize"))
    chat, [turn] = tiny_chat(trl_template(name)), trajectory.turns
    served = chat.tokenizer.apply_chat_template([ASKED, message], tokenize=False)
    assert turn.text in served and read_calls(turn.text)[0].name == "find"
    assert turn.token_ids.count(chat.end_of_turn) == 1


@pytest.mark.parametrize("method", ["drift", "mdpo", "mkto", "dmpo", "sft"])
def test_logs_with_calls_reach_every_objective(logs, model_folder, method):
    rows = [
        {"task_id": task, "reward": reward, "messages": [*CALLED[:3], last, ASKED]}
        for task in "ab"
        for reward, last in ((1, GOOD), (0, BAD))
    ]
    rows[2]["messages"][0] = rows[3]["messages"][0] = ASKED | {"content": "R"}
    trained = (
        logs.write(rows).amend(policy={"model": str(model_folder)}, train={"method": method}).run()
    )
    assert (trained.manifest.stage, trained.manifest.counts["steps"]) == ("train", 1)
    assert ("plain samples" in str(trained.manifest.warnings)) == (method == "drift")
    assert (
        logs.column("SELECT count(*) FROM turns WHERE len(token_ids) > 0")
        == [8]
        == logs.column("SELECT count(*) FROM turns")
    )
    if method in ("mdpo", "dmpo"):
        assert logs.column("SELECT value FROM training_log WHERE metric = 'loss'") == [
            pytest.approx(math.log(2), abs=1e-5)
        ]


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_6", "nemotron_3_nano", "glm4moe", "gptoss", "deepseek_r1_distill"]
)
def test_a_reply_without_reasoning_starts_as_the_template_would_have_it(name):
    chat = tiny_chat(trl_template(name))
    conversation = Conversation(chat, [ASKED])
    trained = chat.decode(conversation.context + conversation.write(GOOD)[:-1])
    if name.startswith(("deepseek", "nemotron")):  # these rewrite even a last reply's thought
        assert re.search(r"<think>\n</think>\n+good\Z", trained)
    else:
        assert chat.render_finished([ASKED, GOOD]).startswith(trained)
    conversation.add_feedback([ASKED])
    assert chat.decode(conversation.context) == chat.render([ASKED, GOOD, ASKED])


@pytest.mark.parametrize("method", ["sft", "mkto"])
def test_a_dialogue_that_the_template_refuses_is_named_or_skipped(logs, tmp_path, method):
    model = save_tiny(tmp_path / "model", template=trl_template("gemma"))
    dialogues = {
        "greets": [GOOD, *dialogue("G", "a")],
        "twice": [ASKED, ASKED, GOOD],
        "plain": dialogue("P", "a"),
    }
    logs.write([{"id": name, "messages": m, "label": True} for name, m in dialogues.items()])
    logs.amend(policy={"model": str(model)}, train={"method": method})
    with pytest.raises(BadInputError, match=r"Trajectory greets: .*skip_bad_rows"):
        logs.run()
    counts = logs.run("train", {"trajectories.skip_bad_rows": True}).manifest.counts
    assert (counts["rows"], counts["dropped_template_refuses"]) == (2, 1)


def test_check_tries_the_policy_of_an_import(logs, model_folder):
    logs.write(attempts("a", reward=1)).amend(policy={"model": str(model_folder)})
    with pytest.raises(BadInputError, match="nope"):
        logs.check({"train.lora.target_modules": ["nope"]})


def test_given_pairs_and_labels_are_kept_whatever_a_scorer_says(logs, model_folder):
    pairs = [
        {"id": n, "prompt": f"Q{n}", "chosen": "8", "rejected": r, "answer": 7}
        for n, r in enumerate("78")
    ]
    logs.write(pairs).score_with(correct="math").run("pair")
    assert logs.column("SELECT chosen_id FROM pairs ORDER BY 1") == ["0/chosen", "1/chosen"]
    assert logs.run("pair", {"pair.rule": "random"}).read("pairs")["chosen_id"].to_pylist() == [
        "0/rejected"
    ]

    labels = {"a": True, "b": "FALSE", "c": 1, "too long": True}
    rows = [
        {"id": n, "prompt": n * 99 if " " in n else n, "completion": "8", "label": v, "answer": 7}
        for n, v in labels.items()
    ]
    trained = (
        logs.write(rows).amend(policy={"model": str(model_folder)}, train={"method": "mkto"}).run()
    )
    assert logs.column("SELECT desirable FROM labels ORDER BY trajectory_id") == [
        True,
        False,
        True,
        True,
    ]
    assert (trained.manifest.counts["rows"], trained.manifest.counts["dropped_too_long"]) == (3, 1)


def test_a_limit_in_tokens_brings_the_tokenizer_forward(logs, model_folder):
    logs.write(attempts("7", "it is 7", answer=7)).amend(
        policy={"model": str(model_folder)}, reward={"length_penalty": 0.1}
    )
    logs.run("weigh")
    assert logs.column("SELECT total_return FROM weights ORDER BY 1") == pytest.approx([0.2, 0.8])


def test_an_import_is_evaluated_on_tasks_of_its_own(logs, model_folder, capsys):
    logs.write([{"messages": dialogue(sums(1)[0]["question"], "3")}]).write_tasks(
        sums(5), "test.jsonl"
    )
    logs.amend(policy={"model": str(model_folder)}, train={"method": "sft"})
    assert logs.check().manifest.counts["logs"] == 1
    logs.amend(
        evaluate={
            "tasks": "test.jsonl",
            "metric": {"kind": "exact"},
            "sampler": {"kind": "support.scripted:Solver", "skill": 1},
        }
    )
    logs.run()
    assert "trains on 1 of the held-out prompts" in capsys.readouterr().err
    assert (
        logs.column("SELECT solved FROM evaluations JOIN evaluation_tasks USING (task_id)")
        == [True] * 10
    )


def test_on_policy_sft_plays_the_prompts_of_logs(logs, model_folder):
    logs.write(
        [{"messages": dialogue(row["question"], "?"), "answer": row["answer"]} for row in sums(4)]
    )
    sample = {"sampler": "support.scripted:Solver", "per_task": 4}
    logs.amend(
        policy={"model": str(model_folder)},
        sample=sample,
        train={"method": "on_policy_sft", "max_steps": None},
    )
    assert logs.run().manifest.counts["trajectories"] == 16
