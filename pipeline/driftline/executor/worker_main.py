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
from driftline.distributed.process import (
    fast_exit,
    keep_freed_memory,
    return_freed_memory,
    take_children_along,
)
from driftline.executor.worker import (
    DONE,
    FAILURE,
    PARENT,
    POLL_SECONDS,
    REQUEST,
    WorkerRequest,
    storage_failure,
    write_message,
)


def serve(folder: Path, *, is_a_rank: bool) -> None:
    take_children_along()
    watch = threading.Thread(target=_die_with_parent, args=[folder], daemon=True)
    watch.start()
    keep_freed_memory()
    try:
        _serve_as_rank(folder) if is_a_rank else _serve_alone(folder)
    except (DriftlineError, OSError) as error:
        write_message(
            folder / FAILURE, storage_failure(error) if isinstance(error, OSError) else error
        )
        if is_a_rank:  # if it exited, the other ranks' tracebacks would bury its message
            watch.join()


def _serve_alone(folder: Path) -> None:
    while request := _next_request(folder):
        request.execute()
        if _must_exit(request):
            break
        return_freed_memory()
        sys.stdout.flush()
        (folder / DONE).touch()
    fast_exit()


def _serve_as_rank(folder: Path) -> None:
    from driftline.training.ranks import Ranks

    ranks = Ranks.join()
    if not ranks.is_first:
        ranks.follow()
    elif request := _next_request(folder):
        request.execute()
    ranks.leave()


def _next_request(folder: Path) -> WorkerRequest | None:
    file = folder / REQUEST
    while not file.exists():
        time.sleep(POLL_SECONDS)
    request: WorkerRequest | None = pickle.loads(file.read_bytes())
    file.unlink()
    return request


def _must_exit(request: WorkerRequest) -> bool:
    """Whether the process holds what only its exit frees: a GPU, an engine or a tracker's run."""
    torch = sys.modules.get("torch")
    is_tracked = "report_to" in request.text.validate(request.store).train.trl
    return bool(torch and torch.cuda.device_count()) or "vllm" in sys.modules or is_tracked


def _die_with_parent(folder: Path) -> None:
    try:
        with (folder / PARENT).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    serve(Path(sys.argv[1]), is_a_rank="--rank" in sys.argv)
