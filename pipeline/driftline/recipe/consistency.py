"""Finds settings that are each valid, and that contradict each other."""

from collections.abc import Iterable, Iterator

from driftline.core.errors import suggest
from driftline.environments import verifier_of
from driftline.models.reprompting import OWN_CONTEXTS
from driftline.recipe.defaults import settled
from driftline.recipe.scoring import rewards_among
from driftline.recipe.sections import Recipe
from driftline.scorers import SCORERS
from driftline.scorers.base import verifies_turns
from driftline.scorers.critic import Privileged
from driftline.scorers.environment import EnvironmentReward
from driftline.scorers.given import Given


def first_problem(recipe: Recipe) -> str | None:
    """Each group of checks relies on those before it having passed."""
    groups = (
        _of_training,
        _of_scoring,
        _of_the_gate,
        _of_a_teacher,
        _of_rounds,
        _of_pairs,
        _of_branching,
        _of_probes,
        _of_credit,
        _of_the_curriculum,
        _of_rewriting,
        _of_variants,
        _of_objectives,
    )
    return next((one for group in groups for one in group(recipe)), None)


def _of_training(recipe: Recipe) -> Iterator[str]:
    lora = recipe.train.lora
    if lora and lora.quantize and recipe.train.launch.strategy == "fsdp":
        yield "train.lora.quantize: FSDP cannot shard 4-bit weights. Set train.launch.strategy=ddp"


def _of_scoring(recipe: Recipe) -> Iterator[str]:
    scorers = recipe.scorers
    if (recipe.tasks is None) == (recipe.trajectories is None):
        yield (
            "tasks.source: a recipe needs either this, to sample, or trajectories.source, to "
            "import logs. Tasks for evaluating an import go in evaluate.tasks"
        )
    if not scorers:
        yield "score.scorers: this environment has no verifier, so name a scorer"
    if not recipe.trajectories and any(isinstance(one, Given) for one in scorers.values()):
        yield "score.scorers: `given` reads imported logs, and this recipe samples"
    reads_rewards = any(isinstance(one, EnvironmentReward) for one in scorers.values())
    if reads_rewards and not _may_have_steps(recipe):
        yield "score.scorers: `environment` reads rewards, and this environment gives none"
    has_no_calls = not (recipe.trajectories or recipe.sample.environment.may_have_tools)
    for name in (name for name, one in scorers.items() if one.reads_calls and has_no_calls):
        yield f"score.scorers.{name}: it scores tool calls. Choose an environment with tools"
    try:
        outcome = recipe.reward_scorer
    except ValueError as error:  # the reward does not fit the scorers
        yield str(error)
    if isinstance(metric := recipe.evaluate.metric or outcome, str) and metric not in scorers:
        hint = f"Write {{kind: {metric}}}." if metric in SCORERS else suggest(metric, scorers)
        yield f"evaluate.metric: there is no scorer named '{metric}'. {hint}"
    if recipe.evaluate.sampler and not recipe.evaluate.sampler.loads_weights:
        yield "evaluate.sampler: it must load the trained model. Use vllm or auto"


def _of_the_gate(recipe: Recipe) -> Iterator[str]:
    drops, names = recipe.retrain.max_benchmark_drop, [b.name for b in recipe.evaluate.benchmarks]
    if drops is not None and not names:
        yield "retrain.max_benchmark_drop: list the benchmarks in evaluate.benchmarks"
    for name in drops.keys() - names if isinstance(drops, dict) else ():
        yield f"retrain.max_benchmark_drop: no benchmark is named '{name}'. {suggest(name, names)}"


def _of_a_teacher(recipe: Recipe) -> Iterator[str]:
    if recipe.teacher is None or recipe.imitates_demonstrations:
        return
    if recipe.needs_plain_samples or recipe.dataset.keeps_ties:
        yield (
            f"train.method: {recipe.train.method.name} holds only for the policy's own samples, "
            "and sample.sampler is a teacher. Choose sft, awr or a preference method"
        )
    if recipe.rounds.count > 1:
        yield "rounds: a teacher is the same in every round. Raise sample.per_task instead"


