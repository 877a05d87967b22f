"""Timing several ways of doing the same work, in turn and each in a process of its own."""

import gc
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

from driftline.core import progress

REPEATS = 3
_LONG_SECONDS = 30

Figures = dict[str, Any]
Side = Callable[[], Figures]
"""Does the work once, and gives its `seconds` among other figures. It must be picklable."""
Result = TypeVar("Result")


@contextmanager
def timed() -> Iterator[Figures]:
    figures: Figures = {}
    started = time.perf_counter()
    yield figures
    figures["seconds"] = time.perf_counter() - started


def run_module(module: str, *arguments: object) -> str:
    """Runs `python -m module`, and returns what it printed."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def in_turn(*, here: Collection[str] = (), **sides: Side) -> dict[str, Figures]:
    """Each side's figures from its median run. Taking turns spreads a machine's moods evenly.

    Those named in `here` run in this process, where they can share an engine.
    """
    runs: dict[str, list[Figures]] = {name: [] for name in sides}
    with ExitStack() as stack:
        processes = {name: stack.enter_context(_process()) for name in sides.keys() - here}
        for _ in range(REPEATS):
            for name, side in sides.items():
                own = processes.get(name)
                runs[name].append(own.submit(measured, side).result() if own else side())
                progress.say(f"  {name}: {runs[name][-1]['seconds']:.2f} s")
    return {name: _median_run(own) for name, own in runs.items()}


def fastest(candidates: Mapping[str, Side]) -> tuple[str, Figures]:
    """The best of a baseline's settings, and the seconds of one run of each."""
    if len(candidates) == 1:
        [only] = candidates
        return only, {"baseline_settings": only}
    seconds = {}
    with _process() as process:
        for name, side in candidates.items():
            seconds[name] = process.submit(side).result()["seconds"]
            if len(seconds) == 1 and seconds[name] < _LONG_SECONDS:  # a process starts slowly
                seconds[name] = process.submit(side).result()["seconds"]
            progress.say(f"  trying {name}: {seconds[name]:.2f} s")
    best = min(seconds, key=seconds.__getitem__)
    return best, {"baseline_settings": best, "baseline_settings_tried": seconds}


def compared(sides: Mapping[str, Figures]) -> Figures:
    """A benchmark's entry, from sides that include `baseline` and `ours`."""
    return {"ratio": sides["baseline"]["seconds"] / sides["ours"]["seconds"], **sides}


def apart(work: Callable[[], Result]) -> Result:
    """Keeps the memory and the threads of a preparation away from what is timed."""
    with _process() as process:
        return process.submit(work).result()


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def measured(side: Side) -> Figures:
    """Adds the peak memory of the process, without its children."""
    figures = side()
    # Not ru_maxrss, which starts from what the parent held.
    own = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    peaks = {"peak_gb": int(own) * 1024 / 1e9}
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        peaks["peak_gpu_gb"] = torch.cuda.max_memory_allocated() / 1e9
        gc.collect()
        torch.cuda.empty_cache()  # the other side's turn is next
    return peaks | figures


def _median_run(runs: list[Figures]) -> Figures:
    seconds = [run["seconds"] for run in runs]
    return runs[seconds.index(median(seconds))] | {"runs": seconds}
