"""SQL over a recipe's tables."""

from collections.abc import Iterable, Sequence
from typing import Any

import duckdb
import pyarrow as pa

from driftline.core.errors import BadInputError
from driftline.stages import STAGES, without_replaced
from driftline.store.artifacts import Artifact
from driftline.store.views import add_view


class Tables:
    """A DuckDB connection with a view for each table that the finished artifacts hold."""

    def __init__(self, artifacts: Iterable[Artifact]) -> None:
        self._connection = duckdb.connect()
        self.names: list[str] = []
        finished = without_replaced(artifacts)
        for table in dict.fromkeys(name for stage in STAGES.values() for name in stage.tables):
            if add_view(self._connection, table, finished):
                self.names.append(table)

    def query(self, query: str, parameters: Sequence[Any] = ()) -> pa.Table:
        try:
            result = self._connection.sql(query, params=list(parameters))
            return pa.table({}) if result is None else result.to_arrow_table()  # None after a COPY
        except duckdb.Error as error:
            tables = ", ".join(self.names) or "none"
            raise BadInputError(
                f"{error}\nTables so far: {tables}. `driftline run` makes the others."
            ) from error