def _of_rounds(recipe: Recipe) -> Iterator[str]:
    rounds, is_online = recipe.rounds, recipe.dataset.is_online
    if (rounds.count > 1 or is_online) and not recipe.sample.sampler.loads_weights:
        yield "sample.sampler: it must load each round's model. Use vllm or auto"
    if rounds.count > 1 and isinstance(recipe.train.method, Privileged):
        yield "rounds: a later round would sample from the critic, which is no policy. Set it to 1"
    if recipe.trajectories and rounds.count > 1 and not is_online:
        yield "rounds: a later round samples, so it needs `tasks` and not logs"
    if is_online and len(set(recipe.source_weights.values())) > 1:
        yield "trajectories.mix: this method plays every prompt alike. Remove the weights"
    if is_online and recipe.filter:
        yield f"filter: {recipe.train.method.name} samples as it trains, so nothing can be filtered"
    if rounds.previous and recipe.needs_plain_samples:
        yield (
            f"rounds.previous: {recipe.train.method.name} holds only for samples of the model "
            "that it trains. Set it to 0"
        )


def _of_pairs(recipe: Recipe) -> Iterator[str]:
    if recipe.pair.rule == "judge" and not recipe.pairwise_judge:
        yield "pair.rule: `judge` needs a scorer of the kind pairwise"
    if recipe.pairs_with_experts and not recipe.has_demonstrations:
        yield "pair.rule: this needs demonstrations. Set tasks.demonstration"
    reads_rewards = isinstance(recipe.scorers[recipe.pair_scorer], EnvironmentReward)
    if recipe.pairs_with_experts and reads_rewards and not recipe.sample.environment.has_state:
        yield "pair.rule: only an environment with state rewards demonstrations. Name a scorer"
    for name in ("rule", "labels"):
        if getattr(recipe.pair, name) == "given" and not recipe.trajectories:
            yield f"pair.{name}: `given` reads imported logs, and this recipe samples"


def _of_branching(recipe: Recipe) -> Iterator[str]:
    data, branching, rule = recipe.dataset, recipe.sample.branching, recipe.pair.rule
    if branching and recipe.trajectories:
        yield "sample.branching: logs are imported as they are. Remove it"
    if recipe.is_branched and recipe.needs_plain_samples:
        yield (
            f"train.method: {recipe.train.method.name} holds only for plain samples, and these are "
            "branched. Choose awr, rise, refuel or a preference method, or sample without "
            "sample.branching"
        )
    if branching and (problem := branching.problem_with(recipe.sample.environment)):
        yield f"sample.branching: {problem}"
    yield from data.problems()
    if rule == "branches" and not recipe.is_branched:
        yield "pair.rule: this pairs branches of one history. Sample with sample.branching"
    if rule == "given" and not data.keeps_ties and "ties" in recipe.released_spec("pair"):
        yield "pair.rule: these pairs hold ties, which only refuel can use. Choose `branches`"
    if recipe.rounds.previous and (branching or recipe.uses_credit or recipe.credit.rule):
        yield "rounds.previous: branching and credit work within one model's sample. Set it to 0"


def _of_probes(recipe: Recipe) -> Iterator[str]:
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


def _of_credit(recipe: Recipe) -> Iterator[str]:
    is_implied = not recipe.release and settled(recipe, None).uses_credit
    if (rule := recipe.resolved_credit.rule if is_implied else recipe.credit.rule) is None:
        return
    if rule.reads_steps and not _may_have_steps(recipe):
        yield f"credit.rule: {rule.kind} reads `steps`, which this environment does not give"
    for name in rule.reads():
        is_a_probe = name in recipe.scorers and recipe.scorers[name].runs_policy
        is_its_own = is_a_probe and (name in recipe.critics) == (rule.probe_kind == "critic")
        if rule.reads_a_probe and not is_its_own:
            wanted = f"`{name}: {{kind: {rule.probe_kind}}}`"
            yield f"credit.rule: {rule.kind} needs {wanted} in score.scorers"
        elif name not in recipe.scorers:
            yield f"credit.rule: there is no scorer named '{name}'. {suggest(name, recipe.scorers)}"
        elif is_a_probe and not rule.reads_a_probe:
            yield f"credit.rule: {name} is a probe, and no reward. Choose a rule that reads one"


