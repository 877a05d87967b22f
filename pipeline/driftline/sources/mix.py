"""`trajectories.mix`: several sources of logs, each with its own settings and weight."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)

from driftline.core.spec import RUNTIME, Spec, refuse_unknown
from driftline.sources.kinds import Files, HubDataset, Source
from driftline.sources.log_columns import LogsSpec
from driftline.store.lookups import Lookups


class MixEntry(LogsSpec):
    name: Annotated[str | None, RUNTIME] = Field(default=None, pattern=r"^[\w.-]+$")
    weight: Annotated[float, RUNTIME] = Field(default=1.0, gt=0)
    """No part of the import's key, so another weight repeats only the training."""

    @model_validator(mode="after")
    def _is_no_release(self) -> Self:
        if self.release:
            raise ValueError("a release cannot be mixed as it is. Export it, and name that file")
        return self


class Mix(Spec):
    mix: list[MixEntry] = Field(min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _share_the_other_keys(cls, given: Any) -> Any:
        """Keys beside `mix` hold for each entry that does not set them."""
        if not (isinstance(given, dict) and isinstance(given.get("mix"), list)):
            return given
        shared = {name: value for name, value in given.items() if name != "mix"}
        refuse_unknown(shared, list(LogsSpec.model_fields))
        if shared.pop("source", None) is not None:
            raise ValueError("give either `source` or `mix`")
        entries = ({"source": one} if isinstance(one, str) else one for one in given["mix"])
        return {"mix": [shared | one if isinstance(one, dict) else one for one in entries]}

    @field_validator("mix")
    @classmethod
    def _name_the_entries(cls, entries: list[MixEntry]) -> list[MixEntry]:
        names = [entry.name or _usual_name(entry.source) for entry in entries]
        for name in (name for name, count in Counter(names).items() if count > 1):
            raise ValueError(f"two sources would be called '{name}'. Give one a `name`")
        return [e.model_copy(update={"name": n}) for e, n in zip(entries, names, strict=True)]

    @cached_property
    def entries(self) -> dict[str, LogsSpec]:
        """The sources to import, by what each puts before its ids."""
        return {f"{entry.name}:": entry for entry in self.mix}

    @property
    def weights(self) -> dict[str, float]:
        return {str(entry.name): entry.weight for entry in self.mix}

    @property
    def release(self) -> None:
        return None

    @property
    def skip_bad_rows(self) -> bool:
        return any(entry.skip_bad_rows for entry in self.mix)

    @property
    def sources(self) -> dict[str, Source]:
        return {f"mix.{entry.name}": entry.source for entry in self.mix}

    def contents(self, lookups: Lookups) -> dict[str, Any]:
        return {"mix": {entry.name: entry.contents(lookups) for entry in self.mix}}

    def stated_license(self, lookups: Lookups) -> str | None:
        stated = {entry.name: entry.stated_license(lookups) for entry in self.mix}
        if len(set(stated.values())) == 1:
            return next(iter(stated.values()))
        return ", ".join(f"{one or 'not stated'} ({name})" for name, one in stated.items())


def demonstration_sources(details: Mapping[str, Any]) -> list[str]:
    """From an import's details, the sources with nothing to score by, while others have rewards."""
    sources = details.get("sources", {})
    if not any(counts["rewards"] for counts in sources.values()):
        return []
    return [
        name for name, counts in sources.items() if not (counts["rewards"] or counts["answers"])
    ]


def _usual_name(source: Source) -> str:
    """A file's name without its endings. A glob such as `chats/*.jsonl` takes its folder's."""
    written = source.files if isinstance(source, Files) else ""
    written = source.hub if isinstance(source, HubDataset) else written
    names = (re.sub(r"[^\w-]+", "-", part.partition(".")[0]) for part in Path(written).parts[::-1])
    return next((name.strip("-_") for name in names if name.strip("-_")), "generated")


def _one_or_several(given: Any, info: ValidationInfo) -> Any:
    kind = (
        Mix if isinstance(given, Mix) or (isinstance(given, dict) and "mix" in given) else LogsSpec
    )
    return kind.model_validate(given, context=info.context)


AnyLogs = Annotated[SerializeAsAny[LogsSpec | Mix], BeforeValidator(_one_or_several)]
