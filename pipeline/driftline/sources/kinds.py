"""The kinds of source: files, Hub data sets, generators and releases."""

import glob
import re
from abc import abstractmethod
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
)

from driftline.core import progress
from driftline.core.errors import BadInputError, one_line, require_extra, suggest
from driftline.core.plugins import FunctionName, load_member, member_identity
from driftline.core.records import Split, Task
from driftline.core.spec import RUNTIME, Spec, locate
from driftline.sources.files import (
    SUFFIXES,
    files_in,
    is_saved_data_set,
    read_file,
    read_rows_or_blocks,
)
from driftline.sources.generators import Operation, arithmetic_tasks, seed_label, word_problems
from driftline.sources.json_rows import JsonBlock
from driftline.sources.reasoning_gym import MAX_COUNT, reasoning_gym_rows
from driftline.sources.rows import Row, numbered
from driftline.store.artifacts import Artifact
from driftline.store.lookups import Lookups
from driftline.store.releases import is_model, release_from_setting, release_in
from driftline.store.rows import read_tasks

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Source(Spec):
    def contents(self, lookups: Lookups) -> dict[str, Any]:
        """Identifies the rows in a stage's key. It changes whenever they may have changed."""
        return self.identity()

    @abstractmethod
    def rows(self, lookups: Lookups, known_columns: Collection[str]) -> Iterator[Row]:
        """Yields the rows. `known_columns` helps to find a CSV header or wrapped JSON rows."""

    def rows_or_blocks(
        self, lookups: Lookups, known_columns: Collection[str]
    ) -> Iterator[Row | JsonBlock]:
        """The same rows, some of them in blocks that another process can parse."""
        return self.rows(lookups, known_columns)

    def stamp(self) -> object:
        """Changes with any write to the source, even one that restores its `contents`."""
        return None

    def refresh(self, lookups: Lookups) -> None:
        """Refreshes what the store has cached about this source, such as a Hub commit."""

    def declared_license(self, lookups: Lookups) -> str | None:
        return None


class Files(Source):
    files: str

    @field_validator("files")
    @classmethod
    def _locate(cls, written: str, info: ValidationInfo) -> str:
        path = locate(written, info)
        if path is None:
            raise ValueError(
                f"no file matches '{written}'. Give a path or glob relative to the recipe, a Hub "
                "data set as owner/name, or a generator such as `arithmetic` or `seeds`"
            )
        return str(path)

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        return {"files": [[path.name, lookups.file_digest(path)] for path in self._files()]}

    def rows(self, lookups: Lookups, known_columns: Collection[str]) -> Iterator[Row]:
        return self.read(known_columns)

    def rows_or_blocks(
        self, lookups: Lookups, known_columns: Collection[str]
    ) -> Iterator[Row | JsonBlock]:
        for path in self._paths(warn=True):
            yield from read_rows_or_blocks(path, known_columns)

    def stamp(self) -> object:
        stats = ((str(path), path.stat()) for path in self._files())
        return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]

    def read(self, known_columns: Collection[str]) -> Iterator[Row]:
        for path in self._paths(warn=True):
            yield from read_file(path, known_columns)

    def _files(self) -> Iterator[Path]:
        for path in self._paths():
            inner = (one for one in sorted(path.rglob("*")) if not one.name.startswith("cache-"))
            yield from filter(Path.is_file, inner) if path.is_dir() else [path]

    def _paths(self, *, warn: bool = False) -> list[Path]:
        """Files, and the folders of saved data sets."""
        pattern = Path(self.files)
        if pattern.is_dir() and not is_saved_data_set(pattern):
            found, others = files_in(pattern)
            if others and warn:
                progress.warn(
                    f"{len(others)} file(s) in {pattern} have no known ending, and are not read. "
                    f"The first: {others[0].name}"
                )
            return found
        # Folders that exist are taken literally, even with brackets in their names.
        root = next(path for path in (pattern, *pattern.parents) if path.exists())
        if root == pattern:
            return [pattern]
        names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
        paths = sorted(root / name for name in names)
        return [path for path in paths if path.is_file()] or list(filter(is_saved_data_set, paths))


