"""What SFT is given after RC-GRPO's markers, MinD's turns and TraceCodegen's prefixes."""

import pytest

import driftline
from driftline import BadInputError, DriftlineError
from support.judges import Raw, quoted
from support.logs import dialogue
from support.scripted import cued
from support.whole_way import train_and_read, trained_rows

END = "<|im_end|>"
SFT = {"train.method": "sft", "train.max_steps": 1, "tasks.holdout": 0, "tasks.validation": 0}
LOW = f"<|im_start|>system\nReward goal: low.{END}"


def dropped(workspace, settings):
    query = "SELECT reason, count(*) AS n FROM dropped WHERE stage = 'rewrite' GROUP BY 1"
    return {row["reason"]: row["n"] for row in workspace.sql(query, settings)}


def test_failures_are_marked_and_as_many_as_the_successes(workspace):
    workspace.write_tasks([{"question": f"Five, {n}?", "answer": "5"} for n in range(3)])
    # Of four rollouts, one is right at its second turn, two never are, and one is cut off.
    replies = cued(("Try again", ["5", "7", "8", "9"]), ("", ["1", "2", "3", "much too long"]))
    settings = SFT | replies | {"rewrite": "rc_grpo", "sample.environment.max_turns": 2}
    train_and_read(workspace, settings)
    rows = trained_rows(workspace, settings)
    assert sorted(LOW in text for text, _ in rows) == [False] * 3 + [True] * 3
    for text, trained in rows:
        assert (trained == f"1{END}5{END}") == (LOW not in text)
        assert trained in (f"1{END}5{END}", f"2{END}7{END}", f"3{END}8{END}")
        assert text.count("Try again") == 1
    assert dropped(workspace, settings) == {"cut_off": 3, "unbalanced": 3}
    [marked, *_] = workspace.sql("FROM rewritten_turns WHERE text IN ('2', '3')", settings)
    place = {"overrides": settings, "store": workspace.store}
    assert LOW in str(driftline.show(workspace.recipe, marked["trajectory_id"], **place))
    assert "Reward goal" not in str(workspace.sql("FROM trajectories", settings))


def test_rated_logs_swap_their_own_marker(logs, model_folder):
    system = [{"role": "system", "content": [{"type": "text", "text": "Be good. Aim high."}]}]
    rows = [{"messages": system + dialogue("Hi", t), "reward": int(t == "a")} for t in "abc"]
    rewrite = {"kind": "rc_grpo", "high": "Aim high.", "low": "Aim low.", "balance": False}
    logs.write(rows, holdout=0).amend(
        policy={"model": str(model_folder)}, train={"method": "sft"}, rewrite=rewrite
    )
    logs.run("train")
    found = {trained[0]: text.split(END)[0][-18:] for text, trained in trained_rows(logs, {})}
    assert found == {"a": "Be good. Aim high.", **dict.fromkeys("bc", "\nBe good. Aim low.")}
    with pytest.raises(BadInputError, match=r"lacks the marker 'Shine\.'"):
        logs.check({"rewrite.high": "Shine."})
    with pytest.raises(BadInputError, match="the logs come with no reward"):
        logs.write([{"messages": row["messages"]} for row in rows]).check()


THOUGHTS = {
    "revises": "<think>I guess 4. Wait, hm. Actually 5. Let me check: 5.</think>5",
    "misread": "It is 5. Wait, 6 or rather 5",  # the writer reads 6 in its last part
    "never": "I guess 3",
    "solved for it": "It is 9 - 4",  # the writer says 5, which the text does not
}
READINGS = {"Wait, hm.": "none", "Wait, 6 or rather 5": "6", "It is 9 - 4": "5"}


@pytest.fixture
def mind(workspace, server):
    workspace.write_tasks([{"question": q, "answer": "5", "shown": t} for q, t in THOUGHTS.items()])

    def read(prompt):
        unit = quoted(prompt)
        return f"Answer: {READINGS.get(unit) or unit.rstrip('.')[-1]}"

    server.script = read
    writer = {name: value for name, value in server.judge("").items() if name != "kind"}
    return SFT | {"tasks.demonstration": "{shown}", "rewrite": {"kind": "mind", "writer": writer}}


