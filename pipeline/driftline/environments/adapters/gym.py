"""The `gym` environment: any text game with Gymnasium's interface, or with TextArena's."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from functools import cached_property
from importlib.util import find_spec
from typing import Any, Literal, Self

from pydantic import JsonValue, model_validator

from driftline.core.errors import BadInputError, require_extra
from driftline.core.plugins import FunctionName, load_member, member_identity
from driftline.core.records import Task, Turn, without_reasoning
from driftline.environments import Response
from driftline.environments.instances import Instance, StatefulEnvironment, observed

_REGISTRIES = {
    "gem": ("gem.envs.registration", "ENV_REGISTRY"),
    "textarena": ("textarena.envs.registration", "ENV_REGISTRY"),
    "gymnasium": ("gymnasium.envs.registration", "registry"),
}
_EXTRAS = {"gem": "gem", "textarena": "textarena", "gymnasium": "gym"}


class Gym(StatefulEnvironment):
    make: FunctionName | None = None
    id: str | None = None
    library: Literal["gem", "textarena", "gymnasium"] | None = None
    options: dict[str, JsonValue] = {}
    can_be_copied: bool = False

    @model_validator(mode="after")
    def _names_one_game(self) -> Self:
        if (self.make is None) == (self.id is None):
            raise ValueError("give either `make`, a function, or `id`, a registered name")
        return self

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"make": self.make and member_identity(self.make)}

    def preload(self) -> None:
        _ = self._maker

    def open(self, task: Task, seed: int) -> Instance:
        wants_task = self.make and "task" in inspect.signature(self._maker).parameters
        game = self._maker(**self.options, **({"task": task} if wants_task else {}))
        if _is_textarena(game):  # whose wrappers cannot be unpickled
            return _TextArena(game, seed)
        return _Gymnasium(game, seed, self.can_be_copied)

    @cached_property
    def _maker(self) -> Callable[..., Any]:
        if self.make:
            if not callable(found := load_member(self.make)):
                raise BadInputError(f"The environment's `make`, {self.make}, names no function.")
            return found  # type: ignore[no-any-return]
        make = importlib.import_module(self._library()).make
        return lambda **options: make(self.id, **options)

    def _library(self) -> str:
        """The one that is named, or else the first that is installed and knows the id."""
        if self.library:
            require_extra(self.library, _EXTRAS[self.library], f"The game {self.id}")
            return self.library
        for library in filter(find_spec, _REGISTRIES):
            module, registry = _REGISTRIES[library]
            if self.id in getattr(importlib.import_module(module), registry):
                return library
        missing = [f"driftline[{_EXTRAS[name]}]" for name in _REGISTRIES if not find_spec(name)]
        hint = f", or install its library: {' or '.join(missing)}" if missing else ""
        raise BadInputError(
            f"No installed library has a game named '{self.id}'. Check the id{hint}. For an id "
            "that names its module, set the environment's `library`."
        )


class _Gymnasium(Instance):
    def __init__(self, game: Any, seed: int, can_be_copied: bool) -> None:
        self._game, self.can_be_copied = game, can_be_copied
        self.observation = self._read(*game.reset(seed=seed))

    def step(self, turn: Turn) -> Response:
        observation, reward, terminated, truncated, info = self._game.step(_action(turn))
        if terminated or truncated:
            return Response(end_reason="terminated" if terminated else "truncated", reward=reward)
        return observed(self._read(observation, info), reward)

    def close(self) -> None:
        if close := getattr(self._game, "close", None):  # GEM's games have none
            close()

    def _read(self, observation: object, info: Mapping[str, Any] | None) -> str:
        if not isinstance(observation, str):
            raise TypeError(f"an observation must be text, and it is {observation!r:.80}")
        self.state_key = (info or {}).get("state_key")
        return "\n".join(filter(None, (observation.rstrip(), (info or {}).get("suffix"))))


class _TextArena(Instance):
    """A game for one player. Its one reward comes when it is closed."""

    def __init__(self, game: Any, seed: int) -> None:
        self._game = game
        game.reset(num_players=1, seed=seed)
        self.observation = self._news()

    def step(self, turn: Turn) -> Response:
        is_over, _ = self._game.step(_action(turn))
        if not is_over:
            return observed(self._news(), None)
        rewards, _ = self._game.close()
        return Response(end_reason="terminated", reward=rewards[0])

    def _news(self) -> str:
        """From beneath the game's wrappers, which would repeat the whole history at each turn."""
        messages = self._game.state.get_current_player_observation()
        return "\n".join(text for _, text, kind in messages if kind.name != "PLAYER_ACTION")


def _is_textarena(game: object) -> bool:
    return any(base.__module__.startswith("textarena.") for base in type(game).__mro__)


def _action(turn: Turn) -> str:
    return without_reasoning(turn.reply).strip()
