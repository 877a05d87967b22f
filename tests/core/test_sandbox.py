"""Code that misbehaves, under real bubblewrap."""

import os
import socket
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from driftline import BadInputError
from driftline.core.sandbox.running import Execution, Sandbox
from support.sandboxes import needs_bubblewrap

EITHER_ISOLATION = pytest.mark.parametrize(
    "isolation", [pytest.param("bubblewrap", marks=needs_bubblewrap), "process"]
)


def sleeper():
    """Code that starts a sleeping child, and a function that lists such children."""
    seconds = f"600.{uuid.uuid4().int}"

    def running():
        return [p for p in psutil.process_iter(["cmdline"]) if seconds in (p.info["cmdline"] or ())]

    start = f"import subprocess\nsubprocess.Popen(['sleep', '{seconds}'], start_new_session=DETACH)"
    return f"{start}\nprint('started')\n", running


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@EITHER_ISOLATION
@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("x = 6\nprint('é')\nx * 7", Execution("ok", "é\n42")),
        ("import numpy\nint(numpy.ones(3).sum())", Execution("ok", "3")),
        ("import os\nos.write(1, b'\\xff')\nos._exit(3)", Execution("error", "\ufffd")),
        ("raise SystemExit(3)", Execution("error", "The code ended with exit status 3.")),
    ],
)
def test_output_and_status(isolation, code, expected):
    assert Sandbox(isolation=isolation).run(code) == expected


@EITHER_ISOLATION
def test_equal_code_gives_equal_output_that_names_no_path(isolation):
    code = "import json\nprint(set('abcdefgh'))\njson.loads('')"
    first, second = (Sandbox(isolation=isolation).run(code) for _ in range(2))
    assert first == second and first.status == "error"
    assert "line 3" in first.output and "JSONDecodeError" in first.output
    assert "/" not in first.output


@EITHER_ISOLATION
@pytest.mark.parametrize("before", ["", "import os\nos.close(1)\nos.close(2)\n"])
def test_an_endless_loop_times_out_and_the_next_call_works(isolation, before):
    outcome = Sandbox(isolation=isolation, timeout=1).run(f"print(1)\n{before}while True: pass")
    assert outcome == Execution("timeout", "1\nStopped: the code ran for more than 1 s.")
    assert Sandbox(isolation=isolation).run("print(3)") == Execution("ok", "3")


@EITHER_ISOLATION
def test_a_memory_hog_gets_an_error(isolation):
    sandbox = Sandbox(isolation=isolation, memory_mb=256)
    assert sandbox.run("len(bytearray(2**27))").status == "ok"
    outcome = sandbox.run("hoard = [bytearray(2**20) for _ in range(512)]")
    assert outcome.status == "error" and outcome.output.endswith("MemoryError")


@EITHER_ISOLATION
def test_a_flood_of_output_is_cut_visibly(isolation):
    sandbox = Sandbox(isolation=isolation, max_output_bytes=20)
    finite = sandbox.run("print('start' + 'x' * 10**7 + 'end')")
    assert finite == Execution("ok", "startxxxxx\n[output cut]\nxxxxxxend")
    endless = sandbox.model_copy(update={"timeout": 1}).run("while True: print('y' * 999)")
    assert endless.status == "timeout"
    assert endless.output.startswith("yyyyyyyyyy\n[output cut]\nStopped")


@needs_bubblewrap
def test_only_the_scratch_folder_can_be_written_and_it_is_small_and_new(tmp_path):
    sandbox = Sandbox(scratch_mb=1, readable=[str(tmp_path)])
    tmp_path.chmod(0o777)
    for folder in ("/", "/usr/lib", "/dev", tmp_path):
        outcome = sandbox.run("open(PLACE, 'w')", {"PLACE": os.path.join(folder, "written")})  # noqa: PTH118
        assert "Read-only file system" in outcome.output
    assert list(tmp_path.iterdir()) == []
    assert sandbox.run("open('note', 'w').write('hi')") == Execution("ok", "2")
    assert "FileNotFoundError" in sandbox.run("open('note')").output
    filling = "for i in range(9): open(str(i), 'wb', 0).write(bytes(2**19))"
    assert "No space left" in sandbox.run(filling).output


