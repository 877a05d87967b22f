"""Environments: they respond to each turn of the policy with feedback, or end the dialogue."""

from typing import Annotated

from driftline.core.plugins import by_kind
from driftline.environments.base import Environment

BUILT_IN = {
    "retry": "driftline.environments.retry:Retry",
    "single": "driftline.environments.single:Single",
    "python": "driftline.environments.python:Python",
    "tools": "driftline.environments.tools:Tools",
    "attempts": "driftline.environments.attempts:Attempts",
    "search": "driftline.environments.search:Search",
    "teacher": "driftline.environments.partners.teacher:Teacher",
    "simulated_user": "driftline.environments.partners.user:SimulatedUser",
}

AnyEnvironment = Annotated[Environment, by_kind(Environment, BUILT_IN)]
