"""A live instance for each trajectory: its rewards, its branches, its faults and its end."""

import json
import re
import signal
import time

import psutil
import pytest

import driftline
from driftline import BadInputError, DriftlineError
from driftline.rollouts.branching.best_of_n import BestOfN
from driftline.rollouts.branching.tree import Tree
from driftline.rollouts.branching.two_ways import TwoWays
from support.manual import blocks
from support.models import tiny_chat
from support.playing import heard, played, rewards, seeded
from support.processes import survivors
from support.scripted import ScriptEngine
from support.whole_way import groups_of, train_and_read, trained_rows
from support.worlds import events_in

COUNTING = {"kind": "support.worlds:Counting"}
TABLES = ("trajectories", "turns", "steps", "scores")


def game(workspace, **environment):
    return {
        "tasks.source": {"generator": "seeds", "count": 20},
        "sample.environment": COUNTING | {"log": str(workspace.log)} | environment,
        "sample.sampler": {"kind": "support.scripted:Script", "replies": [["1", "2", "3"]]},
    }


def tables(workspace, settings):
    return {name: workspace.sql(f"FROM {name} ORDER BY ALL", settings) for name in TABLES}


def test_each_turn_is_one_step_and_its_reward_reaches_training_and_evaluation(workspace):
    settings = game(workspace) | {"train.method": "awr", "credit": "gagpo"}
    settings |= {"tasks.holdout": {"generator": "seeds", "start": 100, "count": 10}}
    sample = workspace.run("sample", settings)
    events, counts = events_in(workspace.log), sample.manifest.counts
    assert events.count("step") == counts["turns"]
    assert events.count("open") == events.count("close") == counts["trajectories"] + 1  # a check's
    for group in groups_of(sample):
        seed = int(group[0].task_id.removeprefix("seed-"))
        for one in group:
            totals = [seed + sum(int(t.text) for t in one.turns[:n]) for n in range(len(one.turns))]
            assert heard(one)[0] == f"Total {seed}."  # and not the task's label
            assert [step.state_key for step in one.steps] == list(map(str, totals))
            assert sum(rewards(one)) == (one.end_reason == "won")
    train_and_read(workspace, settings)
    scored = "SELECT DISTINCT scorer, value, end_reason FROM scores JOIN trajectories USING"
    rows = workspace.sql(f"{scored} (trajectory_id) WHERE turn IS NULL ORDER BY 2", settings)
    assert [[*row.values()] for row in rows] == [["reward", 0, "max_turns"], ["reward", 1, "won"]]
    [credit] = [a for a in workspace.project(settings).artifacts("credit") if a.has("advantages")]
    assert counts["trajectories"] <= credit.manifest.counts["turns_in_shared_states"]
    evaluation = workspace.run("evaluate", settings).manifest.details["evaluations"]
    assert 0 < evaluation["reference"]["score"] < 1


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_branch_goes_on_from_its_parents_state(tmp_path, is_copied):
    log, engine = tmp_path / "log", ScriptEngine([["5", "10", "15"]], tiny_chat())
    environment = COUNTING | {"log": str(log), "is_copied": is_copied, "max_turns": 4}
    group = played(environment, engine, seeded(1), Tree(), 2)
    assert max(one.branch.turn for one in group) > 2
    for one in group:
        totals = [1 + sum(int(turn.text) for turn in one.turns[:n]) for n in range(4)]
        assert [step.state_key for step in one.steps] == list(map(str, totals))
    assert len({tuple(text.split()[-1] for text in heard(one)) for one in group}) == 1  # the luck
    needed = sum(len(one.own_turns if is_copied else one.turns) for one in group)
    assert events_in(log).count("step") == needed


def test_best_of_n_ranks_by_reward_even_with_one_instance_at_a_time():
    engine, branching = ScriptEngine([["1", "2", "4"]], tiny_chat()), BestOfN(candidates=[12])
    [best] = played(COUNTING | {"max_instances": 1}, engine, seeded(1), branching)
    assert ([turn.text for turn in best.turns], best.end_reason) == (["4"], "won")


def test_a_replay_that_differs_fails_the_branch():
    engine, environment = ScriptEngine([["5"]], tiny_chat()), COUNTING | {"is_random": True}
    group = played(environment, engine, seeded(1), TwoWays(random_horizon=False), 6)
    for second in group[1::2]:
        assert ("different when replayed" in (second.failure or "")) == (second.branch.turn > 1)
    assert any(one.failure for one in group)


