"""The table of stages agrees with the stages, the stored tables and the make targets."""

from driftline.stages import STAGES, up_to
from driftline.store.artifacts import Artifact
from driftline.store.schemas import SCHEMAS
from support.workspace import TESTS


def test_each_stage_reads_only_earlier_ones_and_has_a_make_target():
    for name, stage in STAGES.items():
        assert set(stage.inputs) <= set(up_to(name)[:-1])
        assert f"--until {name}\n" in (TESTS.parent / "stages" / f"{name}.mk").read_text()


def test_every_table_belongs_to_a_stage():
    assert {table for stage in STAGES.values() for table in stage.tables} == SCHEMAS.keys()


def test_stored_artifacts_hold_only_their_stages_tables():
    files = (file for name in STAGES for file in TESTS.glob(f"data/*/store/{name}/*/manifest.json"))
    artifacts = [Artifact.open(file.parent) for file in files]
    assert len({artifact.manifest.stage for artifact in artifacts}) >= 9
    for artifact in artifacts:
        written = {table for table in SCHEMAS if artifact.shards(table)}
        assert written <= set(STAGES[artifact.manifest.stage].tables)
