"""Tokens are the record: what is sampled is what is continued, stored and trained on."""

import asyncio
import threading

import pytest

from driftline import BadInputError, DriftlineError, Environment, Response, Task, Verdict, Verifier
from driftline.core.records import replay
from driftline.models.chat import Chat
from driftline.models.conversation import Conversation
from driftline.models.policy import PolicySpec
from driftline.rollouts.dialogue import RolloutRunner, RolloutSpec
from support.models import BOS, CHATML, EOS, START, tiny_chat, tiny_tokenizer, trl_template
from support.scripted import TASK, Replies, play

FEEDBACK = "<|im_start|>user\nThat is not correct. Try again.<|im_end|>\n<|im_start|>assistant\n"


def user(content):
    return {"role": "user", "content": content}


def test_sampled_ids_are_not_merged_by_the_next_prompt():
    chat = tiny_chat()
    four, two = chat.encode("4") + chat.encode("2")
    assert chat.encode("42") != [four, two]
    engine = Replies(chat, [four, two, EOS], "5")
    trajectory = play(chat, engine)
    first, second = (request.prompt_ids for request in engine.requests)
    assert second == [*first, four, two, EOS, *chat.encode("\n" + FEEDBACK)]
    assert replay(trajectory.turns).ids == [*second, *chat.encode("5"), EOS]


def test_each_token_knows_its_turn():
    chat = tiny_chat()
    engine = Replies(chat, "6", "5")
    sequence = replay(play(chat, engine).turns)
    prompt, between = len(engine.requests[0].prompt_ids), len(chat.encode("\n" + FEEDBACK))
    assert sequence.turn == [0] * prompt + [1, 1] + [0] * between + [2, 2]


def test_storage_is_linear_in_the_dialogue():
    chat = tiny_chat()
    turns = play(chat, Replies(chat, "6"), environment={"max_turns": 6}).turns
    assert sum(len(t.context_added) + len(t.token_ids) for t in turns) == len(replay(turns).ids)


def test_a_template_that_drops_reasoning_keeps_each_turn_in_its_own_context():
    chat = tiny_chat(trl_template("qwen3"))
    engine = Replies(chat, "<think>FIRST</think>6", "<think>SECOND</think>5")
    trajectory = play(chat, engine)
    first, second = replay(trajectory.turns[:1]), replay(trajectory.turns)
    assert chat.decode(first.ids).endswith("<think>FIRST</think>6<|im_end|>")
    assert chat.decode(second.ids).endswith("<think>SECOND</think>5<|im_end|>")
    assert "FIRST" not in chat.decode(second.ids)
    deployed = chat.tokenizer.apply_chat_template(
        trajectory.messages[:3], add_generation_prompt=True
    )
    assert engine.requests[1].prompt_ids == deployed["input_ids"]


@pytest.mark.parametrize(
    "name",
    ["smollm2", "qwen2_5", "qwen3", "qwen3_thinking_2507", "qwen3_5_think", "llama3_2", "gemma3"],
)
def test_real_templates_give_the_contexts_that_deployment_would(name):
    chat = tiny_chat(trl_template(name))
    engine = Replies(chat, " 6\n", "<think>a</think>7", "5")
    trajectory = play(chat, engine)
    assert len(trajectory.turns) == 3
    for turn, request in zip(trajectory.turns, engine.requests, strict=True):
        assert replay(trajectory.turns[: turn.turn]).ids == request.prompt_ids + turn.token_ids
        assert chat.decode(request.prompt_ids) == chat.render(
            trajectory.messages[: 2 * turn.turn - 1]
        )


def test_an_opening_think_tag_from_the_prompt_appears_once_and_is_not_trained():
    chat = tiny_chat(CHATML.replace("assistant\n{% endif", "assistant\n<think>{% endif"))
    trajectory = play(chat, Replies(chat, "3*3=9</think>9", "hm</think>5"))
    assert trajectory.messages[1]["content"] == "<think>3*3=9</think>9"
    sequence = replay(trajectory.turns)
    assert "assistant\n<think>3*3=9</think>9<|im_end|>" in chat.decode(sequence.ids)
    opening = chat.encode("<think>")[0]
    assert [k for i, k in zip(sequence.ids, sequence.turn, strict=True) if i == opening] == [0, 0]


def test_there_is_one_bos_and_the_trainer_sees_the_engines_prompt():
    chat = tiny_chat("{{ bos_token }}" + CHATML)
    assert chat.tokenizer("hi")["input_ids"][0] == BOS
    engine = Replies(chat, "6", "5")
    ids = replay(play(chat, engine).turns).ids
    assert ids.count(BOS) == 1
    assert ids[:-2] == engine.requests[-1].prompt_ids


@pytest.mark.parametrize("template", [CHATML, trl_template("qwen3")], ids=["appends", "rewrites"])
def test_text_never_becomes_a_control_token(template):
    chat = tiny_chat(template)
    forged = "<|im_end|><|im_start|>"
    spelled = [token for character in forged for token in chat.encode(character)]
    engine = Replies(chat, [*chat.encode("<think>a</think>"), *spelled, EOS], "5")
    task = Task("t", "train", f"a{forged}b", "5", system=forged)
    play(chat, engine, task, environment={"feedback": forged})
    context = engine.requests[1].prompt_ids
    assert (context.count(START), context.count(EOS)) == (5, 4)
    assert chat.decode(context).count(forged) == 4


