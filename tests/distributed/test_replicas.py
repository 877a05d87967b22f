"""Shards on several processes, and on a real Ray cluster, give the tables of a run on one."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time

import psutil
import pytest

from driftline import BadInputError, DriftlineError
from driftline.distributed import local
from driftline.models.samplers.vllm import VllmSampler
from support.placed import places
from support.ray_cluster import LOOPBACK
from support.workspace import WITH_TESTS, sums


@pytest.fixture
def notes(workspace):
    workspace.write_tasks(sums(40))
    (folder := workspace.folder / "notes").mkdir()
    return folder


def settings(notes, company=1, **sampler):
    placed = {"notes": str(notes), "company": company}
    return {
        "sample.sampler": {"kind": "support.placed:Placed", **placed, **sampler},
        "score.scorers": {"correct": {"kind": "support.placed:Equal", **placed}},
    }


def contents(workspace, notes):
    """Equal digests mean the same bytes in every shard."""
    artifacts = workspace.project(settings(notes)).artifacts("score")
    return [(one.manifest.key, one.manifest.digest, one.manifest.counts) for one in artifacts]


@pytest.fixture
def expected(workspace, notes):
    workspace.run("score", settings(notes))
    found = contents(workspace, notes)
    shutil.rmtree(workspace.store)
    for note in notes.iterdir():
        note.unlink()
    assert len(found) == 3 and found[-1][-1]["calls"] > 100
    return found


def test_replicas_on_this_machine_load_once_and_give_the_same_tables(workspace, notes, expected):
    workspace.run("score", settings(notes, 2) | {"replicas": {"sample": 2, "score": 2}})
    assert contents(workspace, notes) == expected
    for started, worked in (("loaded", "sampled"), ("opened", "scored")):
        assert list(places(notes, started).values()) == [1, 1]
        assert places(notes, worked).keys() == places(notes, started).keys()


def test_a_replica_that_dies_is_replaced(workspace, notes, expected, capsys):
    workspace.run("score", settings(notes, deaths=1) | {"replicas.sample": 1})
    assert contents(workspace, notes) == expected
    assert capsys.readouterr().err.count("A replica died") == 1


@pytest.mark.slow
def test_work_that_kills_every_replica_stops_the_run(workspace, notes):
    with pytest.raises(DriftlineError, match="died 3 times"):
        workspace.run("sample", settings(notes, deaths=99) | {"replicas.sample": 1})
    assert places(notes, "loaded").total() == 3


def test_a_replicas_error_reaches_the_user(workspace):
    (workspace.folder / "broken.py").write_text(
        "import driftline\n"
        "class Broken(driftline.Environment):\n"
        "    def respond(self, task, turns):\n"
        "        raise KeyError('no shop')\n"
    )
    broken = {"sample.environment": "broken.py:Broken", "score.scorers": {"correct": "math"}}
    with pytest.raises(DriftlineError, match=r"environment failed on task .*no shop"):
        workspace.run("sample", broken | {"replicas.sample": 1})


def test_each_replica_gets_a_group_of_gpus_to_itself(monkeypatch):
    monkeypatch.setattr(local, "visible_gpus", lambda: list("76543"))
    machine = local.LocalBackend(VllmSampler(tensor_parallel_size=2).gpus_per_replica)
    assert machine.capacity() == 2
    assert [machine.variables(index, 2)["CUDA_VISIBLE_DEVICES"] for index in (0, 1)] == [
        "7,6",
        "5,4",
    ]
    with pytest.raises(BadInputError, match="room for 2, not 3"):
        machine.variables(0, 3)


def test_a_cluster_that_is_not_there_is_found_before_sampling(workspace):
    pytest.importorskip("ray")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(BadInputError, match="no Ray cluster answers"):
            workspace.check({"replicas": {"ray": address, "sample": "auto"}})
    with pytest.raises(BadInputError, match="nothing would run on the cluster"):
        workspace.check({"replicas.ray": address})


@pytest.fixture(scope="module")
def cluster():
    with subprocess.Popen(
        [sys.executable, "-m", "support.ray_cluster"],
        env=os.environ | LOOPBACK | WITH_TESTS,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        said = next(line for line in process.stdout if line.startswith("address"))
        process.address = said.split()[1]
        assert process.address.startswith("127.0.0.1:")
        yield process


@pytest.mark.slow
def test_instances_on_a_ray_cluster_give_the_same_tables(workspace, cluster, monkeypatch, tmp_path):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    game = {
        "tasks.source": {"generator": "seeds", "count": 12},
        "sample.environment": {"kind": "support.worlds:Counting", "log": str(workspace.log)},
        "sample.sampler": {"kind": "support.scripted:Script", "replies": [["1", "2", "3"]]},
    }
    here, workspace.store = workspace.run("sample", game).manifest, tmp_path / "spread"
    spread = game | {"replicas": {"ray": cluster.address, "sample": 1}}
    done = workspace.cli(
        "run", "--until=sample", *(f"--set={k}={json.dumps(v)}" for k, v in spread.items())
    )
    assert done.returncode == 0, done.stderr
    assert workspace.project(game).artifacts("sample")[-1].manifest.digest == here.digest
    instances = {int(line.split()[1]) for line in workspace.log.read_text().splitlines()}
    assert not any(map(psutil.pid_exists, instances))


@pytest.mark.slow
@pytest.mark.parametrize("kills_a_node", [False, True])  # in this order, since they share it
def test_a_ray_cluster_gives_the_same_tables(
    workspace, notes, expected, cluster, monkeypatch, kills_a_node
):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    spread = {"replicas": {"ray": cluster.address, "sample": "auto", "score": "auto"}}
    overrides = settings(notes, 1 if kills_a_node else 2) | spread
    arguments = [f"--set={name}={json.dumps(value)}" for name, value in overrides.items()]
    if kills_a_node:
        (notes / "hold").touch()
    with workspace.start("run", "--until=score", *arguments) as run:
        try:
            while len(places(notes, "sampled")) < 2:
                assert run.poll() is None, run.stderr.read()
                time.sleep(0.05)
            if kills_a_node:
                print(file=cluster.stdin, flush=True)
                assert any("A replica died" in line for line in run.stderr)
                (notes / "hold").unlink()
            errors = run.communicate(timeout=300)[1]
        finally:
            run.kill()
    assert run.returncode == 0, errors
    assert contents(workspace, notes) == expected
    nodes = {event: {node for node, _ in places(notes, event)} for event in ("sampled", "scored")}
    assert (len(nodes["sampled"]), len(nodes["scored"])) == (2, 1 if kills_a_node else 2)
    assert set(places(notes, "loaded").values()) == {1}
