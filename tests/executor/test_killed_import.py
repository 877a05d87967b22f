"""An import that SIGKILL ends keeps what it has finished, and leaves no process behind."""

import json
import signal
import subprocess
import sys

import pytest

from driftline import BadInputError
from driftline.sources import files, imports, json_rows
from driftline.stages.shared import logs as log_stages
from support.logs import Logs, dialogue

# Parts and shards are small, so that a short file has many. It prints each file that it finishes.
IMPORT = """
import os, signal, sys, time
import driftline
from driftline.sources import imports, json_rows, text
from driftline.stages.shared import logs

text.CHUNK_CHARACTERS, json_rows._SMALLEST_BLOCK, imports._ROWS_PER_PART = 700, 0, 20
logs._TRAJECTORIES_PER_SHARD = 20
command, fatal = os.getpid(), sys.argv[1]

def watch(event, arguments):
    if event == "os.rename" and (path := str(arguments[1])).endswith(".parquet"):
        if f"/{fatal}/" in path and path.endswith("/000015.parquet"):
            os.kill(command, signal.SIGKILL)
            time.sleep(60)
        os.write(1, f"{path}\\n".encode())

sys.addaudithook(watch)
driftline.run("r.yaml", until="score", store="store")
"""


def files_written(logs, fatal, status):
    # The output ends only once the command's children have ended too.
    command = [sys.executable, "-c", IMPORT, fatal]
    done = subprocess.run(command, cwd=logs.folder, capture_output=True, text=True, timeout=50)
    assert done.returncode == status, done.stderr
    return set(done.stdout.splitlines())


def finished(logs):
    """A sample's shard counts once both of its tables are there."""
    files = set(map(str, logs.store.rglob("*.parquet")))
    return {file for file in files if file.replace("/turns/", "/trajectories/") in files}


@pytest.mark.parametrize(
    ("form", "kills"),
    [("lines", ["scratch", "logs", "trajectories", "scores"]), ("array", ["scratch"])],
)
def test_a_second_run_redoes_only_what_was_in_flight(logs, tmp_path, monkeypatch, form, kills):
    rows = [
        {"task_id": n % 150, "messages": dialogue(f"{n % 150}?", str(n % 450)), "reward": n % 2}
        for n in range(600)
    ]
    rows[7] = {"messages": "bad"}
    quiet = Logs(tmp_path / "quiet")
    for place in (logs, quiet):
        place.write(rows, skip_bad_rows=True)
        if form == "array":
            (place.folder / "logs.jsonl").write_text(json.dumps(rows))

    kept = set()
    for fatal in kills:
        assert not kept & files_written(logs, fatal, -signal.SIGKILL)
        kept = finished(logs)
        assert sum(f"/{fatal}/" in file for file in kept) >= 8
    assert not kept & files_written(logs, "nothing", 0)

    monkeypatch.setattr(log_stages, "_TRAJECTORIES_PER_SHARD", 20)
    quiet.run("score")
    resumed, expected = (
        [(a.manifest.digest, a.manifest.counts) for a in place.project().artifacts("score")]
        for place in (logs, quiet)
    )
    assert resumed == expected and len(resumed) == 3
    assert not list(logs.store.glob("*/*/scratch"))


def test_a_read_error_that_passes_costs_no_finished_part(logs, monkeypatch):
    logs.write([{"messages": dialogue(f"{n}?", "Yes"), "reward": 1} for n in range(100)])
    monkeypatch.setattr(imports, "_ROWS_PER_PART", 20)

    def failing(path):
        yield "".join(path.read_text().splitlines(keepends=True)[:70])
        raise OSError("Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(files, "read_text", failing)
        patch.setattr(json_rows, "BLOCK_CHUNKS", 1)
        with pytest.raises(BadInputError, match="Input/output"):
            logs.run("tasks")
    assert len(list(logs.store.glob("tasks/*/scratch/*/*.parquet"))) >= 3
    assert logs.run("tasks").manifest.counts["logs"] == 100
