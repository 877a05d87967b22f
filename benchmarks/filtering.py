"""Time and peak memory of the filter stage at two sizes, and what it finds of planted rows."""

import json
import random
import string
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import driftline
from benchmarks.harness import Figures, apart, timed
from benchmarks.memory import with_children
from driftline.core import progress

_SIZES = (100_000, 1_000_000)
_QUESTIONS = 5000
_RECIPE = """
name: logs
trajectories: logs.jsonl
filter: {near_duplicates: 0.9, contamination: [test.jsonl], personal_data: redact}
"""


def run(sizes: tuple[int, ...] = _SIZES) -> Figures:
    figures = {}
    for size in sizes:
        with tempfile.TemporaryDirectory(dir="build") as name:
            folder = Path(name).absolute()
            (folder / "logs.yaml").write_text(_RECIPE)
            own = {"planted": apart(partial(_write, folder, size))}
            for stage in ("score", "filter"):
                own[stage] = apart(partial(with_children, partial(_run, folder, stage)))
            figures[str(size)] = own
            progress.say(f"  {size:,}: {own}")
    return figures


def _write(folder: Path, size: int) -> Figures:
    """Each row is a task of its own: a shared system prompt, a question of 60 words and a reply."""
    draw, planted = random.Random(0), Counter[str]()
    letters = (draw.choices(string.ascii_lowercase, k=draw.randint(2, 8)) for _ in range(20_000))
    words = [*map("".join, letters), *map(str, range(500))]

    def text(length: int) -> str:
        return " ".join(draw.choices(words, k=length))

    system, questions, prompt = text(100), [text(40) for _ in range(_QUESTIONS)], text(60)
    (folder / "test.jsonl").write_text("\n".join(json.dumps({"question": q}) for q in questions))
    with (folder / "logs.jsonl").open("w") as file:
        for number in range(size):
            kind = {1: "near_duplicate", 3: "contamination"}.get(number % 50)
            kind = "redacted" if number % 5 == 2 else kind
            prompt = f"{prompt.upper()} thanks" if kind == "near_duplicate" else text(60)
            if kind == "contamination":
                prompt = f"{text(10)}: {draw.choice(questions).title()}"
            if kind == "redacted":
                prompt += f", from user{number}@example.com or +1 415 555 {number % 10_000:04d}"
            row = {"id": number, "system": system, "prompt": prompt, "response": text(60)}
            print(json.dumps(row | {"reward": number % 2}), file=file)
            planted[kind or "plain"] += 1
    return {**planted, "jsonl_gb": (folder / "logs.jsonl").stat().st_size / 1e9}


def _run(folder: Path, until: str) -> Figures:
    with timed() as figures:
        stages = driftline.run(folder / "logs.yaml", until=until, store=folder / "store").stages
    for stage in (stage for stage in stages if stage.stage == "filter"):
        assert stage.path
        figures |= json.loads((stage.path / "manifest.json").read_bytes())["counts"]
    return figures
