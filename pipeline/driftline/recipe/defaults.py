"""The defaults that depend on a recipe's scorers, or on what its logs turn out to hold."""

from collections.abc import Mapping
from typing import TypeVar

from driftline.core.spec import Spec
from driftline.recipe.scoring import USUAL_VERIFIER
from driftline.recipe.sections import Recipe

Section = TypeVar("Section", bound=Spec)


def settled(recipe: Recipe, counts: Mapping[str, int]) -> Recipe:
    """`counts` are those of the tasks artifact, or none before it is built."""
    if recipe.trajectories and not recipe.score.scorers and counts and not counts["given_rewards"]:
        if counts["given_answers"]:
            score = recipe.score.model_copy(update={"scorers": {"correct": USUAL_VERIFIER}})
            recipe = recipe.model_copy(update={"score": score})
        elif recipe.train.data == "auto":
            train = recipe.train.model_copy(update={"data": "demonstrations"})
            recipe = recipe.model_copy(update={"train": train})

    outcome = recipe.scorers[recipe.reward_scorer]
    is_combined = bool(recipe.reward.terms or recipe.reward.length_penalty)
    rule = "best_worst" if outcome.is_graded or is_combined else "random"
    if outcome.compares and not is_combined:
        rule = "judge"
    if recipe.train.method == "refuel" or recipe.branching_kind == "two_ways":
        rule = "branches"
    elif recipe.branching_kind == "tree":
        rule = "siblings"
    is_refuel = recipe.train.method == "refuel"
    if is_refuel and (temperature := recipe.released_spec("sample").get("temperature")):
        train = _unless_set(recipe.train, temperature=temperature)
        recipe = recipe.model_copy(update={"train": train})
    if counts.get("given_pairs") and (is_refuel or "ties" not in recipe.released_spec("pair")):
        rule = "given"
    labels = "credit" if recipe.credit.rule else "given" if counts.get("given_labels") else "pairs"
    pair = _unless_set(
        recipe.pair,
        rule=rule,
        labels=labels,
        rank_by="return" if is_combined or "preset" in recipe.reward.model_fields_set else "score",
    )
    recipe = recipe.model_copy(update={"pair": pair})
    threshold = recipe.scorers[recipe.pair_scorer].passing
    return recipe.model_copy(update={"pair": _unless_set(pair, threshold=threshold)})


def _unless_set(section: Section, **defaults: object) -> Section:
    unset = {
        name: value for name, value in defaults.items() if name not in section.model_fields_set
    }
    return section.model_copy(update=unset)
