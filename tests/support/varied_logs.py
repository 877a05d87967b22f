"""Seeded logs in which formats, types, column names and bad rows are mixed."""

import json
import random

_TEXTS = ("yes", "", " 007 ", "Zürich \U0001f600", 'a "b"\n\\c\x7f\0', "}\n{", "[1, 2]", "{" * 120)
_REWARDS = (0, 1, 0.25, "0,5", True, None, "nan", [1], -3e-7)
_BAD_LINES = (
    '{"messages": [{"role": "user", "content": "cut"}',
    '{"prompt": "Q", "response": "\\ud83d"}',
    '{"prompt": "Q", "response": "a", "reward": 1, "reward": 2}',
    '{"prompt": "Q", "response": "a", "Reward": 1, "REWARD": 2}',
    '{"prompt": "Q", "response": "a", "id": [1]}',
    '{"prompt": "Q", "response": "a", "deep": ' + "[" * 101 + "]" * 101 + "}",
    '{"messages": [{"role": ["user"], "content": "Q"}]}',
    '{"messages": [{"role": "user", "content": "Q"}]}',
    "17",
)


def varied_logs(seed, count):
    """The text of a JSONL file. About one row in ten is bad, and no two contradict each other."""
    draw = random.Random(seed)
    lines = (
        draw.choice(_BAD_LINES) if draw.random() < 0.1 else _line(draw, number)
        for number in range(count)
    )
    return "".join(line + draw.choice(["\n"] * 9 + ["\n\n", ",\n"]) for line in lines)


def nearly_plain_logs(seed, count):
    """Dialogues of roles and texts, of which a few are unusual in one way."""
    draw = random.Random(seed)

    def rarely(usual, *others):
        return draw.choice(others) if draw.random() < 0.015 else usual

    def row(number):
        roles = ["system"] * draw.randrange(2) + ["user", "assistant"] * draw.randint(1, 2)
        roles = [rarely("user", "assistant", "system"), *roles] if number % 20 == 0 else roles
        roles += ["tool", "assistant"] * (number % 7 == 0) + ["tool"] * (number % 11 == 0)
        messages = [
            {"role": rarely(role, "developer", "assistant"), "content": draw.choice(_TEXTS)}
            for role in roles
        ]
        messages[-1] |= rarely({}, {"content": None}, {"weight": 0}, {"content": ["a"]})
        rest = rarely({}, {"system": "S"}, {"label": 1}, {"finish_reason": "length"})
        reward = draw.choice([*_REWARDS, 10**400, "x"])
        return {"id": number, "task_id": number // 4, "messages": messages, "reward": reward} | rest

    return "".join(f"{json.dumps(row(number))}\n" for number in range(count))


def _line(draw, number):
    task = draw.randrange(40)
    row = _dialogue(draw) | {"note": draw.choice([*_TEXTS, 3.5, {"a": [None]}])}
    optional = {
        draw.choice(["id", "Trajectory ID"]): draw.choice([number, f" r{number}", float(number)]),
        "task_id": draw.choice([task, str(task)]),
        "system": draw.choice(_TEXTS),
        "tools": [{"name": "find"}],
        "reward_model": draw.choice([{"ground_truth": f"\0{task}"}, {"style": "rule"}]),
    }
    row |= {name: value for name, value in optional.items() if draw.random() < 0.5}
    indent = 1 if draw.random() < 0.05 else None
    return json.dumps(row, ensure_ascii=draw.random() < 0.5, indent=indent).replace("3.5", "3.50")


def _dialogue(draw):
    first, second, reward = draw.choice(_TEXTS), draw.choice(_TEXTS), draw.choice(_REWARDS)
    asked = {"role": "user", "content": "Q"}
    messages = [*_messages(draw), asked, *_messages(draw), {"role": "assistant", "content": first}]
    return draw.choice(
        [
            {"messages": messages, "reward": reward},
            {"Conversations": messages, "label": draw.random() < 0.5, "finish_reason": "length"},
            {"prompt": "Q", "chosen": first, "rejected": second},
            {"prompt": "Q", "responses": [first, second], "scores": [0, 1]},
            {"input": draw.choice([{"messages": [asked]}, "Q"]), "output": first, "score": reward},
        ]
    )


def _messages(draw):
    text = draw.choice(_TEXTS)
    calls = [{"id": n, "function": {"name": "find", "arguments": {"x": 3.5}}} for n in "ab"]
    results = [{"role": "tool", "tool_call_id": n, "content": n} for n in "ba"]
    return draw.choice(
        [
            [],
            [{"role": draw.choice(["developer", "user", "assistant", "Human"]), "content": text}],
            [{"content": draw.choice([text, None, 7, [text]]), "role": "assistant"}],
            [{"from": "gpt", "value": text, "weight": draw.choice([0, 1, False])}],
            [{"role": "assistant", "content": text, "reasoning": "hm"}],
            [{"role": "assistant", "content": None, "tool_calls": calls}, *results],
        ]
    )
