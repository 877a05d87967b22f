"""The `command` setting of environments that start a program of the user's."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from driftline.core.errors import BadInputError
from driftline.core.hashing import file_digest
from driftline.core.spec import locate

_SCRIPTS = (".py", ".sh", ".js", ".mjs", ".ts", ".jar")


def _located(words: list[str], info: ValidationInfo) -> list[str]:
    """Scripts are looked for beside the recipe. Any other word stays as it is."""
    found = (_is_script(words, place) and locate(word, info) for place, word in enumerate(words))
    return [str(path or word) for word, path in zip(words, found, strict=True)]


def _is_script(words: Sequence[str], place: int) -> bool:
    return words[place].endswith(_SCRIPTS) or (place == 0 and words[0].startswith("./"))


Command = Annotated[
    list[str],
    Field(min_length=1),
    BeforeValidator(lambda given: shlex.split(given) if isinstance(given, str) else given),
    AfterValidator(_located),
]


def command_identity(words: Sequence[str]) -> list[Any]:
    """A script is known by its contents, so an edit resamples and a move does not."""
    return [
        file_digest(Path(word)) if _is_script(words, place) and Path(word).is_file() else word
        for place, word in enumerate(words)
    ]


def resolved(words: Sequence[str]) -> list[str]:
    """With the program's whole path. `python` is ours, though no environment was activated."""
    folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if (program := shutil.which(words[0], path=folders)) is None:
        raise BadInputError(f"The environment's command names '{words[0]}', which is no program.")
    return [program, *words[1:]]
