"""The score stage: one artifact for each scorer, shard for shard with the sample."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, product
from pathlib import Path
from threading import Lock

import polars as pl
import pyarrow.parquet as pq

from driftline.core import progress
from driftline.core.failures import limit_failures
from driftline.core.overlap import overlapped
from driftline.core.processes import in_processes
from driftline.core.records import DEMONSTRATION, Verdict
from driftline.derive.outcomes import score_passes
from driftline.derive.reward import OVERRULED
from driftline.distributed.placement import Service
from driftline.distributed.pool import spread
from driftline.methods.datasets.base import score_input
from driftline.scorers.base import Scorer, Scoring
from driftline.scorers.cases import Case, CaseReader
from driftline.scorers.critic import Critic
from driftline.scorers.given import Given, given_scores
from driftline.scorers.rejections import suspect_rejections
from driftline.scorers.results import score_rows
from driftline.stages.shared.final_calls import correction
from driftline.stages.shared.planning import Context, Planned, PolicyToRun, Round
from driftline.stages.shared.translation import readable
from driftline.stages.shared.verdicts import changed_text, count_changed, steers, versioned
from driftline.store.artifacts import Draft, Rows, shard_path
from driftline.store.columns import largest_size
from driftline.store.files import write_text
from driftline.store.jobs import Job
from driftline.store.reuse import Reusable
from driftline.store.rows import read_rows, scan, scan_shards

_OUTAGE = 512
"""After this many failures in a row, the stage stops early if it is over its failure limit."""


def plan(this: Round) -> Planned:
    recipe, samples, scores = this.recipe, dict(this["sample"]), {}
    needed = list(filter(recipe.scores, samples))
    for source in needed:
        samples[source] = readable(this, source, samples[source], this.policy)
    for source, (name, scorer) in product(samples, recipe.scorers.items()):
        label = name if source == "sample" else f"{name} of {source}"
        policy: PolicyToRun = this.policy if scorer.runs_policy else False
        make, inputs = partial(job, name=name), {"sample": samples[source]}
        if name in this.critics:  # it is read against its own reference, whoever has sampled
            policy, inputs["critic"] = this.critics[name]
        scores[score_input(name, source)] = this.add(
            make, inputs, label, policy=policy, needed=source in needed
        )
    return scores | {"readable sample": samples["sample"]}


def job(context: Context, name: str) -> Job:
    scorer = _scorer(context, name)
    contents = scorer.contents(context.store.lookups)
    spec = {"name": name, "scorer": contents, **correction(context, [context.inputs["sample"]])}
    build = partial(_build, context, name)
    limit = _failure_limit(context, name)
    in_worker = scorer.holds_model or bool(context.recipe.replicas.score)
    inputs = context.inputs_and_policy if scorer.runs_policy else context.inputs
    service = partial(_service, context, name)

    def within_the_limit(usual: Job) -> Job:
        """An artifact never changes, so a stricter limit retries its failures in a new one."""
        done = context.store.find(usual)
        is_over = done and done.manifest.details["failure_rate"] > limit
        return replace(usual, spec={**usual.spec, "max_failure_rate": limit}) if is_over else usual

    usual = Job("score", 2, spec, build, inputs, contents, in_worker, service)
    return versioned(usual, scorer, within_the_limit)


def _scorer(context: Context, name: str) -> Scorer:
    scorer = context.recipe.scorers[name]
    if isinstance(scorer, Critic):
        critic = context.policy.trained_in(context.inputs["critic"])
        scorer = scorer.trained(critic, context.recipe.sample.environment.tools)
    return scorer.on(context.policy) if scorer.runs_policy else scorer


def _failure_limit(context: Context, name: str) -> float:
    """Rewards given in logs have no limit, since no rerun can supply the missing ones."""
    is_given = isinstance(context.recipe.scorers[name], Given)
    return 1.0 if is_given else context.recipe.score.max_failure_rate


def _build(context: Context, name: str, draft: Draft) -> None:
    scorer, limit = context.recipe.scorers[name], _failure_limit(context, name)
    sources = context.inputs["sample"].shards("trajectories")
    total = scan("trajectories", context.inputs).select(pl.len()).collect().item()
    due = {
        index: source
        for index, source in enumerate(sources)
        if not draft.has_shard(index, *_tables(scorer))
        or _causes(read_rows(shard_path(draft.path, "scores", index)))
    }
    failures: dict[int, list[str | None]] = {}
    in_a_row = 0
    with (
        _usage_of_all_runs(draft) as usage,
        closing(_scored(context, name, draft, due, usage)) as results,
        progress.bar(f"score {name}", len(sources), "shard", len(sources) - len(due)) as bar,
    ):
        for index, failed in results:
            if failed:
                failures[index] = failed
            is_outage = failed and len(failed) == pq.read_metadata(due[index]).num_rows
            in_a_row = in_a_row + len(failed) if is_outage else 0
            if in_a_row >= _OUTAGE:
                limit_failures(f"The scorer {name}", list(chain(*failures.values())), total, limit)
            bar.update()
    causes = [cause for index in sorted(failures) for cause in failures[index]]
    if summary := limit_failures(f"The scorer {name}", causes, total, limit):
        draft.warn(f"{summary} Those scores are null, and give no weight and no pair.")
    draft.details["failure_rate"] = len(causes) / total
    _count(scorer, draft)
    if _has_steered(context, scorer):
        _warn_of_changed_dialogues(context, scorer, total, draft)
    if name == context.recipe.reward_scorer:
        cases = map(CaseReader.among(context.inputs.values()).of, sources)
        rows = (read_rows(shard_path(draft.path, "scores", n)) for n in range(len(sources)))
        if warning := suspect_rejections(name, scorer, zip(cases, rows, strict=True)):
            draft.warn(warning)


def _has_steered(context: Context, scorer: Scorer) -> bool:
    recipe, lookups = context.recipe, context.store.lookups
    return not recipe.trajectories and steers(recipe.sample.environment, scorer, lookups)


def _warn_of_changed_dialogues(context: Context, scorer: Scorer, total: int, draft: Draft) -> None:
    passes = score_passes(scorer.passing)
    verdicts = scan_shards(draft.path, "scores").drop_nulls("value").with_columns(passes=passes)
    if changed := count_changed(verdicts, scan("trajectories", context.inputs)):
        draft.counts["dialogues_changed"] = changed
        draft.warn(
            f"{changed_text(changed, total)} They are kept, and a right answer that the dialogue "
            "went on from earns no return. To sample anew instead, change `seed`."
        )


def _scored(
    context: Context, name: str, draft: Draft, due: Mapping[int, Path], usage: Counter[str]
) -> Generator[tuple[int, list[str | None]]]:
    """Scores and stores the shards that are due. Yields each one's number and `_causes`."""
    scorer = context.recipe.scorers[name]
    folders = [] if scorer.compares or scorer.reads_the_group else [draft.path, *draft.relatives]
    if due and type(scorer) is Given and context.inputs["tasks"].has("logs"):
        reader = CaseReader.among(context.inputs.values())

        def copy(index: int) -> tuple[int, list[str | None]]:
            rows = [row | {"scorer": name} for row in given_scores(reader, due[index])]
            return index, _store(draft, index, {"scores": rows})

        yield from in_processes(copy, due, largest_size(due.values()))
    elif due and (replicas := context.recipe.replicas.of("score", scorer.gpus_per_replica)):
        assert draft.service
        with closing(spread(replicas, partial(draft.service, folders), due)) as results:
            for index, (tables, spent) in results:
                usage.update(spent)
                yield index, _store(draft, index, tables)
    else:
        with _shard_scorer(context, name, folders, usage) as score:
            at_once = _shards_at_once(context, name)
            for index, tables in overlapped(at_once, lambda index: (index, score(due[index])), due):
                yield index, _store(draft, index, tables)


