"""Files as people save them give the rows of clean ones, and limits stop the others early."""

import gzip
import io
import json

import datasets
import openpyxl
import pyarrow as pa
import pytest

from driftline import BadInputError
from driftline.sources import delimited_rows, json_rows, rows, sheet_rows, text, unpacking
from driftline.sources.files import read_file

ROWS = [("Café, or tea?", "007"), ("Half?", "1/2"), ("Version?", "3.10")]
OBJECTS = [{"question": prompt, "answer": answer} for prompt, answer in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)
CSV = 'question,answer\n"Café, or tea?",007\nHalf?,1/2\nVersion?,3.10\n'
SEMICOLONS = "question;answer\r\nCafé, or tea?;007\r\nHalf?;1/2\r\nVersion?;3.10"
TSV = "".join(f"{p}\t{a}\n" for p, a in [("prompt", "answer"), *ROWS])


def workbook(*sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for lines in sheets:
        sheet = book.create_sheet()
        for line in lines:
            sheet.append(line)
    book.save(file)
    return file.getvalue()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


FORMS = {
    "plain.xlsx": workbook([("question", "answer"), *ROWS]),
    "titled.xlsx": workbook(
        [["Sums"], [], (None, " Question", "ANSWER"), *((None, *r) for r in ROWS)]
    ),
    "sheets.xlsx": workbook(
        [["Read me"]],
        [("question", "answer"), ROWS[0]],
        [("answer", "prompt"), *(r[::-1] for r in ROWS[1:])],
    ),
    "packed.jsonl.zst": zstd(JSONL.encode()),
    "frames.csv.zst": zstd(CSV[:20].encode()) + zstd(CSV[20:].encode()),
    "plain.jsonl": JSONL,
    "number.jsonl": JSONL.replace('"3.10"', "3.10"),
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "joined.jsonl": "\ufeff" + JSONL.replace("\n", "\n\ufeff"),
    "commas.jsonl": JSONL.replace("}\n", "},\n"),
    "keys.jsonl": JSONL.replace('"answer"', '" Final Answer"', 1),
    "wide.jsonl": JSONL.encode("utf-16-be"),
    "array.json": json.dumps(OBJECTS, indent=2),
    "array.jsonl": json.dumps(OBJECTS),
    "envelope.json": json.dumps({"authors": ["a"], "data": OBJECTS}),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "packed.jsonl": gzip.compress(JSONL.encode("utf-16")),
    "plain.csv": CSV,
    "mac.CSV": CSV.replace("\n", "\r"),
    "header.csv": CSV.replace("question,answer", " Question , ANSWER") + ",\n",
    "typed.csv": 'answer, question\n007, "Café, or tea?"\n1/2, Half?\n3.10, Version?',
    "joined.csv": CSV.replace("Half?", "\ufeffquestion,answer\nHalf?"),
    "title.csv": 'Question, and its reply; "all" of them\nExported on Monday,\n\n' + CSV,
    "excel.csv": SEMICOLONS.encode("cp1252"),
    "padded-title.csv": "Sums,\n,\n" + CSV,
    "hint.csv": "sep=;\n" + SEMICOLONS,
    "fenced.csv": f"```csv\n{CSV}```",
    "titled-excel.csv": "Sums, easy, short\n;\n" + SEMICOLONS,
    "unicode.tsv": TSV.encode("utf-16"),
}


def save(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("chunk", [3, 2**20], ids=["in chunks", "whole"])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_file_gives_the_text_that_was_typed(workspace, monkeypatch, name, chunk):
    save(workspace.folder, name, FORMS[name])
    project = workspace.project({"tasks.source": name, "tasks.holdout": 0, "tasks.validation": 0})
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", chunk)
    tasks = project.store.build(project.tasks_job).read("tasks").to_pylist()
    assert sorted((task["prompt"], task["answer"]) for task in tasks) == ROWS


def test_a_table_inside_a_cell_is_no_header_and_a_lone_row_no_envelope(workspace):
    def read(name, content):
        save(workspace.folder, name, content)
        settings = {"tasks.source": name, "tasks.holdout": 0, "tasks.validation": 0}
        [task] = workspace.run("tasks", settings).read("tasks").to_pylist()
        return task["prompt"], task["answer"]

    table = "Given:\nid,input,output\n1,2,4"
    assert read("t.csv", f'question,answer\n"{table}",[]\n') == (table, "[]")
    row = {"question": '[{"from": "NYC"}]', "answer": "1", "examples": [{"input": 1, "output": 2}]}
    assert read("t.json", json.dumps(row)) == (row["question"], "1")


def test_windows_1252_may_start_late_and_utf_8_mixed_into_it_is_refused(tmp_path):
    start = b"question\n" + b"x" * 2**20 + b"\n5 \x80\n" + b"x" * 2**20
    file = save(tmp_path, "t.csv", start + "\nCafé\n".encode())
    validator = rows.RowValidator("tasks", skips=True)
    read = list(validator.apply(lambda row: row.values["question"][:3], read_file(file)))
    assert read == ["xxx", "5 €", "xxx"]
    [(_, message)] = validator.skipped
    assert "line 5: broken text" in message


def test_an_id_is_the_same_whatever_its_type(logs):
    ids = ("1", '"1"', "1.0", '" 1"', '"01"')
    lines = (
        f'{{"task_id": {given}, "prompt": "Q", "response": {n}}}\n' for n, given in enumerate(ids)
    )
    save(logs.folder, "logs.jsonl", "".join(lines))
    assert logs.run("tasks").read("tasks")["task_id"].to_pylist() == ["01", "1"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jsonl", JSONL + '{"question": "a", "answer": 1, "answer": 2}', "line 4: .*given twice"),
        (
            "t.jsonl",
            '{"Question": "a", "QUESTION": "b", "answer": 1}',
            "line 1: both 'Question' and",
        ),
        ("t.json", json.dumps(OBJECTS, indent=1)[:-9], "line 10, item 3: not valid JSON"),
        ("t.json", json.dumps(OBJECTS)[:-1], "ends inside the array"),
        ("t.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "cannot be read"),
        ("t.jsonl.zst", zstd(JSONL.encode())[:-9], "cannot be read"),
        ("t.xlsx", CSV, "cannot be read"),
        ("t.eval", "PK", "inspect log convert"),
        ("t.csv", "A title\n" + CSV + "a,b,1\n", "line 6: 3 cells"),
        ("t.csv", "question,,answer,,answer\n", "line 1: two columns are named 'answer'"),
        ("t.csv", CSV + "cut sh", "line 5: the file ends in the middle"),
        ("t.csv", CSV + "a\0,1\n", "line 5: a NUL byte"),
        ("t.jsonl", '{"a": ' + "[" * 200 + "]" * 200 + "}", "line 1: .*nested over 100"),
        ("t.jsonl", '{"a": ' * 10**5, "line 1: .*nested over 100"),
    ],
    ids=range(14),
)
def test_what_is_ambiguous_or_broken_is_refused_with_its_place(workspace, name, content, message):
    save(workspace.folder, name, content)
    with pytest.raises(BadInputError, match=f"{name}.*{message}"):
        workspace.run("tasks", {"tasks.source": name})


@pytest.mark.parametrize(
    ("name", "start"), [("t.jsonl", '{"question": "'), ("t.csv", "question\n")]
)
def test_a_row_over_the_limit_is_refused_before_its_end_is_read(tmp_path, monkeypatch, name, start):
    for module in (json_rows, delimited_rows):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 2**20)
    # Reading as far as the NUL would give another error.
    file = save(tmp_path, name, gzip.compress(f"{start}{'x' * 2**24}\0".encode(), 1))
    with pytest.raises(BadInputError, match=r"line \d: the row has over"):
        list(rows.RowValidator("tasks", skips=False).apply(str, read_file(file)))


def test_a_workbooks_numbers_keep_all_their_digits(tmp_path):
    values = [3, 1e-12, 0.1234567890123, True]
    file = save(tmp_path, "t.xlsx", workbook([["answer"], *([value] for value in values)]))
    assert [row.values["answer"] for row in read_file(file)] == [
        "3",
        "1e-12",
        "0.1234567890123",
        "true",
    ]


@pytest.mark.parametrize("form", ["files", "saved", "saved splits"])
def test_a_folder_gives_the_rows_in_it(workspace, form, capsys):
    folder, saved = workspace.folder / "data", datasets.Dataset.from_list(OBJECTS)
    if form == "files":
        (folder / "later").mkdir(parents=True)
        save(folder, "a.jsonl", JSONL.splitlines()[0])
        save(folder / "later", "b.json", json.dumps(OBJECTS[1:]))
        save(folder, "README.md", "Sums")
        save(folder, ".a.jsonl", "an editor's copy")
    else:
        splits = datasets.DatasetDict(test=saved.select([0]), train=saved)
        (saved if form == "saved" else splits).save_to_disk(folder)
    settings = {"tasks.source": "data", "tasks.holdout": 0, "tasks.validation": 0}
    tasks = workspace.run("tasks", settings).read("tasks").to_pylist()
    assert sorted((task["prompt"], task["answer"]) for task in tasks) == ROWS
    said = {"files": "The first: README.md", "saved splits": "only train is read"}
    assert said.get(form, "3 train") in capsys.readouterr().err


@pytest.mark.parametrize("pack", [gzip.compress, zstd])
@pytest.mark.parametrize("unit", [b"\n", b'{"question": "a", "answer": "1"}\n'])
def test_a_file_that_unpacks_without_end_is_refused_before_any_row(
    tmp_path, monkeypatch, pack, unit
):
    monkeypatch.setattr(unpacking, "ALWAYS_UNPACKED", 2**20)
    file = save(tmp_path, "t.jsonl.gz", pack(unit * (2**22 // len(unit))) * 100)
    with pytest.raises(BadInputError, match=r"unpacks to over .* times its size"):
        next(read_file(file))


def test_a_workbook_over_the_limit_is_refused_unopened(tmp_path, monkeypatch):
    monkeypatch.setattr(sheet_rows, "MAX_WORKBOOK_BYTES", 1000)
    with pytest.raises(BadInputError, match="unpacks to over 1,000 bytes"):
        next(read_file(save(tmp_path, "t.xlsx", FORMS["plain.xlsx"])))


def test_aliases_that_multiply_a_long_string_are_refused(workspace):
    aliases = ", ".join(["*a"] * 100)
    workspace.recipe.write_text(f"name: &a {'x' * 100_000}\nseed: [{aliases}]")
    with pytest.raises(BadInputError, match="anchors expand to over 5,000,000 characters"):
        workspace.project()
