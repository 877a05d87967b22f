"""Preference pairs under several objectives: scorers, each of whose higher values are better.

Both rules take the rows that `make_pairs` would, once for each objective, and answer as it does.
"""

from collections.abc import Mapping

import polars as pl

from driftline.core.errors import BadInputError
from driftline.derive.pairs import ROUNDING, PairSpec, make_pairs

_MAX_GROUP = 256
"""Dominance is checked for every two of a task's trajectories."""


def objective_pairs(
    rows: Mapping[str, pl.DataFrame], spec: PairSpec
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """MAH-DPO's pairs: the best against the worst under each objective, which the pair names."""
    alone = spec.model_copy(update={"rule": "best_worst"})
    made = {name: make_pairs(own, alone) for name, own in rows.items()}
    pairs = pl.concat(own.with_columns(objective=pl.lit(name)) for name, (own, _) in made.items())
    unpaired = pl.concat(dropped for _, dropped in made.values())
    in_none = unpaired.filter(pl.len().over("trajectory_id") == len(rows))
    return pairs, in_none.unique("trajectory_id", keep="first", maintain_order=True)


def pareto_pairs(
    rows: Mapping[str, pl.DataFrame], spec: PairSpec
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """MORA's pairs: the chosen side is as good under every objective, and better under one."""
    first, *_ = rows.values()
    if (largest := first.select(pl.len().over("task_id").max()).item()) > _MAX_GROUP:
        raise BadInputError(
            f"pair.rule: pareto takes up to {_MAX_GROUP} trajectories of a task, and one has "
            f"{largest:,}. Sample fewer, or choose by_objective."
        )
    columns = {f"objective {name}": own["reward"] for name, own in rows.items()}
    scores = first.select("trajectory_id", "task_id").with_columns(**columns)
    gaps = [pl.col(name) - pl.col(f"{name}_right") for name in columns]
    is_as_good = pl.all_horizontal(gap >= -ROUNDING for gap in gaps)
    is_better = pl.any_horizontal(gap > ROUNDING for gap in gaps)
    both = scores.lazy().join(scores.lazy(), on="task_id").filter(is_as_good, is_better)
    winners = both.select(
        first_id="trajectory_id", second_id="trajectory_id_right", winner_id="trajectory_id"
    )
    is_scored = scores.select(pl.all_horizontal(pl.col(columns).is_not_null())).to_series()
    usable = first.with_columns(reward=pl.when(is_scored).then("reward"))
    return make_pairs(usable, spec, winners.collect(engine="streaming"))
