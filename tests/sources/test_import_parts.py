"""Reading a source in parts, on several cores and with shortcuts, changes nothing in an import."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from driftline import BadInputError, DriftlineError
from driftline.core import exact_json
from driftline.core.hashing import digest, text_digest
from driftline.scorers.cases import CaseReader
from driftline.scorers.given import Given
from driftline.scorers.results import score_rows
from driftline.sources import imports, json_rows, log_columns, messages, text
from driftline.sources.json_rows import JsonBlock
from driftline.sources.log_index import LogIndex
from driftline.stages import score
from driftline.stages.shared import log_tables
from driftline.stages.shared import logs as log_stages
from support.logs import attempts
from support.varied_logs import nearly_plain_logs, varied_logs

TABLES = ("tasks", "task_columns", "logs", "dropped", "trajectories", "turns", "scores")


def in_small_parts(patch):
    patch.setattr(text, "CHUNK_CHARACTERS", 500)
    patch.setattr(json_rows, "_SMALLEST_BLOCK", 0)
    patch.setattr(imports, "_ROWS_PER_PART", 5)


def imported(logs, content):
    (logs.folder / "logs.jsonl").write_text(content)
    logs.amend(trajectories={"skip_bad_rows": True, "holdout": 0.3}).run("score")
    artifacts = logs.project().artifacts("score")
    found = {t: a.read(t).to_pylist() for a in artifacts for t in TABLES if a.has(t)}
    found["counts"] = [artifact.manifest.counts for artifact in artifacts]
    found["warnings"] = [w for artifact in artifacts for w in artifact.manifest.warnings]
    shutil.rmtree(logs.store)
    return found


def test_an_import_gives_the_tables_of_the_first_release(logs):
    """Other rows would give the later stages other keys, so that they would all run again."""
    logs.amend(trajectories={"known_by": "task_id"})  # these reuse ids, and share a prompt
    found = imported(logs, varied_logs(0, 600))
    assert digest([found[name] for name in (*TABLES, "counts")]) == "31010b3d7247b111ce311399"


def scores_of_cases(reader, shard):
    scorer = Given()
    rows = (score_rows(scorer, case, scorer.verdicts_on(case)) for case in reader.of(shard))
    return [row for [row] in rows]


@pytest.mark.parametrize(
    ("seed", "make", "section"),
    [
        (1, varied_logs, {}),
        (2, varied_logs, {"turns": "last"}),
        (3, nearly_plain_logs, {}),
        (4, nearly_plain_logs, {"turns": "last", "id": ""}),
    ],
)
def test_parts_and_shortcuts_give_what_the_general_code_does(
    logs, monkeypatch, seed, make, section
):
    content = make(seed, 300)
    logs.amend(trajectories=section)
    monkeypatch.setattr(log_stages, "_TRAJECTORIES_PER_SHARD", 16)
    with monkeypatch.context() as patch:
        in_small_parts(patch)
        quick = imported(logs, content)
    start = log_columns.Columns.__init__
    monkeypatch.setattr(log_columns.Columns, "__init__", lambda *given: start(*given[:3], {}))
    monkeypatch.setattr(log_columns, "key_of", lambda *_: None)
    monkeypatch.setattr(json_rows, "surely_passes", lambda _: False)
    monkeypatch.setattr(messages, "is_plain", lambda _: False)
    monkeypatch.setattr(log_tables, "_plain_dialogues", lambda _: None)
    monkeypatch.setattr(exact_json, "encoded", lambda value: exact_json.dumps(value).encode())
    monkeypatch.setattr(log_tables, "text_digest", digest)
    monkeypatch.setattr(score, "given_scores", scores_of_cases)
    assert imported(logs, content) == quick
    assert len(quick["logs"]) > 200 and quick["dropped"]


def test_a_releases_rewards_are_stored_as_its_cases_would_give_them(workspace):
    workspace.release("sums@1")
    settings = {"tasks": None, "sample": None, "trajectories": "sums@1"}
    workspace.run("score", settings)
    tasks, sample, scores = workspace.project(settings).artifacts("score")
    shards = sample.shards("trajectories")
    expected = [row for shard in shards for row in scores_of_cases(CaseReader(tasks), shard)]
    assert scores.read("scores").drop(["scorer"]).to_pylist() == expected != []


def test_the_quick_encoders_write_every_character_as_the_usual_ones_do():
    every = "".join(chr(n) for n in range(0x110000) if not 0xD800 <= n < 0xE000)
    records = [{"a": every, "b,\n": None, "c": -(10**30), "d": True}, {}]
    assert text_digest(records, (1, [])) == digest(records, (1, []))
    assert exact_json.encoded(records) == exact_json.dumps(records).encode()


FRAGMENTS = (
    *['{"a": 1}\n'] * 6,
    *('{"data": [{"a": 2}]}\n', '{"a": {"b": 1}\n', '{"a": "}\n', '{\n"a": [\n{}\n]}\n', "{}"),
    *("[", "]", ",", "\n", "}\n", "\ufeff", "7\n"),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14), st.integers(3, 12))
def test_blocks_give_the_rows_and_errors_of_the_whole_text(fragments, size):
    content = "".join(['{"a": 0}\n', *fragments])

    def read(reader):
        chunks, found = (content[at : at + size] for at in range(0, len(content), size)), []
        try:
            for piece in reader(Path("f"), chunks, ["a"]):
                for row in piece.rows() if isinstance(piece, JsonBlock) else [piece]:
                    found.append(row)
        except BadInputError as error:
            found.append(str(error))
        return found

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_SMALLEST_BLOCK", 0)
        assert read(json_rows.json_rows_or_blocks) == read(json_rows.json_rows)


@pytest.mark.parametrize(
    ("late", "message"),
    [
        ([{"id": "3"}], r"line 301: the id '3' also names another row \(.*line 4\)"),
        ([{"answer": 8}], r"line 301: .*answer '8' here and '7' at .*line 1\."),
        ([{"answer": 8}, {"id": "3"}, {"reward": "x"}], r"line 301: .*answer '8'"),
        ([{"reward": "x"}, {"id": "3"}], r"line 301: the reward 'x'.*skip_bad_rows"),
        (
            [{"messages": '[{"role": "user", "content": "\\ud83d"}]', "response": "a"}],
            "broken text",
        ),
    ],
)
def test_the_first_fault_is_named_whichever_part_holds_it(logs, monkeypatch, late, message):
    in_small_parts(monkeypatch)
    rows = attempts(*map(str, range(400)), answer=7)
    for number, changes in enumerate(late, start=300):
        rows[number] |= changes
    with pytest.raises(BadInputError, match=message):
        logs.write(rows).run("tasks")
    assert not list(logs.store.glob("tasks/*/*"))


def test_a_limit_counts_rows_and_reads_no_further(logs, monkeypatch):
    in_small_parts(monkeypatch)
    logs.write([*attempts(*map(str, range(50))), {"messages": 0}], limit=47)
    assert sorted(map(int, logs.run("tasks").read("logs")["trajectory_id"].to_pylist())) == [
        *range(47)
    ]


def stopped_before_writing(logs, monkeypatch):
    def stop(*_):
        raise DriftlineError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr(log_stages, "_write", stop)
        with pytest.raises(DriftlineError, match="stopped"):
            logs.run("tasks")


def replies(logs):
    stored = logs.run("tasks").read("logs")["messages"].to_pylist()
    return {json.loads(dialogue)[-1]["content"] for dialogue in stored}


def test_a_damaged_part_is_read_again(logs, monkeypatch):
    stopped_before_writing(logs.write(attempts("good")), monkeypatch)
    [texts] = logs.store.glob("tasks/*/scratch/*/*.texts")
    texts.write_bytes(texts.read_bytes().replace(b"good", b"evil"))
    assert replies(logs) == {"good"}


def test_parts_of_a_file_that_changed_and_changed_back_are_not_kept(logs, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    project = logs.write(attempts("first")).project()
    job = project.tasks_job
    logs.write(attempts("second"))
    with monkeypatch.context() as patch:
        patch.setattr(LogIndex, "of", killed)
        with pytest.raises(KeyboardInterrupt):
            project.store.build(job)
    assert list(logs.store.glob("tasks/*/scratch/*/*.parquet"))
    assert replies(logs.write(attempts("first"))) == {"first"}
