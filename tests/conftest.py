import os

import pytest

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

from support.models import save_tiny
from support.workspace import Workspace


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture
def workspace(tmp_path, model_folder):
    return Workspace(tmp_path / "work", model_folder)
