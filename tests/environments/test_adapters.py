"""Each adapter, against the real library or server, through the example that the manual shows."""

import importlib.util
import os
import re
import sys

import psutil
import pytest

from driftline import BadInputError, Task
from driftline.core.records import Turn
from driftline.recipe.loading import RecipeText
from driftline.rollouts.branching.best_of_n import BestOfN
from driftline.rollouts.dialogue import RolloutSpec
from driftline.rollouts.openings import first_opening
from driftline.scorers.base import judge
from driftline.scorers.reasoning_gym import ReasoningGymVerifier
from driftline.sources.reasoning_gym import reasoning_gym_rows
from support.playing import EXAMPLES, Player, heard, played, rewards, seeded, serving
from support.processes import survivors
from support.programs import program
from support.sandboxes import needs_bubblewrap
from support.whole_way import groups_of

OPENENV_PYTHON = EXAMPLES.parent / ".venv-openenv/bin/python"
GYMNASIUM = """
import gymnasium

class Corridor(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Text(99, charset=bytes(range(128)).decode())

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(2, 4))
        return f"{self.left} to go", {"state_key": self.left}

    def step(self, action):
        self.left -= action == "go"
        info = {"state_key": self.left}
        return f"{self.left} to go", float(not self.left), not self.left, False, info

gymnasium.register("Corridor-v0", Corridor, max_episode_steps=3)

def make(task):
    return gymnasium.make("FrozenLake-v1" if task.task_id == "seed-9" else "Corridor-v0")
"""
QUOTING_ITS_KEY = """
import os
from mcp import MCPError
from mcp.server import MCPServer
from pydantic import StrictInt

server = MCPServer("till")

@server.tool()
def pay(coins: StrictInt) -> str:
    if not coins:
        raise MCPError(-32000, f"refused {os.environ['TILL_API_KEY']}")
    return f"paid {coins} with {os.environ['TILL_API_KEY']}"

server.run()
"""


def needs(module):
    is_missing = not (importlib.util.find_spec(module) or os.environ.get("REQUIRE_PROGRAMS"))
    return pytest.mark.skipif(is_missing, reason=f"{module} is not installed")


def example(name, **changes):
    """The environment of a recipe in examples/."""
    changed = {f"sample.environment.{key}": value for key, value in changes.items()}
    return RecipeText.read(EXAMPLES / f"{name}.yaml", changed).validate().sample.environment


def call(name, arguments):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'


