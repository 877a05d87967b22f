"""The one limit on the failures of scorers, environments and writers."""

import pytest

from driftline import DriftlineError
from driftline.core.failures import limit_failures


@pytest.mark.parametrize(("failed", "total", "limit"), [(29, 100, 0.29), (63, 90, 0.7)])
def test_a_share_equal_to_the_limit_is_accepted_and_one_more_is_not(failed, total, limit):
    summary = limit_failures("It", ["x" * 999] * failed, total, limit)
    assert summary == f"It failed on {failed} of {total} trajectories, first with: '{'x' * 800}'."
    with pytest.raises(DriftlineError, match=rf"max_failure_rate \(now {limit}\)"):
        limit_failures("It", ["x"] * (failed + 1), total, limit)
