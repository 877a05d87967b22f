"""Credit rules: from the scores of a task's rollouts to an advantage for each turn."""

from typing import Annotated

from pydantic import SerializeAsAny

from driftline.credit.base import CreditRule
from driftline.plugins import by_kind

BUILT_IN = {
    "trloo": "driftline.credit.baselines:Trloo",
    "mt_grpo": "driftline.credit.baselines:MtGrpo",
    "match_tir": "driftline.credit.baselines:MatchTir",
    "igpo": "driftline.credit.information:Igpo",
    "tips": "driftline.credit.information:Tips",
    "trace": "driftline.credit.information:Trace",
    "tree": "driftline.credit.branched:TreeValue",
    "rise": "driftline.credit.branched:Rise",
}

AnyCreditRule = Annotated[SerializeAsAny[CreditRule], by_kind(CreditRule, BUILT_IN)]
