import gc
import os

import pytest

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

from support.judges import scripted_judge
from support.logs import Logs
from support.models import save_tiny
from support.workspace import Workspace


def pytest_collection_finish():
    gc.freeze()  # or each training's collection walks all that the libraries have imported


@pytest.fixture(scope="module", autouse=True)
def _freeze_what_is_left():
    yield
    gc.collect()
    gc.freeze()  # the libraries import much of themselves only when it is first used


@pytest.fixture(scope="session", autouse=True)
def _never_wait_for_the_disk():
    """No test cuts the power. The commands and workers that tests start still call fsync."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture
def workspace(tmp_path, model_folder):
    return Workspace(tmp_path / "work", model_folder)


@pytest.fixture(scope="session")
def roomy_model(tmp_path_factory):
    """With a context that holds a judge's prompt, or a long log, at one token a byte."""
    return save_tiny(tmp_path_factory.mktemp("roomy-llama"), max_position_embeddings=12_000)


@pytest.fixture
def logs(tmp_path):
    return Logs(tmp_path / "logs")


@pytest.fixture
def server():
    with scripted_judge() as server:
        yield server
