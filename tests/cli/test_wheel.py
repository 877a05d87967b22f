"""The built wheel, and public data sets."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support.manual import blocks
from support.public_data import public_file
from support.workspace import TESTS

pytestmark = pytest.mark.slow


def test_the_wheel_runs_outside_the_checkout(tmp_path, model_folder):
    def run(*command):
        done = subprocess.run(command, cwd=empty, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout

    empty, venv = tmp_path / "empty", tmp_path / "venv"
    empty.mkdir()
    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, TESTS.parent)
    run(sys.executable, "-m", "venv", venv)
    run(venv / "bin/pip", "install", "--no-deps", *tmp_path.glob("*.whl"))
    # Borrows the dependencies. The editable install beside them is a .pth file, which is not read.
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert Path(
        run(venv / "bin/python", "-c", "import driftline as d; print(d.__file__)")
    ).is_relative_to(venv)

    recipe = run(venv / "bin/driftline", "init").strip()
    small = [f"policy.model={model_folder}", "tasks.source.count=12"]
    small += ["train.allow_no_signal=true", "weigh.drop_unsolved=false"]  # a random model fails
    assert "model: " in run(venv / "bin/driftline", "run", recipe, *(f"--set={s}" for s in small))

    (empty / "simpo.py").write_text(blocks("writing-a-method.md", "python")[0])
    pairs = [{"prompt": f"Case {n}", "chosen": "Yes", "rejected": "No"} for n in range(6)]
    (empty / "pairs.json").write_text(json.dumps(pairs))
    own = {"trajectories": "pairs.json", "train": {"method": "simpo.py:SimPO", "margin": 0.5}}
    own |= {"name": "own", "policy": {"model": str(model_folder)}}
    (empty / "own.yaml").write_text(json.dumps(own))
    model = Path(run(venv / "bin/driftline", "run", "own.yaml").split("model: ")[1].strip())
    assert json.loads((model / "manifest.json").read_text())["spec"]["method"] == "SimPO"


@pytest.mark.parametrize(
    ("file", "rows", "templates"),
    [
        ("gsm8k_train.jsonl", 7473, {}),
        ("math500.jsonl", 500, {}),
        ("svamp.json", 1000, {"tasks.prompt": "{Body} {Question}"}),
    ],
)
def test_public_data_sets_pass_check(workspace, file, rows, templates):
    policy = {"policy.model": "HuggingFaceTB/SmolLM2-135M-Instruct"}
    checked = workspace.check({"tasks.source": str(public_file(file))} | policy | templates)
    assert checked.manifest.counts["rows"] == rows
