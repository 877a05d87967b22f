"""When glibc hands freed memory back to the kernel."""

import ctypes
import gc
import platform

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
