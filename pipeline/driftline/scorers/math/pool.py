"""The processes that run math-verify. `worker` has the questions that they answer."""

from pathlib import Path

from driftline.core.pool import Pool

POOL = Pool(Path(__file__).with_name("worker.py"), "math-verify")
