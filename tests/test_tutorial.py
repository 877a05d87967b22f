"""The tutorial's own files and commands, run in order, end in a released model that loads.

Three things differ from a reader's run: the model is tiny, the sampler is scripted, and there are
fewer tasks.
"""

import json
import random
import re
import runpy
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from driftline import Completion, Engine, Sampler
from driftline.api import releasing, running
from driftline.cli import app
from driftline.executor.runner import Runner
from driftline.executor.worker import WorkerRequest
from driftline.models.chat import Chat
from support.models import save_tiny, trl_template

PAGE = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text()
TASKS_KEPT = 7  # one more than the page's trial reads


class Clerk(Sampler):
    """Calls the tool with a guess at the speed of delivery, and then repeats its output."""

    async def start(self, policy, context_limit):
        return ClerkEngine(Chat.load(policy))


class ClerkEngine(Engine):
    def __init__(self, chat):
        self.chat = chat

    async def generate(self, request):
        prompt = self.chat.decode(request.prompt_ids)
        if price := re.search(r"<tool_response>\n(.*)\n", prompt):
            reply = f"It costs {price[1]} euros."
        else:
            kilograms, place = re.search(r"([\d.]+) kg from Paris to (\w+)", prompt).groups()
            arguments = {
                "grams": round(1000 * float(kilograms)),
                "abroad": place not in ("Lyon", "Nice", "Lille"),
                "express": random.Random(request.seed).random() < 0.5,
            }
            call = json.dumps({"name": "postage", "arguments": arguments})
            reply = f"<tool_call>\n{call}\n</tool_call>"
        ids = [*self.chat.encode(reply), request.stop_ids[0]]
        return Completion(ids, [-1.0] * len(ids))


def commands_of_the_page():
    """Yields each command's words, after writing the files that the page shows before it."""
    for language, text in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", PAGE):
        if language == "console":
            yield from map(shlex.split, re.findall(r"(?m)^\$ (.*(?:\n {4}.*)*)", text))
        else:
            Path(re.match(r"# (\S+)\n", text)[1]).write_text(text)


def test_the_tutorial_ends_in_a_released_model_that_loads(tmp_path, monkeypatch):
    template = trl_template("qwen2_5")  # which, like the page's model, has a form for tool calls
    tiny = save_tiny(tmp_path / "tiny", template=template, max_position_embeddings=2048)
    overrides = ["--set", f"policy.model={tiny}", "--set", "sample.sampler=test_tutorial:Clerk"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DRIFTLINE_STORE", raising=False)
    for verbs in (running, releasing):  # each worker process would import torch again
        monkeypatch.setattr(verbs, "Runner", partial(Runner, dispatch=WorkerRequest.execute))

    printed, script = {}, None
    for program, *arguments in commands_of_the_page():
        if program == "driftline":
            result = CliRunner().invoke(app, [*arguments, *overrides], catch_exceptions=False)
            assert result.exit_code == 0, result.output
            printed[arguments[0]] = result.stdout
        elif arguments == ["ask.py"]:
            script = runpy.run_path("ask.py")
        else:
            command = [sys.executable if program == "python" else program, *arguments]
            printed[program] = subprocess.check_output(command, text=True)
        if arguments == ["make_tasks.py"]:
            tasks = Path("tasks.jsonl")
            tasks.write_text("".join(tasks.read_text().splitlines(keepends=True)[:TASKS_KEPT]))

    assert f"\n{printed['head']}```" in PAGE
    assert f"\n{printed['check']}```" in PAGE
    assert '⟦<tool_call>\n{"name": "postage"' in printed["show"]
    explained = re.findall(r"(?m)^\| `(.*?)` \|", PAGE.partition("| Line |")[2])
    assert explained and [line for line in explained if line not in printed["run"]] == []

    served_prompt = script["tokenizer"].decode(script["prompt"]["input_ids"][0])
    assert f"{served_prompt}⟦" in printed["show"]
    before, after = AutoModelForCausalLM.from_pretrained(tiny), script["model"]
    assert not torch.equal(before.lm_head.weight, after.lm_head.weight)
