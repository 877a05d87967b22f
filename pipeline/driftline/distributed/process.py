"""A worker process's memory allocator, and how it and its children end."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from functools import cache
from typing import NoReturn

HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
"""Makes a new process's heap use 2 MB pages, where the kernel allows it."""
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
_WATCHDOG = "trap '' HUP INT TERM; read -r line; kill -s KILL 0"


def keep_freed_memory() -> None:
    """Makes malloc reuse freed memory, or every large tensor would page-fault afresh."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0, _ARENA_MAX: 1}.items():
            ctypes.CDLL(None).mallopt(option, value)


def return_freed_memory() -> None:
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def take_children_along() -> None:
    """Makes this process's descendants end when it does, even by SIGKILL.

    vLLM's engine does not watch its parent, and would keep its GPU. So this process leads a group,
    in which a shell waits for a pipe from it to close, and then kills the group.
    """
    if os.getpgrp() != os.getpid():
        os.setsid()
    read_end, write_end = os.pipe()
    as_input = [(os.POSIX_SPAWN_DUP2, read_end, 0)]
    os.posix_spawn("/bin/sh", ["sh", "-c", _WATCHDOG], {}, file_actions=as_input)
    os.close(read_end)
    # A forked child must not keep the pipe open. Cached, so that its own children close nothing.
    os.register_at_fork(after_in_child=cache(lambda: os.close(write_end)))


def fast_exit() -> NoReturn:
    """Exits without the interpreter's teardown, which takes a second or two with torch."""
    atexit._run_exitfuncs()  # experiment trackers flush their last metrics here
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
