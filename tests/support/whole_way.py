"""A recipe from its tasks to a training step, and through everything that reads the result."""

import datasets

import driftline
from driftline.models.chat import Chat
from driftline.reports.funnel import funnel
from driftline.store.lineage import Lineage
from driftline.store.rows import stream_groups
from driftline.training.examples import Examples


def train_and_read(workspace, settings):
    """Gives the model, the text of the report, and the card of the data set."""
    model = workspace.run("train", settings)
    assert model.manifest.counts["steps"] > 0
    project, place = workspace.project(settings), {"overrides": settings, "store": workspace.store}
    steps = [s for s in project.steps("train") if s.is_needed and not s.is_preparation]
    manifests = {step.label(steps[-1].round): step.artifact.manifest for step in steps}
    steps_of_funnel = funnel(
        manifests, Lineage.of([step.artifact for step in steps], workspace.store)
    )
    assert [(one.step, one.unaccounted) for one in steps_of_funnel if one.unaccounted] == []
    assert "⟦" in str(driftline.show(workspace.recipe, **place)).partition("the loss.")[2]
    page = driftline.report(workspace.recipe, **place).read_text()
    release = workspace.release(None, settings)
    assert len(datasets.load_dataset(str(release.path), cache_dir=workspace.folder / "c")["train"])
    return model, page, (release.path / "README.md").read_text()


def groups_of(sample):
    return list(stream_groups(sample))


def trained_rows(workspace, settings):
    """For each row that the trainer gets: all of its text, and the part that carries loss."""
    project = workspace.project(settings)
    job, chat = project.steps("train")[-1].job, Chat.load(project.policy)
    data = project.settled().dataset
    tasks = data.by_task(job.inputs, "train", Examples(data.objective.share, None))
    rows = (row for task in tasks for example in task if example for row in example["rows"])
    return [
        (chat.decode(ids), chat.decode([i for i, t in zip(ids, turn, strict=True) if t]))
        for row in rows
        for ids, turn in zip(row["ids"], row["turn"], strict=True)
    ]