def test_each_fault_fails_its_own_trajectory_with_a_reason_and_a_null_score(workspace):
    reasons = {
        "open": "OSError: no such level",
        "raise": "KeyError: 'no such move'",
        "die": "its process died. Its last output: out of memory",
        "hang": "no answer within step_timeout (5 s)",
        "print": "printed more than max_output_mb",
        "talk": "an observation is longer than max_output_mb",
        "nan": "the reward is nan",
        "tuple": "and not a Response",
    }
    settings = game(workspace, faults=dict(enumerate(reasons)), step_timeout=5)
    settings |= {"tasks.holdout": 0, "tasks.validation": 0, "sample.tasks_per_shard": 20}
    settings |= {"score.max_failure_rate": 0.5, "train.method": "mdpo"}
    before = set(psutil.Process().children(recursive=True))
    assert "failed on 32 of 80" in workspace.run("sample", settings).manifest.warnings[0]
    assert not survivors(set(psutil.Process().children(recursive=True)) - before, seconds=0)
    noted = [line.split() for line in workspace.log.read_text().splitlines()]
    assert not any(psutil.pid_exists(int(pid)) for _, *pids in noted for pid in pids)
    events = events_in(workspace.log)
    assert events.count("close") == events.count("open") - 4  # all but those that died
    train_and_read(workspace, settings)
    whole = "FROM scores JOIN trajectories USING (trajectory_id) WHERE turn IS NULL"
    for row in workspace.sql(whole, settings):
        seed = int(row["task_id"].removeprefix("seed-"))
        has_failed = row["end_reason"] == "environment_failed"
        assert has_failed == (row["value"] is None) == (seed < len(reasons))
        assert not has_failed or list(reasons.values())[seed] in row["detail"]
    place = {"overrides": settings, "store": workspace.store}
    assert "no such level" in str(driftline.show(workspace.recipe, "seed-0", **place))


def test_a_release_keeps_its_steps_and_its_failures(workspace):
    settings = game(workspace, faults={3: "raise"}) | {"score.max_failure_rate": 0.5}
    release = workspace.release(None, settings)
    again = {"tasks": None, "trajectories": {"source": str(release.path)}}
    again |= {"score": {"scorers": {"reward": "environment"}, "max_failure_rate": 0.5}}
    workspace.run("score", again)
    values = "SELECT trajectory_id, turn, value FROM scores ORDER BY ALL"
    assert workspace.sql(values, again) == workspace.sql(values, settings)
    assert workspace.sql("FROM scores WHERE detail LIKE '%no such move%'", again)


def test_too_many_faults_stop_the_run_and_the_next_retries_only_their_tasks(workspace):
    one_shard = {"sample.tasks_per_shard": 20}
    faulty = game(workspace, faults=dict.fromkeys(range(5), "raise")) | one_shard
    with pytest.raises(DriftlineError, match=r"no such move.*Run again to retry the failures"):
        workspace.run("sample", faulty)
    with pytest.raises(DriftlineError, match="Run again to retry"):  # though every retry fails
        workspace.run("sample", faulty)
    workspace.log.unlink()
    counts = workspace.run("sample", game(workspace) | one_shard).manifest.counts
    assert "ended_environment_failed" not in counts
    sampled = workspace.sql("FROM tasks WHERE split != 'holdout'", faulty)
    retried = sum(int(row["task_id"].removeprefix("seed-")) < 5 for row in sampled)
    assert events_in(workspace.log).count("open") <= 4 * retried + 1 < counts["trajectories"]


def test_an_environment_that_never_works_is_found_early(workspace):
    with pytest.raises(BadInputError, match=r"fails to open.*no such level"):
        workspace.check(game(workspace, faults=dict.fromkeys(range(20), "open")))
    with pytest.raises(DriftlineError, match="failed on 16 of a shard's 16"):
        workspace.run("sample", game(workspace, faults=dict.fromkeys(range(20), "raise")))


