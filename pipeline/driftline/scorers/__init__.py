"""Verifiers: what decides whether a reply is right."""

from typing import Annotated

from pydantic import SerializeAsAny

from driftline.plugins import by_kind
from driftline.scorers.base import Verifier

BUILT_IN = {"math": "driftline.scorers.math.verifier:MathVerifier"}

AnyVerifier = Annotated[SerializeAsAny[Verifier], by_kind(Verifier, BUILT_IN)]
