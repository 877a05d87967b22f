"""A recipe in a store: what is done, and what a run would do next. Planning loads no model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

from driftline.core.errors import BadInputError
from driftline.executor.graph import steps_after_tasks
from driftline.models.policy import Policy
from driftline.recipe.defaults import settled
from driftline.recipe.loading import RecipeText
from driftline.recipe.sections import Recipe
from driftline.stages import LAST, STAGES, up_to, upstream
from driftline.stages.shared.planning import Step
from driftline.stages.tasks import first_job
from driftline.store.artifacts import Artifact
from driftline.store.jobs import Job, Store

State = Literal["done", "partial", "missing"]


@dataclass(frozen=True)
class StageStatus:
    stage: str
    state: State
    key: str | None
    path: Path | None
    round: int = 1


class Project:
    """A recipe together with the store that holds its artifacts."""

    def __init__(self, text: RecipeText, store: Path, followers: tuple[Path, ...] = ()) -> None:
        """`followers` are the recipes that start from this one's model."""
        if (path := text.path.resolve()) in followers:
            raise BadInputError(f"policy.model: {path.name} leads back to itself. Name a model.")
        self.text = text
        self.recipe = text.validate(store)
        self.store = Store(store)
        self._pinned: Policy | None = None
        self._first = cache(partial(first_job, self.recipe, self.store))
        self.warm_start: Project | None = None
        """The recipe whose model is this one's policy, if there is one."""
        if earlier := self.recipe.policy.recipe:
            self.warm_start = Project(RecipeText.read(earlier, {}), store, (*followers, path))

    def amended(self, overrides: Mapping[str, Any]) -> "Project":
        """With other settings, but with the tasks as this project has read them."""
        other = Project(self.text.amended(overrides), self.store.root)
        other._first = self._first
        if other.warm_start:
            other.warm_start = self.warm_start
        return other

    @property
    def policy(self) -> Policy | None:
        """None until the warm start has been trained, or for logs, until a run has needed it."""
        if self.warm_start is None:
            can_wait = self.recipe.trajectories and self._pinned is None
            if can_wait and Policy.needs_the_hub(self.recipe.policy, self.store.lookups):
                return None
            return self.pin_policy()
        model = self.warm_start.steps("train")[-1].artifact
        return self._before_warm_start(self.warm_start).trained_in(model) if model else None

    @property
    def nearest_policy(self) -> Policy:
        """The policy, or else the model that it will be trained from, which has its tokenizer."""
        if self.warm_start is None:
            return self.pin_policy()
        return self.policy or self._before_warm_start(self.warm_start)

    def _before_warm_start(self, warm_start: "Project") -> Policy:
        """Its settings hold, such as the template's, except those that this recipe sets."""
        own, earlier = self.recipe.policy, warm_start.nearest_policy
        changes = {name: getattr(own, name) for name in own.model_fields_set - {"model"}}
        return replace(earlier, spec=earlier.spec.model_copy(update=changes))

    def pin_policy(self) -> Policy:
        """The model that the recipe names, resolved once."""
        self._pinned = self._pinned or Policy.pin(self.recipe.policy, self.store.lookups)
        return self._pinned

    def needs_policy(self, until: str) -> bool:
        """Imported logs are scored, weighed and paired without one."""
        if not self.recipe.trajectories:
            return until != "tasks"
        return not STAGES[until].is_data or "tokenize" in self._made_for(until)

    def _made_for(self, stage: str) -> set[str]:
        """It and the stages that it reads. Logs get their token ids first only if need be."""
        return upstream(stage) - (set() if self.recipe.derives_from_tokens else {"tokenize"})

    @property
    def tasks_job(self) -> Job:
        """Made once, so that a source which grows during a run does not restart it."""
        return self._first()

    def settled(self, task_set: Artifact | None = None) -> Recipe:
        """The recipe with the defaults that depend on its data."""
        task_set = task_set or self.store.find(self.tasks_job)
        return settled(self.recipe, task_set.manifest.counts if task_set else {})

    def possible_steps(self, task_set: Artifact | None) -> list[Step]:
        return steps_after_tasks(self.settled(task_set), self.store, task_set, self.policy)

    def steps(self, until: str = LAST) -> list[Step]:
        """What a run up to `until` takes, in order, and whatever else is done before that stage.

        A stage before `train` means that of the first round.
        """
        first = Step("tasks", self.tasks_job, self.store.find(self.tasks_job))
        if until == "tasks":  # these need no policy, which it can take the network to resolve
            return [first]
        wanted = up_to(until)
        steps = [step for step in self.possible_steps(first.artifact) if step.stage in wanted]
        if until != "evaluate" and not any(step.stage == until for step in steps):
            if until in ("curriculum", "credit"):
                raise BadInputError(f"This recipe has no {until} stage. Add a `{until}` section.")
            raise BadInputError(
                f"Here, {self.recipe.train.method.name} has no {until} stage. Run it until train."
            )
        if STAGES[until].is_data:
            asked = self._made_for(until)  # whether or not the method needs them
            steps = [step for step in steps if step.stage in asked or step.artifact]
        else:
            steps = [step for step in steps if step.is_needed or step.artifact]
        return [first, *(step for step in steps if step.round == 1 or "train" in wanted)]

    def data_steps(self) -> list[Step]:
        """What it takes to make the data that the last round trains on."""
        first = self.steps("tasks")[0]
        steps = [step for step in self.possible_steps(first.artifact) if step.is_needed]
        last, data = steps[-1].round, (name for name in STAGES if STAGES[name].is_data)
        stages = set[str]().union(*map(self._made_for, data))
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
            state: State = (
                "done" if step.artifact else "partial" if started or prepared else "missing"
            )
            entries.append(
                StageStatus(step.stage, state, folder.name if folder else None, folder, step.round)
            )
            prepared = False
        return entries

    def data(self) -> dict[str, Artifact]:
        """The finished artifacts by key, without the second copy of imports that has token ids."""
        return {
            a.manifest.key: a for a in self.artifacts() if not STAGES[a.manifest.stage].replaces
        }

    def artifacts(self, until: str = LAST) -> list[Artifact]:
        """The finished artifacts of the stages themselves."""
        return [
            step.artifact for step in self.steps(until) if step.artifact and not step.is_preparation
        ]
