"""Turns that are laid out in arrays give the rows that their records would."""

import random

import polars as pl
import pyarrow as pa
import pytest

from driftline.core.records import Turn, token_sequences, turn_alone
from driftline.store.schemas import SCHEMAS
from driftline.training.examples import as_row, size
from driftline.training.stored_turns import StoredTurns


def random_turns(draw):
    """Each turn keeps all that came before it, all but the stop token, or any part of it."""
    turns, length = [], 0
    for number in range(1, draw.randint(1, 6) + 1):
        kept = draw.choice([length, length, max(0, length - 1), draw.randint(0, length)])
        added, reply = (draw.choices(range(999), k=draw.randint(least, 4)) for least in (0, 1))
        turns.append(Turn(number, "", reply, [], "stop", kept, added, 0))
        length = kept + len(added) + len(reply)
    return turns


@pytest.mark.parametrize("seed", range(5))
def test_whole_trajectories_and_single_turns(seed):
    draw = random.Random(seed)
    stored = {str(name): random_turns(draw) for name in range(60)}
    stored["refused"] = [Turn(number, "", [], [], "stop", 0, [], 0) for number in (1, 2)]
    shards = (
        pa.Table.from_pylist([vars(t) | {"trajectory_id": name} for t in own], SCHEMAS["turns"])
        for name, own in stored.items()
    )
    turns = StoredTurns(pl.DataFrame(pa.concat_tables(shards)))
    pieces = [(name, n or None) for name, own in stored.items() for n in range(len(own) + 1)]
    draw.shuffle(pieces)
    rows = turns.find(pl.DataFrame(pieces, ["trajectory_id", "turn"], orient="row"))
    expected = [as_row(token_sequences(turn_alone(stored[name], n))) for name, n in pieces]
    assert list(map(size, rows)) == list(map(size, expected))
    ids, marks = turns.sequences(rows)
    assert ids.to_pylist() == [row["ids"] for row in expected]
    assert marks.to_pylist() == [row["turn"] for row in expected]
    assert [len(part) for part in turns.sequences([])] == [0, 0]