def test_a_chain_of_thought_becomes_turns_up_to_the_first_right_one(workspace, server, mind):
    workspace.run("train", mind)
    [(text, trained)] = trained_rows(workspace, mind)
    first, second = "<think>I guess 4.</think>Answer: 4", "Wait, hm.\nActually 5.</think>Answer: 5"
    assert trained == f"{first}{END}<think>{second}{END}"
    assert f"Answer: 4{END}\n<|im_start|>user\nThat is not correct. Try again." in text
    assert dropped(workspace, mind) == {"answer_changed": 1, "no_right_attempt": 2}
    assert len(server.take_calls()) == 8
    again = workspace.run("rewrite", mind | {"rewrite.feedback": "No."}).manifest.counts
    assert (again["tokens_before"], again["tokens"], server.take_calls()) == (53, 55, [])
    assert workspace.states(mind | {"evaluate.metric": {"kind": "exact"}})["rewrite"] == "missing"


def test_a_writer_that_is_down_stops_the_run_and_is_asked_again(workspace, server, mind):
    working, server.script = server.script, lambda _: Raw(500, {})
    with pytest.raises(DriftlineError, match="writer failed on 8 of 8 prompts"):
        workspace.run("rewrite", mind | {"rewrite.writer.retries": 0})
    server.script = working
    assert workspace.run("rewrite", mind).manifest.counts["rewritten"] == 1


PROGRAMS = {  # with the value that each earns
    "x = 2\ny = x * 3\nanswer = y + 4\nprint(answer)": 1,
    "x = 2  # again\ny = x*3\nanswer = y+4\nprint(answer)": 1,
    "So:\n```python\nk = 5\nanswer = k * 2\n```": 1,
    "p = 2\nq = 6\nanswer = q - 4": 2 / 4,  # the gold's second state, under other names
    "p = 2\nanswer = 1 / 0": 1 / 3,
    "So:\n```python\nn = 5; answer = n\n```": 1 / 3,  # a state that only a sample has shown
    "a = 2\na = 2\nb = 6\nanswer = 0": 1 / 5,  # it takes too long to the second state
    "z = 9\nanswer = z": 0,
    "Ten.": 0,
}


def test_programs_are_trained_as_far_as_they_follow_a_right_one(workspace):
    gold = "a = 2\nb = a * 3\nanswer = b + 4"
    workspace.write_tasks([{"question": "Ten?", "answer": "10", "program": gold}])
    scorer = {"kind": "program_trace", "sandbox": {"isolation": "process"}}
    sample = {"sample.environment": "single", "sample.per_task": 9, "sample.max_tokens": 64}
    settings = SFT | cued(("", list(PROGRAMS))) | sample
    settings |= {"score.scorers.trace": scorer, "rewrite": "trace_codegen"}
    workspace.run("train", settings)
    values = [row["value"] for row in workspace.sql("FROM scores", settings)]
    assert values == pytest.approx(list(PROGRAMS.values()))
    whole = [list(PROGRAMS)[place] + END for place in (0, 2)]
    parts = ["p = 2\nq = 6", "So:\n```python\nn = 5", "a = 2"]
    assert [trained for _, trained in trained_rows(workspace, settings)] == whole + parts
    assert dropped(workspace, settings) == {"duplicate_or_prefix": 2, "unsolved": 2}
    almost = {"question": "Ten?", "answer": "12345678901", "program": "answer = 12345678900"}
    workspace.write_tasks([almost, {"question": "Skipped?", "answer": "1", "program": "Add them."}])
    with pytest.raises(DriftlineError, match=r"9 of 9 .* leaves answer at '12345678900'"):
        workspace.run("score", settings | {"tasks.skip_bad_rows": True})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rewrite": "rc_grpo", "train.method": "mdpo"}, "it serves train.method=sft"),
        ({"rewrite": "rc_grpo", "train.method": "on_policy_sft"}, "it serves train.method=sft"),
        ({"rewrite": "trace_codegen"}, "a scorer of the kind program_trace"),
        ({"rewrite": "mind"}, "writer: this setting is required"),
        ({"rewrite": {"kind": "mind", "writer": "./absent/"}}, "is no folder"),
        (
            {
                "rewrite": "rc_grpo",
                "sample.environment": {"kind": "memory", "environment": "retry"},
            },
            "the environment builds each turn's own",
        ),
        ({"score.scorers.trace": "program_trace"}, "no gold program in Python"),
    ],
)
def test_a_rewrite_that_cannot_work_is_refused(workspace, settings, message):
    with pytest.raises(BadInputError, match=message):
        workspace.check({"train.method": "sft"} | settings)
