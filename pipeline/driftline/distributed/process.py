"""How a worker takes memory from the kernel, and how it ends."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from typing import NoReturn

HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
"""A process that starts with this faults its heap in by 2 MB, where the kernel allows it."""
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """Otherwise every large tensor is mapped anew, and faults in page by page."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0, _ARENA_MAX: 1}.items():
            ctypes.CDLL(None).mallopt(option, value)


def return_freed_memory() -> None:
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def end_at_once() -> NoReturn:
    """Without taking the interpreter apart, which with torch loaded takes a second or two."""
    atexit._run_exitfuncs()  # where trackers send what they have left
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
