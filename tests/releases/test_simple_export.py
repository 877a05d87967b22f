"""Copying simple dialogues gives the very bytes that parsing and formatting them would."""

import random

import pytest

import driftline
from driftline.releases.exports import writing
from driftline.releases.exports.formats import FORMATS
from driftline.stages.shared import logs as log_stages
from driftline.store import spans
from support.logs import dialogue

PARTS = [*map(chr, range(36)), *"\\/{}[]\x7f\u2028é😀", ', {"role": "assistant"', "\\u0041"]
EXTRAS = [{"name": "n"}, {"reasoning_content": "Hm."}, {"finish_reason": "length"}, {"x": 1.5}]


def random_logs():
    draw = random.Random(0)

    def text():
        return "x" + "".join(draw.choices(PARTS, k=4))

    for task in range(30):
        name, opening = f"{task}{text()}x", [{"role": "system", "content": text()}] * (task % 2)
        for number in range(3):
            question = "Which?" if draw.random() < 0.8 else text()
            messages = opening + dialogue(question, *(text() for _ in range(draw.randint(1, 4))))
            if draw.random() < 0.2:
                messages[-1] |= draw.choice(EXTRAS)
            reward = draw.choice([1, 1e22]) if number else draw.choice([0, 1e-7, 0.1 + 0.2])
            yield {"task_id": name, "reward": reward, "messages": messages}


def assert_same_bytes(place, settings, monkeypatch, tables):
    def exported(name, **options):
        file = place.folder / name
        driftline.export(place.recipe, file, overrides=settings, store=place.store, **options)
        return file.read_bytes()

    parsed, parse = [], writing._row
    monkeypatch.setattr(writing, "_row", lambda *given: parsed.append(1) or parse(*given))
    for form in ("trl", "openai"):
        for table in tables:
            options = {"format": form, "table": table}
            with monkeypatch.context() as patch:
                patch.setattr(FORMATS[form], "layouts", {})
                expected = exported(f"parsed-{form}-{table}.json", **options)
            all_rows = len(parsed)
            with monkeypatch.context() as patch:
                patch.setattr(spans, "_SHARDS_AT_ONCE", 1)
                assert exported(f"copied-{form}-{table}.json", **options) == expected
            assert len(parsed) < 2 * all_rows
            parsed.clear()


def test_logs(logs, monkeypatch):
    monkeypatch.setattr(log_stages, "_TRAJECTORIES_PER_SHARD", 20)
    logs.write(list(random_logs())).run("weigh")
    logs.amend(train={"method": "mkto"}).run("pair")
    assert_same_bytes(logs, {}, monkeypatch, ["trajectories", "pairs", "labels"])


@pytest.mark.parametrize("cap", [{}, {"sample.max_tokens": 2}])
def test_a_sample(workspace, monkeypatch, cap):
    workspace.run("weigh", cap)
    assert_same_bytes(workspace, cap, monkeypatch, ["trajectories"])
