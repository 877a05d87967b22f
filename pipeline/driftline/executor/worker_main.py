"""The program that a worker runs: `python -m driftline.executor.worker_main FOLDER [--rank]`."""

import fcntl
import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path

from driftline.core.errors import DriftlineError
from driftline.distributed.process import end_at_once, keep_freed_memory, return_freed_memory
from driftline.executor.worker import (
    DONE,
    FAILURE,
    ORDER,
    PARENT,
    POLL_SECONDS,
    post,
    storage_failure,
)
from driftline.executor.worker_request import Order


def serve(folder: Path, *, is_a_rank: bool) -> None:
    watch = threading.Thread(target=_die_with_parent, args=[folder], daemon=True)
    watch.start()
    keep_freed_memory()
    try:
        _as_a_rank(folder) if is_a_rank else _alone(folder)
    except (DriftlineError, OSError) as error:
        post(folder / FAILURE, storage_failure(error) if isinstance(error, OSError) else error)
        if is_a_rank:  # if it left, the others would bury its message under their tracebacks
            watch.join()


def _alone(folder: Path) -> None:
    while order := _next_order(folder):
        order.carry_out()
        if _holds_something(order):
            return
        return_freed_memory()
        sys.stdout.flush()
        (folder / DONE).touch()
    end_at_once()


def _as_a_rank(folder: Path) -> None:
    from driftline.training.ranks import Ranks

    ranks = Ranks.join()
    if not ranks.is_first:
        ranks.follow()
    elif order := _next_order(folder):
        order.carry_out()
    ranks.leave()


def _next_order(folder: Path) -> Order | None:
    file = folder / ORDER
    while not file.exists():
        time.sleep(POLL_SECONDS)
    order: Order | None = pickle.loads(file.read_bytes())
    file.unlink()
    return order


def _holds_something(order: Order) -> bool:
    """That only the end of the process is sure to free: a GPU, an engine, or a tracker's run."""
    torch = sys.modules.get("torch")
    is_tracked = "report_to" in order.text.validate(order.store).train.trl
    return bool(torch and torch.cuda.device_count()) or "vllm" in sys.modules or is_tracked


def _die_with_parent(folder: Path) -> None:
    try:
        with (folder / PARENT).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    serve(Path(sys.argv[1]), is_a_rank="--rank" in sys.argv)