class HubDataset(Source):
    hub: str
    config: str | None = None
    split: str = "train"
    revision: str | None = None

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        return self.identity() | {"revision": self._commit(lookups)}

    def rows(self, lookups: Lookups, known_columns: Collection[str]) -> Iterator[Row]:
        import datasets

        revision = self._commit(lookups)
        try:
            rows = datasets.load_dataset(self.hub, self.config, split=self.split, revision=revision)
        except Exception as error:
            raise self._unavailable(error) from error
        yield from numbered(self.hub, rows, "table")

    def refresh(self, lookups: Lookups) -> None:
        lookups.refresh(self._commit_key, self._fetch_commit)

    def declared_license(self, lookups: Lookups) -> str | None:
        def fetch() -> str:
            named = getattr(self._info(commit).card_data, "license", None) or ""
            return named if isinstance(named, str) else ", ".join(named)

        commit = self._commit(lookups)
        with suppress(BadInputError):  # offline: the card then says that none is stated
            return lookups.remember(("license", self.hub, commit), fetch) or None
        return None

    @property
    def _commit_key(self) -> object:
        return "dataset", self.hub, self.revision

    def _commit(self, lookups: Lookups) -> str:
        return lookups.remember(self._commit_key, self._fetch_commit)

    def _fetch_commit(self) -> str:
        return str(self._info(self.revision).sha)

    def _info(self, revision: str | None) -> Any:
        from huggingface_hub import HfApi

        try:
            return HfApi().dataset_info(self.hub, revision=revision, timeout=30)
        except Exception as error:
            raise self._unavailable(error) from error

    def _unavailable(self, error: Exception) -> BadInputError:
        return BadInputError(
            f"'{self.hub}' is not a file, and the Hub did not serve it as a data set "
            f"({one_line(error)}). Check the name, or give its parts as "
            f"{{hub: {self.hub}, config: NAME, split: NAME}}."
        )


class Arithmetic(Source):
    generator: Literal["arithmetic"]
    count: int = Field(default=200, ge=1)
    largest: int = Field(default=20, ge=1)
    operations: tuple[Operation, ...] = Field(default=("+", "-"), min_length=1)
    seed: int = 0

    def rows(self, lookups: Lookups, known_columns: Collection[str]) -> Iterator[Row]:
        tasks = arithmetic_tasks(self.count, self.largest, self.operations, self.seed)
        return numbered(self.generator, tasks)


class WordProblems(Source):
    generator: Literal["word_problems"]
    count: int = Field(default=200, ge=1, le=10**7)
    seed: int = 0

    def rows(self, lookups: Lookups, known_columns: Collection[str]) -> Iterator[Row]:
        return numbered(self.generator, word_problems(self.count, self.seed))


class Seeds(Source):
    generator: Literal["seeds"]
    count: int = Field(default=200, ge=1, le=10**7)
    start: int = Field(default=0, ge=0, le=2 * 10**9)

    def rows(self, lookups: Lookups, known_columns: Collection[str]) -> Iterator[Row]:
        seeds = range(self.start, self.start + self.count)
        rows = ({"id": f"seed-{seed}", "seed": seed, "prompt": seed_label(seed)} for seed in seeds)
        return numbered(self.generator, rows)


class ReasoningGym(Source):
    generator: Literal["reasoning_gym"]
    dataset: str
    count: int = Field(default=200, ge=1, le=MAX_COUNT)
    seed: int = Field(default=0, ge=0, le=4000)
    options: dict[str, JsonValue] = {}

    def rows(self, lookups: Lookups, known_columns: Collection[str]) -> Iterator[Row]:
        require_extra("reasoning_gym", "reasoning_gym", "The generator reasoning_gym")
        rows = reasoning_gym_rows(self.dataset, self.count, self.seed, self.options)
        return numbered(self.dataset, rows)


