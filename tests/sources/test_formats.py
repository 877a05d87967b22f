"""Every producer's log gives the same dialogue, and what is not read is reported."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from driftline import BadInputError
from driftline.core.logs import as_message, turn_indices
from driftline.sources.files import read_file
from driftline.sources.formats.opentelemetry import spans_in
from driftline.sources.log_columns import LogsSpec
from driftline.sources.log_rows import LogReader, Texts
from driftline.sources.rows import Row
from support import producers
from support.logs import dialogue
from support.producers import ANSWER, DIALOGUES, REQUESTS, TOOL, said

CALL = '<tool_call>\n{"name": "weather", "arguments": {"town": "Zürich"}}\n</tool_call>'
EXPECTED = [
    said("system", "Be brief."),
    said("user", "Is it wet?"),
    said("assistant", f"<think>\nAsk.\n</think>\n\n\n{CALL}"),
    said("tool", '{"rain": 2}'),
    said("assistant", "Yes."),
]


def read(row, **settings):
    """Each log's messages, tools and reward, by what it adds to the row's id."""
    row = row if isinstance(row, Row) else Row("here", row)
    found = LogReader(LogsSpec(source="arithmetic", **settings)).read(row)
    return {
        suffix: (*map(json.loads, Texts.unpacked(texts)[:2]), reward)
        for suffix, reward, _, texts in found.logs
    }


def texts(row, **settings):
    """For each log, its messages' texts, with the turns in brackets."""
    return {
        suffix: [
            f"[{as_message(m)['content']}]" if n in turn_indices(log) else as_message(m)["content"]
            for n, m in enumerate(log)
        ]
        for suffix, (log, _, _) in read(row, **settings).items()
    }


@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize("producer", REQUESTS | DIALOGUES)
def test_every_producer_gives_the_same_dialogue(producer, is_cut):
    [(messages, tools, _)] = read((REQUESTS | DIALOGUES)[producer](is_cut)).values()
    assert list(map(as_message, messages)) == EXPECTED
    assert tools == [TOOL]
    assert turn_indices(messages) == ([4] if producer in REQUESTS else [2, 4])
    assert [m.get("finish_reason") == "length" for m in messages] == [False] * 4 + [is_cut]


@pytest.mark.parametrize("producer", REQUESTS | DIALOGUES)
def test_a_spreadsheet_with_json_in_its_cells_gives_the_same(tmp_path, producer):
    row = (REQUESTS | DIALOGUES)[producer](True)
    with (tmp_path / "logs.csv").open("w", newline="") as file:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
        csv.writer(file, delimiter=";").writerows([[name.upper() for name in row], cells])
    [saved] = read_file(tmp_path / "logs.csv", LogsSpec(source="arithmetic").known_columns())
    assert read(saved) == read(row)


@pytest.mark.parametrize("producer", ["chat", "anthropic, wrapped", "gemini", "span"])
def test_parquet_with_its_padding_gives_the_same(tmp_path, producer):
    pq.write_table(pa.Table.from_pylist([row := REQUESTS[producer](True)]), tmp_path / "t.parquet")
    assert texts(*read_file(tmp_path / "t.parquet")) == texts(row)


def test_an_otlp_batch_gives_the_spans_that_hold_messages():
    [span] = spans_in(Row("here", producers.otlp(True)))
    assert read(span) == read(REQUESTS["span"](True))


def test_one_file_may_hold_all_producers_and_no_summary_is_trained(logs):
    rows = [make(False) | {"id": name} for name, make in (REQUESTS | DIALOGUES).items()]
    warnings = logs.write(rows).run("tasks").manifest.warnings
    logs.run("sample")
    assert logs.column("SELECT messages FROM trajectories") == [EXPECTED] * len(rows)
    assert [warning[:33] for warning in warnings] == [
        "In 5 row(s), a summary of reasoni",
        "In 6 row(s), thoughts are read as",
    ]
    assert "SUMMARY" not in str(logs.column("SELECT messages FROM logs"))


def test_reasoning_can_be_dropped():
    assert texts(REQUESTS["gemini"](False), reasoning="drop")[""][2] == CALL


def test_named_columns_of_a_response_keep_its_cut_off():
    names = {"prompt": "request.input", "response": "response.output"}
    [(messages, *_)] = read(REQUESTS["responses, wrapped"](True), **names).values()
    assert list(map(as_message, messages)) == EXPECTED[1:]
    assert messages[-1]["finish_reason"] == "length"
    [(messages, *_)] = read(REQUESTS["chat"](True), response="choices.0.message").values()
    assert messages[-1] == said("assistant", ANSWER, finish_reason="length")


def choices(*replies):
    return [{"message": said("assistant", reply)} for reply in replies]


