"""Programs that some tests need. Without one they skip, except in CI."""

import os
import shutil

import pytest


def program(name, source):
    found = shutil.which(name)
    if found is None:
        (pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip)(
            f"{name} is not installed ({source})"
        )
    return found
