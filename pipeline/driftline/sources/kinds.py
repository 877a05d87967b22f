"""The three kinds of source. Each can name its exact contents, and yield its rows."""

import glob
import re
from abc import abstractmethod
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SerializeAsAny, ValidationInfo, field_validator

from driftline.errors import BadInputError, one_line
from driftline.sources.arithmetic import Operation, arithmetic_tasks
from driftline.sources.files import SUFFIXES, read_file
from driftline.sources.rows import Row
from driftline.spec import Spec, locate
from driftline.store.lookups import Lookups

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Source(Spec):
    @abstractmethod
    def contents(self, lookups: Lookups) -> dict[str, Any]:
        """What goes into the key: it changes when the rows can have changed."""

    @abstractmethod
    def rows(self, lookups: Lookups, wanted: Collection[str]) -> Iterator[Row]:
        """`wanted` holds names that the columns may have."""


class Files(Source):
    files: str

    @field_validator("files")
    @classmethod
    def _locate(cls, written: str, info: ValidationInfo) -> str:
        path = locate(written, info)
        if path is None:
            raise ValueError(
                f"no file matches '{written}'. Give a path or glob relative to the recipe, a Hub "
                "data set as owner/name, or the built-in generator `arithmetic`"
            )
        if path.is_dir():
            raise ValueError(f"{path} is a folder. Name its files with a glob: {written}/*.jsonl")
        return str(path)

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        return {"files": [[path.name, lookups.file_digest(path)] for path in self._paths()]}

    def rows(self, lookups: Lookups, wanted: Collection[str]) -> Iterator[Row]:
        for path in self._paths():
            yield from read_file(path, wanted)

    def _paths(self) -> list[Path]:
        pattern = Path(self.files)
        # Folders that exist are taken literally, even with brackets in their names.
        root = next(path for path in (pattern, *pattern.parents) if path.exists())
        if root == pattern:
            return [pattern]
        names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
        return sorted(root / name for name in names if (root / name).is_file())


class HubDataset(Source):
    hub: str
    config: str | None = None
    split: str = "train"
    revision: str | None = None

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        return self.identity() | {"revision": self._commit(lookups)}

    def rows(self, lookups: Lookups, wanted: Collection[str]) -> Iterator[Row]:
        import datasets

        revision = self._commit(lookups)
        try:
            rows = datasets.load_dataset(self.hub, self.config, split=self.split, revision=revision)
        except Exception as error:
            raise self._unavailable(error) from error
        for number, values in enumerate(rows, start=1):
            yield Row(f"{self.hub}, row {number}", values, form="table")

    def _commit(self, lookups: Lookups) -> str:
        def ask_the_hub() -> str:
            from huggingface_hub import HfApi

            try:
                return str(HfApi().dataset_info(self.hub, revision=self.revision, timeout=30).sha)
            except Exception as error:
                raise self._unavailable(error) from error

        return lookups.remember(("dataset", self.hub, self.revision), ask_the_hub)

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

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        return self.identity()

    def rows(self, lookups: Lookups, wanted: Collection[str]) -> Iterator[Row]:
        tasks = arithmetic_tasks(self.count, self.largest, self.operations, self.seed)
        for number, values in enumerate(tasks, start=1):
            yield Row(f"arithmetic, row {number}", values)


def parse_source(given: Any, info: ValidationInfo) -> Source:
    if isinstance(given, Source):
        return given
    if isinstance(given, str):
        looks_like_a_file = Path(given).suffix.lower() in SUFFIXES
        if given == "arithmetic":
            given = {"generator": given}
        elif _HUB_NAME.fullmatch(given) and not looks_like_a_file and not locate(given, info):
            given = {"hub": given}
        else:
            given = {"files": given}
    kinds: dict[str, type[Source]] = {"files": Files, "hub": HubDataset, "generator": Arithmetic}
    for key, kind in kinds.items():
        if isinstance(given, dict) and key in given:
            return kind.model_validate(given, context=info.context)
    raise ValueError("expected a file, a glob, a Hub name, or a mapping with `hub` or `generator`")


AnySource = Annotated[SerializeAsAny[Source], BeforeValidator(parse_source)]
