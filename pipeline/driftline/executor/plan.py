"""Plans a recipe's steps, and finds which of them the store already holds. Loads no model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from driftline.core.errors import BadInputError
from driftline.models.policy import Policy
from driftline.recipe.defaults import settled
from driftline.recipe.loading import RecipeText
from driftline.recipe.sections import Recipe
from driftline.scorers.critic import Critic, Privileged
from driftline.stages import LAST, STAGES, up_to, upstream, without_replaced
from driftline.stages.shared.planning import Round, Step
from driftline.stages.tasks import evaluation_tasks, first_job, with_readable_gold
from driftline.store.artifacts import Artifact
from driftline.store.claims import Claim
from driftline.store.jobs import Job, Store

State = Literal["done", "partial", "missing"]


@dataclass(frozen=True)
class StageStatus:
    stage: str
    state: State
    key: str | None
    path: Path | None
    round: int = 1


def artifacts_of(steps: Iterable[Step], stage: str | None = None) -> list[Artifact]:
    """The finished artifacts of the steps, or only of those in one stage."""
    return [step.artifact for step in steps if step.artifact and stage in (None, step.stage)]


def needed_artifacts(steps: list[Step]) -> dict[str, Artifact]:
    """The finished artifacts that the method needs, by label, without intermediate ones."""
    own = (step for step in steps if step.is_needed and not step.is_preparation)
    return {step.label(steps[-1].round): step.artifact for step in own if step.artifact}


def as_released(artifacts: Iterable[Artifact]) -> dict[str, Artifact]:
    """By key, without those that are replaced, and without the tokenized copy of imported logs."""
    untokenized = (one for one in artifacts if one.manifest.stage != "tokenize")
    return {one.manifest.key: one for one in without_replaced(untokenized)}


class Project:
    """A recipe together with the store that holds its artifacts."""

    def __init__(self, text: RecipeText, store: Path, dependents: tuple[Path, ...] = ()) -> None:
        """`dependents` are the recipes that need this one's model. They reveal a cycle."""
        if (path := text.path.resolve()) in dependents:
            raise BadInputError(f"policy.model: {path.name} leads back to itself. Name a model.")
        self.text = text
        self.recipe = text.validate(store)
        self.store = Store(store)
        self._pinned: Policy | None = None
        self._first_job = cache(partial(first_job, self.recipe, self.store))
        self._tasks_recipe = self.recipe
        self.warm_start: Project | None = None
        """The project whose trained model this recipe starts from, if there is one."""
        if earlier := self.recipe.policy.recipe:
            self.warm_start = Project(RecipeText.read(earlier, {}), store, (*dependents, path))
        self.critics = {
            name: self._critic(name, scorer, (*dependents, path))
            for name, scorer in self.recipe.critics.items()
        }
        """The project that trains each `critic` scorer's model."""

    def _critic(self, name: str, scorer: Critic, dependents: tuple[Path, ...]) -> "Project":
        setting, path = f"score.scorers.{name}", Path(scorer.recipe)
        if path.resolve() in dependents:
            raise BadInputError(f"{setting}.recipe: {path.name} leads back to this recipe.")
        project = Project(RecipeText.read(path, {}), self.store.root, dependents)
        if not isinstance(method := project.recipe.train.method, Privileged):
            raise BadInputError(f"{setting}.recipe: give {path.name} train.method=sweet_critic.")
        if method.hidden != scorer.hidden:
            raise BadInputError(
                f"{setting}.hidden: the critic is trained to see {method.hidden}. Give it the same."
            )
        return project

    @property
    def model(self) -> Artifact | None:
        """The last round's trained model, once it is done."""
        return self.steps("train")[-1].artifact

    def amended(self, overrides: Mapping[str, Any]) -> "Project":
        """A copy with overridden settings, which shares this project's tasks and warm start."""
        other = Project(self.text.amended(overrides), self.store.root)
        other._first_job, other._tasks_recipe = self._first_job, self._tasks_recipe
        if other.warm_start:
            other.warm_start = self.warm_start
        return other

    @property
    def policy(self) -> Policy | None:
        """The starting model. None while a warm start is untrained, or logs have not needed it."""
        if self.warm_start is None:
            can_wait = self.recipe.trajectories and self._pinned is None
            if can_wait and Policy.needs_the_hub(self.recipe.policy, self.store.lookups):
                return None
            return self.pin_policy()
        model = self.warm_start.model
        return self._base_policy(self.warm_start).trained_in(model) if model else None

    @property
    def nearest_policy(self) -> Policy:
        """The policy, or until its warm start is trained, a base model with the same tokenizer."""
        if self.warm_start is None:
            return self.pin_policy()
        return self.policy or self._base_policy(self.warm_start)

    def _base_policy(self, warm_start: "Project") -> Policy:
        """The warm start's own starting model, with the policy settings that this recipe sets."""
        own, earlier = self.recipe.policy, warm_start.nearest_policy
        changes = {name: getattr(own, name) for name in own.model_fields_set - {"model"}}
        return replace(earlier, spec=earlier.spec.model_copy(update=changes))

    def pin_policy(self) -> Policy:
        """Resolves the model that the recipe names to an exact version, once."""
        self._pinned = self._pinned or Policy.pin(self.recipe.policy, self.store.lookups)
        return self._pinned

    def needs_policy(self, until: str) -> bool:
        """Whether a run up to `until` needs the model. Most stages on imported logs do not."""
        if not self.recipe.trajectories:
            return until != "tasks"
        return not STAGES[until].is_data or "tokenize" in self._upstream(until)

    def _upstream(self, stage: str) -> set[str]:
        """The stage and all that it depends on. `tokenize` counts only if token ids are needed."""
        return upstream(stage) - (set() if self.recipe.derives_from_tokens else {"tokenize"})

    @property
    def tasks_job(self) -> Job:
        """The job that reads the tasks. It is cached, so a growing source cannot restart a run."""
        return with_readable_gold(self._first_job(), self._tasks_recipe, self.store)

    def build_tasks(self, *, of_evaluation: bool = False, claim: Claim | None = None) -> Artifact:
        """Builds the tasks, or `evaluate.tasks` if there are any."""
        for _ in range(2):  # the first reading may show gold answers that the second skips
            own = evaluation_tasks(self.recipe, self.store) if of_evaluation else None
            job = own or self.tasks_job
            if claim:
                claim.add([self.store.folder(job)])
            found = self.store.build(job)
        return found

    def settled(self, task_set: Artifact | None = None) -> Recipe:
        """The recipe, with the defaults that depend on its data filled in."""
        task_set = task_set or self.store.newest_finished(self.tasks_job)[1]
        return settled(self.recipe, task_set.manifest if task_set else None)

    def possible_steps(self, task_set: Artifact | None) -> list[Step]:
        """Every step after `tasks` in running order, as each stage plans it for each round."""
        recipe, start = self.settled(task_set), self.policy
        stages, count = list(STAGES.values())[1:], recipe.rounds.count
        if recipe.dataset.is_online:  # its rounds are inside the train stage
            stages, count = [STAGES["train"], STAGES["evaluate"]], 1
        if recipe.evaluate.model:
            stages, count = [STAGES["evaluate"]], 1
        steps: list[Step] = []
        policy, before = start, None
        critics = {name: (one.policy, one.model) for name, one in self.critics.items()}
        for n in range(1, count + 1):
            this = Round(
                recipe, self.store, task_set, start, policy, n, n == count, before, steps, critics
            )
            for this.stage in stages:
                module = import_module(f"driftline.stages.{this.stage.name}")
                this.outputs[this.stage.name] = module.plan(this)
            model = this.outputs.get("train", {}).get("train")
            policy, before = policy.trained_in(model) if policy and model else None, this
        return steps

    def steps(self, until: str = LAST) -> list[Step]:
        """The steps of a run up to `until`, in order, and any optional ones that are done.

        If `until` comes before `train`, only the first round is listed.
        """
        first = Step.of("tasks", self.tasks_job, self.store)
        if until == "tasks":  # tasks need no policy, and resolving one may use the network
            return [first]
        if until != "evaluate":
            self.require_training(f"The {until} stage")
        wanted = up_to(until)
        steps = [step for step in self.possible_steps(first.artifact) if step.stage in wanted]
        if until != "evaluate" and not any(step.stage == until for step in steps):
            if until in ("curriculum", "filter", "credit", "rewrite"):
                raise BadInputError(f"This recipe has no {until} stage. Add a `{until}` section.")
            raise BadInputError(
                f"Here, {self.recipe.train.method.name} has no {until} stage. Run it until train."
            )
        if STAGES[until].is_data and until != "filter":
            asked = self._upstream(until)  # whether or not the method needs them
            steps = [step for step in steps if step.stage in asked or self._is_shown(step)]
        else:
            steps = [step for step in steps if step.is_needed or self._is_shown(step)]
        return [first, *(step for step in steps if step.round == 1 or "train" in wanted)]

    def require_training(self, needed_by: str) -> None:
        if self.recipe.evaluate.model:
            raise BadInputError(
                f"{needed_by} needs the recipe to sample and train, and with evaluate.model it "
                "only evaluates. Remove that setting."
            )

    def _is_shown(self, step: Step) -> bool:
        """A sample or a score that the method does not need may have no redacted copy."""
        is_raw = step.stage in ("sample", "score") and not step.is_needed
        return bool(step.artifact) and not (is_raw and self.recipe.filter.personal_data)

    def data_steps(self) -> list[Step]:
        """The steps that make the data which the last round trains on."""
        self.require_training("A data set")
        first = self.steps("tasks")[0]
        steps = [step for step in self.possible_steps(first.artifact) if step.is_needed]
        last, data = steps[-1].round, (name for name in STAGES if STAGES[name].is_data)
        stages = set[str]().union(*map(self._upstream, data))
        earlier = (s for s in steps if s.round < last and s.stage != "evaluate")
        return [first, *earlier, *(s for s in steps if s.round == last and s.stage in stages)]

    def status(self, until: str = LAST) -> list[StageStatus]:
        """One entry for each artifact: a stage has one for each round, scorer and source."""
        entries = []
        prepared = False
        for step in self.steps(until):
            folder = self.store.folder(step.job) if step.job else None
            started = folder is not None and folder.is_dir() and any(folder.iterdir())
            if step.is_preparation:
                prepared |= started
                continue
            unfinished: State = "partial" if started or prepared else "missing"
            state: State = "done" if step.artifact else unfinished
            key = folder.name if folder else None
            entries.append(StageStatus(step.stage, state, key, folder, step.round))
            prepared = False
        return entries

    def data(self) -> dict[str, Artifact]:
        return as_released(self.artifacts())

    def require_filtered(self, reader: str) -> None:
        """Raises if something has been sampled that the recipe's filter has yet to go through."""
        steps = self.steps()
        sampled = {step.round for step in steps if step.stage == "sample" and step.artifact}
        if any(s.stage == "filter" and not s.artifact and s.round in sampled for s in steps):
            raise BadInputError(
                f"{reader} would hold what the filter removes. Run `driftline run --until filter`, "
                "or with several rounds, finish the run."
            )

    def artifacts(self, until: str = LAST) -> list[Artifact]:
        """The stages' finished artifacts, without the intermediate ones that they are made from."""
        return artifacts_of(step for step in self.steps(until) if not step.is_preparation)
