"""Scorers give a value to a turn or a trajectory. Those that ask a model are in `judges`."""

from typing import Annotated

from driftline.core.plugins import by_kind
from driftline.scorers.base import Scorer, Verifier

VERIFIERS = {
    "math": "driftline.scorers.math.verifier:MathVerifier",
    "exact": "driftline.scorers.exact:Exact",
    "exact_parts": "driftline.scorers.exact:ExactParts",
    "choice": "driftline.scorers.choice:Choice",
    "regex": "driftline.scorers.pattern:Pattern",
    "json_schema": "driftline.scorers.json_schema:JsonSchema",
    "code_tests": "driftline.scorers.code_tests:CodeTests",
    "reasoning_gym": "driftline.scorers.reasoning_gym:ReasoningGymVerifier",
    "function": "driftline.scorers.function:Function",
}
SCORERS = VERIFIERS | {
    "environment": "driftline.scorers.environment:EnvironmentReward",
    "tool_match": "driftline.scorers.tool_match:ToolMatch",
    "given": "driftline.scorers.given:Given",
    "rubric": "driftline.scorers.judges.rubric:Rubric",
    "checklist": "driftline.scorers.judges.checklist:Checklist",
    "pairwise": "driftline.scorers.judges.pairwise:Pairwise",
    "reward_model": "driftline.scorers.judges.reward_model:RewardModel",
    "gold_probe": "driftline.scorers.gold_probe:GoldProbe",
    "critic": "driftline.scorers.critic:Critic",
    "gtpo": "driftline.scorers.gtpo:Gtpo",
    "program_trace": "driftline.scorers.program_trace:ProgramTrace",
}

AnyVerifier = Annotated[Verifier, by_kind(Verifier, VERIFIERS)]
AnyScorer = Annotated[Scorer, by_kind(Scorer, SCORERS)]
