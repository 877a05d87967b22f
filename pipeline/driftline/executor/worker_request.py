"""A request to a worker. It is plain data, from which any process can plan the same job."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from driftline.core.errors import DriftlineError
from driftline.distributed.placement import LaunchSpec, Service
from driftline.executor.checks.models import check_models
from driftline.executor.plan import Project
from driftline.recipe.loading import RecipeText
from driftline.store.artifacts import Artifact
from driftline.store.jobs import Job


@dataclass(frozen=True)
class WorkerRequest:
    """Check the stages in `check`, or build the job whose key is `build`."""

    text: RecipeText
    store: Path
    tasks: Artifact
    check: Sequence[str] = ()
    build: str | None = None
    launch: LaunchSpec = field(default_factory=LaunchSpec)

    def execute(self) -> None:
        project = Project(self.text, self.store)
        if self.check:
            recipe = project.settled(self.tasks)
            check_models(recipe, project.nearest_policy, self.tasks, self.check)
        if self.build:
            project.store.build(self._job(project), self._service)

    def _service(self, *setup: Any) -> AbstractContextManager[Service]:
        """Starts the job's service in a replica. An equal key means the same model and plug-ins."""
        if not self.tasks.path.is_dir():
            raise DriftlineError(f"A replica cannot see the store {self.store}. Mount it there.")
        job = self._job(Project(self.text, self.store))
        assert job.service
        return job.service(*setup)

    def _job(self, project: Project) -> Job:
        for step in project.possible_steps(self.tasks):
            if step.job and step.job.key == self.build:
                return step.job
        raise DriftlineError(
            "A model or plug-in file changed during the run, or differs between nodes. Run again."
        )
