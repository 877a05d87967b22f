import asyncio
from collections import Counter

import pytest
import torch
from transformers import GenerationConfig

from driftline import DriftlineError, Request, Task
from driftline.core.records import replay
from driftline.models.policy import Policy, PolicySpec
from driftline.models.samplers import Distribution
from driftline.models.samplers.embedded import EmbeddedSampler
from driftline.models.samplers.embedded.engine import EmbeddedEngine, draw
from driftline.rollouts.dialogue import RolloutRunner, RolloutSpec
from support.models import (
    EOS,
    LAYER_KINDS,
    reference_logprobs,
    save_adapter,
    save_tiny,
    tiny_chat,
    tiny_model,
    trl_template,
)

TASKS = [Task(str(n), "train", f"{n} is the number" + " of it" * 5 * n, "123456") for n in range(3)]


def sample(model, template="qwen2_5", concurrency=8, tasks=TASKS, on_start=None, **settings):
    # Many stop ids make a random model's replies end at uneven lengths.
    chat = tiny_chat(trl_template(template), eos_ids=range(100, 120))

    async def run():
        engine = EmbeddedEngine(model, concurrency)
        if on_start:
            on_start()
        runner = RolloutRunner(RolloutSpec(max_tokens=12, **settings), chat, engine, (0,))
        try:
            return await asyncio.gather(*(runner.play(t, i) for t in tasks for i in range(4)))
        finally:
            await engine.close()

    return asyncio.run(run())


def turns_of(trajectories):
    return [turn for trajectory in trajectories for turn in trajectory.turns]


def assert_logprobs_are_the_models(model, trajectories):
    assert any(len(trajectory.turns) > 1 for trajectory in trajectories)
    for trajectory in trajectories:
        for turn in trajectory.turns:
            plain = reference_logprobs(model, replay(trajectory.turns[: turn.turn]).ids)
            assert turn.logprobs == pytest.approx(plain[-len(turn.token_ids) :].tolist(), abs=1e-4)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "gpt2"])
def test_logprobs_equal_a_plain_forwards(architecture, template, capsys):
    trajectories = sample(tiny_model(architecture), template, temperature=0.7)
    assert "one sequence at a time" not in capsys.readouterr().err
    assert {turn.stop_reason for turn in turns_of(trajectories)} == {"stop", "max_tokens"}
    assert_logprobs_are_the_models(tiny_model(architecture), trajectories)


@pytest.mark.parametrize("architecture", LAYER_KINDS)
def test_every_kind_of_layer_is_batched_and_stays_exact(architecture, capsys):
    # With fewer slots than dialogues, and a history that is rewritten, slots are used again.
    trajectories = sample(tiny_model(architecture), "qwen3", concurrency=6, tasks=TASKS[:2])
    assert "one sequence at a time" not in capsys.readouterr().err
    assert_logprobs_are_the_models(tiny_model(architecture), trajectories)


@pytest.mark.parametrize("architecture", ["alibi", "other_recurrence"])
def test_other_architectures_fall_back_and_stay_exact(architecture, capsys):
    trajectories = sample(tiny_model(architecture), "qwen3", tasks=TASKS[:1])
    assert "one sequence at a time" in capsys.readouterr().err
    assert_logprobs_are_the_models(tiny_model(architecture), trajectories)


def test_samples_do_not_depend_on_their_company():
    alone, together = (turns_of(sample(tiny_model(), concurrency=n)) for n in (1, 16))
    assert [turn.token_ids for turn in alone] == [turn.token_ids for turn in together]
    assert len({tuple(turn.token_ids) for turn in alone}) > 0.9 * len(alone)


@pytest.mark.parametrize("architecture", ["llama", "delta_rule"])
def test_no_token_is_computed_twice_and_finished_rows_leave(architecture):
    model, fed = tiny_model(architecture), []
    model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: fed.append(ids[0].numel())
    )
    trajectories = sample(model, tasks=TASKS[:1], on_start=fed.clear)
    rows = [replay(t.turns[:end]).ids for t in trajectories for end in range(1, len(t.turns) + 1)]
    prefixes = {tuple(ids[:end]) for ids in rows for end in range(1, len(ids))}
    # Each further rollout runs the prompt's last token again, for its logits.
    assert sum(fed) == len(prefixes) + len(trajectories) - 1


def test_an_engine_that_is_cleared_samples_from_the_changed_weights():
    model = tiny_model(hidden_size=256, initializer_range=0.05)  # wide enough to be packed
    request = Request("a", [1, 2, 3], 4, (), 0, Distribution())

    def change(model):
        model.lm_head.weight.data *= 2
        model.model.layers[0].self_attn.v_proj.weight.data *= 2  # so the cached values are stale

    async def run():
        engine = EmbeddedEngine(model, 2)
        await engine.generate(request)
        change(model)
        engine.clear()
        reply = await engine.generate(request)
        await engine.close()
        return reply

    reply, changed = asyncio.run(run()), tiny_model(hidden_size=256, initializer_range=0.05)
    change(changed)
    plain = reference_logprobs(changed, [1, 2, 3, *reply.token_ids])[3:]
    assert reply.logprobs == pytest.approx(plain.tolist(), abs=1e-4)


def generate(policy, prompt, seeds):
    async def run():
        engine = await EmbeddedSampler().start(policy, 512)
        requests = [Request(str(seed), prompt, 6, (EOS,), seed, Distribution()) for seed in seeds]
        try:
            return await asyncio.gather(*map(engine.generate, requests))
        finally:
            await engine.close()

    return asyncio.run(run())


def test_the_models_generation_config_has_no_say(model_folder, tmp_path):
    save_tiny(tmp_path)
    GenerationConfig(do_sample=True, top_k=1, repetition_penalty=1.3).save_pretrained(tmp_path)
    plain, opinionated = (
        [c.token_ids for c in generate(Policy(PolicySpec(model=str(folder)), {}), [1, 2], range(4))]
        for folder in (model_folder, tmp_path)
    )
    assert plain == opinionated
    assert len(set(map(tuple, plain))) == 4


def test_an_adapter_is_applied(model_folder, tmp_path):
    adapted = save_adapter(tiny_model(), tmp_path)
    spec = PolicySpec(model=str(model_folder), adapter=str(tmp_path), dtype="float32")
    [reply] = generate(Policy(spec, {}), [1, 2, 3], [0])
    with_it, without = (
        reference_logprobs(m, [1, 2, 3, *reply.token_ids])[3:].tolist()
        for m in (adapted, tiny_model())
    )
    assert reply.logprobs == pytest.approx(with_it, abs=1e-4)
    assert reply.logprobs != pytest.approx(without, abs=1e-2)


def test_broken_weights_stop_the_run():
    model = tiny_model()
    model.lm_head.weight.data[0] = torch.nan
    with pytest.raises(DriftlineError, match="not finite"):
        sample(model, tasks=TASKS[:1])


@pytest.mark.parametrize(
    ("settings", "masses"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"min_p": 0.6}, [0, 4, 0, 3]),
    ],
)
def test_tokens_are_drawn_in_proportion(settings, masses):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log()
    points = [i / 1000 for i in range(1000)]
    tokens, logprobs = draw(logits.expand(1000, 4), [Distribution(**settings)] * 1000, points)
    expected = {token: 1000 * mass / sum(masses) for token, mass in enumerate(masses) if mass}
    assert dict(Counter(tokens)) == pytest.approx(expected, abs=2)
    assert logprobs == pytest.approx(logits[tokens].tolist(), abs=1e-6)
