"""Runs that would be wasted are warned about early, or refused."""

import importlib.util
from typing import ClassVar

import pytest
from safetensors.torch import load_file, save_file

from driftline import BadInputError, DriftlineError, Verdict, Verifier
from support.models import CHATML, save_tiny
from support.workspace import sums


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"sample.max_tokens": 1}, ("cut off", "sample.max_tokens (now 1)")),
        (
            {"policy.max_context": 36, "sample.sampler.layout": "It is {}"},
            ("cut off", "policy.max_context"),
        ),
        ({"sample.sampler.layout": "hm"}, ("unparsable", "sample.environment.verifier")),
        ({"sample.sampler.skill": 0}, ("were wrong", "tasks.answer")),
        ({"sample.sampler.skill": 1}, ("were right", "tasks.source")),
    ],
)
def test_a_hopeless_first_shard_gets_a_warning_that_names_the_setting(workspace, overrides, words):
    manifest = workspace.run("sample", overrides).manifest
    [warning] = manifest.warnings
    assert all(word in warning for word in words)
    assert int(warning.split()[4]) < manifest.counts["turns"] / 2


def test_a_healthy_sample_gets_no_warning(workspace):
    assert workspace.run("sample").manifest.warnings == []


@pytest.mark.parametrize(
    ("skill", "cause"), [(0, "none of the .* is a success"), (1, "returns are equal")]
)
def test_data_without_signal_is_refused_unless_the_recipe_insists(workspace, skill, cause):
    overrides = {"sample.sampler.skill": skill}
    with pytest.raises(BadInputError, match=f"{cause}.*train.allow_no_signal"):
        workspace.run("train", overrides)
    assert workspace.states(overrides)["weigh"] == "done"
    assert workspace.run("train", overrides | {"train.allow_no_signal": True}).manifest.counts[
        "steps"
    ]


@pytest.mark.parametrize(
    ("overrides", "fix"),
    [
        ({"train.max_length": 2}, "train.max_length"),
        ({"sample.sampler.skill": 0, "weigh.drop_unsolved": True}, "weigh.drop_unsolved=false"),
    ],
)
def test_dropping_every_row_is_refused_with_the_setting_that_did_it(workspace, overrides, fix):
    with pytest.raises(BadInputError, match=f"No row is left.*{fix}"):
        workspace.run("train", overrides | {"train.allow_no_signal": True})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"policy.max_context": 20}, r"prompt of task \w+ has \d+ tokens.*max_prompt_chars"),
        ({"policy.max_context": 9999}, "has only 512 positions"),
        ({"tasks.holdout": 0}, "nothing to evaluate on"),
        ({"tasks.validation": 0, "train.keep_best": True}, "needs validation tasks"),
        ({"train.trl.adam_beta": 0.9}, "train.trl.adam_beta: .*Did you mean 'adam_beta"),
        ({"train.trl.optim": "nothing"}, "TRL refuses"),
        ({"train.trl.lr_scheduler_type": "cosine_with_min_lr"}, "could not start.*min_lr"),
        ({"train.trl.report_to": "nothing"}, "train.trl"),
        ({"train.lora.target_modules": ["nothing"]}, "train.lora.target_modules"),
        ({"train.lora.target_modules": ["lm_head"]}, "output head"),
        (
            {
                "tasks.system": "Hi",
                "policy.chat_template": CHATML.replace(
                    "in messages", "in messages if m.role != 'system'"
                ),
            },
            "leaves out a system message",
        ),
    ],
)
def test_bad_settings_stop_a_run_before_any_sampling(workspace, overrides, message):
    with pytest.raises(BadInputError, match=message):
        workspace.run(overrides=overrides)
    assert workspace.take_calls() == []


def test_unreadable_gold_answers_are_listed_before_any_sampling(workspace):
    workspace.write_tasks([*sums(20), {"id": "odd", "question": "Why?", "answer": "see the notes"}])
    with pytest.raises(
        BadInputError, match=r"(?s)1 of 21 gold answers .*task odd, answer 'see the notes'"
    ):
        workspace.run()
    assert workspace.take_calls() == []


def test_a_model_without_a_chat_template_can_be_given_one(workspace, tmp_path, capsys):
    bare = save_tiny(tmp_path / "bare", template=None)
    (bare / "model.safetensors").unlink()  # a check reads no weights
    with pytest.raises(BadInputError, match=r"no chat template.*policy\.chat_template"):
        workspace.check({"policy.model": str(bare)})
    (workspace.folder / "chat.jinja").write_text(CHATML)
    workspace.check({"policy.model": str(bare), "policy.chat_template": "chat.jinja"})
    assert "turns end with <|im_end|>" in capsys.readouterr().err


