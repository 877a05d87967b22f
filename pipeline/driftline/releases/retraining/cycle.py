"""`driftline retrain` and `rollback`: one retraining cycle, and undoing a promotion."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from driftline.core.errors import (
    BadInputError,
    DivergedError,
    DriftlineError,
    UnscoredError,
    one_line,
)
from driftline.derive.significance import CYCLES
from driftline.executor.plan import Project
from driftline.executor.runner import Runner
from driftline.executor.worker import WorkerRequest, run_in_worker, storage_failure
from driftline.recipe.loading import RecipeText
from driftline.recipe.retraining import Schedule
from driftline.releases.retraining import fingerprints
from driftline.releases.retraining.candidate import CandidateRun, GateDecision
from driftline.releases.retraining.hook import Hook
from driftline.releases.retraining.ledger import CHANGES, Decision, Ledger, Record, State
from driftline.store.claims import Claim
from driftline.store.locks import locked_if_free

_PAST = {
    "promoted": "was promoted",
    "refused": "was refused",
    "diverged": "diverged",
    "unchanged": "equalled the champion",
}


@dataclass(frozen=True)
class CycleResult:
    outcome: str
    champion: Path | None
    """The link that always points to the current champion, once there is one."""
    record: Record

    def __str__(self) -> str:
        record = self.record
        lines = [self.outcome.replace("_", " ")]
        lines += [f"  {line}" for line in record["reasons"] + record["warnings"]]
        sets = {f"set {name}": result for name, result in record["sets"].items()}
        for name, result in {"gate": record["evaluation"], **sets}.items():
            if gain := result and result["gain"]:
                lines.append(
                    f"  {name}: {result['measure']} {result['champion']['value']:.3f} to "
                    f"{result['candidate']['value']:.3f} on {gain['tasks']} tasks "
                    f"(95% interval of the gain {gain['low']:+.3f} to {gain['high']:+.3f})"
                )
        champion = f"{self.champion} ({record['champion']})" if self.champion else "none yet"
        return "\n".join([*lines, f"champion: {champion}"])


@dataclass
class Cycle:
    text: RecipeText
    store: Path
    dispatch: Callable[[WorkerRequest], None] = run_in_worker

    def __post_init__(self) -> None:
        self._started, self._is_logged = time.monotonic(), False
        schedule = self.text.part(Schedule)
        self._hook = Hook(schedule.retrain, self.text.path.parent)
        self._ledger = Ledger(self.store, schedule.name)
        self._record: Record = {
            "name": schedule.name,
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "outcome": "failed",
            "reasons": [],
            "warnings": [],
            **dict.fromkeys(("champion", "previous", "start", "candidate", "tasks", "evaluation")),
            "sets": {},
            "seconds": 0.0,
        }

    def run(self) -> CycleResult:
        """Runs one cycle. A failure is logged and passed to the hook, and then raised."""
        try:
            with locked_if_free(self._ledger.cycle_lock) as is_ours:
                self._hook.catch_up(self._ledger)
                with self._ledger.state() as state:
                    self._record["champion"] = state.champion
                if is_ours:
                    self._retrain(state)
                else:
                    self._log("busy", "Another cycle of this recipe is still running.")
        except BaseException as error:
            with suppress(OSError):  # the disk may be full, and the hook must still hear of it
                if not self._is_logged:
                    self._log("failed", _cause(error))
            raise
        finally:
            self._tell()
        return self._result()

    def roll_back(self) -> CycleResult:
        with self._ledger.state() as state:
            releases = self._ledger.releases
            earlier = [key for key in state.champions[:-1] if (releases.folder / key).is_dir()]
            if not earlier:
                raise BadInputError(
                    f"The store has no earlier champion of {self._record['name']} to restore."
                )
            releases.find(earlier[-1]).require_intact()
            withdrawn = self._record["previous"] = state.champions[-1]
            state.champions = earlier
            with suppress(DriftlineError):  # damage may be the reason for the rollback
                state.withdrawn.append(releases.find(withdrawn).manifest.spec["weights"])
            self._commit(state, "rolled_back")
        self._tell()
        return self._result()

    def _tell(self) -> None:
        if self._is_logged and self._record["outcome"] in CHANGES:
            self._hook.catch_up(self._ledger)
        else:
            self._hook.tell(self._record)

    def _retrain(self, state: State) -> None:
        project = Project(self.text, self.store)
        project.require_training("A cycle")
        if state.champion:
            self._require_whole(state.champion)
        if not project.recipe.evaluates:
            raise BadInputError(
                "A candidate is promoted on its evaluation, and these logs come with none. Set "
                "evaluate.tasks."
            )
        fingerprints.refresh_sources(project)
        sets = fingerprints.extra_evaluations(project)
        training = fingerprints.training_fingerprint(project)
        gate = fingerprints.gate_fingerprint(project, sets)
        last = state.last if state.last and state.last.training == training else None
        if last and (last.gate == gate or last.outcome != "refused"):
            self._log("unchanged", f"Nothing has changed since a candidate {_PAST[last.outcome]}.")
            return
        with Claim(project.store) as claim:
            candidate = CandidateRun(Runner(project, self.dispatch, claim), state, self._record)
            try:
                decision = candidate.run()
            except DivergedError as error:
                self._decide(state, training, gate, GateDecision("diverged", [str(error)]))
                raise
            except UnscoredError as error:  # a judge may come back, so nothing is settled
                self._log("refused", str(error))
                return
        self._decide(state, training, gate, decision)

    def _require_whole(self, champion: str) -> None:
        try:
            self._ledger.releases.find(champion).require_intact(quick=True)
        except BadInputError as error:
            raise DriftlineError(
                f"The champion {champion} is gone. Pull it again, or run `driftline rollback`."
            ) from error

    def _decide(self, before: State, training: str, gate: str, decision: GateDecision) -> None:
        with self._ledger.state() as state:
            self._record["champion"] = state.champion
            if state.champion != before.champion:
                raise DriftlineError(
                    "The champion was rolled back during this cycle. Run it again."
                )
            if decision.release:
                self._record["previous"] = state.champion
                state.champions.append(decision.release)
                state.refused = []
            elif decision.evidence:
                state.refused = list(dict.fromkeys([*state.refused, decision.evidence]))[:CYCLES]
            state.last = Decision(training=training, gate=gate, outcome=decision.outcome)
            self._commit(state, decision.outcome, *decision.reasons)

    def _result(self) -> CycleResult:
        link = self._ledger.link if self._record["champion"] else None
        return CycleResult(self._record["outcome"], link, self._record)

    def _log(self, outcome: str, *reasons: str) -> None:
        self._finish(outcome, reasons)
        self._ledger.append(self._record)

    def _commit(self, state: State, outcome: str, *reasons: str) -> None:
        self._record["champion"] = state.champion
        self._finish(outcome, reasons)
        self._ledger.commit(state, self._record)
        self._is_logged = True

    def _finish(self, outcome: str, reasons: tuple[str, ...]) -> None:
        seconds = round(time.monotonic() - self._started, 3)
        self._record |= {"outcome": outcome, "reasons": list(reasons), "seconds": seconds}


def _cause(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return "A signal stopped the cycle. The next one resumes it."
    error = storage_failure(error) if isinstance(error, OSError) else error
    return str(error) if isinstance(error, DriftlineError) else one_line(error)
