"""Environments: what answers the policy."""

from typing import Annotated

from pydantic import SerializeAsAny

from driftline.environments.base import Environment
from driftline.plugins import by_kind

BUILT_IN = {
    "retry": "driftline.environments.retry:Retry",
    "single": "driftline.environments.single:Single",
    "python": "driftline.environments.python:Python",
    "tools": "driftline.environments.tools:Tools",
    "attempts": "driftline.environments.attempts:Attempts",
    "search": "driftline.environments.search:Search",
    "teacher": "driftline.partners.teacher:Teacher",
    "simulated_user": "driftline.partners.user:SimulatedUser",
}

AnyEnvironment = Annotated[SerializeAsAny[Environment], by_kind(Environment, BUILT_IN)]
