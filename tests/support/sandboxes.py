"""Whether bubblewrap works here, for the tests that need it."""

import os
import shutil

import pytest

from driftline import BadInputError
from driftline.core.sandbox.running import Sandbox


def _obstacle():
    if shutil.which("bwrap") is None:
        return "bubblewrap is not installed (apt install bubblewrap)"
    try:
        Sandbox().run("pass")
    except BadInputError as error:
        return str(error)
    return None


_OBSTACLE = None if os.environ.get("REQUIRE_PROGRAMS") else _obstacle()
needs_bubblewrap = pytest.mark.skipif(_OBSTACLE is not None, reason=_OBSTACLE or "")
