"""Shows stored tables to DuckDB."""

import glob
from collections.abc import Iterable
from typing import Any

from driftline.store.artifacts import Artifact, shards_of
from driftline.store.schemas import OPTIONAL


def add_view(connection: Any, table: str, artifacts: Iterable[Artifact]) -> bool:
    """Makes a view of one table over all the artifacts that hold it. False if none does."""
    # DuckDB reads paths as globs, and folders named like a=b as columns.
    patterns = [glob.escape(str(shard)) for shard in shards_of(table, artifacts)]
    if patterns:
        options = {"hive_partitioning": False, "union_by_name": table in OPTIONAL}
        connection.read_parquet(patterns, **options).create_view(table)
    return bool(patterns)
