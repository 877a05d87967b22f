"""Which jobs share a worker's process."""

import psutil
import pytest

from support.placed import places


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tracking", "processes"), [([], 1), (["--set=train.trl.report_to=none"], 3)]
)
def test_a_worker_with_nothing_to_free_takes_the_next_job(workspace, tracking, processes):
    sampler = f"--set=sample.sampler={{kind: 'support.placed:Placed', notes: '{workspace.folder}'}}"
    result = workspace.cli("run", sampler, "--set=evaluate.greedy=false", *tracking)
    assert result.returncode == 0, result.stderr
    loaded = places(workspace.folder, "loaded")
    assert (loaded.total(), len(loaded)) == (3, processes)
    assert not any(psutil.pid_exists(int(process)) for _, process in loaded)