@needs_bubblewrap
def test_the_users_files_and_variables_are_unseen_unless_listed(tmp_path, monkeypatch):
    monkeypatch.setenv("A_SECRET", "1")
    (file := tmp_path / "answers.txt").write_text("5")
    code = "import os\n[os.path.exists(path) for path in PATHS], 'A_SECRET' in os.environ"
    inputs = {"PATHS": [str(file), __file__]}
    assert Sandbox().run(code, inputs).output == "([False, False], False)"
    listed = Sandbox(readable=[str(file)], variables=["A_SECRET"])
    assert listed.run(code, inputs).output == "([True, False], True)"


@needs_bubblewrap
def test_a_server_on_the_hosts_loopback_cannot_be_reached():
    code = "import socket\nsocket.create_connection(('127.0.0.1', PORT), 5).close()"
    with socket.create_server(("127.0.0.1", 0)) as server:
        inputs = {"PORT": server.getsockname()[1]}
        assert "ConnectionRefusedError" in Sandbox().run(code, inputs).output
        assert Sandbox(isolation="process").run(code, inputs).status == "ok"


@needs_bubblewrap
def test_the_process_limit_holds_for_each_call_on_its_own_even_for_root():
    code = """import os, time
children = 0
try:
    while children < 20:
        if not os.fork():
            time.sleep(60)
        children += 1
except BlockingIOError:
    time.sleep(0.3)
children"""
    with ThreadPoolExecutor(3) as threads:
        assert set(threads.map(Sandbox(processes=8).run, [code] * 3)) == {Execution("ok", "7")}


@EITHER_ISOLATION
@pytest.mark.parametrize("ending", ["", "import time\ntime.sleep(600)"], ids=["exit", "timeout"])
def test_no_child_or_zombie_outlives_its_call(isolation, ending):
    code, running = sleeper()
    sandbox = Sandbox(isolation=isolation, timeout=2 if ending else 60)
    before = set(psutil.Process().children(recursive=True))
    inputs = {"DETACH": isolation == "bubblewrap"}  # only a namespace holds one that detaches
    with ThreadPoolExecutor(10) as threads:
        outcomes = list(threads.map(lambda _: sandbox.run(code + ending, inputs), range(20)))
    assert {outcome.status for outcome in outcomes} == {"timeout" if ending else "ok"}
    assert any(outcome.output.startswith("started") for outcome in outcomes)
    assert eventually(lambda: not running())
    assert set(psutil.Process().children(recursive=True)) <= before


@EITHER_ISOLATION
def test_the_code_ends_when_its_caller_is_killed(isolation):
    code, running = sleeper()
    code = f"DETACH = False\n{code}while True: pass"
    call = "import sys\nfrom driftline.core.sandbox.running import Sandbox\n"
    call += "Sandbox(isolation=sys.argv[1], timeout=2).run(sys.argv[2])"
    with subprocess.Popen([sys.executable, "-c", call, isolation, code]) as caller:
        assert eventually(running)
        caller.kill()
    assert eventually(lambda: not running())


@pytest.mark.parametrize("program", [None, "#!/bin/sh\necho 'bwrap: no user namespaces'; exit 1"])
def test_without_working_bubblewrap_a_run_is_refused_unless_it_names_weaker_isolation(
    workspace, tmp_path, monkeypatch, program
):
    if program:
        (tmp_path / "bwrap").write_text(program)
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    cause = "no user namespaces" if program else "not installed"
    with pytest.raises(BadInputError, match=f"{cause}.*apt install bubblewrap.*isolation=process"):
        workspace.run("sample", {"sample.environment": "python"})
    assert workspace.take_calls() == []
    weaker = {"kind": "python", "sandbox": {"isolation": "process"}}
    assert workspace.check({"sample.environment": weaker}).manifest.counts["train"] > 0
