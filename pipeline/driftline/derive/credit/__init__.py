"""Credit assignment: rules that turn the scores of a task's rollouts into per-turn advantages."""

from typing import Annotated

from driftline.core.plugins import by_kind
from driftline.derive.credit.base import CreditRule

BUILT_IN = {
    "trloo": "driftline.derive.credit.baselines:Trloo",
    "mt_grpo": "driftline.derive.credit.baselines:MtGrpo",
    "match_tir": "driftline.derive.credit.baselines:MatchTir",
    "igpo": "driftline.derive.credit.information:Igpo",
    "tips": "driftline.derive.credit.information:Tips",
    "trace": "driftline.derive.credit.information:Trace",
    "tree": "driftline.derive.credit.branched:TreeValue",
    "rise": "driftline.derive.credit.branched:Rise",
}

AnyCreditRule = Annotated[CreditRule, by_kind(CreditRule, BUILT_IN)]
