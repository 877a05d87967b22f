"""A cycle's record, as callers get it."""

from dataclasses import dataclass
from pathlib import Path

from driftline.releases.retraining.ledger import Record


@dataclass(frozen=True)
class CycleResult:
    outcome: str
    champion: Path | None
    """The stable path, once there is a champion."""
    record: Record

    def __str__(self) -> str:
        record = self.record
        lines = [
            self.outcome.replace("_", " "),
            *(f"  {line}" for line in record["reasons"] + record["warnings"]),
        ]
        results = {"gate": record["evaluation"]} | {
            f"set {n}": r for n, r in record["sets"].items()
        }
        for name, result in results.items():
            if gain := result and result["gain"]:
                lines.append(
                    f"  {name}: {result['measure']} {result['champion']['value']:.3f} to "
                    f"{result['candidate']['value']:.3f} on {gain['tasks']} tasks "
                    f"(95% interval of the gain {gain['low']:+.3f} to {gain['high']:+.3f})"
                )
        champion = f"{self.champion} ({record['champion']})" if self.champion else "none yet"
        return "\n".join([*lines, f"champion: {champion}"])
