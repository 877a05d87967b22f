"""What the first turn replies to, for work that samples nothing."""

import asyncio
from collections.abc import Sequence
from contextlib import closing

from driftline.core.concurrency import in_threads
from driftline.core.errors import BadInputError
from driftline.core.records import Task
from driftline.environments import Context, Environment, EnvironmentFailedError
from driftline.rollouts.episodes import Episodes

_TRIES = 5
"""One task's instance may fail. So many failing means that the environment is at fault."""


def first_opening(environment: Environment, tasks: Sequence[Task]) -> tuple[Task, Context]:
    """The opening of the first task that has one. With state, that takes an instance."""

    async def find() -> tuple[Task, Context]:
        with closing(Episodes(1, keeps_copies=False)) as episodes:
            failures = []
            for task in tasks[:_TRIES]:
                try:
                    async with episodes.of(environment) as episode:
                        return task, (await episode.open(task))[0].context
                except EnvironmentFailedError as failure:
                    failures.append(str(failure))
        raise BadInputError(
            f"The environment fails to open on each of the first {len(failures)} task(s), first "
            f"with: {failures[0]!a}. Mend it or its settings."
        )

    return in_threads(1, asyncio.run, [find()])[0]  # a notebook's own thread has a loop already