def bisecting(form):
    """Guesses from 1 to 10 by halving, from its earlier guesses and the hints that they got."""

    def reply(context, turn):
        low, high = 1, 10
        for hint in re.findall(r"target number is (higher|lower)", context):
            middle = (low + high) // 2
            low, high = (middle + 1, high) if hint == "higher" else (low, middle - 1)
        return form % ((low + high) // 2)

    return reply


@needs("gymnasium")
def test_a_gymnasium_game_keeps_truncation_apart_from_its_end(tmp_path):
    (tmp_path / "game.py").write_text(GYMNASIUM)
    environment = {"kind": "gym", "make": f"{tmp_path}/game.py:make"}
    engine = Player(lambda context, turn: "<think>stay</think> go" if "2 to" in context else "no")
    *group, numeric = played(environment, engine, seeded(*range(10)))
    endings = {(heard(one)[0], one.end_reason, *rewards(one)) for one in group}
    assert endings == {("2 to go", "terminated", 0, 1), ("3 to go", "truncated", 0, 0, 0)}
    assert {step.state_key for one in group for step in one.steps} == {"1", "2", "3"}
    assert "an observation must be text" in numeric.failure


@needs("gem")
def test_gem_games_that_run_at_once_do_not_share_the_global_generator():
    import gem

    player = bisecting(r"\boxed{%d}")
    group = played(example("gem"), player, seeded(*range(12)))
    copying = example("gem", library="gem", can_be_copied=True)
    [branched] = played(copying, player, seeded(0), BestOfN(candidates=[2]))
    assert branched.messages == group[0].messages and len(branched.turns) > 1
    for seed, one in enumerate(group):
        alone = gem.make("game:GuessTheNumber-v0-easy")
        opening, info = alone.reset(seed)
        assert heard(one)[0] == f"{opening.rstrip()}\n{info['suffix']}"
        assert (one.turns[-1].text, sum(rewards(one))) == (rf"\boxed{{{alone.game_number}}}", 1)
    assert len({one.turns[-1].text for one in group}) > 3


@needs("textarena")
def test_a_textarena_game_gives_new_messages_alone_and_can_branch():
    environment = example("textarena", library="textarena", can_be_copied=True)
    engine = Player(bisecting("[%d]"))
    group = played(environment, engine, seeded(2), BestOfN(candidates=[2]), 2)
    assert [len(one.turns) for one in group] == [3, 3]
    for one in group:
        assert (one.end_reason, rewards(one)[-1]) == ("terminated", 1)
        assert all(re.fullmatch(r"The target number is \w+\.", text) for text in heard(one)[1:])


def test_a_missing_library_names_its_extra(monkeypatch):
    for module in ("gem", "textarena", "gymnasium", "mcp", "websockets", "reasoning_gym"):
        monkeypatch.setitem(sys.modules, module, None)
    attempts = {
        "gem": example("gem").preload,
        "textarena": example("textarena", library="textarena").preload,
        "mcp": example("mcp").tools,
        "openenv": example("openenv").preload,
        "reasoning_gym": lambda: ReasoningGymVerifier().check_setup(None),
    }
    for extra, attempt in attempts.items():
        with pytest.raises(BadInputError, match=rf"driftline\[{extra}\]"):
            attempt()


@needs("reasoning_gym")
@needs_bubblewrap
def test_reasoning_gym_brings_its_tasks_and_its_verifier(workspace, roomy_model):
    source = {"generator": "reasoning_gym", "dataset": "leg_counting", "count": 12}
    source |= {"options": {"min_animals": 1, "max_animals": 1, "max_instances": 2}}
    replies = [[f"Answer: {legs}." for legs in (0, 4, 8, 48)]]
    settings = {
        "policy.model": str(roomy_model),
        "tasks": {"source": source, "holdout": source | {"seed": 1}, "validation": 0},
        "sample.sampler": {"kind": "support.scripted:Script", "replies": replies},
        "sample.max_tokens": 16,
    }
    workspace.run("score", settings)
    rows = workspace.sql(
        """SELECT value, scores.answer = tasks.answer AS is_equal FROM scores
        JOIN trajectories USING (trajectory_id) JOIN tasks USING (task_id)""",
        settings,
    )
    assert {(row["value"], row["is_equal"]) for row in rows} == {(1, True), (0, False)}
    first, second = (reasoning_gym_rows("leg_counting", 50, seed, {}) for seed in (1, 2))
    assert {row["question"] for row in first}.isdisjoint(row["question"] for row in second)


@needs("reasoning_gym")
@needs_bubblewrap
def test_an_answer_that_a_scorer_executes_stays_in_the_sandbox(tmp_path):
    def verdict(dataset, reply=None):
        [row] = reasoning_gym_rows(dataset, 1, 0, {})
        task = Task("t", "train", row["question"], row["answer"], columns=row)
        turn = Turn(1, f"<answer>{reply or row['answer']}</answer>", [], [], "stop", 0, [], 0)
        return judge(ReasoningGymVerifier(), task, turn)

    outside = tmp_path / "written"
    assert verdict("string_insertion", "__import__('os')._exit(1)").value is None  # so it is run
    assert verdict("string_insertion", f"open({str(outside)!r}, 'w')").value == 0
    assert not outside.exists()
    verdict("string_insertion", "setattr(__import__('reasoning_gym'), 'create_dataset', None)")
    assert [verdict(name).value for name in ("string_insertion", "rearc")] == [1, 1]


@needs("mcp")
def test_each_trajectory_has_an_mcp_server_of_its_own():
    replies = [
        call("ring_up", '{"item": "tea", "count": 2}') + call("ring_up", '{"item": "ale"}'),
        call("ring_up", '{"item": "ale", "count": 1}')
        + call("ring_up", '{"item":"tea","count":1}'),
        "111",
    ]
    tasks = [Task(name, "train", "Three teas?", "111") for name in "ab"]
    before, engine = set(psutil.Process().children(recursive=True)), Player(replies)
    for one in played(example("mcp", verifier="exact"), engine, tasks):
        _, first, invalid, unknown, second = heard(one)
        assert (first, second) == ("The total is 74.", "The total is 111.")
        assert "count" in invalid and "The items are tea, cake, soup." in unknown
        assert [turn.tool_status for turn in one.turns] == ["error", "error", None]
        assert one.end_reason == "solved"
    assert "Adds some of an item" in engine.chat.decode(engine.requests[0].prompt_ids)
    assert not survivors(set(psutil.Process().children(recursive=True)) - before, seconds=0)


@needs("mcp")
def test_an_mcp_server_gets_typed_arguments_and_cannot_put_its_key_into_the_store(
    tmp_path, monkeypatch
):
    (tmp_path / "server.py").write_text(QUOTING_ITS_KEY)
    monkeypatch.setenv("TILL_API_KEY", "k3y-of-the-T1LL-0042")
    command = [sys.executable, str(tmp_path / "server.py")]
    environment = {"kind": "mcp", "command": command, "variables": ["TILL_API_KEY"]}
    untyped = "<tool_call><function=pay><parameter=coins>{}</parameter></function></tool_call>"
    replies = [untyped.format(2), untyped.format(0)]
    [one] = played(environment, replies, [Task("t", "train", "Pay.", "2")])
    assert heard(one)[1] == "paid 2 with [key]"
    assert "refused [key]" in one.failure


@needs("mcp")
def test_an_mcp_server_over_http_and_its_loss():
    replies = [call("ring_up", '{"item": "soup", "count": 1}'), "83"]
    task = Task("t", "train", "A soup?", "83")
    with serving(sys.executable, EXAMPLES / "till.py") as address:
        settings = {"kind": "mcp", "url": f"{address}/mcp", "verifier": "exact"}
        environment = RolloutSpec(environment=settings).environment
        [one] = played(environment, replies, [task])
        with pytest.raises(BadInputError, match=r"no tool 'ring'\. Did you mean 'ring_up'"):
            RolloutSpec(environment=settings | {"only": ["ring"]}).environment.tools()
    assert (heard(one)[1], one.end_reason) == ("The total is 83.", "solved")
    assert played(environment, replies, [task])[0].end_reason == "environment_failed"
    with pytest.raises(BadInputError, match="does not list its tools"):
        RolloutSpec(environment=settings).environment.tools()


@pytest.mark.slow
def test_an_openenv_server_keeps_a_session_for_each_trajectory():
    def turning(context, turn):
        at, target = re.findall(r"at (\d), and must reach (\d)", context)[-1]
        return "up" if at < target else "Down."

    with serving(program(str(OPENENV_PYTHON), "make test-slow"), EXAMPLES / "dial.py") as address:
        group = played(example("openenv", url=address), turning, seeded(*range(20)))
        again = played(
            example("openenv", url=address, max_instances=12), turning, seeded(*range(20))
        )
        with pytest.raises(BadInputError, match="no field 'way'"):
            example("openenv", url=address, action="way").preload()
    for one in group:
        at, target = map(int, re.findall(r"\d", heard(one)[0]))
        assert rewards(one) == [0] * (abs(at - target) - 1) + [1]
    assert again == group  # those that the server had no room for waited
    with pytest.raises(BadInputError, match="No OpenEnv server answers"):
        first_opening(example("openenv", url=address), seeded(0))


@pytest.mark.slow
@needs("scienceworld")
def test_scienceworlds_gold_paths_are_played_and_beat_the_policys(workspace, roomy_model):
    program("java", "apt install default-jre-headless")
    workspace.recipe = EXAMPLES / "science_world.yaml"
    settings = {
        "policy": {"model": str(roomy_model)},
        "tasks.source.options.count": 2,
        "tasks.holdout": 0,
        "sample.sampler": {"kind": "support.scripted:Script", "replies": [["wait1", "inventory"]]},
        "sample.per_task": 1,
        "sample.max_tokens": 16,
        "sample.environment.max_instances": 1,
    }
    before = set(psutil.Process().children(recursive=True))
    assert workspace.run("pair", settings).manifest.counts["pairs"] == 2
    whole = "SELECT value FROM scores JOIN pairs ON trajectory_id = chosen_id"
    assert [
        row["value"] for row in workspace.sql(f"{whole} WHERE scores.turn IS NULL", settings)
    ] == [1, 1]
    for sample in workspace.project(settings).artifacts("sample"):
        assert not any("simulator's answer" in str(group) for group in groups_of(sample))
    assert not survivors(set(psutil.Process().children(recursive=True)) - before)