HH = "\n\nHuman: Tea?\n\nAssistant: Yes.\n\nHuman: Hot?\n\nAssistant:"
SO_FAR = ["Tea?", "Yes.", "Hot?"]
PAIR = {"chosen": [*SO_FAR, "[Very.]"], "rejected": [*SO_FAR, "[No.]"]}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": dialogue(*SO_FAR), "choices": choices("a")}, {"": [*SO_FAR, "[a]"]}),
        ({"messages": dialogue("Q", "a"), "choices": choices("a")}, {"": ["Q", "[a]"]}),
        ({"messages": dialogue("Q", "a"), "choices": choices("b")}, {"": ["Q", "a", "[b]"]}),
        ({"prompt": "Q", "choices": choices("a", "b")}, {"0": ["Q", "[a]"], "1": ["Q", "[b]"]}),
        ({"prompt": "Q", "choices": ["a", "b"], "response": "a"}, {"": ["Q", "[a]"]}),
        ({"messages": dialogue("Q", "It "), **said("assistant", "is.")}, {"": ["Q", "[It is.]"]}),
        ({"prompt": "Q", "response": '{"output": [1]}'}, {"": ["Q", '[{"output": [1]}]']}),
        ({"prompt": HH, "chosen": " Very.", "rejected": " No."}, PAIR),
        ({"prompt": HH, "response": " Very."}, {"": PAIR["chosen"]}),
        (
            {"prompt": HH, "response": " a\n\nHuman: b\n\nAssistant: c"},
            {"": [*SO_FAR, "[a]", "b", "[c]"]},
        ),
        ({"dialogue": f"{HH} Very."}, {"": ["Tea?", "[Yes.]", "Hot?", "[Very.]"]}),
        (
            {"prompt": "Human: is that a noun?", "response": "a"},
            {"": ["Human: is that a noun?", "[a]"]},
        ),
        ({"messages": dialogue(*SO_FAR, "Very."), "rejected_response": "No."}, PAIR),
        (
            {"messages": dialogue(*SO_FAR, "Very."), "rejected_messages": dialogue(*SO_FAR, "No.")},
            PAIR,
        ),
    ],
)
def test_the_replies_of_a_row(row, expected):
    assert texts(row) == expected


@pytest.mark.parametrize(
    "flag",
    [{"weight": 0}, {"loss": False}, {"Train": "FALSE"}, {"training": 0}, {"is_demo": True}],
)
def test_every_way_to_say_that_a_reply_carries_no_loss(flag):
    messages = dialogue("Even?", "Three.", "No.", "Four.")
    messages[1] |= flag
    messages[3] |= {"loss": True}
    assert texts({"messages": messages}) == {"": ["Even?", "Three.", "No.", "[Four.]"]}


@pytest.mark.parametrize(
    ("ending", "is_cut"),
    [
        ({"finish_reason": "max_tokens"}, True),
        ({"stop_reason": "model_context_window_exceeded"}, True),
        ({"finishReason": "SAFETY"}, True),
        ({"done_reason": "length"}, True),
        ({"doneReason": "length"}, True),
        ({"finish_reason": "stop", "stop_reason": 128009}, False),
        ({"status": "failed"}, False),
    ],
)
def test_a_cut_off_is_read_from_the_row_or_from_the_reply(ending, is_cut):
    asked, reply = dialogue("Q", "It")
    for row in ({"messages": [asked, reply]} | ending, {"messages": [asked, reply | ending]}):
        assert (read(row)[""][0][-1].get("finish_reason") == "length") == is_cut


def test_an_inspect_log_gives_each_sample_and_epoch_with_its_grade(logs):
    grades = {(1, 1): "C", (1, 2): "I", (2, 1): "P"}
    samples = [
        producers.inspect(False) | {"id": name, "epoch": epoch, "scores": {"m": {"value": grade}}}
        for (name, epoch), grade in grades.items()
    ]
    log = {"version": 2, "results": {"total_samples": 3}, "samples": samples}
    (logs.folder / "logs.jsonl").write_text(json.dumps(log, indent=1))
    assert logs.scores() == {"1": 1, "1/epoch2": 0, "2": 0.5}


def test_of_several_inspect_scorers_one_must_be_named():
    sample = producers.inspect(False) | {"scores": {"a": {"value": "C"}, "b": {"value": "I"}}}
    with pytest.raises(BadInputError, match=r"set trajectories\.reward"):
        read(sample)
    assert read(sample, reward="scores.b.value")[""][2] == 0


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (REQUESTS["responses"](False) | {"previous_response_id": "r"}, "a stored response"),
        (
            {
                "input": "Q",
                "output": [{"type": "reasoning", "summary": []}, {"type": "web_search_call"}],
            },
            "web_search",
        ),
        ({"contents": [{"parts": [{"inlineData": {"data": ""}}]}]}, "type 'inlineData'"),
        (REQUESTS["flat span"](False) | {"gen_ai.output.messages": '[{"ro'}, "may have cut"),
    ],
)
def test_what_cannot_be_trained_on_is_refused_by_name(row, message):
    with pytest.raises(BadInputError, match=message):
        read(row)


def test_a_column_that_looks_like_a_reply_or_a_label_and_is_not_read_is_reported(logs):
    rows = [{"messages": dialogue(f"Q{n}", "a"), "Rating": n, "model_output": "b"} for n in (1, 2)]
    first, second = logs.write(rows).run("tasks").manifest.warnings
    assert first.startswith("In 2 row(s), the column 'Rating' looks like a reward")
    assert "'model_output' looks like a reply" in second and "logs.jsonl, line 1" in second
    named = logs.run(
        "tasks", {"trajectories.reward": "rating", "trajectories.response": "model_output"}
    )
    assert named.manifest.warnings == []


@pytest.mark.parametrize(
    ("prompt", "reply", "more"),
    [
        ("Q", '[{"type": "reasoning", "difficulty": 2}]', {}),
        ("Q", '{"choices": [{"message": "go left"}]}', {}),
        ("Human: hi\nAssistant:", "a", {}),
        ("Q", "a", {"params": {"input": "other", "system": "S", "score": 3}}),
        ("Q", "a", {"chosen_response": 1, "stop_reason": ["stop", "stop"]}),
    ],
)
@pytest.mark.parametrize("column", ["output", "response"])
def test_a_plain_row_that_only_resembles_a_producers_stays_as_it_is(prompt, reply, more, column):
    assert read({"instruction": prompt, column: reply} | more) == {
        "": (dialogue(prompt, reply), [], None)
    }