def _of_the_curriculum(recipe: Recipe) -> Iterator[str]:
    curriculum, outcome = recipe.curriculum, recipe.outcome_scorer
    if not (curriculum.pilot or curriculum.derives_tasks):
        return
    if recipe.trajectories or recipe.dataset.is_online:
        yield "curriculum: it needs `tasks`, and a method other than on_policy_sft"
    if curriculum.derives_tasks and recipe.rounds.count == 1:
        yield "curriculum: new tasks come from the round before. Set `rounds` to 2 or more"
    if curriculum.derives_tasks and recipe.sample.environment.has_state:
        yield "curriculum: revise and verify cannot rebuild the state of an environment's instance"
    is_verified = verifier_of(recipe.sample.environment)
    if curriculum.derives_tasks and not (is_verified and verifies_turns(outcome)):
        yield (
            "curriculum: revise and verify need a verdict on each turn. Give the environment a "
            "verifier, and name one in weigh.scorer"
        )


def _of_objectives(recipe: Recipe) -> Iterator[str]:
    pair, names = settled(recipe, None).pair, recipe.objectives
    if not pair.reads_objectives:
        if pair.objectives:
            yield "pair.objectives: only the rules by_objective and pareto read it. Choose one"
        return
    yield from _unknown_rewards(recipe, "pair.objectives", names)
    if pair.rank_by == "return" and "rank_by" in recipe.pair.model_fields_set:
        yield f"pair.rank_by: {pair.rule} ranks by each objective's own score. Remove it"
    if len(set(names)) < max(2, len(names)):
        yield f"pair.objectives: {pair.rule} needs two or more different ones from score.scorers"


def _unknown_rewards(recipe: Recipe, setting: str, names: Iterable[str]) -> Iterator[str]:
    rewards = rewards_among(recipe.scorers)
    for name in (name for name in names if name not in rewards):
        yield f"{setting}: there is no reward named '{name}'. {suggest(name, rewards)}"


def _of_rewriting(recipe: Recipe) -> Iterator[str]:
    if recipe.edits_the_prompt and recipe.sample.environment.builds_contexts and recipe.tasks:
        yield f"sample.environment: {OWN_CONTEXTS}. Choose another environment, or another method"
    if (rewrite := recipe.rewrite) is None:
        return
    if recipe.rewriter is not rewrite:
        yield "rewrite: it serves train.method=sft. Choose that, or move it under methods.sft"
    if rewrite.takes_failures and recipe.imitates_demonstrations:
        yield f"rewrite: {rewrite.kind} needs scored failures too. Remove train.data"
    for problem in rewrite.problems(recipe.outcome_scorer, recipe.metric):
        yield f"rewrite: {problem}"


def _of_variants(recipe: Recipe) -> Iterator[str]:
    if (transform := recipe.variants) is None:
        return
    if recipe.trajectories or recipe.dataset.is_online or recipe.imitates_demonstrations:
        yield "variants: they need `tasks`, and a method that trains on the sample stage's rollouts"
    if recipe.curriculum.derives_tasks:
        yield "variants: they cannot be combined with curriculum.revise or verify. Remove one"
    if recipe.filter.near_duplicates:
        yield "variants: filter.near_duplicates would take them for their originals. Remove one"
    if recipe.sample.environment.reads_whole_task:
        yield "variants: they rewrite a prompt, and this environment's tasks have hidden state"
    yield from _unknown_rewards(recipe, "variants", transform.reads())
    for problem in transform.problems(recipe.outcome_scorer):
        yield f"variants: {problem}"


def _may_have_steps(recipe: Recipe) -> bool:
    environment = recipe.sample.environment
    return bool(environment.gives_rewards or environment.is_users_own or recipe.release)
