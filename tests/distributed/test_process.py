"""A process that holds a model takes its children with it, however it ends."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from driftline.core.concurrency import usable_cores
from driftline.distributed.local import LocalBackend
from support.processes import survivors

OWNER = """
import os, subprocess, time
from driftline.distributed.process import take_children_along
take_children_along()
subprocess.Popen(["sh", "-c", "trap '' TERM; echo started; sleep 600"])
if os.fork():
    input()
else:
    time.sleep(600)
"""
SLOW_TO_EXIT = """
import sys, time
from driftline.distributed.process import take_children_along
take_children_along()
class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)
sys.last_to_go = Slow()
"""
REPLICAS_PARENT = """
from driftline.distributed.local import LocalBackend
replica = LocalBackend(0).start(0, 1)
print("started", flush=True)
input()
"""


@pytest.mark.parametrize("program", [OWNER, REPLICAS_PARENT], ids=["children", "replica"])
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_outlives_a_process_that_is_killed(program, stop):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as owner:
        assert owner.stdout.readline() == b"started\n"
        started = psutil.Process(owner.pid).children(recursive=True)
        owner.send_signal(stop)
    assert len(started) >= 2 and survivors(started) == []


def test_a_process_that_is_slow_to_exit_is_left_to_finish():
    assert subprocess.run([sys.executable, "-c", SLOW_TO_EXIT], check=False).returncode == 0


def test_a_machine_without_affinity_uses_all_of_its_cores(monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert len(usable_cores()) == LocalBackend(0).capacity() == os.cpu_count()
