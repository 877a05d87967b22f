"""Magnet: SFT and M-DPO on rollouts that were sampled under right and wrong hints."""

from pydantic import Field

from driftline.methods.mdpo import Mdpo


class Magnet(Mdpo):
    """SFT on the chosen side + lambda DPO, which is M-DPO with nll_coef = 1 / lambda."""

    branching = "magnet"

    nll_coef: float = Field(default=1.0, ge=0)