def test_processes_are_reused_only_on_request_and_never_after_a_fault(tmp_path):
    log, one_at_a_time = tmp_path / "log", {"reuse_processes": True, "max_instances": 1}
    environment = COUNTING | one_at_a_time | {"log": str(log), "faults": {2: "raise"}}
    reused = played(environment, ["5"], seeded(1, 2, 3, 4))
    first, second, third, fourth = (x for x in log.read_text().splitlines() if "open" in x)
    assert first == second != third == fourth
    assert reused == played(environment | {"reuse_processes": False}, ["5"], seeded(1, 2, 3, 4))


def test_a_killed_run_leaves_no_process_and_resumes_to_equal_tables(workspace, tmp_path):
    settings = game(workspace) | {"sample.tasks_per_shard": 1, "sample.per_task": 2}
    workspace.run("score", settings)
    expected, workspace.store = tables(workspace, settings), tmp_path / "other"
    workspace.log.unlink()
    stuck = int(expected["trajectories"][-1]["task_id"].removeprefix("seed-"))
    hanging = settings | game(workspace, faults={stuck: "hang"})
    arguments = [f"--set={name}={json.dumps(value)}" for name, value in hanging.items()]
    with workspace.start("run", "--until=score", *arguments) as run:
        # Until nothing but the hanging task is left, so that no instance is caught half open.
        others = len(expected["trajectories"]) // 2 - 1
        while (
            events_in(workspace.log).count("hang") < 2
            or len([*workspace.store.glob("**/trajectories/0*.parquet")]) < others
        ):
            assert run.poll() is None, run.stderr.read()
            time.sleep(0.05)
        family = psutil.Process(run.pid).children(recursive=True)
        strays = re.findall(r"hang (\d+)", workspace.log.read_text())
        assert set(map(int, strays)) < {process.pid for process in family}
        run.send_signal(signal.SIGKILL)
        assert survivors(family) == []
    events = events_in(workspace.log)
    assert events.count("close") == events.count("open")
    workspace.log.unlink()
    workspace.run("score", settings)
    assert tables(workspace, settings) == expected
    assert events_in(workspace.log).count("step") < len(expected["turns"])


def test_a_demonstration_is_played_for_its_observations_and_its_reward(workspace):
    def shown(*replies):
        said = (("assistant", reply, "user", "?") for reply in replies)
        return [{"role": m[i], "content": m[i + 1]} for m in said for i in (0, 2)]

    demonstrations = {1: shown("1", "3"), 6: shown("4", "9"), 2: shown(*"5555"), 3: shown("x")}
    rows = [{"prompt": "Count.", "seed": n, "shown": own} for n, own in demonstrations.items()]
    workspace.write_tasks(rows)
    tasks = {"source": "tasks.jsonl", "demonstration": "{shown}", "holdout": 0, "validation": 0}
    settings = game(workspace) | {"tasks": tasks, "train.method": "dmpo", "pair.rule": "expert"}
    with pytest.raises(DriftlineError, match="failed on 1 of 4"):
        workspace.run("pair", settings)
    settings |= {"score.max_failure_rate": 0.5}
    workspace.run("pair", settings)
    samples = workspace.project(settings).artifacts("sample")
    [expert] = [one for one in samples if "demonstrations" in one.manifest.spec]
    assert expert.manifest.counts["replies_after_the_end"] == 1
    assert sorted(row["reason"] for row in expert.read("dropped").to_pylist()) == [
        "environment_failed",
        "max_turns",
    ]
    chosen = workspace.sql("SELECT DISTINCT chosen_id FROM pairs", settings)
    assert chosen and all(row["chosen_id"].endswith("/expert") for row in chosen)
    imitating = settings | {"train.method": "sft", "pair.rule": "random"}
    workspace.run("sample", imitating)
    [(text, trained)] = [row for row in trained_rows(workspace, imitating) if "Total 1." in row[0]]
    assert "Count.\n\nTotal 1." in text and "Total 2, " in text and "?" not in text
    assert trained == "1<|im_end|>3<|im_end|>"


def test_a_class_in_a_users_file_reaches_its_instances(workspace):
    (workspace.folder / "world.py").write_text(blocks("state.md", "python")[0])
    settings = game(workspace) | {"sample.environment": "world.py:Guessing"}
    settings |= {"train.method": "on_policy_sft", "rounds": 2}
    assert workspace.run("train", settings).manifest.counts["steps"] > 0
    assert workspace.sql("FROM steps WHERE reward = 1", settings)
