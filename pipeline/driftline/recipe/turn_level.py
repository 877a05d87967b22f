"""What branching, credit and the curriculum need of a recipe's other sections."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from driftline.core.errors import suggest
from driftline.scorers.base import Verifier

if TYPE_CHECKING:
    from driftline.recipe.sections import Recipe

_BRANCHING_OF = {"refuel": "two_ways", "rise": "best_of_n"}


def with_the_methods_sampling(given: dict[str, Any]) -> dict[str, Any]:
    """REFUEL and RISE bring their branching, and REFUEL scores at the sample's temperature."""
    train, sample = given.get("train"), given.get("sample") or {}
    if not (isinstance(train, dict) and isinstance(sample, dict)) or given.get("trajectories"):
        return given
    if (method := str(train.get("method"))) not in _BRANCHING_OF:
        return given
    if method == "refuel" and (temperature := sample.get("temperature")):
        train = {"temperature": temperature} | train
    sample = _with_kind(sample, "branching", _BRANCHING_OF[method])
    if method == "rise" and isinstance(credit := given.get("credit"), dict):
        given = given | {"credit": _with_kind(credit, "rule", "rise")}
    return given | {"train": train, "sample": sample}


def _with_kind(section: dict[str, Any], name: str, kind: str) -> dict[str, Any]:
    part = section.get(name, {})
    return section | {name: {"kind": kind} | part} if isinstance(part, dict) else section


def problems(recipe: "Recipe") -> Iterator[str]:
    yield from _of_branching(recipe)
    yield from _of_probes(recipe)
    yield from _of_credit(recipe)
    yield from _of_the_curriculum(recipe)


def _of_branching(recipe: "Recipe") -> Iterator[str]:
    method, branching, rule = recipe.train.method, recipe.sample.branching, recipe.pair.rule
    if branching and recipe.trajectories:
        yield "sample.branching: logs are imported as they are. Remove it"
    if recipe.is_branched and method in ("drift", "on_policy_sft"):
        yield (
            f"train.method: {method} holds only for plain samples, and these are branched. Choose "
            "awr, rise, refuel or a preference method, or sample without sample.branching"
        )
    if branching and (problem := branching.problem_with(recipe.sample.environment)):
        yield f"sample.branching: {problem}"
    if (rule == "branches" or method == "refuel") and not recipe.is_branched:
        setting = "train.method" if method == "refuel" else "pair.rule"
        yield f"{setting}: this pairs branches of one history. Sample with sample.branching"
    is_chosen = "rule" in recipe.pair.model_fields_set
    if method == "refuel" and is_chosen and rule not in ("branches", "siblings", "given"):
        yield "pair.rule: refuel trains on the turn where two branches part. Choose `branches`"
    if rule == "given" and method != "refuel" and "ties" in recipe.released_spec("pair"):
        yield "pair.rule: these pairs hold ties, which only refuel can use. Choose `branches`"
    if recipe.rounds.previous and (branching or recipe.uses_credit or recipe.credit.rule):
        yield "rounds.previous: branching and credit work within one model's sample. Set it to 0"


def _of_probes(recipe: "Recipe") -> Iterator[str]:
    probes = {name for name, scorer in recipe.scorers.items() if scorer.runs_policy}
    if probes and recipe.trajectories:
        yield f"score.scorers.{min(probes)}: it probes the model that sampled, so it needs `tasks`"
    if recipe.reward_scorer in probes or recipe.metric.runs_policy:
        yield (
            "score.scorers: a probe does not say whether a task was solved. Add a scorer that "
            "does, such as `correct: {kind: math}`, and name it in weigh.scorer and evaluate.metric"
        )
    for name in probes & recipe.reward.terms.keys():
        yield f"reward.terms.{name}: a probe is no reward. It serves igpo, tips and trace"


def _of_credit(recipe: "Recipe") -> Iterator[str]:
    if (rule := recipe.credit.rule) is None:
        return
    for name in rule.reads():
        is_a_probe = name in recipe.scorers and recipe.scorers[name].runs_policy
        if rule.reads_a_probe and not is_a_probe:
            yield f"credit.rule: {rule.kind} needs `{name}: {{kind: gold_probe}}` in score.scorers"
        elif name not in recipe.scorers:
            yield f"credit.rule: there is no scorer named '{name}'. {suggest(name, recipe.scorers)}"
        elif is_a_probe and not rule.reads_a_probe:
            yield f"credit.rule: {name} is a probe, and no reward. Choose igpo, tips or trace"


def _of_the_curriculum(recipe: "Recipe") -> Iterator[str]:
    curriculum, outcome = recipe.curriculum, recipe.scorers[recipe.reward_scorer]
    if not (curriculum.pilot or curriculum.derives_tasks):
        return
    if recipe.trajectories or recipe.train.method == "on_policy_sft":
        yield "curriculum: it needs `tasks`, and a method other than on_policy_sft"
    if curriculum.derives_tasks and recipe.rounds.count == 1:
        yield "curriculum: new tasks come from the round before. Set `rounds` to 2 or more"
    is_verified = getattr(recipe.sample.environment, "verifier", None)
    judges_turns = isinstance(outcome, Verifier) and outcome.scores_turns
    if curriculum.derives_tasks and not (is_verified and judges_turns):
        yield (
            "curriculum: revise and verify need a verdict on each turn. Give the environment a "
            "verifier, and name one in weigh.scorer"
        )
