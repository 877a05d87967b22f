"""The defaults that depend on a recipe's scorers, or on what its logs turn out to hold."""

from driftline.recipe.scoring import USUAL_VERIFIER
from driftline.recipe.sections import Recipe
from driftline.store.manifests import Manifest


def settled(recipe: Recipe, tasks: Manifest | None) -> Recipe:
    """Fills in those defaults. `tasks` is None until that artifact is built."""
    counts, sources = (tasks.counts, tasks.details.get("sources", {})) if tasks else ({}, {})

    def all_give(thing: str) -> bool:
        """In a mix of kinds, scores are what all sources have, so none is left out."""
        if recipe.release and recipe.filter:  # its own would name trajectories that are dropped
            return False
        return bool(counts.get(f"given_{thing}")) and all(one[thing] for one in sources.values())

    if recipe.trajectories and not recipe.score.scorers and counts and not counts["given_rewards"]:
        if counts["given_answers"]:
            score = recipe.score.model_copy(update={"scorers": {"correct": USUAL_VERIFIER}})
            recipe = recipe.model_copy(update={"score": score})
        else:
            train = recipe.train.with_method(recipe.train.method.without_scores())
            recipe = recipe.model_copy(update={"train": train})

    outcome = recipe.outcome_scorer
    is_combined = bool(recipe.reward.terms or recipe.reward.length_penalty)
    rule = "best_worst" if outcome.is_graded or is_combined else "random"
    if outcome.compares and not is_combined:
        rule = "judge"
    keeps_ties = recipe.dataset.keeps_ties
    if keeps_ties or recipe.branching_kind == "two_ways":
        rule = "branches"
    elif recipe.branching_kind == "tree":
        rule = "siblings"
    elif recipe.branching_kind == "candidates":
        rule = "halves"
    if temperature := recipe.released_spec("sample").get("temperature"):
        train = recipe.train.with_method(recipe.train.method.sampled_at(temperature))
        recipe = recipe.model_copy(update={"train": train})
    if all_give("pairs") and (keeps_ties or "ties" not in recipe.released_spec("pair")):
        rule = "given"
    rule = recipe.dataset.pair_rule or (recipe.variants and recipe.variants.pair_rule) or rule
    if recipe.released_objectives:
        rule = "given"
    labels = "given" if all_give("labels") else "pairs"
    if sources and not (all_give("labels") or all_give("pairs")):
        labels = "threshold"
    labels = "credit" if recipe.credit.rule else labels
    reward = "return" if is_combined or "preset" in recipe.reward.model_fields_set else "score"
    pair = recipe.pair.with_defaults(rule=rule, labels=labels, rank_by=reward)
    if pair.rule == "halves":
        pair = pair.with_defaults(per_task=4)
    if pair.reads_objectives:
        pair = pair.model_copy(update={"objectives": recipe.objectives})
    group = recipe.group.with_defaults(reward=reward)
    recipe = recipe.model_copy(update={"pair": pair, "group": group})
    threshold = recipe.scorers[recipe.pair_scorer].passing
    return recipe.model_copy(update={"pair": pair.with_defaults(threshold=threshold)})
