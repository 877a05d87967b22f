"""Finds a recipe's finished artifacts where its models are not at hand, as on another machine."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from driftline.core import progress
from driftline.core.errors import BadInputError, DriftlineError
from driftline.core.hashing import digest
from driftline.executor.plan import Project
from driftline.models.policy import PINNED
from driftline.models.stand_ins import StandIn, allowing_absent_models
from driftline.recipe.loading import RecipeText
from driftline.store.artifacts import Artifact
from driftline.store.claims import in_latest_runs
from driftline.store.jobs import Store
from driftline.store.manifests import MANIFEST


def finished_artifacts(text: RecipeText, store: Path) -> list[Artifact]:
    """Each absent model is taken for the one, among those in manifests, that fits the recipe."""
    with allowing_absent_models() as stand_ins:
        found, tried = Project(text, store).artifacts(), set[str]()
        while name := next((name for name in stand_ins if name not in tried), None):
            tried.add(name)
            fitting = []
            for stand_in in _recorded(store):
                stand_ins[name] = stand_in
                if len(artifacts := Project(text, store).artifacts()) > len(found):
                    fitting.append((stand_in, artifacts))
            if len(fitting) > 1:
                latest = set(in_latest_runs(Store(store), str(text.path.resolve())))
                fitting = [one for one in fitting if _new(one[1], found) & latest] or fitting
            if len(fitting) > 1:
                raise BadInputError(
                    f"The model {name} is not here, and the store has this recipe's results for "
                    f"{len(fitting)} models. Bring it, or name its folder with --set."
                )
            stand_ins[name], found = fitting[0] if fitting else (StandIn(), found)
            progress.warn(
                f"The model {name} is not here. "
                + (
                    "The tables are those of the stored model that fits this recipe."
                    if fitting
                    else "No stored model fits this recipe, so tables that need one are missing."
                )
            )
    return found


def _new(artifacts: list[Artifact], before: list[Artifact]) -> set[str]:
    return {one.manifest.name for one in artifacts} - {one.manifest.name for one in before}


def _recorded(store: Path) -> list[StandIn]:
    """The models that the store's manifests name, without those that were trained there."""
    found: dict[str, StandIn] = {}
    for file in sorted(store.glob(f"*/*/{MANIFEST}")):
        with suppress(DriftlineError):
            if (one := Artifact.open(file.parent)) and "policy" not in one.manifest.inputs:
                for contents in _models_in(one.manifest.spec):
                    is_trained = one.manifest.stage == "train"
                    if is_trained or digest(contents) not in found:
                        found[digest(contents)] = StandIn(
                            contents, one.path if is_trained else None
                        )
    return list(found.values())


def _models_in(spec: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    if "template_date" in spec:  # which only a policy's identity has
        yield {name: spec[name] for name in PINNED if name in spec}
    for part in spec.values():
        yield from _models_in(part) if isinstance(part, Mapping) else ()
