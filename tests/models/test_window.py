"""A long log gets the ids that rendering all of it for each turn would give."""

import random

import pytest

from driftline import BadInputError
from driftline.core.logs import Log
from driftline.core.records import turn_alone
from driftline.rollouts import tokenizing
from driftline.rollouts.tokenizing import tokenize_log
from support.dialects import GRANITE, chat_for
from support.logs import call, dialogue

TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks."}}]
PLAIN = (
    "{% for m in messages %}<|turn|>{{ m.role }} BEFORE{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant AFTER{% endif %}"
)


def long_log(seed, turns=40, *, calls=0.0, thoughts=0.0):
    draw, messages = random.Random(seed), dialogue("Begin.")
    for number in range(turns):
        reply = {"role": "assistant", "content": f"Reply {number}."}
        feedback = {"role": "user", "content": f"More {number}?"}
        if draw.random() < thoughts:
            reply["reasoning_content"] = f"Thought {number}."
        if draw.random() < calls:
            reply |= {"content": "", "tool_calls": [call("look", f"call{number:05d}", at=number)]}
            feedback |= {"role": "tool", "tool_call_id": f"call{number:05d}"}
        elif number < turns - 1:
            reply |= draw.choice([{}, {}, {"weight": 0}])
        messages += reply, feedback
    return Log("a", "t", messages, TOOLS if calls else [])


def both_ways(chat, log, monkeypatch):
    windowed = tokenize_log(chat, log)
    monkeypatch.setattr(tokenizing, "WINDOW", 10**6)
    return windowed, tokenize_log(chat, log)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1", "gemma3", "deepseekv3_v5"])
@pytest.mark.parametrize(
    "shares", [{"calls": 0.2}, {"calls": 1, "thoughts": 1}, {"calls": 0.95, "thoughts": 0.1}]
)
def test_real_templates(template, shares, monkeypatch):
    windowed, whole = both_ways(chat_for(template), long_log(1, **shares), monkeypatch)
    assert windowed == whole


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("{{ loop.index }}", "{{ messages | length + 1 }}"),
        ("{% if loop.index > limit | length %}late {% endif %}", ""),
        ("{% if loop.revindex > limit | length %}old {% endif %}", ""),
        ("", "{% if messages | length == 51 %}once {% endif %}"),
        ("", "{% if messages | length == 0x33 %}once {% endif %}"),
        ("", "{% if (messages | length) % 45 == 0 %}now and then {% endif %}"),
        (
            "",
            "{% if messages | selectattr('role', 'eq', 'user') | list | length == n %}!{% endif %}",
        ),
    ],
)
def test_templates_that_depend_on_a_messages_place(before, after):
    template = PLAIN.replace("BEFORE", before).replace("AFTER", after)
    chat = chat_for(template, limit="x" * 50, n=30 * ("== n" in after))
    log = long_log(2)
    turns, _ = tokenize_log(chat, log)
    places = [
        i for i, m in enumerate(log.messages) if m["role"] == "assistant" and "weight" not in m
    ]
    contexts = [turn_alone(turns, turn.turn)[0].context_added for turn in turns]
    assert list(map(chat.decode, contexts)) == [chat.render(log.messages[:i]) for i in places]


def test_a_refusal_that_no_window_would_meet_is_raised():
    refusal = (
        "{% if m.content == 'More 30?' and 'Reply 5.' in messages | join %}{{ 1 + m }}{% endif %}"
    )
    with pytest.raises(BadInputError, match="refuses a dialogue"):
        tokenize_log(chat_for(PLAIN.replace("BEFORE", refusal)), long_log(3))


@pytest.mark.parametrize(
    ("template", "shares"),
    [
        ("qwen2_5", {"calls": 0.5}),
        ("qwen3", {"calls": 1, "thoughts": 1}),
        ("llama3_1", {"calls": 0.5}),
        ("gemma3", {}),
        (GRANITE, {"calls": 0.1}),
    ],
    ids=["qwen2.5", "qwen3", "llama", "gemma", "granite"],
)
def test_the_messages_rendered_grow_with_the_turns_and_not_their_square(
    template, shares, monkeypatch
):
    chat, rendered = chat_for(template), []
    apply = chat.tokenizer.apply_chat_template

    def counting(messages, **options):
        rendered.append(len(messages))
        return apply(messages, **options)

    monkeypatch.setattr(chat.tokenizer, "apply_chat_template", counting)
    tokenize_log(chat, long_log(4, 200, **shares))
    assert 200 * 2 < sum(rendered) < 200 * 50
