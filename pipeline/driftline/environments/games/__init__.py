"""Games that need no library, model or data: each task's seed sets one up."""

import random
from functools import lru_cache
from typing import Any, ClassVar

from driftline.core.records import Split, Task
from driftline.environments.instances import StatefulEnvironment
from driftline.sources.splits import split_of


class Game(StatefulEnvironment):
    is_isolated: ClassVar[bool] = False

    def columns_read(self, task: Task) -> Any:
        return [task.columns, task.split]


def secret_of(task: Task, seed: int, secrets: tuple[str, ...]) -> str:
    """The task's answer, or else one of the secrets that only its split is ever given."""
    return task.answer or random.Random(seed).choice(secrets_in(task.split, secrets))


@lru_cache(maxsize=16)
def secrets_in(split: Split, secrets: tuple[str, ...]) -> list[str]:
    """A fifth are held out and a tenth validate, by hash, so that adding more moves none."""
    return [secret for secret in secrets if split_of(secret, 0.2, 0.1) == split]
