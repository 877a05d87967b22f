"""RC-GRPO's first stage: SFT on successes and failures alike, with a marker that tells which."""

from collections.abc import Sequence
from typing import ClassVar

import polars as pl

from driftline.core.records import Trajectory
from driftline.derive.outcomes import first_reason
from driftline.methods.rewrites import Original, Rewriter, Workbench
from driftline.rollouts.branching.rc_grpo import Markers


class RewardMarkers(Markers, Rewriter):
    takes_failures: ClassVar[bool] = True
    edits_the_prompt: ClassVar[bool] = True

    balance: bool = True

    def drop_reason(self, passing: float) -> pl.Expr:
        """To `balance` them, each split's commoner kind is thinned to the number of the other."""
        score = pl.col("score")
        unusable = first_reason(
            failed_score=score.is_null(), cut_off=pl.col("has_cut_off_turn") | pl.col("truncated")
        )
        is_usable, is_high = unusable.is_null(), score >= passing
        fewer = pl.min_horizontal((is_usable & is_high).sum(), (is_usable & ~is_high).sum())
        place = pl.col("draw").rank("ordinal").over("split", is_usable.alias("usable"), is_high)
        is_spare = (place > fewer.over("split")) & self.balance
        return pl.coalesce(unusable, first_reason(unbalanced=is_spare))

    def rewrite(self, originals: Sequence[Original], bench: Workbench) -> list[Trajectory | str]:
        return [
            one.case.trajectory if one.passes else bench.with_system(one.case, self.marked_low)
            for one in originals
        ]
