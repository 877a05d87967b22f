"""How time and memory grow with the size of one task, and with the length of one dialogue.

`growth` is the time at the large size divided by that at the small one, a tenth of it. Linear work
gives at most about 10, and quadratic work about 100.
"""

import random
from collections.abc import Callable
from functools import partial

import polars as pl

from benchmarks.harness import Figures, in_turn, timed
from driftline.core.logs import Log
from driftline.derive.labels import labels_from_threshold, with_partners
from driftline.derive.pairs import PairSpec, make_pairs
from driftline.derive.turn_pairs import branch_pairs, sibling_pairs
from driftline.models.chat import Chat
from driftline.models.policy import PolicySpec
from driftline.rollouts.tokenizing import tokenize_log

_REPLIES = (1_000, 10_000)
_TURNS = (200, 2_000)
_WORDS = ("the", "sum", "of", "two", "even", "numbers", "is", "so", "we", "halve", "it", "again")
_RULES = {
    "random": PairSpec(),
    "best_worst": PairSpec(rule="best_worst", per_task=8),
    "best_worst_within_a_length_gap": PairSpec(rule="best_worst", per_task=8, max_length_gap=2),
    "expert": PairSpec(rule="expert", per_task=8),
    "judge": PairSpec(rule="judge", per_task=8),
    "branches": PairSpec(rule="branches"),
    "siblings": PairSpec(rule="siblings"),
    "labels": PairSpec(labels="threshold"),
}


def pairing(sizes: tuple[int, int] = _REPLIES) -> Figures:
    """One task's replies under every rule. `growth` and `peak_gb` are those of the worst."""
    rules = {name: _at_both(partial(_pair, spec), sizes) for name, spec in _RULES.items()}
    worst = {name: max(one[name] for one in rules.values()) for name in ("growth", "peak_gb")}
    return worst | {"rules": rules}


def tokenising(sizes: tuple[int, int] = _TURNS) -> Figures:
    """One log, with a tokenizer whose template keeps its history."""
    return _at_both(_tokenise, sizes)


def _at_both(work: Callable[[int], Figures], sizes: tuple[int, int]) -> Figures:
    sides = in_turn(**{str(size): partial(work, size) for size in sizes})
    small, large = sides.values()
    return {"growth": large["seconds"] / small["seconds"], "peak_gb": large["peak_gb"], **sides}


def _pair(spec: PairSpec, size: int) -> Figures:
    rows = _replies(size)
    name = pl.col("trajectory_id")
    turns = rows.with_columns(turn=1, reply="content", advantage="reward", history=pl.lit(""))
    replies = turns.select(name, "turn", "reply")
    branches = turns.select(name, "turn", parent_id=name.first()).slice(1)
    advantages = turns.drop("reply").with_columns(reason=pl.lit(None, pl.String))
    winner = pl.when(pl.col("reward") > pl.col("reward").shift()).then(name).otherwise(name.shift())
    judged = rows.select(first_id=name, second_id=name.shift(), winner_id=winner).slice(1)
    with timed() as figures:
        if spec.labels == "threshold":  # a partner needs a second prompt
            prompts = {"split": pl.lit("train"), "prompt": name == name.first()}
            made = with_partners(labels_from_threshold(rows, spec).with_columns(**prompts))
        elif spec.rule == "branches":
            made, _ = branch_pairs(rows, branches, replies, spec, keeps_ties=False)
        elif spec.rule == "siblings":
            made, _ = sibling_pairs(advantages, replies, spec)
        else:
            made, _ = make_pairs(rows, spec, judged if spec.rule == "judge" else None)
    assert made.height >= spec.per_task
    return figures | {"rows": made.height}


def _replies(size: int) -> pl.DataFrame:
    """The `outcomes` of one task. Half of them pass, and the first is the expert's."""
    draw = random.Random(0)
    rows = [
        {
            "trajectory_id": f"t/{number}",
            "is_expert": number == 0,
            "score": 2 * draw.random(),
            "tokens": draw.randint(40, 400),
            "draw": draw.getrandbits(63),
            "content": number,
        }
        for number in range(size)
    ]
    usual = {"task_id": pl.lit("t"), "end_reason": pl.lit("max_turns"), "reward": "score"}
    return pl.DataFrame(rows).with_columns(**usual, truncated=False, ends_on_tool_error=False)


def _tokenise(size: int) -> Figures:
    from transformers import AutoTokenizer  # not at the top, where pairing would pay for torch

    from benchmarks.subjects import SMALL

    chat, draw = Chat(AutoTokenizer.from_pretrained(SMALL), PolicySpec()), random.Random(0)
    messages = [
        {"role": role, "content": " ".join(draw.choices(_WORDS, k=words))}
        for _ in range(size)
        for role, words in (("user", 12), ("assistant", 40))
    ]
    with timed() as figures:
        turns, _ = tokenize_log(chat, Log("log", "task", messages))
    assert len(turns) == size
    return figures | {"tokens": sum(len(t.context_added) + len(t.token_ids) for t in turns)}