class OwnGenerator(Source):
    """A user's function, which yields the rows as dictionaries."""

    generator: FunctionName
    options: dict[str, JsonValue] = {}

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"generator": member_identity(self.generator)}

    def rows(self, lookups: Lookups, known_columns: Collection[str]) -> Iterator[Row]:
        try:
            made = map(dict, load_member(self.generator)(**self.options))
            yield from numbered(self.generator.rpartition("/")[2], made)
        except Exception as error:
            raise BadInputError(
                f"The generator {self.generator} failed ({one_line(error)}). It must be a function "
                "that takes its `options` and yields a dictionary for each row."
            ) from error


@dataclass(kw_only=True)
class ReleasedRow(Row):
    """A released task, with the columns of the row that it was first read from."""

    task: Task


class Released(Source):
    release: str
    split: Split | None = None

    @field_validator("release")
    @classmethod
    def _locate(cls, written: str, info: ValidationInfo) -> str:
        if (found := release_from_setting(written, info)) is None:
            raise ValueError(f"'{written}' is neither name@version nor the folder of a release")
        if is_model(found):
            raise ValueError(f"{found.manifest.key} is a model. It goes in policy.model")
        return str(found.path)

    @cached_property
    def artifact(self) -> Artifact:
        if (found := release_in(Path(self.release))) is None:
            raise BadInputError(f"The release {self.release} is gone. Pull it again.")
        return found

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        return {"release": self.artifact.manifest.key, "split": self.split}

    def declared_license(self, lookups: Lookups) -> str | None:
        named: str | None = self.artifact.manifest.spec["license"]
        return named

    def rows(self, lookups: Lookups, known_columns: Collection[str]) -> Iterator[Row]:
        name = self.artifact.manifest.key
        for task in read_tasks(self.artifact, *filter(None, [self.split])):
            yield ReleasedRow(f"{name}, task {task.task_id}", task.columns, task=task)


_KINDS: dict[str, type[Source]] = {"files": Files, "hub": HubDataset, "release": Released}
_GENERATORS: dict[str, type[Source]] = {
    "arithmetic": Arithmetic,
    "word_problems": WordProblems,
    "seeds": Seeds,
    "reasoning_gym": ReasoningGym,
}


def parse_source(given: Any, info: ValidationInfo) -> Source:
    if isinstance(given, Source):
        return given
    if isinstance(given, str):
        looks_like_a_file = Path(given).suffix.lower() in SUFFIXES
        if given in _GENERATORS:
            given = {"generator": given}
        elif (locate(given, info) or not looks_like_a_file) and release_from_setting(given, info):
            given = {"release": given}
        elif _HUB_NAME.fullmatch(given) and not looks_like_a_file and not locate(given, info):
            given = {"hub": given}
        else:
            given = {"files": given}
    if isinstance(given, dict) and "generator" in given:
        if ":" in (name := str(given["generator"])):
            return OwnGenerator.model_validate(given, context=info.context)
        if name not in _GENERATORS:
            raise ValueError(f"there is no generator '{name}'. {suggest(name, _GENERATORS)}")
        return _GENERATORS[name].model_validate(given, context=info.context)
    for key, kind in _KINDS.items():
        if isinstance(given, dict) and key in given:
            return kind.model_validate(given, context=info.context)
    raise ValueError(
        "expected a file, a glob, a Hub name, a release, or a mapping with `hub` or `generator`"
    )


AnySource = Annotated[SerializeAsAny[Source], BeforeValidator(parse_source)]


class SourceSection(Spec):
    """A section of a recipe that reads rows: `tasks` or `trajectories`."""

    source: AnySource
    license: Annotated[str | None, RUNTIME] = None

    def stated_license(self, lookups: Lookups) -> str | None:
        return self.license or self.source.declared_license(lookups)

    @property
    def sources(self) -> dict[str, Source]:
        """The sources, keyed by the setting that names each."""
        return {name: value for name, value in self if isinstance(value, Source)}

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        return self.identity() | {name: s.contents(lookups) for name, s in self.sources.items()}
