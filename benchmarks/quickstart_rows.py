"""Training on two steps' worth of the quickstart's own rows and weights."""

from functools import cache, partial
from itertools import islice

from benchmarks import quickstart
from benchmarks.harness import Figures
from benchmarks.subjects import PRETRAINED
from benchmarks.trainers import Workload, stock_sft
from benchmarks.training import against_stock
from driftline.executor.runner import Runner
from driftline.training.examples import Examples

_SLICE = {"tasks.source.count": 60}
_TASKS, _TASKS_PER_STEP = 8, 4
_BASELINES = {
    f"batch {n}, by length": partial(stock_sft, batch=n, train_sampling_strategy="group_by_length")
    for n in (2, 4, 8)
}


def short() -> Figures:
    return _both()["whole"]


def thinned() -> Figures:
    return _both()["thinned"]


@cache
def _both() -> dict[str, Figures]:
    """They have one baseline, which takes most of the time."""
    return against_stock(_BASELINES, whole=_workload(thinning=0.0), thinned=_workload())


def _workload(**settings: float) -> Workload:
    project = quickstart.project(_SLICE)
    Runner(project).run("weigh")
    inputs = {artifact.manifest.stage: artifact for artifact in project.artifacts("weigh")}
    data = project.amended({f"train.{name}": v for name, v in settings.items()}).recipe.dataset
    tasks = data.by_task(inputs, "train", Examples(data.objective.share, None))
    examples = [list(filter(None, task)) for task in islice(tasks, _TASKS)]
    assert len(examples) == _TASKS
    return Workload(PRETRAINED, examples, _TASKS_PER_STEP)
