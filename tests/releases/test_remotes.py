"""Pushing and pulling, through a folder, a real S3 server and a scripted Hub."""

import json
import os
import socket
import subprocess
import time
import uuid
from contextlib import suppress
from urllib.request import urlopen

import fsspec
import pytest

import driftline
from driftline import BadInputError, DriftlineError
from driftline.releases.remotes import FileSystem
from support.hub import scripted_hub
from support.programs import program
from support.workspace import flip_a_bit


def contents(folder):
    return {f.relative_to(folder): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    minio, folder = program("minio", "conda-forge's minio-server"), tmp_path_factory.mktemp("minio")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    user, password = "tester", uuid.uuid4().hex
    settings = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "HOME": str(folder)}
    settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    arguments = [minio, "server", "--quiet", "--address", address, folder / "data"]
    with subprocess.Popen(arguments, env=settings) as server, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in {
            "ENDPOINT_URL": f"http://{address}",
            "ACCESS_KEY_ID": user,
            "SECRET_ACCESS_KEY": password,
            "DEFAULT_REGION": "us-east-1",
            "EC2_METADATA_DISABLED": "true",
        }.items():
            patch.setenv(f"AWS_{name}", value)
        try:
            while server.poll() is None:
                with suppress(OSError), urlopen(f"http://{address}/minio/health/cluster"):
                    break
                time.sleep(0.05)
            assert server.poll() is None
            yield
        finally:
            server.kill()


@pytest.fixture(params=["folder", "s3"])
def url(request, tmp_path):
    if request.param == "folder":
        return str(tmp_path / "remote [1]")
    request.getfixturevalue("s3_server")
    bucket = uuid.uuid4().hex
    fsspec.filesystem("s3").mkdir(bucket)
    return f"s3://{bucket}/releases/"


@pytest.fixture
def hub(monkeypatch):
    def only_loopback(host, *arguments, look_up=socket.getaddrinfo, **options):
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    with scripted_hub() as server:
        # What $HF_ENDPOINT sets, as the library is imported.
        files = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "made-up")
        yield server


def overwrite(url, name, data):
    with fsspec.core.url_to_fs(url)[0].open(f"{url.rstrip('/')}/{name}", "wb") as file:
        file.write(data)


def test_a_copy_is_whole_and_serves_another_store(workspace, url, tmp_path):
    other = tmp_path / "other"
    for release in (workspace.release(), workspace.release(model=True)):
        name = release.manifest.key
        assert driftline.push(name, url, store=workspace.store).endswith(f"/{name}")
        assert contents(driftline.pull(name, url, store=other).path) == contents(release.path)
    tasks = driftline.lineage("test-model@1", store=other)[-1]
    assert (tasks.stage, tasks.path) == ("tasks", None)
    workspace.store = other
    sample = workspace.run("sample", {"tasks.source": "test@1", "policy.model": "test-model@1"})
    assert sample.manifest.counts["trajectories"] == 72
    assert sample.manifest.inputs["policy"]["key"] == "test-model@1"


def test_an_interrupted_push_is_no_release_and_an_interrupted_pull_resumes(
    workspace, url, tmp_path, monkeypatch
):
    count, other, moved = len(workspace.release().manifest.files), tmp_path / "other", []

    def stopping_after(limit, method):
        def move(*arguments):
            if len(moved) == limit:
                raise ConnectionError("reset")
            moved.append(method(*arguments))

        moved.clear()
        return move

    put, download = FileSystem._put, FileSystem.download
    monkeypatch.setattr(FileSystem, "_put", stopping_after(count, put))
    with pytest.raises(DriftlineError, match="run the command again"):
        driftline.push("test@1", url, store=workspace.store)
    with pytest.raises(BadInputError, match=r"has no manifest\.json"):
        driftline.pull("test@1", url, store=other)
    monkeypatch.setattr(FileSystem, "_put", put)
    driftline.push("test@1", url, store=workspace.store)

    monkeypatch.setattr(FileSystem, "download", stopping_after(5, download))
    with pytest.raises(DriftlineError, match="run the command again"):
        driftline.pull("test@1", url, store=other)
    assert not (other / "release/test@1").exists()
    monkeypatch.setattr(FileSystem, "download", stopping_after(None, download))
    driftline.pull("test@1", url, store=other)
    assert len(moved) == count - 5