@pytest.mark.skipif(importlib.util.find_spec("vllm") is not None, reason="vLLM is installed")
def test_a_missing_extra_is_named(workspace):
    with pytest.raises(BadInputError, match=r"driftline\[vllm\].*sample\.sampler=transformers"):
        workspace.check({"sample.sampler": "vllm"})


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        ({"sample.top_k": 20}, "assume plain samples"),
        ({"tasks.prompt": r"{question} Use \boxed{answer}."}, "shows the gold answer"),
        ({"policy.max_context": 36}, "replies may be cut off"),
    ],
)
def test_doubtful_settings_get_a_warning(workspace, capsys, overrides, warning):
    workspace.check(overrides)
    assert warning in capsys.readouterr().err


def test_failed_scores_stay_null_and_their_rows_are_counted_out(workspace):
    overrides = {
        "score.scorers.correct": "support.scripted:FailsOnFives",
        "score.max_failure_rate": 1,
    }
    counts = workspace.run("weigh", overrides).manifest.counts

    def column(query):
        return {value for row in workspace.sql(query, overrides) for value in row.values()}

    failed = column("SELECT trajectory_id FROM scores WHERE status = 'error'")
    assert column("SELECT value FROM scores WHERE status = 'error'") == {None}
    assert column("SELECT id FROM dropped WHERE reason = 'failed_score'") == failed
    assert counts["dropped_failed_score"] == len(failed) > 0
    assert (
        column("SELECT trajectory_id FROM weights")
        == column("SELECT trajectory_id FROM trajectories") - failed
    )
    assert column("SELECT round(avg(weight), 9) FROM weights GROUP BY task_id") == {1}


class Flaky(Verifier):
    fails_on: ClassVar[str | None] = None
    asked: ClassVar[list[str]] = []

    def verify(self, task, reply):
        self.asked.append(task.prompt)
        if self.fails_on is not None and self.fails_on in task.prompt:
            raise RuntimeError("the judge is down")
        return Verdict(float(reply == task.answer))


def test_too_many_failed_scores_stop_the_stage_and_a_rerun_retries_only_those(
    workspace, monkeypatch
):
    overrides = {"score.scorers.correct": "test_guards:Flaky"}
    monkeypatch.setattr(Flaky, "fails_on", "is 1")
    with pytest.raises(DriftlineError, match=r"the judge is down.*score\.max_failure_rate"):
        workspace.run("score", overrides)
    Flaky.fails_on = None
    Flaky.asked.clear()
    assert list(workspace.run("score", overrides).manifest.counts) == ["turns_ok"]
    assert {"is 1" in prompt for prompt in Flaky.asked} == {True}


def test_an_outage_of_the_environments_verifier_is_not_stored_as_a_sample(workspace, monkeypatch):
    overrides = {"sample.environment.verifier": "test_guards:Flaky"}
    monkeypatch.setattr(Flaky, "fails_on", "")
    with pytest.raises(DriftlineError, match=r"the judge is down.*sample\.environment\.verifier"):
        workspace.run("sample", overrides)
    Flaky.fails_on = None
    assert "ended_verifier_failed" not in workspace.run("sample", overrides).manifest.counts


def test_missing_or_broken_weights_are_refused(workspace, tmp_path):
    file = save_tiny(tmp_path / "model") / "model.safetensors"
    overrides = {"policy.model": str(file.parent), "sample.sampler": "transformers"}
    save_file({k: v.clone() for k, v in load_file(file).items() if k != "lm_head.weight"}, file)
    with pytest.raises(BadInputError, match=r"lacks 1 weight.*lm_head"):
        workspace.run("sample", overrides)
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(BadInputError, match="cannot load"):
        workspace.run("sample", overrides)


def test_a_setting_that_no_key_can_hold_gets_a_warning(workspace, capsys):
    (workspace.folder / "own.py").write_text(
        "from driftline import Verdict, Verifier\n"
        "class Own(Verifier):\n"
        "    source: str = 'a'\n"
        "    def verify(self, task, reply): return Verdict(1)\n"
    )
    workspace.check({"sample.environment.verifier": "own.py:Own"})
    assert "Own has a setting named `source`" in capsys.readouterr().err
