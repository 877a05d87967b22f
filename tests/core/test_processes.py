"""Work in forked processes behaves like `map`."""

import multiprocessing
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from driftline import BadInputError, DriftlineError
from driftline.core.processes import in_processes


def test_results_keep_their_order_and_only_long_work_leaves_this_process():
    numbers, workers = zip(*in_processes(lambda n: (n, os.getpid()), range(50)), strict=True)
    assert numbers == tuple(range(50)) and os.getpid() not in workers[1:]
    assert set(in_processes(lambda _: os.getpid(), range(3))) == {os.getpid()}


def test_items_too_large_to_be_in_memory_together_are_done_in_turn():
    assert set(in_processes(lambda _: os.getpid(), range(50), 10**8)) == {os.getpid()}


@pytest.mark.parametrize(("bad", "message", "count"), [(18, "work", 18), (99, "items", 20)])
def test_the_earliest_error_follows_the_results_before_it(bad, message, count):
    def items():
        yield from range(20)
        raise BadInputError("items")

    def work(number):
        if number == bad:
            raise BadInputError("work")
        return number

    found = []
    with pytest.raises(BadInputError, match=message):
        found.extend(in_processes(work, items()))
    assert found == list(range(count))


@pytest.mark.parametrize("fatal", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_process_is_reported(fatal):
    usual = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # as the command's
    try:
        with pytest.raises(DriftlineError, match=r"was killed.*run again"):
            list(in_processes(lambda n: n == 9 and signal.raise_signal(fatal), range(20)))
    finally:
        signal.signal(signal.SIGTERM, usual)


def test_a_thread_does_its_work_itself():
    with ThreadPoolExecutor(1) as thread:
        workers = thread.submit(set, in_processes(lambda _: os.getpid(), range(50))).result()
    assert workers == {os.getpid()}


def test_no_process_is_left_when_only_some_could_start(monkeypatch):
    forks, others = [os.fork], set(multiprocessing.active_children())

    def fork():
        if not forks:
            raise BlockingIOError("too many processes")
        return forks.pop()()

    monkeypatch.setattr(os, "fork", fork)
    with pytest.raises(BlockingIOError):
        list(in_processes(str, range(20)))
    for process in set(multiprocessing.active_children()) - others:
        process.join(20)
    assert set(multiprocessing.active_children()) <= others
