"""Public data sets, which the repository does not hold."""

import os
from pathlib import Path

import pytest


def public_file(name):
    """A file in the folder that $PUBLIC_DATA names. Without that variable, the test is skipped."""
    if not (folder := os.environ.get("PUBLIC_DATA")):
        pytest.skip(f"set PUBLIC_DATA to a folder that holds {name}")
    return Path(folder, name).absolute()
