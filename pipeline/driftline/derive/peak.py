"""The aggregate `peak`, inspired by PRE-GRPO: reach a good draft soon, and end near it."""

from typing import Annotated

import polars as pl
from pydantic import Field

from driftline.core.spec import IF_SET, Spec


class PeakSettings(Spec):
    regression_penalty: Annotated[float, IF_SET] = Field(default=0.5, ge=0)
    turn_penalty: Annotated[float, IF_SET] = Field(default=0.05, ge=0)
    max_turns: Annotated[int | None, IF_SET] = Field(default=None, ge=1)

    def peak(self, quality: pl.Expr, turn: pl.Expr) -> pl.Expr:
        """R = P - a (P - q_T) - b (T - 1) / max(T_max - 1, 1), where P is the best quality q."""
        assert self.max_turns
        best, used = quality.max(), (turn.max() - 1) / max(self.max_turns - 1, 1)
        return best - self.regression_penalty * (best - quality.last()) - self.turn_penalty * used
