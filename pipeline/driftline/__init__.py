"""Offline multi-turn post-training: sample once, score, weigh or pair, train.

The names in `__all__` are the public API. Everything else may change between releases.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from driftline.api.reading import agree, export, report, show, sql
    from driftline.api.releasing import diff, gc, lineage, pull, push, release, verify
    from driftline.api.running import (
        check,
        compare,
        estimate,
        evaluate,
        init,
        retrain,
        rollback,
        run,
        status,
    )
    from driftline.api.sweeping import sweep
    from driftline.core.errors import BadInputError, DriftlineError
    from driftline.core.records import Task, Turn, Verdict
    from driftline.derive.credit import CreditRule
    from driftline.environments import Environment, Response
    from driftline.environments.instances import Instance, StatefulEnvironment
    from driftline.methods.base import Method
    from driftline.methods.datasets.groups import Groups, Outcomes
    from driftline.methods.datasets.imitation import Demonstrations, Successes
    from driftline.methods.datasets.preferences import Labels, Pairs
    from driftline.methods.datasets.weighted import WeightedTrajectories, WeightedTurns
    from driftline.models.samplers import Completion, Engine, Request, Sampler
    from driftline.scorers.base import Verifier
    from driftline.training.batches import Batch, PairBatch

__all__ = [
    "BadInputError",
    "Batch",
    "Completion",
    "CreditRule",
    "Demonstrations",
    "DriftlineError",
    "Engine",
    "Environment",
    "Groups",
    "Instance",
    "Labels",
    "Method",
    "Outcomes",
    "PairBatch",
    "Pairs",
    "Request",
    "Response",
    "Sampler",
    "StatefulEnvironment",
    "Successes",
    "Task",
    "Turn",
    "Verdict",
    "Verifier",
    "WeightedTrajectories",
    "WeightedTurns",
    "agree",
    "check",
    "compare",
    "diff",
    "estimate",
    "evaluate",
    "export",
    "gc",
    "init",
    "lineage",
    "pull",
    "push",
    "release",
    "report",
    "retrain",
    "rollback",
    "run",
    "show",
    "sql",
    "status",
    "sweep",
    "verify",
]

_HOMES = (
    *("core.errors", "core.records", "scorers.base", "environments", "environments.instances"),
    *("models.samplers", "derive.credit", "training.batches", "methods.base"),
    *(f"methods.datasets.{name}" for name in ("groups", "imitation", "preferences", "weighted")),
    *("api.running", "api.reading", "api.releasing", "api.sweeping"),
)


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `driftline --help` and the verifier's workers start quickly."""
    for home in _HOMES if name in __all__ else ():
        module = importlib.import_module(f"driftline.{home}")
        if hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(f"module 'driftline' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