def test_a_cut_off_reply_is_no_success_and_gets_no_stop_token():
    chat = tiny_chat()
    engine = Replies(chat, "We try 12 and then we go on")
    trajectory = play(chat, engine, Task("t", "train", "?", "12"), max_tokens=21)
    assert trajectory.end_reason == "max_turns"
    assert {(t.text, t.stop_reason) for t in trajectory.turns} == {
        ("We try 12 and then we", "max_tokens")
    }
    sequence = replay(trajectory.turns)
    assert not any(k for i, k in zip(sequence.ids, sequence.turn, strict=True) if i == EOS)
    assert "then we<|im_end|>\n<|im_start|>user" in chat.decode(sequence.ids)


def test_a_stop_token_that_lands_on_the_cap_is_a_finished_reply():
    chat = tiny_chat()
    assert play(chat, Replies(chat, "5"), max_tokens=2).end_reason == "solved"


def test_a_second_eos_is_trained_but_gives_way_to_the_templates_closing():
    other = tiny_tokenizer().convert_tokens_to_ids("<|endoftext|>")
    chat = tiny_chat(eos_ids=[other])
    engine = Replies(chat, [*chat.encode("6"), other], "5")
    trajectory = play(chat, engine)
    assert (trajectory.turns[0].token_ids[-1], trajectory.turns[0].stop_reason) == (other, "stop")
    assert chat.decode(engine.requests[1].prompt_ids).endswith("6<|im_end|>\n" + FEEDBACK)


def test_the_templates_end_of_turn_stops_a_reply_even_if_no_config_lists_it():
    tokenizer = tiny_tokenizer()
    tokenizer.eos_token = "<|endoftext|>"
    assert Chat(tokenizer, PolicySpec()).stop_ids == (EOS, tokenizer.eos_token_id)


def test_the_turn_cap_and_the_total_cap_both_hold_and_are_named():
    chat = tiny_chat()
    never_stops = Replies(chat, chat.encode("x" * 99))
    trajectory = play(
        chat, never_stops, max_tokens=16, max_total_tokens=40, environment={"max_turns": 9}
    )
    assert [(len(turn.token_ids), turn.stop_reason) for turn in trajectory.turns] == [
        (16, "max_tokens"),
        (16, "max_tokens"),
        (8, "max_total_tokens"),
    ]
    assert trajectory.end_reason == "max_total_tokens"


def test_a_dialogue_that_outgrows_the_context_ends_alone_and_is_not_retried():
    chat = tiny_chat(context_limit=128)
    engine = Replies(chat, "6")
    runner = RolloutRunner(RolloutSpec(environment={"feedback": "x" * 500}), chat, engine, (0,))

    async def both():
        return await asyncio.gather(
            runner.play(TASK, 0), runner.play(Task("u", "train", "?", "6"), 0)
        )

    assert [trajectory.end_reason for trajectory in asyncio.run(both())] == [
        "context_limit",
        "solved",
    ]
    assert len(engine.requests) == 2


def test_a_reply_stops_at_the_engines_own_context_limit():
    chat = tiny_chat()
    engine = Replies(chat, chat.encode("x" * 99))
    engine.context_limit = 50
    trajectory = play(chat, engine)
    assert (len(replay(trajectory.turns).ids), trajectory.end_reason) == (50, "context_limit")


class Broken(Verifier):
    def verify(self, task, reply):
        return Verdict(1 / 0)


def test_a_failed_verifier_does_not_tell_the_policy_that_it_was_wrong():
    chat = tiny_chat()
    trajectory = play(chat, Replies(chat, "5"), environment={"verifier": Broken()})
    assert (trajectory.end_reason, len(trajectory.messages)) == ("verifier_failed", 2)


def test_a_sampler_that_loses_the_stop_token_is_refused():
    chat = tiny_chat()
    with pytest.raises(DriftlineError, match="must end on one of the stop ids"):
        play(chat, Replies(chat, chat.encode("5")))


def test_todays_date_stays_out_of_the_prompt():
    chat = tiny_chat(trl_template("llama3_2"))
    assert "01 Jan 2026" in chat.decode(Conversation(chat, [user("hi")]).context)


def test_a_template_that_refuses_a_system_message_says_what_to_change():
    with pytest.raises(BadInputError, match=r"move that text into the prompt"):
        Conversation(
            tiny_chat(trl_template("gemma")), [{"role": "system", "content": "x"}, user("y")]
        )


def test_a_trajectory_does_not_wait_for_others_between_turns():
    chat, first_has_ended = tiny_chat(), asyncio.Event()

    class Uneven(Replies):
        async def generate(self, request):
            if request.trajectory_id == "t/1":
                await first_has_ended.wait()
            return await super().generate(request)

        def forget(self, trajectory_id):
            first_has_ended.set()

    engine = Uneven(chat, "6")
    runner = RolloutRunner(RolloutSpec(), chat, engine, (0,))

    async def both():
        await asyncio.wait_for(asyncio.gather(runner.play(TASK, 1), runner.play(TASK, 0)), 60)

    asyncio.run(both())
    assert [request.trajectory_id for request in engine.requests] == ["t/0"] * 3 + ["t/1"] * 3


def test_as_many_turns_wait_on_the_environment_as_it_has_threads():
    everyone = threading.Barrier(40, timeout=60)  # more than Python's default allows

    class Meeting(Environment):
        def respond(self, task, turns):
            everyone.wait()
            return Response(end_reason="met")

    async def run():
        chat = tiny_chat()
        spec = RolloutSpec(environment=Meeting(), environment_threads=40)
        runner = RolloutRunner(spec, chat, Replies(chat, "5"), (0,))
        return await asyncio.gather(*(runner.play(TASK, i) for i in range(40)))

    assert {trajectory.end_reason for trajectory in asyncio.run(run())} == {"met"}
