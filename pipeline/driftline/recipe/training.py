"""The `train` section of a recipe: a method, its settings, and those of the training loop."""

from typing import Any, Self

from pydantic import ModelWrapValidatorHandler, PrivateAttr, ValidationInfo, model_validator

from driftline.core.plugins import load_member, load_plugin, located, plugin_class
from driftline.core.spec import problem_at, refuse_unknown
from driftline.methods import BUILT_IN
from driftline.methods.base import Method
from driftline.methods.datasets.base import Dataset
from driftline.training.settings import TrainSpec

DEFAULT_METHOD = next(iter(BUILT_IN))


class TrainSection(TrainSpec):
    """A method's settings are written beside `method`, and validated as that method's fields."""

    method: Method
    _unused: frozenset[str] = PrivateAttr(default=frozenset())

    @model_validator(mode="wrap")
    @classmethod
    def _give_the_method_its_settings(
        cls, given: Any, validate: ModelWrapValidatorHandler[Self], info: ValidationInfo
    ) -> Self:
        if not isinstance(given := {} if given is None else given, dict):
            return validate(given)
        kind, found = method_of(given, info)
        given, own_names = found.defaults | given, _settings_of(found)
        if others := given.keys() - cls.model_fields.keys() - own_names:
            # Those of other methods are allowed, so that one recipe can serve several.
            known = own_names.union(*(_settings_of(load_member(one)) for one in BUILT_IN.values()))
            refuse_unknown(sorted(others, key=str), [*cls.model_fields, *sorted(known)])
        own = {name: given[name] for name in given.keys() & own_names}
        method = load_plugin(Method, BUILT_IN, own | {"kind": kind}, info.context)
        shared = {name: given[name] for name in given.keys() & cls.model_fields.keys()}
        section = validate(shared | {"method": method})
        unwatched = set() if method.needs_reference else given.keys() & {"stop_on_collapse"}
        section._unused = frozenset(others | unwatched)
        return section

    @property
    def unused(self) -> frozenset[str]:
        """The settings that were given, and that belong to other methods."""
        return self._unused

    def with_method(self, method: Method) -> Self:
        return self.model_copy(update={"method": method})

    def identity(self) -> dict[str, Any]:
        shared = {name: v for name, v in super().identity().items() if name not in self.unused}
        own = shared.pop("method")
        name = own.pop("kind")
        # A user's settings stay apart, since their names could be those of a job's other keys.
        return {"method": name} | shared | ({"own": own} if self.method.is_users_own else own)


def method_of(section: dict[str, Any], info: ValidationInfo) -> tuple[str, type[Method]]:
    """The kind and the class of the method that a `train` section names."""
    written = section.get("method", DEFAULT_METHOD)
    try:
        if not isinstance(written, str):
            raise ValueError("expected a name, or file.py:Class. Write its settings beside it")
        found = plugin_class(Method, BUILT_IN, kind := located(written, info))
        dataset = getattr(found, "dataset", None)
        if not (isinstance(dataset, type) and issubclass(dataset, Dataset)):
            raise ValueError(f"{found.__name__} must name a `dataset`, such as driftline.Pairs")
        for name in sorted(_settings_of(found) & TrainSection.model_fields.keys()):
            raise ValueError(f"`{name}` is a setting of every method. Put its value in `defaults`")
        for name in sorted(_settings_of(found) & {"source", *dir(Method)}):
            raise ValueError(f"a setting cannot be named `{name}`, which Method uses. Rename it")
    except ValueError as error:
        raise problem_at("method", str(error)) from error
    return kind, found


def _settings_of(method: type[Method]) -> set[str]:
    return method.model_fields.keys() - {"kind"}