def test_damage_is_never_copied_and_a_copy_mends_it(workspace, url, tmp_path):
    release = workspace.release()
    whole = contents(release.path)
    driftline.push("test@1", url, store=workspace.store)
    flip_a_bit(release.shards("weights")[0])
    with pytest.raises(DriftlineError, match="has changed"):
        driftline.push("test@1", url, store=workspace.store)
    (release.path / "manifest.json").write_text("{")
    assert contents(driftline.pull("test@1", url, store=workspace.store).path) == whole

    overwrite(url, "test@1/tasks/000000.parquet", b"cut")
    with pytest.raises(DriftlineError, match=r"tasks/000000\.parquet at .* has 3 bytes"):
        driftline.pull("test@1", url, store=tmp_path / "other")
    driftline.push("test@1", url, store=workspace.store)
    assert contents(driftline.pull("test@1", url, store=tmp_path / "other").path) == whole


def test_neither_side_lets_a_name_change_its_contents(workspace, url, tmp_path):
    driftline.push(workspace.release().manifest.key, url, store=workspace.store)
    workspace.store = tmp_path / "other"
    own = workspace.release(None, {"seed": 1})
    before = contents(own.path)
    for verb in (driftline.push, driftline.pull):
        with pytest.raises(BadInputError, match="never changes"):
            verb("test@1", url, store=workspace.store)
    assert contents(own.path) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "Upgrade Driftline"),
        ({"key": "other@1", "checksum": None}, "holds other@1"),
        ({"counts": {}}, "has changed since"),
        ({"files": {"../../beside": {"sha256": "", "size": 0}}}, "cannot hold"),
    ],
)
def test_a_manifest_that_does_not_fit_is_refused(workspace, tmp_path, change, message):
    manifest = workspace.release().manifest.model_dump() | change
    (tmp_path / "remote/test@1").mkdir(parents=True)
    overwrite(str(tmp_path / "remote"), "test@1/manifest.json", json.dumps(manifest).encode())
    with pytest.raises(DriftlineError, match=message):
        driftline.pull("test@1", tmp_path / "remote", store=tmp_path / "other")
    assert not (tmp_path / "other").exists()


def test_a_missing_bucket_or_an_unknown_protocol_is_named(workspace, s3_server):
    workspace.release()
    with pytest.raises(DriftlineError, match="s3://absent/test@1 failed"):
        driftline.push("test@1", "s3://absent", store=workspace.store)
    with pytest.raises(BadInputError, match="Cannot use s4://x/test@1"):
        driftline.push("test@1", "s4://me:secret@x", store=workspace.store)


def test_the_hub_gets_a_private_repository_with_a_tag_for_each_version(workspace, hub, tmp_path):
    url = "hf://datasets/team/sums"
    releases = [workspace.release(), workspace.release(None, {"train.method": "mdpo"})]
    for release in (*releases, releases[0]):
        driftline.push(release.manifest.key, url, store=workspace.store)
    revisions = hub.repositories["dataset", "team/sums"]
    assert hub.created[0].get("private") or hub.created[0]["visibility"] == "private"
    assert list(revisions["main"]) == [
        ".gitattributes",
        *releases[1].manifest.files,
        "manifest.json",
    ]
    for release in releases:
        pulled = driftline.pull(release.manifest.key, url, store=tmp_path / "other")
        assert contents(pulled.path) == contents(release.path)
    with pytest.raises(BadInputError, match="has no manifest"):
        driftline.pull("test@3", url, store=tmp_path / "other")


def test_the_hub_takes_a_model_but_not_over_other_files(workspace, hub, tmp_path):
    release = workspace.release("m@1", model=True)
    with pytest.raises(BadInputError, match="Write hf://team/m"):
        driftline.push("m@1", "hf://datasets/team/m", store=workspace.store)
    hub.repositories["model", "team/theirs"] = {"main": {"config.json": b"theirs"}}
    with pytest.raises(BadInputError, match="holds something other"):
        driftline.push("m@1", "hf://team/theirs", store=workspace.store)
    driftline.push("m@1", "hf://team/m", store=workspace.store)
    assert contents(driftline.pull("m@1", "hf://team/m", store=tmp_path).path) == contents(
        release.path
    )