def _store(draft: Draft, index: int, tables: dict[str, Rows]) -> list[str | None]:
    draft.write_shard(index, tables)
    return _causes(tables["scores"])


def _shards_at_once(context: Context, name: str) -> int:
    first = context.inputs["sample"].shards("trajectories")[0]
    return context.recipe.scorers[name].batches_at_once(pq.read_metadata(first).num_rows)


@contextmanager
def _service(context: Context, name: str, folders: list[Path]) -> Iterator[Service]:
    """Scores shards in a replica, and returns each shard's rows with the usage that they cost."""
    usage, reported, lock = Counter[str](), Counter[str](), Lock()
    with _shard_scorer(context, name, folders, usage) as score:

        def work(source: Path) -> tuple[dict[str, Rows], Counter[str]]:
            tables = score(source)
            with lock:  # shards overlap, so each reports all that no other has
                reported.update(spent := usage.copy() - reported)
            return tables, spent

        yield Service(work, _shards_at_once(context, name))


@contextmanager
def _shard_scorer(
    context: Context, name: str, folders: list[Path], usage: Counter[str]
) -> Iterator[Callable[[Path], dict[str, Rows]]]:
    """`folders` may hold scores that need not be paid for again."""
    scorer, reader = _scorer(context, name), CaseReader.among(context.inputs.values())
    earlier = Reusable(folders, "scores", "scored_digest", _settled_scores)
    has_steered = _has_steered(context, scorer)
    with scorer.opened(context.store, usage) as scoring:

        def score(source: Path) -> dict[str, Rows]:
            rows = _score(scorer, scoring, cases := reader.of(source), earlier)
            if has_steered:
                _mark_overruled(scorer, cases, rows["scores"])
            return {t: [row | {"scorer": name} for row in rows[t]] for t in _tables(scorer)}

        yield score


