"""The shipped recipes for GPUs, on rows with MATH's columns and a tiny model."""

import re

import pytest

import driftline
from driftline.core.records import token_sequences
from driftline.models.chat import Chat
from driftline.recipe.loading import RecipeText
from driftline.rollouts.dialogue import open_conversation
from driftline.store.rows import read_tasks, stream_groups
from support.sandboxes import needs_bubblewrap

WITH_PYTHON = [pytest.param(name, marks=needs_bubblewrap) for name in ("mdpo-7b", "mkto-7b")]
LARGE = ["drift-7b", "drift-7b-lora", "drift-7b-qlora", "dmpo-7b", "sft-7b"]
ANSWERS = [
    r"\frac{3}{4}",
    r"\left( 1, \frac{\pi}{2} \right)",
    r"\text{Ann}",
    r"30^\circ",
    "1,\\!000",
]


def row(split, number, answer):
    return {
        "problem": f"In case {number} of the {split} set, what is $x_{{{number}}}$?",
        "solution": f"By symmetry it is $\\boxed{{{answer}}}$.",
        "answer": answer,
        "subject": "Algebra",
        "level": 1 + number % 5,
        "unique_id": f"{split}/algebra/{number}.json",
    }


@pytest.fixture
def shipped(workspace, roomy_model):
    """Writes a recipe into the workspace, and gives the settings that keep it on this machine."""
    answers = [*ANSWERS, "", "<", *map(str, range(80))]
    workspace.write_tasks([row("train", n, answer) for n, answer in enumerate(answers)])
    workspace.write_tasks([row("test", n, answer) for n, answer in enumerate(ANSWERS)], "500.jsonl")

    def write(name):
        workspace.recipe = driftline.init(name, folder=workspace.folder)
        here = {"policy.model": str(roomy_model), "policy.max_context": 4096}
        here |= {"tasks.source": "tasks.jsonl", "tasks.holdout": "500.jsonl"}
        return here | {"sample.sampler": "transformers"}

    return write


@pytest.mark.parametrize("name", [*LARGE, *WITH_PYTHON, "on-policy-sft-1.5b"])
def test_check_passes_and_counts_the_row_without_an_answer(workspace, shipped, name, capsys):
    counts = workspace.check(shipped(name)).manifest.counts
    assert (counts["dropped_bad_row"], counts["holdout"]) == (2, len(ANSWERS))
    assert "Skipped 1 bad row(s) for their gold answers" in capsys.readouterr().err


@pytest.mark.parametrize("name", [*LARGE, "mdpo-7b", "mkto-7b"])
def test_a_recipe_uses_every_gpu_that_its_first_line_names(tmp_path, name):
    path = driftline.init(name, folder=tmp_path)
    gpus = int(re.match(r"# .* for (\d+) GPUs? of \d+ GB\.\n", path.read_text())[1])
    recipe = RecipeText.read(path, {}).validate()
    assert (recipe.replicas.sample, recipe.train.launch.processes) == ("auto", gpus)
    assert recipe.train.lora or recipe.train.launch.strategy == "fsdp"


@pytest.mark.parametrize("name", ["mdpo-7b", "mkto-7b"])
@pytest.mark.parametrize("ending", ["\n```output", ""])
def test_qwens_maths_model_reads_an_output_inside_its_own_turn(workspace, shipped, name, ending):
    settings = shipped(name)
    task = read_tasks(workspace.run("tasks", settings))[0]
    project = workspace.project(settings)
    project.pin_policy()
    chat, call = Chat.load(project.policy), "```python\nprint(6 * 7)\n```"
    conversation = open_conversation(chat, project.recipe.sample.environment, task)
    conversation.add_reply(chat.encode(call + ending))
    conversation.add_feedback([{"role": "tool", "content": "42\n"}])
    assert chat.decode(conversation.context) == (
        "<|im_start|>system\nPlease integrate natural language reasoning with programs to solve "
        "the problem above, and put your final answer within \\boxed{}.<|im_end|>\n"
        f"<|im_start|>user\n{task.prompt}<|im_end|>\n"
        f"<|im_start|>assistant\n{call}\n```output\n42\n```\n"
    )
    assert not conversation.repairs


@pytest.mark.parametrize("name", WITH_PYTHON)
def test_an_output_that_the_model_makes_up_gives_way_to_the_real_one(workspace, shipped, name):
    call = "```python\nprint(6 * 7)\n```\n```output"
    sampler = {
        "kind": "support.scripted:Script",
        "replies": [[f"{call}\n41\n```\nSo \\boxed{{41}}."]],
    }
    settings = shipped(name) | {"sample.sampler": sampler, "sample.per_task": 2, "tasks.limit": 2}
    settings |= {"sample.environment.max_turns": 2, "rounds": {"count": 1}, "tasks.validation": 0}
    [trajectory, _], _ = stream_groups(workspace.run("sample", settings))
    [sequence] = token_sequences(trajectory.turns)
    project = workspace.project(settings)
    project.pin_policy()
    assert Chat.load(project.policy).decode(sequence.ids).endswith(f"{call}\n42\n```\n{call}")