def _mark_overruled(scorer: Scorer, cases: Sequence[Case], scores: Rows) -> None:
    played = (case.trajectory for case in cases if case.trajectory.end_reason != DEMONSTRATION)
    last_turns = {one.trajectory_id: len(one.turns) for one in played}
    for row in scores:
        is_early = row["turn"] and row["turn"] < last_turns.get(row["trajectory_id"], 0)
        if is_early and scorer.passes(Verdict(row["value"], row["status"])):
            row["detail"] = OVERRULED


def _tables(scorer: Scorer) -> tuple[str, ...]:
    return ("scores", "comparisons") if scorer.compares else ("scores",)


def _score(
    scorer: Scorer, scoring: Scoring, cases: Sequence[Case], earlier: Reusable[Rows]
) -> dict[str, Rows]:
    known = [earlier.get(scorer.digest_of(case)) if earlier else None for case in cases]
    scored = scoring([case for case, rows in zip(cases, known, strict=True) if rows is None])
    fresh = iter(scored.verdicts)
    scores = [
        row | {"trajectory_id": case.trajectory.trajectory_id}
        for case, found in zip(cases, known, strict=True)
        for row in found or score_rows(scorer, case, next(fresh))
    ]
    return {"scores": scores, "comparisons": scored.comparisons}


@contextmanager
def _usage_of_all_runs(draft: Draft) -> Iterator[Counter[str]]:
    """Counts the scorer's usage across resumed runs, since a run that failed was paid for too."""
    note, usage = draft.scratch / "usage.json", Counter[str]()
    with suppress(OSError, ValueError):
        usage.update(json.loads(note.read_bytes()))
    try:
        yield usage
    finally:
        if usage:
            write_text(note, json.dumps(usage))
    draft.counts |= usage


def _causes(scores: Rows) -> list[str | None]:
    """Why each trajectory that has a null score has it."""
    causes: dict[str, str | None] = {}
    for row in scores:
        if row["value"] is None:
            causes.setdefault(row["trajectory_id"], row["detail"])
    return list(causes.values())


def _settled_scores(shard: Path) -> dict[str, Rows]:
    """The rows for each digest, unless one of them failed and deserves another try."""
    by_trajectory: dict[str, Rows] = defaultdict(list)
    for row in read_rows(shard):
        by_trajectory[row["trajectory_id"]].append(row)
    settled = (rows for rows in by_trajectory.values() if all(r["value"] is not None for r in rows))
    return {rows[0]["scored_digest"]: rows for rows in settled}


def _count(scorer: Scorer, draft: Draft) -> None:
    unit = "turns" if scorer.scores_turns else "trajectories"
    rows = scan_shards(draft.path, "scores").filter(pl.col("turn").is_null() != scorer.scores_turns)
    statuses = rows.group_by("status").len().sort("status").collect()
    draft.counts |= {f"{unit}_{status}": count for status, count in statuses.iter_rows()}
    if scorer.compares:
        winners = scan_shards(draft.path, "comparisons").select("winner_id").collect().to_series()
        draft.counts |= {"comparisons": len(winners), "with_a_winner": winners.count()}
